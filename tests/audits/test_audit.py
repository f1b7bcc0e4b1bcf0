"""End-to-end tests of the outputs of the run, audit and evaluate commands."""

import json
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx
from sklearn.metrics import accuracy_score, f1_score

import raysuite
from raysuite.api.model_inputs import open_model
from raysuite.data.readers.discovery import derive_corpus_names
from raysuite.scoring.scorer import Scorer
from tests.audits.helpers import assert_nested_close, read_table_rows

SPLIT_ROW_COUNTS = {"train": 401, "dev": 37, "test": 53}
KEY_COLUMNS_BY_TABLE = {
    "keywords": ["corpus", "label", "word"],
    "concepts": ["corpus", "label", "concept", "word"],
    "shortcuts": ["label", "word"],
    "predictions": ["corpus", "id"],
}


@pytest.fixture(scope="module")
def metrics(finished_run):
    return json.loads((finished_run / "metrics.json").read_text())


def test_run_writes_documented_files_and_no_pickle(finished_run, metrics):
    assert {entry.name for entry in finished_run.iterdir()} == {
        *("_raysuite.json", "audit", "config.yaml", "metrics.json", "model"),
        *("ray.log", "report.html", "tensorboard"),
    }
    files = list((finished_run / "model").iterdir())
    assert {file.suffix for file in files} == {".json", ".parquet", ".safetensors"}
    assert len({file.stat().st_mode for file in files}) == 1
    assert metrics["splits"]["dev"]["accuracy"] > 0.8
    assert metrics["flip_rate"].keys() == {"1", "3", "5"}
    assert (metrics["training"]["workers"], metrics["split"]) == (2, "test")


def test_run_metrics_count_every_row_once(finished_run, metrics):
    predictions = read_table_rows(finished_run / "audit", "predictions")
    expected = [
        (name, row) for name, row_count in SPLIT_ROW_COUNTS.items() for row in range(row_count)
    ]
    assert [(row["corpus"], row["id"]) for row in predictions] == expected
    for name, row_count in SPLIT_ROW_COUNTS.items():
        split = metrics["splits"][name]
        assert (split["rows"], split["skipped"]) == (row_count - 1, {"empty text": 1})
        scored_rows = [row for row in predictions if row["corpus"] == name and not row["reason"]]
        assert split["truncated"] == sum(row["truncated"] for row in scored_rows) > 0
        gold_labels, predicted_labels = (
            [row[key] for row in scored_rows] for key in ("label", "prediction")
        )
        assert split["accuracy"] == approx(accuracy_score(gold_labels, predicted_labels))
        assert split["macro_f1"] == approx(f1_score(gold_labels, predicted_labels, average="macro"))


def test_run_saves_best_checkpoint_as_model(metrics):
    training = metrics["training"]
    (best,) = [
        evaluation
        for evaluation in training["evaluations"]
        if evaluation["step"] == training["best_step"]
    ]
    assert best["macro_f1"] == max(evaluation["macro_f1"] for evaluation in training["evaluations"])
    assert metrics["splits"]["dev"]["macro_f1"] == approx(best["macro_f1"])


def test_keywords_and_consistency_match_per_document_explanations(finished_run, reviews, metrics):
    scorer = Scorer(*open_model(finished_run, None, None), use_gpu=False)

    def explain_split(name):
        texts = pq.read_table(reviews / f"{name}.parquet")["text"].to_pylist()
        return [scorer.explain_text(text) for text in texts if text.strip()]

    counts, weights = Counter(), Counter()
    for document in explain_split("train"):
        for word in document["words"]:
            counts[word["word"]] += 1
            weights[document["prediction"], word["word"]] += word["weight"]
    expected = {key: weight / (counts[key[1]] + 400 / 40) for key, weight in weights.items()}
    keywords = read_table_rows(finished_run / "audit", "keywords")
    actual = {
        (row["label"], row["word"]): row["score"] for row in keywords if row["corpus"] == "train"
    }
    assert actual == approx(expected, abs=1e-5)
    saved_keywords = read_table_rows(finished_run / "model", "keywords")
    assert {
        (row["label"], row["word"]): row["score"] for row in saved_keywords if row["unit"] == "word"
    } == approx(actual)
    assert "doesn't" in counts
    assert not {"br", "doesn", "t"} & {row["word"] for row in keywords}

    agreements = []
    for document in explain_split("test"):
        top_words = sorted(document["words"], key=lambda word: -word["weight"])[:5]
        products = dict.fromkeys(scorer.labels, 1.0)
        for label in products:
            for word in top_words:
                products[label] *= expected.get((label, word["word"]), 0) + 1
        best_labels = [
            label for label, value in products.items() if value == max(products.values())
        ]
        agreements.append(best_labels == [document["prediction"]])
    assert metrics["consistency"] == approx(sum(agreements) / len(agreements))
    assert metrics["splits"]["train"]["consistency"] is None


@pytest.mark.parametrize(("worker_count", "block_rows"), [(1, 10_000), (2, 7)])
def test_audit_tables_are_independent_of_worker_count_and_block_size(
    finished_run, reviews, tmp_path, worker_count, block_rows
):
    corpora = [reviews / f"{name}.parquet" for name in SPLIT_ROW_COUNTS]
    settings = {"cluster.workers": worker_count, "score.block_rows": block_rows}
    out, reference = tmp_path / "audit", finished_run / "audit"
    summary = raysuite.audit(finished_run, corpora, settings, out=out, quiet=True)
    for name, keys in KEY_COLUMNS_BY_TABLE.items():
        actual_rows, expected_rows = (
            {
                tuple(map(row.pop, keys)): row | {"rank": 0}
                for row in read_table_rows(directory, name)
            }
            for directory in (out, reference)
        )
        assert actual_rows
        assert_nested_close(actual_rows, expected_rows)
    expected = json.loads((reference / "summary.json").read_text())
    test_summary = expected["corpora"]["test"]
    del (
        test_summary["edited_rows"],
        test_summary["flip_rate"],
        test_summary["comprehensiveness"],
        summary["report"],
    )
    # A run does the baseline check on its held-out splits, and an audit on its first corpus.
    del (
        test_summary["trust"],
        expected["corpora"]["dev"]["trust"],
        summary["corpora"]["train"]["trust"],
    )
    # A run is assessed on its test split, and an audit on the first conclusive corpus.
    for result in (summary, expected):
        for key in ("source", "corpus", "baseline_test"):
            del result["assessment"][key]
    # Most dev rows resemble training texts, and only a run's own baseline test may count those.
    audit_baseline_test, run_baseline_test = (
        result["corpora"]["dev"].pop("baseline_test") for result in (summary, expected)
    )
    assert audit_baseline_test["rows"] < run_baseline_test["rows"]
    assert_nested_close(summary, expected)
    assert_nested_close(
        *(json.loads((directory / "examples.json").read_text()) for directory in (out, reference))
    )


@pytest.mark.parametrize("settings", [{}, {"cluster.workers": 2, "score.block_rows": 5}], ids=str)
def test_evaluate_matches_run_metrics_with_or_without_ray(finished_run, reviews, metrics, settings):
    result = raysuite.evaluate(finished_run, reviews / "test.parquet", settings, quiet=True)
    shared_keys = result.keys() - {"aopc", "post_hoc_accuracy", "sufficiency", "compared"}
    shared_keys -= {"warnings", "assessment"}
    assert [warning["code"] for warning in result["warnings"]] == ["truncated_text"]
    assert result["assessment"]["baseline_test"] == metrics["assessment"]["baseline_test"]
    expected = metrics["splits"]["test"]
    expected = expected | {"trust": expected["trust"] | {"corpus": "data"}}
    assert_nested_close(
        {key: result[key] for key in shared_keys}, {key: expected[key] for key in shared_keys}
    )
    assert result["compared"].keys() == {"random"}
    flip_rates = result["flip_rate"]["5"], result["compared"]["random"]["flip_rate"]["5"]
    assert (result["trust"]["flip_rate"], result["trust"]["random_flip_rate"]) == approx(flip_rates)
    assert result["comprehensiveness"]["5"] > result["compared"]["random"]["comprehensiveness"]["5"]


def test_token_level_audit_accepts_missing_and_unknown_labels(finished_run, tmp_path):
    (tmp_path / "plain.csv").write_text("text,shop\nA wonderful kettle,x\nSo disappointing,y\n")
    unknown_label_columns = {"text": ["A wonderful match"], "label": ["sport"], "shop": [1]}
    pq.write_table(pa.table(unknown_label_columns), tmp_path / "news.parquet")
    corpora = [tmp_path / "plain.csv", tmp_path / "news.parquet"]
    settings = {"audit.unit": "piece", "audit.gamma": 2, "data.keep": "shop"}
    summary = raysuite.audit(finished_run, corpora, settings, out=tmp_path / "out", quiet=True)
    assert summary["rows"] == 3
    assert [corpus["accuracy"] for corpus in summary["corpora"].values()] == [None, None]
    assert summary["corpora"]["news"]["unknown_labels"] == ["sport"]
    assert [row["shop"] for row in read_table_rows(tmp_path / "out", "predictions")] == [
        "x",
        "y",
        "1",
    ]
    keywords = {row["word"]: row for row in read_table_rows(tmp_path / "out", "keywords")}
    assert keywords["##f"]["training_count"] > 0


def test_audit_raises_user_error_when_worker_loads_corrupt_weights(finished_run, reviews, tmp_path):
    shutil.copytree(finished_run / "model", tmp_path / "model")
    (tmp_path / "model/head.safetensors").write_bytes(b"cut short")
    with pytest.raises(raysuite.UserError, match=r"^The weights in .* are damaged"):
        raysuite.audit(tmp_path, reviews / "dev.parquet", out=tmp_path / "out", quiet=True)
    assert not (tmp_path / "out").exists()


def test_train_raises_job_error_on_nan_loss(shared_ray, encoder, reviews, tmp_path):
    settings = {"data.train": reviews / "dev.parquet", "model.encoder": encoder, "train.lr": 1e30}
    with pytest.raises(raysuite.JobError, match=r"^The loss is NaN or infinite(.|\n)*ray\.log"):
        raysuite.train(settings=settings, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_corpus_names_are_shortest_unique_path_suffixes():
    assert derive_corpus_names(["a/train.csv", "a/test.csv"]) == ["train", "test"]
    assert derive_corpus_names(["x/a/test.csv", "x/b/test.csv"]) == ["a/test", "b/test"]
    assert derive_corpus_names(["a.csv", "a.tsv"]) == ["a.csv", "a.tsv"]
    assert derive_corpus_names(["logs/*.csv"]) == ["logs"]


def test_evaluate_samples_faithfulness_rows_and_scores_every_row(finished_run, reviews):
    full_result, sampled_result = (
        raysuite.evaluate(finished_run, reviews / "test.parquet", {"audit.edited_rows": row_count})
        for row_count in (2000, 20)
    )
    assert full_result["edited_rows"] == full_result["rows"] == sampled_result["rows"]
    assert (
        sampled_result["edited_rows"] == sampled_result["trust"]["documents"] == approx(20, abs=2)
    )
    assert (sampled_result["accuracy"], sampled_result["consistency"]) == (
        full_result["accuracy"],
        full_result["consistency"],
    )
