"""Time whole sweeps on CPUs against independent trials, and measure the overhead per trial.

    python benchmarks/sweeps.py frozen iega overhead --data DIRECTORY

DIRECTORY holds docs/beauty and absa/res15. On two cores, `frozen` takes over half an hour.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml

from raysuite.data.synthetic import generate_reviews
from raysuite.storage.atomic import read_json

TINY_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
OVERHEAD_TRIAL_COUNT = 200


def build_sweep_config(case: str, data_directory: Path, work_directory: Path) -> dict:
    if case == "frozen":
        files = {
            split: str(data_directory / f"docs/beauty/{split}.parquet")
            for split in ("train", "dev", "test")
        }
        space = {"model.concepts": [10, 20], "model.concept_dropout": [0.01, 0.02, 0.05, 0.1]}
        return {"data": files, "model.freeze_encoder": True, "sweep.space": space}
    if case == "iega":
        return {
            "data": {
                split: str(data_directory / f"absa/res15/{split}.jsonl")
                for split in ("train", "test")
            },
            "model.encoder": TINY_ENCODER,
            "train": {"epochs": 4, "patience": 0},
            "sweep.space": {"iega.fraction": [0.1, 0.2, 0.5, 1], "iega.weight": [0.1, 0.4]},
        }
    pq.write_table(generate_reviews(200), work_directory / "reviews.parquet")
    space = {"train.lr": {"loguniform": [1e-5, 1e-3]}, "model.concepts": {"uniform": [2, 20]}}
    return {
        "data.train": str(work_directory / "reviews.parquet"),
        "model.encoder": TINY_ENCODER,
        "train.epochs": 1,
        "sweep": {"space": space, "search": "optuna", "trials": OVERHEAD_TRIAL_COUNT},
    }


def build_sweep_command(config_path: Path, output_directory: Path) -> list[str]:
    options = ["--out", str(output_directory), "--quiet"]
    return [sys.executable, "-m", "raysuite", "sweep", str(config_path), *options]


def measure_seconds(command: list[str]) -> float:
    start_time = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def compare_with_independent_trials(config_path: Path, work_directory: Path) -> None:
    sweep_seconds = measure_seconds(build_sweep_command(config_path, work_directory / "sweep"))
    print(f"raysuite sweep: {sweep_seconds:.0f} s", flush=True)
    script = Path(__file__).with_name("independent_trials.py")
    baseline_seconds = measure_seconds(
        [sys.executable, str(script), str(config_path), str(work_directory / "baseline")]
    )
    results = read_json(work_directory / "baseline/results.json")
    scoring_seconds = sum(trial["scoring_seconds"] for trial in results["trials"])
    seconds_without_scoring = baseline_seconds - scoring_seconds / results["max_concurrent_trials"]
    print(f"independent trials: {baseline_seconds:.0f} s, {baseline_seconds / sweep_seconds:.2f}x")
    print(
        f"without explanation metrics: {seconds_without_scoring:.0f} s, "
        f"{seconds_without_scoring / sweep_seconds:.2f}x"
    )
    trials = pq.read_table(work_directory / "sweep/trials.parquet").to_pylist()
    pairs = list(zip(trials, results["trials"], strict=True))
    for metric in ("accuracy", "consistency"):
        max_difference = max(
            abs(trial[metric] - baseline_trial[metric]) for trial, baseline_trial in pairs
        )
        print(f"largest difference in a trial's {metric}: {max_difference:.4f}", flush=True)


def measure_trial_overhead(config_path: Path, work_directory: Path) -> None:
    """Print the workers' time per trial outside training steps (with start-up), and peak memory."""
    start_time, samples = time.perf_counter(), {}
    driver = psutil.Popen(
        build_sweep_command(config_path, work_directory / "sweep"), stdout=subprocess.DEVNULL
    )
    while driver.poll() is None:
        with suppress(psutil.Error, OSError):
            state_directory = work_directory / "sweep.partial/work"
            actors = [
                process
                for process in driver.children(recursive=True)
                if "TrialActor" in process.name()
            ]
            samples[len(list(state_directory.glob("ledger/*.json")))] = (
                driver.memory_info().rss / 1e6,
                max((actor.memory_info().rss for actor in actors), default=0) / 1e6,
                len(list(state_directory.glob("trials/*"))),
            )
        time.sleep(1)
    seconds = time.perf_counter() - start_time
    trials = pq.read_table(work_directory / "sweep/trials.parquet")
    assert trials["status"].to_pylist() == ["finished"] * OVERHEAD_TRIAL_COUNT
    max_concurrent_trials = min(psutil.cpu_count(), 8)
    training_seconds = pc.sum(trials["training_seconds"]).as_py()
    overhead_seconds = seconds * max_concurrent_trials - training_seconds
    print(
        f"{OVERHEAD_TRIAL_COUNT} trials, {max_concurrent_trials} concurrent: {seconds:.0f} s, "
        f"{seconds / OVERHEAD_TRIAL_COUNT:.2f} s per trial"
    )
    print(f"overhead: {overhead_seconds / OVERHEAD_TRIAL_COUNT:.2f} worker seconds per trial")
    for last_trial in range(50, OVERHEAD_TRIAL_COUNT + 1, 50):
        window_samples = [
            sample
            for trial_count, sample in samples.items()
            if last_trial - 40 <= trial_count < last_trial
        ]
        driver_mb, worker_mb, model_count = map(max, zip(*window_samples, strict=True))
        print(
            f"to trial {last_trial}: driver {driver_mb:.0f} MB, worker {worker_mb:.0f} MB, "
            f"{model_count} models on disk"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=["frozen", "iega", "overhead"])
    parser.add_argument("--data", type=Path, default=Path())
    args = parser.parse_args()
    for case in args.cases:
        print(f"\n{case}", flush=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            work_directory = Path(temporary_directory)
            config_path = Path(temporary_directory, "sweep.yaml")
            config = build_sweep_config(case, args.data.absolute(), work_directory)
            config["cluster.device"] = "cpu"
            config_path.write_text(yaml.safe_dump(config, sort_keys=False))
            if case == "overhead":
                measure_trial_overhead(config_path, work_directory)
            else:
                compare_with_independent_trials(config_path, work_directory)


if __name__ == "__main__":
    main()
