"""The `robustness`, `textflint` and `sweep` sections, which are not part of a run's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from raysuite.config.loader import (
    Overrides,
    convert_validation_error,
    flatten_overrides,
    load_section,
    normalize_setting_value,
    split_section,
)
from raysuite.config.schema import RUN_INPUT_PATHS, CommaSeparated, Settings, SettingsSection
from raysuite.config.traits import InputPath, Trait
from raysuite.errors import UserError

_DIMENSION_SYNTAX_HINT = (
    "a list such as [10, 20], {uniform: [LOW, HIGH]} or {loguniform: [LOW, HIGH]}"
)

SweepMetric = Literal[
    "accuracy",
    "macro_f1",
    "consistency",
    "concept_overlap",
    "concept_balance",
    "coherence",
    "mrr",
    "hit_rate",
    "aopc",
    "post_hoc_accuracy",
    "flip_rate",
]
SPLIT_KEYS = ("data.train", "data.dev", "data.test")


class RobustnessSettings(SettingsSection):
    """The `robustness.*` settings."""

    tests: Annotated[list[str] | None, CommaSeparated, InputPath("function")] = Field(
        None,
        description="The tests to run, each given by name, as `FILE.py:FUNCTION` or as "
        "`MODULE:FUNCTION`. If unset, all tests that need no additional files or models run.",
    )
    seed: int = Field(0, ge=0, description="The random seed for perturbations and row sampling.")
    phrases: Annotated[str | None, InputPath("data")] = Field(
        None,
        description="The annotated data from which AddDiff takes its phrases. If unset, the "
        "model's training data is used.",
    )
    positive: str | None = Field(
        None, description="The name of the positive label, if it is not recognized automatically."
    )
    negative: str | None = Field(
        None, description="The name of the negative label, if it is not recognized automatically."
    )
    max_rows: int = Field(
        20_000, ge=1, description="The maximum number of rows to test. A larger corpus is sampled."
    )
    min_rows: int = Field(
        30,
        ge=1,
        description="The minimum number of rows that a test needs for a pass/fail threshold to "
        "apply to it, unless the threshold names that test.",
    )
    explained: int = Field(
        300,
        ge=0,
        description="The approximate number of original and perturbed pairs per test whose "
        "explanations are compared.",
    )
    cache: str | None = Field(
        None,
        description="The directory that caches perturbations and scores. If unset, it is in the "
        "user's cache directory.",
    )
    cache_gb: float = Field(
        2.0,
        ge=0,
        description="The maximum size of the robustness cache, in gigabytes. 0 disables the cache.",
    )


class TextFlintSettings(SettingsSection):
    """The `textflint.*` settings."""

    home: str | None = Field(
        None,
        description="The directory of TextFlint's environment, which must exist on every node. If "
        "unset, it is in the user's cache directory.",
    )
    spacy: str | None = Field(
        None,
        description="The directory of an English spaCy pipeline for `raysuite setup` to install.",
    )
    wordnet: str | None = Field(
        None, description="The directory of the WordNet database for `raysuite setup` to install."
    )
    files: str | None = Field(
        None,
        description="A directory with TextFlint's `UT_DATA` or `SA_DATA` for `raysuite setup` to "
        "install.",
    )


@dataclass(frozen=True)
class SearchRange:
    """An inclusive range of a swept setting. Integer bounds produce integer values."""

    low: float
    high: float
    is_log: bool


SearchDimension = list[Any] | SearchRange


def parse_search_space(raw_space: Any) -> dict[str, SearchDimension]:
    """Parse `sweep.space` into a validated list of values or a range for each setting key."""
    raw_space = _parse_yaml_if_string(raw_space, "sweep.space")
    if not isinstance(raw_space, Mapping | None):
        raise UserError(f"sweep.space must map each setting to {_DIMENSION_SYNTAX_HINT}.")
    return {
        key: _parse_dimension(key, value)
        for key, value in flatten_overrides(raw_space or {}).items()
    }


def serialize_search_space(space: dict[str, SearchDimension]) -> dict[str, Any]:
    """Return `space` in the form that `parse_search_space` accepts."""
    return {
        key: {"loguniform" if dimension.is_log else "uniform": [dimension.low, dimension.high]}
        if isinstance(dimension, SearchRange)
        else dimension
        for key, dimension in space.items()
    }


def _parse_dimension(key: str, raw_dimension: Any) -> SearchDimension:
    """Parse the swept values of setting `key` into a deduplicated list or a `SearchRange`."""
    raw_dimension = _parse_yaml_if_string(raw_dimension, f"sweep.space.{key}")
    if isinstance(raw_dimension, list | tuple | range) and len(raw_dimension):
        values = [validate_setting_value(key, value) for value in raw_dimension]
        return list({repr(value): value for value in values}.values())
    if isinstance(raw_dimension, Mapping) and list(raw_dimension) in (["uniform"], ["loguniform"]):
        ((distribution, bounds),) = raw_dimension.items()
        bounds = (
            [validate_setting_value(key, bound) for bound in bounds]
            if isinstance(bounds, list | tuple)
            else []
        )
        if (
            len(bounds) != 2
            or {type(bound) for bound in bounds} - {int, float}
            or bounds[0] >= bounds[1]
        ):
            raise UserError(
                f"sweep.space: {distribution} for {key} takes two numbers, the lower first."
            )
        if distribution == "loguniform" and bounds[0] <= 0:
            raise UserError(f"sweep.space: loguniform for {key} must start above 0.")
        return SearchRange(bounds[0], bounds[1], distribution == "loguniform")
    raise UserError(f"sweep.space gives {key} {raw_dimension!r}. Give it {_DIMENSION_SYNTAX_HINT}.")


def _parse_yaml_if_string(value: Any, key: str) -> Any:
    """Parse a command-line string as flow-style YAML, and return other values unchanged."""
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise UserError(
            f"Cannot read {key}={value}. A setting takes {_DIMENSION_SYNTAX_HINT}."
        ) from None


def validate_setting_value(key: str, value: Any) -> Any:
    """Return `value` converted to the type of the setting `key`, or raise `UserError`."""
    try:
        return _get_type_adapter(key).validate_python(normalize_setting_value(value))
    except ValidationError as error:
        raise convert_validation_error(error, *key.split(".")) from None


@cache
def _get_type_adapter(key: str) -> TypeAdapter[Any]:
    """Return a pydantic validator for the type and constraints of the setting `key`."""
    section, name = key.split(".")
    field = type(getattr(Settings(), section)).model_fields[name]
    annotated_type: Any = Annotated[field.annotation, field]
    return TypeAdapter(annotated_type, config=SettingsSection.model_config)


class SweepSettings(SettingsSection):
    """The `sweep.*` settings."""

    space: dict[str, Any] = Field(
        {},
        description="The search space, which maps each swept setting to a list of values, "
        "`{uniform: [LOW, HIGH]}` or `{loguniform: [LOW, HIGH]}`.",
    )
    datasets: Annotated[list[str] | None, CommaSeparated, InputPath("dataset")] = Field(
        None,
        description="The dataset directories to sweep over. Each contains `train`, and optionally "
        "`dev` and `test`.",
    )
    search: Literal["grid", "random", "optuna"] | None = Field(
        None,
        description="The search algorithm: `grid`, `random` or `optuna`. If unset, it is `random` "
        "when the space has a distribution, and `grid` otherwise.",
    )
    seeds: int = Field(
        1,
        ge=1,
        le=100,
        description="The number of trials per hyperparameter configuration, with consecutive seeds "
        "from `train.seed`.",
    )
    search_seed: int = Field(0, ge=0, description="The random seed for random and Optuna search.")
    trials: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The maximum number of trials, counting each seed. If unset, grid search runs "
        "the whole grid, and other searches try 20 configurations per dataset unless "
        "`sweep.minutes` is set.",
    )
    minutes: Annotated[float | None, Trait.RESOURCES] = Field(
        None,
        gt=0,
        description="The time limit of the sweep, in minutes. After it, running trials stop at "
        "their next dev evaluation.",
    )
    objective: SweepMetric = Field(
        "macro_f1", description="The dev metric by which the best configuration is selected."
    )
    constraint: SweepMetric | None = Field(
        None,
        description="A second dev metric, in which the selected configuration must be within "
        "`sweep.tolerance` of the best value.",
    )
    tolerance: float = Field(
        0.005,
        ge=0,
        lt=0.5,
        description="The allowed gap to the best value of `sweep.constraint`. 0.005 is half a "
        "percentage point.",
    )
    test: bool | None = Field(
        None,
        description="Whether to also evaluate every finished trial on the test split. Selection "
        "still uses only the dev split.",
    )
    asha: bool = Field(
        False,
        description="Whether to stop poorly performing trials early with asynchronous successive "
        "halving (ASHA).",
    )
    grace: float = Field(
        0.25,
        ge=0.001,
        lt=1,
        description="The fraction of its training steps that a trial completes before ASHA can "
        "stop it.",
    )
    reduction: int = Field(
        2,
        ge=2,
        description="The reduction factor of ASHA: one in this many trials continues at each rung.",
    )
    concurrency: Annotated[int | None, Trait.RESOURCES] = Field(
        None,
        ge=1,
        description="The maximum number of concurrent trials. If unset, single-worker trials run "
        "`sweep.trials_per_gpu` per GPU, or up to 8 per node without GPUs.",
    )
    trials_per_gpu: Annotated[int, Trait.RESOURCES] = Field(
        1, ge=1, le=64, description="The number of single-worker trials that share one GPU."
    )
    cache_gb: Annotated[float | None, Trait.RESOURCES] = Field(
        None,
        ge=0,
        description="The disk space for caching the hidden states of frozen encoders, in "
        "gigabytes. If unset, it is half of the free space.",
    )


INPUT_PATHS = (
    RUN_INPUT_PATHS
    | SweepSettings.find_input_paths("sweep")
    | RobustnessSettings.find_input_paths("robustness")
)


def load_sweep_settings(*layers: Overrides | None) -> tuple[SweepSettings, dict[str, Any]]:
    """Return the `sweep` section of `layers`, and the overrides that apply to all trials.

    A value in a later layer removes that setting from the search space of earlier layers.
    """
    section: dict[str, Any] = {"space": {}}
    base_overrides: dict[str, Any] = {}
    for layer in layers:
        sweep_values, other_values = split_section(layer, "sweep")
        other_values = flatten_overrides(other_values)
        section["space"] = {
            key: dimension for key, dimension in section["space"].items() if key not in other_values
        }
        if sweep_values.get("datasets"):
            base_overrides = {
                key: value for key, value in base_overrides.items() if key not in SPLIT_KEYS
            }
        elif other_values.get("data.train"):
            section.pop("datasets", None)
        base_overrides |= other_values
        for name, value in sweep_values.items():
            if name == "space":
                section["space"] = parse_search_space(value)
            elif name.startswith("space."):
                section["space"] |= parse_search_space({name.removeprefix("space."): value})
            else:
                section[name] = value
    return load_section(SweepSettings, "sweep", section), base_overrides
