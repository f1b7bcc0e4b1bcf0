"""The CNN baseline head: convolutions over 3, 4 and 5 tokens, max-pooled over positions."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from raysuite.config.schema import ModelSettings
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import (
    Head,
    HeadOutput,
    build_head_output,
    cast_to_at_least_float32,
)

_KERNEL_SIZES = (3, 4, 5)
_FILTER_COUNT = 100


class CnnHead(Head):
    """A head of max-pooled one-dimensional convolutions and a linear layer."""

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        # With full zero padding, a text shorter than the kernel still has output positions, and
        # every token contributes to equally many positions.
        self.filters = nn.ModuleList(
            nn.Conv1d(hidden_size, _FILTER_COUNT, kernel_size, padding=kernel_size - 1)
            for kernel_size in _KERNEL_SIZES
        )
        self.to_labels = nn.Sequential(
            nn.Dropout(settings.dropout), nn.Linear(len(_KERNEL_SIZES) * _FILTER_COUNT, label_count)
        )

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Classify `states`. Each filter's maximum is split evenly among its input tokens.

        These sums serve as the token weights, since the head has no attention.
        """
        padded_states = batch.packing.unpack(states).mT
        attention_mask = batch.packing.attention_mask
        pooled_activations, weights = [], []
        for kernel_size, convolution in zip(_KERNEL_SIZES, self.filters, strict=True):
            # An output position has the index of the last token under the kernel.
            overlaps_text = pad(attention_mask, (kernel_size - 1, 0), value=True)
            activations = convolution(padded_states).relu() * overlaps_text[:, None]
            max_activations, max_positions = activations.max(dim=-1)
            detached_activations = cast_to_at_least_float32(max_activations.detach())
            position_weights = detached_activations.new_zeros(overlaps_text.shape).scatter_add(
                1, max_positions, detached_activations
            )
            pooled_activations.append(max_activations)
            weights.append(position_weights.unfold(1, kernel_size, 1).mean(dim=-1))
        logits = self.to_labels(torch.cat(pooled_activations, dim=-1))
        return build_head_output(logits, torch.stack(weights).sum(dim=0), batch)
