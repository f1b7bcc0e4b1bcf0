"""Weak models and unread text produce warnings, and suppress unsupported findings."""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from markupsafe import escape

import raysuite
from raysuite.cli.display import RESULT_PRINTERS
from raysuite.data.synthetic import generate_reviews
from raysuite.report.pages import render_audit_page
from raysuite.scoring.metrics import compute_classification_metrics, run_majority_baseline_test
from raysuite.storage.atomic import read_json
from tests.audits.helpers import read_table_rows
from tests.markup import MARKUP_LABEL

TWO_WINDOWS = {"model.windows": 2}  # enough for every synthetic review
EXPLANATION_SECTIONS = ("shortcuts", "review", "keywords", "concepts", "masks", "examples")


def build_reviews(row_count):
    table = generate_reviews(row_count, 11).to_pydict()
    texts = [f"{text} Order {index}." for index, text in enumerate(table["text"])]
    labels = [MARKUP_LABEL if label == "negative" else label for label in table["label"]]
    return texts, labels


def run_audit(model, directory, **columns):
    """Return the summary, the page and the terminal output."""
    pq.write_table(pa.table(columns), path := directory / "data.parquet")
    summary = raysuite.audit(model, path, TWO_WINDOWS, out=directory / "out", quiet=True)
    with redirect_stdout(StringIO()) as output:
        RESULT_PRINTERS["audit"](summary)
    return summary, (directory / "out/report.html").read_text(), output.getvalue()


def list_warning_codes(result):
    return [warning["code"] for warning in result["warnings"]]


def test_report_findings_show_majority_baseline_and_omit_consistency(finished_run):
    metrics = read_json(finished_run / "metrics.json")
    summary = read_json(finished_run / "audit/summary.json")
    # The markup in front of the test texts pushes most of them over the token limit.
    assert list_warning_codes(metrics) == list_warning_codes(summary) == ["truncated_text"]
    assert metrics["assessment"]["above_baseline"] and metrics["assessment"]["corpus"] == "test"
    assert metrics["splits"]["train"]["baseline_test"] is None
    page = (finished_run / "report.html").read_text()
    findings_html = page[page.index('id="findings"') : page.index('id="scores"')]
    assert f"is right on {metrics['majority_baseline']['accuracy']:.1%}" in findings_html
    assert "consistency" not in findings_html.lower() and metrics["consistency"] is not None


def test_audit_of_unlabeled_data_omits_explanations_for_failed_model(finished_run, tmp_path):
    shutil.copytree(finished_run / "model", tmp_path / "run/model")
    metrics = read_json(finished_run / "metrics.json")
    metrics["splits"]["test"]["baseline_test"] = run_majority_baseline_test(np.full((2, 2), 13))
    (tmp_path / "run/metrics.json").write_text(json.dumps(metrics))
    summary, page, output = run_audit(tmp_path / "run", tmp_path, text=build_reviews(60)[0])
    assert list_warning_codes(summary) == ["not_above_baseline"]
    assert summary["warnings"][0]["message"] in page
    assert "not_above_baseline" in output and "relies on" not in output
    assert [name for name in EXPLANATION_SECTIONS if f'id="{name}"' in page] == []
    assert summary["shortcuts"]["relied_on"] == summary["review"]["rows"] == 0
    assert read_table_rows(tmp_path / "out", "review") == []
    data, out = tmp_path / "data.parquet", tmp_path / "predictions.csv"
    result = raysuite.predict(tmp_path / "run", data, TWO_WINDOWS, out=out, quiet=True)
    assert result["warnings"] == summary["warnings"]


def test_review_queue_disputes_no_random_labels(finished_run, tmp_path):
    texts, labels = build_reviews(120)
    labels = np.random.default_rng(0).permutation(labels)
    summary, page, _ = run_audit(finished_run, tmp_path, text=texts, label=labels)
    assert list_warning_codes(summary) == ["not_above_baseline"]
    assert summary["review"] == {"rows": 0, "disputed": 0, "excluded": {"not_above_baseline": 120}}
    assert "may be wrong" not in page
    evaluation = raysuite.evaluate(finished_run, tmp_path / "data.parquet", TWO_WINDOWS, quiet=True)
    assert evaluation["warnings"] == summary["warnings"]

    predictions = read_table_rows(tmp_path / "out", "predictions")
    examples = read_json(tmp_path / "out/documents.json")["confusions"]
    assert len(examples) == 4
    for example in examples:
        row = predictions[int(example["id"])]
        assert example["gold"] == row["label"] != row["prediction"] == example["prediction"]
        assert texts[row["id"]].startswith(example["text"]) and escape(example["text"][:40]) in page


def test_review_queue_excludes_truncated_and_unknown_token_rows(finished_run, tmp_path):
    texts, labels = build_reviews(100)
    texts[:10] = [f"{'An awful lamp. ' * 200}{text}" for text in texts[:10]]
    texts[10:20] = [f"{'ሰላም ' * 30}{index}" for index in range(10)]
    summary, page, output = run_audit(finished_run, tmp_path, text=texts, label=labels)
    assert list_warning_codes(summary) == ["truncated_text", "unknown_tokens"]
    assert summary["review"]["excluded"] == {"truncated_text": 10, "unknown_tokens": 10}
    assert sorted(row["id"] for row in read_table_rows(tmp_path / "out", "review")) == [
        *range(20, 100)
    ]
    assert "10 of 100 rows were truncated" in page and "unknown_tokens" in output


@pytest.fixture
def stored_audit(finished_run, tmp_path):
    return shutil.copytree(finished_run / "audit", tmp_path / "audit")


def test_report_omits_keywords_of_never_predicted_label(stored_audit):
    assert 'data-label="positive"' in render_audit_page(stored_audit, "title")
    summary = read_json(stored_audit / "summary.json")
    summary["assessment"]["never_predicted_labels"] = ["positive"]
    (stored_audit / "summary.json").write_text(json.dumps(summary))
    page = render_audit_page(stored_audit, "title")
    assert 'data-label="positive"' not in page and 'data-label="&lt;b&gt;bad' in page


def test_report_with_many_labels_lists_confusions_without_matrix(stored_audit):
    summary = read_json(stored_audit / "summary.json")
    labels = summary["labels"] = [*summary["labels"], *(f"intent_{index}" for index in range(75))]
    confusion = np.diag(np.arange(177, 100, -1)) + 1
    confusion[np.arange(60, 70), np.arange(61, 71)] = np.arange(20, 30)
    for corpus in summary["corpora"].values():
        corpus |= compute_classification_metrics(confusion, labels)
        corpus["predicted"] = dict(zip(labels, confusion.sum(axis=0).tolist(), strict=True))
    (stored_audit / "summary.json").write_text(json.dumps(summary))
    page = render_audit_page(stored_audit, "title")
    table = page[page.index('id="confusions"') :].partition("</table>")[0]
    assert all(f">{label}<" in table for label in labels[60:71])
    assert "“intent_67” predicted as “intent_68” (29 rows)" in page
    assert 'class="confusion"' not in page


def test_report_renders_audit_without_assessment(stored_audit):
    summary = read_json(stored_audit / "summary.json")
    documents = read_json(stored_audit / "documents.json")
    del summary["warnings"], summary["assessment"], summary["review"]["excluded"]
    del documents["confusions"]
    for corpus in summary["corpora"].values():
        del corpus["majority_baseline"], corpus["baseline_test"]
        del corpus["token_count"], corpus["unknown_token_count"]
    (stored_audit / "summary.json").write_text(json.dumps(summary))
    (stored_audit / "documents.json").write_text(json.dumps(documents))
    page = render_audit_page(stored_audit, "title")
    assert all(f'id="{name}"' in page for name in EXPLANATION_SECTIONS)
