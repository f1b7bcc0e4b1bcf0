"""The documents that an audit stores for its report."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pytest import approx

import raysuite
from raysuite.audits.gallery import build_gallery, limit_examples, update_example_descriptions
from raysuite.audits.sampling import (
    CorpusSample,
    TokenizedRows,
)
from raysuite.data.schema import SPAN_COLUMNS
from raysuite.storage.atomic import read_json
from tests.scoring.helpers import build_untrained_scorer


def read_displayed_documents(directory):
    return [
        *read_json(directory / "documents.json")["documents"],
        *read_json(directory / "examples.json")["examples"],
    ]


def test_gallery_concept_documents_contain_concept_words(tmp_path):
    scorer = build_untrained_scorer(tmp_path)
    texts = ["no match", "only a mark !", "a lamp", "a lamp with a lid", "one lid", "lid lamp"]
    rows = pa.table(
        {
            "corpus": ["data"] * 6,
            "id": range(6),
            "hash": range(6),
            "token_count": [4] * 6,
            "text": texts,
            "gold": list("aaaaab"),
            "prediction": list("aaaaab"),
            "concept_weights": [[weight, 1 - weight] for weight in np.linspace(0.9, 0.1, 6)],
            **{column.name: pa.nulls(6, column.type) for column in SPAN_COLUMNS},
        }
    )
    sample = CorpusSample.from_tokenized_rows(
        TokenizedRows(rows, scorer.tokenizer(rows)), scorer.labels, scorer.tokenizer, "word"
    )
    concepts = pa.table(
        {
            "label": ["a"] * 4,
            "concept": [1, 1, 1, 2],
            "rank": [1, 2, 3, 1],
            "word": ["!", "lamp", "lid", "absent"],
        }
    )
    tables = {"concepts": concepts, "keywords": concepts[:0], "shortcuts": concepts[:0]}
    documents = build_gallery(
        sample, tables, {"a": 0}, rows[:0], rows[:0], scorer.describe_examples
    )
    assert [(entry["text"], entry["shaded"]) for entry in documents if entry["shaded"]] == [
        ("a lamp with a lid", [1]),
        ("a lamp", [1]),
        ("one lid", [1]),
    ]


def test_gallery_occlusion_effects_match_explain(finished_run):
    model, documents = raysuite.load(finished_run), read_displayed_documents(finished_run / "audit")
    assert all(document["occlusion"]["measured_words"] for document in documents)
    for document in documents[:3] + documents[-3:]:
        expected = model.explain(document["text"])["words"]
        for word, reference in zip(document["words"], expected, strict=True):
            assert word["effect"] is None or word["effect"] == approx(reference["effect"], abs=1e-4)


def test_gallery_uses_explicit_audit_method_instead_of_occlusion(finished_run, reviews, tmp_path):
    settings = {"audit.method": "gradient_norm", "audit.edits": 0}
    pq.write_table(pq.read_table(reviews / "dev.parquet")[5:], path := tmp_path / "new.parquet")
    raysuite.audit(finished_run, path, settings, out=tmp_path / "out", quiet=True)
    documents = read_displayed_documents(tmp_path / "out")
    assert not any("occlusion" in document for document in documents)
    expected = raysuite.explain(finished_run, documents[-1]["text"], settings)["words"]
    assert [word["weight"] for word in documents[-1]["words"]] == approx(
        [word["weight"] for word in expected], abs=1e-4
    )


def test_update_examples_does_not_rescore_documents_too_long_for_occlusion(tmp_path):
    scorer = build_untrained_scorer(tmp_path)
    examples = [{"corpus": "data", "row": row, "words": []} for row in range(2)]
    rows = pa.table(
        {"corpus": ["data"] * 2, "row": [0, 1], "text": ["a lamp"] * 2, "token_count": [4096, 2]}
    )
    for field in SPAN_COLUMNS:
        rows = rows.append_column(field, pa.nulls(2, field.type))
    long_example, short_example = update_example_descriptions(
        examples, rows, scorer.describe_by_occlusion
    )
    assert long_example == examples[0] | {"occlusion": None}
    assert short_example["occlusion"]["measured_words"] == 2


def test_limit_examples_takes_equally_from_each_corpus():
    samples = [{"corpus": corpus, "row": row} for corpus in range(40) for row in range(24)]
    assert limit_examples(samples) == [sample for sample in samples if sample["row"] < 6]
    assert limit_examples(samples[:240]) == samples[:240]
    assert limit_examples([]) == []
