"""Examples: the table schema to which the columns of every file format are converted."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.labels import clean_label, normalize_label
from raysuite.data.readers.absa.records import (
    ASPECT_REASON_COLUMN,
    LABEL_REASON_COLUMN,
    UNMATCHED_OPINIONS_COLUMN,
)
from raysuite.data.readers.columns import KEEP_PREFIX, ColumnRequest, cast_to_string
from raysuite.data.readers.detection import DataFile
from raysuite.data.readers.text_io import MAX_DOCUMENT_CHARACTERS, create_row_too_long_error
from raysuite.data.schema import SPAN_COLUMNS
from raysuite.data.text import has_words

EMPTY_TEXT = "empty text"
NO_LABEL = "no label"
UNMAPPED_LABEL = "a label that data.label_map lacks"
# `id` and the `keep:` columns follow these. `reason` is the skip reason, or null if usable.
EXAMPLE_COLUMNS = ("row", "text", "label", "reason", *SPAN_COLUMNS.names)


def read_examples(file: DataFile, request: ColumnRequest) -> Iterator[pa.Table]:
    """Yield each batch of `file` as a table of unindexed examples, for `add_row_indices`.

    The columns are `EXAMPLE_COLUMNS` without `row`, `UNMATCHED_OPINIONS_COLUMN`, `id` if the file
    has one, and the `keep:` columns. Unusable rows are included, with a skip reason in `reason`.
    """
    for columns in file.iter_batches():
        texts = cast_to_string(file.path, "text", file.columns["text"], columns.pop("text"))
        if (pc.max(pc.utf8_length(texts)).as_py() or 0) > MAX_DOCUMENT_CHARACTERS:
            raise create_row_too_long_error(file.path)
        nulls = pa.nulls(len(texts), pa.string())
        labels = _clean_label_column(file, columns.pop("label")) if "label" in columns else nulls
        skip_reasons = [_find_empty_texts(texts), columns.pop(ASPECT_REASON_COLUMN, nulls)]
        label_reasons = columns.pop(LABEL_REASON_COLUMN, nulls)
        if (label_map := request.settings.label_map) is not None:
            labels, unmapped_reasons = _apply_label_map(labels, label_map)
            label_reasons = pc.coalesce(label_reasons, unmapped_reasons)
        if request.label_mode == "required":
            skip_reasons += [label_reasons, pc.if_else(labels.is_null(), NO_LABEL, nulls)]
        default_columns = {
            schema_field.name: pa.nulls(len(texts), schema_field.type)
            for schema_field in SPAN_COLUMNS
        }
        default_columns[UNMATCHED_OPINIONS_COLUMN] = pa.nulls(len(texts), pa.int32())
        base_columns = {"text": texts, "label": labels, "reason": pc.coalesce(*skip_reasons)}
        yield pa.table(base_columns | default_columns | columns)


def add_row_indices(examples: pa.Table, first_row: int) -> pa.Table:
    """Return unindexed `examples` with a `row` column from `first_row`, which is the default `id`.

    The columns are in the order that `CorpusStats.layout_fingerprint` depends on.
    """
    row_indices = pa.array(np.arange(first_row, first_row + len(examples)))
    columns = dict(zip(examples.column_names, examples.columns, strict=True))
    kept_columns = {name: columns.pop(name) for name in [*columns] if name.startswith(KEEP_PREFIX)}
    return pa.table(
        {"row": row_indices} | columns | {"id": columns.get("id", row_indices)} | kept_columns
    )


def get_passthrough_schema(examples: pa.Table) -> pa.Schema:
    """Return the fields of `id` and the `keep:` columns that unindexed `examples` will have."""
    indexed = add_row_indices(examples.slice(0, 0), 0)
    return indexed.drop_columns([*EXAMPLE_COLUMNS, UNMATCHED_OPINIONS_COLUMN]).schema


def conform_examples(
    examples: pa.Table, corpus_name: str, passthrough_schema: pa.Schema
) -> pa.Table:
    """Return the columns `corpus`, `EXAMPLE_COLUMNS` and those of `passthrough_schema`."""
    columns = {"corpus": pa.repeat(corpus_name, len(examples))}
    columns |= {name: examples[name] for name in EXAMPLE_COLUMNS}
    for schema_field in passthrough_schema:
        # Rows of `data.extra` have no `keep:` columns.
        is_present = schema_field.name in examples.column_names
        column = (
            examples[schema_field.name]
            if is_present
            else pa.chunked_array([pa.nulls(len(examples))])
        )
        columns[schema_field.name] = _cast_column(column, schema_field.type)
    return pa.table(columns)


def merge_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return a schema with each column's common type, or string if its types are incompatible."""
    fields = []
    for name in schemas[0].names:
        field_schemas = [pa.schema([(name, schema.field(name).type)]) for schema in schemas]
        # Widening a large integer to a float would change an id.
        promotion = "default" if name == "id" else "permissive"
        try:
            fields.append(pa.unify_schemas(field_schemas, promote_options=promotion).field(name))
        except pa.ArrowException:
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray | pa.Array:
    """Cast `column` to `data_type`, encoding nested values as JSON if that type is string."""
    if data_type == pa.string() and pa.types.is_nested(column.type):
        values = column.to_pylist()
        return pa.array(
            [None if value is None else json.dumps(value, default=str) for value in values],
            data_type,
        )
    return column.cast(data_type, safe=not pa.types.is_floating(data_type))


def _find_empty_texts(texts: pa.Array) -> pa.Array:
    """Return `EMPTY_TEXT` for each of `texts` that has no words, and null for the others."""
    # Most texts start with a letter or digit, and need no conversion to a Python string.
    has_first_word = pc.ascii_is_alnum(pc.utf8_slice_codeunits(texts, 0, 1)).fill_null(False)
    is_empty = ~has_first_word.to_numpy(zero_copy_only=False)
    if is_empty.any():
        is_empty[is_empty.nonzero()] = [
            not has_words(text or "") for text in texts.filter(is_empty).to_pylist()
        ]
    return pc.if_else(is_empty, EMPTY_TEXT, None)


def _apply_label_map(labels: pa.Array, label_map: dict[str, str]) -> tuple[pa.Array, pa.Array]:
    """Return the mapped labels, and a skip reason for each row whose label has no mapping."""
    # Another split may already use the mapped labels.
    identity_map = {new: new for new in label_map.values()}
    label_by_key = {
        normalize_label(old): clean_label(new) for old, new in (identity_map | label_map).items()
    }
    unique_labels = labels.unique()
    renamed = [
        label and label_by_key.get(normalize_label(label)) for label in unique_labels.to_pylist()
    ]
    mapped = pa.array(renamed, pa.string()).take(pc.index_in(labels, unique_labels))
    return mapped, pc.if_else(pc.and_(labels.is_valid(), mapped.is_null()), UNMAPPED_LABEL, None)


def _clean_label_column(file: DataFile, column: pa.Array) -> pa.Array:
    """Cast `column` to strings and apply `clean_label`. Blank labels become null."""
    raw_labels = cast_to_string(file.path, "label", file.columns["label"], column)
    encoded = raw_labels.dictionary_encode()
    cleaned_labels = [clean_label(label) or None for label in encoded.dictionary.to_pylist()]
    return pa.array(cleaned_labels, pa.string()).take(encoded.indices)
