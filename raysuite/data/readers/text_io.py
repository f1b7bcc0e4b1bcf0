"""Reading of optionally gzipped text files, with size limits and encoding detection."""

import gzip
import io
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from raysuite.errors import UserError
from raysuite.storage.filesystem import Location

MAX_DOCUMENT_CHARACTERS = 10_000_000
MAX_FILE_CHARACTERS = 100_000_000  # of a file that cannot be read row by row
MAX_BATCH_ROWS = 4096
MAX_BATCH_CHARACTERS = 32_000_000
_MAX_COMPRESSION_RATIO = 100  # ordinary text has a ratio of about 5
_MAX_UNCHECKED_BYTES = 64 * 2**20

_CHUNK_BYTES = 2**20
_MAX_CHUNK_COUNT = 64
_COMMON_CP1252_BYTES = "‘’“”–—…•£€°©®™½\xa0é".encode("cp1252")  # all that English usually needs
_DETECTION_TOLERANCE = 0.02
_SYMBOL_INSIDE_WORD = re.compile("[a-z][¹³¿±¥¯¾][a-z]")  # Polish letters decoded as cp1252


def get_suffix(path: Location) -> str:
    """Return the lowercase suffix of `path`, including the dot and ignoring a final `.gz`."""
    stem, dot, suffix = path.name.lower().removesuffix(".gz").rpartition(".")
    return dot + suffix if stem else ""


@contextmanager
def open_decompressed(path: Location) -> Iterator[tuple[Any, IO]]:
    """Open `path`, and yield its binary content (gunzipped for `.gz`) and the underlying file."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file, file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def read_lines(path: Location, encoding: str, is_encoding_fixed: bool = False) -> Iterator[str]:
    """Yield the lines of `path`, enforcing the limits on line length and compression ratio.

    `is_encoding_fixed` means that `data.encoding` does not apply, so that errors do not suggest it.
    """
    character_count, next_check_count = 0, _MAX_UNCHECKED_BYTES
    with _open_text(path, encoding, is_encoding_fixed) as (text_stream, file):
        while line := text_stream.readline(MAX_DOCUMENT_CHARACTERS + 1):
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                raise create_row_too_long_error(path)
            if (character_count := character_count + len(line)) > next_check_count:
                check_compression_ratio(path, file.tell(), character_count)
                next_check_count += _MAX_UNCHECKED_BYTES
            yield line


def read_prefix(path: Location, encoding: str, max_characters: int) -> str:
    """Return the first `max_characters` characters of `path`."""
    with _open_text(path, encoding) as (text_stream, file):
        content = text_stream.read(max_characters)
        check_compression_ratio(path, file.tell(), len(content))
    return content


def read_full_text(path: Location, encoding: str) -> str:
    """Return the content of `path`, or raise `UserError` above `MAX_FILE_CHARACTERS`."""
    if len(content := read_prefix(path, encoding, MAX_FILE_CHARACTERS + 1)) > MAX_FILE_CHARACTERS:
        raise UserError(
            f"{path} has over {MAX_FILE_CHARACTERS:,} characters, which is the limit for JSON and "
            "XML. Split it, or save it as JSON Lines."
        )
    return content


@contextmanager
def _open_text(
    path: Location, encoding: str, is_encoding_fixed: bool = False
) -> Iterator[tuple[IO, IO]]:
    """Yield the decoded stream and the underlying file. Decoding errors become `UserError`."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with (
            open_decompressed(path) as (content, file),
            io.TextIOWrapper(content, codec, newline="") as text_stream,
        ):
            yield text_stream, file
    except UnicodeError as error:
        encoding_hint = ", or name its encoding, as in data.encoding=cp1252 or shift_jis"
        hint = f"Save it as UTF-8{'' if is_encoding_fixed else encoding_hint}."
        raise UserError(f"{path} is not {encoding} text ({error}). {hint}") from None


def iter_nonblank_lines(
    path: Location, encoding: str, is_encoding_fixed: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield the location ("line 3") and the stripped content of each non-blank line."""
    for line_number, line in enumerate(read_lines(path, encoding, is_encoding_fixed), start=1):
        if content := line.strip():
            yield f"line {line_number}", content


def check_compression_ratio(path: Location, compressed_size: int, uncompressed_size: int) -> None:
    """Raise `UserError` if the sizes indicate a decompression bomb."""
    if uncompressed_size > max(_MAX_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * compressed_size):
        raise UserError(
            f"{path} unpacks to over {_MAX_COMPRESSION_RATIO} times its size, which is the "
            "limit. If you trust it, save it as uncompressed JSON Lines or CSV."
        )


def create_row_too_long_error(path: Location) -> UserError:
    return UserError(
        f"{path} holds a row of over {MAX_DOCUMENT_CHARACTERS:,} characters, which is the limit. "
        "Split it into several documents."
    )


def split_into_batches[Row](
    rows: Iterable[Row], get_size: Callable[[Any], int] = len
) -> Iterator[list[Row]]:
    """Yield lists of `rows`, limited in row count and in characters as measured by `get_size`."""
    batch, character_count = [], 0
    for row in rows:
        batch.append(row)
        character_count += get_size(row)
        if len(batch) == MAX_BATCH_ROWS or character_count > MAX_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def detect_encoding(path: Location, configured_encoding: str) -> str:
    """Return the encoding to read `path` with, recognizing those that Excel and Windows write.

    A configured encoding other than UTF-8 is kept. UTF-16 and UTF-32 are detected by their byte
    order mark. cp1252 is selected only if the sample has no multibyte UTF-8 and no other encoding
    fits it better.
    """
    if configured_encoding != "utf-8":
        return configured_encoding
    with open_decompressed(path) as (content, _):
        chunks = (content.read(_CHUNK_BYTES) for _ in range(_MAX_CHUNK_COUNT))
        sample = next((chunk for chunk in chunks if not chunk or not chunk.isascii()), b"")
    if sample.startswith((BOM_UTF32_LE, BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return "utf-16"
    # A full chunk may end within a multibyte character.
    trimmed_sample = sample[:-3] if len(sample) == _CHUNK_BYTES else sample
    if trimmed_sample.isascii() or not trimmed_sample.decode(errors="ignore").isascii():
        return configured_encoding
    if sample.translate(None, _COMMON_CP1252_BYTES).isascii():
        return "cp1252"
    from charset_normalizer import from_bytes

    # Other code pages are too easily confused, which would silently corrupt words.
    matches = list(from_bytes(sample))
    cp1252_match = next(
        (match for match in matches if "cp1252" in match.could_be_from_charset), None
    )
    if cp1252_match is None or _SYMBOL_INSIDE_WORD.search(str(cp1252_match)):
        return configured_encoding
    is_best = cp1252_match.chaos <= matches[0].chaos + _DETECTION_TOLERANCE
    return (
        "cp1252"
        if is_best and cp1252_match.coherence >= matches[0].coherence - _DETECTION_TOLERANCE
        else configured_encoding
    )
