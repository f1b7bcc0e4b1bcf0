"""The abstraction-aggregation head: attention over tokens per concept, then over concepts."""

import torch
from torch import Tensor, nn

from raysuite.config.schema import ModelSettings
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import (
    AdditiveAttention,
    Head,
    HeadOutput,
    build_output_layers,
    compute_masked_softmax,
    compute_weighted_sum,
    normalize_weights,
)


def compute_diversity_penalty(concept_token_weights: Tensor) -> Tensor:
    """Return ‖A Aᵀ − I‖ / concepts (Eq. 2 of the AAN paper), which penalizes concept overlap.

    A is `concept_token_weights`, (documents, concepts, tokens). The result is (documents,).
    """
    concept_count = concept_token_weights.shape[1]
    overlap = concept_token_weights @ concept_token_weights.transpose(1, 2)
    identity = torch.eye(concept_count, dtype=overlap.dtype, device=overlap.device)
    return torch.linalg.matrix_norm(overlap - identity) / concept_count


class AanHead(Head):
    """The abstraction-aggregation network (AAN) head."""

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.concept_vectors = nn.Linear(hidden_size, settings.concepts, bias=False)
        self.aggregation = AdditiveAttention(hidden_size)
        self.concept_dropout = nn.Dropout(settings.concept_dropout)
        self.to_labels = build_output_layers(hidden_size, label_count, settings.dropout)

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Attend to the words once per concept, and classify the concepts' weighted sum."""
        scores = batch.packing.unpack(self.concept_vectors(states)).mT
        abstraction = compute_masked_softmax(scores, batch.is_word[:, None])
        concepts = abstraction.to(states.dtype) @ batch.packing.unpack(states)
        aggregation = self.aggregation(concepts).softmax(dim=-1)
        document_vectors = compute_weighted_sum(self.concept_dropout(aggregation), concepts)
        return HeadOutput(
            logits=self.to_labels(document_vectors),
            token_weights=compute_weighted_sum(aggregation, abstraction),  # Eq. 3
            penalty=compute_diversity_penalty(abstraction),
            concept_token_weights=abstraction,
            concept_weights=aggregation,
            concepts=concepts,
        )

    def predict_with_masked_concepts(self, output: HeadOutput) -> Tensor:
        if (concept_count := output.concepts.shape[1]) == 1:
            return super().predict_with_masked_concepts(output)
        off_diagonal_mask = ~torch.eye(concept_count, dtype=torch.bool, device=output.logits.device)
        weights = normalize_weights(output.concept_weights[:, None], off_diagonal_mask)
        weights = weights.to(output.concepts.dtype)
        document_vectors = torch.stack([weights @ output.concepts, output.concepts], dim=1)
        return self.to_labels(document_vectors).argmax(dim=-1)
