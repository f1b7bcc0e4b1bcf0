"""An audit's scored rows as a partitioned table, and conversions of their columns."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.explanations.associations import UNKNOWN_LABEL_ID
from raysuite.explanations.faithfulness import select_sample_indices
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import PartitionedTable, TaskContext


class PredictionFile(NamedTuple):
    """A work file with consecutive rows of one corpus, including the skipped rows."""

    corpus: str
    path: Location
    scored_row_count: int


@dataclass(frozen=True)
class PredictionStore:
    """Every row of an audit, for the analyses after scoring. Only tasks read the files."""

    labels: list[str]
    context: TaskContext
    files: Sequence[PredictionFile]
    keep_columns: Sequence[str] = ()  # the names of the columns from `data.keep`

    @property
    def row_counts(self) -> dict[str, int]:
        """The number of scored rows by corpus name, in corpus order."""
        counts = Counter[str]()
        for file in self.files:
            counts[file.corpus] += file.scored_row_count
        return dict(counts)

    @property
    def corpus_names(self) -> list[str]:
        return list(self.row_counts)

    def select_all_rows(self) -> PartitionedTable:
        """Return the scored and the skipped rows of all corpora."""
        return PartitionedTable.from_files(self.context, [file.path for file in self.files])

    def select_scored_rows(
        self, corpus_names: Sequence[str] | None = None, columns: Sequence[str] | None = None
    ) -> PartitionedTable:
        """Return the scored rows of `corpus_names`, or of all corpora, in order.

        A partition is never empty, and never spans two corpora. It has `corpus`, `prediction` and
        `columns`, or all columns.
        """
        paths = [file.path for file in self._list_scored_files(corpus_names)]
        names = None if columns is None else list(dict.fromkeys(["corpus", "prediction", *columns]))
        return PartitionedTable.from_files(self.context, paths, names).transform(_drop_skipped)

    def take_rows(self, keys: Iterable[tuple[str, int]]) -> pa.Table:
        """Return the rows with these pairs of corpus name and `row`, in the store's order."""
        row_indices = defaultdict[str, list[int]](list)
        for corpus, row_index in keys:
            row_indices[corpus].append(row_index)
        if not row_indices:
            first_file = PartitionedTable.from_files(self.context, [self.files[0].path])
            return first_file.select_rows(pc.scalar(False))

        def filter_rows(table: pa.Table) -> pa.Table:
            """Return the requested rows of one partition."""
            return table.filter(pc.field("row").isin(row_indices[get_corpus_name(table)]))

        return pa.concat_tables(self.select_scored_rows(list(row_indices)).map(filter_rows))

    def sample_rows(self, corpus: str, fraction: float) -> pa.Table:
        """Return an evenly spread `fraction` of the scored rows of `corpus`."""
        counts = [file.scored_row_count for file in self._list_scored_files([corpus])]
        offsets = np.cumsum(counts) - counts
        sample = self.select_scored_rows([corpus]).transform_with_index(
            lambda index, table: table.take(
                select_sample_indices(offsets[index] + np.arange(len(table)), fraction)
            )
        )
        return sample.select_rows(pc.scalar(True))

    def count_copies(self, corpus: str, hashes: np.ndarray) -> np.ndarray:
        """Return how many scored rows of `corpus` have each of `hashes`."""

        def count_partition_copies(table: pa.Table) -> np.ndarray:
            """Return the counts within one partition."""
            row_hashes = np.sort(table["hash"].to_numpy())
            return row_hashes.searchsorted(hashes, "right") - row_hashes.searchsorted(hashes)

        counts = self.select_scored_rows([corpus], ["hash"]).map(count_partition_copies)
        return sum(counts, np.zeros(len(hashes), np.int64))

    def _list_scored_files(self, corpus_names: Sequence[str] | None) -> list[PredictionFile]:
        return [
            file
            for file in self.files
            if file.scored_row_count and (corpus_names is None or file.corpus in corpus_names)
        ]


def _drop_skipped(rows: pa.Table) -> pa.Table:
    """Return the rows that have a prediction."""
    return rows.filter(rows["prediction"].is_valid()) if rows["prediction"].null_count else rows


def get_corpus_name(rows: pa.Table) -> str:
    """Return the name of the corpus that all of the non-empty `rows` belong to."""
    return rows["corpus"][0].as_py()


def encode_labels(label_column: pa.ChunkedArray, labels: Sequence[str]) -> np.ndarray:
    """Return each value's index in `labels`, or `UNKNOWN_LABEL_ID` if it is null or unknown."""
    return (
        pc.index_in(label_column, pa.array(labels))
        .fill_null(UNKNOWN_LABEL_ID)
        .to_numpy()
        .astype(np.int64)
    )


def get_probability_matrix(predictions: pa.Table, labels: Sequence[str]) -> np.ndarray:
    """Stack the `probability_*` columns into a (rows, labels) array."""
    return np.column_stack([predictions[f"probability_{label}"].to_numpy() for label in labels])


def convert_lists_to_matrix(list_column: pa.ChunkedArray) -> np.ndarray:
    """Convert a non-empty column of equal-length lists to a (rows, list length) array."""
    return pc.list_flatten(list_column).to_numpy().reshape(len(list_column), len(list_column[0]))


def is_misclassified(predictions: pa.Table) -> np.ndarray:
    """Return a mask of the rows whose `gold` label is known and differs from `prediction`."""
    return pc.not_equal(predictions["gold"], predictions["prediction"]).fill_null(False).to_numpy()
