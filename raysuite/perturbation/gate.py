"""The pass/fail gate of a robustness run: the `--fail-under` and `--max-drop` thresholds."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from raysuite.data.labels import normalize_label
from raysuite.errors import UserError
from raysuite.perturbation.types import ASPECT_TESTS

DEFAULT_METRIC, RECALL_PREFIX, ARS = "macro_f1", "recall:", "ars"
ThresholdRule = Literal["fail_under", "max_drop"]
# A number, a mapping from names to numbers, or strings such as "0.8" and "Typos:recall:spam=0.7".
ThresholdArguments = float | str | Mapping[str, float] | Sequence[float | str] | None

Metrics = dict[str, Any]  # a model's metrics on the unperturbed rows or on one test
_UNPERTURBED, _ALL_TESTS = "unperturbed data", "all tests"
_TOLERANCE = 1e-9  # for rounding, as in 0.8 - 0.1 > 0.7


@dataclass(frozen=True)
class Threshold:
    """A minimum score (`fail_under`) or a maximum decrease (`max_drop`) for one metric."""

    rule: ThresholdRule
    test: str | None  # None for every test
    metric: str  # "macro_f1", "accuracy", "recall:LABEL", or "ars" for the test "ars"
    value: float


def parse_threshold_values(rule: ThresholdRule, arguments: ThresholdArguments) -> dict[str, float]:
    """Parse `arguments` into fractions by name. A bare number has the empty name."""
    if isinstance(arguments, Mapping):
        arguments = [f"{name}={value}" for name, value in arguments.items()]
    values = {}
    for argument in [arguments] if isinstance(arguments, str | int | float) else arguments or []:
        name, _, value_text = str(argument).rpartition("=")
        try:
            values[name] = float(value_text)
        except ValueError:
            values[name] = math.nan
        if not 0 <= values[name] <= 1:
            raise UserError(
                f"{_get_flag(rule)} {argument}: give a fraction from 0 to 1, such as 0.8."
            )
    return values


def resolve_thresholds(
    rule: ThresholdRule, values: Mapping[str, float], tests: Collection[str], labels: Sequence[str]
) -> list[Threshold]:
    """Return a `Threshold` for each name in `values`: TEST, METRIC, TEST:METRIC, `ars` or empty."""
    has_ars = rule == "fail_under" and any(test in ASPECT_TESTS for test in tests)
    label_by_key = {normalize_label(label): label for label in labels}
    thresholds = []
    for name, value in values.items():
        if name == ARS and has_ars:
            thresholds.append(Threshold(rule, ARS, ARS, value))
            continue
        prefix, _, suffix = name.partition(":")
        test, metric = (prefix, suffix) if prefix in tests else (None, name)
        if metric.startswith(RECALL_PREFIX):
            if (key := normalize_label(metric.removeprefix(RECALL_PREFIX))) not in label_by_key:
                raise UserError(f"{_get_flag(rule)} {name}: the model's labels are {list(labels)}.")
            metric = RECALL_PREFIX + label_by_key[key]
        elif metric not in ("", "accuracy", DEFAULT_METRIC):
            raise UserError(
                f"{_get_flag(rule)} names {name}, which is not TEST, METRIC or TEST:METRIC. The "
                f"tests are {', '.join([*tests, *[ARS] * has_ars])}. The metrics are "
                f"{DEFAULT_METRIC}, accuracy and {RECALL_PREFIX}LABEL."
            )
        thresholds.append(Threshold(rule, test, metric or DEFAULT_METRIC, value))
    return thresholds


def _get_flag(rule: ThresholdRule) -> str:
    """Return the command-line flag of `rule`."""
    return f"--{rule.replace('_', '-')}"


def apply_gate(
    thresholds: Sequence[Threshold], all_model_metrics: Sequence[Metrics], min_rows: int
) -> dict[str, Any]:
    """Compare each model's metrics with `thresholds`, and return the gate's summary fields.

    The fields are `passed`, the violations under `shortfalls`, and the skipped comparisons under
    `not_judged`. A threshold for every test skips tests with fewer than `min_rows` rows, and fails
    if it skips all of them. A threshold that names a test applies regardless of its row count.
    """
    violations, skipped_comparisons = [], []
    for model_metrics in all_model_metrics if thresholds else ():
        violations += _compare_with_baseline(model_metrics)
        for threshold in thresholds:
            test_names = list(_select_tests(threshold, thresholds, model_metrics))
            compared_tests = []
            for test_name in test_names:
                if not threshold.test and (
                    skip_reason := _find_skip_reason(threshold, model_metrics, test_name, min_rows)
                ):
                    entry = {
                        "model": model_metrics["name"],
                        "test": test_name,
                        "message": skip_reason,
                    }
                    skipped_comparisons += [entry] * (entry not in skipped_comparisons)
                else:
                    compared_tests.append(test_name)
                    violations += _compare_with_threshold(threshold, model_metrics, test_name)
            if test_names and not compared_tests:
                message = (
                    f"{_describe_metric(threshold.metric)} could not be judged on any test. Test "
                    f"more rows, or lower robustness.min_rows={min_rows}."
                )
                violations.append(
                    _build_violation(threshold, model_metrics, _ALL_TESTS, None, None, message)
                )
    return {"passed": not violations, "shortfalls": violations, "not_judged": skipped_comparisons}


def _select_tests(
    threshold: Threshold, thresholds: Sequence[Threshold], model_metrics: Metrics
) -> Iterator[str]:
    """Return the names of the tests to which `threshold` applies.

    A test-specific threshold replaces the general threshold with the same rule and metric.
    """
    if threshold.test:
        return iter([threshold.test])
    key = threshold.rule, threshold.metric
    overridden_tests = {other.test for other in thresholds if (other.rule, other.metric) == key}
    return (test_name for test_name in model_metrics["tests"] if test_name not in overridden_tests)


def _find_skip_reason(
    threshold: Threshold, model_metrics: Metrics, test_name: str, min_rows: int
) -> str | None:
    """Return why a test has too few rows to compare with a general `threshold`, or None."""
    metrics, metric = model_metrics["tests"][test_name], threshold.metric
    if metrics["rows"] < min_rows:
        return f"it has {metrics['rows']:,} row(s), fewer than robustness.min_rows={min_rows}."
    before, after = _get_score(metrics, metric, "_before"), _get_score(metrics, metric)
    if after is None or (before is None and threshold.rule == "max_drop"):
        return f"it has no rows of the label {metric.removeprefix(RECALL_PREFIX)!r}."
    # One or two rows of a rare label, misclassified before and after, would decide the score.
    row_counts = {
        label: scores["rows"]
        for label, scores in metrics["labels"].items()
        if scores["rows"] and metric in (DEFAULT_METRIC, RECALL_PREFIX + label)
    }
    if (
        threshold.rule == "fail_under"
        and before is not None
        and before <= after < threshold.value <= (_get_score(model_metrics, metric) or 0)
        and min(row_counts.values(), default=min_rows) < min_rows
    ):
        label = min(row_counts, key=row_counts.__getitem__)
        return (
            f"it has {row_counts[label]:,} row(s) of the label {label!r}, fewer than "
            f"robustness.min_rows={min_rows}, and did not lower their {_describe_metric(metric)}."
        )
    return None


def _compare_with_threshold(
    threshold: Threshold, model_metrics: Metrics, test_name: str
) -> list[dict[str, Any]]:
    """Return a list with the violation if the test misses `threshold`, or an empty list."""
    metrics = model_metrics if test_name == ARS else model_metrics["tests"][test_name]
    metric = threshold.metric
    metric_name, score = _describe_metric(metric), _get_score(metrics, metric)
    score_before = _get_score(metrics, metric, "_before")
    min_score = None
    if score is None or (score_before is None and threshold.rule == "max_drop"):
        message = f"{metric_name} could not be judged, because the test has no rows for it."
    elif score_before is not None and threshold.rule == "max_drop":
        min_score = score_before - threshold.value
        message = (
            f"{metric_name} fell from {score_before:.1%} to {score:.1%}, by more than the allowed "
            f"{100 * threshold.value:g} percentage points."
        )
    else:
        min_score = threshold.value
        message = f"{metric_name} is {score:.1%}, below the required {min_score:.1%}."
    if score is not None and min_score is not None and score >= min_score - _TOLERANCE:
        return []
    return [_build_violation(threshold, model_metrics, test_name, score, min_score, message)]


def _compare_with_baseline(model_metrics: Metrics) -> list[dict[str, Any]]:
    """Return a list with a violation if the mean recall does not beat a constant prediction.

    No perturbation changes a constant model's predictions, so it would pass any `max_drop`.
    """
    # Macro-F1 would also average over labels that are predicted but have no rows.
    recalls = [metrics["recall"] for metrics in model_metrics["labels"].values()]
    score, baseline = fmean(recalls), 1 / len(recalls)
    # On data of one label, always predicting that label is a perfect score.
    if len(recalls) < 2 or score > baseline + _TOLERANCE:
        return []
    message = (
        f"the mean recall of the labels is {score:.1%}, which is not above the {baseline:.1%} of "
        "always predicting the most frequent label."
    )
    entry = {"model": model_metrics["name"], "test": _UNPERTURBED, "rule": "baseline"}
    return [
        entry | {"metric": "mean_recall", "score": score, "least": baseline, "message": message}
    ]


def _build_violation(
    threshold: Threshold,
    model_metrics: Metrics,
    test_name: str,
    score: float | None,
    min_score: float | None,
    message: str,
) -> dict[str, Any]:
    """Return the `shortfalls` entry for a test that violates `threshold`."""
    return {
        "model": model_metrics["name"],
        "test": test_name,
        "rule": threshold.rule,
        "metric": threshold.metric,
        "score": score,
        "least": threshold.value if threshold.rule == "fail_under" else min_score,
        "message": message,
    }


def _get_score(metrics: Metrics, metric: str, suffix: str = "") -> float | None:
    """Return the value of `metric`, or None. The `suffix` "_before" selects the source rows."""
    if metric.startswith(RECALL_PREFIX):
        label = metric.removeprefix(RECALL_PREFIX)
        return metrics["labels"].get(label, {}).get(f"recall{suffix}")
    return metrics.get(f"{metric}{suffix}")


def _describe_metric(metric: str) -> str:
    """Return the display name of `metric` for messages."""
    if metric.startswith(RECALL_PREFIX):
        return f"recall of {metric.removeprefix(RECALL_PREFIX)!r}"
    return {DEFAULT_METRIC: "macro-F1", ARS: "ARS"}.get(metric, metric)
