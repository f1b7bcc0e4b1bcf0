"""A sweep command on an embedded Ray that is killed and then resumed."""

import json
import signal
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import yaml

from raysuite.sweeps.search import DEV_METRICS
from raysuite.sweeps.trial_store import TrialStore
from tests.commands import extend_python_path, run_command
from tests.process_monitor import NETWORK_GUARD_SOURCE, is_loopback, run_monitored_command
from tests.sweeps.helpers import read_trials

pytestmark = pytest.mark.slow
# Appended to every process's sitecustomize.py, to log each token or hidden state file written.
CACHE_WRITE_HOOK = """
def log_cache_write(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith((".pickle", ".safetensors")):
        if "/work/tokens/" in str(arguments[1]) or "/work/states/" in str(arguments[1]):
            with open(os.environ["TRIPWIRE"] + ".made", "a") as file:
                print(arguments[1], file=file)

sys.addaudithook(log_cache_write)
"""


@pytest.fixture(scope="module")
def killed_sweep(encoder, reviews, tmp_path_factory):
    """Kill and resume a sweep. Points train identically in pairs: AAN ignores `focus_distance`."""
    directory = tmp_path_factory.mktemp("killed")
    (directory / "sitecustomize.py").write_text(NETWORK_GUARD_SOURCE + CACHE_WRITE_HOOK)
    config = {
        "data": {"train": str(reviews / "train.parquet")},
        "model": {"encoder": str(encoder), "freeze_encoder": True},
        "train": {"epochs": 3, "batch_size": 4, "patience": 0},
        "score": {"block_rows": 100},
        "sweep": {"space": {"model.focus_distance": [0, 1], "model.concepts": [2, 3, 4]}},
    }
    (directory / "sweep.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    arguments = [
        "sweep",
        directory / "sweep.yaml",
        "cluster.cpus=2",
        "--out",
        directory / "out",
        "--json",
    ]
    environment = {
        "PYTHONPATH": extend_python_path(directory),
        "TRIPWIRE": str(directory / "tripwire"),
    }
    work_directory, run_counts = directory / "out.partial/work", []

    def should_interrupt():
        trials = TrialStore(work_directory / "ledger").trials
        run_counts.append(len(list(work_directory.glob("trials/*"))))
        has_trial_in_progress = any(trial.status == "running" and trial.steps for trial in trials)
        return has_trial_in_progress and sum(trial.status == "finished" for trial in trials) >= 2

    first_attempt = run_monitored_command(
        arguments, directory, environment, should_interrupt, signal.SIGKILL
    )
    # Ray's agents are slow to detect that their node has died.
    for process in first_attempt.list_surviving_processes():
        with suppress(psutil.Error):
            process.kill()
    trials_before_resume = TrialStore(work_directory / "ledger").trials
    rejected_commands = [
        run_command(*arguments, "train.head_lr=0.5"),
        run_command(*arguments, "sweep.objective=accuracy"),
        run_command("train", *arguments[1:]),
    ]
    second_attempt = run_monitored_command(arguments, directory, environment)
    return SimpleNamespace(**locals())


def test_killed_sweep_resumes_without_repeating_finished_trials(killed_sweep):
    assert (killed_sweep.first_attempt.exit_code, killed_sweep.second_attempt.exit_code) == (
        -signal.SIGKILL,
        0,
    ), killed_sweep.second_attempt.stderr
    assert json.loads(killed_sweep.second_attempt.stdout)["trials"] == {"finished": 6}
    trials = read_trials(killed_sweep.directory / "out")
    finished_trials = [
        trial for trial in killed_sweep.trials_before_resume if trial.status == "finished"
    ]
    assert 2 <= len(finished_trials) < 6
    for trial in finished_trials:
        assert trials[trial.number]["seconds"] == trial.seconds
        assert f"Trial {trial.number} " not in killed_sweep.second_attempt.stderr
    scores = [tuple(trial[name] for name in DEV_METRICS) for trial in trials]
    assert scores[:3] == scores[3:] and len(set(scores)) == 3


def test_resume_rejects_changed_settings_or_command(killed_sweep):
    expected_messages = [
        "train.head_lr was 0.001",
        "sweep.objective was macro_f1",
        "interrupted sweep",
    ]
    for process, expected_message in zip(
        killed_sweep.rejected_commands, expected_messages, strict=True
    ):
        assert process.returncode == 2 and expected_message in process.stderr


def test_sweep_caches_each_block_once_and_deletes_unneeded_runs(killed_sweep):
    written_paths = (killed_sweep.directory / "tripwire.made").read_text().split()
    # Tokens and states for each of the five blocks, plus the single-token documents' states.
    assert len(written_paths) == len(set(written_paths)) == 2 * (4 + 1) + 1
    # Two running trials, the best so far, and one that is being deleted.
    assert max(killed_sweep.run_counts) <= 2 + 1 + 1


def test_sweep_uses_loopback_only_and_leaves_no_process(killed_sweep):
    assert (killed_sweep.directory / "tripwire").read_text() == ""
    assert killed_sweep.second_attempt.listening_addresses and all(
        map(is_loopback, killed_sweep.second_attempt.listening_addresses)
    )
    assert not killed_sweep.second_attempt.list_surviving_processes()
