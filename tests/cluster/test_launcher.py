"""Tests of `launch_training` on the driver, with a stub in place of the workers."""

from pathlib import Path

import pytest

from raysuite.cluster.node_pool import Node
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.config.loader import load_settings
from raysuite.progress import Progress
from raysuite.training import job, launcher
from raysuite.training.job import RunDirectory, TrainingJob, TrainingState


@pytest.fixture
def launch_stub(monkeypatch, tmp_path):
    """Return a function that launches on a node of 8 GPUs, and returns each attempt's workers."""
    attempts = []

    def finish_on_another_node(worker_function, datasets, workers, scratch_directory, log_info):
        attempts.append(workers)
        assert len(attempts) == 1, "finished work was started again"
        return TrainingState(step=3, finished=True)

    monkeypatch.setattr(launcher, "run_on_workers", finish_on_another_node)
    monkeypatch.setattr(launcher, "plan_training_workers", lambda *_: WorkerGroupSpec(8, 2, True))
    monkeypatch.setattr(launcher, "list_alive_nodes", lambda: [Node(96, 8)])
    for name in (
        "wait_for_single_worker_capacity",
        "read_split_datasets",
        "build_training_datasets",
    ):
        monkeypatch.setattr(launcher, name, lambda *_: {})

    def launch_with_overrides(overrides):
        training_job = TrainingJob(load_settings(overrides), {}, [], 1, 1, RunDirectory(tmp_path))
        launcher.launch_training(training_job, {"train": None}, {}, Progress(quiet=True))
        return attempts

    return launch_with_overrides


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, WorkerGroupSpec(2, 2, True)),
        ({"deepspeed": {"zero_stage": 3, "offload_optimizer": True}}, WorkerGroupSpec(8, 11, True)),
    ],
)
def test_launch_plans_workers_from_batch_size_and_offload(launch_stub, overrides, expected):
    assert launch_stub(overrides) == [expected]


def test_launch_saves_final_state_despite_nfs_negative_cache(launch_stub, monkeypatch, tmp_path):
    local_writes, path_exists, write_json = set(), Path.exists, job.write_json

    def check_exists_with_negative_cache(path, **options):
        is_hidden = path.name == "state.json" and path not in local_writes
        return not is_hidden and path_exists(path, **options)

    def write_and_update_cache(path, content):
        local_writes.add(path)
        write_json(path, content)

    monkeypatch.setattr(Path, "exists", check_exists_with_negative_cache)
    monkeypatch.setattr(job, "write_json", write_and_update_cache)
    launch_stub({})
    assert RunDirectory(tmp_path).load_state() == TrainingState(step=3, finished=True)
