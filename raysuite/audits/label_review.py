"""Rank rows for review by the likelihood that the label, or else the prediction, is wrong."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.special import expit

from raysuite.audits.sampling import (
    MAX_SAMPLE_CHARACTERS,
    MAX_SAMPLE_DOCUMENTS,
    TokenizedRows,
    list_row_keys,
)
from raysuite.config.report_limits import is_explainable
from raysuite.data.occurrences import WordOccurrences
from raysuite.data.readers.columns import KEEP_PREFIX
from raysuite.data.tokenization import WordTokenizer
from raysuite.explanations import label_errors
from raysuite.explanations.associations import UNKNOWN_LABEL_ID
from raysuite.inference.predictions import PredictionStore, encode_labels, get_probability_matrix
from raysuite.scoring.assessment import count_tokens

_SORT_KEYS = [("doubt", "descending"), ("corpus", "ascending"), ("row", "ascending")]
_COPIED_COLUMNS = (
    *("corpus", "id", "doubt", "label"),
    *("suggestion", "prediction", "confidence", "naive_bayes"),
)
_MAX_UNKNOWN_FRACTION = 0.25
# The shortlist precedes the estimate of the label noise, so it must suit any prior offset.
_SHORTLIST_OFFSET_WEIGHT = 0.5
# The scores need about ten (rows, labels) arrays at once, so they are computed in chunks of rows.
_MAX_CHUNK_CELLS = 500_000


class ReviewQueue:
    """Builds the review queue with `select_shortlist` and then `rank_rows`.

    Between the two calls, the caller loads the texts of the shortlisted rows.
    """

    def __init__(
        self,
        labels: list[str],
        sample_rows: pa.Table,
        trained_fraction: float,
        assessment: Mapping[str, Any],
    ) -> None:
        """Estimate the class priors from `sample_rows`, a random sample of the first corpus.

        `trained_fraction` is the fraction of that corpus that was in the training data.
        """
        self._trained_fraction = trained_fraction
        self._labels = labels
        self._assessment = assessment
        self._probability_columns = [f"probability_{label}" for label in labels]
        sample_probabilities = get_probability_matrix(sample_rows, self._labels)
        self._sample_gold_ids = encode_labels(sample_rows["gold"], self._labels)
        self._prior_offsets = label_errors.compute_prior_offsets(sample_probabilities)
        self._confidence_thresholds = label_errors.compute_confidence_thresholds(
            sample_probabilities, self._sample_gold_ids
        )
        self._excluded_counts = Counter[str]()

    def select_shortlist(self, prediction_store: PredictionStore, max_text_length: int) -> pa.Table:
        """Return the eligible rows with the highest label error scores from the model alone.

        The result fits the sample's row and character limits. `max_text_length` is the estimated
        number of characters that the model reads of one text.
        """
        columns = ["row", "gold", "truncated", "characters", *self._probability_columns]
        rows, top_rows = prediction_store.select_scored_rows(columns=columns), list[pa.Table]()
        for candidates, excluded_counts in rows.map(self._select_candidates):
            self._excluded_counts.update(excluded_counts)
            top_rows = [_select_top_rows(pa.concat_tables([*top_rows, candidates]))]
        lengths = top_rows[0]["characters"].to_numpy().clip(max=max_text_length)
        is_within_budget = np.cumsum(lengths) - lengths < MAX_SAMPLE_CHARACTERS
        return prediction_store.take_rows(list_row_keys(top_rows[0].filter(is_within_budget)))

    def _select_candidates(self, rows: pa.Table) -> tuple[pa.Table, Counter[str]]:
        """Return the keys of one partition's best rows, and the excluded row counts by reason."""
        scores = np.empty(len(rows))
        for chunk, probabilities in self._iter_probability_chunks(rows):
            log_probabilities = label_errors.compute_log_probabilities(probabilities)
            scores[chunk] = self._compute_error_scores(
                rows[chunk], log_probabilities, _SHORTLIST_OFFSET_WEIGHT
            )
        rows = self._drop_probabilities(rows).append_column("doubt", pa.array(scores))
        excluded_counts = Counter[str]()
        for reason, condition in self._build_exclusion_conditions().items():
            remaining_rows = rows.filter(~condition)
            excluded_counts[reason], rows = len(rows) - len(remaining_rows), remaining_rows
        keys = rows.select(["corpus", "row", "characters", "doubt"])
        return _select_top_rows(keys), excluded_counts

    def rank_rows(
        self,
        shortlist: TokenizedRows,
        sample: TokenizedRows,
        sample_label_ids: np.ndarray,
        tokenizer: WordTokenizer,
    ) -> pa.Table:
        """Sort `shortlist` by a label error score that combines the model and Naive Bayes.

        Naive Bayes is fitted on `sample` and `sample_label_ids`. The result has the added columns
        `doubt`, `suggestion` and `naive_bayes`, and omits the probabilities and the labelled rows
        with many unknown tokens.
        """
        rows, sample_size = shortlist.rows, len(sample_label_ids)
        occurrences = WordOccurrences.from_words([*sample.documents, *shortlist.documents])
        coordinates = (
            occurrences.document_indices[occurrences.is_first],
            occurrences.word_ids[occurrences.is_first],
        )
        shape = len(occurrences.document_starts) - 1, len(occurrences.vocabulary)
        term_matrix = csr_array((np.ones(len(coordinates[0])), coordinates), shape)
        is_in_first_corpus = pc.equal(rows["corpus"], sample.rows["corpus"][0]).to_numpy()
        sample_indices = pc.index_in(rows["row"], sample.rows["row"]).fill_null(-1).to_numpy()
        counted_label_ids = np.where(
            is_in_first_corpus & (sample_indices >= 0),
            sample_label_ids[sample_indices],
            UNKNOWN_LABEL_ID,
        )

        naive_bayes = label_errors.LeaveOneOutNaiveBayes(
            term_matrix[:sample_size], sample_label_ids, len(self._labels)
        )
        offset_weight = self._estimate_offset_weight(
            naive_bayes, sample.rows, term_matrix[:sample_size], sample_label_ids
        )
        scores, shortlist_matrix = np.empty(len(rows)), term_matrix[sample_size:]
        best_label_ids, naive_bayes_label_ids = np.empty((2, len(rows)), np.int64)
        for chunk, probabilities in self._iter_probability_chunks(rows):
            evidence = naive_bayes.compute_evidence(
                shortlist_matrix[chunk], counted_label_ids[chunk]
            )
            joint = label_errors.combine_evidence(probabilities, evidence)
            scores[chunk] = self._compute_error_scores(rows[chunk], joint, offset_weight)
            best_label_ids[chunk] = joint.argmax(axis=1)
            naive_bayes_label_ids[chunk] = (evidence + naive_bayes.log_priors).argmax(axis=1)
        rows, label_names = self._drop_probabilities(rows), pa.array(self._labels)
        columns = {
            "doubt": expit(scores),
            "suggestion": label_names.take(
                np.where(scores > 0, best_label_ids, self._get_label_ids(rows))
            ),
            "naive_bayes": label_names.take(naive_bayes_label_ids),
        }
        for name, column in columns.items():
            rows = rows.append_column(name, pa.array(column))

        token_counts = count_tokens(
            [document.tokens for document in shortlist.documents], tokenizer
        )
        has_many_unknown_tokens = (
            token_counts["unknown_token_count"]
            > _MAX_UNKNOWN_FRACTION * token_counts["token_count"]
        )
        has_many_unknown_tokens &= rows["gold"].is_valid().to_numpy()
        self._excluded_counts["unknown_tokens"] += int(has_many_unknown_tokens.sum())
        return rows.filter(~has_many_unknown_tokens).sort_by(_SORT_KEYS)

    def summarize(self, queue: pa.Table) -> dict[str, Any]:
        """Return the `review` entry of summary.json for the result of `rank_rows`."""
        gold_ids, predicted_ids, *other_predicted_ids = (
            encode_labels(queue[name], self._labels)
            for name in ("gold", "prediction", "suggestion", "naive_bayes")
        )
        is_disputed = (
            (gold_ids != UNKNOWN_LABEL_ID)
            & (gold_ids != predicted_ids)
            & np.all(np.array(other_predicted_ids) == predicted_ids, axis=0)
            & (queue["confidence"].to_numpy() >= self._confidence_thresholds[predicted_ids])
        )
        return {
            "rows": len(queue),
            "disputed": int(is_disputed.sum()),
            "excluded": dict(+self._excluded_counts),
        }

    def _estimate_offset_weight(
        self,
        naive_bayes: label_errors.LeaveOneOutNaiveBayes,
        sample_rows: pa.Table,
        term_matrix: csr_array,
        label_ids: np.ndarray,
    ) -> float:
        """Return the weight of the prior offsets, from the combined evidence on the sample."""
        joint = np.empty((len(sample_rows), len(self._labels)))
        for chunk, probabilities in self._iter_probability_chunks(sample_rows):
            evidence = naive_bayes.compute_evidence(term_matrix[chunk], label_ids[chunk])
            joint[chunk] = label_errors.combine_evidence(probabilities, evidence)
        return label_errors.estimate_offset_weight(
            joint, self._sample_gold_ids, self._trained_fraction
        )

    def _iter_probability_chunks(self, rows: pa.Table) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield consecutive slices of `rows`, each with its (rows, labels) probabilities."""
        chunk_row_count = max(_MAX_CHUNK_CELLS // len(self._labels), 1)
        for start in range(0, len(rows), chunk_row_count):
            chunk = slice(start, min(start + chunk_row_count, len(rows)))
            yield chunk, get_probability_matrix(rows[chunk], self._labels)

    def _drop_probabilities(self, rows: pa.Table) -> pa.Table:
        """Return `rows` without the probability columns, which each filter or sort would copy."""
        dropped_names = set(self._probability_columns)
        return rows.select([name for name in rows.column_names if name not in dropped_names])

    def _build_exclusion_conditions(self) -> dict[str, pc.Expression]:
        """Return, by reason, where the model's disagreement is no evidence against the label."""
        assessment = self._assessment
        failed_corpora, never_predicted_labels = (
            pa.array(assessment[key], pa.string())
            for key in ("failed_corpora", "never_predicted_labels")
        )
        return {
            "not_above_baseline": pc.field("corpus").isin(failed_corpora)
            | pc.scalar(not is_explainable(assessment)),
            "label_never_predicted": pc.field("gold").isin(never_predicted_labels),
            "truncated_text": pc.field("truncated") & pc.field("gold").is_valid(),
        }

    def _get_label_ids(self, rows: pa.Table) -> np.ndarray:
        """Return each row's gold label id, or its predicted label id if it is unlabelled."""
        return encode_labels(pc.coalesce(rows["gold"], rows["prediction"]), self._labels)

    def _compute_error_scores(
        self, rows: pa.Table, log_probabilities: np.ndarray, offset_weight: float
    ) -> np.ndarray:
        """Return the log odds against each row's label, or its prediction if it has none."""
        label_ids = self._get_label_ids(rows)
        offsets = self._prior_offsets[label_ids] * rows["gold"].is_valid().to_numpy()
        return (
            label_errors.compute_error_log_odds(log_probabilities, label_ids)
            + offset_weight * offsets
        )


def _select_top_rows(rows: pa.Table) -> pa.Table:
    """Return the `MAX_SAMPLE_DOCUMENTS` rows with the highest `doubt`, in that order."""
    return rows.take(pc.sort_indices(rows, _SORT_KEYS)[:MAX_SAMPLE_DOCUMENTS])


def select_review_columns(queue: pa.Table) -> pa.Table:
    """Return the ranked `queue` with the columns of review.parquet.

    A `data.keep` column loses its prefix unless its name would collide with another column.
    """
    columns = {"rank": pa.array(np.arange(1, len(queue) + 1))}
    columns |= {name: queue[name] for name in _COPIED_COLUMNS}
    if queue["term"].null_count < len(queue):
        columns["aspect"] = queue["term"]
    columns["text"] = queue["text"]
    for name in queue.column_names:
        if name.startswith(KEEP_PREFIX):
            unprefixed_name = name.removeprefix(KEEP_PREFIX)
            columns[name if unprefixed_name in columns else unprefixed_name] = queue[name]
    return pa.table(columns)
