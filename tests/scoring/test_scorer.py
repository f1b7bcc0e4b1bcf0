from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytest import approx
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

from raysuite import UserError
from raysuite.config.schema import AuditSettings
from raysuite.data.schema import SPAN_COLUMNS
from raysuite.explanations.faithfulness import compute_metric_means, select_sample_indices
from raysuite.models.heads import HEADS
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import FaithfulnessConfig, ScoringRequest
from raysuite.scoring.metrics import compute_classification_metrics
from tests.scoring.helpers import (
    ASPECT_EXAMPLES,
    ATTENTION,
    TEXTS,
    build_untrained_scorer,
    calibrate_output_bias,
    tokenize_table,
)
from tests.tiny_models import (
    FAMILIES,
    create_tiny_settings,
)

METHODS = [
    "attention",
    "gradient_x_input",
    "signed_gradient",
    "gradient_norm",
    "integrated_gradients",
]


def build_examples(table, labels=None):
    row_count, texts = len(table), table["text"].to_pylist()
    reasons = pa.array([None if text else "empty text" for text in texts], pa.string())
    columns = {field.name: pa.nulls(row_count, field.type) for field in SPAN_COLUMNS}
    columns |= {"row": range(row_count), "id": range(row_count), "corpus": ["data"] * row_count}
    columns |= {"label": labels or ["a"] * row_count, "reason": reasons}
    return pa.table(columns | {name: table[name] for name in table.column_names})


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_scores_are_independent_of_batch_composition(tmp_path, family, head):
    scorer = build_untrained_scorer(tmp_path, family, head)
    table = (
        ASPECT_EXAMPLES if create_tiny_settings(head).reads_aspects else pa.table({"text": TEXTS})
    )
    documents = tokenize_table(scorer, table)
    for method in ("attention", "gradient_x_input"):
        unbatched = [scorer.score_documents([document], method) for document in documents]
        assert np.std([np.log(scores.probabilities) for scores in unbatched], axis=0).max() > 1e-3
        for order in (
            range(len(documents)),
            np.random.default_rng(0).permutation(len(documents))[:9],
        ):
            batched = scorer.score_documents([documents[index] for index in order], method)
            probabilities = np.concatenate([unbatched[index].probabilities for index in order])
            assert batched.probabilities == approx(probabilities, abs=1e-5)
            weights = torch.cat([unbatched[index].token_weights for index in order])
            torch.testing.assert_close(batched.token_weights, weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize("unit", ["word", "piece"])
@pytest.mark.parametrize("method", METHODS)
def test_word_weights_sum_to_one(tmp_path, method, unit):
    scorer = build_untrained_scorer(
        tmp_path, audit=AuditSettings(method=method, unit=unit, steps=4)
    )
    for text in TEXTS[-4:]:
        assert sum(word["weight"] for word in scorer.explain_text(text)["words"]) == approx(1)


def mask_top_words(explanation, top_k, should_keep):
    text = explanation["text"]
    ranked_words = sorted(explanation["words"], key=lambda entry: -entry["weight"])
    for word in ranked_words[top_k:] if should_keep else ranked_words[:top_k]:
        text = text[: word["start"]] + " " * (word["end"] - word["start"]) + text[word["end"] :]
    return text


@pytest.mark.parametrize("method", ["attention", "gradient_x_input"])
def test_faithfulness_metrics_match_deleting_words_from_text(tmp_path, method):
    audit = AuditSettings(method=method)
    table = pa.table({"text": [text[:50] for text in TEXTS[:20]]})
    calibrate_output_bias(scorer := build_untrained_scorer(tmp_path, audit=audit), table)
    request = ScoringRequest(
        audit, faithfulness_config=FaithfulnessConfig.with_all_metrics("data", audit)
    )
    actual = compute_metric_means(score_block(scorer, build_examples(table), request).metric_sums)
    assert actual.keys() == {method, "attention", "random"}
    explanations = [scorer.explain_text(text) for text in table["text"].to_pylist()]
    for top_k in (1, 3, 5):
        after_deletion, after_retention = (
            [
                scorer.explain_text(mask_top_words(explanation, top_k, should_keep))["prediction"]
                for explanation in explanations
            ]
            for should_keep in (False, True)
        )
        flip_rate = np.mean(
            np.array(after_deletion) != [explanation["prediction"] for explanation in explanations]
        )
        assert actual[method]["flip_rate"][str(top_k)] == flip_rate
        assert actual[method]["post_hoc_accuracy"][str(top_k)] == after_retention.count("a") / 20
    assert flip_rate > 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("head", ["spc", "aen", "lcf", "rgat"])
def test_word_rankings_are_independent_of_gold_labels(tmp_path, head, method):
    audit = AuditSettings(method=method, steps=3)
    calibrate_output_bias(
        scorer := build_untrained_scorer(tmp_path, head=head, audit=audit), ASPECT_EXAMPLES
    )
    request = ScoringRequest(
        audit, faithfulness_config=FaithfulnessConfig.with_all_metrics("data", audit)
    )
    labels = [*"abc" * 6][:16]
    blocks = [
        score_block(scorer, build_examples(ASPECT_EXAMPLES, gold_labels), request)
        for gold_labels in (labels, labels[::-1])
    ]
    expected, actual = (block.predictions.select(["top_words", "top_weights"]) for block in blocks)
    assert expected == actual
    expected, actual = (compute_metric_means(block.metric_sums) for block in blocks)
    for ranking in expected:
        for metric in ("mrr", "hit_rate", "flip_rate", "comprehensiveness", "sufficiency"):
            assert expected[ranking][metric] == actual[ranking][metric]


@pytest.mark.parametrize("head", HEADS)
def test_scorer_returns_probabilities_for_document_without_words(tmp_path, head):
    scorer = build_untrained_scorer(tmp_path, head=head)
    documents = [document.keep_words([]) for document in tokenize_table(scorer, ASPECT_EXAMPLES)]
    assert scorer.predict_probabilities(documents).sum(axis=1) == approx(1)


def test_report_sample_omits_text_outside_model_window(tmp_path):
    text = "is " * 5000 + "great lid" + " is" * 5000
    spans = {"aspect": {"start": 15006, "end": 15009}, "opinions": [{"start": 15000, "end": 15005}]}
    table = build_examples(pa.Table.from_pylist([{"text": text} | spans]))
    request = ScoringRequest(ATTENTION, is_audit=True)
    (sample,) = score_block(build_untrained_scorer(tmp_path, head="spc"), table, request).samples
    span_texts = [
        sample["text"][span["start"] : span["end"]]
        for span in (*sample["opinions"], sample["aspect"])
    ]
    assert (span_texts, len(sample["text"]) < 700) == (["great", "lid"], True)
    assert all(
        sample["text"][word["start"] : word["end"]] == word["word"] for word in sample["words"]
    )


@pytest.mark.parametrize("texts", [["", "Hi", "", "\u0301"], ["", ""]])
def test_score_block_keeps_unusable_rows_in_order(tmp_path, texts):
    request = ScoringRequest(
        ATTENTION, ("word", "piece"), FaithfulnessConfig.with_all_metrics("data", ATTENTION), True
    )
    block = score_block(
        build_untrained_scorer(tmp_path), build_examples(pa.table({"text": texts})), request
    )
    rows = block.predictions.to_pylist()
    assert [row["prediction"] is not None for row in rows] == [bool(text) for text in texts]
    assert all(np.isfinite(row["confidence"]) for row in rows if row["prediction"])


def patch_memory_limit(max_tokens, scorer):
    """Make micro-batches over `max_tokens` run out of memory. Return a list that logs all sizes."""
    batch_sizes = []

    def allocate(_, inputs):
        batch_sizes.append(len(inputs[0].ids))
        torch.empty(2**60 if batch_sizes[-1] > max_tokens else 1, dtype=torch.uint8)

    scorer._classifier.register_forward_pre_hook(allocate)
    return batch_sizes


@pytest.mark.parametrize("method", ["attention", "gradient_x_input"])
def test_scorer_splits_and_retries_batch_after_out_of_memory(tmp_path, method):
    scorer = build_untrained_scorer(tmp_path)
    documents = tokenize_table(scorer, pa.table({"text": TEXTS}))
    expected = scorer.score_documents(documents, method)
    batch_sizes = patch_memory_limit(150, scorer)
    actual = scorer.score_documents(documents, method)
    assert actual.probabilities == approx(expected.probabilities, abs=1e-5)
    torch.testing.assert_close(actual.token_weights, expected.token_weights, atol=2e-5, rtol=0)
    assert batch_sizes[0] > 150 and sum(size for size in batch_sizes if size <= 150) == sum(
        map(len, documents)
    )
    batch_sizes.clear()
    scorer.score_documents(documents, method)
    assert max(batch_sizes) <= 150


def test_scorer_raises_when_single_document_exceeds_memory(tmp_path):
    patch_memory_limit(40, scorer := build_untrained_scorer(tmp_path))
    with pytest.raises(UserError, match="One document of 64 tokens does not fit"):
        scorer.score_documents(tokenize_table(scorer, pa.table({"text": TEXTS})), "attention")


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_scores_are_close_to_float32(tmp_path, family):
    scorers = [
        build_untrained_scorer(tmp_path, family, precision=precision)
        for precision in ("auto", "bfloat16")
    ]
    documents = tokenize_table(scorers[0], pa.table({"text": TEXTS}))
    for method in ("attention", "gradient_x_input"):
        expected, actual = (scorer.score_documents(documents, method) for scorer in scorers)
        assert 0 < abs(expected.probabilities - actual.probabilities).max() < 0.03
        assert (expected.token_weights - actual.token_weights).abs().mean() < 0.003


def test_classification_metrics_match_scikit_learn():
    true_labels, predicted = [0, 0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 3, 0, 1]
    metrics = compute_classification_metrics(
        confusion_matrix(true_labels, predicted, labels=range(5)), [*"abcde"]
    )
    assert metrics["accuracy"] == approx(accuracy_score(true_labels, predicted))
    assert metrics["macro_f1"] == approx(f1_score(true_labels, predicted, average="macro"))
    assert metrics["per_label"]["b"] == {"rows": 2, "precision": 1 / 3, "recall": 0.5, "f1": 0.4}


def test_sampled_faithfulness_metrics_equal_metrics_of_sampled_rows(tmp_path):
    table = build_examples(pa.table({"text": [text[:50] for text in TEXTS[:20]]}))
    scorer = build_untrained_scorer(tmp_path)
    config = FaithfulnessConfig.with_all_metrics("data", ATTENTION)
    indices = select_sample_indices(table["row"].to_numpy(), 0.4)

    def compute_metric_sums(rows, fraction):
        sampled_config = replace(config, sample_fraction=fraction)
        request = ScoringRequest(
            ATTENTION,
            faithfulness_config=sampled_config,
            baseline_check_fractions={"data": fraction},
        )
        return score_block(scorer, rows, request).metric_sums.to_pydict()

    actual = compute_metric_sums(table, 0.4)
    expected = compute_metric_sums(table.take(indices), 1.0)
    assert set(actual["documents"]) == {len(indices)} == {8}
    assert actual == expected | {"total": approx(expected["total"], abs=1e-5)}
