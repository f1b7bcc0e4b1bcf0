"""The training stages of `check`, which compare weights and speed on one worker and on several.

The stages use one Ray Train worker group and at most one additional process.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import ray.data
import torch
from safetensors.torch import load

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.cluster.worker import WORKER_ENVIRONMENT, init_single_worker
from raysuite.config.loader import override_settings
from raysuite.data.corpus import Corpus
from raysuite.imports import import_without_gc
from raysuite.progress import Progress
from raysuite.storage.filesystem import Location, list_children
from raysuite.training.data_loader import (
    InMemoryRowStream,
    RowStream,
    iter_windows,
    read_split_datasets,
)
from raysuite.training.job import RunDirectory, TrainingJob
from raysuite.training.launcher import build_training_datasets
from raysuite.training.preparation import list_best_model_files

# The tolerated L2 distance between the two runs' weights, as a fraction of the distance between
# the trained and the pretrained weights.
MAX_RELATIVE_DIFFERENCE = 0.01
# Dropout and half-precision rounding depend on the worker count, so the comparison disables them.
_DETERMINISTIC_OVERRIDES = {
    "model": {"dropout": 0, "concept_dropout": 0, "encoder_dropout": 0},
    "train": {"head_steps": 0, "eval_steps": 10**9},
    "deepspeed.precision": "float32",
    "speed.compile": False,
}


def build_comparison_jobs(job: TrainingJob, directory: Location) -> list[TrainingJob]:
    """Return two deterministic variants of `job`: a warm-up job and the job to compare.

    The warm-up job absorbs the time for loading kernels and connecting the workers.
    """
    # CUDA graph capture would dominate such a short job, so graphs must be requested explicitly.
    graph_overrides = {"speed.cuda_graphs": bool(job.settings.speed.cuda_graphs)}
    return [
        replace(
            job,
            settings=override_settings(
                job.settings, _DETERMINISTIC_OVERRIDES, graph_overrides, overrides
            ),
            directory=RunDirectory(directory / name, job.directory.model),
        )
        for name, overrides in {"warm-up": {"train.epochs": 1}, "compared": {}}.items()
    ]


def compare_jobs(
    single_job: TrainingJob, parallel_job: TrainingJob, worker_count: int
) -> dict[str, Any]:
    """Return the weight differences and scaling efficiency of a one-worker and a parallel job.

    Both jobs must have finished, and their model directory must still hold the pretrained encoder.
    """
    single_weights, parallel_weights = (
        _load_weights(list_best_model_files(job.directory).values())
        for job in (single_job, parallel_job)
    )
    initial_weights = _load_weights(list_children(single_job.directory.model))
    encoder_keys = initial_weights.keys() & single_weights.keys()
    distance_between_jobs = _compute_l2_distance(single_weights, parallel_weights, encoder_keys)
    distance_from_initial = _compute_l2_distance(single_weights, initial_weights, encoder_keys)
    relative_difference = distance_between_jobs / distance_from_initial
    states = [job.directory.load_state() for job in (single_job, parallel_job)]
    throughputs = [state.tokens / state.seconds for state in states]
    return {
        "comparison_passed": relative_difference < MAX_RELATIVE_DIFFERENCE,
        "largest_difference": max(
            float((single_weights[name] - parallel_weights[name]).abs().max())
            for name in single_weights
        ),
        "relative_difference": relative_difference,
        "tokens_per_second": dict(zip(("one", "all"), throughputs, strict=True)),
        "efficiency": throughputs[1] / (worker_count * throughputs[0]),
    }


def _load_weights(files: Iterable[Location]) -> dict[str, torch.Tensor]:
    """Return the tensors of the safetensors files among `files`, keyed by `FILE_NAME/KEY`."""
    return {
        f"{file.name}/{key}": tensor
        for file in files
        if file.suffix == ".safetensors"
        for key, tensor in load(file.read_bytes()).items()
    }


def _compute_l2_distance(
    weights: dict[str, torch.Tensor], other_weights: dict[str, torch.Tensor], names: set[str]
) -> float:
    """Return the Euclidean distance between two sets of weights over the tensors in `names`."""
    return sum(float((weights[name] - other_weights[name]).square().sum()) for name in names) ** 0.5


@dataclass(frozen=True)
class WorkerStages:
    """The stages that one set of workers runs, in the order of the fields."""

    job: TrainingJob
    comparison_jobs: Sequence[TrainingJob] = ()
    should_train_job: bool = False
    # The batch size of the throughput measurement, which needs a single worker. None skips it.
    timed_batch_size: int | None = None


def check_training(
    job: TrainingJob,
    splits: dict[str, Corpus],
    workers: WorkerGroupSpec,
    work_directory: Location,
    progress: Progress,
) -> dict[str, Any]:
    """Run the training stages of `check` on `workers`, and return their results.

    The keys are `training`, `throughput` and, for several workers, `comparison`.
    """
    progress.start_phase("Tokenizing")
    datasets = build_training_datasets(job, splits["train"], read_split_datasets(splits), workers)
    worker_batch_size = math.ceil(job.settings.train.batch_size / workers.count)

    def run_on_group(stages: WorkerStages) -> dict[str, Any]:
        """Run `stages` on the Ray worker group, and return their results."""
        progress.start_phase(f"Training on {workers}")
        worker_function = partial(_run_stages, stages)
        return run_on_workers(
            worker_function, datasets, workers, work_directory / "ray", progress.log_info
        )

    if workers.count == 1:
        return run_on_group(
            WorkerStages(job, should_train_job=True, timed_batch_size=worker_batch_size)
        )
    single_jobs = build_comparison_jobs(job, work_directory / "one")
    group_jobs = build_comparison_jobs(job, work_directory / "all")
    results = run_on_group(WorkerStages(job, group_jobs, should_train_job=True))
    progress.start_phase(f"Training on {(single_worker := replace(workers, count=1))}")
    stages = WorkerStages(job, single_jobs, timed_batch_size=worker_batch_size)
    results |= _run_in_task(stages, datasets, single_worker)
    return results | {"comparison": compare_jobs(single_jobs[-1], group_jobs[-1], workers.count)}


def _run_in_task(
    stages: WorkerStages, datasets: dict[str, ray.data.Dataset], worker: WorkerGroupSpec
) -> dict[str, Any]:
    """Run `stages` on one worker in a Ray task, and return the results.

    A task starts faster than a worker group. `max_calls=1` ends its process afterwards.
    """

    def run_single_worker(streams: dict[str, InMemoryRowStream]) -> dict[str, Any]:
        """Initialize this process as the only worker, and run `stages` on `streams`."""
        return _run_stages(stages, device=init_single_worker(worker), **streams)

    streams = {
        name: InMemoryRowStream(next(iter_windows(dataset, dataset.count())).to_table())
        for name, dataset in datasets.items()
    }
    task = ray.remote(
        num_cpus=worker.cpus_per_worker,
        num_gpus=int(worker.use_gpu),
        max_calls=1,
        max_retries=0,
        runtime_env={"env_vars": WORKER_ENVIRONMENT},
    )(run_single_worker)
    return ray.get(task.remote(streams))


def _run_stages(
    stages: WorkerStages, train: RowStream, dev: RowStream, device: torch.device
) -> dict[str, Any]:
    """Import `worker_stages` on the worker, since it loads DeepSpeed, and run `stages`."""
    return import_without_gc("raysuite.diagnostics.worker_stages").run_stages(
        stages, train, dev, device
    )
