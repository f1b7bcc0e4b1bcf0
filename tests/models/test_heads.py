"""The heads, compared with hand-computed values."""

from math import atanh, log, sqrt

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from raysuite.config.schema import ModelSettings
from raysuite.data.schema import NO_WORD, TokenizedDocument
from raysuite.models.batch import Collator
from raysuite.models.heads.aan import AanHead, compute_diversity_penalty
from raysuite.models.heads.cnn import CnnHead
from raysuite.models.heads.san import SanHead

# Two words, and a third token that must get no weight however large it is.
STATES = torch.tensor([[1.0, 0.0], [0.0, 1.0], [50.0, 50.0]])
DOCUMENT = TokenizedDocument(np.arange(3), np.array([0, 1, NO_WORD]))
collate = Collator(padding_id=0, views=("all",), max_length=8)
BATCH = collate([DOCUMENT], "cpu")


def set_layer_parameters(layer, weight, bias=None):
    layer.weight.data = torch.tensor(weight)
    if bias is not None:
        layer.bias.data = torch.tensor(bias)


def set_output_layer_parameters(head):
    """For a document (x, y): hidden = relu(x, y - 0.6), logits = (2·hidden₁, hidden₂ + 1)."""
    set_layer_parameters(head.to_labels[0], [[1.0, 0.0], [0.0, 1.0]], [0.0, -0.6])
    set_layer_parameters(head.to_labels[3], [[2.0, 0.0], [0.0, 1.0]], [0.0, 1.0])


@pytest.fixture
def aan_head():
    head = AanHead(2, 2, ModelSettings(concepts=2, concept_dropout=0.5, dropout=0))
    # Concept 1 scores the words (ln 3, 0), giving (3/4, 1/4); concept 2 gives (1/2, 1/2).
    set_layer_parameters(head.concept_vectors, [[log(3), 0.0], [0.0, 0.0]])
    # tanh makes 1/2 of the first concept and 0 of the second; their scores are (ln 4, 0).
    slope = 4 * atanh(0.5)
    set_layer_parameters(head.aggregation.projection, [[slope, 0.0], [0.0, 0.0]], [-slope / 2, 0.0])
    set_layer_parameters(head.aggregation.query, [[2 * log(4), 0.0]])
    set_output_layer_parameters(head)
    return head.eval()


def test_aan_head_matches_hand_computed_values(aan_head):
    output = aan_head(STATES, BATCH)
    assert_close(output.concept_token_weights, torch.tensor([[[0.75, 0.25, 0], [0.5, 0.5, 0]]]))
    assert_close(output.concept_weights, torch.tensor([[0.8, 0.2]]))
    # Eq. 3: 0.8·0.75 + 0.2·0.5 = 0.7, and the document vector is (0.7, 0.3).
    assert_close(output.token_weights, torch.tensor([[0.7, 0.3, 0.0]]))
    assert_close(output.logits, torch.tensor([[1.4, 1.0]]))
    # Eq. 2: AᵀA − I = ((−3/8, 1/2), (1/2, −1/2)).
    assert_close(output.penalty, torch.tensor([sqrt(9 / 64 + 3 / 4) / 2]))


def test_concept_dropout_changes_logits_in_training(aan_head):
    torch.manual_seed(0)
    output = aan_head.train()(STATES.repeat(200, 1), collate([DOCUMENT] * 200, "cpu"))
    # Kept concepts count double: none, the second, the first, or both.
    assert {round(value, 4) for value in output.logits[:, 0].tolist()} == {0, 0.4, 2.4, 2.8}


def test_diversity_penalty_is_per_document_with_finite_gradient():
    weights = torch.tensor([[[1.0, 0], [0, 1]], [[1, 0], [1, 0]]], requires_grad=True)
    penalty = compute_diversity_penalty(weights)
    assert_close(penalty, torch.tensor([0, sqrt(2) / 2]))
    penalty.sum().backward()
    assert weights.grad.isfinite().all()


def test_san_head_matches_hand_computed_values():
    head = SanHead(2, 2, ModelSettings()).eval()
    set_layer_parameters(head.attention.projection, [[0.0, atanh(0.5)], [0.0, 0.0]], [0.0, 0.0])
    set_layer_parameters(head.attention.query, [[2 * log(4), 0.0]])
    set_output_layer_parameters(head)
    output = head(STATES, BATCH)
    assert_close(output.token_weights, torch.tensor([[0.2, 0.8, 0.0]]))
    assert_close(output.logits, torch.tensor([[0.4, 1.2]]))
    assert output.penalty.tolist() == [0]
    assert output.concept_weights.shape == (1, 0)


def test_cnn_head_matches_hand_computed_values():
    """One filter finds (1, 0) and then (0, 1); the next would be largest on padding."""
    head = CnnHead(2, 2, ModelSettings()).eval().requires_grad_(False)
    for parameter in head.parameters():
        parameter.zero_()
    head.filters[0].weight[0] = torch.tensor([[0.0, 2, 0], [0, 0, 1]])
    head.filters[1].weight[0], head.filters[1].bias[0] = -1, 1.5
    head.to_labels[1].weight[[0, 1], [0, 100]] = 1
    documents = [TokenizedDocument(np.arange(length), np.arange(length)) for length in (4, 8)]
    states = torch.tensor([[0.0, 1], [0, 1], [1, 0], [0, 1], *[[1, 1]] * 8])
    output = head(states, collate(documents, "cpu"))
    assert_close(output.logits[0], torch.tensor([3, 0.5]))
    # The last three tokens split the activation 3, and the first gets a quarter of the 0.5.
    assert_close(output.token_weights[0, :4], torch.tensor([1 / 8, 1, 1, 1]) / (3 + 1 / 8))
