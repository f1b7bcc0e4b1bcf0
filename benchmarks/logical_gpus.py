"""Compare a whole `run` on logical GPU workers with the same run on as many CPU workers.

    python benchmarks/logical_gpus.py DIRECTORY ENCODER OUTPUT_DIRECTORY [key=value...]

DIRECTORY holds train.parquet, dev.parquet and test.parquet. Ray reserves GPUs for the workers and
their tensors stay on the CPU, so no GPU is needed. The exit code is 1 if a prediction differs.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import raysuite
from raysuite.cluster.ray_runtime import start_embedded_ray
from raysuite.config.loader import split_paths_and_overrides
from raysuite.devices import LOGICAL_GPUS_VARIABLE


def compare_predictions(gpu_run: Path, cpu_run: Path) -> tuple[int, int, float]:
    """Return the row count, the differing predictions and the largest probability difference."""
    gpu, cpu = (
        pq.read_table(run / "audit/predictions.parquet").to_pandas().dropna(subset="prediction")
        for run in (gpu_run, cpu_run)
    )
    if not gpu[["corpus", "id"]].equals(cpu[["corpus", "id"]]):
        sys.exit(f"{gpu_run} and {cpu_run} scored different rows.")
    differences = (gpu.filter(like="probability_") - cpu.filter(like="probability_")).to_numpy()
    mismatch_count = (gpu["prediction"] != cpu["prediction"]).sum()
    return len(cpu), mismatch_count, np.abs(differences).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("encoder")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    settings = {
        "data": {name: arguments.directory / f"{name}.parquet" for name in ("dev", "test")},
        "model.encoder": arguments.encoder,
        "cluster.workers": arguments.workers,
    } | split_paths_and_overrides(arguments.settings)[1]
    runs = {device: arguments.output_directory / device for device in ("gpu", "cpu")}
    os.environ[LOGICAL_GPUS_VARIABLE] = "1"
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    # With one extra CPU, both runs get the same thread count, and tokenizer actors get a core.
    with start_embedded_ray(arguments.workers + 1, arguments.workers):
        for device, run in runs.items():
            metrics = raysuite.run(
                arguments.directory / "train.parquet",
                settings | {"cluster.device": device},
                out=run,
                overwrite=True,
            )
            print(f"{device}: test accuracy {metrics['accuracy']:.4f}, {run / 'report.html'}")
    row_count, mismatch_count, max_difference = compare_predictions(*runs.values())
    print(f"{mismatch_count:,} of {row_count:,} predictions differ.")
    print(f"The largest difference in a probability is {max_difference:.2g}.")
    sys.exit(int(mismatch_count > 0))


if __name__ == "__main__":
    main()
