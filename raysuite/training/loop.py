"""The training loop, which each worker runs inside a torch process group."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from raysuite.errors import UserError
from raysuite.models.kernels import is_out_of_memory
from raysuite.training import checkpoints
from raysuite.training.data_loader import RowStream, iter_epoch_batches, iter_windows
from raysuite.training.job import TrainingJob, TrainingState
from raysuite.training.metrics_logger import LossCurve, MetricsLogger
from raysuite.training.row_view import RowView
from raysuite.training.rows import AnnotationSelection, RowTokenizer
from raysuite.training.trainer import Trainer

_LOSS_CURVE_POINT_COUNT = 100
_DEV_WINDOW_ROW_COUNT = 8192


@contextmanager
def convert_out_of_memory_error(job: TrainingJob) -> Iterator[None]:
    """Convert an out-of-memory error into a `UserError` that names the settings to change."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        # Activation checkpointing does not apply to second-order micro-batches.
        alternative_advice = (
            "lower model.max_length"
            if job.settings.iega.fraction
            else "set deepspeed.activation_checkpointing=true"
        )
        if (window_count := job.settings.model.window_count) > 1:
            # A micro-batch never splits a document.
            alternative_advice += f", or for long documents lower model.windows from {window_count}"
        raise UserError(
            f"A micro-batch ran out of memory. Lower train.batch_tokens, or {alternative_advice}, "
            "and repeat the command."
        ) from error


def train_model(
    job: TrainingJob, train_stream: RowStream, dev_stream: RowStream, device: torch.device
) -> None:
    """Create a `Trainer` for `job` and run the training loop to completion on this rank."""
    with convert_out_of_memory_error(job), closing(Trainer(job, device)) as trainer:
        for _ in run_training_loop(trainer, train_stream, dev_stream):
            pass


def run_training_loop(
    trainer: Trainer,
    train_stream: RowStream,
    dev_stream: RowStream,
    requires_commit: Callable[[TrainingState], bool] = lambda state: False,
) -> Iterator[TrainingState]:
    """Train from the last checkpoint, and yield the state after each dev evaluation.

    The final state, and one for which `requires_commit` is true, is committed before it is yielded.
    Any other is saved in the background when the caller continues, so a pruned trial writes no
    checkpoint. No write is pending during a yield, when the caller may delete the run directory.
    """
    job, settings = trainer.job, trainer.job.settings.train
    log_interval = max(job.total_steps // _LOSS_CURVE_POINT_COUNT, 1)
    state = checkpoints.restore_checkpoint(trainer)
    loss_curve, row_tokenizer = LossCurve(), RowTokenizer(job, AnnotationSelection.create_empty())
    train_tokenizer = replace(row_tokenizer, applies_repair=job.repairs_each_epoch)
    loss_curve.restore_unlogged_sums(state.unlogged, trainer.device)
    timer = checkpoints.CheckpointTimer(trainer, state.step)

    with (
        closing(MetricsLogger(job, state, is_writer=trainer.rank == 0)) as metrics_logger,
        closing(checkpoints.CheckpointWriter(trainer)) as checkpoint_writer,
    ):
        step_start_time = time.perf_counter()
        for rows in _iter_remaining_batches(state.step, job, train_stream):
            epoch = state.step // job.steps_per_epoch
            if job.repairs_each_epoch and epoch != train_tokenizer.epoch:
                train_tokenizer = replace(train_tokenizer, epoch=epoch)
            state.step += 1
            batch = rows.ensure_tokenized(train_tokenizer)
            annotated_count = int(batch.is_annotated.sum())
            skipped_count = trainer.engine.skipped_steps
            loss_curve.add_step(trainer.train_step(batch, state.step), len(batch), annotated_count)
            if trainer.engine.skipped_steps > skipped_count:
                state.record_skipped_step()
            if state.step <= job.steps_per_epoch:
                state.annotated_rows += annotated_count

            is_last_step = state.step == job.total_steps
            should_evaluate = is_last_step or state.step % settings.eval_steps == 0
            if should_evaluate or state.step % log_interval == 0:
                loss_curve.start_point_transfer(state.step)
            if should_save := should_evaluate or timer.is_due(state.step):
                loss_curve.wait_for_transfers()
            for point in loss_curve.collect_ready_points():
                state.losses.append(point)
                metrics_logger.log_scalars("train", point)
            state.tokens += int(batch.lengths.sum())
            state.seconds += time.perf_counter() - step_start_time
            step_start_time = time.perf_counter()
            metrics_logger.report_progress()
            checkpoint_writer.raise_if_failed()

            if should_evaluate:
                evaluation = trainer.evaluate(
                    window.ensure_tokenized(row_tokenizer)
                    for window in iter_windows(dev_stream, _DEV_WINDOW_ROW_COUNT)
                )
                metrics_logger.log_scalars("dev", {"step": state.step, **evaluation})
                state.record_evaluation(evaluation)
                state.finished = (
                    is_last_step or 0 < settings.patience <= state.evaluations_since_best
                )
            if should_save:
                state.unlogged = loss_curve.export_unlogged_sums()
                state.kernels = trainer.describe_kernels()
                metrics_logger.flush()
                if is_blocking := should_evaluate and (state.finished or requires_commit(state)):
                    checkpoint_writer.start_save(state)
                if should_evaluate:
                    checkpoint_writer.wait_for_commit()
                    yield state
                if state.finished:
                    return
                if not is_blocking:
                    checkpoint_writer.start_save(state)
                timer.restart(state.step)
                step_start_time = time.perf_counter()
    raise AssertionError(f"The training data ended at step {state.step} of {job.total_steps}.")


def _iter_remaining_batches(
    step: int, job: TrainingJob, train_stream: RowStream
) -> Iterator[RowView]:
    """Return an iterator over the run's global batches, without the first `step` of them."""
    first_epoch, completed_batch_count = divmod(step, job.steps_per_epoch)
    epochs = range(first_epoch, job.total_steps // job.steps_per_epoch)
    batches = (
        batch
        for epoch in epochs
        for batch in iter_epoch_batches(train_stream, job.settings.train, epoch)
    )
    return itertools.islice(batches, completed_batch_count, None)
