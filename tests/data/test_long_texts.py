"""Tokenizing an excerpt of a long text has a bounded cost and matches full tokenization."""

import numpy as np
import pyarrow as pa
import pytest

from raysuite.data import tokenization
from raysuite.data.readers.absa.spans import find_term_spans
from raysuite.data.synthetic import generate_reviews
from raysuite.data.text import build_elided_text, has_words, strip_markup
from raysuite.data.tokenization import WordTokenizer
from tests.tiny_models import build_tokenizer, create_tiny_settings

PROSE = " ".join(generate_reviews(200)["text"].to_pylist())
LONG_TEXTS = {
    "prose": PROSE,
    "no_whitespace": "abcdefg" * 2000,
    "cjk": "这个产品非常好用。" * 800,
    "whitespace": " \n\t" * 4000,
    "control_characters": "\u200b" * 12_000,
    "tags": "<b></b>" * 2500,
    "tags_and_spaces": "<b> </b>" * 4000,
    "html": "<p>An <b>awful</b> lamp &amp; more</p>" * 400,
    "long_words": ("x" * 150 + " ") * 100,
}


@pytest.fixture(scope="module", params=["wordpiece", "bytes", "metaspace"])
def definition(request):
    return build_tokenizer(request.param).to_str()


def tokenize_example(definition, head, example, window_count=1):
    tokenizer = WordTokenizer(definition, create_tiny_settings(head, windows=window_count), "")
    return tokenizer(pa.Table.from_pylist([example]))[0]


def describe_document(document):
    arrays = document.tokens.ids, document.tokens.word_index, document.token_spans
    # Truncation may cut the outermost words, whose spelling is kept only up to a margin.
    words = document.word_spans[1:-1].tolist(), document.words[1:-1]
    return *map(np.ndarray.tolist, arrays), *words, document.is_truncated


@pytest.mark.parametrize("long_text", LONG_TEXTS.values(), ids=LONG_TEXTS)
@pytest.mark.parametrize("head", ["aan", "spc"])
def test_excerpt_tokenization_matches_full_tokenization(definition, monkeypatch, long_text, head):
    prefix = f"Oh {long_text} the "
    aspect = {"start": len(prefix), "end": len(prefix) + 4}
    examples = [{"text": f"{prefix}lamp {end}", "aspect": aspect} for end in ("is bad", long_text)]
    window_count = 3 if head == "aan" else 1
    actual = [tokenize_example(definition, head, example, window_count) for example in examples]
    for example, document in zip(examples, actual, strict=True):
        truncated_example = example | {"text": example["text"][: document.excerpt_end] + "…"}
        if document.excerpt_end:
            truncated_document = tokenize_example(definition, head, truncated_example, window_count)
            assert describe_document(truncated_document) == describe_document(document)

    monkeypatch.setattr(tokenization, "get_initial_length", lambda token_count: 10**9)
    expected = [tokenize_example(definition, head, example, window_count) for example in examples]
    assert list(map(describe_document, actual)) == list(map(describe_document, expected))


@pytest.mark.parametrize("name", ["prose", "no_whitespace", "cjk", "whitespace", "tags", "html"])
@pytest.mark.parametrize("head", ["aan", "spc"])
def test_tokenizer_encodes_bounded_excerpt_of_huge_text(monkeypatch, name, head):
    lengths, encode = [], WordTokenizer._encode
    monkeypatch.setattr(
        WordTokenizer, "_encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    text = LONG_TEXTS[name] * (10**6 // len(LONG_TEXTS[name])) + " lamp"
    example = {"text": text, "aspect": {"start": len(text) - 4, "end": len(text)}}
    document = tokenize_example(build_tokenizer("wordpiece").to_str(), head, example)
    assert 0 < sum(lengths) < 50_000
    assert max(map(len, document.words)) <= 1000
    assert document.is_truncated or document.words[-1] == "lamp"


def test_strip_markup_with_max_length_returns_prefix():
    text = "<b>a</b><i></i> &amp;amp; b<br> <p>c &lt;d"
    stripped = strip_markup(text)
    for length in range(len(stripped.text) + 2):
        prefix = strip_markup(text, length)
        assert prefix.text == stripped.text[:length]
        for end in range(1, len(prefix.text) + 1):
            assert prefix.map_span_to_original(end - 1, end) == stripped.map_span_to_original(
                end - 1, end
            )
    assert has_words(" " * 5000 + "a") and not has_words(" <b></b>\u200b" * 5000)


def test_strip_markup_handles_long_tag_runs():
    for tags, expected in [("<br /> ", " "), ("<b></b>", ""), ("<b> </b>", " " * 11_000)]:
        text = f"good{tags * 11_000}lamp"
        stripped = strip_markup(text, len(expected) + 6)
        assert stripped.text == f"good{expected}la"
        assert (
            stripped.map_span_to_original(len(stripped.text) - 2, len(stripped.text))[0]
            == len(text) - 4
        )


def test_find_term_spans_matches_across_chunks():
    for padding in ("ﬁ" * 4093 + " ", " " * 9000, "<b>x</b> " * 3000):
        text = f"{padding}Café  Lamp and {padding}cafe\u0301 lamp"
        matches = [text[span["start"] : span["end"]] for span in find_term_spans(text, "café lamp")]
        assert matches == ["Café  Lamp", "cafe\u0301 lamp"]


def test_build_elided_text_keeps_words_and_drops_long_gaps():
    text = " " * 5000 + "good" + "<b></b>" * 5000 + "lamp" + "!" * 5000
    spans = [(text.index(word), text.index(word) + 4) for word in ("good", "lamp")]
    elided = build_elided_text(text, [index for span in spans for index in span])
    assert len(elided.text) < 1000 and elided.text.count("…") == 3
    words = [elided.text[elided.map_index(start) : elided.map_index(end)] for start, end in spans]
    assert words == ["good", "lamp"]
    assert build_elided_text("A good lamp", [2, 6]).text == "A good lamp"
