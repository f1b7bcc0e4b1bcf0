"""Metrics of keyword and concept tables: divergence between corpora, overlap and coherence.

docs/sweeps.md defines the concept overlap, concept balance and coherence.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations, islice
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.special import entr, rel_entr

from raysuite.data.occurrences import WordOccurrences
from raysuite.data.text import is_punctuation
from raysuite.storage.partitions import PartitionedTable

# Mixed into each distribution, so that a word absent from one corpus has a finite divergence.
_UNIFORM_SMOOTHING_FRACTION = 0.01
_COMPARED_WORD_COUNT = 50
_MAX_LISTED_WORDS = 12
# Pairs times labels. The pair count is quadratic, and an entry takes up to 1 KB of summary.json.
_MAX_COMPARISONS = 5000

_ScoreVector = tuple[np.ndarray, np.ndarray]  # word ids and their keyword scores
_EMPTY_VECTOR: _ScoreVector = np.empty(0, np.int32), np.empty(0)

EVALUATED_WORD_COUNT = 10


def select_corpus_pairs(corpora: list[str], label_count: int) -> list[tuple[str, str]]:
    """Return all pairs of `corpora`, or above `_MAX_COMPARISONS` only the pairs with the first."""
    if math.comb(len(corpora), 2) * label_count <= _MAX_COMPARISONS:
        return list(combinations(corpora, 2))
    return [(corpora[0], corpus) for corpus in corpora[1:]]


def compare_corpora(
    keywords: PartitionedTable, corpora: list[str], labels: list[str]
) -> list[dict[str, Any]]:
    """Return keyword divergences for each selected corpus pair and each label predicted in both.

    `keywords` must have all rows of a word in the same partition.
    """
    keys = [
        (label, *pair) for label in labels for pair in select_corpus_pairs(corpora, len(labels))
    ]
    if not keys:
        return []

    def sum_scores(partition: pa.Table) -> np.ndarray:
        """Return for each key the two corpora's score totals, and their number of words."""
        aligned = _iter_aligned_scores(partition, keys)
        return np.array([[*scores.sum(axis=1), len(words)] for words, scores in aligned])

    sums = np.asarray(sum(keywords.map(sum_scores)))
    totals = {key: key_sums for key, key_sums in zip(keys, sums, strict=True) if key_sums.all()}

    def compare_partition(partition: pa.Table) -> list[_KeywordComparison]:
        """Return one partition's contribution to each comparison."""
        partials = [_KeywordComparison(key_sums[:2], key_sums[2]) for key_sums in totals.values()]
        for comparison, aligned in zip(
            partials, _iter_aligned_scores(partition, totals), strict=True
        ):
            comparison.accumulate_divergences(*aligned)
        return partials

    comparisons = reduce(
        lambda merged, partials: list(map(_KeywordComparison.merge, merged, partials)),
        keywords.map(compare_partition),
    )
    return [
        dict(zip(("label", "first", "second"), key, strict=True))
        | comparison.summarize_differences()
        for key, comparison in zip(totals, comparisons, strict=True)
    ]


def _iter_aligned_scores(
    keywords: pa.Table, keys: Iterable[tuple[str, str, str]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the sorted words and their (2, words) scores for each label and pair of corpora."""
    vocabulary, score_vectors = _build_score_vectors(keywords)
    for label, *corpus_pair in keys:
        word_ids, scores = _align_score_vectors(
            [score_vectors.get((label, corpus), _EMPTY_VECTOR) for corpus in corpus_pair]
        )
        yield vocabulary[word_ids], scores


class _KeywordComparison:
    """The divergences and top words of two keyword distributions, over some of their words."""

    def __init__(self, score_totals: np.ndarray, vocabulary_size: float) -> None:
        """The arguments cover all words: each corpus's summed scores, and their word count."""
        self._score_totals, self._vocabulary_size = score_totals, vocabulary_size
        self._divergences_in_nats = np.zeros(4)
        self._top_words = np.empty(0, object)
        self._top_probabilities = np.empty((2, 0))

    def merge(self, other: "_KeywordComparison") -> "_KeywordComparison":
        """Add the comparison `other` of different words, and return this comparison."""
        self._divergences_in_nats = self._divergences_in_nats + other._divergences_in_nats
        self._update_top_words(other._top_words, other._top_probabilities)
        return self

    def accumulate_divergences(self, words: np.ndarray, scores: np.ndarray) -> None:
        """Add the KL terms of sorted `words`, and update each corpus's top words."""
        scaled_scores = (1 - _UNIFORM_SMOOTHING_FRACTION) * scores / self._score_totals[:, None]
        probabilities = scaled_scores + _UNIFORM_SMOOTHING_FRACTION / self._vocabulary_size
        (p, q), mixture = probabilities, probabilities.mean(axis=0)
        self._divergences_in_nats += [
            rel_entr(*distribution_pair).sum()
            for distribution_pair in [(p, q), (q, p), (p, mixture), (q, mixture)]
        ]
        self._update_top_words(words, probabilities)

    def _update_top_words(self, words: np.ndarray, probabilities: np.ndarray) -> None:
        """Add sorted `words` with their (2, words) `probabilities`, and keep the top words."""
        words = np.concatenate([self._top_words, words])
        order = np.argsort(words, kind="stable")  # linear time, since both parts are sorted
        probabilities = np.hstack([self._top_probabilities, probabilities])[:, order]
        is_top_word = self._mark_top_words(probabilities[0]) | self._mark_top_words(
            probabilities[1]
        )
        self._top_words = words[order[is_top_word]]
        self._top_probabilities = probabilities[:, is_top_word]

    def summarize_differences(self) -> dict[str, Any]:
        """Return the divergences in bits, and the shared and distinctive top words."""
        p, q = self._top_probabilities
        divergences_in_bits = (self._divergences_in_nats / np.log(2)).clip(min=0).tolist()
        is_top_in_p, is_top_in_q = self._mark_top_words(p), self._mark_top_words(q)

        def list_top_words(is_candidate: np.ndarray, scores: np.ndarray) -> list[str]:
            """Return up to `_MAX_LISTED_WORDS` candidate words, by descending score."""
            candidate_indices = np.flatnonzero(is_candidate)
            top_indices = candidate_indices[
                np.argsort(-scores[candidate_indices], kind="stable")[:_MAX_LISTED_WORDS]
            ]
            return self._top_words[top_indices].tolist()

        return {
            "kl_first_second": divergences_in_bits[0],
            "kl_second_first": divergences_in_bits[1],
            "jensen_shannon": (divergences_in_bits[2] + divergences_in_bits[3]) / 2,
            "shared": list_top_words(is_top_in_p & is_top_in_q, np.minimum(p, q)),
            "distinctive_first": list_top_words(is_top_in_p & ~is_top_in_q & (p > 2 * q), p - q),
            "distinctive_second": list_top_words(is_top_in_q & ~is_top_in_p & (q > 2 * p), q - p),
        }

    def _mark_top_words(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a mask of the most probable words, without those that have only smoothing mass."""
        is_top_word = np.zeros(len(probabilities), dtype=bool)
        is_top_word[np.argsort(-probabilities, kind="stable")[:_COMPARED_WORD_COUNT]] = True
        return is_top_word & (probabilities > _UNIFORM_SMOOTHING_FRACTION / self._vocabulary_size)


def _build_score_vectors(
    keywords: pa.Table,
) -> tuple[np.ndarray, dict[tuple[str, str], _ScoreVector]]:
    """Return the sorted vocabulary of `keywords`, and a sparse vector per label and corpus."""
    vocabulary = pc.unique(keywords["word"]).sort()
    groups = (
        keywords.append_column("word_id", pc.index_in(keywords["word"], vocabulary))
        .group_by(["label", "corpus"], use_threads=False)
        .aggregate([("word_id", "list"), ("score", "list")])
        .select(["label", "corpus", "word_id_list", "score_list"])
    )
    return vocabulary.to_numpy(zero_copy_only=False), {
        (label.as_py(), corpus.as_py()): (word_ids.values.to_numpy(), scores.values.to_numpy())
        for label, corpus, word_ids, scores in zip(*groups.columns, strict=True)
    }


def _align_score_vectors(vectors: list[_ScoreVector]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted union of the word ids, and (vectors, words) scores with 0 if absent."""
    all_word_ids = np.concatenate([word_ids for word_ids, _ in vectors])
    union_word_ids, columns = np.unique(all_word_ids, return_inverse=True)
    rows = np.repeat(np.arange(len(vectors)), [len(word_ids) for word_ids, _ in vectors])
    aligned_scores = np.zeros((len(vectors), len(union_word_ids)))
    aligned_scores[rows, columns] = np.concatenate([scores for _, scores in vectors])
    return union_word_ids, aligned_scores


def compute_concept_overlap(concepts: pa.Table) -> float | None:
    """Return the mean fraction of top words that two concepts share, averaged over labels.

    Returns None if no label has two concepts.
    """
    words_by_label: dict[str, dict[int, set[str]]] = {}
    for row in concepts.filter(pc.field("rank") <= EVALUATED_WORD_COUNT).to_pylist():
        words_by_label.setdefault(row["label"], {}).setdefault(row["concept"], set()).add(
            row["word"]
        )
    return _compute_mean_or_none(
        fmean(
            len(first_words & second_words) / len(first_words)
            for first_words, second_words in combinations(words_by_concept.values(), 2)
        )
        for words_by_concept in words_by_label.values()
        if len(words_by_concept) > 1
    )


def compute_concept_balance(concepts: pa.Table) -> float | None:
    """Return the entropy of `concept_share`, normalized to [0, 1] and averaged over labels.

    Returns None if no label has two concepts.
    """
    fractions_by_label: dict[str, list[float]] = {}
    for row in concepts.filter(pc.field("rank") == 1).to_pylist():
        fractions_by_label.setdefault(row["label"], []).append(row["concept_share"])
    return _compute_mean_or_none(
        min(entr(fractions).sum() / np.log(len(fractions)), 1.0)
        for fractions in fractions_by_label.values()
        if len(fractions) > 1
    )


def count_distinct_concept_words(concepts: pa.Table) -> dict[str, int]:
    """Return for each label the number of distinct words in its concepts' top-ten lists."""
    top_word_rows = concepts.filter(pc.field("rank") <= EVALUATED_WORD_COUNT)
    words_by_label = top_word_rows.group_by("label", use_threads=False).aggregate(
        [("word", "distinct")]
    )
    return {
        row["label"]: sum(not is_punctuation(word) for word in row["word_distinct"])
        for row in words_by_label.to_pylist()
    }


def list_top_keywords(keywords: pa.Table) -> list[list[str]]:
    """Return each label's first `EVALUATED_WORD_COUNT` keywords that are not punctuation.

    Punctuation co-occurs with every word, so it would distort the coherence.
    """
    word_lists = []
    for label in pc.unique(keywords["label"]):
        words = (keyword.as_py() for keyword in keywords.filter(pc.field("label") == label)["word"])
        non_punctuation = (word for word in words if not is_punctuation(word))
        word_lists.append(list(islice(non_punctuation, EVALUATED_WORD_COUNT)))
    return word_lists


def compute_npmi_coherence(
    word_lists: Sequence[Sequence[str]], reference_blocks: Iterable[WordOccurrences]
) -> float | None:
    """Return the mean NPMI of the word pairs of a list, averaged over `word_lists`.

    Co-occurrences are counted per document of `reference_blocks`. Returns None if no list has two
    words.
    """
    words = sorted({word for word_list in word_lists for word in word_list})
    cooccurrence_counts, document_count = csr_array((len(words), len(words))), 0
    for block in reference_blocks:
        column_by_word_id = pc.index_in(block.vocabulary, pa.array(words, pa.string()))
        column_indices = column_by_word_id.fill_null(-1).to_numpy()[block.word_ids]
        is_counted = block.is_first & (column_indices >= 0)
        cell_indices = block.document_indices[is_counted], column_indices[is_counted]
        document_term_matrix = csr_array(
            (np.ones(is_counted.sum()), cell_indices), (len(block.document_starts) - 1, len(words))
        )
        cooccurrence_counts += document_term_matrix.T @ document_term_matrix
        document_count += document_term_matrix.shape[0]

    def compute_mean_npmi(word_list: Sequence[str]) -> float:
        """Return the normalized pointwise mutual information, averaged over the word pairs."""
        word_indices = [words.index(word) for word in word_list]
        probabilities = (
            cooccurrence_counts[word_indices][:, word_indices].toarray() / document_count
        )
        first_indices, second_indices = np.triu_indices(len(word_indices), 1)
        observed = probabilities[first_indices, second_indices]
        expected = (
            probabilities[first_indices, first_indices]
            * probabilities[second_indices, second_indices]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            npmi_values = np.log(observed / expected) / -np.log(observed)
        # NPMI is 0/0 for words that occur in every document. They are independent, so use 0.
        return float(np.select([observed == 0, observed == 1], [-1.0, 0.0], npmi_values).mean())

    return _compute_mean_or_none(
        compute_mean_npmi(word_list) for word_list in word_lists if len(word_list) > 1
    )


def _compute_mean_or_none(values: Iterable[float]) -> float | None:
    value_list = list(values)
    return fmean(value_list) if value_list else None
