"""The row type of all ABSA parsers, its skip reasons, and its conversion to Arrow columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pyarrow as pa
from pydantic import ValidationError

from raysuite.config.schema import DataSettings
from raysuite.data.labels import normalize_label
from raysuite.data.readers.columns import KEEP_PREFIX, ColumnRequest, MissingLabelsError
from raysuite.data.readers.text_io import split_into_batches
from raysuite.data.schema import SPAN_COLUMNS, ParsedToken, Span
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location

# Skip reasons. Messages show them after a row count, as in "3 with no aspect".
NO_ASPECT = "no aspect"
NULL_TARGET = "NULL target"
ASPECT_NOT_IN_TEXT = "aspect not in the text"
REPEATED_TERM = "a repeated aspect term (add a `start` column with its character offset)"
CONFLICT_LABEL = "conflict label"
MIXED_POLARITIES = "mixed polarities"
NOT_IN_SEMEVAL = "no SemEval polarity"
NOT_TRANSFORMED = "no dependable label (not the term at `trans_id`)"

# Auxiliary batch columns, from which the corpus derives skip reasons and counts.
ASPECT_REASON_COLUMN = "aspect_fault"
LABEL_REASON_COLUMN = "label_fault"
UNMATCHED_OPINIONS_COLUMN = "unplaced_opinions"

_POLARITY_ALIASES = {
    "positive": ("positive", "pos", "1", "+1"),
    "negative": ("negative", "neg", "-1"),
    "neutral": ("neutral", "neu", "0"),
    CONFLICT_LABEL: ("conflict",),
}
POLARITY_BY_ALIAS = {
    alias: name for name, aliases in _POLARITY_ALIASES.items() for alias in aliases
}


class MalformedRecordError(Exception):
    """An invalid record. `wrap_record_errors` adds the file and the location."""


@contextmanager
def wrap_record_errors(path: Location, location: str) -> Iterator[None]:
    """Convert record and validation errors to a `UserError` that names `path` and `location`."""
    try:
        yield
    except MalformedRecordError as error:
        raise UserError(f"{path}, {location}: {error}.") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "its content"
        raise UserError(f"{path}, {location}: {field_path}: {first_error['msg']}.") from None


@dataclass(frozen=True)
class AspectRow:
    """One aspect of one sentence, as every ABSA parser yields it."""

    location: str  # such as "line 3"
    text: str
    aspect: Span | None = None
    polarities: Sequence[str] = ()  # as the file spells them; a merged target has several
    opinions: Sequence[Span] = ()
    parse: list[ParsedToken] | None = field(default=None, repr=False)
    id: str | None = None
    no_aspect_reason: str = NO_ASPECT  # the skip reason, if `aspect` is None
    no_label_reason: str | None = None  # the skip reason, if there are no `polarities`
    unmatched_opinion_count: int = 0  # opinion terms that are not in the text


def merge_duplicate_targets(sentence: AspectRow, targets: Iterable[AspectRow]) -> list[AspectRow]:
    """Merge the `targets` with equal aspect spans. Return `[sentence]` if there are no targets."""
    merged: dict[object, AspectRow] = {}
    for index, row in enumerate(targets):
        key = (row.aspect["start"], row.aspect["end"]) if row.aspect else index
        if existing := merged.get(key):
            row = replace(
                existing,
                polarities=[*existing.polarities, *row.polarities],
                opinions=[*existing.opinions, *row.opinions],
                unmatched_opinion_count=existing.unmatched_opinion_count
                + row.unmatched_opinion_count,
            )
        merged[key] = row
    return list(merged.values()) or [sentence]


def build_span_columns(rows: Sequence[AspectRow], has_aspects: bool) -> dict[str, pa.Array]:
    """Return the Arrow columns for the spans of `rows` and their unmatched opinion counts.

    The aspect and its skip reason are included only if `has_aspects`.
    """
    values: dict[str, list] = {
        "opinions": [_sort_unique_spans(row.opinions) or None for row in rows],
        "parse": [row.parse or None for row in rows],
    }
    columns = {
        UNMATCHED_OPINIONS_COLUMN: pa.array(
            [row.unmatched_opinion_count for row in rows], pa.int32()
        )
    }
    if has_aspects:
        values["aspect"] = [row.aspect for row in rows]
        skip_reasons = [None if row.aspect else row.no_aspect_reason for row in rows]
        columns[ASPECT_REASON_COLUMN] = pa.array(skip_reasons, pa.string())
    return columns | {
        name: pa.array(column, SPAN_COLUMNS.field(name).type) for name, column in values.items()
    }


def _sort_unique_spans(spans: Sequence[Span]) -> list[Span]:
    unique_offsets = {(span["start"], span["end"]) for span in spans}
    return [Span(start=start, end=end) for start, end in sorted(unique_offsets)]


@dataclass(frozen=True)
class AspectFormat:
    """A fixed ABSA file format: its display name and its parser."""

    name: str
    read_rows: Callable[[Location, DataSettings], Iterator[AspectRow]]
    missing_labels_hint: str = "Use a file that has them."


@dataclass(frozen=True)
class AspectFile:
    """A file in a fixed ABSA format, with the same interface as the table readers."""

    path: Location
    aspect_format: AspectFormat
    settings: DataSettings
    columns: dict[str, str]

    @classmethod
    def open(
        cls, path: Location, aspect_format: AspectFormat, request: ColumnRequest
    ) -> "AspectFile":
        """Parse all of `path` to find which fields it has, and resolve the requested columns."""
        settings = request.settings
        present_fields = set()
        for row in aspect_format.read_rows(path, settings):
            row_fields = {
                "text": True,
                "label": row.polarities,
                "opinions": row.opinions,
                "id": row.id,
            }
            present_fields |= {name for name, value in row_fields.items() if value}
        if not present_fields:
            raise UserError(f"{path} has no rows.")
        if request.label_mode == "required" and "label" not in present_fields:
            raise MissingLabelsError(
                f"{path} ({aspect_format.name}) has no polarities. "
                f"{aspect_format.missing_labels_hint}"
            )

        should_read_role = {
            "text": True,
            "label": "label" in present_fields and request.label_mode != "ignored",
            "aspect": request.aspect_mode != "ignored",
            "opinions": "opinions" in present_fields,
        }
        columns = {role: role for role, should_read in should_read_role.items() if should_read}
        keep_columns = {KEEP_PREFIX + name: name for name in settings.keep}
        for role, name in (({"id": settings.id} if settings.id else {}) | keep_columns).items():
            available_names = sorted(present_fields - {"opinions"} | {"aspect"})
            if name.casefold() not in available_names:
                raise UserError(
                    f"{path} ({aspect_format.name}) has no column {name!r} for "
                    f"{'data.id' if role == 'id' else 'data.keep'}. "
                    f"It has: {', '.join(available_names)}."
                )
            columns[role] = name.casefold()
        return cls(path, aspect_format, settings, columns)

    @property
    def format(self) -> str:
        return self.aspect_format.name

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of rows as an array for each role, span column and skip reason column."""
        should_read_labels = "label" in self.columns.values()
        for rows in split_into_batches(
            self.aspect_format.read_rows(self.path, self.settings), lambda row: len(row.text)
        ):
            labels = [
                self._resolve_label(row) if should_read_labels else (None, None) for row in rows
            ]
            values = {
                "text": [row.text for row in rows],
                "aspect": [
                    row.aspect and row.text[row.aspect["start"] : row.aspect["end"]] for row in rows
                ],
                "id": [row.id for row in rows],
                "label": [label for label, _ in labels],
            }
            columns = {
                role: pa.array(values[name], pa.string())
                for role, name in self.columns.items()
                if role not in ("aspect", "opinions")
            }
            columns[LABEL_REASON_COLUMN] = pa.array(
                [skip_reason for _, skip_reason in labels], pa.string()
            )
            yield columns | build_span_columns(rows, "aspect" in self.columns)

    def _resolve_label(self, row: AspectRow) -> tuple[str | None, str | None]:
        """Return (label, None) if `row` has one usable polarity, else (None, skip reason)."""
        with wrap_record_errors(self.path, row.location):
            names = set(map(_parse_polarity, row.polarities))
        if len(names) != 1:
            return None, MIXED_POLARITIES if names else row.no_label_reason
        return (None, CONFLICT_LABEL) if CONFLICT_LABEL in names else (names.pop(), None)


def _parse_polarity(raw_label: str) -> str:
    """Return the canonical name of a polarity, or raise `MalformedRecordError`."""
    if name := POLARITY_BY_ALIAS.get(normalize_label(raw_label)):
        return name
    raise MalformedRecordError(
        f"{raw_label[:40]!r} is not a polarity. Use positive, negative and neutral, or 1, -1 "
        "and 0; other labels need a table with text, aspect and label columns"
    )
