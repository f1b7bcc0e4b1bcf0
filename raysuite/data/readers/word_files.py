"""Readers for word vectors in GloVe's text format, and for lists of words and phrases."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.readers.text_io import iter_nonblank_lines, split_into_batches
from raysuite.data.text import find_word_spans, normalize_word
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location, PathLike, parse_location

_VECTOR_FORMAT_HINT = "Each line must hold a word and then its numbers, as in GloVe's .txt files."

MAX_TERM_COUNT = 1000


def read_word_vectors(path: Location) -> tuple[list[str], np.ndarray]:
    """Return the words and their (words, dimension) vectors. A repeated word keeps its first."""
    lines = _skip_vector_header(_iter_vector_lines(path))
    if (first_line := next(lines, None)) is None:
        raise UserError(f"model.vectors={path} is empty. {_VECTOR_FORMAT_HINT}")
    dimension = len(list(itertools.takewhile(_is_number, reversed(first_line[1].split()[1:]))))
    if not dimension:
        raise UserError(
            f"model.vectors={path}, {first_line[0]}: there are no numbers. {_VECTOR_FORMAT_HINT}"
        )

    row_by_word: dict[str, int] = {}
    blocks, row_count = [], 0
    for batch in split_into_batches(itertools.chain([first_line], lines)):
        try:
            words, vectors = _parse_vector_lines([line for _, line in batch], dimension)
        except ValueError:
            location = next(
                location for location, line in batch if not _is_valid_vector_line(line, dimension)
            )
            raise UserError(
                f"model.vectors={path}, {location}: expected {dimension} numbers, as on "
                f"{first_line[0]}. {_VECTOR_FORMAT_HINT}"
            ) from None
        for row_index, word in enumerate(words, start=row_count):
            row_by_word.setdefault(word, row_index)
        blocks.append(vectors)
        row_count += len(words)
    row_by_word.pop("", None)
    return list(row_by_word), np.concatenate(blocks)[list(row_by_word.values())]


def _iter_vector_lines(path: Location) -> Iterator[tuple[str, str]]:
    """Yield the location and the content of each non-blank line of a UTF-8 vector file."""
    try:
        yield from iter_nonblank_lines(path, "utf-8")
    except UserError:  # its hint applies only to corpora
        raise UserError(
            f"Cannot read model.vectors={path} as lines of UTF-8 text. Unpack a .zip file "
            "first, and save binary vectors as text."
        ) from None


def _skip_vector_header(lines: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yield `lines` without the word count and dimension header of word2vec and fastText."""
    for location, line in itertools.islice(lines, 1):
        if not (len(line.split()) == 2 and all(map(str.isdecimal, line.split()))):
            yield location, line
    yield from lines


def _parse_vector_lines(lines: list[str], dimension: int) -> tuple[list[str], np.ndarray]:
    """Return the words and the (lines, dimension) vectors, or raise `ValueError` if malformed."""
    # Split from the right, because a word may contain spaces. The leading space restores the field
    # of a whitespace-only word, which was stripped.
    padded = pc.binary_join_element_wise("", pa.array(lines), " ")
    fields = pc.ascii_split_whitespace(padded, max_splits=dimension, reverse=True)
    words = pc.ascii_ltrim_whitespace(pc.list_element(fields, 0)).to_pylist()
    values = pc.list_flatten(pc.list_slice(fields, 1)).cast(pa.float32()).to_numpy()
    has_extra_values = any(
        len(parts := word.replace("\t", " ").split(" ")) > 1 and _is_number(parts[-1])
        for word in words
    )
    if has_extra_values or not np.isfinite(values).all():
        raise ValueError
    return words, values.reshape(len(lines), dimension)


def _is_valid_vector_line(line: str, dimension: int) -> bool:
    try:
        _parse_vector_lines([line], dimension)
    except ValueError:
        return False
    return True


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def read_word_list(location: PathLike) -> list[str]:
    """Return the distinct normalized words and two-word phrases of a file with one per line.

    The report saves word lists in this format. A phrase's words are joined by a space.
    """
    terms: dict[str, None] = {}
    path = parse_location(location)
    for line_location, line in iter_nonblank_lines(path, "utf-8", is_encoding_fixed=True):
        words = [word for chunk in line.split() for word in _split_into_word_keys(chunk)]
        if not 1 <= len(words) <= 2:
            raise UserError(
                f"{path}, {line_location}: {line[:60]!r} has {len(words)} words and marks. "
                "Put one word or two-word phrase on each line, and nothing else."
            )
        terms[" ".join(words)] = None
        if len(terms) > MAX_TERM_COUNT:
            raise UserError(f"{path} lists over {MAX_TERM_COUNT:,} words, which is the limit.")
    if not terms:
        raise UserError(f"{path} lists no words. Put one on each line.")
    return list(terms)


def _split_into_word_keys(chunk: str) -> list[str]:
    """Split a whitespace-free `chunk` into normalized words, keeping abbreviations whole."""
    if len(find_word_spans(chunk.upper())) == 1:  # "u.s." is the normalized form of "U.S."
        return [normalize_word(chunk)]
    return [normalize_word(chunk[start:end]) for start, end in find_word_spans(chunk).tolist()]
