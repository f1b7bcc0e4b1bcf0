"""Commands that start an embedded Ray, monitored from outside their processes."""

import json
import signal
import socket
import subprocess
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

import raysuite
from tests.commands import EXECUTABLE_PATH, extend_python_path, run_command
from tests.process_monitor import NETWORK_GUARD_SOURCE, is_loopback, run_monitored_command
from tests.result_schemas import assert_matches_schema

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def interrupted_run(encoder, reviews, tmp_path_factory):
    """A training run, stopped with Ctrl-C after a checkpoint and then repeated."""
    directory = tmp_path_factory.mktemp("interrupted")
    (directory / "sitecustomize.py").write_text(NETWORK_GUARD_SOURCE)
    arguments = [
        "train",
        f"data.train={reviews / 'train.parquet'}",
        f"model.encoder={encoder}",
        *["train.epochs=2", "train.batch_size=4", "train.eval_steps=20", "train.patience=0"],
        *["cluster.workers=2", "cluster.cpus=2", "--out", directory / "run", "--json"],
    ]
    with socket.create_server(("127.0.0.1", 0)) as other_ray:
        environment = {
            "PYTHONPATH": extend_python_path(directory),
            "TRIPWIRE": str(directory / "tripwire"),
            "RAY_ADDRESS": f"127.0.0.1:{other_ray.getsockname()[1]}",
            # The product has to set these itself.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "disabled",
            "HOME": str(directory),
        }
        checkpoint = directory / "run.partial/checkpoints/state.json"
        first_attempt = run_monitored_command(
            arguments, directory, environment, interrupt_when=checkpoint.exists
        )
        observations = {
            "survivors": first_attempt.list_surviving_processes(),
            "run exists": (directory / "run").exists(),
            "changed": run_command(*arguments, "train.seed=1"),
            "predicted": run_command("evaluate", directory / "run", reviews / "dev.parquet"),
        }
        second_attempt = run_monitored_command([*arguments, "--overwrite"], directory, environment)
        other_ray.setblocking(False)
        with suppress(BlockingIOError):
            observations["attached"] = other_ray.accept()
    return directory, first_attempt, observations, second_attempt


def test_sigint_stops_all_processes_and_publishes_no_run(interrupted_run):
    _, first_attempt, observations, _ = interrupted_run
    assert first_attempt.exit_code == 130
    assert "Repeat the command" in first_attempt.stderr
    assert len(first_attempt.processes) > 5
    assert observations["survivors"] == []
    assert not observations["run exists"]
    assert "has not finished" in observations["predicted"].stderr


def test_train_resumes_with_same_settings_and_rejects_changed_ones(interrupted_run):
    _, _, observations, second_attempt = interrupted_run
    assert observations["changed"].returncode == 2
    assert "train.seed was 0 and is now 1" in observations["changed"].stderr
    assert second_attempt.exit_code == 0, second_attempt.stderr
    assert "Resuming after step" in second_attempt.stderr
    metrics = json.loads(second_attempt.stdout)
    assert sum(split["rows"] for split in metrics["splits"].values()) == 400
    assert metrics["training"]["losses"][-1]["step"] == 2 * metrics["training"]["steps_per_epoch"]
    assert second_attempt.list_surviving_processes() == []


def test_embedded_ray_uses_loopback_only(interrupted_run):
    directory, first_attempt, _, second_attempt = interrupted_run
    assert second_attempt.listening_addresses
    assert [
        ip
        for ip in first_attempt.listening_addresses | second_attempt.listening_addresses
        if not is_loopback(ip)
    ] == []
    assert (directory / "tripwire").read_text() == ""


def test_embedded_ray_uses_fresh_token_and_disables_usage_stats(interrupted_run):
    directory, first_attempt, _, second_attempt = interrupted_run
    for environment in second_attempt.environments.values():
        assert environment["RAY_AUTH_MODE"] == "token"
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    tokens = [
        attempt.environments["gcs_server"]["RAY_AUTH_TOKEN"]
        for attempt in (first_attempt, second_attempt)
    ]
    assert tokens[0] != tokens[1]
    assert tokens[1] not in (directory / "run/ray.log").read_text()


def test_embedded_ray_ignores_ray_address_variable(interrupted_run):
    assert "attached" not in interrupted_run[2]


def test_ray_output_goes_only_to_log_file(interrupted_run):
    directory, first_attempt, _, second_attempt = interrupted_run
    assert "tokens/s" in second_attempt.stderr
    expected_prefixes = (
        "Reading",
        "Left out",
        "Loading",
        "Starting",
        "Tokenizing",
        "Training",
        "Scoring",
    )
    lines = (first_attempt.stderr + second_attempt.stderr).splitlines()
    assert [
        line
        for line in lines
        if not line.startswith((*expected_prefixes, "Resuming", "Interrupted"))
    ] == []
    assert "RayTrainWorker" in (directory / "run/ray.log").read_text()


def test_sigterm_during_audit_leaves_no_process_or_output(interrupted_run, reviews, tmp_path):
    def is_scoring():
        return "Scoring on" in (tmp_path / "stderr").read_text()

    arguments = ["audit", interrupted_run[0] / "run", reviews, "--out", tmp_path / "audit"]
    arguments.append("cluster.workers=2")  # otherwise this small audit would not start Ray
    attempt = run_monitored_command(
        arguments, tmp_path, interrupt_when=is_scoring, interrupt_signal=signal.SIGTERM
    )
    assert attempt.exit_code == 130
    assert attempt.list_surviving_processes() == []
    assert not (tmp_path / "audit").exists()


def test_demo_detects_planted_word(tmp_path):
    process = subprocess.run(
        [EXECUTABLE_PATH, "demo", "--out", tmp_path / "demo", "--json"],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["accuracy"] > 0.95
    assert_matches_schema(raysuite.demo, result)
    filters = [("corpus", "=", "train"), ("label", "=", "positive")]
    keywords, shortcuts = (
        pq.read_table(tmp_path / f"demo/audit/{table}.parquet", filters=filters).to_pylist()
        for table in ("keywords", "shortcuts")
    )
    assert result["planted_word"] in [row["word"] for row in keywords[:3]]
    top_shortcut = max(shortcuts, key=lambda row: row["z"])
    assert (top_shortcut["word"], top_shortcut["relied_on"]) == (result["planted_word"], True)
    page = (tmp_path / "demo/report.html").read_text()
    assert "synthetic" in page
    assert result["planted_word"] in page
