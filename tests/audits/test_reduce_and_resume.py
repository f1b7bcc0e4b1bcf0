"""The partitioned reduce step, and resumption of interrupted commands."""

import json
import os
import subprocess
import threading
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import raysuite
from raysuite import UserError
from raysuite.data.synthetic import generate_reviews
from raysuite.inference import checkpoint, parts, ray_executor
from raysuite.storage import partitions
from raysuite.storage.atomic import read_json
from raysuite.storage.output_directory import read_manifest
from tests.audits.helpers import assert_nested_close
from tests.cluster.machines import can_create_machines, wait_until


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    table, path = generate_reviews(600).to_pydict(), tmp_path_factory.mktemp("large") / "a.parquet"
    table["text"] = [
        f"rare{row_index} and{row_index % 90} {text}"
        for row_index, text in enumerate(table["text"])
    ]
    table["text"][100:140] = [""] * 40
    pq.write_table(pa.table(table), path)
    return path


def read_audit(directory):
    """Return an audit's tables and JSON files, without the paths of its corpora."""
    tables = {path.name: pd.read_parquet(path) for path in directory.glob("*.parquet")}
    rows = {name: json.loads(table.to_json(double_precision=15)) for name, table in tables.items()}
    return rows | {path.name: read_json(path) for path in directory.glob("[a-z]*.json")}


@pytest.mark.parametrize("reducer", ["driver", "workers"])
def test_partitioned_audit_matches_unpartitioned_audit(
    finished_run, corpus, reviews, tmp_path, monkeypatch, reducer
):
    corpora = [corpus, reviews / "test.parquet", reviews / "train.parquet"]
    settings = {"score.block_rows": 20} | ({"cluster.workers": 1} if reducer == "workers" else {})
    expected_directory, actual_directory = tmp_path / "expected", tmp_path / "actual"
    summary = raysuite.audit(
        finished_run, corpora, {"score.block_rows": 20}, out=expected_directory, quiet=True
    )
    monkeypatch.setattr(parts, "GROUP_BYTES", 60_000)
    monkeypatch.setattr(partitions, "MAX_SINGLE_FILE_ROWS", 100)
    monkeypatch.setattr(partitions, "_ROWS_PER_HASH_PARTITION", 300)
    monkeypatch.setattr(ray_executor, "_MAX_DRIVER_REDUCE_BYTES", 0)
    raysuite.audit(finished_run, corpora, settings, out=actual_directory, quiet=True)

    for name in ("predictions", "keywords"):
        assert (expected_directory / f"{name}.parquet").is_file()
        assert len(list((actual_directory / f"{name}.parquet").iterdir())) > 3
    actual, expected = read_audit(actual_directory), read_audit(expected_directory)
    assert len(expected) == 11 and summary["comparisons"]
    assert_nested_close(actual, expected, rel=1e-5)
    assert "keywords.parquet/part-000001.parquet" in read_manifest(actual_directory)["files"]
    comparison = raysuite.compare(expected_directory, actual_directory, out=tmp_path / "a.html")
    for expected_words, actual_words in (label["words"] for label in comparison["keywords"]):
        assert actual_words == expected_words != []


def test_driver_stores_parts_if_workers_cannot_write(finished_run, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_executor, "can_every_node_write", lambda directory: False)
    written_ranges = []

    def record_write(directory, row_range, block, write_part=checkpoint.write_part):
        written_ranges.append((row_range.start, row_range.stop))
        return write_part(directory, row_range, block)

    monkeypatch.setattr(checkpoint, "write_part", record_write)
    settings = {"score.block_rows": 300, "cluster.workers": 1}
    raysuite.predict(finished_run, corpus, settings, out=tmp_path / "out.parquet", quiet=True)
    assert written_ranges == [(0, 300), (300, 600)]
    assert pq.read_table(tmp_path / "out.parquet")["id"].to_pylist() == list(range(600))


@pytest.mark.parametrize("output_name", ["out.csv", "directory"])
def test_interrupted_predict_resumes_from_checkpoint(
    finished_run, corpus, tmp_path, monkeypatch, capfd, output_name
):
    def run_predict(out, settings=None, **options):
        settings = {"score.block_rows": 30} | (settings or {})
        raysuite.predict(finished_run, corpus, settings, out=tmp_path / out, **options)
        path = tmp_path / out
        return pq.read_table(path) if path.is_dir() else path.read_text()

    def write_or_interrupt(directory, *args, write_part=checkpoint.write_part):
        if len(parts.list_parts(directory)) == 8:
            raise KeyboardInterrupt
        return write_part(directory, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "write_part", write_or_interrupt)
        run_predict(output_name)
    assert not (tmp_path / output_name).exists()
    with pytest.raises(UserError, match=r"audit\.unit was word and is now piece"):
        run_predict(output_name, {"audit.unit": "piece"})
    assert run_predict(output_name) == run_predict(f"uninterrupted-{output_name}")
    assert "Resuming after 240 of 600 rows" in capfd.readouterr().err
    assert sorted(os.listdir(tmp_path)) == [output_name, f"uninterrupted-{output_name}"]


def test_train_on_full_disk_fails_and_keeps_last_checkpoint(shared_ray, encoder, reviews, tmp_path):
    if not can_create_machines():
        pytest.skip("mounting a small disk needs root")
    settings = {
        "data.train": reviews / "train.parquet",
        "model.encoder": encoder,
        "train": {"epochs": 3, "batch_size": 4, "checkpoint_steps": 20, "patience": 0},
    }
    checkpoint_directory = tmp_path / "run.partial/checkpoints"

    def fill_disk():
        wait_until((checkpoint_directory / "state.json").exists, poll_interval_seconds=0.01)
        with suppress(OSError):
            (tmp_path / "filler").write_bytes(bytes(2**24))

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", tmp_path], check=True)
    try:
        threading.Thread(target=fill_disk).start()
        with pytest.raises(raysuite.JobError, match="The disk is full"):
            raysuite.train(settings, out=tmp_path / "run", quiet=True)
        step = read_json(checkpoint_directory / "state.json")["step"]
        assert load_file(checkpoint_directory / f"step-{step}.safetensors")
        (tmp_path / "filler").unlink()
        training = raysuite.train(settings, out=tmp_path / "run", quiet=True)["training"]
        assert training["steps"] == 3 * training["steps_per_epoch"]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
