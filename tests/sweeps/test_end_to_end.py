"""Complete sweeps on Ray Tune, whose trials are compared with equivalent standalone runs."""

import time

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import ray
import torch
from safetensors.torch import load_file

import raysuite
from raysuite.errors import UserError
from raysuite.explanations.keyword_metrics import compute_concept_balance, compute_concept_overlap
from raysuite.storage.atomic import read_json
from raysuite.sweeps.search import DEV_METRICS, extract_metrics
from tests.markup import MARKUP_NAME
from tests.process_monitor import is_loopback, record_listening_addresses
from tests.sweeps.helpers import read_trials

AAN_OVERRIDES = {"model.concepts": 3, "model.concept_dropout": 0.3, "model.max_length": 20}


def find_trial(sweep_directory, settings):
    (trial,) = [row for row in read_trials(sweep_directory) if settings.items() <= row.items()]
    return trial


def assert_equals_run(trial, run_directory):
    metrics = read_json(run_directory / "metrics.json")
    expected = extract_metrics(metrics["splits"]["dev"])
    assert {name: trial[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert trial["steps"] == metrics["training"]["steps"]


@pytest.fixture(scope="module")
def frozen_run(shared_ray, frozen_config, reviews, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "frozen"
    config = frozen_config | {"data": {}}
    held_out = {f"data.{name}": frozen_config["data"][name] for name in ("dev", "test")}
    raysuite.run(
        reviews / "train.parquet",
        config | held_out | AAN_OVERRIDES,
        out=output_directory,
        quiet=True,
    )
    return output_directory


def test_trial_on_cached_states_equals_standalone_run(frozen_sweep, frozen_run):
    trial = find_trial(frozen_sweep, AAN_OVERRIDES)
    assert_equals_run(trial, frozen_run)
    concepts = pq.read_table(frozen_run / "audit/concepts.parquet").filter(
        pc.field("corpus") == "dev"
    )
    assert trial["concept_overlap"] == pytest.approx(compute_concept_overlap(concepts))
    assert trial["concept_balance"] == pytest.approx(compute_concept_balance(concepts), abs=1e-5)


def test_trial_with_small_state_cache_equals_standalone_run(
    frozen_sweep, frozen_run, frozen_config, reviews, tmp_path
):
    sweep = {"space": {key: [value] for key, value in AAN_OVERRIDES.items()}, "objective": "aopc"}
    sweep["cache_gb"] = 2e-4  # one of the six blocks
    raysuite.sweep(frozen_config, {"sweep": sweep}, out=tmp_path / "out", quiet=True)
    (trial,), best_directory = read_trials(tmp_path / "out"), tmp_path / "out/best"
    expected = {
        name: value
        for name, value in find_trial(frozen_sweep, AAN_OVERRIDES).items()
        if name in DEV_METRICS and value
    }
    assert {name: trial[name] for name in expected} == pytest.approx(expected, abs=1e-5)

    dev_metrics = extract_metrics(
        raysuite.evaluate(best_directory, reviews / "dev.parquet", quiet=True)
    )
    assert dev_metrics.keys() >= {"aopc", "post_hoc_accuracy", "flip_rate"}
    assert {name: trial[name] for name in dev_metrics} == pytest.approx(dev_metrics)
    assert (best_directory / "config.yaml").read_text() == (frozen_run / "config.yaml").read_text()
    for name in ("head.safetensors", "model.safetensors"):
        weights = (
            load_file(run_directory / "model" / name)
            for run_directory in (best_directory, frozen_run)
        )
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    keywords = [
        pq.read_table(run_directory / "model/keywords.parquet")
        for run_directory in (best_directory, frozen_run)
    ]
    assert keywords[0].sort_by("word")["count"].equals(keywords[1].sort_by("word")["count"])


def test_sweep_records_failures_and_applicable_metrics(frozen_sweep):
    trials = read_trials(frozen_sweep)
    assert len(trials) == 15
    for trial in trials:
        reported_metrics = {name for name in DEV_METRICS if trial[name] is not None}
        if trial["model.max_length"] == 9999:
            assert (trial["status"], reported_metrics) == ("failed", set())
            assert "model.max_length=9999 exceeds the encoder's limit" in trial["error"]
        else:
            head_metrics = (
                {"concept_overlap", "concept_balance"} if trial["model.head"] == "aan" else set()
            )
            assert (
                reported_metrics
                == {"accuracy", "macro_f1", "consistency", "coherence"} | head_metrics
            )


def test_sweep_exports_only_best_trial_as_usable_run(frozen_sweep, reviews):
    finished_trials = [
        trial for trial in read_trials(frozen_sweep) if trial["status"] == "finished"
    ]
    min_accuracy = max(trial["accuracy"] for trial in finished_trials) - 0.03
    (best_trial,) = [trial for trial in finished_trials if trial["chosen"]]
    assert best_trial["coherence"] == max(
        candidate["coherence"]
        for candidate in finished_trials
        if candidate["accuracy"] >= min_accuracy
    )
    assert_equals_run(best_trial, frozen_sweep / "best")

    test_metrics = raysuite.evaluate(frozen_sweep / "best", reviews / "test.parquet", quiet=True)
    recorded = read_json(frozen_sweep / "summary.json")["best"]["test"]
    assert recorded == {
        name: test_metrics[name] for name in ("accuracy", "macro_f1", "consistency")
    }
    files = list(frozen_sweep.rglob("*"))
    assert {file.parent for file in files if file.suffix == ".safetensors"} == {
        frozen_sweep / "best/model"
    }
    assert not any(file.is_symlink() for file in files)


def test_iega_trial_equals_standalone_run(aspect_sweep, aspect_run):
    trial = find_trial(aspect_sweep, {"dataset": "train", "iega.fraction": 0.5, "train.seed": 0})
    assert trial["mrr"] and trial["aopc"] is not None
    assert_equals_run(trial, aspect_run)


def test_sweep_reports_means_and_best_point_per_dataset(aspect_sweep):
    trials, choices = read_trials(aspect_sweep), read_json(aspect_sweep / "summary.json")["choices"]
    points = pq.read_table(aspect_sweep / "points.parquet").to_pylist()
    for point in points:
        first_seed_mrr, second_seed_mrr = (
            trial["mrr"] for trial in trials if trial["point"] == point["point"]
        )
        assert (
            point["mrr_low"]
            <= point["mrr"]
            == pytest.approx((first_seed_mrr + second_seed_mrr) / 2)
        )
    assert [(entry["dataset"], entry["folder"]) for entry in choices] == [
        ("train", "best"),
        (MARKUP_NAME, "best-2"),
    ]
    for choice in choices:
        dataset_points = [point for point in points if point["dataset"] == choice["dataset"]]
        assert choice["point"] == max(dataset_points, key=lambda point: point["mrr"])["point"]
        assert_equals_run(trials[choice["trial"]], aspect_sweep / choice["folder"])


def test_two_worker_asha_sweep_finishes_on_two_cores(finished_run, tmp_path):
    """Trial 0 equals `finished_run`, trials 1 and 3 learn nothing, and trial 2 diverges."""
    sweep = {"space": {"train.lr": [4e-3, 1e-9, 1e30, 2e-9]}, "asha": True}
    with record_listening_addresses() as addresses:
        raysuite.sweep(finished_run / "config.yaml", {"sweep": sweep}, out=tmp_path / "out")
    assert addresses and all(map(is_loopback, addresses))
    trials = read_trials(tmp_path / "out")
    assert [trial["status"] for trial in trials] == ["finished", "stopped", "failed", "stopped"]
    assert_equals_run(trials[0], finished_run)
    assert trials[1]["steps"] == 52 and trials[1]["macro_f1"] < trials[0]["macro_f1"]
    assert trials[2]["error"].startswith("The loss is NaN or infinite")

    deadline = time.monotonic() + 20
    while ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline, "the trials' CPUs were not released"
        time.sleep(0.2)


def test_optuna_sweep_runs_until_time_limit(shared_ray, frozen_config, tmp_path):
    space = {"train.head_lr": {"loguniform": [1e-4, 1e-1]}, "model.concepts": {"uniform": [2, 6]}}
    sweep = {"space": space, "search": "optuna", "minutes": 0.25, "asha": True}
    summary = raysuite.sweep(
        frozen_config,
        {"sweep": sweep | {"objective": "consistency"}},
        out=tmp_path / "out",
        quiet=True,
    )
    trials = read_trials(tmp_path / "out")
    assert "finished" in summary["trials"] and "failed" not in summary["trials"]
    assert all(1e-4 <= trial["train.head_lr"] <= 1e-1 for trial in trials)
    assert all(trial["consistency"] for trial in trials if trial["status"] == "stopped")
    assert 'aria-label="train.head_lr"' in (tmp_path / "out/report.html").read_text()


def test_sweep_raises_user_error_when_no_trial_can_start(shared_ray, frozen_config, tmp_path):
    space = {"sweep.space.model.max_length": [700, 800]}
    with pytest.raises(UserError, match="max_length=700 exceeds the encoder's limit"):
        raysuite.sweep(frozen_config, space, out=tmp_path / "out", quiet=True)
