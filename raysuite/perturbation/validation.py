"""Validation of each transformation output against its source row.

Unambiguous defects are repaired. An output whose label is uncertain is rejected. The checks use
only English word lists and the data's annotations, never a model under test. Each `_check_*`
function returns a rejection reason, or None if the output passes.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from raysuite.data.text import DiffTokens, TextAlignment, has_words
from raysuite.perturbation.types import (
    ASPECT_TESTS,
    CONTROL_TEST,
    TRANSFORMATIONS,
    Polarity,
    SourceRow,
    TransformOutput,
    Variant,
)
from raysuite.storage.fingerprints import hash_repr

_NEGATION_PATTERN = re.compile(
    r"no|not|n['’]?t|never|none|nothing|nobody|nowhere|neither|nor|without|hardly|barely|scarcely"
    r"|cannot|(do|does|did|is|was|are|were|wo|ca|could|would|should)nt",
    re.IGNORECASE,
)
_NEGATION_CACHE_SIZE = 65_536

POLARITY_SIGNS = {"positive": 1, "negative": -1}
_NEGATION_WINDOW = 3
_MIN_AGREEMENT = 0.6  # |positive votes − negative votes| / all votes
_MIN_VOTE_MARGIN = 2
# A word counts as an opinion word everywhere if this fraction of its occurrences is annotated.
_MIN_ANNOTATED_FRACTION = 0.25

_CLAUSE_BREAK_PATTERN = re.compile(r"[,.;:!?()]|but|although|though|while|however")
_COPULA_PATTERN = re.compile(r"is|are|was|were|s|re")
# Function words, which express no sentiment on their own.
_FUNCTION_WORD_PATTERN = re.compile(
    r"\W|an?|the|this|that|these|its?|i|we|they|my|our|their|is|are|was|were|s|re|m|ve|has|have|had"
    r"|do|does|did|and|but|of|in|on|at|to|for|with|here|there|also|as|very|really|so|quite|not|n't"
)
_MAX_UNANNOTATED_WORDS = 1
_HYPOTHETICAL_WORDS = ("could", "should", "would", "wish", "wished", "if")
_NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "dis", "non")
_ASPECT_STOPWORD_PATTERN = re.compile(r"\W|an?|the|and|with|for|of|in|on|to|at|s")

UNCHANGED_VARIANT = Variant(rejection_reason="nothing to change")
_MAX_CHARACTERS = 50_000  # alignment takes quadratic time in the worst case
_DELETE_MARKER = "DELETE"
_CASE_AND_SPACING_TESTS = (CONTROL_TEST, "WordCase")  # alignment ignores case and whitespace
_RATING_PATTERN = re.compile(
    r"\d+ (- )?stars?\b|\d+ (/|out of) \d+|\b(give|gave|giving|rat|scor|deserv)\w* (\S+ ){0,4}\d+"
)


@lru_cache(maxsize=_NEGATION_CACHE_SIZE)
def is_negation(word: str) -> bool:
    """Return whether `word` is an English negation, such as "not", "never" or "dont"."""
    return _NEGATION_PATTERN.fullmatch(word) is not None


def count_negations(words: Iterable[str]) -> int:
    return sum(map(is_negation, words))


@dataclass(frozen=True)
class OpinionLexicon:
    """The opinion words and their polarities, derived from the data's annotations."""

    # Maps the positive label to the negative label, and vice versa.
    opposite_labels: dict[str, str] = field(default_factory=dict)
    word_signs: dict[str, int] = field(default_factory=dict)  # 1 for positive, -1 for negative
    opinion_words: dict[str, None] = field(default_factory=dict)  # an ordered set

    @classmethod
    def from_sources(
        cls, sources: Iterable[SourceRow], polarities: dict[str, Polarity]
    ) -> "OpinionLexicon":
        """Build the lexicon from the single-word opinion spans of `sources`.

        Each span without a nearby negation votes for its row's polarity. The lexicon is empty if
        `polarities` is empty.
        """
        if not polarities:
            return cls()
        vote_margins, vote_counts, occurrence_counts, annotation_counts = (
            Counter[str]() for _ in range(4)
        )
        annotated_texts: dict[str, tuple[DiffTokens, set[int]]] = {}
        for source in sources:
            if source.opinions and source.text not in annotated_texts:
                annotated_texts[source.text] = DiffTokens(source.text), set()
            for span in source.opinions:
                tokens, opinion_indices = annotated_texts[source.text]
                opinion_range = tokens.find_overlapping_tokens(span)
                context_words = tokens.get_words(
                    range(opinion_range.start - _NEGATION_WINDOW, opinion_range.stop)
                )
                if len(opinion_range) == 1:
                    opinion_indices.add(opinion_range.start)
                    if source.polarity in POLARITY_SIGNS and not count_negations(context_words):
                        opinion_word = tokens.words[opinion_range.start]
                        vote_margins[opinion_word] += POLARITY_SIGNS[source.polarity]
                        vote_counts[opinion_word] += 1
        for tokens, opinion_indices in annotated_texts.values():
            occurrence_counts.update(tokens.words)
            annotation_counts.update(tokens.words[word_index] for word_index in opinion_indices)
        label_by_polarity = {polarity: label for label, polarity in polarities.items()}
        return cls(
            {
                label_by_polarity["positive"]: label_by_polarity["negative"],
                label_by_polarity["negative"]: label_by_polarity["positive"],
            },
            {
                word: 1 if vote_margins[word] > 0 else -1
                for word in sorted(vote_counts)
                if abs(vote_margins[word])
                >= max(_MIN_AGREEMENT * vote_counts[word], _MIN_VOTE_MARGIN)
            },
            dict.fromkeys(
                word
                for word in sorted(annotation_counts)
                if annotation_counts[word] >= _MIN_ANNOTATED_FRACTION * occurrence_counts[word]
            ),
        )


def _check_reversed_target(
    source: SourceRow, alignment: TextAlignment, lexicon: OpinionLexicon
) -> str | None:
    """Return why a RevTgt output may not have the opposite label, or None.

    Replacing an opinion word reverses only a simple statement. Any other content words may still
    express the original sentiment.
    """
    before = alignment.before
    for span in source.opinions:
        if rejection_reason := _check_opinion_reversal(
            before.find_overlapping_tokens(span), source, alignment, lexicon
        ):
            return rejection_reason
    spans = [
        *source.opinions,
        *(span for other_target in source.other_targets for span in other_target.opinions),
    ]
    spans += filter(
        None, [source.aspect, *(other_target.aspect for other_target in source.other_targets)]
    )
    annotated_indices = {
        word_index for span in spans for word_index in before.find_overlapping_tokens(span)
    }
    unannotated_words = [
        word for word_index, word in enumerate(before.words) if word_index not in annotated_indices
    ]
    if any(word in lexicon.opinion_words for word in unannotated_words):
        return "an unmarked opinion word stays as it was"
    if (
        sum(not _FUNCTION_WORD_PATTERN.fullmatch(word) for word in unannotated_words)
        > _MAX_UNANNOTATED_WORDS
    ):
        return "the rest of the text may still carry the old sentiment"
    return _check_inserted_but(source, alignment)


def _check_opinion_reversal(
    opinion_range: range, source: SourceRow, alignment: TextAlignment, lexicon: OpinionLexicon
) -> str | None:
    """Return why the opinion at the tokens `opinion_range` may not be reversed, or None."""
    before = alignment.before
    edits = [edit for edit in alignment.diff_ops if edit.has_overlap(opinion_range)]
    if not edits:
        return "an opinion word was not reversed"
    clause = _get_clause_prefix(before, opinion_range)
    if any(word in _HYPOTHETICAL_WORDS for word in clause):
        return "a wish or a supposition"
    removed_words = [word for edit in edits for word in before.get_words(edit.removed)]
    added_words = [word for edit in edits for word in alignment.after.get_words(edit.added)]
    if count_negations(clause) > count_negations(removed_words):
        return "a double negation"
    sign = POLARITY_SIGNS[source.polarity or ""] * (-1 if count_negations(removed_words) else 1)
    opinion_words = [
        word
        for word in before.get_words(opinion_range)
        if not _FUNCTION_WORD_PATTERN.fullmatch(word)
    ]
    if not opinion_words or any(lexicon.word_signs.get(word) != sign for word in opinion_words):
        return "an opinion word is not known to carry the label"
    if count_negations(added_words) > count_negations(removed_words):
        # Negating a negative opinion reverses it only after a copula: "the staff was not rude" is
        # positive, but "a not nightmare" is not.
        if sign < 0 and not any(
            map(_COPULA_PATTERN.fullmatch, clause[-len(opinion_range) - 1 : -len(opinion_range)])
        ):
            return "a negated complaint that is no praise"
    elif not count_negations(removed_words) and not _is_antonym_pair(
        removed_words[-1:], added_words[-1:], lexicon
    ):
        return "an antonym that may not be the opposite"
    return None


def _check_inserted_but(source: SourceRow, alignment: TextAlignment) -> str | None:
    """Return a rejection reason if a new "but" separates the aspect from its opinion, or None.

    For example, "the pasta but the wine are poor" no longer says which of the two is poor.
    """
    assert source.aspect is not None
    before, after = alignment.before, alignment.after
    shared_opinion_aspects = [
        other_target.aspect
        for other_target in source.other_targets
        if any(opinion_span in source.opinions for opinion_span in other_target.opinions)
    ]
    target_indices = [
        word_index
        for span in (source.aspect, *source.opinions, *shared_opinion_aspects)
        for word_index in before.find_overlapping_tokens(span)
    ]
    for edit in alignment.diff_ops:
        if "but" in after.get_words(edit.added) and min(target_indices) < edit.removed.start < max(
            target_indices
        ):
            return 'a new "but" parts the target from its opinion'
    return None


def _is_antonym_pair(
    removed_words: list[str], added_words: list[str], lexicon: OpinionLexicon
) -> bool:
    """Return whether two words differ by a negating prefix or have opposite lexicon signs.

    Each list has at most one word.
    """
    if not removed_words or not added_words:
        return False
    shorter, longer = sorted(removed_words + added_words, key=len)
    is_prefixed = any(longer == prefix + shorter for prefix in _NEGATING_PREFIXES)
    return is_prefixed or lexicon.word_signs.get(shorter, 0) * lexicon.word_signs.get(longer, 0) < 0


def _check_reversed_non_targets(
    source: SourceRow, alignment: TextAlignment, lexicon: OpinionLexicon
) -> str | None:
    """Return why a RevNon output may have changed the target's own opinion, or None."""
    before, after = alignment.before, alignment.after
    for span in source.opinions:
        opinion_range = before.find_overlapping_tokens(span)
        aligned_span = alignment.map_unchanged_span(span)
        if not aligned_span or any(edit.has_overlap(opinion_range) for edit in alignment.diff_ops):
            return "the target's own opinion was changed"
        clauses = (
            _get_clause_prefix(before, opinion_range),
            _get_clause_prefix(after, after.find_overlapping_tokens(aligned_span)),
        )
        if count_negations(clauses[0]) != count_negations(clauses[1]):
            return "a negation may reach the target's opinion"
    return _check_inserted_but(source, alignment)


def _check_added_aspects(
    source: SourceRow, alignment: TextAlignment, lexicon: OpinionLexicon
) -> str | None:
    """Return a rejection reason if the clause that AddDiff added names the target, or None."""
    assert source.aspect is not None
    target_stems = _extract_content_stems(
        alignment.before.get_words(alignment.before.find_overlapping_tokens(source.aspect))
    )
    added_stems = _extract_content_stems(
        [word for edit in alignment.diff_ops for word in alignment.after.get_words(edit.added)]
    )
    return "the added clause names the target" if target_stems & added_stems else None


def _get_clause_prefix(tokens: DiffTokens, opinion_range: range) -> list[str]:
    """Return the words from the start of the opinion's clause to the end of the opinion.

    A negation among these words may apply to the opinion.
    """
    break_indices = (
        word_index
        for word_index in range(opinion_range.start)
        if _CLAUSE_BREAK_PATTERN.fullmatch(tokens.words[word_index])
    )
    return tokens.get_words(range(max(break_indices, default=-1) + 1, opinion_range.stop))


def _extract_content_stems(words: list[str]) -> set[str]:
    """Return the words that are not stopwords, with plural endings heuristically removed."""
    content_words = (word for word in words if not _ASPECT_STOPWORD_PATTERN.fullmatch(word))
    return {re.sub(r"(?<=..)(ies|y|es|e|s)$", "", word) for word in content_words}


ASPECT_CHECKS: dict[str, Callable[[SourceRow, TextAlignment, OpinionLexicon], str | None]] = {
    "RevTgt": _check_reversed_target,
    "RevNon": _check_reversed_non_targets,
    "AddDiff": _check_added_aspects,
}


def reject_inapplicable_row(test_name: str, source: SourceRow) -> Variant | None:
    """Return a rejected `Variant` if the test does not apply to `source`, or None."""
    if len(source.text) > _MAX_CHARACTERS:
        return Variant(rejection_reason=f"over {_MAX_CHARACTERS:,} characters")
    if test_name in ASPECT_TESTS and not source.opinions:
        return Variant(rejection_reason="no opinion words")
    if test_name == "RevTgt" and source.polarity == "neutral":
        return Variant(rejection_reason="a neutral label has no reverse")
    if test_name == "RevNon" and not any(
        other_target.opinions for other_target in source.other_targets
    ):
        return Variant(rejection_reason="no other aspect with opinion words")
    return None


def validate_variant(
    test_name: str, source: SourceRow, output: TransformOutput | None, lexicon: OpinionLexicon
) -> Variant:
    """Repair and validate `output`, and return an accepted or a rejected `Variant`.

    An accepted variant has its label and realigned spans. `test_name` may name a custom transform.
    """
    if output is None or output.text == source.text:
        return UNCHANGED_VARIANT
    text, repairs = _repair_output_text(test_name, source.text, output.text)
    alignment = TextAlignment(source.text, text)
    if (
        not alignment.has_changes
        and test_name in TRANSFORMATIONS
        and test_name not in _CASE_AND_SPACING_TESTS
    ):
        return UNCHANGED_VARIANT
    aspect = source.aspect and alignment.map_unchanged_span(source.aspect)
    if aspect and output.aspect not in (None, aspect) and text == output.text:
        repairs.append("a shifted span")

    if not has_words(text):
        rejection_reason: str | None = "no words are left"
    elif source.aspect and not aspect:
        rejection_reason = "the aspect was changed"
    elif test_name in ASPECT_TESTS and text.count(_DELETE_MARKER) > source.text.count(
        _DELETE_MARKER
    ):
        rejection_reason = "a marker that may be a word"
    elif test_name in ASPECT_CHECKS:
        rejection_reason = ASPECT_CHECKS[test_name](source, alignment, lexicon)
    else:
        rejection_reason = (
            _check_meaning_preserved(test_name, alignment) if test_name in TRANSFORMATIONS else None
        )
    if rejection_reason:
        return Variant(output.text, rejection_reason=rejection_reason)
    if test_name == "RevTgt":
        label = lexicon.opposite_labels[source.label]
        replaced_spans = map(alignment.map_replaced_span, source.opinions)
        return Variant(text, label, aspect, list(filter(None, replaced_spans)), repairs)
    aligned_spans = (
        alignment.map_unchanged_span(span) or alignment.map_replaced_span(span)
        for span in source.opinions
    )
    return Variant(text, source.label, aspect, list(filter(None, aligned_spans)), repairs)


def _repair_output_text(
    test_name: str, source_text: str, output_text: str
) -> tuple[str, list[str]]:
    """Undo TextFlint's known text defects, and return the text and the names of the repairs."""
    if test_name == "AddDiff":
        # AddDiff drops the last character, on the assumption that it is a full stop.
        is_truncated = source_text[-1] not in ".!?,;: \t\n" and output_text.startswith(
            source_text[:-1]
        )
        if is_truncated:
            return source_text + output_text[len(source_text) - 1 :], ["a lost last character"]
    elif (
        test_name in ASPECT_TESTS
        and _DELETE_MARKER in output_text
        and _DELETE_MARKER not in source_text
    ):
        return re.sub(rf" *{_DELETE_MARKER}", "", output_text).lstrip(), ["a leftover marker"]
    return output_text, []


def _check_meaning_preserved(test_name: str, alignment: TextAlignment) -> str | None:
    """Return why a label-preserving test may have changed a rating or a negation, or None."""
    before, after = alignment.before, alignment.after
    if test_name == "SwapNum":
        return None if _find_ratings(before) == _find_ratings(after) else "a rating was changed"
    if test_name == "DoubleDenial":
        for edit in alignment.diff_ops:
            if not edit.removed or before.get_words(edit.removed) == ["like"]:
                return "a word was negated, not denied twice"
            if count_negations(before.get_words(range(edit.removed.start - 3, edit.removed.start))):
                return "a third negation"
    elif test_name not in ("AppendIrr", "AddSum") and count_negations(
        before.words
    ) != count_negations(after.words):
        return "a negation came or went"
    return None


def _find_ratings(tokens: DiffTokens) -> list[str]:
    """Return the numeric rating phrases in `tokens`, such as "5 stars" or "9 / 10"."""
    return [match[0] for match in _RATING_PATTERN.finditer(" ".join(tokens.words))]


@dataclass(frozen=True)
class PerturbationContext:
    """The inputs, other than the source row, that determine a variant.

    `lexicon` affects only which variants are accepted. AddDiff takes phrases from `phrase_sources`.
    """

    seed: int
    lexicon: OpinionLexicon
    phrase_sources: list[SourceRow]


def perturb_row(
    test_name: str,
    source: SourceRow,
    context: PerturbationContext,
    transform: Callable[[SourceRow], TransformOutput | None],
) -> Variant:
    """Apply `transform` to `source`, and return the validated `Variant`.

    The global random generators are seeded from the row's content, so the result does not depend on
    row order, block size or worker count.
    """
    seed = int(hash_repr((context.seed, test_name, source.text, source.aspect)), 16) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    return reject_inapplicable_row(test_name, source) or validate_variant(
        test_name, source, transform(source), context.lexicon
    )
