"""Assesses whether a model is good enough to explain, and builds the `warnings` of a result.

The inputs are results of `raysuite.inference.summaries.summarize_corpus`, keyed by corpus name.
docs/methods.md#model-quality defines the rules.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.schema import NO_WORD, TokenizedDocument
from raysuite.data.tokenization import WordTokenizer
from raysuite.explanations.aggregation import RunningSum
from raysuite.models.saved_model import SavedModel
from raysuite.results.scoring import ResultWarning
from raysuite.scoring.metrics import is_significantly_worse, run_majority_baseline_test
from raysuite.storage.atomic import read_json

METRICS_FILE_NAME = "metrics.json"
_HELD_OUT_SPLITS = ("test", "dev")  # dev selected the checkpoint, so test takes precedence
_MIN_MISSED_ROWS = 10
_MIN_IMBALANCE_RATIO = 20
_MIN_TRUNCATED_FRACTION = 0.05
_MIN_UNKNOWN_FRACTION = 0.05
_MAX_LISTED_LABELS = 8

CorpusSummary = Mapping[str, Any]
CorpusSummaries = Mapping[str, CorpusSummary]


def build_run_assessment(splits: CorpusSummaries) -> dict[str, Any]:
    """Return `assessment` and `warnings` for the train, dev and test splits of a new model."""
    held_out = [splits[name] for name in _HELD_OUT_SPLITS if name in splits]
    never_predicted = _find_never_predicted_labels(held_out, splits.values())
    decision = _evaluate_run_baseline(splits)
    warnings = [
        *_iter_baseline_warnings(decision),
        *_iter_never_predicted_warnings(never_predicted),
        *_iter_imbalance_warnings("train", splits["train"]),
        *_iter_text_coverage_warnings(splits),
    ]
    return _build_assessment(decision, [], never_predicted, warnings)


def build_corpus_assessment(corpora: CorpusSummaries, model: SavedModel) -> dict[str, Any]:
    """Return `assessment` and `warnings` for a saved model on `corpora`.

    If the corpora have too few held-out labels to decide, the splits of the model's training run
    decide.
    """
    splits = read_run_splits(model)
    run_decision = _evaluate_run_baseline(splits)
    decisions = [
        _evaluate_corpus_baseline(name, summary, run_decision) for name, summary in corpora.items()
    ]
    passed, failed = (
        [decision for decision in decisions if decision["above_baseline"] is outcome]
        for outcome in (True, False)
    )
    # A model that passed anywhere has learned something, possibly a shortcut that fails here.
    passed_anywhere = [*passed, run_decision] if run_decision["above_baseline"] else passed
    candidates = [*passed_anywhere, *failed, run_decision]
    decision = next(
        (candidate for candidate in candidates if candidate["above_baseline"] is not None),
        decisions[0],
    )
    # `corpora` may be a few rows, or only errors, so the run's predictions count too.
    held_out = [splits[name] for name in _HELD_OUT_SPLITS if name in splits]
    never_predicted = _find_never_predicted_labels(
        [*corpora.values(), *held_out], [*corpora.values(), *splits.values()] if splits else []
    )
    warnings = [
        *(
            warning
            for candidate in failed or [decision]
            for warning in _iter_baseline_warnings(candidate)
        ),
        *_iter_never_predicted_warnings(never_predicted),
        *(
            warning
            for name, summary in corpora.items()
            for warning in _iter_imbalance_warnings(name, summary)
        ),
        *_iter_text_coverage_warnings(corpora),
    ]
    return _build_assessment(
        decision, [candidate["corpus"] for candidate in failed], never_predicted, warnings
    )


def list_prediction_warnings(model: SavedModel, document_sums: RunningSum) -> list[ResultWarning]:
    """Return the `warnings` of `predict`, given the sum of its blocks' `document_sums`."""
    splits = read_run_splits(model)
    summaries: dict[str, Any] = {}
    if document_sums:
        sums = document_sums.compute_total()
        predicted_labels = set(sums["label"].to_pylist())
        summaries["the data"] = count_rows_and_tokens(sums) | {
            "predicted": {label: label in predicted_labels for label in model.labels}
        }
    return [
        *_iter_baseline_warnings(_evaluate_run_baseline(splits)),
        *_iter_never_predicted_warnings(
            _find_never_predicted_labels([], [*splits.values(), *summaries.values()])
        ),
        *_iter_text_coverage_warnings(summaries),
    ]


def count_rows_and_tokens(document_sums: pa.Table) -> dict[str, int]:
    """Total the rows, truncated rows, tokens and unknown tokens of a table of document sums."""
    names = ("documents", "truncated", "token_count", "unknown_token_count")
    totals = {name: pc.sum(document_sums[name]).as_py() or 0 for name in names}
    return {"rows": totals.pop("documents")} | totals


def read_run_splits(model: SavedModel) -> CorpusSummaries:
    """Return the split summaries of the run directory that contains `model`, or {} without one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if model.directory.name == "model" and SavedModel.is_model_directory(model.directory):
            metrics = read_json(model.directory.parent / METRICS_FILE_NAME)
            if metrics["labels"] == model.labels:
                return dict(metrics["splits"])
    return {}


def _build_assessment(
    decision: CorpusSummary,
    failed_corpora: list[str],
    never_predicted: list[str],
    warnings: list[ResultWarning],
) -> dict[str, Any]:
    """Assemble the `warnings` and `assessment` entries of a command's result."""
    details = {"failed_corpora": failed_corpora, "never_predicted_labels": never_predicted}
    return {"warnings": warnings, "assessment": {**decision, **details}}


def _build_decision(
    source: str, corpus: str | None, baseline_test: CorpusSummary | None
) -> dict[str, Any]:
    """Record the outcome of `baseline_test` with its corpus and `source` ("run" or "data")."""
    return {
        "above_baseline": baseline_test["above_baseline"] if baseline_test else None,
        "source": source,
        "corpus": corpus,
        "baseline_test": baseline_test,
    }


def _evaluate_run_baseline(splits: CorpusSummaries) -> dict[str, Any]:
    """Return the first conclusive majority-baseline decision of a run's test and dev splits."""
    decisions = [
        _build_decision("run", name, _get_baseline_test(splits[name]))
        for name in _HELD_OUT_SPLITS
        if name in splits
    ]
    for decision in decisions:
        if decision["above_baseline"] is not None:
            return decision
    decision = decisions[0] if decisions else _build_decision("run", None, None)
    # A constant model is a baseline, even if the held-out splits lack the rare label.
    if len(+_sum_counts(summary["predicted"] for summary in splits.values())) == 1:
        return decision | {"above_baseline": False, "baseline_test": None}
    return decision


def _get_baseline_test(split: CorpusSummary) -> CorpusSummary | None:
    """Return a split's majority-baseline test, or None if it has none.

    The test is recomputed if metrics.json stores only the confusion matrix.
    """
    if "baseline_test" in split or "confusion" not in split:
        return split.get("baseline_test")
    return run_majority_baseline_test(np.array(split["confusion"]))


def _evaluate_corpus_baseline(
    name: str, summary: CorpusSummary, run_decision: CorpusSummary
) -> dict[str, Any]:
    """Return a corpus's majority-baseline decision, reconciled with that of the training run.

    A failure becomes inconclusive if the run passed and the corpus is not significantly worse.
    """
    decision = _build_decision("data", name, baseline_test := summary["baseline_test"])
    # A small corpus can miss significance although the model is as good as in its run.
    is_contradiction = decision["above_baseline"] is False and run_decision["above_baseline"]
    if is_contradiction and not is_significantly_worse(
        baseline_test, run_decision["baseline_test"]
    ):
        return decision | {"above_baseline": None}
    return decision


def _find_never_predicted_labels(
    evaluation_summaries: Iterable[CorpusSummary], all_summaries: Iterable[CorpusSummary]
) -> list[str]:
    """Return the sorted labels that have rows but are never predicted.

    A label qualifies if it has a row and no prediction in `all_summaries`, or `_MIN_MISSED_ROWS`
    rows and no prediction in `evaluation_summaries`. The second rule finds a label that is
    predicted only for memorized training rows.
    """
    labels = set[str]()
    for summaries, min_row_count in (
        (list(all_summaries), 1),
        (list(evaluation_summaries), _MIN_MISSED_ROWS),
    ):
        prediction_counts = _sum_counts(summary["predicted"] for summary in summaries)
        row_counts = _sum_counts(map(_count_label_rows, summaries))
        labels |= {
            label
            for label, row_count in row_counts.items()
            if row_count >= min_row_count and not prediction_counts[label]
        }
    return sorted(labels)


def _count_label_rows(summary: CorpusSummary) -> dict[str, int]:
    """Return the row count of each true label that occurs in `summary`."""
    per_label = summary.get("per_label", {})
    return {label: metrics["rows"] for label, metrics in per_label.items() if metrics["rows"]}


def _sum_counts(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())


def _iter_baseline_warnings(decision: CorpusSummary) -> Iterator[ResultWarning]:
    """Yield a warning if the majority-baseline test failed, or had too few rows to decide."""
    test, corpus = decision["baseline_test"], decision["corpus"]
    source_name = f"the {corpus} split of its run" if decision["source"] == "run" else corpus
    if decision["above_baseline"] is False:
        details = (
            f"Its balanced accuracy (the mean recall of the labels) on {test['rows']:,} held-out "
            f"rows of {source_name} is {test['balanced_accuracy']:.1%}, and always predicting one "
            f"label scores {test['baseline_balanced_accuracy']:.1%} (p = {test['p_value']:.2f})."
            if test
            else "It predicts the same label for every row of its run."
        )
        yield {
            "code": "not_above_baseline",
            "message": "The model is not significantly better than the majority baseline. "
            + details,
        }
    elif decision["above_baseline"] is None and (test or decision["source"] == "run") and corpus:
        yield {
            "code": "too_few_held_out_rows",
            "message": f"There are too few held-out rows per label in {source_name} to test "
            "whether the model is better than the majority baseline. Evaluate it on more labelled "
            "rows.",
        }


def _iter_never_predicted_warnings(never_predicted: list[str]) -> Iterator[ResultWarning]:
    """Yield one warning that lists the `never_predicted` labels, if there are any."""
    if never_predicted:
        label_list = ", ".join(f"“{label}”" for label in never_predicted[:_MAX_LISTED_LABELS])
        unlisted_count = len(never_predicted) - _MAX_LISTED_LABELS
        yield {
            "code": "label_never_predicted",
            "message": f"The model never predicts {label_list}"
            + (f" or {unlisted_count:,} more labels" if unlisted_count > 0 else "")
            + ". It misclassifies every such row, which does not show that the label is wrong.",
        }


def _iter_imbalance_warnings(name: str, summary: CorpusSummary) -> Iterator[ResultWarning]:
    """Yield a warning if one label has `_MIN_IMBALANCE_RATIO` times the rows of another."""
    if ranking := Counter(_count_label_rows(summary)).most_common():
        (majority, majority_count), (minority, minority_count) = ranking[0], ranking[-1]
        if majority_count >= _MIN_IMBALANCE_RATIO * minority_count:
            yield {
                "code": "class_imbalance",
                "message": f"The labels in {name} are imbalanced: {majority_count:,} rows of "
                f"“{majority}” and {minority_count:,} of “{minority}”. Accuracy hides errors on "
                "rare labels, so read macro-F1 and each label's recall.",
            }


def _iter_text_coverage_warnings(summaries: CorpusSummaries) -> Iterator[ResultWarning]:
    """Yield warnings for corpora with many truncated rows or many unknown tokens."""

    def describe_fractions(count_key: str, total_key: str, min_fraction: float) -> str:
        """Format `count_key` / `total_key` for each corpus where it reaches `min_fraction`."""
        return ", ".join(
            f"{summary[count_key] / summary[total_key]:.1%} in {name}"
            for name, summary in summaries.items()
            if summary.get(count_key) and summary[count_key] >= min_fraction * summary[total_key]
        )

    if fractions := describe_fractions("truncated", "rows", _MIN_TRUNCATED_FRACTION):
        yield {
            "code": "truncated_text",
            "message": f"Rows were truncated ({fractions}), so the model read only part of their "
            "text. To read more, raise model.windows. For an aspect model or an external "
            "classifier, which have no windows, model.max_length is the limit.",
        }
    if fractions := describe_fractions("unknown_token_count", "token_count", _MIN_UNKNOWN_FRACTION):
        yield {
            "code": "unknown_tokens",
            "message": f"Tokens are missing from the model's vocabulary ({fractions}), so it "
            "cannot read them. Train with a model.encoder that covers this language or script.",
        }


def count_tokens(
    documents: Sequence[TokenizedDocument], tokenizer: WordTokenizer
) -> dict[str, np.ndarray]:
    """Return `token_count` and `unknown_token_count`, each (documents,), without special tokens."""
    unknown_id = tokenizer.unknown_token_id
    token_ids = [document.ids[document.word_index != NO_WORD] for document in documents]
    return {
        "token_count": np.array([len(ids) for ids in token_ids], np.int64),
        "unknown_token_count": np.array([np.sum(ids == unknown_id) for ids in token_ids], np.int64),
    }
