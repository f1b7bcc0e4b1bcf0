"""Tokenization of aspects, opinion words and dependency parses."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors
from tokenizers.processors import TemplateProcessing

from raysuite.data.dependency_parsing import FIXED_TAGS, compute_relation_tags
from raysuite.data.schema import NO_TAG, NO_WORD, TokenRole
from raysuite.data.special_tokens import SpecialTokenTemplate
from tests.aspect_reviews import to_example_table
from tests.tiny_models import build_tokenizer, create_word_tokenizer


@pytest.fixture(scope="module", params=["wordpiece", "bytes", "metaspace"])
def definition(request):
    return build_tokenizer(request.param).to_str()


def find_span(text, term, search_start=0):
    start = text.index(term, search_start)
    return {"start": start, "end": start + len(term)}


def tokenize_example(definition, max_length=100, head="spc", **example):
    return create_word_tokenizer(definition, max_length, head)(pa.Table.from_pylist([example]))[0]


def get_words_with_role(document, role):
    word_indices = document.tokens.word_index[document.tokens.roles == role]
    return [document.words[index] for index in dict.fromkeys(word_indices) if index != NO_WORD]


def test_aspect_pair_matches_tokenizer_pair_encoding():
    tokenizer, text = build_tokenizer("wordpiece"), "The keyboard lid is great"
    document = tokenize_example(
        tokenizer.to_str(), text=text, aspect=find_span(text, "keyboard lid")
    )
    expected = tokenizer.encode(text, "keyboard lid")
    assert document.tokens.ids.tolist() == expected.ids
    assert (document.tokens.roles >= TokenRole.ASPECT_QUERY).astype(
        int
    ).tolist() == expected.type_ids


def test_template_adds_roberta_second_separator_only_in_pair():
    tokenizer = build_tokenizer("bytes")
    tokenizer.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 0))
    templated = SpecialTokenTemplate(
        Tokenizer.from_str(tokenizer.to_str()), 20, 1
    ).wrap_aspect_pair(np.array([7, 8]), range(1, 2))
    assert templated.ids.tolist() == [0, 7, 8, 2, 2, 8, 2]
    assert templated.ids[templated.roles <= TokenRole.SEP].tolist() == [0, 7, 8, 2]


def test_tokenizer_maps_spans_from_text_with_markup(definition):
    text = "<p>Lid &amp; strap:</p><br>the <b>lid</b> is <i>not great</i>"
    spans = {"aspect": find_span(text, "<b>lid</b>"), "opinions": [find_span(text, "not great")]}
    document = tokenize_example(definition, text=text, **spans)
    assert get_words_with_role(document, TokenRole.LEFT_CONTEXT) == [
        "lid",
        "&",
        "strap",
        ":",
        "the",
    ]
    assert get_words_with_role(document, TokenRole.ASPECT) == ["lid"]
    assert [document.words[index] for index in document.opinions] == ["not", "great"]


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 30), st.integers(16, 40))
def test_tokenizer_truncates_around_aspect(definition, left_count, right_count, length, max_length):
    prefix, term = "it " * left_count, " ".join(["lid"] * length)
    text = f"{prefix}{term}{' is' * right_count}"
    document = tokenize_example(definition, max_length, text=text, aspect=find_span(text, term))
    ids, roles = document.tokens.ids, document.tokens.roles
    assert set(get_words_with_role(document, TokenRole.ASPECT)) == {"lid"}
    assert ids[roles == TokenRole.ASPECT_QUERY].tolist() == ids[roles == TokenRole.ASPECT].tolist()
    assert len(ids) == max_length if document.is_truncated else len(ids) <= max_length
    if min(left_count, right_count) > max_length:
        assert (
            abs(sum(roles == TokenRole.LEFT_CONTEXT) - sum(roles == TokenRole.RIGHT_CONTEXT)) <= 1
        )


def test_tokenizer_distinguishes_truncated_from_absent_opinions(definition):
    text = "lid " + "is " * 50 + "great"
    aspect, opinions = find_span(text, "lid"), [find_span(text, "great")]
    assert (
        len(tokenize_example(definition, 16, text=text, aspect=aspect, opinions=opinions).opinions)
        == 0
    )
    assert (
        tokenize_example(definition, 16, text=text, aspect=aspect, opinions=None).opinions is None
    )


def test_word_removal_preserves_aspect_query(definition):
    text = "the lid is great"
    tokens = tokenize_example(definition, text=text, aspect=find_span(text, "lid")).tokens
    query = tokens.ids[tokens.roles >= TokenRole.SEP].tolist()
    for edited, words in [(tokens.remove_words([1, 3]), {0, 2}), (tokens.keep_words([3]), {3})]:
        assert set(edited.word_index) - {NO_WORD} == words
        assert edited.ids[edited.roles >= TokenRole.SEP].tolist() == query


def build_example_and_tags(tokens, heads, relations, aspect):
    record = {"tokens": tokens.split(), "heads": heads, "deprels": relations.split()}
    (example,) = to_example_table([record | {"aspect": aspect, "opinions": []}]).to_pylist()
    return example, compute_relation_tags(example["parse"], example["aspect"])


def test_compute_relation_tags_reroots_tree_at_aspect():
    sentence = ("my tent felt roomy !", [2, 4, 4, 0, 4], "poss nsubj cop ROOT punct")
    assert build_example_and_tags(*sentence, [1, 2])[1] == [
        "poss",
        "<blank>",
        "<2>",
        "nsubj",
        "<blank>",
    ]
    chain = ("a b c d e f . z", [0, 1, 2, 3, 4, 5, 6, 0], "ROOT x x x x x punct ROOT")
    unconnected = ["<unconnected>"] * 3
    assert build_example_and_tags(*chain, [0, 1])[1] == [
        "<blank>",
        "x",
        "<2>",
        "<3>",
        "<4>",
        *unconnected,
    ]
    assert build_example_and_tags(*chain, [1, 3])[1][:5] == ["x", "<blank>", "<blank>", "x", "<2>"]


def test_relation_tags_depend_on_occurrence_and_mark_first_tokens(definition):
    sentence = ("keyboard beats keyboard", [2, 0, 2], "nsubj ROOT strange")
    actual = []
    for aspect in ([0, 1], [2, 3]):
        tokens = tokenize_example(
            definition, head="rgat", **build_example_and_tags(*sentence, aspect)[0]
        ).tokens
        tagged_indices = np.flatnonzero(tokens.tags != NO_TAG)
        assert tagged_indices.tolist() == [
            tokens.word_index.tolist().index(word) for word in range(3)
        ]
        actual.append([[*FIXED_TAGS, "det", "nsubj"][tag] for tag in tokens.tags[tagged_indices]])
    assert actual == [["<blank>", "nsubj", "<2>"], ["<2>", "<unknown>", "<blank>"]]


@pytest.mark.parametrize(("ending", "ids"), [("", []), (" [SEP] [CLS]", [2, 0])])
def test_template_supports_any_number_of_trailing_special_tokens(ending, ids):
    tokenizer = build_tokenizer("wordpiece")
    tokenizer.post_processor = TemplateProcessing(
        f"$A{ending}", f"$A $B{ending}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    assert SpecialTokenTemplate(tokenizer, 16, 1).wrap_document(np.array([7])).ids.tolist() == [
        7,
        *ids,
    ]
