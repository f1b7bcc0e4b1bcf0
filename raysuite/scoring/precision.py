"""The checks that keep the results of a reduced precision close to those of float32."""

from dataclasses import dataclass

import numpy as np

from raysuite.errors import UserError
from raysuite.explanations.aggregation import TOP_WORD_COUNT

_MIN_WORD_AGREEMENT = 0.95
_MIN_PREDICTION_AGREEMENT = 0.99
# An int8 result is replaced if its two largest logits are closer than this. docs/results.md has the
# agreement on dev data for each margin.
RESCORING_MARGIN = 0.25
# Enough re-scored documents that the perturbed copies of a few texts cannot stop a command.
_MIN_MONITORED_DOCUMENTS = 200
_MAX_LARGE_ERROR_FRACTION = 0.5


@dataclass(frozen=True)
class PrecisionSampleResult:
    """The predictions and word rankings of a sample of documents at one precision."""

    predictions: np.ndarray  # (documents,)
    rankings: list[np.ndarray]  # each document's word indices, by descending weight


def find_precision_disagreement(
    expected: PrecisionSampleResult, actual: PrecisionSampleResult
) -> str | None:
    """Describe how `actual` disagrees with the float32 result `expected`.

    Returns None if enough of the top words and of the predictions agree.
    """
    pairs = zip(expected.rankings, actual.rankings, strict=True)
    is_retained = np.concatenate(
        [
            np.isin(expected_ranking[:TOP_WORD_COUNT], actual_ranking[:TOP_WORD_COUNT])
            for expected_ranking, actual_ranking in pairs
        ]
    )
    word_agreement = is_retained.mean() if len(is_retained) else 1.0
    prediction_agreement = np.mean(expected.predictions == actual.predictions)
    if word_agreement >= _MIN_WORD_AGREEMENT and prediction_agreement >= _MIN_PREDICTION_AGREEMENT:
        return None
    return (
        f"on {len(expected.predictions)} documents it keeps {word_agreement:.1%} of float32's top "
        f"{TOP_WORD_COUNT} words and {prediction_agreement:.1%} of its predictions"
    )


def compute_logit_margins(logits: np.ndarray) -> np.ndarray:
    """Return the largest minus the second largest of each row of (documents, labels) `logits`."""
    return np.ptp(np.sort(logits, axis=1)[:, -2:], axis=1)


def compute_margin_errors(int8_logits: np.ndarray, float32_logits: np.ndarray) -> np.ndarray:
    """Return each row's absolute error in the difference between its two largest int8 logits."""
    top_label_ids = np.argsort(int8_logits, axis=1)[:, -2:]
    return np.ptp(np.take_along_axis(float32_logits - int8_logits, top_label_ids, axis=1), axis=1)


def find_rows_near_boundary(logits: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of int8 `logits` whose prediction float32 must decide."""
    return np.flatnonzero(compute_logit_margins(logits) < RESCORING_MARGIN)


class Int8ErrorMonitor:
    """Detects a model whose int8 errors are too large for `RESCORING_MARGIN` to correct.

    The errors depend on the weights and the data. Re-scored documents measure them at no cost.
    """

    def __init__(self) -> None:
        self._document_count = self._large_error_count = 0

    def record_errors(self, int8_logits: np.ndarray, float32_logits: np.ndarray) -> None:
        """Count the large errors of re-scored documents. Raise `UserError` if most are large."""
        errors = compute_margin_errors(int8_logits, float32_logits)
        self._document_count += len(errors)
        self._large_error_count += int(np.sum(errors > RESCORING_MARGIN))
        if (
            self._document_count >= _MIN_MONITORED_DOCUMENTS
            and self._large_error_count > _MAX_LARGE_ERROR_FRACTION * self._document_count
        ):
            raise UserError(
                "score.precision=int8 is too inaccurate for this model: the logits of "
                f"{self._large_error_count:,} of {self._document_count:,} re-scored documents "
                f"differ from float32 by more than {RESCORING_MARGIN}. Set score.precision=float32."
            )
