"""Statistics count the copies of a text as one observation. No model is loaded."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from scipy import stats

from raysuite.audits.duplicates import find_duplicates
from raysuite.audits.error_analysis import compute_slice_metrics
from raysuite.data.duplicates import compute_signatures, encode_signatures
from raysuite.data.hashing import hash_texts
from raysuite.explanations.associations import IndependentCounts
from raysuite.explanations.faithfulness import (
    compute_baseline_check,
    compute_baseline_outcomes,
    pack_baseline_outcomes,
)
from raysuite.inference.observations import (
    BaselineCheckObservations,
    HeldOutObservations,
)
from raysuite.storage import partitions
from tests.data.helpers import generate_texts
from tests.explanations.helpers import NEUTRAL_WORDS, build_associations, build_term_index
from tests.prediction_stores import build_prediction_store


def build_rows(texts, is_error, **columns):
    """Return scored rows of the corpus `test`, whose gold label is always `a`."""
    row_count = len(texts)
    constants = {"corpus": "test", "gold": "a", "label": "a", "aspect": "", "confidence": 1.0}
    constants |= {"characters": 1, "top_weights": 0, "reason": "", "concept_weights": []}
    return pa.table(
        {name: [value] * row_count for name, value in constants.items()}
        | {"id": range(row_count), "prediction": np.where(is_error, "b", "a")}
        | {"hash": hash_texts(texts), "signature": encode_signatures(compute_signatures(texts))}
        | columns
    )


def compute_column_slices(rows, directory, files_per_corpus=1):
    table = compute_slice_metrics(build_prediction_store(rows, directory, files_per_corpus))
    return [row for row in table.to_pylist() if row["by"] == "column"]


def test_duplicates_do_not_narrow_slice_confidence_interval(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_ROWS_PER_HASH_PARTITION", 1000)
    index = np.arange(40)
    rows = build_rows(generate_texts(40), index % 3 == 0, **{"keep:shop": index % 2 * (index < 20)})
    originals = compute_column_slices(rows, tmp_path)
    repeated = compute_column_slices(pa.concat_tables([rows] * 100), tmp_path, 7)
    for original, copy in zip(originals, repeated, strict=True):
        assert copy["documents"] == 100 * original["documents"] and not copy["stands_out"]
        error_count = round(original["error_rate"] * original["labelled"])
        expected = stats.binomtest(error_count, original["labelled"]).proportion_ci(method="wilson")
        assert [copy["error_low"], copy["error_high"]] == approx(list(expected))


@pytest.mark.parametrize("value", [["x", "y"], [1], [], [["x"]], {"x": 1}])
@pytest.mark.parametrize("encode", [json.dumps, repr])
def test_slices_skip_columns_of_serialized_lists(value, encode, tmp_path):
    columns = {"keep:tags": [encode(value), None] * 5, "keep:author": ["[deleted]"] * 10}
    rows = compute_column_slices(build_rows(generate_texts(10), [False] * 10, **columns), tmp_path)
    assert {row["column"] for row in rows} == {"author"}


def test_held_out_near_duplicates_are_one_observation():
    observations, texts = HeldOutObservations(), generate_texts(12)
    for suffix in ("", "", " thanks", " again"):
        observations.add_rows(
            "test", build_rows([text + suffix for text in texts], np.arange(12) < 3)
        )
    counts = {
        row["label"]: row["documents"] for row in observations.count_label_pairs("test").to_pylist()
    }
    assert counts == {"a": 9, "b": 3}
    training_signatures = pa.chunked_array([encode_signatures(compute_signatures(texts[3:]))])
    assert observations.count_label_pairs("test", training_signatures)["documents"].to_pylist() == [
        3
    ]
    training_signatures = pa.chunked_array([encode_signatures(compute_signatures(texts))])
    assert len(observations.count_label_pairs("test", training_signatures)) == 0


def test_baseline_check_counts_duplicate_text_once():
    probabilities = np.tile([0.9, 0.1], (300, 1))
    outcomes = pack_baseline_outcomes(
        compute_baseline_outcomes(probabilities, probabilities[:, ::-1], probabilities)
    )
    rows = build_rows(generate_texts(3) * 100, [False] * 300, check_outcomes=outcomes)
    observations = BaselineCheckObservations()
    result = compute_baseline_check(observations.sum_new_rows("test", rows))
    assert (result["documents"], result["wins"], result["flip_rate"]) == (3, 3, 1)
    assert result["beats_chance"] is None and observations.sum_new_rows("test", rows) is None


def test_duplicate_analysis_counts_near_and_exact_duplicates_separately(tmp_path):
    training_texts, new_texts = generate_texts(50), generate_texts(4, seed=1)
    texts = [
        training_texts[0],
        f"{training_texts[1]} thanks",
        f"{training_texts[2]} again",
        *new_texts,
    ]
    arguments = (
        build_prediction_store(build_rows(texts, np.arange(7) == 6), tmp_path),
        np.sort(hash_texts(training_texts)),
    )
    signatures = pa.chunked_array([encode_signatures(compute_signatures(training_texts))])
    duplicates = find_duplicates(*arguments, ["test"], signatures)
    exact_summary = {"rows": 1, "accuracy_without": 5 / 6}
    assert duplicates.summaries["test"] == exact_summary | {
        "near_rows": 2,
        "accuracy_without_near": 3 / 4,
    }
    (table,) = duplicates.rows.iter_partitions()
    assert table["in_training"].to_pylist() == [True, False, False]
    assert table["near_training"].to_pylist() == [False, True, True]
    without_signatures = find_duplicates(*arguments, ["test"]).summaries["test"]
    assert without_signatures == exact_summary | {"near_rows": None, "accuracy_without_near": None}


def test_duplicates_between_corpora_are_found_across_partitions(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_ROWS_PER_HASH_PARTITION", 10)
    texts = generate_texts(40)
    texts_by_corpus = {
        "first": texts[:20],
        "second": [*texts[15:30], texts[29]],
        "third": texts[28:],
    }
    texts_by_corpus["second"].append(texts[22])  # repeated only within its own corpus
    rows = pa.concat_tables(
        build_rows(texts, [False] * len(texts), corpus=[name] * len(texts))
        for name, texts in texts_by_corpus.items()
    )
    duplicates = find_duplicates(build_prediction_store(rows, tmp_path, 3), np.empty(0, "u8"), [])
    counts = {name: summary["rows"] for name, summary in duplicates.summaries.items()}
    assert counts == {"first": 0, "second": 5, "third": 2}
    listed_rows = pa.concat_tables(duplicates.rows.iter_partitions()).to_pylist()
    assert [(row["corpus"], row["id"]) for row in listed_rows] == [
        *(("first", index) for index in range(15, 20)),
        *(("second", index) for index in (0, 1, 2, 3, 4, 13, 14, 15)),
        *(("third", index) for index in range(2)),
    ]
    assert duplicates.row_count == len(listed_rows)


def test_independent_counts_extrapolate_from_sample_to_corpus():
    # The sample has 2 of the first text's 100 copies, and two texts without copies.
    terms = build_term_index([["good", "rare"], ["good", "rare"], ["good"], ["bad"]])
    labels, groups = np.array([1, 1, 1, 0]), np.array([0, 0, 1, 2])
    counts = IndependentCounts(terms, labels, 2, groups, np.array([0.02, 0.02, 1, 1]))
    assert counts.count_by_term()[[terms.find_term_id("good")]].toarray().tolist() == [[0, 2]]
    pairs = np.array([terms.find_term_id("rare"), terms.find_term_id("bad")]), np.array([1, 0])
    assert counts.estimate_term_ratios(*pairs, is_corpus_level=True) == approx([0.01, 1])
    assert counts.estimate_term_ratios(*pairs, is_corpus_level=False) == approx([0.5, 1])


def test_shortcut_candidates_exclude_single_document_word_of_rare_label():
    rng = random.Random(0)
    texts = [["good", "rare"], *[["good"]] * 5, *([rng.choice(NEUTRAL_WORDS)] for _ in range(200))]
    terms = build_term_index(texts)
    candidates = build_associations(terms, np.array([1] * 6 + [0] * 200), 2).select_candidate_terms(
        10
    )
    assert list(map(terms.get_term_text, candidates[1])) == ["good"]
