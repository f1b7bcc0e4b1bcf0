"""Expansion of a file, directory or glob to data files, and naming of corpora and splits."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from raysuite.data.readers.text_io import get_suffix
from raysuite.errors import UserError, format_suggestion
from raysuite.storage.atomic import STAGING_SUFFIX
from raysuite.storage.dataframes import materialize_data_source
from raysuite.storage.filesystem import (
    Location,
    PathLike,
    RemotePath,
    is_local,
    is_uri,
    list_children,
    list_file_stats,
    parse_location,
    strip_uri_scheme,
)
from raysuite.storage.output_directory import MANIFEST_FILENAME

_PREDICTION_COLUMNS = {"prediction", "confidence", "top_words", "top_weights", "truncated"}
_HEADER_BYTES = 2**17  # enough for the probability columns of thousands of labels
_PAGE_TITLE_END = " · raysuite</title>".encode()

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
JSON_SUFFIX, JSON_LINES_SUFFIXES = ".json", (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
XML_SUFFIXES = (".xml",)
_TEXT_SUFFIXES = (".txt", ".pos", ".neg", "")
_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES)
_DATA_SUFFIXES = (*_TABLE_SUFFIXES, ".seg", ".apc", ".inference")
# Beside tables, files with these suffixes are more likely to be notes than data.
_AMBIGUOUS_SUFFIXES = (*XML_SUFFIXES, ".txt", ".raw", JSON_SUFFIX)
# Spark, editors and raysuite itself store metadata under such names.
_HIDDEN_PREFIXES = (".", "_", "~$")
_DOCUMENTATION_STEMS = ("readme", "license", "licence")
_MAX_IGNORED_TEXT_FILES = 20
_UNSUPPORTED_SUFFIXES = (
    ".json",
    ".xls",
    ".ods",
    ".arrow",
    ".tar",
    ".tgz",
    ".gzip",
    ".zip",
    ".zst",
    ".bz2",
    ".xz",
)
_SUPPORTED_FORMATS_HINT = (
    "CSV (.csv), TSV (.tsv), Excel (.xlsx), JSON (.json, .jsonl), Parquet (.parquet) or a "
    "directory of text files, or for aspects SemEval "
    "(.xml), ASTE (.txt), $T$ (.seg, .raw, .apc, .txt), PyABSA (.inference), or R-GAT, ARTS or "
    "TextFlint (.json)"
)

SPLIT_FILE_STEMS = {
    "data.train": ("train",),
    "data.dev": ("dev", "val", "valid", "validation"),
    "data.test": ("test",),
}


def filter_out_previous_outputs(
    location: Location, files: list[Location], is_data_candidate: Callable[[Location], bool]
) -> list[Location]:
    """Return the `files` of the directory or glob `location` without raysuite's outputs.

    Output directories below a directory are skipped. Other outputs among data files raise
    `UserError`, because the user may have added them as data. If `location` names nothing but
    outputs, they are the intended input.
    """
    base_directory = location  # for a glob, the directory before its wildcards
    while base_directory != base_directory.parent and not base_directory.is_dir():
        base_directory = base_directory.parent

    @cache
    def find_output_directory(directory: Location) -> Location | None:
        """Return the outermost directory with a manifest on the path to `directory`, or None."""
        if directory in (base_directory, directory.parent):
            return None
        outer_directory = find_output_directory(directory.parent)
        return outer_directory or (directory if (directory / MANIFEST_FILENAME).is_file() else None)

    def is_in_staging_directory(file: Location) -> bool:
        directory = find_output_directory(file.parent)
        return directory is not None and directory.name.endswith(STAGING_SUFFIX)

    files = [file for file in files if not is_in_staging_directory(file)]
    nested_outputs = {file for file in files if find_output_directory(file.parent)}
    candidates = [file for file in files if file not in nested_outputs]
    standalone_outputs = {file for file in candidates if len(files) > 1 and _is_output_file(file)}
    if not any(is_data_candidate(file) for file in candidates if file not in standalone_outputs):
        return files
    matched_outputs = (
        standalone_outputs if base_directory == location else standalone_outputs | nested_outputs
    )
    if ambiguous_outputs := list(filter(is_data_candidate, matched_outputs)):
        raise UserError(
            f"{location} includes {min(ambiguous_outputs, key=str)}, which is an output of "
            "raysuite, beside other data. Move it, or name the data files by a glob that does not "
            "match it."
        )
    return [file for file in candidates if file not in standalone_outputs]


def _is_output_file(file: Location) -> bool:
    """Return whether `file` is a table of predictions or an HTML page that raysuite wrote."""
    suffix = file.suffix.lower()
    if suffix not in (".csv", ".jsonl", ".parquet", ".html"):
        return False
    with suppress(OSError, ValueError), file.open("rb") as stream:  # the reader reports errors
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            return _PREDICTION_COLUMNS.issubset(pq.read_schema(stream).names)
        prefix = stream.read(_HEADER_BYTES)
        if suffix == ".html":
            return _PAGE_TITLE_END in prefix
        first_line = prefix.partition(b"\n")[0].decode(errors="replace")
        pattern = r'"(\w+)": ' if suffix == ".jsonl" else r"(?:^|,)(\w+)(?=,|\r|$)"
        return _PREDICTION_COLUMNS.issubset(re.findall(pattern, first_line))
    return False


def find_data_files(location: PathLike) -> list[Location]:
    """Return the data files that a file, directory or glob names, sorted by path.

    This order determines the row indices. Raise `UserError` if there are no data files, or if an
    unsupported file among them may hold data.
    """
    files = _list_matching_files(location := materialize_data_source(location))
    if parse_location(location).is_file():
        if not _filter_by_suffix(files, (*_DATA_SUFFIXES, *_AMBIGUOUS_SUFFIXES, *_TEXT_SUFFIXES)):
            raise create_unknown_format_error(files[0], "name")
        return files
    files = filter_out_previous_outputs(parse_location(location), files, _is_data_candidate)
    root = get_common_directory(files) if files else ""
    nested_files = [file for file in files if get_common_directory([file]) != root]
    text_files = [file for file in nested_files if not is_structured_file(file)]
    has_class_directories = len({file.parent for file in text_files}) > 1
    if table_files := _filter_by_suffix(files, _TABLE_SUFFIXES):
        if (
            has_class_directories
            and len(_filter_by_suffix(text_files, (".txt",))) > _MAX_IGNORED_TEXT_FILES
        ):
            raise UserError(
                f"{location} holds both {table_files[0].name} and directories of text files. "
                "Select one or the other with a glob."
            )
        data_files = _filter_by_suffix(files, _DATA_SUFFIXES)
    elif has_class_directories and len(text_files) == len(nested_files):
        # Every file in a class directory is a document of that class.
        top_level_files = filter_out_documentation(
            _filter_by_suffix(sorted({*files} - {*nested_files}), (".txt",))
        )
        return sorted([*text_files, *top_level_files])
    else:
        data_files = filter_out_documentation(
            _filter_by_suffix(files, (*_DATA_SUFFIXES, *_AMBIGUOUS_SUFFIXES, ".pos", ".neg"))
        )
        data_files = data_files or filter_out_documentation(
            _filter_by_suffix(files, _TEXT_SUFFIXES)
        )
    # Silently skipping a shard would lose its rows.
    gzipped_files = [file for file in files if file.suffix.lower() == ".gz"]
    if unsupported_files := sorted(
        {*_filter_by_suffix(files, _UNSUPPORTED_SUFFIXES), *gzipped_files} - set(data_files)
    ):
        raise UserError(
            f"Cannot read {unsupported_files[0]}. Convert or move it, or name the other files by "
            "a glob."
        )
    if not data_files:
        raise UserError(f"{location} holds no data files. Use {_SUPPORTED_FORMATS_HINT}.")
    return data_files


def _is_data_candidate(path: Location) -> bool:
    """Return whether `path` has a readable suffix and is not a README or license file."""
    suffixes = (*_DATA_SUFFIXES, *_AMBIGUOUS_SUFFIXES, *_TEXT_SUFFIXES)
    return get_suffix(path) in suffixes and path.stem.lower() not in _DOCUMENTATION_STEMS


def is_structured_file(path: Location) -> bool:
    """Return whether the suffix of `path` implies a structured format, which `.txt` does not."""
    suffixes = {*_DATA_SUFFIXES, *_AMBIGUOUS_SUFFIXES, *_UNSUPPORTED_SUFFIXES} - {".txt"}
    return get_suffix(path) in suffixes


def get_common_directory(files: Sequence[Location]) -> str:
    """Return the deepest directory that contains all `files`, without a URI scheme."""
    return os.path.commonpath([os.path.dirname(strip_uri_scheme(file)) for file in files])


def find_xml_files(location: PathLike) -> list[Location]:
    """Return the XML files that `location` names, or raise `UserError` if there are none."""
    if files := _filter_by_suffix(_list_matching_files(location), XML_SUFFIXES):
        return files
    raise UserError(f"{location} is not SemEval XML, and holds no .xml files.")


def create_unknown_format_error(path: Location, detection_source: str) -> UserError:
    """Create the error for an unknown format. `detection_source` is "name" or "content"."""
    line_hint = " For a text on each line, pass data.document=line." * (
        get_suffix(path) in _TEXT_SUFFIXES
    )
    return UserError(
        f"Cannot tell the format of {path} from its {detection_source}. "
        f"Use {_SUPPORTED_FORMATS_HINT}.{line_hint}"
    )


def _list_matching_files(location: PathLike) -> list[Location]:
    """Return the sorted files of a local or remote file, directory or glob, of any format."""
    if not str(location):
        raise UserError("The path of the data is empty.")
    if not is_local(path := parse_location(location)):
        return _list_remote_files(path)
    if path.is_file() or path.is_dir():
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        siblings = (
            [str(sibling) for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
        )
        raise UserError(
            f"No file or directory matches {location}.{format_suggestion(str(path), siblings)}"
        )
    return sorted({file.absolute() for match in matches for file in _list_files_recursively(match)})


def _list_remote_files(path: RemotePath) -> list[Location]:
    """Return the sorted files that a remote path or glob names.

    For a glob, only the directory before its first wildcard is listed.
    """
    base, pattern = path, list[str]()
    while glob.has_magic(str(base.key)) and not path.exists():
        base, pattern = base.parent, [base.name, *pattern]
    names = [name for name in list_file_stats(base) if _is_glob_match(Path(name).parts, pattern)]
    if not names:
        raise UserError(f"No file or directory matches {path}.")
    return sorted(base / name for name in names)


def _is_glob_match(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether `pattern` matches the path `parts`, or a parent in which it is not hidden."""
    if not pattern:
        return not any(part.startswith(_HIDDEN_PREFIXES) for part in parts)
    if not parts or (parts[0].startswith(".") and not pattern[0].startswith(".")):
        return False
    if pattern[0] == "**":
        return _is_glob_match(parts, pattern[1:]) or _is_glob_match(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _is_glob_match(parts[1:], pattern[1:])


def filter_out_documentation(files: list[Location]) -> list[Location]:
    """Return `files` without README and license files."""
    return [file for file in files if file.stem.lower() not in _DOCUMENTATION_STEMS]


def _filter_by_suffix(files: list[Location], suffixes: tuple[str, ...]) -> list[Location]:
    return [file for file in files if get_suffix(file) in suffixes]


def _list_files_recursively(path: Path) -> list[Path]:
    """Return the non-hidden files below the directory `path`, or `path` itself if it is a file."""
    if not path.is_dir():
        return [path]
    children = [child for child in path.iterdir() if not child.name.startswith(_HIDDEN_PREFIXES)]
    return [file for child in children for file in _list_files_recursively(child)]


def find_split_files(directory: PathLike) -> dict[str, str]:
    """Map `data.train`, `data.dev` and `data.test` to the matching entries of `directory`.

    Only the training file is required.
    """
    path = parse_location(directory)
    if not path.is_dir():
        raise UserError(f"The dataset {directory} is not a directory with files such as train.csv.")
    files = {}
    for key, stems in SPLIT_FILE_STEMS.items():
        matches = [
            child
            for child in list_children(path)
            if Path(child.name.lower().removesuffix(".gz")).stem in stems
        ]
        if len(matches) > 1:
            raise UserError(
                f"{directory} holds both {matches[0].name} and {matches[1].name}. Keep one."
            )
        if matches:
            files[key] = str(matches[0])
    if "data.train" not in files:
        raise UserError(f"The dataset {directory} lacks a file such as train.csv.")
    return files


def derive_corpus_names(locations: Sequence[PathLike]) -> list[str]:
    """Return a unique name per location: its stem, with as many parent directories as needed."""
    locations = list(map(materialize_data_source, locations))
    resolved_locations = [
        parse_location(location) if is_uri(location) else Path(os.path.abspath(str(location)))
        for location in locations
    ]
    paths = [
        Path("/", str(resolved).partition("?")[0]) if is_uri(resolved) else Path(str(resolved))
        for resolved in resolved_locations
    ]
    if len(set(paths)) < len(paths):
        raise UserError("The same corpus was given twice. Name each one once.")
    stems = [
        path if resolved.is_dir() else Path(str(path).removesuffix(".gz")).with_suffix("")
        for resolved, path in zip(resolved_locations, paths, strict=True)
    ]
    stems = [stem.parent if stem.name == "*" else stem for stem in stems]
    for candidates in (stems, paths):
        for part_count in range(1, max(len(path.parts) for path in candidates)):
            names = ["/".join(path.parts[1:][-part_count:]) for path in candidates]
            if len(set(names)) == len(names):
                return names
    return [str(path) for path in paths]
