"""The IEGA objective, in one process."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytest import approx

from raysuite.config.loader import load_settings
from raysuite.data.occurrences import TokenizedTexts
from raysuite.data.schema import NO_WORD, TokenizedDocument
from raysuite.data.splits import open_splits
from raysuite.errors import UserError
from raysuite.explanations.attribution import EmbeddingGradients
from raysuite.models.batch import Collator
from raysuite.models.heads import HEADS
from raysuite.training.config_resolution import (
    get_aspect_use,
    resolve_data_defaults,
    resolve_training_defaults,
)
from raysuite.training.job import RunDirectory
from raysuite.training.objective import SALIENCY_LOSSES, Objective, build_opinion_mask
from raysuite.training.preparation import create_training_job
from raysuite.training.rows import AnnotationSelection, build_token_table
from tests.aspect_reviews import generate_aspect_records, to_example_table, write_records
from tests.tiny_models import FAMILIES, create_untrained_classifier, save_tiny_encoder

EXAMPLES = to_example_table(generate_aspect_records(2))
LABELS = torch.tensor([0, 1, 2, 1])
HEAD_VARIANTS = {name: (name, {}) for name in HEADS} | {"lcf-cdm": ("lcf", {"focus": "cdm"})}


def build_objective(encoder_directory, head, overrides=None, **model_overrides):
    """Return a float64 objective, a function that computes its IEGA losses, and the batch."""
    classifier, tokenizer = create_untrained_classifier(encoder_directory, head, **model_overrides)
    documents = tokenizer(EXAMPLES)
    token_sequences = [document.tokens for document in documents]
    objective = Objective(classifier.double(), load_settings(overrides))
    batch = classifier.collate(token_sequences, "cpu")
    mask = build_opinion_mask(
        token_sequences, [document.opinions for document in documents], batch.is_word.shape
    )
    return objective, lambda: objective.compute_losses(batch, LABELS, torch.tensor(mask)), batch


def assert_matches_finite_differences(parameters, compute_loss):
    """Check the derivative along a random direction in each parameter, and return the slopes."""
    parameters, slopes, epsilon = dict(parameters), {}, 1e-6
    gradients = torch.autograd.grad(
        compute_loss(), list(parameters.values()), materialize_grads=True
    )
    for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
        direction, original, perturbed_losses = torch.randn_like(parameter), parameter.data, []
        direction /= direction.norm()
        for sign in (1, -1):
            parameter.data = original + sign * epsilon * direction
            perturbed_losses.append(compute_loss().item())
        parameter.data = original
        slopes[name] = (gradient * direction).sum().item()
        assert slopes[name] == approx(
            (perturbed_losses[0] - perturbed_losses[1]) / (2 * epsilon), rel=1e-4, abs=1e-8
        ), name
    return slopes


@pytest.mark.slow
@pytest.mark.parametrize("loss_name", [*SALIENCY_LOSSES, "penalty"])
@pytest.mark.parametrize("variant", HEAD_VARIANTS)
def test_iega_gradients_match_finite_differences(encoder, variant, loss_name):
    head, model_overrides = HEAD_VARIANTS[variant]
    overrides = {"repair.method": "penalty"} if loss_name == "penalty" else {"iega.loss": loss_name}
    objective, compute_losses, _ = build_objective(encoder, head, overrides, **model_overrides)

    def compute_total_loss():
        losses = compute_losses()
        return losses.total.mean() + 0.7 * losses.iega.mean()

    assert_matches_finite_differences(objective.named_parameters(), compute_total_loss)
    # With a detached gradient, the IEGA term would reach the embedding table alone.
    upper_layer_parameters = [
        entry for entry in objective.named_parameters() if "layer.1.output.dense.w" in entry[0]
    ]
    (slope,) = assert_matches_finite_differences(
        upper_layer_parameters, lambda: compute_losses().iega.mean()
    ).values()
    assert abs(slope) > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", HEAD_VARIANTS)
def test_objective_gives_every_parameter_a_gradient(tmp_path, variant, family):
    head, model_overrides = HEAD_VARIANTS[variant]
    objective, compute_losses, batch = build_objective(
        save_tiny_encoder(tmp_path, family), head, **model_overrides
    )
    objective.train()
    losses = compute_losses()
    assert objective.trained.encoder.training
    for loss in (losses.total + losses.iega, objective.compute_losses(batch, LABELS).total):
        objective.zero_grad()
        loss.sum().backward()
        names_without_gradient = [
            name
            for name, parameter in objective.named_parameters()
            if parameter.grad is None or not parameter.grad.any()
        ]
        assert all(parameter.grad is not None for parameter in objective.parameters())
        # A Longformer has local and global projections. In the last layer, one set may affect only
        # tokens that the head ignores.
        exempt_patterns = (
            ("layer.1.attention.self", "key_global.bias") if family == "longformer" else ()
        )
        assert [
            name
            for name in names_without_gradient
            if not any(pattern in name for pattern in exempt_patterns)
        ] == []


def test_saliency_losses_match_manual_calculation():
    """The tokens are [CLS], an opinion word that counts against the label, and two others."""
    embeddings = torch.tensor([[1.0, 1], [1, 0], [0, 1], [1, 0]])
    gradient = torch.tensor([[9.0, 9], [-3, 4], [0, 2], [-1, 0]])
    batch = Collator(0, ("all",), 4)(
        [TokenizedDocument(np.arange(4), np.array([NO_WORD, 0, 1, 2]))], "cpu"
    )
    arguments = (
        EmbeddingGradients(None, embeddings, gradient),
        batch,
        torch.tensor([[False, True, False, False]]),
    )
    assert SALIENCY_LOSSES["share"](*arguments).item() == approx(-3 / 6)
    assert SALIENCY_LOSSES["signed"](*arguments).item() == approx(3 / 6 - math.log(5 / 8 + 0.05))


@pytest.mark.parametrize("dropout", [False, True])
def test_iega_dropout_setting_applies_with_activation_checkpointing(encoder, dropout):
    objective, compute_losses, _ = build_objective(
        encoder, "spc", {"iega.dropout": dropout}, dropout=0
    )
    objective.train().trained.encoder.gradient_checkpointing_enable({"use_reentrant": False})
    first_loss, second_loss = compute_losses().iega, compute_losses().iega
    first_loss.sum().backward()
    assert torch.equal(first_loss, second_loss) != dropout
    assert all(module.training for module in objective.modules())


def test_only_second_order_loss_disables_fused_attention(encoder):
    objective, compute_losses, batch = build_objective(encoder, "spc")

    def uses_fused_attention(function):
        with torch.profiler.profile() as profile:
            function()
        return any("flash_attention" in event.name for event in profile.events())

    assert (
        uses_fused_attention(compute_losses),
        uses_fused_attention(lambda: objective.compute_losses(batch, LABELS)),
    ) == (False, True)


@pytest.fixture
def load_task(tmp_path):
    def load_corpus_and_settings(overrides=None, annotation_interval=2):
        records = generate_aspect_records(100)
        for row_index, record in enumerate(records):
            record["opinions"] *= bool(annotation_interval) and row_index % annotation_interval == 0
        paths = {
            "data.train": write_records(tmp_path / "train.jsonl", records),
            "data.dev": write_records(tmp_path / "dev.jsonl", records[:9]),
        }
        settings = load_settings(paths, overrides)
        splits = open_splits(settings.data, False, get_aspect_use(settings.model))
        return splits["train"], resolve_data_defaults(settings, splits)

    return load_corpus_and_settings


def test_annotation_selection_is_seeded_and_nested(load_task):
    def select_rows(fraction, seed=0):
        overrides = {"iega.fraction": fraction, "train.seed": seed}
        return set(AnnotationSelection.from_corpus(*load_task(overrides)).row_indices)

    selections = [select_rows(fraction) for fraction in (0, 0.07, 0.1, 0.2, 0.5, 1)]
    assert [len(rows) for rows in selections] == [0, 7, 10, 20, 50, 100]
    assert (
        sorted(selections) == selections
        and selections[2] < selections[3] < selections[4] < selections[5]
    )
    assert selections[-1] == set(range(0, 200, 2))
    assert select_rows(0.2) == selections[3] != select_rows(0.2, seed=1)


def test_shuffled_annotations_keep_opinion_word_count(load_task, encoder):
    unshuffled, shuffled = (
        AnnotationSelection.from_corpus(*load_task({"iega.shuffled": is_shuffled}))
        for is_shuffled in (False, True)
    )
    examples = pa.concat_tables(load_task()[0].iter_examples())
    texts = TokenizedTexts.from_examples(examples, create_untrained_classifier(encoder, "spc")[1])
    rows = build_token_table(
        examples, texts.tokens, texts.opinions, list(load_task()[0].stats.label_counts)
    )
    supervised = (
        selection.filter_opinions(rows)["opinions"].to_numpy()
        for selection in (unshuffled, shuffled)
    )
    pairs = list(zip(*supervised, strict=True))
    assert [
        (len(original_words), len(shuffled_words)) for original_words, shuffled_words in pairs
    ] == [(1, 1), (0, 0)] * 100
    assert all(words.tolist() == [3] for words, _ in pairs[::2])
    assert np.mean([words[0] == 3 for _, words in pairs[::2]]) < 0.25


def test_resolve_data_defaults_sets_head_fraction_and_method(load_task):
    def resolve_defaults(*args, **kwargs):
        flat_settings = load_task(*args, **kwargs)[1].to_flat_dict()
        return [flat_settings[key] for key in ("model.head", "iega.fraction", "audit.method")]

    assert resolve_defaults() == ["spc", 1, "gradient_x_input"]
    assert resolve_defaults(annotation_interval=0) == ["spc", 0, "gradient_x_input"]
    assert resolve_defaults({"model.head": "aan"}) == ["aan", 1, "signed_gradient"]
    assert resolve_defaults({"model.head": "aan", "iega.weight": 0}) == [
        "aan",
        0,
        "signed_attention",
    ]
    assert resolve_defaults({"deepspeed.zero_stage": 3, "iega.fraction": 0})[1] == 0
    assert "acomp" in load_task({"model.head": "rgat"})[1].model.relations


@pytest.mark.parametrize(
    ("overrides", "annotation_interval", "expected"),
    [({}, 1, True), ({}, 2, False), ({"iega.fraction": 0.9}, 1, False)],
)
def test_job_is_fully_annotated_only_if_all_rows_are_supervised(
    load_task, tmp_path, overrides, annotation_interval, expected
):
    train_corpus, settings = load_task(overrides, annotation_interval)
    settings = resolve_training_defaults(settings, 100, 5000, hidden_size=32, max_length=64)
    assert (
        create_training_job(settings, {}, train_corpus, RunDirectory(tmp_path)).is_fully_annotated
        == expected
    )


def test_iega_rejects_zero_3_and_unannotated_data(load_task):
    with pytest.raises(UserError, match="ZeRO 3: it differentiates twice"):
        load_task({"deepspeed.zero_stage": 3})
    with pytest.raises(UserError, match="IEGA needs opinion words"):
        load_task({"iega.fraction": 0.1}, annotation_interval=0)
