"""Metrics of word rankings: agreement with opinion spans, faithfulness and the baseline check.

`MetricValues` has one value per document for each metric and k, and a metric is the mean of these
values. The baseline check compares deleting a document's top five words with deleting five random
words.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import bdtrc

TOP_K_VALUES = (1, 3, 5)
NO_TOP_K = 0
METRIC_KEYS = ["corpus", "ranking", "metric", "k"]

MetricValues = dict[tuple[str, int], np.ndarray]

BASELINE_CHECK_KEY = "check"  # the `ranking` value of the baseline check's rows in metric sums
BASELINE_CHECK_COLUMN = "check_outcomes"  # holds `pack_baseline_outcomes` for scored rows
_BASELINE_OUTCOMES = ("flip_rate", "random_flip_rate", "both_flip", "wins", "losses")
_BASELINE_SAMPLE_SIZE = 300
# A ranking that wins less often than this is hardly better than a random ranking.
_MIN_USEFUL_WIN_FRACTION = 0.65
_SIGNIFICANCE_LEVEL = 0.05
_GOLDEN_RATIO = (5**0.5 - 1) / 2

BaselineCheck = dict[str, Any]


def compute_opinion_rank_metrics(
    rankings: Sequence[np.ndarray], opinions: Sequence[np.ndarray | None]
) -> MetricValues:
    """Return the reciprocal rank and top-k hits of each document's best-ranked opinion word.

    Documents whose `opinions` entry is None are omitted. Opinion words that the model did not read
    count as a miss.
    """
    best_ranks = np.array(
        [
            min(np.flatnonzero(np.isin(ranking, opinion_indices)) + 1, default=np.inf)
            for ranking, opinion_indices in zip(rankings, opinions, strict=True)
            if opinion_indices is not None
        ]
    )
    return {("mrr", NO_TOP_K): 1 / best_ranks} | {
        ("hit_rate", k): best_ranks <= k for k in TOP_K_VALUES
    }


def compute_faithfulness_metrics(
    original_probabilities: np.ndarray,
    gold_label_ids: np.ndarray,
    after_deletion: Mapping[int, np.ndarray],
    after_retention: Mapping[int, np.ndarray],
) -> MetricValues:
    """Return per-document flip rate, comprehensiveness, AOPC, post-hoc accuracy and sufficiency.

    All probabilities are (documents, labels). `after_deletion[k]` has the top k words deleted, and
    `after_retention[k]` has only the top k words. AOPC requires every k from 1 to 5.
    """
    predicted_label_ids = original_probabilities.argmax(axis=1)

    def compute_correctness(probabilities: np.ndarray) -> np.ndarray:
        """Return 1.0 for each document whose prediction is the gold label, and 0.0 otherwise."""
        return (probabilities.argmax(axis=1) == gold_label_ids).astype(np.float64)

    def compute_probability_drop(probabilities: np.ndarray) -> np.ndarray:
        """Return each document's decrease in the probability of its original prediction."""
        return (original_probabilities - probabilities)[
            np.arange(len(original_probabilities)), predicted_label_ids
        ]

    values: MetricValues = {}
    for k in after_deletion.keys() & TOP_K_VALUES:
        values["flip_rate", k] = after_deletion[k].argmax(axis=1) != predicted_label_ids
        values["comprehensiveness", k] = compute_probability_drop(after_deletion[k])
        if after_deletion.keys() >= set(range(1, max(TOP_K_VALUES) + 1)):
            accuracy_drops = [
                compute_correctness(original_probabilities)
                - compute_correctness(after_deletion[deleted_count])
                for deleted_count in range(1, k + 1)
            ]
            values["aopc", k] = np.mean(accuracy_drops, axis=0)
    for k, probabilities in after_retention.items():
        values["post_hoc_accuracy", k] = compute_correctness(probabilities)
        values["sufficiency", k] = compute_probability_drop(probabilities)
    return values


def sum_metric_values(
    corpus: str, values_by_ranking: Mapping[str, MetricValues]
) -> pa.Table | None:
    """Return the `total` and `documents` of each ranking, metric and k, or None without values."""
    rows = [
        dict(zip(METRIC_KEYS, (corpus, ranking, *key), strict=True))
        | {"total": float(values.sum()), "documents": len(values)}
        for ranking, metrics in values_by_ranking.items()
        for key, values in metrics.items()
        if len(values)
    ]
    return pa.Table.from_pylist(rows) if rows else None


def compute_metric_means(sums: pa.Table) -> dict[str, dict[str, Any]]:
    """Return the means of `sums`, nested by ranking, metric and, if the metric has one, k."""
    means: dict[str, dict[str, Any]] = {}
    for row in sums.sort_by([(key, "ascending") for key in METRIC_KEYS]).to_pylist():
        ranking_means, mean = means.setdefault(row["ranking"], {}), row["total"] / row["documents"]
        if row["k"] == NO_TOP_K:
            ranking_means[row["metric"]] = mean
        else:
            ranking_means.setdefault(row["metric"], {})[str(row["k"])] = mean
    return means


def compute_baseline_sample_fraction(document_count: int) -> float:
    """Return the fraction of a corpus that gives the baseline check its target sample size."""
    return min(_BASELINE_SAMPLE_SIZE / document_count, 1.0)


def select_sample_indices(row_indices: np.ndarray, fraction: float) -> np.ndarray:
    """Return the positions in `row_indices` of a deterministic sample of about `fraction`.

    The sample is evenly spread over the corpus, but aperiodic, so sorted data cannot bias it.
    """
    return np.flatnonzero(row_indices * _GOLDEN_RATIO % 1 < fraction)


def compute_baseline_outcomes(
    original_probabilities: np.ndarray,
    after_top_deletion: np.ndarray,
    after_random_deletion: np.ndarray,
) -> MetricValues:
    """Return per-document flags that compare deleting the top words with deleting random words.

    All probabilities are (documents, labels). A win means that deleting the top words lowers the
    probability of the prediction more.
    """
    predicted_label_ids = original_probabilities.argmax(axis=1)
    drop_differences = (after_random_deletion - after_top_deletion)[
        np.arange(len(original_probabilities)), predicted_label_ids
    ]
    flips, random_flips = (
        probabilities.argmax(axis=1) != predicted_label_ids
        for probabilities in (after_top_deletion, after_random_deletion)
    )
    outcomes = flips, random_flips, flips & random_flips, drop_differences > 0, drop_differences < 0
    return {
        (name, NO_TOP_K): flags for name, flags in zip(_BASELINE_OUTCOMES, outcomes, strict=True)
    }


def pack_baseline_outcomes(values: MetricValues) -> np.ndarray:
    """Return one byte per document, with a bit for each outcome of `compute_baseline_outcomes`."""
    return np.packbits([values[name, NO_TOP_K] for name in _BASELINE_OUTCOMES], axis=0)[0]


def unpack_baseline_outcomes(packed: np.ndarray) -> MetricValues:
    """Decode the bytes of `pack_baseline_outcomes` into one boolean array per outcome."""
    bits = np.unpackbits(packed[:, None], axis=1).T.astype(bool)
    return {(name, NO_TOP_K): bits[index] for index, name in enumerate(_BASELINE_OUTCOMES)}


def compute_baseline_check(sums: pa.Table) -> BaselineCheck | None:
    """Return whether a ranking beats random deletion, with flip rates, wins and losses.

    `sums` holds one corpus's summed `compute_baseline_outcomes`. Returns None if it is empty.
    """
    if not len(sums):
        return None
    totals = {row["metric"]: round(row["total"]) for row in sums.to_pylist()}
    document_count = sums["documents"][0].as_py()
    return {
        "documents": document_count,
        **{name: totals[name] / document_count for name in ("flip_rate", "random_flip_rate")},
        **{name: totals[name] for name in ("wins", "losses")},
        "beats_chance": _is_better_than_random(totals),
    }


def _is_better_than_random(totals: Mapping[str, int]) -> bool | None:
    """Return whether the ranking beats random deletion, or None if the test is inconclusive.

    Flips are too rare in long documents to decide alone, so wins and losses are tested too. A
    failure also requires statistical significance.
    """
    top_only_flips, random_only_flips = (
        totals[name] - totals["both_flip"] for name in ("flip_rate", "random_flip_rate")
    )
    if _is_significantly_above(random_only_flips, top_only_flips, 0.5):
        return False
    if _is_significantly_above(totals["wins"], totals["losses"], 0.5):
        return True
    if _is_significantly_above(totals["losses"], totals["wins"], 1 - _MIN_USEFUL_WIN_FRACTION):
        return False
    return None


def _is_significantly_above(count: int, other_count: int, fraction: float) -> bool:
    """Test whether `count / (count + other_count)` exceeds `fraction` (one-sided binomial)."""
    return bool(bdtrc(count - 1, count + other_count, fraction) < _SIGNIFICANCE_LEVEL)
