"""Reading and writing streams of Arrow tables."""

import csv
import json
import math
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysuite.storage.filesystem import Location, list_children

TABLE_SUFFIXES = (".parquet", ".csv", ".jsonl")
_ROW_GROUP_SIZE = 65_536
_PART_NAME_PATTERN = re.compile(r"part-\d+\.parquet")
# A spreadsheet may skip whitespace, control and zero-width characters before a formula, and may
# read the full-width forms of = + - @ as those.
_FORMULA_START_PATTERN = re.compile(
    r"[\t\r]|[\s\x00-\x1f\u200b-\u200f\u2060\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]"
)


def write_tables(tables: Iterable[pa.Table], path: Location, suffix: str = ".parquet") -> None:
    """Write one or more tables of the same schema to one file, in the format of `suffix`."""
    {".parquet": _write_parquet, ".csv": _write_csv, ".jsonl": _write_jsonl}[suffix](tables, path)


def write_versioned_parquet(
    tables: Iterable[pa.Table], path: Location, format_version: int
) -> None:
    """Write `tables` to one Parquet file with `format_version` in its schema metadata."""
    metadata = {"raysuite_format_version": str(format_version)}
    write_tables((table.replace_schema_metadata(metadata) for table in tables), path)


def read_parquet_table(path: Location, row_filter: pc.Expression | None = None) -> pa.Table:
    """Read the rows that satisfy `row_filter` from a Parquet file, or a directory of them."""
    paths = list_table_files(path)
    return pa.concat_tables(_read_parquet_file(file, row_filter, len(paths) > 1) for file in paths)


def list_table_files(path: Location) -> list[Location]:
    """Return the Parquet files of the table at `path`, in order."""
    parts = [child for child in list_children(path) if _PART_NAME_PATTERN.fullmatch(child.name)]
    return parts or [path]


def _read_parquet_file(path: Location, row_filter: pc.Expression | None, is_part: bool) -> pa.Table:
    """Read one row group at a time, and skip those whose statistics exclude `row_filter`."""
    with path.open("rb") as source, pq.ParquetFile(source, pre_buffer=False) as file:
        indices: Iterable[int] = range(file.num_row_groups)
        if row_filter is not None and (is_part or file.num_row_groups > 1):
            from pyarrow.dataset import ParquetFileFormat  # This import is slow.

            fragment = ParquetFileFormat().make_fragment(source).subset(row_filter)
            indices = [row_group.id for row_group in fragment.row_groups]
        row_groups = (file.read_row_group(index, use_threads=False) for index in indices)
        if row_filter is not None:
            # An empty result of `filter` can be a slice that keeps its whole row group in memory.
            row_groups = (rows for group in row_groups if len(rows := group.filter(row_filter)))
        return pa.concat_tables(list(row_groups) or [file.schema_arrow.empty_table()])


def rebatch_tables(
    tables: Iterable[pa.Table], min_row_count: int = _ROW_GROUP_SIZE
) -> Iterable[pa.Table]:
    """Concatenate consecutive tables so that all but the last have `min_row_count` or more rows."""
    pending_tables: list[pa.Table] = []
    for table in tables:
        pending_tables.append(table)
        if sum(map(len, pending_tables)) >= min_row_count:
            yield pa.concat_tables(pending_tables)
            pending_tables = []
    if pending_tables:
        yield pa.concat_tables(pending_tables)


def _write_parquet(tables: Iterable[pa.Table], path: Location) -> None:
    row_groups = iter(rebatch_tables(tables))
    first_group = next(row_groups)
    with path.open("wb") as file, pq.ParquetWriter(file, first_group.schema) as writer:
        for group in chain([first_group], row_groups):
            writer.write_table(group, 2 * _ROW_GROUP_SIZE)


def _write_jsonl(tables: Iterable[pa.Table], path: Location) -> None:
    """Write one JSON object per row, with null for NaN and infinite column values."""
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            for row in table.to_pylist():
                row = {
                    name: None if _is_not_finite(value) else value for name, value in row.items()
                }
                file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


def _write_csv(tables: Iterable[pa.Table], path: Location) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for index, table in enumerate(tables):
            if index == 0:
                writer.writerow(map(_format_csv_cell, table.column_names))
            writer.writerows(map(_format_csv_cell, row.values()) for row in table.to_pylist())


def _format_csv_cell(value: Any) -> Any:
    """Return `value` for a CSV cell, with containers as JSON and spreadsheet formulas escaped."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    # A spreadsheet would run such a text as a formula. Labels such as "-1" and "+" are harmless,
    # and must keep their spelling.
    if isinstance(value, str) and _FORMULA_START_PATTERN.match(value):
        return value if re.fullmatch(r" *[+-][\d.]*", value) else f"'{value}"
    return value


def _is_not_finite(value: Any) -> bool:
    """Return whether `value` is a float that is NaN or infinite."""
    return isinstance(value, float) and not math.isfinite(value)
