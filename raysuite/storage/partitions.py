"""Tables that are too large for one process, and the map and shuffle operations on them.

The same code runs in the driver or on Ray, depending on a context's map function. Partitions and
results keep their order, so sums do not depend on the worker count.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysuite.storage.atomic import write_atomically
from raysuite.storage.filesystem import Location, is_local, remove_path
from raysuite.storage.tables import write_tables, write_versioned_parquet

MapFunction = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]

# A shuffle makes one read per pair of input and output partitions.
MAX_SHUFFLE_PARTITIONS = 256
# One task writes a file of up to this size in about a second.
MAX_SINGLE_FILE_ROWS = 1_000_000
_ROWS_PER_HASH_PARTITION = 1_000_000
_CONCURRENT_REMOTE_READS = 8


@dataclass(frozen=True)
class TaskContext:
    """Runs tasks with `map_function`. The tasks can read and write files in `directory`."""

    directory: Location
    map_function: MapFunction = map

    def allocate_paths(self, count: int) -> list[Location]:
        """Return `count` unused paths. NFS could serve a stale file under a reused name."""
        token = secrets.token_hex(4)
        return [self.directory / f"{token}-{index}.parquet" for index in range(count)]


@dataclass(frozen=True)
class PartitionedTable:
    """A lazily computed table, of which each task reads one partition.

    The functions that the methods take may be serialized, so they must not refer to a context.
    """

    context: TaskContext
    partition_count: int
    read_partition: Callable[[int], pa.Table]

    @classmethod
    def from_files(
        cls, context: TaskContext, paths: Sequence[Location], columns: list[str] | None = None
    ) -> "PartitionedTable":
        """Return a table with one partition per file, and only `columns` if they are given."""
        return cls(context, len(paths), lambda index: read_work_file(paths[index], columns))

    def map[Result](self, function: Callable[[pa.Table], Result]) -> Iterator[Result]:
        """Yield `function(partition)` for each partition. The results must be small."""
        return self._map_with_index(lambda _, table: function(table))

    def iter_partitions(self) -> Iterator[pa.Table]:
        """Read the partitions in this process, one at a time."""
        return map(self.read_partition, range(self.partition_count))

    def select_rows(self, row_filter: pc.Expression) -> pa.Table:
        """Return the few rows that satisfy `row_filter`."""
        return pa.concat_tables(self.map(lambda table: table.filter(row_filter)))

    def transform(self, function: Callable[[pa.Table], pa.Table]) -> "PartitionedTable":
        """Return a table that applies `function` to each partition whenever it is read."""
        return self.transform_with_index(lambda _, table: function(table))

    def transform_with_index(
        self, function: Callable[[int, pa.Table], pa.Table]
    ) -> "PartitionedTable":
        """Like `transform`, but also pass each partition's index to `function`."""
        read_partition = self.read_partition
        return replace(self, read_partition=lambda index: function(index, read_partition(index)))

    def materialize(self) -> "PartitionedTable":
        """Compute and store all partitions, so that later reads do not repeat the work."""
        paths = self.context.allocate_paths(self.partition_count)
        list(self._map_with_index(lambda index, table: write_work_file(paths[index], [table])))
        return self.from_files(self.context, paths)

    def shuffle(
        self,
        assign_partitions: Callable[[pa.Table], np.ndarray],
        partition_count: int,
        combine: Callable[[Iterable[pa.Table]], pa.Table] = pa.concat_tables,
    ) -> "PartitionedTable":
        """Move each row to the partition that `assign_partitions` gives it, in stable order.

        `combine` merges a new partition's tables, one from each of the present partitions.
        """
        if self.partition_count == partition_count == 1:
            return self
        paths = self.context.allocate_paths(self.partition_count)

        def write_row_groups(index: int, table: pa.Table) -> None:
            """Store `table` with one row group for each new partition."""
            partition_ids = assign_partitions(table).astype(np.int64)
            table = table.take(np.argsort(partition_ids, kind="stable"))
            sizes = np.bincount(partition_ids, minlength=partition_count)
            write_work_file(paths[index], map(table.slice, np.cumsum(sizes) - sizes, sizes))

        list(self._map_with_index(write_row_groups))
        return PartitionedTable(
            self.context,
            partition_count,
            lambda index: combine(read_work_files(paths, row_group=index)),
        )

    def shuffle_by_hash(self, row_count: int) -> "PartitionedTable":
        """Move rows with equal `hash` values to one partition. The table has `row_count` rows."""
        count = min(max(math.ceil(row_count / _ROWS_PER_HASH_PARTITION), 1), MAX_SHUFFLE_PARTITIONS)
        return self.shuffle(lambda table: table["hash"].to_numpy() % np.uint64(count), count)

    def write(self, path: Location, row_count: int, format_version: int) -> None:
        """Write the `row_count` rows to `path`, as one Parquet file or else a directory of them."""
        remove_path(path)
        write = partial(write_versioned_parquet, format_version=format_version)
        if row_count > MAX_SINGLE_FILE_ROWS:
            self.write_directory(path, write)
            return
        read_partition, indices = self.read_partition, range(self.partition_count)

        def write_file(target: Location) -> None:
            """Write all partitions to `target`."""
            with write_atomically(target) as temporary_path:
                write(map(read_partition, indices), temporary_path)

        list(self.context.map_function(write_file, [path]))

    def write_directory(
        self,
        directory: Location,
        write: Callable[[Iterable[pa.Table], Location], None] = write_tables,
    ) -> None:
        """Write each partition to a `part-NNNNNN.parquet` file in `directory`."""

        def write_part(index: int, table: pa.Table) -> None:
            """Write one partition."""
            with write_atomically(directory / f"part-{index:06d}.parquet") as temporary_path:
                write([table], temporary_path)

        list(self._map_with_index(write_part))

    def _map_with_index[Result](
        self, function: Callable[[int, pa.Table], Result]
    ) -> Iterator[Result]:
        read_partition = self.read_partition
        return self.context.map_function(
            lambda index: function(index, read_partition(index)), range(self.partition_count)
        )


def write_work_file(
    path: Location, row_groups: Iterable[pa.Table], metadata: dict[str, str] | None = None
) -> int:
    """Write a Parquet file atomically, with one row group per table, and return its size.

    The encoding favours speed and a small footer, because the file is read once or twice.
    """
    tables = list(row_groups)
    with write_atomically(path) as temporary_path:
        with pq.ParquetWriter(
            temporary_path,
            tables[0].schema,
            compression="lz4",
            use_dictionary=False,
            write_statistics=False,
        ) as writer:
            for table in tables:
                writer.write_table(table, row_group_size=max(len(table), 1))
            writer.add_key_value_metadata(metadata or {})
        return temporary_path.stat().st_size


def read_work_file(
    path: Location, columns: list[str] | None = None, row_group: int = 0
) -> pa.Table:
    """Read one row group of a file from `write_work_file`."""
    with path.open("rb") as source, pq.ParquetFile(source, pre_buffer=not is_local(path)) as file:
        table = file.read_row_group(row_group, columns, use_threads=False)
        return table.replace_schema_metadata()


def read_work_files(paths: Sequence[Location], row_group: int = 0) -> Iterator[pa.Table]:
    """Yield one row group of each file in order. Remote requests overlap, to hide their latency."""
    read = partial(read_work_file, row_group=row_group)
    with ThreadPoolExecutor(_CONCURRENT_REMOTE_READS) as pool:
        for batch in batched(paths, _CONCURRENT_REMOTE_READS):
            yield from (map if is_local(batch[0]) else pool.map)(read, batch)
