"""The tasks of the map step. Each reads a range of rows, scores it in blocks and stores a part.

The ranges and blocks do not depend on the worker count.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raysuite.config.resolved import InferenceSettings
from raysuite.data.corpus import Corpus, CorpusSlice, count_read_characters, unify_corpora
from raysuite.data.tokenization import WordTokenizer
from raysuite.inference.checkpoint import ScoringCheckpoint
from raysuite.inference.executor import ScoreFunction
from raysuite.inference.parts import Part, PartRange, merge_blocks
from raysuite.scoring.interface import ScoredBlock, ScoringRequest, TokenizedBlock

if TYPE_CHECKING:
    from raysuite.scoring.scorer import Scorer

# Blocks are small enough that workers finish together, and large enough to sort by length.
_TARGET_BLOCKS_PER_CORPUS = 256
_MIN_BLOCK_CHARACTERS = 50_000
_MAX_BLOCK_CHARACTERS = 1_000_000
# A large corpus has several blocks per part, because each task costs the driver milliseconds.
_MAX_BLOCKS_PER_PART = 4


@dataclass(frozen=True)
class PartTask:
    """The rows of one part, which a worker reads itself."""

    row_range: PartRange
    rows: CorpusSlice
    block_row_count: int
    tokenized_blocks: Sequence[TokenizedBlock] = ()  # from a tokenizing actor

    def iter_blocks(self) -> Iterator[pa.Table]:
        """Yield the examples in blocks of equal size, with about `block_row_count` rows."""
        if tables := list(self.rows.iter_examples()):
            examples = pa.concat_tables(tables).combine_chunks()
            # A range of a split can have a few more rows than planned, which need no extra block.
            block_count = max(round(len(examples) / self.block_row_count), 1)
            # Copy the rows, because serializing a slice would send the entire parent table.
            yield from map(examples.take, np.array_split(np.arange(len(examples)), block_count))

    def tokenize_blocks(self, tokenizer: WordTokenizer, request: ScoringRequest) -> "PartTask":
        """Return a copy that holds its rows, tokenized for `request`."""
        blocks = [
            TokenizedBlock.from_examples(examples, tokenizer, request)
            for examples in self.iter_blocks()
        ]
        return replace(self, tokenized_blocks=blocks)


@dataclass(frozen=True)
class PartResult:
    """A task's report to the driver."""

    row_range: PartRange
    content: Part | ScoredBlock  # the scores themselves if the worker cannot store them
    kernels: list[dict[str, Any]]
    token_count: int
    seconds: float

    def save(self, checkpoint: ScoringCheckpoint) -> Part:
        """Return the part, after storing it in `checkpoint` if that has not happened yet."""
        if isinstance(self.content, Part):
            return self.content
        return checkpoint.save_part(self.row_range, self.content)


def score_part(
    score_function: ScoreFunction,
    checkpoint: ScoringCheckpoint | None,
    scorer: "Scorer",
    task: PartTask,
    request: ScoringRequest,
) -> PartResult | None:
    """Score `task`, and store it if there is a `checkpoint`. Return None if it has no rows."""
    blocks: Iterable[pa.Table | TokenizedBlock] = task.tokenized_blocks or task.iter_blocks()
    if not (scored_blocks := [score_function(scorer, block, request) for block in blocks]):
        return None
    block = merge_blocks(scored_blocks)
    content = checkpoint.save_part(task.row_range, block) if checkpoint else block
    return PartResult(task.row_range, content, block.kernels, block.token_count, block.seconds)


def plan_part_tasks(
    corpora: Sequence[Corpus],
    settings: InferenceSettings,
    use_gpu: bool,
    stored_parts: Sequence[Part] = (),
) -> list[PartTask]:
    """Return in order the tasks for the rows that the sorted, disjoint `stored_parts` lack."""
    tasks = []
    for corpus_index, corpus in enumerate(corpora):
        row_count, row_range = corpus.stats.total_row_count, corpus.row_range
        block_row_count = _compute_block_row_count(corpus, settings, use_gpu)
        blocks_per_part = row_count // block_row_count // _TARGET_BLOCKS_PER_CORPUS
        part_row_count = block_row_count * min(max(blocks_per_part, 1), _MAX_BLOCKS_PER_PART)
        # A split has only some of the rows of its range.
        step = max(part_row_count * len(row_range) // row_count, 1)
        stored_ranges = [
            part.row_range for part in stored_parts if part.row_range.corpus_index == corpus_index
        ]
        gap_starts = [row_range.start, *(stored.stop for stored in stored_ranges)]
        gap_stops = [*(stored.start for stored in stored_ranges), row_range.stop]
        for gap_start, gap_stop in zip(gap_starts, gap_stops, strict=True):
            for start in range(gap_start, gap_stop, step):
                stop = min(start + step, gap_stop)
                rows = corpus.select_range(start, stop)
                tasks.append(PartTask(PartRange(corpus_index, start, stop), rows, block_row_count))
    return tasks


def iter_example_blocks(
    corpora: Sequence[Corpus], settings: InferenceSettings, use_gpu: bool
) -> Iterator[pa.Table]:
    """Yield the blocks that the map step would score, in order."""
    for task in plan_part_tasks(unify_corpora(corpora), settings, use_gpu):
        yield from task.iter_blocks()


def drop_overlapping_parts(parts: Iterable[Part]) -> list[Part]:
    """Return `parts` in order, without those that overlap an earlier one.

    A worker that outlives its driver can store a part of rows that the resumed command also scores.
    """
    disjoint_parts, last_stop = [], (0, 0)
    for part in sorted(parts):
        corpus_index, start, stop = part.row_range
        if (corpus_index, start) >= last_stop:
            disjoint_parts.append(part)
            last_stop = corpus_index, stop
    return disjoint_parts


def compute_block_characters(corpus_character_count: int, use_gpu: bool) -> int:
    """Return the target size of a block, in characters.

    GPUs get the maximum, because they idle during the fixed cost of building a block's tables.
    """
    target_character_count = (
        _MAX_BLOCK_CHARACTERS if use_gpu else corpus_character_count // _TARGET_BLOCKS_PER_CORPUS
    )
    return min(max(target_character_count, _MIN_BLOCK_CHARACTERS), _MAX_BLOCK_CHARACTERS)


def _compute_block_row_count(corpus: Corpus, settings: InferenceSettings, use_gpu: bool) -> int:
    """Return `score.block_rows`, or else the row count that gives the target block size."""
    if settings.score.block_rows:
        return settings.score.block_rows
    character_count = count_read_characters([corpus], settings.model)
    return math.ceil(
        compute_block_characters(character_count, use_gpu)
        * corpus.stats.total_row_count
        / max(character_count, 1)
    )
