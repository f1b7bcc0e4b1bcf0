"""Tests of the paper reproductions, with a randomly initialized encoder and one epoch."""

import gzip
import json
import shutil

import pyarrow.parquet as pq
import pytest
from pytest import approx

import raysuite
from raysuite.api.papers.reproduction import PaperReproduction
from raysuite.data.newsroom import infer_topic
from raysuite.storage.atomic import read_json
from raysuite.storage.output_directory import WORK_DIRECTORY
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.markup import MARKUP_LABEL
from tests.result_schemas import assert_matches_schema
from tests.storage.helpers import write_version_1_manifest
from tests.sweeps.helpers import read_trials


def get_tables_by_title(result):
    return {table["title"].partition(":")[0]: table for table in result["exhibits"]}


def test_reproduce_aan_tables_match_trial_test_scores(
    shared_ray, encoder, reviews, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = {"model": {"encoder": encoder, "max_length": 32}, "train.epochs": 1}
    (other_dataset := tmp_path / "other").mkdir()
    shutil.copy(reviews / "test.parquet", other_dataset / "train.parquet")
    output_directory = tmp_path / "out"
    result = raysuite.reproduce(
        "AAN", [reviews, other_dataset], settings, out=output_directory, twin=True
    )
    tables = get_tables_by_title(result)
    assert_matches_schema(raysuite.reproduce, result)
    trials = [
        trial
        for trial in read_trials(output_directory / "grid")
        if trial["dataset"] == reviews.name
    ]
    assert tables["Figure 3"]["columns"] == ["Word", "train", "other"]
    assert tables.keys() == {
        *(f"Table {table_number}" for table_number in range(2, 10)),
        "Figure 2",
        "Figure 3",
    }
    (expected_trial,) = [
        trial
        for trial in trials
        if (trial["model.concepts"], trial["model.concept_dropout"]) == (10, 0.02)
    ]
    cells = {name: cell for name, cell, _ in tables["Table 3"]["rows"]}
    assert len(cells) == len(trials) == 11
    run_metrics = read_json(output_directory / f"run-{reviews.name}" / "metrics.json")
    assert (
        cells["AAN + C(10) + Drop(0.02)"]
        == expected_trial["test_accuracy"]
        == approx(run_metrics["accuracy"])
    )
    assert tables["Table 8"]["rows"][-1][1] == approx(run_metrics["consistency"])
    assert MARKUP_LABEL not in (output_directory / "report.html").read_text()
    assert any("were not run" in note for note in result["notes"])


def test_reproduce_iega_covers_all_heads_and_fractions(shared_ray, textflint, encoder, tmp_path):
    (data_directory := tmp_path / "parts").mkdir()
    for seed, name in enumerate(("train", "dev", "test")):
        write_records(data_directory / f"{name}.jsonl", generate_aspect_records(16, seed))
    settings = {"model.encoder": encoder, "train.epochs": 1, "robustness.cache": tmp_path / "cache"}
    result = raysuite.reproduce(
        "iega", data_directory, settings, out=(output_directory := tmp_path / "i"), twin=True
    )
    tables = get_tables_by_title(result)
    assert_matches_schema(raysuite.reproduce, result)
    assert [len(tables[f"Table {table_number}"]["rows"]) for table_number in (1, 2, 3)] == [
        10,
        6,
        2,
    ]
    (expected_trial,) = [
        trial
        for trial in read_trials(output_directory / "fractions")
        if (trial["model.head"], trial["iega.fraction"]) == ("spc", 1)
    ]
    assert tables["MRR on parts"]["lines"]["BERT-SPC"][-1] == (1, expected_trial["test_mrr"])
    evaluation = raysuite.evaluate(output_directory / "spc-1/best", data_directory / "test.jsonl")
    assert (expected_trial["test_mrr"], expected_trial["test_aopc"]) == approx(
        (evaluation["mrr"], evaluation["aopc"]["5"])
    )


def test_reproduce_rejects_invalid_input_before_training(reviews, tmp_path):
    for paper, directories, expected_message in [
        ("bert", [reviews], "aan and iega"),
        ("aan", [], "as a directory"),
        ("iega", [reviews], "aspect"),
    ]:
        with pytest.raises(raysuite.UserError, match=expected_message):
            raysuite.reproduce(paper, directories, out=tmp_path / "out")
    with pytest.raises(raysuite.UserError, match=r"decide model\.concepts"):
        raysuite.reproduce("aan", [reviews], {"model.concepts": 5}, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "topic"),
    [
        ("https://www.example.com/Sports/2015/a-win.html", "sports"),
        ("http://money.example.com/2012/rates/index.htm", "business"),
        ("http://web.archive.org/web/2016id_/http://tech.example.com/a/b", "technology"),
        ("https://example.com/world/health", None),
        ("https://health.com/news/a", None),
        ("https://example.com/business/technology/a", None),
        ("http://[", None),
    ],
)
def test_newsroom_topic_is_parsed_from_url(url, topic):
    assert infer_topic(url) == topic


def test_newsroom_samples_topics_and_counts_skipped_rows(tmp_path):
    sections = ["sport"] * 5 + ["health"] * 2 + ["world"]
    articles = [
        {
            "url": f"https://example.com/{name}/{index}",
            "title": "T",
            "summary": "S",
            "text": f"No {index}",
        }
        for index, name in enumerate(sections)
    ]
    lines = "".join(json.dumps(article) + "\n" for article in [*articles, articles[0]])
    (data_path := tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    result = raysuite.newsroom(data_path, out=tmp_path / "news", articles=3)
    assert_matches_schema(raysuite.newsroom, result)
    rows = pq.read_table(tmp_path / "news/train.parquet").to_pylist()
    assert sorted(row["label"] for row in rows) == ["health"] * 2 + ["sports"] * 3
    assert all(row["text"][-1] == row["url"][-1] for row in rows)
    assert result["skipped"] == {
        "a topic that is full": 2,
        "no single topic": 1,
        "a repeated text": 1,
    }


def test_legacy_reproduction_resumes_with_original_split(shared_ray, reviews, tmp_path):
    (dataset := tmp_path / "reviews").mkdir()
    shutil.copy(reviews / "train.parquet", dataset)
    legacy_reproduction = PaperReproduction.open(
        "aan", dataset, {"data.duplicates": "exact"}, True, True, tmp_path / "out"
    )
    legacy_reproduction.settings = {}
    del legacy_reproduction.config["model"]["windows"]
    manifest_path = tmp_path / "out" / WORK_DIRECTORY / "request.json"
    write_version_1_manifest(legacy_reproduction._build_resume_manifest(), manifest_path)
    (marker_path := tmp_path / "out" / WORK_DIRECTORY / "marker").touch()
    for _ in range(2):
        reproduction = PaperReproduction.open("aan", dataset, None, True, True, tmp_path / "out")
        with reproduction.use_staging_directory(tmp_path / "out", overwrite=False):
            assert reproduction.settings == {"data.duplicates": "exact"} and marker_path.exists()
