"""The Ray Tune actor that runs trials, and the specification that it receives for each one."""

import hashlib
import math
import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import tune

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.worker import init_single_worker
from raysuite.data.corpus import Corpus
from raysuite.errors import JobError, UserError
from raysuite.imports import import_without_gc
from raysuite.storage.atomic import write_bytes
from raysuite.storage.filesystem import Location
from raysuite.sweeps.trial_store import SweepDirectory
from raysuite.training.job import OUTPUT_NOT_SHARED_MESSAGE, TrainingJob

if TYPE_CHECKING:
    from raysuite.cluster.worker_group import PersistentWorkerGroup

_GPU_FRACTION_RESOLUTION = 10_000  # Ray's smallest resource fraction is 1/10,000


@dataclass(frozen=True)
class TrialSpec:
    """Everything that a worker needs to run one trial."""

    job: TrainingJob
    workers: WorkerGroupSpec
    train_corpus: Corpus
    dev_corpus: Corpus
    test_corpus: Corpus | None  # None unless `sweep.test` is set
    sweep_directory: SweepDirectory
    tokens_key: str
    states_key: str | None  # None unless the encoder is frozen
    max_state_bytes: float  # the limit for all cached hidden states, including other trials'
    should_measure_faithfulness: bool
    rung_fractions: list[float]
    pruning_metric: str

    @property
    def corpora(self) -> list[Corpus]:
        return [
            corpus for corpus in (self.train_corpus, self.dev_corpus, self.test_corpus) if corpus
        ]

    @property
    def tokens_directory(self) -> Path:
        """Return the directory of this trial's cached tokens."""
        return self.sweep_directory.tokens_directory / self.tokens_key

    @property
    def states_directory(self) -> Path | None:
        """Return the directory of cached hidden states, or None unless the encoder is frozen."""
        return self.sweep_directory.states_directory / self.states_key if self.states_key else None

    @property
    def statistics_directory(self) -> Location:
        """Return the directory of the metadata and training statistics that complete the model."""
        return self.job.directory.root / "statistics"

    def save(self) -> "TrialSpecRef":
        """Pickle this spec into the run directory, and return a reference to it.

        Tune keeps every trial's config in memory until the sweep ends, so the config holds only the
        reference.
        """
        write_bytes(path := self.job.directory.root / "order.pickle", content := pickle.dumps(self))
        return TrialSpecRef(path, hashlib.sha256(content).hexdigest())


@dataclass(frozen=True)
class TrialSpecRef:
    """The path and SHA-256 checksum of a pickled `TrialSpec`."""

    path: Location
    checksum: str  # prevents anyone with write access to the storage from injecting a pickle

    def load_spec(self) -> TrialSpec:
        """Verify the file's checksum, and unpickle the `TrialSpec`."""
        if not self.path.exists():
            raise UserError(OUTPUT_NOT_SHARED_MESSAGE)
        if hashlib.sha256(content := self.path.read_bytes()).hexdigest() != self.checksum:
            raise JobError(f"Checksum mismatch: another process has changed {self.path}.")
        return pickle.loads(content)


def build_trial_resources(workers: WorkerGroupSpec) -> tune.PlacementGroupFactory:
    """Return the resources that Tune reserves for one `TrialActor`."""
    if workers.count > 1:
        # The actor only coordinates Ray Train workers, and a CPU for it would be unavailable to
        # them. Tune requires a nonempty request.
        return tune.PlacementGroupFactory([{"memory": 2**20}])
    gpu_fraction = (
        math.floor(_GPU_FRACTION_RESOLUTION / workers.workers_per_gpu) / _GPU_FRACTION_RESOLUTION
    )
    return tune.PlacementGroupFactory(
        [{"CPU": workers.cpus_per_worker, "GPU": gpu_fraction * workers.use_gpu}]
    )


class TrialActor(tune.Trainable):
    """A reusable Tune actor that trains in its own process or coordinates Ray Train workers."""

    def setup(self, config: dict[str, Any]) -> None:
        """Initialize the actor's state, without starting a worker group or a trial."""
        self._worker_group: PersistentWorkerGroup | None = None
        self._runner: Callable[[TrialSpecRef | None], dict[str, Any]] | None = None
        self._has_trial_started = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Accept reuse of this actor for a new trial."""
        self._has_trial_started = False
        return True

    def step(self) -> dict[str, Any]:
        """Start the runner if necessary. Otherwise train until the next report, and return it."""
        if self._runner is None or (self._worker_group and not self._worker_group.try_acquire()):
            return self._start_runner()
        new_spec_ref = None if self._has_trial_started else self.config["spec_ref"]
        self._has_trial_started = True
        return self._runner(new_spec_ref)

    def cleanup(self) -> None:
        """Close the actor's worker group, if it has one."""
        if self._worker_group:
            self._worker_group.close()

    def _start_runner(self) -> dict[str, Any]:
        """Create a local `TrialRunner` or a worker group, and return a startup report for Tune."""
        trial_spec, self._has_trial_started = self.config["spec_ref"].load_spec(), False
        if trial_spec.workers.count == 1:
            self._runner = _create_runner(init_single_worker(trial_spec.workers))
            return {"started": True}
        from raysuite.cluster.worker_group import PersistentWorkerGroup

        scratch_directory = trial_spec.sweep_directory.scratch_directory / uuid.uuid4().hex
        self._runner = self._worker_group = PersistentWorkerGroup(
            _create_runner, trial_spec.workers, scratch_directory
        )
        return {"started": True, "placement_group": self._worker_group.placement_group}


def _create_runner(device: Any) -> Any:
    """Create a `TrialRunner`. The import is deferred because it loads DeepSpeed."""
    return import_without_gc("raysuite.sweeps.runner").TrialRunner(device)
