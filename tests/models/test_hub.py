"""Encoders and classifiers by their names on a hub, which is a server on loopback."""

import os
import shutil
import threading

import pytest
import ray
import torch
from safetensors.torch import load_file
from transformers import AutoModel, modeling_utils

import raysuite
from raysuite import UserError
from raysuite.api.installation import _check_encoder
from raysuite.inference import actors
from raysuite.models.encoders import fetch_encoder
from raysuite.models.external_model import open_any_model
from raysuite.training.request import require_encoder
from tests.external_models import save_external_classifier
from tests.models.fake_hub import REPOSITORY, compute_hash, serve_private_repository


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    weights_path = save_external_classifier(root / "bin") / "model.safetensors"
    torch.save(load_file(weights_path), root / "bin/pytorch_model.bin")
    weights_path.unlink()
    return {
        "main": save_external_classifier(root / "main"),
        "refs/pr/1": save_external_classifier(root / "other", "roberta", labels=["bad", "good"]),
        "bin": root / "bin",
    }


@pytest.fixture
def hub_cache(revisions, tmp_path):
    with serve_private_repository(revisions, tmp_path / "hub"):
        yield tmp_path / "hub"


def test_fetch_encoder_loads_requested_revision(hub_cache, revisions):
    name = f"{REPOSITORY}@refs/pr/1"
    assert _check_encoder(name)["found"].endswith("downloaded on first use")
    require_encoder(name)
    assert _check_encoder(name)["found"].endswith("cached")
    for suffix, family in [("", "bert"), ("@refs/pr/1", "roberta")]:
        encoder, tokenizer = fetch_encoder(REPOSITORY + suffix)
        assert (encoder.config.model_type, encoder.config.vocab_size) == (family, len(tokenizer))


def test_open_any_model_loads_requested_revision(hub_cache, revisions):
    commit_hash = compute_hash(revisions["refs/pr/1"])
    assert open_any_model(REPOSITORY).labels == ["NEGATIVE", "POSITIVE"]
    assert open_any_model(f"{REPOSITORY}@refs/pr/1").revision == commit_hash
    actual = raysuite.explain(f"{REPOSITORY}@{commit_hash}", "A lamp")["probabilities"]
    assert actual == raysuite.explain(revisions["refs/pr/1"], "A lamp")["probabilities"]


def test_fetch_encoder_accepts_at_sign_in_directory_name(revisions, tmp_path):
    directory = shutil.copytree(revisions["main"], tmp_path / "encoder@v1")
    assert fetch_encoder(str(directory))[0].config.model_type == "bert"


@pytest.mark.parametrize("load", [require_encoder, fetch_encoder, open_any_model])
def test_hub_loaders_reject_unknown_revision_and_invalid_token(hub_cache, monkeypatch, load):
    with pytest.raises(UserError, match=f"{REPOSITORY}@v9"):
        load(f"{REPOSITORY}@v9")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(UserError, match="HF_TOKEN"):
        load(REPOSITORY)


def test_fetch_encoder_does_not_contact_conversion_service(hub_cache, monkeypatch):
    def list_reported_names():
        for thread in threading.enumerate():
            if thread.name == "Thread-auto_conversion":
                thread.join()
        return names

    names = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda name, **_: names.append(name))
    assert fetch_encoder(f"{REPOSITORY}@bin")[0].config.model_type == "bert"
    assert list_reported_names() == []
    AutoModel.from_pretrained(REPOSITORY, revision="bin")  # the control
    assert list_reported_names() == [REPOSITORY]


def test_worker_receives_model_files_without_hub(shared_ray, revisions, tmp_path, monkeypatch):
    def read_files(model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(os.environ, "XDG_CACHE_HOME", str(tmp_path / "node"))
            return {
                path.name: path.read_bytes() for path in model.fetch_local_directory().iterdir()
            }

    with serve_private_repository(revisions, tmp_path / "hub"):
        model = open_any_model(REPOSITORY)
    monkeypatch.setattr(actors, "is_embedded", lambda: False)
    monkeypatch.setattr(actors, "_CHUNK_BYTES", 10_000)
    model = actors.broadcast_model(model)
    shutil.rmtree(tmp_path / "hub")
    expected = {path.name: path.read_bytes() for path in revisions["main"].iterdir()}
    assert ray.get(ray.remote(read_files).remote(model)) == expected
