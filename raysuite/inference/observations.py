"""The rows that significance tests use, in which copies of a text count as one observation."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.duplicates import (
    SIGNATURE_COLUMN,
    decode_signatures,
    group_near_duplicates,
    mark_near_duplicates,
)
from raysuite.explanations.aggregation import sum_by_keys
from raysuite.explanations.faithfulness import (
    BASELINE_CHECK_COLUMN,
    BASELINE_CHECK_KEY,
    sum_metric_values,
    unpack_baseline_outcomes,
)

_MAX_OBSERVATION_ROWS = 20_000
_OBSERVATION_KEYS = ["hash", "aspect", "gold"]
_OBSERVATION_COLUMNS = [*_OBSERVATION_KEYS, "prediction", SIGNATURE_COLUMN]


def group_scored_rows(rows: pa.Table, label_column: str) -> np.ndarray:
    """Return a near-duplicate group id for each row. Without signatures, only hashes are used."""
    hashes = rows["hash"].to_numpy()
    if rows[SIGNATURE_COLUMN].null_count or not len(rows):
        return np.unique(hashes, return_inverse=True)[1]
    labels = pc.index_in(rows[label_column], rows[label_column].unique()).to_numpy()
    return group_near_duplicates(hashes, decode_signatures(rows[SIGNATURE_COLUMN]), labels)


class HeldOutObservations:
    """Keeps a bounded sample of each corpus for significance tests.

    The sample consists of the distinct labeled rows with the lowest text hashes.
    """

    def __init__(self) -> None:
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)

    def add_rows(self, corpus: str, rows: pa.Table) -> None:
        """Add the labeled rows among `rows` to the sample of `corpus`."""
        tables = self._tables[corpus]
        if len(labeled_rows := rows.select(_OBSERVATION_COLUMNS).filter(rows["gold"].is_valid())):
            tables.append(labeled_rows)
        if sum(map(len, tables)) > 2 * _MAX_OBSERVATION_ROWS:
            tables[:] = [select_observations(pa.concat_tables(tables))]

    def count_label_pairs(
        self, corpus: str, excluded_signatures: pa.ChunkedArray | None = None
    ) -> pa.Table:
        """Return the `documents` count of each pair of `label` (the prediction) and `gold`.

        Near-duplicates with the same aspect and gold label count once. Near-duplicates of
        `excluded_signatures` do not count.
        """
        if not self._tables[corpus]:
            schema = {"label": pa.string(), "gold": pa.string(), "documents": pa.int64()}
            return pa.schema(schema).empty_table()
        rows = select_observations(pa.concat_tables(self._tables[corpus]))
        if excluded_signatures is not None and not rows[SIGNATURE_COLUMN].null_count:
            rows = rows.filter(~mark_near_duplicates(rows[SIGNATURE_COLUMN], excluded_signatures))
        group_ids = pa.array(group_scored_rows(rows, "gold"))
        rows = _drop_duplicates(
            rows.append_column("group", group_ids), ["group", *_OBSERVATION_KEYS[1:]]
        )
        columns = {"label": rows["prediction"], "gold": rows["gold"]}
        return sum_by_keys(
            pa.table(columns | {"documents": np.ones(len(rows), np.int64)}), [*columns]
        )


def select_observations(rows: pa.Table) -> pa.Table:
    """Return up to `_MAX_OBSERVATION_ROWS` distinct labeled `rows`, lowest hashes first."""
    labeled_rows = rows.select(_OBSERVATION_COLUMNS).filter(rows["gold"].is_valid())
    rows = _drop_duplicates(labeled_rows, _OBSERVATION_KEYS)
    order = pc.sort_indices(rows, [(key, "ascending") for key in _OBSERVATION_KEYS])
    return rows.take(order[:_MAX_OBSERVATION_ROWS])


def select_checked_rows(predictions: pa.Table) -> pa.Table:
    """Return the rows of the baseline check, with the columns that their sums need."""
    rows = predictions.select(["hash", "aspect", BASELINE_CHECK_COLUMN])
    return rows.filter(rows[BASELINE_CHECK_COLUMN].is_valid())


class BaselineCheckObservations:
    """Sums the baseline check over distinct texts, because copies have equal outcomes."""

    def __init__(self) -> None:
        self._seen_keys = set[tuple[str, int, str | None]]()

    def sum_new_rows(self, corpus: str, predictions: pa.Table) -> pa.Table | None:
        """Return the metric sums of the checked rows whose text and aspect are new."""
        outcomes = []
        for row in select_checked_rows(predictions).to_pylist():
            if (key := (corpus, row["hash"], row["aspect"])) not in self._seen_keys:
                self._seen_keys.add(key)
                outcomes.append(row[BASELINE_CHECK_COLUMN])
        return sum_metric_values(
            corpus, {BASELINE_CHECK_KEY: unpack_baseline_outcomes(np.array(outcomes, np.uint8))}
        )


def _drop_duplicates(rows: pa.Table, keys: list[str]) -> pa.Table:
    """Keep the first row for each combination of `keys`."""
    indexed = rows.select(keys).append_column("index", pa.array(np.arange(len(rows))))
    first_rows = indexed.group_by(keys, use_threads=False).aggregate([("index", "min")])
    return rows.take(first_rows["index_min"])
