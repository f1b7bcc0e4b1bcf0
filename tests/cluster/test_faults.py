"""Seeded fault injection on a real cluster with S3. `make faults` adds `EXTENDED_CASES`."""

import random
import re
import shutil
import time
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import parse_location
from raysuite.sweeps.search import DEV_METRICS
from raysuite.sweeps.trial_store import TrialStore
from tests.cluster.machines import wait_until
from tests.cluster.real_cluster import BUCKET
from tests.sweeps.helpers import read_trials

pytestmark = pytest.mark.fault_injection
# "writer" is the process that is currently writing a training or scoring checkpoint, and
# "reducer" is one that is running a task of an audit's reduce step.
DEFAULT_CASES = [("train", ["writer"]), ("audit", ["worker", "writer", "reducer"])]
EXTENDED_CASES = [
    ("train", ["worker", "driver", "node", "writer"]),
    ("train", ["driver", "writer", "worker"]),
    ("sweep", ["worker", "driver", "writer"]),
    ("sweep", ["writer", "driver", "node"]),
    ("audit", ["driver", "node", "worker", "reducing driver"]),
    ("audit", ["node", "writer", "driver"]),
]
PART_NAME = re.compile(r"[\d-]+\.parquet")
REDUCER_PROCESS_NAME = "_call_function"
WORKER_PROCESS_NAMES = {"train": "RayTrainWorker", "sweep": "TrialActor", "audit": "ScoringActor"}
TEMPORARY_FILE_PATTERNS = {"train": "step-*", "sweep": "step-*", "audit": "*.parquet"}
# Training steps, sweep trials and audit parts, minus those in progress at the end.
WORK_UNIT_COUNTS = {"train": 200, "sweep": 4, "audit": 120}


def list_completed_work_units(command, staging_directory):
    """Return the committed work units, which must never be redone. This runs on the client."""
    if command == "train":
        state_path = staging_directory / "checkpoints/state.json"
        return set(range(read_json(state_path)["step"] if state_path.exists() else 0))
    if command == "sweep":
        trials = TrialStore(staging_directory / "work/ledger").trials
        return {(trial.number, trial.seconds) for trial in trials if trial.status == "finished"}
    files = (staging_directory / "_parts").list_entries(recursive=False)
    return {(name, info.mtime_ns) for name, info in files.items() if PART_NAME.fullmatch(name)}


class FaultInjectedJob:
    """A submitted command whose progress can be monitored and whose processes can be killed."""

    def __init__(self, cluster, args, output_uri):
        self.cluster, self.command = cluster, args[0]
        self._args = [*args, "--out", output_uri, "--json"]
        self._staging_directory = parse_location(f"{output_uri}.partial")
        self._completed_units, self.log = set(), ""
        self._submit_job()

    def wait_for_progress(self, unit_count):
        def has_enough_progress():
            try:
                completed_units = self.cluster.client.run_function(
                    list_completed_work_units, self.command, self._staging_directory
                )
            except (ValueError, OSError):  # a file was replaced while it was read
                return False
            assert completed_units >= self._completed_units, "finished work was lost"
            self._completed_units = completed_units
            return len(completed_units) >= unit_count

        wait_until(has_enough_progress, 240)
        return len(self._completed_units)

    def kill_target(self, target, rng):
        if target == "writer":
            self._kill_while_writing()
        elif target == "driver":
            self._kill_driver()
        elif target in ("reducer", "reducing driver"):
            reducer = wait_until(self._try_suspend_reducer, 240, poll_interval_seconds=0.02)
            if target == "reducer":
                return reducer.kill()
            reducer.resume()
            self._kill_driver()
        else:
            node = rng.choice(
                wait_until(
                    lambda: [
                        candidate
                        for candidate in self.cluster.nodes
                        if self._find_job_processes(candidate)
                    ]
                )
            )
            if target == "node":
                self.cluster.kill_node(node)
                self.cluster.add_node()
            for process in self._find_job_processes(node):
                process.kill()

    def wait_for_exit(self):
        outcome = self.cluster.run_cli_json("follow", self._job_id)
        self.log += outcome["log"]
        return outcome

    def read_driver_log(self):
        logs = self.cluster.head.host_directory.glob(
            f"ray/session_2*/logs/job-driver-{self._job_id}.log"
        )
        return "".join(log.read_text() for log in logs)

    def _submit_job(self):
        self._job_id = self.cluster.run_cli_json("submit", "--detach", "--", *self._args)["job"]

    def _find_job_processes(self, machine):
        is_head = machine is self.cluster.head
        return machine.find_processes(
            "-m raysuite " if is_head else WORKER_PROCESS_NAMES[self.command]
        )

    def _kill_driver(self):
        for process in self._find_job_processes(self.cluster.head):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert self.wait_for_exit()["exit_code"] == 137, self.log
        self._submit_job()

    def _try_suspend_reducer(self):
        """Return a suspended process that is running a reduce task, or None if there is none."""
        for node in self.cluster.nodes:
            for process in node.find_processes(REDUCER_PROCESS_NAME):
                process.suspend()
                time.sleep(0.02)
                if process in node.find_processes(REDUCER_PROCESS_NAME):
                    return process
                process.resume()

    def _kill_while_writing(self):
        """Kill a process during a checkpoint write, after suspending it to confirm the write."""
        machines = self.cluster.nodes
        processes_by_machine = {machine: self._find_job_processes(machine) for machine in machines}

        def list_temporary_files(machine):
            with suppress(FileNotFoundError):
                return list(
                    machine.host_directory.glob(
                        f"tmp/raysuite*/{TEMPORARY_FILE_PATTERNS[self.command]}"
                    )
                )

        def try_suspend_writer():
            for machine in filter(list_temporary_files, machines):
                processes = processes_by_machine[machine] or self._find_job_processes(machine)
                for process in processes:
                    process.suspend()
                time.sleep(0.02)
                if list_temporary_files(machine):
                    return machine
                for process in processes:
                    process.resume()

        machine = wait_until(try_suspend_writer, poll_interval_seconds=0.001)
        (temporary_path,) = list_temporary_files(machine)
        shutil.rmtree(temporary_path.parent)
        for process in self._find_job_processes(machine):
            process.kill()


def assert_same_weights(actual, expected):
    for name in ("model.safetensors", "head.safetensors"):
        weights = (load_file(directory / "model" / name) for directory in (actual, expected))
        torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


def assert_same_training(actual, expected):
    assert_same_weights(actual, expected)
    actual_metrics, expected_metrics = (
        read_json(directory / "metrics.json")["training"] for directory in (actual, expected)
    )
    assert (actual_metrics["tokens"], actual_metrics["steps"]) == (
        expected_metrics["tokens"],
        expected_metrics["steps"],
    )
    assert actual_metrics["losses"] == [
        pytest.approx(entry, abs=1e-5) for entry in expected_metrics["losses"]
    ]


def assert_same_sweep(actual, expected):
    assert_same_weights(actual / "best", expected / "best")
    for actual_trial, expected_trial in zip(
        read_trials(actual), read_trials(expected), strict=True
    ):
        for name in ("status", "chosen", "steps", *DEV_METRICS):
            assert actual_trial[name] == pytest.approx(expected_trial[name], abs=1e-6)


def assert_same_audit(actual, expected):
    for name in ("predictions", "keywords", "concepts", "shortcuts"):
        assert pq.read_table(actual / f"{name}.parquet") == pq.read_table(
            expected / f"{name}.parquet"
        )
    for name in ("summary.json", "examples.json"):
        assert read_json(actual / name) == read_json(expected / name)


@pytest.mark.parametrize(
    ("seed", "command", "kill_targets"),
    [
        pytest.param(seed, *case, id=f"{case[0]}-{'-'.join(case[1])}")
        for seed, case in enumerate(DEFAULT_CASES + EXTENDED_CASES)
    ],
)
def test_output_after_kills_equals_uninterrupted_output(
    request, cluster, commands, run_uninterrupted, tmp_path, seed, command, kill_targets
):
    if seed >= len(DEFAULT_CASES) and not request.config.getoption("--all-faults"):
        pytest.skip("run `make faults`")
    _, expected = run_uninterrupted(command)
    rng, output_uri = random.Random(seed), f"{BUCKET}/broken/{seed}"
    job, completed_count = FaultInjectedJob(cluster, commands[command], output_uri), 0
    for progress_fraction, target in zip(
        sorted(rng.uniform(0, 0.6) for _ in kill_targets), kill_targets, strict=True
    ):
        completed_count = job.wait_for_progress(
            max(progress_fraction * WORK_UNIT_COUNTS[command], completed_count + 1)
        )
        time.sleep(rng.uniform(0, 0.2))
        job.kill_target(target, rng)
        completed_count = job.wait_for_progress(completed_count)
    assert job.wait_for_exit()["exit_code"] == 0, job.log
    print(job.log)
    recovery_messages = ("was lost", "lost its worker", "Connecting to Ray")
    assert sum(map(job.log.count, recovery_messages)) > len(kill_targets)
    assert_same_output = {
        "train": assert_same_training,
        "sweep": assert_same_sweep,
        "audit": assert_same_audit,
    }[command]
    assert_same_output(cluster.copy_files(output_uri, tmp_path), expected)


def test_training_waits_for_autoscaler_node(cluster, commands):
    """The test adds the node itself, as an autoscaler would."""
    config_path = cluster.head.host_directory / "home/ray_bootstrap_config.yaml"
    config_path.write_text("available_node_types: {small: {max_workers: 3, resources: {CPU: 1}}}")
    try:
        args = [*commands["train"], "train.epochs=1", "train.batch_size=40"]
        rejected_outcome = FaultInjectedJob(
            cluster, [*args, "cluster.workers=4"], f"{BUCKET}/too-many"
        ).wait_for_exit()
        job = FaultInjectedJob(cluster, [*args, "cluster.workers=3"], f"{BUCKET}/awaited")
        wait_until(lambda: "Waiting for the autoscaler to add 1 node" in job.read_driver_log())
        cluster.add_node()
        assert job.wait_for_exit()["result"]["training"]["workers"] == 3
    finally:
        config_path.write_text("{}")
        for node in cluster.nodes[2:]:
            cluster.kill_node(node)
    assert rejected_outcome["exit_code"] == 2 and "can never be placed" in rejected_outcome["log"]


def test_training_continues_with_one_worker_after_node_failure(cluster, commands):
    job = FaultInjectedJob(cluster, commands["train"], f"{BUCKET}/broken/shrunk")
    training = finish_after_node_failure(job, unit_count=50)["training"]
    assert (training["workers"], training["steps"]) == (1, 200)


def test_multi_worker_sweep_recovers_from_node_failure(cluster, commands):
    job = FaultInjectedJob(
        cluster, [*commands["sweep"], "cluster.workers=2"], f"{BUCKET}/broken/worker-groups"
    )
    assert finish_after_node_failure(job, unit_count=1)["trials"] == {"finished": 6}


def finish_after_node_failure(job, unit_count):
    job.wait_for_progress(unit_count)
    job.cluster.kill_node(job.cluster.nodes[0])
    try:
        result = job.wait_for_exit()["result"]
    finally:
        job.cluster.add_node()
    assert "The cluster has capacity for 1 of cluster.workers=2" in job.log
    return result
