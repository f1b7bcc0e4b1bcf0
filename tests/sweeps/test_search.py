import random
from functools import partial
from statistics import fmean

import pytest
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler

from raysuite.sweeps.search import TrialGenerator, record_rung_score
from raysuite.sweeps.trial_store import SearchPoint, TrialStore
from tests.sweeps.helpers import build_test_plan, run_fake_trials

LEARNING_RATE_SPACE = {"train.lr": {"loguniform": [1e-6, 1]}}
CONCEPTS_SPACE = {"model.concepts": [2, 3, 4]}


def score_learning_rate(trial):
    return {"macro_f1": 1 / (1 + abs(trial.values["train.lr"] - 1e-2) * 100)}


def run_fake_sweep(directory, plan, get_outcome=lambda trial: {"macro_f1": 0.5}):
    trial_store = TrialStore(directory)
    return run_fake_trials(TrialGenerator(plan, trial_store), trial_store, get_outcome)


def test_trial_limit_includes_only_points_with_all_seeds(tmp_path):
    trials = run_fake_sweep(tmp_path, build_test_plan(CONCEPTS_SPACE, seeds=2, trials=5))
    assert [(trial.values["model.concepts"], trial.seed) for trial in trials] == [
        (2, 0),
        (2, 1),
        (3, 0),
        (3, 1),
    ]


def test_random_search_is_deterministic_and_resumable(tmp_path):
    def sample_learning_rates(name, **sweep):
        return [
            trial.values["train.lr"]
            for trial in run_fake_sweep(
                tmp_path / name, build_test_plan(LEARNING_RATE_SPACE, **sweep)
            )
        ]

    uninterrupted = sample_learning_rates("whole")
    assert (
        len(set(uninterrupted)) == 20
        and 1e-6 <= min(uninterrupted) < 1e-4 < 1e-2 < max(uninterrupted) <= 1
    )
    assert sample_learning_rates("resumed", trials=7) == uninterrupted[:7]
    assert (
        sample_learning_rates("resumed")
        == uninterrupted
        != sample_learning_rates("other", search_seed=1)
    )


def test_optuna_search_outperforms_random_search(tmp_path):
    second_half_means = {}
    for search in ("random", "optuna"):
        trials = run_fake_sweep(
            tmp_path / search,
            build_test_plan(LEARNING_RATE_SPACE, search=search, trials=50),
            score_learning_rate,
        )
        second_half_means[search] = fmean(trial.metrics["macro_f1"] for trial in trials[25:])
    assert second_half_means["optuna"] > second_half_means["random"] + 0.15


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_search_exhausts_discrete_space_without_duplicates(search, tmp_path):
    space = {"model.head": ["san", "aan"], "model.concepts": {"uniform": [2, 13]}}
    trials = run_fake_sweep(tmp_path, build_test_plan(space, search=search, trials=100))
    assert sorted(trial.values.get("model.concepts", 1) for trial in trials) == list(range(1, 14))


def test_random_search_alternates_datasets(tmp_path):
    trials = run_fake_sweep(
        tmp_path,
        build_test_plan(LEARNING_RATE_SPACE | {"data.train": ["a.csv", "b.csv"]}, trials=4),
    )
    assert [trial.dataset for trial in trials] == ["a", "b", "a", "b"]


def test_asha_runs_remaining_seeds_only_for_finished_points(tmp_path):
    plan, trial_store = build_test_plan(CONCEPTS_SPACE, seeds=2, asha=True), TrialStore(tmp_path)
    trial_generator = TrialGenerator(plan, trial_store)
    first_seed_trials = list(iter(trial_generator.get_next_trial, None))
    assert [(trial.point, trial.seed) for trial in first_seed_trials] == [(0, 0), (1, 0), (2, 0)]
    for trial, status in zip(first_seed_trials, ["stopped", "finished", "failed"], strict=True):
        trial.status = status
    assert [(trial.point, trial.seed) for trial in iter(trial_generator.get_next_trial, None)] == [
        (1, 1)
    ]


def test_resume_reruns_only_unfinished_and_failed_trials(tmp_path):
    outcomes = iter(["failed", {"macro_f1": 1.0}, "stopped", "running"])
    plan = build_test_plan({"model.concepts": [2, 3, 4, 5, 6]}, trials=4)
    run_fake_sweep(tmp_path, plan, lambda trial: next(outcomes))
    trial_generator = TrialGenerator(build_test_plan(plan.space), TrialStore(tmp_path))
    assert [trial.number for trial in iter(trial_generator.get_next_trial, None)] == [0, 3, 4]


def test_time_limit_applies_only_after_first_finished_trial(tmp_path):
    outcomes = iter(["failed", {"macro_f1": 1.0}])
    assert (
        len(
            run_fake_sweep(
                tmp_path,
                build_test_plan(LEARNING_RATE_SPACE, minutes=1e-9),
                lambda trial: next(outcomes),
            )
        )
        == 2
    )


def test_search_stops_after_max_consecutive_failures(tmp_path):
    assert (
        len(
            run_fake_sweep(
                tmp_path, build_test_plan(LEARNING_RATE_SPACE, minutes=60), lambda trial: "failed"
            )
        )
        == 20
    )


def test_asha_rungs_persist_across_resume_per_dataset(tmp_path):
    plan = build_test_plan(CONCEPTS_SPACE, asha=True, objective="concept_overlap")
    trial_store = TrialStore(tmp_path)
    assert plan.rung_fractions == [0.25, 0.5]

    def should_continue(dataset, rung, overlap):
        trial_store = TrialStore(tmp_path)
        trial = trial_store.add_trial(SearchPoint(len(trial_store.points), dataset, {}), seed=0)
        decision = record_rung_score(plan, trial_store, trial, rung, overlap)
        trial_store.save_trial(trial)
        return decision

    assert not trial_store.trials
    assert [should_continue("a", 0, overlap) for overlap in (0.3, 0.5, 0.2, 0.35)] == [1, 0, 1, 0]
    assert should_continue("a", 1, 0.9) and should_continue("b", 0, 0.9)


def test_asha_continues_trial_within_constraint_tolerance(tmp_path):
    plan = build_test_plan(CONCEPTS_SPACE, asha=True, objective="coherence", constraint="accuracy")
    trial_store = TrialStore(tmp_path)
    should_continue = partial(record_rung_score, plan, trial_store)
    trials = [trial_store.add_trial(SearchPoint(number, "", {}), seed=0) for number in range(4)]
    decisions = map(should_continue, trials, [0] * 4, [0.900, 0.899, 0.896, 0.894])
    assert list(decisions) == [True, True, True, False]


@pytest.mark.parametrize("reduction", [2, 3, 4])
@pytest.mark.parametrize(("objective", "mode"), [("accuracy", "max"), ("concept_overlap", "min")])
def test_record_rung_score_decides_as_ray_asha_scheduler(tmp_path, reduction, objective, mode):
    plan = build_test_plan(
        CONCEPTS_SPACE, asha=True, grace=0.05, reduction=reduction, objective=objective
    )
    rung_count, trial_store, rng = len(plan.rung_fractions), TrialStore(tmp_path), random.Random(0)
    scheduler = ASHAScheduler(
        "time", "score", mode, reduction**rung_count, grace_period=1, reduction_factor=reduction
    )
    actual, expected = [], []
    for number in range(60):
        trial = trial_store.add_trial(SearchPoint(number, "", {}), seed=0)
        scheduler.on_trial_add(None, tune_trial := Trial("trial", stub=True))
        # One evaluation can pass several rungs, so a trial may skip some.
        for rung in sorted(rng.sample(range(rung_count), rung_count - number % 2)):
            score = rng.randrange(20) / 20  # few distinct values, so that ties occur
            actual.append(record_rung_score(plan, trial_store, trial, rung, score))
            result = {"time": reduction**rung, "score": score}
            expected.append(scheduler.on_trial_result(None, tune_trial, result) == "CONTINUE")
    assert actual == expected and set(actual) == {True, False}
