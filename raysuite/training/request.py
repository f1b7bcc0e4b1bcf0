"""A requested run, the model that it repairs, and whether an interrupted run can resume.

This module does not import torch, so that invalid requests are reported quickly.
"""

import glob
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from raysuite.config.loader import (
    Overrides,
    flatten_overrides,
    load_settings,
    override_settings,
    read_config,
)
from raysuite.config.schema import RUN_INPUT_PATHS, ModelSettings, Settings
from raysuite.config.traits import Trait
from raysuite.data.corpus import Corpus
from raysuite.data.readers.word_files import MAX_TERM_COUNT, read_word_list
from raysuite.errors import UserError, create_encoder_load_error
from raysuite.models.external_model import open_any_model
from raysuite.models.hub import split_revision
from raysuite.models.saved_model import SavedModel
from raysuite.storage.dataframes import is_dataset_name
from raysuite.storage.filesystem import Location, is_uri, parse_location
from raysuite.storage.resume import ResumeManifest, create_resume_error
from raysuite.training.job import RunDirectory

_MANIFEST_FILE = "request.json"

# At IEGA's default weight, the words lose their saliency but still affect predictions.
_REPAIR_PENALTY_WEIGHT = 4.0


@dataclass(frozen=True)
class RepairTarget:
    """The model to repair, and the words that it must stop relying on."""

    model: SavedModel
    words: list[str]

    def load_training_text_hashes(self) -> np.ndarray | None:
        """Return the hashes of the model's training texts, or None for an external model."""
        return None if self.model.is_external else self.model.read_statistics().text_hashes

    def find_absent_words(self, corpus: Corpus) -> list[str]:
        """Return the entries of `words` with a word that is a substring of no text in `corpus`.

        These are usually typos.
        """
        absent_parts = {part for word in self.words for part in word.replace("'", " ").split()}
        for examples in corpus.iter_examples():
            texts = pc.utf8_lower(examples["text"])
            absent_parts = {
                part for part in absent_parts if not pc.any(pc.match_substring(texts, part)).as_py()
            }
            if not absent_parts:
                break
        return [
            word for word in self.words if absent_parts.intersection(word.replace("'", " ").split())
        ]


def open_repair_target(*layers: Overrides | None) -> tuple[Settings, RepairTarget]:
    """Return the settings of the repair that `layers` request, and the model and words to repair.

    A repair inherits its defaults from the model to repair and from the run that trained it.
    """
    requested_settings = load_settings(*layers)
    repair = requested_settings.repair
    if not (repair.model and repair.words):
        raise UserError("A repair needs both repair.model=MODEL and repair.words=FILE.")
    listed_words, model = read_word_list(repair.words), open_any_model(repair.model)
    # The data may still have an earlier repair's shortcuts, and would teach them again.
    words = list(dict.fromkeys([*listed_words, *model.read_repaired_words()]))
    if len(words) > MAX_TERM_COUNT:
        raise UserError(
            f"repair.words and the model's earlier repairs list over {MAX_TERM_COUNT:,} words."
        )
    inherited = _read_inherited_settings(model, requested_settings.data.train)
    inherited |= {"model": model.settings.model_dump(), "audit": model.audit.model_dump()}
    method = repair.method or "substitution"
    if method == "penalty":
        inherited["iega.weight"] = _REPAIR_PENALTY_WEIGHT
    # The repair penalty replaces the IEGA loss.
    forced_overrides = {"repair.method": method} | (
        {"iega.fraction": 0} if method == "penalty" else {}
    )
    settings = load_settings(inherited, *layers, forced_overrides)
    if method == "penalty" and settings.deepspeed.zero_stage == 3:
        raise UserError(
            "repair.method=penalty does not support deepspeed.zero_stage=3. Set "
            "deepspeed.zero_stage to 0, 1 or 2, or choose another repair.method."
        )
    overridable_fields = ModelSettings.select_fields(Trait.REPAIR_OVERRIDABLE)
    if not model.is_external:
        overridable_fields.append("freeze_encoder")
    # Restore these, so that `with_settings` rejects only changes to the other model settings.
    original_values = {"model": model.settings.model_dump(include=set(overridable_fields))}
    model = model.with_settings(override_settings(settings, original_values))
    return settings, RepairTarget(model, words)


def _read_inherited_settings(model: SavedModel, train_path: str | None) -> dict[str, Any]:
    """Return the settings that a repair inherits from the `config.yaml` of the run of `model`.

    These are `train.diversity_weight` and, for the same training data, `data.*` and `iega.*`, so
    that the repair is the only difference between the runs.
    """
    if (
        model.directory.name != "model"
        or not (config_path := model.directory.parent / "config.yaml").is_file()
    ):
        return {}
    run_settings = flatten_overrides(read_config(config_path))
    train_paths = (train_path or run_settings["data.train"], run_settings["data.train"])
    is_same_data = len({parse_location(path).resolve() for path in train_paths}) == 1
    inherited_prefixes = ("train.diversity_weight", *(("data.", "iega.") if is_same_data else ()))
    return {key: value for key, value in run_settings.items() if key.startswith(inherited_prefixes)}


@dataclass(frozen=True)
class TrainingRequest:
    """The settings, data and directory of a requested run, and whether it resumes."""

    settings: Settings  # fully resolved only if `is_resuming`
    deepspeed_json: dict[str, Any]
    splits: dict[str, Corpus]
    directory: RunDirectory
    is_resuming: bool
    repair_target: RepairTarget | None = None

    def build_resume_manifest(self) -> ResumeManifest:
        """Return the settings and input fingerprints that must match for this request to resume."""
        splits, repair_target = self.splits, self.repair_target
        inputs = {
            "deepspeed_config": self.deepspeed_json,
            "training_data": splits["train"].stats.fingerprint,
            "dev_data": splits["dev"].stats.fingerprint,
            "model_to_repair": repair_target and repair_target.model.compute_fingerprint(),
            "word_list": repair_target and repair_target.words,
        }
        settings = resolve_absolute_paths(self.settings)
        return ResumeManifest(settings.select_values(Trait.WEIGHTS), inputs)

    def write_resume_manifest(self, resolved_settings: Settings) -> None:
        """Write the manifest for a later resume, which restores `resolved_settings`."""
        state = {"resolved": resolved_settings.select_values(Trait.WEIGHTS)}
        manifest = replace(self.build_resume_manifest(), state=state)
        manifest.write(self.directory.checkpoints / _MANIFEST_FILE)


def create_training_request(
    settings: Settings,
    deepspeed_json: dict[str, Any],
    splits: dict[str, Corpus],
    staging_directory: Location,
    overwrite: bool,
    repair_target: RepairTarget | None = None,
) -> TrainingRequest:
    """Create a request that resumes the checkpoint in `staging_directory` if it is compatible.

    For an incompatible checkpoint, raise `UserError` unless `overwrite` is set.
    """
    run_directory, settings = RunDirectory(staging_directory), resolve_absolute_paths(settings)
    request = TrainingRequest(settings, deepspeed_json, splits, run_directory, False, repair_target)
    if run_directory.load_state().step:
        stored = ResumeManifest.read(run_directory.checkpoints / _MANIFEST_FILE)
        if change := request.build_resume_manifest().find_change(stored):
            if not overwrite:
                raise create_resume_error(staging_directory, change, "an interrupted run")
        elif stored:
            resolved_settings = override_settings(settings, stored.state["resolved"])
            return replace(request, settings=resolved_settings, is_resuming=True)
    if not settings.model.vectors and not repair_target:
        require_encoder(settings.model.encoder)
    return request


def read_stored_manifest(staging_directory: Location) -> ResumeManifest | None:
    """Return the manifest of the run in `staging_directory`, or None if it has no checkpoint."""
    run_directory = RunDirectory(staging_directory)
    manifest = ResumeManifest.read(run_directory.checkpoints / _MANIFEST_FILE)
    return manifest if manifest and run_directory.load_state().step else None


def require_encoder(name: str) -> None:
    """Raise `UserError` if the encoder `name` has no readable `config.json`.

    This reports a misspelled name before Ray starts and torch is imported.
    """
    from huggingface_hub import hf_hub_download

    try:
        if is_uri(name) or parse_location(name).is_dir():
            (parse_location(name) / "config.json").read_bytes()
        else:
            repository, revision = split_revision(name)
            hf_hub_download(repository, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        raise create_encoder_load_error(name, error) from None


def resolve_absolute_paths(settings: Settings) -> Settings:
    """Return `settings` with absolute local paths, so that the saved config works anywhere."""
    flat_settings = settings.to_flat_dict()
    paths = {
        key: flat_settings[key] for key, path in RUN_INPUT_PATHS.items() if path.is_saved_absolute
    }
    if settings.model.vectors:
        del paths["model.encoder"]  # "lstm" or "vectors", which is not a path
    expanded_paths = {
        key: os.path.expanduser(path)
        for key, path in paths.items()
        if path and not is_uri(path) and not is_dataset_name(path)
    }
    absolute_paths = {
        key: os.path.abspath(path)
        for key, path in expanded_paths.items()
        if os.path.exists(path) or glob.has_magic(path)
    }
    return override_settings(settings, absolute_paths)
