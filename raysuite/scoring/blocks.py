"""The map step: scores one block of examples, and returns its predictions and partial sums."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.corpus import filter_usable_rows
from raysuite.data.duplicates import (
    SIGNATURE_COLUMN,
    SIGNATURE_TYPE,
    compute_signatures,
    encode_signatures,
)
from raysuite.data.labels import get_label_indices
from raysuite.data.occurrences import TokenizedTexts
from raysuite.data.schema import SPAN_COLUMNS
from raysuite.explanations.aggregation import (
    DOCUMENT_KEYS,
    build_concept_columns,
    sum_by_keys,
)
from raysuite.explanations.faithfulness import (
    BASELINE_CHECK_COLUMN,
    BASELINE_CHECK_KEY,
    pack_baseline_outcomes,
    select_sample_indices,
    sum_metric_values,
)
from raysuite.scoring.assessment import count_tokens
from raysuite.scoring.interface import (
    FaithfulnessConfig,
    ScoredBlock,
    ScoringRequest,
    TokenizedBlock,
    select_report_samples,
    strip_unread_text,
)
from raysuite.scoring.rankings import evaluate_rankings

if TYPE_CHECKING:  # The driver imports this module, and must not load torch.
    from raysuite.scoring.scorer import Scorer


def score_block(
    scorer: "Scorer", block: pa.Table | TokenizedBlock, request: ScoringRequest
) -> ScoredBlock:
    """Return the predictions, partial sums and report samples of a block of one corpus."""
    start_time = time.perf_counter()
    method, unit = request.audit.method, request.audit.unit
    if not isinstance(block, TokenizedBlock):
        block = TokenizedBlock.from_examples(block, scorer.tokenizer, request)
    examples, texts = block.examples, block.texts
    if texts is None:
        return ScoredBlock(
            _join_results(examples, _build_result_schema(scorer.labels).empty_table())
        )

    usable_examples = filter_usable_rows(examples)
    scores = scorer.score_documents(texts.tokens, method, should_mask_concepts=request.is_audit)
    attributions = {
        word_unit: scores.attribute_words(occurrences)
        for word_unit, occurrences in texts.occurrences_by_unit.items()
    }
    corpus = usable_examples["corpus"][0].as_py()
    valid_labels = [] if corpus in request.label_mismatch_corpora else scorer.labels
    gold_label_ids = get_label_indices(usable_examples["label"].to_pylist(), valid_labels)
    label_names = pa.array(scorer.labels)
    token_counts = count_tokens(texts.tokens, scorer.tokenizer)
    columns = [
        label_names.take(pa.array(gold_label_ids, pa.int64())),
        label_names.take(scores.probabilities.argmax(axis=1)),
        scores.probabilities.max(axis=1),
        *scores.probabilities.T,
        *attributions[unit].list_top_words(),
        texts.is_truncated,
        texts.hashes,
        pc.utf8_length(usable_examples["text"]).cast(pa.int64()),
        _to_list_array(scores.concept_weights),
        _to_list_array(
            np.empty((len(usable_examples), 0))
            if scores.masked_predictions is None
            else scores.masked_predictions
        ),
        token_counts["token_count"],
        token_counts["unknown_token_count"],
        encode_signatures(compute_signatures(usable_examples["text"].to_pylist()))
        if request.needs_signatures
        else pa.nulls(len(usable_examples), SIGNATURE_TYPE),
        pa.nulls(len(usable_examples), pa.uint8()),
    ]
    results = pa.table(columns, schema=_build_result_schema(scorer.labels))

    document_keys = pa.table(
        [usable_examples["corpus"], results["prediction"], results["gold"]], names=DOCUMENT_KEYS
    )
    counts = {
        "documents": np.ones(len(document_keys), dtype=np.int64),
        "truncated": results["truncated"],
    }
    concept_columns = build_concept_columns(scores.concept_weights.astype(np.float64))
    document_rows = pa.table(
        {key: document_keys[key] for key in DOCUMENT_KEYS} | counts | concept_columns | token_counts
    )
    word_sums = [
        attributions[word_unit].sum_by_word(document_keys, word_unit)
        for word_unit in request.summed_units
    ]

    faithfulness_config, metric_sums = request.get_faithfulness_config(corpus), None
    row_indices = usable_examples["row"].to_numpy()
    baseline_indices = select_sample_indices(
        row_indices, request.baseline_check_fractions.get(corpus, 0)
    )
    if faithfulness_config is None and (
        len(baseline_indices) or usable_examples["opinions"].null_count < len(usable_examples)
    ):
        # The opinion metrics need only the ranking, so no top-k deletions are requested.
        faithfulness_config = FaithfulnessConfig(corpus, deleted_word_counts=())
    if faithfulness_config and len(
        tested_indices := select_sample_indices(row_indices, faithfulness_config.sample_fraction)
    ):
        word_rankings, tested_texts = attributions["word"].rank_words(), texts
        if len(tested_indices) < len(usable_examples):
            tested_texts = TokenizedTexts.from_examples(
                usable_examples.take(tested_indices), scorer.tokenizer, ["word"]
            )
        rankings: dict[str, list[np.ndarray]] = {
            method: [word_rankings[index] for index in tested_indices]
        }
        probabilities = scores.probabilities[tested_indices]
        baseline_positions = tested_indices.searchsorted(baseline_indices).tolist()
        metric_values = evaluate_rankings(
            scorer,
            tested_texts,
            probabilities,
            np.array(gold_label_ids)[tested_indices],
            rankings,
            faithfulness_config,
            baseline_positions,
        )
        # Only the driver can detect copies across blocks, so it sums the baseline outcomes.
        if BASELINE_CHECK_KEY in metric_values:
            results = _set_baseline_outcomes(
                results,
                baseline_indices,
                pack_baseline_outcomes(metric_values.pop(BASELINE_CHECK_KEY)),
            )
        metric_sums = sum_metric_values(corpus, metric_values)

    samples = []
    for sample in (
        select_report_samples(_list_sample_candidates(usable_examples, results))
        if request.is_audit
        else []
    ):
        index = sample.pop("position")
        (example,) = usable_examples.slice(index, 1).to_pylist()
        description = scorer.describe_scored_example(
            example, texts, scores, attributions[unit].get_document_attribution(index), index
        )
        samples.append(sample | strip_unread_text(description))
    return ScoredBlock(
        predictions=_join_results(examples, results),
        document_sums=sum_by_keys(document_rows, DOCUMENT_KEYS),
        word_sums=pa.concat_tables(word_sums) if word_sums else None,
        metric_sums=metric_sums,
        samples=samples,
        kernels=[scorer.kernels],
        token_count=scorer.take_token_count(),
        seconds=time.perf_counter() - start_time,
    )


def _build_result_schema(labels: list[str]) -> pa.Schema:
    """Return the schema of the per-row columns that scoring adds to the examples."""
    return pa.schema(
        {
            "gold": pa.string(),
            "prediction": pa.string(),
            "confidence": pa.float64(),
            **{f"probability_{label}": pa.float64() for label in labels},
            "top_words": pa.list_(pa.string()),
            "top_weights": pa.list_(pa.float64()),
            "truncated": pa.bool_(),
            "hash": pa.uint64(),
            "characters": pa.int64(),
            "concept_weights": pa.list_(pa.float32()),
            "masked": pa.list_(pa.int16()),  # `DocumentScores.masked_predictions`, flattened
            "token_count": pa.int64(),
            "unknown_token_count": pa.int64(),
            SIGNATURE_COLUMN: SIGNATURE_TYPE,
            BASELINE_CHECK_COLUMN: pa.uint8(),  # null for a row outside the baseline check
        }
    )


def _set_baseline_outcomes(
    results: pa.Table, indices: np.ndarray, outcomes: np.ndarray
) -> pa.Table:
    """Return `results` with the packed baseline check `outcomes` at the rows `indices`."""
    column = np.ma.masked_all(len(results), np.uint8)
    column[indices] = outcomes
    return results.set_column(
        results.column_names.index(BASELINE_CHECK_COLUMN), BASELINE_CHECK_COLUMN, pa.array(column)
    )


def _to_list_array(values: np.ndarray) -> pa.Array:
    """Convert a (rows, ...) array to an Arrow list array with one flattened list per row."""
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values[0].size
    return pa.ListArray.from_arrays(offsets, values.ravel())


def _join_results(examples: pa.Table, results: pa.Table) -> pa.Table:
    """Join `results` to the usable examples, with nulls for examples that have a skip `reason`.

    The text and span columns are dropped, and `aspect` becomes the aspect's text.
    """
    is_usable = examples["reason"].is_null().to_numpy()
    aligned_results = results.take(pa.array(np.cumsum(is_usable) - 1, mask=~is_usable))
    predictions = examples.drop_columns(["text", *SPAN_COLUMNS.names])
    predictions = predictions.append_column("aspect", _extract_aspect_terms(examples))
    for name in aligned_results.column_names:
        predictions = predictions.append_column(name, aligned_results[name])
    return predictions


def _extract_aspect_terms(examples: pa.Table) -> pa.Array:
    """Return the text of each example's aspect span, or null for an example without one."""
    pairs = zip(examples["text"], examples["aspect"].to_pylist(), strict=True)
    terms = [span and text.as_py()[span["start"] : span["end"]] for text, span in pairs]
    return pa.array(terms, pa.string())


def _list_sample_candidates(usable_examples: pa.Table, results: pa.Table) -> list[dict[str, Any]]:
    """Return one candidate per row for `select_report_samples`, with its block `position`."""
    identifiers = usable_examples.select(["corpus", "row", "id"]).to_pylist()
    result_rows = results.select(["hash", "prediction", "gold"]).to_pylist()
    return [
        {
            **example,
            **row,
            "position": position,
            "mistake": row["gold"] not in (None, row["prediction"]),
        }
        for position, (example, row) in enumerate(zip(identifiers, result_rows, strict=True))
    ]
