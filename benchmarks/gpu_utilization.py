"""Measure GPU utilization during a whole `raysuite audit`, in total and by progress stage.

    python benchmarks/gpu_utilization.py [key=value...] [--tokens COUNT] [--directory DIRECTORY]

The model is an AAN on an encoder of BERT-base's size with random weights, and the corpus is
generated. Without a GPU, the encoder has MiniLM-L6's size and only durations are printed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from ray._private.thirdparty import pynvml

DEFAULT_TOKEN_COUNT = 120_000_000  # a minute at 2 million tokens a second
MAX_TOKENS_PER_FILE = 8_000_000
MEAN_DOCUMENT_TOKENS = 267  # of the generated reviews, after truncation at 512
TRAINING_ROW_COUNT = 32
SAMPLE_INTERVAL_SECONDS = 0.05
# This is the default method. Naming it prevents the second pass with gradients that follows when
# attention fails the random-baseline test, as it may with random weights.
METHOD_SETTING = "audit.method=signed_attention"
COMMAND = [sys.executable, "-m", "raysuite"]

Sample = tuple[float, float]  # time, and the mean utilization of the GPUs in percent
Stage = tuple[float, str]  # start time and name


def prepare_inputs(directory: Path, token_count: int) -> None:
    """Write the corpus and the model, unless `directory` has them."""
    corpus, model = directory / f"corpus-{token_count}", directory / "model"
    if corpus.exists() and model.exists():
        return
    # These imports are slow, and a prepared directory does not need them.
    import torch
    from speed_steps import workloads

    vocabulary = workloads.generate_vocabulary(np.random.default_rng(0))

    def write_file(path: Path, row_count: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        documents = workloads.generate_documents("reviews", row_count, vocabulary, rng)
        columns = {
            "text": pc.binary_join(documents, " "),
            "label": np.resize(workloads.LABELS, row_count),
        }
        pq.write_table(pa.table(columns), path, row_group_size=5000)

    directory.mkdir(parents=True, exist_ok=True)
    if not corpus.exists():
        temporary_directory = Path(tempfile.mkdtemp(dir=directory))
        file_count = -(-token_count // MAX_TOKENS_PER_FILE)
        row_count = max(token_count // MEAN_DOCUMENT_TOKENS // file_count, 1)
        with ThreadPoolExecutor(4) as executor:
            futures = [
                executor.submit(
                    write_file, temporary_directory / f"{index:04}.parquet", row_count, index + 1
                )
                for index in range(file_count)
            ]
        for future in futures:
            future.result()
        temporary_directory.rename(corpus)
    if not model.exists():
        encoder, train = directory / "encoder", directory / "train.parquet"
        device = "cuda" if torch.cuda.is_available() else "cpu"
        tokenizer = workloads.build_tokenizer(vocabulary)
        workloads.save_random_encoder(encoder, "bert", device, tokenizer)
        write_file(train, TRAINING_ROW_COUNT, seed=0)
        settings = [f"data.train={train}", f"model.encoder={encoder}", "train.epochs=1"]
        settings.append("model.windows=1")  # as MEAN_DOCUMENT_TOKENS assumes
        options = ["--out", model, "--overwrite", "--quiet"]
        subprocess.run([*COMMAND, "train", *settings, METHOD_SETTING, *options], check=True)


def sample_utilization(samples: list[Sample], stop_event: threading.Event) -> None:
    """Append to `samples` until `stop_event` is set. Return at once without an NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    gpus = [
        pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())
    ]
    while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
        percent = statistics.fmean(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in gpus)
        samples.append((time.monotonic(), percent))


def run_audit(arguments: list) -> tuple[list[Stage], int]:
    """Run the audit, and return its stages and exit code. The last stage marks the exit time."""
    stages = [(time.monotonic(), "Importing")]
    command = [*COMMAND, "audit", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in map(str.rstrip, process.stderr):
            print(f"{time.monotonic() - stages[0][0]:6.1f} s  {line}", flush=True)
            if not line.startswith(f"{stages[-1][1]}: "):  # an update within the current stage
                stages.append((time.monotonic(), line))
    return [*stages, (time.monotonic(), "")], process.returncode


def print_table(stages: list[Stage], samples: list[Sample]) -> None:
    intervals = [(name, start, end) for (start, name), (end, _) in pairwise(stages)]
    print("\n| stage | seconds | GPU utilization |\n|---|---|---|")
    for name, start, end in [*intervals, ("whole command", stages[0][0], stages[-1][0])]:
        percents = [percent for timestamp, percent in samples if start <= timestamp < end]
        mean = f"{statistics.fmean(percents):.1f}%" if percents else "no samples"
        print(f"| {name} | {end - start:.1f} | {mean} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", help="for the audit command")
    parser.add_argument("--tokens", type=int, default=DEFAULT_TOKEN_COUNT, help="corpus size")
    parser.add_argument("--directory", type=Path, help="keeps the model and corpus for reuse")
    parser.add_argument("--prepare-only", action="store_true", help="only fill --directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        prepare_inputs(directory, arguments.tokens)
        if arguments.prepare_only:
            return
        inputs = [directory / "model", directory / f"corpus-{arguments.tokens}"]
        options = [METHOD_SETTING, *arguments.settings, "--out", f"{temporary_directory}/audit"]
        print(f"Auditing about {arguments.tokens:,} tokens with {METHOD_SETTING}")
        samples, stop_event = [], threading.Event()
        with ThreadPoolExecutor(1) as executor:
            sampler = executor.submit(sample_utilization, samples, stop_event)
            try:
                stages, exit_code = run_audit([*inputs, *options])
            finally:
                stop_event.set()
        sampler.result()
    if exit_code:
        sys.exit(f"raysuite audit exited with code {exit_code}.")
    print_table(stages, samples)


if __name__ == "__main__":
    main()
