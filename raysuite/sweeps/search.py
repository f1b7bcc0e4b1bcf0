"""The search logic of a sweep: its metrics, the ranking of points, and the order of trials."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from raysuite.config.command_settings import SweepMetric, SweepSettings
from raysuite.config.schema import Settings
from raysuite.data.corpus import Corpus
from raysuite.sweeps.plan import SweepPlan
from raysuite.sweeps.trial_store import COMPLETED_STATUSES, SearchPoint, TrialRecord, TrialStore

DEV_METRICS: tuple[str, ...] = get_args(SweepMetric)
TRAINING_LOOP_METRICS = ("accuracy", "macro_f1")  # computed at every dev evaluation
# These metrics need six additional scoring passes over the dev corpus.
FAITHFULNESS_METRICS = ("aopc", "post_hoc_accuracy", "flip_rate")
METRIC_TOP_K = 5  # the k of top-k metrics
LOWER_IS_BETTER = ("concept_overlap",)
_KEYWORD_METRICS = ("concept_overlap", "concept_balance", "coherence")
_ERROR_RATE_METRICS = ("error_when_consistent", "error_when_inconsistent")
TEST_METRICS = tuple(
    f"test_{name}" for name in (*DEV_METRICS, *_ERROR_RATE_METRICS) if name not in _KEYWORD_METRICS
)

_ROUNDING_EPSILON = 1e-9
_MAX_CONSECUTIVE_FAILURES = 20  # ends a sampled search, which otherwise might never end


def to_signed_score(metric: str, value: float) -> float:
    """Return `value`, negated if lower is better for `metric`, so that higher is always better."""
    return -value if metric in LOWER_IS_BETTER else value


def extract_metrics(
    summary: dict[str, Any], metric_names: tuple[str, ...] = DEV_METRICS
) -> dict[str, float]:
    """Return the `metric_names` present in a corpus summary, with top-k ones at `METRIC_TOP_K`."""
    metrics = {name: summary[name] for name in metric_names if summary.get(name) is not None}
    return {
        name: value[str(METRIC_TOP_K)] if isinstance(value, dict) else value
        for name, value in metrics.items()
    }


def extract_test_metrics(summary: dict[str, Any]) -> dict[str, float]:
    """Return the metrics of a test corpus summary, with `test_` prefixed to their names."""
    return extract_metrics({f"test_{name}": value for name, value in summary.items()}, TEST_METRICS)


def find_missing_requirement(
    metric: str | None, settings: Settings, dev_corpus: Corpus
) -> str | None:
    """Describe what a trial lacks in order to report `metric`, or return None if nothing."""
    has_concepts = settings.model.head == "aan" and settings.model.concepts > 1
    if metric in ("concept_overlap", "concept_balance") and not has_concepts:
        return "model.head=aan with two or more concepts"
    if metric in ("mrr", "hit_rate") and not dev_corpus.stats.annotated_row_count:
        return "opinion words in the dev data"
    return None


def rank_points(points: Sequence[SearchPoint], sweep: SweepSettings) -> list[SearchPoint]:
    """Sort one dataset's points, best first.

    The order is by completeness, then by whether the constraint is met, then by the objective. Ties
    go to the higher macro-F1, then to the earlier point.
    """
    feasible_numbers = {point.number for point in _filter_feasible_points(points, sweep)}

    def get_sort_key(point: SearchPoint) -> tuple[object, ...]:
        """Order by completeness, then feasibility, then objective. A higher key is better."""
        is_feasible = point.number in feasible_numbers
        constraint_score = _compute_signed_mean(point, sweep.constraint)
        objective_score = (
            _compute_signed_mean(point, sweep.objective)
            if is_feasible or not sweep.constraint
            else constraint_score
        )
        rung_count = max(len(trial.rungs) for trial in point.trials)
        macro_f1 = _compute_signed_mean(point, "macro_f1")
        return (
            _get_completeness_key(point, sweep),
            is_feasible,
            objective_score,
            constraint_score,
            macro_f1,
            rung_count,
            -point.number,
        )

    return sorted(points, key=get_sort_key, reverse=True)


def compute_pareto_front(points: Sequence[SearchPoint], sweep: SweepSettings) -> list[SearchPoint]:
    """Return the points that could still rank first, whichever points are added later.

    A later point can only tighten the constraint, so these are the feasible points that no other
    point dominates in both the objective and the constraint.
    """
    pareto_front: list[SearchPoint] = []
    for point in rank_points(_filter_feasible_points(points, sweep), sweep):
        if not pareto_front or _compute_signed_mean(point, sweep.constraint) > _compute_signed_mean(
            pareto_front[-1], sweep.constraint
        ):
            pareto_front.append(point)
    return pareto_front


def select_best_trial(
    point: SearchPoint, trials: Sequence[TrialRecord], sweep: SweepSettings
) -> TrialRecord:
    """Return the best of `trials`, which are finished trials of `point`, by `rank_points`."""
    single_trial_points = [replace(point, number=trial.number, trials=[trial]) for trial in trials]
    return rank_points(single_trial_points, sweep)[0].trials[0]


def _filter_feasible_points(
    points: Sequence[SearchPoint], sweep: SweepSettings
) -> list[SearchPoint]:
    """Return the most complete points within `sweep.tolerance` of their best constraint score."""
    completeness_keys = [_get_completeness_key(point, sweep) for point in points]
    max_completeness = max(completeness_keys, default=None)
    candidates = [
        candidate
        for candidate, completeness in zip(points, completeness_keys, strict=True)
        if completeness == max_completeness and candidate.finished_trials
    ]
    constraint_scores = [_compute_signed_mean(point, sweep.constraint) for point in candidates]
    min_score = max(constraint_scores, default=0) - sweep.tolerance - _ROUNDING_EPSILON
    return [
        point
        for point, score in zip(candidates, constraint_scores, strict=True)
        if score >= min_score
    ]


def _get_completeness_key(point: SearchPoint, sweep: SweepSettings) -> tuple[bool, int]:
    """Return a sort key that ranks points with a missing metric or seed below complete points."""
    required_metrics = filter(None, (sweep.objective, sweep.constraint))
    return all(map(point.get_scores, required_metrics)), len(point.finished_trials)


def _compute_signed_mean(point: SearchPoint, metric: str | None) -> float:
    """Return the mean of `metric` over seeds, signed so higher is better, or -inf if missing."""
    mean = point.compute_mean(metric) if metric else None
    return -math.inf if metric is None or mean is None else to_signed_score(metric, mean)


def record_rung_score(
    plan: SweepPlan, trial_store: TrialStore, trial: TrialRecord, rung: int, score: float
) -> bool:
    """Append `score` at `rung` to `trial.rungs`, and return whether ASHA lets `trial` continue.

    It continues if `score` is in the top 1 / `sweep.reduction` of the earlier scores at this rung
    on its dataset. Those are read from `trial_store`, so decisions persist across a resume.
    """
    # A restarted trial has already passed the rungs that it recorded.
    if any(rung <= recorded_rung for recorded_rung, _ in trial.rungs):
        return True
    earlier_scores = [
        to_signed_score(plan.pruning_metric, recorded_score)
        for other_trial in trial_store.trials
        for recorded_rung, recorded_score in other_trial.rungs
        if recorded_rung == rung and other_trial.dataset == trial.dataset
    ]
    trial.rungs.append((rung, score))
    if not earlier_scores:
        return True
    cutoff = float(np.nanpercentile(earlier_scores, (1 - 1 / plan.sweep.reduction) * 100))
    if plan.sweep.constraint is not None:
        # A trial within `sweep.tolerance` of the best constraint score can be selected at any rank.
        cutoff = min(cutoff, float(np.nanmax(earlier_scores)) - plan.sweep.tolerance)
    is_pruned = to_signed_score(plan.pruning_metric, score) < cutoff
    return not is_pruned


class TrialGenerator:
    """Decides which trial runs next, and when the sweep is over."""

    def __init__(self, plan: SweepPlan, trial_store: TrialStore) -> None:
        self._plan = plan
        self._trial_store = trial_store
        self.max_trial_count = plan.max_trial_count
        self._pending_trials = deque(
            record for record in trial_store.trials if record.status not in COMPLETED_STATUSES
        )
        for trial in self._pending_trials:
            trial.status = "waiting"
        self._grid_points = (
            list(plan.iter_grid_points()) if plan.search_algorithm == "grid" else None
        )
        self._unexhausted_datasets = list(plan.datasets)

    @property
    def is_out_of_time(self) -> bool:
        """Return whether `sweep.minutes` has elapsed and at least one trial has finished."""
        return self._is_past_time_limit and any(
            trial.status == "finished" for trial in self._trial_store.trials
        )

    def is_point_complete(self, point: SearchPoint) -> bool:
        """Return whether all trials of `point` have ended, and it has no more seeds to run."""
        return not self._count_remaining_seeds(point) and all(
            trial.has_ended for trial in point.trials
        )

    def reset_for_retry(self, trial: TrialRecord) -> None:
        """Mark `trial` as waiting, and queue it to run again."""
        trial.status = "waiting"
        self._pending_trials.append(trial)

    def get_next_trial(self) -> TrialRecord | None:
        """Return a queued trial, or create one for a point's next seed or for a new point.

        Return None if no trial can start now. If none is running either, the sweep is over.
        """
        trial_store, seeds = self._trial_store, self._plan.seeds
        is_running = any(trial.status == "running" for trial in trial_store.trials)
        if self.is_out_of_time or (self._is_past_time_limit and is_running):
            return None
        if self._pending_trials:
            return self._pending_trials.popleft()
        planned_trial_count = len(trial_store.trials)
        for point in trial_store.points:
            if remaining_seed_count := self._count_remaining_seeds(point):
                planned_trial_count += remaining_seed_count
                # ASHA evaluates a point by its first seed. The other seeds wait for that result,
                # and are not pruned.
                if not self._plan.rung_fractions or point.trials[0].has_ended:
                    return trial_store.add_trial(point, seeds[len(point.trials)])
        if (
            self.max_trial_count is not None
            and planned_trial_count + len(seeds) > self.max_trial_count
        ):
            return None
        new_point = self._create_next_point()
        return trial_store.add_trial(new_point, seeds[0]) if new_point else None

    @property
    def _is_past_time_limit(self) -> bool:
        minutes = self._plan.sweep.minutes
        return minutes is not None and self._trial_store.elapsed_seconds > 60 * minutes

    def _count_remaining_seeds(self, point: SearchPoint) -> int:
        """Return how many seeds of `point` have no trial yet, or 0 if ASHA dropped the point."""
        is_dropped = self._plan.rung_fractions and point.trials[0].status in ("stopped", "failed")
        return 0 if is_dropped else len(self._plan.seeds) - len(point.trials)

    def _create_next_point(self) -> SearchPoint | None:
        """Return the next grid point or a newly sampled one, or None if the search is exhausted."""
        plan, trial_store = self._plan, self._trial_store
        point_number = len(trial_store.points)
        if self._grid_points is not None:
            dataset_index, grid_index = divmod(point_number, len(self._grid_points))
            dataset_names = list(plan.datasets)
            return (
                SearchPoint(
                    point_number, dataset_names[dataset_index], self._grid_points[grid_index]
                )
                if dataset_names[dataset_index:]
                else None
            )

        from raysuite.sweeps.sampling import suggest_point  # a grid search skips importing Optuna

        ended_statuses = [trial.status for trial in trial_store.trials if trial.has_ended]
        recent_statuses = ended_statuses[-_MAX_CONSECUTIVE_FAILURES:]
        while (
            self._unexhausted_datasets
            and recent_statuses.count("failed") < _MAX_CONSECUTIVE_FAILURES
        ):
            dataset_name = min(
                self._unexhausted_datasets,
                key=lambda dataset_name: len(trial_store.get_points(dataset_name)),
            )
            points = trial_store.get_points(dataset_name)
            ranked_points = rank_points(list(filter(self.is_point_complete, points)), plan.sweep)
            values = suggest_point(
                plan,
                ranked_points,
                [point for point in points if not self.is_point_complete(point)],
            )
            if values is not None:
                return SearchPoint(point_number, dataset_name, values)
            self._unexhausted_datasets.remove(dataset_name)
        return None
