"""Tests of `score.precision=int8`: the integer layers, re-scoring and the float32 fallbacks."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytest import approx
from transformers import BertConfig

from raysuite import UserError
from raysuite.api.model_inputs import open_model
from raysuite.config.loader import load_settings
from raysuite.config.schema import AuditSettings
from raysuite.config.traits import Trait
from raysuite.models import int8
from raysuite.models.heads import HEADS
from raysuite.models.int8 import Int8Linear, find_int8_problem
from raysuite.models.packed.encoder import ENCODER_ADAPTERS
from raysuite.scoring import precision
from raysuite.scoring.precision import Int8ErrorMonitor, compute_logit_margins
from raysuite.scoring.scorer import Scorer
from tests.external_models import save_external_classifier
from tests.scoring.helpers import (
    ASPECT_EXAMPLES,
    ATTENTION,
    TEXTS,
    build_untrained_scorer,
    calibrate_output_bias,
    tokenize_table,
)
from tests.tiny_models import create_tiny_settings

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 CPU"
)
EXAMPLES = pa.table({"text": TEXTS})


@pytest.fixture
def without_rescoring(monkeypatch):
    monkeypatch.setattr(precision, "RESCORING_MARGIN", 0)


def build_scorer_pair(directory, family="bert", head="aan", audit=ATTENTION):
    """Return a float32 scorer and an int8 scorer with the same weights."""
    return [
        build_untrained_scorer(directory, family, head, audit, precision=name)
        for name in ("float32", "int8")
    ]


@pytest.mark.parametrize("has_bias", [True, False])
@torch.no_grad()
def test_int8_linear_is_close_to_float32_at_any_token_scale(has_bias):
    torch.manual_seed(0)
    linear = torch.nn.Linear(384, 100, bias=has_bias)
    linear.weight[3] = 0
    scales = torch.logspace(-3, 3, 50)[:, None]
    values = (torch.randn(50, 384) + 0.5) * scales
    values[0], values[1] = 0, scales[1]
    errors = (Int8Linear(linear)(values) - linear(values)) / scales
    assert 0 < errors.abs().max() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(("max_weight", "is_exact"), [(int8._MAX_WEIGHT, True), (127, False)])
def test_weight_range_prevents_saturation_without_vnni(max_weight, is_exact):
    program = (
        f"from raysuite.models import int8; int8._MAX_WEIGHT = {max_weight}; "
        "print(int8._is_product_exact())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip() == str(is_exact)


@pytest.mark.usefixtures("without_rescoring")
@pytest.mark.parametrize(
    ("family", "head"),
    dict.fromkeys(
        [*((name, "aan") for name in ENCODER_ADAPTERS), *(("bert", name) for name in HEADS)]
    ),
)
def test_int8_probabilities_are_close_to_float32_and_independent_of_batch(tmp_path, family, head):
    reference, scorer = build_scorer_pair(tmp_path, family, head)
    table = ASPECT_EXAMPLES if create_tiny_settings(head).reads_aspects else EXAMPLES
    documents = tokenize_table(scorer, table)
    actual = scorer.predict_probabilities(documents)
    assert scorer.kernels["precision"] == "int8"
    assert 1e-5 < abs(actual - reference.predict_probabilities(documents)).max() < 0.03
    unbatched = [scorer.predict_probabilities([document])[0] for document in documents]
    assert actual == approx(np.array(unbatched), abs=1e-6)


@pytest.mark.parametrize("method", ["attention", "signed_attention"])
def test_only_documents_near_boundary_get_float32_results(tmp_path, monkeypatch, method):
    reference, scorer = build_scorer_pair(tmp_path)
    documents = tokenize_table(scorer, EXAMPLES)
    monkeypatch.setattr(precision, "RESCORING_MARGIN", 0)
    for calibrated_scorer in (reference, scorer):
        with calibrated_scorer._runner.disable_int8():
            calibrate_output_bias(calibrated_scorer, EXAMPLES)
    float32_scores, int8_scores = (
        item.score_documents(documents, method, should_mask_concepts=True)
        for item in (reference, scorer)
    )
    margins = compute_logit_margins(np.log(int8_scores.probabilities))
    threshold = np.sort(margins)[10:12].mean()
    monkeypatch.setattr(precision, "RESCORING_MARGIN", threshold)
    scorer.take_token_count()
    actual = scorer.score_documents(documents, method, should_mask_concepts=True)

    lengths, is_near = np.array(list(map(len, documents))), margins < threshold
    assert scorer.take_token_count() == lengths.sum() + lengths[is_near].sum()
    for name, row_mask in [
        ("probabilities", is_near),
        ("concept_weights", is_near),
        ("masked_predictions", is_near),
        ("token_weights", is_near.repeat(lengths)),
    ]:
        expected = np.asarray(getattr(int8_scores, name)).copy()
        expected[row_mask] = np.asarray(getattr(float32_scores, name))[row_mask]
        assert np.asarray(getattr(actual, name)) == approx(expected, abs=2e-6)
    assert abs(float32_scores.token_weights - int8_scores.token_weights).max() > 1e-4
    assert scorer.predict_probabilities(documents) == approx(actual.probabilities, abs=1e-6)


@pytest.mark.usefixtures("without_rescoring")
@pytest.mark.parametrize(
    ("head", "method"),
    [("aan", "gradient_x_input"), ("aan", "integrated_gradients"), ("spc", "attention")],
)
def test_methods_with_gradients_or_encoder_attention_use_float32(tmp_path, caplog, head, method):
    audit = AuditSettings(method=method, steps=2)
    reference, scorer = build_scorer_pair(tmp_path, head=head, audit=audit)
    documents = tokenize_table(scorer, ASPECT_EXAMPLES if head == "spc" else EXAMPLES)
    int8_probabilities = scorer.predict_probabilities(documents)
    expected, actual = (item.score_documents(documents, method) for item in (reference, scorer))
    assert torch.equal(actual.token_weights, expected.token_weights)
    assert (actual.probabilities == expected.probabilities).all()
    assert abs(int8_probabilities - expected.probabilities).max() > 1e-5
    assert (scorer.predict_probabilities(documents) == int8_probabilities).all()
    (fallback,) = scorer.kernels["fallbacks"]
    assert f"audit.method={method} needs float32" in fallback and fallback in caplog.text


@pytest.mark.usefixtures("without_rescoring")
def test_occlusion_equals_float32(tmp_path):
    reference, scorer = build_scorer_pair(tmp_path, audit=AuditSettings(method="signed_attention"))
    expected = reference.explain_text(TEXTS[0], use_occlusion=True)
    assert scorer.explain_text(TEXTS[0], use_occlusion=True) == expected
    assert scorer.explain_text(TEXTS[0])["confidence"] != approx(expected["confidence"], abs=1e-6)


@pytest.mark.usefixtures("without_rescoring")
def test_external_classifier_predicts_in_int8(tmp_path):
    save_external_classifier(tmp_path, "distilbert", ["a", "b", "c"])
    expected, actual = (
        scorer.predict_probabilities(tokenize_table(scorer, EXAMPLES))
        for name in ("float32", "int8")
        for scorer in [Scorer(*open_model(tmp_path, {"score.precision": name}, None), False)]
    )
    assert 1e-5 < abs(actual - expected).max() < 0.03


def test_encoder_without_packed_path_falls_back_to_float32(tmp_path, caplog):
    reference, scorer = build_scorer_pair(tmp_path, "electra")
    documents = tokenize_table(scorer, EXAMPLES)
    expected = reference.predict_probabilities(documents)
    assert (scorer.predict_probabilities(documents) == expected).all()
    (fallback,) = scorer.kernels["fallbacks"]
    assert scorer.kernels["precision"] == "float32"
    assert "this electra model" in fallback and fallback in caplog.text


def test_find_int8_problem_rejects_gpu_and_other_processors(monkeypatch):
    config, cpu = BertConfig(), torch.device("cpu")
    assert find_int8_problem(config, cpu) is None
    assert "cluster.device=cpu" in find_int8_problem(config, torch.device("cuda"))
    monkeypatch.setattr(int8, "_MAX_WEIGHT", 200)  # overflows int8
    assert "self-test" in find_int8_problem(config, cpu)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    assert "x86" in find_int8_problem(config, cpu)


def test_error_monitor_raises_when_most_errors_exceed_margin():
    monitor, logits = Int8ErrorMonitor(), np.tile([-5, 0.0, 0.1], (150, 1))
    wrong_logits = logits + np.array([0, 2 * precision.RESCORING_MARGIN, 0])
    monitor.record_errors(logits, wrong_logits)  # too few documents
    monitor.record_errors(logits, logits + np.array([3, 1, 1]))  # the top two shift together
    with pytest.raises(UserError, match=r"300 of 450 .* score.precision=float32"):
        monitor.record_errors(logits, wrong_logits)


@pytest.mark.parametrize(
    "conflict", ["cluster.device=gpu", "speed.packed=false", "speed.compile=true"]
)
def test_settings_reject_int8_conflicts(conflict):
    key, value = conflict.split("=")
    with pytest.raises(UserError, match=f"int8 does not support {conflict}"):
        load_settings({"score.precision": "int8", key: value})


def test_scoring_manifest_settings_distinguish_int8():
    values = load_settings({"score.precision": "int8"}).select_values(Trait.SCORES)
    assert values != load_settings({"score.precision": "float32"}).select_values(Trait.SCORES)
