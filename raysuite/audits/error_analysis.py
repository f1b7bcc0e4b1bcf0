"""Break down a model's errors by data slice and by masked concept."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import betainc

from raysuite.data.readers.columns import KEEP_PREFIX
from raysuite.explanations.intervals import compute_wilson_interval
from raysuite.inference.predictions import (
    PredictionStore,
    convert_lists_to_matrix,
    encode_labels,
    get_corpus_name,
    is_misclassified,
)
from raysuite.storage.partitions import PartitionedTable

_MAX_CATEGORIES = 30
_QUANTILE_BIN_COUNT = 5
_OTHERS_SLICE, _MISSING_SLICE = "(others)", "(missing)"
_GROUPING_SAMPLE_ROWS = 20_000
_GROUPING_COLUMNS = ("characters", "concept_weights")
_NUMBER_PATTERN = r"^-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?$"
_STRING_TYPES = (pa.string(), pa.large_string())
_ORDERED_TYPE_PREDICATES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_temporal,
)
_DATE_PATTERN = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"  # ISO dates sort correctly as strings.
# JSON and CSV readers serialize lists and objects as strings. "[deleted]" must not match.
_NESTED_VALUE_PATTERN = r"""(?s)^(\[\s*([\]\["'{0-9-]|true|false|null)(.*\])?|\{\s*[}"'].*)$"""
_MIN_PARSED_FRACTION = 0.8
_SIGNIFICANCE_LEVEL = 0.05

ColumnParser = Callable[[pa.ChunkedArray], pa.ChunkedArray]

_CONCEPT_MASK_SCHEMA = pa.schema(
    {"corpus": pa.string(), "concept": pa.int64()}
    | dict.fromkeys(("flip_rate", "accuracy_lost", "accuracy_alone"), pa.float64())
)


class SliceGrouping(NamedTuple):
    """A partition of rows into named slices.

    `kind` is "length", "concept" or "column". `column` names the user's column for the last kind,
    and is None otherwise.
    """

    kind: str
    column: str | None
    slice_names: list[str]
    assign_slices: Callable[[pa.Table], np.ndarray]  # each row's index in `slice_names`


def compute_slice_metrics(prediction_store: PredictionStore) -> pa.Table:
    """Return the error rate and mean confidence of each slice of each corpus (slices.parquet).

    Rows are sliced by text length, by top concept and by each `data.keep` column. All corpora share
    the same slices, which are derived from a sample of every corpus.
    """
    rows = prediction_store.select_scored_rows(
        columns=["hash", "gold", "confidence", *_GROUPING_COLUMNS, *prediction_store.keep_columns]
    )
    groupings = _build_groupings(_sample_grouping_rows(rows, prediction_store))
    corpus_names = prediction_store.corpus_names
    slice_count = max(len(grouping.slice_names) for grouping in groupings)
    shape = len(corpus_names), len(groupings), slice_count

    def assign_cells(table: pa.Table) -> np.ndarray:
        """Return (groupings, rows) indices into an array of `shape`, flattened."""
        slice_indices = [grouping.assign_slices(table) for grouping in groupings]
        grouping_indices = np.arange(len(groupings))[:, None]
        corpus_index = corpus_names.index(get_corpus_name(table))
        return (corpus_index * len(groupings) + grouping_indices) * slice_count + slice_indices

    def sum_cells(table: pa.Table) -> np.ndarray:
        """Return each cell's document count, labelled count, error count and summed confidence."""
        cells, is_labeled = assign_cells(table).ravel(), table["gold"].is_valid().to_numpy()
        values = np.ones(len(table)), is_labeled, is_misclassified(table), table["confidence"]
        return np.array(
            [
                np.bincount(cells, np.tile(value, len(groupings)), math.prod(shape))
                for value in values
            ]
        )

    def list_labeled_cells(table: pa.Table) -> pa.Table:
        """Return the `hash` of each labelled row, and its cell in each grouping."""
        cells = {f"cell_{index}": row for index, row in enumerate(assign_cells(table))}
        return pa.table({"hash": table["hash"]} | cells).filter(table["gold"].is_valid())

    sums = np.reshape(sum(rows.map(sum_cells)), (4, *shape))
    cells_by_hash = rows.transform(list_labeled_cells).shuffle_by_hash(
        sum(prediction_store.row_counts.values())
    )
    count_pairs = partial(_count_copy_pairs, cell_count=math.prod(shape))
    pair_counts = np.reshape(sum(cells_by_hash.map(count_pairs)), shape)
    return pa.concat_tables(
        _build_slice_table(
            corpus,
            grouping,
            sums[:, corpus_index, grouping_index, : len(grouping.slice_names)],
            pair_counts[corpus_index, grouping_index, : len(grouping.slice_names)],
            int(np.count_nonzero(sums[1, corpus_index])),
        )
        for corpus_index, corpus in enumerate(corpus_names)
        for grouping_index, grouping in enumerate(groupings)
    )


def _count_copy_pairs(rows: pa.Table, cell_count: int) -> np.ndarray:
    """Return for each cell the number of ordered pairs of `rows` with an equal `hash`."""
    pair_counts = np.zeros(cell_count)
    for name in rows.column_names[1:]:
        groups = rows.group_by([name, "hash"], use_threads=False).aggregate([([], "count_all")])
        copies = groups["count_all"].to_numpy()
        pair_counts += np.bincount(groups[name].to_numpy(), copies * (copies - 1), cell_count)
    return pair_counts


def _sample_grouping_rows(rows: PartitionedTable, prediction_store: PredictionStore) -> pa.Table:
    """Sample `rows` of every corpus by text hash, keeping the columns that define slices."""
    row_counts = prediction_store.row_counts
    column_names = [*_GROUPING_COLUMNS, *prediction_store.keep_columns]

    def sample_partition(index: int, table: pa.Table) -> pa.Table:
        """Return the sampled rows. The first row of all is among them, so there is at least one."""
        step = max(row_counts[get_corpus_name(table)] // _GROUPING_SAMPLE_ROWS, 1)
        is_sampled = table["hash"].to_numpy() % step == 0
        is_sampled[0] |= index == 0
        return table.select(column_names).filter(is_sampled)

    return rows.transform_with_index(sample_partition).select_rows(pc.scalar(True))


def _build_groupings(sample: pa.Table) -> list[SliceGrouping]:
    """Return groupings by length, by top concept and by each sliceable column of `sample`."""
    groupings = [
        _group_by_quantile("length", None, "characters", sample, _normalize_missing_values)
    ]
    if concept_count := len(sample["concept_weights"][0]):
        concept_names = [str(concept) for concept in range(1, concept_count + 1)]
        groupings.append(
            SliceGrouping(
                "concept",
                None,
                concept_names,
                lambda table: convert_lists_to_matrix(table["concept_weights"]).argmax(1),
            )
        )
    for column_name in sample.column_names[len(_GROUPING_COLUMNS) :]:
        if (parser := _select_column_parser(sample[column_name])) is not None:
            build_grouping = (
                _group_by_value
                if parser is _normalize_missing_values
                else partial(_group_by_quantile, parse_column=parser)
            )
            groupings.append(
                build_grouping("column", column_name.removeprefix(KEEP_PREFIX), column_name, sample)
            )
    return groupings


def _group_by_quantile(
    kind: str, column: str | None, source_column: str, sample: pa.Table, parse_column: ColumnParser
) -> SliceGrouping:
    """Bin `source_column` at the quantiles of `sample`, with an extra slice for missing values."""
    values = parse_column(sample[source_column]).drop_null().sort()
    edges = pc.unique(
        values.take(np.arange(1, _QUANTILE_BIN_COUNT) * (len(values) - 1) // _QUANTILE_BIN_COUNT)
    )
    edge_names = [_format_slice_value(edge) for edge in edges.to_pylist()]
    inner_bin_names = [f"over {low}, up to {high}" for low, high in pairwise(edge_names)]
    slice_names = [
        f"up to {edge_names[0]}",
        *inner_bin_names,
        f"over {edge_names[-1]}",
        _MISSING_SLICE,
    ]

    def assign_slices(table: pa.Table) -> np.ndarray:
        """Return each row's bin as an index into `slice_names`. Nulls get the last index."""
        row_values = parse_column(table[source_column])
        bin_indices = sum(
            pc.greater(row_values, edge).fill_null(False).to_numpy() for edge in edges
        )
        return np.where(row_values.is_null().to_numpy(), len(slice_names) - 1, bin_indices)

    return SliceGrouping(kind, column, slice_names, assign_slices)


def _group_by_value(
    kind: str, column: str | None, source_column: str, sample: pa.Table
) -> SliceGrouping:
    """Give each frequent value of `source_column` a slice, and pool the other values.

    Missing values form a separate slice.
    """
    counts = pc.value_counts(_normalize_missing_values(sample[source_column]).drop_null())
    sorted_counts = pa.Table.from_struct_array(counts).sort_by(
        [("counts", "descending"), ("values", "ascending")]
    )
    categories = sorted_counts["values"][:_MAX_CATEGORIES].sort()
    slice_names = [*map(_format_slice_value, categories.to_pylist()), _OTHERS_SLICE, _MISSING_SLICE]

    def assign_slices(table: pa.Table) -> np.ndarray:
        """Return each row's index into `slice_names`. Missing values get the last index."""
        row_values = _normalize_missing_values(table[source_column])
        category_indices = pc.index_in(row_values, categories).fill_null(len(categories)).to_numpy()
        return np.where(row_values.is_null().to_numpy(), len(slice_names) - 1, category_indices)

    return SliceGrouping(kind, column, slice_names, assign_slices)


def _select_column_parser(values: pa.ChunkedArray) -> ColumnParser | None:
    """Return the function that parses a column for slicing, or None if it cannot be sliced.

    The result is `_normalize_missing_values` for a categorical column. Lists and objects cannot be
    sliced, even if they are serialized as strings.
    """
    is_ordered = any(predicate(values.type) for predicate in _ORDERED_TYPE_PREDICATES)
    if not is_ordered and values.type not in (*_STRING_TYPES, pa.bool_()):
        return None
    normalized = _normalize_missing_values(values)
    if (
        values.type in _STRING_TYPES
        and 2 * pc.count(_keep_pattern_matches(values, _NESTED_VALUE_PATTERN)).as_py()
        > pc.count(normalized).as_py()
    ):
        return None
    if pc.count_distinct(normalized).as_py() <= _MAX_CATEGORIES:
        return _normalize_missing_values
    for parser in (_parse_numbers,) if is_ordered else (_parse_numbers, _parse_dates):
        if pc.count(parser(values)).as_py() >= _MIN_PARSED_FRACTION * pc.count(normalized).as_py():
            return parser
    return _normalize_missing_values


def _normalize_missing_values(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace empty strings and NaN with null, and widen floats to float64."""
    if values.type in _STRING_TYPES:
        return pc.if_else(pc.equal(values, ""), None, values)
    if values.type in (pa.float16(), pa.float32()):
        # The cast through a string keeps 0.1 from becoming 0.10000000149.
        values = values.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    return pc.if_else(values.is_null(nan_is_null=True), None, values)


def _parse_numbers(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast a string column to float64, with null for non-numeric values such as "NA".

    CSV columns arrive as strings. Numeric and temporal columns remain numeric and temporal.
    """
    if values.type in _STRING_TYPES:
        return _keep_pattern_matches(values, _NUMBER_PATTERN).cast(pa.float64())
    return _normalize_missing_values(values)


def _parse_dates(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Keep the strings that start with an ISO date, and replace the others with null."""
    return _keep_pattern_matches(values, _DATE_PATTERN)


def _keep_pattern_matches(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    """Trim the strings, and replace those that do not match the regex `pattern` with null."""
    texts = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _format_slice_value(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _build_slice_table(
    corpus: str,
    grouping: SliceGrouping,
    sums: np.ndarray,
    copy_pair_counts: np.ndarray,
    labeled_slice_count: int,
) -> pa.Table:
    """Return the metrics of each nonempty slice of one grouping, with a significance flag.

    `sums` has shape [4, slices]: the document count, labelled count, error count and summed
    confidence. `labeled_slice_count` is the number of tests for the Bonferroni correction.
    """
    document_counts, labeled_counts, error_counts = sums[:3].astype(np.int64)
    # Copies of a text have the same outcome. Kish's design effect is the mean copy count per row.
    design_effect = 1 + copy_pair_counts / labeled_counts.clip(min=1)
    effective_error_counts = error_counts / design_effect
    effective_row_counts = labeled_counts / design_effect
    estimates = (
        error_counts / labeled_counts.clip(min=1),
        *compute_wilson_interval(effective_error_counts, effective_row_counts),
    )
    error_rate, low, high = (pa.array(estimate, mask=labeled_counts == 0) for estimate in estimates)
    # The incomplete beta function extends the binomial upper tail to fractional counts.
    overall_error_rate = error_counts.sum() / max(labeled_counts.sum(), 1)
    tail_probabilities = betainc(
        effective_error_counts,
        effective_row_counts - effective_error_counts + 1,
        overall_error_rate,
    )
    p_values = np.where(error_counts > 0, tail_probabilities, 1)
    bonferroni_p_values = p_values * max(labeled_slice_count, 1)
    columns = {
        "corpus": pa.repeat(corpus, len(document_counts)),
        "by": pa.repeat(grouping.kind, len(document_counts)),
        "column": pa.repeat(pa.scalar(grouping.column, pa.string()), len(document_counts)),
        "value": grouping.slice_names,
        "documents": document_counts,
        "labelled": labeled_counts,
        "error_rate": error_rate,
        "error_low": low,
        "error_high": high,
        "stands_out": bonferroni_p_values < _SIGNIFICANCE_LEVEL,
        "confidence": sums[3] / document_counts.clip(min=1),
    }
    return pa.table(columns).filter(document_counts > 0)


def compute_concept_mask_metrics(prediction_store: PredictionStore) -> pa.Table:
    """Return the effect of masking each concept in each corpus (concept_masks.parquet).

    The metrics are the flip rate and accuracy drop with the concept masked, and the accuracy with
    all other concepts masked. The accuracies are null for an unlabelled corpus.
    """
    masked_rows = prediction_store.select_scored_rows(columns=["gold", "masked"])
    sums_by_corpus, rows = defaultdict[str, Any](int), []
    for corpus, sums in masked_rows.map(partial(_sum_mask_effects, labels=prediction_store.labels)):
        sums_by_corpus[corpus] += sums
    for corpus, document_count in prediction_store.row_counts.items():
        for concept, (flip_count, lost_count, correct_count, labeled_count) in enumerate(
            sums_by_corpus[corpus].tolist(), start=1
        ):
            accuracies = [
                count / labeled_count if labeled_count else None
                for count in (lost_count, correct_count)
            ]
            values = [corpus, concept, flip_count / document_count, *accuracies]
            rows.append(dict(zip(_CONCEPT_MASK_SCHEMA.names, values, strict=True)))
    return pa.Table.from_pylist(rows, _CONCEPT_MASK_SCHEMA)


def _sum_mask_effects(table: pa.Table, labels: list[str]) -> tuple[str, np.ndarray]:
    """Return the corpus of `table`, and (concepts, 4) counts of its rows.

    These are the flips and the lost correct predictions without the concept, the correct
    predictions with only the concept, and the labelled rows.
    """
    ids_without_concept, ids_with_concept_only = np.hsplit(
        convert_lists_to_matrix(table["masked"]), 2
    )
    predicted_ids, gold_ids = (
        encode_labels(table[name], labels)[:, None] for name in ("prediction", "gold")
    )
    counts = [
        np.sum(ids_without_concept != predicted_ids, axis=0),
        np.sum(gold_ids == predicted_ids) - np.sum(gold_ids == ids_without_concept, axis=0),
        np.sum(gold_ids == ids_with_concept_only, axis=0),
        np.full(ids_without_concept.shape[1], len(table) - table["gold"].null_count),
    ]
    return get_corpus_name(table), np.column_stack(counts)
