"""The changes that a repair makes to the training rows. docs/shortcuts.md#repair describes them."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from raysuite.data.corpus import Corpus, filter_usable_rows
from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import TokenizedDocument, WordAlignedDocument
from raysuite.data.tokenization import CHARACTERS_PER_TOKEN, WordTokenizer
from raysuite.explanations.associations import TermIndex
from raysuite.explanations.faithfulness import select_sample_indices
from raysuite.explanations.substitutes import DOCUMENT_BOUNDARY, ContextIndex, SubstitutionGroup

_INSERTION_PROBABILITY = 0.5
_WORDS_PER_INSERTION = 10
_MAX_INSERTION_COUNT = 4
_GAP_PROBABILITY = 0.1
_LISTED_TERM_PROBABILITY = 0.5
_MAX_SAMPLE_CHARACTERS = 6_000_000


def find_substitution_groups(
    words: Sequence[str], corpus: Corpus, tokenizer: WordTokenizer
) -> list[SubstitutionGroup]:
    """Return a group for each of `words` that has substitutes in a sample of `corpus`."""
    read_length = math.ceil(tokenizer.max_tokens * CHARACTERS_PER_TOKEN)
    fraction = _MAX_SAMPLE_CHARACTERS / corpus.stats.count_characters(read_length)
    documents = []
    for examples in map(filter_usable_rows, corpus.iter_examples()):
        row_indices = select_sample_indices(examples["row"].to_numpy(), fraction)
        documents += tokenizer(examples.take(row_indices))
    term_index = TermIndex(
        WordOccurrences.from_words(documents), [document.tokens for document in documents]
    )
    context_index = ContextIndex(term_index)
    return [
        group
        for term_id in map(term_index.find_term_id, words)
        if term_id is not None and (group := context_index.build_substitution_group(term_id))
    ]


class RepairTransform:
    """Replaces, removes, inserts or marks the words to unlearn, according to `repair.method`."""

    def __init__(
        self,
        words: Sequence[str],
        method: str,
        seed: int,
        tokenizer: WordTokenizer,
        substitution_groups: Sequence[SubstitutionGroup] = (),
    ) -> None:
        self._terms, self._term_set, self._method = list(words), set(words), method
        self._seed, self._tokenizer = seed, tokenizer
        self._group_by_listed_term = {group.terms[0]: group for group in substitution_groups}
        self._groups_by_member: dict[str, list[SubstitutionGroup]] = {}
        for group in substitution_groups:
            for term in group.terms:
                self._groups_by_member.setdefault(term, []).append(group)

    def __call__(
        self, row_index: int, document: WordAlignedDocument
    ) -> tuple[TokenizedDocument, np.ndarray | None]:
        """Return the transformed tokens, and the word indices for the second-order loss or None."""
        tokens = document.tokens
        listed_indices = np.setdiff1d(
            np.array(
                [
                    word_index
                    for term, positions in _iter_terms(document.words)
                    if term in self._term_set
                    for word_index in positions
                ],
                np.int32,
            ),
            tokens.get_aspect_word_indices(),
        )
        if self._method == "penalty":
            return tokens, listed_indices
        substitution_rng = np.random.default_rng([self._seed, row_index, 1])
        tokens, replaced_indices = self._resample_group_terms(document, substitution_rng)
        # The other natural occurrences are removed, because they would still predict the label.
        tokens = tokens.remove_words(np.setdiff1d(listed_indices, replaced_indices))
        rng = np.random.default_rng([self._seed, row_index])
        if self._method != "removal" and rng.random() < _INSERTION_PROBABILITY:
            insertion_count = min(
                math.ceil(len(self._terms) / _WORDS_PER_INSERTION), _MAX_INSERTION_COUNT
            )
            for term_index in rng.choice(len(self._terms), insertion_count, replace=False):
                token_ids = self._token_ids_by_term_and_case[term_index][rng.integers(2)]
                # If only the listed word were inserted, it would differ from its substitutes.
                if group := self._group_by_listed_term.get(self._terms[term_index]):
                    token_ids = _draw_token_ids(group, substitution_rng)
                tokens = tokens.insert_word(token_ids, rng.random(), self._tokenizer.max_tokens)
        if document.opinions is None:
            return tokens, None
        return tokens, np.setdiff1d(document.opinions, [*listed_indices, *replaced_indices])

    def _resample_group_terms(
        self, document: WordAlignedDocument, rng: np.random.Generator
    ) -> tuple[TokenizedDocument, list[int]]:
        """Replace each group's terms, in its contexts, by a random one of them or by nothing.

        Neither the term nor a gap in that context then predicts the label. Returns the tokens and
        the indices of the replaced words.
        """
        tokens, replaced_indices = document.tokens, list[int]()
        padded_words = [DOCUMENT_BOUNDARY, *document.words, DOCUMENT_BOUNDARY]
        for term, positions in _iter_terms(document.words):
            for group in self._groups_by_member.get(term, ()):
                context = padded_words[positions.start], padded_words[positions.stop + 1]
                if context in group.contexts and set(positions).isdisjoint(replaced_indices):
                    is_gap = rng.random() < _GAP_PROBABILITY
                    token_ids = np.empty(0, np.int32) if is_gap else _draw_token_ids(group, rng)
                    tokens = tokens.replace_words(
                        np.array(positions), token_ids, self._tokenizer.max_tokens
                    )
                    replaced_indices += positions
        return tokens, replaced_indices

    @cached_property
    def _token_ids_by_term_and_case(self) -> list[list[np.ndarray]]:
        """Each term's token ids in lower case and capitalized, which differ in a cased encoder."""
        return [
            [
                self._tokenizer.encode_phrase(variant)
                for variant in (term, " ".join(map(str.capitalize, term.split(" "))))
            ]
            for term in self._terms
        ]


def _draw_token_ids(group: SubstitutionGroup, rng: np.random.Generator) -> np.ndarray:
    """Return a random term's token ids, most often the listed term's, which has most to unlearn."""
    is_listed = rng.random() < _LISTED_TERM_PROBABILITY
    return group.token_ids[0 if is_listed else rng.integers(1, len(group.terms))]


def _iter_terms(words: list[str]) -> Iterator[tuple[str, range]]:
    """Yield each bigram and then each word of `words`, with its word indices."""
    for length in (2, 1):
        for start in range(len(words) - length + 1):
            yield " ".join(words[start : start + length]), range(start, start + length)
