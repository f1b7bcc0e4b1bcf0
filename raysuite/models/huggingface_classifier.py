"""Loading and running of a Hugging Face sequence classifier with its original head."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification

from raysuite.config.resolved import ResolvedModelSettings
from raysuite.data.schema import TokenizedDocument
from raysuite.errors import UserError
from raysuite.models.batch import Batch
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import (
    get_length_limit,
    load_encoder_config,
    load_fast_tokenizer,
    resolve_max_length,
    run_padded_encoder,
    suppress_transformers_output,
)
from raysuite.models.heads.layers import Head, HeadOutput, build_head_output, compute_masked_mean

# For the packed encoder: each function maps pooled states, (documents, hidden_size), to logits.
_CLASSIFICATION_HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "bert": lambda model, state: model.classifier(model.bert.pooler(state[:, None])),
    "distilbert": lambda model, state: model.classifier(model.pre_classifier(state).relu()),
    "modernbert": lambda model, state: model.classifier(model.head(state)),
    **dict.fromkeys(
        ("roberta", "xlm-roberta", "longformer"),
        lambda model, state: model.classifier(state[:, None]),
    ),
}


class HuggingFaceClassifier(Classifier):
    """A transformers sequence classification model with the interface of a `Classifier`."""

    def __init__(self, model: Any, settings: ResolvedModelSettings) -> None:
        head = Head()
        head.use_first_token_only = getattr(model.config, "classifier_pooling", "cls") == "cls"
        super().__init__(model.base_model, model.config.num_labels, settings, head)
        self.model = model
        self._needs_padding_id = getattr(model.config, "pad_token_id", None) is None

    def forward(self, batch: Batch, embeddings: Tensor | None = None) -> HeadOutput:
        """Return the model's logits, with uniform token weights since it has no attention head."""
        packing, dtype = batch.packing, self.encoder.dtype
        states = self.compute_hidden_states(batch, embeddings) if self.is_packed else None
        with ExitStack() as stack:
            if dtype != torch.float32:  # only the encoder's weights are in half precision
                stack.enter_context(torch.autocast(batch.ids.device.type, dtype))
            if states is None:
                if self._needs_padding_id:  # a decoder locates the last token by the padding id
                    last_token_ids = set(batch.ids[packing.offsets[1:].long() - 1].tolist())
                    self.model.config.pad_token_id = min(
                        set(range(len(last_token_ids) + 1)) - last_token_ids
                    )
                stack.enter_context(self._patch_embeddings(embeddings, packing))
                logits = run_padded_encoder(
                    self.model, batch.ids, batch.segment_ids, packing
                ).logits
            else:
                if not self.head.use_first_token_only:
                    states = compute_masked_mean(packing.unpack(states), packing.attention_mask)
                logits = _CLASSIFICATION_HEADS[self.model.config.model_type](self.model, states)
        return build_head_output(logits.float(), batch.is_word.float(), batch)


def inspect_huggingface_classifier(directory: Path) -> tuple[list[str], str, int, int]:
    """Return the labels, tokenizer JSON, default `max_length` and token limit of a classifier.

    No weights are loaded. Raise `ValueError` if the model is not supported.
    """
    with suppress_transformers_output(), torch.device("meta"):
        config = load_encoder_config(directory)
        meta_encoder = AutoModel.from_config(config, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise ValueError(
            "it has an encoder and a decoder, and attribution needs a single input sequence."
        )
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise ValueError("it gives scores or several labels, and not one label for each text.")
    if custom_classes := [
        name for name in config.architectures or [] if not hasattr(transformers, name)
    ]:
        raise ValueError(f"its class {custom_classes[0]} is not one of transformers' own.")
    for key in ("quantization_config", "transformers_weights"):  # these load kernels or pickles
        if getattr(config, key, None):
            raise ValueError(f"its config has {key}. Save it as plain safetensors.")
    if len(tokenizer := load_fast_tokenizer(directory)) < getattr(config, "vocab_size", 0) / 2:
        raise ValueError("its tokenizer is missing. Save it beside the weights.")
    return (
        [str(config.id2label[label_index]) for label_index in range(config.num_labels)],
        tokenizer.backend_tokenizer.to_str(),
        resolve_max_length(meta_encoder, tokenizer, None),
        get_length_limit(meta_encoder, tokenizer),
    )


def load_huggingface_classifier(
    directory: Path, settings: ResolvedModelSettings, dropout: float | None
) -> HuggingFaceClassifier:
    """Load a sequence classifier in float32 and evaluation mode.

    Raise `UserError` if its weights do not match its class, or if padding changes its logits.
    """
    with suppress_transformers_output():
        model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            directory,
            config=load_encoder_config(directory, dropout),
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing_keys := sorted(loading_info["missing_keys"]):  # these would be initialized randomly
        raise UserError(f"{settings.encoder} lacks some of its weights, such as {missing_keys[0]}.")
    if unexpected_keys := sorted(
        key for key in loading_info["unexpected_keys"] if "pooler" not in key
    ):
        raise UserError(
            f"{settings.encoder} has layers that its class lacks, such as {unexpected_keys[0]}."
        )
    classifier = HuggingFaceClassifier(model, settings).eval()
    if not _is_padding_invariant(classifier):
        raise UserError(
            f"{settings.encoder} is a {model.config.model_type} model, which answers differently "
            "in a padded batch. raysuite cannot explain it."
        )
    return classifier


@torch.no_grad()
def _is_padding_invariant(classifier: HuggingFaceClassifier) -> bool:
    """Return whether a padded batch gives the same logits as each sequence alone.

    Some architectures pad on the left, take no attention mask, or use another tensor layout.
    """
    sequences = [np.arange(5, 9), np.arange(5, 21)]
    expected = [classifier.model(input_ids=torch.tensor(ids)[None]).logits for ids in sequences]
    batch = classifier.collate(
        [TokenizedDocument(ids, np.arange(len(ids))) for ids in sequences], "cpu"
    )
    try:
        actual = classifier(batch, classifier.embed(batch)).logits
    except RuntimeError:
        return False
    return torch.allclose(actual, torch.cat(expected), atol=1e-3, rtol=1e-3)
