"""`check` on GPU workers. These tests start their own Ray."""

import json
import platform
from copy import deepcopy

import numpy as np
import pytest
import ray
import torch
from typer.testing import CliRunner

import raysuite
from raysuite.cli.display import print_check
from raysuite.cli.main import app
from raysuite.diagnostics.audit_check import summarize_reports
from raysuite.diagnostics.summary import list_failures
from tests.devices import needs_gpu
from tests.logical_gpus import start_logical_gpu_ray
from tests.result_schemas import assert_matches_schema
from tests.tiny_models import save_tiny_encoder

FORMAT_1_KEYS = {
    *("format_version", "passed", "workers", "backend", "steps", "batch_size", "annotated_rows"),
    *("largest_difference", "relative_difference", "tokens_per_second", "efficiency"),
}


@pytest.fixture(scope="module")
def two_gpu_summary(encoder, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("check") / "out"
    settings = {"model.encoder": encoder, "train.batch_size": 16}
    with start_logical_gpu_ray(cpu_count=2):
        result = raysuite.check(settings, out=output_directory, quiet=True)
    summary = json.loads((output_directory / "summary.json").read_text())
    assert result == summary | {"out": str(output_directory)}
    return summary


def assert_job_completed(summary, gpu_count):
    assert_matches_schema(raysuite.check, summary | {"out": ""})
    assert summary["failures"] == [] and summary["passed"]
    assert summary.keys() >= FORMAT_1_KEYS and summary["format_version"] == 1
    training, audit = summary["training"], summary["audit"]
    assert (summary["workers"], summary["steps"]) == (gpu_count, 12)
    assert (training["resumed_after_step"], training["skipped_steps"]) == (8, 0)
    assert summary["annotated_rows"] > 0
    assert audit["rows"] == 5 * summary["batch_size"]
    assert len({scorer["gpu_id"] for scorer in audit["scorers"]} - {None}) == gpu_count
    throughput = summary["throughput"]
    assert throughput["transformers_error"] is None
    assert throughput["batch_size"] == summary["batch_size"] // gpu_count
    assert throughput["tokens_per_second"].keys() == {"fine_tuning", "iega"}
    assert all(
        min(throughputs.values()) > 0 for throughputs in throughput["tokens_per_second"].values()
    )


def run_check_on_one_gpu(encoder, output_directory, *settings):
    """Return the summary and the printed text."""
    arguments = ["check", f"model.encoder={encoder}", *settings, "--out", str(output_directory)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    summary = json.loads((output_directory / "summary.json").read_text())
    assert_job_completed(summary, gpu_count=1)
    assert summary["comparison_passed"] is summary["efficiency"] is None
    assert "the comparison of several with one was skipped" in result.stdout
    return summary, result.stdout


@pytest.mark.slow
@pytest.mark.logical_gpu
def test_check_passes_on_two_gpus_and_matches_one_gpu(two_gpu_summary, capsys):
    summary = two_gpu_summary
    assert_job_completed(summary, gpu_count=2)
    assert summary["comparison_passed"] and 0 < summary["largest_difference"] < 1e-4
    assert summary["audit"]["largest_difference"] < 1e-5
    (node,) = summary["nodes"]
    assert {scorer["node_id"] for scorer in summary["audit"]["scorers"]} == {node["id"]}
    print_check(summary)
    output = capsys.readouterr().out
    for expected in (
        "1 node with 2 GPUs",
        f"Python {platform.python_version()}, Ray {ray.__version__}, torch {torch.__version__}",
        "Kernels: float32, packed",
        "2 workers learn what one learns",
        "transformers (float32)",
    ):
        assert expected in output


@pytest.mark.slow
@pytest.mark.logical_gpu
@pytest.mark.parametrize(
    ("section", "changes", "expected"),
    [
        (None, {"comparison_passed": False}, "do not learn"),
        ("training", {"is_restored": False}, "restored weights"),
        ("audit", {"scorers": [{}]}, "Only 1 of 2 workers"),
        ("audit", {"largest_difference": 0.1}, "differ by more than"),
    ],
)
def test_list_failures_reports_every_failure_condition(two_gpu_summary, section, changes, expected):
    summary = deepcopy(two_gpu_summary)
    (summary[section] if section else summary).update(changes)
    (failure,) = list_failures(summary)
    assert expected in failure


@pytest.mark.parametrize(("score", "expected"), [(0.5, 0), (0.75, 0.25), (np.nan, 1)])
def test_summarize_reports_counts_gpus_and_compares_scores(score, expected):
    report = {"node_id": "a", "gpu_id": "0", "pid": 1, "device": "cuda", "kernels": {}}
    report["scores"] = np.array([0.1, 0.5])
    restarted_report = report | {"pid": 2}
    other_node_report = report | {"node_id": "b", "scores": np.array([0.1, score])}
    summary = summarize_reports([report, restarted_report, other_node_report])
    assert (len(summary["scorers"]), summary["largest_difference"]) == (2, expected)


@pytest.mark.slow
@pytest.mark.logical_gpu
def test_check_on_one_gpu_skips_only_comparison(tmp_path):
    encoder = save_tiny_encoder(tmp_path / "encoder", "distilbert")
    with start_logical_gpu_ray(cpu_count=1, gpu_count=1):
        run_check_on_one_gpu(encoder, tmp_path / "out", "train.batch_size=8")


@pytest.mark.slow
@needs_gpu
def test_check_passes_on_real_gpu_with_default_kernels(tmp_path):
    encoder = save_tiny_encoder(tmp_path / "encoder", hidden_size=64, intermediate_size=128)
    summary, output = run_check_on_one_gpu(encoder, tmp_path / "out", "cluster.workers=1")
    print(output)
    assert summary["backend"] == "nccl"
    assert summary["audit"]["scorers"][0]["device"] == "cuda"
    (node,) = summary["nodes"]
    assert node["versions"]["driver"] and node["versions"]["cuda"] and node["gpu_models"]
    kernels = summary["training"]["kernels"]
    assert kernels["fallbacks"] == []
    if torch.cuda.get_device_capability()[0] >= 8:
        assert kernels["precision"] == "bfloat16"
        assert kernels["flash_attention"] and kernels["cuda_graphs"]
