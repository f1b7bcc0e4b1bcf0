"""The AEN head: three attention blocks combine the separately encoded sentence and aspect."""

import torch
from torch import Tensor, nn

from raysuite.config.schema import ModelSettings
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import (
    Head,
    HeadOutput,
    build_head_output,
    compute_masked_mean,
    compute_masked_softmax,
)

_OUTPUT_SIZE = 300
_HEAD_COUNT = 8


class KeyAttention(nn.Module):
    """Multi-head attention with scores tanh(u·key + v·query). Projected keys serve as values."""

    def __init__(self, hidden_size: int, dropout: float) -> None:
        super().__init__()
        head_size = max(hidden_size // _HEAD_COUNT, 1)
        self.keys = nn.Linear(hidden_size, _HEAD_COUNT * head_size)
        self.queries = nn.Linear(hidden_size, _HEAD_COUNT * head_size)
        self.key_score = nn.Linear(head_size, 1, bias=False)
        self.query_score = nn.Linear(head_size, 1, bias=False)
        self.output = nn.Sequential(
            nn.Linear(_HEAD_COUNT * head_size, _OUTPUT_SIZE), nn.Dropout(dropout)
        )

    def forward(self, keys: Tensor, queries: Tensor, key_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return one vector per query, and the weights, (documents, heads, queries, keys)."""
        keys = self.keys(keys).unflatten(-1, (_HEAD_COUNT, -1)).transpose(1, 2)
        queries = self.queries(queries).unflatten(-1, (_HEAD_COUNT, -1)).transpose(1, 2)
        scores = torch.tanh(self.query_score(queries) + self.key_score(keys).transpose(2, 3))
        weights = compute_masked_softmax(scores, key_mask[:, None, None])
        return self.output((weights.to(keys.dtype) @ keys).transpose(1, 2).flatten(2)), weights


def _build_pointwise_layers(dropout: float) -> nn.Sequential:
    """Return a two-layer feed-forward network with dropout, which applies to each token."""
    layers = nn.Linear(_OUTPUT_SIZE, _OUTPUT_SIZE), nn.ReLU(), nn.Linear(_OUTPUT_SIZE, _OUTPUT_SIZE)
    return nn.Sequential(*layers, nn.Dropout(dropout))


class AenHead(Head):
    """The attentional encoder network (AEN) head for aspect classification."""

    views = ("sentence", "aspect")

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.sentence_on_itself = KeyAttention(hidden_size, settings.dropout)
        self.aspect_on_sentence = KeyAttention(hidden_size, settings.dropout)
        self.second_reading = KeyAttention(_OUTPUT_SIZE, settings.dropout)
        self.sentence_pointwise = _build_pointwise_layers(settings.dropout)
        self.aspect_pointwise = _build_pointwise_layers(settings.dropout)
        self.to_labels = nn.Linear(3 * _OUTPUT_SIZE, label_count)

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Attend to the sentence from itself and from the aspect, and classify the mean states."""
        sentence, aspect = batch.packing.unpack(self.dropout(states)).chunk(2, dim=-1)
        sentence_mask, aspect_mask = map(batch.get_view_mask, self.views)
        # Move the few aspect tokens to the front and drop the rest, to save computation.
        aspect_indices = aspect_mask.argsort(dim=1, descending=True, stable=True)
        aspect_indices = aspect_indices[:, : aspect_mask.sum(1).max()]
        aspect = aspect.take_along_dim(aspect_indices[..., None], 1)
        aspect_mask = aspect_mask.gather(1, aspect_indices)

        context, _ = self.sentence_on_itself(sentence, sentence, sentence_mask)
        target, weights = self.aspect_on_sentence(sentence, aspect, sentence_mask)
        context, target = self.sentence_pointwise(context), self.aspect_pointwise(target)
        target_context, _ = self.second_reading(context, target, sentence_mask)
        means = [compute_masked_mean(context, sentence_mask)]
        means += [compute_masked_mean(vectors, aspect_mask) for vectors in (target_context, target)]
        attention = compute_masked_mean(weights.mean(dim=1), aspect_mask)
        return build_head_output(self.to_labels(torch.cat(means, dim=-1)), attention, batch)
