"""Ingestion on Ray workers, and the lifetime of the shards that they write."""

import stat
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from raysuite import UserError
from raysuite.api import workspace as workspace_module
from raysuite.api.workspace import open_workspace
from raysuite.cluster import tasks
from raysuite.config.schema import ClusterSettings, DataSettings
from raysuite.data import corpus as corpus_module
from raysuite.data import ingestion
from raysuite.data.corpus import open_corpus
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.row_groups import ShardSource
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import generate_reviews
from raysuite.progress import Progress
from raysuite.storage import filesystem
from raysuite.storage.tables import write_tables

REQUEST = ColumnRequest(DataSettings(), "required")
KILLED_COMMAND_SCRIPT = """
import os, pathlib, sys
from raysuite.api.workspace import _create_output_sibling
with _create_output_sibling(pathlib.Path(sys.argv[1])) as directory:
    (directory / "shard.parquet").write_text("text")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Return a directory of two CSV files that count as a large input of two tasks."""
    for name in ("MAX_IN_MEMORY_BYTES", "MAX_DRIVER_BYTES", "_TASK_BYTES"):
        monkeypatch.setattr(ingestion, name, 1)
    monkeypatch.setattr(corpus_module, "_TASK_BYTES", 1)
    (directory := tmp_path / "data").mkdir()
    for index in range(2):
        write_tables([generate_reviews(80)[40 * index :][:40]], directory / f"{index}.csv", ".csv")
    return directory


def open_test_workspace(output_path):
    return open_workspace(ClusterSettings(), output_path, Progress(quiet=True))


def read_table(corpus):
    return pa.concat_tables(corpus.iter_examples())


def test_workers_give_the_same_splits_while_the_driver_reads_no_rows(
    shared_ray, data_directory, tmp_path, monkeypatch
):
    settings = DataSettings(train=str(data_directory))
    expected = open_splits(settings, True)
    with open_test_workspace(tmp_path / "runs/out") as workspace:
        with monkeypatch.context() as patch:
            patch.delattr(ingestion, "read_examples")
            patch.delattr(ShardSource, "read_row_groups")
            actual = open_splits(settings, True, workspace=workspace)
            train_rows = actual["train"].take_rows(actual["train"].find_usable_rows())
        assert train_rows == read_table(expected["train"])
        for name, corpus in expected.items():
            assert actual[name].stats == corpus.stats
            assert read_table(actual[name]) == read_table(corpus)
        (directory,) = (tmp_path / "runs").iterdir()
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert len([*directory.glob("*.parquet")]) == 2
    assert not directory.exists()


def test_worker_error_keeps_its_message_and_leaves_no_shards(shared_ray, data_directory, tmp_path):
    (data_directory / "2.csv").write_text("text,label\ngood,a\nbad,b,c\n")
    with pytest.raises(UserError) as expected:
        open_corpus("data", data_directory, REQUEST)
    with pytest.raises(UserError) as actual, open_test_workspace(tmp_path / "out") as workspace:
        open_corpus("data", data_directory, REQUEST, workspace)
    assert str(actual.value) == str(expected.value)
    assert [*tmp_path.iterdir()] == [data_directory]


def test_driver_converts_if_a_node_cannot_write(shared_ray, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "can_every_node_write", lambda directory: False)
    monkeypatch.setattr(workspace_module._ClusterWorkspace, "_is_embedded", lambda self: False)
    with open_test_workspace(tmp_path / "out") as workspace:
        corpus = open_corpus("data", data_directory, REQUEST, workspace)
        assert not any(row_group.source.is_shared for row_group in corpus.row_groups)
        assert read_table(corpus)["text"] == generate_reviews(80)["text"]


def test_missing_column_of_large_input_is_reported_before_ray_starts(data_directory, monkeypatch):
    monkeypatch.delattr(workspace_module._ClusterWorkspace, "start_workers")
    monkeypatch.delattr(workspace_module.Workspace, "start_workers")
    request = ColumnRequest(DataSettings(text="body"), "required")
    with pytest.raises(UserError, match="no column 'body'"), open_test_workspace(None) as workspace:
        open_corpus("data", data_directory, request, workspace)


@pytest.mark.slow
def test_shards_of_a_killed_command_are_removed_by_the_next(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_COMMAND_SCRIPT, tmp_path / "out"], check=False)
    assert len([*tmp_path.glob("*/shard.parquet")]) == 1
    with workspace_module._create_output_sibling(tmp_path / "out") as directory:
        assert [*tmp_path.iterdir()] == [directory]


def test_stale_shards_beside_a_remote_output_are_removed(tmp_path, monkeypatch):
    bucket = SubTreeFileSystem(str(tmp_path), LocalFileSystem())
    monkeypatch.setattr(filesystem, "_connect_filesystem", lambda *_: (bucket, "bucket"))
    (directory := tmp_path / "bucket/.out.shards").mkdir(parents=True)
    (directory / "shard.parquet").write_text("text")
    with open_test_workspace(filesystem.parse_location("s3://bucket/out")):
        assert not directory.exists()
