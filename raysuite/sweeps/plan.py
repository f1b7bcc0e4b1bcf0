"""Build and validate a sweep's plan: its search space, datasets and seeds."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raysuite.config.command_settings import (
    SPLIT_KEYS,
    SearchDimension,
    SearchRange,
    SweepSettings,
    load_sweep_settings,
    serialize_search_space,
    validate_setting_value,
)
from raysuite.config.heads import HEAD_SPECS
from raysuite.config.loader import Overrides, load_settings
from raysuite.config.schema import ClusterSettings, Settings, select_keys
from raysuite.config.traits import Trait
from raysuite.data.readers.discovery import derive_corpus_names, find_split_files
from raysuite.errors import UserError

# The setting overrides for each dataset name. A sweep's only dataset may have an empty name.
DatasetOverrides = dict[str, dict[str, Any]]
MAX_GRID_POINTS = 10_000
_DEFAULT_POINT_COUNT = 20
PointValues = dict[str, Any]  # the values of the swept settings at one point


def extract_datasets(
    directories: list[str] | None, space: dict[str, SearchDimension], base_overrides: dict[str, Any]
) -> DatasetOverrides:
    """Return the sweep's datasets, and remove the settings that change the dev rows from `space`.

    Scores on different dev rows are not comparable, so each combination of those settings and
    `directories` is a separate dataset with its own best point.
    """
    if "data.test" in space:
        raise UserError(
            "sweep.space cannot include data.test, which does not affect the selection. "
            "To pair training and test files, use sweep.datasets."
        )
    axes, dev_defining_keys = [], ["data.dev"]
    if directories:
        if conflicting_keys := [
            key for key in SPLIT_KEYS if key in space or base_overrides.get(key)
        ]:
            raise UserError(
                f"sweep.datasets and {conflicting_keys[0]} both name data. Leave one out."
            )
        names = derive_corpus_names(directories)
        axes.append(list(zip(names, map(find_split_files, directories), strict=True)))
    if "data.dev" not in space and not base_overrides.get("data.dev"):  # dev is split from train
        dev_defining_keys = ["data.train", "data.split_seed", "data.group", "data.duplicates"]
    for key in (key for key in dev_defining_keys if key in space):
        values = space.pop(key)
        if not isinstance(values, list) or None in values:
            raise UserError(f"sweep.space: {key} takes a list of values, without null.")
        is_split_option = key not in SPLIT_KEYS
        names = (
            [f"split {value}" for value in values]
            if is_split_option
            else derive_corpus_names(values)
        )
        axes.append([(name, {key: value}) for name, value in zip(names, values, strict=True)])
    return {
        ", ".join(name for name, _ in combination): {
            setting_key: setting_value
            for _, overrides in combination
            for setting_key, setting_value in overrides.items()
        }
        for combination in itertools.product(*axes)
    }


@dataclass(frozen=True)
class SweepPlan:
    """A validated sweep: the points to search, and the datasets and seeds to train them with."""

    sweep: SweepSettings
    # explicit settings only, since some defaults depend on which are set
    base_overrides: dict[str, Any]
    space: dict[str, SearchDimension]  # without seeds and datasets
    datasets: DatasetOverrides
    seeds: list[int]
    cluster: ClusterSettings

    @property
    def search_algorithm(self) -> str:
        """Return `sweep.search`, which defaults to random if the space has a range, else grid."""
        has_range = any(isinstance(dimension, SearchRange) for dimension in self.space.values())
        return self.sweep.search or ("random" if has_range else "grid")

    @property
    def pruning_metric(self) -> str:
        """Return the metric that ASHA prunes by: the constraint if set, else the objective.

        A trial that is far behind on the constraint cannot be selected.
        """
        return self.sweep.constraint or self.sweep.objective

    @property
    def rung_fractions(self) -> list[float]:
        """Return the fractions of training at which ASHA evaluates a trial, or [] without ASHA."""
        fractions = (self.sweep.grace * self.sweep.reduction**rung for rung in itertools.count())
        return (
            list(itertools.takewhile(lambda fraction: fraction < 1, fractions))
            if self.sweep.asha
            else []
        )

    @property
    def max_trial_count(self) -> int | None:
        """Return the maximum number of trials, or None if only `sweep.minutes` limits the sweep."""
        trials_per_point = len(self.seeds) * len(self.datasets)
        if self.search_algorithm == "grid":
            grid_trial_count = sum(1 for _ in self.iter_grid_points()) * trials_per_point
            return min(self.sweep.trials or grid_trial_count, grid_trial_count)
        return self.sweep.trials or (
            None if self.sweep.minutes else _DEFAULT_POINT_COUNT * trials_per_point
        )

    def iter_grid_points(self) -> Iterator[PointValues]:
        """Yield each distinct grid point, grouping points that share cached features."""
        value_lists = {
            key: dimension for key, dimension in self.space.items() if isinstance(dimension, list)
        }
        # Trials that share cached tokens and hidden states run consecutively.
        keys = sorted(value_lists, key=lambda key: key not in select_keys(Trait.FEATURE_CACHE))
        seen = set()
        for combination in itertools.product(*map(value_lists.__getitem__, keys)):
            values = self.drop_inactive_settings(dict(zip(keys, combination, strict=True)))
            if repr(values) not in seen:
                seen.add(repr(values))
                yield values

    def drop_inactive_settings(self, values: PointValues) -> PointValues:
        """Return `values` without the settings that other values make irrelevant.

        For example, `model.head=san` ignores `model.concepts`, so it needs only one point.
        """
        inactive_keys: list[str] = []
        if head := values.get("model.head"):
            inactive_keys += [
                key
                for name, spec in HEAD_SPECS.items()
                if name != head
                for key in spec.setting_keys
            ]
        if values.get("iega.fraction") == 0:
            inactive_keys += [
                key for key in values if key.startswith("iega.") and key != "iega.fraction"
            ]
        if values.get("model.freeze_encoder"):
            inactive_keys += select_keys(Trait.FINE_TUNING_ONLY)
        return {key: values[key] for key in self.space if key not in inactive_keys}

    def to_config(self) -> dict[str, Any]:
        """Return a config that reproduces this sweep."""
        sweep = self.sweep.model_dump() | {"space": serialize_search_space(self.sweep.space)}
        return {
            key: validate_setting_value(key, value) for key, value in self.base_overrides.items()
        } | {"sweep": sweep}

    def build_settings(self, dataset: str, values: PointValues, seed: int) -> Settings:
        """Return one trial's settings: the base overrides plus `dataset`, `values` and `seed`."""
        return load_settings(
            self.base_overrides, self.datasets[dataset], values, {"train.seed": seed}
        )


def build_sweep_plan(config: Overrides | None, overrides: Overrides | None) -> SweepPlan:
    """Load the sweep from `config` and `overrides`. Raise `UserError` if it is invalid."""
    sweep, base_overrides = load_sweep_settings(config, overrides)
    space = dict(sweep.space)
    if not space and not sweep.datasets and sweep.seeds == 1:
        raise UserError(
            "There is nothing to sweep. Add sweep.space to the config, or pass a list such as "
            "'sweep.space.model.concepts=[10,20]'."
        )
    if cluster_keys := [key for key in space if key.startswith("cluster.")]:
        raise UserError(
            f"{cluster_keys[0]} is the same for all trials. Take it out of sweep.space."
        )
    settings = _validate_base_settings(
        {key: value for key, value in base_overrides.items() if key not in space}, space
    )
    seeds = space.pop("train.seed", None)
    if seeds is None:
        seeds = [settings.train.seed + offset for offset in range(sweep.seeds)]
    elif isinstance(seeds, SearchRange) or sweep.seeds > 1:
        raise UserError("Give the seeds once: as sweep.seeds=N, or as a list for train.seed.")
    datasets = extract_datasets(sweep.datasets, space, base_overrides)
    plan = SweepPlan(sweep, base_overrides, space, datasets, seeds, settings.cluster)
    _validate_plan(plan)
    return plan


def _validate_base_settings(
    base_overrides: dict[str, Any], space: dict[str, SearchDimension]
) -> Settings:
    """Load the base settings, omitting swept sections other than `train` and `cluster`.

    A setting can conflict with a default that `space` replaces, so those sections are validated
    later, for each point.
    """
    swept_sections = {key.split(".")[0] for key in space}
    required_sections = {"train", "cluster"}
    return load_settings(
        {
            setting_key: value
            for setting_key, value in base_overrides.items()
            if setting_key.split(".")[0] not in swept_sections - required_sections
        }
    )


def _validate_plan(plan: SweepPlan) -> None:
    """Raise `UserError` for an invalid or oversized grid, or for conflicting sweep settings."""
    sweep = plan.sweep
    if plan.search_algorithm == "grid":
        for key in (
            key for key, dimension in plan.space.items() if isinstance(dimension, SearchRange)
        ):
            raise UserError(f"A grid needs a list for {key}. Or use sweep.search=random.")
        point_count = math.prod(
            len(dimension) for dimension in plan.space.values() if isinstance(dimension, list)
        )
        if point_count > MAX_GRID_POINTS:
            raise UserError(
                f"The grid has {point_count:,} points, and the limit is {MAX_GRID_POINTS:,}. "
                "Use sweep.search=random or optuna."
            )
    if sweep.trials and sweep.trials < len(plan.seeds):
        raise UserError(f"sweep.trials={sweep.trials} is less than one point's seeds. Raise it.")
    if sweep.constraint == sweep.objective:
        raise UserError(
            "sweep.constraint and sweep.objective are the same. Remove sweep.constraint."
        )
    if sweep.trials_per_gpu > 1 and (plan.cluster.workers or 1) > 1:
        raise UserError("A trial's workers cannot share a GPU. Leave sweep.trials_per_gpu out.")
