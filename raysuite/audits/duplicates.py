"""Find the texts that a corpus shares with the training data or with another corpus."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.duplicates import SIGNATURE_COLUMN, mark_near_duplicates
from raysuite.data.hashing import is_in_sorted
from raysuite.inference.predictions import PredictionStore, get_corpus_name, is_misclassified
from raysuite.scoring.metrics import compute_fraction
from raysuite.storage.partitions import PartitionedTable

_COPIED_COLUMNS = ["hash", "corpus", "id", "label", "prediction"]
_IS_LISTED = pc.field("in_training") | pc.field("near_training") | pc.field("is_shared")


class DuplicateAnalysis(NamedTuple):
    """The result of `find_duplicates`."""

    # For each corpus, its duplicate counts and its accuracy without duplicates.
    summaries: dict[str, dict[str, Any]]
    # duplicates.parquet: all rows with a shared text, including its first occurrence, and the
    # near-duplicates of training texts.
    rows: PartitionedTable
    row_count: int


def find_duplicates(
    prediction_store: PredictionStore,
    training_hashes: np.ndarray,
    held_out_corpora: list[str],
    training_signatures: pa.ChunkedArray | None = None,
) -> DuplicateAnalysis:
    """Find the rows whose text is in the training data or in an earlier corpus.

    `training_hashes` must be sorted. Only `held_out_corpora` are compared with the training data.
    Without `training_signatures`, which older models lack, `near_rows` is None.
    """
    corpus_names = prediction_store.corpus_names
    compared_corpora = held_out_corpora if training_signatures is not None else []
    read_shared_texts = (
        _find_shared_texts(prediction_store).read_partition if len(corpus_names) > 1 else None
    )

    def flag_rows(index: int, table: pa.Table) -> pa.Table:
        """Return one partition's rows with flags for each kind of duplicate."""
        corpus, hashes = get_corpus_name(table), table["hash"].to_numpy()
        is_in_training = is_in_sorted(training_hashes, hashes) & (corpus in held_out_corpora)
        is_near = is_shared = is_repeat = np.zeros(len(table), bool)
        if corpus in compared_corpora:
            is_near = mark_near_duplicates(table[SIGNATURE_COLUMN], training_signatures)
        if read_shared_texts:
            shared_texts = read_shared_texts(index).sort_by("hash")
            shared_hashes = shared_texts["hash"].to_numpy()
            is_shared = is_in_sorted(shared_hashes, hashes)
            is_repeat = is_in_sorted(shared_hashes[shared_texts["is_repeat"].to_numpy()], hashes)
        flags = {
            "in_training": is_in_training,
            "near_training": is_near & ~is_in_training,
            "is_shared": is_shared,
            "is_repeat": is_repeat | is_in_training,
        }
        return pa.table({name: table[name] for name in (*_COPIED_COLUMNS, "gold")} | flags)

    rows = prediction_store.select_scored_rows(columns=[*_COPIED_COLUMNS, "gold", SIGNATURE_COLUMN])
    flagged_rows = rows.transform_with_index(flag_rows).materialize()
    counts_by_corpus, listed_count = defaultdict[str, Any](int), 0
    for corpus, counts, partition_listed_count in flagged_rows.map(_count_flagged_rows):
        counts_by_corpus[corpus] += counts
        listed_count += partition_listed_count
    summaries = {
        corpus: _summarize_duplicate_counts(counts, corpus in compared_corpora)
        for corpus, counts in counts_by_corpus.items()
    }
    output_columns = [*_COPIED_COLUMNS, "in_training", "near_training"]
    listed_rows = flagged_rows.transform(
        lambda table: table.filter(_IS_LISTED).select(output_columns)
    )
    return DuplicateAnalysis(summaries, listed_rows, listed_count)


def _find_shared_texts(prediction_store: PredictionStore) -> PartitionedTable:
    """Return the hashes that several corpora have, in the partitions of the rows that have them.

    `is_repeat` is True if an earlier corpus has the hash.
    """
    corpus_names = prediction_store.corpus_names
    rows = prediction_store.select_scored_rows(columns=["hash"])

    def list_texts(index: int, table: pa.Table) -> pa.Table:
        """Return the distinct hashes of a partition, with its index and its corpus's index."""
        hashes, corpus_index = table["hash"].unique(), corpus_names.index(get_corpus_name(table))
        indices = {"partition": index, "corpus": corpus_index}
        return pa.table(
            {"hash": hashes}
            | {name: pa.repeat(value, len(hashes)) for name, value in indices.items()}
        )

    texts = rows.transform_with_index(list_texts).shuffle_by_hash(
        sum(prediction_store.row_counts.values())
    )
    return texts.transform(_select_shared_texts).shuffle(
        lambda table: table["partition"].to_numpy(), rows.partition_count
    )


def _select_shared_texts(texts: pa.Table) -> pa.Table:
    """Keep the rows of `texts` whose `hash` has several `corpus` values, and add `is_repeat`."""
    groups = texts.group_by("hash", use_threads=False).aggregate(
        [("corpus", "min"), ("corpus", "max")]
    )
    shared_groups = groups.filter(pc.field("corpus_min") < pc.field("corpus_max"))
    first_corpora = shared_groups["corpus_min"].take(
        pc.index_in(texts["hash"], shared_groups["hash"])
    )
    flagged_texts = texts.append_column("is_repeat", pc.greater(texts["corpus"], first_corpora))
    return flagged_texts.filter(first_corpora.is_valid())


def _count_flagged_rows(table: pa.Table) -> tuple[str, np.ndarray, int]:
    """Return the corpus, its counts for `_summarize_duplicate_counts`, and the listed row count."""
    is_repeat, is_near = table["is_repeat"].to_numpy(), table["near_training"].to_numpy()
    counts = [_count_duplicate_rows(table, flags) for flags in (is_repeat, is_repeat | is_near)]
    return get_corpus_name(table), np.array(counts), len(table.filter(_IS_LISTED))


def _count_duplicate_rows(table: pa.Table, is_duplicate: np.ndarray) -> list[int]:
    """Count the duplicates, the other labelled rows, and the correct predictions among those."""
    is_new = ~is_duplicate & table["gold"].is_valid().to_numpy()
    return [is_duplicate.sum(), is_new.sum(), (is_new & ~is_misclassified(table)).sum()]


def _summarize_duplicate_counts(counts: np.ndarray, has_signatures: bool) -> dict[str, Any]:
    """Return a corpus's duplicate counts and its accuracy without those rows.

    `counts` has shape [2, 3]: the results of `_count_duplicate_rows` for exact duplicates, and for
    exact and near-duplicates together.
    """
    exact_count, labeled_count, correct_count = counts[0].tolist()
    duplicate_count, dissimilar_labeled_count, dissimilar_correct_count = counts[1].tolist()
    dissimilar_accuracy = compute_fraction(dissimilar_correct_count, dissimilar_labeled_count)
    return {
        "rows": exact_count,
        "accuracy_without": compute_fraction(correct_count, labeled_count),
        "near_rows": duplicate_count - exact_count if has_signatures else None,
        "accuracy_without_near": dissimilar_accuracy if has_signatures else None,
    }
