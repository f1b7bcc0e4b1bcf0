"""Background checkpoint writes, with a real DeepSpeed engine in the test's own process."""

import errno
import threading
from contextlib import closing

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from raysuite.config.loader import load_settings
from raysuite.data.corpus import filter_usable_rows
from raysuite.data.splits import open_splits
from raysuite.models.weights import WeightSnapshot
from raysuite.training import checkpoints
from raysuite.training.data_loader import InMemoryRowStream
from raysuite.training.loop import run_training_loop
from raysuite.training.trainer import Trainer
from tests.training.helpers import load_best_weights, prepare_test_job

STEP_COUNT, EVALUATION_INTERVAL = 9, 3
TIMEOUT_SECONDS = 30


@pytest.fixture(scope="module")
def process_group():
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def trainer(process_group, encoder, reviews, tmp_path):
    settings = load_settings(
        {"data.train": reviews / "dev.parquet", "data.dev": reviews / "test.parquet"},
        {"model.encoder": encoder, "train": {"epochs": 1, "batch_size": 4, "head_steps": 0}},
        {"train.eval_steps": EVALUATION_INTERVAL},
    )
    job = prepare_test_job(settings, open_splits(settings.data, needs_test=False), tmp_path)
    assert job.total_steps == STEP_COUNT
    with closing(Trainer(job, torch.device("cpu"))) as trainer:
        yield trainer


def start_loop(trainer, **options):
    splits = open_splits(trainer.job.settings.data, needs_test=False)
    train, dev = (
        InMemoryRowStream(filter_usable_rows(pa.concat_tables(splits[name].iter_examples())))
        for name in ("train", "dev")
    )
    return run_training_loop(trainer, train, dev, **options)


def test_training_continues_during_write_of_snapshot(trainer, monkeypatch):
    has_trained_further, expected_snapshots = threading.Event(), []
    train_step, save_file = trainer.train_step, checkpoints.save_file

    def train_and_signal(batch, step):
        metric_sums = train_step(batch, step)
        if step == 2 * EVALUATION_INTERVAL:
            has_trained_further.set()
        return metric_sums

    def save_after_further_steps(tensors, path):
        assert has_trained_further.wait(TIMEOUT_SECONDS), "training waited for the write"
        save_file(tensors, path)

    monkeypatch.setattr(trainer, "train_step", train_and_signal)
    monkeypatch.setattr(checkpoints, "save_file", save_after_further_steps)
    with closing(start_loop(trainer)) as states:
        next(states)
        for tensors in (
            checkpoints.iter_checkpoint_tensors(trainer),
            trainer.classifier.state_dict().items(),
        ):
            expected_snapshots.append({name: tensor.clone() for name, tensor in tensors})
        next(states)

    # Closing the loop at an evaluation, as pruning does, saves no checkpoint of that step.
    state = trainer.job.directory.load_state()
    assert state.step == state.best_step == EVALUATION_INTERVAL and len(state.evaluations) == 1
    checkpoint = load_file(trainer.job.directory.get_checkpoint_path(state.step))
    actual_snapshots = [checkpoint, load_best_weights(trainer.job)]
    torch.testing.assert_close(actual_snapshots, expected_snapshots, atol=0, rtol=0)


def test_required_and_final_states_are_committed_before_yield(trainer):
    states = start_loop(trainer, requires_commit=lambda state: state.step == EVALUATION_INTERVAL)
    assert [trainer.job.directory.load_state().step for _ in states] == [3, 3, STEP_COUNT]


@pytest.mark.parametrize("failing_step", [6, STEP_COUNT])
def test_full_disk_fails_run_and_keeps_earlier_checkpoint(trainer, monkeypatch, failing_step):
    save_weights, run_directory = WeightSnapshot.save, trainer.job.directory
    increasing_scores = ({"macro_f1": score, "loss": 1} for score in range(STEP_COUNT))

    def save_until_disk_is_full(snapshot, directory):
        save_weights(snapshot, directory)
        if directory.name == run_directory.get_best_weights_path(failing_step).name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(trainer, "evaluate", lambda _: next(increasing_scores))
    monkeypatch.setattr(WeightSnapshot, "save", save_until_disk_is_full)
    with pytest.raises(OSError, match="No space left"):
        list(start_loop(trainer))

    state = run_directory.load_state()
    assert state.step == state.best_step == failing_step - EVALUATION_INTERVAL
    assert load_file(run_directory.get_checkpoint_path(state.step))
    assert load_best_weights(trainer.job).keys() == trainer.classifier.state_dict().keys()
    assert not run_directory.get_best_weights_path(failing_step).exists()


def test_next_snapshot_waits_for_pending_write(trainer, monkeypatch):
    is_released, write_snapshot = threading.Event(), checkpoints._write_snapshot
    state, committed_steps = checkpoints.restore_checkpoint(trainer), []

    def write_after_release(*arguments):
        is_released.wait(TIMEOUT_SECONDS)
        write_snapshot(*arguments)

    def record_committed_step(trainer):
        committed_steps.append(trainer.job.directory.load_state().step)
        return iter(())

    monkeypatch.setattr(checkpoints, "_write_snapshot", write_after_release)
    monkeypatch.setattr(checkpoints, "iter_checkpoint_tensors", record_committed_step)
    with closing(checkpoints.CheckpointWriter(trainer)) as writer:
        threading.Timer(0.2, is_released.set).start()
        for state.step in (1, 2):
            writer.start_save(state)
    assert committed_steps == [0, 1] and trainer.job.directory.load_state().step == 2
