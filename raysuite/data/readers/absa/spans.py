"""Conversion of terms, table cells, tagged words and token indices to character spans."""

import ast
import difflib
import functools
import itertools
import json
import re
import unicodedata
import warnings
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import regex

from raysuite.data.readers.absa.records import MalformedRecordError
from raysuite.data.schema import NO_HEAD, ParsedToken, Span
from raysuite.data.text import strip_markup

_QUOTES = str.maketrans("’‘`´“”", "''''\"\"")
# Scripts written without spaces show no word boundaries, so any position counts as one.
_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}ー]]"
_INSIDE_WORD = regex.compile(rf"(?<={_LETTER})(?!n['’]t\b){_LETTER}", regex.VERSION1)
_MIN_SIMILARITY_RATIO = 0.8
_CHUNK_LENGTH = 4096

_MISSING_VALUE_MARKERS = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_TERM_SEPARATORS = (r"[;|\n]", ",")

_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_ESCAPED_BRACKET = re.compile("|".join(_BRACKETS), re.IGNORECASE)


def find_term_spans(text: str, term: str) -> list[Span]:
    """Return the disjoint whole-word matches of `term`, or else its substring matches.

    Case, whitespace and markup are ignored.
    """
    return find_whole_word_spans(text, term) or _drop_overlapping_spans(
        find_substring_spans(text, term)
    )


def find_whole_word_spans(text: str, term: str) -> list[Span]:
    """Return the disjoint matches of `term` in `text` that start and end on word boundaries."""
    return _drop_overlapping_spans(
        [span for span in find_substring_spans(text, term) if _is_on_word_boundaries(text, span)]
    )


def find_substring_spans(text: str, term: str) -> list[Span]:
    """Return all matches of the normalized `term`, including overlapping ones, ignoring markup."""
    searchable = _create_searchable_text(text)
    text_key = searchable.key
    query_key = normalize_term(strip_markup(term).text)
    spans = []
    index = text_key.find(query_key) if query_key else -1
    while index >= 0:
        spans.append(searchable.get_original_span(index, index + len(query_key)))
        index = text_key.find(query_key, index + 1)
    return spans


def find_nearest_span(text: str, term: str, start: int, end: int) -> Span | None:
    """Return the match of `term` that starts nearest to `start`, or None if there is none.

    Published datasets have slightly wrong offsets. Without a match, [start, end) is accepted if its
    text is similar to `term`.
    """
    exact_matches = [span for span in find_substring_spans(text, term) if span["start"] == start]
    if matches := exact_matches or find_term_spans(text, term):
        return min(matches, key=lambda span: abs(span["start"] - start))
    # A typo may have been corrected in the sentence and not in the term.
    annotated_span = Span(start=start, end=end)
    if (
        0 <= start < end <= len(text)
        and _is_on_word_boundaries(text, annotated_span)
        and is_similar_text(text[start:end], term)
    ):
        return annotated_span
    return None


def is_similar_text(left: str, right: str) -> bool:
    """Return whether the normalized texts' difflib ratio is at least `_MIN_SIMILARITY_RATIO`."""
    matcher = difflib.SequenceMatcher(
        None, normalize_term(left), normalize_term(right), autojunk=False
    )
    return matcher.ratio() >= _MIN_SIMILARITY_RATIO


def normalize_term(term: str) -> str:
    """Return the comparison key of `term`: NFKD, case-folded, ASCII quotes, no whitespace."""
    return term.translate(
        {ord(character): _normalize_character(character) for character in set(term)}
    )


@functools.lru_cache(maxsize=4096)
def _normalize_character(character: str) -> str:
    """Return `character` decomposed and case-folded, with ASCII quotes and no whitespace."""
    return "".join(unicodedata.normalize("NFKD", character.translate(_QUOTES)).casefold().split())


class _SearchableText:
    """The `normalize_term` key of a text, with a mapping back to the original offsets.

    Per-character offsets are computed only for the chunks that contain a match.
    """

    def __init__(self, text: str) -> None:
        self._stripped = strip_markup(text)
        starts = range(0, len(self._stripped.text), _CHUNK_LENGTH)
        keys = [
            normalize_term(self._stripped.text[start : start + _CHUNK_LENGTH]) for start in starts
        ]
        self.key, self._key_starts = "".join(keys), [0, *accumulate(map(len, keys))]

    def get_original_span(self, key_start: int, key_end: int) -> Span:
        """Map a [start, end) range of `key` to a span of the original text."""
        first_index = self._map_to_stripped(key_start)
        last_index = self._map_to_stripped(key_end - 1)
        start, end = self._stripped.map_span_to_original(first_index, last_index + 1)
        return Span(start=start, end=end)

    def _map_to_stripped(self, key_index: int) -> int:
        """Map an index of `key` to a character index of the text without markup."""
        chunk_index = bisect(self._key_starts, key_index) - 1
        start = chunk_index * _CHUNK_LENGTH
        key_ends = self._compute_key_ends(self._stripped.text[start : start + _CHUNK_LENGTH])
        return start + bisect(key_ends, key_index - self._key_starts[chunk_index])

    @staticmethod
    @functools.lru_cache(maxsize=2)
    def _compute_key_ends(chunk: str) -> list[int]:
        """Return the end offset of each character of `chunk` in the chunk's normalized form."""
        return list(accumulate(len(_normalize_character(character)) for character in chunk))


_create_searchable_text = functools.lru_cache(maxsize=1)(_SearchableText)


def _is_on_word_boundaries(text: str, span: Span) -> bool:
    return not any(_INSIDE_WORD.match(text, offset) for offset in (span["start"], span["end"]))


def _drop_overlapping_spans(spans: list[Span]) -> list[Span]:
    """Drop each of the sorted `spans` that overlaps the previously kept one."""
    disjoint_spans: list[Span] = []
    for span in spans:
        if not disjoint_spans or disjoint_spans[-1]["end"] <= span["start"]:
            disjoint_spans.append(span)
    return disjoint_spans


def decode_cell(cell: Any) -> Any:
    """Parse a string cell that holds a JSON or Python collection. Return other cells unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "(", "{")):
        for decode in (json.loads, _parse_python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := decode(cell), list | tuple | dict):
                    return value
    return cell


def list_cell_entries(cell: Any) -> list[Any]:
    """Return the terms and offset pairs in `cell` as a list, without missing values."""
    value = decode_cell(cell)
    if isinstance(value, list | tuple) and parse_offsets(value) is None:
        return [entry for entry in value if entry is not None]
    return [] if value is None or value != value else [value]  # NaN is missing, too


def parse_offsets(entry: Any) -> tuple[int, int] | None:
    """Return (start, end) from an integer pair or a start/end or from/to dict, else None."""
    if isinstance(entry, dict):
        entry = [entry.get("start", entry.get("from")), entry.get("end", entry.get("to"))]
    if isinstance(entry, list | tuple) and [type(offset) for offset in entry] == [int, int]:
        return entry[0], entry[1]
    return None


def parse_character_span(text: str, entry: Any) -> Span | None:
    """Return the offsets in `entry` as a span, or None if invalid for `text` or all whitespace."""
    start, end = parse_offsets(entry) or (0, 0)
    is_valid = 0 <= start < end <= len(text) and not text[start:end].isspace()
    return Span(start=start, end=end) if is_valid else None


def is_missing_value(text: str, term: str) -> bool:
    """Return whether `term` is a missing-value marker such as "NA", and not a word of `text`."""
    return term.strip().casefold() in _MISSING_VALUE_MARKERS and not (
        term.strip().isalpha() and find_whole_word_spans(text, term)
    )


def locate_opinions(text: str, cell: Any, aspect: Span | None) -> tuple[list[Span], int]:
    """Return the opinion spans that `cell` names, and the number of its terms not in `text`.

    With an `aspect`, only the occurrence of each term that is nearest to it is kept.
    """
    spans_per_term: list[list[Span]] = []
    for entry in list_cell_entries(cell):
        if isinstance(entry, str):
            spans_per_term += _locate_terms(text, entry, _TERM_SEPARATORS)
        else:
            spans_per_term.append([span] if (span := parse_character_span(text, entry)) else [])
    if aspect:
        spans_per_term = [
            sorted(spans, key=lambda span: _compute_aspect_distance(span, aspect))[:1]
            for spans in spans_per_term
        ]
    return [span for spans in spans_per_term for span in spans], spans_per_term.count([])


def _locate_terms(text: str, phrase: str, separators: tuple[str, ...]) -> list[list[Span]]:
    """Return the occurrences in `text` of each term of `phrase`.

    The phrase is split at `separators` only if it does not occur as a whole.
    """
    if is_missing_value(text, phrase):
        return []
    if (spans := find_whole_word_spans(text, phrase)) or not separators:
        return [spans]
    terms = re.split(separators[0], phrase)
    return [spans for term in terms for spans in _locate_terms(text, term, separators[1:])]


def _compute_aspect_distance(span: Span, aspect: Span) -> tuple[bool, int]:
    """Return a sort key for the character gap to `aspect`. Overlapping spans sort last."""
    gap = max(span["start"] - aspect["end"], aspect["start"] - span["end"])
    return gap < 0, gap


def _parse_python_literal(cell: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about backslashes in the user's text
        return ast.literal_eval(cell.strip())


def split_tagged_words(
    tagged_text: str, separator: str, pattern: str
) -> tuple[list[str], list[str]]:
    """Split `word<separator>TAG` items into words and uppercase tags that must match `pattern`."""
    words, tags = [], []
    for tagged_word in tagged_text.split():
        word, matched_separator, tag = tagged_word.rpartition(separator)
        if not matched_separator or not re.fullmatch(pattern, tag.upper()):
            raise MalformedRecordError(
                f"{tagged_word[:40]!r} is not a word with a known tag after its {separator}"
            )
        words.append(word)
        tags.append(tag.upper())
    return words, tags


def iter_tag_runs(tags: list[str]) -> Iterator[tuple[str, int, int]]:
    """Yield (tag, start, end) for each run of equal `tags` other than O."""
    end = 0
    for tag, run in itertools.groupby(tags):
        start, end = end, end + len(list(run))
        if tag != "O":
            yield tag, start, end


def require_same_length(target_tags: list[str], opinion_tags: list[str]) -> None:
    """Raise `MalformedRecordError` if the two tag lists differ in length."""
    if len(target_tags) != len(opinion_tags):
        raise MalformedRecordError(
            f"it has {len(target_tags)} target tags and {len(opinion_tags)} opinion tags"
        )


def restore_brackets(text: str) -> str:
    """Replace Treebank escapes such as `-LRB-` with their brackets."""
    return _ESCAPED_BRACKET.sub(lambda match: _BRACKETS[match[0].upper()], text)


class JoinedTokens:
    """Tokens joined by spaces into `text`, with the character span of each."""

    def __init__(self, tokens: Sequence[str]) -> None:
        words = list(map(restore_brackets, tokens))
        starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
        self.text = " ".join(words)
        self.spans = [
            Span(start=start, end=start + len(word))
            for word, start in zip(words, starts, strict=False)
        ]

    def get_span(self, start: int, end: int) -> Span:
        """Return the character span of the tokens [start, end)."""
        if not 0 <= start < end <= len(self.spans):
            raise MalformedRecordError(
                f"the span [{start}, {end}) is empty or outside the {len(self.spans)} tokens. "
                "Tokens count from 0, and a span ends before its second number"
            )
        return Span(start=self.spans[start]["start"], end=self.spans[end - 1]["end"])

    def build_parse(self, heads: Sequence[int], relations: Sequence[str]) -> list[ParsedToken]:
        """Validate and build a dependency parse from 1-based `heads`, with 0 for a root."""
        token_count = len(self.spans)
        if not len(heads) == len(relations) == token_count:
            raise MalformedRecordError(
                f"{token_count} tokens have {len(heads)} heads and {len(relations)} relations"
            )
        head_indices = [head - 1 for head in heads]
        if not _is_forest(head_indices):
            raise MalformedRecordError(
                "the heads form no tree. They count from 1, with 0 for the root"
            )
        return build_parsed_tokens(self.text, self.spans, head_indices, relations)


def build_parsed_tokens(
    text: str, spans: Sequence[Span], heads: Sequence[int], relations: Sequence[str]
) -> list[ParsedToken]:
    """Build a parse without whitespace tokens, attaching their dependents to the next ancestor."""
    word_indices = [
        index for index, span in enumerate(spans) if text[span["start"] : span["end"]].strip()
    ]
    index_map = {NO_HEAD: NO_HEAD} | {old: new for new, old in enumerate(word_indices)}
    parse = []
    for index in word_indices:
        head = heads[index]
        while head not in index_map:
            head = heads[head]
        relation = relations[index].lower()
        parse.append(ParsedToken(**spans[index], head=index_map[head], relation=relation))
    return parse


def _is_forest(heads: Sequence[int]) -> bool:
    """Return whether every token reaches a root through valid `heads` without a cycle."""
    rooted = {NO_HEAD}
    for token in range(len(heads)):
        path = set()
        while token not in rooted:
            if token in path or not 0 <= token < len(heads):
                return False
            path.add(token)
            token = heads[token]
        rooted |= path
    return True
