"""Partial sums behind every corpus statistic. The sums of the blocks add up to the corpus's."""

import numpy as np
import pyarrow as pa

# The number of words that represent a document in the consistency check and in predictions.
TOP_WORD_COUNT = 5
# `label` is the prediction. `gold` is the true label, or null if it is missing or unknown.
DOCUMENT_KEYS = ["corpus", "label", "gold"]
WORD_KEYS = [*DOCUMENT_KEYS, "unit", "word"]
_MAX_UNMERGED_ROWS = 100_000


def list_concept_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name.startswith("concept_")]


def build_concept_columns(values: np.ndarray) -> dict[str, np.ndarray]:
    """Split a (rows, concepts) array into the columns `concept_1`, `concept_2` and so on."""
    return {f"concept_{concept_id}": column for concept_id, column in enumerate(values.T, start=1)}


def sum_by_keys(
    table: pa.Table, keys: list[str], value_columns: list[str] | None = None
) -> pa.Table:
    """Sum `value_columns` (by default every other column) over the rows with equal keys."""
    value_columns = value_columns or [name for name in table.column_names if name not in keys]
    # A single thread fixes the summation order, so floating-point results are reproducible.
    summed = table.group_by(keys, use_threads=False).aggregate(
        [(name, "sum") for name in value_columns]
    )
    return summed.rename_columns({f"{name}_sum": name for name in value_columns})


class RunningSum:
    """Sums tables by key as they arrive, in memory proportional to the number of distinct keys."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        self._tables: list[pa.Table] = []
        self._unmerged_row_count = 0

    def __bool__(self) -> bool:
        return bool(self._tables)

    def add_table(self, table: pa.Table) -> None:
        """Buffer `table`, and merge the buffer once it has enough unmerged rows."""
        self._tables.append(table)
        self._unmerged_row_count += len(table)
        # Waiting for as many rows as are already merged keeps the total work linear.
        if self._unmerged_row_count > max(_MAX_UNMERGED_ROWS, len(self._tables[0])):
            self.compute_total()

    def compute_total(self) -> pa.Table:
        """Merge all added tables and return one row per key. Requires at least one table."""
        self._tables = [sum_by_keys(pa.concat_tables(self._tables), self._keys)]
        self._unmerged_row_count = 0
        return self._tables[0]
