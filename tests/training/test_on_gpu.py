"""Whole runs on a GPU, through Ray Train, NCCL and DeepSpeed, and then scored on the CPU too.

Each test starts its own Ray, so they can run in parallel. The GPU bundle's rehearsal runs them on
a logical GPU.
"""

import os

import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.devices import LOGICAL_GPUS_VARIABLE
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.devices import needs_gpu
from tests.logical_gpus import start_logical_gpu_ray

IS_REHEARSAL = LOGICAL_GPUS_VARIABLE in os.environ
pytestmark = [pytest.mark.slow] if IS_REHEARSAL else [pytest.mark.slow, needs_gpu]
TRAIN_SETTINGS = {
    "epochs": 12,
    "lr": 4e-3,
    "head_lr": 3e-3,
    "diversity_weight": 0.2,
    "head_steps": 0,
}
CASES = {
    "default": {},
    "zero_2": {"deepspeed.zero_stage": 2},
    "zero_3": {"deepspeed.zero_stage": 3},
    "float16": {"deepspeed.precision": "float16"},
}


@pytest.fixture
def cluster_settings():
    if IS_REHEARSAL:
        with start_logical_gpu_ray(cpu_count=3, gpu_count=1):
            yield {"device": "gpu"}
    else:
        yield {"device": "gpu", "cpus": 3}


@pytest.mark.parametrize("case", CASES)
def test_gpu_run_learns_and_matches_cpu_predictions(
    encoder, reviews, cluster_settings, tmp_path, case
):
    # The texts of test.parquet start with a script tag. No training text has its tokens, so the
    # tiny encoder's accuracy on them is arbitrary.
    run_directory, test_path = tmp_path / "run", reviews / "dev.parquet"
    settings = CASES[case] | {
        "model.encoder": encoder,
        "data.test": test_path,
        "train": TRAIN_SETTINGS,
        "cluster": cluster_settings,
    }
    metrics = raysuite.run(reviews / "train.parquet", settings, out=run_directory, quiet=True)
    assert metrics["accuracy"] > 0.85

    cpu_path = tmp_path / "cpu.parquet"
    raysuite.predict(run_directory, test_path, {"cluster.device": "cpu"}, out=cpu_path, quiet=True)
    gpu_predictions = pq.read_table(
        run_directory / "audit/predictions.parquet", filters=[("corpus", "=", "test")]
    )
    actual, expected = (
        predictions["probability_positive"].drop_null().to_pylist()
        for predictions in (gpu_predictions, pq.read_table(cpu_path))
    )
    assert actual == pytest.approx(expected, abs=0.1)


def test_iega_moves_saliency_to_opinion_words(encoder, cluster_settings, tmp_path):
    train_path = write_records(tmp_path / "train.jsonl", generate_aspect_records(300))
    settings = {
        "data.test": write_records(tmp_path / "test.jsonl", generate_aspect_records(30, seed=1)),
        "model.encoder": encoder,
        "train": {"epochs": 12, "lr": 1e-2, "head_lr": 1e-2, "eval_steps": 1000},
        "iega.fraction": 0.5,
        "cluster": cluster_settings,
    }
    metrics = raysuite.run(train_path, settings, out=tmp_path / "run", quiet=True)
    assert metrics["mrr"] > metrics["compared"]["random"]["mrr"] + 0.3
