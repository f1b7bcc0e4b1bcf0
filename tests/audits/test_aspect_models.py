"""End-to-end tests of aspect models and rationales."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

import raysuite
from raysuite.cli.display import RESULT_PRINTERS
from raysuite.data.synthetic import generate_reviews
from tests.aspect_reviews import generate_aspect_records, write_records

TEXT = "The lid is great and the strap is poor and the lid is poor ."
TOP_K_METRICS = [
    "hit_rate",
    "aopc",
    "post_hoc_accuracy",
    "flip_rate",
    "comprehensiveness",
    "sufficiency",
]


def test_aspect_run_ranks_opinion_words_above_random_baseline(aspect_run):
    metrics = json.loads((aspect_run / "metrics.json").read_text())
    assert (metrics["rows"], metrics["method"]) == (60, "gradient_x_input")
    assert metrics["training"]["annotated_rows"] == metrics["splits"]["train"]["rows"] / 2
    assert metrics["mrr"] > 0.6 > 0.45 > metrics["compared"]["random"]["mrr"]
    assert metrics["aopc"]["3"] > metrics["compared"]["random"]["aopc"]["3"]
    keywords = pq.read_table(aspect_run / "audit/keywords.parquet").to_pylist()
    top_words = {row["word"] for row in keywords if row["label"] == "positive" and row["rank"] == 1}
    assert top_words <= {"great", "superb", "lovely"}


def test_evaluate_matches_run_metrics_for_every_ranking(aspect_run, capsys):
    metrics = json.loads((aspect_run / "metrics.json").read_text())
    result = raysuite.evaluate(aspect_run, aspect_run.parent / "test.jsonl", quiet=True)
    assert result["compared"].keys() == {"attention", "random"}
    for name in (None, "attention", "random"):
        actual, expected = (summary["compared"].get(name, summary) for summary in (result, metrics))
        assert actual["mrr"] == approx(expected["mrr"])
        for metric in TOP_K_METRICS:
            assert list(actual[metric]) == ["1", "3", "5"]
            assert actual[metric] == approx(expected[metric], abs=1e-5)
    RESULT_PRINTERS["evaluate"](result)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "mrr" in line)
    assert line.split()[1::2] == [
        f"{summary['mrr']:.3f}" for summary in (result, result["compared"]["random"])
    ]


def test_explain_requires_unambiguous_aspect_occurrence(aspect_run, finished_run, capsys):
    explanation = raysuite.explain(aspect_run, TEXT, aspect="LID", occurrence=2)
    assert explanation["aspect"] == {"start": 47, "end": 50}
    RESULT_PRINTERS["explain"](explanation)
    assert capsys.readouterr().out.startswith(f"lid: {explanation['prediction']}")
    for model, options, message in [
        (aspect_run, {}, "Name it with --aspect"),
        (aspect_run, {"aspect": "lid"}, "2 time"),
        (aspect_run, {"aspect": "lid", "occurrence": 3}, "from 1 to 2"),
        (aspect_run, {"aspect": "cable"}, "not in the text"),
        (finished_run, {"aspect": "lid"}, "whole documents"),
    ]:
        with pytest.raises(raysuite.UserError, match=message):
            raysuite.explain(model, TEXT, **options)


def test_evaluate_warns_about_ignored_aspects_and_method_mismatch(
    aspect_run, finished_run, tmp_path, capsys
):
    (csv_path := tmp_path / "new.csv").write_text(f"text,aspect,label\n{TEXT},strap,positive\n")
    raysuite.evaluate(finished_run, csv_path)
    assert "has aspects, which model.head=aan ignores" in " ".join(capsys.readouterr().err.split())
    raysuite.evaluate(aspect_run, csv_path, {"audit.method": "gradient_norm"})
    stderr = " ".join(capsys.readouterr().err.split())
    assert "differs from gradient_x_input" in stderr and "ignores" not in stderr


def test_predict_on_aspect_csv_matches_explain(aspect_run, tmp_path):
    (csv_path := tmp_path / "new.csv").write_text(f"text,aspect\n{TEXT},strap\n{TEXT},cable\n")
    raysuite.predict(aspect_run, csv_path, out=tmp_path / "out.parquet", quiet=True)
    scored_row, skipped_row = pq.read_table(tmp_path / "out.parquet").to_pylist()
    explanation = raysuite.explain(aspect_run, TEXT, aspect="strap")
    assert (scored_row["aspect"], scored_row["confidence"]) == (
        "strap",
        approx(explanation["confidence"]),
    )
    assert skipped_row["prediction"] is None and "aspect" in skipped_row["reason"]


def test_rgat_trains_on_parses_and_parses_raw_text(shared_ray, encoder, tmp_path):
    pytest.importorskip("en_core_web_sm")
    train_path = write_records(tmp_path / "train.jsonl", generate_aspect_records(30))
    (test_path := tmp_path / "test.csv").write_text(f"text,aspect,label\n{TEXT},strap,negative\n")
    settings = {
        "model.head": "rgat",
        "model.encoder": encoder,
        "train.epochs": 1,
        "data.test": test_path,
    }
    metrics = raysuite.run(train_path, settings, out=tmp_path / "run", quiet=True)
    assert (metrics["rows"], "mrr" in metrics) == (1, False)
    explanation = raysuite.explain(
        tmp_path / "run", TEXT, {"audit.method": "attention"}, aspect="strap"
    )
    (prediction,) = pq.read_table(
        tmp_path / "run/audit/predictions.parquet", filters=[("corpus", "=", "test")]
    ).to_pylist()
    assert prediction["confidence"] == approx(explanation["confidence"], abs=1e-5)
    assert len({word["weight"] for word in explanation["words"]}) > 2  # one weight per relation


def test_iega_ranks_document_rationales_first(shared_ray, encoder, tmp_path):
    """The rationale is independent of the label, so only IEGA can make it rank first."""
    reviews = generate_reviews(200).to_pydict()
    reviews["text"] = [f"Held {text[:60]}" for text in reviews["text"]]
    pq.write_table(pa.table(reviews | {"rationale": ["held"] * 200}), tmp_path / "reviews.parquet")
    settings = {"model.encoder": encoder, "train.lr": 1e-2, "train.epochs": 6, "iega.weight": 3}
    metrics = raysuite.run(tmp_path / "reviews.parquet", settings, out=tmp_path / "run", quiet=True)
    assert metrics["method"] == "signed_gradient"
    assert metrics["compared"]["gradient_x_input"]["mrr"] > 0.8
    assert pq.read_table(tmp_path / "run/audit/concepts.parquet").num_rows
