"""Reader for Parquet files, with limits on the decompressed size."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.readers.text_io import MAX_BATCH_ROWS, check_compression_ratio
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_MAX_BATCH_BYTES = 2**28


class RowGroupSize(NamedTuple):
    """The size of a row group: of all columns when compressed, and of the used ones decoded."""

    group_index: int
    row_count: int
    compressed_bytes: int
    decoded_bytes: int  # without the repetitions of dictionary values


@dataclass(frozen=True)
class ParquetFile:
    """A Parquet file or some of its row groups, and its column name for each role."""

    path: Location
    columns: dict[str, str]
    row_group_count: int  # of the whole file
    row_groups: range | None = None  # None for all
    batch_size: int = 0  # 0 until `with_safe_batch_size`
    format = "Parquet"

    @classmethod
    def open(cls, path: Location, request: ColumnRequest) -> "ParquetFile":
        """Read the schema of `path`, and return a reader for the columns that `request` matches."""
        with _open_parquet(path) as file:
            schema, row_group_count = file.schema_arrow, file.num_row_groups
        list_columns = [
            schema_field.name
            for schema_field in schema
            if isinstance(schema_field.type, _LIST_TYPES)
        ]
        return cls(path, request.resolve(schema.names, path, list_columns), row_group_count)

    def list_row_group_sizes(self) -> list[RowGroupSize]:
        with _open_parquet(self.path) as file:
            return self._measure_row_groups(file)

    def with_safe_batch_size(self) -> "ParquetFile":
        """Return a copy with a `batch_size` that fits in memory, rejecting decompression bombs."""
        with _open_parquet(self.path) as file:
            sizes = self._measure_row_groups(file)
            chunks = {
                size.group_index: _list_column_chunks(file, size.group_index) for size in sizes
            }
        check_compression_ratio(
            self.path,
            sum(size.compressed_bytes for size in sizes),
            sum(size.decoded_bytes for size in sizes),
        )
        value_size = _get_max_dictionary_value_size(self.path, chunks, [*self.columns.values()])
        return replace(self, batch_size=min(max(_MAX_BATCH_BYTES // value_size, 1), MAX_BATCH_ROWS))

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of rows as an array for each role, rejecting decompression bombs."""
        batch_size = self.batch_size or self.with_safe_batch_size().batch_size
        names, uncompressed_size = list(set(self.columns.values())), 0
        with _open_parquet(self.path) as file:
            sizes = self._measure_row_groups(file)
            compressed_size = sum(size.compressed_bytes for size in sizes)
            for batch in file.iter_batches(batch_size, self.row_groups, names):
                columns = {
                    role: _normalize_column(batch[name]) for role, name in self.columns.items()
                }
                uncompressed_size += sum(column.nbytes for column in columns.values())
                check_compression_ratio(self.path, compressed_size, uncompressed_size)
                yield columns

    def _measure_row_groups(self, file: pq.ParquetFile) -> list[RowGroupSize]:
        """Return the sizes of the selected row groups, from the footer of the open `file`."""
        sizes = []
        for index in self.row_groups or range(file.num_row_groups):
            chunks = _list_column_chunks(file, index)
            compressed_bytes = sum(chunk.total_compressed_size for chunk in chunks)
            decoded_bytes = sum(
                chunk.total_uncompressed_size
                for chunk in chunks
                if chunk.path_in_schema.split(".")[0] in self.columns.values()
            )
            row_count = file.metadata.row_group(index).num_rows
            sizes.append(RowGroupSize(index, row_count, compressed_bytes, decoded_bytes))
        return sizes


def _list_column_chunks(file: pq.ParquetFile, group_index: int) -> list[Any]:
    row_group = file.metadata.row_group(group_index)
    return [row_group.column(index) for index in range(row_group.num_columns)]


def _get_max_dictionary_value_size(
    path: Location, chunks: dict[int, list[Any]], names: list[str]
) -> int:
    """Return the size in bytes of the longest dictionary-encoded string in the columns `names`.

    Any row can repeat that string at the cost of one bit, so it limits the safe batch size.
    """
    leaf_paths = {
        chunk.path_in_schema for group_chunks in chunks.values() for chunk in group_chunks
    }
    max_size, leaf_names = 1, list(leaf_paths & set(names))
    with _open_parquet(
        path, read_dictionary=leaf_names, buffer_size=2**16, pre_buffer=False
    ) as file:
        for group_index, group_chunks in chunks.items():
            dictionary_columns = [
                chunk.path_in_schema
                for chunk in group_chunks
                if chunk.path_in_schema in names
                and chunk.has_dictionary_page
                and chunk.physical_type == "BYTE_ARRAY"
            ]
            for first_batch in islice(
                file.iter_batches(1, [group_index], dictionary_columns), bool(dictionary_columns)
            ):
                for column in filter(
                    lambda array: pa.types.is_dictionary(array.type), first_batch.columns
                ):
                    max_size = max(
                        max_size, pc.max(pc.binary_length(column.dictionary)).as_py() or 0
                    )
    return max_size


@contextmanager
def _open_parquet(path: Location, **options: Any) -> Iterator[pq.ParquetFile]:
    """Open `path` as Parquet, converting Arrow and I/O errors to `UserError`."""
    try:
        with path.open("rb") as source, pq.ParquetFile(source, **options) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def _normalize_column(column: pa.Array) -> pa.Array:
    """Decode a dictionary column, and cast string views and large strings to `pa.string()`."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # Arrow cannot filter the string views that Polars writes.
    is_text = pa.types.is_string_view(column.type) or pa.types.is_large_string(column.type)
    return column.cast(pa.string()) if is_text else column
