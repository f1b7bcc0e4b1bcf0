"""CRC-32 checksums of tables, and of byte streams whose parts different processes read."""

import zlib
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

# Polynomials over GF(2) in zlib's bit order, in which the highest bit is the constant term.
_CRC_POLYNOMIAL = 0xEDB88320
_CONSTANT_TERM = 1 << 31
_ONE_BYTE_SHIFT = _CONSTANT_TERM >> 8


@dataclass
class RunningChecksum:
    """The CRC-32 and the length of a byte stream."""

    value: int = 0
    byte_count: int = 0

    def add_bytes(self, content: bytes) -> None:
        self.value = zlib.crc32(content, self.value)
        self.byte_count += len(content)

    def extend(self, other: "RunningChecksum") -> None:
        """Append the stream of `other`, as zlib's `crc32_combine` does. Python 3.14 lacks it."""
        shift = _ONE_BYTE_SHIFT
        for bit_index in range(other.byte_count.bit_length()):
            if other.byte_count >> bit_index & 1:
                self.value = _multiply_polynomials(self.value, shift)
            shift = _multiply_polynomials(shift, shift)
        self.value ^= other.value
        self.byte_count += other.byte_count


def _multiply_polynomials(left: int, right: int) -> int:
    """Return the product of `left` and `right` modulo the polynomial of CRC-32."""
    product = 0
    for degree in range(32):
        if left & _CONSTANT_TERM >> degree:
            product ^= right
        right = right >> 1 ^ _CRC_POLYNOMIAL * (right & 1)
    return product


def compute_table_checksum(table: pa.Table) -> int:
    """Return a CRC-32 of all values of `table`, which does not depend on its chunks."""
    checksum = len(table)
    for column in table.columns:
        checksum = zlib.crc32(_serialize_column(column), checksum)
    return checksum


def serialize_values(column: pa.ChunkedArray) -> bytes:
    """Serialize the values of `column`. Stored fingerprints depend on this encoding.

    Arrow's own buffers are unsuitable, because they hold arbitrary bytes under nulls.
    """
    if column.null_count == len(column):
        return b""
    is_dense_integer = pa.types.is_integer(column.type) and not column.null_count
    return column.to_numpy().tobytes() if is_dense_integer else repr(column.to_pylist()).encode()


def _serialize_column(column: pa.ChunkedArray) -> bytes | pa.Buffer:
    """Serialize `column` like `serialize_values`, with a faster encoding for strings."""
    if not pa.types.is_string(column.type) or column.null_count == len(column):
        return serialize_values(column)
    values = pa.ListArray.from_arrays([0, len(column)], column.fill_null("\1").combine_chunks())
    return pc.binary_join(values, "\0")[0].as_buffer()
