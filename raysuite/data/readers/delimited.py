"""Reader for CSV and TSV files and Excel sheets, with header and delimiter detection.

Every cell is read as a string, so that `NA` and `007` are preserved. A sheet is converted to CSV
lines, so that one parser reads both. A header may follow title lines, and the columns of a table
without a header are numbered from 1.
"""

import csv
import io
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime, time
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa

from raysuite.config.schema import DataSettings
from raysuite.data.readers.columns import SPAN_ROLES, ColumnRequest, MissingColumnError
from raysuite.data.readers.discovery import WORKBOOK_SUFFIXES
from raysuite.data.readers.text_io import (
    MAX_DOCUMENT_CHARACTERS,
    check_compression_ratio,
    get_suffix,
    read_lines,
    split_into_batches,
)
from raysuite.errors import UserError, format_suggestion
from raysuite.storage.filesystem import Location

_MIN_TEXT_LENGTH_RATIO = 2

_MAX_WORKBOOK_BYTES = 1_000_000_000  # uncompressed; a workbook's strings are held in memory

_DELIMITERS = (",", "\t", ";", "|")
_MAX_HEADER_LINE_NUMBER = 20
_SAMPLE_LINE_COUNT = 500
_MAX_HEADER_LENGTH = 100_000


def is_headerless(rows: list[list[str]]) -> bool:
    """Return whether the first of `rows` is data rather than a header.

    It is data if its text has several words and its label recurs below, which a column name never
    does.
    """
    if len({*map(len, rows)}) != 1 or (text_index := _infer_text_column(rows)) is None:
        return False
    first_row, *other_rows = rows
    label_repeats = (
        first_row[index] and row[index] == first_row[index]
        for index in _infer_label_columns(rows, text_index)
        for row in other_rows
    )
    return " " in first_row[text_index].strip() and any(label_repeats)


def resolve_numbered_columns(
    rows: list[list[str]], request: ColumnRequest, source: object
) -> tuple[list[str], dict[str, str]]:
    """Return a headerless table's column names ("1", "2", ...) and the name for each role."""
    names, settings = [str(index + 1) for index in range(len(rows[0]))], request.settings
    rows = [row for row in rows if len(row) == len(names)]
    text_column, label_column = settings.text, settings.label
    if text_column is None and (text_index := _infer_text_column(rows)) is not None:
        text_column = names[text_index]
    if text_column not in names:
        raise _create_ambiguous_column_error(source, "text", names)
    if label_column is None and request.label_mode != "ignored":
        label_candidates = [
            names[index] for index in _infer_label_columns(rows, names.index(text_column))
        ]
        other_names = [name for name in names if name != text_column]
        if len(label_candidates) == 1 or (
            len(other_names) == 1 and request.label_mode == "required"
        ):
            label_column = (label_candidates or other_names)[0]
        elif request.label_mode == "required" and other_names:
            raise _create_ambiguous_column_error(source, "label", label_candidates or other_names)
    resolved_settings = settings.model_copy(update={"text": text_column, "label": label_column})
    return names, replace(request, settings=resolved_settings, training_columns={}).resolve(
        names, source
    )


def _infer_text_column(rows: list[list[str]]) -> int | None:
    """Return the index of the column with by far the longest cells, or None if there is none."""
    mean_lengths = [fmean(map(len, column)) for column in zip(*rows, strict=True)]
    *other_lengths, max_length = sorted(mean_lengths)
    return (
        mean_lengths.index(max_length)
        if max_length > _MIN_TEXT_LENGTH_RATIO * max(other_lengths, default=0)
        else None
    )


def _infer_label_columns(rows: list[list[str]], text_index: int) -> list[int]:
    """Return the indices of the non-text columns with at most one distinct value per two rows."""
    distinct_counts = (len({*column} - {""}) for column in zip(*rows, strict=True))
    return [
        index
        for index, count in enumerate(distinct_counts)
        if index != text_index and 0 < 2 * count <= len(rows)
    ]


def _create_ambiguous_column_error(source: object, role: str, names: list[str]) -> UserError:
    """Create the error for a headerless table in which several columns could have `role`."""
    return UserError(
        f"{source} has no header, and column {' or '.join(names[:20])} could be the {role}. "
        f"Pass data.{role}=NUMBER."
    )


def read_table_lines(path: Location, settings: DataSettings) -> Iterator[str]:
    """Return an iterator over the lines of a delimited file, or of a sheet converted to CSV."""
    if get_suffix(path) in WORKBOOK_SUFFIXES:
        return _read_sheet_lines(path, settings.sheet)
    return read_lines(path, settings.encoding)


def _read_sheet_lines(path: Location, sheet_name: str | None) -> Iterator[str]:
    """Yield the rows of a workbook's sheet as CSV lines, after checking its uncompressed size."""
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file:
            members = zipfile.ZipFile(file).infolist()
            uncompressed_size = sum(member.file_size for member in members)
            check_compression_ratio(
                path, sum(member.compress_size for member in members), uncompressed_size
            )
            if uncompressed_size > _MAX_WORKBOOK_BYTES:
                raise UserError(f"{path} unpacks to over 1 GB, which is the limit. Save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # about unsupported styles
                workbook = load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(workbook):
                yield from map(_format_csv_line, _select_sheet(path, workbook, sheet_name).values)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, ParseError, zipfile.BadZipFile, zlib.error) as error:
        cause = error.__cause__ or error
        raise UserError(f"Cannot read {path} as an Excel workbook: {cause}") from None


def _select_sheet(path: Location, workbook: Any, sheet_name: str | None) -> Any:
    """Return the sheet called `sheet_name` or, if that is None, the only visible non-empty one."""
    sheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some writers state too few rows, which would then be lost
    if sheet_name is not None:
        if sheet_name not in sheets:
            raise UserError(
                f"{path} has no sheet {sheet_name!r}, only {[*sheets]}."
                f"{format_suggestion(sheet_name, sheets)}"
            )
        return sheets[sheet_name]
    visible_sheets = (
        worksheet for worksheet in sheets.values() if worksheet.sheet_state == "visible"
    )
    nonempty_sheets = [
        worksheet
        for worksheet in visible_sheets
        if any(cell is not None for row in worksheet.values for cell in row)
    ]
    if len(nonempty_sheets) > 1:
        titles = [worksheet.title for worksheet in nonempty_sheets]
        raise UserError(f"{path} has the sheets {titles}. Choose one with data.sheet=NAME.")
    if not nonempty_sheets:
        raise UserError(f"{path} is empty.")
    return nonempty_sheets[0]


def _format_csv_line(cells: tuple[Any, ...]) -> str:
    """Format a sheet's row as a fully quoted CSV line, without trailing empty cells."""
    from openpyxl.utils.escape import unescape

    values = ("" if cell is None else cell for cell in cells)
    texts = [
        unescape(cell) if isinstance(cell, str) else _format_cell_value(cell) for cell in values
    ]
    while texts and not texts[-1]:
        texts.pop()
    csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(texts)
    # An emoji is escaped as a surrogate pair, which this round trip joins.
    return buffer.getvalue().encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _format_cell_value(value: Any) -> str:
    """Convert a cell value to a string, omitting a time of midnight from a datetime."""
    is_date_only = isinstance(value, datetime) and value.time() == time()
    return str(value.date() if is_date_only else value)


@dataclass(frozen=True)
class Header:
    """A table's header: its line number (0 if absent), delimiter, names and name per role."""

    line_number: int
    delimiter: str
    names: list[str]
    columns: dict[str, str]

    @property
    def identifying_names(self) -> list[str]:
        """The names that mark this line as a header.

        Span roles are excluded, because "opinion" could also be a row's label.
        """
        return [name for role, name in self.columns.items() if role not in SPAN_ROLES]


def find_header(path: Location, request: ColumnRequest) -> Header:
    """Detect a table's header and delimiter. Without a header, return line 0 and numeric names."""
    settings = request.settings
    first_lines = itertools.islice(read_table_lines(path, settings), _SAMPLE_LINE_COUNT)
    lines = [line[:_MAX_HEADER_LENGTH] for line in first_lines]
    if settings.header is not False:
        try:
            return _find_named_header(path, lines[:_MAX_HEADER_LINE_NUMBER], request)
        except MissingColumnError:
            rows = _parse_sample_rows(path, lines)[1]
            is_numbered = rows and _is_column_number(settings.text or "", rows[0])
            if settings.header or not (is_numbered or is_headerless(rows)):
                raise
    delimiter, rows = _parse_sample_rows(path, lines)
    if not rows:
        raise UserError(f"{path} is empty.")
    return Header(0, delimiter, *resolve_numbered_columns(rows, request, path))


def _parse_sample_rows(path: Location, lines: list[str]) -> tuple[str, list[list[str]]]:
    """Return the detected delimiter and the rows that it yields from `lines`.

    It is the first delimiter that gives all rows the same number of cells.
    """
    if get_suffix(path) in WORKBOOK_SUFFIXES:
        rows = list(filter(None, csv.reader(line for line in lines if line.endswith("\n"))))
        column_count = max(map(len, rows), default=0)
        return ",", [row + [""] * (column_count - len(row)) for row in rows]
    rows_by_delimiter, default_delimiter = {}, _get_default_delimiter(path)
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = [
                row
                for row in csv.reader(
                    lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"
                )
                if "".join(row).strip()
            ]
            is_truncated = len(lines) == _SAMPLE_LINE_COUNT and len(rows) > 1
            rows_by_delimiter[delimiter] = rows[:-1] if is_truncated else rows

    def count_uniform_columns(delimiter: str) -> int:
        """Return the cell count of the sample rows under `delimiter`, or 0 if it varies."""
        cell_counts = {len(row) for row in rows_by_delimiter[delimiter]}
        return cell_counts.pop() if len(cell_counts) == 1 else 0

    best_delimiter = next(
        (
            delimiter
            for delimiter in ("\t", default_delimiter, *rows_by_delimiter)
            if delimiter in rows_by_delimiter and count_uniform_columns(delimiter) > 1
        ),
        default_delimiter,
    )
    return best_delimiter, rows_by_delimiter.get(best_delimiter, [])


def _is_column_number(name: str, cells: list[str]) -> bool:
    """Return whether `name` is a valid 1-based column number for a row of `cells`."""
    return name.isdecimal() and 1 <= int(name) <= len(cells)


def _get_default_delimiter(path: Location) -> str:
    return "\t" if get_suffix(path) in (".tsv", ".tab", ".txt") else ","


def _find_named_header(path: Location, first_lines: list[str], request: ColumnRequest) -> Header:
    """Return the line that best names the requested columns and follows only title lines."""
    candidates, failures = [], []
    for line_number, line in enumerate(first_lines, start=1):
        delimiter = max(
            _DELIMITERS,
            key=lambda candidate_delimiter: len(_split_cells(line, candidate_delimiter)),
        )
        names = _split_cells(line, delimiter)
        if len(names) == 1:
            delimiter = _get_default_delimiter(path)
        # A numeric label or id is not a column name, but pandas writes all-numeric headers.
        is_data = line_number > 1 or any(name and not name.isdecimal() for name in names)
        matchable_names = [
            ""
            if is_data and not request.settings.header and _is_column_number(name, names)
            else name
            for name in names
        ]
        try:
            candidates.append(
                Header(line_number, delimiter, names, request.resolve(matchable_names, path))
            )
        except MissingColumnError as failure:
            if any(names):
                failures.append((_count_nonempty_cells(names) < 2, line_number, failure))

    def score_header(header: Header) -> tuple[int, int]:
        """Return a sort key: the count of explicit column matches, then of identifying names."""
        return request.count_explicit_matches(header.columns), len(header.identifying_names)

    def is_below_title(header: Header) -> bool:
        """Return whether the lines above `header`, if any, can be a title rather than data."""
        # A row of data can hold a word such as "comment", but hardly two column names.
        if len(set(header.identifying_names)) > 1:
            return True
        min_table_columns = max(_count_nonempty_cells(header.names), 2 * score_header(header)[0])
        preceding_lines = first_lines[: header.line_number - 1]
        return all(
            _count_nonempty_cells(_split_cells(line, header.delimiter)) < min_table_columns
            for line in preceding_lines
        )

    valid_candidates = list(filter(is_below_title, candidates))
    if not valid_candidates:
        raise min(failures)[-1] if failures else UserError(f"{path} is empty.")
    best_valid = max(valid_candidates, key=score_header)
    best_overall = max(candidates, key=score_header)
    if score_header(best_overall) > score_header(best_valid):
        raise UserError(
            f"{path}: line {best_valid.line_number} and line {best_overall.line_number} could "
            "each be the header. Delete any lines above the header, or pass data.text=NAME."
        )
    return best_valid


def _split_cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader(io.StringIO(line, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _count_nonempty_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))


@dataclass(frozen=True)
class DelimitedFile:
    """A CSV or TSV file, or an Excel sheet, with its detected header and quoting."""

    path: Location
    settings: DataSettings
    header: Header
    is_quoted: bool = True

    @classmethod
    def open(cls, path: Location, request: ColumnRequest) -> "DelimitedFile":
        """Detect the header and quoting of `path`, and resolve its columns."""
        file = cls(path, request.settings, find_header(path, request))
        return replace(file, is_quoted=False) if file._is_unquoted_tsv() else file

    @property
    def format(self) -> str:
        """Return the format's display name, with the encoding unless it is UTF-8."""
        if get_suffix(self.path) in WORKBOOK_SUFFIXES:
            return "Excel"
        name, encoding = "TSV" if self.header.delimiter == "\t" else "CSV", self.settings.encoding
        return name if encoding == "utf-8" else f"{name} in {encoding}"

    @property
    def columns(self) -> dict[str, str]:
        """Return the column name of each role."""
        return self.header.columns

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of rows as a string array for each role."""
        column_indices = {
            role: self.header.names.index(name) for role, name in self.columns.items()
        }
        for rows in split_into_batches(self._iter_rows(), lambda row: sum(map(len, row))):
            yield {
                role: pa.array([row[index] for row in rows], pa.string())
                for role, index in column_indices.items()
            }

    def _iter_lines(self) -> Iterator[str]:
        """Return an iterator over the lines after the header."""
        return itertools.islice(
            read_table_lines(self.path, self.settings), self.header.line_number, None
        )

    def _iter_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the cells of each CSV record after the header."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
        reader = csv.reader(
            self._iter_lines(),
            delimiter=self.header.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.header.delimiter != "\t",
            strict=True,
        )
        line_number = self.header.line_number + 1
        try:
            for record in reader:
                yield line_number, record
                line_number = self.header.line_number + reader.line_num + 1
        except csv.Error as error:
            raise self._create_malformed_error(line_number, str(error)) from None

    def _iter_rows(self) -> Iterator[list[str]]:
        """Yield the data rows, padded to the header's length, without blank or header rows.

        Raise `UserError` for a row with excess cells.
        """
        column_count = len(self.header.names)
        named_column_count = max(index for index, name in enumerate(self.header.names) if name) + 1
        extra_cells_error, has_fitting_row = None, False
        is_sheet = get_suffix(self.path) in WORKBOOK_SUFFIXES
        for line_number, row in self._iter_records():
            cells = [cell.strip() for cell in row]
            # In a file of one column, "" is a row with an empty text and not a blank row.
            if not any(cells) and not (column_count == 1 and row == [""]):
                continue
            # Files joined with `cat` repeat their header.
            if self.header.line_number and named_column_count > 1 and cells == self.header.names:
                continue
            if is_sheet:  # sheets have no quoting errors, so an excess cell is an annotation
                row, cells = row[:column_count], cells[:named_column_count]
            # Empty cells at the end are harmless only where every row has them.
            has_fitting_row = has_fitting_row or len(row) <= column_count
            if any(cells[named_column_count:]) or (
                len(row) > column_count and extra_cells_error is None
            ):
                extra_cells_error = self._create_malformed_error(
                    line_number, f"it has {len(row)} cells, the header {named_column_count}"
                )
            if extra_cells_error and (has_fitting_row or any(cells[named_column_count:])):
                raise extra_cells_error
            yield row + [""] * (column_count - len(row))

    def _create_malformed_error(self, line_number: int, cause: str) -> UserError:
        return UserError(
            f"{self.path}, line {line_number}: {cause}. Put quotes around a text that holds "
            f"{self.header.delimiter!r}, a line break or a quote, and double the quotes inside it."
        )

    def _is_unquoted_tsv(self) -> bool:
        """Return whether this is a TSV file whose quotation marks are literal text.

        Many TSV writers never quote, and their texts may then begin with a quotation mark.
        """
        if self.header.delimiter != "\t":
            return False
        tab_count = len(self.header.names) - 1
        line_tab_counts = {line.count("\t") for line in self._iter_lines() if line.strip()}
        if max(line_tab_counts, default=0) > tab_count:
            return False
        try:
            # Two unrelated quotation marks merge all lines and tabs between them into one cell.
            return any(
                tab_count
                and "\n" in cell
                and cell.count("\t") >= tab_count * len(cell.splitlines()[1:])
                for _, record in self._iter_records()
                for cell in record
                if "\t" in cell
            )
        except UserError:
            return line_tab_counts == {tab_count}
