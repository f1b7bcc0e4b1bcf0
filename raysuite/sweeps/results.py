"""Build a sweep's outputs: the trial and point tables, and the contents of `summary.json`."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from raysuite.config.command_settings import serialize_search_space
from raysuite.config.schema import Settings
from raysuite.explanations.intervals import compute_mean_difference_interval
from raysuite.storage.filesystem import Location
from raysuite.storage.tables import write_versioned_parquet
from raysuite.sweeps.plan import SweepPlan
from raysuite.sweeps.search import (
    DEV_METRICS,
    LOWER_IS_BETTER,
    TEST_METRICS,
    extract_metrics,
    rank_points,
)
from raysuite.sweeps.trial_store import SearchPoint, TrialRecord, TrialStore

FORMAT_VERSION = 1
_COLUMN_SUFFIXES = ("", "_low", "_high", "_min", "_max")
_RESOLVED_FIELDS = ("head", "encoder", "method")
_COLUMN_TYPES = {
    **dict.fromkeys(("dataset", "error", *_RESOLVED_FIELDS), pa.string()),
    **{metric + suffix: pa.float64() for metric in DEV_METRICS for suffix in _COLUMN_SUFFIXES},
    **dict.fromkeys(TEST_METRICS, pa.float64()),
}
_REPORTED_SETTING_KEYS = ("model.concepts", "model.concept_dropout")


def write_sweep_tables(
    output_directory: Location,
    plan: SweepPlan,
    trial_store: TrialStore,
    selected_numbers: Collection[int],
) -> None:
    """Write `trials.parquet`, and `points.parquet` with means and intervals over seeds.

    `selected_numbers` holds the numbers of the trials whose models are exported.
    """
    trial_rows = [
        {"trial": trial.number, **_describe_point(plan, trial_store.points[trial.point])}
        | {
            "train.seed": trial.seed,
            "status": trial.status,
            "chosen": trial.number in selected_numbers,
        }
        | {metric: trial.metrics.get(metric) for metric in DEV_METRICS}
        | {metric: trial.test.get(metric) for metric in TEST_METRICS if plan.sweep.test}
        | {
            field_name: getattr(trial, field_name)
            for field_name in ("steps", "seconds", "training_seconds", "error")
        }
        for trial in trial_store.trials
    ]
    point_rows = [
        _describe_point(plan, point)
        | {"rank": rank, "seeds": len(point.finished_trials)}
        | {"chosen": any(trial.number in selected_numbers for trial in point.trials)}
        | {
            name: value
            for metric in DEV_METRICS
            for name, value in _compute_metric_columns(point, metric)
        }
        for dataset in plan.datasets
        for rank, point in enumerate(
            rank_points(trial_store.get_points(dataset), plan.sweep), start=1
        )
    ]
    for name, rows in {"trials": trial_rows, "points": point_rows}.items():
        columns = {
            key: pa.array([row[key] for row in rows], _COLUMN_TYPES.get(key)) for key in rows[0]
        }
        write_versioned_parquet(
            [pa.table(columns)], output_directory / f"{name}.parquet", FORMAT_VERSION
        )


def compute_confidence_interval(
    scores: list[float], min_score: float = -1.0
) -> tuple[float, float] | None:
    """Return the 95% Student's t interval of the mean, clipped to [`min_score`, 1].

    Return None for fewer than two scores.
    """
    if len(scores) < 2:
        return None
    _, low, high = compute_mean_difference_interval(np.array(scores))
    return max(low, min_score), high


def _compute_metric_columns(point: SearchPoint, metric: str) -> list[tuple[str, float | None]]:
    """Return (column, value) pairs for the mean, interval and range of `metric` over seeds."""
    scores = point.get_scores(metric)
    bounds = compute_confidence_interval(scores, -1.0 if metric in ("coherence", "aopc") else 0.0)
    values = (
        point.compute_mean(metric),
        *((*bounds, min(scores), max(scores)) if bounds else [None] * 4),
    )
    return [
        (metric + suffix, value) for suffix, value in zip(_COLUMN_SUFFIXES, values, strict=True)
    ]


def _describe_point(plan: SweepPlan, point: SearchPoint) -> dict[str, Any]:
    """Return the columns that identify `point`: its number, dataset and settings."""
    dataset_keys = dict.fromkeys(key for overrides in plan.datasets.values() for key in overrides)
    values = plan.datasets[point.dataset] | point.values
    settings = {key: values.get(key) for key in (*dataset_keys, *plan.space)}
    resolved = {
        name: getattr((point.finished_trials or point.trials)[0], name) for name in _RESOLVED_FIELDS
    }
    return {"point": point.number, "dataset": point.dataset or None, **settings, **resolved}


def describe_best_trial(
    plan: SweepPlan, trial: TrialRecord, directory_name: str, metrics: dict[str, Any]
) -> dict[str, Any]:
    """Return the `summary.json` entry for a selected trial.

    `metrics` is the content of the `metrics.json` exported to `directory_name`.
    """
    test_summary = metrics["splits"].get("test")
    selection_metrics = (plan.sweep.objective, plan.sweep.constraint)
    return {
        "dataset": trial.dataset or None,
        "point": trial.point,
        "trial": trial.number,
        "settings": trial.values | {"train.seed": trial.seed},
        "folder": directory_name,
        "lacks": next(
            (metric for metric in selection_metrics if metric and metric not in trial.metrics), None
        ),
        "dev": trial.metrics,
        "test": test_summary and extract_metrics(test_summary),
        "trust": metrics.get("trust"),
    }


def summarize_sweep(
    plan: SweepPlan,
    trial_store: TrialStore,
    best_trials: list[dict[str, Any]],
    trial_settings: Settings,
) -> dict[str, Any]:
    """Return the contents of `summary.json`: what was searched, and each dataset's best trial."""
    flat_settings = trial_settings.to_flat_dict()
    grid_point_count = (
        sum(len(plan.datasets) for _ in plan.iter_grid_points())
        if plan.search_algorithm == "grid"
        else 0
    )
    return {
        "format_version": FORMAT_VERSION,
        "search": plan.search_algorithm,
        **plan.sweep.model_dump(include={"objective", "constraint", "tolerance", "asha"}),
        "lower_is_better": list(LOWER_IS_BETTER),
        "space": serialize_search_space(plan.space),
        "fixed": {
            key: flat_settings[key] for key in _REPORTED_SETTING_KEYS if key not in plan.space
        },
        "seeds": plan.seeds,
        "trials": dict(Counter(trial.status for trial in trial_store.trials)),
        "unrun_points": max(grid_point_count - len(trial_store.points), 0),
        "best": best_trials[0],
        "choices": best_trials,
    }
