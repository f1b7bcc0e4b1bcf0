"""Reader for plain text corpora with one directory or one file per class."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import PurePosixPath

import pyarrow as pa

from raysuite.config.schema import DataSettings
from raysuite.data.readers.columns import ColumnRequest, MissingLabelsError
from raysuite.data.readers.discovery import SPLIT_FILE_STEMS, get_common_directory
from raysuite.data.readers.text_io import (
    MAX_DOCUMENT_CHARACTERS,
    detect_encoding,
    iter_nonblank_lines,
    read_prefix,
    split_into_batches,
)
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location, PathLike, strip_uri_scheme

_FILES_PER_SHARD = 2000
_UNLABELED_NAMES = ("unsup", "unlabeled", "unlabelled")
_POLARITY_NAMES = {"pos", "neg", "positive", "negative", "neutral"}
_MAX_CLASS_FILES = 100


@dataclass(frozen=True)
class TextFiles:
    """Plain text files that are read as one table, with a document per file or per line."""

    files: list[tuple[Location, str, str | None]]  # (path, name within the corpus, label)
    is_line_per_document: bool
    settings: DataSettings
    columns: dict[str, str]

    @property
    def path(self) -> Location:
        """Return the path of the first file."""
        return self.files[0][0]

    @property
    def format(self) -> str:
        return "a text on each line" if self.is_line_per_document else "a text in each file"

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of rows as a string array for each role."""
        for rows in split_into_batches(self._iter_rows(), lambda row: len(row["text"] or "")):
            yield {
                role: pa.array([row[name] for row in rows], pa.string())
                for role, name in self.columns.items()
            }

    def _iter_rows(self) -> Iterator[dict[str, str | None]]:
        """Yield the `text`, `label` and `file` name of each document."""
        for path, name, label in self.files:
            encoding = detect_encoding(path, self.settings.encoding)
            metadata = {"label": label, "file": name}
            if self.is_line_per_document:
                yield from (
                    metadata | {"text": line} for _, line in iter_nonblank_lines(path, encoding)
                )
            else:
                yield metadata | {"text": read_prefix(path, encoding, MAX_DOCUMENT_CHARACTERS + 1)}


def open_text_files(
    location: PathLike, paths: list[Location], request: ColumnRequest
) -> Iterator[TextFiles]:
    """Yield readers for shards of `paths`, with labels taken from directory or file names."""
    settings, root = request.settings, get_common_directory(paths)
    names = [PurePosixPath(strip_uri_scheme(path)).relative_to(root) for path in paths]
    labels = [name.parts[0] if len(name.parts) > 1 else None for name in names]
    is_line_per_document = settings.document == "line"
    if not any(labels):
        is_line_per_document = is_line_per_document or (
            not settings.document and _is_one_file_per_class(location, names)
        )
        labels = [*_derive_labels_from_names(names)] if is_line_per_document else labels
    labels = [None if str(label).lower() in _UNLABELED_NAMES else label for label in labels]
    classes = {*filter(None, labels)}
    class_words = {word for label in classes for word in re.split(r"[\W_]+", label.lower())}
    has_splits = (
        sum(bool(class_words.intersection(stems)) for stems in SPLIT_FILE_STEMS.values()) > 1
    )
    has_labels = len(classes) > 1 and not has_splits
    if request.label_mode == "required" and not has_labels:
        raise MissingLabelsError(
            f"{location} holds several splits. Name one with a directory or file per class."
            if has_splits
            else f"{location} has no labels. Give each class a directory or a file."
        )
    columns = request.resolve(["text", "file", *["label"] * has_labels], location)
    files = list(zip(paths, map(str, names), labels, strict=True))
    for shard_files in batched(files, 1 if is_line_per_document else _FILES_PER_SHARD):
        yield TextFiles(list(shard_files), is_line_per_document, settings, columns)


def _is_one_file_per_class(location: PathLike, files: list[PurePosixPath]) -> bool:
    """Return whether each of `files` is a class with one document per line.

    Raise `UserError` if that is ambiguous: `1.txt` to `5.txt` could be five ratings or five
    documents.
    """
    if len(files) > _MAX_CLASS_FILES:
        return False
    if {label.lower() for label in _derive_labels_from_names(files)} <= _POLARITY_NAMES:
        return True
    raise UserError(
        f"Each file in {location} could be a class with a text on each line, or one text. "
        "Pass data.document=line or data.document=file."
    )


def _derive_labels_from_names(files: list[PurePosixPath]) -> list[str]:
    """Return each file's stem (`pos.txt`), or its suffix if all stems are equal (`reviews.pos`)."""
    names = [PurePosixPath(file.name.removesuffix(".gz")) for file in files]
    stems = [name.stem for name in names]
    return stems if len({*stems}) > 1 else [name.suffix[1:] for name in names]
