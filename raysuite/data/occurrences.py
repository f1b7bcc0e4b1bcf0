"""The words of many documents as flat arrays, for summing token attributions on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from raysuite.data.hashing import hash_texts
from raysuite.data.schema import NO_WORD, TokenizedDocument, WordAlignedDocument
from raysuite.data.tokenization import WordTokenizer


@dataclass(frozen=True)
class WordOccurrences:
    """Every word occurrence of several documents in order, including repetitions.

    With the unit `piece`, each token counts as a word.
    """

    vocabulary: pa.Array
    word_ids: np.ndarray  # (words,) indices into `vocabulary`
    document_indices: np.ndarray  # (words,)
    is_first: np.ndarray  # (words,) whether it is the word's first occurrence in its document
    spans: np.ndarray  # (words, 2) character spans in the text without markup
    document_starts: np.ndarray  # (documents + 1,) index of each document's first occurrence
    token_to_word: np.ndarray  # (tokens,) index of the token's word occurrence, or NO_WORD

    @classmethod
    def from_words(cls, documents: Sequence[WordAlignedDocument]) -> "WordOccurrences":
        """Create the occurrences of the words of `documents`."""
        words = list(chain.from_iterable(document.words for document in documents))
        encoded = pa.array(words, pa.string()).dictionary_encode()
        starts = np.cumsum([0, *(len(document.words) for document in documents)])
        local_indices = np.concatenate([document.tokens.word_index for document in documents])
        shifts = np.repeat(starts[:-1], [len(document.tokens) for document in documents])
        spans = np.concatenate([document.word_spans for document in documents])
        token_to_word = np.where(local_indices == NO_WORD, NO_WORD, local_indices + shifts)
        return cls._from_arrays(
            encoded.dictionary, encoded.indices.to_numpy(), spans, starts, token_to_word
        )

    @classmethod
    def from_tokens(
        cls, documents: Sequence[WordAlignedDocument], tokenizer: WordTokenizer
    ) -> "WordOccurrences":
        """Create occurrences in which each token that is part of a word counts as a word."""
        masks = [document.tokens.word_index != NO_WORD for document in documents]
        is_in_word = np.concatenate(masks)
        ids = np.concatenate([document.tokens.ids for document in documents])[is_in_word]
        unique_ids, word_ids = np.unique(ids, return_inverse=True)
        vocabulary = pa.array(tokenizer.convert_ids_to_tokens(unique_ids), pa.string())
        spans = np.concatenate([document.token_spans for document in documents])[is_in_word]
        starts = np.cumsum([0, *map(np.count_nonzero, masks)])
        token_to_word = np.where(is_in_word, np.cumsum(is_in_word) - 1, NO_WORD)
        return cls._from_arrays(vocabulary, word_ids, spans, starts, token_to_word)

    def map_word_indices(
        self, tokens: TokenizedDocument, document_index: int, token_start: int
    ) -> TokenizedDocument:
        """Return a document's `tokens` with `word_index` counting this unit's words.

        `token_start` is the index of its first token among those of all documents.
        """
        global_indices = self.token_to_word[token_start : token_start + len(tokens)]
        word_index = np.where(
            global_indices == NO_WORD,
            NO_WORD,
            global_indices - self.document_starts[document_index],
        )
        return replace(tokens, word_index=word_index)

    @classmethod
    def _from_arrays(
        cls,
        vocabulary: pa.Array,
        word_ids: np.ndarray,
        spans: np.ndarray,
        starts: np.ndarray,
        token_to_word: np.ndarray,
    ) -> "WordOccurrences":
        """Create an instance, deriving `document_indices` and `is_first` from the other arrays."""
        document_indices = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        is_first = np.zeros(len(word_ids), dtype=bool)
        document_word_keys = document_indices * len(vocabulary) + word_ids
        is_first[np.unique(document_word_keys, return_index=True)[1]] = True
        word_ids = word_ids.astype(np.int64)
        return cls(vocabulary, word_ids, document_indices, is_first, spans, starts, token_to_word)


@dataclass(frozen=True)
class TokenizedTexts:
    """The model-independent preprocessing of a batch of texts. Lists have one item per text."""

    tokens: list[TokenizedDocument]
    is_truncated: list[bool]
    opinions: list[np.ndarray | None]
    hashes: np.ndarray
    occurrences_by_unit: dict[str, WordOccurrences]  # always has the key `word`

    @classmethod
    def from_examples(
        cls, examples: pa.Table, tokenizer: WordTokenizer, units: Sequence[str] = ()
    ) -> "TokenizedTexts":
        """Tokenize and hash `examples`, which must not be empty.

        Word occurrences are always computed, and token occurrences if `units` contains `piece`.
        """
        documents = tokenizer(examples)
        occurrences_by_unit = {"word": WordOccurrences.from_words(documents)}
        if "piece" in units:
            occurrences_by_unit["piece"] = WordOccurrences.from_tokens(documents, tokenizer)
        return cls(
            [document.tokens for document in documents],
            [document.is_truncated for document in documents],
            [document.opinions for document in documents],
            hash_texts(examples["text"].to_pylist()),
            occurrences_by_unit,
        )
