"""Finds a term's substitutes: the terms that occur in the same contexts in a corpus.

A context is the pair of the word before and the word after an occurrence. A model that ignores
"Tuesday" can still tell it from "Monday", so shortcut tests and repairs need the substitutes too.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from raysuite.data.text import is_punctuation
from raysuite.explanations.associations import MIN_SUPPORT, TermIndex

DOCUMENT_BOUNDARY = ""  # the context word before a document's first word and after its last
_MIN_CONTEXT_OVERLAP = 0.3
_MAX_SUBSTITUTES = 8


class SubstitutionGroup(NamedTuple):
    """A term followed by its substitutes, and the contexts in which they are interchangeable."""

    terms: list[str]
    token_ids: list[np.ndarray]  # for each of `terms`
    contexts: set[tuple[str, str]]  # (previous word, next word)


class ContextIndex:
    """The distribution of contexts of each term in a `TermIndex`."""

    def __init__(self, term_index: TermIndex) -> None:
        self._term_index = term_index
        word_ids, boundary_id = term_index.occurrences.word_ids, term_index.word_count
        is_first = np.diff(term_index.occurrences.document_indices, prepend=-1) != 0
        is_last = np.roll(is_first, -1)
        previous_ids = np.where(is_first, boundary_id, np.roll(word_ids, 1))
        next_ids = np.where(is_last, boundary_id, np.roll(word_ids, -1))
        bigram_starts = np.flatnonzero(~is_last)
        term_ids = np.append(word_ids, term_index.bigram_ids)
        keys = np.append(previous_ids, previous_ids[bigram_starts]) * (boundary_id + 1) + np.append(
            next_ids, next_ids[bigram_starts + 1]
        )
        # A few occurrences can share a common context, such as "the … of", by chance.
        is_frequent = term_index.document_frequencies[term_ids] >= MIN_SUPPORT
        term_ids = term_ids[is_frequent]
        self._context_keys, context_ids = np.unique(keys[is_frequent], return_inverse=True)
        self._fractions = csr_array(
            (1 / np.bincount(term_ids)[term_ids], (term_ids, context_ids)),
            (len(term_index.document_frequencies), len(self._context_keys)),
        )
        self._fractions_by_context = self._fractions.tocsc()

    def find_substitutes(self, term_id: int) -> list[int]:
        """Return the ids of the terms whose contexts overlap most with those of `term_id`.

        The overlap is the sum, over all contexts, of the smaller of the two terms' fractions of
        occurrences in that context. A word's substitutes are words, and a bigram's may be either.
        """
        term_index, fractions = self._term_index, self._fractions[[term_id]]
        cells = self._fractions_by_context[:, fractions.indices].tocoo()
        overlaps = np.bincount(cells.row, np.minimum(cells.data, fractions.data[cells.col]))
        if term_id < term_index.word_count:
            overlaps = overlaps[: term_index.word_count]
        similar_ids = np.flatnonzero(overlaps >= _MIN_CONTEXT_OVERLAP)
        term_words = set(term_index.get_term_text(term_id).split(" "))
        substitute_ids: list[int] = []
        for similar_id in similar_ids[np.argsort(-overlaps[similar_ids], kind="stable")].tolist():
            words = term_index.get_term_text(similar_id).split(" ")
            if not term_words.issubset(words) and not any(map(is_punctuation, words)):
                substitute_ids.append(similar_id)
            if len(substitute_ids) == _MAX_SUBSTITUTES:
                break
        return substitute_ids

    def build_substitution_group(self, term_id: int) -> SubstitutionGroup | None:
        """Return the term with its substitutes and shared contexts, or None without substitutes."""
        if not (substitute_ids := self.find_substitutes(term_id)):
            return None
        term_index, term_ids = self._term_index, [term_id, *substitute_ids]
        context_ids = np.intersect1d(
            self._fractions[[term_id]].indices, self._fractions[substitute_ids].indices
        )
        words = [*term_index.vocabulary.to_pylist(), DOCUMENT_BOUNDARY]
        word_id_pairs = (divmod(key, len(words)) for key in self._context_keys[context_ids])
        return SubstitutionGroup(
            list(map(term_index.get_term_text, term_ids)),
            list(map(term_index.find_common_tokenization, term_ids)),
            {(words[previous_id], words[next_id]) for previous_id, next_id in word_id_pairs},
        )
