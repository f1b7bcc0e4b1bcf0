"""Runs shortcut experiments, and estimates their effects. docs/shortcuts.md defines the metrics.

A sequential experiment doubles its trials in stages, and stops once its intervals decide. The
stages' error rates add up to 5%, so the reported interval keeps its 95% level at any stage. The
stages depend only on the experiment's size and the scores, not on the workers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raysuite.explanations.intervals import ERROR_RATE, compute_mean_difference_interval
from raysuite.explanations.interventions import (
    Intervention,
    InterventionRunner,
    ShortcutCandidate,
    ShortcutExperiment,
)

# The sign of the change in the label's probability that indicates reliance.
SIGN_BY_TEST = {"deletion": -1, "insertion": 1, "substitution": -1}
_MIN_EFFECT_SIZE = 0.05
_MIN_FIRST_STAGE_TRIALS = 10  # of an experiment's largest test
_MIN_TEST_TRIALS = 6
_EARLY_STAGES_ERROR_RATE = 0.01  # shared equally by all stages but the last

Metrics = dict[str, Any]


def run_experiments(
    runner: InterventionRunner,
    fixed_experiments: Sequence[ShortcutExperiment],
    sequential_experiments: Sequence[ShortcutExperiment],
) -> tuple[dict[ShortcutCandidate, Metrics], int]:
    """Return each candidate's metrics, and the number of distinct interventions that were scored.

    A stage of all unfinished experiments is scored in one batch.
    """
    pending = [[(experiment, ERROR_RATE)] for experiment in fixed_experiments]
    pending += [list(_iter_stages(experiment)) for experiment in sequential_experiments]
    probabilities: dict[Intervention, np.ndarray] = {}
    metrics: dict[ShortcutCandidate, Metrics] = {}
    while pending:
        probabilities |= runner.predict_interventions(
            intervention
            for (experiment, _), *_ in pending
            for intervention in experiment.list_interventions()
            if intervention not in probabilities
        )
        undecided = []
        for (experiment, error_rate), *later_stages in pending:
            row = _compute_experiment_metrics(experiment, probabilities, error_rate)
            metrics[experiment.candidate] = row
            if later_stages and not _is_decided(row):
                undecided.append(later_stages)
        pending = undecided
    return metrics, len(probabilities)


def _iter_stages(experiment: ShortcutExperiment) -> Iterator[tuple[ShortcutExperiment, float]]:
    """Yield growing prefixes of `experiment`, each with its intervals' error rate."""
    tests = experiment.deletions, experiment.insertions, experiment.substitutions
    early_stage_count = int(math.log2(max(max(map(len, tests)) / _MIN_FIRST_STAGE_TRIALS, 1)))
    for halving_count in range(early_stage_count, 0, -1):
        deletions, insertions, substitutions = (
            pairs[: max(math.ceil(len(pairs) / 2**halving_count), _MIN_TEST_TRIALS)]
            for pairs in tests
        )
        substitutes = experiment.substitutes[: len(substitutions)]
        yield (
            ShortcutExperiment(
                experiment.candidate, deletions, insertions, substitutions, substitutes
            ),
            _EARLY_STAGES_ERROR_RATE / early_stage_count,
        )
    yield experiment, ERROR_RATE - (_EARLY_STAGES_ERROR_RATE if early_stage_count else 0)


def _is_decided(row: Metrics) -> bool:
    """Return whether one interval lies above the minimum effect size, or all lie below it."""
    tests = [test for test in SIGN_BY_TEST if test in row]
    return any(row[f"{test}_low"] > _MIN_EFFECT_SIZE for test in tests) or all(
        row[f"{test}_high"] < _MIN_EFFECT_SIZE for test in tests
    )


def _compute_experiment_metrics(
    experiment: ShortcutExperiment,
    probabilities: Mapping[Intervention, np.ndarray],
    error_rate: float,
) -> Metrics:
    """Return each test's effect, interval and flip rates, or {} if `experiment` has no trial."""
    label_id, pairs_by_test = experiment.candidate.label_id, experiment.get_pairs_by_test()
    if not pairs_by_test:
        return {}
    row: Metrics = {"substitutes": experiment.substitutes}
    for test, pairs in pairs_by_test.items():
        sign = SIGN_BY_TEST[test]
        # (trials, 2, labels), with the treatment before the control
        pair_probabilities = np.array([[probabilities[item] for item in pair] for pair in pairs])
        treatment, control = pair_probabilities[:, :, label_id].T
        mean, low, high = compute_mean_difference_interval(sign * (treatment - control), error_rate)
        is_flipped = (pair_probabilities.argmax(axis=2) == label_id) == (sign > 0)
        flip_rate, control_flip_rate = is_flipped.mean(axis=0).tolist()
        row |= {
            test: mean,
            f"{test}_low": low,
            f"{test}_high": high,
            f"{test}_flips": flip_rate,
            f"{test}_control_flips": control_flip_rate,
            f"{test}_trials": len(pairs),
        }
    # The substitution effect includes that of the substitutes, so it does not rank the term itself.
    row["reliance"] = (row.get("deletion", 0) + row.get("insertion", 0)) / 2
    row["relied_on"] = any(
        row[f"{test}_low"] > 0 and row[test] >= _MIN_EFFECT_SIZE for test in pairs_by_test
    )
    return row
