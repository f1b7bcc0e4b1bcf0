"""BERT-SPC: a linear layer on the pooled pair of sentence and aspect."""

from torch import Tensor, nn

from raysuite.config.schema import ModelSettings
from raysuite.models.batch import Batch
from raysuite.models.heads.layers import Head, HeadOutput, Pooler, build_head_output


class SpcHead(Head):
    """A head that classifies the first token's pooled state. Its token weights are uniform."""

    use_first_token_only = True

    def __init__(self, hidden_size: int, label_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.pretrained_pooler = Pooler(hidden_size)
        self.to_labels = nn.Sequential(
            nn.Dropout(settings.dropout), nn.Linear(hidden_size, label_count)
        )

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        """Classify the pretrained pooler's output, and report uniform word weights."""
        logits = self.to_labels(self.pretrained_pooler(states))
        return build_head_output(logits, batch.is_word.float(), batch)
