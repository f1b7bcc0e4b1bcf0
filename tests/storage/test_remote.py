"""Outputs under a URI, on pyarrow's in-memory file system. tests/cluster has a real S3."""

import threading
import time
import uuid

import pyarrow as pa
import pytest

import raysuite
from raysuite import UserError
from raysuite.config.loader import load_settings, split_paths_and_overrides
from raysuite.data.readers.discovery import derive_corpus_names, find_data_files
from raysuite.storage import staging
from raysuite.storage.atomic import write_text
from raysuite.storage.cache import download_to_cache
from raysuite.storage.filesystem import (
    list_file_stats,
    list_relative_files,
    parse_location,
    to_ray_storage_path,
)
from raysuite.storage.locks import LOCK_FILENAME, lock_directory
from raysuite.storage.staging import open_staged_directory
from raysuite.storage.tables import write_tables


@pytest.fixture
def remote_directory(monkeypatch):
    monkeypatch.setattr("raysuite.storage.locks._HEARTBEAT_INTERVAL_SECONDS", 0.05)
    return parse_location(f"mock:///{uuid.uuid4().hex}")


def write_result(output_directory, files, overwrite=False):
    with open_staged_directory(output_directory, overwrite, resume_type="run") as staging_directory:
        for name, text in files.items():
            write_text(staging_directory / name, text)


def test_parse_location_preserves_query_and_special_characters(tmp_path):
    location = parse_location("s3://bucket/a b#1/?region=eu-west-1") / "c%20.csv"
    assert str(location) == "s3://bucket/a b#1/c%20.csv?region=eu-west-1"
    assert to_ray_storage_path(location) == "s3://bucket/a%20b%231/c%2520.csv?region=eu-west-1"
    assert (location.suffix, parse_location(str(location))) == (".csv", location)
    assert parse_location((tmp_path / "a b").as_uri()) == tmp_path / "a b"


@pytest.mark.parametrize(
    "uri",
    ["s3://KEY:hunter2@bucket/a", "s3://KEY:12/ter2@bucket/a", "abfs://a@b.net/c?sv=1&sig=hunter2"],
)
def test_uri_credentials_are_rejected_and_omitted_from_error(uri):
    for call in (
        lambda: parse_location(uri),
        lambda: load_settings({"data.train": uri}),
        lambda: split_paths_and_overrides([f"data.trian={uri}"]),
    ):
        with pytest.raises(UserError, match="password or a key") as error_info:
            call()
        assert "ter2" not in str(error_info.value)


@pytest.mark.parametrize("uri", ["hdfs://me@host:9000/a@b", "hdfs://host:9000/a@b", "s3://a/key=1"])
def test_parse_location_accepts_ports_users_and_partitions(uri):
    assert str(parse_location(uri)) == uri


@pytest.mark.parametrize("pattern", ["", "*.csv", "**/*.csv", "dt=*", "*/[ab].csv", "c[1].csv"])
def test_find_files_matches_same_files_for_uri_and_local_path(remote_directory, tmp_path, pattern):
    for name in (
        "a.csv",
        "c[1].csv",
        "_x.csv",
        ".y.csv",
        "dt=1/a.csv",
        "dt=2/b.csv",
        "dt=2/_z.csv",
    ):
        for directory in (remote_directory, tmp_path):
            write_text(directory / name, "text\nsome")
    remote_files, local_files = (
        [str(file).removeprefix(str(directory)) for file in find_data_files(directory / pattern)]
        for directory in (remote_directory, tmp_path)
    )
    assert remote_files == local_files != []
    assert derive_corpus_names([remote_directory / "dt=1/a.csv", remote_directory / "dt=2"]) == [
        "a",
        "dt=2",
    ]


def test_inspect_reads_remote_and_local_tables_identically(remote_directory, tmp_path):
    table = pa.table({"text": ["Très bon,\r\nvraiment", "Bad"] * 3000, "label": ["a", "b"] * 3000})
    remote_directory.mkdir()
    for suffix in (".csv", ".jsonl", ".parquet"):
        for directory in (remote_directory, tmp_path):
            write_tables([table], directory / f"data{suffix}", suffix)
        assert raysuite.inspect(remote_directory / f"data{suffix}") == raysuite.inspect(
            tmp_path / f"data{suffix}"
        )


def test_remote_overwrite_replaces_only_listed_files_and_drops_checkpoints(remote_directory):
    write_result(
        output_directory := remote_directory / "out",
        {"config.yaml": "1", "checkpoints/state.json": "x"},
    )
    assert list_relative_files(remote_directory) == {"out/config.yaml", "out/_raysuite.json"}
    with pytest.raises(UserError, match="--overwrite"):
        write_result(output_directory, {"metrics.json": "2"})
    write_result(output_directory, {"metrics.json": "2"}, overwrite=True)
    assert list_relative_files(output_directory) == {"metrics.json", "_raysuite.json"}
    write_text(output_directory / "notes", "mine")
    with pytest.raises(UserError, match="also holds notes"):
        write_result(output_directory, {}, overwrite=True)


def test_partially_uploaded_output_is_rejected_until_resumed(remote_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        copy_file = staging.copy_file
        patch.setattr(staging, "copy_file", lambda *paths: (copy_file(*paths), 1 / 0))
        write_result(
            remote_directory / "out",
            {"model/raysuite.json": "{}", "report.html": "", "checkpoints/state.json": ""},
        )
    with pytest.raises(UserError, match="has not finished"):
        raysuite.explain(remote_directory / "out", "text")
    assert (remote_directory / "out.partial/checkpoints/state.json").exists()
    write_result(remote_directory / "out", {})
    assert list_relative_files(remote_directory / "out") == {
        "model/raysuite.json",
        "report.html",
        "_raysuite.json",
    }


def test_remote_staging_preserves_user_files(remote_directory):
    write_result(remote_directory / "out", {"report.html": "", "notes.txt": "mine"})
    assert list_relative_files(remote_directory / "out") == {"report.html", "_raysuite.json"}
    write_result(remote_directory / "out", {"metrics.json": ""}, overwrite=True)
    assert (remote_directory / "out.partial/notes.txt").read_text() == "mine"


def test_remote_lock_rejects_active_lease_and_acquires_stale_lease(remote_directory):
    with (
        open_staged_directory(remote_directory / "out", False),
        pytest.raises(UserError, match="right now"),
    ):
        write_result(remote_directory / "out", {})
    write_text(remote_directory / "next.partial" / LOCK_FILENAME, "a dead command's")
    write_result(remote_directory / "next", {"report.html": ""})
    assert (remote_directory / "next/report.html").exists()


def test_remote_lock_raises_when_lease_is_lost(remote_directory):
    with (
        pytest.raises(raysuite.JobError, match="has taken"),
        lock_directory(remote_directory),
    ):
        for _ in range(200):
            write_text(remote_directory / LOCK_FILENAME, "another's")
            time.sleep(0.02)


def test_download_to_cache_downloads_once_per_version(remote_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_text(remote_directory / "weights", "first")
    threads = [
        threading.Thread(target=download_to_cache, args=[remote_directory]) for _ in range(4)
    ]
    for thread_method in (threading.Thread.start, threading.Thread.join):
        list(map(thread_method, threads))
    assert list(list_file_stats(tmp_path / "raysuite/copies")) == [
        f"{download_to_cache(remote_directory).name}/weights"
    ]
    write_text(remote_directory / "weights", "second")
    assert (download_to_cache(remote_directory) / "weights").read_text() == "second"
