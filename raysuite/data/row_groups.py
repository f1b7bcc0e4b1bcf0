"""Row groups: the units of examples that any process can read without parsing the input again.

A row group is in memory, in a converted Parquet shard, or in the user's own Parquet file.
"""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysuite.data.checksums import compute_table_checksum
from raysuite.data.examples import read_examples
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.readers.parquet import ParquetFile
from raysuite.data.workspace import ShardDirectory
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location, is_transient_error
from raysuite.storage.fingerprints import create_input_changed_error

# A task decodes whole row groups, so they are smaller than its block. It also parses the footer,
# which grows with the shard.
_ROW_GROUP_BYTES = 2**19
_SHARD_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class MemorySource:
    """A single row group in memory, which is pickled with its rows."""

    table: pa.Table

    def read_row_groups(self, row_groups: Iterable["RowGroup"]) -> Iterator[pa.Table]:
        return (self.table for _ in row_groups)


@dataclass(frozen=True, eq=False)
class ShardSource:
    """A Parquet file of unindexed examples that `ShardWriter` wrote."""

    path: Location
    is_shared: bool

    def read_row_groups(self, row_groups: Iterable["RowGroup"]) -> Iterator[pa.Table]:
        with self.path.open("rb") as stream, pq.ParquetFile(stream) as file:
            for row_group in row_groups:
                yield file.read_row_group(row_group.index, use_threads=False)


@dataclass(frozen=True, eq=False)
class InputSource:
    """A user's Parquet file, which is read in place and may change at any time."""

    file: ParquetFile
    request: ColumnRequest

    def read_row_groups(self, row_groups: Iterable["RowGroup"]) -> Iterator[pa.Table]:
        """Yield each row group only after it has matched its checksum from the first read.

        The size and the modification time of a file would miss a rewrite that preserves them.
        """
        for row_group in row_groups:
            file = replace(self.file, row_groups=range(row_group.index, row_group.index + 1))
            try:
                table = pa.concat_tables(read_examples(file, self.request))
            except (UserError, KeyError, IndexError, pa.ArrowInvalid) as error:
                if is_transient_error(error):
                    raise
                raise create_input_changed_error(str(file.path), error) from None
            if compute_table_checksum(table) != row_group.checksum:
                raise create_input_changed_error(str(file.path))
            yield table


@dataclass(frozen=True, slots=True, eq=False)
class RowGroup:
    """The location and the size of at least one consecutive example from `read_examples`."""

    source: MemorySource | ShardSource | InputSource
    index: int  # within `source`
    row_count: int
    byte_count: int  # when decoded
    checksum: int | None = None  # only for an `InputSource`

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the rows themselves if they are in a shard that workers cannot read."""
        source = self.source
        if isinstance(source, ShardSource) and not source.is_shared:
            source = MemorySource(*source.read_row_groups([self]))
        return RowGroup, (source, self.index, self.row_count, self.byte_count, self.checksum)


def read_row_groups(row_groups: Iterable[RowGroup]) -> Iterator[pa.Table]:
    """Yield one table of unindexed examples for each of `row_groups`."""
    for source, source_row_groups in groupby(row_groups, lambda row_group: row_group.source):
        yield from source.read_row_groups(source_row_groups)


class ShardWriter:
    """Collects tables of any size into row groups, in `directory` or, if it is None, in memory."""

    def __init__(self, directory: ShardDirectory | None) -> None:
        self._directory = directory
        self._row_groups: list[RowGroup] = []
        self._tables: list[pa.Table] = []
        self._byte_count = 0

    def add_table(self, table: pa.Table) -> None:
        """Append `table`. A shard ends when it is full, or when the types of the columns change."""
        if self._byte_count >= _SHARD_BYTES or (
            self._tables and table.schema != self._tables[0].schema
        ):
            self._flush()
        self._tables.append(table)
        self._byte_count += table.get_total_buffer_size()

    def add_row_group(self, row_group: RowGroup) -> None:
        """Append a row group that is stored elsewhere."""
        self._flush()
        self._row_groups.append(row_group)

    def finish(self) -> list[RowGroup]:
        """Store the remaining rows, and return all row groups in order."""
        self._flush()
        return self._row_groups

    def _flush(self) -> None:
        """Store the collected tables as row groups with equal row counts."""
        if not self._tables:
            return
        table = pa.concat_tables(self._tables).combine_chunks()
        self._tables, self._byte_count = [], 0
        row_count = max(len(table) * _ROW_GROUP_BYTES // max(table.nbytes, 1), 1)
        shard = self._directory and _write_shard(table, row_count, self._directory)
        for index, start in enumerate(range(0, len(table), row_count)):
            rows = table.slice(start, row_count)
            # Copy the rows, because pickling a slice would include the entire parent table.
            source = shard or MemorySource(rows.take(np.arange(len(rows))))
            self._row_groups.append(RowGroup(source, index, len(rows), rows.nbytes))


def _write_shard(table: pa.Table, row_group_size: int, directory: ShardDirectory) -> ShardSource:
    """Write `table` under a random name, so that a repeated task never replaces a shard.

    No reader learns the name of an incomplete shard, so the write need not be atomic.
    `write_atomically` would also recreate, without its private mode, a removed directory.
    """
    path, buffer = directory.path / f"{uuid.uuid4().hex}.parquet", pa.BufferOutputStream()
    pq.write_table(
        table, buffer, row_group_size, use_dictionary=["label", "reason"], write_statistics=False
    )
    with path.open("wb") as stream:
        stream.write(buffer.getvalue())
    return ShardSource(path, directory.is_shared)
