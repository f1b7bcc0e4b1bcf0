"""Logging training metrics to TensorBoard and the progress file without stalling the GPU."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tensorboardX import SummaryWriter
from torch import Tensor

from raysuite.errors import JobError
from raysuite.storage.atomic import write_bytes, write_json
from raysuite.storage.filesystem import is_local
from raysuite.training.job import TrainingJob, TrainingState

LOWER_LEARNING_RATE_HINT = (
    "Lower train.lr, train.head_lr or train.concept_lr, or use deepspeed.precision=float32."
)

_PROGRESS_INTERVAL_SECONDS = 1.0


class _PendingPoint(NamedTuple):
    """A point of the loss curve whose device-to-host copy may still be in progress."""

    step: int
    row_count: int
    annotated_row_count: int
    metric_sums: Tensor  # of `LOGGED_METRICS`; on the host, and valid only after `copy_event`
    copy_event: torch.cuda.Event | None


def to_finite_array(metric_sums: Tensor) -> np.ndarray:
    """Return `metric_sums` as a NumPy array. Raise `JobError` if it contains NaN or infinity."""
    if not metric_sums.isfinite().all():
        raise JobError(f"The loss is NaN or infinite. {LOWER_LEARNING_RATE_HINT}")
    return metric_sums.cpu().numpy()


class LossCurve:
    """Aggregates per-step metric sums into logged points, with asynchronous copies to the host."""

    def __init__(self) -> None:
        self._unlogged_steps: list[tuple[Tensor, int, int]] = []
        self._pending_points: deque[_PendingPoint] = deque()

    def add_step(self, metric_sums: Tensor, row_count: int, annotated_row_count: int) -> None:
        """Add this rank's metric sums for one step. The row counts are of the global batch."""
        self._unlogged_steps.append((metric_sums, row_count, annotated_row_count))

    def start_point_transfer(self, step: int) -> None:
        """Reduce the unlogged steps to one point, and start copying it to the host.

        All ranks must call this together.
        """
        metric_sums, row_count, annotated_row_count = self._reduce_unlogged_steps()
        self._unlogged_steps = []
        host_sums = metric_sums.to("cpu", non_blocking=True)
        copy_event = torch.cuda.current_stream().record_event() if metric_sums.is_cuda else None
        self._pending_points.append(
            _PendingPoint(step, row_count, annotated_row_count, host_sums, copy_event)
        )

    def export_unlogged_sums(self) -> list[float]:
        """Return the row counts and metric sums since the last point, to store in a checkpoint.

        All ranks must call this together.
        """
        if not self._unlogged_steps:
            return []
        metric_sums, row_count, annotated_row_count = self._reduce_unlogged_steps()
        return [row_count, annotated_row_count, *to_finite_array(metric_sums).tolist()]

    def restore_unlogged_sums(self, unlogged_sums: list[float], device: torch.device) -> None:
        """Restore the result of `export_unlogged_sums`. Only rank 0 holds the metric sums."""
        if unlogged_sums:
            row_count, annotated_row_count, *metric_sums = unlogged_sums
            local_sums = torch.tensor(metric_sums, device=device) * (dist.get_rank() == 0)
            self.add_step(local_sums, int(row_count), int(annotated_row_count))

    def collect_ready_points(self) -> list[dict[str, float]]:
        """Remove and return the points that have reached the host, as `step` and metric means."""
        points = []
        while self._pending_points and (
            (event := self._pending_points[0].copy_event) is None or event.query()
        ):
            step, row_count, annotated_count, metric_sums, _ = self._pending_points.popleft()
            loss, diversity, opinion_share = to_finite_array(metric_sums).tolist()
            points.append(
                {"step": step, "loss": loss / row_count, "diversity": diversity / row_count}
            )
            if annotated_count:
                points[-1] |= {
                    "opinion_share": opinion_share / annotated_count,
                    "annotated_rows": annotated_count,
                }
        return points

    def wait_for_transfers(self) -> None:
        """Block until all pending points have been copied to the host."""
        for point in self._pending_points:
            if point.copy_event:
                point.copy_event.synchronize()

    def _reduce_unlogged_steps(self) -> tuple[Tensor, int, int]:
        """Return the metric sums over all ranks and the row counts of the unlogged steps."""
        step_sums, row_counts, annotated_row_counts = zip(*self._unlogged_steps, strict=True)
        dist.all_reduce(metric_sums := torch.stack(step_sums).sum(dim=0))
        return metric_sums, sum(row_counts), sum(annotated_row_counts)


class MetricsLogger:
    """Writes TensorBoard events and the progress file. Only a rank with `is_writer` writes."""

    def __init__(self, job: TrainingJob, state: TrainingState, is_writer: bool) -> None:
        self._job, self._state, self._is_writer = job, state, is_writer
        self._temporary_directory = None if is_local(job.directory.events) else TemporaryDirectory()
        self._summary_writer = self._create_summary_writer()
        self._start_step, self._start_token_count = state.step, state.tokens
        self._start_time, self._last_progress_time = time.monotonic(), 0.0
        # A background thread writes the progress file, so that a slow or failed write cannot affect
        # a step.
        self._executor = ThreadPoolExecutor(1)
        self._progress_future: Future[None] | None = None

    def log_scalars(self, section: str, point: dict[str, float]) -> None:
        """Log each value of `point` as the TensorBoard scalar `section/name` at `point["step"]`."""
        for name in point.keys() - {"step"}:
            self._summary_writer.add_scalar(f"{section}/{name}", point[name], point["step"])

    def report_progress(self) -> None:
        """Write the progress file in the background, at most once per second."""
        now, state, total_steps = time.monotonic(), self._state, self._job.total_steps
        is_idle = self._progress_future is None or self._progress_future.done()
        if (
            self._is_writer
            and is_idle
            and now - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS
        ):
            self._last_progress_time = now
            seconds_per_step = (now - self._start_time) / (state.step - self._start_step)
            progress = {
                "completed_fraction": state.step / total_steps,
                "tokens_per_second": (state.tokens - self._start_token_count)
                / (now - self._start_time),
                "remaining_seconds": seconds_per_step * (total_steps - state.step),
            }
            self._progress_future = self._executor.submit(
                write_json, self._job.directory.progress_path, progress
            )

    def flush(self) -> None:
        """Write buffered events to the run directory, uploading them if it is remote.

        Call this before a checkpoint, because a resumed run logs only the later steps.
        """
        if not self._temporary_directory:
            return self._summary_writer.flush()
        # A remote file cannot be appended to, and only `close` drains the writer's queue.
        self._summary_writer.close()
        for file in Path(self._temporary_directory.name).iterdir():
            write_bytes(self._job.directory.events / file.name, file.read_bytes())
            file.unlink()
        self._summary_writer = self._create_summary_writer()

    def close(self) -> None:
        self._executor.shutdown()
        self._summary_writer.close()
        if self._temporary_directory:
            self._temporary_directory.cleanup()

    def _create_summary_writer(self) -> SummaryWriter:
        return SummaryWriter(
            self._temporary_directory.name
            if self._temporary_directory
            else str(self._job.directory.events),
            purge_step=self._state.step + 1,  # hides what an interrupted run logged past this step
            flush_secs=10,
            # The default file name changes once per second, and a file with the same name would be
            # overwritten.
            filename_suffix=f".{time.time_ns()}",
            write_to_disk=self._is_writer,
        )
