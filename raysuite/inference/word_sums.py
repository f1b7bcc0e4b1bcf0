"""The reduce step for words: totals by hash partition, and the keyword and concept tables."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.config.schema import AuditSettings
from raysuite.data.workspace import group_by_size
from raysuite.explanations.aggregation import WORD_KEYS, RunningSum
from raysuite.explanations.keywords import (
    CONCEPT_KEYS,
    WORDS_PER_CONCEPT,
    KeywordScorer,
    rank_within_groups,
    select_top_rows,
)
from raysuite.inference import parts as part_files
from raysuite.inference.parts import Part, PartGroup
from raysuite.models.saved_model import TrainingStatistics
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import (
    MAX_SHUFFLE_PARTITIONS,
    PartitionedTable,
    TaskContext,
    read_work_files,
)

_RANK_GROUP_KEYS = ["corpus", "label"]
_BOUNDARY_SAMPLES_PER_PARTITION = 256

RankGroup = tuple[str, str]  # a corpus name and a label


def reduce_word_sums(
    context: TaskContext, directory: Location, parts: Sequence[Part]
) -> PartitionedTable:
    """Add up the word sums of the `parts` in `directory`. All rows of a word share a partition."""
    parts = [part for part in parts if part.word_byte_count]
    get_size = attrgetter("word_byte_count")
    sizes = list(map(get_size, parts))
    # Adding the largest size keeps the group count within `MAX_SHUFFLE_PARTITIONS`.
    max_bytes = sum(sizes) // MAX_SHUFFLE_PARTITIONS + max(sizes, default=0)
    groups = [
        PartGroup(directory, [part.words_file_name for part in group])
        for group in group_by_size(parts, get_size, max(part_files.GROUP_BYTES, max_bytes))
    ]
    # Each task first combines many parts, so that the shuffle moves few rows in few reads.
    combined = PartitionedTable(
        context, len(groups), lambda index: _sum_tables(read_work_files(groups[index].paths))
    )
    assign_partitions = partial(_hash_words, partition_count=len(groups))
    return combined.shuffle(assign_partitions, len(groups), _sum_tables).materialize()


def _sum_tables(tables: Iterable[pa.Table]) -> pa.Table:
    """Add up tables of word sums in order, in memory proportional to the result."""
    total = RunningSum(WORD_KEYS)
    for table in tables:
        total.add_table(table)
    return total.compute_total()


def _hash_words(table: pa.Table, partition_count: int) -> np.ndarray:
    """Return each row's partition, from a hash of `word` that is equal in every process."""
    words = table["word"].cast(pa.binary()).to_pylist()
    return np.fromiter(map(zlib.crc32, words), np.uint32, len(words)) % partition_count


@dataclass(frozen=True)
class KeywordTableBuilder:
    """Computes keywords and concepts from word sums, one vocabulary partition at a time."""

    settings: AuditSettings
    row_counts: dict[str, int]  # the scored rows of each corpus
    # The source of the word counts. If it is None, they come from the first corpus.
    training_statistics: TrainingStatistics | None

    @property
    def document_count(self) -> int:
        """The size of the corpus that the word counts come from."""
        statistics = self.training_statistics
        return statistics.document_count if statistics else next(iter(self.row_counts.values()))

    def compute_keywords(self, word_sums: PartitionedTable) -> PartitionedTable:
        """Return the keyword scores by vocabulary partition, each ranked on its own."""
        return word_sums.transform(
            lambda table: self._build_scorer(table).compute_keywords(table, self.row_counts)
        ).materialize()

    def compute_concepts(self, word_sums: PartitionedTable, document_sums: pa.Table) -> pa.Table:
        """Return each concept's weight and top words for each corpus and label."""
        candidates = word_sums.map(
            lambda table: self._build_scorer(table).compute_concepts(table, document_sums)
        )
        return reduce(
            lambda *tables: select_top_rows(list(tables), CONCEPT_KEYS, WORDS_PER_CONCEPT),
            candidates,
        )

    def _build_scorer(self, word_sums: pa.Table) -> KeywordScorer:
        """Return a scorer for the words of one partition."""
        in_first_corpus = pc.field("corpus") == next(iter(self.row_counts))
        statistics = self.training_statistics or TrainingStatistics(
            word_sums.filter(in_first_corpus), np.empty(0)
        )
        return KeywordScorer(statistics, self.settings, self.document_count)


def rank_keywords(
    keywords: PartitionedTable, corpus_names: Iterable[str], labels: Iterable[str]
) -> tuple[PartitionedTable, int]:
    """Return `keywords` sorted by corpus, label and `rank`, and the number of rows.

    Partitions become ranges of scores, so each rank is a rank within a partition plus an offset.
    """
    compute_keys = partial(
        _compute_sort_keys, corpus_names=sorted(corpus_names), labels=sorted(labels)
    )
    if (partition_count := keywords.partition_count) > 1:

        def sample_keys(table: pa.Table) -> np.ndarray:
            """Return evenly spaced keys of a sorted partition."""
            return compute_keys(table)[:: 1 + len(table) // _BOUNDARY_SAMPLES_PER_PARTITION]

        samples = np.sort(np.concatenate(list(keywords.map(sample_keys))))
        boundaries = samples[np.arange(1, partition_count) * len(samples) // partition_count]
        keywords = keywords.shuffle(
            lambda table: boundaries.searchsorted(compute_keys(table)), partition_count
        )
    offsets, totals = [], Counter[RankGroup]()
    for counts in keywords.map(_count_rank_groups):
        offsets.append({group: totals[group] for group in counts})
        totals.update(counts)

    def assign_ranks(index: int, table: pa.Table) -> pa.Table:
        """Sort one range of keywords, and continue the ranks of the preceding ranges."""
        ranked = rank_within_groups(table.drop_columns("rank"), _RANK_GROUP_KEYS, "score")
        ranks = ranked["rank"].to_numpy()
        group_offsets = np.array([offsets[index][group] for group in sorted(offsets[index])], int)
        ranks = ranks + group_offsets[np.cumsum(ranks == 1) - 1]
        ranked = ranked.drop_columns("rank").append_column("rank", pa.array(ranks))
        return ranked.select(table.column_names)

    return keywords.transform_with_index(assign_ranks), totals.total()


def _compute_sort_keys(table: pa.Table, corpus_names: list[str], labels: list[str]) -> np.ndarray:
    """Return integers that never decrease with the corpus, the label and a descending score."""
    corpus_ids, label_ids = (
        pc.index_in(table[key], pa.array(names)).to_numpy().astype(np.int64)
        for key, names in zip(_RANK_GROUP_KEYS, (corpus_names, labels), strict=True)
    )
    # The bits of positive floats have the order of their values.
    score_bits = table["score"].to_numpy().astype(np.float32).view(np.int32)
    return ((corpus_ids * len(labels) + label_ids) << 31) - score_bits


def _count_rank_groups(table: pa.Table) -> dict[RankGroup, int]:
    """Return the number of rows of each corpus and label."""
    groups = table.group_by(_RANK_GROUP_KEYS, use_threads=False).aggregate([([], "count_all")])
    return {(row["corpus"], row["label"]): row["count_all"] for row in groups.to_pylist()}
