"""A model's metrics on a robustness suite, with bootstrap confidence intervals."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from raysuite.data.labels import get_label_indices
from raysuite.perturbation.prediction import SuitePredictions
from raysuite.perturbation.types import ASPECT_TESTS, RobustnessSuite

_RESAMPLE_COUNT = 1000

ConfidenceInterval = list[float]

_EMPTY_METRICS: dict[str, Any] = dict.fromkeys(
    ("accuracy", "macro_f1", "flip_rate", "ars", "overlap")
)


class GroupedBootstrap:
    """A bootstrap that resamples distinct texts, because rows of one text are not independent.

    All statistics use the same resamples, so their differences are paired. Each statistic is an
    array of shape (1 + `_RESAMPLE_COUNT`,): the value on the original rows, then one per resample.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        group_id_by_text = {text: group_id for group_id, text in enumerate(sorted(set(texts)))}
        self._group_ids = np.array([group_id_by_text[text] for text in texts])
        group_count, rng = len(group_id_by_text), np.random.default_rng(0)
        resample_counts = (
            np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
            for _ in range(_RESAMPLE_COUNT)
        )
        self._resample_weights = np.column_stack([np.ones(group_count), *resample_counts])

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of the per-row `values` on the original rows and on each resample."""
        single_category = np.zeros(len(values), dtype=np.int64)
        return (
            self._sum_by_category(values, single_category, 1)
            / self._sum_by_category(np.ones(len(values)), single_category, 1)
        )[0]

    def compute_macro_f1(
        self,
        gold_labels: np.ndarray,
        predicted_labels: np.ndarray,
        use_gold_labels_only: bool = False,
    ) -> np.ndarray:
        """Return the macro-F1 on the original rows and on each resample.

        The average is over the labels that occur in either array, or with `use_gold_labels_only`
        over those in `gold_labels`.
        """
        label_count = int(max(gold_labels.max(), predicted_labels.max())) + 1
        ones = np.ones(len(gold_labels))
        gold_counts = self._sum_by_category(ones, gold_labels, label_count)
        combined_counts = gold_counts + self._sum_by_category(ones, predicted_labels, label_count)
        is_correct = gold_labels == predicted_labels
        correct_counts = self._sum_by_category(is_correct, gold_labels, label_count)
        f1 = 2 * correct_counts / np.maximum(combined_counts, 1)
        is_label_present = (gold_counts if use_gold_labels_only else combined_counts) > 0
        return f1.sum(axis=0) / is_label_present.sum(axis=0)

    def _sum_by_category(
        self, values: np.ndarray, category_ids: np.ndarray, category_count: int
    ) -> np.ndarray:
        """Return the sums of `values` with shape (`category_count`, 1 + `_RESAMPLE_COUNT`)."""
        shape = category_count, len(self._resample_weights)
        return (
            csr_array((values.astype(float), (category_ids, self._group_ids)), shape)
            @ self._resample_weights
        )


def summarize_with_interval(
    metric_name: str, scores: np.ndarray
) -> dict[str, float | ConfidenceInterval]:
    """Return the point estimate and the 95% interval of a `GroupedBootstrap` statistic."""
    return {
        metric_name: float(scores[0]),
        f"{metric_name}_interval": np.quantile(scores[1:], [0.025, 0.975]).tolist(),
    }


def compute_robustness_metrics(
    suite: RobustnessSuite, predictions: SuitePredictions
) -> dict[str, Any]:
    """Return one model's metrics on the source rows, on each test and on each slice.

    `ars`, the aspect robustness score, is the fraction of the rows with an aspect test variant for
    which the source and all such variants are classified correctly.
    """

    def to_label_ids(label_names: list[Any]) -> np.ndarray:
        return np.array(get_label_indices(label_names, suite.labels), dtype=np.int64)

    def build_bootstrap(source_indices: list[int]) -> GroupedBootstrap:
        """Return a bootstrap that resamples rows grouped by their source's text."""
        return GroupedBootstrap(
            [suite.sources[source_index].text for source_index in source_indices]
        )

    gold_labels = to_label_ids([source.label for source in suite.sources])
    predicted_before = to_label_ids(predictions.source_predictions)
    full_bootstrap = build_bootstrap(list(range(len(gold_labels))))
    is_always_correct, test_metrics = gold_labels == predicted_before, {}
    for name, test in suite.tests.items():
        test_metrics[name] = (
            _EMPTY_METRICS
            | {"rows": len(accepted_indices := test.accepted_indices), "labels": {}}
            | test.count_outcomes()
        )
        if not accepted_indices:
            continue
        gold_after = to_label_ids(
            [test.variants[source_index].label for source_index in accepted_indices]
        )
        predicted_after = to_label_ids(predictions.variant_predictions[name])
        overlaps = predictions.overlaps[name]
        test_metrics[name] |= _compute_paired_metrics(
            build_bootstrap(accepted_indices),
            (gold_labels[accepted_indices], predicted_before[accepted_indices]),
            (gold_after, predicted_after),
        )
        test_metrics[name]["labels"] = _merge_recalls(
            _compute_recalls(
                suite.labels, gold_labels[accepted_indices], predicted_before[accepted_indices]
            ),
            _compute_recalls(suite.labels, gold_after, predicted_after),
        )
        measured_overlaps = [overlap for overlap in overlaps if overlap is not None]
        test_metrics[name] |= {
            "overlap": fmean(measured_overlaps) if measured_overlaps else None,
            "overlap_rows": len(measured_overlaps),
        }
        if name in ASPECT_TESTS:
            is_always_correct[accepted_indices] &= gold_after == predicted_after
    # A row without an accepted aspect variant is no evidence of robustness, so ARS excludes it.
    perturbed_indices = sorted(
        {
            source_index
            for name in ASPECT_TESTS
            if name in test_metrics
            for source_index in suite.tests[name].accepted_indices
        }
    )
    ars_metrics = (
        summarize_with_interval(
            "ars",
            build_bootstrap(perturbed_indices).compute_mean(is_always_correct[perturbed_indices]),
        )
        if perturbed_indices
        else {"ars": None}
    )
    majority_predictions = np.full_like(gold_labels, np.bincount(gold_labels).argmax())
    return {
        **_compute_accuracy_and_f1(full_bootstrap, gold_labels, predicted_before),
        "baseline_macro_f1": float(
            full_bootstrap.compute_macro_f1(gold_labels, majority_predictions)[0]
        ),
        "labels": _compute_recalls(suite.labels, gold_labels, predicted_before),
        **ars_metrics,
        "ars_rows": len(perturbed_indices),
        "tests": test_metrics,
        "slices": {
            name: {
                "rows": len(source_indices),
                **_compute_accuracy_and_f1(
                    build_bootstrap(source_indices),
                    gold_labels[source_indices],
                    predicted_before[source_indices],
                ),
            }
            for name, source_indices in suite.slices.items()
        },
    }


def _compute_accuracy_and_f1(
    bootstrap: GroupedBootstrap, gold_labels: np.ndarray, predicted_labels: np.ndarray
) -> dict[str, Any]:
    """Return accuracy and macro-F1, each with its 95% interval."""
    accuracy = bootstrap.compute_mean(gold_labels == predicted_labels)
    macro_f1 = bootstrap.compute_macro_f1(gold_labels, predicted_labels)
    return summarize_with_interval("accuracy", accuracy) | summarize_with_interval(
        "macro_f1", macro_f1
    )


def _compute_recalls(
    labels: list[str], gold_labels: np.ndarray, predicted_labels: np.ndarray
) -> dict[str, dict[str, Any]]:
    """Return the row count and the recall of each label that occurs in `gold_labels`."""
    row_counts = np.bincount(gold_labels, minlength=len(labels)).tolist()
    correct_counts = np.bincount(
        gold_labels[gold_labels == predicted_labels], minlength=len(labels)
    ).tolist()
    return {
        label: {"rows": row_count, "recall": correct_count / row_count}
        for label, row_count, correct_count in zip(labels, row_counts, correct_counts, strict=True)
        if row_count
    }


def _merge_recalls(
    before: dict[str, dict[str, Any]], after: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Merge per-label recalls, adding the suffix `_before` to the keys from `before`.

    A label's two row counts differ only in a test that changes labels, such as RevTgt.
    """
    empty_recall = {"rows": 0, "recall": None}
    return {
        label: after.get(label, empty_recall)
        | {f"{key}_before": value for key, value in before.get(label, empty_recall).items()}
        for label in before | after
    }


def _compute_paired_metrics(
    bootstrap: GroupedBootstrap,
    before: tuple[np.ndarray, np.ndarray],
    after: tuple[np.ndarray, np.ndarray],
) -> dict[str, Any]:
    """Return a test's accuracy and macro-F1 before and after perturbation, flip rate and ARS.

    `before` and `after` are pairs of gold and predicted label IDs. Macro-F1 excludes a label
    without rows in the test, such as neutral in RevTgt.
    """
    was_correct, is_correct = np.equal(*before), np.equal(*after)
    metrics: dict[str, Any] = {}
    for name, (scores_before, scores_after) in {
        "accuracy": (bootstrap.compute_mean(was_correct), bootstrap.compute_mean(is_correct)),
        "macro_f1": (
            bootstrap.compute_macro_f1(*before, True),
            bootstrap.compute_macro_f1(*after, True),
        ),
    }.items():
        metrics |= summarize_with_interval(name, scores_after)
        metrics |= summarize_with_interval(f"{name}_before", scores_before)
        metrics |= summarize_with_interval(f"{name}_change", scores_after - scores_before)
    metrics |= summarize_with_interval("flip_rate", bootstrap.compute_mean(before[1] != after[1]))
    return metrics | summarize_with_interval(
        "ars", bootstrap.compute_mean(was_correct & is_correct)
    )
