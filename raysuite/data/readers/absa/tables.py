"""Reader for generic tables that have aspect, opinion or token columns."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from raysuite.data.labels import normalize_label
from raysuite.data.readers.absa.records import (
    ASPECT_NOT_IN_TEXT,
    CONFLICT_LABEL,
    LABEL_REASON_COLUMN,
    NO_ASPECT,
    NULL_TARGET,
    POLARITY_BY_ALIAS,
    REPEATED_TERM,
    AspectRow,
    MalformedRecordError,
    build_span_columns,
    wrap_record_errors,
)
from raysuite.data.readers.absa.spans import (
    JoinedTokens,
    decode_cell,
    find_substring_spans,
    find_term_spans,
    is_missing_value,
    list_cell_entries,
    locate_opinions,
    normalize_term,
    parse_character_span,
    parse_offsets,
)
from raysuite.data.readers.columns import SPAN_ROLES, ColumnRequest, cast_to_string
from raysuite.data.readers.delimited import DelimitedFile
from raysuite.data.readers.json_files import JsonFile
from raysuite.data.readers.parquet import ParquetFile
from raysuite.data.schema import Span
from raysuite.storage.filesystem import Location

TableFile = DelimitedFile | JsonFile | ParquetFile
RowCells = dict[str, Any]
# Given any aspect, `locate_opinions` returns one span per term, however often the term occurs.
_DUMMY_ASPECT = Span(start=0, end=0)


class _TokenRecord(BaseModel):
    """A pre-tokenized row, with spans as [start, end) token indices and an optional parse."""

    tokens: list[str] | None
    aspect: tuple[int, int] | None = None
    opinions: list[tuple[int, int]] | None = None
    heads: list[int] | None = None
    deprels: list[str] | None = None


def build_token_row(location: str, cells: dict[str, Any]) -> AspectRow:
    """Convert the `cells` of a pre-tokenized record to a row with character spans."""
    record = _TokenRecord.model_validate(
        {role: decode_cell(cell) or None for role, cell in cells.items()}
    )
    if not record.tokens:
        return AspectRow(location, "")
    if bool(record.heads) != bool(record.deprels):
        raise MalformedRecordError("a parse needs both `heads` and `deprels`")
    tokens = JoinedTokens(record.tokens)
    return AspectRow(
        location,
        tokens.text,
        tokens.get_span(*record.aspect) if record.aspect else None,
        opinions=[tokens.get_span(*span) for span in record.opinions or []],
        parse=tokens.build_parse(record.heads, record.deprels or []) if record.heads else None,
    )


@dataclass(frozen=True)
class SpanTable:
    """A table reader that converts aspect, opinion and token columns to character spans."""

    table: TableFile
    ignored_roles: tuple[str, ...] = ()  # roles whose columns hold unrelated data
    # The number of rows for each (text, term) hash whose term occurs several times in the text.
    repeat_counts: Counter[bytes] = field(default_factory=Counter)
    has_polarities: bool = False  # the labels are SemEval polarities, so `conflict` is skipped

    @classmethod
    def open(cls, table: TableFile, request: ColumnRequest) -> "SpanTable":
        """Wrap `table`, ignoring inferred span columns whose values are mostly not in the texts.

        A document corpus may use such a column name for a category or a comment.
        """
        file = cls(table)
        if "tokens" in table.columns:
            return file
        if "aspect" in table.columns:
            file = file._scan_aspect_column(request.needs_aspects)
        if (
            "opinions" in table.columns
            and not request.settings.opinions
            and file._has_mostly_unmatched_opinions()
        ):
            file = replace(file, ignored_roles=(*file.ignored_roles, "opinions"))
        return file

    def _scan_aspect_column(self, needs_aspects: bool) -> "SpanTable":
        """Return a copy with `repeat_counts` and `has_polarities` computed from all rows.

        Unless `needs_aspects`, the column is ignored instead if most terms are not in their texts.
        """
        nonempty_count = matched_count = 0
        repeat_counts: Counter[bytes] = Counter()
        labels: set[str] = set()
        for other_columns, records in self._iter_cell_batches():
            labels.update(self._normalize_labels(other_columns))
            for cells in records:
                entries = list_cell_entries(cells["aspect"])
                candidates = _find_aspect_candidates(cells, entries[0]) if len(entries) == 1 else []
                nonempty_count += (
                    bool(candidates)
                    or _get_no_aspect_reason(cells["text"], entries) == ASPECT_NOT_IN_TEXT
                )
                matched_count += bool(candidates)
                if len(candidates) > 1:
                    repeat_counts[_hash_text_and_term(cells["text"], entries[0])] += 1
        if not needs_aspects and matched_count * 2 < max(nonempty_count, 1):
            return replace(self, ignored_roles=("aspect", "start"))
        return replace(
            self, repeat_counts=repeat_counts, has_polarities=labels <= {*POLARITY_BY_ALIAS, ""}
        )

    def _has_mostly_unmatched_opinions(self) -> bool:
        """Return whether most terms in the opinions column are not in their texts."""
        net_match_count = 0
        for _, records in self._iter_cell_batches():
            for cells in records:
                spans, unmatched_count = locate_opinions(
                    cells["text"], cells["opinions"], _DUMMY_ASPECT
                )
                net_match_count += len(spans) - unmatched_count
        return net_match_count < 0

    def _normalize_labels(self, columns: dict[str, pa.Array]) -> list[str]:
        """Return the normalized labels of a batch, or an empty list if it has no label column."""
        if "label" not in columns:
            return []
        labels = cast_to_string(self.path, "label", self.columns["label"], columns["label"])
        return [normalize_label(label or "") for label in labels.to_pylist()]

    @property
    def path(self) -> Location:
        return self.table.path

    @property
    def format(self) -> str:
        return self.table.format

    @property
    def ignored_columns(self) -> dict[str, str]:
        """Return the column name of each ignored role other than "start"."""
        return {role: self.table.columns[role] for role in self.ignored_roles if role != "start"}

    @property
    def columns(self) -> dict[str, str]:
        """Return the column name of each role in use, listing "tokens" as "text"."""
        return {
            "text" if role == "tokens" else role: name
            for role, name in self.table.columns.items()
            if role not in self.ignored_roles
        }

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of rows as an array for each role, span column and skip reason column."""
        seen_counts: Counter[bytes] = Counter()
        record_number = 0
        for other_columns, records in self._iter_cell_batches():
            rows = []
            for cells in records:
                record_number += 1
                with wrap_record_errors(self.path, location := f"record {record_number}"):
                    has_tokens = "tokens" in cells
                    rows.append(
                        build_token_row(location, cells)
                        if has_tokens
                        else self._build_row(location, cells, seen_counts)
                    )
            if self.has_polarities and "label" in other_columns:
                is_conflict = pa.array(
                    [key == "conflict" for key in self._normalize_labels(other_columns)], pa.bool_()
                )
                other_columns["label"] = other_columns["label"].take(
                    pa.array(range(len(rows)), pa.int64(), mask=is_conflict)
                )
                other_columns[LABEL_REASON_COLUMN] = pc.if_else(is_conflict, CONFLICT_LABEL, None)
            texts = {"text": pa.array([row.text for row in rows], pa.string())}
            yield texts | other_columns | build_span_columns(rows, "aspect" in self.columns)

    def _iter_cell_batches(self) -> Iterator[tuple[dict[str, pa.Array], list[RowCells]]]:
        """Yield each batch's non-span columns, and each row's text and span cells by role."""
        for batch in self.table.iter_batches():
            span_inputs = {role: batch.pop(role) for role in SPAN_ROLES if role in batch}
            if "text" in batch:
                texts = cast_to_string(self.path, "text", self.columns["text"], batch["text"])
                span_inputs["text"] = texts.fill_null("")
            ignored_roles = list(span_inputs.keys() & self.ignored_roles)
            yield batch, pa.table(span_inputs).drop_columns(ignored_roles).to_pylist()

    def _build_row(self, location: str, cells: RowCells, seen_counts: Counter[bytes]) -> AspectRow:
        """Locate the aspect and opinions of one row in its text, and update `seen_counts`.

        If a term occurs n times in a text and n rows name it, the occurrences are assigned in row
        order. Otherwise a repeated term gets no span.
        """
        text, entries = cells["text"], list_cell_entries(cells.get("aspect"))
        if len(entries) > 1:
            raise MalformedRecordError(f"it has {len(entries)} aspects. Give each a row of its own")
        candidates = _find_aspect_candidates(cells, entries[0]) if entries else []
        row = AspectRow(location, text, no_aspect_reason=_get_no_aspect_reason(text, entries))
        if len(candidates) > 1:
            key = _hash_text_and_term(text, entries[0])
            candidates = (
                [candidates[seen_counts[key]]] if self.repeat_counts[key] == len(candidates) else []
            )
            seen_counts[key] += 1
            row = replace(row, no_aspect_reason=REPEATED_TERM)
        aspect = candidates[0] if candidates else None
        opinions, unmatched_count = locate_opinions(text, cells.get("opinions"), aspect)
        return replace(
            row, aspect=aspect, opinions=opinions, unmatched_opinion_count=unmatched_count
        )


def _find_aspect_candidates(cells: RowCells, entry: Any) -> list[Span]:
    """Return the spans that the aspect `entry` could denote, using the `start` cell if it fits."""
    text = cells["text"]
    if parse_offsets(entry):
        return [span] if (span := parse_character_span(text, entry)) else []
    if not isinstance(entry, str) or is_missing_value(text, entry):
        return []
    with suppress(TypeError, ValueError):
        start = float(cells.get("start", ""))
        # Offsets may count from 1, or include a leading space that the table lost.
        for expected_start in (start, start - 1):
            if matches := [
                span
                for span in find_substring_spans(text, entry)
                if span["start"] == expected_start
            ]:
                return matches
    return find_term_spans(text, entry)


def _get_no_aspect_reason(text: str, entries: list[Any]) -> str:
    """Return the skip reason that applies if the aspect `entries` yield no span."""
    if entries == ["NULL"]:
        return NULL_TARGET
    is_blank = all(isinstance(entry, str) and is_missing_value(text, entry) for entry in entries)
    return NO_ASPECT if is_blank else ASPECT_NOT_IN_TEXT


def _hash_text_and_term(text: str, term: str) -> bytes:
    content = f"{normalize_term(term)}\0{text}".encode(errors="replace")
    return hashlib.blake2b(content, digest_size=8).digest()
