import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from raysuite.config.command_settings import SweepSettings
from raysuite.sweeps.results import compute_confidence_interval
from raysuite.sweeps.search import compute_pareto_front, rank_points, select_best_trial
from tests.sweeps.helpers import build_point

CONSTRAINED_SWEEP = SweepSettings(objective="coherence", constraint="accuracy")


def build_metrics(accuracy, coherence):
    return {"accuracy": accuracy, "macro_f1": accuracy, "coherence": coherence}


def rank_point_numbers(points, sweep):
    return [point.number for point in rank_points(points, sweep)]


def test_rank_points_applies_constraint_tolerance():
    pairs = [(0.900, 0.1), (0.895, 0.3), (0.894, 0.9), (0.897, 0.2), (0.80, 1.0), (0.896, 0.15)]
    points = [build_point(number, build_metrics(*pair)) for number, pair in enumerate(pairs)]
    assert rank_point_numbers(points, CONSTRAINED_SWEEP) == [1, 3, 5, 0, 2, 4]
    assert [point.number for point in compute_pareto_front(points, CONSTRAINED_SWEEP)] == [1, 3, 0]
    assert rank_point_numbers(points, SweepSettings(objective="coherence"))[0] == 4
    assert len(compute_pareto_front(points, SweepSettings(objective="coherence"))) == 1


def test_rank_points_minimizes_overlap_and_puts_missing_metric_last():
    points = [build_point(0, {"macro_f1": 1.0})]
    points += [
        build_point(number, {"macro_f1": 0.5, "concept_overlap": overlap})
        for number, overlap in [(1, 0.4), (2, 0.1)]
    ]
    assert rank_point_numbers(points, SweepSettings(objective="concept_overlap")) == [2, 1, 0]


def test_rank_points_uses_seed_means_and_prefers_complete_points():
    low_variance = build_point(0, build_metrics(0.80, 0), build_metrics(0.82, 0))
    high_variance = build_point(1, build_metrics(0.90, 0), build_metrics(0.60, 0))
    partly_failed = build_point(2, build_metrics(0.99, 0), "failed")
    stopped = build_point(3, "stopped")
    assert rank_point_numbers(
        [stopped, partly_failed, high_variance, low_variance], SweepSettings()
    ) == [0, 1, 2, 3]
    assert select_best_trial(low_variance, low_variance.trials, SweepSettings()).seed == 1


metrics_strategy = st.builds(
    build_metrics, st.integers(880, 900).map(lambda n: n / 1000), st.integers(0, 5)
)


@given(
    st.lists(
        st.lists(metrics_strategy | st.just("failed"), min_size=2, max_size=2),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([CONSTRAINED_SWEEP, SweepSettings(objective="coherence")]),
)
def test_pareto_front_always_contains_final_best_point(outcomes_by_point, sweep):
    points = [build_point(number, *outcomes) for number, outcomes in enumerate(outcomes_by_point)]
    best_point = rank_points(points, sweep)[0]
    for seen_count in range(best_point.number + 1, len(points) + 1):
        assert (
            best_point in compute_pareto_front(points[:seen_count], sweep)
            or not best_point.finished_trials
        )


def test_confidence_interval_matches_student_t():
    values = [0.80, 0.83, 0.81]
    assert compute_confidence_interval(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert compute_confidence_interval([0.1, 0.9], min_score=0) == (0, 1)
    assert compute_confidence_interval([0.5]) is None
