"""The request and result types of scoring, which the driver can import without torch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from raysuite.config.resolved import ResolvedAuditSettings
from raysuite.config.schema import ATTENTION_METHODS, AuditSettings
from raysuite.data.corpus import Corpus, filter_usable_rows
from raysuite.data.occurrences import TokenizedTexts
from raysuite.data.text import build_elided_text
from raysuite.data.tokenization import WordTokenizer
from raysuite.explanations.faithfulness import TOP_K_VALUES, compute_baseline_sample_fraction

RANDOM_RANKING = "random"

_MAX_SAMPLES_PER_LABEL = 2
_MAX_MISCLASSIFIED_SAMPLES = 3
_MAX_SAMPLES_PER_CORPUS = 24


@dataclass(frozen=True)
class FaithfulnessConfig:
    """Selects the faithfulness tests for a labeled corpus. The default gives flip rates only."""

    corpus: str
    compared_methods: tuple[str, ...] = ()  # rankings to test in addition to `audit.method`
    deleted_word_counts: tuple[int, ...] = TOP_K_VALUES  # values of k for top-k deletion
    retained_word_counts: tuple[int, ...] = ()  # values of k for keeping only the top k words
    sample_fraction: float = 1.0  # the fraction of the corpus's rows to test

    @classmethod
    def with_all_metrics(cls, corpus: str, settings: AuditSettings) -> "FaithfulnessConfig":
        """Return a config with every deletion and retention test, and the rankings to compare."""
        default_methods: tuple[str, ...] = (
            (RANDOM_RANKING,)
            if settings.method in ATTENTION_METHODS
            else ("attention", RANDOM_RANKING)
        )
        if settings.method == "signed_gradient":  # shows IEGA's effect on misclassified rows too
            default_methods = ("gradient_x_input", *default_methods)
        requested_methods = default_methods if settings.compare is None else settings.compare
        compared_methods = tuple(
            name for name in dict.fromkeys(requested_methods) if name != settings.method
        )
        return cls(corpus, compared_methods, tuple(range(1, max(TOP_K_VALUES) + 1)), TOP_K_VALUES)

    @classmethod
    def from_corpus(cls, corpus: Corpus, settings: AuditSettings) -> "FaithfulnessConfig":
        """Return the default config for `corpus`, limited to `audit.edited_rows` rows.

        Only aspect data, annotated data and `audit.compare` enable all metrics, because on long
        documents they cost more than the rest of an audit.
        """
        needs_all_metrics = (
            corpus.task == "aspect"
            or corpus.stats.annotated_row_count
            or settings.compare is not None
        )
        config = (
            cls.with_all_metrics(corpus.name, settings) if needs_all_metrics else cls(corpus.name)
        )
        return config.with_row_limit(corpus, settings)

    def with_row_limit(self, corpus: Corpus, settings: AuditSettings) -> "FaithfulnessConfig":
        """Return a copy that samples about `audit.edited_rows` rows of `corpus`.

        An annotated corpus is not sampled, because a sample could miss most annotated rows.
        """
        fraction = (
            1.0
            if corpus.stats.annotated_row_count
            else settings.edited_rows / corpus.stats.row_count
        )
        return replace(self, sample_fraction=min(fraction, 1.0))


@dataclass(frozen=True)
class ScoringRequest:
    """Specifies what to compute for each block, in addition to predictions."""

    audit: ResolvedAuditSettings
    summed_units: tuple[str, ...] = ()  # the units to gather word sums for
    faithfulness_config: FaithfulnessConfig | None = None
    is_audit: bool = False  # adds the report's sample documents and concept-masked predictions
    # The fraction of rows in the baseline check, by corpus name.
    baseline_check_fractions: Mapping[str, float] = field(default_factory=dict)
    # Corpora whose label set differs from the model's. A common label name may differ in meaning.
    label_mismatch_corpora: tuple[str, ...] = ()

    @property
    def needs_signatures(self) -> bool:
        """Whether rows get near-duplicate signatures, which a plain prediction does not use."""
        return bool(self.summed_units or self.baseline_check_fractions)

    def get_faithfulness_config(self, corpus: str) -> FaithfulnessConfig | None:
        """Return the faithfulness config if it applies to `corpus`, and otherwise None."""
        return (
            self.faithfulness_config
            if self.faithfulness_config and self.faithfulness_config.corpus == corpus
            else None
        )

    def with_baseline_check(self, corpus: Corpus) -> "ScoringRequest":
        """Return a copy that also runs the baseline check on `corpus`.

        The check reuses the rows of the faithfulness tests, or else takes its own sample.
        """
        config = self.get_faithfulness_config(corpus.name)
        fraction = (
            config.sample_fraction
            if config
            else compute_baseline_sample_fraction(corpus.stats.row_count)
        )
        return replace(
            self, baseline_check_fractions={**self.baseline_check_fractions, corpus.name: fraction}
        )

    def estimate_extra_forward_passes(self, corpus: str) -> float:
        """Return the approximate mean number of deletion forward passes per row of `corpus`."""
        config = self.get_faithfulness_config(corpus)
        deletion_pass_count = (
            len(config.deleted_word_counts)
            * (1 + len(config.compared_methods))
            * config.sample_fraction
            if config
            else 0
        )
        return deletion_pass_count + self.baseline_check_fractions.get(corpus, 0) * (
            1 if deletion_pass_count else 2
        )


@dataclass(frozen=True)
class TokenizedBlock:
    """A block of examples with the tokenization of its usable rows."""

    examples: pa.Table
    texts: TokenizedTexts | None  # the examples without a skip `reason`, or None if there are none

    @classmethod
    def from_examples(
        cls, examples: pa.Table, tokenizer: WordTokenizer, request: ScoringRequest
    ) -> "TokenizedBlock":
        """Tokenize the usable rows of `examples` for every unit that `request` needs."""
        usable_examples = filter_usable_rows(examples)
        units = [request.audit.unit, *request.summed_units]
        return cls(
            examples,
            TokenizedTexts.from_examples(usable_examples, tokenizer, units)
            if len(usable_examples)
            else None,
        )


@dataclass(frozen=True)
class ScoredBlock:
    """The predictions and partial sums of a block. Only the few `samples` have per-token data."""

    predictions: pa.Table  # a row per example, in order, with nulls where it was not scored
    document_sums: pa.Table | None = None
    word_sums: pa.Table | None = None
    metric_sums: pa.Table | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)
    kernels: list[dict[str, Any]] = field(default_factory=list)  # distinct `Scorer.kernels`
    token_count: int = 0  # tokens that the encoder processed, without padding
    seconds: float = 0.0

    @property
    def corpus(self) -> str:
        """Return the name of the corpus that the block's rows belong to."""
        return self.predictions["corpus"][0].as_py()


def merge_kernel_records(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the distinct records in order. Different GPU types may run different kernels."""
    return list({repr(record): record for record in records}.values())


def select_report_samples(candidates: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Select a few misclassified documents, and a few others per label, for the report.

    Each candidate has `corpus`, `row`, `hash`, `prediction` and `mistake`. Candidates are taken in
    order of text hash, so the selection does not depend on block boundaries.
    """
    group_counts: Counter[tuple[str, str | None]] = Counter()
    shortlist = []
    for candidate in sorted(candidates, key=lambda sample: (sample["hash"], sample["row"])):
        group_key = candidate["corpus"], None if candidate["mistake"] else candidate["prediction"]
        group_counts[group_key] += 1
        if group_counts[group_key] <= (
            _MAX_MISCLASSIFIED_SAMPLES if candidate["mistake"] else _MAX_SAMPLES_PER_LABEL
        ):
            shortlist.append(candidate)
    # The per-corpus limit keeps misclassified samples first, then labels in alphabetical order.
    shortlist.sort(key=lambda sample: (not sample["mistake"], sample["prediction"]))
    corpus_counts: Counter[str] = Counter()
    selected = []
    for candidate in shortlist:
        corpus_counts[candidate["corpus"]] += 1
        if corpus_counts[candidate["corpus"]] <= _MAX_SAMPLES_PER_CORPUS:
            selected.append(candidate)
    return selected


def strip_unread_text(description: dict[str, Any]) -> dict[str, Any]:
    """Return `description` without the text far from what the model read, with spans remapped."""
    words = description["words"]
    boundaries = [word[key] for word in words for key in ("start", "end")]
    elided = build_elided_text(description["text"], boundaries)

    def map_span(span: dict[str, Any]) -> dict[str, Any]:
        """Return `span` with its offsets mapped into the elided text."""
        return span | {key: elided.map_index(span[key]) for key in ("start", "end")}

    opinions = [span for span in description["opinions"] if elided.contains(span["start"])]
    return description | {
        "text": elided.text,
        "aspect": description["aspect"] and map_span(description["aspect"]),
        "opinions": list(map(map_span, opinions)),
        "words": list(map(map_span, words)),
    }
