"""Windows and batches read only the requested rows, from any layout of blocks."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from raysuite.config.schema import TrainSettings
from raysuite.data.schema import TokenizedDocument
from raysuite.training.data_loader import (
    InMemoryRowStream,
    append_size_column,
    iter_epoch_batches,
    iter_windows,
)
from raysuite.training.row_view import RowView
from raysuite.training.rows import build_token_table


def create_token_table(row_count, max_length=9):
    """Return rows whose token ids are their index. Some have roles, and some have opinions."""
    documents, opinions = [], []
    for row_index in range(row_count):
        word_index = np.arange(1 + row_index * 7 % max_length)
        roles = word_index % 3 if row_index % 2 else None
        documents.append(TokenizedDocument(np.full(len(word_index), row_index), word_index, roles))
        opinions.append(None if row_index % 3 else word_index[-1:])
    examples = pa.table({"row": range(row_count), "label": ["a", "b"] * (row_count // 2)})
    table = build_token_table(examples, documents, opinions, ["a", "b"])
    return append_size_column(table, examples, corpus_character_count=0)


def create_block_stream(table, block_row_count):
    starts = range(0, len(table), block_row_count)
    blocks = [pa.table({}), *(table.slice(start, block_row_count) for start in starts)]
    return SimpleNamespace(iter_batches=lambda **_: iter(blocks))


def test_take_equals_arrow_take_on_sliced_chunks():
    table = create_token_table(40)
    chunked_table = pa.concat_tables([table[3:10], table[:0], table[10:11], table[11:]])
    view, indices = RowView.from_table(chunked_table), np.array([36, 0, 7, 8, 6, 7, 21])
    rows, expected = view.take(indices), chunked_table.take(indices).to_pydict()

    assert (rows.row_indices.tolist(), rows.labels.tolist()) == (expected["row"], expected["label"])
    assert [word_indices.tolist() for word_indices in rows.opinions] == expected["opinions"]
    for name in ("ids", "word_index", "roles", "tags"):
        arrays = [getattr(document, name) for document in rows.documents]
        assert [None if array is None else array.tolist() for array in arrays] == expected[name]
    assert view.lengths[indices].tolist() == rows.lengths.tolist()
    assert view.is_annotated[indices].tolist() == rows.is_annotated.tolist()


@pytest.mark.parametrize("block_row_count", [1, 7, 16, 40])
def test_windows_are_independent_of_block_size(block_row_count):
    windows = iter_windows(create_block_stream(create_token_table(40), block_row_count), 16)
    actual = [window.read_all().row_indices.tolist() for window in windows]
    assert actual == [list(range(0, 16)), list(range(16, 32)), list(range(32, 40))]


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_epoch_copies_no_tokens(is_in_memory):
    table, settings = create_token_table(600, 500), TrainSettings(batch_size=20, shuffle_rows=200)
    stream = (
        InMemoryRowStream(pa.concat_tables([table[:250], table[250:]]), settings)
        if is_in_memory
        else create_block_stream(table, 70)
    )
    all_ids, row_indices = table["ids"].chunk(0).values.to_numpy(), []
    for batch in iter_epoch_batches(stream, settings, epoch=0):
        rows = batch.read_all()
        assert all(np.shares_memory(document.ids, all_ids) for document in rows.documents)
        row_indices += [document.ids[0] for document in rows.documents]
    assert sorted(row_indices) == list(range(600)) != row_indices
