"""The driver side of a sweep: start trials, record their results, and export the best."""

import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raysuite.cluster.retry import RetryPolicy
from raysuite.cluster.session import describe_root_cause
from raysuite.data.corpus import Corpus, count_read_characters
from raysuite.errors import UserError
from raysuite.inference.checkpoint import open_temporary_checkpoint
from raysuite.inference.evaluation import ReduceOptions, evaluate_corpora
from raysuite.inference.execution import select_executor
from raysuite.models.saved_model import SavedModel
from raysuite.progress import Progress
from raysuite.scoring.assessment import METRICS_FILE_NAME
from raysuite.scoring.interface import FaithfulnessConfig, ScoringRequest
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import (
    Location,
    copy_file,
    is_transient_error,
    list_children,
    remove_path,
    try_remove_directory,
)
from raysuite.storage.fingerprints import is_input_changed_error
from raysuite.sweeps.plan import SweepPlan
from raysuite.sweeps.preparation import TrialSpecBuilder
from raysuite.sweeps.search import (
    TEST_METRICS,
    TrialGenerator,
    compute_pareto_front,
    extract_metrics,
    record_rung_score,
    select_best_trial,
)
from raysuite.sweeps.trainable import TrialSpec
from raysuite.sweeps.trial_store import (
    SearchPoint,
    SweepDirectory,
    TrialRecord,
    TrialStatus,
    TrialStore,
)
from raysuite.training.job import RunDirectory
from raysuite.training.metrics_file import write_metrics
from raysuite.training.preparation import list_best_model_files


def export_best_trial(
    trial_spec: TrialSpec,
    test_corpus: Corpus | None,
    output_directory: Location,
    progress: Progress,
) -> dict[str, Any]:
    """Export a finished trial as a run in `output_directory`, and return its `metrics.json`.

    Score `test_corpus`, or the dev corpus if it is None, with the baseline check.
    """
    run_directory = trial_spec.job.directory
    settings = trial_spec.job.settings
    model_directory = RunDirectory(output_directory).model
    metrics = read_json(run_directory.root / METRICS_FILE_NAME)
    summaries = metrics["splits"]
    remove_path(output_directory)  # left by an interrupted export
    files = list_best_model_files(run_directory, metrics["training"]["best_step"])
    statistics_files = {file.name: file for file in list_children(trial_spec.statistics_directory)}
    for name, file in (files | statistics_files).items():
        copy_file(file, model_directory / name)
    copy_file(run_directory.root / "config.yaml", output_directory / "config.yaml")
    # Trials skip the baseline check to save time, so it runs here for the selected trial.
    model, corpus = SavedModel.open(model_directory), test_corpus or trial_spec.dev_corpus
    faithfulness_config = None
    if test_corpus and trial_spec.should_measure_faithfulness:
        faithfulness_config = FaithfulnessConfig.with_all_metrics(
            test_corpus.name, settings.audit
        ).with_row_limit(test_corpus, settings.audit)
    request = ScoringRequest(
        settings.audit, faithfulness_config=faithfulness_config
    ).with_baseline_check(corpus)
    character_count = count_read_characters([corpus], model.settings)
    executor = select_executor(model, character_count, settings, progress)
    with open_temporary_checkpoint() as checkpoint:
        scored = evaluate_corpora(executor, [corpus], request, ReduceOptions(), checkpoint)
    summary = scored.summaries[corpus.name]
    summaries[corpus.name] = summary | summaries.get(corpus.name, {})
    replace(model, baseline_check=summary.get("trust")).write_metadata()
    return write_metrics(output_directory, metrics["labels"], summaries, metrics["training"])


class SweepController:
    """Starts trials, records their results, and deletes models that can no longer be selected."""

    def __init__(
        self,
        plan: SweepPlan,
        trial_store: TrialStore,
        sweep_directory: SweepDirectory,
        spec_builder: TrialSpecBuilder,
        progress: Progress,
    ) -> None:
        self._plan, self._trial_store, self._sweep_directory = plan, trial_store, sweep_directory
        self._spec_builder, self._progress = spec_builder, progress
        self._search = TrialGenerator(plan, trial_store)
        self._retry_policies: dict[int, RetryPolicy] = {}  # by trial number
        # The first error that prevented a trial from starting.
        self.first_user_error: UserError | None = None
        # The error message of a trial whose input files changed.
        self._input_change_message: str | None = None

    def start_next_trial(self) -> tuple[TrialRecord, TrialSpec] | None:
        """Prepare the next trial and mark it as running. Return None if none can start now.

        A trial whose preparation raises an error is marked as failed and skipped.
        """
        if self._input_change_message:  # otherwise the selection would silently omit that trial
            raise UserError(self._input_change_message)
        while trial := self._search.get_next_trial():
            try:
                trial_spec = self._spec_builder.prepare_trial(trial)
            except Exception as error:
                if is_transient_error(error):
                    raise  # the sweep retries, and the trial stays unfinished in the trial store
                traceback.print_exception(error)
                if isinstance(error, UserError):
                    self.first_user_error = self.first_user_error or error
                self.mark_failed(trial, describe_root_cause(error))
                continue
            settings = trial_spec.job.settings
            trial.head, trial.encoder = settings.model.head, settings.model.encoder
            trial.method = settings.audit.method
            trial.status, trial.error = "running", None
            return trial, trial_spec
        return None

    def record_result(self, trial: TrialRecord, result: dict[str, Any]) -> None:
        """Store a trial's report, and end the trial if it is done, pruned or out of time."""
        trial.metrics, trial.steps = extract_metrics(result), result["steps"]
        trial.test = extract_metrics(result, TEST_METRICS)
        trial.seconds += result["time_this_iter_s"]
        trial.training_seconds = result["training_seconds"]
        score = trial.metrics.get(self._plan.pruning_metric)
        if result["done"]:
            self._finalize_trial(trial, "finished")
        elif (
            "rung" in result
            and score is not None
            and not record_rung_score(self._plan, self._trial_store, trial, result["rung"], score)
        ):
            self._finalize_trial(trial, "stopped")
        elif self._search.is_out_of_time:
            self._finalize_trial(trial, "out_of_time")
        else:
            self._trial_store.save_trial(trial)
            self.show_progress()

    def mark_failed(self, trial: TrialRecord, cause: str) -> None:
        """End `trial` with the status "failed" and the error message `cause`."""
        if is_input_changed_error(cause):
            self._input_change_message = cause
        trial.metrics, trial.error = {}, cause
        self._finalize_trial(trial, "failed")

    def handle_worker_failure(self, trial: TrialRecord, cause: str) -> None:
        """Requeue `trial` after its worker or node died, to resume from its last checkpoint.

        Mark it as failed after more than `cluster.retries` failures at the same checkpoint.
        """
        run_directory = self._sweep_directory.get_run_directory(trial.number)
        new_policy = RetryPolicy(
            self._plan.cluster.retries,
            self._progress.log_info,
            lambda: run_directory.load_state().step,
        )
        if not self._retry_policies.setdefault(trial.number, new_policy).record_failure():
            return self.mark_failed(trial, cause)
        self._progress.log_info(f"Trial {trial.number} lost its worker, and will resume.")
        self._search.reset_for_retry(trial)

    def handle_out_of_memory(
        self, running_trials: list[TrialRecord], max_concurrent_trials: int
    ) -> None:
        """Requeue `running_trials` after an out-of-memory kill, or fail them at concurrency 1."""
        if max_concurrent_trials > 1:
            self._progress.log_info(
                f"Out of memory. Continuing with {max_concurrent_trials - 1} trials at a time."
            )
        for trial in (trial for trial in running_trials if not trial.has_ended):
            if max_concurrent_trials > 1:
                self._search.reset_for_retry(trial)
            else:
                self.mark_failed(trial, "The machine ran out of memory. Lower train.batch_tokens.")

    def finalize_unfinished_trials(self) -> None:
        """End the interrupted trials that were not restarted before the sweep's time limit."""
        for trial in self._trial_store.trials:
            if not trial.has_ended:
                self._finalize_trial(trial, "failed" if trial.error else "out_of_time")

    def select_retained_trial(self, point: SearchPoint) -> TrialRecord:
        """Return the best finished trial of `point` whose run directory still exists."""
        trials_on_disk = [
            trial
            for trial in point.finished_trials
            if (
                self._sweep_directory.get_run_directory(trial.number).root / METRICS_FILE_NAME
            ).exists()
        ]
        return select_best_trial(point, trials_on_disk, self._plan.sweep)

    def _finalize_trial(self, trial: TrialRecord, status: TrialStatus) -> None:
        """Save `trial` with `status`, unpin its cache entries and delete unneeded runs."""
        trial.status = status
        self._trial_store.save_trial(trial)
        self._spec_builder.feature_cache.release_trial(trial.number)
        self._delete_unneeded_runs(trial.dataset)
        self._progress.log_info(_describe_trial(trial, self._plan.pruning_metric))
        self.show_progress()

    def _delete_unneeded_runs(self, dataset: str) -> None:
        """Delete the run directories of trials that can no longer be selected for `dataset`."""
        complete_points = list(
            filter(self._search.is_point_complete, self._trial_store.get_points(dataset))
        )
        # A resumed sweep reruns a point's failed seeds, after which the point may be the best.
        partly_finished_points = [
            candidate
            for candidate in complete_points
            if 0 < len(candidate.finished_trials) < len(candidate.trials)
        ]
        retained_points = (
            *compute_pareto_front(complete_points, self._plan.sweep),
            *partly_finished_points,
        )
        retained_numbers = {self.select_retained_trial(point).number for point in retained_points}
        discarded_numbers = {
            trial.number for point in complete_points for trial in point.trials
        } - retained_numbers
        for run_directory in list_children(self._sweep_directory.trials_directory):
            trial = self._trial_store.trials[int(run_directory.name)]
            if trial.number in discarded_numbers or (
                trial.has_ended and trial.status != "finished"
            ):
                try_remove_directory(run_directory)

    def show_progress(self) -> None:
        """Report the sweep's progress.

        A running trial counts by its fraction of completed steps.
        """
        trials, max_trial_count = self._trial_store.trials, self._search.max_trial_count
        ended_count = sum(trial.has_ended for trial in trials)
        running_fractions = {
            trial.number: fraction
            for trial in trials
            if trial.status == "running" and (fraction := self._read_trial_progress(trial))
        }
        if not ended_count and not running_fractions:
            return  # the first trials are still loading
        time_limit_minutes = self._plan.sweep.minutes
        time_fraction = (
            self._trial_store.elapsed_seconds / 60 / time_limit_minutes if time_limit_minutes else 0
        )
        trial_fraction = (
            (ended_count + sum(running_fractions.values())) / max_trial_count
            if max_trial_count
            else 0
        )
        detail = (
            f"{ended_count:,}{f' of {max_trial_count:,}' if max_trial_count else ''} trials ended"
        )
        if running_fractions:
            trial_number = min(running_fractions)
            detail += f", trial {trial_number} at {running_fractions[trial_number]:.0%}"
        self._progress.report_progress(min(max(trial_fraction, time_fraction), 1), detail)

    def _read_trial_progress(self, trial: TrialRecord) -> float:
        """Return the fraction of training steps that `trial` has completed, or 0 if unknown."""
        # The file is missing before the first step, and one from an earlier version has other keys.
        with suppress(OSError, ValueError, KeyError):
            run_directory = self._sweep_directory.get_run_directory(trial.number)
            return read_json(run_directory.progress_path)["completed_fraction"]
        return 0.0


def _describe_trial(trial: TrialRecord, metric: str) -> str:
    """Format a log line with the trial's status, settings, and `metric` score or error."""
    assignments = [
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in trial.values.items()
    ]
    settings_text = " ".join(
        filter(None, [trial.dataset, *assignments, f"train.seed={trial.seed}"])
    )
    metric = metric if metric in trial.metrics else "macro_f1"
    score_text = f"{metric} {trial.metrics[metric]:.4f}" if trial.metrics else "no score"
    status = trial.status.replace("_", " ")
    return f"Trial {trial.number} {status} ({settings_text}): {trial.error or score_text}"
