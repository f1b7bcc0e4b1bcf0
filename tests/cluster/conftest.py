import os
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from raysuite.data.synthetic import generate_reviews
from tests.cluster.machines import BIN_DIRECTORY, can_create_machines
from tests.cluster.real_cluster import BUCKET, CORPUS_ROW_COUNT, RealCluster
from tests.forked_workers import build_forking_python_path

TRAIN_CONFIG = {
    "data": {"train": "reviews/train.parquet", "dev": "reviews/dev.parquet"},
    "model": {"encoder": "encoder", "concepts": 3, "encoder_dropout": 0.1},
    "train": {"epochs": 2, "batch_size": 4, "checkpoint_steps": 7},
    "train.eval_steps": 1000,  # so the model has the last weights, which every step has shaped
    "deepspeed": {"zero_stage": 2},
    "cluster": {"workers": 2},
}
SWEEP_CONFIG = {
    "data": {"train": f"{BUCKET}/reviews/train.parquet", "test": f"{BUCKET}/reviews/test.parquet"},
    "model": {"encoder": f"{BUCKET}/encoder", "freeze_encoder": True},
    "train": {"epochs": 4, "batch_size": 4},
    "sweep": {"space": {"model.concepts": [2, 3, 4], "model.concept_dropout": [0, 0.2]}},
}


@pytest.fixture(scope="package")
def cluster(request, encoder, reviews):
    if not (can_create_machines() and (BIN_DIRECTORY / "weed").exists()):
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("A test cluster needs root, iproute2 and SeaweedFS: run `make test`")
    root = Path(tempfile.mkdtemp(prefix="rs", dir="/tmp"))  # short, for Ray's sockets
    # The fault tests kill workers, and therefore use the processes that Ray itself starts.
    has_faults = any(item.get_closest_marker("fault_injection") for item in request.session.items)
    python_path = os.environ["PYTHONPATH"] if has_faults else build_forking_python_path()
    cluster = RealCluster(root, request.config.getoption("--separate-networks"), python_path)
    try:
        cluster.start()
        work_directory = cluster.client.host_directory / "work"
        for name, directory in {"encoder": encoder, "reviews": reviews}.items():
            cluster.copy_files(
                shutil.copytree(directory, work_directory / name), f"{BUCKET}/{name}"
            )
        for name, config in {"train": TRAIN_CONFIG, "sweep": SWEEP_CONFIG}.items():
            (work_directory / f"{name}.yaml").write_text(yaml.safe_dump(config))
        for shard_index in range(3):
            pq.write_table(
                generate_reviews(CORPUS_ROW_COUNT // 3, shard_index), file := root / "shard"
            )
            cluster.copy_files(file, f"{BUCKET}/corpus/{shard_index}.parquet")
        yield cluster
    finally:
        cluster.close()
        if not request.session.testsfailed:  # otherwise keep the machines' logs for debugging
            shutil.rmtree(root)


@pytest.fixture(scope="package")
def commands():
    model, corpus = f"{BUCKET}/uninterrupted/train", f"{BUCKET}/corpus/*.parquet"
    return {
        "train": ["train", "train.yaml"],
        "sweep": ["sweep", "sweep.yaml"],
        "audit": ["audit", model, corpus, "score.block_rows=100"],
    }


@pytest.fixture(scope="package")
def run_uninterrupted(cluster, commands, tmp_path_factory):
    """Return a function that runs a command once, and returns its result and copied output."""
    results = {}

    def run_command(command_name):
        if command_name not in results:
            if command_name == "audit":
                run_command("train")
            result = cluster.run_job(
                *commands[command_name],
                "--out",
                output_uri := f"{BUCKET}/uninterrupted/{command_name}",
            )
            results[command_name] = (
                result,
                cluster.copy_files(output_uri, tmp_path_factory.mktemp(command_name)),
            )
        return results[command_name]

    return run_command
