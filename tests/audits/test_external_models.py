"""End-to-end tests with an external Hugging Face classifier."""

from collections import Counter

import pyarrow.parquet as pq
import pytest
from pytest import approx

import raysuite
from raysuite import UserError
from raysuite.api.model_inputs import open_model
from raysuite.data.synthetic import generate_reviews
from raysuite.scoring.scorer import Scorer
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import list_relative_files, parse_location
from raysuite.submission.inputs import upload_inputs
from tests.audits.helpers import assert_nested_close, read_table_rows
from tests.external_models import save_external_classifier
from tests.markup import MARKUP_LABEL


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_external_classifier(tmp_path_factory.mktemp("external"))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write two corpora. One is named train, which must not make it count as training data."""
    directory = tmp_path_factory.mktemp("corpora")
    for name, seed in [("train", 1), ("other", 2)]:
        pq.write_table(generate_reviews(50, seed), directory / f"{name}.parquet")
    return directory


def test_audit_samples_fifth_of_corpus_as_default_reference(
    shared_ray, model, data_directory, tmp_path
):
    summary = raysuite.audit(
        model, data_directory / "train.parquet", out=tmp_path / "out", quiet=True
    )
    (corpus_summary,) = summary["corpora"].values()
    rows = read_table_rows(tmp_path / "out", "predictions")
    assert [row["id"] for row in rows] == list(range(50))
    assert (
        corpus_summary["rows"],
        corpus_summary["seen_in_training"],
        corpus_summary["method"],
    ) == (50, 10, "gradient_norm")
    assert corpus_summary["accuracy"] == approx(
        sum(row["label"].upper() == row["prediction"] for row in rows) / 50
    )
    assert {row["prediction"] for row in rows} <= {"NEGATIVE", "POSITIVE"}
    assert "10 documents from train serve as the reference" in " ".join(
        (tmp_path / "out/report.html").read_text().split()
    )
    # Word counts come from the whole corpus, because the reference sample lacks most words.
    for row in read_table_rows(tmp_path / "out", "keywords"):
        assert row["training_count"] >= row["count"]
    assert summary["settings"]["gamma"] == 50 / 40
    assert not read_table_rows(tmp_path / "out", "duplicates")
    evaluation = raysuite.evaluate(model, data_directory / "train.parquet", quiet=True)
    assert_nested_close(evaluation["trust"] | {"corpus": "train"}, corpus_summary["trust"])


def test_keyword_scores_use_counts_of_explicit_reference(
    shared_ray, model, data_directory, tmp_path
):
    pq.write_table(
        pq.read_table(data_directory / "other.parquet", columns=["text"]), tmp_path / "r.parquet"
    )
    settings = {
        "audit.reference": tmp_path / "r.parquet",
        "data.keep": "label",
        "cluster.workers": 2,
    }
    summary = raysuite.audit(model, data_directory / "train.parquet", settings, out=tmp_path / "a")
    scorer = Scorer(*open_model(model, None, None), use_gpu=False)
    audited_documents, reference_documents = (
        list(
            map(
                scorer.explain_text,
                pq.read_table(data_directory / f"{name}.parquet")["text"].to_pylist(),
            )
        )
        for name in ("train", "other")
    )
    counts = Counter(word["word"] for document in reference_documents for word in document["words"])
    expected = Counter()
    for document in audited_documents:
        for word in document["words"]:
            expected[document["prediction"], word["word"]] += word["weight"] / (
                counts[word["word"]] + 50 / 40
            )
    actual = {
        (row["label"], row["word"]): row["score"]
        for row in read_table_rows(tmp_path / "a", "keywords")
    }
    assert actual == approx(dict(expected), abs=1e-4)
    assert summary["corpora"]["train"]["seen_in_training"] == 0


def test_evaluate_maps_label_names_only_with_model_labels_setting(model, tmp_path):
    (path := tmp_path / "numbered.csv").write_text("text,label\nA fine lamp,1\n")
    with pytest.raises(
        UserError, match=r"\['NEGATIVE', 'POSITIVE'\], in that order: model\.labels="
    ):
        raysuite.evaluate(model, path, quiet=True)
    results = [
        raysuite.evaluate(model, path, {"model.labels": labels}) for labels in ("0,1", "1,0")
    ]
    assert sorted(result["accuracy"] for result in results) == [0, 1]
    default_label_model = save_external_classifier(
        tmp_path / "unnamed", labels=["LABEL_0", "LABEL_1"]
    )
    assert raysuite.evaluate(default_label_model, path, quiet=True) == results[0]


def test_audit_marks_no_misclassifications_when_labels_are_unknown(shared_ray, tmp_path):
    model = save_external_classifier(tmp_path / "model", labels=["LABEL_0", "LABEL_1", "LABEL_2"])
    (path := tmp_path / "stars.csv").write_text("text,label\nAwful,1\nSo so,2\nFine,3\n")
    summary = raysuite.audit(model, path, out=tmp_path / "out", quiet=True)
    assert summary["corpora"]["stars"]["unknown_labels"] == ["3"]
    examples = read_json(tmp_path / "out/examples.json")["examples"]
    assert examples and not any(example["mistake"] for example in examples)


def test_robustness_compares_external_model_with_trained_run(
    finished_run, model, reviews, tmp_path
):
    settings = {"robustness": {"tests": [], "cache_gb": 0}, "textflint.home": tmp_path / "no"}
    settings["model.labels"] = [MARKUP_LABEL, "positive"]
    models, data, functions = [finished_run, model], reviews / "dev.parquet", {"loud": str.upper}
    summary = raysuite.robustness(models, data, settings, out=tmp_path / "out", functions=functions)
    assert [model_summary["method"] for model_summary in summary["models"]] == [
        "signed_attention",
        "gradient_norm",
    ]


def test_robustness_accepts_external_model(model, data_directory, tmp_path):
    settings = {"robustness": {"tests": [], "cache_gb": 0}, "textflint.home": tmp_path / "no"}
    functions = {"greet": lambda text: f"Hello. {text}"}
    summary = raysuite.robustness(
        model, data_directory / "train.parquet", settings, out=tmp_path / "out", functions=functions
    )
    assert (
        summary["accuracy"]
        == raysuite.evaluate(model, data_directory / "train.parquet")["accuracy"]
    )
    assert summary["tests"]["greet"]["rows"] == 50


def test_upload_includes_only_required_external_model_files(tmp_path):
    (save_external_classifier(tmp_path) / "optimizer.pt").write_bytes(b"large")
    (uri,) = upload_inputs(
        {str(tmp_path): "model"}, parse_location("mock:///external/out"), print
    ).values()
    assert {name.rpartition(".")[2] for name in list_relative_files(parse_location(uri))} == {
        "json",
        "safetensors",
    }
    assert raysuite.explain(uri, "A lamp") == raysuite.explain(tmp_path, "A lamp")


@pytest.mark.parametrize("key", ["model.labels", "audit.reference"])
def test_train_rejects_external_model_settings(data_directory, tmp_path, key):
    with pytest.raises(UserError, match="applies only to an external classifier"):
        raysuite.train(
            {"data.train": data_directory / "train.parquet", key: "a"}, out=tmp_path / "out"
        )
