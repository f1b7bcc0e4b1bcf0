"""Excerpts of long texts, which let a tokenizer skip the parts that the model does not read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import regex
from tokenizers import Encoding

# A cut changes only the tokens next to it: WordPiece's words have up to 100 characters.
_MARGIN_TOKEN_COUNT = 256
_INITIAL_CHARACTERS_PER_TOKEN = 6
# No vocabulary entry is this long, so such a stretch is whitespace or one unknown token.
_MIN_SKIPPED_RUN_LENGTH = 512


@dataclass(frozen=True)
class Excerpt:
    """Ranges of a source text, concatenated and tokenized."""

    text: str
    ranges: list[tuple[int, int]]  # [start, end) in the source, in order
    ids: np.ndarray  # (tokens,)
    offsets: np.ndarray  # (tokens, 2) in `text`

    @classmethod
    def from_encoding(
        cls, text: str, ranges: list[tuple[int, int]], encoding: Encoding
    ) -> "Excerpt":
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
        return cls(text, ranges, np.array(encoding.ids, dtype=np.int32), offsets)

    def map_to_source(self, indices: np.ndarray) -> np.ndarray:
        """Convert character indices of `text` to indices of the source."""
        if len(self.ranges) == 1:
            return indices + self.ranges[0][0] if self.ranges[0][0] else indices
        starts, shifts = self._starts_and_shifts
        return indices + shifts[starts.searchsorted(indices, side="right") - 1]

    def count_tokens_before(self, source_index: int) -> int:
        """Return the number of tokens that end at or before the character `source_index`."""
        return int(self.map_to_source(self.offsets[:, 1]).searchsorted(source_index, side="right"))

    def has_tokens_after(self, source_index: int, token_count: int) -> bool:
        """Return whether `token_count` tokens and a safety margin follow `source_index`.

        If so, extending the excerpt cannot change those tokens.
        """
        available_count = len(self.ids) - self.count_tokens_before(source_index)
        return available_count >= token_count + _MARGIN_TOKEN_COUNT

    @cached_property
    def _starts_and_shifts(self) -> tuple[np.ndarray, np.ndarray]:
        """The start of each range in `text`, and the offset from there to the source."""
        starts = np.cumsum([0, *(end - start for start, end in self.ranges[:-1])])
        return starts, np.array([start for start, _ in self.ranges]) - starts


def get_initial_length(token_count: int) -> int:
    """Return the number of characters that usually suffices for an excerpt of `token_count`."""
    return (token_count + _MARGIN_TOKEN_COUNT) * _INITIAL_CHARACTERS_PER_TOKEN


def find_excerpt(
    source: str, anchor: int, token_count: int, encode: Callable[[str], Encoding]
) -> Excerpt:
    """Return an excerpt with `token_count` tokens on each side of the index `anchor`.

    A side has fewer only where `source` ends. These tokens equal those of the whole `source`.
    """
    step = get_initial_length(token_count)
    ranges = [(max(anchor - step, 0), min(anchor + step, len(source)))]
    while True:
        text = "".join(source[start:end] for start, end in ranges)
        excerpt = Excerpt.from_encoding(text, ranges, encode(text))
        start, end = ranges[0][0], ranges[-1][1]
        needs_start = start > 0 and (
            excerpt.count_tokens_before(anchor) < token_count + _MARGIN_TOKEN_COUNT
        )
        needs_end = end < len(source) and not excerpt.has_tokens_after(anchor, token_count)
        if not needs_start and not needs_end:
            return excerpt
        boundaries = np.unique(np.append(excerpt.offsets, [0, len(text)]))
        if needs_start:
            start -= _measure_run(text[: boundaries[1]], source, start, is_reversed=True)
            ranges = [(max(start - step, 0), start), *ranges]
        if needs_end:
            end += _measure_run(text[boundaries[-2] :], source, end, is_reversed=False)
            ranges = [*ranges, (end, min(end + step, len(source)))]
        step *= 2


def _measure_run(edge: str, source: str, index: int, is_reversed: bool) -> int:
    """Return how many characters of `source` next to `index` add no token to an excerpt.

    `edge` is the excerpt's outermost token, or the gap outside of it. If it is very long, more of
    the same characters only extend it.
    """
    if len(edge) < _MIN_SKIPPED_RUN_LENGTH:
        return 0
    pattern = f"[{regex.escape(''.join(sorted(set(edge))), special_only=False)}]*+"
    if is_reversed:
        match = regex.match(pattern, source, regex.REVERSE, endpos=index)
    else:
        match = regex.match(pattern, source, pos=index)
    assert match is not None
    # The run's last character stays, so that no token begins or ends where the ranges meet.
    return max(match.end() - match.start() - 1, 0)
