"""Tokenizing training rows, selecting their IEGA annotations and applying repair transforms."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa

from raysuite.config.schema import Settings
from raysuite.data.corpus import Corpus
from raysuite.data.labels import get_label_indices
from raysuite.data.schema import NO_WORD, TokenizedDocument
from raysuite.data.tokenization import WordTokenizer
from raysuite.training.job import TrainingJob
from raysuite.training.repair import RepairTransform

_EMPTY_INDICES = np.empty(0, dtype=np.int32)

TOKEN_COLUMNS = [field.name for field in fields(TokenizedDocument)]


def count_supervised_rows(annotated_row_count: int, fraction: float) -> int:
    """Return `fraction` of `annotated_row_count`, rounded up, ignoring floating-point error."""
    return math.ceil(round(annotated_row_count * fraction, 6))


@dataclass(frozen=True)
class AnnotationSelection:
    """The training rows whose opinion words IEGA supervises."""

    row_indices: np.ndarray  # sorted indices of the selected rows in the corpus
    shuffle_seed: int | None = None  # set for the `iega.shuffled` control

    @classmethod
    def create_empty(cls) -> "AnnotationSelection":
        return cls(_EMPTY_INDICES)

    @classmethod
    def from_corpus(cls, corpus: Corpus, settings: Settings) -> "AnnotationSelection":
        """Sample `iega.fraction` of the annotated rows of `corpus`.

        For a given seed, the sample of a smaller fraction is a subset of that of a larger one.
        """
        iega, seed = settings.iega, settings.train.seed
        if not iega.fraction:
            return cls.create_empty()
        shuffled_indices = np.random.default_rng(seed).permutation(corpus.find_annotated_rows())
        selected_indices = shuffled_indices[
            : count_supervised_rows(len(shuffled_indices), iega.fraction)
        ]
        return cls(np.sort(selected_indices), seed if iega.shuffled else None)

    def filter_opinions(self, table: pa.Table) -> pa.Table:
        """Return the token table with empty `opinions` for all rows that are not selected.

        With `shuffle_seed`, each selected row gets equally many random words of its text instead.
        """
        is_selected = np.isin(table["row"].to_numpy(), self.row_indices)
        if self.shuffle_seed is None:
            opinions = table["opinions"].filter(is_selected).combine_chunks()
        else:
            selected_rows = table.select(["row", "word_index", "opinions"]).filter(is_selected)
            columns = (column.to_numpy() for column in selected_rows.columns)
            opinions = pa.array(map(self._draw_random_words, *columns), pa.large_list(pa.int32()))
        offsets = np.zeros(len(table) + 1, dtype=np.int64)
        offsets[1:][is_selected] = opinions.value_lengths().to_numpy()
        column = pa.LargeListArray.from_arrays(offsets.cumsum(), opinions.flatten())
        return table.drop_columns("opinions").append_column("opinions", column)

    def _draw_random_words(
        self, row_index: int, word_index: np.ndarray, opinions: np.ndarray
    ) -> np.ndarray:
        """Return as many sorted random word indices of a row as it has `opinions`."""
        assert self.shuffle_seed is not None
        rng = np.random.default_rng([self.shuffle_seed, row_index])
        return np.sort(rng.permutation(word_index.max(initial=NO_WORD) + 1)[: len(opinions)])


@dataclass(frozen=True)
class TokenizedRows:
    """A batch of tokenized training rows with their label indices and opinion words."""

    row_indices: np.ndarray  # indices in the corpus
    labels: np.ndarray
    documents: list[TokenizedDocument]
    opinions: list[np.ndarray]  # per row, the indices of the words that IEGA supervises

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lengths(self) -> np.ndarray:
        """Return each row's token count."""
        return np.array([len(document) for document in self.documents], dtype=np.int64)

    @property
    def is_annotated(self) -> np.ndarray:
        """Return a mask of the rows that have opinion words."""
        return np.array([len(word_indices) > 0 for word_indices in self.opinions], dtype=bool)

    def take(self, indices: np.ndarray) -> "TokenizedRows":
        """Return the rows at `indices` of this batch."""
        documents = [self.documents[index] for index in indices]
        opinions = [self.opinions[index] for index in indices]
        return TokenizedRows(self.row_indices[indices], self.labels[indices], documents, opinions)


def build_token_table(
    examples: pa.Table,
    documents: list[TokenizedDocument],
    opinions: list[np.ndarray | None],
    labels: list[str],
) -> pa.Table:
    """Return an Arrow table of each example's row index, label index, tokens and opinion words.

    It keeps all opinion words. `AnnotationSelection.filter_opinions` selects among them.
    """
    list_columns = {
        name: [getattr(document, name) for document in documents] for name in TOKEN_COLUMNS
    }
    list_columns["opinions"] = [
        [] if word_indices is None else word_indices for word_indices in opinions
    ]
    return pa.table(
        {
            "row": examples["row"],
            "label": pa.array(get_label_indices(examples["label"].to_pylist(), labels), pa.int64()),
            **{
                name: pa.array(values, pa.large_list(pa.int32()))
                for name, values in list_columns.items()
            },
        }
    )


@dataclass(frozen=True)
class RowTokenizer:
    """Tokenizes the examples of a job. The tokenizer loads lazily, in the process that uses it."""

    job: TrainingJob
    annotation_selection: AnnotationSelection
    applies_repair: bool = False
    epoch: int = 0  # changes the random draws of a repair

    def tokenize_examples(self, examples: pa.Table) -> pa.Table:
        """Return the token table of `examples`, with the repair and annotation selection applied.

        `examples` must contain only usable rows.
        """
        documents = self._tokenizer(examples)
        token_sequences = [document.tokens for document in documents]
        opinions = [document.opinions for document in documents]
        if self.applies_repair:
            repaired_rows = list(
                map(self._repair_transform, examples["row"].to_pylist(), documents)
            )
            token_sequences = [repaired_row[0] for repaired_row in repaired_rows]
            opinions = [repaired_row[1] for repaired_row in repaired_rows]
        table = build_token_table(examples, token_sequences, opinions, self.job.labels)
        uses_penalty = self.applies_repair and self.job.settings.repair.method == "penalty"
        return table if uses_penalty else self.annotation_selection.filter_opinions(table)

    @cached_property
    def _repair_transform(self) -> RepairTransform:
        settings = self.job.settings
        method, seed = str(settings.repair.method), settings.train.seed + (self.epoch << 64)
        return RepairTransform(
            self.job.repaired_words, method, seed, self._tokenizer, self.job.substitution_groups
        )

    @cached_property
    def _tokenizer(self) -> WordTokenizer:
        return self.job.load_tokenizer()
