"""Measure how an audit's map and reduce steps scale with the number of workers.

    python benchmarks/worker_scaling.py 1 8 32 --work DIRECTORY [--rate 40] [--seconds 120]

The pipeline is the real one, with a minimal encoder. Each worker then sleeps until its block has
taken as long as it would on a device that scores `--rate` documents per second, so that a few cores
can feed many workers. The corpus grows with the worker count. The clock starts when all workers
have loaded the model. Use an idle machine with 0.7 GB of memory per worker.
"""

import argparse
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from corpus_scaling import ensure_corpus, ensure_model

from raysuite.api.model_inputs import open_corpus_for_model, open_model
from raysuite.cluster.ray_runtime import start_embedded_ray
from raysuite.inference.checkpoint import open_temporary_checkpoint
from raysuite.inference.evaluation import ReduceOptions, evaluate_corpora
from raysuite.inference.ray_executor import RayExecutor
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest

WORDS_PER_DOCUMENT = 20


@dataclass(frozen=True)
class SleepingScoreFunction:
    """Scores a block at `rate` documents per second, and marks its progress in `directory`."""

    directory: Path
    worker_count: int
    rate: float

    def __call__(self, scorer, examples, request):
        if not (ready_path := self.directory / f"{os.getpid()}.ready").exists():
            ready_path.touch()
            while len(list(self.directory.glob("*.ready"))) < self.worker_count:
                time.sleep(0.2)
        deadline = time.perf_counter() + len(examples) / self.rate
        block = score_block(scorer, examples, request)
        time.sleep(max(deadline - time.perf_counter(), 0))
        (self.directory / "last.finished").touch()
        return block


class CpuRecordingProgress(Progress):
    """Records the driver's CPU time after each scored part."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.cpu_seconds: list[float] = []

    def report_throughput(self, *_: float) -> None:
        self.cpu_seconds.append(time.process_time())


def measure_steps(work_directory: Path, worker_count: int, rate: float, row_count: int) -> tuple:
    """Return the map and reduce seconds, the part count and the map's driver CPU time."""
    progress, overrides = CpuRecordingProgress(), {"cluster.workers": worker_count}
    model, settings = open_model(ensure_model(work_directory), overrides, progress)
    path = ensure_corpus(work_directory, row_count, WORDS_PER_DOCUMENT, seed=2)
    corpus = open_corpus_for_model(model, "data", path, settings, "optional", progress)
    request = ScoringRequest(settings.audit, (settings.audit.unit,), is_audit=True)
    with (
        start_embedded_ray(worker_count, gpu_count=0),
        open_temporary_checkpoint() as checkpoint,
        tempfile.TemporaryDirectory() as marker_directory,
    ):
        score = SleepingScoreFunction(markers := Path(marker_directory), worker_count, rate)
        executor, options = (
            RayExecutor(model, settings, progress),
            ReduceOptions(should_store_rows=True),
        )
        scored = evaluate_corpora(executor, [corpus], request, options, checkpoint, score)
        assert scored.summaries["data"]["rows"] == row_count
        map_start = max(marker.stat().st_mtime for marker in markers.glob("*.ready"))
        map_end = (markers / "last.finished").stat().st_mtime
        cpu_seconds = progress.cpu_seconds
        return (
            map_end - map_start,
            time.time() - map_end,
            len(cpu_seconds),
            cpu_seconds[-1] - cpu_seconds[0],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("worker_counts", nargs="+", type=int)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rate", type=float, default=40, help="documents per second per worker")
    parser.add_argument("--seconds", type=float, default=120, help="the ideal duration of each run")
    args = parser.parse_args()
    print(
        "| workers | documents | map (s) | reduce (s) | map efficiency | total efficiency ", end=""
    )
    print("| parts | driver CPU in the map step (s) |")
    for worker_count in args.worker_counts:
        row_count = round(worker_count * args.rate * args.seconds)
        map_seconds, reduce_seconds, part_count, cpu_seconds = measure_steps(
            args.work, worker_count, args.rate, row_count
        )
        print(
            f"| {worker_count} | {row_count:,} | {map_seconds:.1f} | {reduce_seconds:.1f} "
            f"| {args.seconds / map_seconds:.0%} "
            f"| {args.seconds / (map_seconds + reduce_seconds):.0%} "
            f"| {part_count} | {cpu_seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
