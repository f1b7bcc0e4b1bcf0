"""Conversion of inputs to row groups, and random access to their rows."""

import gc
import pickle
import stat
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysuite import UserError
from raysuite.config.schema import DataSettings
from raysuite.data import corpus as corpus_module
from raysuite.data import ingestion, row_groups
from raysuite.data.checksums import RunningChecksum
from raysuite.data.corpus import open_corpus
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.readers.delimited import DelimitedFile
from raysuite.data.row_groups import InputSource, ShardSource
from raysuite.data.splits import open_splits
from raysuite.storage.tables import write_tables

ROW_COUNT = 9000
TABLE = pa.table(
    {
        "text": [f"text number {index}" if index % 100 else "" for index in range(ROW_COUNT)],
        "label": ["ab"[index % 2] for index in range(ROW_COUNT)],
        "author": [f"author {index % 7}" for index in range(ROW_COUNT)],
    }
)
REQUEST = ColumnRequest(DataSettings(keep=["author"]), "required")
SUFFIXES = [".csv", ".jsonl", ".parquet"]


@pytest.fixture
def small_limits(monkeypatch):
    """Make `TABLE` span several tasks, shards and row groups."""
    monkeypatch.setattr(ingestion, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(ingestion, "_TASK_BYTES", 30_000)
    monkeypatch.setattr(ingestion, "_MIN_IN_PLACE_MEAN_GROUP_BYTES", 10_000)
    monkeypatch.setattr(corpus_module, "_TASK_BYTES", 100_000)
    monkeypatch.setattr(row_groups, "_ROW_GROUP_BYTES", 50_000)
    monkeypatch.setattr(row_groups, "_SHARD_BYTES", 100_000)


def write_data(path, table=TABLE, row_group_size=700):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size)
    else:
        write_tables([table], path, path.suffix)
    return path


def read_column(source, name="row"):
    return [value for table in source.iter_examples() for value in table[name].to_pylist()]


def get_source_types(corpus):
    return {type(row_group.source) for row_group in corpus.row_groups}


@given(st.lists(st.binary(max_size=300), max_size=4))
def test_running_checksum_of_parts_equals_crc_of_whole(parts):
    total = RunningChecksum()
    for part in parts:
        (checksum := RunningChecksum()).add_bytes(part)
        total.extend(checksum)
    assert total.value == zlib.crc32(b"".join(parts))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_fingerprints_of_many_tasks_equal_stored_values(tmp_path, small_limits, suffix):
    """Resume manifests hold these values, which a single sequential read has computed."""
    corpus = open_corpus("data", write_data(tmp_path / f"data{suffix}"), REQUEST)
    split = corpus.select_rows("dev", np.arange(ROW_COUNT) % 3 == 0)
    assert len(corpus.list_slices()) > 1
    assert read_column(corpus, "keep:author") == TABLE["author"].to_pylist()
    assert (corpus.stats.row_count, corpus.stats.skip_counts) == (8910, {"empty text": 90})
    assert [
        (part.stats.fingerprint, part.stats.layout_fingerprint) for part in (corpus, split)
    ] == [(3167186719, 1381973175), (246388483, 3896323918)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_slices_and_lookups_return_exactly_their_rows(tmp_path, small_limits, suffix):
    corpus = open_corpus("data", write_data(tmp_path / f"data{suffix}"), REQUEST)
    selected_rows = [*range(5, 800, 3), *range(8000, ROW_COUNT)]
    split = corpus.select_rows("dev", np.isin(np.arange(ROW_COUNT), selected_rows))
    for start, stop in [(0, 1), (699, 701), (750, 8001), (3000, 4000), (8990, 10**9), (9, 9)]:
        for source, rows in ((corpus, range(ROW_COUNT)), (split, selected_rows)):
            corpus_slice = pickle.loads(pickle.dumps(source.select_range(start, stop)))
            expected_rows = [row for row in rows if start <= row < stop]
            assert read_column(corpus_slice) == read_column(corpus_slice, "id") == expected_rows
            assert all(map(len, corpus_slice.iter_examples()))
    assert not split.select_range(3000, 4000).row_groups
    assert corpus.take_rows(np.array([8999, 1, 4096, 1]))["text"].to_pylist() == [
        f"text number {row}" for row in (1, 4096, 8999)
    ]
    assert split.take_rows(np.array([5, 6]))["row"].to_pylist() == [5]
    assert split.take_rows(np.array([6])) == next(split.iter_examples())[:0]
    assert split.find_usable_rows().tolist() == [row for row in selected_rows if row % 100]


def test_open_splits_parses_a_csv_file_once(tmp_path, monkeypatch):
    calls, iter_batches = [], DelimitedFile.iter_batches
    monkeypatch.setattr(
        DelimitedFile, "iter_batches", lambda file: calls.append(file) or iter_batches(file)
    )
    path = write_data(tmp_path / "data.csv", TABLE[:200])
    splits = open_splits(DataSettings(train=str(path)), needs_test=True)
    assert sorted(row for split in splits.values() for row in read_column(split)) == [*range(200)]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("row_group_size", "source_type"),
    [(10, ShardSource), (700, InputSource), (ROW_COUNT, ShardSource)],
)
def test_parquet_is_read_in_place_unless_row_groups_are_tiny_or_huge(
    tmp_path, small_limits, monkeypatch, row_group_size, source_type
):
    monkeypatch.setattr(ingestion, "_MAX_IN_PLACE_GROUP_BYTES", 50_000)
    monkeypatch.setattr(ingestion, "_TASK_BYTES", 10**9)
    path = write_data(tmp_path / "data.parquet", row_group_size=row_group_size)
    corpus = open_corpus("data", path, REQUEST)
    assert get_source_types(corpus) == {source_type}
    assert read_column(corpus, "text") == TABLE["text"].to_pylist()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_small_files_are_combined_into_one_row_group(tmp_path, suffix):
    for index in range(20):
        write_data(tmp_path / f"{index:02}{suffix}", TABLE.slice(2 * index, 2))
    corpus = open_corpus("data", tmp_path, REQUEST)
    assert (len(corpus.row_groups), len(corpus.list_paths())) == (1, 20)
    assert read_column(corpus, "text") == TABLE["text"].to_pylist()[:40]


def test_label_limit_counts_the_labels_of_all_tasks(tmp_path, small_limits):
    table = TABLE.set_column(1, "label", pa.array([f"label {row // 5}" for row in range(9000)]))
    for index in range(3):
        write_data(tmp_path / f"{index}.csv", table.slice(3000 * index, 3000))
    with pytest.raises(UserError, match=r"1\.csv: the column 'label' holds over 1,000"):
        open_corpus("data", tmp_path, REQUEST)
    corpus = open_corpus("data", tmp_path, ColumnRequest(DataSettings(), "optional"))
    assert (corpus.stats.total_row_count, corpus.stats.label_counts) == (ROW_COUNT, {})


def test_local_shards_are_private_and_removed_with_their_corpus(tmp_path, small_limits):
    corpus = open_corpus("data", write_data(tmp_path / "data.csv"), REQUEST)
    directory = corpus.row_groups[0].source.path.parent
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    serialized_slice = pickle.dumps(corpus.select_range(1, 3))
    del corpus
    gc.collect()
    assert not directory.exists()
    # A worker on another node cannot see the directory either.
    assert read_column(pickle.loads(serialized_slice), "text") == ["text number 1", "text number 2"]
