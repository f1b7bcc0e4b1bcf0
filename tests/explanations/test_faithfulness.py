"""Tests of the ranking metrics against manually calculated cases."""

import numpy as np
import pyarrow as pa
from pytest import approx

from raysuite.explanations.aggregation import sum_by_keys
from raysuite.explanations.faithfulness import (
    METRIC_KEYS,
    compute_faithfulness_metrics,
    compute_metric_means,
    compute_opinion_rank_metrics,
    sum_metric_values,
)
from tests.explanations.helpers import build_binary_probabilities


def aggregate_metrics(*blocks):
    sums = pa.concat_tables([sum_metric_values("data", {"ours": values}) for values in blocks])
    return compute_metric_means(sum_by_keys(sums, METRIC_KEYS))["ours"]


def test_mrr_and_hit_rate_cover_only_annotated_documents():
    ranking = np.array([4, 0, 2, 1, 5, 3])
    # Best ranks 1 and 3; no annotation; rank 6; and opinion words that were not read.
    opinions = [np.array([4]), np.array([1, 2]), None, np.array([3]), np.array([], dtype=int)]
    actual = aggregate_metrics(
        compute_opinion_rank_metrics([ranking] * 3, opinions[:3]),
        compute_opinion_rank_metrics([ranking] * 2, opinions[3:]),
    )
    assert actual == {
        "mrr": approx((1 + 1 / 3 + 1 / 6 + 0) / 4),
        "hit_rate": {"1": 1 / 4, "3": 2 / 4, "5": 2 / 4},
    }


def test_faithfulness_metrics_match_manual_calculation():
    # The first document is correctly predicted as 0. The second is misclassified as 1.
    before, gold_label_ids = build_binary_probabilities(0.9, 0.2), np.array([0, 0])
    after = [(0.8, 0.3), (0.4, 0.3), (0.3, 0.4), (0.6, 0.7), (0.1, 0.8)]
    after_deletion = {
        k: build_binary_probabilities(*probabilities)
        for k, probabilities in enumerate(after, start=1)
    }
    after_retention = {
        1: build_binary_probabilities(0.4, 0.1),
        3: build_binary_probabilities(0.7, 0.2),
        5: build_binary_probabilities(0.9, 0.6),
    }
    actual = aggregate_metrics(
        compute_faithfulness_metrics(before, gold_label_ids, after_deletion, after_retention)
    )
    # Accuracy goes from 1/2 to 1/2, 0, 0, 1 and 1/2.
    assert actual["aopc"] == approx({"1": 0, "3": (0 + 0.5 + 0.5) / 3, "5": (1 - 0.5 + 0) / 5})
    assert actual["flip_rate"] == {"1": 0, "3": 0.5, "5": 1}
    assert actual["comprehensiveness"] == approx({"1": 0.1, "3": 0.4, "5": 0.7})
    assert actual["post_hoc_accuracy"] == {"1": 0, "3": 0.5, "5": 1}
    assert actual["sufficiency"] == approx({"1": 0.2, "3": 0.1, "5": 0.2})


def test_aopc_is_omitted_unless_every_top_k_is_measured():
    after_deletion = dict.fromkeys((1, 3, 5), build_binary_probabilities(0.4))
    actual = aggregate_metrics(
        compute_faithfulness_metrics(
            build_binary_probabilities(0.9), np.array([0]), after_deletion, {}
        )
    )
    assert actual.keys() == {"flip_rate", "comprehensiveness"}
