"""Reading of word lists, and insertion of a word into a tokenized document."""

import numpy as np
import pyarrow as pa
import pytest

from raysuite import UserError
from raysuite.data.readers.word_files import read_word_list
from raysuite.data.schema import NO_TAG, TokenRole
from raysuite.explanations.substitutes import SubstitutionGroup
from raysuite.training.repair import RepairTransform
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.tiny_models import build_tokenizer, create_word_tokenizer


def build_small_tokenizer(tokenizer_type="wordpiece", max_length=64, head="aan"):
    return create_word_tokenizer(build_tokenizer(tokenizer_type).to_str(), max_length, head)


def tokenize_text(tokenizer, text):
    return tokenizer(pa.table({"text": [text]}))[0]


def test_read_word_list_normalizes_and_deduplicates(tmp_path):
    content = "\ufeffBoston\r\n\r\n  New   York \r\nDoesn’t\rboston\nU.S.\nu.s.\n8\n!"
    (path := tmp_path / "words.txt").write_bytes(content.encode())
    assert read_word_list(path) == ["boston", "new york", "doesn't", "u.s.", "8", "!"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"good\nboston, 8", "line 2: 'boston, 8' has 3 words"),
        (b"\n \n", "lists no words"),
        ("boston".encode("utf-16"), "Save it as UTF-8"),
        ("\n".join(map(str, range(1001))).encode(), "over 1,000 words"),
    ],
    ids=range(4),
)
def test_read_word_list_error_includes_cause(tmp_path, content, cause):
    (path := tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_word_list(path)


@pytest.mark.parametrize("tokenizer_type", ["wordpiece", "bytes", "metaspace"])
def test_insert_word_matches_tokenization_of_edited_text(tokenizer_type):
    tokenizer = build_small_tokenizer(tokenizer_type)
    tokens = tokenize_text(tokenizer, "The wonderful lamp").tokens
    for relative_position, text in [
        (0.3, "The on Tuesday wonderful lamp"),
        (0.99, "The wonderful lamp on Tuesday"),
    ]:
        edited = tokens.insert_word(tokenizer.encode_phrase("on Tuesday"), relative_position, 64)
        assert edited.ids.tolist() == tokenize_text(tokenizer, text).tokens.ids.tolist()


@pytest.mark.parametrize("head", ["aan", "rgat"])
def test_insert_word_preserves_max_tokens_and_aspect(head):
    tokenizer, records = build_small_tokenizer(max_length=14, head=head), generate_aspect_records(3)
    ids = tokenizer.encode_phrase("Tuesday")
    for document in tokenizer(
        to_example_table([record | {"aspect": [1, 3]} for record in records])
    ):
        for relative_position in np.arange(0, 1, 0.1):
            original = document.tokens
            edited = document.tokens.insert_word(ids, relative_position, 14)
            assert len(edited) == tokenizer.max_tokens == 14 and edited.ids[-1] == original.ids[-1]
            assert edited.ids[edited.word_index == len(document.words)].tolist() == ids.tolist()
            if head == "rgat":
                expected, actual = (
                    tokens.ids[tokens.roles == TokenRole.ASPECT] for tokens in (original, edited)
                )
                assert expected.tolist() == actual.tolist() and (np.diff(edited.roles) >= 0).all()
                assert len(edited.tags) == 14


@pytest.mark.parametrize("tokenizer_type", ["wordpiece", "bytes", "metaspace"])
def test_replace_words_matches_tokenization_of_edited_text(tokenizer_type):
    tokenizer = build_small_tokenizer(tokenizer_type)
    tokens = tokenize_text(tokenizer, "It arrived on Tuesday at home").tokens
    original_ids = tokens.ids.tolist()
    for word_indices, phrase, text in [
        ([3], "Wednesday", "It arrived on Wednesday at home"),
        ([2, 3], "a", "It arrived a at home"),
    ]:
        edited = tokens.replace_words(np.array(word_indices), tokenizer.encode_phrase(phrase), 64)
        assert edited.ids.tolist() == tokenize_text(tokenizer, text).tokens.ids.tolist()
    edited = tokens.replace_words(np.array([0]), tokenizer.encode_phrase("Wednesday"), len(tokens))
    assert (len(edited), edited.ids[-1]) == (len(tokens), original_ids[-1])
    assert tokens.ids.tolist() == original_ids


def test_replace_words_preserves_aspect_and_tags():
    tokenizer = build_small_tokenizer(head="rgat")
    (document,) = tokenizer(to_example_table([generate_aspect_records(1)[0] | {"aspect": [1, 2]}]))
    tokens, ids = document.tokens, tokenizer.encode_phrase("Wednesday")
    assert tokens.replace_words(np.array([1]), ids, 64) is tokens
    edited = tokens.replace_words(np.array([0]), ids, 64)
    assert (np.diff(edited.roles) >= 0).all()
    assert (
        edited.tags[edited.tags != NO_TAG].tolist() == tokens.tags[tokens.tags != NO_TAG].tolist()
    )


def test_substitution_repair_makes_word_and_substitute_indistinguishable():
    tokenizer, days = build_small_tokenizer(), ["tuesday", "monday"]
    group = SubstitutionGroup(days, list(map(tokenizer.encode_phrase, days)), {("on", ".")})
    transform = RepairTransform(["tuesday"], "substitution", 0, tokenizer, [group])

    def list_variants(text):
        document = tokenize_text(tokenizer, text)
        return [tuple(transform(row, document)[0].ids) for row in range(100)]

    def get_ids(text):
        return tuple(tokenize_text(tokenizer, text).tokens.ids)

    variants = list_variants("It came on Tuesday.")
    assert variants == list_variants("It came on Monday.")
    assert {get_ids(f"It came on {day}.") for day in (*days, "")} <= set(variants)
    # Outside the shared contexts, the listed word is removed and a substitute is kept.
    assert list_variants("A Tuesday lamp") == list_variants("A lamp")
    assert get_ids("A lamp") not in list_variants("A Monday lamp")


def test_repair_methods_apply_their_token_edits():
    tokenizer = build_small_tokenizer()
    document, without_phrase = (
        tokenize_text(tokenizer, text) for text in ("A lamp on Tuesday on it", "A lamp on it")
    )

    def apply_repair(method, row=0):
        return RepairTransform(["on tuesday"], method, 0, tokenizer)(row, document)

    assert apply_repair("penalty")[0] is document.tokens and apply_repair("penalty")[
        1
    ].tolist() == [2, 3]
    assert apply_repair("removal")[0].ids.tolist() == without_phrase.tokens.ids.tolist()
    lengths = [len(apply_repair("insertion", row)[0]) for row in range(200)]
    assert set(lengths) == {len(without_phrase.tokens), len(document.tokens)}
    assert 70 < lengths.count(len(without_phrase.tokens)) < 130
    all_words_repair = RepairTransform(["a", "lamp", "on", "it"], "insertion", 0, tokenizer)
    for row in range(6):
        ids = all_words_repair(row, without_phrase)[0].ids
        assert (ids[0], ids[-1]) == (without_phrase.tokens.ids[0], without_phrase.tokens.ids[-1])
