"""Commands on GPU workers of a Ray with logical GPUs, compared with the same commands on CPUs."""

from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import raysuite
from raysuite.storage.atomic import read_json
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.logical_gpus import list_actors, start_logical_gpu_ray

pytestmark = [pytest.mark.logical_gpu, pytest.mark.slow]
CPU = {"cluster.device": "cpu"}
GPU = {"cluster.device": "gpu"}
TOLERANCE = 1e-4  # thread counts and batch shapes differ, and so does rounding
LEARNING_RATE = 4e-3


@pytest.fixture(scope="module", autouse=True)
def logical_gpu_ray():
    # A tokenizing actor starts for each core that scoring actors leave free.
    with start_logical_gpu_ray(cpu_count=3, gpu_count=2):
        yield


@contextmanager
def expect_gpu_actors(**expected_gpus):
    """Assert the GPUs that Ray reserved for each actor that started in the block, by class name."""
    previous_ids = {actor.id for actor in list_actors()}
    yield
    new_actors = [actor for actor in list_actors() if actor.id not in previous_ids]
    actual_gpus = {
        name: [actor.gpu_count for actor in new_actors if name in actor.class_name]
        for name in expected_gpus
    }
    assert actual_gpus == expected_gpus


def assert_tables_match(actual_path, expected_path, sort_by=None, ignored=()):
    actual, expected = (pq.read_table(path) for path in (actual_path, expected_path))
    assert len(expected)
    actual, expected = (
        (table.sort_by([(name, "ascending") for name in sort_by]) if sort_by else table)
        .drop_columns(list(ignored))
        .to_pandas()
        for table in (actual, expected)
    )
    assert_frame_equal(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


def assert_audits_match(actual_directory, expected_directory):
    def compare(name, **options):
        assert_tables_match(actual_directory / name, expected_directory / name, **options)

    compare("predictions.parquet")
    # Rounding can swap the ranks of words with equal scores.
    compare("keywords.parquet", sort_by=["corpus", "label", "word"], ignored=["rank"])


def assert_metrics_match(actual, expected):
    actual, expected = (
        pa.Table.from_pylist([metrics]).flatten().flatten().flatten().to_pandas()
        for metrics in (actual, expected)
    )
    assert_frame_equal(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


@pytest.fixture(scope="module")
def run_settings(encoder, reviews):
    return {
        "data": {name: reviews / f"{name}.parquet" for name in ("dev", "test")},
        "model": {"encoder": encoder, "concepts": 3},
        "train": {"epochs": 2, "lr": LEARNING_RATE, "head_lr": 3e-3, "head_steps": 0},
        # An explicit method rules out a second scoring pass.
        "audit": {"method": "signed_attention", "edits": 100},
    }


@pytest.fixture(scope="module")
def cpu_run(logical_gpu_ray, run_settings, reviews, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("cpu") / "run"
    with expect_gpu_actors(RayTrainWorker=[0]):
        raysuite.run(reviews / "train.parquet", run_settings | CPU, out=run_directory, quiet=True)
    return run_directory


def test_run_matches_the_cpu(cpu_run, run_settings, reviews, tmp_path):
    settings = run_settings | GPU | {"cluster.workers": 1}
    # One scoring actor scores the splits, and another the perturbations that test shortcuts.
    with expect_gpu_actors(RayTrainWorker=[1], ScoringActor=[1, 1]):
        metrics = raysuite.run(reviews / "train.parquet", settings, out=tmp_path, quiet=True)
    assert_metrics_match(metrics["splits"], read_json(cpu_run / "metrics.json")["splits"])
    assert_audits_match(tmp_path / "audit", cpu_run / "audit")
    assert (tmp_path / "report.html").stat().st_size


def test_predict_uses_every_gpu_and_matches_the_cpu(cpu_run, reviews, tmp_path):
    def predict(name, settings):
        output_path = tmp_path / f"{name}.parquet"
        settings = settings | {"score.block_rows": 10}
        raysuite.predict(cpu_run, reviews / "test.parquet", settings, out=output_path, quiet=True)
        return output_path

    with expect_gpu_actors(ScoringActor=[1, 1], TokenizingActor=[0]):
        gpu_path = predict("gpu", GPU)
    assert_tables_match(gpu_path, predict("cpu", CPU))


def test_evaluate_matches_the_cpu(cpu_run, reviews):
    with expect_gpu_actors(ScoringActor=[1]):
        actual = raysuite.evaluate(cpu_run, reviews / "test.parquet", GPU, quiet=True)
    expected = raysuite.evaluate(cpu_run, reviews / "test.parquet", CPU, quiet=True)
    assert_metrics_match(actual, expected)


def test_audit_matches_the_cpu(cpu_run, reviews, tmp_path):
    def audit(name, settings):
        settings = settings | {"audit.method": "signed_attention", "audit.edits": 100}
        corpora = [reviews / "train.parquet", reviews / "test.parquet"]
        raysuite.audit(cpu_run, corpora, settings, out=tmp_path / name, quiet=True)
        return tmp_path / name

    with expect_gpu_actors(ScoringActor=[1, 1]):
        actual = audit("gpu", GPU | {"cluster.workers": 1})
    expected = audit("cpu", CPU)
    assert_audits_match(actual, expected)
    assert_tables_match(actual / "shortcuts.parquet", expected / "shortcuts.parquet")


def test_robustness_matches_the_cpu(cpu_run, reviews, tmp_path):
    def run_robustness(name, settings):
        return raysuite.robustness(
            cpu_run,
            reviews / "test.parquet",
            settings | {"robustness": {"tests": [], "cache": tmp_path / f"{name}-cache"}},
            functions={"prefix": lambda text: f"Tuesday: {text}"},
            out=tmp_path / name,
            quiet=True,
        )

    with expect_gpu_actors(ScoringActor=[1]):
        actual = run_robustness("gpu", GPU)
    assert_metrics_match(actual["tests"], run_robustness("cpu", CPU)["tests"])
    assert_tables_match(tmp_path / "gpu/pairs.parquet", tmp_path / "cpu/pairs.parquet")


def test_sweep_trials_share_a_gpu_and_match_the_cpu(cpu_run, tmp_path):
    sweep = {"space": {"train.lr": [LEARNING_RATE, 1e-9]}, "trials_per_gpu": 2}
    with expect_gpu_actors(TrialActor=[0.5, 0.5]):
        raysuite.sweep(cpu_run / "config.yaml", GPU | {"sweep": sweep}, out=tmp_path, quiet=True)
    trials = pq.read_table(tmp_path / "trials.parquet").to_pylist()
    assert [trial["status"] for trial in trials] == ["finished", "finished"]
    (trial,) = (trial for trial in trials if trial["train.lr"] == LEARNING_RATE)
    expected = read_json(cpu_run / "metrics.json")["splits"]["dev"]
    for name in ("accuracy", "macro_f1", "consistency"):
        assert trial[name] == pytest.approx(expected[name], abs=TOLERANCE)


def test_two_worker_zero_2_with_iega_matches_one_cpu_worker(encoder, tmp_path):
    shared_settings = {
        "data.train": write_records(tmp_path / "train.jsonl", generate_aspect_records(40)),
        "data.dev": write_records(tmp_path / "dev.jsonl", generate_aspect_records(10, seed=1)),
        # Dropout masks depend on the worker count.
        "model": {"encoder": encoder, "encoder_dropout": 0, "dropout": 0},
        "train": {"epochs": 2, "lr": 1e-3, "head_steps": 0, "eval_steps": 1000},
        "iega.fraction": 0.5,
    }

    def train(name, settings):
        return raysuite.train(shared_settings, settings, out=tmp_path / name, quiet=True)

    with expect_gpu_actors(RayTrainWorker=[1, 1]):
        actual = train("gpu", GPU | {"cluster.workers": 2, "deepspeed.zero_stage": 2})
    expected = train("cpu", CPU | {"deepspeed.zero_stage": 0})
    assert_metrics_match(actual["splits"]["dev"], expected["splits"]["dev"])
    assert expected["training"]["annotated_rows"] == 40
    for actual_step, expected_step in zip(
        actual["training"]["losses"], expected["training"]["losses"], strict=True
    ):
        assert actual_step == pytest.approx(expected_step, abs=TOLERANCE)
