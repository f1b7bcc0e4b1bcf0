"""Label error scores from the model's probabilities, Naive Bayes and the class priors.

docs/methods.md#the-review-queue gives the formula. Probabilities are (documents, labels).
"""

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, logit, logsumexp, ndtri

from raysuite.explanations.associations import UNKNOWN_LABEL_ID

_SMOOTHING = 0.5
_NAIVE_BAYES_WEIGHT = 0.5
_CALIBRATION_DOCUMENT_COUNT = 2000
_MIN_PRIOR = 1e-6
# A model that memorized its training rows has a mean confidence near 1 on them.
_MAX_CONFIDENCE_THRESHOLD = 0.9

# The prior offsets fade out between these estimates of a rare label's mislabeled fraction.
_OFFSET_DECAY_FRACTIONS = (0.1, 0.2)
_CANDIDATE_FRACTIONS = np.linspace(0, _OFFSET_DECAY_FRACTIONS[1], 11)
_RARE_LABEL_QUANTILE = 0.05
_SEPARATIONS = np.linspace(0, 5, 21)[:, None]  # in standard deviations
_MAX_NOISE_FRACTION = 0.9
_MAX_ROWS_PER_LABEL = 300


class LeaveOneOutNaiveBayes:
    """Naive Bayes on all words of a document, which can leave that document out of its counts."""

    def __init__(self, term_matrix: csr_array, label_ids: np.ndarray, label_count: int) -> None:
        """`term_matrix` is binary (documents, words), with the documents in random order.

        `label_ids` is (documents,) and may contain `UNKNOWN_LABEL_ID`.
        """
        labeled_rows = np.flatnonzero(label_ids != UNKNOWN_LABEL_ID)
        label_indicators = np.ones(len(labeled_rows)), (label_ids[labeled_rows], labeled_rows)
        self._word_counts = csr_array(
            csr_array(label_indicators, (label_count, len(label_ids))) @ term_matrix
        )
        # A product has unsorted indices, with which each lookup would scan the whole vocabulary.
        self._word_counts.sum_duplicates()
        document_counts = np.bincount(label_ids[labeled_rows], minlength=label_count)
        self.log_priors = np.log((document_counts + 1) / (len(labeled_rows) + label_count))

        calibration_rows = labeled_rows[:_CALIBRATION_DOCUMENT_COUNT]
        scores = self._compute_scores(term_matrix[calibration_rows], label_ids[calibration_rows])
        self._mean_scores = scores.mean(axis=0)
        self._scale, self._biases = self._fit_calibration(
            scores - self._mean_scores, label_ids[calibration_rows]
        )

    def compute_evidence(self, term_matrix: csr_array, counted_label_ids: np.ndarray) -> np.ndarray:
        """Return log(posterior / prior), (documents, labels), which is 0 for uninformative words.

        Each document is left out of the counts of its label in `counted_label_ids`, unless that is
        `UNKNOWN_LABEL_ID`.
        """
        scores = self._compute_scores(term_matrix, counted_label_ids) - self._mean_scores
        logits = self._scale * scores + self._biases + self.log_priors
        return log_softmax(logits, axis=1) - self.log_priors

    def _compute_scores(self, term_matrix: csr_array, counted_label_ids: np.ndarray) -> np.ndarray:
        """Return leave-one-out log likelihoods, centered and divided by sqrt(document length)."""
        lengths, counts = term_matrix.sum(axis=1)[:, None], self._word_counts
        is_counted = counted_label_ids[:, None] == np.arange(counts.shape[0])
        scores = (term_matrix @ (counts / _SMOOTHING).log1p().T).toarray()
        document_ids, word_ids = term_matrix.nonzero()
        is_left_out = counted_label_ids[document_ids] != UNKNOWN_LABEL_ID
        document_ids, word_ids = document_ids[is_left_out], word_ids[is_left_out]
        if len(document_ids):
            word_counts = counts[counted_label_ids[document_ids], word_ids] + _SMOOTHING
            np.add.at(
                scores, (document_ids, counted_label_ids[document_ids]), np.log1p(-1 / word_counts)
            )
        totals = counts.sum(axis=1) - is_counted * lengths + _SMOOTHING * max(counts.shape[1], 1)
        scores -= lengths * np.log(totals)
        return (scores - scores.mean(axis=1, keepdims=True)) / np.sqrt(lengths + 1)

    def _fit_calibration(
        self, scores: np.ndarray, label_ids: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Fit and return one scale and a bias per label, which calibrate `scores`.

        Dependent words make Naive Bayes overconfident, and smoothing distorts its rare labels.
        """
        targets = label_ids[:, None] == np.arange(scores.shape[1])

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the negative log likelihood with an L2 bias penalty, and its gradient."""
            scale, biases = parameters[0], parameters[1:]
            log_probabilities = log_softmax(scale * scores + biases + self.log_priors, axis=1)
            errors = np.exp(log_probabilities) - targets
            gradient = np.append((errors * scores).sum(), errors.sum(axis=0) + biases)
            return biases @ biases / 2 - log_probabilities[targets].sum(), gradient

        bounds = [(0, 10), *[(None, None)] * scores.shape[1]]
        parameters = minimize(compute_loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
        return parameters[0], parameters[1:]


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithm of `probabilities`, clipped so that zeros stay finite."""
    return np.log(probabilities.clip(min=np.finfo(float).tiny))


def combine_evidence(probabilities: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Return the model's log probabilities, updated by the weighted Naive Bayes `evidence`."""
    return log_softmax(
        compute_log_probabilities(probabilities) + _NAIVE_BAYES_WEIGHT * evidence, axis=1
    )


def compute_error_log_odds(log_probabilities: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
    """Return log((1 - p) / p) for the probability p of each document's label."""
    is_label = label_ids[:, None] == np.arange(log_probabilities.shape[1])
    other_log_probabilities = logsumexp(np.where(is_label, -np.inf, log_probabilities), axis=1)
    return other_log_probabilities - log_probabilities[is_label]


def compute_prior_offsets(probabilities: np.ndarray) -> np.ndarray:
    """Return each label's prior log odds minus the most frequent label's, so at most 0.

    Added to the log odds against a label, they remove the part that only reflects its rarity.
    """
    log_odds = logit(probabilities.mean(axis=0).clip(_MIN_PRIOR, 1 - _MIN_PRIOR))
    return log_odds - log_odds.max()


def compute_confidence_thresholds(probabilities: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
    """Return each label's mean probability on the documents that have this label.

    The result is capped at `_MAX_CONFIDENCE_THRESHOLD`, which a label without documents also gets.
    """
    labeled_rows = np.flatnonzero(label_ids != UNKNOWN_LABEL_ID)
    label_count = probabilities.shape[1]
    probability_sums = np.bincount(
        label_ids[labeled_rows], probabilities[labeled_rows, label_ids[labeled_rows]], label_count
    )
    row_counts = np.bincount(label_ids[labeled_rows], minlength=label_count)
    means = np.where(row_counts > 0, probability_sums / np.maximum(row_counts, 1), 1)
    return means.clip(max=_MAX_CONFIDENCE_THRESHOLD)


def estimate_offset_weight(
    log_probabilities: np.ndarray, labels: np.ndarray, trained_fraction: float = 0.0
) -> float:
    """Return the weight of the prior offsets: 1 without random label noise, 0 with much of it.

    Labels that are assigned at random land mostly in the rare classes, whose rarity is then real
    evidence of an error. Such rows score like the other classes' rows, while a hard class only
    scores closer to them. So each label's scores, as normal quantiles among the other rows', are
    fitted by a mixture of N(0, 1) and N(separation, 1), with one noise rate for all labels.

    `trained_fraction` of the rows were in the training data. The model partly fitted their wrong
    labels, which hides about half of the noise.
    """
    is_labeled = labels != UNKNOWN_LABEL_ID
    labels = labels[is_labeled]
    label_ids, row_counts = np.unique(labels, return_counts=True)
    # For a label with most of the rows, the others are too few and too noisy as a reference.
    is_minority = 2 * row_counts <= len(labels)
    label_ids, row_counts = label_ids[is_minority], row_counts[is_minority]
    if not len(label_ids):
        return 1.0
    # A quantile over rows, so that a stray label with a few rows does not set the scale.
    rare_count = np.quantile(row_counts.repeat(row_counts), _RARE_LABEL_QUANTILE, method="lower")
    noise_rates = _CANDIDATE_FRACTIONS * rare_count / (len(labels) - rare_count)
    log_likelihoods = np.zeros(len(noise_rates))
    for label_id, row_count in zip(label_ids, row_counts, strict=True):
        all_scores = log_probabilities[is_labeled, label_id]
        scores = all_scores[labels == label_id][:_MAX_ROWS_PER_LABEL]
        reference_scores = np.sort(all_scores[labels != label_id])
        quantiles = ndtri(
            (reference_scores.searchsorted(scores) + 0.5) / (len(reference_scores) + 1)
        )
        density_ratios = np.exp(_SEPARATIONS * quantiles - _SEPARATIONS**2 / 2)
        fractions = (noise_rates * len(reference_scores) / row_count).clip(max=_MAX_NOISE_FRACTION)
        fractions = fractions[:, None, None]
        mixtures = fractions + (1 - fractions) * density_ratios  # (rates, separations, rows)
        log_likelihoods += np.log(mixtures).sum(axis=2).max(axis=1)
    mislabeled_fraction = _CANDIDATE_FRACTIONS[log_likelihoods.argmax()] * (1 + trained_fraction)
    return float(np.interp(mislabeled_fraction, _OFFSET_DECAY_FRACTIONS, (1, 0)))
