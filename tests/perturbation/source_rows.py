"""Builds `SourceRow` objects from markup such as "The [lid] is {great}".

Square brackets mark the target aspect, and braces its opinions. Angle brackets mark another aspect,
and parentheses its opinions.
"""

import re

from raysuite.perturbation.types import AspectTarget, SourceRow
from raysuite.perturbation.validation import OpinionLexicon

POLARITIES = {name: name for name in ("negative", "neutral", "positive")}


def make_source_row(
    markup, label="positive", other_polarity="positive", row_index=0, has_shared_opinion=False
):
    spans = {bracket: [] for bracket in "[{<("}
    for match_index, match in enumerate(re.finditer(r"([\[{<(])(.*?)[\]}>)]", markup)):
        start = match.start() - 2 * match_index
        spans[match[1]].append({"start": start, "end": start + len(match[2])})
    text, aspect = re.sub(r"[][{}<>()]", "", markup), next(iter(spans["["]), None)
    other_targets = [
        AspectTarget(span, spans["{" if has_shared_opinion else "("], other_polarity)
        for span in spans["<"]
    ]
    return SourceRow(
        row_index, str(row_index), text, label, aspect, spans["{"], label, other_targets
    )


def get_span_texts(text, *spans):
    return [text[span["start"] : span["end"]] for span in spans]


LEXICON = OpinionLexicon.from_sources(
    [
        make_source_row(f"A {{{word}}} [lid]")
        for word in ("great", "good", "fresh", "love", "sturdy") * 2
    ]
    + [make_source_row(f"A {{{word}}} [lid]", "negative") for word in ("bad", "poor", "stale") * 2],
    POLARITIES,
)
