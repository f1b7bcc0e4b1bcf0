"""Tests of Eq. 3 to 10 and of the corpus comparison against manually calculated values."""

from math import log2, sqrt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from pytest import approx

from raysuite.config.schema import AuditSettings
from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import NO_WORD, TokenizedDocument, WordAlignedDocument
from raysuite.explanations import aggregation
from raysuite.explanations.associations import compute_label_correlations
from raysuite.explanations.attribution import WordAttributions, build_concept_table
from raysuite.explanations.keyword_metrics import compare_corpora
from raysuite.explanations.keywords import (
    NO_PREDICTION,
    KeywordNaiveBayes,
    KeywordScorer,
    score_training_words,
)
from raysuite.models.saved_model import TrainingStatistics
from raysuite.storage.partitions import PartitionedTable, TaskContext

# (predicted label, text, word weights of each concept, concept weights)
TRAIN_DOCUMENTS = [
    ("pos", "good soap good", [[0.5, 0.0, 0.5], [0.0, 1.0, 0.0]], [0.8, 0.2]),
    ("pos", "good price", [[1.0, 0.0], [0.5, 0.5]], [0.4, 0.6]),
    ("neg", "bad soap", [[1.0, 0.0], [0.0, 1.0]], [0.9, 0.1]),
    ("neg", "not good", [[0.5, 0.5], [1.0, 0.0]], [0.5, 0.5]),
]
OTHER_DOCUMENTS = [("pos", "good film", [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5])]


def build_document(words, word_index):
    tokens = TokenizedDocument(np.arange(len(word_index)), np.array(word_index))
    return WordAlignedDocument(tokens, words, np.zeros((len(words), 2)), None, is_truncated=False)


def compute_sums(corpus, documents):
    labels = [label for label, *_ in documents]
    keys = {"corpus": [corpus] * len(labels), "label": labels, "gold": labels}
    texts = [build_document(text.split(), range(len(text.split()))) for _, text, *_ in documents]
    weights = [
        np.vstack([np.array(concept_weights) @ np.array(word_weights), word_weights]).T
        for *_, word_weights, concept_weights in documents
    ]
    attributions = WordAttributions(
        WordOccurrences.from_words(texts), torch.tensor(np.vstack(weights))
    )
    concept_columns = aggregation.build_concept_columns(
        np.array([concept_weights for *_, concept_weights in documents])
    )
    document_rows = pa.table(keys | {"documents": [1] * len(labels)} | concept_columns)
    return attributions.sum_by_word(pa.table(keys), "word"), document_rows


def build_keyword_scorer(documents=TRAIN_DOCUMENTS, **settings):
    settings, hashes = AuditSettings(**settings), np.arange(len(documents), dtype=np.uint64)
    words = score_training_words(compute_sums("train", documents)[0], len(hashes), settings)
    return KeywordScorer(TrainingStatistics(words, hashes), settings)


def map_keys_to_values(table, *keys, value_column="score"):
    return {tuple(row[key] for key in keys): row[value_column] for row in table.to_pylist()}


def test_word_attribution_is_sum_of_token_weights():
    occurrences = WordOccurrences.from_words(
        [build_document(["doesn't", "work"], [NO_WORD, 0, 0, 0, 1, NO_WORD])]
    )
    by_concept = np.array([[0, 0.5, 0.25, 0.25, 0, 0], [0, 0, 0.2, 0, 0.8, 0]]).T
    weights = torch.tensor(np.column_stack([by_concept @ [0.25, 0.75], by_concept]))
    attribution = WordAttributions(occurrences, weights).get_document_attribution(0)
    assert attribution.weights == approx([0.4, 0.6])
    top_concept, other_concept = build_concept_table(attribution, np.array([0.25, 0.75]))
    assert (top_concept["concept"], top_concept["weight"], other_concept["concept"]) == (2, 0.75, 1)
    assert top_concept["words"] == [
        {"word": "work", "weight": 0.8},
        {"word": "doesn't", "weight": 0.2},
    ]


def test_rank_words_is_per_document_and_breaks_ties_by_position():
    documents = [build_document([*"abcdefa"], range(7)), build_document([], [NO_WORD])]
    occurrences = WordOccurrences.from_words([*documents, build_document(["g", "a"], [0, 1])])
    attributions = WordAttributions(
        occurrences, torch.tensor([1.0, 2, 2, 5, 0, 4, 3, 9, 1, 8])[:, None]
    )
    assert [ranking.tolist() for ranking in attributions.rank_words()] == [
        [3, 5, 6, 1, 2, 0, 4],
        [],
        [1, 0],
    ]
    top_words, weights = (column.to_pylist() for column in attributions.list_top_words())
    assert (top_words, weights) == ([[*"dfabc"], [], [*"ag"]], [[5, 4, 3, 2, 2], [], [8, 1]])


def test_keyword_scores_match_manual_calculation():
    keywords = build_keyword_scorer(gamma=1).compute_keywords(
        compute_sums("train", TRAIN_DOCUMENTS)[0], {"train": 4}
    )
    # "good" occurs four times in all; the positive documents give it 0.4 + 0.4 + 0.7.
    assert map_keys_to_values(keywords, "label", "rank", "word") == approx(
        {
            ("pos", 1, "good"): 1.5 / 5,
            ("pos", 2, "price"): 0.3 / 2,
            ("pos", 3, "soap"): 0.2 / 3,
            ("neg", 1, "bad"): 0.9 / 2,
            ("neg", 2, "not"): 0.75 / 2,
            ("neg", 3, "good"): 0.25 / 5,
            ("neg", 4, "soap"): 0.1 / 3,
        }
    )


def test_keyword_scores_of_other_corpus_use_training_counts_and_scale_by_size():
    keywords = build_keyword_scorer(gamma=1).compute_keywords(
        compute_sums("other", OTHER_DOCUMENTS)[0], {"other": 1}
    )
    assert map_keys_to_values(keywords, "word") == approx({("good",): 0.5 / 5, ("film",): 0.5 / 1})
    assert map_keys_to_values(keywords, "word", value_column="scaled_score") == approx(
        {("good",): 0.4, ("film",): 2}
    )


def test_default_gamma_scales_with_training_corpus_size():
    assert build_keyword_scorer(TRAIN_DOCUMENTS * 10).gamma == 1


def test_keyword_scores_sum_only_top_five_words_when_configured():
    weights = [0.05, 0.3, 0.25, 0.15, 0.15, 0.1]
    documents = [("pos", "a a b c d e", [weights], [1.0])]
    scores = build_keyword_scorer(documents, gamma=1, sum_over="heaviest").compute_training_scores()
    assert map_keys_to_values(scores, "word")[("a",)] == approx(0.3 / 3)


def test_concept_scores_and_weights_match_manual_calculation():
    concepts = build_keyword_scorer(gamma=1).compute_concepts(
        *compute_sums("train", TRAIN_DOCUMENTS)
    )
    scores = map_keys_to_values(concepts, "label", "concept", "word")
    assert scores["pos", 1, "good"] == approx((0.5 + 0.5 + 1) / 5)
    assert scores["pos", 2, "soap"] == approx(1 / 3)
    assert scores["neg", 2, "not"] == approx(1 / 2)
    expected_weights = {
        ("pos", 1): 1.2 / 4,
        ("pos", 2): 0.8 / 4,
        ("neg", 1): 1.4 / 4,
        ("neg", 2): 0.6 / 4,
    }
    assert map_keys_to_values(
        concepts, "label", "concept", value_column="concept_weight"
    ) == approx(expected_weights)
    expected_fractions = {("pos", 1): 0.6, ("pos", 2): 0.4, ("neg", 1): 0.7, ("neg", 2): 0.3}
    assert map_keys_to_values(concepts, "label", "concept", value_column="concept_share") == approx(
        expected_fractions
    )


def test_naive_bayes_predicts_best_label_and_abstains_on_ties():
    classifier = KeywordNaiveBayes(
        build_keyword_scorer(gamma=1).compute_training_scores(), ["neg", "pos"], None
    )
    documents = [
        ["not", "good"],  # neg 1.375·1.05 = 1.44, pos 1·1.3
        ["not", "good", "good"],  # neg 1.52, pos 1.69: a repeated word counts again
        ["unseen", "soap"],  # neg 1.03, pos 1.07
        ["unseen"],
        [],
    ]
    assert classifier.predict_label_ids(documents).tolist() == [
        0,
        1,
        1,
        NO_PREDICTION,
        NO_PREDICTION,
    ]


@pytest.mark.parametrize(("smoothing", "expected"), [(1.0, 0), (0.1, 1)])
def test_naive_bayes_smoothing_changes_predicted_label(smoothing, expected):
    scores = pa.table({"label": ["a", "b", "b"], "word": ["x", "x", "y"], "score": [0.9, 0.3, 0.3]})
    # (0.9 + λ)·λ against (0.3 + λ)²: 1.9 to 1.69, and then 0.10 to 0.16.
    assert KeywordNaiveBayes(scores, ["a", "b"], smoothing).predict_label_ids(
        [["x", "y"]]
    ).tolist() == [expected]
    assert KeywordNaiveBayes(scores, ["a", "b", "c"], None).smoothing == 1.2


def wrap_partitions(tables):
    return PartitionedTable(TaskContext(directory=None), len(tables), tables.__getitem__)


def compare_keyword_tables(first_keywords, second_keywords):
    """Compare two keyword tables, with each word in a separate vocabulary partition."""
    rows = [
        row | {"corpus": name, "label": "pos"}
        for name, table in [("a", first_keywords), ("b", second_keywords)]
        for row in table.to_pylist()
    ]
    keywords = pa.Table.from_pylist(rows)
    partitions = [keywords.filter(pc.field("word") == word) for word in "zyx"]
    (comparison,) = compare_corpora(wrap_partitions(partitions), ["a", "b"], ["neg", "pos"])
    assert [comparison.pop(key) for key in ("label", "first", "second")] == ["pos", "a", "b"]
    return comparison


def test_compare_corpora_returns_divergences_and_distinctive_words():
    first_keywords = pa.table({"word": ["x", "y"], "score": [3.0, 1.0]})
    second_keywords = pa.table({"word": ["x", "z"], "score": [5.0, 5.0]})
    p, q = (
        [0.99 * fraction + 0.01 / 3 for fraction in fractions]
        for fractions in ([0.75, 0.25, 0], [0.5, 0, 0.5])
    )
    mixture = [(a + b) / 2 for a, b in zip(p, q, strict=True)]

    def compute_kl(distribution, reference):
        return sum(a * log2(a / b) for a, b in zip(distribution, reference, strict=True))

    assert compare_keyword_tables(first_keywords, second_keywords) == {
        "kl_first_second": approx(compute_kl(p, q)),
        "kl_second_first": approx(compute_kl(q, p)),
        "jensen_shannon": approx((compute_kl(p, mixture) + compute_kl(q, mixture)) / 2),
        "shared": ["x"],
        "distinctive_first": ["y"],
        "distinctive_second": ["z"],
    }
    assert compare_keyword_tables(first_keywords, first_keywords)["jensen_shannon"] == 0


@pytest.mark.parametrize(("label_count", "pair_count"), [(4, 1225), (5, 49)])
def test_compare_corpora_keeps_only_first_corpus_pairs_above_limit(label_count, pair_count):
    corpora = [f"corpus{index}" for index in range(50)]
    labels = [f"label{index}" for index in range(label_count)]
    keywords = pa.Table.from_pylist(
        [
            {"corpus": corpus, "label": labels[-1], "word": word, "score": 1.0}
            for corpus in corpora
            for word in ("common", corpus)
        ]
    )
    comparisons = compare_corpora(wrap_partitions([keywords]), corpora, labels)
    assert len(comparisons) == pair_count
    assert [
        (row["first"], row["second"], row["shared"], row["distinctive_second"])
        for row in comparisons[:49]
    ] == [("corpus0", corpus, ["common"], [corpus]) for corpus in corpora[1:]]


def test_label_correlations_count_documents_not_occurrences():
    pairs = pa.table({"label": ["pos", "neg", "neg"], "word": ["good", "not", "price"]})
    good_row, not_row, price_row = compute_label_correlations(
        pairs, *compute_sums("train", TRAIN_DOCUMENTS * 30), "gold"
    ).to_pylist()
    assert good_row["z"] == approx((2 / 3 - 1 / 2) / sqrt(0.25 / 90))
    assert (good_row["documents"], good_row["coverage"], good_row["wrong_way_documents"]) == (
        90,
        1,
        30,
    )
    assert (not_row["coverage"], not_row["wrong_way_accuracy"]) == (0.5, None)
    assert (price_row["label_share"], price_row["z"]) == (0, approx(-sqrt(30)))


def test_running_sum_of_blocks_equals_corpus_sum(monkeypatch):
    monkeypatch.setattr(aggregation, "_MAX_UNMERGED_ROWS", 2)
    running_sum = aggregation.RunningSum(aggregation.WORD_KEYS)
    for document in TRAIN_DOCUMENTS:
        running_sum.add_table(compute_sums("train", [document])[0])
    for column in ("count", "documents", "weight", "concept_2"):
        expected = map_keys_to_values(
            compute_sums("train", TRAIN_DOCUMENTS)[0], "label", "word", value_column=column
        )
        assert map_keys_to_values(
            running_sum.compute_total(), "label", "word", value_column=column
        ) == approx(expected)
