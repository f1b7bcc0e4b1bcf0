"""Connects scoring to metrics: `evaluate_corpora` is the map step followed by the reduce step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched, groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raysuite.config.resolved import InferenceSettings
from raysuite.config.schema import AuditSettings
from raysuite.data.corpus import Corpus
from raysuite.data.duplicates import SIGNATURE_COLUMN
from raysuite.data.readers.columns import KEEP_PREFIX
from raysuite.explanations.faithfulness import BaselineCheck
from raysuite.explanations.keywords import build_training_statistics, score_training_words
from raysuite.inference.aggregation import AuditAggregator, PartAggregator
from raysuite.inference.checkpoint import ScoringCheckpoint, open_temporary_checkpoint
from raysuite.inference.execution import ScoredParts, score_corpora
from raysuite.inference.executor import LocalExecutor, ScoreFunction, ScoringExecutor
from raysuite.inference.parts import merge_blocks
from raysuite.inference.predictions import PredictionFile, PredictionStore
from raysuite.inference.summaries import summarize_corpus
from raysuite.inference.word_sums import reduce_word_sums
from raysuite.models.saved_model import SavedModel, TrainingStatistics
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoredBlock, ScoringRequest
from raysuite.storage.partitions import PartitionedTable, TaskContext

_BLOCKS_PER_TEMPORARY_PART = 16


@dataclass(frozen=True)
class ReduceOptions:
    """Specifies the source of the training statistics, and what to keep besides the sums."""

    # Whether the first corpus is the training split, from which the statistics are then computed.
    includes_training: bool = False
    # At most one corpus that substitutes for an external model's training data. It is scored first.
    reference_corpora: Sequence[Corpus] = ()
    # The failed baseline check of the method that `audit.method` replaces.
    rejected_check: BaselineCheck | None = None
    # Whether to store every row, for an audit's analyses.
    should_store_rows: bool = False


@dataclass(frozen=True)
class ScoredCorpora:
    """The result of the reduce step. `word_sums` and `prediction_store` need the checkpoint."""

    executor: ScoringExecutor
    corpora: Sequence[Corpus]
    aggregator: AuditAggregator
    word_sums: PartitionedTable  # without partitions if the request had no `summed_units`
    prediction_store: PredictionStore  # empty without `ReduceOptions.should_store_rows`

    @cached_property
    def summaries(self) -> dict[str, dict[str, Any]]:
        """The result of `summarize_corpus` for each corpus, by name."""
        return {corpus.name: summarize_corpus(corpus, self.aggregator) for corpus in self.corpora}

    @property
    def model(self) -> SavedModel:
        return self.executor.model

    @property
    def settings(self) -> InferenceSettings:
        return self.executor.settings

    @property
    def training_statistics(self) -> TrainingStatistics:
        return self.aggregator.training_statistics


def evaluate_corpora(
    executor: ScoringExecutor,
    corpora: Sequence[Corpus],
    request: ScoringRequest,
    options: ReduceOptions,
    checkpoint: ScoringCheckpoint,
    score_function: ScoreFunction = score_block,
) -> ScoredCorpora:
    """Score `options.reference_corpora` and `corpora` on `executor`, and reduce the parts."""
    all_corpora = [*options.reference_corpora, *corpora]
    scored_parts = score_corpora(executor, all_corpora, request, checkpoint, score_function)
    return _reduce_parts(executor, corpora, scored_parts, options)


@contextmanager
def reduce_blocks(
    blocks: Iterable[ScoredBlock],
    model: SavedModel,
    corpora: Sequence[Corpus],
    settings: InferenceSettings,
    options: ReduceOptions,
) -> Iterator[ScoredCorpora]:
    """Reduce `blocks` that the caller has scored, in row order, in this process."""
    merged_blocks = (
        merge_blocks(batch)
        for _, corpus_blocks in groupby(blocks, lambda block: block.corpus)
        for batch in batched(corpus_blocks, _BLOCKS_PER_TEMPORARY_PART)
    )
    with open_temporary_checkpoint() as checkpoint:
        parts = checkpoint.save_blocks(merged_blocks, [*options.reference_corpora, *corpora])
        scored_parts = ScoredParts(
            checkpoint.directory, parts, TaskContext(checkpoint.reduce_directory)
        )
        executor = LocalExecutor(model, settings, Progress(quiet=True))
        yield _reduce_parts(executor, corpora, scored_parts, options)


def _reduce_parts(
    executor: ScoringExecutor,
    corpora: Sequence[Corpus],
    all_parts: ScoredParts,
    options: ReduceOptions,
) -> ScoredCorpora:
    """Reduce the parts of `options.reference_corpora` and `corpora` in their context."""
    model, settings, context = executor.model, executor.settings.audit, all_parts.context
    reference_count = len(options.reference_corpora)
    scored_parts = all_parts.select_corpora(range(reference_count, reference_count + len(corpora)))
    word_sums = _reduce_words(scored_parts)
    first_parts = all_parts.select_corpora(range(1))
    if options.includes_training:
        in_training = pc.field("corpus") == corpora[0].name
        training_sums = word_sums.transform(lambda table: table.filter(in_training))
        statistics = _compute_training_statistics(first_parts, training_sums, settings)
    elif options.reference_corpora:
        statistics = _compute_training_statistics(first_parts, _reduce_words(first_parts), settings)
    else:
        statistics = model.read_statistics()

    aggregator = AuditAggregator(
        model.labels, settings, statistics, options.includes_training, options.rejected_check
    )
    groups, files = scored_parts.list_groups(), []
    paths = [
        path if options.should_store_rows else None for path in context.allocate_paths(len(groups))
    ]
    aggregates = context.map_function(
        PartAggregator(model.labels, settings, statistics), list(zip(groups, paths, strict=True))
    )
    for path, aggregate in zip(paths, aggregates, strict=True):
        aggregator.add_partial_aggregate(aggregate)
        if path:
            files.append(PredictionFile(aggregate.corpus, path, aggregate.scored_row_count))
    keep_columns = [name for name in aggregate.column_names if name.startswith(KEEP_PREFIX)]
    prediction_store = PredictionStore(model.labels, context, files, keep_columns)
    return ScoredCorpora(executor, corpora, aggregator, word_sums, prediction_store)


def _reduce_words(scored_parts: ScoredParts) -> PartitionedTable:
    return reduce_word_sums(scored_parts.context, scored_parts.directory, scored_parts.parts)


def _compute_training_statistics(
    training_parts: ScoredParts, word_sums: PartitionedTable, settings: AuditSettings
) -> TrainingStatistics:
    """Return the statistics that a model saves of the corpus with these parts and `word_sums`."""
    texts = training_parts.open_table(["hash", SIGNATURE_COLUMN]).select_rows(
        pc.field("hash").is_valid()
    )
    score_words = partial(score_training_words, document_count=len(texts), settings=settings)
    return build_training_statistics(pa.concat_tables(word_sums.map(score_words)), texts)
