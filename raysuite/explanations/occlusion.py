"""Occlusion: a word's attribution is the change in the prediction when its tokens are deleted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raysuite.data.schema import TokenizedDocument

OCCLUSION = "occlusion"
# A word is decisive if its deletion causes this drop in probability,
_MIN_DECISIVE_PROBABILITY = 0.05
# or a drop in log-odds of both this size and this fraction of the whole document's.
_MIN_DECISIVE_LOG_ODDS = 1.0
_MIN_DECISIVE_FRACTION = 0.25
_MIN_JOINT_PROBABILITY_DROP = 0.1
_MAX_JOINT_SET_SIZES = 8
_MIN_USEFUL_DELETIONS = 4

PredictFunction = Callable[[Sequence[TokenizedDocument]], np.ndarray]


class OcclusionBudget(NamedTuple):
    """Bounds the single-word deletions of one document. Each deletion costs a forward pass."""

    target_tokens: int
    min_deletions: int  # exceeds `target_tokens` on long documents
    max_tokens: int  # takes precedence over `min_deletions`

    def count_deletions(self, token_count: int) -> int:
        """Return how many deletions a document of `token_count` tokens may have.

        Returns 0 if `max_tokens` covers too few deletions to explain the document.
        """
        token_count = max(token_count, 1)
        requested_count = max(self.target_tokens // token_count, self.min_deletions)
        deletion_count = min(requested_count, self.max_tokens // token_count)
        return deletion_count if deletion_count >= _MIN_USEFUL_DELETIONS else 0


EXPLAIN_BUDGET = OcclusionBudget(target_tokens=8192, min_deletions=32, max_tokens=32_768)
REPORT_BUDGET = OcclusionBudget(target_tokens=256, min_deletions=6, max_tokens=4096)
ZERO_BUDGET = OcclusionBudget(target_tokens=0, min_deletions=0, max_tokens=0)


@dataclass
class OcclusionMeasurement:
    """One document's measurements. Each dictionary is keyed by word index."""

    tokens: TokenizedDocument
    probabilities: np.ndarray  # (labels,) of the whole document
    ranking: np.ndarray  # indices of the deletable words, in the order of measurement
    max_deletions: int
    probability_drops: dict[int, float] = field(default_factory=dict)
    joint_probability_drops: dict[int, float] = field(default_factory=dict)
    log_odds_drops: dict[int, float] = field(default_factory=dict)
    joint_word_count: int = 0
    joint_probability: float | None = None

    def get_probability(self, probabilities: np.ndarray) -> np.ndarray:
        """Select the probability of the full document's predicted label: (..., labels) to (...)."""
        return probabilities[..., self.probabilities.argmax()]

    def compute_log_odds(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the log-odds of the full document's predicted label: (..., labels) to (...).

        Summing the other labels keeps the precision that 1 - p would lose.
        """
        probabilities = probabilities.clip(min=np.finfo(np.float64).tiny)
        other_labels = np.delete(probabilities, self.probabilities.argmax(), axis=-1)
        other_probability = other_labels.sum(axis=-1)
        return np.log(self.get_probability(probabilities)) - np.log(other_probability)

    def add_to_description(self, description: dict[str, Any]) -> dict[str, Any]:
        """Return a `Scorer.describe_scored_example` result with occlusion-based word weights."""
        if not self.max_deletions:
            return description | {OCCLUSION: None}
        words = description["words"]
        support = np.array(
            [max(self.log_odds_drops.get(index, 0.0), 0.0) for index in range(len(words))]
        )
        if not support.any():  # The weights must sum to 1.
            support[:] = 1
        weights = (support / support.sum()).tolist()
        return description | {
            "words": [
                word
                | {
                    "weight": weights[index],
                    "evidence": self.log_odds_drops.get(index),
                    "effect": self.probability_drops.get(index),
                    "joint_effect": self.joint_probability_drops.get(index),
                }
                for index, word in enumerate(words)
            ],
            OCCLUSION: {
                "measured_words": len(self.probability_drops),
                "deletable_words": len(self.ranking),
                "joint_words": self.joint_word_count,
                "joint_probability": self.joint_probability,
            },
        }


def rank_deletion_candidates(
    tokens: TokenizedDocument, weights: Sequence[np.ndarray]
) -> np.ndarray:
    """Return word indices in deletion order, without the aspect's words.

    The order interleaves the rankings by each (words,) array in `weights`.
    """
    best_ranks = np.negative(weights).argsort(axis=1, kind="stable").argsort(axis=1).min(axis=0)
    ranking = np.argsort(best_ranks, kind="stable")
    return ranking[~np.isin(ranking, tokens.get_aspect_word_indices())]


def measure_occlusion(
    measurements: Sequence[OcclusionMeasurement], predict: PredictFunction
) -> None:
    """Fill in `measurements` in place, with three batched calls of `predict`.

    Tokens are deleted rather than text, so that no word moves in from beyond the length limit and
    R-GAT keeps the whole text's parse.
    """
    _delete_single_words(measurements, predict)
    _delete_word_sets(list(filter(_is_saturated, measurements)), predict)


def _is_saturated(measurement: OcclusionMeasurement) -> bool:
    """Return whether every single deletion leaves the prediction about as confident as it was."""
    if (
        len(measurement.probability_drops) < 2
        or max(measurement.probability_drops.values()) >= _MIN_DECISIVE_PROBABILITY
    ):
        return False
    relative_threshold = _MIN_DECISIVE_FRACTION * float(
        measurement.compute_log_odds(measurement.probabilities)
    )
    return max(measurement.log_odds_drops.values()) < max(
        _MIN_DECISIVE_LOG_ODDS, relative_threshold
    )


def _delete_single_words(
    measurements: Sequence[OcclusionMeasurement], predict: PredictFunction
) -> None:
    """Delete each candidate word alone, and store the drops in probability and log-odds."""
    candidates = [measurement.ranking[: measurement.max_deletions] for measurement in measurements]
    results = _predict_without_words(
        measurements, [word_indices[:, None] for word_indices in candidates], predict
    )
    for measurement, word_indices, after_deletion in zip(
        measurements, candidates, results, strict=True
    ):
        measurement.probability_drops, measurement.log_odds_drops = _compute_drops(
            measurement, word_indices, measurement.probabilities, after_deletion
        )


def _delete_word_sets(
    measurements: Sequence[OcclusionMeasurement], predict: PredictFunction
) -> None:
    """Measure redundant words, which hide each other's effect, with the others deleted.

    Finds the shortest tested prefix of the ranking whose deletion lowers the probability, and
    then restores its top words one at a time.
    """
    prefixes = [_list_prefixes(measurement) for measurement in measurements]
    selected, baselines, restorations = [], [], []
    results = _predict_without_words(measurements, prefixes, predict)
    for measurement, word_sets, after_deletion in zip(measurements, prefixes, results, strict=True):
        drops = measurement.probabilities.max() - measurement.get_probability(after_deletion)
        if len(effective_sets := np.flatnonzero(drops >= _MIN_JOINT_PROBABILITY_DROP)):
            indices, baseline = word_sets[effective_sets[0]], after_deletion[effective_sets[0]]
            measurement.joint_word_count = len(indices)
            measurement.joint_probability = float(measurement.get_probability(baseline))
            selected.append(measurement)
            baselines.append(baseline)
            restorations.append(
                [indices[indices != index] for index in indices[: measurement.max_deletions]]
            )
    results = _predict_without_words(selected, restorations, predict)
    for measurement, baseline, restored in zip(selected, baselines, results, strict=True):
        indices = measurement.ranking[: len(restored)]
        measurement.joint_probability_drops, log_odds_drops = _compute_drops(
            measurement, indices, restored, baseline
        )
        measurement.log_odds_drops |= log_odds_drops


def _list_prefixes(measurement: OcclusionMeasurement) -> list[np.ndarray]:
    """Return prefixes of the ranking, growing geometrically from two words to all of them."""
    prefix_count = min(measurement.max_deletions, _MAX_JOINT_SET_SIZES)
    sizes = np.unique(np.geomspace(2, len(measurement.ranking), prefix_count).round().astype(int))
    return [measurement.ranking[:size] for size in sizes]


def _compute_drops(
    measurement: OcclusionMeasurement,
    word_indices: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
) -> tuple[dict[int, float], dict[int, float]]:
    """Return each word's drop in probability and in log-odds.

    `before` and `after` are probabilities that broadcast to (words, labels).
    """
    probability_drops, log_odds_drops = (
        dict(zip(word_indices.tolist(), (measure(before) - measure(after)).tolist(), strict=True))
        for measure in (measurement.get_probability, measurement.compute_log_odds)
    )
    return probability_drops, log_odds_drops


def _predict_without_words(
    measurements: Sequence[OcclusionMeasurement],
    word_sets: Sequence[np.ndarray | list[np.ndarray]],
    predict: PredictFunction,
) -> list[np.ndarray]:
    """Return for each document the (sets, labels) probabilities without each of its word sets."""
    occluded_documents = [
        measurement.tokens.remove_words(word_indices)
        for measurement, sets in zip(measurements, word_sets, strict=True)
        for word_indices in sets
    ]
    return np.split(
        predict(occluded_documents), np.cumsum([len(sets) for sets in word_sets], dtype=int)
    )[:-1]
