"""The stages that a worker of `check` runs: comparison jobs, a resume test and throughput.

Only workers import this module, because it loads DeepSpeed.
"""

import gc
import itertools
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import ray
import torch
import torch.distributed as dist

from raysuite.cluster.worker import broadcast_from_rank_zero
from raysuite.config.loader import override_settings
from raysuite.diagnostics.training_check import WorkerStages
from raysuite.diagnostics.transformers_baseline import BaselineConfig, build_baseline_step
from raysuite.storage.cache import download_to_cache
from raysuite.training import checkpoints
from raysuite.training.checkpoints import iter_checkpoint_tensors
from raysuite.training.data_loader import RowStream, iter_epoch_batches
from raysuite.training.job import TrainingJob
from raysuite.training.loop import convert_out_of_memory_error, run_training_loop, train_model
from raysuite.training.rows import TokenizedRows
from raysuite.training.trainer import Trainer

# A round runs every batch once. A shape's CUDA graph is captured within its first two uses.
_WARM_UP_ROUNDS = {"cpu": 1, "cuda": 3}
_TIMED_ROUNDS = {"cpu": 1, "cuda": 10}
_NORM_TOLERANCE = 1e-4  # relative; ranks on different GPU models round differently
_TIMED_BATCH_COUNT = 4


def measure_throughput(
    job: TrainingJob, batches: list[TokenizedRows], device: torch.device
) -> dict[str, Any]:
    """Return the training tokens per second of raysuite and of a tuned transformers loop.

    Both are timed on `batches` without annotations and, if any row is annotated, with them.
    """
    unannotated_batches = [
        replace(rows, opinions=[opinion_indices[:0] for opinion_indices in rows.opinions])
        for rows in batches
    ]
    workloads = {"fine_tuning": unannotated_batches} | (
        {"iega": batches} if any(rows.is_annotated.any() for rows in batches) else {}
    )
    throughputs, precision = _measure_raysuite(job, workloads, device)
    use_bfloat16 = precision == "bfloat16" and device.type == "cuda"
    baseline_throughputs, error_message = {}, None
    try:
        for name, workload in workloads.items():
            baseline_throughputs[name] = _measure_baseline(job, workload, device, use_bfloat16)
    except Exception as error:  # such as an encoder that transformers has no classifier for
        traceback.print_exception(error)
        error_message = (str(error).strip() or repr(error)).splitlines()[0]
    return {
        "batch_size": len(batches[0]),
        "precision": {
            "raysuite": precision,
            "transformers": "bfloat16" if use_bfloat16 else "float32",
        },
        "tokens_per_second": {
            name: {"raysuite": throughput, "transformers": baseline_throughputs.get(name)}
            for name, throughput in throughputs.items()
        },
        "transformers_error": error_message,
    }


def release_memory() -> None:
    """Free the memory of earlier models: an engine has reference cycles, and two may not fit."""
    gc.collect()
    torch.cuda.empty_cache()


def _measure_raysuite(
    job: TrainingJob, workloads: dict[str, list[TokenizedRows]], device: torch.device
) -> tuple[dict[str, float], str]:
    """Return raysuite's training tokens per second for each workload, and the precision used."""
    round_count = _WARM_UP_ROUNDS[device.type] + _TIMED_ROUNDS[device.type]
    # Every step trains the encoder and lies within the schedule, which has a step for each batch.
    overrides = {
        "train.head_steps": 0,
        "train.epochs": round_count * sum(map(len, workloads.values())),
    }
    release_memory()
    settings = override_settings(job.settings, overrides)
    # A fully annotated job would take the second-order path for the unannotated workload too.
    trainer = Trainer(replace(job, settings=settings, annotated_row_count=0), device)
    steps = itertools.count(1)
    throughputs = {
        name: _measure_tokens_per_second(
            lambda batch: trainer.train_step(batch, next(steps)), batches, device
        )
        for name, batches in workloads.items()
    }
    trainer.close()
    return throughputs, trainer.precision


def _measure_baseline(
    job: TrainingJob, batches: list[TokenizedRows], device: torch.device, use_bfloat16: bool
) -> float:
    """Return the training tokens per second of the transformers loop on `batches`.

    With IEGA, return the faster of two variants: with and without a separate micro-batch for the
    annotated rows.
    """
    uses_iega = any(rows.is_annotated.any() for rows in batches)

    def measure_variant(should_split_annotated: bool) -> float:
        """Return the tuned baseline's tokens per second with `should_split_annotated`."""
        release_memory()
        run_step = build_baseline_step(
            BaselineConfig(
                use_bfloat16=use_bfloat16,
                is_tuned=True,
                should_split_annotated=should_split_annotated,
            ),
            download_to_cache(job.directory.model),
            len(job.labels),
            job.settings.model.encoder_dropout,
            device,
            uses_iega=uses_iega,
        )
        return _measure_tokens_per_second(run_step, batches, device)

    return max(map(measure_variant, {False, uses_iega}))


def _measure_tokens_per_second(
    run_step: Callable[[TokenizedRows], object], batches: list[TokenizedRows], device: torch.device
) -> float:
    """Return the throughput of `run_step` on `batches`, measured after warm-up rounds."""

    def measure_seconds(round_count: int) -> float:
        """Return the seconds that running all `batches` `round_count` times takes."""
        start_time = time.perf_counter()
        for batch in batches * round_count:
            run_step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start_time

    measure_seconds(_WARM_UP_ROUNDS[device.type])
    token_count = sum(int(batch.lengths.sum()) for batch in batches)
    return token_count * _TIMED_ROUNDS[device.type] / measure_seconds(_TIMED_ROUNDS[device.type])


def train_with_resume(
    job: TrainingJob, train: RowStream, dev: RowStream, device: torch.device
) -> dict[str, Any]:
    """Train `job` to its first checkpoint, finish it in a new trainer, and return a summary.

    All ranks must call this function together. `job` must evaluate on the dev split, and so write a
    checkpoint, before its last step. `is_restored` in the result tells whether every rank restored
    its weights and optimizer state.
    """
    expected_norms = _train_to_checkpoint(job, train, dev, device)
    state = broadcast_from_rank_zero(job.directory.load_state)
    if dist.get_rank() > 0:  # this node's NFS client may have cached the state file as missing
        job.directory.commit_state(state)
    dist.barrier()

    release_memory()
    trainer = Trainer(job, device)
    resumed_step = checkpoints.restore_checkpoint(trainer).step
    actual_norms = _compute_norms(trainer)
    # Every rank loads rank 0's checkpoint, so this also shows that the ranks had not diverged.
    is_restored = actual_norms.keys() == expected_norms.keys() and all(
        abs(actual_norms[name] - norm) <= _NORM_TOLERANCE * norm
        for name, norm in expected_norms.items()
    )
    *_, state = run_training_loop(trainer, train, dev)
    trainer.close()

    rank_results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(rank_results, (ray.get_runtime_context().get_node_id(), is_restored))
    return {
        "backend": str(dist.get_backend()),
        "node_count": len({node_id for node_id, _ in rank_results}),
        "steps": state.step,
        "annotated_rows": state.annotated_rows,
        "resumed_after_step": resumed_step,
        "is_restored": all(is_rank_restored for _, is_rank_restored in rank_results),
        "skipped_steps": state.skipped_steps,
        "dev_loss": state.evaluations[-1]["loss"],
        "kernels": state.kernels,
    }


def _train_to_checkpoint(
    job: TrainingJob, train: RowStream, dev: RowStream, device: torch.device
) -> dict[str, float]:
    """Train `job` until its first checkpoint, and return the norms of the checkpointed tensors."""
    release_memory()
    trainer = Trainer(job, device)
    states = run_training_loop(trainer, train, dev, requires_commit=lambda state: True)
    with closing(states):  # type: ignore[type-var]
        next(states)
    with closing(trainer):
        return _compute_norms(trainer)


def _compute_norms(trainer: Trainer) -> dict[str, float]:
    """Return the L2 norm of each weight tensor and optimizer state tensor, by name."""
    return {
        name: float(tensor.double().norm()) for name, tensor in iter_checkpoint_tensors(trainer)
    }


def run_stages(
    stages: WorkerStages, train: RowStream, dev: RowStream, device: torch.device
) -> dict[str, Any]:
    """Run `stages` on this worker, and return the `training` and `throughput` results, if any."""
    stages.job.require_shared_directory()
    results = {}
    with convert_out_of_memory_error(stages.job):
        for job in stages.comparison_jobs:
            release_memory()
            train_model(job, train, dev, device)
        if stages.should_train_job:
            results["training"] = train_with_resume(stages.job, train, dev, device)
        if batch_size := stages.timed_batch_size:
            settings = stages.job.settings.train.model_copy(update={"batch_size": batch_size})
            views = islice(iter_epoch_batches(train, settings, epoch=0), _TIMED_BATCH_COUNT)
            batches = [view.read_all() for view in views]
            results["throughput"] = measure_throughput(stages.job, batches, device)
    return results
