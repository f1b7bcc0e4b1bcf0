"""Text processing that preserves character offsets.

This covers markup stripping, word segmentation, the alignment of a text with an edited version, and
the elision of the parts that a model did not read.
"""

import html
import sys
import unicodedata
from array import array
from bisect import bisect, bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import regex

from raysuite.data.schema import Span

# "do n't" and "don't" are the same two tokens, and so are "can not" and "cannot".
_DIFF_TOKEN = regex.compile(r"n['’]t\b|can(?=not\b)|do(?=nt\b)|\w+?(?=n['’]t\b)|\w+|\S", regex.I)

ELLIPSIS = "…"
_ELISION_MARGIN = 200
_MAX_INNER_GAP = 1000

# Only the tags that format text are markup. Anything else in angle brackets ("<3", "<unk>",
# "<script>") is something that the author wrote.
_BLOCK_TAGS = "br|p|div|hr|li|ul|ol|h[1-6]|table|thead|tbody|tr|td|th|blockquote|pre|html|body"
_INLINE_TAGS = "a|b|i|u|em|strong|span|font|small|sub|sup|code|img|strike"
_ATTRIBUTES = r"""(?:\s+[\w:-]+\s*=\s*(?:"[^"<]*+"|'[^'<]*+'|[^\s"'<>]++))*+"""
# A run of tags is one match, up to a bound that limits the memory of the regex engine.
_MARKUP = regex.compile(
    rf"(?P<block>(?:</?(?:{_BLOCK_TAGS}){_ATTRIBUTES}\s*+/?>\s*+){{1,1000}}+)"
    rf"|(?P<inline>(?:</?(?:{_INLINE_TAGS}){_ATTRIBUTES}\s*+/?>|<!--[^<>]*-->){{1,1000}}+)"
    r"|&(?P<escaped_twice>amp;)?(?:#\d{1,7}|#x[0-9a-f]{1,6}|[a-z]{2,8});",
    regex.IGNORECASE,
)
_MAX_UNCACHED_EDIT_COUNT = 20_000

_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\uFE0F]]"
_JOINER = r"(?:['’‘`´_\u00AD\u200C\u200D-]|(?<=\d)[.,:](?=\d))"
_WORD = regex.compile(
    r"(?:\p{Lu}\.){2,}(?!\p{L})"  # U.S.
    rf"|{_LETTER}++(?:{_JOINER}{_LETTER}++)*+"  # doesn't, sci-fi, 3.5
    r"|\p{Hiragana}++"
    r"|(\p{P})\1++"  # ... and !!!
    r"|(?![\s\p{Cc}\p{Cf}])\X",  # any other mark, emoji or Han character
    regex.VERSION1,
)
_WORD_START = regex.compile(r"[^\s\p{Cc}\p{Cf}]")  # `_WORD` matches wherever this does
_APOSTROPHES = str.maketrans("’‘`´", "''''", "\u00ad")  # and without soft hyphens
_PUNCTUATION = regex.compile(r"[\p{P}\p{Sm}\p{Sk}]+")


@lru_cache(maxsize=2)  # One text is aligned with several versions of it in a row.
def _split_diff_words(text: str) -> list[str]:
    """Return the lowercase diff tokens of `text`, in a shared list that must not be modified."""
    return [token.lower().replace("’", "'") for token in _DIFF_TOKEN.findall(text)]


class DiffTokens:
    """The lowercase tokens of a text and their character spans, for computing a diff."""

    def __init__(self, text: str) -> None:
        self.text, self.words = text, _split_diff_words(text)

    @cached_property
    def _starts(self) -> list[int]:
        return [match.start() for match in _DIFF_TOKEN.finditer(self.text)]

    @cached_property
    def _ends(self) -> list[int]:
        return [match.end() for match in _DIFF_TOKEN.finditer(self.text)]

    def find_overlapping_tokens(self, span: Span) -> range:
        """Return the indices of the tokens that overlap the character `span`."""
        return range(
            bisect_right(self._ends, span["start"]), bisect_left(self._starts, span["end"])
        )

    def get_span(self, token_range: range) -> Span:
        """Return the character span that covers `token_range`, which must not be empty."""
        return Span(start=self._starts[token_range[0]], end=self._ends[token_range[-1]])

    def get_words(self, token_range: range) -> list[str]:
        """Return the tokens in `token_range`, clipped to the bounds of the text."""
        return self.words[max(token_range.start, 0) : token_range.stop]


class DiffOp(NamedTuple):
    """One insertion, deletion or replacement of tokens between two versions of a text."""

    removed: range  # token indices in the old text; if empty, its start is the insertion point
    added: range  # token indices in the new text

    def has_overlap(self, token_range: range) -> bool:
        """Return whether this operation affects `token_range` of the old text.

        An insertion affects the token that follows it.
        """
        start, stop = self.removed.start, max(self.removed.stop, self.removed.start + 1)
        return start < token_range.stop and token_range.start < stop


class TextAlignment:
    """A token-level diff of two texts that ignores changes of case and whitespace.

    The diff takes up to quadratic time, so it is computed on first use.
    """

    def __init__(self, before: str, after: str) -> None:
        self.before, self.after = DiffTokens(before), DiffTokens(after)

    @property
    def has_changes(self) -> bool:
        """Whether `diff_ops` is nonempty. This does not compute the diff."""
        return self.before.words != self.after.words

    @cached_property
    def diff_ops(self) -> list[DiffOp]:
        """The changes in text order. Replacements of equal length are split into single tokens."""
        diff_ops = []
        for diff_op in self._token_ranges[False]:
            if len(diff_op.removed) == len(diff_op.added):
                diff_ops += [
                    DiffOp(range(old_index, old_index + 1), range(new_index, new_index + 1))
                    for old_index, new_index in zip(*diff_op, strict=True)
                ]
            else:
                diff_ops.append(diff_op)
        return diff_ops

    @cached_property
    def _unchanged_index_map(self) -> dict[int, int]:
        """The index in the new text of each unchanged token, by its index in the old text."""
        return {
            old_index: new_index
            for ranges in self._token_ranges[True]
            for old_index, new_index in zip(*ranges, strict=True)
        }

    @cached_property
    def _token_ranges(self) -> dict[bool, list[DiffOp]]:
        """The aligned token ranges of both texts, by whether their tokens are equal."""
        matcher = SequenceMatcher(None, self.before.words, self.after.words, autojunk=False)
        token_ranges: dict[bool, list[DiffOp]] = {True: [], False: []}
        for opcode, start, stop, new_start, new_stop in matcher.get_opcodes():
            token_ranges[opcode == "equal"].append(
                DiffOp(range(start, stop), range(new_start, new_stop))
            )
        return token_ranges

    def map_unchanged_span(self, span: Span) -> Span | None:
        """Map `span` from the old text to the new; None if its tokens changed or were separated."""
        token_range = self.before.find_overlapping_tokens(span)
        new_indices = [
            self._unchanged_index_map[index]
            for index in token_range
            if index in self._unchanged_index_map
        ]
        if (
            not token_range
            or len(new_indices) < len(token_range)
            or new_indices[-1] - new_indices[0] >= len(token_range)
        ):
            return None
        old_span = self.before.get_span(token_range)
        new_span = self.after.get_span(range(new_indices[0], new_indices[-1] + 1))
        # An aspect may be a part of a word.
        start = new_span["start"] + max(span["start"] - old_span["start"], 0)
        return Span(start=start, end=new_span["end"] - max(old_span["end"] - span["end"], 0))

    def map_replaced_span(self, span: Span) -> Span | None:
        """Return the span of the new text that replaces `span`, or None if it was deleted."""
        token_range = self.before.find_overlapping_tokens(span)
        new_indices = [
            self._unchanged_index_map[index]
            for index in token_range
            if index in self._unchanged_index_map
        ]
        new_indices += [
            index
            for diff_op in self.diff_ops
            if diff_op.has_overlap(token_range)
            for index in diff_op.added
        ]
        return (
            self.after.get_span(range(min(new_indices), max(new_indices) + 1))
            if new_indices
            else None
        )


@dataclass(frozen=True)
class ElidedText:
    """Ranges of an original text, with an ellipsis for each omitted part."""

    text: str
    ranges: list[tuple[int, int]]  # [start, end) in the original
    starts: list[int]  # of the ranges in `text`

    def contains(self, original_index: int) -> bool:
        """Return whether the character at `original_index` was kept."""
        return any(start <= original_index < end for start, end in self.ranges)

    def map_index(self, original_index: int) -> int:
        """Map `original_index` to `text`. An omitted index moves to the edge of a range."""
        index = max(bisect(self.ranges, original_index, key=lambda span: span[0]) - 1, 0)
        start, end = self.ranges[index]
        return self.starts[index] + min(max(original_index, start), end) - start


def build_elided_text(original: str, word_boundaries: Iterable[int]) -> ElidedText:
    """Shorten `original` to a margin around each of `word_boundaries`, plus short gaps."""
    ranges: list[tuple[int, int]] = []
    for boundary in sorted(word_boundaries) or [0]:
        start = max(boundary - _ELISION_MARGIN, 0)
        end = min(boundary + _ELISION_MARGIN, len(original))
        if ranges and start - ranges[-1][1] <= _MAX_INNER_GAP:
            start, _ = ranges.pop()
        ranges.append((start, end))
    text, starts = "", []
    for start, end in ranges:
        text += ELLIPSIS * (start > 0)
        starts.append(len(text))
        text += original[start:end]
    return ElidedText(text + ELLIPSIS * (ranges[-1][1] < len(original)), ranges, starts)


_BLOCK_TAGS += "|center|section|article|o:p"


@dataclass(frozen=True)
class StrippedText:
    """A text without its markup, with the offset mapping to and from the original."""

    text: str
    edit_ends: Sequence[int]  # where each replacement ends in `text`
    edit_shifts: Sequence[int]  # the offset in the original minus that in `text`, at each end
    is_removal: list[bool]  # whether the replacement is empty

    def map_span_to_original(self, start: int, end: int) -> tuple[int, int]:
        """Map a [start, end) character span of `text` to the original text."""
        start_edit_count = bisect(self.edit_ends, start)
        end_edit_count = bisect(self.edit_ends, end)
        # A closing tag that directly follows a word is not part of it.
        while (
            end_edit_count
            and self.edit_ends[end_edit_count - 1] == end
            and self.is_removal[end_edit_count - 1]
        ):
            end_edit_count -= 1
        return (
            start + (start_edit_count and self.edit_shifts[start_edit_count - 1]),
            end + (end_edit_count and self.edit_shifts[end_edit_count - 1]),
        )

    def map_offsets_to_stripped(self, original_offsets: np.ndarray) -> np.ndarray:
        """Map character offsets of the original to `text`. One inside a tag moves to its end."""
        ends, shifts = np.asarray(self.edit_ends, np.int64), np.asarray(self.edit_shifts, np.int64)
        edit_indices = np.searchsorted(ends + shifts, original_offsets, side="right")
        next_ends = np.append(ends, len(self.text))[edit_indices]
        return np.minimum(original_offsets - np.append(0, shifts)[edit_indices], next_ends)


def strip_markup(original: str, max_length: int = sys.maxsize) -> StrippedText:
    """Drop formatting tags and resolve character references such as `&amp;`.

    Only the first `max_length` characters of the result are computed.
    """
    if stripped := _strip_prefix(original, max_length, _MAX_UNCACHED_EDIT_COUNT):
        return stripped
    stripped = _strip_whole_text(original)
    return replace(stripped, text=stripped.text[:max_length])


@lru_cache(maxsize=1)
def _strip_whole_text(original: str) -> StrippedText:
    """Strip the markup from all of `original`, caching the last result.

    Millions of tags take seconds, and a command strips each text several times.
    """
    stripped = _strip_prefix(original, sys.maxsize, sys.maxsize)
    assert stripped is not None
    return stripped


def _strip_prefix(original: str, max_length: int, max_edit_count: int) -> StrippedText | None:
    """Strip markup from `original` until `max_length` characters are produced.

    Return None if that takes more than `max_edit_count` replacements.
    """
    parts: list[str] = []
    ends, shifts, removals = array("q"), array("q"), []
    consumed, length, block_end = 0, 0, -1
    for match in _MARKUP.finditer(original):
        start, end = match.span()
        if length + start - consumed > max_length:
            break
        if len(ends) == max_edit_count:
            return None
        if match["block"]:
            is_continuation, block_end = start == block_end, end
            if is_continuation:  # of a run that is longer than one match
                consumed, shifts[-1] = end, end - length
                continue
        replacement = " " if match["block"] else "" if match["inline"] else html.unescape(match[0])
        if match["escaped_twice"]:
            replacement = html.unescape(replacement)
        parts.append(original[consumed:start] + replacement)
        length += start - consumed + len(replacement)
        consumed = end
        ends.append(length)
        shifts.append(consumed - length)
        removals.append(not replacement)
    parts.append(original[consumed : consumed + max(max_length - length, 0)])
    return StrippedText("".join(parts)[:max_length], ends, shifts, removals)


def find_word_spans(text: str) -> np.ndarray:
    """Return the [start, end) character span of each word, with the shape (words, 2)."""
    offsets = chain.from_iterable([match.span() for match in _WORD.finditer(text)])
    return np.fromiter(offsets, np.int64).reshape(-1, 2)


def normalize_word(word: str) -> str:
    """Return the key under which `word` is counted: NFC, lowercase, with ASCII apostrophes."""
    if word.isascii() and word.isalnum():  # the common case, which is several times as fast
        return word.lower()
    return unicodedata.normalize("NFC", word).lower().translate(_APOSTROPHES)


def is_punctuation(word: str) -> bool:
    return _PUNCTUATION.fullmatch(word) is not None


def has_words(text: str) -> bool:
    """Return whether `text` contains any visible character outside of markup."""
    return text[:1].isalnum() or any(
        _WORD_START.search(strip_markup(text, length).text) for length in (1000, sys.maxsize)
    )
