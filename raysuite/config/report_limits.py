"""Limits on what the report displays, which also bound the documents that an audit collects."""

from collections.abc import Mapping
from heapq import nlargest
from typing import Any, NamedTuple

MAX_KEYWORDS = 20
MAX_SHORTCUTS = 25
MAX_CONCEPT_WORDS = 10
MAX_DISTINCTIVE_WORDS = 8
MAX_REVIEW_ROWS = 50
_MAX_LABELS = 24
_MAX_CONFUSIONS = 10


class ConfusionCell(NamedTuple):
    """One cell of a confusion matrix."""

    gold_label: str
    predicted_label: str
    row_count: int


def select_displayed_labels(prediction_counts: Mapping[str, int]) -> list[str]:
    """Return the most frequently predicted labels, up to `_MAX_LABELS`, in the model's order."""
    top_labels = sorted(prediction_counts, key=lambda label: -prediction_counts[label])[
        :_MAX_LABELS
    ]
    return [label for label in prediction_counts if label in top_labels]


def is_explainable(assessment: Mapping[str, Any] | None) -> bool:
    """Return False if the model failed the baseline test. Older audits have no `assessment`."""
    return assessment is None or assessment["above_baseline"] is not False


def select_explained_labels(
    prediction_counts: Mapping[str, int], assessment: Mapping[str, Any] | None
) -> list[str]:
    """Return the labels to display, excluding those that the model never predicts."""
    excluded = assessment["never_predicted_labels"] if assessment else []
    return select_displayed_labels(
        {label: count for label, count in prediction_counts.items() if label not in excluded}
    )


def find_largest_confusions(summary: Mapping[str, Any]) -> list[ConfusionCell]:
    """Return the largest off-diagonal cells of a corpus summary's confusion matrix, if any."""
    labels = list(summary["predicted"])
    cells = (
        ConfusionCell(gold_label, predicted_label, row_count)
        for gold_label, row in zip(labels, summary.get("confusion", ()), strict=False)
        for predicted_label, row_count in zip(labels, row, strict=True)
        if row_count and gold_label != predicted_label
    )
    return nlargest(_MAX_CONFUSIONS, cells, key=lambda cell: cell.row_count)
