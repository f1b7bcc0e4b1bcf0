"""The base class, output type and layers that the heads share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raysuite.models.batch import Batch


class HeadOutput(NamedTuple):
    """The logits and attention weights that a head computes for a batch."""

    logits: Tensor  # (documents, labels)
    token_weights: Tensor  # (documents, tokens), padded; each row sums to 1
    penalty: Tensor  # (documents,) added to each document's loss in training
    concept_token_weights: Tensor  # (documents, concepts, tokens); only AAN has concepts
    concept_weights: Tensor  # (documents, concepts)
    concepts: Tensor  # (documents, concepts, hidden_size)


class Head(nn.Module):
    """The base class of heads, which map packed hidden states and a `Batch` to a `HeadOutput`.

    The hidden states have the shape (tokens, views × hidden_size).
    """

    views: tuple[str, ...] = ("all",)  # the encoder's inputs; see `build_encoder_sequences`
    # If True, the head receives only each first token's state, (documents, hidden_size).
    use_first_token_only = False

    def predict_with_masked_concepts(self, output: HeadOutput) -> Tensor:
        """Return the predicted label ids without each concept, and from each concept alone.

        The shape is (documents, 2, concepts). It is empty for a head without concepts.
        """
        return output.logits.new_zeros(len(output.logits), 2, 0, dtype=torch.long)


def build_head_output(logits: Tensor, attention: Tensor, batch: Batch) -> HeadOutput:
    """Return the output of a head without concepts, with `attention` normalized over words."""
    weights = normalize_weights(cast_to_at_least_float32(attention), batch.is_word)
    document_count, token_count = weights.shape
    return HeadOutput(
        logits=logits,
        token_weights=weights,
        penalty=weights.new_zeros(document_count),
        concept_token_weights=weights.new_zeros(document_count, 0, token_count),
        concept_weights=weights.new_zeros(document_count, 0),
        concepts=weights.new_zeros(document_count, 0, 0),
    )


def cast_to_at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def normalize_weights(values: Tensor, mask: Tensor) -> Tensor:
    """Scale each row to sum to 1 where `mask` is True. A row of zeros becomes uniform."""
    values = (values + 1e-15) * mask
    return values / values.sum(dim=-1, keepdim=True)


def compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax over the last axis where `mask` is True, in at least float32."""
    return cast_to_at_least_float32(scores).masked_fill(~mask, float("-inf")).softmax(dim=-1)


class AdditiveAttention(nn.Module):
    """A layer that computes the attention score g · tanh(W v + b) of each vector v."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.projection = nn.Linear(hidden_size, hidden_size)
        self.query = nn.Linear(hidden_size, 1, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Return the scores before the softmax, (...), for `vectors`, (..., hidden_size)."""
        return cast_to_at_least_float32(
            self.query(torch.tanh(self.projection(vectors))).squeeze(-1)
        )


def compute_weighted_sum(weights: Tensor, vectors: Tensor) -> Tensor:
    """Sum `vectors`, (documents, items, size), over items with `weights`, (documents, items)."""
    return torch.einsum("di,diw->dw", weights.to(vectors.dtype), vectors)


def compute_masked_mean(vectors: Tensor, mask: Tensor) -> Tensor:
    """Average `vectors`, (documents, items, size), over the items where `mask` is True."""
    return compute_weighted_sum(mask.to(vectors.dtype), vectors) / mask.sum(dim=1, keepdim=True)


class Pooler(nn.Module):
    """A layer that computes tanh(W h + b), like BERT's pooler of the first token."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size)

    def copy_pretrained_weights(self, pretrained: nn.Module) -> None:
        """Copy the weights of an encoder's pooler, if it has the same parameter names."""
        if pretrained.state_dict().keys() == self.state_dict().keys():
            self.load_state_dict(pretrained.state_dict())

    def forward(self, state: Tensor) -> Tensor:
        return torch.tanh(self.dense(state))


def build_output_layers(hidden_size: int, label_count: int, dropout: float) -> nn.Sequential:
    """Return a two-layer perceptron that maps a document vector to logits."""
    return nn.Sequential(
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden_size, label_count),
    )
