"""Classification metrics and the majority-baseline test, computed from a confusion matrix.

Confusion matrices can be summed across workers.

Accuracy cannot decide the test on imbalanced data, where always predicting the majority label
scores well. The test uses balanced accuracy, the mean recall of the K labels that have rows. Its
expected value is 1/K for every classifier that ignores the text, including the majority baseline.
"""

from typing import Any

import numpy as np

SIGNIFICANCE_LEVEL = 0.01
_SIMULATION_COUNT = 9999
_ROUNDING_TOLERANCE = 1e-12


def compute_classification_metrics(confusion: np.ndarray, labels: list[str]) -> dict[str, Any]:
    """Return accuracy, macro-F1 and per-label metrics from `confusion[true, predicted]`.

    Macro-F1 covers the labels that occur as a true label or as a prediction.
    """
    correct_counts = np.diag(confusion)
    true_counts = confusion.sum(axis=1)
    predicted_counts = confusion.sum(axis=0)
    f1 = 2 * correct_counts / np.maximum(true_counts + predicted_counts, 1)
    return {
        "accuracy": float(correct_counts.sum() / confusion.sum()),
        "macro_f1": float(f1[true_counts + predicted_counts > 0].mean()),
        "per_label": {
            label: {
                "rows": int(true_counts[index]),
                "precision": compute_fraction(correct_counts[index], predicted_counts[index]),
                "recall": compute_fraction(correct_counts[index], true_counts[index]),
                "f1": float(f1[index]) if true_counts[index] + predicted_counts[index] else None,
            }
            for index, label in enumerate(labels)
        },
        "confusion": confusion.astype(int).tolist(),
    }


def compute_fraction(numerator: float, denominator: float) -> float | None:
    """Return `numerator / denominator`, or None if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None


def compute_majority_baseline(confusion: np.ndarray, labels: list[str]) -> dict[str, Any]:
    """Score the classifier that predicts the most frequent true label for every row."""
    row_counts = confusion.sum(axis=1)
    majority_index, constant_confusion = row_counts.argmax(), np.zeros_like(confusion)
    constant_confusion[:, majority_index] = row_counts
    metrics = compute_classification_metrics(constant_confusion, labels)
    return {"label": labels[majority_index]} | {
        name: metrics[name] for name in ("accuracy", "macro_f1")
    }


def run_majority_baseline_test(confusion: np.ndarray) -> dict[str, Any] | None:
    """Test whether the predictions in `confusion[true, predicted]` depend on the true label.

    The null hypothesis is a classifier that predicts each label as often as this one, at random.
    `above_baseline` is None if the rows are too few: perfect predictions would not be significant,
    or the score is at least halfway from the baseline to 1 and still is not.
    Returns None if fewer than two labels have rows.
    """
    has_rows = confusion.sum(axis=1) > 0
    if has_rows.sum() < 2:
        return None
    row_count, row_counts = confusion.sum(), confusion.sum(axis=1)[has_rows]
    balanced_accuracy = float(np.mean(np.diag(confusion)[has_rows] / row_counts))
    null_scores = _sample_balanced_accuracies(
        row_counts, recalls=confusion.sum(axis=0)[has_rows] / row_count
    )
    p_value = _compute_p_value(null_scores >= balanced_accuracy - _ROUNDING_TOLERANCE)
    best_p_value = np.prod((row_counts / row_count) ** row_counts)
    is_significant = p_value < SIGNIFICANCE_LEVEL
    baseline = 1 / len(row_counts)
    is_low = balanced_accuracy < (baseline + 1) / 2
    is_conclusive = is_significant or (is_low and best_p_value < SIGNIFICANCE_LEVEL)
    return {
        "rows": int(row_count),
        "rows_per_label": row_counts.tolist(),
        "balanced_accuracy": balanced_accuracy,
        "baseline_balanced_accuracy": baseline,
        "p_value": p_value,
        "above_baseline": is_significant if is_conclusive else None,
    }


def is_significantly_worse(test: dict[str, Any], reference: dict[str, Any]) -> bool:
    """Return whether sampling error cannot explain a lower balanced accuracy than `reference`'s.

    Both arguments are results of `run_majority_baseline_test`.
    """
    row_counts = np.array(test["rows_per_label"])
    recalls = np.full(len(row_counts), reference["balanced_accuracy"])
    scores = _sample_balanced_accuracies(row_counts, recalls)
    p_value = _compute_p_value(scores <= test["balanced_accuracy"] + _ROUNDING_TOLERANCE)
    return p_value < SIGNIFICANCE_LEVEL


def _sample_balanced_accuracies(row_counts: np.ndarray, recalls: np.ndarray) -> np.ndarray:
    """Simulate balanced accuracies for labels with the given `row_counts` and true `recalls`.

    A normal approximation would be wrong for labels with few rows, which matter most here.
    """
    generator = np.random.default_rng(0)
    totals = np.zeros(_SIMULATION_COUNT)
    for row_count, recall in zip(row_counts, recalls, strict=True):
        totals += generator.binomial(row_count, recall, _SIMULATION_COUNT) / row_count
    return totals / len(row_counts)


def _compute_p_value(is_as_extreme: np.ndarray) -> float:
    """Return the Monte Carlo p-value, with add-one smoothing, from one flag per simulation."""
    return float((is_as_extreme.sum() + 1) / (len(is_as_extreme) + 1))
