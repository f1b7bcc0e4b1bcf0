"""Corpora: input files that are parsed and counted once, and then read by any process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa

from raysuite.config.schema import ModelSettings
from raysuite.data.examples import add_row_indices, conform_examples, merge_schemas
from raysuite.data.ingestion import ingest_files
from raysuite.data.labels import get_label_indices
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.readers.detection import DataFile, list_file_paths
from raysuite.data.row_groups import RowGroup, read_row_groups
from raysuite.data.statistics import CorpusStats
from raysuite.data.tokenization import estimate_max_characters
from raysuite.data.workspace import Workspace, group_by_size
from raysuite.errors import UserError
from raysuite.storage.dataframes import is_dataframe, materialize_data_source
from raysuite.storage.filesystem import Location, PathLike

UNKNOWN_LABELS_HINT = "Rename or remove the others."
_TASK_BYTES = 32 * 2**20  # of decoded row groups


@dataclass(frozen=True, eq=False)
class CorpusSlice:
    """The rows of a corpus within `row_range`, with all that a task needs to read them."""

    corpus_name: str
    row_range: range
    row_groups: dict[int, RowGroup]  # by first row, only those with rows of this slice
    passthrough_schema: pa.Schema
    row_mask: np.ndarray | None  # a flag for each index of `row_range`

    def iter_examples(self) -> Iterator[pa.Table]:
        """Yield non-empty tables of `corpus`, `EXAMPLE_COLUMNS` and the passthrough columns.

        The rows are in order, and include those with a skip `reason`. Raise `UserError` if a
        Parquet file that is read in place has changed since the corpus was opened.
        """
        for examples in self.iter_raw_tables():
            yield conform_examples(examples, self.corpus_name, self.passthrough_schema)

    def iter_raw_tables(self) -> Iterator[pa.Table]:
        """Yield the rows in non-empty tables with the schema of `add_row_indices`."""
        tables = read_row_groups(self.row_groups.values())
        for first_row, table in zip(self.row_groups, tables, strict=True):
            start = max(first_row, self.row_range.start)
            table = add_row_indices(
                table[start - first_row : self.row_range.stop - first_row], start
            )
            if self.row_mask is not None:
                table = table.filter(self.row_mask[start - self.row_range.start :][: len(table)])
            yield table


@dataclass(frozen=True, eq=False)
class Corpus:
    """A named sequence of row groups and its statistics. Rows are read on demand."""

    name: str
    location: str
    files: list[DataFile]  # the readers of the input files that have rows
    row_groups: list[RowGroup]
    # The first row of each row group or each batch of the readers, followed by the row count.
    row_offsets: np.ndarray
    batch_offsets: np.ndarray
    passthrough_schema: pa.Schema  # `id` and the `keep:` columns, with types common to all files
    workspace: Workspace
    row_mask: np.ndarray | None = None  # a flag per row, when the corpus is a split
    stats: CorpusStats = field(default_factory=CorpusStats)

    @property
    def columns(self) -> dict[str, str]:
        """The first file's column name for each role."""
        return self.files[0].columns

    @property
    def task(self) -> Literal["aspect", "document"]:
        """Return "aspect" if the files have an aspect column, and "document" otherwise."""
        return "aspect" if "aspect" in self.columns else "document"

    @property
    def row_range(self) -> range:
        """A range that covers all `row` values. A split has only some of them."""
        return range(self.row_offsets[-1])

    def list_paths(self) -> list[Location]:
        return [path for file in self.files for path in list_file_paths(file)]

    def iter_examples(self) -> Iterator[pa.Table]:
        """Yield tables of all rows in order, including those with a skip `reason`."""
        return self.select_range(0, self.row_range.stop).iter_examples()

    def select_range(self, start: int, stop: int) -> CorpusSlice:
        """Return the slice of the rows with `start <= row < stop`."""
        start = max(start, 0)
        stop = max(min(stop, self.row_range.stop), start)
        offsets, row_mask, row_groups = self.row_offsets, self.row_mask, {}
        for index in range(offsets.searchsorted(start, "right") - 1, len(self.row_groups)):
            group_start, group_stop = max(offsets[index], start), min(offsets[index + 1], stop)
            if group_start >= stop:
                break
            if row_mask is None or row_mask[group_start:group_stop].any():
                row_groups[int(offsets[index])] = self.row_groups[index]
        row_mask = None if row_mask is None else row_mask[start:stop]
        return CorpusSlice(
            self.name, range(start, stop), row_groups, self.passthrough_schema, row_mask
        )

    def list_slices(self) -> list[CorpusSlice]:
        """Return consecutive slices that cover the corpus, each of a size for one task."""
        groups = group_by_size(self.row_groups, lambda group: group.byte_count, _TASK_BYTES)
        offsets = self.row_offsets[np.cumsum([0, *map(len, groups)])]
        # The layout fingerprint needs whole batches.
        bounds = np.unique(self.batch_offsets[self.batch_offsets.searchsorted(offsets)])
        return [self.select_range(start, stop) for start, stop in pairwise(bounds.tolist())]

    def map_slices[Result](self, function: Callable[[CorpusSlice], Result]) -> list[Result]:
        """Return the result of `function` for each of `list_slices`, on workers if it is large."""
        results: list[Result] = []
        self._run_tasks(function, self.list_slices(), results.append)
        return results

    def take_rows(self, row_indices: np.ndarray) -> pa.Table:
        """Return the examples whose `row` is in `row_indices`, once each and in corpus order."""
        rows = np.unique(np.asarray(row_indices, np.int64))
        rows = rows[(rows >= 0) & (rows < self.row_range.stop)]
        rows = rows if self.row_mask is None else rows[self.row_mask[rows]]
        if not len(rows):
            return next(replace(self, row_mask=None).iter_examples())[:0]
        group_indices = np.unique(self.row_offsets.searchsorted(rows, "right") - 1).tolist()
        tasks = []
        for indices in group_by_size(
            group_indices, lambda index: self.row_groups[index].byte_count, _TASK_BYTES
        ):
            row_range = range(self.row_offsets[indices[0]], self.row_offsets[indices[-1] + 1])
            row_groups = {int(self.row_offsets[index]): self.row_groups[index] for index in indices}
            start, stop = rows.searchsorted([row_range.start, row_range.stop])
            corpus_slice = CorpusSlice(
                self.name, row_range, row_groups, self.passthrough_schema, None
            )
            tasks.append((corpus_slice, rows[start:stop]))
        tables: list[pa.Table] = []
        self._run_tasks(_take_slice_rows, tasks, tables.append)
        return pa.concat_tables(tables)

    def find_usable_rows(self) -> np.ndarray:
        """Return the `row` values of the rows without a skip reason, in order."""
        is_usable = self._copy_row_mask()
        for row_indices in self.stats.skipped_rows:
            is_usable[row_indices] = False
        return np.flatnonzero(is_usable)

    def find_annotated_rows(self) -> np.ndarray:
        """Return the `row` values of the usable rows with opinion spans, in order."""
        return np.concatenate([np.empty(0, np.int64), *self.stats.annotated_rows])

    def select_rows(self, name: str, row_mask: np.ndarray) -> "Corpus":
        """Return a corpus called `name` with the rows for which `row_mask` is True."""
        return replace(self, name=name, row_mask=row_mask).compute_stats()

    def append_rows(self, other: "Corpus", row_mask: np.ndarray) -> "Corpus":
        """Return this corpus followed by the rows of `other` in `row_mask`, for `compute_stats`."""
        row_count = self.row_range.stop
        return replace(
            self,
            files=[*self.files, *other.files],
            row_groups=[*self.row_groups, *other.row_groups],
            row_offsets=np.append(self.row_offsets, other.row_offsets[1:] + row_count),
            batch_offsets=np.append(self.batch_offsets, other.batch_offsets[1:] + row_count),
            row_mask=np.append(self._copy_row_mask(), row_mask),
        )

    def compute_stats(self) -> "Corpus":
        """Return a copy whose `stats` are computed from its rows."""
        stats = CorpusStats()
        compute_slice_stats = partial(_compute_slice_stats, batch_offsets=self.batch_offsets)
        self._run_tasks(compute_slice_stats, self.list_slices(), stats.extend)
        return replace(self, stats=stats)

    def find_unknown_labels(self, known_labels: list[str]) -> list[str]:
        """Return the corpus's labels that match none of `known_labels` after normalization."""
        names = list(self.stats.label_counts)
        indices = get_label_indices(names, known_labels)
        return [name for name, index in zip(names, indices, strict=True) if index is None]

    def require_known_labels(
        self, known_labels: list[str], hint: str = UNKNOWN_LABELS_HINT
    ) -> None:
        """Raise `UserError`, ending in `hint`, if a label is not among `known_labels`."""
        if unknown_labels := self.find_unknown_labels(known_labels):
            raise UserError(
                f"{self.location} has labels that the training data lacks: {unknown_labels[:10]}. "
                f"The training labels are {known_labels[:20]}. {hint}"
            )

    def require_rows(self) -> "Corpus":
        """Return this corpus, or raise `UserError` if it has no usable rows."""
        if not self.stats.row_count:
            skip_summary = ", ".join(
                f"{count} with {reason}" for reason, count in self.stats.skip_counts.items()
            )
            raise UserError(
                f"{self.location} has no usable rows ({skip_summary or 'no rows at all'})."
            )
        return self

    def _copy_row_mask(self) -> np.ndarray:
        return np.ones(len(self.row_range), bool) if self.row_mask is None else self.row_mask.copy()

    def _run_tasks[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        on_result: Callable[[Result], None],
    ) -> None:
        """Call `run_tasks` of the workspace. A single item is not worth a worker's start-up."""
        (self.workspace if len(items) > 1 else Workspace()).run_tasks(function, items, on_result)


def open_corpus(
    name: str, location: PathLike, request: ColumnRequest, workspace: Workspace | None = None
) -> Corpus:
    """Parse, validate and count the files at `location`, and return their corpus.

    A malformed file therefore raises `UserError` before any long computation starts. The corpus is
    readable until `workspace` is closed. The default workspace lasts as long as the corpus.
    """
    location = materialize_data_source(location) if is_dataframe(location) else location
    workspace = workspace or Workspace()
    ingested = ingest_files(location, request, workspace)
    return Corpus(
        name,
        str(location),
        ingested.files,
        ingested.row_groups,
        np.cumsum([0, *(row_group.row_count for row_group in ingested.row_groups)]),
        np.cumsum([0, *ingested.batch_row_counts]),
        ingested.passthrough_schema,
        workspace,
    ).compute_stats()


def filter_usable_rows(examples: pa.Table) -> pa.Table:
    """Return the rows of `examples` that have no skip reason."""
    return examples.filter(examples["reason"].is_null())


def count_read_characters(corpora: Iterable[Corpus], model: ModelSettings) -> int:
    """Return about how many characters of `corpora` a model with these settings reads."""
    max_text_length = estimate_max_characters(model)
    return sum(corpus.stats.count_characters(max_text_length) for corpus in corpora)


def unify_corpora(corpora: Sequence[Corpus]) -> list[Corpus]:
    """Return `corpora`, adjusted to yield tables of one common schema."""
    schema = merge_schemas([corpus.passthrough_schema for corpus in corpora])
    return [replace(corpus, passthrough_schema=schema) for corpus in corpora]


def _compute_slice_stats(corpus_slice: CorpusSlice, batch_offsets: np.ndarray) -> CorpusStats:
    return CorpusStats.from_tables(corpus_slice.iter_raw_tables(), batch_offsets)


def _take_slice_rows(task: tuple[CorpusSlice, np.ndarray]) -> pa.Table:
    """Return the examples of a slice whose `row` is among the task's row indices."""
    corpus_slice, row_indices = task
    return pa.concat_tables(
        examples.filter(np.isin(examples["row"].to_numpy(), row_indices))
        for examples in corpus_slice.iter_examples()
    ).combine_chunks()
