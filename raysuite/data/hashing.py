"""Hashes that identify a text regardless of case, whitespace and punctuation."""

import hashlib

import numpy as np
import regex

_SPACE_AND_PUNCTUATION = regex.compile(r"[\s\p{P}]+")
_ASCII_SPACE_AND_PUNCTUATION = bytes(
    code for code in range(128) if _SPACE_AND_PUNCTUATION.match(chr(code))
)
_HASHED_CHUNK_LENGTH = 2**16


def hash_texts(texts: list[str | None]) -> np.ndarray:
    """Return a uint64 hash per text that ignores case, whitespace and punctuation."""
    return np.frombuffer(b"".join(_hash_text(text or "") for text in texts), dtype="<u8")


def _hash_text(text: str) -> bytes:
    """Return an 8-byte digest of `text` that ignores case, whitespace and punctuation.

    The text is processed in chunks, because `sub` and `casefold` need many times the memory of
    their input.
    """
    digest, is_empty = hashlib.blake2b(digest_size=8), True
    for start in range(0, len(text), _HASHED_CHUNK_LENGTH):
        chunk = text[start : start + _HASHED_CHUNK_LENGTH]
        if chunk.isascii():  # much faster than the regex
            content = chunk.encode().translate(None, _ASCII_SPACE_AND_PUNCTUATION).lower()
        else:
            content = _SPACE_AND_PUNCTUATION.sub("", chunk).casefold().encode()
        digest.update(content)
        is_empty = is_empty and not content
    if is_empty:
        digest.update(text.casefold().encode())
    return digest.digest()


def is_in_sorted(sorted_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return whether each of `hashes` is in `sorted_hashes`, without the sort of `np.isin`."""
    return sorted_hashes.searchsorted(hashes, "right") > sorted_hashes.searchsorted(hashes)
