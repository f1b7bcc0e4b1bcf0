"""Statistical associations between terms and labels, computed from the data without a model.

A term is a word or a bigram. Copies of a text can be counted as one observation.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csc_array, csr_array

from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import TokenizedDocument
from raysuite.data.text import is_punctuation
from raysuite.explanations.aggregation import sum_by_keys
from raysuite.explanations.intervals import compute_wilson_interval

_MAX_COMPARED_TOKENIZATIONS = 9

MIN_Z_SCORE = 3.0
UNKNOWN_LABEL_ID = -1
# With fewer independent documents, z is far from normal: one occurrence in a rare label exceeds 3.
MIN_SUPPORT = 5
INDEPENDENT_COUNT_COLUMN = "independent_documents"
_MIN_BIGRAM_Z_SCORE = 2.0


class TermIndex:
    """An inverted index of the words and bigrams of documents. Bigram ids follow the word ids."""

    def __init__(
        self, occurrences: WordOccurrences, documents: Sequence[TokenizedDocument]
    ) -> None:
        self.occurrences = occurrences
        self._documents = documents
        self.vocabulary = occurrences.vocabulary
        self._token_starts = np.cumsum([0, *map(len, documents)])
        word_count = self.word_count = len(occurrences.vocabulary)
        bigram_starts = np.flatnonzero(np.diff(occurrences.document_indices) == 0)
        bigram_keys = (
            occurrences.word_ids[bigram_starts] * word_count
            + occurrences.word_ids[bigram_starts + 1]
        )
        self._bigram_keys, bigram_indices = np.unique(bigram_keys, return_inverse=True)
        rows = np.append(
            occurrences.document_indices, occurrences.document_indices[bigram_starts]
        ).astype(np.int32)
        # One term id for each word occurrence that is not the last of its document.
        self.bigram_ids = (word_count + bigram_indices).astype(np.int32)
        columns = np.append(occurrences.word_ids, self.bigram_ids).astype(np.int32)
        shape = len(documents), word_count + len(self._bigram_keys)
        self.document_term_matrix = csc_array(
            (np.ones(len(rows), dtype=bool), (rows, columns)), shape
        )
        self.document_frequencies = np.diff(self.document_term_matrix.indptr)

    def split_into_word_pairs(self, term_ids: np.ndarray) -> np.ndarray:
        """Return (terms, 2) word ids: the two words of a bigram, or a single word twice."""
        word_id_pairs = np.column_stack([term_ids, term_ids])
        is_bigram = term_ids >= self.word_count
        bigram_keys = self._bigram_keys[term_ids[is_bigram] - self.word_count]
        word_id_pairs[is_bigram] = np.column_stack(np.divmod(bigram_keys, max(self.word_count, 1)))
        return word_id_pairs

    def get_term_text(self, term_id: int) -> str:
        return " ".join(self.vocabulary.take(self._get_term_word_ids(term_id)).to_pylist())

    def find_term_id(self, text: str) -> int | None:
        """Return the id of the word or space-separated bigram `text`, or None if it is absent."""
        if (word_id := pc.index(self.vocabulary, text).as_py()) >= 0:
            return word_id
        word_ids = [pc.index(self.vocabulary, word).as_py() for word in text.split(" ")]
        if len(word_ids) != 2 or min(word_ids) < 0:
            return None
        bigram_key = word_ids[0] * self.word_count + word_ids[1]
        bigram_index = int(self._bigram_keys.searchsorted(bigram_key))
        is_present = bigram_key in self._bigram_keys[bigram_index : bigram_index + 1]
        return self.word_count + bigram_index if is_present else None

    def get_document_ids(self, term_id: int) -> np.ndarray:
        """Return the ids of the documents that contain the term, in ascending order."""
        return self.document_term_matrix.indices[
            slice(*self.document_term_matrix.indptr[term_id : term_id + 2])
        ]

    def get_document_word_ids(self, document_id: int) -> np.ndarray:
        """Return the vocabulary ids of a document's words, in text order."""
        return self.occurrences.word_ids[
            slice(*self.occurrences.document_starts[document_id : document_id + 2])
        ]

    def find_word_positions(self, term_id: int, document_id: int) -> np.ndarray:
        """Return (occurrences, words in the term): the term's word positions in the document."""
        document_word_ids = self.get_document_word_ids(document_id)
        term_word_ids = self._get_term_word_ids(term_id)
        starts = np.arange(len(document_word_ids) - len(term_word_ids) + 1)
        positions = starts[:, None] + np.arange(len(term_word_ids))
        return positions[(document_word_ids[positions] == term_word_ids).all(axis=1)]

    def get_document(self, document_id: int) -> TokenizedDocument:
        """Return a document's tokens, with `word_index` counting the words of this index.

        This differs from the tokenizer's `word_index` if the indexed unit is the token.
        """
        return self.occurrences.map_word_indices(
            self._documents[document_id], document_id, self._token_starts[document_id]
        )

    def find_common_tokenization(self, term_id: int) -> np.ndarray:
        """Return the term's most frequent token ids in the first documents that contain it.

        The term's text is not enough, because a cased encoder knows "Boston" but not "boston".
        """
        tokenization_counts = Counter[tuple[int, ...]]()
        for document_id in self.get_document_ids(term_id)[:_MAX_COMPARED_TOKENIZATIONS]:
            document = self.get_document(document_id)
            last_positions = self.find_word_positions(term_id, document_id)[-1]
            token_ids = document.ids[np.isin(document.word_index, last_positions)]
            tokenization_counts[tuple(token_ids.tolist())] += 1
        return np.array(tokenization_counts.most_common(1)[0][0], dtype=np.int32)

    def _get_term_word_ids(self, term_id: int) -> np.ndarray:
        """Return the one word id of a word, or the two word ids of a bigram."""
        (word_ids,) = self.split_into_word_pairs(np.array([term_id]))
        return word_ids if term_id >= self.word_count else word_ids[:1]


class IndependentCounts:
    """Counts the observations in a sample: groups of near-duplicates with the same label.

    `label_ids` (negative if missing), `group_ids` and `sampled_fractions` are (documents,). A
    sampled fraction is the fraction of the corpus's exact copies of a text that are in the sample.
    """

    def __init__(
        self,
        term_index: TermIndex,
        label_ids: np.ndarray,
        label_count: int,
        group_ids: np.ndarray,
        sampled_fractions: np.ndarray | None = None,
    ) -> None:
        labeled_rows = np.flatnonzero(label_ids >= 0)
        observation_keys, observation_ids, observation_sizes = np.unique(
            group_ids[labeled_rows] * label_count + label_ids[labeled_rows],
            return_inverse=True,
            return_counts=True,
        )
        self._label_count, self._observation_label_ids = label_count, observation_keys % label_count
        membership = csr_array(
            (np.ones(len(labeled_rows), np.int32), (labeled_rows, observation_ids)),
            (len(label_ids), len(observation_keys)),
        )
        # (terms, observations)
        self._document_counts = csr_array(term_index.document_term_matrix.T @ membership)
        self._observation_sizes = observation_sizes
        fractions = np.ones(len(label_ids)) if sampled_fractions is None else sampled_fractions
        self._sampled_fractions = (
            np.bincount(observation_ids, fractions[labeled_rows], len(observation_keys))
            / observation_sizes
        )

    def count_by_term(self) -> csr_array:
        """Return (terms, labels): the number of observations that contain each term."""
        return self._sum_by_label(
            self._document_counts.sign(), np.ones(len(self._observation_sizes), np.int32)
        )

    def count_by_label(self) -> np.ndarray:
        """Return (labels,): the number of observations with each label."""
        return np.bincount(self._observation_label_ids, minlength=self._label_count)

    def estimate_label_ratios(self, is_corpus_level: bool) -> np.ndarray:
        """Return (labels,): observations per document, in the corpus or else in the sample."""
        observation_counts, document_counts = (
            np.bincount(self._observation_label_ids, weights, self._label_count)
            for weights in (self._get_weights(is_corpus_level), self._observation_sizes)
        )
        return np.divide(
            observation_counts,
            document_counts,
            out=np.ones(len(document_counts)),
            where=document_counts > 0,
        )

    def estimate_term_ratios(
        self, term_ids: np.ndarray, label_ids: np.ndarray, is_corpus_level: bool
    ) -> np.ndarray:
        """Return observations per document for each pair of a term and a label.

        A pair that the sample lacks, or whose term id is negative, gets the ratio of its label.
        """
        ratios, has_term = self.estimate_label_ratios(is_corpus_level)[label_ids], term_ids >= 0
        if not has_term.any():
            return ratios
        distinct_term_ids, term_indices = np.unique(term_ids[has_term], return_inverse=True)
        counts = self._document_counts[distinct_term_ids]
        cells = (term_indices, label_ids[has_term])
        weights = self._get_weights(is_corpus_level)
        observation_counts = self._sum_by_label(counts.sign(), weights)[cells]
        document_counts = self._sum_by_label(counts, np.ones(len(self._observation_sizes)))[cells]
        ratios[has_term] = np.divide(
            observation_counts, document_counts, out=ratios[has_term], where=document_counts > 0
        )
        return ratios

    def _get_weights(self, is_corpus_level: bool) -> np.ndarray:
        """Return each observation's sampled fraction if `is_corpus_level`, and otherwise 1."""
        return self._sampled_fractions if is_corpus_level else np.ones(len(self._observation_sizes))

    def _sum_by_label(self, counts: csr_array, weights: np.ndarray) -> csr_array:
        """Reduce (terms, observations) `counts` to (terms, labels), weighting each observation."""
        cells = np.arange(len(weights)), self._observation_label_ids
        return csr_array(counts @ csr_array((weights, cells), (len(weights), self._label_count)))


def compute_z_scores(
    label_counts: np.ndarray, document_counts: np.ndarray, priors: np.ndarray
) -> np.ndarray:
    """Return the binomial z-scores of `label_counts` among `document_counts`, given `priors`."""
    standard_deviations = np.sqrt(priors * (1 - priors) * document_counts)
    excess_counts = label_counts - priors * document_counts
    return np.divide(
        excess_counts,
        standard_deviations,
        out=np.zeros(len(excess_counts)),
        where=standard_deviations > 0,
    )


def compute_label_correlations(
    candidates: pa.Table, word_sums: pa.Table, document_sums: pa.Table, label_column: str
) -> pa.Table:
    """Return `candidates`, rows of `label` and `word`, with co-occurrence counts and z-scores.

    The sums cover one corpus. `label_column` is `gold`, or `label` for unlabeled data. `support`
    and `z` use the `INDEPENDENT_COUNT_COLUMN` of the sums, in which copies count once, or
    `documents` if that column is absent.
    """
    word_counts = word_sums.filter(pc.field(label_column).is_valid())
    is_correct = pc.equal(word_counts["gold"], word_counts["label"]).fill_null(False)
    correct_counts = pc.if_else(is_correct, word_counts["documents"], 0)
    word_counts = pa.table(
        {
            **_select_count_columns(word_counts, label_column),
            "word": word_counts["word"],
            "right": correct_counts,
        }
    )
    label_counts = pa.table(
        _select_count_columns(document_sums.filter(pc.field(label_column).is_valid()), label_column)
    )
    label_counts = sum_by_keys(label_counts, ["label"])

    def join_counts(sums: pa.Table, keys: list[str]) -> list[np.ndarray]:
        """Return the value columns of `sums`, aligned with `candidates`, with 0 if unmatched."""
        indexed_keys = candidates.select(keys).append_column(
            "index", pa.array(np.arange(len(candidates)))
        )
        joined = indexed_keys.join(sums, keys).sort_by("index").drop_columns([*keys, "index"])
        return [column.fill_null(0).to_numpy() for column in joined.columns]

    counts_by_word = sum_by_keys(word_counts.drop_columns("label"), ["word"])
    document_counts, independent_counts, word_correct_counts = join_counts(counts_by_word, ["word"])
    pair_counts, support, pair_correct_counts = join_counts(
        sum_by_keys(word_counts, ["label", "word"]), ["label", "word"]
    )
    label_sizes, independent_label_sizes = join_counts(label_counts, ["label"])
    independent_prior = (
        independent_label_sizes / pc.sum(label_counts[INDEPENDENT_COUNT_COLUMN]).as_py()
    )
    total_document_count = pc.sum(label_counts["documents"]).as_py()
    has_gold_labels = label_column == "gold"
    other_label_counts = (document_counts - pair_counts) * has_gold_labels
    metrics = {
        "counted": np.full(len(candidates), total_document_count),
        "documents": document_counts,
        "coverage": _compute_fractions(pair_counts, label_sizes),
        "label_share": _compute_fractions(pair_counts, document_counts),
        "label_prior": label_sizes / total_document_count,
        "support": np.rint(support).astype(np.int64),
        "z": compute_z_scores(support, independent_counts, independent_prior),
        "wrong_way_documents": pa.array(
            other_label_counts, mask=np.full(len(other_label_counts), not has_gold_labels)
        ),
        "wrong_way_accuracy": _compute_fractions(
            word_correct_counts - pair_correct_counts, other_label_counts
        ),
    }
    return pa.table({name: candidates[name] for name in candidates.column_names} | metrics)


def _select_count_columns(sums: pa.Table, label_column: str) -> dict[str, pa.ChunkedArray]:
    """Return the label, document count and independent document count columns of `sums`."""
    independent_counts = sums[
        INDEPENDENT_COUNT_COLUMN if INDEPENDENT_COUNT_COLUMN in sums.column_names else "documents"
    ]
    return {
        "label": sums[label_column],
        "documents": sums["documents"],
        INDEPENDENT_COUNT_COLUMN: independent_counts,
    }


def _compute_fractions(numerators: np.ndarray, denominators: np.ndarray) -> pa.Array:
    """Divide element-wise, with null where the denominator is 0."""
    return pa.array(numerators / denominators.clip(min=1), mask=denominators == 0)


@dataclass(frozen=True)
class LabelAssociations:
    """Term-label z-scores of a sample, used to select shortcut candidates and control terms."""

    term_index: TermIndex
    counts: csr_array  # (terms, labels)
    priors: np.ndarray

    @classmethod
    def from_counts(cls, term_index: TermIndex, counts: IndependentCounts) -> "LabelAssociations":
        """Build the associations from observation counts, in which copies count once."""
        label_sizes = counts.count_by_label()
        return cls(term_index, counts.count_by_term(), label_sizes / max(label_sizes.sum(), 1))

    def mark_correlated_terms(self) -> np.ndarray:
        """Return a (terms,) mask of the terms with a z-score of `MIN_Z_SCORE` for any label."""
        term_ids, _, _, z_scores = self._compute_cell_statistics()
        return np.isin(np.arange(self.counts.shape[0]), term_ids[z_scores >= MIN_Z_SCORE])

    def find_most_correlated_label(self, term_id: int) -> int:
        """Return the id of the label for which the term has the highest z-score."""
        counts = self.counts[[term_id]].toarray()[0]
        return int(
            compute_z_scores(counts, np.full(len(counts), counts.sum()), self.priors).argmax()
        )

    def select_candidate_terms(self, max_terms: int) -> dict[int, list[int]]:
        """Return up to `max_terms` significantly correlated term ids for each label id.

        The ranking by z-score alternates with the ranking by the lower confidence bound of p(label
        | term). The z-score alone favors frequent words, but rare words can be shortcuts too.
        """
        term_ids, label_ids, counts, z_scores = self._find_significant_cells()
        if not len(term_ids):
            return {}
        document_counts = self.counts.sum(axis=1)
        is_eligible = (term_ids < self.term_index.word_count) | self._is_informative_bigram(
            term_ids, label_ids
        )
        purity, terms_by_label = compute_wilson_interval(counts, document_counts[term_ids])[0], {}
        for label_id in np.unique(label_ids[is_eligible]).tolist():
            cell_indices = np.flatnonzero(is_eligible & (label_ids == label_id))
            rankings = (
                term_ids[cell_indices[np.argsort(-scores[cell_indices], kind="stable")]][:max_terms]
                for scores in (z_scores, purity)
            )
            terms_by_label[label_id] = merge_round_robin(
                *(ranking.tolist() for ranking in rankings)
            )[:max_terms]
        return terms_by_label

    def find_top_words(self, max_words: int) -> dict[int, list[int]]:
        """Return for each label id up to `max_words` word ids with the highest significant z."""
        term_ids, label_ids, _, z_scores = self._find_significant_cells()
        order = np.argsort(-z_scores, kind="stable")
        order = order[term_ids[order] < self.term_index.word_count]
        term_ids, label_ids = term_ids[order], label_ids[order]
        return {
            label_id: term_ids[label_ids == label_id][:max_words].tolist()
            for label_id in set(label_ids.tolist())
        }

    def is_collocation(self, term_ids: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
        """Return True for each bigram that is a fixed phrase within its label.

        Such a bigram occurs in at least 50% of the label's documents that contain its more
        predictive word.
        """
        predictive_word_ids = self._select_more_predictive_words(term_ids, label_ids)
        return 2 * self.counts[term_ids, label_ids] >= self.counts[predictive_word_ids, label_ids]

    def _find_significant_cells(self) -> list[np.ndarray]:
        """Return the term ids, label ids, counts and z-scores of significant term-label pairs."""
        _, _, counts, z_scores = cells = self._compute_cell_statistics()
        return [column[(z_scores >= MIN_Z_SCORE) & (counts >= MIN_SUPPORT)] for column in cells]

    def _compute_cell_statistics(self) -> tuple[np.ndarray, ...]:
        """Return the term ids, label ids, counts and z-scores of all nonzero term-label pairs."""
        cells = self.counts.tocoo()
        document_counts = self.counts.sum(axis=1)[cells.row]
        z_scores = compute_z_scores(cells.data, document_counts, self.priors[cells.col])
        return cells.row, cells.col, cells.data, z_scores

    def _is_informative_bigram(self, term_ids: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
        """Return True for each bigram that is a collocation or predicts better than its words.

        Bigrams that contain punctuation are never informative.
        """
        document_counts = self.counts.sum(axis=1)
        predictive_word_ids = self._select_more_predictive_words(term_ids, label_ids)
        word_label_fractions = (
            self.counts[predictive_word_ids, label_ids] / document_counts[predictive_word_ids]
        )
        z_scores = compute_z_scores(
            self.counts[term_ids, label_ids], document_counts[term_ids], word_label_fractions
        )
        is_punctuation_word = np.array(
            list(map(is_punctuation, self.term_index.vocabulary.to_pylist()))
        )
        is_informative = (z_scores >= _MIN_BIGRAM_Z_SCORE) | self.is_collocation(
            term_ids, label_ids
        )
        has_punctuation = is_punctuation_word[self.term_index.split_into_word_pairs(term_ids)]
        return is_informative & ~has_punctuation.any(axis=1)

    def _select_more_predictive_words(
        self, term_ids: np.ndarray, label_ids: np.ndarray
    ) -> np.ndarray:
        """Return for each term the id of its word with the higher p(label | word)."""
        word_id_pairs = self.term_index.split_into_word_pairs(term_ids)
        document_counts = self.counts.sum(axis=1)
        label_fractions = [
            self.counts[word_ids, label_ids] / document_counts[word_ids].clip(min=1)
            for word_ids in word_id_pairs.T
        ]
        return word_id_pairs[np.arange(len(term_ids)), np.argmax(label_fractions, axis=0)]


def merge_round_robin(*lists: list) -> list:
    """Interleave `lists` by taking one item from each in turn, and drop duplicates."""
    items = (
        item for round_items in zip_longest(*lists) for item in round_items if item is not None
    )
    return list(dict.fromkeys(items))
