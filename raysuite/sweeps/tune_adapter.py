"""Run a sweep's trials on Ray Tune.

Tune only places and reuses the trial actors. Its searcher, scheduler and callbacks here delegate
every decision to `SweepController`.
"""

import time
from typing import Any

import ray.util
from ray import tune
from ray.exceptions import OutOfMemoryError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raysuite.cluster.ray_internals import get_trial_actor_id, read_trial_error
from raysuite.cluster.ray_runtime import override_environment, restore_signal_handlers_on_exit
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.retry import is_retryable_error, require_capacity
from raysuite.cluster.session import describe_root_cause
from raysuite.storage.filesystem import Location, to_ray_storage_path, try_remove_directory
from raysuite.sweeps.controller import SweepController
from raysuite.sweeps.trainable import TrialActor, build_trial_resources
from raysuite.sweeps.trial_store import TrialRecord

_POLL_INTERVAL_SECONDS = 2


def run_trials(
    controller: SweepController,
    workers: WorkerGroupSpec,
    max_concurrent_trials: int,
    scratch_directory: Location,
    is_ray_external: bool,
) -> None:
    """Run the sweep on Ray Tune, reducing the concurrency after each out-of-memory kill.

    If `is_ray_external`, Ray outlives the sweep, so Ctrl-C first releases the trials' resources,
    which takes a few seconds.
    """
    while True:
        searcher = _Searcher(controller, max_concurrent_trials)
        try:
            return _run_tune(searcher, workers, scratch_directory, is_ray_external)
        except RuntimeError as error:
            # Tune aborts when Ray's memory monitor kills a trial, and does not identify it.
            if not isinstance(error.__cause__, OutOfMemoryError):
                raise
        controller.handle_out_of_memory(
            list(searcher.running_trials.values()), max_concurrent_trials
        )
        max_concurrent_trials = max(max_concurrent_trials - 1, 1)


def build_tune_environment(concurrency: int, is_ray_external: bool) -> dict[str, str]:
    """Return the environment variables that configure Ray Tune for `concurrency` trials."""
    return {
        "TUNE_MAX_PENDING_TRIALS_PG": str(concurrency),  # start the actors in parallel
        "TUNE_DISABLE_SIGINT_HANDLER": str(int(not is_ray_external)),
        # The trial store and the trials' TensorBoard events replace Tune's logs and checkpoints.
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
        # Otherwise Tune restarts a preempted trial without limit, and without calling
        # `_RecordingCallback`.
        "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1",
    }


def _run_tune(
    searcher: "_Searcher",
    workers: WorkerGroupSpec,
    scratch_directory: Location,
    is_ray_external: bool,
) -> None:
    """Call `tune.run` once and clean up. Raise `KeyboardInterrupt` if Tune stopped early."""
    environment = build_tune_environment(searcher.max_concurrent_trials, is_ray_external)
    try:
        with override_environment(environment), restore_signal_handlers_on_exit():
            tune.run(
                TrialActor,
                name="sweep",
                search_alg=searcher,
                scheduler=_Scheduler(searcher),
                callbacks=[
                    _RecordingCallback(searcher),
                    _CapacityCallback(workers, searcher.controller),
                ],
                num_samples=-1,
                resources_per_trial=build_trial_resources(workers),
                reuse_actors=True,
                raise_on_failed_trial=False,
                storage_path=to_ray_storage_path(scratch_directory),
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
    finally:
        for group in searcher.placement_groups.values():
            ray.util.remove_placement_group(group)
        try_remove_directory(scratch_directory)
    if not searcher.is_finished:
        raise KeyboardInterrupt
    searcher.controller.finalize_unfinished_trials()


class _Searcher(Searcher):
    """A Tune searcher that takes its trials from a `SweepController`."""

    def __init__(self, controller: SweepController, max_concurrent_trials: int) -> None:
        super().__init__()
        self.controller, self.max_concurrent_trials = controller, max_concurrent_trials
        self.running_trials: dict[str, TrialRecord] = {}
        # The placement groups of multi-worker trials, by the id of the owning `TrialActor`.
        self.placement_groups: dict[Any, Any] = {}
        self.is_finished = False

    def suggest(self, trial_id: str) -> Any:
        """Return the next trial's Tune config, None to wait, or `FINISHED` to end the sweep."""
        if len(self.running_trials) >= self.max_concurrent_trials:
            return None
        if started := self.controller.start_next_trial():
            trial, trial_spec = started
            self.running_trials[trial_id] = trial
            return {"trial": trial.number, "spec_ref": trial_spec.save()}
        self.is_finished = not self.running_trials
        return Searcher.FINISHED if self.is_finished else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing. `_RecordingCallback` handles this, because it also gets a failure's cause."""


class _Scheduler(FIFOScheduler):
    """A Tune scheduler that records each result, and stops trials that the controller has ended."""

    def __init__(self, searcher: _Searcher) -> None:
        super().__init__()
        self._searcher = searcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """Record `result`, and tell Tune to stop the trial if it has ended."""
        record = self._searcher.running_trials[trial.trial_id]
        if "steps" in result:
            self._searcher.controller.record_result(record, result)
        return self.STOP if record.has_ended else self.CONTINUE


class _CapacityCallback(tune.Callback):
    """Raises an error if a trial no longer fits on the alive nodes, where Tune would wait forever.

    The same poll updates the progress display, because a trial reports only after an evaluation.
    """

    def __init__(self, workers: WorkerGroupSpec, controller: SweepController) -> None:
        self._controller = controller
        self._workers, self._last_poll_time = workers, time.monotonic()

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        """Check the cluster's capacity and show progress, at most once per poll interval."""
        if time.monotonic() - self._last_poll_time > _POLL_INTERVAL_SECONDS:
            self._last_poll_time = time.monotonic()
            require_capacity(self._workers)
            self._controller.show_progress()


class _RecordingCallback(tune.Callback):
    """Forwards final results and errors to the controller, and tracks trials' placement groups."""

    def __init__(self, searcher: _Searcher) -> None:
        self._searcher = searcher
        self._actor_ids: dict[str, Any] = {}

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Record the id of the actor that runs `trial`."""
        self._actor_ids[trial.trial_id] = get_trial_actor_id(trial)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        """Record the actor's placement group, and `result` if it is the trial's last."""
        record = self._searcher.running_trials[trial.trial_id]
        if group := result.pop("placement_group", None):
            self._searcher.placement_groups[self._actor_ids[trial.trial_id]] = group
        # Tune does not pass a trial's final result to the scheduler.
        if result["done"] and not record.has_ended:
            self._searcher.controller.record_result(record, result)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Remove `trial` from the running trials."""
        del self._searcher.running_trials[trial.trial_id], self._actor_ids[trial.trial_id]

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Release the trial's placement group, then requeue the trial or mark it as failed."""
        actor_id = self._actor_ids.pop(trial.trial_id, None)
        if group := self._searcher.placement_groups.pop(actor_id, None):
            ray.util.remove_placement_group(group)
        controller = self._searcher.controller
        record = self._searcher.running_trials.pop(trial.trial_id)
        error = read_trial_error(trial)
        if isinstance(error, str):
            controller.handle_worker_failure(record, error)
        elif is_retryable_error(error):
            controller.handle_worker_failure(record, describe_root_cause(error))
        else:
            controller.mark_failed(record, describe_root_cause(error))
