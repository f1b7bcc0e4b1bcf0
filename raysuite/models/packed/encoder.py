"""The forward pass of an encoder on packed tokens, with one adapter per architecture.

The adapters call transformers' modules, under the names that their weights have in a checkpoint.
`project_qkv` and `compute_layer_output` treat all tokens alike, so one compiled function serves any
batch.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raysuite.models.batch import Packing
from raysuite.models.encoders import get_position_offset
from raysuite.models.heads.layers import cast_to_at_least_float32, compute_masked_softmax
from raysuite.models.kernels import Kernels, compile_if
from raysuite.models.packed.attention import AttentionWindow, attend, attend_with_flash


class BertAdapter:
    """The steps before and after attention in a BERT or RoBERTa layer, and the adapters' base."""

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder
        self.head_count = encoder.config.num_attention_heads

    @property
    def layers(self) -> Sequence[Any]:
        return self.encoder.encoder.layer

    def embed(self, ids: Tensor, positions: Tensor, segment_ids: Tensor) -> Tensor:
        """Return the input of the first layer. Each argument has the shape (1, tokens)."""
        positions = positions + get_position_offset(self.encoder)
        return self.encoder.embeddings(
            input_ids=ids, position_ids=positions, token_type_ids=segment_ids
        )

    def compute_rotary_embeddings(self, hidden: Tensor, positions: Tensor) -> list[Any]:
        """Return each layer's rotary cosine and sine for `project_qkv`, or None if it has none."""
        return [None] * len(self.layers)

    def project_qkv(
        self, layer: Any, hidden: Tensor, rotary_embedding: Any, is_fused: bool
    ) -> list[Tensor]:
        """Project `hidden`, (tokens, hidden_size), to queries, keys and values.

        Return three tensors, or one concatenated tensor if `is_fused`.
        """
        projections = self._get_qkv_projections(layer)
        if not is_fused:
            return [projection(hidden) for projection in projections]
        weight = torch.cat([projection.weight for projection in projections])
        bias = torch.cat([projection.bias for projection in projections])
        return [torch.nn.functional.linear(hidden, weight, bias)]

    def split_heads(self, projected: list[Tensor]) -> list[Tensor]:
        """Return query, key and value views, (tokens, heads, head_size), of `projected`.

        This is separate from `project_qkv` because views that a compiled function returns have a
        slow backward pass.
        """
        tensors = projected[0].chunk(3, dim=-1) if len(projected) == 1 else projected
        return [self._split_by_head(tensor.flatten(1)) for tensor in tensors]

    def get_attention_window(self, layer: Any) -> AttentionWindow | None:
        """Return the sliding window of `layer`, or None if it uses full attention."""
        return None

    def get_attention_dropout(self, layer: Any) -> float:
        """Return the dropout probability of the attention weights in `layer`."""
        return layer.attention.self.dropout.p

    def compute_layer_output(self, layer: Any, attention_output: Tensor, hidden: Tensor) -> Tensor:
        """Apply the output projection, residual connections and feed-forward block of `layer`.

        `hidden` is the layer's input. All tensors have the shape (tokens, hidden_size).
        """
        hidden = layer.attention.output(attention_output, hidden)
        return layer.output(layer.intermediate(hidden), hidden)

    def apply_final_norm(self, hidden: Tensor) -> Tensor:
        """Apply the normalization after the last layer, if the architecture has one."""
        return hidden

    def _get_qkv_projections(self, layer: Any) -> tuple[Any, ...]:
        self_attention = layer.attention.self
        return self_attention.query, self_attention.key, self_attention.value

    def _split_by_head(self, vectors: Tensor) -> Tensor:
        """Reshape (..., hidden_size) to (..., heads, head_size)."""
        return vectors.unflatten(-1, (self.head_count, -1))


class DistilBertAdapter(BertAdapter):
    """The adapter for DistilBERT, which has other module names and no token types."""

    @property
    def layers(self) -> Sequence[Any]:
        return self.encoder.transformer.layer

    def embed(self, ids: Tensor, positions: Tensor, segment_ids: Tensor) -> Tensor:
        return self.encoder.embeddings(input_ids=ids, position_ids=positions)

    def get_attention_dropout(self, layer: Any) -> float:
        return layer.attention.dropout.p

    def compute_layer_output(self, layer: Any, attention_output: Tensor, hidden: Tensor) -> Tensor:
        hidden = layer.sa_layer_norm(layer.attention.out_lin(attention_output) + hidden)
        return layer.output_layer_norm(layer.ffn(hidden) + hidden)

    def _get_qkv_projections(self, layer: Any) -> tuple[Any, ...]:
        return layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin


class LongformerAdapter(BertAdapter):
    """The adapter for Longformer: sliding-window attention with a global first token."""

    def get_attention_window(self, layer: Any) -> AttentionWindow:
        return AttentionWindow(
            layer.attention.self.one_sided_attn_window_size, has_global_first_token=True
        )

    def get_attention_dropout(self, layer: Any) -> float:
        return layer.attention.self.dropout

    def apply_global_attention(
        self, layer: Any, attention_output: Tensor, hidden: Tensor, packing: Packing, dropout: float
    ) -> Tensor:
        """Return `attention_output` with each first token's row replaced by global attention.

        Global attention has separate linear projections. The key projection is therefore applied to
        the single query, and the value projection after the weighted sum. The result is the same,
        without two more projections of every token.
        """
        self_attention = layer.attention.self
        key_projection, value_projection = self_attention.key_global, self_attention.value_global
        query = self._split_by_head(
            self_attention.query_global(hidden.index_select(0, packing.first_token_indices))
        )
        query, states = query / query.shape[-1] ** 0.5, packing.unpack(hidden.to(query.dtype))
        projected_query = torch.einsum(
            "shd,whd->shw", query, self._split_by_head(key_projection.weight.T)
        )
        bias = (query * self._split_by_head(key_projection.bias)).sum(dim=-1, keepdim=True)
        weights = compute_masked_softmax(
            projected_query @ states.mT + bias, packing.attention_mask[:, None]
        )
        weights = torch.nn.functional.dropout(weights, dropout).to(states.dtype)
        global_output = torch.einsum(
            "shw,whd->shd", weights @ states, self._split_by_head(value_projection.weight.T)
        )
        value_bias = self._split_by_head(value_projection.bias)
        global_output = global_output + weights.sum(dim=-1, keepdim=True) * value_bias
        return attention_output.index_copy(
            0, packing.first_token_indices, global_output.to(attention_output.dtype)
        )


class ModernBertAdapter(BertAdapter):
    """The adapter for ModernBERT: rotary embeddings, pre-normalization and sliding windows."""

    @property
    def layers(self) -> Sequence[Any]:
        return self.encoder.layers

    def embed(self, ids: Tensor, positions: Tensor, segment_ids: Tensor) -> Tensor:
        return self.encoder.embeddings(input_ids=ids)

    def compute_rotary_embeddings(self, hidden: Tensor, positions: Tensor) -> list[Any]:
        layer_types, rotary = self.encoder.config.layer_types, self.encoder.rotary_emb
        embeddings_by_type = {
            layer_type: [
                tensor[0, :, None] for tensor in rotary(hidden, positions[None], layer_type)
            ]
            for layer_type in set(layer_types)
        }
        return [embeddings_by_type[layer_type] for layer_type in layer_types]

    def project_qkv(
        self, layer: Any, hidden: Tensor, rotary_embedding: Any, is_fused: bool
    ) -> list[Tensor]:
        queries, keys, values = map(
            self._split_by_head, layer.attn.Wqkv(layer.attn_norm(hidden)).chunk(3, dim=-1)
        )
        return [
            _apply_rotary_embedding(queries, *rotary_embedding),
            _apply_rotary_embedding(keys, *rotary_embedding),
            values,
        ]

    def get_attention_window(self, layer: Any) -> AttentionWindow | None:
        if layer.attention_type != "sliding_attention":
            return None
        return AttentionWindow(self.encoder.config.sliding_window, has_global_first_token=False)

    def get_attention_dropout(self, layer: Any) -> float:
        return layer.attn.attention_dropout

    def compute_layer_output(self, layer: Any, attention_output: Tensor, hidden: Tensor) -> Tensor:
        hidden = hidden + layer.attn.out_drop(layer.attn.Wo(attention_output))
        return hidden + layer.mlp(layer.mlp_norm(hidden))

    def apply_final_norm(self, hidden: Tensor) -> Tensor:
        return self.encoder.final_norm(hidden)


def _apply_rotary_embedding(vectors: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    """Rotate `vectors` by their position angles, computing in at least float32."""
    upcast_vectors = cast_to_at_least_float32(vectors)
    first_half, second_half = upcast_vectors.chunk(2, dim=-1)
    rotated = upcast_vectors * cosine + torch.cat([-second_half, first_half], dim=-1) * sine
    return rotated.to(vectors.dtype)


ENCODER_ADAPTERS: dict[str, type[BertAdapter]] = {
    "bert": BertAdapter,
    "roberta": BertAdapter,
    "xlm-roberta": BertAdapter,
    "distilbert": DistilBertAdapter,
    "longformer": LongformerAdapter,
    "modernbert": ModernBertAdapter,
}


def can_pack(config: Any) -> bool:
    """Return whether `PackedEncoder` supports the architecture that `config` describes."""
    return config.model_type in ENCODER_ADAPTERS and not getattr(config, "is_decoder", False)


class PackedEncoder:
    """A callable that runs a transformers encoder on packed tokens.

    It is not an `nn.Module`, so the weights stay in the model that transformers loads and saves.
    """

    def __init__(self, encoder: Any) -> None:
        self._adapter = ENCODER_ADAPTERS[encoder.config.model_type](encoder)

    def __call__(
        self,
        ids: Tensor,
        segment_ids: Tensor,
        packing: Packing,
        kernels: Kernels,
        use_first_token_only: bool,
    ) -> Tensor:
        """Return the last hidden states, (tokens, hidden_size), for `ids`, (tokens,).

        With `use_first_token_only`, return only each sequence's first state, (sequences,
        hidden_size).
        """
        adapter, positions = self._adapter, packing.positions
        # Without the clone, the first layer would get a view and need a separate compilation.
        hidden = adapter.embed(ids[None], positions[None], segment_ids[None]).squeeze(0).clone()
        for layer, rotary_embedding in zip(
            adapter.layers, adapter.compute_rotary_embeddings(hidden, positions), strict=True
        ):
            is_output_reduced = use_first_token_only and layer is adapter.layers[-1]
            output_indices = packing.first_token_indices if is_output_reduced else None
            run_layer = partial(
                self._run_layer, layer, rotary_embedding, packing, kernels, output_indices
            )
            if layer.gradient_checkpointing and layer.training:
                hidden = checkpoint(run_layer, hidden, use_reentrant=False)
            else:
                hidden = run_layer(hidden)
        return adapter.apply_final_norm(hidden)

    def _run_layer(
        self,
        layer: Any,
        rotary_embedding: Any,
        packing: Packing,
        kernels: Kernels,
        output_indices: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        """Return one layer's output for the tokens at `output_indices`, or for all if None."""
        adapter, window = self._adapter, self._adapter.get_attention_window(layer)
        # Compile unbound methods, so that the cache of compiled functions references no encoder.
        adapter_class, maybe_compile = type(adapter), partial(compile_if, kernels.compiled)
        dropout = adapter.get_attention_dropout(layer) if layer.training else 0.0
        projected = maybe_compile(adapter_class.project_qkv)(
            adapter, layer, hidden, rotary_embedding, kernels.fused_qkv
        )
        queries, keys, values = adapter.split_heads(projected)
        if kernels.flash_attention:
            attention_output = attend_with_flash(
                queries, keys, values, packing, window, dropout, kernels.compiled
            )
        else:
            attention_output = attend(queries, keys, values, packing, window, dropout)
        if isinstance(adapter, LongformerAdapter):
            apply_global_attention = maybe_compile(LongformerAdapter.apply_global_attention)
            attention_output = apply_global_attention(
                adapter, layer, attention_output, hidden, packing, dropout
            )
        attention_output = attention_output.flatten(1)
        if output_indices is not None:
            return adapter.compute_layer_output(
                layer,
                attention_output.index_select(0, output_indices),
                hidden.index_select(0, output_indices),
            )
        return maybe_compile(adapter_class.compute_layer_output)(
            adapter, layer, attention_output, hidden
        )
