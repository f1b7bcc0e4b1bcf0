"""A sweep's directory layout, and the per-trial records from which it resumes."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Literal

from raysuite.storage.atomic import read_json, write_json
from raysuite.storage.cache import get_user_cache_directory
from raysuite.storage.filesystem import Location, is_local, list_children
from raysuite.storage.output_directory import WORK_DIRECTORY
from raysuite.sweeps.plan import PointValues
from raysuite.training.job import RunDirectory

TrialStatus = Literal["waiting", "running", "finished", "stopped", "out_of_time", "failed"]
# "failed" is omitted: the cause may be whatever interrupted the sweep, so such a trial runs again.
COMPLETED_STATUSES = ("finished", "stopped")


@dataclass(frozen=True)
class SweepDirectory:
    """The paths within the staging directory of an unfinished sweep."""

    root: Location
    nonce: str = ""  # distinguishes this sweep from an earlier one with the same `root`
    # Whether default epochs count text beyond the model's input limit, as earlier versions did.
    should_count_unread_text: bool = False

    @property
    def work_directory(self) -> Location:
        """Return the directory of intermediate files, which is deleted when the sweep finishes."""
        return self.root / WORK_DIRECTORY

    @property
    def request_path(self) -> Location:
        """Return the path of the `ResumeManifest`."""
        return self.root / "_request.json"

    @property
    def summary_path(self) -> Location:
        """Return the path of `summary.json`. Once it exists, only the report and cleanup remain."""
        return self.root / "summary.json"

    @property
    def trial_store_directory(self) -> Location:
        return self.work_directory / "ledger"

    @property
    def cache_directory(self) -> Path:
        """Return the local directory for memory-mapped tokens and hidden states.

        If `root` is a URI, each node has its own.
        """
        return (
            self.work_directory
            if is_local(self.work_directory)
            else get_user_cache_directory() / f"sweep-{self.nonce}"
        )

    @property
    def tokens_directory(self) -> Path:
        return self.cache_directory / "tokens"

    @property
    def states_directory(self) -> Path:
        return self.cache_directory / "states"

    @property
    def scratch_directory(self) -> Location:
        """Return the directory for Ray's run metadata, which raysuite never reads."""
        return self.work_directory / "ray"

    @property
    def trials_directory(self) -> Location:
        return self.work_directory / "trials"

    def get_run_directory(
        self, trial_number: int, pretrained_directory: Location | None = None
    ) -> RunDirectory:
        tensorboard_directory = self.root / "tensorboard" / f"trial-{trial_number}"
        return RunDirectory(
            self.trials_directory / str(trial_number), pretrained_directory, tensorboard_directory
        )


@dataclass
class TrialRecord:
    """The status and results of one trial. The field names are the keys of its JSON file."""

    number: int
    point: int
    dataset: str
    values: PointValues
    seed: int
    status: TrialStatus = "waiting"
    metrics: dict[str, float] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)  # separate, so selection cannot use it
    rungs: list[tuple[int, float]] = field(default_factory=list)  # (rung, score) reported to ASHA
    # Resolved settings. `method` is the attribution method.
    head: str | None = None
    encoder: str | None = None
    method: str | None = None
    steps: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0
    error: str | None = None
    clock: float = 0.0  # the sweep's elapsed seconds when this record was saved

    @property
    def has_ended(self) -> bool:
        return self.status not in ("waiting", "running")


@dataclass
class SearchPoint:
    """One hyperparameter configuration on one dataset, with a trial for each seed started."""

    number: int
    dataset: str
    values: PointValues
    trials: list[TrialRecord] = field(default_factory=list)

    @property
    def finished_trials(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status == "finished"]

    def get_scores(self, metric: str) -> list[float]:
        """Return `metric` for each finished trial, or an empty list if any of them lacks it."""
        scores = [trial.metrics.get(metric) for trial in self.finished_trials]
        return [] if None in scores else [score for score in scores if score is not None]

    def compute_mean(self, metric: str) -> float | None:
        """Return the mean of `metric` over the finished trials, or None if it is unavailable."""
        return fmean(scores) if (scores := self.get_scores(metric)) else None


class TrialStore:
    """The trial records of a sweep, persisted as one JSON file per trial in `directory`."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self.trials: list[TrialRecord] = []
        self.points: list[SearchPoint] = []
        paths = [path for path in list_children(directory) if path.stem.isdecimal()]
        for path in sorted(paths, key=lambda path: int(path.stem)):
            self._register_trial(TrialRecord(**read_json(path)))
        self._start_time = time.monotonic() - max((trial.clock for trial in self.trials), default=0)

    @property
    def elapsed_seconds(self) -> float:
        """Return the sweep's running time, including earlier, interrupted attempts."""
        return time.monotonic() - self._start_time

    def add_trial(self, point: SearchPoint, seed: int) -> TrialRecord:
        """Create, save and return a waiting trial of `point` with `seed`."""
        trial = TrialRecord(len(self.trials), point.number, point.dataset, point.values, seed)
        self._register_trial(trial)
        self.save_trial(trial)
        return trial

    def save_trial(self, trial: TrialRecord) -> None:
        """Set `trial.clock` to the sweep's elapsed seconds, and write the trial's JSON file."""
        trial.clock = self.elapsed_seconds
        write_json(self._directory / f"{trial.number}.json", asdict(trial))

    def get_points(self, dataset: str) -> list[SearchPoint]:
        return [point for point in self.points if point.dataset == dataset]

    def _register_trial(self, trial: TrialRecord) -> None:
        """Add `trial` to the in-memory lists, and create its point if that is new."""
        if trial.point == len(self.points):
            self.points.append(SearchPoint(trial.point, trial.dataset, trial.values))
        self.points[trial.point].trials.append(trial)
        self.trials.append(trial)
