"""Tests of saliency against Captum, the cross-entropy gradient and ablation."""

import numpy as np
import pytest
import torch
from captum.attr import (
    FeatureAblation,
    InputXGradient,
    LayerGradientXActivation,
    LayerIntegratedGradients,
    Saliency,
)
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from raysuite.data.schema import TokenRole
from raysuite.explanations.attribution import (
    compute_embedding_gradients,
    compute_integrated_gradients,
    compute_log_odds,
)
from raysuite.models.heads import HEADS
from raysuite.models.kernels import Kernels
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.tiny_models import FAMILIES, create_untrained_classifier, save_tiny_encoder

EXAMPLES = to_example_table(generate_aspect_records(3))


def build_classifier_and_batch(directory, head):
    classifier, tokenizer = create_untrained_classifier(directory, head)
    batch = classifier.double().collate(
        [document.tokens for document in tokenizer(EXAMPLES)], "cpu"
    )
    return classifier, batch, classifier(batch).logits.argmax(dim=1)


def normalize_attributions(values, batch):
    values = values.abs() * batch.is_word
    return values / values.sum(dim=1, keepdim=True)


def build_captum_inputs(classifier, batch):
    """Return padded embeddings, as Captum requires, and a function from them to the logits."""
    embeddings = batch.packing.unpack(classifier.embed(batch)).detach().requires_grad_()
    return embeddings, lambda embeddings: classifier(batch, batch.packing.pack(embeddings)).logits


@pytest.mark.parametrize("head", HEADS)
def test_gradient_saliency_matches_captum_on_cross_entropy(encoder, head):
    classifier, batch, predicted = build_classifier_and_batch(encoder, head)
    embeddings, compute_logits = build_captum_inputs(classifier, batch)
    actual = compute_embedding_gradients(classifier, batch)

    def compute_loss(inputs):
        return cross_entropy(compute_logits(inputs), predicted, reduction="none")

    assert_close(actual.output.logits, classifier(batch).logits)
    product = InputXGradient(compute_loss).attribute(embeddings).sum(dim=-1)
    assert_close(
        actual.compute_saliency("gradient_x_input", batch), normalize_attributions(product, batch)
    )
    # A token that supports the prediction lowers the loss.
    assert_close(
        actual.compute_saliency("signed_gradient", batch),
        normalize_attributions(product.clamp(max=0), batch),
    )
    norm = Saliency(compute_loss).attribute(embeddings).norm(dim=-1)
    assert_close(
        actual.compute_saliency("gradient_norm", batch), normalize_attributions(norm, batch)
    )


@pytest.mark.parametrize("head", ["aen", "lcf"])
def test_saliency_sums_over_repeated_encoder_inputs_of_word(encoder, head):
    classifier, batch, predicted = build_classifier_and_batch(encoder, head)
    embeddings = []
    embedding_layer = classifier.encoder.get_input_embeddings()
    with embedding_layer.register_forward_hook(lambda _, ids, rows: embeddings.append(rows)):
        log_odds = compute_log_odds(classifier(batch).logits, predicted).sum()
    (gradient,) = torch.autograd.grad(log_odds, embeddings)
    attributions = batch.encoder_inputs.packing.unpack((gradient * embeddings[0]).sum(dim=-1)[0])
    # The encoder reads two sequences for the first example.
    sentence, second_sequence = attributions[0], attributions[len(predicted)]
    word_positions = batch.is_word[0].nonzero()[:, 0]
    if head == "aen":
        aspect_positions = (batch.roles[0] == TokenRole.ASPECT).nonzero()[:, 0]
        second_sequence = torch.zeros_like(sentence).index_put(
            (aspect_positions,), second_sequence[1 : 1 + len(aspect_positions)]
        )
    expected = (sentence[word_positions] + second_sequence[word_positions]).abs()
    actual = compute_embedding_gradients(classifier, batch).compute_saliency(
        "gradient_x_input", batch
    )[0, word_positions]
    assert_close(actual, expected / expected.sum())


@pytest.mark.parametrize("head", ["spc", "aan"])
def test_integrated_gradients_match_captum_at_embedding_layer(encoder, head):
    classifier, batch, predicted = build_classifier_and_batch(encoder, head)
    embedding_layer = classifier.encoder.get_input_embeddings()
    padding_id = classifier.collate.padding_id
    embedding_layer.weight.data[padding_id] = 0
    actual = compute_integrated_gradients(classifier, batch, predicted, step_count=32)
    saliency = compute_embedding_gradients(classifier, batch).compute_saliency(
        "gradient_x_input", batch
    )
    classifier.kernels = Kernels(packed=False)  # Captum needs one output row per document.

    def predict_log_odds(ids):
        return compute_log_odds(
            classifier(batch._replace(ids=batch.packing.pack(ids))).logits, predicted
        )

    ids = batch.packing.unpack(batch.ids)
    baseline_ids = ids.masked_fill(batch.is_word, padding_id)
    expected = LayerIntegratedGradients(predict_log_odds, embedding_layer).attribute(
        ids, baseline_ids, n_steps=32, internal_batch_size=len(baseline_ids)
    )
    assert_close(actual, expected.sum(dim=-1), atol=1e-6, rtol=1e-5)
    assert_close(
        actual.sum(dim=1), predict_log_odds(ids) - predict_log_odds(baseline_ids), atol=1e-3, rtol=0
    )
    product = LayerGradientXActivation(predict_log_odds, embedding_layer).attribute(ids).sum(dim=-1)
    assert_close(saliency, normalize_attributions(product, batch))


@pytest.mark.parametrize("family", FAMILIES)
def test_saliency_correlates_with_ablation_for_every_encoder_family(tmp_path, family):
    """The ablation scales the embeddings, which would have no effect before ModernBERT's norm."""
    classifier, batch, predicted = build_classifier_and_batch(
        save_tiny_encoder(tmp_path, family), "spc"
    )
    embeddings, compute_logits = build_captum_inputs(classifier, batch)

    def predict_log_odds(scales):
        return compute_log_odds(compute_logits(embeddings * scales[..., None]), predicted)

    saliency = (
        compute_embedding_gradients(classifier, batch)
        .compute_saliency("gradient_x_input", batch)
        .detach()
    )
    for scale, min_correlation in [(0.9, 0.95), (0.5, 0.6)]:
        effects = FeatureAblation(predict_log_odds).attribute(
            embeddings.new_ones(embeddings.shape[:2]), baselines=scale
        )
        assert effects[batch.is_word].abs().mean() > 1e-4
        pairs = [
            values[batch.is_word] for values in (saliency, normalize_attributions(effects, batch))
        ]
        assert np.corrcoef(*pairs)[0, 1] > min_correlation


def test_saliency_is_unchanged_when_softmax_saturates(encoder):
    classifier, batch, _ = build_classifier_and_batch(encoder, "spc")
    classifier.float().head.to_labels[-1].bias.data[0] += 10
    expected = compute_embedding_gradients(classifier, batch).compute_saliency(
        "gradient_x_input", batch
    )
    classifier.head.to_labels[-1].bias.data[0] += 1000
    assert_close(
        compute_embedding_gradients(classifier, batch).compute_saliency("gradient_x_input", batch),
        expected,
    )
