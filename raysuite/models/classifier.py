"""The classifier, an encoder with a head, and access to the embeddings that attribution uses."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from raysuite.config.resolved import ResolvedModelSettings
from raysuite.models import encoders
from raysuite.models.batch import Batch, Collator, Packing
from raysuite.models.heads import HEADS
from raysuite.models.heads.layers import (
    Head,
    HeadOutput,
    Pooler,
    cast_to_at_least_float32,
    normalize_weights,
)
from raysuite.models.kernels import Kernels, install_fast_dropout
from raysuite.models.onednn_linear import install_onednn_linear, is_onednn_faster
from raysuite.models.packed.encoder import PackedEncoder, can_pack


@torch.no_grad()
def find_embedding_layers(encoder: Any) -> list[nn.Module]:
    """Return the layers that map token ids to the embeddings that attribution differentiates.

    These are the embedding table and, if it takes the table's output unchanged, the following
    normalization layer. Normalization ignores the scale of its input, so gradient × input before
    that layer would be rounding noise.
    """
    embedding_table = encoder.get_input_embeddings()
    embedding_module = getattr(encoder, "embeddings", nn.Identity())
    norms = [layer for layer in embedding_module.children() if "Norm" in type(layer).__name__]
    if not norms:
        return [embedding_table]
    ids, norm_inputs = torch.tensor([[5, 6]], device=embedding_table.weight.device), []
    with norms[0].register_forward_pre_hook(lambda _, args: norm_inputs.append(args[0])):
        (embedding_module if can_pack(encoder.config) else encoder)(input_ids=ids)
    is_norm_next = torch.equal(norm_inputs[0], embedding_table(ids))
    return [embedding_table, norms[0]] if is_norm_next else [embedding_table]


@contextmanager
def patch_layer_output(layer: nn.Module, embeddings: Tensor) -> Iterator[None]:
    """Replace the output of `layer` with `embeddings` within the context.

    Unlike `inputs_embeds`, this works after a normalization layer, and the encoder still computes
    the position ids.
    """

    def replace_output(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """Return `embeddings` instead of the layer's `output`, as a forward hook."""
        # Some encoders pad the ids further before they embed them.
        extra_padding = output[:, embeddings.shape[1] :].detach()
        return (
            torch.cat([embeddings, extra_padding], dim=1) if extra_padding.numel() else embeddings
        )

    with layer.register_forward_hook(replace_output):
        yield


class Classifier(nn.Module):
    """A transformers encoder with a classification head."""

    def __init__(
        self,
        encoder: Any,
        label_count: int,
        settings: ResolvedModelSettings,
        head: Head | None = None,
    ) -> None:
        """Attach a new head of the type `settings.head` to `encoder`, or `head` if given."""
        super().__init__()
        self.encoder, config = encoder, encoder.config
        self.head = head or HEADS[str(settings.head)](config.hidden_size, label_count, settings)
        use_windows = settings.window_count > 1
        self.collate = Collator(
            encoders.get_padding_id(config), self.head.views, settings.max_length, use_windows
        )
        self.kernels = Kernels()
        self._packed_encoder = PackedEncoder(encoder) if can_pack(config) else None
        # The heads do the pooling, and ZeRO expects a gradient for every parameter.
        if not head and isinstance(encoder_pooler := getattr(encoder, "pooler", None), nn.Module):
            encoder.pooler = None
            if isinstance(pooler := getattr(self.head, "pretrained_pooler", None), Pooler):
                pooler.copy_pretrained_weights(encoder_pooler)
        self._embedding_layers = find_embedding_layers(encoder)
        install_fast_dropout(encoder)
        if is_onednn_faster():
            install_onednn_linear(encoder)

    @property
    def is_packed(self) -> bool:
        """Whether the encoder runs on packed tokens instead of padded sequences."""
        return self._packed_encoder is not None and self.kernels.packed

    def forward(self, batch: Batch, embeddings: Tensor | None = None) -> HeadOutput:
        """Classify `batch`. Pass `embeddings` in place of `embed(batch)` to differentiate them."""
        states = self.compute_hidden_states(batch, embeddings)
        return self.head(states.to(next(self.head.parameters()).dtype), batch)

    def embed(self, batch: Batch) -> Tensor:
        """Return the word embeddings of `batch`, (tokens, embedding_size)."""
        values = batch.ids
        for layer in self._embedding_layers:
            values = layer(values)
        return values

    def compute_hidden_states(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        """Return the encoder's last hidden states, (tokens, views × hidden_size).

        The shape is (documents, hidden_size) if the head has `use_first_token_only`. Cached
        `batch.states` are returned unless `embeddings` is given.
        """
        if batch.states is not None and embeddings is None:
            return batch.states
        if (encoder_inputs := batch.encoder_inputs) is None:
            return self._encode(batch.ids, batch.segment_ids, batch.packing, embeddings)
        if embeddings is not None:
            embeddings = embeddings.index_select(0, encoder_inputs.source_indices)
        ids = batch.ids[encoder_inputs.source_indices]
        states = self._encode(ids, encoder_inputs.segment_ids, encoder_inputs.packing, embeddings)
        states = states.index_select(0, encoder_inputs.state_indices.flatten())
        return states.view(len(batch.ids), -1)

    def compute_first_token_attention(self, batch: Batch) -> Tensor:
        """Return the first token's last-layer attention, padded and normalized over words."""
        weights = encoders.extract_first_token_attention(
            self.encoder, batch.ids, batch.segment_ids, batch.packing
        )
        return normalize_weights(cast_to_at_least_float32(weights), batch.is_word)

    def _patch_embeddings(
        self, embeddings: Tensor | None, packing: Packing
    ) -> AbstractContextManager:
        """Return a context in which the encoder uses `embeddings`, unless that is None."""
        if embeddings is None:
            return nullcontext()
        batched_embeddings = embeddings[None] if self.is_packed else packing.unpack(embeddings)
        return patch_layer_output(self._embedding_layers[-1], batched_embeddings)

    def _encode(
        self, ids: Tensor, segment_ids: Tensor, packing: Packing, embeddings: Tensor | None
    ) -> Tensor:
        """Run the packed or padded encoder, and return the hidden states that the head takes."""
        kernels, use_first_token_only = self.kernels, self.head.use_first_token_only
        with ExitStack() as stack:
            if kernels.autocast:
                # A cache of cast weights would be captured in a CUDA graph.
                stack.enter_context(
                    torch.autocast(ids.device.type, kernels.autocast, cache_enabled=False)
                )
            stack.enter_context(self._patch_embeddings(embeddings, packing))
            if self.is_packed:
                assert self._packed_encoder is not None
                segment_ids = segment_ids * encoders.has_segment_embeddings(self.encoder.config)
                return self._packed_encoder(
                    ids, segment_ids, packing, kernels, use_first_token_only
                )
            states = encoders.run_padded_encoder(
                self.encoder, ids, segment_ids, packing
            ).last_hidden_state
            return states[:, 0].clone() if use_first_token_only else packing.pack(states)
