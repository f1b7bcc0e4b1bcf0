"""Example inputs, and scorers of untrained models."""

import numpy as np
import torch

from raysuite.config.schema import AuditSettings, ScoreSettings, Settings
from raysuite.data.synthetic import generate_reviews
from raysuite.models.saved_model import SavedModel
from raysuite.models.weights import save_trained_weights
from raysuite.scoring.scorer import Scorer
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.tiny_models import (
    create_tiny_settings,
    create_untrained_classifier,
    save_tiny_encoder,
)

TEXTS = [*generate_reviews(20)["text"].to_pylist(), "Hi", "long " * 200, "😀  <br>\n\nok"]
ASPECT_EXAMPLES = to_example_table(generate_aspect_records(8))
ATTENTION = AuditSettings(method="attention")


def build_untrained_scorer(directory, family="bert", head="aan", audit=ATTENTION, **score_settings):
    classifier, _ = create_untrained_classifier(save_tiny_encoder(directory, family), head)
    for parameter in classifier.head.parameters():
        torch.nn.init.normal_(parameter, std=1.5 / parameter.shape[-1] ** 0.5)
    save_trained_weights(classifier, directory, should_save_encoder=False)
    model = SavedModel(directory, ["a", "b", "c"], create_tiny_settings(head), audit, {})
    settings = Settings(audit=audit, score=ScoreSettings(batch_tokens=100_000, **score_settings))
    return Scorer(model, settings, use_gpu=False)


def tokenize_table(scorer, table):
    return [document.tokens for document in scorer.tokenizer(table)]


def calibrate_output_bias(scorer, table):
    """Center the logits on `table`, so that the untrained model predicts several labels."""
    means = np.log(scorer.predict_probabilities(tokenize_table(scorer, table))).mean(axis=0)
    *_, output_layer = scorer._classifier.head.to_labels.modules()
    output_layer.bias.data -= torch.tensor(means)
