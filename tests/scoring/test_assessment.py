"""Tests of the majority-baseline test and the warnings on known confusion matrices."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx
from sklearn.dummy import DummyClassifier
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, f1_score

from raysuite.scoring.assessment import build_corpus_assessment, build_run_assessment
from raysuite.scoring.metrics import (
    compute_classification_metrics,
    compute_majority_baseline,
    run_majority_baseline_test,
)

LABELS = ["common", "rare"]
GOOD, RANDOM = [[90, 10], [10, 90]], [[52, 48], [49, 51]]


def build_summary(confusion, is_held_out=True, **overrides):
    confusion = np.array(confusion)
    return {
        "rows": int(confusion.sum()),
        "truncated": 0,
        "token_count": 1000,
        "unknown_token_count": 0,
        "predicted": dict(zip(LABELS, confusion.sum(axis=0).tolist(), strict=True)),
        "baseline_test": run_majority_baseline_test(confusion) if is_held_out else None,
        **compute_classification_metrics(confusion, LABELS),
    } | overrides


def build_splits(train, test, **overrides):
    return {"train": build_summary(train, False), "test": build_summary(test, **overrides)}


def save_run(directory, splits):
    (directory / "model").mkdir()
    (directory / "model/raysuite.json").touch()
    (directory / "metrics.json").write_text(json.dumps({"labels": LABELS, "splits": splits}))
    return SimpleNamespace(directory=directory / "model", labels=LABELS)


def list_warning_codes(result):
    return [warning["code"] for warning in result["warnings"]]


def test_majority_baseline_matches_scikit_learn():
    rng = np.random.default_rng(0)
    true_labels, predicted = rng.choice(3, (2, 200), p=[0.2, 0.7, 0.1])
    confusion = confusion_matrix(true_labels, predicted)
    constant_labels = DummyClassifier().fit(true_labels, true_labels).predict(true_labels)
    assert compute_majority_baseline(confusion, [*"abc"]) == {
        "label": "b",
        "accuracy": approx(np.mean(constant_labels == true_labels)),
        "macro_f1": approx(f1_score(true_labels, constant_labels, average="macro")),
    }
    result = run_majority_baseline_test(confusion)
    assert result["balanced_accuracy"] == approx(balanced_accuracy_score(true_labels, predicted))
    assert result["baseline_balanced_accuracy"] == approx(
        balanced_accuracy_score(true_labels, constant_labels)
    )


@pytest.mark.parametrize("priors", [[0.5, 0.5], [0.97, 0.03], [0.6, 0.2, 0.1, 0.1]])
def test_majority_baseline_test_false_positive_rate_is_near_significance_level(priors):
    rng, label_count = np.random.default_rng(0), len(priors)
    confusions = rng.multinomial(150, np.outer(priors, priors).ravel(), size=300)
    results = [run_majority_baseline_test(cells.reshape(label_count, -1)) for cells in confusions]
    assert sum(bool(result and result["above_baseline"]) for result in results) <= 9


@pytest.mark.parametrize(
    ("confusion", "expected"),
    [
        ([[1480, 20], [3, 12]], True),  # less accurate than the baseline, and clearly useful
        ([[1500, 0], [15, 0]], False),
        ([[10, 90], [90, 10]], False),
        ([[2, 0], [0, 2]], None),
        ([[5, 0], [1, 4]], None),  # 90% is not significant on 10 rows, but it is no failure
        ([[3, 3], [3, 3]], False),
    ],
)
def test_majority_baseline_test_depends_on_recall_and_sample_size(confusion, expected):
    assert run_majority_baseline_test(np.array(confusion))["above_baseline"] is expected


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (build_splits(GOOD, GOOD, truncated=2, unknown_token_count=5), []),
        (build_splits([[800, 0], [0, 800]], RANDOM), ["not_above_baseline"]),
        (build_splits([[1500, 0], [0, 15]], [[495, 5], [1, 4]]), ["class_imbalance"]),
        (
            build_splits([[1500, 0], [15, 0]], [[150, 0], [0, 0]]),
            ["not_above_baseline", "label_never_predicted", "class_imbalance"],
        ),
        (
            build_splits(GOOD, [[100, 0], [20, 0]]),
            ["not_above_baseline", "label_never_predicted"],
        ),
        (build_splits(GOOD, GOOD, truncated=150), ["truncated_text"]),
        (build_splits(GOOD, GOOD, unknown_token_count=400), ["unknown_tokens"]),
        (build_splits(GOOD, [[2, 0], [0, 2]]), ["too_few_held_out_rows"]),
    ],
)
def test_run_assessment_emits_one_warning_per_problem(splits, expected):
    assert list_warning_codes(build_run_assessment(splits)) == expected


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_corpus_assessment_uses_run_result_without_held_out_labels(tmp_path, is_earlier_release):
    splits = build_splits(GOOD, RANDOM)
    if is_earlier_release:
        del splits["test"]["baseline_test"]
    result = build_corpus_assessment(
        {"train": build_summary(GOOD, False)}, save_run(tmp_path, splits)
    )
    assert list_warning_codes(result) == ["not_above_baseline"]
    assert result["assessment"]["above_baseline"] is False


def test_corpus_assessment_warns_about_large_failed_corpus_but_not_small_one(tmp_path):
    model = save_run(tmp_path, build_splits(GOOD, GOOD))
    small = build_summary([[4, 1], [2, 3]])
    assert small["baseline_test"]["above_baseline"] is False
    assert list_warning_codes(build_corpus_assessment({"new": small}, model)) == []
    result = build_corpus_assessment({"new": build_summary(RANDOM)}, model)
    assert list_warning_codes(result) == ["not_above_baseline"]
    assert result["assessment"]["failed_corpora"] == ["new"]
    assert result["assessment"]["above_baseline"] is True


def test_corpus_assessment_does_not_flag_label_that_run_predicted(tmp_path):
    model = save_run(tmp_path, build_splits(GOOD, GOOD))
    result = build_corpus_assessment({"errors": build_summary([[0, 0], [12, 0]])}, model)
    assert result["assessment"]["never_predicted_labels"] == []


@pytest.mark.parametrize(("missed_count", "expected"), [(1, []), (10, ["rare"])])
def test_never_predicted_label_requires_ten_rows_without_run_metrics(
    tmp_path, missed_count, expected
):
    model = SimpleNamespace(directory=tmp_path, labels=LABELS)
    result = build_corpus_assessment({"new": build_summary([[5, 0], [missed_count, 0]])}, model)
    assert result["assessment"]["never_predicted_labels"] == expected
