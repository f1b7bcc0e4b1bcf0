"""Selection of the reader for each input file, by its suffix and its first lines."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from raysuite.data.readers.absa import formats
from raysuite.data.readers.absa.records import AspectFile, AspectFormat
from raysuite.data.readers.absa.tables import SpanTable, TableFile
from raysuite.data.readers.columns import SPAN_ROLES, ColumnRequest
from raysuite.data.readers.delimited import DelimitedFile, find_header
from raysuite.data.readers.discovery import (
    DELIMITED_SUFFIXES,
    JSON_LINES_SUFFIXES,
    JSON_SUFFIX,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    XML_SUFFIXES,
    create_unknown_format_error,
    filter_out_documentation,
    find_data_files,
    is_structured_file,
)
from raysuite.data.readers.json_files import JsonFile, iter_json_records
from raysuite.data.readers.parquet import ParquetFile
from raysuite.data.readers.plain_text import TextFiles, open_text_files
from raysuite.data.readers.text_io import (
    detect_encoding,
    get_suffix,
    iter_nonblank_lines,
    read_lines,
)
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location, PathLike

_SAMPLE_LINE_COUNT = 20

_SEMEVAL_FORMAT = AspectFormat("SemEval XML", formats.read_semeval)
_TOWE_FORMAT = AspectFormat(
    "TOWE",
    formats.read_towe,
    "Pass data.polarities=FILE with the SemEval XML that its sentences come from.",
)
_TOWE_HEADER = re.compile(r"(?=.*\btarget.tags\b).*\bopinion.words.tags\b", re.IGNORECASE)
_FORMATS_BY_LINE_PATTERN = (
    (re.compile(rf"{formats.ASTE_SEPARATOR}\s*\["), AspectFormat("ASTE v2", formats.read_aste_v2)),
    (
        re.compile(rf"{formats.ASTE_SEPARATOR}\s*\S+=[OT]"),
        AspectFormat("ASTE v1", formats.read_aste_v1),
    ),
    (formats.ASPECT_PLACEHOLDER, AspectFormat("$T$", formats.read_placeholder_format)),
    (formats.ASPECT_MARKER, AspectFormat("PyABSA inference", formats.read_pyabsa_inference)),
)
_ARTS_ENRICHED_FORMAT = AspectFormat("ARTS", formats.read_arts_enriched)
_FORMATS_BY_JSON_KEYS = (
    (
        {"sentence", "term_list", "trans_id"},
        AspectFormat("TextFlint", formats.read_arts_term_lists),
    ),
    ({"sentence", "term_list"}, AspectFormat("ARTS term list", formats.read_arts_term_lists)),
    ({"tokens", "aspect_sentiment"}, AspectFormat("R-GAT JSON", formats.read_rgat)),
    ({"sentence", "term"}, _ARTS_ENRICHED_FORMAT),
)

DataFile = TableFile | SpanTable | AspectFile | TextFiles
# A path whose format is yet to be detected, or a reader that was cheap to create.
DataInput = Location | TextFiles | ParquetFile


def detect_aspect_format(path: Location, encoding: str) -> AspectFormat | None:
    """Return the fixed ABSA format of `path`, or None for a generic table or plain text."""
    suffix = get_suffix(path)
    if suffix in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES):
        return None
    if suffix in XML_SUFFIXES:
        return _SEMEVAL_FORMAT
    if suffix in JSON_LINES_SUFFIXES:
        # With one term per line, the file is read as a table, which keeps its other columns.
        return (
            None
            if (aspect_format := _detect_json_format(path, encoding)) is _ARTS_ENRICHED_FORMAT
            else aspect_format
        )
    if suffix == JSON_SUFFIX:
        return _detect_json_format(path, encoding)
    first_lines = [
        line for _, line in islice(iter_nonblank_lines(path, encoding), _SAMPLE_LINE_COUNT)
    ]
    if suffix in DELIMITED_SUFFIXES:
        return _TOWE_FORMAT if any(_TOWE_HEADER.match(line) for line in first_lines) else None
    matching_formats = (
        aspect_format
        for line in first_lines
        for pattern, aspect_format in _FORMATS_BY_LINE_PATTERN
        if pattern.search(line)
    )
    return next(matching_formats, None)


def _detect_json_format(path: Location, encoding: str) -> AspectFormat | None:
    """Return the ABSA format whose keys the first JSON record has, or None."""
    *_, first_record = next(iter_json_records(path, encoding), (None,))
    keys = set(first_record) if isinstance(first_record, dict) else set()
    return next(
        (
            aspect_format
            for required_keys, aspect_format in _FORMATS_BY_JSON_KEYS
            if required_keys <= keys
        ),
        None,
    )


def open_data_files(location: PathLike, request: ColumnRequest) -> Iterator[DataFile]:
    """Yield a reader for each data file at `location`. Small text files share one reader."""
    inputs = list_data_inputs(location, request)
    return (open_data_input(data_input, request) for data_input in inputs)


def list_data_inputs(location: PathLike, request: ColumnRequest) -> list[DataInput]:
    """Return the inputs at `location`, without the scans of whole files that opening may need."""
    paths = find_data_files(location)
    if not any(map(is_structured_file, paths)):
        # Directories of aspect files also hold notes and scripts.
        candidate_paths = (
            filter_out_documentation([path for path in paths if get_suffix(path) == ".txt"])
            or paths
        )
        if _is_plain_text_corpus(candidate_paths, request):
            return [*open_text_files(location, paths, request)]
        paths = candidate_paths
    return [*paths]


def open_data_input(data_input: DataInput, request: ColumnRequest) -> DataFile:
    return open_data_file(data_input, request) if isinstance(data_input, Location) else data_input


def open_divisible_file(data_input: DataInput, request: ColumnRequest) -> ParquetFile | None:
    """Return the reader of a Parquet file whose row groups can be read separately, or None.

    Locating an aspect term depends on the other rows of its file.
    """
    if not isinstance(data_input, Location) or get_suffix(data_input) not in PARQUET_SUFFIXES:
        return None
    file = ParquetFile.open(data_input, request)
    return None if file.columns.keys() & SPAN_ROLES else file


def validate_header(data_input: DataInput, request: ColumnRequest) -> None:
    """Raise `UserError` if the header of a delimited or Parquet file does not match `request`."""
    open_divisible_file(data_input, request)
    if isinstance(data_input, Location) and get_suffix(data_input) in DELIMITED_SUFFIXES:
        request = _resolve_encoding(data_input, request)
        if not detect_aspect_format(data_input, request.settings.encoding):
            find_header(data_input, request)


def open_data_file(path: Location, request: ColumnRequest) -> DataFile:
    """Detect the encoding and format of `path`, and return its reader."""
    request = _resolve_encoding(path, request)
    if aspect_format := detect_aspect_format(path, request.settings.encoding):
        return AspectFile.open(path, aspect_format, request)
    table = _open_table(path, request)
    return SpanTable.open(table, request) if table.columns.keys() & SPAN_ROLES else table


def has_aspects(file: DataFile, request: ColumnRequest) -> bool:
    """Return whether `request` finds aspects in `file`, which is parsed only if it may have any."""
    table = file.table if isinstance(file, SpanTable) else file
    if isinstance(table, DelimitedFile | JsonFile):
        names = table.names if isinstance(table, JsonFile) else table.header.names
        if request.find_aspect_column(names) is None:
            return False
    return "aspect" in open_data_file(file.path, request).columns


def list_file_paths(file: DataFile | DataInput) -> list[Location]:
    """Return the paths that `file` covers: several for `TextFiles`, else one."""
    if isinstance(file, Location):
        return [file]
    return [path for path, *_ in file.files] if isinstance(file, TextFiles) else [file.path]


def _is_plain_text_corpus(paths: list[Location], request: ColumnRequest) -> bool:
    """Return whether `paths` are plain text documents rather than tables or an ABSA format."""
    if request.settings.document:
        return True
    first_path, request = paths[0], _resolve_encoding(paths[0], request)
    if len(paths) == 1 or detect_aspect_format(first_path, request.settings.encoding):
        return False
    return len({path.parent for path in paths}) > 1 or not _is_table(first_path, request)


def _is_table(path: Location, request: ColumnRequest) -> bool:
    """Return whether the content of a text file is a delimited table, as Excel saves to `.txt`."""
    lines = [
        line
        for line in islice(read_lines(path, request.settings.encoding), _SAMPLE_LINE_COUNT)
        if line.strip()
    ]
    if not lines:
        raise UserError(f"{path} is empty.")
    with suppress(UserError):
        header = find_header(path, request)
        if len(header.names) > 1 and (header.line_number == 1 or header.delimiter == "\t"):
            return True
    return len({line.count("\t") for line in lines}) == 1 and "\t" in lines[0].strip()


def _resolve_encoding(path: Location, request: ColumnRequest) -> ColumnRequest:
    """Return `request` with the detected encoding of `path`. Binary formats leave it unchanged."""
    if get_suffix(path) in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES):
        return request
    update = {"encoding": detect_encoding(path, request.settings.encoding)}
    return replace(request, settings=request.settings.model_copy(update=update))


def _open_table(path: Location, request: ColumnRequest) -> TableFile:
    """Open `path` as a JSON, Parquet or delimited table, or raise `UserError`."""
    suffix = get_suffix(path)
    if suffix in (JSON_SUFFIX, *JSON_LINES_SUFFIXES):
        return JsonFile.open(path, request)
    if suffix in PARQUET_SUFFIXES:
        return ParquetFile.open(path, request)
    if suffix in (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES) or _is_table(path, request):
        return DelimitedFile.open(path, request)
    raise create_unknown_format_error(path, "content")
