"""Loading validated settings from YAML files, mappings, overrides and DeepSpeed JSON files."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from raysuite.config.schema import Settings, SettingsSection
from raysuite.errors import UserError
from raysuite.storage.dataframes import is_dataframe, materialize_data_source
from raysuite.storage.filesystem import Location, PathLike, parse_location, reject_credentials

DUPLICATES_KEY = "data.duplicates"
# A saved config lists every setting of the section. A hand-written one does not set all of these.
_SAVED_CONFIG_KEYS = {
    "data": {"train", "extra", "polarities", "parser", "sheet", "document", "split_seed"},
    "sweep": {"space", "datasets", "minutes", "grace", "reduction", "trials_per_gpu", "cache_gb"},
}

DataSource = Any  # a `PathLike`, a dataset name or a DataFrame
# Dotted keys, nested sections or a mix of the two.
Overrides = Mapping[str, Any]

_OVERRIDE_PATTERN = re.compile(r"(?P<key>[A-Za-z_]\w*\.[\w.-]+)=(?P<value>.*)", re.DOTALL)
_SETTING_KEYS = list(Settings().to_flat_dict())
_MIN_NAME_SIMILARITY = 0.75  # one wrong letter in four
COMMANDS_BY_SECTION = {
    "sweep": "`raysuite sweep`",
    "robustness": "`raysuite robustness`",
    "textflint": "`raysuite setup`, `robustness` and `doctor`",
}

_BATCH_SIZE_HINT = (
    "Use train.batch_size for the batch and train.batch_tokens for the micro-batch size."
)
_HINT_BY_UNSUPPORTED_KEY = {
    "optimizer": "Use train.lr, train.head_lr, train.concept_lr and train.weight_decay.",
    "scheduler": "Use train.warmup.",
    "train_micro_batch_size_per_gpu": _BATCH_SIZE_HINT,
    "managed_gradient_accumulation": _BATCH_SIZE_HINT,
}


def migrate_saved_config(config: dict[str, Any]) -> dict[str, Any]:
    """Add `data.duplicates=exact` to a run's or sweep's config that predates that setting."""
    sections = {name: section for name, section in config.items() if isinstance(section, Mapping)}
    if DUPLICATES_KEY in config or "duplicates" in sections.get("data", {}):
        return config
    is_saved = any(keys <= set(sections.get(name, {})) for name, keys in _SAVED_CONFIG_KEYS.items())
    return {DUPLICATES_KEY: "exact"} | config if is_saved else config


def split_paths_and_overrides(arguments: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """Split command-line arguments into paths and `section.name=value` overrides.

    Values remain strings until their setting's type converts them, so a column may be named `007`.
    """
    paths, overrides = [], {}
    for argument in arguments:
        reject_credentials(argument)
        name = argument.partition("=")[0]
        if match := _OVERRIDE_PATTERN.fullmatch(argument):
            overrides[match["key"]] = None if match["value"] == "null" else match["value"]
        elif "=" in argument and name.isidentifier() and not _is_possible_path(argument):
            raise UserError(
                f"A setting has the form section.name=value.{_suggest_setting(name, _SETTING_KEYS)}"
            )
        else:
            paths.append(argument)
    return paths, overrides


def load_settings(*layers: Overrides | None) -> Settings:
    """Merge `layers`, of which later ones take precedence, and return validated `Settings`."""
    return override_settings(Settings(), *layers)


def override_settings[AnySettings: Settings](
    settings: AnySettings, *layers: Overrides | None
) -> AnySettings:
    """Return a validated copy of `settings` with the values of `layers`, or raise `UserError`.

    The copy has the same type, and its `model_fields_set` still tells set values from defaults.
    """
    sections = settings.model_dump(exclude_unset=True)
    for layer in layers:
        for key, value in flatten_overrides(layer or {}).items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
    try:
        return type(settings).model_validate(sections)
    except ValidationError as error:
        raise convert_validation_error(error) from None


def split_section(layer: Overrides | None, section: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `layer` into the values of `section`, keyed by setting name, and all other entries."""
    section_values, other_values = {}, {}
    for key, value in (layer or {}).items():
        prefix, _, name = str(key).partition(".")
        if prefix != section:
            other_values[key] = value
        elif name:
            section_values[name] = value
        elif isinstance(value, Mapping | None):
            section_values |= {
                str(name): nested_value for name, nested_value in (value or {}).items()
            }
        else:
            raise UserError(f"`{section}:` must hold settings, each as `name: value`.")
    return section_values, other_values


def load_section[AnySection: SettingsSection](
    section_class: type[AnySection], section: str, values: Mapping[str, Any]
) -> AnySection:
    """Validate `values` as a `section_class`. `section` is the key prefix for error messages."""
    for name in values.keys() - section_class.model_fields.keys():
        key = f"{section}.{name}"
        known_keys = [f"{section}.{field}" for field in section_class.model_fields]
        raise UserError(f"There is no setting {key}.{_suggest_setting(key, known_keys)}")
    try:
        return section_class.model_validate(
            {name: normalize_setting_value(value) for name, value in values.items()}
        )
    except ValidationError as error:
        raise convert_validation_error(error, section) from None


def extract_section[AnySection: SettingsSection](
    section_class: type[AnySection], section: str, layer: Overrides | None
) -> tuple[AnySection, dict[str, Any]]:
    """Return the validated `section` of `layer`, and the remaining entries of `layer`."""
    section_values, other_values = split_section(layer, section)
    return load_section(section_class, section, section_values), other_values


def normalize_setting_value(value: Any) -> Any:
    """Convert paths to strings and DataFrames to Parquet paths. Reject URIs with credentials."""
    if isinstance(value, list | tuple):
        return list(map(normalize_setting_value, value))
    if isinstance(value, str):
        reject_credentials(value)
    value = materialize_data_source(value) if is_dataframe(value) else value
    return (
        str(value)
        if isinstance(value, Location)
        else os.fspath(value)
        if isinstance(value, os.PathLike)
        else value
    )


def convert_validation_error(error: ValidationError, *key_prefix: str) -> UserError:
    """Convert the first error of a pydantic `ValidationError` into a `UserError`.

    `key_prefix` holds the leading parts of the setting's key that the validator does not know.
    """
    first_error = error.errors()[0]
    key = ".".join(map(str, (*key_prefix, *first_error["loc"])[:2])) or "The settings conflict"
    value_suffix = f"={first_error['input']}" if "." in key else ""
    return UserError(f"{key}{value_suffix}: {first_error['msg'].removeprefix('Value error, ')}.")


def flatten_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return `overrides` as normalized values by dotted key. Raise `UserError` for unknown keys."""
    flat: dict[str, Any] = {}
    for key, value in overrides.items():
        if key in Settings.model_fields and isinstance(value, Mapping | None):
            flat |= {f"{key}.{name}": nested_value for name, nested_value in (value or {}).items()}
        else:
            flat[str(key)] = value
    for key in flat:
        if commands := COMMANDS_BY_SECTION.get(key.split(".")[0]):
            raise UserError(f"{key} is only for {commands}. Leave it out.")
        if key not in _SETTING_KEYS:
            raise UserError(f"There is no setting {key}.{_suggest_setting(key, _SETTING_KEYS)}")
    return {key: normalize_setting_value(value) for key, value in flat.items()}


def read_config(path: PathLike | Overrides | None) -> Overrides:
    """Return the settings in the YAML file at `path`. A mapping is returned unchanged."""
    if path is None or isinstance(path, Mapping):
        return path or {}
    try:
        content = yaml.safe_load(resolve_config_path(path).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror or error}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"The config {path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"The config {path} must hold sections such as `model:` and `train:`.")
    return migrate_saved_config(content or {})


def resolve_config_path(path: PathLike) -> Location:
    """Return the location of a config. A missing `configs/NAME.yaml` means the packaged file."""
    # The package's `configs` is a symbolic link in a checkout, and a copy in a wheel.
    packaged_path = Path(__file__).parents[1] / str(path)
    is_packaged = str(path).startswith("configs/") and packaged_path.is_file()
    return (
        packaged_path if is_packaged and not parse_location(path).exists() else parse_location(path)
    )


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(), sort_keys=False, allow_unicode=True)


def _is_possible_path(argument: str) -> bool:
    """Return whether `argument` or its parent directory exists, or `argument` is a glob."""
    return os.path.exists(argument) or os.path.exists(os.path.dirname(argument)) or "*" in argument


def _suggest_setting(key: str, known_keys: list[str]) -> str:
    """Return a sentence with the keys that `key` may be a misspelling of, or with the valid ones.

    Names are compared without their sections, which would make any two of one section similar.
    """
    section, _, name = key.rpartition(".")
    names = {known_key: known_key.partition(".")[2] for known_key in known_keys}
    section_names = [
        names[known_key] for known_key in known_keys if known_key.startswith(f"{section}.")
    ]
    candidates = section_names or list(names.values())
    if name in names.values():
        matches = [known_key for known_key in known_keys if names[known_key] == name]
    else:
        # Other libraries put a prefix before the same name, as in `num_train_epochs`.
        similar_names = difflib.get_close_matches(name, candidates, 1, _MIN_NAME_SIMILARITY) or [
            candidate for candidate in section_names if name.endswith(f"_{candidate}")
        ]
        prefix = f"{section}." if section_names else ""
        matches = [
            known_key
            for known_key in names
            if known_key.startswith(prefix) and names[known_key] in similar_names
        ]
    if matches:
        return f" Did you mean {' or '.join(matches)}?"
    if section_names:
        return f" The settings of `{section}` are {', '.join(section_names)}."
    return f" The sections are {', '.join(Settings.model_fields)}."


def apply_deepspeed_json(settings: Settings) -> tuple[Settings, dict[str, Any]]:
    """Return `settings` updated from `deepspeed.config`, and the JSON to pass on to DeepSpeed.

    Raise `UserError` if the file contradicts an explicit setting or sets an unsupported key.
    """
    if settings.deepspeed.config is None:
        return settings, {}
    path = parse_location(settings.deepspeed.config)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read deepspeed.config={path} as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"deepspeed.config={path} must hold one JSON object.")
    content = _drop_auto_values(content)
    if "bfloat16" in content:
        content["bf16"] = content.pop("bfloat16")
    for key in ("bf16", "fp16", "zero_optimization"):
        if not isinstance(content.get(key, {}), dict):
            raise UserError(f'{path}: "{key}" must be a JSON object.')
    for key in ("optimizer", "scheduler"):
        # Files written for other trainers name these two and leave all their values on "auto".
        if content.get(key) in ({"type": "AdamW"}, {"type": "WarmupDecayLR"}):
            del content[key]
    for key in content.keys() & _HINT_BY_UNSUPPORTED_KEY.keys():
        raise UserError(
            f'{path} sets "{key}", which raysuite controls. Remove it. '
            f"{_HINT_BY_UNSUPPORTED_KEY[key]}"
        )

    implied = {
        key: value for key, value in _extract_implied_settings(content).items() if value is not None
    }
    explicit = {
        f"{section}.{name}": value
        for section, values in settings.model_dump(exclude_unset=True).items()
        for name, value in values.items()
        if value != "auto" or name != "precision"
    }
    for key, value in implied.items():
        if explicit.get(key, value) != value:
            raise UserError(
                f"{key}={explicit[key]}, but {path} asks for {value}. Remove one of them."
            )
    return override_settings(settings, implied, {"deepspeed.config": path}), content


def merge_nested_dicts(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a recursive merge of two dicts, in which `overrides` takes precedence."""
    result = dict(base)
    for key, value in overrides.items():
        are_both_dicts = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_nested_dicts(base[key], value) if are_both_dicts else value
    return result


def _extract_implied_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the DeepSpeed JSON `content` implies, with None for absent ones.

    This removes the batch size keys and precision flags from `content`, because the training loop
    controls those.
    """
    zero_config = content.get("zero_optimization", {})
    precision_sections = {"bfloat16": content.get("bf16", {}), "float16": content.get("fp16", {})}
    enabled_flags = {
        name: section.pop("enabled", None) for name, section in precision_sections.items()
    }
    precision = next((name for name, is_enabled in enabled_flags.items() if is_enabled), None)
    if precision is None and enabled_flags["bfloat16"] is False:
        precision = "float32"
    offload_device = zero_config.get("offload_optimizer", {}).get("device")
    return {
        "train.batch_size": content.pop("train_batch_size", None),
        "train.accumulation": content.pop("gradient_accumulation_steps", None),
        "train.clip_norm": content.get("gradient_clipping"),
        "deepspeed.zero_stage": zero_config.get("stage"),
        "deepspeed.offload_optimizer": offload_device and offload_device != "none",
        "deepspeed.precision": precision,
    }


def _drop_auto_values(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` without "auto", null and empty values, at any depth."""
    cleaned = {
        key: _drop_auto_values(value) if isinstance(value, dict) else value
        for key, value in content.items()
    }
    return {key: value for key, value in cleaned.items() if value not in ("auto", {}, None)}
