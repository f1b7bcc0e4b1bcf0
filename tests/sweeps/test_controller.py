"""Tests of `SweepController`, with trials that report fake scores."""

import pytest

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.progress import Progress
from raysuite.storage.atomic import write_json, write_text
from raysuite.storage.fingerprints import create_input_changed_error
from raysuite.sweeps.controller import SweepController
from raysuite.sweeps.inputs import InputResolver, resume_or_start_sweep
from raysuite.sweeps.plan import build_sweep_plan
from raysuite.sweeps.preparation import TrialSpecBuilder
from raysuite.sweeps.trial_store import TrialStore


class SweepHarness:
    def __init__(self, config, root, overrides, quiet=True):
        plan = build_sweep_plan(config | {"sweep.space.model.concepts": [2, 3]}, overrides)
        input_resolver = InputResolver(plan)
        self.directory = resume_or_start_sweep(
            root, plan, input_resolver.validate_points(print), overwrite=False
        )
        self.trial_store = TrialStore(self.directory.trial_store_directory)
        spec_builder = TrialSpecBuilder(
            plan, input_resolver, self.directory, WorkerGroupSpec(1, 1, False), print
        )
        self.controller = SweepController(
            plan, self.trial_store, self.directory, spec_builder, Progress(quiet)
        )

    def start_trial(self):
        return self.controller.start_next_trial()[0]

    def report_score(self, trial, score, is_done=True):
        write_text(self.directory.get_run_directory(trial.number).root / "metrics.json", "{}")
        timing = {"steps": 1, "time_this_iter_s": 1, "training_seconds": 1}
        self.controller.record_result(trial, timing | {"macro_f1": score, "done": is_done})

    def list_retained_trials(self):
        return sorted(
            int(run_directory.name)
            for run_directory in self.directory.work_directory.glob("trials/*")
        )

    def list_statuses(self):
        return [trial.status for trial in self.trial_store.trials]


@pytest.fixture
def open_sweep(frozen_config, tmp_path):
    return lambda overrides=None: SweepHarness(frozen_config, tmp_path, overrides)


def test_controller_retains_best_seed_of_point_completed_after_resume(open_sweep):
    initial_sweep = open_sweep({"sweep.seeds": 2})
    for score in (0.6, 0.7):
        initial_sweep.report_score(initial_sweep.start_trial(), score)
        initial_sweep.controller.mark_failed(initial_sweep.start_trial(), "lost")
    assert initial_sweep.list_retained_trials() == [0, 2]

    resumed_sweep = open_sweep({"sweep.seeds": 2, "train.batch_tokens": 64})
    resumed_sweep.report_score(resumed_sweep.start_trial(), 0.5)
    assert (
        resumed_sweep.controller.select_retained_trial(resumed_sweep.trial_store.points[0]).number
        == 0
    )
    resumed_sweep.report_score(resumed_sweep.start_trial(), 0.8)
    assert (
        resumed_sweep.list_retained_trials() == [3]
        and resumed_sweep.controller.start_next_trial() is None
    )


def test_time_limit_ends_running_trials_and_preserves_failure_cause(open_sweep):
    initial_sweep = open_sweep({"sweep.seeds": 2})
    failed_trial, finished_trial, running_trial, _ = (initial_sweep.start_trial() for _ in range(4))
    initial_sweep.controller.mark_failed(failed_trial, "lost")
    initial_sweep.report_score(running_trial, 0.9, is_done=False)
    initial_sweep.report_score(finished_trial, 0.5)

    expired_sweep = open_sweep({"sweep.seeds": 2, "sweep.minutes": 1e-9})
    expired_sweep.report_score(expired_sweep.trial_store.trials[2], 0.9, is_done=False)
    assert expired_sweep.controller.start_next_trial() is None
    expired_sweep.controller.finalize_unfinished_trials()
    assert expired_sweep.list_statuses() == ["failed", "finished", "out_of_time", "out_of_time"]
    assert expired_sweep.trial_store.trials[0].error == "lost"
    assert expired_sweep.list_retained_trials() == [1]


def test_show_progress_includes_steps_of_running_trial(frozen_config, tmp_path, capsys):
    sweep = SweepHarness(frozen_config, tmp_path, None, quiet=False)
    trial = sweep.start_trial()
    sweep.controller.show_progress()
    write_json(
        sweep.directory.get_run_directory(trial.number).progress_path, {"completed_fraction": 0.5}
    )
    sweep.controller.show_progress()
    lines = [line for line in capsys.readouterr().err.splitlines() if "trials ended" in line]
    assert lines == [": 25%, 0 of 2 trials ended, trial 0 at 50%"]


def test_feature_cache_persists_across_interruption_before_first_score(open_sweep, tmp_path):
    open_sweep().start_trial()
    write_text(states_path := tmp_path / "work/states/some/0.safetensors", "")
    write_text(temporary_path := tmp_path / ".best.1234abcd.tmp/model", "")
    open_sweep()
    assert states_path.exists() and not temporary_path.exists()
    open_sweep({"train.epochs": 9})  # without results, changed settings restart the sweep
    assert not states_path.exists()


def test_unreadable_encoder_fails_only_its_trials(open_sweep, encoder, tmp_path_factory):
    write_text(
        (corrupt_encoder := tmp_path_factory.mktemp("broken")) / "model.safetensors", "not weights"
    )
    write_text(corrupt_encoder / "config.json", (encoder / "config.json").read_text())
    sweep = open_sweep({"sweep.space.model.encoder": [corrupt_encoder, encoder]})
    assert sweep.start_trial().number == 2
    assert sweep.list_statuses() == ["failed", "failed", "running"]


def test_out_of_memory_retries_trials_until_concurrency_is_one(open_sweep):
    sweep = open_sweep()
    sweep.controller.handle_out_of_memory(
        [sweep.start_trial(), sweep.start_trial()], max_concurrent_trials=2
    )
    sweep.controller.handle_out_of_memory([sweep.start_trial()], max_concurrent_trials=1)
    assert sweep.start_trial().number == 1 and sweep.list_statuses() == ["failed", "running"]


def test_storage_outage_during_preparation_does_not_fail_trial(open_sweep, monkeypatch):
    def raise_outage(*args):
        raise OSError("AWS Error UNKNOWN (HTTP status 503) during HeadObject operation")

    sweep = open_sweep()
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(TrialSpecBuilder, "prepare_trial", raise_outage)
        sweep.start_trial()
    assert "failed" not in sweep.list_statuses()
    assert open_sweep().start_trial().number == 0


def test_input_change_error_stops_sweep(open_sweep):
    sweep, error = open_sweep(), create_input_changed_error("train.csv")
    sweep.controller.mark_failed(sweep.start_trial(), str(error))
    with pytest.raises(type(error), match=r"train\.csv changed"):
        sweep.start_trial()
