"""Commands whose data or model changes while they run, or whose data has one huge row."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite import UserError
from raysuite.data.synthetic import generate_reviews
from raysuite.inference import executor
from raysuite.inference.ray_executor import RayExecutor
from raysuite.scoring.scorer import Scorer
from raysuite.storage.tables import write_tables
from tests.external_models import save_external_classifier

TEXTS = generate_reviews(30)["text"].to_pylist()
CHANGED_INPUT_MESSAGE = "changed while this command was using it"


def write_texts(path, texts):
    write_tables([pa.table({"text": texts})], path, path.suffix)
    return path


def patch_with_prior_action(monkeypatch, owner, name, action):
    """Patch the function `owner.name` to call `action` before each call."""
    function = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: (action(), function(*args, **kwargs))[1]
    )


@pytest.fixture
def model(tmp_path):
    return save_external_classifier(tmp_path / "model")


def test_audit_raises_when_data_changes_during_scoring(model, tmp_path, monkeypatch):
    data = write_texts(tmp_path / "data.parquet", TEXTS)
    patch_with_prior_action(
        monkeypatch, Scorer, "score_documents", lambda: write_texts(data, TEXTS[::-1])
    )
    with pytest.raises(UserError, match=f"data.parquet {CHANGED_INPUT_MESSAGE}"):
        raysuite.audit(model, data, out=tmp_path / "audit", quiet=True)
    assert not (tmp_path / "audit").exists()


def test_predict_on_ray_raises_when_data_changes(shared_ray, model, tmp_path, monkeypatch):
    data = write_texts(tmp_path / "data.parquet", TEXTS)
    patch_with_prior_action(
        monkeypatch, RayExecutor, "uses_gpu_workers", lambda: write_texts(data, TEXTS[::-1])
    )
    with pytest.raises(UserError, match=f"data.parquet {CHANGED_INPUT_MESSAGE}"):
        raysuite.predict(model, data, {"cluster.workers": 1}, out=tmp_path / "out.csv", quiet=True)
    assert not (tmp_path / "out.csv").exists()


def test_predict_raises_when_weights_are_replaced(model, tmp_path, monkeypatch):
    data = write_texts(tmp_path / "data.jsonl", TEXTS)
    patch_with_prior_action(
        monkeypatch, executor, "load_scorer", lambda: save_external_classifier(model)
    )
    with pytest.raises(UserError, match=f"The model in .* {CHANGED_INPUT_MESSAGE}"):
        raysuite.predict(model, data, out=tmp_path / "out.csv", quiet=True)
    assert not (tmp_path / "out.csv").exists()


def test_audit_elides_huge_rows_and_keeps_review_queue_complete(model, tmp_path):
    huge_texts = ["An awful lamp. " * 450_000, "An" + " " * 6_500_000 + "awful lamp"]
    data = write_texts(tmp_path / "data.jsonl", [*huge_texts, *TEXTS])
    raysuite.audit(model, data, out=tmp_path / "audit", quiet=True)
    queue = pq.read_table(tmp_path / "audit/review.parquet").sort_by("id")["text"].to_pylist()
    assert queue[2:] == TEXTS
    assert queue[0].endswith("…") and queue[1].split() == ["An", "…", "awful", "lamp"]
    assert max(path.stat().st_size for path in (tmp_path / "audit").iterdir()) < 1_000_000
