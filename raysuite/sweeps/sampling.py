"""Sample points at random or with Optuna's TPE. No sampler state persists between draws."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from raysuite.config.command_settings import SearchDimension, SearchRange
from raysuite.sweeps.plan import PointValues, SweepPlan
from raysuite.sweeps.trial_store import SearchPoint

# A discrete space can be exhausted. After this many duplicate draws, TPE falls back to random
# sampling, and random sampling stops.
_MAX_TPE_DRAWS = 5
_MAX_RANDOM_DRAWS = 2000


def suggest_point(
    plan: SweepPlan, ranked_points: Sequence[SearchPoint], pending_points: Sequence[SearchPoint]
) -> PointValues | None:
    """Return the values of a point that has not been tried, or None if no new one is found.

    TPE uses only the order of `ranked_points` (best first), not their scores.
    """
    existing_keys = {repr(point.values) for point in (*ranked_points, *pending_points)}
    seed = _derive_seed(plan, len(existing_keys))
    generators = [_draw_points(plan, RandomSampler(seed), [], _MAX_RANDOM_DRAWS)]
    if plan.search_algorithm == "optuna":
        history = [_to_optuna_trial(plan, point, rank) for rank, point in enumerate(ranked_points)]
        history += [_to_optuna_trial(plan, point, None) for point in pending_points]
        generators.insert(0, _draw_points(plan, TPESampler(seed=seed), history, _MAX_TPE_DRAWS))
    return next(
        (
            values
            for generator in generators
            for values in generator
            if repr(values) not in existing_keys
        ),
        None,
    )


def sample_points(plan: SweepPlan, point_count: int) -> list[PointValues]:
    """Return `point_count` reproducible random points, which may include duplicates."""
    return list(_draw_points(plan, RandomSampler(_derive_seed(plan, 0)), [], point_count))


def _draw_points(
    plan: SweepPlan, sampler: BaseSampler, history: list[FrozenTrial], point_count: int
) -> Iterator[PointValues]:
    """Yield `point_count` points from `sampler`, conditioned on the Optuna trials in `history`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler)
    study.add_trials(history)
    distributions = {key: _to_distribution(dimension) for key, dimension in plan.space.items()}
    for _ in range(point_count):
        params = study.ask(distributions).params
        yield plan.drop_inactive_settings(
            {
                key: _from_optuna_param(dimension, params[key])
                for key, dimension in plan.space.items()
            }
        )


def _to_optuna_trial(plan: SweepPlan, point: SearchPoint, rank: int | None) -> FrozenTrial:
    """Convert `point` to an Optuna trial with `rank` as its value. None means still running."""
    return create_trial(
        state=TrialState.RUNNING if rank is None else TrialState.COMPLETE,
        value=rank,
        params={
            key: _to_optuna_param(plan.space[key], value) for key, value in point.values.items()
        },
        distributions={key: _to_distribution(plan.space[key]) for key in point.values},
    )


def _to_distribution(dimension: SearchDimension) -> BaseDistribution:
    """Convert a list or a range of the search space to an Optuna distribution."""
    if not isinstance(dimension, SearchRange):  # sample indices, since a value may be a list
        return CategoricalDistribution(range(len(dimension)))
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), dimension.is_log)
    return FloatDistribution(dimension.low, dimension.high, dimension.is_log)


def _from_optuna_param(dimension: SearchDimension, param: Any) -> Any:
    """Convert an Optuna parameter, which is an index for a list dimension, to a setting value."""
    return param if isinstance(dimension, SearchRange) else dimension[param]


def _to_optuna_param(dimension: SearchDimension, value: Any) -> Any:
    """Convert a setting value to an Optuna parameter, which is an index for a list dimension."""
    return value if isinstance(dimension, SearchRange) else dimension.index(value)


def _derive_seed(plan: SweepPlan, draw_index: int) -> int:
    """Return a sampler seed determined by `sweep.search_seed` and `draw_index`."""
    return int(np.random.SeedSequence([plan.sweep.search_seed, draw_index]).generate_state(1)[0])
