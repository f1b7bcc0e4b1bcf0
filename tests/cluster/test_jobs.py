"""Jobs that a client submits to a real cluster, whose machines share only S3."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.cluster.retry import is_retryable_error
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import parse_location
from tests.cluster.machines import wait_until
from tests.cluster.real_cluster import BUCKET, CORPUS_ROW_COUNT
from tests.result_schemas import assert_matches_schema
from tests.sweeps.helpers import read_trials

MODEL_URI = f"{BUCKET}/uninterrupted/train"


def test_submitted_train_uses_two_nodes_and_uploaded_files(cluster, run_uninterrupted, reviews):
    result, output_directory = run_uninterrupted("train")
    assert (result["training"]["workers"], result["splits"]["train"]["rows"]) == (2, 400)
    assert result["out"] == MODEL_URI and "Training on 2 CPU workers" in result["log"]
    assert (
        not cluster.list_files(f"{MODEL_URI}.partial")
        and not (output_directory / "checkpoints").exists()
    )
    uploaded = {Path(name).name for name in cluster.list_files(f"{MODEL_URI}.inputs")}
    assert {"train.parquet", "model.safetensors"} <= uploaded and "test.parquet" not in uploaded
    assert (
        list(output_directory.glob("tensorboard/events*"))
        and (output_directory / "ray.log").stat().st_size
    )
    local_result = raysuite.evaluate(output_directory, reviews / "dev.parquet", quiet=True)
    assert local_result["accuracy"] == result["accuracy"]


def test_submitted_audit_reads_glob_and_writes_to_s3(run_uninterrupted):
    result, output_directory = run_uninterrupted("audit")
    assert result["rows"] == CORPUS_ROW_COUNT and "Scoring on 2 CPU workers" in result["log"]
    assert pq.read_table(output_directory / "predictions.parquet")["id"].to_pylist() == [
        *range(CORPUS_ROW_COUNT)
    ]
    assert "tuesday" in pq.read_table(output_directory / "keywords.parquet")["word"].to_pylist()
    assert (
        not (output_directory / "_parts").exists() and (output_directory / "report.html").exists()
    )


def test_submitted_sweep_uses_both_nodes_and_clears_their_caches(
    cluster, run_uninterrupted, reviews
):
    result, output_directory = run_uninterrupted("sweep")
    assert result["trials"] == {"finished": 6} and "2 at a time" in result["log"]
    assert len({trial["coherence"] for trial in read_trials(output_directory)}) > 1
    local_result = raysuite.evaluate(
        output_directory / "best", reviews / "test.parquet", quiet=True
    )
    assert local_result["accuracy"] == result["best"]["test"]["accuracy"]
    assert not [
        path for node in cluster.nodes for path in node.host_directory.glob("home/.cache/*/sweep-*")
    ]


def test_submitted_robustness_runs_textflint_and_returns_threshold_exit_code(
    cluster, run_uninterrupted, textflint
):
    run_uninterrupted("train")
    (cluster.client.host_directory / "work/mine.py").write_text(
        "def shout(text):\n    return text + '!'"
    )
    process = cluster.run_cli(
        *("submit", "--", "robustness", MODEL_URI, f"{BUCKET}/reviews/test.parquet"),
        *("robustness.tests=Typos,mine.py:shout", f"textflint.home={textflint.home}"),
        *("--fail-under", "1", "--out", f"{BUCKET}/robustness", "--json"),
    )
    assert process.returncode == 1, process.stderr
    tests = json.loads(process.stdout)["tests"]
    assert tests["Typos"]["rows"] > 30 and tests["shout"]["rows"] == 52
    assert {"report.html", "perturbed/Typos.parquet"} <= cluster.list_files(
        f"{BUCKET}/robustness"
    ).keys()


def test_cluster_check_passes_on_two_nodes(cluster):
    settings = [f"model.encoder={BUCKET}/encoder", "train.batch_size=16"]
    result = cluster.run_job("check", *settings, "--out", f"{BUCKET}/check")
    assert (result["passed"], result["workers"], result["backend"]) == (True, 2, "gloo")
    assert result["annotated_rows"] > 0 and 0 < result["largest_difference"] < 1e-4
    throughput = result["tokens_per_second"]
    assert result["efficiency"] == pytest.approx(throughput["all"] / throughput["one"] / 2)
    worker_node_ids = {node["id"] for node in result["nodes"] if node["cpus"]}
    assert {scorer["node_id"] for scorer in result["audit"]["scorers"]} == worker_node_ids
    assert (len(result["nodes"]), result["training"]["node_count"]) == (3, 2)


def test_entry_script_runs_with_ray_job_submit(cluster, run_uninterrupted):
    run_uninterrupted("train")
    shutil.copytree(
        Path(__file__).parents[2] / "jobs", cluster.client.host_directory / "work/checkout/jobs"
    )
    args = ["python", "jobs/audit.py", MODEL_URI, f"{BUCKET}/reviews/dev.parquet"]
    process = cluster.client.run_command(
        *("ray", "job", "submit", "--address", cluster.address, "--working-dir", "checkout", "--"),
        *(*args, "--out", f"{BUCKET}/by-script"),
        extra_environment={"RAY_AUTH_MODE": "token"},
    )
    assert process.returncode == 0, process.stdout
    assert "Connecting to Ray" in process.stdout
    assert "summary.json" in cluster.list_files(f"{BUCKET}/by-script")


def test_detached_job_can_be_listed_stopped_and_followed(cluster):
    args = ["sweep", "sweep.yaml", "train.epochs=1000", "--out", f"{BUCKET}/stopped"]
    job_id = cluster.run_cli_json("submit", "--detach", "--", *args)["job"]
    wait_until(lambda: cluster.list_files(f"{BUCKET}/stopped.partial"))
    job_entry = cluster.run_cli_json("jobs")["jobs"][-1]
    assert_matches_schema(raysuite.jobs, {"jobs": [job_entry]})
    assert (job_entry["job"], job_entry["status"], job_entry["exit_code"]) == (
        job_id,
        "running",
        None,
    )
    assert cluster.run_cli_json("stop", job_id)["status"] == "stopped"
    follow_process = cluster.run_cli("follow", job_id)
    assert follow_process.returncode == 130 and "Reading" in follow_process.stderr


@pytest.mark.parametrize(
    ("args", "environment", "expected_message"),
    [
        (["inspect", "reviews/dev.parquet"], {}, "The cluster cannot see"),
        (["sweep", "sweep.yaml", "--out", "runs/a"], {}, "nodes share"),
        (["inspect", f"{BUCKET}/absent.csv"], {}, "No file or directory matches"),
        (["doctor"], {"RAY_AUTH_TOKEN": "wrong"}, "requires its authentication token"),
    ],
)
def test_submit_exits_2_on_user_errors(cluster, args, environment, expected_message):
    process = cluster.run_cli("submit", "--", *args, extra_environment=environment)
    assert process.returncode == 2 and expected_message in process.stderr, process.stderr


def test_unreachable_storage_is_retryable_and_missing_file_is_not(cluster):
    closed_port_query = "?scheme=http&endpoint_override=127.0.0.1:9"  # the client's loopback
    for query, expected in [(closed_port_query, True), ("", False)]:
        with pytest.raises(OSError) as failure:
            cluster.client.run_function(read_json, parse_location(f"{BUCKET}/absent.json{query}"))
        assert is_retryable_error(failure.value) == expected


def test_logs_and_outputs_contain_no_secrets(cluster, run_uninterrupted, tmp_path):
    logs = [run_uninterrupted(name)[0]["log"] for name in ("train", "audit", "sweep")]
    directories = [
        cluster.copy_files(BUCKET, tmp_path),
        *(machine.host_directory for machine in cluster.machines[1:]),
    ]
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    assert any(path.name.startswith("job-driver") for path in files)
    for secret in cluster.secrets.values():
        assert secret not in "".join(logs) + json.dumps(cluster.run_cli_json("jobs"))
        assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_submit_rejects_ray_version_mismatch_for_uri_only_job(cluster):
    (metadata := cluster.client.host_directory / "site/ray-2.9.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    python_path = f"{metadata.parent}:{cluster.client.environment['PYTHONPATH']}"
    args = ["inspect", f"{BUCKET}/reviews/dev.parquet"]
    process = cluster.run_cli("submit", "--", *args, extra_environment={"PYTHONPATH": python_path})
    assert process.returncode == 2 and "Submitted" not in process.stderr
    assert f"Ray {version('ray')}, but" in process.stderr and "Ray 2.9." in process.stderr
