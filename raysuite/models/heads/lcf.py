"""The local context focus (LCF) head for aspect classification."""

import torch
from torch import Tensor, nn

from raysuite.config.schema import ModelSettings
from raysuite.data.schema import TokenRole
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import (
    Head,
    HeadOutput,
    Pooler,
    build_head_output,
    compute_masked_softmax,
)

_HEAD_SIZE = 64


def compute_focus_weights(roles: Tensor, focus: str, distance: int) -> Tensor:
    """Return weights, (documents, tokens), that decrease with the token distance to the aspect.

    Sentence tokens within `distance` get 1. Beyond it, the weight is 0 if `focus` is `cdm`
    (masking), and decays linearly if `focus` is `cdw` (weighting).
    """
    aspect_start = (roles < TokenRole.ASPECT).sum(dim=1, keepdim=True)
    aspect_last = (roles <= TokenRole.ASPECT).sum(dim=1, keepdim=True) - 1
    sentence_mask = roles <= TokenRole.SEP
    positions = torch.arange(roles.shape[1], device=roles.device)
    excess_distance = (
        torch.maximum(aspect_start - positions, positions - aspect_last) - distance
    ).clamp_min(0)
    if focus == "cdm":
        return ((excess_distance == 0) & sentence_mask).float()
    return (1 - excess_distance / sentence_mask.sum(dim=1, keepdim=True)) * sentence_mask


class LcfHead(Head):
    """A head that mixes the sentence-aspect pair's states with focus-weighted sentence states."""

    views = ("sentence", "all")

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self._focus, self._focus_distance = settings.focus, settings.focus_distance
        self._head_count = hidden_size // _HEAD_SIZE if hidden_size % _HEAD_SIZE == 0 else 1
        self.dropout = nn.Dropout(settings.dropout)
        self.mix = nn.Linear(2 * hidden_size, hidden_size)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.value = nn.Linear(hidden_size, hidden_size)
        self.key = nn.Linear(hidden_size, hidden_size, bias=False)  # softmax would cancel a bias
        self.pooler = Pooler(hidden_size)
        self.to_labels = nn.Linear(hidden_size, label_count)

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Mix focus-weighted local states with global states, and classify the first position."""
        local_states, global_states = self.dropout(states).chunk(2, dim=-1)
        packing = batch.packing
        focus_weights = packing.pack(
            compute_focus_weights(batch.roles, self._focus, self._focus_distance)
        )
        local_states = focus_weights.to(states.dtype)[:, None] * local_states
        mixed_states = self.mix(torch.cat([local_states, global_states], dim=-1))

        # Only the first position is read afterwards, so it is the only query.
        query = self.query(mixed_states[packing.first_token_indices])
        query = query.unflatten(-1, (self._head_count, -1))
        keys, values = (
            packing.unpack(layer(mixed_states)).unflatten(-1, (self._head_count, -1))
            for layer in (self.key, self.value)
        )
        scores = torch.einsum("dhw,dthw->dht", query, keys) / query.shape[-1] ** 0.5
        weights = compute_masked_softmax(scores, packing.attention_mask[:, None])
        attention_output = torch.einsum(
            "dht,dthw->dhw", self.dropout(weights).to(values.dtype), values
        )
        logits = self.to_labels(self.pooler(torch.tanh(attention_output.flatten(1))))
        return build_head_output(logits, weights.mean(dim=1), batch)
