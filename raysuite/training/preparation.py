"""Preparing a run directory for the workers, and installing the best weights after training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raysuite.config.resolved import ResolvedSettings
from raysuite.config.schema import Settings
from raysuite.data.corpus import Corpus, count_read_characters
from raysuite.data.text import strip_markup
from raysuite.errors import UserError
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import (
    fetch_encoder,
    load_fast_tokenizer,
    resolve_max_length,
    save_tokenizer,
)
from raysuite.models.saved_model import REPAIRED_WORDS_FILE
from raysuite.models.weights import load_classifier, save_encoder, save_trained_weights
from raysuite.models.word_vectors import build_word_vector_encoder, compute_vocabulary_coverage
from raysuite.storage.atomic import write_atomically
from raysuite.storage.filesystem import Location, list_children, move_file, parse_location
from raysuite.storage.output_directory import LOG_FILENAME
from raysuite.storage.staging import clear_staging_directory
from raysuite.training.config_resolution import (
    require_vocabulary_coverage,
    resolve_lengths,
    resolve_training_defaults,
)
from raysuite.training.job import RunDirectory, TrainingJob
from raysuite.training.repair import find_substitution_groups
from raysuite.training.request import RepairTarget, TrainingRequest


def prepare_training_job(
    request: TrainingRequest, log_info: Callable[[str], None] = print
) -> TrainingJob:
    """Return the `TrainingJob` for `request`, and write its `config.yaml`.

    Unless the run resumes, first resolve the encoder-dependent defaults, clear the staging
    directory, and save the initial model and the resume record there.
    """
    settings = request.settings
    run_directory = request.directory
    train_corpus = request.splits["train"]
    repair_target = request.repair_target
    if not request.is_resuming:
        if repair_target:
            classifier = load_classifier(repair_target.model)
            encoder = classifier.encoder
            tokenizer = load_fast_tokenizer(repair_target.model.fetch_local_directory())
            repair_target.model.require_unchanged()
        else:
            encoder, tokenizer = fetch_pretrained_encoder(settings, train_corpus, log_info)
        settings = resolve_encoder_defaults(settings, train_corpus, encoder, tokenizer)
        clear_staging_directory(run_directory.root, excluded_names=[LOG_FILENAME])
        if repair_target:
            _save_repair_target(repair_target, classifier, tokenizer, run_directory.model)
        else:
            save_pretrained_encoder(encoder, tokenizer, run_directory.model)
        request.write_resume_manifest(settings)
    job = create_training_job(settings, request.deepspeed_json, train_corpus, run_directory)
    if not repair_target:
        return job
    model, words = repair_target.model, repair_target.words
    job = replace(
        job, labels=model.labels, repaired_words=words, is_external_model=model.is_external
    )
    if settings.repair.method != "substitution":
        return job
    groups = find_substitution_groups(words, train_corpus, job.load_tokenizer())
    for word, *substitutes in (group.terms for group in groups):
        log_info(f"The repair treats {word!r} as interchangeable with {substitutes}")
    return replace(job, substitution_groups=groups)


def _save_repair_target(
    repair_target: RepairTarget, classifier: Classifier, tokenizer: Any, model_directory: Location
) -> None:
    """Save the weights, tokenizer and word list of the model to repair to `model_directory`."""
    if labels := repair_target.model.settings.labels:
        config = classifier.encoder.config
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    with write_atomically(model_directory) as temporary_path:
        save_trained_weights(classifier, temporary_path, should_save_encoder=True)
        save_tokenizer(tokenizer, temporary_path)
        (temporary_path / REPAIRED_WORDS_FILE).write_text(
            "".join(f"{word}\n" for word in repair_target.words), "utf-8"
        )


def fetch_pretrained_encoder(
    settings: Settings, train_corpus: Corpus, log_info: Callable[[str], None]
) -> tuple[Any, Any]:
    """Return the encoder and tokenizer from `model.encoder`, or build them from `model.vectors`."""
    model, seed = settings.model, settings.train.seed
    if not model.vectors:
        return fetch_encoder(model.encoder)
    encoder, tokenizer = build_word_vector_encoder(
        parse_location(model.vectors), model.encoder == "lstm", seed
    )
    texts = [strip_markup(text).text for text in train_corpus.stats.get_text_sample()]
    coverage = compute_vocabulary_coverage(tokenizer, texts)
    log_info(f"model.vectors has {coverage:.1%} of the sampled training words")
    return encoder, tokenizer


def resolve_encoder_defaults(
    settings: Settings,
    train_corpus: Corpus,
    encoder: Any,
    tokenizer: Any,
    counts_unread_text: bool = False,
) -> Settings:
    """Validate the encoder against the data, and return `settings` with all training defaults.

    `counts_unread_text` includes truncated text when choosing `train.epochs`, as a sweep that an
    earlier version started must do to resume.
    """
    if settings.deepspeed.activation_checkpointing and not encoder.supports_gradient_checkpointing:
        raise UserError(f"{settings.model.encoder} has no deepspeed.activation_checkpointing.")
    max_length = resolve_max_length(encoder, tokenizer, settings.model.max_length)
    model = resolve_lengths(settings.model, max_length)
    require_vocabulary_coverage(train_corpus, tokenizer.backend_tokenizer.to_str(), model)
    character_count = (
        train_corpus.stats.character_count
        if counts_unread_text
        else count_read_characters([train_corpus], model)
    )
    return resolve_training_defaults(
        settings,
        train_corpus.stats.row_count,
        character_count,
        encoder.config.hidden_size,
        max_length,
    )


def save_pretrained_encoder(encoder: Any, tokenizer: Any, model_directory: Location) -> None:
    """Save `encoder` and `tokenizer` for the workers to load, so that only the driver downloads."""
    with write_atomically(model_directory) as temporary_path:
        save_encoder(encoder, temporary_path)
        save_tokenizer(tokenizer, temporary_path)


def create_training_job(
    settings: Settings,
    deepspeed_json: dict[str, Any],
    train_corpus: Corpus,
    run_directory: RunDirectory,
) -> TrainingJob:
    """Create a `TrainingJob` from resolved `settings` and write its `config.yaml`."""
    stats = train_corpus.stats
    job = TrainingJob(
        ResolvedSettings.from_settings(settings),
        deepspeed_json,
        list(stats.label_counts),
        stats.row_count,
        stats.character_count,
        run_directory,
        annotated_row_count=stats.annotated_row_count,
    )
    job.write_config()
    return job


def install_best_weights(run_directory: RunDirectory) -> None:
    """Move the best checkpoint's weight files into the run's model directory."""
    for name, file in list_best_model_files(run_directory).items():
        if file != run_directory.model / name:
            move_file(file, run_directory.model / name)


def list_best_model_files(
    run_directory: RunDirectory, best_step: int | None = None
) -> dict[str, Location]:
    """Return the model's files by name, with the best weights replacing the pretrained ones.

    Passing `best_step` avoids reading `state.json`, whose earlier absence NFS may have cached.
    """
    best_files = list_children(
        run_directory.get_best_weights_path(best_step or run_directory.load_state().best_step)
    )
    files = (
        *list_children(run_directory.model),
        *(file for file in best_files if file.suffix == ".safetensors"),
    )
    return {file.name: file for file in files}
