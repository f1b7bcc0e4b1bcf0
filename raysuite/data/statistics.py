"""Counts, fingerprints and a text sample of a corpus, which are merged from those of its slices."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.data.checksums import RunningChecksum, serialize_values
from raysuite.data.labels import merge_label_counts
from raysuite.data.readers.absa.records import UNMATCHED_OPINIONS_COLUMN
from raysuite.data.readers.columns import KEEP_PREFIX
from raysuite.data.schema import SPAN_COLUMNS

_SAMPLE_SIZE = 400
_SAMPLED_TEXT_LENGTH = 500


@dataclass
class CorpusStats:
    """Counts, fingerprints and a text sample, accumulated over the rows of a corpus."""

    row_count: int = 0  # usable rows only
    # Usable rows with opinions, and without a parse.
    annotated_row_count: int = 0
    unparsed_row_count: int = 0
    unmatched_opinion_count: int = 0  # opinion terms of usable rows that are not in their text
    # Rows of `data.extra`: usable ones that were added, and those withheld as leaks of dev or test.
    extra_row_count: int = 0
    withheld_row_count: int = 0
    relations: set[str] = field(default_factory=set)
    raw_label_counts: Counter[str] = field(default_factory=Counter)
    skip_counts: Counter[str] = field(default_factory=Counter)
    text_length_counts: Counter[int] = field(default_factory=Counter)  # character count: row count
    # Arrays of `row` values, in order. Annotated rows are usable and have opinions.
    skipped_rows: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)
    annotated_rows: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)
    _content: RunningChecksum = field(default_factory=RunningChecksum)
    _layout: RunningChecksum = field(default_factory=RunningChecksum)
    _sample: list[tuple[float, str]] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def from_tables(cls, tables: Iterable[pa.Table], batch_offsets: np.ndarray) -> "CorpusStats":
        """Return the statistics of `tables` from `add_row_indices`, which cover whole batches.

        `batch_offsets` has the first row of each batch of the readers. Resume manifests store the
        layout fingerprint, which reads each batch column by column.
        """
        stats = cls()

        def iter_layout_parts() -> Iterator[tuple[int, pa.Table]]:
            """Add each table, and yield its layout columns by batch, with the batch's index."""
            for examples in tables:
                stats.add_examples(examples)
                layout = examples.select(list(filter(_is_layout_column, examples.column_names)))
                batch_indices = batch_offsets.searchsorted(layout["row"].to_numpy(), "right")
                starts = np.flatnonzero(np.diff(batch_indices, prepend=-1))
                for start, stop in pairwise([*starts, len(layout)]):
                    yield batch_indices[start], layout[start:stop]

        for _, parts in groupby(iter_layout_parts(), lambda part: part[0]):
            for column in pa.concat_tables(table for _, table in parts).columns:
                stats._layout.add_bytes(serialize_values(column))
        return stats

    def add_examples(self, examples: pa.Table) -> None:
        """Update all statistics but the layout fingerprint with a table from `add_row_indices`."""
        usable_examples = examples.filter(examples["reason"].is_null())
        self.row_count += len(usable_examples)
        texts, row_indices = usable_examples["text"].to_pylist(), usable_examples["row"]
        self.text_length_counts.update(map(len, texts))
        self._update_sample(texts, row_indices.to_numpy())
        labels = usable_examples["label"].to_pylist()
        self.raw_label_counts.update(filter(None, labels))
        rows = zip(labels, texts, _serialize_spans(usable_examples), strict=True)
        self._content.add_bytes(
            "".join(f"{label}\0{text}\0{spans}" for label, text, spans in rows).encode()
        )
        self.annotated_row_count += len(usable_examples) - usable_examples["opinions"].null_count
        self.unparsed_row_count += usable_examples["parse"].null_count
        self.unmatched_opinion_count += (
            pc.sum(usable_examples[UNMATCHED_OPINIONS_COLUMN]).as_py() or 0
        )
        relations = pc.struct_field(pc.list_flatten(usable_examples["parse"]), "relation")
        self.relations.update(pc.unique(relations).to_pylist())
        self.skip_counts.update(examples["reason"].drop_null().to_pylist())
        if len(skipped_rows := examples["row"].filter(examples["reason"].is_valid())):
            self.skipped_rows.append(skipped_rows.to_numpy())
        if len(annotated_rows := row_indices.filter(usable_examples["opinions"].is_valid())):
            self.annotated_rows.append(annotated_rows.to_numpy())

    def extend(self, other: "CorpusStats") -> None:
        """Add the statistics of the rows that follow this object's rows."""
        self.row_count += other.row_count
        self.annotated_row_count += other.annotated_row_count
        self.unparsed_row_count += other.unparsed_row_count
        self.unmatched_opinion_count += other.unmatched_opinion_count
        self.relations |= other.relations
        self.raw_label_counts.update(other.raw_label_counts)
        self.skip_counts.update(other.skip_counts)
        self.text_length_counts.update(other.text_length_counts)
        self.skipped_rows += other.skipped_rows
        self.annotated_rows += other.annotated_rows
        self._content.extend(other._content)
        self._layout.extend(other._layout)
        self._sample = sorted([*self._sample, *other._sample])[:_SAMPLE_SIZE]

    def get_text_sample(self) -> list[str]:
        """Return the beginnings of some texts, drawn uniformly from all usable rows."""
        return [text for _, text in self._sample]

    def count_characters(self, max_text_length: int) -> int:
        """Return the number of characters if each text is cut to `max_text_length`."""
        lengths = self.text_length_counts.items()
        return sum(min(length, max_text_length) * count for length, count in lengths)

    def _update_sample(self, texts: list[str], row_indices: np.ndarray) -> None:
        """Update the reservoir sample with `texts`, keeping those with the smallest random keys."""
        seed = int(row_indices[0]) if texts else 0
        keys = np.random.default_rng(seed).random(len(texts))
        candidates = [
            (float(keys[index]), texts[index][:_SAMPLED_TEXT_LENGTH])
            for index in keys.argsort()[:_SAMPLE_SIZE]
        ]
        self._sample = sorted([*self._sample, *candidates])[:_SAMPLE_SIZE]

    @property
    def fingerprint(self) -> int:
        """A CRC-32 of the usable rows' texts, labels and spans, in order."""
        return self._content.value

    @property
    def layout_fingerprint(self) -> int:
        """A CRC-32 of every row's index, reason, id and kept columns."""
        return self._layout.value

    @property
    def character_count(self) -> int:
        return sum(length * count for length, count in self.text_length_counts.items())

    @property
    def label_counts(self) -> dict[str, int]:
        """The number of usable rows per label, with spelling variants merged."""
        return merge_label_counts(self.raw_label_counts)

    @property
    def total_row_count(self) -> int:
        """The number of usable and skipped rows."""
        return self.row_count + self.skip_counts.total()


def _is_layout_column(name: str) -> bool:
    return name in ("row", "reason", "id") or name.startswith(KEEP_PREFIX)


def _serialize_spans(examples: pa.Table) -> list[str]:
    """Return each row's span columns as a string to fingerprint, empty if it has no spans."""
    spans = examples.select(SPAN_COLUMNS.names)
    if all(column.null_count == len(column) for column in spans.columns):
        return [""] * len(spans)
    return [str(row) if any(row.values()) else "" for row in spans.to_pylist()]
