"""Shortcuts, review queue, duplicates, slices and masks, recomputed from the prediction rows."""

import csv
import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

import raysuite
from raysuite.api.model_inputs import open_model
from raysuite.audits import label_review, pipeline, sampling
from raysuite.audits.error_analysis import compute_slice_metrics
from raysuite.data.synthetic import generate_reviews
from raysuite.inference.execution import MAX_LOCAL_CHARACTERS
from raysuite.inference.ray_executor import RayExecutor
from raysuite.scoring.scorer import Scorer
from raysuite.storage.atomic import read_json
from tests.audits.helpers import assert_nested_close, read_table_rows
from tests.markup import MARKUP_LABEL
from tests.prediction_stores import build_prediction_store

FLIPPED_ROW_INDICES = range(5, 300, 20)


@pytest.fixture(scope="module")
def corpus_directory(reviews, tmp_path_factory):
    """Write two corpora. The second repeats two texts of the first and one training text."""
    directory, table = tmp_path_factory.mktemp("findings"), generate_reviews(300, 9).to_pydict()
    is_positive = [
        (label == "positive") != (row_index in FLIPPED_ROW_INDICES)
        for row_index, label in enumerate(table["label"])
    ]
    table["label"] = [
        "positive" if is_row_positive else MARKUP_LABEL for is_row_positive in is_positive
    ]
    table["text"] = [f"{text} Order {row_index}." for row_index, text in enumerate(table["text"])]
    table["text"][5] = f"=1+1 {table['text'][5]}"
    table["shop"] = [
        None if row_index % 50 == 0 else "ab"[row_index % 3 == 0] for row_index in range(300)
    ]
    table["price"] = [str(row_index / 2) if row_index else "NA" for row_index in range(300)]
    table["day"] = [
        datetime.date(2026, 1, 1) + datetime.timedelta(row_index) for row_index in range(300)
    ]
    table["week"] = list(map(str, table["day"]))
    table["size"] = pa.array(np.arange(300, dtype=np.float16) % 2 / 2)
    table["doubt"] = [[row_index] for row_index in range(300)]
    pq.write_table(pa.table(table), directory / "first.parquet")
    training_text = pq.read_table(reviews / "train.parquet")["text"][0].as_py()
    texts = [table["text"][1].upper(), table["text"][2], training_text, "A lovely new thing"]
    pq.write_table(
        pa.table({**pa.table(table)[:4].to_pydict(), "text": texts}), directory / "second.parquet"
    )
    (directory / "words.txt").write_text("Kettle\nit arrived\nunheard\n")
    return directory


def run_audit(model, corpus_directory, out, **settings):
    overrides = {
        "data.keep": "shop,price,day,week,size,doubt",
        "audit.words": corpus_directory / "words.txt",
    } | settings
    paths = [corpus_directory / "first.parquet", corpus_directory / "second.parquet"]
    raysuite.audit(model, paths, overrides, out=out, quiet=True)
    return out


@pytest.fixture(scope="module")
def audit_directory(finished_run, corpus_directory):
    return run_audit(finished_run, corpus_directory, corpus_directory / "audit")


@pytest.fixture(scope="module")
def prediction_rows(audit_directory, corpus_directory):
    texts = pq.read_table(corpus_directory / "first.parquet")["text"].to_pylist()
    pairs = zip(read_table_rows(audit_directory, "predictions"), texts, strict=False)
    return [
        row | {"text": text, "is_error": row["label"] != row["prediction"]} for row, text in pairs
    ]


def test_planted_shortcut_ranks_first_with_correct_metrics(audit_directory, prediction_rows):
    shortcuts = {
        (row["label"], row["word"]): row for row in read_table_rows(audit_directory, "shortcuts")
    }
    shortcut = shortcuts["positive", "tuesday"]
    matching_rows = [row for row in prediction_rows if "Tuesday" in row["text"]]
    assert shortcut["rank"] == 1 and shortcut["relied_on"]
    assert shortcut["deletion"] > 0.05 and shortcut["insertion_low"] > 0.05
    counterexamples = [row for row in matching_rows if row["label"] != "positive"]
    positive_count = sum(row["label"] == "positive" for row in prediction_rows)
    assert (shortcut["documents"], shortcut["wrong_way_documents"]) == (
        len(matching_rows),
        len(counterexamples),
    )
    assert shortcut["coverage"] == approx(
        (len(matching_rows) - len(counterexamples)) / positive_count
    )
    assert shortcut["wrong_way_accuracy"] == approx(
        np.mean([not row["is_error"] for row in counterexamples])
    )
    assert set(shortcut["wrong_way_examples"]) <= {str(row["id"]) for row in counterexamples}
    example_rows = [prediction_rows[int(row_id)] for row_id in shortcut["examples"]]
    assert [row in matching_rows for row in example_rows] == [True] * 3

    by_word = {word: row for (_, word), row in shortcuts.items()}
    assert (by_word["kettle"]["relied_on"], by_word["it arrived"]["documents"]) == (False, 300)
    assert read_json(audit_directory / "summary.json")["shortcuts"]["absent"] == ["unheard"]


def test_review_queue_ranks_flipped_labels_first_and_escapes_formulas(audit_directory):
    queue = read_table_rows(audit_directory, "review")
    truncated_count = sum(
        row["truncated"] for row in read_table_rows(audit_directory, "predictions")
    )
    assert len(queue) == 304 - truncated_count
    assert sorted(queue, key=lambda row: -row["doubt"]) == queue
    top_rows = [row for row in queue if row["corpus"] == "first"][: len(FLIPPED_ROW_INDICES)]
    flipped_count = sum(row["id"] in FLIPPED_ROW_INDICES for row in top_rows)
    assert flipped_count >= 2 / 3 * len(FLIPPED_ROW_INDICES)  # A random order would give 1 in 20.
    assert all(
        row["suggestion"] != row["label"] and row["keep:doubt"] == [row["id"]]
        for row in top_rows[:5]
    )
    with (audit_directory / "review.csv").open(newline="") as file:
        assert [row["text"][:5] for row in csv.DictReader(file) if "=1+1" in row["text"]] == [
            "'=1+1"
        ]


def test_review_queue_is_independent_of_chunk_size(
    audit_directory, finished_run, corpus_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(label_review, "_MAX_CHUNK_CELLS", 100)
    output_directory = run_audit(finished_run, corpus_directory, tmp_path / "audit")
    assert_nested_close(
        read_table_rows(output_directory, "review"), read_table_rows(audit_directory, "review")
    )


def test_duplicates_table_lists_shared_texts(audit_directory):
    duplicate_rows = read_table_rows(audit_directory, "duplicates")
    # The templated reviews also resemble training texts.
    shared_hashes = {row["hash"] for row in duplicate_rows if row["corpus"] == "second"}
    assert all(row["near_training"] for row in duplicate_rows if row["hash"] not in shared_hashes)
    shared_rows = [row for row in duplicate_rows if row["hash"] in shared_hashes]
    actual = [(row["corpus"], row["id"], row["in_training"]) for row in shared_rows]
    expected_first_corpus = [("first", 1, False), ("first", 2, False)]
    assert actual == [
        *expected_first_corpus,
        ("second", 0, False),
        ("second", 1, False),
        ("second", 2, True),
    ]
    summaries = read_json(audit_directory / "summary.json")["duplicates"]
    last_row = read_table_rows(audit_directory, "predictions")[-1]
    accuracy = last_row["label"] == last_row["prediction"]
    exact_summary = {"rows": 3, "accuracy_without": accuracy}
    assert summaries["second"] == exact_summary | {
        "near_rows": 0,
        "accuracy_without_near": accuracy,
    }


def test_slice_groupings_partition_rows_and_errors(audit_directory, prediction_rows):
    groupings = {}
    for row in read_table_rows(audit_directory, "slices"):
        if row["corpus"] == "first":
            groupings.setdefault(row["column"] or row["by"], {})[row["value"]] = row
    assert groupings.keys() == {"length", "concept", "shop", "price", "day", "week", "size"}
    for grouping in groupings.values():
        assert sum(row["documents"] for row in grouping.values()) == 300
        error_count = sum(row["error_rate"] * row["labelled"] for row in grouping.values())
        assert error_count == approx(sum(row["is_error"] for row in prediction_rows))
    assert list(groupings["shop"]) == ["a", "b", "(missing)"]
    expected = np.mean([row["is_error"] for row in prediction_rows if row["shop"] == "b"])
    assert groupings["shop"]["b"]["error_rate"] == approx(expected)
    assert (len(groupings["price"]), groupings["price"]["(missing)"]["documents"]) == (6, 1)
    assert re.fullmatch(r"up to 2026-0\d-\d\d", next(iter(groupings["day"])))
    assert (list(groupings["week"]), list(groupings["size"])) == (
        list(groupings["day"]),
        ["0", "0.5"],
    )
    name, shortest_slice = next(iter(groupings["length"].items()))
    assert shortest_slice["documents"] == sum(
        len(row["text"]) <= int(name.split()[-1]) for row in prediction_rows
    )


def test_slice_is_flagged_only_for_significant_error_rate(tmp_path):
    def find_flagged_slices(seed, shop_error_rate):
        rng = np.random.default_rng(seed)
        shops = rng.integers(30, size=3000)
        is_error = rng.random(3000) < np.where(shops == 7, shop_error_rate, 0.1)
        columns = {"keep:shop": shops, "prediction": np.where(is_error, "b", "a")}
        columns |= dict.fromkeys(("corpus", "gold", "top_weights", "reason"), ["a"] * 3000)
        columns |= dict.fromkeys(("hash", "characters", "confidence"), np.arange(3000))
        rows = pa.table(columns | {"concept_weights": [[]] * 3000})
        return [
            row["value"]
            for row in compute_slice_metrics(build_prediction_store(rows, tmp_path)).to_pylist()
            if row["stands_out"]
        ]

    assert find_flagged_slices(0, 0.3) == ["7"]
    assert sum(bool(find_flagged_slices(seed, 0.1)) for seed in range(40)) <= 4


def test_shortcut_search_uses_predictions_when_few_rows_are_labeled(finished_run, tmp_path):
    table = generate_reviews(200, 4).to_pydict()
    table["label"] = ["positive" if row_index < 3 else None for row_index in range(200)]
    pq.write_table(pa.table(table), path := tmp_path / "few.parquet")
    summary = raysuite.audit(finished_run, path, out=tmp_path / "out", quiet=True)
    assert summary["shortcuts"]["by"] == "prediction" and summary["shortcuts"]["relied_on"]


def test_concept_mask_metrics_match_masked_forward_pass(
    finished_run, audit_directory, prediction_rows
):
    scorer = Scorer(*open_model(finished_run, None, None), use_gpu=False)
    documents = [
        document.tokens for document in scorer.tokenizer(pa.Table.from_pylist(prediction_rows))
    ]
    gold_labels, unmasked_labels = (
        np.array([row[key] for row in prediction_rows]) for key in ("label", "prediction")
    )

    def predict_with_mask(is_masked):
        def mask_scores(_, __, scores):
            return scores.masked_fill(is_masked, -torch.inf)

        with scorer._classifier.head.aggregation.register_forward_hook(mask_scores):
            return np.array(scorer.labels)[scorer.predict_probabilities(documents).argmax(axis=1)]

    for row in read_table_rows(audit_directory, "concept_masks")[:3]:
        is_concept = torch.arange(3) == row["concept"] - 1
        labels_without_concept = predict_with_mask(is_concept)
        labels_with_concept_only = predict_with_mask(~is_concept)
        assert row["flip_rate"] == approx(np.mean(labels_without_concept != unmasked_labels))
        assert row["accuracy_lost"] == approx(
            np.mean(unmasked_labels == gold_labels) - np.mean(labels_without_concept == gold_labels)
        )
        assert row["accuracy_alone"] == approx(np.mean(labels_with_concept_only == gold_labels))


def test_ray_executor_results_are_unchanged_after_actor_failure(
    finished_run, corpus_directory, audit_directory, tmp_path, monkeypatch
):
    def kill_actor_then_describe(self, *args, describe_examples=RayExecutor.describe_examples):
        import ray

        ray.kill(self._actors[0])
        return describe_examples(self, *args)

    monkeypatch.setattr(pipeline, "count_read_characters", lambda *_: MAX_LOCAL_CHARACTERS + 1)
    monkeypatch.setattr(RayExecutor, "describe_examples", kill_actor_then_describe)
    out = run_audit(finished_run, corpus_directory, tmp_path / "out")
    assert_nested_close(
        *(read_table_rows(directory, "shortcuts") for directory in (out, audit_directory))
    )
    assert_nested_close(
        *(read_json(directory / "documents.json") for directory in (out, audit_directory))
    )


def test_shortcut_counts_cover_all_rows_when_interventions_are_sampled(
    finished_run, corpus_directory, audit_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_DOCUMENTS", 100)
    out = run_audit(finished_run, corpus_directory, tmp_path / "out")
    sampled_shortcuts, full_shortcuts = (
        {row["word"]: row for row in read_table_rows(directory, "shortcuts")}
        for directory in (out, audit_directory)
    )
    assert sampled_shortcuts["tuesday"]["relied_on"]
    for name in ("documents", "label_share", "label_prior"):
        assert sampled_shortcuts["tuesday"][name] == full_shortcuts["tuesday"][name]
    # Only the sample shows how many of those documents are near-duplicates.
    assert sampled_shortcuts["tuesday"]["z"] == approx(full_shortcuts["tuesday"]["z"], rel=0.15)
    assert (
        sampled_shortcuts["tuesday"]["counted"],
        sampled_shortcuts["it arrived"]["counted"],
    ) == (300, approx(100, abs=2))
