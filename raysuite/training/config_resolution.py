"""Resolving and validating the settings that depend on the training data and the encoder."""

import math
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from raysuite.config.loader import override_settings
from raysuite.config.resolved import ResolvedModelSettings, select_audit_method
from raysuite.config.schema import ModelSettings, Settings
from raysuite.data.corpus import Corpus
from raysuite.data.dependency_parsing import load_parser
from raysuite.data.readers.columns import AspectMode
from raysuite.data.tokenization import WordTokenizer
from raysuite.errors import UserError
from raysuite.models.saved_model import SavedModel
from raysuite.storage.filesystem import parse_location

# A micro-batch never splits a document, so this is the default token budget of one with IEGA on a
# GPU.
_MAX_DOCUMENT_TOKENS = 4096
_TARGET_CHARACTER_COUNT = 1_500_000
_TARGET_STEP_COUNT = 50
_MAX_EPOCHS = 10
_MIN_FROZEN_EPOCHS = 8
_MAX_ASPECT_EPOCHS = 4
_MIN_VECTOR_EPOCHS = 4
_HEAD_STEP_FRACTION = 0.3
_MAX_HEAD_STEPS = 100
_MIN_EVALUATION_COUNT = 3
# Larger encoders need lower learning rates. Each key is the maximum hidden size for its value.
_LEARNING_RATE_BY_HIDDEN_SIZE = {256: 3e-4, 512: 1e-4, 768: 4e-5, math.inf: 1.5e-5}

# At the usual weight, a randomly initialized encoder minimizes the diversity penalty before it
# learns the labels.
_LSTM_DIVERSITY_WEIGHT = 0.2

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_UNKNOWN_FRACTION = 0.5
_MAX_SAMPLED_TOKENS = 512


def resolve_lengths(model: ModelSettings, max_length: int) -> ModelSettings:
    """Return `model` with `max_length` set, and with the default `windows` if that is unset."""
    default_count = 1 if model.reads_aspects else max(_MAX_DOCUMENT_TOKENS // max_length, 1)
    return model.model_copy(
        update={"max_length": max_length, "windows": model.windows or default_count}
    )


def resolve_training_defaults(
    settings: Settings, row_count: int, character_count: int, hidden_size: int, max_length: int
) -> Settings:
    """Return `settings` with defaults for epochs, learning rate, step counts, lengths and dropout.

    `row_count` and `character_count` describe the training split. `character_count` excludes
    truncated text. `hidden_size` and `max_length` describe the encoder.
    """
    train, model = settings.train, resolve_lengths(settings.model, max_length)
    epoch_steps = count_steps_per_epoch(row_count, train.batch_size)
    # One epoch is nearly enough for fine-tuning on a large corpus. A small corpus needs more.
    epochs_for_text = round(_TARGET_CHARACTER_COUNT / character_count)
    if model.reads_aspects:
        epochs_for_text = min(epochs_for_text, _MAX_ASPECT_EPOCHS)
    target_epochs = max(epochs_for_text, math.ceil(_TARGET_STEP_COUNT / epoch_steps))
    min_epochs = (
        _MIN_FROZEN_EPOCHS if model.freeze_encoder else _MIN_VECTOR_EPOCHS if model.vectors else 1
    )
    epochs = train.epochs or max(min(target_epochs, _MAX_EPOCHS), min_epochs)
    default_lr = next(
        lr for max_size, lr in _LEARNING_RATE_BY_HIDDEN_SIZE.items() if hidden_size <= max_size
    )
    resolved: dict[str, Any] = {
        "model.max_length": max_length,
        "model.windows": model.windows,
        "train.epochs": epochs,
        "train.lr": train.lr or (train.head_lr if model.vectors else default_lr),
        "train.eval_steps": train.eval_steps
        or min(epoch_steps, math.ceil(epochs * epoch_steps / _MIN_EVALUATION_COUNT)),
    }
    if settings.repair.model:
        # Dev data has the shortcut too, so its best score would pick the least repaired weights.
        resolved |= {"train.eval_steps": epochs * epoch_steps, "train.head_steps": 0}
    # An encoder that is trained from the first step encodes the prediction in every token state,
    # and attention then selects arbitrary words. Training only the head at first makes it attend to
    # predictive words.
    elif train.head_steps is None:
        head_steps = min(round(_HEAD_STEP_FRACTION * epochs * epoch_steps), _MAX_HEAD_STEPS)
        resolved["train.head_steps"] = 0 if model.reads_aspects or model.vectors else head_steps
    elif train.head_steps >= epochs * epoch_steps and not model.freeze_encoder:
        raise UserError(
            f"train.head_steps={train.head_steps} leaves none of this run's {epochs * epoch_steps} "
            "steps to the encoder. Lower it, or set model.freeze_encoder=true."
        )
    # A short run has little time to overfit, and dropout slows CPU training by a sixth.
    if model.encoder_dropout is None and epochs <= (
        _MAX_ASPECT_EPOCHS if model.reads_aspects else 1
    ):
        resolved["model.encoder_dropout"] = 0.0
    return override_settings(settings, resolved)


def count_steps_per_epoch(row_count: int, batch_size: int) -> int:
    return math.ceil(row_count / batch_size)


def get_aspect_use(model: ModelSettings) -> AspectMode:
    """Return whether the data readers require, ignore or auto-detect aspects for `model.head`."""
    return "optional" if model.head is None else "required" if model.reads_aspects else "ignored"


def resolve_repair_defaults(
    settings: Settings, splits: dict[str, Corpus], model: SavedModel
) -> Settings:
    """Validate a repair's data against `model`, and resolve `iega.fraction` and `audit.method`."""
    _validate_speed_settings(settings)
    splits["train"].require_known_labels(model.labels, model.label_hint)
    if model.settings.reads_parses and any(
        corpus.stats.unparsed_row_count for corpus in splits.values()
    ):
        load_parser(settings.data.parser)
    resolved = {
        "iega.fraction": _resolve_iega_fraction(settings, splits["train"]),
        "audit.method": select_audit_method(settings, model.audit.method),
    }
    return _validate_precision(override_settings(settings, resolved))


def resolve_data_defaults(settings: Settings, splits: dict[str, Corpus]) -> Settings:
    """Return validated `settings` with the defaults that depend on the content of `splits`.

    These include the head, the encoder name, `iega.fraction`, `audit.method` and the dependency
    relations. This does not import torch, so that invalid settings are reported quickly.
    """
    _validate_speed_settings(settings)
    if settings.repair.is_requested:
        raise UserError("repair.* is only for `raysuite train` and `run`. Leave it out.")
    for key in ("model.labels", "audit.reference"):
        if settings.to_flat_dict()[key]:
            raise UserError(f"{key} applies only to an external classifier. Remove it.")
    train_corpus, iega_fraction = splits["train"], _resolve_iega_fraction(settings, splits["train"])
    head = settings.model.head or ("spc" if train_corpus.task == "aspect" else "aan")
    model = settings.model.model_copy(update={"head": head})
    resolved: dict[str, Any] = {
        "model.head": head,
        "model.encoder": _resolve_encoder_name(model),
        "iega.fraction": iega_fraction,
    }
    if (
        resolved["model.encoder"] == "lstm"
        and "diversity_weight" not in settings.train.model_fields_set
    ):
        resolved["train.diversity_weight"] = _LSTM_DIVERSITY_WEIGHT
    if model.reads_parses:
        if any(corpus.stats.unparsed_row_count for corpus in splits.values()):
            parser = load_parser(settings.data.parser)
        relations = train_corpus.stats.relations | set(
            parser.relations if train_corpus.stats.unparsed_row_count else ()
        )
        resolved["model.relations"] = model.relations or sorted(relations)
    settings = _validate_precision(override_settings(settings, resolved))
    return override_settings(settings, {"audit.method": select_audit_method(settings)})


def _resolve_encoder_name(model: ModelSettings) -> str:
    """Validate `model.encoder` against `model.vectors`, and return the encoder name to use.

    With word vectors, the name is "lstm" or "vectors".
    """
    is_vector_encoder = model.encoder in ("lstm", "vectors")
    if model.vectors is None:
        path = parse_location(model.encoder)
        if path.is_file() or (is_vector_encoder and not path.is_dir()):
            raise UserError(
                f"model.encoder={model.encoder} is no Hugging Face encoder. For a baseline on word "
                "vectors, set model.vectors=FILE."
            )
        return model.encoder
    if not parse_location(model.vectors).is_file():
        raise UserError(f"model.vectors={model.vectors} is not a file. Name one in GloVe's format.")
    if not is_vector_encoder and model.encoder != ModelSettings().encoder:
        raise UserError(
            f"model.encoder={model.encoder} has word vectors of its own. With model.vectors, leave "
            "model.encoder out, or set it to lstm or vectors."
        )
    name = model.encoder if is_vector_encoder else "vectors" if model.head == "cnn" else "lstm"
    if name == "lstm" and model.freeze_encoder:
        raise UserError(
            "model.freeze_encoder would leave the LSTM untrained. Leave it out: the vectors stay "
            "fixed in any case."
        )
    return name


def _validate_speed_settings(settings: Settings) -> None:
    """Raise `UserError` if `speed.compile` or `speed.cuda_graphs` conflicts with other settings."""
    speed, deepspeed = settings.speed, settings.deepspeed
    if speed.compile and deepspeed.zero_stage == 3:
        raise UserError("speed.compile cannot run under deepspeed.zero_stage=3. Leave one out.")
    if speed.cuda_graphs and (conflict := find_graph_conflict(settings, deepspeed.precision)):
        raise UserError(f"speed.cuda_graphs cannot run with {conflict}. Leave one of them out.")


def find_graph_conflict(settings: Settings, precision: str) -> str | None:
    """Return a setting that rules out CUDA graphs, or None."""
    conflicts = {
        "deepspeed.zero_stage=3": settings.deepspeed.zero_stage == 3,
        "deepspeed.activation_checkpointing": settings.deepspeed.activation_checkpointing,
        # Loss scaling must precede the backward pass, which a graph has already run.
        "deepspeed.precision=float16": precision == "float16",
        "model.freeze_encoder": settings.model.freeze_encoder,
    }
    return next((name for name, is_set in conflicts.items() if is_set), None)


def get_second_order_settings(settings: Settings) -> dict[str, str]:
    """Return the settings that select the run's second-order loss, or {} if it has none.

    `iega.fraction` must already be resolved.
    """
    if settings.repair.method == "penalty":
        return {"repair.method": "penalty"}
    return {"iega.loss": settings.iega.loss} if settings.iega.fraction else {}


def _validate_precision(settings: Settings) -> Settings:
    """Return `settings`, or raise `UserError` if they combine float16 with a second-order loss."""
    if settings.deepspeed.precision == "float16" and get_second_order_settings(settings):
        source = "IEGA" if settings.iega.fraction else "repair.method=penalty"
        raise UserError(
            f"deepspeed.precision=float16 does not support {source}: its second derivatives "
            "overflow, and DeepSpeed would skip those steps. Set deepspeed.precision to auto, "
            "bfloat16 or float32."
        )
    return settings


def _resolve_iega_fraction(settings: Settings, train_corpus: Corpus) -> float:
    """Return the fraction of annotated rows that IEGA supervises, or 0 if IEGA is disabled.

    Raise `UserError` if IEGA is configured without annotations, or would run under ZeRO 3.
    """
    iega = settings.iega
    if iega.weight == 0 or iega.fraction == 0:
        return 0.0
    if not train_corpus.stats.annotated_row_count:
        if iega.model_dump(exclude_defaults=True):
            raise UserError(
                f"IEGA needs opinion words, and {train_corpus.location} has none. Name their "
                "column with data.opinions=NAME, or train without IEGA: iega.fraction=0."
            )
        return 0.0
    if settings.deepspeed.zero_stage == 3:
        raise UserError(
            "IEGA cannot run under ZeRO 3: it differentiates twice, and ZeRO 3 releases each "
            "layer's weights after the first time. Use deepspeed.zero_stage=2, or train without "
            "the data's opinion words: iega.fraction=0."
        )
    return iega.fraction or 1.0


def require_vocabulary_coverage(
    train_corpus: Corpus, tokenizer_json: str, model: ModelSettings
) -> None:
    """Raise `UserError` if over half of the sampled training text maps to unknown tokens."""
    fraction = compute_unknown_fraction(tuple(train_corpus.stats.get_text_sample()), tokenizer_json)
    if fraction <= _MAX_UNKNOWN_FRACTION:
        return
    setting = (
        f"model.vectors={model.vectors}" if model.vectors else f"model.encoder={model.encoder}"
    )
    advice = "Use vectors for its language, or train" if model.vectors else "Train"
    suggestion = (
        "FacebookAI/roberta-base, whose byte-level tokenizer has no unknown token"
        if model.encoder == MULTILINGUAL_ENCODER
        else f"{MULTILINGUAL_ENCODER}, which is multilingual"
    )
    raise UserError(
        f"{setting} cannot read {train_corpus.location}: {fraction:.0%} of its text becomes "
        f"unknown tokens, and the limit is {_MAX_UNKNOWN_FRACTION:.0%}. {advice} a new model with "
        f"model.encoder={suggestion}."
    )


@lru_cache(maxsize=4)  # a sweep calls this for every trial
def compute_unknown_fraction(texts: tuple[str, ...], tokenizer_json: str) -> float:
    """Return the fraction of a text's tokenized characters that are unknown, averaged over texts.

    Counting tokens would understate it: a Thai sentence is one unknown token, beside a known ".".
    """
    settings = ResolvedModelSettings(max_length=_MAX_SAMPLED_TOKENS, windows=1)
    tokenizer = WordTokenizer(tokenizer_json, settings, parser_name="")
    fractions = []
    for document in tokenizer(pa.table({"text": texts})):
        lengths = np.diff(document.token_spans)[:, 0]
        if total_length := lengths.sum():
            is_unknown = document.tokens.ids == tokenizer.unknown_token_id
            fractions.append(lengths[is_unknown].sum() / total_length)
    return fmean(fractions) if fractions else 0.0
