"""The map step of `robustness`: compares documents with their perturbed versions."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raysuite.data.labels import get_label_indices
from raysuite.data.schema import Span, TokenizedDocument
from raysuite.data.text import TextAlignment
from raysuite.explanations.aggregation import TOP_WORD_COUNT
from raysuite.scoring.interface import (
    ScoringRequest,
    TokenizedBlock,
    strip_unread_text,
)

if TYPE_CHECKING:  # The driver imports this module, and must not load torch.
    from raysuite.scoring.scorer import Scorer

_DIFF_CONTEXT_CHARACTERS = 60
_MAX_DIFF_OPS = 12


def score_pairs(
    scorer: "Scorer", block: pa.Table | TokenizedBlock, request: ScoringRequest
) -> dict[str, list[Any]]:
    """Score documents and their perturbed versions, and compare their explanations.

    The block has the extra columns `test`, `source`, `is_compared` and `may_be_shown`. `source` is
    the block index of the original document, whose own `test` is null.

    Returns `predictions` and `overlaps` for each row, and as `failures` at most one pair per test
    whose perturbation made a correct prediction wrong.
    """
    if not isinstance(block, TokenizedBlock):
        block = TokenizedBlock.from_examples(block, scorer.tokenizer, request)
    assert block.texts is not None
    rows, documents = block.examples.to_pylist(), block.texts.tokens
    compared_indices = [index for index, row in enumerate(rows) if row["is_compared"]]
    descriptions = _describe_rows(scorer, block, _add_source_indices(compared_indices, rows))
    predictions = {index: description["prediction"] for index, description in descriptions.items()}
    # Saliency costs more than twice a prediction, so the remaining rows get only a prediction.
    remaining_indices = [index for index in range(len(rows)) if index not in descriptions]
    predicted_label_ids = _predict_label_ids(
        scorer, [documents[index] for index in remaining_indices]
    )
    predictions |= {
        index: scorer.labels[label_id]
        for index, label_id in zip(remaining_indices, predicted_label_ids, strict=True)
    }

    gold_label_ids = get_label_indices((row["label"] for row in rows), scorer.labels)
    is_correct = [
        scorer.labels.index(predictions[index]) == gold_label_ids[index]
        for index in range(len(rows))
    ]
    failure_by_test: dict[str, int] = {}
    for index in [*compared_indices, *range(len(rows))]:
        if is_correct[rows[index]["source"]] and not is_correct[index]:
            failure_by_test.setdefault(rows[index]["test"], index)
    shown_indices = [index for index in failure_by_test.values() if rows[index]["may_be_shown"]]
    missing_indices = [
        index for index in _add_source_indices(shown_indices, rows) if index not in descriptions
    ]
    descriptions |= _describe_rows(scorer, block, missing_indices)

    def get_description_pair(index: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the descriptions of the source of row `index` and of the row itself."""
        return descriptions[rows[index]["source"]], descriptions[index]

    overlaps = {
        index: compute_explanation_overlap(*get_description_pair(index))
        for index in compared_indices
    }
    return {
        "predictions": [predictions[index] for index in range(len(rows))],
        "overlaps": [overlaps.get(index) for index in range(len(rows))],
        "failures": [
            _build_failure_record(
                rows[index], rows[rows[index]["source"]], *get_description_pair(index)
            )
            for index in shown_indices
        ],
    }


def _predict_label_ids(scorer: "Scorer", documents: list[TokenizedDocument]) -> list[int]:
    """Return each document's predicted label id, scoring equal model inputs once.

    Many variants differ from their source only in case, spacing or text beyond the token limit.
    """
    keys = [
        tuple(None if array is None else array.tobytes() for array in vars(document).values())
        for document in documents
    ]
    distinct_documents = dict(zip(keys, documents, strict=True))
    label_ids = scorer.predict_probabilities(list(distinct_documents.values())).argmax(axis=1)
    label_id_by_key = dict(zip(distinct_documents, label_ids.tolist(), strict=True))
    return [label_id_by_key[key] for key in keys]


def compute_explanation_overlap(before: dict[str, Any], after: dict[str, Any]) -> float | None:
    """Return the fraction of top words in `before` that are still top words in `after`.

    A replaced word counts if its replacement is a top word. Returns None if `before` has no words.
    """
    alignment = TextAlignment(before["text"], after["text"])
    top_before, top_after = (
        sorted(description["words"], key=lambda word: -word["weight"])[:TOP_WORD_COUNT]
        for description in (before, after)
    )
    aligned_spans = (
        alignment.map_unchanged_span(word) or alignment.map_replaced_span(word)
        for word in top_before
    )
    retained_count = sum(
        any(span["start"] < word["end"] and word["start"] < span["end"] for word in top_after)
        for span in filter(None, aligned_spans)
    )
    return retained_count / len(top_before) if top_before else None


def _add_source_indices(row_indices: list[int], rows: list[dict[str, Any]]) -> list[int]:
    """Return the sorted union of `row_indices` and the indices of their original documents."""
    return sorted({*row_indices, *(rows[index]["source"] for index in row_indices)})


def _describe_rows(
    scorer: "Scorer", block: TokenizedBlock, row_indices: list[int]
) -> dict[int, dict[str, Any]]:
    """Return the prediction and word attributions of the selected rows, keyed by row index."""
    descriptions = (
        scorer.describe_examples(block.examples.take(row_indices), "word") if row_indices else []
    )
    return dict(zip(row_indices, descriptions, strict=True))


def _build_failure_record(
    row: dict[str, Any], source: dict[str, Any], before: dict[str, Any], after: dict[str, Any]
) -> dict[str, Any]:
    """Return the report entry of a failed perturbation: its diff and both explanations."""
    sides = {"before": (before, source), "after": (after, row)}
    return {
        "test": row["test"],
        "id": row["id"],
        "edit": _build_diff_segments(TextAlignment(before["text"], after["text"])),
        **{
            name: strip_unread_text(description) | {"label": example["label"], "concepts": []}
            for name, (description, example) in sides.items()
        },
    }


def _build_diff_segments(alignment: TextAlignment) -> list[tuple[str, str]]:
    """Return the diff as (kind, text) segments, where kind is `kept`, `removed` or `added`.

    Long segments, and the changes after the first `_MAX_DIFF_OPS`, are elided.
    """
    before, after, offset = alignment.before, alignment.after, 0
    segments = []

    def truncate_middle(text: str, margin: int = _DIFF_CONTEXT_CHARACTERS) -> str:
        return text if len(text) < 3 * margin else f"{text[:margin]} … {text[-margin:]}"

    def extract_span(text: str, span: Span) -> str:
        """Return the text of `span`, with its middle elided if it is long."""
        return truncate_middle(text[span["start"] : span["end"]], 4 * _DIFF_CONTEXT_CHARACTERS)

    for removed, added in alignment.diff_ops[:_MAX_DIFF_OPS]:
        previous_end = (
            after.get_span(range(added.start - 1, added.start))["end"] if added.start else 0
        )
        added_span = after.get_span(added) if added else Span(start=previous_end, end=previous_end)
        segments.append(("kept", truncate_middle(after.text[offset : added_span["start"]])))
        if removed:
            segments.append(("removed", extract_span(before.text, before.get_span(removed))))
        if added:
            segments.append(("added", extract_span(after.text, added_span)))
        offset = added_span["end"]
    if len(alignment.diff_ops) > _MAX_DIFF_OPS:
        return [*segments, ("kept", " …")]
    return [*segments, ("kept", truncate_middle(after.text[offset:]))]
