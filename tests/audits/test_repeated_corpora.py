"""End-to-end audits of duplicated texts, and the words that every audit must test."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.data.synthetic import generate_reviews
from tests.audits.helpers import read_table_rows
from tests.markup import MARKUP_LABEL


def run_audit(model, records, directory, settings=None):
    path = directory.with_suffix(".jsonl")
    path.write_text("\n".join(map(json.dumps, records)))
    settings = {"audit.edits": 0} | (settings or {})
    return raysuite.audit(model, path, settings, out=directory, quiet=True)


def read_z_scores(directory):
    rows = [row for row in read_table_rows(directory, "shortcuts") if row["z"] >= 3]
    return {(row["label"], row["word"]): row["z"] for row in rows}


def test_audit_z_scores_are_invariant_to_corpus_repetition(finished_run, tmp_path):
    records = [
        {
            "text": row["text"],
            "label": row["label"].replace("negative", MARKUP_LABEL),
            "tags": ["x"],
        }
        for row in generate_reviews(40, 7).to_pylist()
    ]
    original_summary = run_audit(finished_run, records, tmp_path / "once")
    repeated_summary = run_audit(
        finished_run, records * 7, tmp_path / "repeated", {"data.keep": "tags"}
    )
    z_scores = read_z_scores(tmp_path / "once")
    assert ("positive", "tuesday") in z_scores
    assert read_z_scores(tmp_path / "repeated") == pytest.approx(z_scores)
    assert original_summary["corpora"]["once"]["trust"]["documents"] == 40
    assert repeated_summary["corpora"]["repeated"]["trust"]["documents"] == 40
    assert not any(row["column"] for row in read_table_rows(tmp_path / "repeated", "slices"))


def test_audit_tests_top_keywords_and_highest_z_words(finished_run):
    shortcuts = read_table_rows(finished_run / "audit", "shortcuts")
    tested = {(row["label"], row["word"]) for row in shortcuts if row["relied_on"] is not None}
    keywords = [
        row for row in read_table_rows(finished_run / "audit", "keywords") if row["rank"] <= 5
    ]
    expected = {(row["label"], row["word"]) for row in keywords if row["corpus"] == "train"}
    assert len(expected) == 10 and expected <= tested
    for label in ("positive", MARKUP_LABEL):
        words = [row for row in shortcuts if row["label"] == label and " " not in row["word"]]
        assert (label, max(words, key=lambda row: row["z"])["word"]) in tested


def test_audit_without_signatures_counts_only_exact_duplicates(finished_run, reviews, tmp_path):
    texts = pq.read_table(reviews / "train.parquet")["text"].to_pylist()
    records = [{"text": text} for text in (texts[0], f"{texts[1]} Thanks.", "A lovely new thing")]
    counts = run_audit(finished_run, records, tmp_path / "new")["duplicates"]["new"]
    assert (counts["rows"], counts["near_rows"]) == (1, 1)

    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    path = model / "training_texts.parquet"
    pq.write_table(pa.table({"hash": pq.read_table(path)["hash"]}), path)
    counts = run_audit(model, records, tmp_path / "old")["duplicates"]["old"]
    assert (counts["rows"], counts["near_rows"]) == (1, None)
