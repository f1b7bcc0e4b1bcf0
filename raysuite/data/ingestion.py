"""Ingestion: the single pass that parses and validates input files, and yields their row groups.

A task takes several small files, one large text file, or some row groups of a large Parquet file.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from raysuite.data.checksums import compute_table_checksum
from raysuite.data.examples import get_passthrough_schema, merge_schemas, read_examples
from raysuite.data.labels import MAX_LABELS, normalize_label
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.readers.detection import (
    DataFile,
    DataInput,
    list_data_inputs,
    list_file_paths,
    open_data_input,
    open_divisible_file,
    validate_header,
)
from raysuite.data.readers.parquet import ParquetFile, RowGroupSize
from raysuite.data.row_groups import InputSource, RowGroup, ShardWriter
from raysuite.data.workspace import ShardDirectory, Workspace, group_by_size
from raysuite.errors import UserError
from raysuite.storage.filesystem import FileStat, Location, PathLike, is_local, list_file_stats
from raysuite.storage.fingerprints import create_input_changed_error

# These are sizes of input files. Starting Ray takes longer than parsing `MAX_DRIVER_BYTES`.
MAX_IN_MEMORY_BYTES = 2 * 2**20
MAX_DRIVER_BYTES = 32 * 2**20
_TASK_BYTES = 16 * 2**20
_MAX_FILES_PER_TASK = 2000
_STAT_THREAD_COUNT = 16

# Parquet has no random access within a row group, and each read parses the whole footer. A file
# beyond these limits would cost each task many times its own rows, so it is converted too.
_MAX_IN_PLACE_GROUP_BYTES = 8 * 2**20
_MAX_IN_PLACE_GROUP_ROWS = 100_000
_MAX_IN_PLACE_GROUP_COUNT = 1000
_MIN_IN_PLACE_MEAN_GROUP_BYTES = 2**17


class IngestedFiles(NamedTuple):
    """The readers that had rows, and the row groups, reader batches and schema of those rows."""

    files: list[DataFile]
    row_groups: list[RowGroup]
    batch_row_counts: list[int]
    passthrough_schema: pa.Schema


@dataclass
class _FileSummary:
    """What a task found in one file, or in its part of a Parquet file."""

    file: DataFile
    batch_row_counts: list[int] = field(default_factory=list)
    label_keys: set[str] = field(default_factory=set)  # normalized, of the usable rows


@dataclass
class _TaskResult:
    summaries: list[_FileSummary] = field(default_factory=list)
    row_groups: list[RowGroup] = field(default_factory=list)
    passthrough_schemas: list[pa.Schema] = field(default_factory=list)


def ingest_files(location: PathLike, request: ColumnRequest, workspace: Workspace) -> IngestedFiles:
    """Parse the files at `location`, on the workers of `workspace` if they are large.

    Raise `UserError` if they are malformed, have no rows, or change meanwhile.
    """
    inputs = list_data_inputs(location, request)
    paths = [path for data_input in inputs for path in list_file_paths(data_input)]
    file_stats = _read_file_stats(paths)
    byte_count, directory = sum(stat.size for stat in file_stats.values()), None
    if byte_count > MAX_DRIVER_BYTES:
        validate_header(inputs[0], request)  # a wrong column name should not wait for Ray
        directory = workspace.start_workers(paths)
    task_runner = workspace if directory else Workspace()
    if byte_count > MAX_IN_MEMORY_BYTES:
        directory = directory or workspace.ensure_local_directory()
    results: list[_TaskResult] = []
    task_runner.run_tasks(
        partial(_run_task, request=request, directory=directory, is_single_file=len(paths) == 1),
        _plan_tasks(inputs, file_stats, request),
        results.append,
    )
    for path, stat in _read_file_stats(paths).items():
        if stat != file_stats[path]:
            raise create_input_changed_error(str(path))

    summaries = [summary for result in results for summary in result.summaries]
    if file := _find_file_over_label_limit(summaries):
        return ingest_files(location, drop_inferred_labels(request, file), workspace)
    if not (summaries := _merge_parquet_parts(summaries)):
        raise UserError(f"{location} has no rows.")
    require_single_task(files := [summary.file for summary in summaries])
    return IngestedFiles(
        files,
        [row_group for result in results for row_group in result.row_groups],
        [row_count for summary in summaries for row_count in summary.batch_row_counts],
        merge_schemas([schema for result in results for schema in result.passthrough_schemas]),
    )


def drop_inferred_labels(request: ColumnRequest, file: DataFile) -> ColumnRequest:
    """Return `request` without labels, after `file` has exceeded `MAX_LABELS`.

    Raise `UserError` if the labels are required, or if `data.label` names them.
    """
    if request.label_mode == "optional" and request.settings.label is None:
        return replace(request, label_mode="ignored")
    raise UserError(
        f"{file.path}: the column {file.columns['label']!r} holds over {MAX_LABELS:,} "
        "different labels, which is the limit. If the labels are in another column, "
        "pass data.label=NAME."
    )


def _read_file_stats(paths: list[Location]) -> dict[Location, FileStat]:
    """Return the size and modification time of each of `paths`, or zeros if it is unreadable."""

    def read_file_stat(path: Location) -> FileStat:
        with suppress(OSError, KeyError):  # the reader reports the cause
            if not is_local(path):
                return list_file_stats(path)[""]
            stat_result = path.stat()
            return FileStat(stat_result.st_size, stat_result.st_mtime_ns)
        return FileStat(0, 0)

    with ThreadPoolExecutor(_STAT_THREAD_COUNT) as executor:  # a URI needs one request per file
        stats = (map if is_local(paths[0]) else executor.map)(read_file_stat, paths)
        return dict(zip(paths, stats, strict=True))


def _plan_tasks(
    inputs: list[DataInput], file_stats: dict[Location, FileStat], request: ColumnRequest
) -> list[list[DataInput]]:
    """Divide large Parquet files by row groups, and return the consecutive inputs of each task."""
    min_file_bytes = _TASK_BYTES // _MAX_FILES_PER_TASK
    parts: list[tuple[DataInput, int]] = []
    for data_input in inputs:
        paths = list_file_paths(data_input)
        byte_count = sum(max(file_stats[path].size, min_file_bytes) for path in paths)
        if byte_count > _TASK_BYTES and (file := open_divisible_file(data_input, request)):
            for sizes in group_by_size(
                file.list_row_group_sizes(), lambda size: size.compressed_bytes, _TASK_BYTES
            ):
                part = replace(
                    file, row_groups=range(sizes[0].group_index, sizes[-1].group_index + 1)
                )
                parts.append((part, sum(size.compressed_bytes for size in sizes)))
        else:
            parts.append((data_input, byte_count))
    tasks = group_by_size(parts, lambda part: part[1], _TASK_BYTES)
    return [[data_input for data_input, _ in task] for task in tasks]


def _run_task(
    inputs: list[DataInput],
    request: ColumnRequest,
    directory: ShardDirectory | None,
    is_single_file: bool,
) -> _TaskResult:
    """Parse `inputs` into row groups, and stop early if they exceed the limit on labels."""
    writer, result, label_keys = ShardWriter(directory), _TaskResult(), set[str]()
    schemas: list[pa.Schema] = []

    def iter_summarized_batches(summary: _FileSummary) -> Iterator[pa.Table]:
        """Yield the batches of a file, and record them in `summary` and `result`."""
        for examples in read_examples(summary.file, request):
            summary.batch_row_counts.append(len(examples))
            labels = examples["label"].filter(examples["reason"].is_null()).unique().to_pylist()
            summary.label_keys.update(map(normalize_label, filter(None, labels)))
            label_keys.update(summary.label_keys)
            if len(label_keys) > MAX_LABELS:
                return
            if examples.schema not in schemas:
                schemas.append(examples.schema)
                result.passthrough_schemas.append(get_passthrough_schema(examples))
            yield examples

    for data_input in inputs:
        file = open_data_input(data_input, request)
        if isinstance(file, ParquetFile):
            file = file.with_safe_batch_size()
        result.summaries.append(summary := _FileSummary(file))
        batches = iter_summarized_batches(summary)
        if isinstance(file, ParquetFile) and _should_read_in_place(
            file, sizes := file.list_row_group_sizes(), is_single_file
        ):
            for row_group in _index_row_groups(InputSource(file, request), sizes, batches):
                writer.add_row_group(row_group)
        else:
            for examples in batches:
                writer.add_table(examples)
        if len(label_keys) > MAX_LABELS:
            return result
    result.row_groups = writer.finish()
    return result


def _should_read_in_place(
    file: ParquetFile, sizes: list[RowGroupSize], is_single_file: bool
) -> bool:
    """Return whether the row groups of `file`, which have `sizes`, suit the reads of tasks."""
    has_tiny_groups = (
        sum(size.decoded_bytes for size in sizes) < len(sizes) * _MIN_IN_PLACE_MEAN_GROUP_BYTES
    )
    return (
        file.row_group_count <= _MAX_IN_PLACE_GROUP_COUNT
        and (not has_tiny_groups or (is_single_file and len(sizes) == 1))
        and all(size.decoded_bytes <= _MAX_IN_PLACE_GROUP_BYTES for size in sizes)
        and all(size.row_count <= _MAX_IN_PLACE_GROUP_ROWS for size in sizes)
    )


def _index_row_groups(
    source: InputSource, sizes: list[RowGroupSize], batches: Iterable[pa.Table]
) -> Iterator[RowGroup]:
    """Yield a row group with its checksum for each of `sizes`, whose rows are in `batches`."""
    pending_sizes, tables = [size for size in reversed(sizes) if size.row_count], []
    for examples in batches:
        tables.append(examples)
        while pending_sizes and sum(map(len, tables)) >= pending_sizes[-1].row_count:
            size, table = pending_sizes.pop(), pa.concat_tables(tables)
            rows, tables = table[: size.row_count], [table[size.row_count :]]
            checksum = compute_table_checksum(rows)
            yield RowGroup(source, size.group_index, len(rows), rows.nbytes, checksum)


def _find_file_over_label_limit(summaries: list[_FileSummary]) -> DataFile | None:
    """Return the file with which the corpus exceeds `MAX_LABELS`, or None."""
    label_keys: set[str] = set()
    for summary in summaries:
        label_keys |= summary.label_keys
        if len(label_keys) > MAX_LABELS:
            return summary.file
    return None


def _merge_parquet_parts(summaries: list[_FileSummary]) -> list[_FileSummary]:
    """Return one summary for each file with rows, with the batches that a single task would read.

    Stored layout fingerprints depend on the batches, and must not depend on the tasks.
    """
    merged = []
    for _, file_summaries in groupby(summaries, lambda summary: summary.file.path):
        summary, *_ = parts = list(file_summaries)
        if isinstance(summary.file, ParquetFile):
            row_count = sum(sum(part.batch_row_counts) for part in parts)
            batch_size = min(
                part.file.batch_size for part in parts if isinstance(part.file, ParquetFile)
            )
            counts = [
                min(batch_size, row_count - start) for start in range(0, row_count, batch_size)
            ]
            summary = _FileSummary(replace(summary.file, row_groups=None), counts)
        if summary.batch_row_counts:
            merged.append(summary)
    return merged


def require_single_task(files: list[DataFile]) -> None:
    """Raise `UserError` if some of `files` have an aspect column and others do not."""
    path_by_has_aspects = {"aspect" in file.columns: file.path for file in reversed(files)}
    if len(path_by_has_aspects) > 1:
        raise UserError(
            f"{path_by_has_aspects[True]} has aspects and {path_by_has_aspects[False]} has none. "
            "Name files of one kind, or name the aspect column with data.aspect=NAME."
        )
