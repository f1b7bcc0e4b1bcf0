"""Loading of Hugging Face encoders and tokenizers, and the padded forward pass of any encoder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from raysuite.errors import UserError, create_encoder_load_error
from raysuite.models.batch import Packing
from raysuite.models.hub import split_revision
from raysuite.models.word_vectors import WordVectorEncoder
from raysuite.storage.cache import download_to_cache
from raysuite.storage.filesystem import is_uri, parse_location

_DEFAULT_MAX_LENGTH = 512
_NO_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"


def run_padded_encoder(
    encoder: Any, ids: Tensor, segment_ids: Tensor, packing: Packing, **options: Any
) -> Any:
    """Pad the packed `ids` and `segment_ids`, and return the output of transformers' `forward`."""
    config = encoder.config
    inputs = {
        "input_ids": packing.unpack(ids).masked_fill(
            ~packing.attention_mask, get_padding_id(config)
        ),
        "attention_mask": packing.attention_mask,
    }
    if has_segment_embeddings(config):
        inputs["token_type_ids"] = packing.unpack(segment_ids)
    if config.model_type == "longformer":
        inputs["attention_mask"] = packing.attention_mask.long()
        inputs["global_attention_mask"] = torch.zeros_like(inputs["attention_mask"])
        inputs["global_attention_mask"][:, 0] = 1
    return encoder(**inputs, **options)


def extract_first_token_attention(
    encoder: Any, ids: Tensor, segment_ids: Tensor, packing: Packing
) -> Tensor:
    """Return the first token's last-layer attention, averaged over the attention heads.

    The shape is (sequences, padded_length).
    """
    previous_implementation = encoder.config._attn_implementation
    encoder.set_attn_implementation("eager")  # fused attention keeps no weights
    try:
        outputs = run_padded_encoder(encoder, ids, segment_ids, packing, output_attentions=True)
    finally:
        encoder.set_attn_implementation(previous_implementation)
    if encoder.config.model_type == "longformer":
        return outputs.global_attentions[-1][:, :, : packing.padded_length, 0].mean(dim=1)
    return outputs.attentions[-1][:, :, 0].mean(dim=1)


def get_position_offset(encoder: Any) -> int:
    """Return the first token's position id: `padding_idx + 1` for RoBERTa-like encoders, else 0."""
    position_embeddings = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def get_padding_id(config: Any) -> int:
    """Return the encoder's padding token id, or 0 if `config` defines none."""
    return getattr(config, "pad_token_id", None) or 0


def has_segment_embeddings(config: Any) -> bool:
    """Return whether the encoder embeds more than one token type."""
    return getattr(config, "type_vocab_size", 0) > 1


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Hide transformers' progress bars and warnings, such as that of unused pretraining weights."""
    logging = transformers.utils.logging
    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def _disable_remote_conversion() -> Iterator[None]:
    """Stop transformers from posting the name of a model with `.bin` weights to a web service."""
    previous_value = os.environ.get(_NO_CONVERSION_VARIABLE)
    os.environ[_NO_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(_NO_CONVERSION_VARIABLE, None)
        else:
            os.environ[_NO_CONVERSION_VARIABLE] = previous_value


def _load_pretrained(auto_class: Any, name: str | Path, **options: Any) -> Any:
    """Call `auto_class.from_pretrained` on a path or `NAME[@REVISION]`, without remote code."""
    source, revision = split_revision(name)
    with _disable_remote_conversion():
        return auto_class.from_pretrained(
            source, revision=revision or "main", trust_remote_code=False, **options
        )


def load_encoder_config(name: str | Path, dropout: float | None = None) -> Any:
    """Load an encoder's configuration, without the custom kernels that it may request.

    transformers would download and run those kernels. Unless it is None, `dropout` replaces every
    dropout probability.
    """
    config = _load_pretrained(AutoConfig, name)
    config._attn_implementation = config._experts_implementation = None
    for key, value in config.to_dict().items():
        if dropout is not None and "dropout" in key and isinstance(value, float):
            setattr(config, key, dropout)
    return config


def load_encoder(name: str | Path, dropout: float | None = None) -> Any:
    """Load an encoder in float32. Raise `UserError` if it is not BERT-like or lacks weights."""
    with suppress_transformers_output():
        config = load_encoder_config(name, dropout)
        if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
            raise UserError(f"{name} is a {config.model_type} model, and not a BERT-like encoder.")
        encoder, loading_info = _load_pretrained(
            AutoModel, name, config=config, dtype=torch.float32, output_loading_info=True
        )
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
        raise UserError(f"{name} lacks some of its encoder's weights, such as {missing_keys[0]}.")
    if loading_info["missing_keys"]:
        encoder.pooler = None  # transformers initialized it randomly, without a seed
    if isinstance(encoder, WordVectorEncoder):
        encoder.embed_tokens.requires_grad_(False)
    return encoder


def fetch_encoder(name: str) -> tuple[Any, Any]:
    """Return the encoder and fast tokenizer at a path, URI or hub name, downloading if needed."""
    try:
        source = (
            download_to_cache(parse_location(name))
            if name.startswith("~") or is_uri(name)
            else name
        )
        encoder = load_encoder(source)
        return encoder, load_fast_tokenizer(source)
    except UserError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise create_encoder_load_error(name, error) from None


def load_fast_tokenizer(name: str | Path) -> Any:
    """Load the fast tokenizer of `name`. Raise `UserError` if there is none."""
    with suppress_transformers_output():
        tokenizer = _load_pretrained(AutoTokenizer, name)
    # Without tokenizer files, transformers creates a tokenizer with only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no fast tokenizer. Save one beside its weights.")
    return tokenizer


def save_tokenizer(tokenizer: Any, directory: Path) -> None:
    """Save `tokenizer` without its truncation and padding options, which raysuite never applies."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.init_kwargs.pop("max_length", None)
    tokenizer.save_pretrained(directory)


def get_length_limit(encoder: Any, tokenizer: Any) -> int:
    """Return the maximum number of tokens in one input sequence of `encoder`."""
    if (position_count := getattr(encoder.config, "max_position_embeddings", None) or 0) > 0:
        return position_count - get_position_offset(encoder)
    return tokenizer.model_max_length  # a very large sentinel if the tokenizer sets no limit


def resolve_max_length(encoder: Any, tokenizer: Any, requested_length: int | None) -> int:
    """Return `requested_length`, or a default if it is None. Raise `UserError` above the limit."""
    limit = get_length_limit(encoder, tokenizer)
    if requested_length is not None and requested_length > limit:
        raise UserError(
            f"model.max_length={requested_length} exceeds the encoder's limit of {limit} tokens."
        )
    # Longformer is meant for long documents, and its cost per token does not grow with the length.
    is_longformer = encoder.config.model_type == "longformer"
    return requested_length or (limit if is_longformer else min(limit, _DEFAULT_MAX_LENGTH))
