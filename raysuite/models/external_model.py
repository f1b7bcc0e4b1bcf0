"""External models: Hugging Face sequence classifiers that raysuite did not train.

This module resolves, validates and describes them. `huggingface_classifier` runs them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raysuite.config.resolved import ResolvedAuditSettings, ResolvedModelSettings
from raysuite.config.schema import (
    ATTENTION_METHODS,
    ModelSettings,
    Settings,
)
from raysuite.config.traits import Trait
from raysuite.data.labels import clean_label, normalize_label
from raysuite.data.tokenization import WordTokenizer
from raysuite.errors import HF_TOKEN_HINT, UserError
from raysuite.models.hub import split_revision
from raysuite.models.saved_model import (
    HEAD_WEIGHTS_FILE,
    REPAIRED_WORDS_FILE,
    SavedModel,
    TrainingStatistics,
)
from raysuite.storage.atomic import read_json
from raysuite.storage.cache import download_to_cache
from raysuite.storage.filesystem import Location, PathLike, list_children, parse_location
from raysuite.storage.fingerprints import WeightsSnapshot, hash_files, hash_repr
from raysuite.storage.output_directory import read_manifest

_HUB_NAME_PATTERN = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@\w[\w./-]*)?")
# Weights, configuration and tokenizer files. Code and pickle files are excluded.
_SAFE_FILE_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.model"]
_DEFAULT_AUDIT_SETTINGS = ResolvedAuditSettings(method="gradient_norm", compare=["random"])


@dataclass(frozen=True, kw_only=True)
class ExternalModel(SavedModel):
    """A Hugging Face sequence classifier with the interface of a `SavedModel`.

    `settings.encoder` is the name that the user gave. The model has no training statistics.
    """

    is_external = True

    tokenizer_json: str = field(repr=False)  # `directory` may have no tokenizer.json
    length_limit: int  # the maximum number of input tokens
    revision: str | None  # the commit hash on the hub, or None for a directory
    # Set for a cluster's workers, which cannot read the driver's download.
    fetch_files: Callable[[], Path] | None = field(default=None, repr=False, compare=False)

    def with_settings(self, settings: Settings) -> "ExternalModel":
        """Return a copy with `model.max_length` and `model.labels`. Reject unsupported settings."""
        model_settings, name = settings.model, self.settings.encoder
        overridable_fields = ModelSettings.select_fields(Trait.EXTERNAL_OVERRIDABLE)
        overrides = {key: getattr(model_settings, key) for key in overridable_fields}
        if dict(model_settings) != dict(self.settings) | overrides:
            raise UserError(f"Of the model settings, {name} takes only max_length and labels.")
        if not model_settings.max_length or model_settings.max_length > self.length_limit:
            raise UserError(f"model.max_length must be at most {self.length_limit} for {name}.")
        compared_methods = (
            ["attention"] if settings.audit.compare is None else settings.audit.compare
        )
        if {settings.audit.method, *compared_methods} & set(ATTENTION_METHODS):
            raise UserError(
                f"{name} has no attention head. Choose gradient_norm, gradient_x_input or "
                "integrated_gradients."
            )
        labels = list(map(clean_label, model_settings.labels or self.labels))
        if not len(labels) == len(set(map(normalize_label, labels))) == len(self.labels):
            raise UserError(f"{name} needs {len(self.labels)} different labels. {self.label_hint}")
        resolved_settings = ResolvedModelSettings.from_settings(model_settings)
        return replace(self, labels=labels, settings=resolved_settings)

    @property
    def label_hint(self) -> str:
        """Return the error message hint that explains how to set `model.labels`."""
        return (
            f"Give the data's names for its outputs {self.labels[:20]}, in that order: "
            "model.labels=FIRST,SECOND..."
        )

    def list_files(self) -> list[Location]:
        """Return the model's weight, configuration and tokenizer files."""
        return [file for file in list_children(self.directory) if _is_safe_file(file.name)]

    def list_shared_files(self) -> list[Location]:
        """Return the files that every node must be able to read: none for a hub model."""
        return [] if self.revision else self.list_files()

    def fetch_local_directory(self) -> Path:
        """Return a local directory with the model's files, downloading them if needed."""
        return (
            self.fetch_files()
            if self.fetch_files
            else download_to_cache(self.directory, _is_safe_file)
        )

    def load_tokenizer(self, parser: str) -> WordTokenizer:
        return WordTokenizer(self.tokenizer_json, self.settings, parser, use_raw_text=True)

    def finalize(self, statistics: TrainingStatistics) -> None:
        """Do nothing: a repaired external model stays a standard classifier without statistics."""

    def compute_fingerprint(self) -> str:
        """Return a hash of the revision or weights, the tokenizer, the labels and `max_length`."""
        files = self.revision or hash_files(_list_weight_files(self.directory))
        return hash_repr((files, self.tokenizer_json, self.labels, self.settings.max_length))


def open_any_model(location: PathLike) -> SavedModel:
    """Open a run directory, a classifier directory or a hub name, without loading the weights.

    The result has a snapshot of the weight files, which `require_unchanged` verifies.
    """
    model = _open_model(location)
    return replace(model, snapshot=WeightsSnapshot.from_directory(model.directory))


def _open_model(location: PathLike) -> SavedModel:
    """Return a `SavedModel` or an `ExternalModel`, depending on what `location` holds."""
    if is_hub_name(location):
        snapshot_directory = _download_snapshot(str(location))
        return _open_external_model(
            str(location), snapshot_directory, revision=snapshot_directory.name
        )
    root = parse_location(location)
    directory = root if (root / "config.json").is_file() else root / "model"
    has_head = (directory / HEAD_WEIGHTS_FILE).is_file()
    is_repaired = (directory / REPAIRED_WORDS_FILE).is_file() and not has_head
    is_finished_repair = is_repaired and not read_manifest(root).get("unfinished")
    if SavedModel.is_model_directory(directory) or not (
        is_finished_repair or (root / "config.json").is_file()
    ):
        return SavedModel.open(location)
    return _open_external_model(str(location), directory, revision=None)


def is_hub_name(location: PathLike) -> bool:
    """Return whether `location` has the form `OWNER/NAME[@REVISION]` and `OWNER` is no local path.

    A misspelled path such as `runs/reviews` must not be sent to the hub, or download a third
    party's model.
    """
    name_match = _HUB_NAME_PATTERN.fullmatch(location) if isinstance(location, str) else None
    return name_match is not None and not Path(name_match["owner"]).exists()


def _download_snapshot(name: str) -> Path:
    """Download the safe files of the hub model `name`, and return their cache directory."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, revision = split_revision(name)
    try:
        with disable_progress_bars():
            snapshot_path = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=_SAFE_FILE_PATTERNS,
                ignore_patterns="*/*",
            )
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is not a directory, and downloading it from Hugging Face failed: "
            f"{str(error).strip().splitlines()[0]} {HF_TOKEN_HINT}"
        ) from None
    return Path(snapshot_path)


def _open_external_model(name: str, directory: Location, revision: str | None) -> ExternalModel:
    """Validate the classifier in `directory`, and return its labels and limits as a model."""
    try:
        _require_standard_classifier(name, read_json(directory / "config.json"), directory)
        # Imported here because it loads torch.
        from raysuite.models.huggingface_classifier import inspect_huggingface_classifier

        labels, tokenizer_json, default_max_length, length_limit = inspect_huggingface_classifier(
            download_to_cache(directory, _is_safe_file)
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise UserError(f"Cannot load {name}: {str(error).strip().splitlines()[0]}") from None
    return ExternalModel(
        directory,
        [label.removeprefix("LABEL_") for label in labels],  # transformers' default names
        ResolvedModelSettings(encoder=name, max_length=default_max_length, windows=1),
        _DEFAULT_AUDIT_SETTINGS,
        columns={},
        tokenizer_json=tokenizer_json,
        length_limit=length_limit,
        revision=revision,
    )


def _require_standard_classifier(name: str, config: dict[str, Any], directory: Location) -> None:
    """Raise `UserError` unless the model is a sequence classifier in safetensors, without code."""
    architectures = config.get("architectures") or []
    if not any(
        architecture.endswith("ForSequenceClassification") for architecture in architectures
    ):
        raise UserError(
            f"{name} is not a sequence classifier. To train one on it, use model.encoder={name}."
        )
    if config.get("auto_map"):
        raise UserError(f"{name} requires custom code (auto_map), which raysuite never runs.")
    index_path = directory / "model.safetensors.index.json"
    required_files = (
        read_json(index_path)["weight_map"].values()
        if index_path.is_file()
        else ["model.safetensors"]
    )
    is_adapter = (directory / "adapter_config.json").is_file()  # it would load other weights
    if is_adapter or not set(required_files) <= {
        file.name for file in _list_weight_files(directory)
    }:
        raise UserError(
            f"{name} lacks complete safetensors weights, and raysuite opens no pickle file. If you "
            "trust the model, load it with transformers and call save_pretrained on a new "
            "directory."
        )


def _is_safe_file(name: str) -> bool:
    """Return whether `name` is a top-level weight, configuration or tokenizer file."""
    return "/" not in name and f"*{Path(name).suffix}" in _SAFE_FILE_PATTERNS


def _list_weight_files(directory: Location) -> list[Location]:
    """Return the safetensors files in `directory`."""
    return [file for file in list_children(directory) if file.suffix == ".safetensors"]
