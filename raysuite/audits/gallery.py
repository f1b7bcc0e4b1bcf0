"""Select and describe the documents that the report displays.

These are the gallery behind the report's keywords, shortcuts, concepts and review queue, the
heat map examples, and the examples of the largest confusions.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.audits.sampling import EXAMPLE_COLUMNS, CorpusSample
from raysuite.config import report_limits
from raysuite.data.text import is_punctuation
from raysuite.explanations.associations import UNKNOWN_LABEL_ID, merge_round_robin
from raysuite.explanations.occlusion import OCCLUSION, REPORT_BUDGET
from raysuite.inference.predictions import PredictionStore, convert_lists_to_matrix
from raysuite.scoring.interface import strip_unread_text

_MAX_GALLERY_DOCUMENTS = 600
_MAX_GALLERY_WORDS = 150_000
_MAX_OTHER_CORPUS_DOCUMENTS = 50
_MAX_EXAMPLES = 240  # over all corpora, because each one is measured by occlusion
# Occlusion scores a document up to 20 times, and finds the fewest words in the longest ones.
_MIN_OCCLUSION_TOKENS = 32_768
_OCCLUSION_TOKENS_PER_CORPUS_TOKEN = 0.04
_DOCUMENTS_PER_QUERY = 3
# Shorter documents are preferred, down to this length: occlusion covers more of their words.
_SHORT_WORD_COUNT = 30
# All of a concept's punctuation marks together count for less than one of its words.
_PUNCTUATION_WEIGHT = 1 / (report_limits.MAX_CONCEPT_WORDS + 1)

DescribeFunction = Callable[[pa.Table], list[dict[str, Any]]]

_EXAMPLES_PER_CONFUSION = 2
_MAX_CONFUSION_TEXT_LENGTH = 240
_CONFUSION_COLUMNS = ["gold", "prediction"]


class ExampleQuery(NamedTuple):
    """A request for gallery documents that illustrate one word or one concept."""

    document_ids: np.ndarray  # indices of the matching documents, the best first
    document_count: int  # the number of documents to select
    concept: int | None = None


def build_gallery(
    sample: CorpusSample,
    tables: dict[str, pa.Table],
    label_ids: dict[str, int],
    review_queue: pa.Table,
    other_corpus_rows: pa.Table,
    describe: DescribeFunction,
    corpus_token_count: int = 0,
) -> list[dict[str, Any]]:
    """Select and describe the documents that the report's dialogs show, in priority order.

    Returns the entries of documents.json. `tables` holds the first corpus's keywords, concepts and
    shortcuts, and `label_ids` maps the explained labels to their ids. `describe` computes the word
    attributions of a table of examples. The occlusion budget grows with `corpus_token_count`.
    """
    word_counts = [
        len(sample.terms.get_document_word_ids(index)) for index in range(len(sample.rows))
    ]
    lengths = np.maximum(word_counts, _SHORT_WORD_COUNT)
    queries = [
        list(_build_queries(sample, tables, *label_and_id, lengths))
        for label_and_id in label_ids.items()
    ]
    query_order = merge_round_robin(
        *(
            [(label_index, query_index) for query_index in range(len(queries[label_index]))]
            for label_index in range(len(queries))
        )
    )
    concepts_by_document = _select_documents(
        sample, [queries[label_index][query_index] for label_index, query_index in query_order]
    )
    review_rows = review_queue[: report_limits.MAX_REVIEW_ROWS]
    sample_rows = sample.rows.take(np.array([*concepts_by_document], int))
    columns = ["corpus", "id", "gold", "token_count", *EXAMPLE_COLUMNS]
    rows = pa.concat_tables(
        table.select(columns) for table in (review_rows, sample_rows, other_corpus_rows)
    )
    concepts = [
        *[[]] * len(review_rows),
        *concepts_by_document.values(),
        *[[]] * len(other_corpus_rows),
    ]
    highlighted_concepts = pa.array(concepts, pa.list_(pa.int64()))
    examples = rows.select(EXAMPLE_COLUMNS).append_column("shaded", highlighted_concepts)
    is_occluded = _mark_occluded_rows(rows["token_count"].to_numpy(), corpus_token_count)
    descriptions = describe(examples.append_column("is_occluded", pa.array(is_occluded)))
    described_rows = zip(
        rows.select(["corpus", "id", "gold"]).to_pylist(), descriptions, strict=True
    )
    return [
        row
        | {"id": str(row["id"]), "rank": row_index + 1 if row_index < len(review_rows) else None}
        | {"shaded": highlighted_concepts[row_index].as_py()}
        | strip_unread_text(description | {"concepts": [], "probabilities": {}})
        for row_index, (row, description) in enumerate(described_rows)
    ]


def select_distinctive_word_rows(
    prediction_store: PredictionStore, comparisons: list[dict[str, Any]]
) -> pa.Table:
    """Select, for each distinctive word of a later corpus, a row that has it in `top_words`.

    A distinctive word is more important in that corpus than in the first, by `comparisons`.
    """
    first_corpus = prediction_store.corpus_names[0]
    pending_keys = {
        (comparison["second"], comparison["label"], word)
        for comparison in comparisons
        if comparison["first"] == first_corpus
        for word in comparison["distinctive_second"][: report_limits.MAX_DISTINCTIVE_WORDS]
    }
    distinctive_words = pa.array({word for *_, word in pending_keys}, pa.string())

    def find_first_rows(table: pa.Table) -> pa.Table:
        """Return the first `row` of each prediction and distinctive word in one partition."""
        words = pc.list_flatten(table["top_words"])
        rows = table.select(["corpus", "prediction", "row"])
        rows = rows.take(pc.list_parent_indices(table["top_words"])).append_column("word", words)
        rows = rows.filter(pc.is_in(words, distinctive_words))
        groups = rows.group_by(["corpus", "prediction", "word"], use_threads=False)
        return groups.aggregate([("row", "min")]).sort_by("row_min")

    corpus_names = [corpus for corpus, *_ in pending_keys]
    rows = prediction_store.select_scored_rows(corpus_names, ["row", "top_words"])
    selected_keys: dict[tuple[str, int], None] = {}
    for first_rows in rows.map(find_first_rows):
        for corpus, label, word, row_index in map(dict.values, first_rows.to_pylist()):
            if (corpus, label, word) in pending_keys:
                pending_keys.remove((corpus, label, word))
                selected_keys[corpus, row_index] = None
    return prediction_store.take_rows(list(selected_keys)[:_MAX_OTHER_CORPUS_DOCUMENTS])


def limit_examples(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return up to `_MAX_EXAMPLES` of `samples` in order, taking from each corpus in turn."""
    corpus_counts, ranks = Counter[str](), []
    for sample in samples:
        ranks.append(corpus_counts[sample["corpus"]])
        corpus_counts[sample["corpus"]] += 1
    return [samples[index] for index in sorted(np.argsort(ranks, kind="stable")[:_MAX_EXAMPLES])]


def select_example_rows(
    prediction_store: PredictionStore, examples: list[dict[str, Any]]
) -> pa.Table:
    """Return the prediction rows that the `corpus` and `row` keys of `examples` identify."""
    return prediction_store.take_rows([(example["corpus"], example["row"]) for example in examples])


def update_example_descriptions(
    examples: list[dict[str, Any]], rows: pa.Table, describe: DescribeFunction
) -> list[dict[str, Any]]:
    """Replace the descriptions in `examples` by those that `describe` gives for their `rows`.

    A document that is too long for occlusion keeps its description, which saves a forward pass.
    """
    deletion_counts = map(REPORT_BUDGET.count_deletions, rows["token_count"].to_pylist())
    rows = rows.filter(pa.array(map(bool, deletion_counts), pa.bool_()))
    keys = zip(rows["corpus"].to_pylist(), rows["row"].to_pylist(), strict=True)
    descriptions = map(strip_unread_text, describe(rows.select(EXAMPLE_COLUMNS)))
    updates = dict(zip(keys, descriptions, strict=True))
    return [
        example | updates.get((example["corpus"], example["row"]), {OCCLUSION: None})
        for example in examples
    ]


def _mark_occluded_rows(token_counts: np.ndarray, corpus_token_count: int) -> np.ndarray:
    """Return a mask of the shortest documents whose deletions fit the occlusion budget."""
    budget = max(_MIN_OCCLUSION_TOKENS, _OCCLUSION_TOKENS_PER_CORPUS_TOKEN * corpus_token_count)
    costs = token_counts * list(map(REPORT_BUDGET.count_deletions, token_counts.tolist()))
    order = np.argsort(token_counts, kind="stable")
    return np.isin(np.arange(len(order)), order[np.cumsum(costs[order]) <= budget])


def _build_queries(
    sample: CorpusSample,
    tables: dict[str, pa.Table],
    label: str,
    label_id: int,
    lengths: np.ndarray,
) -> Iterator[ExampleQuery]:
    """Yield the gallery queries for one label's keywords, shortcuts and concepts, by priority.

    `lengths` holds each document's word count, clipped from below so that short documents tie.
    """

    def find_documents(table_name: str, max_rank: int, concept: int = 0) -> dict[str, np.ndarray]:
        """Map each listed word to the documents that contain it, short ones first."""
        rows = tables[table_name].filter(
            (pc.field("label") == label) & (pc.field("rank") <= max_rank)
        )
        if concept:
            rows = rows.filter(pc.field("concept") == concept)
        matches = {}
        for word in dict.fromkeys(rows.sort_by("rank")["word"].to_pylist()):
            if (term_id := sample.terms.find_term_id(word)) is not None:
                document_ids = sample.find_distinct_documents(term_id)
                matches[word] = document_ids[np.argsort(lengths[document_ids], kind="stable")]
        return matches

    def build_label_query(document_ids: np.ndarray, document_count: int) -> ExampleQuery:
        """Query the `document_ids` predicted as the label, or all of them if there are none."""
        label_document_ids = document_ids[sample.predicted_ids[document_ids] == label_id]
        return ExampleQuery(
            label_document_ids if len(label_document_ids) else document_ids, document_count
        )

    def build_concept_query(concept: int, weights: np.ndarray) -> ExampleQuery:
        """Rank the label's documents that contain a listed word by how many they contain."""
        match_counts = np.zeros(len(sample.rows))
        for word, document_ids in find_documents(
            "concepts", report_limits.MAX_CONCEPT_WORDS, concept
        ).items():
            match_counts[document_ids] += _PUNCTUATION_WEIGHT if is_punctuation(word) else 1
        document_ids = np.flatnonzero((match_counts > 0) & (sample.predicted_ids == label_id))
        # `np.lexsort` treats the last key as the primary key.
        sort_keys = (-weights, -match_counts, lengths, match_counts < 1)
        order = np.lexsort([key[document_ids] for key in sort_keys])
        return ExampleQuery(document_ids[order], _DOCUMENTS_PER_QUERY, concept)

    shortcut_document_ids = find_documents("shortcuts", report_limits.MAX_SHORTCUTS).values()
    for document_ids in (
        *find_documents("keywords", report_limits.MAX_KEYWORDS).values(),
        *shortcut_document_ids,
    ):
        yield build_label_query(document_ids, _DOCUMENTS_PER_QUERY)
    for concept, weights in enumerate(
        convert_lists_to_matrix(sample.rows["concept_weights"]).T, start=1
    ):
        yield build_concept_query(concept, weights)
    for document_ids in find_documents("concepts", report_limits.MAX_CONCEPT_WORDS).values():
        yield build_label_query(document_ids, 1)
    for document_ids in shortcut_document_ids:
        yield ExampleQuery(
            document_ids[~np.isin(sample.gold_ids[document_ids], [label_id, UNKNOWN_LABEL_ID])], 1
        )


def _select_documents(sample: CorpusSample, queries: list[ExampleQuery]) -> dict[int, list[int]]:
    """Select documents round-robin across `queries`.

    Returns a map from document index to the concepts that the document illustrates.
    """
    selected: dict[int, list[int]] = {}
    is_selected, word_count = np.zeros(len(sample.rows), dtype=bool), 0
    for round_index in range(_DOCUMENTS_PER_QUERY):
        for document_ids, document_count, concept in queries:
            if round_index >= min(document_count, len(document_ids)):
                continue
            if concept is None and is_selected[document_ids].sum() > round_index:
                continue
            document_id = int(
                document_ids[round_index]
                if concept
                else document_ids[~is_selected[document_ids]][0]
            )
            if not is_selected[document_id]:
                word_count += len(sample.terms.get_document_word_ids(document_id))
                if len(selected) == _MAX_GALLERY_DOCUMENTS or word_count > _MAX_GALLERY_WORDS:
                    return selected
            is_selected[document_id] = True
            selected.setdefault(document_id, []).extend([concept] if concept else [])
    return selected


def select_confusion_rows(
    prediction_store: PredictionStore, corpus: str, summary: Mapping[str, Any]
) -> pa.Table:
    """Select a few misclassified rows for each of the largest confusions in `summary`.

    The rows with the lowest text hashes are chosen, which is a reproducible random sample.
    """
    if not (confusions := report_limits.find_largest_confusions(summary)):
        return prediction_store.take_rows([])

    def select_examples(*tables: pa.Table) -> pa.Table:
        """Return the first rows by hash of each confusion in `tables`."""
        is_error = pc.field("gold") != pc.field("prediction")
        errors = pa.concat_tables(tables).filter(is_error).sort_by("hash")
        return pa.concat_tables(
            errors.filter(
                (pc.field("gold") == confusion.gold_label)
                & (pc.field("prediction") == confusion.predicted_label)
            )[:_EXAMPLES_PER_CONFUSION]
            for confusion in confusions
        ).combine_chunks()

    return reduce(
        select_examples, prediction_store.select_scored_rows([corpus]).map(select_examples)
    )


def describe_confusion_rows(rows: pa.Table) -> list[dict[str, Any]]:
    """Return the `confusions` entries of documents.json for `rows`, with truncated texts."""
    return [
        row | {"id": str(row["id"]), "text": row["text"][:_MAX_CONFUSION_TEXT_LENGTH]}
        for row in rows.select(["corpus", "id", *_CONFUSION_COLUMNS, "term", "text"]).to_pylist()
    ]
