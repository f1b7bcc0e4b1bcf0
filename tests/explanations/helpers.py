"""Builders of small term indexes and probability arrays."""

import numpy as np

from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import TokenizedDocument, WordAlignedDocument
from raysuite.explanations.associations import IndependentCounts, LabelAssociations, TermIndex

NEUTRAL_WORDS = [f"w{index}" for index in range(300)]
WORDS = ["good", "bad", "rare", "ignored", "new", "york", *NEUTRAL_WORDS]


def build_term_index(texts):
    documents = [
        WordAlignedDocument(
            TokenizedDocument(
                np.array([WORDS.index(word) for word in words]), np.arange(len(words))
            ),
            words,
            np.zeros((len(words), 2)),
            None,
            is_truncated=False,
        )
        for words in texts
    ]
    return TermIndex(
        WordOccurrences.from_words(documents), [document.tokens for document in documents]
    )


def build_binary_probabilities(*first_label_probabilities):
    return np.array([[p, 1 - p] for p in first_label_probabilities])


def build_associations(term_index, label_ids, label_count):
    """Count each document as one observation."""
    counts = IndependentCounts(term_index, label_ids, label_count, np.arange(len(label_ids)))
    return LabelAssociations.from_counts(term_index, counts)
