"""Streaming training rows from Ray Data in an order that depends only on the seed and corpus.

Every worker maps the same blocks from its node's object store, and derives the same global batches
from the rows' sizes. It reads the tokens of its own shard only. As a result no row is dropped, no
rank runs out of data early, and a resumed run finds its position from the step count.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray.data

from raysuite.cluster.ray_data import read_streams
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.config.schema import TrainSettings
from raysuite.data.batching import build_shuffled_batches
from raysuite.data.corpus import Corpus, CorpusSlice, filter_usable_rows
from raysuite.data.schema import SPAN_COLUMNS
from raysuite.training.row_view import IndexedTable, RowView
from raysuite.training.rows import RowTokenizer

_BLOCK_BYTES = 2**20
_SHUFFLE_BLOCK_BYTES = 64 * 2**20
_PREFETCHED_BLOCK_COUNT = 4
# Above the first limit, tokenizing the corpus up front would delay the first step. Above the
# second, a shuffle window of raw texts might not fit into a worker's memory.
_MAX_SMALL_CORPUS_CHARACTERS = 4_000_000
_MAX_LAZY_TOKENIZATION_CHARACTERS = 500_000_000


class BlockStream(Protocol):
    """A Ray dataset or its iterator."""

    def iter_batches(
        self, *, batch_size: None, batch_format: str, prefetch_batches: int
    ) -> Iterable[Any]: ...


@dataclass(frozen=True)
class InMemoryRowStream:
    """An in-process or memory-mapped table of rows.

    If `settings` is set, the rows come in the order that `shuffle_dataset` would give them.
    """

    table: pa.Table
    settings: TrainSettings | None = None

    @cached_property
    def rows(self) -> RowView:
        """All rows, shuffled if the table exceeds one shuffle window."""
        table, settings = self.table, self.settings
        if settings is None or len(table) <= _compute_window_row_count(settings):
            return RowView.from_table(table)
        keys = _append_shuffle_key(table, settings.seed)["key"].to_numpy()
        return RowView(IndexedTable(table), np.argsort(keys))


type RowStream = BlockStream | InMemoryRowStream


def read_split_datasets(splits: dict[str, Corpus]) -> dict[str, ray.data.Dataset]:
    """Read the usable train and dev examples into blocks that Ray can tokenize in parallel."""
    cpu_count = int(ray.cluster_resources().get("CPU", 0))
    return {
        name: read_streams(
            [partial(_iter_usable_examples, part) for part in splits[name].list_slices()],
            _BLOCK_BYTES,
            cpu_count,
        ).materialize()
        for name in ("train", "dev")
    }


def maybe_tokenize_dataset(
    examples: ray.data.Dataset, row_tokenizer: RowTokenizer, workers: WorkerGroupSpec
) -> ray.data.Dataset:
    """Return `examples` tokenized and with a `size` column, or unchanged for lazy tokenization.

    A single worker that fine-tunes on a CPU tokenizes a large corpus batch by batch, in about 1%
    of a step. Faster steps would wait for the tokenizer, and several workers need all token counts
    to divide a batch, so Ray Data tokenizes for them in advance.
    """
    settings, character_count = row_tokenizer.job.settings, row_tokenizer.job.character_count
    is_large = character_count > _MAX_SMALL_CORPUS_CHARACTERS
    has_spans = settings.iega.fraction or settings.model.reads_aspects or settings.repair.model
    has_fast_steps = workers.use_gpu or settings.model.freeze_encoder or settings.model.vectors
    should_tokenize_lazily = (
        is_large
        and character_count < _MAX_LAZY_TOKENIZATION_CHARACTERS
        and not has_spans
        and not has_fast_steps
        and workers.count == 1
    )
    if should_tokenize_lazily or (
        row_tokenizer.applies_repair and row_tokenizer.job.repairs_each_epoch
    ):
        return examples
    tokenize_block = partial(_tokenize_block, row_tokenizer=row_tokenizer)
    return examples.map_batches(tokenize_block, batch_format="pyarrow", batch_size=None)


def append_size_column(
    token_table: pa.Table, examples: pa.Table, corpus_character_count: int
) -> pa.Table:
    """Add the `size` column that batches are sorted by: tokens, or characters in a large corpus."""
    is_large = corpus_character_count > _MAX_SMALL_CORPUS_CHARACTERS
    sizes = (
        pc.utf8_length(examples["text"]) if is_large else pc.list_value_length(token_table["ids"])
    )
    return token_table.append_column("size", sizes)


def shuffle_dataset(
    dataset: ray.data.Dataset, row_count: int, settings: TrainSettings
) -> ray.data.Dataset:
    """Shuffle `dataset` globally and deterministically if it exceeds one shuffle window.

    Workers reshuffle only within a window of `train.shuffle_rows` rows.
    """
    if row_count <= _compute_window_row_count(settings):
        return dataset
    blocks = dataset.materialize()
    blocks.context.target_max_block_size = _SHUFFLE_BLOCK_BYTES
    keyed_blocks = blocks.map_batches(
        partial(_append_shuffle_key, seed=settings.seed), batch_format="pyarrow", batch_size=None
    )
    block_count = 1 + (blocks.size_bytes() or 0) // _SHUFFLE_BLOCK_BYTES
    return keyed_blocks.repartition(block_count).sort("key")


def iter_windows(stream: RowStream, window_row_count: int) -> Iterator[RowView]:
    """Yield the rows of `stream`, up to `window_row_count` at a time, without copying them."""
    if isinstance(stream, InMemoryRowStream):
        rows = stream.rows
        for start in range(0, len(rows), window_row_count):
            yield RowView(rows.source, rows.indices[start : start + window_row_count])
    else:
        yield from map(RowView.from_table, _iter_window_tables(stream, window_row_count))


def iter_epoch_batches(stream: RowStream, settings: TrainSettings, epoch: int) -> Iterator[RowView]:
    """Yield the global batches of `epoch`, shuffled and grouped by length within each window."""
    for window_index, window in enumerate(
        iter_windows(stream, _compute_window_row_count(settings))
    ):
        rng = np.random.default_rng([settings.seed, epoch, window_index])
        sizes = window.source.sizes[window.indices]
        for row_indices in build_shuffled_batches(sizes, settings.batch_size, rng):
            yield RowView(window.source, window.indices[row_indices])


def _iter_window_tables(stream: BlockStream, window_row_count: int) -> Iterator[pa.Table]:
    """Yield tables of up to `window_row_count` rows that share the memory of the stream's blocks.

    With a `batch_size`, Ray Data would copy the rows into each worker.
    """
    slices, row_count = [], 0
    for block in stream.iter_batches(
        batch_size=None, batch_format="pyarrow", prefetch_batches=_PREFETCHED_BLOCK_COUNT
    ):
        while len(block):
            slices.append(block.slice(0, window_row_count - row_count))
            block, row_count = block.slice(len(slices[-1])), row_count + len(slices[-1])
            if row_count == window_row_count:
                yield pa.concat_tables(slices, promote_options="permissive")
                slices, row_count = [], 0
    if slices:
        yield pa.concat_tables(slices, promote_options="permissive")


def _compute_window_row_count(settings: TrainSettings) -> int:
    """Return `train.shuffle_rows` rounded down to a positive multiple of the batch size."""
    return max(settings.shuffle_rows // settings.batch_size, 1) * settings.batch_size


def _iter_usable_examples(corpus_slice: CorpusSlice) -> Iterator[pa.Table]:
    """Yield the rows that are not skipped, with only the columns that training needs."""
    for examples in corpus_slice.iter_examples():
        if len(usable_examples := filter_usable_rows(examples)):
            yield usable_examples.select(["row", "label", "text", *SPAN_COLUMNS.names])


def _tokenize_block(examples: pa.Table, row_tokenizer: RowTokenizer) -> pa.Table:
    """Tokenize one block of examples and append its `size` column."""
    return append_size_column(
        row_tokenizer.tokenize_examples(examples), examples, row_tokenizer.job.character_count
    )


def _append_shuffle_key(table: pa.Table, seed: int) -> pa.Table:
    """Add a `key` column with a unique seeded hash of `row`, independent of block boundaries."""
    key = table["row"].to_numpy().astype(np.uint64) + np.uint64(seed << 32)
    for _ in range(3):
        key *= np.uint64(0x9E3779B97F4A7C15)
        key ^= key >> np.uint64(32)
    return table.append_column("key", pa.array(key.view(np.int64)))
