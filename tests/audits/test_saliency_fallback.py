"""An audit falls back to saliency if attention fails the baseline check."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

import raysuite
from raysuite.config.loader import read_config
from raysuite.data.synthetic import generate_reviews
from raysuite.explanations import faithfulness
from raysuite.inference import checkpoint
from raysuite.models.saved_model import SavedModel
from raysuite.storage.atomic import read_json, write_json


@pytest.fixture(scope="module")
def uniform_attention_model(finished_run, tmp_path_factory):
    """Save a model with uniform attention in format 1: unsigned and without a baseline check."""
    model_directory = shutil.copytree(
        finished_run / "model", tmp_path_factory.mktemp("uniform") / "model"
    )
    metadata = read_json(model_directory / "raysuite.json")
    del metadata["trust"]
    metadata["audit"]["method"] = "attention"
    write_json(model_directory / "raysuite.json", metadata | {"format_version": 1})
    head_weights = load_file(model_directory / "head.safetensors")
    head_weights["concept_vectors.weight"].zero_()
    save_file(head_weights, model_directory / "head.safetensors")
    return model_directory


@pytest.fixture(scope="module")
def neutral_prefix_corpus(tmp_path_factory):
    """Write texts whose longest words, which uniform attention ranks first, are uninformative."""
    texts = [f"{'arrived ' * 5}{text}" for text in generate_reviews(80, 5)["text"].to_pylist()]
    pq.write_table(pa.table({"text": texts}), path := tmp_path_factory.mktemp("a") / "new.parquet")
    return path


def test_format_1_model_keeps_unsigned_attention(uniform_attention_model):
    assert SavedModel.open(uniform_attention_model).audit.method == "attention"
    explanation = raysuite.explain(
        uniform_attention_model, "a b c d", {"audit.method": "attention"}
    )
    assert (explanation["method"], explanation["trust"]) == ("attention", None)
    assert [word["weight"] for word in explanation["words"]] == pytest.approx([0.25] * 4)


def test_audit_falls_back_to_saliency_and_reports_it(
    uniform_attention_model, neutral_prefix_corpus, tmp_path
):
    def run_audit(name, settings):
        summary = raysuite.audit(
            uniform_attention_model,
            neutral_prefix_corpus,
            settings,
            out=tmp_path / name,
            quiet=True,
        )
        tables = [
            pq.read_table(tmp_path / name / f"{table_name}.parquet")
            for table_name in ("keywords", "predictions")
        ]
        return summary["corpora"]["new"], tables, (tmp_path / name / "report.html").read_text()

    explicit_summary, _, page = run_audit("explicit", {"audit.method": "attention"})
    assert (explicit_summary["method"], explicit_summary["trust"]["beats_chance"]) == (
        "attention",
        False,
    )
    assert "no better than chance: do not read it" in page

    default_summary, tables, page = run_audit("unset", {})
    assert (default_summary["method"], default_summary["trust"]["instead_of"]) == (
        "gradient_norm",
        explicit_summary["trust"],
    )
    assert "ranked by gradient norm, a saliency, because attention did no better" in page
    assert "keywords were computed by attention." in page
    assert tables == run_audit("saliency", {"audit.method": "gradient_norm"})[1]


def test_interrupted_fallback_resumes_and_saves_method_in_model(
    shared_ray, encoder, reviews, tmp_path, monkeypatch
):
    def write_or_interrupt_fallback(directory, *args, write_part=checkpoint.write_part):
        if directory.name == "fallback" and checkpoint.list_parts(directory):
            raise KeyboardInterrupt
        return write_part(directory, *args)

    monkeypatch.setattr(faithfulness, "_SIGNIFICANCE_LEVEL", 2)  # every ranking then fails
    data = {"data.train": reviews / "train.parquet", "data.dev": reviews / "test.parquet"}
    settings, out = data | {"model.encoder": encoder, "train.epochs": 1}, tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "write_part", write_or_interrupt_fallback)
        raysuite.train(settings, out=out, quiet=True)
    metrics = raysuite.train(settings, out=out, quiet=True)
    assert metrics["trust"]["instead_of"]["method"] == "signed_attention"
    assert metrics["splits"]["train"]["rows"] == 400
    assert metrics["method"] == read_config(out / "config.yaml")["audit"]["method"]
    assert SavedModel.open(out).audit.method == "gradient_norm"
    explanation = raysuite.explain(out, "A fine lamp", {"audit.method": "gradient_norm"})
    assert (explanation["method"], explanation["trust"]) == ("gradient_norm", metrics["trust"])
    assert raysuite.explain(out, "A fine lamp", {"audit.method": "attention"})["trust"] is None
