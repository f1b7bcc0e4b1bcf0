"""Opening a saved model and its input corpora, and listing the files that a command reads."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from raysuite.config.heads import format_head_names
from raysuite.config.loader import (
    Overrides,
    PathLike,
    flatten_overrides,
    load_settings,
    override_settings,
    resolve_config_path,
)
from raysuite.config.resolved import InferenceSettings, select_audit_method
from raysuite.config.schema import RUN_INPUT_PATHS, Settings, select_keys
from raysuite.config.traits import Trait
from raysuite.data.corpus import Corpus, open_corpus
from raysuite.data.dependency_parsing import load_parser
from raysuite.data.readers.columns import AspectMode, ColumnRequest, LabelMode
from raysuite.data.readers.detection import has_aspects
from raysuite.data.readers.word_files import read_word_list
from raysuite.data.workspace import Workspace
from raysuite.errors import UserError
from raysuite.inference.summaries import REFERENCE_CORPUS, sample_reference_corpus
from raysuite.models.external_model import is_hub_name, open_any_model
from raysuite.models.saved_model import SavedModel
from raysuite.progress import Progress
from raysuite.storage.filesystem import Location, parse_location


def open_model(
    location: PathLike, overrides: Overrides | None, progress: Progress, is_only_model: bool = True
) -> tuple[SavedModel, InferenceSettings]:
    """Return the model at `location` and the settings, with the model's own as defaults.

    `is_only_model` is False if `overrides` is shared by several models. A raysuite model then
    ignores the overrides that only an external model accepts.
    """
    if is_hub_name(location):
        progress.log_info(
            f"{location} is not a local directory, so it is loaded from Hugging Face."
        )
    model = open_any_model(location)
    if not is_only_model and not model.is_external:
        external_model_keys = select_keys(Trait.EXTERNAL_OVERRIDABLE)
        overrides = {
            key: value
            for key, value in flatten_overrides(overrides or {}).items()
            if key not in external_model_keys
        }
    saved_settings = {"model": model.settings.model_dump(), "audit": model.audit.model_dump()}
    settings = load_settings(saved_settings, overrides)
    for key in flatten_overrides(overrides or {}):
        if key in select_keys(Trait.TRAINING_ONLY):
            progress.log_info(f"{key} only affects training, and changes nothing here.")
    method = select_audit_method(settings, model.audit.method)
    settings = override_settings(settings, {"audit.method": method})
    if settings.audit.method != model.audit.method and not model.is_external:
        progress.log_info(
            f"audit.method={settings.audit.method} differs from {model.audit.method}, which "
            "computed the model's stored keywords. The consistency score mixes the two methods."
        )
    return model.with_settings(settings), InferenceSettings.from_settings(settings)


def open_corpus_for_model(
    model: SavedModel,
    name: str,
    location: PathLike,
    settings: Settings,
    label_use: LabelMode,
    progress: Progress,
    workspace: Workspace | None = None,
) -> Corpus:
    """Open the corpus at `location` with the columns and aspects that `model` requires."""
    aspect_use: AspectMode = "required" if model.settings.reads_aspects else "ignored"
    request = ColumnRequest(settings.data, label_use, model.columns, aspect_use)
    corpus = open_corpus(name, location, request, workspace)
    if model.settings.reads_parses and corpus.stats.unparsed_row_count:
        load_parser(settings.data.parser)  # report a missing parser before scoring starts
    warn_if_aspects_ignored(settings, corpus, progress)
    return corpus


def open_reference_corpora(
    model: SavedModel, first_corpus: Corpus, settings: Settings, progress: Progress
) -> list[Corpus]:
    """Return the corpus that substitutes for an external model's training data, in a list.

    The corpus is `audit.reference`, or else a sample of `first_corpus`, and must be scored before
    all other corpora. The list is empty for a raysuite model.
    """
    if not model.is_external:
        return []
    if settings.audit.reference is None:
        return [sample_reference_corpus(first_corpus)]
    text_only_settings = override_settings(settings, {"data.id": None, "data.keep": []})
    reference_location = settings.audit.reference
    corpus = open_corpus_for_model(
        model,
        REFERENCE_CORPUS,
        reference_location,
        text_only_settings,
        "ignored",
        progress,
        first_corpus.workspace,
    ).require_rows()
    return [replace(corpus, passthrough_schema=first_corpus.passthrough_schema)]


def list_required_words(settings: Settings, repaired_words: list[str]) -> list[str]:
    """Return the words that the audit must test: `audit.words`, or else `repaired_words`.

    `repaired_words` is used only if `audit.unit=word`.
    """
    audit_settings = settings.audit
    if audit_settings.words and audit_settings.unit == "piece":
        raise UserError("audit.words lists whole words. Leave it or audit.unit=piece out.")
    return (
        read_word_list(audit_settings.words)
        if audit_settings.words
        else repaired_words * (audit_settings.unit == "word")
    )


def warn_if_aspects_ignored(settings: Settings, corpus: Corpus, progress: Progress) -> None:
    """Log a notice if `corpus` has an aspect column but the model classifies whole documents."""
    if settings.model.reads_aspects:
        return
    model_description = f"model.head={settings.model.head}" if settings.model.head else "this model"
    with suppress(UserError):
        request = ColumnRequest(settings.data, "ignored", aspect_mode="optional")
        if has_aspects(corpus.files[0], request):
            progress.log_info(
                f"{corpus.location} has aspects, which {model_description} ignores: "
                "each row is a whole document to it. "
                f"{format_head_names('and', reads_aspects=True)} read them."
            )


def list_corpus_files(corpora: Iterable[Corpus]) -> list[Location]:
    return [path for corpus in corpora for path in corpus.list_paths()]


def list_input_paths(
    settings: Settings, config: PathLike | Overrides | None = None
) -> list[Location]:
    """Return the paths other than corpora that a command reads, which `--out` must not replace.

    They include `config` if it is a file. The name of a Hub model yields a nonexistent path, which
    is harmless.
    """
    values = settings.to_flat_dict()
    if settings.model.vectors:
        values["model.encoder"] = None  # "lstm" or "vectors", which is not a path
    keys = [key for key, path in RUN_INPUT_PATHS.items() if path.type != "data"]
    paths = [parse_location(values[key]) for key in ("data.polarities", *keys) if values[key]]
    if config is not None and not isinstance(config, Mapping):
        paths.append(resolve_config_path(config))
    return paths
