"""Reader for JSON and JSON Lines files in the common record layouts."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raysuite.data.readers.columns import ColumnRequest, create_non_scalar_error
from raysuite.data.readers.discovery import JSON_LINES_SUFFIXES
from raysuite.data.readers.text_io import (
    MAX_DOCUMENT_CHARACTERS,
    get_suffix,
    read_full_text,
    read_lines,
    read_prefix,
    split_into_batches,
)
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location

MAX_NESTING_DEPTH = 100
# pandas and `json.dumps` write NaN for a missing value.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def iter_json_records(path: Location, encoding: str) -> Iterator[tuple[str, str | None, Any]]:
    """Yield (location, key, record) from a JSON list, an object of records or JSON Lines.

    The location is for error messages. The key is None except in an object of records.
    """
    if is_json_lines(path, encoding):
        lines = _iter_line_records(path, encoding)
        yield from ((f"line {number}", None, record) for number, record in lines)
    elif isinstance(content := _load_json_file(path, encoding), dict) and "sentence" not in content:
        yield from ((f"record {key!r}", key, record) for key, record in content.items())
    else:
        records = enumerate(content if isinstance(content, list) else [content], start=1)
        yield from ((f"record {number}", None, record) for number, record in records)


def iter_table_records(path: Location, encoding: str) -> Iterator[dict[str, Any]]:
    """Yield a dict per row of JSON Lines, a JSON list, or a layout that `_extract_rows` reads."""
    if is_json_lines(path, encoding):
        yield from (record for _, record in _iter_line_records(path, encoding))
        return
    if isinstance(content := _load_json_file(path, encoding), dict):
        content = _extract_rows(content, path)
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise UserError(f"Cannot tell the format of {path}: it holds no list of objects.")
    yield from content


def is_json_lines(path: Location, encoding: str) -> bool:
    """Return whether `path` is JSON Lines, by its suffix or else its first lines.

    TextFlint and Amazon's dumps use the suffix `.json` for JSON Lines.
    """
    if get_suffix(path) in JSON_LINES_SUFFIXES:
        return True
    first_line, _, remainder = (
        read_prefix(path, encoding, MAX_DOCUMENT_CHARACTERS).lstrip().partition("\n")
    )
    return not first_line or (
        first_line[0] == "{" and first_line.rstrip()[-1] == "}" and remainder.lstrip()[:1] == "{"
    )


def _extract_rows(content: dict[str, Any], path: Location) -> Any:
    """Convert a top-level JSON object to a list of row dicts.

    It may have a pandas layout, wrap one list of records, or be a single record.
    """
    values = list(content.values())
    match content:
        case {"columns": list(names), "data": [list(), *_] as rows}:
            if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
                raise UserError(f"{path} has a row that does not fit its {len(names)} columns.")
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    list_keys = [
        key
        for key, value in content.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(list_keys) > 1:
        raise UserError(f"{path} holds the lists {list_keys}. Save each one as a file of its own.")
    if list_keys:
        return content[list_keys[0]]
    if all(isinstance(value, list) for value in values) and len({*map(len, values)}) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [content]
    # The outer keys are either columns or rows. Only rows have numeric keys, and rows are assumed
    # to outnumber columns.
    keys = list(dict.fromkeys(key for value in values for key in value))
    has_numeric_keys = [all(map(str.isdecimal, key_set)) for key_set in (content, keys)]
    if has_numeric_keys[0] or (not has_numeric_keys[1] and len(content) >= len(keys)):
        return values
    return [{name: column.get(key) for name, column in content.items()} for key in keys]


def _iter_line_records(path: Location, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and the parsed object of each non-blank line of JSON Lines."""
    for line_number, line in enumerate(read_lines(path, encoding), start=1):
        if not line.strip():
            continue
        try:
            if not isinstance(record := _parse_json(line), dict):
                raise ValueError("not an object")
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {line_number}: {cause}. JSON Lines holds one whole object on "
                "each line."
            ) from None
        yield line_number, record


def _load_json_file(path: Location, encoding: str) -> Any:
    """Parse `path` as one JSON value. Raise `UserError` if it is invalid."""
    text = read_full_text(path, encoding)
    try:
        return _parse_json(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from None


def _parse_json(text: str) -> Any:
    """Parse `text`, with NaN as None. Raise `ValueError` beyond `MAX_NESTING_DEPTH`."""
    depth_message = f"it is nested over {MAX_NESTING_DEPTH} deep, which is the limit"
    try:
        content = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(depth_message) from None
    containers = [content] if text.count("[") + text.count("{") > MAX_NESTING_DEPTH else []
    for _ in range(MAX_NESTING_DEPTH if containers else 0):
        child_groups = (
            container.values() if isinstance(container, dict) else container
            for container in containers
            if isinstance(container, list | dict)
        )
        containers = [
            value
            for children in child_groups
            for value in children
            if isinstance(value, list | dict)
        ]
    if containers:
        raise ValueError(depth_message)
    return content


@dataclass(frozen=True)
class JsonFile:
    """A JSON or JSON Lines file that is read as a table."""

    path: Location
    columns: dict[str, str]
    encoding: str
    format: str
    names: list[str]  # of all columns

    @classmethod
    def open(cls, path: Location, request: ColumnRequest) -> "JsonFile":
        """Scan all records of `path` for their keys, and resolve the columns."""
        encoding = request.settings.encoding
        # Writers leave out keys without a value, so any line may be the first to hold one.
        field_types = {
            (name, type(value)): None
            for record in iter_table_records(path, encoding)
            for name, value in record.items()
        }
        if not field_types:
            raise UserError(f"{path} is empty.")
        names = list({name: None for name, _ in field_types})
        list_columns = [name for name, value_type in field_types if value_type is list]
        format_name = "JSON Lines" if is_json_lines(path, encoding) else "JSON"
        return cls(path, request.resolve(names, path, list_columns), encoding, format_name, names)

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of rows as an array for each role."""
        for records in split_into_batches(
            iter_table_records(self.path, self.encoding), _count_record_characters
        ):
            yield {
                role: self._build_column(role, [record.get(name) for record in records])
                for role, name in self.columns.items()
            }

    def _build_column(self, role: str, values: list[Any]) -> pa.Array:
        """Convert `values` to an Arrow array, using strings for nested or mixed values."""
        is_nested = any(isinstance(value, list | dict) for value in values)
        if is_nested and role in ("text", "label"):
            raise create_non_scalar_error(self.path, role, self.columns[role], "lists or objects")
        # These fail on mixed types, or on a lone surrogate left by truncating an emoji.
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            if not is_nested:
                return pa.array(values)
        return pa.array([_to_text(value) for value in values], pa.string())


def _count_record_characters(record: dict[str, Any]) -> int:
    """Return the total length of the top-level string values of `record`."""
    return sum(len(value) for value in record.values() if isinstance(value, str))


def _to_text(value: Any) -> str | None:
    """Return `value` as a string, JSON-encoded if needed, with lone surrogates replaced."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _LONE_SURROGATE.sub("\ufffd", text)
