"""The relational graph attention (R-GAT) head for aspect classification."""

import torch
from torch import Tensor, nn

from raysuite.config.schema import ModelSettings
from raysuite.data.dependency_parsing import FIXED_TAGS
from raysuite.data.schema import NO_TAG
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import (
    Head,
    HeadOutput,
    Pooler,
    build_head_output,
    compute_masked_softmax,
    compute_weighted_sum,
)

_SCORER_HIDDEN_SIZE = 64
_MLP_HIDDEN_SIZE = 300


class RgatHead(Head):
    """A head that attends to each word according to its dependency relation to the aspect."""

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.tag_vectors = nn.Embedding(
            len(FIXED_TAGS) + len(settings.relations or []), hidden_size
        )
        self.scorers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(hidden_size, _SCORER_HIDDEN_SIZE),
                nn.ReLU(),
                nn.Linear(_SCORER_HIDDEN_SIZE, 1, bias=False),  # a softmax would cancel its bias
            )
            for _ in range(settings.relation_heads)
        )
        self.pretrained_pooler = Pooler(hidden_size)
        self.to_labels = nn.Sequential(
            nn.Dropout(settings.dropout),
            nn.Linear(2 * hidden_size, _MLP_HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_MLP_HIDDEN_SIZE, _MLP_HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_MLP_HIDDEN_SIZE, label_count),
        )

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Classify the states weighted by dependency tag, together with the pooled first token."""
        # A score depends on the tag alone, so each tag is scored once and not once per word.
        tag_ids = torch.arange(self.tag_vectors.num_embeddings, device=states.device)
        tag_vectors, padded_states = self.tag_vectors(tag_ids), batch.packing.unpack(states)
        tag_scores = torch.cat([scorer(tag_vectors) for scorer in self.scorers], dim=1)
        is_tagged = batch.tags != NO_TAG
        is_tagged[:, 0] |= ~is_tagged.any(dim=1)  # every word may have been deleted
        scores = tag_scores[batch.tags.clamp_min(0)].transpose(1, 2)
        weights = compute_masked_softmax(scores, is_tagged[:, None]).mean(dim=1)
        features = [
            compute_weighted_sum(weights, padded_states),
            self.pretrained_pooler(padded_states[:, 0]),
        ]
        return build_head_output(self.to_labels(torch.cat(features, dim=-1)), weights, batch)
