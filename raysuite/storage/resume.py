"""The manifest that decides whether an interrupted run, sweep, audit or reproduction can resume.

A key that only one of two manifests has counts as a change. Adding, renaming or removing a key
therefore needs a new `FORMAT_VERSION` and a step in `_migrate_record`, or stored work is refused.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from raysuite.errors import UserError
from raysuite.storage.atomic import read_json, write_json
from raysuite.storage.filesystem import Location

# Versions 1 and 2 stored settings and inputs in one mapping, without a version number.
FORMAT_VERSION = 3
_INPUT_NAMES_BY_LEGACY_KEY = {
    "the format": "checkpoint_format",
    "the checkpoints' format": "checkpoint_format",
    "the DeepSpeed JSON": "deepspeed_config",
    "the training data": "training_data",
    "the dev data": "dev_data",
    "the data": "data",
    "the model": "model",
    "the model to repair": "model_to_repair",
    "the list of words": "word_list",
    "the list of seeds": "seed_list",
    "the list of datasets": "dataset_list",
    "the space": "search_space",
    "the command": "command",
    "the paper": "paper",
    "the config": "config",
    "a setting": "override_list",
}
_UNUSED_LEGACY_KEYS = ("audit.words", "audit.edits", "audit.edited_rows")  # always null
# Version 1 predates these settings, and behaved as if they had these values.
_VERSION_1_SETTINGS = {"data.duplicates": "exact", "data.group": None}
_CHANGED_DEFAULT_KEYS = ("data.duplicates", "model.windows")  # since version 1


@dataclass(frozen=True)
class ResumeManifest:
    """What must be unchanged for interrupted work to resume. All values are JSON values."""

    settings: dict[str, Any]  # by dotted key
    inputs: dict[str, Any]  # contents or fingerprints, by a name that messages show
    state: dict[str, Any] = field(default_factory=dict)  # restored on resume, and never compared
    format_version: int = FORMAT_VERSION  # of the file that it was read from

    @classmethod
    def read(cls, path: Location) -> "ResumeManifest | None":
        """Return the manifest of any version at `path`, or None if there is no such file."""
        return cls(**_migrate_record(read_json(path))) if path.is_file() else None

    def write(self, path: Location) -> None:
        """Write this manifest to `path` atomically."""
        write_json(path, asdict(self))

    def find_change(self, stored: "ResumeManifest | None") -> str | None:
        """Describe the first difference from `stored`, or return None if its work can resume."""
        if stored is None:
            return "its resume manifest is missing"
        if stored.format_version > FORMAT_VERSION:
            return "the version of raysuite has changed"
        if key := _find_changed_key(stored.settings, self.settings):
            previous, current = (item.settings.get(key, "absent") for item in (stored, self))
            return f"{key} was {previous} and is now {current}"
        if name := _find_changed_key(stored.inputs, self.inputs):
            return f"the {name.replace('_', ' ')} has changed"
        return None


def open_with_stored_defaults[Inputs](
    stored: ResumeManifest | None,
    open_inputs: Callable[[dict[str, Any]], Inputs],
    build_manifest: Callable[[Inputs], ResumeManifest],
    can_restart: bool,
) -> Inputs:
    """Return `open_inputs(defaults)`, under the defaults with which the `stored` work resumes.

    `defaults` holds the settings whose defaults have changed since `stored` was written, and is
    usually empty. If the work cannot resume and `can_restart` is set, the inputs are opened again
    under the current defaults.
    """
    candidates = list_legacy_defaults(stored) if stored else []
    if can_restart or not candidates:
        candidates.append({})
    for defaults in candidates[:-1]:
        with suppress(UserError):  # the inputs may be valid only under other defaults
            if not build_manifest(inputs := open_inputs(defaults)).find_change(stored):
                return inputs
    return open_inputs(candidates[-1])


def list_legacy_defaults(stored: ResumeManifest) -> list[dict[str, Any]]:
    """Return the defaults that the writer of `stored` may have had, or [] for the current ones."""
    # A reproduction stores no settings, so one of version 1 is read as version 2.
    if stored.format_version == 2 and "paper" in stored.inputs:
        return [{}, {"data.duplicates": _VERSION_1_SETTINGS["data.duplicates"]}]
    defaults = {
        key: value
        for key, value in stored.settings.items()
        if (stored.format_version == 1 and key in _CHANGED_DEFAULT_KEYS)
        or (key, value) == ("repair.method", "insertion")  # the default of earlier versions
    }
    return [defaults] if defaults else []


def create_resume_error(
    staging_directory: Location, change: str, work_description: str = "interrupted work"
) -> UserError:
    """Return the error for interrupted work that cannot be resumed because of `change`."""
    return UserError(
        f"{staging_directory} holds {work_description}, but {change}. Restore that to resume, or "
        "pass --overwrite to start again."
    )


def _find_changed_key(previous: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Return the first key whose values differ or that only one mapping has, or None."""
    for key in current | previous:
        if key not in previous or key not in current or previous[key] != current[key]:
            return key
    return None


def _migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `ResumeManifest` for the content of a file of any version."""
    if (format_version := record.get("format_version")) == FORMAT_VERSION:
        return record
    if format_version:  # a later version, whose fields are unknown
        return {"settings": {}, "inputs": {}, "format_version": format_version}
    settings, inputs = {}, {}
    state = {key: record[key] for key in ("resolved", "nonce") if key in record}
    for key, value in record.get("request", record).items():  # only a run nested its mapping
        if key in _INPUT_NAMES_BY_LEGACY_KEY:
            inputs[_INPUT_NAMES_BY_LEGACY_KEY[key]] = value
        elif key not in (*state, *_UNUSED_LEGACY_KEYS):
            settings[key] = value
    # Only runs and sweeps store the split settings, so only their records tell version 1 from 2.
    is_version_1 = "data.split_seed" in settings and "data.duplicates" not in settings
    return {
        "settings": _VERSION_1_SETTINGS | settings if is_version_1 else settings,
        "inputs": inputs,
        "state": state,
        "format_version": 1 if is_version_1 else 2,
    }
