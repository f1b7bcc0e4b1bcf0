"""Random access to the rows of an Arrow table, without copying the table.

A worker plans a global batch from a few integers per row, and reads only its own rows' tokens.
Arrow's `take` is not used for that, because it first concatenates all chunks of a table.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.schema import TokenizedDocument
from raysuite.training.rows import TOKEN_COLUMNS, RowTokenizer, TokenizedRows


class _ListReader:
    """Returns the entries of an Arrow list array as NumPy views of its buffer."""

    def __init__(self, lists: pa.LargeListArray) -> None:
        self._offsets, self._values = lists.offsets.to_numpy(), lists.values.to_numpy()
        self._is_null = lists.is_null().to_numpy(zero_copy_only=False)

    def __getitem__(self, index: int) -> Any:
        """Return the list at `index` as an array, or None if it is null."""
        if self._is_null[index]:
            return None
        return self._values[self._offsets[index] : self._offsets[index + 1]]


class IndexedTable:
    """A table from `build_token_table`, or of raw examples, that is indexed on first use."""

    def __init__(self, table: pa.Table) -> None:
        self.table, self._chunks = table, table.to_batches()
        self._chunk_starts = np.cumsum([0, *map(len, self._chunks)])
        self._readers_by_chunk: dict[int, list[_ListReader]] = {}

    @property
    def is_tokenized(self) -> bool:
        return "text" not in self.table.column_names

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each row's value of the `size` column, or the character count of a raw example."""
        table = self.table
        return (table["size"] if self.is_tokenized else pc.utf8_length(table["text"])).to_numpy()

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each row's token count."""
        return pc.list_value_length(self.table["ids"]).to_numpy()

    @cached_property
    def is_annotated(self) -> np.ndarray:
        """A mask of the rows that have opinion words."""
        return pc.list_value_length(self.table["opinions"]).to_numpy() > 0

    @cached_property
    def contiguous_table(self) -> pa.Table:
        """A copy of the table in one chunk."""
        return self.table.combine_chunks()

    def read_rows(self, indices: np.ndarray) -> TokenizedRows:
        """Return the tokenized rows at `indices`. Their arrays share the table's memory."""
        chunk_indices = np.searchsorted(self._chunk_starts, indices, side="right") - 1
        offsets = indices - self._chunk_starts[chunk_indices]
        documents, opinions = [], []
        for chunk_index, offset in zip(chunk_indices.tolist(), offsets.tolist(), strict=True):
            *arrays, word_indices = (reader[offset] for reader in self._get_readers(chunk_index))
            documents.append(TokenizedDocument(*arrays))
            opinions.append(word_indices)
        row_indices, labels = self._row_indices_and_labels
        return TokenizedRows(row_indices[indices], labels[indices], documents, opinions)

    @cached_property
    def _row_indices_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        return self.table["row"].to_numpy(), self.table["label"].to_numpy()

    def _get_readers(self, chunk_index: int) -> list[_ListReader]:
        """Return a chunk's reader for each token column, and then for `opinions`."""
        if chunk_index not in self._readers_by_chunk:
            chunk = self._chunks[chunk_index]
            self._readers_by_chunk[chunk_index] = [
                _ListReader(chunk[name]) for name in (*TOKEN_COLUMNS, "opinions")
            ]
        return self._readers_by_chunk[chunk_index]


@dataclass(frozen=True)
class RowView:
    """The rows of `source` at `indices`. Only `take` and `to_table` read their content."""

    source: IndexedTable
    indices: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table) -> "RowView":
        """Return a view of all rows of `table`, in order."""
        return cls(IndexedTable(table), np.arange(len(table)))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def lengths(self) -> np.ndarray:
        """Return each row's token count."""
        return self.source.lengths[self.indices]

    @property
    def is_annotated(self) -> np.ndarray:
        """Return a mask of the rows that have opinion words."""
        return self.source.is_annotated[self.indices]

    def take(self, indices: np.ndarray) -> TokenizedRows:
        """Read the tokenized rows at `indices` of this view."""
        return self.source.read_rows(self.indices[indices])

    def read_all(self) -> TokenizedRows:
        """Read all tokenized rows of this view."""
        return self.source.read_rows(self.indices)

    def to_table(self) -> pa.Table:
        """Return a copy of the rows. The first call for a `source` copies all of that table."""
        return self.source.contiguous_table.take(self.indices)

    def ensure_tokenized(self, row_tokenizer: RowTokenizer) -> "RowView":
        """Return this view, or a view of its tokenized rows if it has raw examples."""
        if self.source.is_tokenized:
            return self
        return RowView.from_table(row_tokenizer.tokenize_examples(self.to_table()))
