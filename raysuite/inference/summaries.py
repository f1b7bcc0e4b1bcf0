"""Builds the corpus summaries, reference statistics and prediction tables of a scoring run."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.corpus import Corpus
from raysuite.data.readers.columns import KEEP_PREFIX
from raysuite.errors import UserError
from raysuite.explanations.aggregation import sum_by_keys
from raysuite.explanations.faithfulness import (
    BASELINE_CHECK_KEY,
    compute_baseline_check,
    compute_metric_means,
)
from raysuite.inference.aggregation import AuditAggregator
from raysuite.scoring.assessment import count_rows_and_tokens
from raysuite.scoring.metrics import (
    compute_classification_metrics,
    compute_fraction,
    compute_majority_baseline,
    run_majority_baseline_test,
)

REFERENCE_CORPUS = "/reference"  # The slash prevents a collision with a corpus named after a file.
_REFERENCE_FRACTION = 0.2
_MAX_REFERENCE_DOCUMENTS = 5000

_AUDIT_ONLY_COLUMNS = ("corpus", "label", "keyword_prediction")


def summarize_corpus(corpus: Corpus, aggregator: AuditAggregator) -> dict[str, Any]:
    """Return the counts and the classification, faithfulness and consistency metrics of `corpus`.

    Metrics that need true labels are None if the corpus has no labels, or labels that the model
    does not know.
    """
    labels, in_corpus = aggregator.labels, pc.field("corpus") == corpus.name
    document_sums = aggregator.document_sums.compute_total().filter(in_corpus)
    consistency_sums = aggregator.consistency_sums.compute_total().filter(in_corpus)
    row_count, unknown_labels = _count_documents(document_sums), corpus.find_unknown_labels(labels)
    has_gold = pc.field("gold").is_valid() & pc.scalar(not unknown_labels)
    labeled_sums = document_sums.filter(has_gold)

    summary: dict[str, Any] = {
        "source": corpus.location,
        "method": aggregator.settings.method,
        "kernels": aggregator.kernels,
        **count_rows_and_tokens(document_sums),
        "skipped": dict(corpus.stats.skip_counts),
        "predicted": _count_predictions(document_sums, labels),
        "labelled_rows": _count_documents(labeled_sums),
        "annotated_rows": corpus.stats.annotated_row_count,
        "unknown_labels": unknown_labels,
        "accuracy": None,
        "macro_f1": None,
        "majority_baseline": None,
        "baseline_test": _run_held_out_baseline_test(corpus.name, aggregator, has_gold),
    }
    if len(labeled_sums):
        confusion = _build_confusion_matrix(labeled_sums, labels)
        summary |= compute_classification_metrics(confusion, labels)
        summary["majority_baseline"] = compute_majority_baseline(confusion, labels)
    if aggregator.metric_sums:
        metric_sums = aggregator.metric_sums.compute_total().filter(in_corpus)
        is_check = pc.field("ranking") == BASELINE_CHECK_KEY
        metrics_by_ranking = compute_metric_means(metric_sums.filter(~is_check))
        summary |= metrics_by_ranking.pop(summary["method"], {})
        if len(flip_sums := metric_sums.filter(~is_check & (pc.field("metric") == "flip_rate"))):
            summary["edited_rows"] = flip_sums["documents"][0].as_py()
        if metrics_by_ranking:
            summary["compared"] = metrics_by_ranking
        if baseline_check := compute_baseline_check(metric_sums.filter(is_check)):
            summary["trust"] = baseline_check | {
                "corpus": corpus.name,
                "method": summary["method"],
                "consistency": compute_consistency(consistency_sums),
                "keywords_method": aggregator.training_statistics.method or summary["method"],
                "instead_of": aggregator.rejected_check,
            }

    is_consistent, is_misclassified = pc.field("consistent"), pc.field("gold") != pc.field("label")
    consistent_sums = consistency_sums.filter(is_consistent & has_gold)
    inconsistent_sums = consistency_sums.filter(~is_consistent & has_gold)
    return summary | {
        "consistency": compute_consistency(consistency_sums),
        "seen_in_training": row_count - _count_documents(consistency_sums),
        "error_when_consistent": compute_fraction(
            _count_documents(consistent_sums, is_misclassified), _count_documents(consistent_sums)
        ),
        "error_when_inconsistent": compute_fraction(
            _count_documents(inconsistent_sums, is_misclassified),
            _count_documents(inconsistent_sums),
        ),
    }


def _run_held_out_baseline_test(
    corpus_name: str, aggregator: AuditAggregator, has_gold: pc.Expression
) -> dict[str, Any] | None:
    """Run the majority-baseline test without the training texts, which can be memorized."""

    def run_test(excluded_signatures: pa.ChunkedArray | None) -> dict[str, Any] | None:
        """Run the majority-baseline test on the labeled rows outside `excluded_signatures`."""
        counts = aggregator.held_out_observations.count_label_pairs(
            corpus_name, excluded_signatures
        ).filter(has_gold)
        return run_majority_baseline_test(_build_confusion_matrix(counts, aggregator.labels))

    held_out_result = run_test(aggregator.training_statistics.signatures)
    if held_out_result and held_out_result["above_baseline"] is not None:
        return held_out_result
    # In templated data, almost every row resembles a training text. Such rows can show a failure,
    # but only a run's own splits can show a success.
    all_rows_result = run_test(None)
    is_passed = all_rows_result and all_rows_result["above_baseline"]
    return held_out_result if is_passed and not aggregator.includes_training else all_rows_result


def compute_consistency(consistency_sums: pa.Table) -> float | None:
    """Return the fraction of documents whose top words alone give the model's prediction.

    Returns None if `consistency_sums` has no documents.
    """
    return compute_fraction(
        _count_documents(consistency_sums, pc.field("consistent")),
        _count_documents(consistency_sums),
    )


def _count_documents(sums: pa.Table, condition: pc.Expression | None = None) -> int:
    """Sum the `documents` column over the rows that satisfy `condition`, or over all rows."""
    return pc.sum((sums if condition is None else sums.filter(condition))["documents"]).as_py() or 0


def _count_predictions(document_sums: pa.Table, labels: list[str]) -> dict[str, int]:
    """Return the number of documents predicted as each of `labels`, in that order."""
    totals = sum_by_keys(document_sums, ["label"], ["documents"]).to_pydict()
    return dict.fromkeys(labels, 0) | dict(zip(totals["label"], totals["documents"], strict=True))


def _build_confusion_matrix(sums: pa.Table, labels: list[str]) -> np.ndarray:
    """Return `confusion[true, predicted]` from document counts by `gold` and `label`."""
    confusion = np.zeros((len(labels), len(labels)), dtype=np.int64)
    gold_ids, predicted_ids = (
        pc.index_in(sums[key], pa.array(labels)).to_numpy() for key in ("gold", "label")
    )
    np.add.at(confusion, (gold_ids, predicted_ids), sums["documents"].to_numpy())
    return confusion


def sample_reference_corpus(corpus: Corpus) -> Corpus:
    """Return a random sample of `corpus` that substitutes for a model's unknown training data.

    The sampled documents are scored twice, so that the keywords exist before the consistency check
    needs them.
    """
    usable_row_indices = corpus.find_usable_rows()
    sample_size = min(
        math.ceil(_REFERENCE_FRACTION * len(usable_row_indices)), _MAX_REFERENCE_DOCUMENTS
    )
    row_mask = np.zeros(corpus.stats.total_row_count, dtype=bool)
    row_mask[np.random.default_rng(0).choice(usable_row_indices, sample_size, replace=False)] = True
    return corpus.select_rows(REFERENCE_CORPUS, row_mask)


def validate_keep_columns(keep_columns: list[str], labels: list[str], is_audit: bool) -> None:
    """Raise `UserError` if a `data.keep` column has the name of a prediction column."""
    # A kept `id`, `label` or `aspect` replaces the generated column, which has no more information.
    reserved_names = {
        *_list_prediction_columns(labels),
        *(_AUDIT_ONLY_COLUMNS if is_audit else ()),
    } - {"id", "label"}
    if conflicting_names := sorted(reserved_names.intersection(keep_columns)):
        raise UserError(
            f"data.keep: predictions have their own {conflicting_names[0]!r} column. Rename yours."
        )


def select_prediction_columns(
    predictions: pa.Table, labels: list[str], has_aspects: bool, is_audit: bool
) -> pa.Table:
    """Return the user-facing columns of `predictions`, including the `data.keep` columns."""
    column_names = _list_prediction_columns(labels)
    if has_aspects:
        column_names.insert(1, "aspect")
    if is_audit:
        column_names = ["corpus", "id", "label", *column_names[1:], "keyword_prediction"]
    columns = {name: predictions[name] for name in column_names}
    for name in predictions.column_names:
        if name.startswith(KEEP_PREFIX):
            columns[name.removeprefix(KEEP_PREFIX)] = predictions[name]
    return pa.table(columns)


def _list_prediction_columns(labels: list[str]) -> list[str]:
    """Return the column names that every user-facing prediction table has, in order."""
    probability_columns = [f"probability_{label}" for label in labels]
    explanation_columns = ["top_words", "top_weights", "truncated", "reason"]
    return ["id", "prediction", "confidence", *probability_columns, *explanation_columns]
