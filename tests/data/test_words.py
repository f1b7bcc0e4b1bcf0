import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysuite.data.schema import NO_WORD
from raysuite.data.text import normalize_word, strip_markup
from tests.tiny_models import build_tokenizer, create_word_tokenizer


def build_text_table(*texts):
    return pa.table({"text": texts})


@pytest.fixture(scope="module", params=["wordpiece", "bytes", "metaspace"])
def definition(request):
    return build_tokenizer(request.param).to_str()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It doesn't; DOESN’T!", ["it", "doesn't", ";", "doesn't", "!"]),
        ("'Quoted' sci-fi - U.S. 3.5", ["'", "quoted", "'", "sci-fi", "-", "u.s.", "3.5"]),
        ("Bad.<br /><br />Very<BR>bad", ["bad", ".", "very", "bad"]),
        ('<p class="x">un<b>real</b> &amp; don&#39;t</p>', ["unreal", "&", "don't"]),
        ("a<b and c>d <3", ["a", "<", "b", "and", "c", ">", "d", "<", "3"]),
        ("don‘t<!-- x --> dis\u00adliked isn&amp;#39;t", ["don't", "disliked", "isn't"]),
        ("<script>x", ["<", "script", ">", "x"]),
        ("Café  很好 👍🏽", ["café", "很", "好", "👍🏽"]),
    ],
)
def test_tokenizer_splits_words_and_strips_markup(definition, text, expected):
    assert create_word_tokenizer(definition, 100)(build_text_table(text))[0].words == expected


@pytest.mark.parametrize(
    "text",
    [
        "यह बहुत अच्छा है",
        "هذا المنتج رائعٌ جدًا",
        "Ещё очень-очень хорош",
        "정말 좋은 제품",
        "İyi Größe cafe\u0301",
    ],
)
def test_word_spans_are_correct_for_non_english_scripts(definition, text):
    (document,) = create_word_tokenizer(definition, 200)(build_text_table(text))
    assert [text[start:end] for start, end in document.word_spans] == text.split()


def test_word_spans_map_back_to_original_text(definition):
    text = "<i>So</i> good<br /><br />don&#39;t <b>stop</b>"
    (document,) = create_word_tokenizer(definition, 100)(build_text_table(text))
    spans = [strip_markup(text).map_span_to_original(*span) for span in document.word_spans]
    assert [text[start:end] for start, end in spans] == ["So", "good", "don&#39;t", "stop"]


def test_truncation_keeps_special_tokens_and_full_word_spelling(definition):
    long, short = create_word_tokenizer(definition, 5)(build_text_table("it xqzxqzxqz after", "it"))
    assert (long.is_truncated, short.is_truncated) == (True, False)
    assert long.words == ["it", "xqzxqzxqz"] or long.words == ["it"]
    assert (len(long.tokens), long.tokens.ids[0], long.tokens.ids[-1]) == (5, 0, 2)
    assert long.tokens.word_index[[0, -1]].tolist() == [NO_WORD, NO_WORD]


def test_unpickled_tokenizer_encodes_special_token_strings_as_text(definition):
    tokenizer = pickle.loads(pickle.dumps(create_word_tokenizer(definition, 100)))
    (document,) = tokenizer(build_text_table("a [SEP] b [PAD]"))
    assert not np.isin(document.tokens.ids[1:-1], [0, 1, 2]).any()


@given(st.lists(st.text(max_size=6) | st.sampled_from([" ", "<br>", "&lt;", "n't"])).map("".join))
def test_every_word_has_ordered_tokens_and_valid_span(definition, text):
    (document,) = create_word_tokenizer(definition, 24)(build_text_table(text))
    word_indices = document.tokens.word_index[document.tokens.word_index != NO_WORD]
    assert sorted(set(word_indices)) == list(range(len(document.words)))
    assert (np.diff(word_indices) >= 0).all()
    stripped = strip_markup(text)
    for word, span in zip(document.words, document.word_spans, strict=True):
        start, end = stripped.map_span_to_original(*span)
        assert normalize_word(strip_markup(text[start:end]).text) == word
