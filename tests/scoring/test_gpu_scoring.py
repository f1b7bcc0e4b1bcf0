"""Tests of the scorer's GPU features: precision selection and sharing between threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raysuite.config.loader import load_settings
from raysuite.config.schema import AuditSettings, Settings
from raysuite.data.corpus import filter_usable_rows
from raysuite.data.splits import open_splits
from raysuite.inference import execution
from raysuite.models.saved_model import SavedModel
from raysuite.scoring import precision as precision_module
from raysuite.scoring import scorer as scorer_module
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest
from raysuite.scoring.precision import PrecisionSampleResult, find_precision_disagreement
from raysuite.scoring.scorer import ConcurrentScorer, Scorer
from tests.devices import DEVICES
from tests.scoring.helpers import build_untrained_scorer
from tests.tiny_models import create_tiny_settings


@pytest.fixture(scope="module")
def corpus(reviews):
    data = {f"data.{name}": reviews / f"{name}.parquet" for name in ("train", "dev")}
    return open_splits(load_settings(data).data, needs_test=False)["train"]


@pytest.fixture(scope="module")
def scorer_factory(tmp_path_factory):
    build_untrained_scorer(directory := tmp_path_factory.mktemp("model"))

    def create_scorer(method, device, scorer_class=Scorer, **options):
        audit = AuditSettings(method=method)
        model = SavedModel(directory, ["a", "b", "c"], create_tiny_settings("aan"), audit, {})
        return scorer_class(model, Settings(audit=audit), device == "cuda", **options)

    return create_scorer


@pytest.mark.parametrize("device", DEVICES)
def test_saliency_uses_bfloat16_only_if_sample_agrees_with_float32(
    scorer_factory, corpus, monkeypatch, device
):
    monkeypatch.setattr(scorer_module, "supports_bfloat16", lambda _: True)
    sample = filter_usable_rows(next(corpus.iter_examples()))[:24]
    assert scorer_factory("attention", device).kernels["precision"] == "bfloat16"
    reference = scorer_factory("gradient_norm", device)
    assert reference.kernels["precision"] == "float32"

    monkeypatch.setattr(precision_module, "_MIN_WORD_AGREEMENT", 0.8)
    monkeypatch.setattr(precision_module, "_MIN_PREDICTION_AGREEMENT", 0.8)
    scorer = scorer_factory("gradient_norm", device, ConcurrentScorer, sample=sample)
    assert scorer.kernels["precision"] == "bfloat16"

    monkeypatch.setattr(precision_module, "_MIN_WORD_AGREEMENT", 1.01)
    scorer = scorer_factory("gradient_norm", device, sample=sample)
    assert scorer.kernels["precision"] == "float32"
    assert scorer.kernels["fallbacks"][0].startswith("bfloat16 is disabled: on 24 documents")
    documents = [document.tokens for document in scorer.tokenizer(sample)]
    assert (
        scorer.predict_probabilities(documents) == reference.predict_probabilities(documents)
    ).all()


def test_precision_disagreement_compares_top_words_and_predictions():
    def create_result(prediction, ranking):
        return PrecisionSampleResult(np.array([0, prediction]), [np.arange(3), np.array(ranking)])

    expected = create_result(0, [0, 1, 2, 3, 4, 5])
    assert find_precision_disagreement(expected, create_result(0, [4, 3, 2, 1, 0, 5])) is None
    assert "87.5%" in find_precision_disagreement(expected, create_result(0, [0, 1, 2, 3, 5, 4]))
    assert "50.0%" in find_precision_disagreement(expected, create_result(1, [0, 1, 2, 3, 4, 5]))


def test_precision_sample_is_read_only_for_saliency_on_large_corpus(corpus, monkeypatch):
    saliency = {"audit.method": "gradient_norm"}
    assert execution.read_precision_sample([corpus], load_settings(saliency)) is None
    monkeypatch.setattr(execution, "MAX_LOCAL_CHARACTERS", 100)
    sample = execution.read_precision_sample([corpus], load_settings(saliency))
    assert len(sample) == sample["reason"].null_count == 128
    for overrides in ({"audit.method": "attention"}, saliency | {"score.precision": "float32"}):
        assert execution.read_precision_sample([corpus], load_settings(overrides)) is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["signed_attention", "gradient_x_input"])
def test_concurrent_scorer_matches_serial_scorer(scorer_factory, corpus, method, device):
    examples = next(corpus.iter_examples())
    blocks = [examples[start : start + 50] for start in range(0, 400, 50)]
    request = ScoringRequest(AuditSettings(method=method), ("word",), is_audit=True)
    request = request.with_baseline_check(corpus)
    serial = scorer_factory(method, device)
    concurrent = scorer_factory(method, device, ConcurrentScorer)
    expected = [score_block(serial, block, request) for block in blocks]
    with ThreadPoolExecutor(3) as executor:
        actual = list(executor.map(lambda block: score_block(concurrent, block, request), blocks))
    for actual_block, expected_block in zip(actual, expected, strict=True):
        for column in ("prediction", "top_words"):
            assert actual_block.predictions[column] == expected_block.predictions[column]
        expected_weights = expected_block.word_sums["weight"].to_numpy()
        assert actual_block.word_sums["weight"].to_numpy() == pytest.approx(
            expected_weights, rel=1e-4, abs=1e-7
        )
    assert sum(block.token_count for block in actual) == concurrent.processed_token_count
