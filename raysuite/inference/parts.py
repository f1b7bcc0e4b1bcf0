"""Parts: the Parquet files that hold the scores of a range of rows.

A scoring worker writes each part as two files. The word sums come first. The predictions come last
and commit the part, and their footer holds the small sums and the report samples.
"""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raysuite.data.workspace import group_by_size
from raysuite.explanations.aggregation import DOCUMENT_KEYS, WORD_KEYS, sum_by_keys
from raysuite.explanations.faithfulness import METRIC_KEYS
from raysuite.scoring.interface import ScoredBlock, merge_kernel_records, select_report_samples
from raysuite.storage.filesystem import Location, list_file_stats
from raysuite.storage.partitions import write_work_file

PART_FORMAT_VERSION = 1
_FOOTER_KEY = "raysuite"
_NAME_PATTERN = re.compile(r"(\d+)-(\d+)-(\d+)-(\d+)\.parquet")
_KEYS_BY_SUM_TABLE = {
    "document_sums": DOCUMENT_KEYS,
    "word_sums": WORD_KEYS,
    "metric_sums": METRIC_KEYS,
}
_FOOTER_TABLES = ("document_sums", "metric_sums")
# A task of the reduce step reads this much, which is about 100,000 rows with few labels.
GROUP_BYTES = 32 * 2**20


class PartRange(NamedTuple):
    """The rows with `start <= row < stop` of the scored corpus with index `corpus_index`."""

    corpus_index: int
    start: int
    stop: int


class Part(NamedTuple):
    """A stored part. A split has only some of the rows of a range, so `row_count` may be lower."""

    row_range: PartRange
    row_count: int
    byte_count: int = 0
    word_byte_count: int = 0  # 0 if the part has no word sums

    @property
    def file_name(self) -> str:
        return "-".join(map(str, (*self.row_range, self.row_count))) + ".parquet"

    @property
    def words_file_name(self) -> str:
        return self.file_name.replace(".", ".words.")


class PartGroup(NamedTuple):
    """The files of consecutive parts of one corpus, which one task of the reduce step reads."""

    directory: Location
    file_names: list[str]

    @property
    def paths(self) -> list[Location]:
        return [self.directory / name for name in self.file_names]


def write_part(directory: Location, row_range: PartRange, block: ScoredBlock) -> Part:
    """Write `block`, which has all rows of `row_range`, to `directory`."""
    part, word_byte_count = Part(row_range, len(block.predictions)), 0
    if block.word_sums is not None:
        word_byte_count = write_work_file(directory / part.words_file_name, [block.word_sums])
    footer = {
        "format_version": PART_FORMAT_VERSION,
        "samples": block.samples,
        "kernels": block.kernels,
    }
    footer |= {name: sums.to_pydict() for name in _FOOTER_TABLES if (sums := getattr(block, name))}
    metadata = {_FOOTER_KEY: json.dumps(footer, default=str)}
    byte_count = write_work_file(directory / part.file_name, [block.predictions], metadata)
    return part._replace(byte_count=byte_count, word_byte_count=word_byte_count)


def list_parts(directory: Location) -> list[Part]:
    """Return the committed parts in `directory`, in no particular order."""
    sizes, parts = {name: stat.size for name, stat in list_file_stats(directory).items()}, []
    for match in filter(None, map(_NAME_PATTERN.fullmatch, sizes)):
        corpus_index, start, stop, row_count = map(int, match.groups())
        part = Part(PartRange(corpus_index, start, stop), row_count, sizes[match[0]])
        parts.append(part._replace(word_byte_count=sizes.get(part.words_file_name, 0)))
    return parts


def group_parts(directory: Location, parts: Sequence[Part]) -> list[PartGroup]:
    """Divide the sorted `parts` into groups of up to `GROUP_BYTES` that never span two corpora."""
    return [
        PartGroup(directory, [part.file_name for part in group])
        for _, corpus_parts in groupby(parts, lambda part: part.row_range.corpus_index)
        for group in group_by_size(corpus_parts, lambda part: part.byte_count, GROUP_BYTES)
    ]


def read_part_group(group: PartGroup, columns: list[str] | None = None) -> ScoredBlock:
    """Return the parts of `group` as one block, without word sums and with only `columns`."""
    return merge_blocks([_read_part(path, columns) for path in group.paths])


def _read_part(path: Location, columns: list[str] | None) -> ScoredBlock:
    """Read the predictions file at `path`, and its footer."""
    with path.open("rb") as source, pq.ParquetFile(source) as file:
        footer = json.loads(file.metadata.metadata[_FOOTER_KEY.encode()])
        predictions = file.read(columns, use_threads=False).replace_schema_metadata()
    sums = {name: _build_sum_table(footer[name]) for name in _FOOTER_TABLES if name in footer}
    return ScoredBlock(predictions, samples=footer["samples"], kernels=footer["kernels"], **sums)


def _build_sum_table(columns: dict[str, list[Any]]) -> pa.Table:
    """Convert a footer's `columns` to a table. `gold` can be all null, which has no JSON type."""
    return pa.table(
        {
            name: pa.array(values, pa.string() if name == "gold" else None)
            for name, values in columns.items()
        }
    )


def merge_blocks(blocks: Sequence[ScoredBlock]) -> ScoredBlock:
    """Combine blocks into one: concatenate the predictions, add the sums and reselect samples."""
    if len(blocks) == 1:
        return blocks[0]
    sum_tables = {}
    for name, keys in _KEYS_BY_SUM_TABLE.items():
        if tables := [table for block in blocks if (table := getattr(block, name)) is not None]:
            sum_tables[name] = sum_by_keys(pa.concat_tables(tables), keys)
    return ScoredBlock(
        pa.concat_tables(block.predictions for block in blocks),
        samples=select_report_samples(sample for block in blocks for sample in block.samples),
        kernels=merge_kernel_records(record for block in blocks for record in block.kernels),
        token_count=sum(block.token_count for block in blocks),
        seconds=sum(block.seconds for block in blocks),
        **sum_tables,
    )
