"""The progress display that all commands write to standard error."""

import os
import sys
import time
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as RichProgress

_LOG_INTERVAL_SECONDS = 30


class Progress:
    """Shows a live progress bar in a terminal, and periodic log lines elsewhere."""

    def __init__(self, quiet: bool = False) -> None:
        self._stream = stream = sys.stderr
        if stream is sys.__stderr__:
            # Duplicate the descriptor, because standard error is redirected to the log file while
            # Ray runs.
            self._stream = os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")
        self._owns_stream = self._stream is not stream
        self._console = Console(file=self._stream, quiet=quiet, markup=False, highlight=False)
        self._bar = RichProgress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task_id = self._bar.add_task("", total=None, detail="", visible=False)
        self._phase = ""
        self._last_log_time = 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        if self._owns_stream:
            self._stream.close()

    def start_phase(self, name: str) -> None:
        """Reset the progress bar for a new phase called `name`."""
        self._phase, self._last_log_time = name, 0.0
        self._bar.remove_task(self._task_id)
        self._task_id = self._bar.add_task(name, total=None, detail="")
        if not self._console.is_terminal:
            self.log_info(name)

    def report_throughput(
        self, completed_fraction: float, tokens_per_second: float, remaining_seconds: float
    ) -> None:
        """Show the phase's `completed_fraction`, from 0 to 1, with token rate and time left."""
        remaining_time = timedelta(seconds=round(remaining_seconds))
        self.report_progress(
            completed_fraction, f"{tokens_per_second:,.0f} tokens/s, {remaining_time} left"
        )

    def report_progress(self, completed_fraction: float, detail: str) -> None:
        """Show the phase's `completed_fraction`, from 0 to 1, followed by `detail`."""
        self._bar.update(self._task_id, total=1, completed=completed_fraction, detail=detail)
        is_log_due = time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if is_log_due and not self._console.is_terminal:
            self._last_log_time = time.monotonic()
            self.log_info(f"{self._phase}: {completed_fraction:.0%}, {detail}")

    def log_info(self, message: str) -> None:
        """Print `message` on its own line, unless the display is quiet."""
        self._console.print(message, soft_wrap=True, emoji=False)
