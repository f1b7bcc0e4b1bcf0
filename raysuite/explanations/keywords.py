"""Corpus-level keywords and concepts (Eq. 4 to 8), and the consistency classifier (Eq. 10)."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raysuite.config.schema import AuditSettings
from raysuite.data.duplicates import SIGNATURE_COLUMN
from raysuite.explanations.aggregation import list_concept_columns, sum_by_keys
from raysuite.models.saved_model import TrainingStatistics

_HASH_CHUNK_SIZE = 65_536

# The paper's γ = 1000 is for 40,000 training documents.
_DOCUMENTS_PER_GAMMA = 40
WORDS_PER_CONCEPT = 100
CONCEPT_KEYS = ["corpus", "label", "concept"]
_SAVED_SUM_COLUMNS = ["count", "weight", "heaviest_weight"]

CONCEPTS_SCHEMA = pa.schema(
    {
        "corpus": pa.string(),
        "label": pa.string(),
        "concept": pa.int64(),
        "concept_weight": pa.float64(),
        "concept_share": pa.float64(),
        "word": pa.string(),
        "score": pa.float64(),
        "rank": pa.int64(),
    }
)

NO_PREDICTION = -1


class WordIndex:
    """Maps words to integer ids in 8 bytes per word, where a dictionary takes over 100.

    The ids derive from Python's 64-bit string hashes, so they are valid only in this process.
    """

    def __init__(self, words: pa.ChunkedArray) -> None:
        self._hashes = np.unique(_hash_words(words))

    def __len__(self) -> int:
        return len(self._hashes)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WordIndex is valid only in the process that built it.")

    def find_word_ids(self, words: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the id of each word, or `len(self)` for an unknown word."""
        word_ids = np.searchsorted(self._hashes, hashes := _hash_words(words))
        is_in_vocabulary = (
            self._hashes.take(word_ids, mode="clip") == hashes if len(self) else False
        )
        return np.where(is_in_vocabulary, word_ids, len(self))


def _hash_words(words: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return Python's hash of each word as int64, converting in chunks to bound memory."""
    chunks = (
        words[start : start + _HASH_CHUNK_SIZE] for start in range(0, len(words), _HASH_CHUNK_SIZE)
    )
    hashes = (hash(word) for chunk in chunks for word in chunk.to_pylist())
    return np.fromiter(hashes, np.int64, len(words))


class KeywordScorer:
    """Scores a word as its summed attribution divided by its training count plus `gamma`."""

    def __init__(
        self,
        training_statistics: TrainingStatistics,
        settings: AuditSettings,
        document_count: int | None = None,
    ) -> None:
        """Pass `document_count` if `training_statistics` has no text hashes to count."""
        self.training_statistics = training_statistics
        self._document_count = document_count or training_statistics.document_count
        self.unit = settings.unit
        self.gamma = resolve_gamma(settings, self._document_count)
        self._weight_column = "weight" if settings.sum_over == "all" else "heaviest_weight"
        count_table = self._filter_by_unit(
            training_statistics.words.select(["unit", "word", "count"])
        )
        self._word_index = WordIndex(count_table["word"])
        word_ids = self._word_index.find_word_ids(count_table["word"])
        self._word_counts = np.bincount(
            word_ids, count_table["count"], len(self._word_index) + 1
        ).astype(np.int64)

    def compute_training_scores(self) -> pa.Table:
        """Return the keyword score p(w | l) of each label and word of the training corpus."""
        return self._append_scores(
            self._filter_by_unit(self.training_statistics.words).select(
                ["label", "word", *_SAVED_SUM_COLUMNS]
            )
        )

    def compute_keywords(self, word_sums: pa.Table, corpus_row_counts: dict[str, int]) -> pa.Table:
        """Return the ranked keyword scores (Eq. 4) of each corpus and label.

        `scaled_score` corrects for the corpus size, so it is comparable across corpora.
        """
        keys = ["corpus", "label", "word"]
        table = self._append_scores(
            sum_by_keys(self._filter_by_unit(word_sums), keys, _SAVED_SUM_COLUMNS)
        )
        table = rank_within_groups(
            table.filter(pc.field("score") > 0), ["corpus", "label"], "score"
        )
        corpus_indices = pc.index_in(table["corpus"], pa.array(corpus_row_counts)).to_numpy()
        scale = self._document_count / np.array(list(corpus_row_counts.values()))[corpus_indices]
        table = table.append_column("scaled_score", pc.multiply(table["score"], pa.array(scale)))
        return table.select([*keys, "score", "rank", "scaled_score", "count", "training_count"])

    def compute_concepts(self, word_sums: pa.Table, document_sums: pa.Table) -> pa.Table:
        """Return each concept's weight and top words (Eq. 6 to 8) for each corpus and label."""
        column_names, keys = list_concept_columns(word_sums), ["corpus", "label"]
        if not column_names:
            return CONCEPTS_SCHEMA.empty_table()
        word_totals = sum_by_keys(self._filter_by_unit(word_sums), [*keys, "word"], column_names)
        label_totals = sum_by_keys(document_sums, keys, ["documents", *column_names])
        damped_counts = pc.add(self._get_training_counts(word_totals), self.gamma)
        tables = []
        for concept_id, column_name in enumerate(column_names, start=1):
            scores = word_totals.select([*keys, "word"])
            scores = scores.append_column(
                "score", pc.divide(word_totals[column_name], damped_counts)
            )
            top_words = select_top_rows([scores], keys, WORDS_PER_CONCEPT)
            weights = {key: label_totals[key] for key in keys} | {
                "concept": np.full(len(label_totals), concept_id),
                "concept_weight": label_totals[column_name].to_numpy() / self._document_count,
                "concept_share": label_totals[column_name].to_numpy()
                / label_totals["documents"].to_numpy(),
            }
            tables.append(top_words.join(pa.table(weights), keys).select(CONCEPTS_SCHEMA.names))
        sort_keys = [(key, "ascending") for key in (*CONCEPT_KEYS, "rank")]
        return pa.concat_tables(tables).sort_by(sort_keys)

    def _filter_by_unit(self, table: pa.Table) -> pa.Table:
        """Return the rows whose `unit` is `self.unit`.

        Batches that match entirely are not copied, because a vocabulary can be large.
        """
        masked_batches = [
            (batch, pc.equal(batch["unit"], self.unit)) for batch in table.to_batches()
        ]
        batches = [
            batch if pc.all(mask).as_py() else batch.filter(mask) for batch, mask in masked_batches
        ]
        return pa.Table.from_batches(batches, table.schema)

    def _get_training_counts(self, table: pa.Table) -> pa.Array:
        """Return the training count of each word in `table`, which is 0 for an unseen word."""
        return pa.array(self._word_counts[self._word_index.find_word_ids(table["word"])])

    def _append_scores(self, table: pa.Table) -> pa.Table:
        """Return `table` with the columns `training_count` and `score` appended."""
        counts = self._get_training_counts(table)
        scores = pc.divide(table[self._weight_column], pc.add(counts, self.gamma))
        return table.append_column("training_count", counts).append_column("score", scores)


def score_training_words(
    word_sums: pa.Table, document_count: int, settings: AuditSettings
) -> pa.Table:
    """Return the sums and the score that a model saves for each unit, label and training word.

    The sums let a later audit use another `audit.gamma`. `word_sums` must have all rows of each of
    its words, and the training corpus has `document_count` documents.
    """
    keys, tables = ["unit", "label", "word"], []
    unscored = TrainingStatistics(sum_by_keys(word_sums, keys, _SAVED_SUM_COLUMNS), np.empty(0))
    for unit in ("word", "piece"):
        unit_settings = settings.model_copy(update={"unit": unit})
        scores = KeywordScorer(unscored, unit_settings, document_count).compute_training_scores()
        tables.append(scores.append_column("unit", pa.repeat(unit, len(scores))))
    return pa.concat_tables(tables).select([*keys, *_SAVED_SUM_COLUMNS, "score"])


def build_training_statistics(scored_words: pa.Table, texts: pa.Table) -> TrainingStatistics:
    """Combine results of `score_training_words` with each training text's hash and signature."""
    sort_keys = [("unit", "descending"), *build_ranking_sort_keys(["label"], "score")]
    texts = texts.sort_by("hash")
    return TrainingStatistics(
        scored_words.sort_by(sort_keys), texts["hash"].to_numpy(), None, texts[SIGNATURE_COLUMN]
    )


def resolve_gamma(settings: AuditSettings, document_count: int) -> float:
    """Return `audit.gamma`, or its default for `document_count` training documents."""
    return settings.gamma or document_count / _DOCUMENTS_PER_GAMMA


def resolve_smoothing(smoothing: float | None, label_count: int) -> float:
    """Return the value of `audit.smoothing`, or its default for `label_count` labels."""
    return smoothing or (1.0 if label_count == 2 else 1.2)


def select_top_rows(tables: list[pa.Table], group_keys: list[str], top_k: int) -> pa.Table:
    """Concatenate `tables` and return each group's `top_k` rows by `score`, with a new `rank`."""
    column_names = [name for name in tables[0].column_names if name != "rank"]
    table = pa.concat_tables(source_table.select(column_names) for source_table in tables)
    return rank_within_groups(table, group_keys, "score").filter(pc.field("rank") <= top_k)


def build_ranking_sort_keys(group_keys: list[str], *score_columns: str) -> list[tuple[str, str]]:
    """Return Arrow sort keys: groups ascending, scores descending, then `word` ascending."""
    descending = [(key, "descending") for key in score_columns]
    return [*((key, "ascending") for key in group_keys), *descending, ("word", "ascending")]


def rank_within_groups(table: pa.Table, group_keys: list[str], *score_columns: str) -> pa.Table:
    """Sort each group by descending `score_columns`, and append a `rank` that starts at 1."""
    table = table.sort_by(build_ranking_sort_keys(group_keys, *score_columns))
    row_indices = np.arange(len(table))
    is_group_start = row_indices == 0
    for key in group_keys if len(table) > 1 else []:
        is_group_start[1:] |= pc.not_equal(table[key][1:], table[key][:-1]).to_numpy()
    group_starts = np.maximum.accumulate(np.where(is_group_start, row_indices, 0))
    return table.append_column("rank", pa.array(row_indices - group_starts + 1))


class KeywordNaiveBayes:
    """Predicts a label from a document's top words alone, for the consistency check (Eq. 10)."""

    def __init__(self, scores: pa.Table, labels: list[str], smoothing: float | None) -> None:
        """`scores` has `label`, `word` and `score`, which is p(w | l) on the training corpus."""
        self.smoothing = resolve_smoothing(smoothing, len(labels))
        self._word_index = WordIndex(scores["word"])
        # log(p + λ) − log λ. The offset is equal for all labels, and makes unseen words zero.
        evidence = np.log1p(scores["score"].to_numpy() / self.smoothing)
        label_ids = pc.index_in(scores["label"], pa.array(labels)).to_numpy()
        shape = (len(self._word_index) + 1, len(labels))  # The last row is for unknown words.
        self._evidence = csr_array(
            (evidence, (self._word_index.find_word_ids(scores["word"]), label_ids)), shape=shape
        )

    def predict_label_ids(self, documents: Sequence[Sequence[str]]) -> np.ndarray:
        """Return the label id for each word list, or `NO_PREDICTION` if the best labels tie."""
        word_ids = self._word_index.find_word_ids(
            pa.array([word for words in documents for word in words])
        )
        document_starts = np.cumsum([0, *map(len, documents)])
        shape = (len(documents), self._evidence.shape[0])
        label_scores = (
            csr_array((np.ones(len(word_ids)), word_ids, document_starts), shape) @ self._evidence
        ).toarray()
        is_tie = (label_scores == label_scores.max(axis=1, keepdims=True)).sum(axis=1) > 1
        return np.where(is_tie, NO_PREDICTION, label_scores.argmax(axis=1))
