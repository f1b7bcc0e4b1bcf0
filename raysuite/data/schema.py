"""Types for character spans, tokenized documents and the sequences that an encoder reads."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

NO_WORD = -1
NO_TAG = -1

NO_HEAD = -1

_SPAN_FIELDS = [("start", pa.int32()), ("end", pa.int32())]
# Each column is null for rows without that annotation.
SPAN_COLUMNS = pa.schema(
    {
        "aspect": pa.struct(_SPAN_FIELDS),
        "opinions": pa.list_(pa.struct(_SPAN_FIELDS)),
        "parse": pa.list_(
            pa.struct([*_SPAN_FIELDS, ("head", pa.int32()), ("relation", pa.string())])
        ),
    }
)


class TokenRole(IntEnum):
    """The segments of `[CLS] sentence [SEP] aspect [SEP]`, in order."""

    CLS = 0
    LEFT_CONTEXT = 1
    ASPECT = 2
    RIGHT_CONTEXT = 3
    SEP = 4  # roles up to this one form the sentence without the query
    SECOND_SEP = 5  # RoBERTa's second separator
    ASPECT_QUERY = 6  # a copy of the ASPECT tokens
    FINAL_SEP = 7


@dataclass(frozen=True)
class TokenizedDocument:
    """The encoder input for one document. Each array has the shape (tokens,)."""

    ids: np.ndarray
    word_index: np.ndarray  # NO_WORD for special tokens, whitespace tokens and the ASPECT_QUERY
    roles: np.ndarray | None = None  # for aspect models, and for splitting into windows
    tags: np.ndarray | None = (
        None  # for R-GAT: set on each parsed token's first subword, else NO_TAG
    )

    def __len__(self) -> int:
        return len(self.ids)

    def remove_words(self, word_indices: np.ndarray) -> "TokenizedDocument":
        """Return a copy without the tokens of the words at `word_indices`."""
        return self._filter_tokens(~np.isin(self.word_index, word_indices))

    def keep_words(self, word_indices: np.ndarray) -> "TokenizedDocument":
        """Return a copy with only the words at `word_indices` and the tokens of no word."""
        return self._filter_tokens(np.isin(self.word_index, [*word_indices, NO_WORD]))

    def insert_word(
        self, ids: np.ndarray, relative_position: float, max_tokens: int
    ) -> "TokenizedDocument":
        """Return a copy with the token `ids` inserted as one word, never inside the aspect.

        `relative_position` in [0, 1) selects the word boundary. Trailing tokens outside the aspect
        are dropped to stay within `max_tokens`. If that is impossible, return `self`.
        """
        if (remaining := self._truncate(max_tokens - len(ids))) is None:
            return self
        insertion_points = remaining._find_insertion_points()
        insertion_index = insertion_points[int(relative_position * len(insertion_points))]

        def insert_value(values: np.ndarray, value: int) -> np.ndarray:
            """Return `values` with `value` inserted once per token of the new word."""
            return np.insert(values, insertion_index, np.full(len(ids), value))

        role = (
            TokenRole.RIGHT_CONTEXT
            if remaining._get_aspect_mask()[:insertion_index].any()
            else TokenRole.LEFT_CONTEXT
        )
        return TokenizedDocument(
            np.insert(remaining.ids, insertion_index, ids),
            insert_value(remaining.word_index, self.word_index.max(initial=NO_WORD) + 1),
            None if remaining.roles is None else insert_value(remaining.roles, role),
            None if remaining.tags is None else insert_value(remaining.tags, NO_TAG),
        )

    def replace_words(
        self, word_indices: np.ndarray, ids: np.ndarray, max_tokens: int
    ) -> "TokenizedDocument":
        """Return a copy with the token `ids`, as one word, in place of adjacent words.

        Trailing tokens outside the aspect are dropped to stay within `max_tokens`. If the words are
        absent or overlap the aspect, return `self`.
        """
        is_replaced = np.isin(self.word_index, word_indices)
        if not is_replaced.any() or self._get_aspect_mask()[is_replaced].any():
            return self
        start = int(is_replaced.argmax())
        repeat_counts = np.where(is_replaced, 0, 1)
        repeat_counts[start] = len(ids)
        replaced = self._filter_tokens(np.repeat(np.arange(len(self)), repeat_counts))
        replaced.ids[start : start + len(ids)] = ids
        if replaced.tags is not None:
            replaced.tags[start + 1 : start + len(ids)] = NO_TAG
        return replaced._truncate(max_tokens) or self

    def get_aspect_word_indices(self) -> np.ndarray:
        """Return the word index of each aspect token."""
        return self.word_index[self._get_aspect_mask()]

    def _get_aspect_mask(self) -> np.ndarray:
        """Return whether each token belongs to the aspect within the sentence."""
        return (
            np.zeros(len(self), dtype=bool)
            if self.roles is None
            else self.roles == TokenRole.ASPECT
        )

    def _find_insertion_points(self) -> np.ndarray:
        """Return the token indices before each word and after the last, except in the aspect."""
        if not len(word_token_indices := np.flatnonzero(self.word_index != NO_WORD)):
            has_no_roles = self.roles is None
            return np.array(
                [len(self) // 2 if has_no_roles else np.sum(self.roles == TokenRole.CLS)]
            )
        is_aspect = self._get_aspect_mask()[word_token_indices]
        is_same_word = np.diff(self.word_index[word_token_indices]) == 0
        is_continuation = is_same_word | (is_aspect[1:] & is_aspect[:-1])
        return np.append(
            word_token_indices[np.append(True, ~is_continuation)], word_token_indices[-1] + 1
        )

    def _truncate(self, max_tokens: int) -> "TokenizedDocument | None":
        """Drop trailing word tokens outside the aspect to fit `max_tokens`, or else return None."""
        removable_indices = np.flatnonzero((self.word_index != NO_WORD) & ~self._get_aspect_mask())
        if (excess_count := max(len(self) - max_tokens, 0)) > len(removable_indices):
            return None
        keep_mask = np.ones(len(self), dtype=bool)
        keep_mask[removable_indices[len(removable_indices) - excess_count :]] = False
        return self._filter_tokens(keep_mask)

    def _filter_tokens(self, selection: np.ndarray) -> "TokenizedDocument":
        """Return a copy with the tokens that `selection`, a mask or an index array, selects."""
        roles, tags = (
            None if array is None else array[selection] for array in (self.roles, self.tags)
        )
        return TokenizedDocument(self.ids[selection], self.word_index[selection], roles, tags)


@dataclass(frozen=True)
class WordAlignedDocument:
    """The tokens of a text and the words that they cover. Truncated words are absent."""

    tokens: TokenizedDocument
    words: list[str]
    word_spans: np.ndarray  # (words, 2) character spans in the text without markup
    token_spans: np.ndarray  # (tokens, 2) character spans in the text without markup
    is_truncated: bool
    opinions: np.ndarray | None = None  # indices into `words`; None without an annotation
    # Cutting the original text at this index changes nothing above. None if all of it is needed.
    excerpt_end: int | None = None


class EncoderSequence(NamedTuple):
    """One input sequence of the encoder, as indices into a document's tokens."""

    source_indices: np.ndarray  # the tokens that are the encoder's input
    target_indices: np.ndarray  # the tokens that receive the resulting hidden states


def build_encoder_sequences(
    document: TokenizedDocument, view: str, window_length: int | None
) -> list[EncoderSequence]:
    """Return the sequences to encode for one `view` of `document`.

    The view is all tokens (`all`), the sentence alone (`sentence`) or otherwise the aspect alone.
    With `all`, a document longer than `window_length` is split into windows; None disables that.
    """
    all_indices = np.arange(len(document))
    if document.roles is None:
        return [EncoderSequence(all_indices, all_indices)]
    if view == "all":
        if window_length and len(document) > window_length:
            return _split_into_windows(document.roles, window_length)
        return [EncoderSequence(all_indices, all_indices)]
    if view == "sentence":
        sentence = all_indices[document.roles <= TokenRole.SEP]
        return [EncoderSequence(sentence, sentence)]
    targets = all_indices[
        (document.roles == TokenRole.CLS) | (document.roles >= TokenRole.ASPECT_QUERY)
    ]
    sources = all_indices[
        np.isin(document.roles, [TokenRole.CLS, TokenRole.ASPECT, TokenRole.FINAL_SEP])
    ]
    # Reading the aspect tokens from the sentence sums the gradients of both uses there. If some of
    # them have been deleted, the query's copy is read instead.
    return [EncoderSequence(sources if len(sources) == len(targets) else targets, targets)]


def _split_into_windows(roles: np.ndarray, max_length: int) -> list[EncoderSequence]:
    """Split a document into windows of at most `max_length` tokens, with special tokens in each.

    The windows are equally long, so that the last is never a few tokens without context. The
    special tokens take their hidden states from the first window.
    """
    prefix_indices, text_indices, suffix_indices = (
        np.flatnonzero(roles == role)
        for role in (TokenRole.CLS, TokenRole.LEFT_CONTEXT, TokenRole.SEP)
    )
    window_count = math.ceil(
        len(text_indices) / (max_length - len(prefix_indices) - len(suffix_indices))
    )
    windows = [
        np.concatenate([prefix_indices, chunk, suffix_indices])
        for chunk in np.array_split(text_indices, window_count)
    ]
    return [EncoderSequence(window, window) for window in windows]


class Span(TypedDict):
    """A [start, end) range of characters in a text."""

    start: int
    end: int


class ParsedToken(Span):
    """The character span of one token of a dependency parse, with its head and relation."""

    head: int  # the head's index in the parse; NO_HEAD for a root
    relation: str  # in lower case
