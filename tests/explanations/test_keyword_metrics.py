import math

import numpy as np
import pyarrow as pa
import pytest

from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import TokenizedDocument, WordAlignedDocument
from raysuite.explanations.keyword_metrics import (
    compute_concept_balance,
    compute_concept_overlap,
    compute_npmi_coherence,
    list_top_keywords,
)


def build_concepts(**concepts_by_label):
    """Build a concept table from each label's list of (concept fraction, ranked words)."""
    return pa.Table.from_pylist(
        [
            {
                "label": label,
                "concept": concept_id,
                "concept_share": fraction,
                "word": word,
                "rank": rank,
            }
            for label, label_concepts in concepts_by_label.items()
            for concept_id, (fraction, words) in enumerate(label_concepts)
            for rank, word in enumerate(words, start=1)
        ]
    )


def build_block(*texts):
    documents = []
    for words in map(str.split, texts):
        positions, spans = np.arange(len(words)), np.zeros((len(words), 2))
        documents.append(
            WordAlignedDocument(TokenizedDocument(positions, positions), words, spans, spans, False)
        )
    return WordOccurrences.from_words(documents)


def test_concept_overlap_and_balance_match_manual_calculation():
    table = build_concepts(
        good=[(0.5, "abcdefghijZ"), (0.25, "abcdeklmnoZ"), (0.25, "apqrstuvwxZ")],
        bad=[(1.0, "ab"), (0.0, "ab"), (0.0, "ab")],
    )
    assert compute_concept_overlap(table) == pytest.approx(((0.5 + 0.1 + 0.1) / 3 + 1) / 2)
    assert compute_concept_balance(table) == pytest.approx((1.5 / math.log2(3) + 0) / 2)
    single_concept = build_concepts(good=[(1.0, "ab")])
    assert (
        compute_concept_overlap(single_concept) is compute_concept_balance(single_concept) is None
    )


def test_npmi_coherence_matches_manual_calculation():
    blocks = [build_block("a b b z", "a b c z"), build_block("a z", "d z")]
    npmi_a_b = math.log(0.5 / (0.75 * 0.5)) / math.log(2)
    assert compute_npmi_coherence([["a", "b"]], blocks) == pytest.approx(npmi_a_b)
    assert compute_npmi_coherence([["a", "b", "d"], ["b", "c"], ["a"]], blocks) == pytest.approx(
        ((npmi_a_b - 1 - 1) / 3 + 0.5) / 2
    )
    assert compute_npmi_coherence([["a", "z"]], blocks) == 0
    assert compute_npmi_coherence([["a", "unseen"]], blocks) == -1
    assert compute_npmi_coherence([["x", "y"]], [build_block("x y", "other")]) == pytest.approx(1)
    assert compute_npmi_coherence([[]], blocks) is None


def test_list_top_keywords_excludes_punctuation():
    table = pa.table({"label": ["x"] * 13 + ["y"], "word": ["!", *"abcdefghijkl", "m"]})
    assert list_top_keywords(table) == [list("abcdefghij"), ["m"]]
