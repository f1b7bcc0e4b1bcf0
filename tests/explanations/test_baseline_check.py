"""Tests of the baseline check against manually calculated cases."""

import numpy as np
import pytest
from pytest import approx
from scipy.stats import binomtest

from raysuite.explanations.faithfulness import (
    BASELINE_CHECK_KEY,
    compute_baseline_check,
    compute_baseline_outcomes,
    compute_baseline_sample_fraction,
    select_sample_indices,
    sum_metric_values,
)
from tests.explanations.helpers import build_binary_probabilities

# The predicted label's probability after deleting the top words, and after deleting random words.
WIN, LOSS, TIE = (0.7, 0.8), (0.8, 0.7), (0.8, 0.8)
FLIP, RANDOM_FLIP = (0.2, 0.8), (0.8, 0.2)


def run_baseline_check(documents):
    after_top, after_random = (
        build_binary_probabilities(*probabilities) for probabilities in zip(*documents, strict=True)
    )
    values = compute_baseline_outcomes(
        build_binary_probabilities(*[0.9] * len(documents)), after_top, after_random
    )
    return compute_baseline_check(sum_metric_values("data", {BASELINE_CHECK_KEY: values}))


def test_baseline_check_counts_flips_wins_and_losses():
    assert run_baseline_check([WIN] * 30 + [FLIP] * 4 + [LOSS] * 3 + [RANDOM_FLIP] + [TIE] * 2) == {
        "documents": 40,
        "flip_rate": 4 / 40,
        "random_flip_rate": 1 / 40,
        "wins": 34,
        "losses": 4,
        "beats_chance": True,
    }


@pytest.mark.parametrize(
    ("win_count", "expected"),
    [(0, False), (20, False), (21, None), (25, None), (26, True), (40, True)],
)
def test_baseline_check_requires_significance_to_pass_or_fail(win_count, expected):
    assert (binomtest(win_count, 40, 0.5, "greater").pvalue < 0.05) == (expected is True)
    assert (binomtest(win_count, 40, 0.65, "less").pvalue < 0.05) == (expected is False)
    assert (
        run_baseline_check([WIN] * win_count + [LOSS] * (40 - win_count) + [TIE] * 99)[
            "beats_chance"
        ]
        is expected
    )


@pytest.mark.parametrize(("random_flip_count", "expected"), [(1, True), (4, True), (5, False)])
def test_baseline_check_fails_on_significantly_fewer_flips_than_random(random_flip_count, expected):
    both_flip = [(0.1, 0.2)] * 20
    assert (
        run_baseline_check([WIN] * 90 + [RANDOM_FLIP] * random_flip_count + both_flip)[
            "beats_chance"
        ]
        is expected
    )


def test_baseline_check_is_inconclusive_when_all_documents_tie():
    assert run_baseline_check([TIE] * 100)["beats_chance"] is None


@pytest.mark.parametrize("row_count", [7, 300, 1000, 2_000_000])
def test_baseline_sample_is_bounded_and_independent_of_row_order(row_count):
    indices = select_sample_indices(
        np.arange(row_count), compute_baseline_sample_fraction(row_count)
    )
    assert len(indices) == approx(min(row_count, 300), abs=4)
    assert np.mean(indices % 2) == approx(0.5, abs=0.1)
    assert np.mean(indices < row_count / 2) == approx(0.5, abs=0.1)
