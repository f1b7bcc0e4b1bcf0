"""Tokenization of examples, with each token aligned to the word that it belongs to.

Of a long text, only the excerpt that the model reads is tokenized.
"""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Encoding, Tokenizer

from raysuite.config.resolved import ResolvedModelSettings
from raysuite.config.schema import ModelSettings
from raysuite.data.dependency_parsing import (
    compute_relation_tags,
    encode_relation_tags,
    load_parser,
)
from raysuite.data.excerpts import Excerpt, find_excerpt, get_initial_length
from raysuite.data.schema import (
    NO_TAG,
    NO_WORD,
    ParsedToken,
    Span,
    TokenizedDocument,
    WordAlignedDocument,
)
from raysuite.data.special_tokens import NO_SOURCE_INDEX, SpecialTokenTemplate
from raysuite.data.text import StrippedText, find_word_spans, normalize_word, strip_markup

CHARACTERS_PER_TOKEN = 4.5
_MAX_WORD_KEY_LENGTH = 1000  # one unknown token can cover millions of characters
_STRIPPED_LENGTH_GROWTH = 16


class WordTokenizer:
    """A Hugging Face fast tokenizer that aligns tokens with words. It does not import torch."""

    def __init__(
        self,
        definition: str,
        settings: ResolvedModelSettings,
        parser_name: str,
        use_raw_text: bool = False,
    ) -> None:
        """Create a tokenizer from its JSON `definition`.

        With `use_raw_text`, markup is kept and special token strings are parsed, as in
        transformers.
        """
        self._use_raw_text = use_raw_text
        self._definition, self._settings, self._parser_name = definition, settings, parser_name
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # "[SEP]" in a document is five characters of text, not an instruction to the encoder.
        self._tokenizer.encode_special_tokens = not use_raw_text
        self._template = SpecialTokenTemplate(
            self._tokenizer, settings.max_length, settings.window_count
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled `Tokenizer` loses `encode_special_tokens`.
        return WordTokenizer, (
            self._definition,
            self._settings,
            self._parser_name,
            self._use_raw_text,
        )

    def __call__(self, examples: pa.Table) -> list[WordAlignedDocument]:
        """Tokenize each row of `examples`, which has `text` and optionally the span columns."""

        def read_column(name: str, is_used: bool = True) -> list[Any]:
            """Return the column's values, or None for each row if it is absent or unused."""
            should_read = is_used and name in examples.column_names
            return examples[name].to_pylist() if should_read else [None] * len(examples)

        texts, aspects = read_column("text"), read_column("aspect", self._settings.reads_aspects)
        parses = read_column("parse", self._settings.reads_parses)
        if self._settings.reads_parses:
            parses = self._fill_missing_parses(texts, parses)
        max_short_length = get_initial_length(self._template.max_text_tokens)
        short_texts = {
            index: self.strip_text(text)
            for index, text in enumerate(texts)
            if len(text) <= max_short_length
        }
        encodings = iter(
            self._tokenizer.encode_batch(
                [stripped.text for stripped in short_texts.values()], add_special_tokens=False
            )
        )
        documents = []
        rows = zip(texts, aspects, read_column("opinions"), parses, strict=True)
        for index, (text, aspect, opinions, parse) in enumerate(rows):
            if stripped := short_texts.get(index):
                excerpt = Excerpt.from_encoding(
                    stripped.text, [(0, len(stripped.text))], next(encodings)
                )
                documents.append(self._build_document(stripped, excerpt, aspect, opinions, parse))
            else:
                documents.append(self._tokenize_long_text(text, aspect, opinions, parse))
        return documents

    def strip_text(self, text: str, max_length: int = sys.maxsize) -> StrippedText:
        """Return up to `max_length` characters of the text that a document's spans refer to."""
        if self._use_raw_text:
            return StrippedText(text[:max_length], [], [], [])
        return strip_markup(text, max_length)

    @cached_property
    def unknown_token_id(self) -> int | None:
        """The id of the unknown token, or None if there is none, as in byte-level tokenizers."""
        model = json.loads(self._definition)["model"]
        token = model.get("unk_token")
        return self._tokenizer.token_to_id(token) if token else model.get("unk_id")

    @property
    def max_tokens(self) -> int:
        return self._template.max_tokens

    def encode_phrase(self, phrase: str) -> np.ndarray:
        """Return the token ids that `phrase` has mid-text, without special tokens."""
        encoding = self._tokenizer.encode(f"a {phrase}", add_special_tokens=False)
        phrase_ids = [
            token_id
            for token_id, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if end > 1
        ]
        return np.array(phrase_ids, dtype=np.int32)

    def convert_ids_to_tokens(self, ids: np.ndarray) -> list[str]:
        return [self._tokenizer.id_to_token(token_id) for token_id in ids.tolist()]

    def build_single_token_documents(self, ids: np.ndarray) -> list[TokenizedDocument]:
        """Return for each of `ids` a document with only that token and the special tokens."""
        templated = self._template.wrap_document(np.zeros(1, dtype=np.int32))
        is_text_token = templated.source_indices != NO_SOURCE_INDEX
        word_index = np.where(is_text_token, 0, NO_WORD)
        return [
            TokenizedDocument(row, word_index)
            for row in np.where(is_text_token, ids[:, None], templated.ids)
        ]

    def _fill_missing_parses(self, texts: list[str], parses: list[Any]) -> list[Any]:
        """Return `parses` with each missing one computed by the dependency parser."""
        unparsed_texts = list(
            {text: None for text, parse in zip(texts, parses, strict=True) if not parse}
        )
        stripped_texts = [strip_markup(text) for text in unparsed_texts]
        parser_inputs = [stripped.text for stripped in stripped_texts]
        new_parses = load_parser(self._parser_name)(parser_inputs) if parser_inputs else []
        mapped_parses = map(_map_parse_to_original, stripped_texts, new_parses)
        parse_by_text = dict(zip(unparsed_texts, mapped_parses, strict=True))
        return [parse or parse_by_text[text] for text, parse in zip(texts, parses, strict=True)]

    def _encode(self, text: str) -> Encoding:
        """Tokenize `text` without special tokens."""
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _tokenize_long_text(
        self,
        text: str,
        aspect: Span | None,
        opinions: list[Span] | None,
        parse: list[ParsedToken] | None,
    ) -> WordAlignedDocument:
        """Strip and tokenize only the part of `text` that fits within the model's token limit."""
        token_count = self._template.max_text_tokens
        length = get_initial_length(token_count)
        while True:
            max_length = (aspect["end"] if aspect else 0) + length
            stripped = self.strip_text(text, max_length)
            anchor = int(_map_spans_to_stripped(stripped, [aspect])[0, 0]) if aspect else 0
            excerpt = find_excerpt(stripped.text, anchor, token_count, self._encode)
            is_sufficient = excerpt.has_tokens_after(anchor, token_count)
            if is_sufficient or len(stripped.text) < max_length:
                break
            length *= _STRIPPED_LENGTH_GROWTH
        document = self._build_document(stripped, excerpt, aspect, opinions, parse)
        _, end = stripped.map_span_to_original(0, excerpt.ranges[-1][1])
        return replace(document, excerpt_end=end if is_sufficient else None)

    def _build_document(
        self,
        stripped: StrippedText,
        excerpt: Excerpt,
        aspect: Span | None,
        opinions: list[Span] | None,
        parse: list[ParsedToken] | None,
    ) -> WordAlignedDocument:
        """Add special tokens to `excerpt`, and align its tokens with words, opinions and tags."""
        ids, all_offsets = excerpt.ids, excerpt.map_to_source(excerpt.offsets)
        if aspect is None:
            templated = self._template.wrap_document(ids)
        else:
            aspect_span = _map_spans_to_stripped(stripped, [aspect])[0]
            aspect_tokens = _find_overlapping_tokens(all_offsets, *aspect_span)
            templated = self._template.wrap_aspect_pair(ids, aspect_tokens)
        is_text_token = templated.source_indices != NO_SOURCE_INDEX
        offsets = np.zeros((len(is_text_token), 2), dtype=np.int64)
        offsets[is_text_token] = all_offsets[templated.source_indices[is_text_token]]

        # The margin preserves the full spelling of a word that truncation cuts.
        end = excerpt.offsets[templated.source_indices[is_text_token], 1].max(initial=0) + 100
        spans = excerpt.map_to_source(find_word_spans(excerpt.text[:end]))
        word_index = _find_first_overlapping_spans(offsets, spans)
        is_in_word = word_index != NO_WORD
        is_covered = np.bincount(word_index[is_in_word], minlength=len(spans)) > 0
        word_index[is_in_word] = is_covered.cumsum()[word_index[is_in_word]] - 1
        spans = spans[is_covered]

        has_roles = aspect is not None or self._settings.window_count > 1
        tokens = TokenizedDocument(
            templated.ids, word_index, templated.roles if has_roles else None
        )
        if aspect is not None and parse is not None:
            parse_indices = _find_first_overlapping_spans(
                offsets, _map_spans_to_stripped(stripped, parse)
            )
            tag_ids = encode_relation_tags(
                compute_relation_tags(parse, aspect), self._settings.relations or []
            )
            tokens = replace(tokens, tags=_assign_tags_to_first_tokens(parse_indices, tag_ids))
        return WordAlignedDocument(
            tokens=tokens,
            words=[
                normalize_word(stripped.text[start:end])
                for start, end in _clip_spans(spans).tolist()
            ],
            word_spans=spans,
            token_spans=offsets,
            is_truncated=bool(is_text_token.sum() < len(ids)),
            opinions=_find_overlapping_words(spans, _map_spans_to_stripped(stripped, opinions))
            if opinions
            else None,
        )


def estimate_max_characters(settings: ModelSettings) -> int:
    """Estimate how many characters of one text a model reads; unbounded without `max_length`."""
    if settings.max_length is None:
        return sys.maxsize
    return math.ceil(settings.max_length * settings.window_count * CHARACTERS_PER_TOKEN)


def estimate_token_count(character_count: int, row_count: int, settings: ModelSettings) -> float:
    """Estimate how many tokens a model reads from `row_count` texts of `character_count` in all."""
    return (
        min(character_count, row_count * estimate_max_characters(settings)) / CHARACTERS_PER_TOKEN
    )


def _clip_spans(spans: np.ndarray) -> np.ndarray:
    """Shorten each of the (spans, 2) character spans to at most `_MAX_WORD_KEY_LENGTH`."""
    return np.minimum(spans, spans[:, :1] + _MAX_WORD_KEY_LENGTH)


def _map_spans_to_stripped(stripped: StrippedText, spans: Sequence[Span]) -> np.ndarray:
    """Map `spans` of the original text to (spans, 2) offsets in the text without markup."""
    return stripped.map_offsets_to_stripped(
        np.array([(span["start"], span["end"]) for span in spans])
    )


def _map_parse_to_original(stripped: StrippedText, parse: list[ParsedToken]) -> list[ParsedToken]:
    """Map the spans of `parse` from the stripped to the original text in place, and return it."""
    for token in parse:
        token["start"], token["end"] = stripped.map_span_to_original(token["start"], token["end"])
    return parse


def _find_overlapping_tokens(offsets: np.ndarray, start: int, end: int) -> range:
    """Return the indices of the tokens whose `offsets` overlap the characters [start, end)."""
    first_index = int(np.searchsorted(offsets[:, 1], start, side="right"))
    return range(first_index, max(int(np.searchsorted(offsets[:, 0], end)), first_index))


def _find_first_overlapping_spans(offsets: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return the index of the first of the sorted `spans` that each token overlaps, or NO_WORD."""
    starts, ends = offsets.T
    span_indices = spans[:, 1].searchsorted(starts, side="right")
    span_starts = np.concatenate([spans[:, 0], [sys.maxsize]])
    return np.where(
        (span_starts[span_indices] < ends) & (starts < ends), span_indices, NO_WORD
    ).astype(np.int32)


def _find_overlapping_words(word_spans: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return the indices of the `word_spans` that overlap any of `spans`."""
    overlaps = (word_spans[:, :1] < spans[:, 1]) & (spans[:, 0] < word_spans[:, 1:])
    return np.flatnonzero(overlaps.any(axis=1))


def _assign_tags_to_first_tokens(parse_indices: np.ndarray, tag_ids: np.ndarray) -> np.ndarray:
    """Return a tag id per token, set on the first subword of each parsed token, else NO_TAG."""
    tags = np.full(len(parse_indices), NO_TAG, dtype=np.int32)
    unique_indices, first_tokens = np.unique(parse_indices, return_index=True)
    is_parsed = unique_indices != NO_WORD
    tags[first_tokens[is_parsed]] = tag_ids[unique_indices[is_parsed]]
    return tags
