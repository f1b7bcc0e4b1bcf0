"""Launching the training loop on Ray Train, with retries and progress reporting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import ray.data
import torch

from raysuite.cluster.node_pool import list_alive_nodes
from raysuite.cluster.resources import (
    WorkerGroupSpec,
    add_offload_cpus,
    clip_workers_to_batch_size,
    plan_training_workers,
)
from raysuite.cluster.retry import RetryPolicy, wait_for_single_worker_capacity
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.cluster.worker import broadcast_from_rank_zero
from raysuite.data.corpus import Corpus
from raysuite.imports import import_without_gc
from raysuite.progress import Progress
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import remove_path
from raysuite.training.data_loader import (
    maybe_tokenize_dataset,
    read_split_datasets,
    shuffle_dataset,
)
from raysuite.training.job import TrainingJob, TrainingState
from raysuite.training.rows import AnnotationSelection, RowTokenizer


def launch_training(
    job: TrainingJob,
    splits: dict[str, Corpus],
    examples: dict[str, ray.data.Dataset],
    progress: Progress,
) -> None:
    """Run `job` on Ray Train until it finishes, resuming from a checkpoint after worker failures.

    `examples` holds the train and dev datasets if they have already been read, and is empty
    otherwise. A retry reads them from `splits` again.
    """
    run_directory, cluster = job.directory, job.settings.cluster

    def run_attempt() -> None:
        """Plan workers for the alive nodes, and train on them from the last checkpoint."""
        nonlocal examples
        if (state := run_directory.load_state()).finished:
            return
        if state.step:
            progress.log_info(f"Resuming after step {state.step} of {job.total_steps}")
        workers = plan_training_workers(cluster, progress.log_info)
        workers = clip_workers_to_batch_size(workers, job.settings, progress.log_info)
        if job.settings.deepspeed.offload_optimizer:
            workers = add_offload_cpus(workers, list_alive_nodes())
        wait_for_single_worker_capacity(workers, progress.log_info)
        progress.start_phase("Tokenizing")
        raw_datasets, examples = examples or read_split_datasets(splits), {}
        datasets = build_training_datasets(job, splits["train"], raw_datasets, workers)
        progress.start_phase(f"Training on {workers}")
        with _poll_progress(job, progress):
            worker_function = partial(_train_on_worker, job)
            ray_storage_path = run_directory.checkpoints / "ray"
            state = run_on_workers(
                worker_function, datasets, workers, ray_storage_path, progress.log_info
            )
        # This node's NFS client may have cached the absence of `state.json`. A local write
        # invalidates that entry.
        run_directory.commit_state(state)

    retry_policy = RetryPolicy(
        cluster.retries, progress.log_info, lambda: run_directory.load_state().step
    )
    retry_policy.run(run_attempt)


def build_training_datasets(
    job: TrainingJob,
    corpus: Corpus,
    examples: dict[str, ray.data.Dataset],
    workers: WorkerGroupSpec,
) -> dict[str, ray.data.Dataset]:
    """Tokenize and shuffle `examples`, and materialize the train and dev datasets for all epochs.

    The datasets live in Ray's object store, which spills to disk. The entries of `examples` are
    popped, so that the store can free them.
    """
    selection = AnnotationSelection.from_corpus(corpus, job.settings)
    applies_repair = bool(job.repaired_words)
    train = maybe_tokenize_dataset(
        examples.pop("train"), RowTokenizer(job, selection, applies_repair), workers
    )
    dev = maybe_tokenize_dataset(
        examples.pop("dev"), RowTokenizer(job, AnnotationSelection.create_empty()), workers
    )
    train = shuffle_dataset(train, job.row_count, job.settings.train)
    return {"train": train.materialize(), "dev": dev.materialize()}


def _train_on_worker(
    job: TrainingJob, train: ray.data.DataIterator, dev: ray.data.DataIterator, device: torch.device
) -> TrainingState:
    """Run the training loop on this worker and return the final state that rank 0 committed."""
    # The import is deferred so that only workers load DeepSpeed.
    train_model = import_without_gc("raysuite.training.loop").train_model
    job.require_shared_directory()
    train_model(job, train, dev, device)
    return broadcast_from_rank_zero(job.directory.load_state)


@contextmanager
def _poll_progress(job: TrainingJob, progress: Progress) -> Iterator[None]:
    """Forward the progress file of rank 0 to `progress` from a background thread.

    `ray.train.report` is not used: it blocks all ranks until Ray Train's controller polls them, its
    reports do not reach the driver, and one-worker sweep trials do not run under Ray Train.
    """
    stop_event = threading.Event()

    def poll_progress_file() -> None:
        """Report the throughput in the progress file every 0.5 s, until `stop_event` is set."""
        while not stop_event.wait(0.5):
            with suppress(OSError, ValueError):
                progress.report_throughput(**read_json(job.directory.progress_path))

    remove_path(job.directory.progress_path)
    thread = threading.Thread(target=poll_progress_file, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
