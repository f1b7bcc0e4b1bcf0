"""IEGA on two DeepSpeed workers, compared with a single-process torch reference."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.config.loader import load_settings
from raysuite.data.batching import build_shuffled_batches
from raysuite.data.splits import open_splits
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder
from raysuite.models.kernels import Kernels
from raysuite.training.data_loader import RowStream, read_split_datasets
from raysuite.training.launcher import build_training_datasets
from raysuite.training.rows import AnnotationSelection
from tests.aspect_reviews import generate_aspect_records, to_example_table, write_records
from tests.training.helpers import load_best_weights, prepare_test_job, train_all_jobs

BATCH_SIZE, LEARNING_RATE, IEGA_WEIGHT = 7, 3e-4, 0.5
RECORDS = [
    record if row in (0, 3, 4, 11, 19, 20, 26) else record | {"opinions": []}
    for row, record in enumerate(generate_aspect_records(18))
]
BASE_OVERRIDES = {
    "model": {"dropout": 0, "encoder_dropout": 0, "concept_dropout": 0, "head": "rgat"},
    "train": {"epochs": 1, "batch_size": BATCH_SIZE, "eval_steps": 6, "head_steps": 0, "warmup": 0},
    **{f"train.{name}": LEARNING_RATE for name in ("lr", "head_lr", "concept_lr")},
    "train.weight_decay": 0,
    "iega": {"weight": IEGA_WEIGHT, "ramp": 1 / 3},
}
REFERENCE_EQUIVALENT_VARIANTS = {
    **{f"zero{stage}": {"deepspeed.zero_stage": stage} for stage in range(3)},
    **{
        head: {"model.head": head, "deepspeed.zero_stage": 2}
        for head in ("spc", "aen", "lcf", "san", "aan")
    },
    "replayed": {"speed.cuda_graphs": True, "deepspeed.zero_stage": 2},
    "replayed-zero0": {"speed.cuda_graphs": True, "model.head": "spc"},
    "compiled": {"speed.compile": True, "deepspeed.zero_stage": 2},
    "paper": {"iega.loss": "share", "model.head": "spc"},
    "frozen": {"model.freeze_encoder": True, "deepspeed.zero_stage": 1},
    "recomputed": {"deepspeed.zero_stage": 2, "deepspeed.activation_checkpointing": True},
    "accumulated": {"deepspeed.zero_stage": 2, "train.accumulation": 2, "train.batch_tokens": 40},
    "single-pass": {"deepspeed.zero_stage": 2},
}
DROPOUT = {"model": {"head": "aan", "dropout": 0.3, "encoder_dropout": 0.3, "concept_dropout": 0.3}}
TWO_EPOCHS = {"train.epochs": 2, "train.eval_steps": 4, "iega.ramp": 1}
VARIANTS = {
    **REFERENCE_EQUIVALENT_VARIANTS,
    "bfloat16": {"deepspeed.precision": "bfloat16"},
    "uninterrupted": TWO_EPOCHS,
    "resumed": TWO_EPOCHS,
    "negligible-iega": DROPOUT | {"iega.weight": 1e-12},
    "unannotated": DROPOUT | {"iega.fraction": 0},
}


@dataclass
class UnannotatedStream:
    stream: RowStream

    def iter_batches(self, **options):
        return map(
            AnnotationSelection.create_empty().filter_opinions, self.stream.iter_batches(**options)
        )


def train_jobs_with_second_order_check(jobs, train, dev, device):
    from raysuite.training import objective

    original_function = objective.compute_iega_loss
    train_all_jobs({"single-pass": jobs.pop("single-pass")}, train, dev, device)
    train_all_jobs(
        {"unannotated": jobs.pop("unannotated")},
        UnannotatedStream(train),
        dev,
        device,
    )

    def compute_validated_loss(classifier, batch, labels, is_opinion, settings):
        if batch.packing.lengths:  # empty if the batch is padded for graph replay
            assert is_opinion.any(dim=1).all(), "an unannotated row is in a second-order batch"
        return original_function(classifier, batch, labels, is_opinion, settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objective, "compute_iega_loss", compute_validated_loss)
        train_all_jobs(jobs, train, dev, device)


@pytest.fixture(scope="module")
def jobs(shared_ray, encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("aspects")
    data = {
        "data.train": write_records(directory / "train.jsonl", RECORDS),
        "data.dev": write_records(directory / "dev.jsonl", generate_aspect_records(3, seed=1)),
        "model.encoder": encoder,
    }
    splits = open_splits(load_settings(data).data, needs_test=False)
    jobs = {
        name: prepare_test_job(
            load_settings(BASE_OVERRIDES, data, overrides), splits, tmp_path_factory.mktemp(name)
        )
        for name, overrides in VARIANTS.items()
    }
    # This is the path of a fully annotated corpus, in which some opinion words were truncated.
    jobs["single-pass"] = replace(jobs["single-pass"], annotated_row_count=len(RECORDS))
    workers = WorkerGroupSpec(count=2, cpus_per_worker=1, use_gpu=False)
    datasets = build_training_datasets(
        jobs["zero0"], splits["train"], read_split_datasets(splits), workers
    )
    run_on_workers(
        partial(train_jobs_with_second_order_check, jobs),
        datasets,
        workers,
        tmp_path_factory.mktemp("ray"),
    )
    return jobs


def compute_reference_row_loss(loss_name, embeddings, gradient, document):
    word_ids = document.tokens.word_index
    is_opinion = torch.from_numpy(np.isin(word_ids, document.opinions))
    contributions = (gradient * embeddings).sum(dim=1)[: len(word_ids)]
    norms = gradient.norm(dim=1)[: len(word_ids)]
    if loss_name == "share":
        return -contributions[is_opinion].abs().sum() / contributions[word_ids >= 0].abs().sum()
    norm_fraction = norms[is_opinion].sum() / norms[word_ids >= 0].sum()
    return (
        -contributions[is_opinion].sum() / contributions[word_ids >= 0].abs().sum()
        - (norm_fraction + 0.05).log()
    )


def train_reference_model(job, tokenizer, weight=IEGA_WEIGHT):
    """Train on whole padded batches with eager attention, and compute the loss row by row."""
    documents = tokenizer(to_example_table(RECORDS))
    labels = torch.tensor([job.labels.index(record["label"]) for record in RECORDS])
    encoder = load_encoder(job.directory.model, dropout=0.0)
    encoder.requires_grad_(not job.settings.model.freeze_encoder).set_attn_implementation("eager")
    torch.manual_seed(0)
    model = Classifier(encoder, 3, job.settings.model)
    model.kernels = Kernels(packed=False)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 6)
    lengths, annotated_counts = np.array([len(document.tokens) for document in documents]), []
    for row_indices in build_shuffled_batches(
        lengths, BATCH_SIZE, np.random.default_rng([0, 0, 0])
    ):
        batch = model.collate([documents[row].tokens for row in row_indices], "cpu")
        embeddings = model.embed(batch).requires_grad_()
        logits, _, penalty, *_ = model(batch, embeddings)
        log_odds = logits.softmax(dim=1)[range(len(row_indices)), labels[row_indices]].logit()
        (gradient,) = torch.autograd.grad(log_odds.sum(), embeddings, create_graph=True)
        embeddings, gradient = batch.packing.unpack(embeddings), batch.packing.unpack(gradient)
        row_losses = [
            compute_reference_row_loss(
                job.settings.iega.loss,
                embeddings[batch_index],
                gradient[batch_index],
                documents[row],
            )
            for batch_index, row in enumerate(row_indices)
            if documents[row].opinions is not None
        ]
        ramped_weight = weight * [0.5, 1, 1, 1, 1, 1][len(annotated_counts)]
        loss = cross_entropy(logits, labels[row_indices]) + 2 * penalty.mean()
        (loss + ramped_weight * sum(row_losses) / max(len(row_losses), 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        annotated_counts.append(len(row_losses))
    return model.state_dict(), annotated_counts


@pytest.mark.parametrize("name", REFERENCE_EQUIVALENT_VARIANTS)
def test_two_worker_iega_matches_single_process_reference(jobs, name):
    job, tokenizer = jobs[name], jobs["zero0"].load_tokenizer()  # all jobs read one stream
    expected, annotated_counts = train_reference_model(job, tokenizer)
    # A batch with one annotated row leaves a rank without any.
    assert {0, 1, 2} <= set(annotated_counts)
    actual = load_best_weights(job)
    assert len(actual) == len(expected) or name == "frozen"
    # Softmax is invariant to the key bias. Its gradient is rounding noise, which Adam amplifies.
    actual = {key: weights for key, weights in actual.items() if not key.endswith("key.bias")}
    torch.testing.assert_close(actual, {key: expected[key] for key in actual}, atol=1e-4, rtol=0)

    without_iega, _ = train_reference_model(job, tokenizer, weight=0)
    assert max((actual[key] - without_iega[key]).abs().max() for key in actual) > 5e-4
    state = job.directory.load_state()
    assert state.annotated_rows == 7
    assert ["opinion_share" in point for point in state.losses] == [
        count > 0 for count in annotated_counts
    ]


def test_classification_loss_does_not_depend_on_which_rows_are_annotated(jobs):
    """With equal dropout masks and kernels, a negligible IEGA loss leaves the run unchanged."""
    pair = jobs["negligible-iega"], jobs["unannotated"]
    states = [job.directory.load_state() for job in pair]
    assert [state.annotated_rows for state in states] == [7, 0]
    actual, expected = ([point["loss"] for point in state.losses] for state in states)
    assert actual == pytest.approx(expected, abs=1e-6)
    actual, expected = map(load_best_weights, pair)
    torch.testing.assert_close(
        actual["head.to_labels.0.weight"], expected["head.to_labels.0.weight"]
    )


def test_resumed_iega_run_matches_uninterrupted_run(jobs):
    resumed, uninterrupted = (
        jobs[name].directory.load_state() for name in ("resumed", "uninterrupted")
    )
    assert resumed.annotated_rows == uninterrupted.annotated_rows == 7
    assert resumed.losses == [pytest.approx(entry) for entry in uninterrupted.losses]


def test_bfloat16_opinion_share_matches_float32(jobs):
    actual, expected = (
        [entry.get("opinion_share", 0) for entry in jobs[name].directory.load_state().losses]
        for name in ("bfloat16", "zero0")
    )
    assert actual == pytest.approx(expected, abs=0.03)
