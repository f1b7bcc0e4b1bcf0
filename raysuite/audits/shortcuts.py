"""Build shortcuts.parquet: each candidate word's label correlation and effect on the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.audits.sampling import CorpusSample
from raysuite.explanations.associations import (
    INDEPENDENT_COUNT_COLUMN,
    MIN_SUPPORT,
    MIN_Z_SCORE,
    UNKNOWN_LABEL_ID,
    IndependentCounts,
    LabelAssociations,
    compute_label_correlations,
    merge_round_robin,
)
from raysuite.explanations.effects import SIGN_BY_TEST
from raysuite.explanations.interventions import (
    InterventionRunner,
    ProbabilityFunction,
    ShortcutCandidate,
)
from raysuite.explanations.keywords import rank_within_groups
from raysuite.explanations.shortcuts import (
    compute_candidate_budget,
    compute_intervention_budget,
    gather_shortcut_evidence,
)
from raysuite.inference.aggregation import AuditAggregator
from raysuite.inference.evaluation import ScoredCorpora
from raysuite.inference.observations import group_scored_rows
from raysuite.inference.predictions import encode_labels
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import PartitionedTable
from raysuite.storage.tables import read_parquet_table

_MAX_KEYWORD_RANK = 200
# This many top keywords and highest-z words of each label are tested regardless of screening.
_REQUIRED_KEYWORD_COUNT = 5
_REQUIRED_TOP_Z_WORD_COUNT = 3
_IS_SIGNIFICANT = (pc.field("z") >= MIN_Z_SCORE) & (pc.field("support") >= MIN_SUPPORT)
_EXAMPLES_PER_WORD = 3
_PAIR_KEYS = ["label", "word"]
_PAIR_SCHEMA = pa.schema(dict.fromkeys(_PAIR_KEYS, pa.string()))
_METRIC_SUFFIXES = ("", "_low", "_high", "_flips", "_control_flips")
_EVIDENCE_SCHEMA = pa.schema(
    {"relied_on": pa.bool_(), "reliance": pa.float64()}
    | {
        intervention + suffix: pa.int64() if suffix == "_trials" else pa.float64()
        for intervention in SIGN_BY_TEST
        for suffix in (*_METRIC_SUFFIXES, "_trials")
    }
    | dict.fromkeys(("substitutes", "examples", "wrong_way_examples"), pa.list_(pa.string()))
)


@dataclass(frozen=True)
class ShortcutAnalysis:
    """Screens and tests shortcut candidates in the first corpus, using its `sample`."""

    scored: ScoredCorpora
    sample: CorpusSample
    keywords: PartitionedTable  # unranked, for lookups by word
    keywords_path: Location  # ranked, for lookups by rank

    @property
    def aggregator(self) -> AuditAggregator:
        return self.scored.aggregator

    @property
    def corpus_name(self) -> str:
        return self.scored.corpora[0].name

    def find_shortcuts(
        self,
        explained_labels: list[str],
        requested_words: Sequence[str],
        max_tokens: int,
        predict_probabilities: ProbabilityFunction,
    ) -> tuple[pa.Table, dict[str, Any]]:
        """Test candidate words by editing documents, and return the table and its summary.

        Only the candidates of `explained_labels` and the `requested_words` are tested. `max_tokens`
        is the model's input limit.
        """
        sample, terms, labels = self.sample, self.sample.terms, self.aggregator.labels
        in_corpus = pc.field("corpus") == self.corpus_name
        top_keywords = read_parquet_table(
            self.keywords_path, in_corpus & (pc.field("rank") <= _MAX_KEYWORD_RANK)
        )
        correlated_keywords = self._compute_corpus_correlations(
            top_keywords.select(_PAIR_KEYS)
        ).filter(_IS_SIGNIFICANT)
        term_ids = pc.index_in(correlated_keywords["word"], terms.vocabulary)
        keyword_ids_by_label = {
            labels.index(label): term_ids.filter(pc.equal(correlated_keywords["label"], label))
            .drop_null()
            .to_pylist()
            for label in explained_labels
        }
        requested_term_ids = {word: terms.find_term_id(word) for word in requested_words}
        row_count = pc.sum(self._get_document_sums()["documents"]).as_py()
        edit_budget = self.aggregator.settings.edits
        associations = LabelAssociations.from_counts(terms, self._independent_counts)
        required_candidates = self._select_required_candidates(
            top_keywords, associations, list(keyword_ids_by_label)
        )
        runner = InterventionRunner(
            terms,
            sample.predicted_ids,
            self._mark_editable_rows(),
            associations.mark_correlated_terms(),
            max_tokens,
            predict_probabilities,
        )
        words_per_document = len(terms.occurrences.word_ids) / len(sample.rows)
        candidate_budget = (
            compute_candidate_budget(row_count, words_per_document) if edit_budget is None else None
        )
        evidence = gather_shortcut_evidence(
            associations,
            runner,
            keyword_ids_by_label,
            [term_id for term_id in requested_term_ids.values() if term_id is not None],
            compute_intervention_budget(row_count) if edit_budget is None else edit_budget,
            words_per_document,
            required_candidates,
            is_budget_strict=edit_budget is not None,
            candidate_budget=candidate_budget,
        )
        table = self._build_shortcut_table(
            correlated_keywords.select(_PAIR_KEYS),
            evidence.metrics,
            requested_words,
            required_candidates,
        )
        relied_words = set(table.filter(pc.field("relied_on"))["word"].to_pylist())
        return table, {
            "corpus": self.corpus_name,
            "by": "label" if sample.label_column == "gold" else "prediction",
            "sampled": len(sample.rows),
            "edits": evidence.intervention_count,
            "tested": len(table) - table["relied_on"].null_count,
            "relied_on": pc.sum(table["relied_on"]).as_py() or 0,
            "asked": list(requested_words),
            "asked_relied_on": [word for word in requested_words if word in relied_words],
            "absent": [word for word, term_id in requested_term_ids.items() if term_id is None],
        }

    @cached_property
    def _group_ids(self) -> np.ndarray:
        """The near-duplicate group of each sampled row."""
        rows, label_column = self.sample.rows, self.sample.label_column
        return group_scored_rows(rows, "gold" if label_column == "gold" else "prediction")

    @cached_property
    def _independent_counts(self) -> IndependentCounts:
        """The sample's document counts with duplicates and near-duplicates discounted."""
        sample, hashes = self.sample, self.sample.rows["hash"].to_numpy()
        _, text_indices, sampled_copy_counts = np.unique(
            hashes, return_inverse=True, return_counts=True
        )
        sampled_fractions = sampled_copy_counts[
            text_indices
        ] / self.scored.prediction_store.count_copies(self.corpus_name, hashes)
        label_count = len(self.aggregator.labels)
        return IndependentCounts(
            sample.terms, sample.label_ids, label_count, self._group_ids, sampled_fractions
        )

    def _mark_editable_rows(self) -> np.ndarray:
        """Return a mask of the sampled rows that interventions may use.

        It selects one row per near-duplicate group and predicted label, unless that row is too
        long.
        """
        keys = self._group_ids * len(self.aggregator.labels) + self.sample.predicted_ids
        is_first = np.zeros(len(keys), bool)
        is_first[np.unique(keys, return_index=True)[1]] = True
        return is_first & self.sample.is_distinct & self.sample.is_editable

    def _select_required_candidates(
        self, keywords: pa.Table, associations: LabelAssociations, label_ids: list[int]
    ) -> list[ShortcutCandidate]:
        """Return the top keywords and the highest-z words of `label_ids`, in round-robin order."""
        keywords = keywords.filter(pc.field("rank") <= _REQUIRED_KEYWORD_COUNT)
        keyword_label_ids, keyword_term_ids = self._find_indices(
            keywords["label"], keywords["word"]
        )
        top_words, candidates_by_label = associations.find_top_words(_REQUIRED_TOP_Z_WORD_COUNT), []
        for label_id in label_ids:
            term_ids = keyword_term_ids[
                (keyword_label_ids == label_id) & (keyword_term_ids != UNKNOWN_LABEL_ID)
            ].tolist()
            candidates_by_label.append(
                [
                    ShortcutCandidate(label_id, term_id)
                    for term_id in merge_round_robin(term_ids, top_words.get(label_id, []))
                ]
            )
        return merge_round_robin(*candidates_by_label)

    def _find_indices(
        self, labels: pa.ChunkedArray, words: pa.ChunkedArray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the label ids, and the term ids in the sample with UNKNOWN_LABEL_ID if absent."""
        term_ids = (
            pc.index_in(words, self.sample.terms.vocabulary).fill_null(UNKNOWN_LABEL_ID).to_numpy()
        )
        return encode_labels(labels, self.aggregator.labels), term_ids

    def _build_shortcut_table(
        self,
        keywords: pa.Table,
        metrics_by_candidate: dict[ShortcutCandidate, dict[str, Any]],
        requested_words: Sequence[str],
        required_candidates: Sequence[ShortcutCandidate],
    ) -> pa.Table:
        """Join correlations, intervention metrics and examples, and rank the rows by label.

        Only significant, requested and required (label, word) pairs are kept.
        """
        terms, labels = self.sample.terms, self.aggregator.labels
        candidate_by_pair = {
            (labels[candidate.label_id], terms.get_term_text(candidate.term_id)): candidate
            for candidate in metrics_by_candidate
        }
        phrase_term_ids = {
            key: candidate.term_id
            for key, candidate in candidate_by_pair.items()
            if candidate.term_id >= terms.word_count
        }
        keyword_pairs = [(row["label"], row["word"]) for row in keywords.to_pylist()]
        word_pairs = [
            key
            for key in dict.fromkeys([*keyword_pairs, *candidate_by_pair])
            if key not in phrase_term_ids
        ]
        table = pa.concat_tables(
            [
                self._compute_corpus_correlations(_build_pair_table(word_pairs)),
                self._compute_phrase_correlations(phrase_term_ids),
            ]
        )
        rows = []
        for label, word in [*word_pairs, *phrase_term_ids]:
            if (label, word) in candidate_by_pair:
                candidate = candidate_by_pair[label, word]
                term_id: int | None = candidate.term_id
                candidate_metrics = metrics_by_candidate[candidate]
            else:
                term_id, candidate_metrics = terms.find_term_id(word), {}
            rows.append(candidate_metrics | self._select_example_ids(labels.index(label), term_id))
        evidence_table = pa.Table.from_pylist(rows, _EVIDENCE_SCHEMA)
        for name in _EVIDENCE_SCHEMA.names:
            table = table.append_column(name, evidence_table[name])
        is_required = [
            candidate_by_pair.get(key) in required_candidates
            for key in (*word_pairs, *phrase_term_ids)
        ]
        table = table.append_column("required", pa.array(is_required, pa.bool_()))
        table = table.filter(
            _IS_SIGNIFICANT | _build_word_filter(requested_words) | pc.field("required")
        )

        is_listed = (pc.field("corpus") == self.corpus_name) & _build_word_filter(
            table["word"].to_pylist()
        )
        scores = self.keywords.select_rows(is_listed).to_pylist()
        score_by_pair = {(row["label"], row["word"]): row["score"] for row in scores}
        keyword_scores = [
            score_by_pair.get(tuple(row.values())) for row in table.select(_PAIR_KEYS).to_pylist()
        ]
        table = table.add_column(2, "score", pa.array(keyword_scores, pa.float64()))
        table = table.add_column(0, "corpus", pa.repeat(self.corpus_name, len(table)))
        # A keyword that few documents contain must not rank first, however large its effect.
        is_requested = pc.is_in(table["word"], pa.array(requested_words, pa.string()))
        is_supported = pc.or_(pc.greater_equal(table["support"], MIN_SUPPORT), is_requested)
        table = table.drop_columns("required").append_column("supported", is_supported)
        return rank_within_groups(table, ["label"], "supported", "relied_on", "reliance", "z")

    def _get_document_sums(self) -> pa.Table:
        """Return the corpus's document counts by predicted and gold label."""
        return self.aggregator.document_sums.compute_total().filter(
            pc.field("corpus") == self.corpus_name
        )

    def _compute_corpus_correlations(self, word_pairs: pa.Table) -> pa.Table:
        """Return label correlations of the (label, word) `word_pairs` over the whole corpus."""
        row_filter = (pc.field("corpus") == self.corpus_name) & _build_word_filter(
            word_pairs["word"].to_pylist()
        )
        row_filter &= pc.field("unit") == self.aggregator.settings.unit
        word_sums = self.scored.word_sums.select_rows(row_filter)
        term_ids = self._find_indices(word_sums["label"], word_sums["word"])[1]
        return self._compute_deduplicated_correlations(
            word_pairs, word_sums, term_ids, self._get_document_sums(), is_corpus_level=True
        )

    def _compute_phrase_correlations(self, phrase_term_ids: dict[tuple[str, str], int]) -> pa.Table:
        """Return label correlations of the (label, phrase) keys, counted in the sample only.

        Counting every phrase of a whole corpus would take longer than scoring it on a GPU.
        """
        rows = self.sample.rows
        document_sums = pa.table(
            {
                "label": rows["prediction"],
                "gold": rows["gold"],
                "documents": np.ones(len(rows), int),
            }
        )
        document_ids_by_phrase = {
            phrase: self.sample.terms.get_document_ids(term_id)
            for (_, phrase), term_id in phrase_term_ids.items()
        }
        phrase_column = pa.array(
            [
                phrase
                for phrase, document_ids in document_ids_by_phrase.items()
                for _ in document_ids
            ],
            pa.string(),
        )
        phrase_sums = document_sums.take(
            np.concatenate([np.empty(0, int), *document_ids_by_phrase.values()])
        )
        phrase_sums = phrase_sums.append_column("word", phrase_column)
        term_id_by_phrase = {phrase: term_id for (_, phrase), term_id in phrase_term_ids.items()}
        row_term_ids = np.array(
            [term_id_by_phrase[phrase] for phrase in phrase_column.to_pylist()], np.int64
        )
        return self._compute_deduplicated_correlations(
            _build_pair_table(list(phrase_term_ids)),
            phrase_sums,
            row_term_ids,
            document_sums,
            is_corpus_level=False,
        )

    def _compute_deduplicated_correlations(
        self,
        candidates: pa.Table,
        word_sums: pa.Table,
        term_ids: np.ndarray,
        document_sums: pa.Table,
        is_corpus_level: bool,
    ) -> pa.Table:
        """Return the label correlations of `candidates` with duplicate texts discounted.

        `term_ids` has one entry per row of `word_sums`. `is_corpus_level` is True if the sums cover
        the whole corpus, and False if they cover only the sample.
        """
        label_column, counts = self.sample.label_column, self._independent_counts
        # `compute_label_correlations` ignores unlabelled rows, so their ratio does not matter.
        word_label_ids, document_label_ids = (
            encode_labels(sums[label_column], self.aggregator.labels).clip(min=0)
            for sums in (word_sums, document_sums)
        )
        word_ratios = counts.estimate_term_ratios(term_ids, word_label_ids, is_corpus_level)
        document_ratios = counts.estimate_label_ratios(is_corpus_level)[document_label_ids]
        word_sums, document_sums = (
            sums.append_column(
                INDEPENDENT_COUNT_COLUMN, pa.array(sums["documents"].to_numpy() * ratios)
            )
            for sums, ratios in ((word_sums, word_ratios), (document_sums, document_ratios))
        )
        return compute_label_correlations(candidates, word_sums, document_sums, label_column)

    def _select_example_ids(self, label_id: int, term_id: int | None) -> dict[str, list[str]]:
        """Return ids of a few rows that contain the term, with the label and with another label.

        Both lists are empty if `term_id` is None, which means that the sample lacks the term.
        """
        sample = self.sample
        document_ids = (
            np.empty(0, int) if term_id is None else sample.find_distinct_documents(term_id)
        )
        document_ids_by_column = {
            "examples": document_ids[sample.label_ids[document_ids] == label_id],
            "wrong_way_examples": document_ids[
                ~np.isin(sample.gold_ids[document_ids], [label_id, UNKNOWN_LABEL_ID])
            ],
        }
        row_ids = sample.rows["id"]
        return {
            column: [
                str(row_ids[row_index].as_py()) for row_index in row_indices[:_EXAMPLES_PER_WORD]
            ]
            for column, row_indices in document_ids_by_column.items()
        }


def _build_word_filter(words: Sequence[str]) -> pc.Expression:
    """Return an Arrow filter for the rows whose `word` column is in `words`."""
    # The explicit type is required if `words` is empty.
    return pc.field("word").isin(pa.array(words, pa.string()))


def _build_pair_table(pairs: list[tuple[str, str]]) -> pa.Table:
    """Convert (label, word) tuples to a table with those two columns."""
    return pa.Table.from_pylist(
        [dict(zip(_PAIR_KEYS, pair, strict=True)) for pair in pairs], _PAIR_SCHEMA
    )
