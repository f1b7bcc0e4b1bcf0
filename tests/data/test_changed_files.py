"""Detection of a data file that changes between two reads of one command."""

import os
import pickle

import pyarrow as pa
import pytest

from raysuite import UserError
from raysuite.config.schema import DataSettings
from raysuite.data import ingestion, splits
from raysuite.data.corpus import open_corpus
from raysuite.data.examples import read_examples
from raysuite.data.readers.columns import ColumnRequest
from raysuite.storage.tables import write_tables

ROWS = [{"text": f"text {index}", "label": "ab"[index % 2], "author": "x"} for index in range(6)]
CHANGES = {
    "reversed": ROWS[::-1],
    "text": [*ROWS[:5], ROWS[5] | {"text": "text 9"}],
    "label": [*ROWS[:5], ROWS[5] | {"label": "a"}],
    "kept_column": [*ROWS[:5], ROWS[5] | {"author": "y"}],
    "appended_batch": ROWS + ROWS[:2],
    "removed_batch": ROWS[:4],
}
MESSAGE = "changed while this command was using it"


def write_rows(path, rows):
    write_tables([pa.Table.from_pylist(rows)], path, path.suffix)
    os.utime(path, ns=(0, 0))
    return path


def read_rows(source):
    return pa.concat_tables(source.iter_examples()).to_pylist()


def open_data(path):
    return open_corpus("data", path, ColumnRequest(DataSettings(keep=["author"]), "required"))


@pytest.mark.parametrize("rows", CHANGES.values(), ids=CHANGES)
def test_slice_raises_before_yielding_changed_parquet_rows(tmp_path, rows):
    path = write_rows(tmp_path / "data.parquet", ROWS)
    corpus_slice = pickle.loads(pickle.dumps(open_data(path).select_range(0, len(ROWS))))
    expected, actual = read_rows(corpus_slice), []
    write_rows(path, rows)
    with pytest.raises(UserError, match=f"{path.name} {MESSAGE}"):
        for table in corpus_slice.iter_examples():
            actual += table.to_pylist()
    assert actual == expected[: len(actual)]

    write_rows(path, ROWS)
    assert read_rows(corpus_slice) == expected


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("rows", CHANGES.values(), ids=CHANGES)
def test_converted_corpus_keeps_its_rows_when_the_file_changes(tmp_path, suffix, rows):
    corpus = open_data(path := write_rows(tmp_path / f"data{suffix}", ROWS))
    expected = read_rows(corpus)
    assert [row["text"] for row in expected] == [row["text"] for row in ROWS]
    write_rows(path, rows)
    assert read_rows(corpus) == expected
    path.unlink()
    assert read_rows(corpus) == expected


def test_open_corpus_raises_when_a_file_changes_while_it_is_parsed(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "data.csv", ROWS)

    def append_and_read(*args):
        write_rows(path, ROWS * 2)
        return read_examples(*args)

    monkeypatch.setattr(ingestion, "read_examples", append_and_read)
    with pytest.raises(UserError, match=f"{path.name} {MESSAGE}"):
        open_data(path)


def test_open_splits_raises_when_a_file_changes_before_its_groups_are_read(tmp_path, monkeypatch):
    path, changed_rows = tmp_path / "data.csv", [ROWS[::-1], ROWS]

    def rewrite_and_open(*args):
        write_rows(path, changed_rows.pop())
        return open_corpus(*args)

    monkeypatch.setattr(splits, "open_corpus", rewrite_and_open)
    with pytest.raises(UserError, match=f"{path.name} {MESSAGE}"):
        splits.open_splits(DataSettings(train=str(path), group="author"), needs_test=False)


def test_corpus_reports_missing_column_and_deleted_file_as_changes(tmp_path):
    corpus = open_data(path := write_rows(tmp_path / "data.parquet", ROWS))
    write_rows(path, [{"other": "value"}])
    with pytest.raises(UserError, match=MESSAGE):
        list(corpus.iter_examples())
    path.unlink()
    with pytest.raises(UserError, match=f"{MESSAGE}.*No such file"):
        list(corpus.iter_examples())
