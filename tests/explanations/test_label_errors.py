"""Tests of label error scores on simulated models with known label noise."""

import numpy as np
import pytest
from pytest import approx
from scipy.sparse import csr_array
from scipy.special import log_softmax
from sklearn.metrics import average_precision_score
from sklearn.naive_bayes import MultinomialNB

from raysuite.explanations import label_errors
from raysuite.explanations.associations import UNKNOWN_LABEL_ID


def generate_model_outputs(priors, separation, flipped_fraction):
    """Return a calibrated model's probabilities, the given labels and the mask of flipped ones."""
    rng, label_count, row_count = np.random.default_rng(0), len(priors), 4000
    true_labels = rng.choice(label_count, row_count, p=priors)
    features = (
        rng.normal(size=(row_count, label_count)) + separation * np.eye(label_count)[true_labels]
    )
    probabilities = np.exp(log_softmax(separation * features + np.log(priors), axis=1))
    is_flipped = rng.random(row_count) < flipped_fraction
    labels = (true_labels + is_flipped * rng.integers(1, label_count, row_count)) % label_count
    return probabilities, labels, is_flipped


def compute_label_error_scores(probabilities, labels):
    log_probabilities = label_errors.compute_log_probabilities(probabilities)
    weight = label_errors.estimate_offset_weight(log_probabilities, labels)
    offsets = label_errors.compute_prior_offsets(probabilities)[labels]
    return label_errors.compute_error_log_odds(log_probabilities, labels) + weight * offsets


@pytest.mark.parametrize("priors", [[0.99, 0.01], [0.95, 0.05], [0.75, 0.13, 0.12]])
def test_label_error_scores_do_not_rank_correct_rare_labels_first(priors):
    probabilities, labels, _ = generate_model_outputs(priors, 1.0, flipped_fraction=0)
    self_confidence = probabilities[np.arange(len(labels)), labels]
    assert np.all(labels[np.argsort(self_confidence)[:20]] > 0)
    top_indices = np.argsort(-compute_label_error_scores(probabilities, labels))[:100]
    assert np.mean(labels[top_indices] > 0) < 2 * sum(priors[1:]) + 0.05


def test_label_error_scores_detect_random_flips_into_rare_class():
    probabilities, labels, is_flipped = generate_model_outputs(
        [0.95, 0.05], 1.5, flipped_fraction=0.05
    )
    self_confidence = probabilities[np.arange(len(labels)), labels]
    actual = average_precision_score(is_flipped, compute_label_error_scores(probabilities, labels))
    assert actual >= average_precision_score(is_flipped, -self_confidence) > 0.7


def test_offset_weight_is_zero_when_model_partly_fitted_label_noise():
    probabilities, labels, _ = generate_model_outputs([0.95, 0.05], 1.0, flipped_fraction=0.05)
    log_probabilities = (
        label_errors.compute_log_probabilities(probabilities) + 0.4 * np.eye(2)[labels]
    )
    log_probabilities = log_softmax(log_probabilities, axis=1)
    assert label_errors.estimate_offset_weight(log_probabilities, labels, trained_fraction=1) == 0


def test_leave_one_out_naive_bayes_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40)
    matrix = (rng.random((40, 15)) < 0.15 + 0.5 * (np.arange(15) % 3 == labels[:, None])) * 1.0
    labels[5] = UNKNOWN_LABEL_ID
    actual = label_errors.LeaveOneOutNaiveBayes(csr_array(matrix), labels, 3)._compute_scores(
        csr_array(matrix), labels
    )
    for row in range(8):
        is_training_row = (np.arange(40) != row) & (labels != UNKNOWN_LABEL_ID)
        reference = MultinomialNB(alpha=0.5, fit_prior=False).fit(
            matrix[is_training_row], labels[is_training_row]
        )
        log_scores = reference.predict_log_proba(matrix[[row]])[0]
        assert actual[row] == approx(
            (log_scores - log_scores.mean()) / np.sqrt(matrix[row].sum() + 1)
        )


def test_naive_bayes_evidence_is_near_zero_for_uninformative_words():
    rng = np.random.default_rng(0)
    labels, terms = (rng.random(2000) < 0.03) * 1, csr_array((rng.random((2000, 300)) < 0.05) * 1.0)
    evidence = label_errors.LeaveOneOutNaiveBayes(terms, labels, 2).compute_evidence(terms, labels)
    assert np.abs(evidence).mean(axis=0).max() < 0.2
