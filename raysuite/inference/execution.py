"""The map step: selects an executor, on which each task scores and stores one part."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import pyarrow as pa

from raysuite.config.resolved import InferenceSettings
from raysuite.config.schema import ATTENTION_METHODS, ModelSettings, Settings
from raysuite.data.corpus import Corpus, count_read_characters, filter_usable_rows, unify_corpora
from raysuite.data.tokenization import CHARACTERS_PER_TOKEN
from raysuite.errors import JobError
from raysuite.inference.checkpoint import ScoringCheckpoint
from raysuite.inference.executor import (
    LocalExecutor,
    ScoreFunction,
    ScoringExecutor,
    ScoringWorkload,
)
from raysuite.inference.part_tasks import (
    PartResult,
    PartTask,
    drop_overlapping_parts,
    plan_part_tasks,
    score_part,
)
from raysuite.inference.parts import Part, PartGroup, group_parts, read_part_group
from raysuite.models.saved_model import SavedModel
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import PartitionedTable, TaskContext

# Below this size, starting Ray takes longer than its workers would save.
MAX_LOCAL_CHARACTERS = 1_000_000
_PRECISION_SAMPLE_ROWS = 128

# Commands that score once, audits, and the analyses that follow an audit's scoring.
ScoringPurpose = Literal["inference", "audit", "analysis"]


def should_use_ray(character_count: int, settings: Settings, purpose: ScoringPurpose) -> bool:
    """Return whether to score an input of `character_count` characters on Ray.

    A large input, `cluster.address` and `cluster.device=gpu` always need Ray. Inside a Ray job,
    audits and their analyses do too, because they run many forward passes and the driver may have
    few cores. `cluster.workers` and `cluster.cpus` request Ray except for the analyses, which on a
    small input take less time than starting a second set of actors.
    """
    cluster = settings.cluster
    return bool(
        character_count > MAX_LOCAL_CHARACTERS
        or cluster.address
        or cluster.device == "gpu"
        or (purpose != "inference" and cluster.resolved_address)
        or (purpose != "analysis" and (cluster.workers or cluster.cpus))
    )


def select_executor(
    model: SavedModel,
    character_count: int,
    settings: InferenceSettings,
    progress: Progress,
    purpose: ScoringPurpose = "inference",
) -> ScoringExecutor:
    """Return the executor that `should_use_ray` selects. If it `uses_ray`, connect before use."""
    if not should_use_ray(character_count, settings, purpose):
        return LocalExecutor(model, settings, progress)
    from raysuite.inference.ray_executor import RayExecutor  # Importing Ray is slow.

    return RayExecutor(model, settings, progress)


@dataclass(frozen=True)
class ScoredParts:
    """The result of the map step: the parts of all rows in order, and where to reduce them."""

    directory: Location
    parts: Sequence[Part]
    context: TaskContext

    def select_corpora(self, indices: range) -> "ScoredParts":
        """Return the parts of the corpora with these `indices`."""
        parts = [part for part in self.parts if part.row_range.corpus_index in indices]
        return replace(self, parts=parts)

    def list_groups(self) -> list[PartGroup]:
        return group_parts(self.directory, self.parts)

    def iter_document_sums(self) -> Iterator[pa.Table]:
        """Yield the document sums of each group of parts that has scored rows."""
        sums = self.context.map_function(
            lambda group: read_part_group(group, []).document_sums, self.list_groups()
        )
        return filter(None, sums)

    def open_table(self, columns: list[str] | None = None) -> PartitionedTable:
        """Return the predictions, with one partition per group of parts and only `columns`."""
        groups = self.list_groups()
        return PartitionedTable(
            self.context,
            len(groups),
            lambda index: read_part_group(groups[index], columns).predictions,
        )


def score_corpora(
    executor: ScoringExecutor,
    corpora: Sequence[Corpus],
    request: ScoringRequest,
    checkpoint: ScoringCheckpoint,
    score_function: ScoreFunction = score_block,
) -> ScoredParts:
    """Score the rows of `corpora` that `checkpoint` lacks, and return all of its parts.

    The workers store the parts and later reduce them, unless they cannot write to the checkpoint.
    """
    model, settings, progress = executor.model, executor.settings, executor.progress
    corpora, parts = unify_corpora(corpora), list[Part]()

    def add_stored_parts() -> None:
        """Update `parts`. A worker may have stored a part and failed before it could report it."""
        parts[:] = drop_overlapping_parts([*parts, *checkpoint.read_parts(corpora)])

    def count_scored_rows() -> int:
        return sum(part.row_count for part in parts)

    add_stored_parts()
    expected_row_count = sum(corpus.stats.total_row_count for corpus in corpora)
    if parts:
        progress.log_info(f"Resuming after {count_scored_rows():,} of {expected_row_count:,} rows")
    is_shared = executor.can_workers_write(checkpoint.staging_directory)
    if count_scored_rows() < expected_row_count:
        use_gpu = executor.uses_gpu_workers()

        def list_pending_tasks() -> list[PartTask]:
            """Return the tasks for the rows without a stored part."""
            add_stored_parts()
            return plan_part_tasks(corpora, settings, use_gpu, parts)

        workload = ScoringWorkload(
            partial(score_part, score_function, checkpoint if is_shared else None),
            request,
            list_pending_tasks,
            estimate_token_count(corpora, model.settings),
            read_precision_sample(corpora, settings) if use_gpu else None,
            PartTask.tokenize_blocks,
        )
        reporter = _ProgressReporter(corpora, model.settings, request, progress, parts)
        with closing(executor.score_items(workload)) as results:
            for result in filter(None, results):
                parts.append(part := result.save(checkpoint))
                reporter.report_part(part, result)
    parts = drop_overlapping_parts(parts)
    if count_scored_rows() != expected_row_count:
        raise JobError(
            f"Scoring returned {count_scored_rows():,} rows instead of {expected_row_count:,}."
        )
    byte_count = sum(part.byte_count + part.word_byte_count for part in parts)
    map_function = executor.select_map_function(byte_count) if is_shared else map
    return ScoredParts(
        checkpoint.directory, parts, TaskContext(checkpoint.reduce_directory, map_function)
    )


def read_precision_sample(
    corpora: Sequence[Corpus], settings: InferenceSettings
) -> pa.Table | None:
    """Return the largest corpus's first examples, on which GPU workers compare precisions.

    Returns None where no comparison is needed, or where it would cost more than it can save.
    """
    corpus = max(corpora, key=lambda corpus: count_read_characters([corpus], settings.model))
    is_undecided = (
        settings.score.precision == "auto" and settings.audit.method not in ATTENTION_METHODS
    )
    if not is_undecided or count_read_characters([corpus], settings.model) <= MAX_LOCAL_CHARACTERS:
        return None
    examples = next(filter(len, map(filter_usable_rows, corpus.iter_examples())))
    return examples.take(list(range(min(len(examples), _PRECISION_SAMPLE_ROWS))))


def estimate_token_count(corpora: Iterable[Corpus], model_settings: ModelSettings) -> float:
    """Estimate from character counts how many tokens of `corpora` the model will read."""
    return count_read_characters(corpora, model_settings) / CHARACTERS_PER_TOKEN


class _ProgressReporter:
    """Reports the throughput, the remaining time and new kernel fallbacks after each part."""

    def __init__(
        self,
        corpora: Sequence[Corpus],
        model_settings: ModelSettings,
        request: ScoringRequest,
        progress: Progress,
        resumed_parts: Iterable[Part],
    ) -> None:
        corpus_costs = [
            max(count_read_characters([corpus], model_settings), 1)
            * (1 + request.estimate_extra_forward_passes(corpus.name))
            for corpus in corpora
        ]
        # The fraction of all work that one row of each corpus is.
        self._row_fractions = [
            cost / sum(corpus_costs) / corpus.stats.total_row_count
            for cost, corpus in zip(corpus_costs, corpora, strict=True)
        ]
        self._resumed_fraction = sum(map(self._compute_fraction, resumed_parts))
        self._progress, self._new_fraction, self._token_count = progress, 0.0, 0
        self._start_time: float | None = None
        self._reported_fallbacks = set[str]()

    def report_part(self, part: Part, result: PartResult) -> None:
        """Report that `part` was scored."""
        for fallback in (text for record in result.kernels for text in record["fallbacks"]):
            if fallback not in self._reported_fallbacks:
                self._reported_fallbacks.add(fallback)
                self._progress.log_info(f"In scoring, {fallback}")
        self._start_time = self._start_time or time.perf_counter() - result.seconds
        elapsed_seconds = max(time.perf_counter() - self._start_time, 1e-6)
        self._new_fraction += self._compute_fraction(part)
        self._token_count += result.token_count
        fraction = min(self._resumed_fraction + self._new_fraction, 1.0)
        remaining_seconds = elapsed_seconds * (1 - fraction) / self._new_fraction
        self._progress.report_throughput(
            fraction, self._token_count / elapsed_seconds, remaining_seconds
        )

    def _compute_fraction(self, part: Part) -> float:
        return part.row_count * self._row_fractions[part.row_range.corpus_index]
