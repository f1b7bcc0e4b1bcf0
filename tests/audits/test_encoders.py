"""End-to-end tests of word vector encoders, sliding windows and saved encoders."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModel, AutoTokenizer

import raysuite
from raysuite.cluster import resources
from raysuite.data.schema import TokenizedDocument
from raysuite.inference import ray_executor
from raysuite.models.saved_model import SavedModel
from raysuite.models.weights import load_classifier


@pytest.mark.parametrize("head", ["cnn", "aan"])
def test_word_vector_model_trains_and_loads_without_vector_file(
    shared_ray, reviews, tmp_path, head
):
    texts = pq.read_table(reviews / "train.parquet")["text"].to_pylist()
    words = sorted(set(re.findall(r"\w+", " ".join(texts).lower())))
    vectors = np.random.default_rng(0).normal(size=(len(words), 24)).round(3)
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True)]
    (tmp_path / "glove.txt").write_text("\n".join(lines))
    settings = {
        "data": {"dev": reviews / "dev.parquet", "test": reviews / "test.parquet"},
        "model": {"head": head, "vectors": tmp_path / "glove.txt", "max_length": 64},
        "train": {"epochs": 4, "batch_size": 8, "head_lr": 3e-3},
    }
    metrics = raysuite.run(reviews / "train.parquet", settings, out=tmp_path / "run", quiet=True)
    assert metrics["splits"]["dev"]["accuracy"] > 0.9
    assert metrics["accuracy"] > 0.8  # these texts begin with words that have no vector
    assert metrics["method"] == {"cnn": "gradient_x_input", "aan": "signed_attention"}[head]
    saved_weights = load_file(tmp_path / "run/model/model.safetensors")
    assert saved_weights["embed_tokens.weight"][-len(words) :] == pytest.approx(vectors)
    assert (len(saved_weights) > 1) == (head == "aan")

    (tmp_path / "glove.txt").unlink()
    evaluation = raysuite.evaluate(tmp_path / "run", reviews / "test.parquet", quiet=True)
    assert evaluation["accuracy"] == metrics["accuracy"]


def test_audit_with_windows_reads_end_of_long_document(finished_run, tmp_path):
    (tmp_path / "long.csv").write_text("text\n" + "The lamp arrived. " * 30 + "Zebra\n")
    for window_count in (1, 8):
        out, settings = tmp_path / str(window_count), {"model.windows": window_count}
        summary = raysuite.audit(finished_run, tmp_path / "long.csv", settings, out=out, quiet=True)
        words = pq.read_table(out / "keywords.parquet")["word"].to_pylist()
        assert ("zebra" in words) == (window_count > 1)
        assert summary["corpora"]["long"]["truncated"] == (window_count == 1)


def test_tokenizing_actors_do_not_change_predictions(finished_run, reviews, tmp_path, monkeypatch):
    def run_predict(name):
        settings = {"cluster.workers": 1, "score.block_rows": 7}
        raysuite.predict(finished_run, reviews / "test.parquet", settings, out=tmp_path / name)
        return pq.read_table(tmp_path / name)

    expected = run_predict("scoring_actors.parquet")
    workers_with_spare_cpus = resources.WorkerGroupSpec(
        count=1, cpus_per_worker=2, use_gpu=False, spare_cpu_count=2
    )
    monkeypatch.setattr(
        ray_executor, "plan_scoring_workers", lambda *_, **__: workers_with_spare_cpus
    )
    assert run_predict("tokenizing_actors.parquet") == expected


def test_transformers_loads_trained_encoder(finished_run):
    classifier = load_classifier(SavedModel.open(finished_run))
    ids = AutoTokenizer.from_pretrained(finished_run / "model")("A fine lamp")["input_ids"]
    expected = AutoModel.from_pretrained(finished_run / "model")(torch.tensor([ids]))[0][0]
    batch = classifier.collate([TokenizedDocument(np.array(ids), np.arange(len(ids)))], "cpu")
    torch.testing.assert_close(classifier.compute_hidden_states(batch), expected)
