"""A minimal case for each TextFlint defect. test_textflint.py reproduces the real defects."""

import pytest

from raysuite.data.text import TextAlignment
from raysuite.perturbation.types import TransformOutput
from raysuite.perturbation.validation import reject_inapplicable_row, validate_variant
from tests.perturbation.source_rows import LEXICON, get_span_texts, make_source_row

SHARED_OPINION = "The [lid] and the <strap> are {great} ."
TWO_ASPECTS = "The [lid] is {great} and the <strap> is (good) ."


def validate_text(test_name, markup, text, aspect=None, label="positive"):
    return validate_variant(
        test_name, make_source_row(markup, label), TransformOutput(text, aspect), LEXICON
    )


@pytest.mark.parametrize(
    ("test_name", "markup", "text", "expected_reason"),
    [
        (
            "RevNon",
            SHARED_OPINION,
            "The lid but the strap are not great.",
            "own opinion was changed",
        ),
        ("RevNon", SHARED_OPINION, "The lid and the strap are poor.", "own opinion was changed"),
        (
            "RevNon",
            SHARED_OPINION,
            "The lid and the strap are barely great.",
            "own opinion was changed",
        ),
        (
            "RevNon",
            "A (good) <strap> with a {great} [lid]",
            "A not good strap with a great lid",
            "may reach",
        ),
        (
            "AddDiff",
            TWO_ASPECTS,
            "The lid is great and the strap is good , but the lids are poor.",
            "names the target",
        ),
        ("RevTgt", "The [lid] is {good} and {sturdy}", "The lid is bad and sturdy", "not reversed"),
        ("RevTgt", "The [bread] is {fresh}", "The bread is salty", "may not be the opposite"),
        ("RevTgt", "The [lid] could be {good}", "The lid could be bad", "a wish"),
        ("RevTgt", "A {good} but {poor} [lid]", "A bad but great lid", "not known to carry"),
        (
            "RevTgt",
            "A {good} [lid] , so I ordered ten more",
            "A bad lid, so I ordered ten more",
            "rest of the text",
        ),
        (
            "RevNon",
            "The [lid] is {good} and {sturdy}",
            "The lid is good but sturdy",
            "parts the target",
        ),
        ("SwapNum", "I rate it a 10", "I rate it a 2", "rating was changed"),
        ("RevTgt", "The [lid] is never {great}", "The lid is never not great", "double negation"),
        (
            "RevTgt",
            "I love it, the [lid] is {good}",
            "I love it, the lid is bad",
            "unmarked opinion",
        ),
        ("RevTgt", "The [DELETE key] is {not bad}", "The DELETE key is DELETE bad", "marker"),
        ("RevTgt", "A {good} [good lid]", "A bad bad lid", "aspect was changed"),
        ("Typos", TWO_ASPECTS, "The lfd is great and the strap is good.", "aspect was changed"),
        ("Typos", "It is not good", "It is nt9 good", "negation came or went"),
        ("SwapNum", "I give it 5 stars", "I give it 1 stars", "rating was changed"),
        ("SwapNum", "A 9/10 film", "A 2/10 film", "rating was changed"),
        ("DoubleDenial", "I was impressed", "I was not impressed", "not denied twice"),
        ("DoubleDenial", "It is not great", "It is not not bad", "third negation"),
        ("mine", "It is good", " ", "no words"),
    ],
)
def test_validate_variant_rejects_invalid_output_with_reason(
    test_name, markup, text, expected_reason
):
    variant = validate_text(test_name, markup, text)
    assert expected_reason in variant.rejection_reason and variant.text == text


def test_validate_variant_removes_delete_marker():
    variant = validate_text(
        "RevTgt", "The [lid] is {not good} .", "The lid is DELETE good.", label="negative"
    )
    assert (variant.text, variant.label) == ("The lid is good.", "positive")
    assert variant.repairs == ["a leftover marker"]
    assert get_span_texts(variant.text, variant.aspect, *variant.opinions) == ["lid", "good"]


def test_validate_variant_realigns_span_of_repeated_aspect():
    markup, text = "A (great) <lid> , and a {sturdy} [lid] .", "A not great lid, but a sturdy lid."
    variant = validate_text("RevNon", markup, text, {"start": 12, "end": 15})
    assert (variant.aspect, variant.repairs) == ({"start": 30, "end": 33}, ["a shifted span"])
    assert not validate_text("RevNon", markup, text, variant.aspect).repairs


def test_validate_variant_restores_truncated_last_character():
    variant = validate_text("AddDiff", "A {great} [lid]", "A great li, but the strap is poor.")
    assert variant.text == "A great lid, but the strap is poor."
    assert (variant.repairs, variant.label) == (["a lost last character"], "positive")
    assert not validate_text(
        "AddDiff", "A {great} [lid].", "A great lid, but the strap is poor."
    ).repairs


def test_validate_variant_accepts_valid_output_with_opinion_spans():
    reversed_target = validate_text(
        "RevTgt", TWO_ASPECTS, "The lid is not great but the strap is good."
    )
    assert (
        reversed_target.label,
        get_span_texts(reversed_target.text, *reversed_target.opinions),
    ) == ("negative", ["not great"])
    assert (
        validate_text("RevTgt", "The [lid] is {sturdy}", "The lid is unsturdy").label == "negative"
    )
    assert (
        validate_text(
            "RevTgt", "The [lid] is {poor}", "The lid is not poor", label="negative"
        ).label
        == "positive"
    )
    assert (
        "no praise"
        in validate_text(
            "RevTgt", "A {poor} [lid]", "A not poor lid", label="negative"
        ).rejection_reason
    )
    reversed_non_targets = validate_text(
        "RevNon", TWO_ASPECTS, "The lid is great but the strap is bad."
    )
    assert (
        reversed_non_targets.label,
        get_span_texts(reversed_non_targets.text, *reversed_non_targets.opinions),
    ) == ("positive", ["great"])
    assert not validate_text("SwapNum", "It lasted 5 days", "It lasted 3 days").rejection_reason
    assert not validate_text("Contraction", "It can not stand", "It can't stand").rejection_reason


def test_validate_variant_accepts_detokenization_only_for_control_test():
    markup, text = "I do n't mind the [lid] .", "I don't mind the lid."
    assert validate_text("Typos", markup, text).text is None
    control = validate_text("Detokenise", markup, text)
    assert get_span_texts(control.text, control.aspect) == ["lid"]


def test_reject_inapplicable_row_returns_reason():
    assert (
        "neutral"
        in reject_inapplicable_row(
            "RevTgt", make_source_row(TWO_ASPECTS, "neutral")
        ).rejection_reason
    )
    assert (
        "no other aspect"
        in reject_inapplicable_row("RevNon", make_source_row("A {great} [lid]")).rejection_reason
    )
    assert (
        "no opinion words"
        in reject_inapplicable_row("AddDiff", make_source_row("A [lid]")).rejection_reason
    )
    assert (
        reject_inapplicable_row("RevNon", make_source_row(TWO_ASPECTS))
        is reject_inapplicable_row("Typos", make_source_row("A [lid]"))
        is None
    )


def test_alignment_preserves_span_inside_word():
    alignment = TextAlignment("My  touchpad works", "Oh, MY TOUCHPAD WORKS")
    assert get_span_texts(
        alignment.after.text, alignment.map_unchanged_span({"start": 9, "end": 12})
    ) == ["PAD"]
