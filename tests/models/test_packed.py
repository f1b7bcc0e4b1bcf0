"""Each way to run an encoder against stock transformers, forward and backward."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from raysuite.data.schema import TokenizedDocument
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder
from raysuite.models.kernels import Kernels, apply_dropout
from tests.devices import DEVICES, register_cpu_flash_kernels
from tests.tiny_models import FAMILIES, create_tiny_settings, save_tiny_encoder

PACKED_FAMILIES = [family for family in FAMILIES if family != "electra"]
# Around the windows' edges and past three blocks of queries, with runs of equal length.
LENGTHS = [400, 257, 129, 128, 10, 10, 9, 6, 5, 5, 1, 31]
KERNELS_BY_PATH = {
    "default": Kernels(),
    "fixed_shape": Kernels(),
    "flash": Kernels(fused_qkv=True, flash_attention=True),
    "compiled": Kernels(fused_qkv=True, flash_attention=True, compiled=True),
    "padded": Kernels(packed=False),
}


@pytest.fixture(scope="module", autouse=True)
def cpu_flash_kernels():
    with register_cpu_flash_kernels():
        yield


def generate_documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        TokenizedDocument(rng.integers(4, 100, length), np.arange(length)) for length in lengths
    ]


def build_classifier(directory, path, device="cpu", head="aan"):
    classifier = Classifier(
        load_encoder(directory, 0.0), 3, create_tiny_settings(head, max_length=400)
    )
    classifier.kernels = KERNELS_BY_PATH[path]
    if classifier.kernels.flash_attention and device == "cuda":
        classifier.kernels = replace(classifier.kernels, autocast=torch.bfloat16)
    return classifier.to(device).train()


def save_long_encoder(directory, family):
    directory = save_tiny_encoder(directory, family, max_position_embeddings=402)
    encoder = load_encoder(directory)
    for name, parameter in encoder.named_parameters():
        if name.endswith("bias"):  # zero biases would hide a missing bias term
            parameter.data.normal_(std=0.2)
    encoder.save_pretrained(directory)
    return directory


def compute_reference_states(encoder, documents):
    """Return the concatenated hidden states of each document encoded alone, without padding."""
    states = []
    for document in documents:
        ids, options = torch.tensor(document.ids)[None], {}
        if encoder.config.model_type == "longformer":
            options["global_attention_mask"] = (torch.arange(len(document)) == 0).long()[None]
        states.append(encoder(ids, **options).last_hidden_state[0])
    return torch.cat(states)


def compute_parameter_gradients(encoder, states):
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    (states.cpu() * direction).sum().backward()
    named_parameters = encoder.named_parameters()
    return {
        name: parameter.grad.cpu() for name, parameter in named_parameters if "pooler" not in name
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=pytest.mark.slow if kernels.compiled else ())
        for path, kernels in KERNELS_BY_PATH.items()
    ],
)
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_encoder_states_and_gradients_match_transformers(tmp_path, family, path, device):
    directory, documents = save_long_encoder(tmp_path, family), generate_documents(LENGTHS)
    reference_encoder = load_encoder(directory, 0.0).train()
    classifier = build_classifier(directory, path, device)
    assert classifier.is_packed == (path != "padded")
    torch.compiler.reset()  # or one process would run out of recompilations, and stop compiling
    actual = classifier.compute_hidden_states(
        classifier.collate(documents, device, 416 if path == "fixed_shape" else None)
    )
    expected = compute_reference_states(reference_encoder, documents)
    tolerance = 0.05 if classifier.kernels.autocast else 2e-5
    assert (actual.cpu() - expected).abs().max() < tolerance * expected.abs().max()
    actual = compute_parameter_gradients(classifier.encoder, actual)
    expected = compute_parameter_gradients(reference_encoder, expected)
    # Some gradients are exactly zero, so a relative tolerance alone would fail.
    norm_floor = 0.02 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        error = (actual[name] - gradient).norm()
        assert error < 2 * tolerance * (gradient.norm() + norm_floor), name


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", ["default", "fixed_shape", "flash"])
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_packed_attention_does_not_cross_documents(tmp_path, family, path, device):
    classifier = build_classifier(save_long_encoder(tmp_path, family), path, device)
    batch = classifier.collate(
        generate_documents(LENGTHS), device, 400 if path == "fixed_shape" else None
    )
    embeddings = classifier.embed(batch).detach().requires_grad_()
    logits = classifier(batch, embeddings).logits
    for row_index, row_logits in enumerate(logits):
        (gradient,) = torch.autograd.grad(row_logits.sum(), embeddings, retain_graph=True)
        assert torch.equal(gradient.any(dim=1), batch.packing.sequence_indices == row_index)


@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_first_token_only_states_match_transformers(tmp_path, family):
    directory, documents = save_long_encoder(tmp_path, family), generate_documents(LENGTHS)
    classifier = build_classifier(directory, "default", head="spc")
    batch = classifier.collate(documents, "cpu")
    expected = compute_reference_states(load_encoder(directory), documents)[
        batch.packing.first_token_indices
    ]
    assert_close(classifier.compute_hidden_states(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_attention_dropout_applies_only_in_training(tmp_path, family):
    encoder = load_encoder(save_long_encoder(tmp_path, family), 0.3)
    classifier = Classifier(encoder, 3, create_tiny_settings("aan", max_length=400))
    for module in encoder.modules():  # leave only the attention dropout active
        if isinstance(module, torch.nn.Dropout):
            module.forward = lambda values: values
    batch = classifier.collate(generate_documents(LENGTHS), "cpu")
    for is_training in (True, False):
        first_states, second_states = (
            classifier.train(is_training).compute_hidden_states(batch) for _ in range(2)
        )
        assert torch.equal(first_states, second_states) != is_training


@pytest.mark.parametrize("padded_length", [None, 400])
@pytest.mark.parametrize("family", ["bert", "longformer"])
def test_attention_with_negligible_dropout_matches_eval_mode(tmp_path, family, padded_length):
    encoder = load_encoder(save_long_encoder(tmp_path, family), 1e-12)
    classifier = Classifier(encoder, 3, create_tiny_settings("aan", max_length=400))
    batch = classifier.collate(generate_documents(LENGTHS), "cpu", padded_length)
    actual, expected = (
        classifier.train(is_training).compute_hidden_states(batch) for is_training in (True, False)
    )
    assert_close(actual, expected, atol=1e-4, rtol=0)


def test_apply_dropout_preserves_mean_and_follows_torch_seed():
    def sample_dropout(seed):
        torch.manual_seed(seed)
        return apply_dropout(torch.ones(999, 1001), 0.1)

    assert sample_dropout(0).unique().tolist() == pytest.approx([0, 1 / 0.9], abs=1e-4)
    assert sample_dropout(0).mean() == pytest.approx(1, abs=1e-3)
    assert torch.equal(sample_dropout(0), sample_dropout(0))
    assert ((sample_dropout(0) == 0) & (sample_dropout(1) == 0)).float().mean() == pytest.approx(
        0.01, abs=1e-3
    )


def test_activation_checkpointing_runs_layers_twice(tmp_path):
    classifier = build_classifier(save_long_encoder(tmp_path, "bert"), "default")
    classifier.encoder.gradient_checkpointing_enable({"use_reentrant": False})
    calls = []
    classifier.encoder.encoder.layer[0].intermediate.register_forward_hook(
        lambda *_: calls.append(1)
    )
    classifier(classifier.collate(generate_documents([5, 3]), "cpu")).logits.sum().backward()
    assert len(calls) == 2


def test_unsupported_encoder_uses_padded_path(tmp_path):
    directory, documents = save_long_encoder(tmp_path, "electra"), generate_documents(LENGTHS)
    classifier = build_classifier(directory, "default")
    assert not classifier.is_packed
    expected = compute_reference_states(load_encoder(directory), documents)
    assert_close(
        classifier.compute_hidden_states(classifier.collate(documents, "cpu")),
        expected,
        atol=1e-4,
        rtol=0,
    )
