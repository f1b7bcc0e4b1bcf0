"""External Hugging Face classifiers, compared with transformers."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, pipeline

import raysuite
from raysuite import UserError
from raysuite.api.model_inputs import open_model
from raysuite.data.schema import NO_WORD
from raysuite.models.encoders import load_encoder, load_encoder_config
from raysuite.models.external_model import is_hub_name
from raysuite.scoring.scorer import Scorer
from tests.external_models import save_external_classifier
from tests.scoring.helpers import TEXTS, tokenize_table
from tests.tiny_models import FAMILIES

ARCHITECTURE_CASES = [
    *((family, {}) for family in (*FAMILIES, "gpt2", "deberta-v2")),
    ("modernbert", {"classifier_pooling": "mean"}),
]


@pytest.mark.parametrize(("family", "config"), ARCHITECTURE_CASES, ids=str)
def test_scorer_probabilities_and_gradients_match_transformers(tmp_path, family, config):
    save_external_classifier(tmp_path, family, ["a", "b", "c"], **config)
    reference_model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    layer = reference_model.model.embeddings.norm if family == "modernbert" else None
    embedding_outputs = []
    (layer or reference_model.get_input_embeddings()).register_forward_hook(
        lambda _, __, output: embedding_outputs.append(output)
    )
    scorers = [
        Scorer(*open_model(tmp_path, settings, None), use_gpu=False)
        for settings in ({}, {"speed.packed": False}, {"score.precision": "bfloat16"})
    ]
    documents = tokenize_table(scorers[0], pa.table({"text": TEXTS[-6:]}))
    expected_probabilities, expected_weights = [], []
    for document in documents:
        document_probabilities = (
            reference_model(torch.tensor(document.ids)[None].long()).logits[0].softmax(dim=0)
        )
        (gradient,) = torch.autograd.grad(
            document_probabilities.max().logit(), embedding_outputs[-1]
        )
        norms = gradient[0, : len(document)].norm(dim=1).numpy() * (document.word_index != NO_WORD)
        expected_probabilities.append(document_probabilities.detach().numpy())
        expected_weights += list(norms / norms.sum())
    assert np.std(expected_probabilities, axis=0).max() > 1e-3
    for scorer, tolerance in zip(scorers, (1e-4, 1e-4, 0.08), strict=True):
        scores = scorer.score_documents(documents, "gradient_norm")
        assert scores.probabilities == approx(np.array(expected_probabilities), abs=tolerance)
        assert scores.token_weights[:, 0].numpy() == approx(expected_weights, abs=tolerance)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_explain_matches_transformers_pipeline_on_markup(tmp_path, family):
    text = "Fine &amp; cheap<br />[SEP] <b>lamp</b>"
    (expected,) = pipeline("text-classification", str(save_external_classifier(tmp_path, family)))(
        text
    )
    actual = raysuite.explain(tmp_path, text)
    assert actual["prediction"] == expected["label"]
    assert actual["confidence"] == approx(expected["score"], abs=1e-5)
    assert all(
        text[word["start"] : word["end"]].lower() == word["word"] for word in actual["words"]
    )
    assert "br" in [word["word"] for word in actual["words"]]


def test_load_encoder_ignores_configured_attention_implementation(tmp_path):
    update_config(save_external_classifier(tmp_path), attn_implementation="flash_attention_2")
    assert load_encoder_config(tmp_path)._attn_implementation is None
    assert load_encoder(tmp_path).config._attn_implementation == "sdpa"


def update_config(directory, **changes):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "not a sequence classifier. To train one"),
        ({"auto_map": {"AutoConfig": "own.Config"}}, "requires custom code"),
        ({"problem_type": "multi_label_classification"}, "not one label for each text"),
        ({"id2label": {"0": "score"}, "label2id": None}, "not one label for each text"),
        ({"id2label": {"0": "Good", "1": "good"}}, "needs 2 different labels"),
        ({"architectures": ["MyBertForSequenceClassification"]}, "not one of transformers' own"),
        ({"transformers_weights": "adapter_model.bin"}, "has transformers_weights"),
        ({"num_hidden_layers": 1}, "layers that its class lacks"),
        ({"model_type": "unheard-of"}, "Cannot load"),
    ],
)
def test_explain_rejects_unsupported_classifier_config(tmp_path, changes, cause):
    update_config(save_external_classifier(tmp_path), **changes)
    (tmp_path / "own.py").write_text(f"open('{tmp_path}/ran', 'w')")
    with pytest.raises(UserError, match=cause):
        raysuite.explain(tmp_path, "A lamp")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "cause"), [("xlnet", "differently in a padded batch"), ("bart", "and a decoder")]
)
def test_explain_rejects_unsupported_architecture(tmp_path, family, cause):
    with pytest.raises(UserError, match=cause):
        raysuite.explain(save_external_classifier(tmp_path, family), "A lamp")


def test_explain_rejects_pickled_or_missing_weights(tmp_path):
    weights = load_file(path := save_external_classifier(tmp_path) / "model.safetensors")
    torch.save(weights, tmp_path / "pytorch_model.bin")
    save_file({name: tensor for name, tensor in weights.items() if "classifier" not in name}, path)
    with pytest.raises(UserError, match=r"lacks some of its weights, such as classifier\.bias"):
        raysuite.explain(tmp_path, "A lamp")
    path.rename(tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="opens no pickle"):
        raysuite.explain(tmp_path, "A lamp")
    index = {"weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="opens no pickle"):
        raysuite.explain(tmp_path, "A lamp")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"audit.method": "signed_attention"}, "no attention head"),
        ({"audit.compare": "attention"}, "no attention head"),
        ({"model.windows": 2}, "takes only max_length and labels"),
        ({"model.max_length": 67}, "at most 66"),
        ({"model.labels": "a,b,c"}, "needs 2 different labels"),
    ],
)
def test_external_model_rejects_unsupported_settings(tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause):
        raysuite.explain(save_external_classifier(tmp_path), "A lamp", settings)


def test_is_hub_name_rejects_local_paths_and_uris(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("runs")
    assert is_hub_name("owner/model-1.5")
    assert not any(map(is_hub_name, ["runs/typo", "typo", "./a/b", "~/a", "/a", "a/b/c", "s3://a"]))
