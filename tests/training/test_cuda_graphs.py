"""Graph replays compared with eager execution. Without a GPU, a trace replaces the CUDA graph."""

import copy

import numpy as np
import pytest
import torch

from raysuite.config.schema import Settings
from raysuite.models.kernels import Kernels
from raysuite.training.cuda_graphs import CAPTURERS, MicroBatchGraphs
from raysuite.training.objective import LossSpec, Objective, build_micro_batch
from raysuite.training.rows import TokenizedRows
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.devices import DEVICES, capture_by_tracing, needs_gpu
from tests.tiny_models import FAMILIES, create_untrained_classifier, save_tiny_encoder

NO_DROPOUT = {"dropout": 0, "concept_dropout": 0, "encoder_dropout": 0}
CASES = [(family, "aan", False) for family in FAMILIES if family != "electra"] + [
    ("bert", "san", False),
    ("bert", "cnn", False),
    ("bert", "spc", True),
    ("bert", "rgat", True),
    ("longformer", "aan", True),
]


def assert_replay_matches_eager(encoder_directory, head, uses_iega, device, kernels, tolerance):
    classifier, tokenizer = create_untrained_classifier(encoder_directory, head, **NO_DROPOUT)
    eager, replayed = (Objective(copy.deepcopy(classifier), Settings()) for _ in range(2))
    eager.to(device).train(), replayed.to(device).train()
    replayed.trained.kernels = kernels
    capture = CAPTURERS[device]() if device in CAPTURERS else capture_by_tracing
    replayed.graphs = MicroBatchGraphs(replayed, capture)
    documents = tokenizer(to_example_table(generate_aspect_records(12)))
    rng = np.random.default_rng(0)
    for step in range(7):
        row_indices = rng.choice(len(documents), 3 + step % 2, replace=False)
        selected = [documents[index] for index in row_indices]
        opinions = [document.opinions[: int(uses_iega)] for document in selected]
        rows = TokenizedRows(
            row_indices, row_indices % 3, [document.tokens for document in selected], opinions
        )
        results = []
        for objective in (eager, replayed):
            loss_spec = LossSpec(1 / len(rows), 0.1 * step, is_second_order=uses_iega)
            arguments = classifier.collate, torch.device(device), loss_spec
            loss, metric_sums, _ = objective(
                build_micro_batch(rows, *arguments, objective is replayed)
            )
            (2 * loss).backward()
            gradient = torch.cat([parameter.grad.flatten() for parameter in objective.parameters()])
            results.append((loss.detach(), metric_sums, gradient))
        for expected, actual in zip(*results, strict=True):
            assert (actual - expected).norm() <= tolerance * expected.norm()
        for eager_weight, replayed_weight in zip(
            eager.parameters(), replayed.parameters(), strict=True
        ):
            replayed_weight.data.copy_(eager_weight.data.sub_(0.01 * eager_weight.grad))
            eager_weight.grad = replayed_weight.grad = None
    assert 1 <= len(replayed.graphs.graphs) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "head", "uses_iega"), CASES)
def test_graph_replay_matches_eager_with_new_inputs_and_weights(
    tmp_path, family, head, uses_iega, device
):
    encoder_directory = save_tiny_encoder(tmp_path, family)
    assert_replay_matches_eager(encoder_directory, head, uses_iega, device, Kernels(), 1e-3)


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize("family", ["bert", "longformer", "modernbert"])
def test_graph_replay_supports_flash_attention_and_compiled_layers(tmp_path, family):
    kernels = Kernels(fused_qkv=True, flash_attention=True, compiled=True, autocast=torch.bfloat16)
    assert_replay_matches_eager(
        save_tiny_encoder(tmp_path, family), "aan", False, "cuda", kernels, 0.1
    )


def create_micro_batch(classifier, tokenizer, is_annotated=False):
    documents = tokenizer(to_example_table(generate_aspect_records(2)))
    indices = np.arange(len(documents))
    opinions = [document.opinions[: int(is_annotated)] for document in documents]
    rows = TokenizedRows(
        indices, indices % 3, [document.tokens for document in documents], opinions
    )
    return build_micro_batch(
        rows, classifier.collate, torch.device("cpu"), LossSpec(1, 1, is_annotated), is_fixed=True
    )


@pytest.mark.parametrize("is_annotated", [False, True])
def test_head_steps_compute_no_encoder_gradient(encoder, is_annotated):
    classifier, tokenizer = create_untrained_classifier(encoder, "aan", **NO_DROPOUT)
    objective = Objective(classifier, Settings()).train()
    micro_batch, head_gradients = create_micro_batch(classifier, tokenizer, is_annotated), []
    for objective.trains_encoder in (True, False):
        objective.zero_grad()
        objective(micro_batch)[0].backward()
        head_gradients.append([weight.grad for weight in classifier.head.parameters()])
    torch.testing.assert_close(*head_gradients)
    weights = list(classifier.encoder.parameters())
    assert all(weight.grad is None and weight.requires_grad for weight in weights)
