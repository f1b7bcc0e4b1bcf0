"""Read real sweep results, and build fake ones for tests that do not train."""

import pyarrow.parquet as pq

from raysuite.sweeps.plan import build_sweep_plan
from raysuite.sweeps.trial_store import SearchPoint, TrialRecord


def read_trials(sweep_directory):
    return pq.read_table(sweep_directory / "trials.parquet").to_pylist()


def build_test_plan(space, **sweep):
    return build_sweep_plan({"data.train": "unread.csv", "sweep": {"space": space, **sweep}}, None)


def build_point(number, *outcomes, dataset=""):
    """Build a point with one trial per outcome: a metrics dictionary or a final status."""
    trials = [
        TrialRecord(100 * number + seed, number, dataset, {}, seed, "finished", outcome)
        if isinstance(outcome, dict)
        else TrialRecord(100 * number + seed, number, dataset, {}, seed, outcome)
        for seed, outcome in enumerate(outcomes)
    ]
    return SearchPoint(number, dataset, {}, trials)


def run_fake_trials(trial_generator, trial_store, get_outcome):
    """Run trials sequentially, and end each immediately with `get_outcome(trial)`."""
    while trial := trial_generator.get_next_trial():
        trial_outcome = get_outcome(trial)
        trial.status, trial.metrics = (
            ("finished", trial_outcome) if isinstance(trial_outcome, dict) else (trial_outcome, {})
        )
        trial_store.save_trial(trial)
    return trial_store.trials
