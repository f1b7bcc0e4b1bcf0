"""Training and scoring end with the reference result when a fast kernel fails its self-test."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.config.loader import load_settings
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import generate_reviews
from raysuite.scoring import scorer as scorer_module
from raysuite.training.data_loader import read_split_datasets
from raysuite.training.launcher import build_training_datasets
from raysuite.training.metrics_file import build_training_record
from tests.faulty_kernels import CPU_FAST_KERNELS, inject_fault
from tests.scoring.helpers import build_untrained_scorer
from tests.training.helpers import load_best_weights, prepare_test_job

CAUSES = {"wrong output": "relative error", "crash": "killed by signal 6"}


def train_with_fault_on_rank_one(jobs, cache_directory, train, dev, device):
    from raysuite.training import engine
    from raysuite.training.loop import train_model

    for fault, job in jobs.items():
        with pytest.MonkeyPatch.context() as patch:
            if fault in CAUSES:
                local_fault = fault if dist.get_rank() == 1 else "none"
                inject_fault(patch, local_fault, cache_directory / local_fault)
                patch.setattr(engine, "plan_kernels", lambda *_: CPU_FAST_KERNELS)
            train_model(job, train, dev, device)


@pytest.fixture(scope="module")
def jobs(shared_ray, encoder, reviews, tmp_path_factory):
    settings = load_settings(
        {
            "data": {name: reviews / f"{name}.parquet" for name in ("train", "dev")},
            "model": {"encoder": encoder, "dropout": 0, "concept_dropout": 0},
            "train": {"epochs": 1, "batch_size": 64},
            "speed.cuda_graphs": False,
        }
    )
    splits = open_splits(settings.data, needs_test=False)
    make_directory = tmp_path_factory.mktemp
    workers = WorkerGroupSpec(count=2, cpus_per_worker=1, use_gpu=False)
    jobs = {
        name: prepare_test_job(settings, splits, make_directory("run")) for name in ["", *CAUSES]
    }
    datasets = build_training_datasets(
        jobs[""], splits["train"], read_split_datasets(splits), workers
    )
    train_all_jobs = partial(train_with_fault_on_rank_one, jobs, make_directory("cache"))
    run_on_workers(train_all_jobs, datasets, workers, make_directory("ray"))
    return jobs


@pytest.mark.parametrize("fault", CAUSES)
def test_all_ranks_fall_back_when_one_fails_the_self_test(jobs, fault):
    kernels = build_training_record(jobs[fault])["kernels"]  # of rank 0, whose self-test passed
    assert (kernels["fused_qkv"], kernels["flash_attention"]) == (True, False)
    (fallback,) = kernels["fallbacks"]
    assert fallback.startswith("flash_attention is disabled") and CAUSES[fault] in fallback
    actual, expected = (load_best_weights(jobs[name]) for name in (fault, ""))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_scorer_falls_back_and_logs_the_cause(tmp_path, monkeypatch, caplog):
    reference = build_untrained_scorer(tmp_path / "model")
    inject_fault(monkeypatch, "wrong output", tmp_path / "cache")
    monkeypatch.setattr(scorer_module, "plan_kernels", lambda *_: CPU_FAST_KERNELS)
    scorer = build_untrained_scorer(tmp_path / "model")
    assert "flash_attention failed its self-test" in caplog.text
    assert (scorer.kernels["fused_qkv"], scorer.kernels["flash_attention"]) == (True, False)

    documents = [document.tokens for document in scorer.tokenizer(generate_reviews(8))]
    expected = reference.predict_probabilities(documents)
    np.testing.assert_allclose(scorer.predict_probabilities(documents), expected, atol=1e-5)
    scorer._classifier.kernels = CPU_FAST_KERNELS  # the fault would have changed the result
    assert np.abs(scorer.predict_probabilities(documents) - expected).max() > 1e-3
