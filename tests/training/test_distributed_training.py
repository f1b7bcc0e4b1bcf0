"""Two DeepSpeed workers, shared by all variants, compared with a single-process reference."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

from raysuite import UserError
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.config.loader import load_settings
from raysuite.data.batching import build_shuffled_batches
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import generate_reviews
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder
from raysuite.models.kernels import Kernels
from raysuite.training import loop
from raysuite.training.data_loader import (
    iter_epoch_batches,
    maybe_tokenize_dataset,
    read_split_datasets,
    shuffle_dataset,
)
from raysuite.training.launcher import _train_on_worker, build_training_datasets
from raysuite.training.rows import AnnotationSelection, RowTokenizer
from tests.tiny_models import save_tiny_encoder
from tests.training.helpers import load_best_weights, prepare_test_job, train_all_jobs

# The last batch has one row, so one worker gets none.
TRAIN_ROW_COUNT, DEV_ROW_COUNT, BATCH_SIZE, EPOCH_COUNT = 36, 11, 7, 2
STEP_COUNT = 12
BASE_OVERRIDES = {
    "model": {"concepts": 3, "concept_dropout": 0, "dropout": 0, "encoder_dropout": 0},
    "train": {
        "epochs": EPOCH_COUNT,
        "batch_size": BATCH_SIZE,
        # Attention key biases have no true gradient, and Adam turns their rounding noise into
        # updates proportional to this rate. It is the default for this hidden size.
        "lr": 3e-4,
        "head_lr": 2e-3,
        "concept_lr": 5e-3,
        "diversity_weight": 1.5,
        "warmup": 0.25,
        "head_steps": 2,
        "clip_norm": 0.8,
        "eval_steps": STEP_COUNT,
        "batch_tokens": 100,  # several micro-batches per step, unevenly across workers
    },
}
DROPOUT = {"model.dropout": 0.2, "model.encoder_dropout": 0.1, "train.eval_steps": 4}
REFERENCE_EQUIVALENT_VARIANTS = {
    **{f"zero{stage}": {"deepspeed.zero_stage": stage} for stage in range(4)},
    "offload": {"deepspeed.zero_stage": 2, "deepspeed.offload_optimizer": True},
    "recomputed": {"deepspeed.zero_stage": 1, "deepspeed.activation_checkpointing": True},
    "accumulated": {"train.accumulation": 3, "train.batch_tokens": 10_000},
    "unclipped": {"deepspeed.zero_stage": 2, "train.clip_norm": 0},
    "padded": {"speed.packed": False},
    **{f"onednn-zero{stage}": {"deepspeed.zero_stage": stage} for stage in (2, 3)},
    "compiled": {"speed.compile": True, "deepspeed.zero_stage": 2},
    **{
        f"replayed-zero{stage}": {"speed.cuda_graphs": True, "deepspeed.zero_stage": stage}
        for stage in range(3)
    },
    # On rank 0 only, which continues without graphs.
    "out-of-memory-in-forward": {"speed.cuda_graphs": True, "deepspeed.zero_stage": 2},
    "out-of-memory-in-capture": {"speed.cuda_graphs": True},
    "longformer": {"deepspeed.zero_stage": 3},
    "san": {"model.head": "san"},
    "frozen": {"model.freeze_encoder": True, "deepspeed.zero_stage": 3},
    # These are interrupted on two workers, and resumed on one.
    **{
        f"rescaled-zero{stage}": {"deepspeed.zero_stage": stage, "train.checkpoint_steps": 4}
        for stage in range(4)
    },
    "rescaled-replayed": {"speed.cuda_graphs": True, "train.checkpoint_steps": 4},
    "rescaled-by-time": {"model.freeze_encoder": True, "train.checkpoint_minutes": 1e-9},
    "frozen-small-cache": {"model.freeze_encoder": True, "train.cache_gb": 2e-5},
}
HALF_PRECISION_VARIANTS = {
    f"{precision}-zero{stage}": {"deepspeed.precision": precision, "deepspeed.zero_stage": stage}
    for precision, stage in [("bfloat16", 0), ("bfloat16", 2)]
}
RESUME_VARIANTS = {
    f"{name}-zero{stage}": DROPOUT | {"deepspeed.zero_stage": stage}
    for name in ("uninterrupted", "resumed")
    for stage in (0, 2, 3)
}
RESUME_VARIANTS |= {
    f"{name}-zero2-bfloat16": RESUME_VARIANTS["resumed-zero2"] | {"deepspeed.precision": "bfloat16"}
    for name in ("uninterrupted", "resumed")
}
NEGLIGIBLE_LEARNING_RATES = {f"train.{field}": 1e-30 for field in ("lr", "head_lr", "concept_lr")}
VARIANTS = {
    **REFERENCE_EQUIVALENT_VARIANTS,
    **HALF_PRECISION_VARIANTS,
    **RESUME_VARIANTS,
    "diverging": {"train.lr": 1e12, "train.head_steps": 3, "train.checkpoint_steps": 1},
    "stalled": NEGLIGIBLE_LEARNING_RATES | {"train.eval_steps": 1, "train.patience": 2},
}


@pytest.fixture(scope="module")
def data_overrides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, row_count in [("train", TRAIN_ROW_COUNT), ("dev", DEV_ROW_COUNT)]:
        pq.write_table(generate_reviews(row_count, seed=row_count), directory / f"{name}.parquet")
    return {"data.train": directory / "train.parquet", "data.dev": directory / "dev.parquet"}


@pytest.fixture(scope="module")
def jobs(shared_ray, encoder, data_overrides, tmp_path_factory):
    splits = open_splits(load_settings(data_overrides).data, needs_test=False)
    longformer = save_tiny_encoder(tmp_path_factory.mktemp("longformer"), "longformer")
    shutil.copy(encoder / "tokenizer.json", longformer)  # all jobs read one stream
    jobs = {}
    for name, overrides in VARIANTS.items():
        encoder_directory = longformer if name == "longformer" else encoder
        settings = load_settings(
            BASE_OVERRIDES, data_overrides, {"model.encoder": encoder_directory}, overrides
        )
        jobs[name] = prepare_test_job(settings, splits, tmp_path_factory.mktemp(name))
    workers = WorkerGroupSpec(count=2, cpus_per_worker=1, use_gpu=False)
    datasets = build_training_datasets(
        jobs["zero0"], splits["train"], read_split_datasets(splits), workers
    )
    run_on_workers(partial(train_all_jobs, jobs), datasets, workers, tmp_path_factory.mktemp("ray"))
    rescaled_jobs = {
        f"rest of {name}": job for name, job in jobs.items() if name.startswith("rescaled")
    }
    run_on_workers(
        partial(train_all_jobs, rescaled_jobs),
        datasets,
        replace(workers, count=1),
        tmp_path_factory.mktemp("ray"),
    )
    return jobs


def load_documents_and_labels(job, path):
    table = pq.read_table(path)
    labels = torch.tensor([job.labels.index(label) for label in table["label"].to_pylist()])
    return [document.tokens for document in job.load_tokenizer()(table)], labels


def train_reference_model(job):
    """Train on whole padded batches with a mean loss, without Ray, DeepSpeed or accumulation."""
    settings, is_frozen = job.settings.train, job.settings.model.freeze_encoder
    documents, labels = load_documents_and_labels(job, job.settings.data.train)
    encoder = load_encoder(job.directory.model, dropout=0.0).requires_grad_(not is_frozen)
    torch.manual_seed(settings.seed)
    model = Classifier(encoder, 2, job.settings.model)
    model.kernels = Kernels(packed=False)
    groups = [
        {
            "params": [parameter],
            "lr": 3e-4 if "encoder" in name else 5e-3 if "concept_vectors" in name else 2e-3,
            "weight_decay": 0.01 * (parameter.ndim > 1),
        }
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    head_factors = [1 / 3, 2 / 3, *np.linspace(1, 0, 11)]
    encoder_factors = [0, 0, 1 / 3, 2 / 3, *np.linspace(1, 0, 9)]
    factors_by_parameter = [
        encoder_factors if "encoder" in name else head_factors
        for name, _ in model.named_parameters()
    ]
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, [factors.__getitem__ for factors in factors_by_parameter]
    )
    lengths, losses, gradient_norms = np.array([len(document) for document in documents]), [], []
    for epoch in range(EPOCH_COUNT):
        for row_indices in build_shuffled_batches(
            lengths, BATCH_SIZE, np.random.default_rng([0, epoch, 0])
        ):
            output = model(model.collate([documents[row] for row in row_indices], "cpu"))
            losses.append(cross_entropy(output.logits, labels[row_indices]))
            (losses[-1] + 1.5 * output.penalty.mean()).backward()
            if len(losses) <= settings.head_steps:  # Adam starts on the encoder after these
                model.encoder.zero_grad()
            gradient_norms.append(
                torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or 1e9)
            )
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model, [loss.item() for loss in losses], gradient_norms


@pytest.mark.parametrize("name", REFERENCE_EQUIVALENT_VARIANTS)
def test_two_worker_training_matches_single_process_reference(jobs, name):
    job = jobs[name]
    model, losses, _ = train_reference_model(job)
    is_frozen = job.settings.model.freeze_encoder
    expected = {
        key: tensor for key, tensor in model.state_dict().items() if "head" in key or not is_frozen
    }
    torch.testing.assert_close(load_best_weights(job), expected, atol=1e-4, rtol=0)

    state = job.directory.load_state()
    assert [entry["loss"] for entry in state.losses] == pytest.approx(losses, abs=1e-4)
    documents, labels = load_documents_and_labels(job, job.settings.data.dev)
    logits = model(model.collate(documents, "cpu")).logits
    (evaluation,) = state.evaluations
    assert evaluation["rows"] == DEV_ROW_COUNT
    assert evaluation["loss"] == pytest.approx(cross_entropy(logits, labels).item(), abs=1e-4)
    assert evaluation["accuracy"] == pytest.approx(
        (logits.argmax(1) == labels).sum() / DEV_ROW_COUNT
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("replayed-zero0", (True, True, 0)),
        ("replayed-zero2", (True, False, 0)),
        ("out-of-memory-in-forward", (False, False, 1)),
        ("out-of-memory-in-capture", (False, True, 1)),
    ],
)
def test_training_state_records_cuda_graph_use(jobs, name, expected):
    kernels = jobs[name].directory.load_state().kernels
    actual = kernels["cuda_graphs"], kernels["optimizer_in_graph"], len(kernels["fallbacks"])
    assert actual == expected


def test_reference_comparison_is_sensitive_to_updates_and_clipping(jobs):
    """Weights move far more than the tolerance, and clipping cuts some steps and not others."""
    before, after = load_best_weights(jobs["stalled"]), load_best_weights(jobs["zero0"])
    for name in ("encoder.encoder.layer.0.output.dense.weight", "head.concept_vectors.weight"):
        assert (before[name] - after[name]).abs().max() > 1e-3
    *_, norms = train_reference_model(jobs["zero0"])
    assert min(norms) < BASE_OVERRIDES["train"]["clip_norm"] < max(norms)


@pytest.mark.parametrize("name", HALF_PRECISION_VARIANTS)
def test_half_precision_loss_matches_float32(jobs, name):
    half_state, float32_state = (
        jobs[variant].directory.load_state() for variant in (name, "zero0")
    )
    saved_dtype = load_best_weights(jobs[name])["head.concept_vectors.weight"].dtype
    assert saved_dtype == (
        torch.bfloat16 if jobs[name].settings.deepspeed.zero_stage else torch.float32
    )
    assert half_state.losses != float32_state.losses
    expected = [entry["loss"] for entry in float32_state.losses]
    assert [entry["loss"] for entry in half_state.losses] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("zero_variant", [0, 2, 3, "2-bfloat16"])
def test_resumed_run_with_dropout_matches_uninterrupted_run(jobs, zero_variant):
    resumed = jobs[f"resumed-zero{zero_variant}"]
    uninterrupted = jobs[f"uninterrupted-zero{zero_variant}"]
    torch.testing.assert_close(
        load_best_weights(resumed), load_best_weights(uninterrupted), atol=1e-6, rtol=0
    )
    actual, expected = resumed.directory.load_state(), uninterrupted.directory.load_state()
    assert [point["loss"] for point in actual.losses] == pytest.approx(
        [point["loss"] for point in expected.losses]
    )
    assert actual.evaluations[-1] == pytest.approx(expected.evaluations[-1])
    assert actual.losses != jobs["zero0"].directory.load_state().losses


def test_nan_loss_keeps_last_finite_checkpoint(jobs):
    run_directory = jobs["diverging"].directory
    assert 3 <= (step := run_directory.load_state().step) < STEP_COUNT
    assert list(run_directory.checkpoints.glob("step-*")) == [
        run_directory.get_checkpoint_path(step)
    ]
    assert all(
        tensor.isfinite().all()
        for tensor in load_file(run_directory.get_checkpoint_path(step)).values()
    )


def test_early_stopping_keeps_only_best_weights(jobs):
    run_directory = jobs["stalled"].directory
    state = run_directory.load_state()
    assert (state.finished, state.step, state.best_step) == (True, 3, 1)
    assert [entry.name for entry in run_directory.checkpoints.iterdir() if entry.is_dir()] == [
        "best-1"
    ]


def test_tensorboard_logs_each_step_once_after_resume(jobs):
    events = EventAccumulator(str(jobs["resumed-zero0"].directory.root / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, STEP_COUNT + 1))
    assert [event.step for event in events.Scalars("dev/accuracy")] == [4, 8, 12]


def test_shuffle_dataset_order_is_independent_of_file_count(jobs, tmp_path):
    table, job = generate_reviews(300).sort_by("label"), jobs["zero0"]
    settings = job.settings.train.model_copy(update={"shuffle_rows": 50})
    orders = []
    for file_count in (1, 3):
        (directory := tmp_path / str(file_count)).mkdir()
        for file_index, batch in enumerate(table.to_batches(300 // file_count)):
            pq.write_table(pa.table(batch), directory / f"{file_index}.parquet")
        data_settings = job.settings.data.model_copy(update={"train": str(directory)})
        examples = read_split_datasets(open_splits(data_settings, False))["train"]
        dataset = maybe_tokenize_dataset(
            examples,
            RowTokenizer(job, AnnotationSelection.create_empty()),
            WorkerGroupSpec(1, 1, False),
        )
        batches = list(
            iter_epoch_batches(
                shuffle_dataset(dataset, 300, settings).materialize(), settings, epoch=0
            )
        )
        orders.append(np.concatenate([batch.read_all().row_indices for batch in batches]).tolist())
    assert orders[0] == orders[1]
    assert sorted(orders[0]) == list(range(300))
    assert len(batches) == 43
    assert 0.3 < np.mean([row < 150 for row in orders[0][:49]]) < 0.7


def test_lazy_and_eager_tokenization_give_same_batches(jobs):
    job = replace(jobs["zero0"], character_count=10**7)
    row_tokenizer, results = RowTokenizer(job, AnnotationSelection.create_empty()), []
    for workers in (WorkerGroupSpec(1, 1, use_gpu=False), WorkerGroupSpec(1, 1, use_gpu=True)):
        examples = read_split_datasets(open_splits(job.settings.data, False))["train"]
        views = list(
            iter_epoch_batches(
                maybe_tokenize_dataset(examples, row_tokenizer, workers), job.settings.train, 0
            )
        )
        assert ("ids" in views[0].to_table().column_names) == workers.use_gpu
        batches = [view.ensure_tokenized(row_tokenizer).read_all() for view in views]
        results.append(
            [
                (batch.labels.tolist(), [document.ids.tolist() for document in batch.documents])
                for batch in batches
            ]
        )
    assert results[0] == results[1]
    assert sum(len(labels) for labels, _ in results[0]) == TRAIN_ROW_COUNT
    two_cpu_workers = WorkerGroupSpec(2, 1, use_gpu=False)
    assert maybe_tokenize_dataset(examples, row_tokenizer, two_cpu_workers) is not examples


def test_out_of_memory_error_names_setting_to_change(jobs, monkeypatch):
    monkeypatch.setattr(loop, "Trainer", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"out of memory\. Lower train\.batch_tokens"):
        _train_on_worker(jobs["zero0"], None, None, torch.device("cpu"))
