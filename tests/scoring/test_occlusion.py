"""Tests of occlusion against known logit functions and against rescoring modified text."""

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from scipy.special import expit

import raysuite
from raysuite.cli.display import print_explanation
from raysuite.config.schema import AuditSettings
from raysuite.data.schema import NO_WORD, TokenizedDocument
from raysuite.explanations.occlusion import (
    EXPLAIN_BUDGET,
    REPORT_BUDGET,
    OcclusionBudget,
    OcclusionMeasurement,
    measure_occlusion,
    rank_deletion_candidates,
)
from raysuite.report.heat_maps import build_shaded_segments, pack_gallery, summarize_evidence
from raysuite.report.pages import render_explanation_page
from tests.external_models import save_external_classifier
from tests.scoring.helpers import ASPECT_EXAMPLES, build_untrained_scorer

TEXT = "The lamp doesn't work, but the lid is superb"


def explain_with_logit_function(compute_logit, text, max_deletions=100, weights=None):
    """Explain `text` for a binary model whose logit is `compute_logit(words)`."""
    words = text.split()
    indices = np.arange(len(words))

    def predict(documents):
        logits = [compute_logit([words[index] for index in tokens.ids]) for tokens in documents]
        return expit(np.outer(logits, [-1, 1]))

    tokens = TokenizedDocument(indices, indices)
    ranking = rank_deletion_candidates(
        tokens, [np.ones(len(words)) if weights is None else weights]
    )
    measurement = OcclusionMeasurement(tokens, predict([tokens])[0], ranking, max_deletions)
    measure_occlusion([measurement], predict)
    starts = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist()
    entries = [
        {"word": word, "start": start, "end": start + len(word), "weight": 1 / len(words)}
        for word, start in zip(words, starts, strict=False)
    ]
    metadata = {"prediction": "positive", "confidence": 0.9, "truncated": False, "trust": None}
    spans = {"text": text, "aspect": None, "opinions": [], "concepts": []}
    return measurement.add_to_description(
        {"words": entries, "method": "occlusion"} | metadata | spans
    )


def score_negation(words):
    return -3 * ("bad" in words) + 6 * ({"not", "bad"} <= set(words)) - ("pricey" in words)


def get_word_values(explanation, key):
    return [word[key] for word in explanation["words"]]


def predict_text(scorer, text):
    (document,) = scorer.tokenizer(pa.table({"text": [text]}))
    return scorer.predict_probabilities([document.tokens])[0]


def test_occlusion_separates_supporting_and_opposing_words():
    explanation = explain_with_logit_function(score_negation, "not bad though pricey")
    assert get_word_values(explanation, "evidence") == approx([6, 3, 0, -1])
    assert get_word_values(explanation, "effect") == approx(expit(2) - expit([-4, -1, 2, 3]))
    assert get_word_values(explanation, "weight") == approx([2 / 3, 1 / 3, 0, 0])
    assert summarize_evidence(explanation) == (
        [("not", "-86.3"), ("bad", "-61.2")],
        [("pricey", "+7.2")],
        "",
    )


def test_terminal_page_and_gallery_show_supporting_and_opposing_words(capsys):
    explanation = explain_with_logit_function(score_negation, "not bad though pricey")
    print_explanation(explanation)
    assert (
        "Supporting: not (-86.3)  bad (-61.2)\nOpposing: pricey (+7.2)" in capsys.readouterr().out
    )
    opposing = [segment for segment in build_shaded_segments(explanation) if segment.is_opposing]
    assert [(segment.text, segment.shade) for segment in opposing] == [("pricey", approx(1 / 6))]
    page = render_explanation_page(explanation)
    assert "If deleted: +7.2 points" in page and 'class="trust' not in page
    row = dict.fromkeys(["corpus", "id", "gold", "rank"]) | {"shaded": []}
    (entry,) = pack_gallery([explanation | row])["documents"]
    assert entry["weights"] == [10_000, 5000, 0, -1667]


def test_occlusion_measures_redundant_words_by_joint_deletion():
    def score_any_praise(words):
        return 8 if {"great", "superb"} & set(words) else -1

    weights = np.array([0.4, 0.2, 0.3, 0.1])
    explanation = explain_with_logit_function(
        score_any_praise, "great and superb lamp", weights=weights
    )
    assert get_word_values(explanation, "effect") == approx([0] * 4)
    assert get_word_values(explanation, "weight") == approx([0.5, 0, 0.5, 0])
    assert explanation["occlusion"]["joint_words"] == 2
    assert explanation["words"][0]["joint_effect"] == approx(expit(8) - expit(-1))
    assert "top 2 words together lowers the probability to 26.9%" in (
        summarize_evidence(explanation).caption
    )


def test_occlusion_ranks_words_when_probability_rounds_to_one():
    def score_praise(words):
        return 50 + 30 * ("great" in words) - 10 * ("lamp" in words)

    explanation = explain_with_logit_function(score_praise, "a great lamp")
    assert get_word_values(explanation, "evidence") == approx([0, 30, -10])
    supporting, opposing, _ = summarize_evidence(explanation)
    assert ([word for word, _ in supporting], opposing) == (["great"], [])


@pytest.mark.parametrize("text", ["lamp", "a plain lamp"])
def test_occlusion_finds_no_supporting_word_for_constant_model(text):
    explanation = explain_with_logit_function(lambda words: 2, text)
    assert sum(get_word_values(explanation, "weight")) == approx(1)
    assert not any(segment.shade for segment in build_shaded_segments(explanation))
    assert summarize_evidence(explanation) == (
        [],
        [],
        "No measured word clearly supports the prediction.",
    )


def test_occlusion_marks_words_outside_budget_as_not_measured():
    weights = np.array([0.5, 0.4, 0, 0.1])
    explanation = explain_with_logit_function(score_negation, "not bad though pricey", 2, weights)
    assert get_word_values(explanation, "evidence") == [approx(6), approx(3), None, None]
    assert build_shaded_segments(explanation)[-1].tooltip == "Not measured"
    assert summarize_evidence(explanation).caption.startswith("2 of 4 words were measured")


def test_occlusion_is_skipped_and_reported_for_document_over_budget():
    explanation = explain_with_logit_function(score_negation, "not bad", max_deletions=0)
    assert (explanation["occlusion"], get_word_values(explanation, "weight")) == (None, [0.5, 0.5])
    assert "too long" in summarize_evidence(explanation).caption


@pytest.mark.parametrize("budget", [EXPLAIN_BUDGET, REPORT_BUDGET])
@pytest.mark.parametrize("token_count", [1, 40, 512, 4096, 500_000])
def test_count_deletions_stays_within_max_tokens(budget, token_count):
    assert budget.count_deletions(token_count) * token_count <= budget.max_tokens


def test_rank_deletion_candidates_interleaves_rankings():
    tokens = TokenizedDocument(np.arange(5), np.arange(5))
    weights = [np.array([5, 4, 3, 2, 1]), np.array([1, 2, 3, 4, 5])]
    assert rank_deletion_candidates(tokens, weights).tolist() == [0, 4, 1, 3, 2]


def test_occlusion_effects_match_scoring_text_without_word(tmp_path):
    scorer = build_untrained_scorer(tmp_path)
    explanation = scorer.explain_text(TEXT, use_occlusion=True)
    before = predict_text(scorer, TEXT)
    expected = [
        (before - predict_text(scorer, TEXT[: word["start"]] + TEXT[word["end"] :]))[
            before.argmax()
        ]
        for word in explanation["words"]
    ]
    assert np.ptp(expected) > 1e-3
    assert get_word_values(explanation, "effect") == approx(expected, abs=1e-5)


def test_occlusion_deletes_single_tokens_with_token_unit(tmp_path):
    scorer = build_untrained_scorer(tmp_path, audit=AuditSettings(method="attention", unit="piece"))
    examples = pa.table({"text": ["A lamp", TEXT]})
    _, description = scorer.describe_examples(examples, budget=EXPLAIN_BUDGET)
    tokens = scorer.tokenizer(examples)[1].tokens
    occluded = [
        TokenizedDocument(np.delete(tokens.ids, index), np.delete(tokens.word_index, index))
        for index in np.flatnonzero(tokens.word_index != NO_WORD)
    ]
    before, *after = scorer.predict_probabilities([tokens, *occluded])
    expected = (before - after)[:, before.argmax()]
    assert get_word_values(description, "effect") == approx(expected, abs=1e-5)


def test_occlusion_bounds_processed_tokens_for_long_text(tmp_path):
    scorer = build_untrained_scorer(tmp_path)
    budget = OcclusionBudget(target_tokens=64, min_deletions=5, max_tokens=1000)
    (description,) = scorer.describe_examples(pa.table({"text": ["a lamp " * 99]}), budget=budget)
    assert description["occlusion"]["measured_words"] == 5
    # Two rankings and three rounds of five deletions each process at most 64 tokens.
    assert scorer.processed_token_count <= (2 + 3 * 5) * 64


@pytest.mark.parametrize("head", ["spc", "aen", "lcf", "rgat"])
def test_occlusion_never_deletes_aspect_words(tmp_path, head):
    scorer = build_untrained_scorer(tmp_path, head=head)
    for description in scorer.describe_examples(ASPECT_EXAMPLES[:2], budget=EXPLAIN_BUDGET):
        aspect, words = description["aspect"], description["words"]
        is_aspect = [aspect["start"] <= word["start"] < aspect["end"] for word in words]
        assert any(is_aspect) and [word["effect"] is None for word in words] == is_aspect


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_explain_defaults_to_occlusion_unless_method_is_set(tmp_path, family):
    model = raysuite.load(save_external_classifier(tmp_path, family))
    explanation = model.explain("awful lamp")
    assert (explanation["method"], explanation["trust"]) == ("occlusion", None)
    without_first = model.predict("lamp")["probabilities"][explanation["prediction"]]
    expected = explanation["confidence"] - without_first
    assert explanation["words"][0]["effect"] == approx(expected, abs=1e-5)
    assert get_word_values(model.explain("lamp"), "weight") == [1]

    gradient_result = raysuite.explain(tmp_path, "awful lamp", {"audit.method": "gradient_norm"})
    assert gradient_result["method"] == "gradient_norm" and "occlusion" not in gradient_result
    assert gradient_result["words"][0].keys() == {"word", "start", "end", "weight"}
