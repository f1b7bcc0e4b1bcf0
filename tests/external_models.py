"""Tiny Hugging Face sequence classifiers with random weights."""

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.tiny_models import FAMILIES, save_tiny_encoder

EXTRA_FAMILY_CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 66, "eos_token_id": 2},
    "deberta-v2": {"hidden_size": 16, "num_attention_heads": 2, "pooler_hidden_size": 16}
    | {"num_hidden_layers": 2, "intermediate_size": 32, "relative_attention": True},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1},
}


def save_external_classifier(
    directory, family="bert", labels=("NEGATIVE", "POSITIVE"), **overrides
):
    save_tiny_encoder(directory, family if family in FAMILIES else "bert")
    config = AutoConfig.from_pretrained(directory)
    if family in EXTRA_FAMILY_CONFIGS:
        common_options = {"vocab_size": config.vocab_size, "initializer_range": 0.2}
        config = AutoConfig.for_model(family, **common_options, **EXTRA_FAMILY_CONFIGS[family])
    config.update({"id2label": dict(enumerate(labels)), **overrides})
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    return directory
