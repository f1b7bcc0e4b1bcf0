"""Sample a corpus after scoring, and reload the texts of selected prediction rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.corpus import Corpus
from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import SPAN_COLUMNS, WordAlignedDocument
from raysuite.data.text import ELLIPSIS, build_elided_text
from raysuite.data.tokenization import CHARACTERS_PER_TOKEN, WordTokenizer
from raysuite.explanations.associations import UNKNOWN_LABEL_ID, TermIndex
from raysuite.inference.predictions import PredictionStore, encode_labels

MAX_SAMPLE_DOCUMENTS = 20_000
MAX_SAMPLE_CHARACTERS = 6_000_000
_MIN_LABELED_ROWS = 500
_MAX_FULL_TEXT_LENGTH = 32_000  # approximately the capacity of a spreadsheet cell
# Text beyond the model's token limit costs memory but no forward pass, so it has a larger budget.
_UNREAD_TEXT_BUDGET_FACTOR = 8
_TOKENIZE_BATCH_ROWS = 512
_ALWAYS_EDITABLE_TOKEN_COUNT = 512
_MAX_EDITABLE_LENGTH_RATIO = 4  # relative to the sample's mean token count
EXAMPLE_COLUMNS = ["text", *SPAN_COLUMNS.names]


@dataclass(frozen=True)
class TokenizedRows:
    """Prediction rows with the `EXAMPLE_COLUMNS` attached, and their tokenized documents.

    The aspect's text is in the column `term`. A very long `text` lacks the end that the model did
    not read. Use `truncate_long_texts` for output.
    """

    rows: pa.Table
    documents: list[WordAlignedDocument]


@dataclass(frozen=True)
class CorpusSample:
    """A random sample of the first corpus with its term index, sorted by text hash."""

    rows: pa.Table
    terms: TermIndex
    predicted_ids: np.ndarray
    gold_ids: np.ndarray
    is_distinct: np.ndarray  # True for the first row of each distinct text
    label_column: str  # "gold", or "label" if predictions substitute for missing gold labels

    @classmethod
    def from_tokenized_rows(
        cls, tokenized_rows: TokenizedRows, labels: list[str], tokenizer: WordTokenizer, unit: str
    ) -> "CorpusSample":
        """Index the words or tokens (by `unit`) of rows that are sorted by text hash."""
        documents, rows = tokenized_rows.documents, tokenized_rows.rows
        is_word_unit = unit == "word"
        occurrences = (
            WordOccurrences.from_words(documents)
            if is_word_unit
            else WordOccurrences.from_tokens(documents, tokenizer)
        )
        terms = TermIndex(occurrences, [document.tokens for document in documents])
        predicted_ids, gold_ids = (
            encode_labels(rows[name], labels) for name in ("prediction", "gold")
        )
        labeled_count, hashes = np.sum(gold_ids != UNKNOWN_LABEL_ID), rows["hash"].to_numpy()
        label_column = "gold" if labeled_count >= min(len(rows) / 2, _MIN_LABELED_ROWS) else "label"
        is_distinct = np.append(True, hashes[1:] != hashes[:-1])
        return cls(rows, terms, predicted_ids, gold_ids, is_distinct, label_column)

    def find_distinct_documents(self, term_id: int) -> np.ndarray:
        """Return the indices of the documents that contain `term_id`, one per distinct text."""
        document_ids = self.terms.get_document_ids(term_id)
        return document_ids[self.is_distinct[document_ids]]

    @property
    def is_editable(self) -> np.ndarray:
        """A mask of the distinct rows that are short enough for interventions.

        Each intervention scores a whole document, so rows far above the mean length are excluded.
        """
        lengths = np.array([len(self.terms.get_document(index)) for index in range(len(self.rows))])
        max_length = max(_ALWAYS_EDITABLE_TOKEN_COUNT, _MAX_EDITABLE_LENGTH_RATIO * lengths.mean())
        return self.is_distinct & (lengths <= max_length)

    @property
    def label_ids(self) -> np.ndarray:
        """The gold label ids, or the predicted ids if too few rows are labelled."""
        return self.gold_ids if self.label_column == "gold" else self.predicted_ids


def sample_predictions(
    prediction_store: PredictionStore, corpus: Corpus, max_tokens: int
) -> pa.Table:
    """Sample prediction rows of `corpus` within the row and character limits, sorted by hash.

    `max_tokens` is the number of tokens that the model reads of one text.
    """
    stats = corpus.stats
    read_character_count = stats.count_characters(math.ceil(max_tokens * CHARACTERS_PER_TOKEN))
    character_count = max(
        read_character_count,
        stats.count_characters(_MAX_FULL_TEXT_LENGTH) / _UNREAD_TEXT_BUDGET_FACTOR,
    )
    fraction = min(MAX_SAMPLE_DOCUMENTS / stats.row_count, MAX_SAMPLE_CHARACTERS / character_count)
    sample = prediction_store.sample_rows(corpus.name, fraction)
    return sample.sort_by([("hash", "ascending"), ("row", "ascending")])


def reload_texts(
    prediction_tables: Sequence[pa.Table], corpora: Sequence[Corpus], tokenizer: WordTokenizer
) -> list[TokenizedRows]:
    """Read and tokenize the texts of each table in `prediction_tables` from `corpora`.

    A row that occurs in several tables is tokenized once.
    """
    keys = pa.concat_tables(
        predictions.select(["corpus", "row"]) for predictions in prediction_tables
    )
    tables, documents = [], []
    for table in _read_rows(keys, corpora):
        documents += (table_documents := tokenizer(table))
        texts = list(map(_drop_unread_end, table["text"].to_pylist(), table_documents))
        tables.append(table.drop_columns("text").append_column("text", pa.array(texts)))
    examples = pa.concat_tables(tables).combine_chunks()
    index_by_key = {key: example_index for example_index, key in enumerate(list_row_keys(examples))}

    def attach_texts(rows: pa.Table) -> TokenizedRows:
        """Return `rows` with their reloaded `EXAMPLE_COLUMNS` and tokenized documents."""
        example_indices = [index_by_key[key] for key in list_row_keys(rows)]
        rows = rows.rename_columns({"aspect": "term"})
        for name in EXAMPLE_COLUMNS:
            rows = rows.append_column(name, examples[name].take(np.array(example_indices, int)))
        return TokenizedRows(rows, [documents[example_index] for example_index in example_indices])

    return list(map(attach_texts, prediction_tables))


def truncate_long_texts(rows: pa.Table, tokenizer: WordTokenizer) -> pa.Table:
    """Elide the unread parts of each very long `text`. The span columns then no longer match it."""
    texts = rows["text"].to_pylist()
    for index, text in enumerate(texts):
        if len(text) > _MAX_FULL_TEXT_LENGTH:
            (document,) = tokenizer(rows.slice(index, 1))
            stripped = tokenizer.strip_text(text, document.word_spans.max(initial=0))
            spans = [stripped.map_span_to_original(*span) for span in document.word_spans.tolist()]
            texts[index] = build_elided_text(text, chain.from_iterable(spans)).text
    return rows.set_column(rows.column_names.index("text"), "text", pa.array(texts, pa.string()))


def _read_rows(keys: pa.Table, corpora: Sequence[Corpus]) -> Iterator[pa.Table]:
    """Yield, in batches, the examples that the `corpus` and `row` columns of `keys` identify."""
    for corpus in corpora:
        if len(row_indices := keys.filter(pc.field("corpus") == corpus.name)["row"].to_numpy()):
            table = corpus.take_rows(row_indices).select(["corpus", "row", *EXAMPLE_COLUMNS])
            table = table.combine_chunks()
            for start in range(0, len(table), _TOKENIZE_BATCH_ROWS):
                yield table.take(np.arange(start, min(start + _TOKENIZE_BATCH_ROWS, len(table))))


def _drop_unread_end(text: str, document: WordAlignedDocument) -> str:
    """Replace the unread end of a very long `text` with an ellipsis, keeping the same tokens."""
    if len(text) <= _MAX_FULL_TEXT_LENGTH or document.excerpt_end in (None, len(text)):
        return text
    return text[: document.excerpt_end] + ELLIPSIS


def list_row_keys(rows: pa.Table) -> list[tuple[str, int]]:
    """Return the (corpus name, row index) key of each row."""
    return list(zip(rows["corpus"].to_pylist(), rows["row"].to_pylist(), strict=True))
