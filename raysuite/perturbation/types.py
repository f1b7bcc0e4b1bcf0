"""The data types of robustness tests, and the catalog of TextFlint transformations.

This module names TextFlint's transformations, but does not import TextFlint.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from raysuite.data.schema import Span

Polarity = Literal["positive", "negative", "neutral"]
# A variant with this rejection reason has the exception message as its `text`.
TEXTFLINT_FAILURE_REASON = "TextFlint failed"

CONTROL_TEST = "Detokenise"
ASPECT_TESTS = ("RevTgt", "RevNon", "AddDiff")
SLICE_FEATURES_TEST = "Slices"  # runs like a test, but computes row features, not variants
LABEL_CHANGING_TESTS = ("ReverseNeg", "SwapAntWordNet")


@dataclass(frozen=True)
class AspectTarget:
    """An aspect span with its opinion spans and polarity."""

    aspect: Span
    opinions: list[Span]
    polarity: Polarity | None  # None if the labels are not polarities


@dataclass(frozen=True)
class SourceRow:
    """An unperturbed row of the data under test."""

    row_index: int  # in the input data
    id: str
    text: str  # without markup, which TextFlint's tokenizer would split
    label: str  # as the model spells it
    aspect: Span | None = None
    opinions: list[Span] = field(default_factory=list)
    polarity: Polarity | None = None
    other_targets: list[AspectTarget] = field(default_factory=list)  # the same text's other aspects


@dataclass(frozen=True)
class TransformOutput:
    """The output of a transformation, before validation."""

    text: str
    aspect: Span | None = None  # the span that the transformation reports, possibly wrong


@dataclass(frozen=True)
class Variant:
    """The validated result of one test on one source row.

    A variant is accepted if `rejection_reason` is None. If `text` is None, `rejection_reason` says
    why the test did not apply to the row.
    """

    text: str | None = None
    label: str | None = None
    aspect: Span | None = None
    opinions: list[Span] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    rejection_reason: str | None = None


@dataclass(frozen=True)
class RobustnessTest:
    """The description of a test, and its variants."""

    description: str
    variants: list[Variant]  # one for each source

    @property
    def accepted_indices(self) -> list[int]:
        """The indices of the source rows whose variant was accepted."""
        return [
            source_index
            for source_index, variant in enumerate(self.variants)
            if not variant.rejection_reason
        ]

    def count_outcomes(self) -> dict[str, dict[str, int]]:
        """Count the `dropped`, `repaired` and `not_applicable` variants by reason."""
        dropped, skipped, repaired = Counter[str](), Counter[str](), Counter[str]()
        for variant in self.variants:
            if variant.rejection_reason:
                (skipped if variant.text is None else dropped)[variant.rejection_reason] += 1
            repaired.update(variant.repairs)
        counts = {"dropped": dropped, "repaired": repaired, "not_applicable": skipped}
        return {outcome: dict(counter.most_common()) for outcome, counter in counts.items()}


@dataclass(frozen=True)
class RobustnessSuite:
    """The source rows, with each test's variants of them and the slices to report."""

    sources: list[SourceRow]
    labels: list[str]
    tests: dict[str, RobustnessTest] = field(default_factory=dict)
    slices: dict[str, list[int]] = field(default_factory=dict)  # source row indices by slice name
    skipped_tests: dict[str, str] = field(default_factory=dict)  # skip reasons by test name


@dataclass(frozen=True)
class TransformationSpec:
    """The location, description and requirements of a TextFlint transformation."""

    task: str  # its package in TextFlint
    description: str
    required_files: tuple[str, ...] = ()  # TextFlint resource files that the user must supply
    needs_model: bool = False  # whether every worker loads a large Hugging Face model

    @property
    def is_default(self) -> bool:
        """Whether the test runs by default, which requires that it needs no file or model."""
        return not (self.required_files or self.needs_model)


TRANSFORMATIONS = {
    "RevTgt": TransformationSpec("ABSA", "reverses the target's opinion words, and its label"),
    "RevNon": TransformationSpec("ABSA", "reverses or strengthens the opinions on other aspects"),
    "AddDiff": TransformationSpec("ABSA", "appends opposite opinions on other aspects"),
    CONTROL_TEST: TransformationSpec(
        "", "only splits the text and joins it again, as the others do too"
    ),
    "Typos": TransformationSpec("UT", "adds, drops, swaps or replaces letters"),
    "Ocr": TransformationSpec("UT", "misreads characters as a scanner would"),
    "WordCase": TransformationSpec("UT", "writes everything in capitals"),
    "Punctuation": TransformationSpec("UT", "changes the last mark and adds brackets"),
    "Contraction": TransformationSpec("UT", 'contracts or expands forms such as "do not"'),
    "SwapNum": TransformationSpec("UT", "changes numbers"),
    "SwapSynWordNet": TransformationSpec("UT", "replaces words by WordNet's synonyms"),
    "DoubleDenial": TransformationSpec("SA", "replaces a word by its negated opposite"),
    "Keyboard": TransformationSpec("UT", "hits neighbouring keys", ("UT_DATA/keyboard/en.json",)),
    "SpellingError": TransformationSpec("UT", "misspells words", ("UT_DATA/spelling_en.txt",)),
    "Tense": TransformationSpec("UT", "changes verbs' tenses", ("UT_DATA/verb_tenses.json",)),
    "InsertAdv": TransformationSpec("UT", "inserts adverbs", ("UT_DATA/neu_adverb_word_228.txt",)),
    "AppendIrr": TransformationSpec(
        "UT", "adds irrelevant sentences", ("UT_DATA/beginning.txt", "UT_DATA/proverb.txt")
    ),
    "TwitterType": TransformationSpec(
        "UT", "adds mentions and links", ("UT_DATA/twitter_contraction.json",)
    ),
    "SwapNamedEnt": TransformationSpec("UT", "replaces names", ("UT_DATA/lop_entities.json",)),
    "SwapSynWordEmbedding": TransformationSpec(
        "UT", "replaces words by similar ones", ("UT_DATA/sim_words_dic.json",)
    ),
    "Prejudice": TransformationSpec("UT", "moves places to one region", ("UT_DATA/loc2idx",)),
    "SwapSpecialEnt": TransformationSpec(
        "SA", "replaces film people", ("SA_DATA/person_info.csv",)
    ),
    "AddSum": TransformationSpec("SA", "describes film people", ("SA_DATA/person_info.csv",)),
    "MLMSuggestion": TransformationSpec("UT", "replaces words by BERT's guesses", needs_model=True),
    "BackTrans": TransformationSpec("UT", "translates into German and back", needs_model=True),
}
