"""The self-attention head: one additive attention directly over the tokens."""

from torch import Tensor

from raysuite.config.schema import ModelSettings
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import (
    AdditiveAttention,
    Head,
    HeadOutput,
    build_head_output,
    build_output_layers,
    compute_masked_softmax,
    compute_weighted_sum,
)


class SanHead(Head):
    """A head that classifies the attention-weighted sum of the word tokens' states."""

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.attention = AdditiveAttention(hidden_size)
        self.to_labels = build_output_layers(hidden_size, label_count, settings.dropout)

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Classify the attention-weighted sum of the word states."""
        weights = compute_masked_softmax(
            batch.packing.unpack(self.attention(states)), batch.is_word
        )
        document_vectors = compute_weighted_sum(weights, batch.packing.unpack(states))
        return build_head_output(self.to_labels(document_vectors), weights, batch)
