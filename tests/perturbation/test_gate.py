"""Tests of the robustness gate, on predictions for 95 normal rows and 5 toxic rows."""

import json
import re
from dataclasses import asdict

import pytest

from raysuite.errors import UserError
from raysuite.perturbation.gate import apply_gate, parse_threshold_values, resolve_thresholds
from raysuite.perturbation.metrics import compute_robustness_metrics
from raysuite.perturbation.prediction import SuitePredictions
from raysuite.perturbation.types import RobustnessSuite, RobustnessTest, Variant
from raysuite.report.pages import render_robustness_page
from tests.perturbation.source_rows import make_source_row

LABELS = NORMAL, TOXIC = ["neutral", "negative"]
GOLD_LABELS = [TOXIC] * 5 + [NORMAL] * 95
DETECTS_FOUR = [TOXIC] * 4 + [NORMAL] * 96
DETECTS_ONE = [TOXIC] + [NORMAL] * 99
CONSTANT_PREDICTIONS = [NORMAL] * 100
ALL_ROWS = range(100)


def compute_metrics(source_predictions, **tests):
    """Return robustness metrics. Each test is (accepted row indices, predictions for all rows)."""
    sources = [
        make_source_row(f"The [lid] {row_index}", label, row_index=row_index)
        for row_index, label in enumerate(GOLD_LABELS)
    ]
    perturbations = {
        name: RobustnessTest(
            "",
            [
                Variant("x", GOLD_LABELS[row_index])
                if row_index in row_indices
                else Variant(rejection_reason="skip")
                for row_index in ALL_ROWS
            ],
        )
        for name, (row_indices, _) in tests.items()
    }
    variant_predictions = {
        name: [predicted_labels[row_index] for row_index in row_indices]
        for name, (row_indices, predicted_labels) in tests.items()
    }
    predictions = SuitePredictions(
        source_predictions, variant_predictions, {name: [] for name in tests}, []
    )
    return {"name": "model"} | compute_robustness_metrics(
        RobustnessSuite(sources, LABELS, perturbations), predictions
    )


def run_gate(metrics, min_rows=30, **rules):
    thresholds = [
        threshold
        for rule, values in rules.items()
        for threshold in resolve_thresholds(
            rule, parse_threshold_values(rule, values), list(metrics["tests"]), LABELS
        )
    ]
    result = apply_gate(thresholds, [metrics], min_rows)
    assert result["passed"] == (not result["shortfalls"])
    return result | {"thresholds": list(map(asdict, thresholds))}


def list_tests(entries):
    return [entry["test"] for entry in entries]


@pytest.mark.parametrize(
    ("rules", "should_pass"),
    [
        ({"fail_under": 0.7}, False),
        ({"fail_under": 0.6}, True),
        ({"fail_under": "accuracy=0.7"}, True),
        ({"fail_under": ["0.7", "Typos=0.6"]}, True),
        ({"fail_under": ["0.7", "Typos:accuracy=0.6"]}, False),
        ({"fail_under": "recall:Negative=0.5"}, False),
        ({"max_drop": 0.05}, False),
        ({"max_drop": "accuracy=0.03"}, True),
        ({"max_drop": {"Typos:recall:negative": 0.59}}, False),
        ({"max_drop": {"Typos:recall:negative": 0.6}}, True),
        ({"max_drop": "recall:neutral=0"}, True),
    ],
)
def test_gate_applies_each_threshold_to_rare_label_recall_drop(rules, should_pass):
    metrics = compute_metrics(
        DETECTS_FOUR, Typos=(ALL_ROWS, DETECTS_ONE), Ocr=(ALL_ROWS, DETECTS_FOUR)
    )
    assert list_tests(run_gate(metrics, **rules)["shortfalls"]) == (
        [] if should_pass else ["Typos"]
    )


def test_gate_skips_test_below_min_rows_unless_named():
    predictions = DETECTS_FOUR[:97] + [TOXIC] * 3
    metrics = compute_metrics(
        predictions, SwapNum=(range(91, 100), predictions), Ocr=(ALL_ROWS, predictions)
    )
    assert metrics["tests"]["SwapNum"]["accuracy"] < 0.7
    for threshold in ("0.7", "accuracy=0.7"):
        result = run_gate(metrics, fail_under=threshold)
        assert result["passed"] and list_tests(result["not_judged"]) == ["SwapNum"]
        assert "9 row(s), fewer than robustness.min_rows=30" in result["not_judged"][0]["message"]
    assert not run_gate(metrics, fail_under="SwapNum:accuracy=0.7")["passed"]
    assert not run_gate(metrics, min_rows=9, fail_under="accuracy=0.7")["passed"]


def test_gate_ignores_already_misclassified_rare_row():
    tests = {"SwapNum": (range(4, 50), DETECTS_FOUR), "Ocr": (ALL_ROWS, DETECTS_FOUR)}
    metrics = compute_metrics(DETECTS_FOUR, **tests)
    result = run_gate(metrics, fail_under=0.7)
    assert result["passed"] and list_tests(result["not_judged"]) == ["SwapNum"]
    # Here the model misses the threshold on the whole data too.
    assert list_tests(run_gate(metrics, fail_under=0.99)["shortfalls"]) == ["SwapNum", "Ocr"]


@pytest.mark.parametrize(
    ("row_indices", "rules"),
    [
        (range(9), {"fail_under": 0.1}),
        (range(0), {"max_drop": 0.5}),
        (range(5, 100), {"max_drop": "recall:negative=0.5"}),
        (range(5, 100), {"max_drop": "Typos:recall:negative=0.5"}),
    ],
)
def test_gate_fails_when_no_test_is_comparable(row_indices, rules):
    result = run_gate(compute_metrics(GOLD_LABELS, Typos=(row_indices, GOLD_LABELS)), **rules)
    assert ["could not be judged" in entry["message"] for entry in result["shortfalls"]] == [True]


@pytest.mark.parametrize(
    "rules",
    [{"fail_under": 0.7}, {"fail_under": 0}, {"max_drop": 0.05}, {"fail_under": "accuracy=0.9"}],
)
@pytest.mark.parametrize("predictions", [CONSTANT_PREDICTIONS, [TOXIC] * 100])
def test_gate_fails_constant_model(predictions, rules):
    metrics = compute_metrics(predictions, Typos=(ALL_ROWS, predictions))
    failure = run_gate(metrics, **rules)["shortfalls"][0]
    assert (failure["rule"], failure["least"]) == ("baseline", 0.5)
    assert run_gate(metrics)["passed"]  # the baseline check needs a threshold


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("80", "--max-drop 80: give a fraction from 0 to 1"),
        ("nan", "fraction from 0 to 1"),
        ("high", "fraction from 0 to 1"),
        ("Typos:f1=0.1", "The metrics are macro_f1, accuracy and recall:LABEL"),
        ("ars=0.1", "The tests are Typos."),
        ("recall:spam=0.1", "labels are ['neutral', 'negative']"),
    ],
)
def test_threshold_parsing_rejects_invalid_argument(argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolve_thresholds(
            "max_drop", parse_threshold_values("max_drop", argument), ["Typos"], LABELS
        )


def render_page(directory, metrics, gate):
    metrics = metrics | {"method": "attention", "trust": None}
    summary = {"task": "document", "source": "posts.csv", "rows": 100, "rows_in_data": 100}
    summary |= {"skipped": {}, "not_run": {}, "meanings": dict.fromkeys(metrics["tests"], "edits")}
    summary |= metrics | {"models": [metrics]} | gate
    (directory / "summary.json").write_text(json.dumps(summary))
    (directory / "examples.json").write_text('{"failures": {"model": []}}')
    return " ".join(render_robustness_page(directory, "title").split())


def test_robustness_page_shows_thresholds_and_recall_drop(tmp_path):
    metrics = compute_metrics(
        DETECTS_FOUR, Typos=(ALL_ROWS, DETECTS_ONE), Ocr=(range(0), GOLD_LABELS)
    )
    page = render_page(tmp_path, metrics, run_gate(metrics, max_drop="recall:negative=0.1"))
    assert "recall of the label negative falls by at most 10.0 percentage points" in page
    assert "fell from 80.0% to 20.0%" in page and "80.0 → 20.0" in page
    assert "model was not judged on Ocr: it has 0 row(s)" in page


def test_robustness_page_renders_summary_without_recalls_or_messages(tmp_path):
    metrics = compute_metrics(DETECTS_FOUR, Typos=(ALL_ROWS, DETECTS_ONE))
    del metrics["labels"], metrics["baseline_macro_f1"], metrics["tests"]["Typos"]["labels"]
    violation = {"model": "model", "test": "Typos", "score": 0.96, "least": 0.99}
    page = render_page(tmp_path, metrics, {"passed": False, "shortfalls": [violation]})
    assert "model failed on Typos: accuracy is 96.0%, and 99.0% is required." in page


def test_gate_baseline_ignores_predicted_labels_without_rows():
    metrics = compute_metrics(DETECTS_FOUR, Typos=(ALL_ROWS, DETECTS_FOUR))
    metrics["macro_f1"] = 0.2  # as if eight further labels had each been predicted once
    assert run_gate(metrics, max_drop=["0.1"])["passed"]
