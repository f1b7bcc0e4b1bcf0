"""Tests of the shortcut evidence against a model with known word weights."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit

from raysuite.explanations.effects import run_experiments
from raysuite.explanations.intervals import (
    compute_mean_difference_interval,
    compute_wilson_interval,
)
from raysuite.explanations.interventions import (
    Intervention,
    InterventionRunner,
    ShortcutCandidate,
    ShortcutExperiment,
)
from raysuite.explanations.shortcuts import (
    compute_candidate_budget,
    compute_intervention_budget,
    gather_shortcut_evidence,
)
from raysuite.explanations.substitutes import ContextIndex
from tests.explanations.helpers import NEUTRAL_WORDS, WORDS, build_associations, build_term_index

WEIGHTS = {"good": 1.5, "bad": -1.5, "rare": 6.0}


def predict_with_fixed_weights(documents):
    log_odds = []
    for document in documents:
        words = [WORDS[token_id] for token_id in document.ids]
        has_bigram = "new york" in " ".join(words)
        log_odds.append(sum(WEIGHTS.get(word, 0) for word in words) - 5 * has_bigram)
    return np.column_stack([expit(-np.array(log_odds)), expit(np.array(log_odds))])


@pytest.fixture(scope="module")
def corpus():
    rng, texts, labels = np.random.default_rng(0), [], np.arange(1000) % 2
    zipf_weights = 1 / np.arange(1, len(NEUTRAL_WORDS) + 1)
    for label in labels:
        phrases = [
            *rng.choice(NEUTRAL_WORDS, 12, p=zipf_weights / zipf_weights.sum()),
            "good" if label else "bad",
        ]
        probabilities = (
            {"rare": 0.03, "ignored": 0.4, "new": 0.1, "york": 0.1} if label else {"new york": 0.1}
        )
        phrases += [
            phrase for phrase, probability in probabilities.items() if rng.random() < probability
        ]
        texts.append(" ".join(rng.permutation(phrases)).split())
    term_index = build_term_index(texts)
    predicted = predict_with_fixed_weights(
        [term_index.get_document(index) for index in range(len(texts))]
    ).argmax(axis=1)
    return build_associations(term_index, labels, 2), predicted


def run_shortcut_analysis(
    corpus, budget, requested_words=(), predict=predict_with_fixed_weights, **options
):
    associations, predicted = corpus
    runner = InterventionRunner(
        associations.term_index,
        predicted,
        predicted >= 0,
        associations.mark_correlated_terms(),
        64,
        predict,
    )
    requested_ids = list(map(associations.term_index.find_term_id, requested_words))
    evidence = gather_shortcut_evidence(
        associations, runner, {0: [], 1: []}, requested_ids, budget, 14, **options
    )
    return {
        (label, associations.term_index.get_term_text(term_id)): row
        for (label, term_id), row in evidence.metrics.items()
    }


def test_shortcut_evidence_distinguishes_correlation_from_reliance(corpus):
    metrics = run_shortcut_analysis(corpus, 2000)
    relied_on = {key for key, row in metrics.items() if row.get("relied_on")}
    assert relied_on == {(1, "good"), (1, "rare"), (0, "bad"), (0, "new york")}
    assert (metrics[1, "ignored"]["relied_on"], metrics[1, "ignored"]["reliance"]) == (False, 0)
    rare, good = metrics[1, "rare"], metrics[1, "good"]
    assert (rare["insertion_flips"], rare["insertion_control_flips"]) == (approx(1, abs=0.2), 0)
    assert rare["deletion"] == approx(expit(7.5) - expit(1.5))
    assert rare["reliance"] > good["reliance"]
    assert good["insertion_low"] < good["insertion"] < good["insertion_high"] < 0.5


def test_control_terms_have_similar_frequency_and_no_label_correlation(corpus):
    associations, predicted = corpus
    term_index, is_correlated = associations.term_index, associations.mark_correlated_terms()
    runner = InterventionRunner(
        term_index, predicted, predicted >= 0, is_correlated, 64, predict_with_fixed_weights
    )
    experiment = runner.plan_experiment(
        ShortcutCandidate(1, rare_id := term_index.find_term_id("rare")), 10, 40
    )
    control_ids = np.array([control.inserted_term_id for _, control in experiment.insertions])
    ratios = term_index.document_frequencies[control_ids] / term_index.document_frequencies[rare_id]
    assert len(set(control_ids)) > 10 and not is_correlated[control_ids].any()
    assert ratios.min() > 1 / 3 and ratios.max() < 3
    for treatment, control in experiment.deletions:
        word_ids = term_index.get_document_word_ids(treatment.document_id)
        assert word_ids[list(treatment.deleted_positions)].tolist() == [rare_id]
        assert (
            len(control.deleted_positions) == 1
            and not is_correlated[word_ids[control.deleted_positions[0]]]
        )
    assert all(predicted[treatment.document_id] == 0 for treatment, _ in experiment.insertions)


@pytest.mark.parametrize("budget", [0, 100])
def test_intervention_budget_is_enforced_except_for_requested_words(corpus, budget):
    batch_sizes = []

    def record_and_predict(documents):
        batch_sizes.append(len(documents))
        return predict_with_fixed_weights(documents)

    assert (1, "rare") in run_shortcut_analysis(corpus, budget, predict=record_and_predict)
    assert batch_sizes[-1] <= budget if budget else not batch_sizes
    requested_rows = [
        row for (_, word), row in run_shortcut_analysis(corpus, 1, ["w7"]).items() if word == "w7"
    ]
    assert {row["relied_on"] for row in requested_rows} == {False}
    assert compute_intervention_budget(100) == 200
    assert compute_intervention_budget(50_000) == 6000 < compute_intervention_budget(10**9) < 10**5


def test_requested_word_is_tested_for_most_affected_label_on_distinct_texts():
    texts = [["bad", "rare"]] * 3 + [["good", "rare"]]
    texts += [[("bad", "good")[index % 2], NEUTRAL_WORDS[index]] for index in range(60)]
    term_index = build_term_index(texts)
    labels = np.array([words[0] == "good" for words in texts], int)
    associations = build_associations(term_index, labels, 2)
    is_distinct = ~np.isin(np.arange(64), [1, 2])
    predicted = predict_with_fixed_weights(
        [term_index.get_document(index) for index in range(64)]
    ).argmax(axis=1)
    runner = InterventionRunner(
        term_index,
        predicted,
        is_distinct,
        associations.mark_correlated_terms(),
        64,
        predict_with_fixed_weights,
    )
    rare_id = term_index.find_term_id("rare")
    metrics = gather_shortcut_evidence(
        associations, runner, {0: [], 1: []}, [rare_id], 500, 2
    ).metrics
    assert (metrics[0, rare_id]["relied_on"], metrics[1, rare_id]["relied_on"]) == (False, True)
    assert metrics[1, rare_id]["deletion_trials"] == 2


@pytest.mark.parametrize("word_weight", [6, 1])
def test_collocation_is_reported_only_if_its_effect_exceeds_its_words(word_weight):
    def predict(documents):
        texts = [" ".join(WORDS[token_id] for token_id in document.ids) for document in documents]
        # "york" alone decides a short text, and has `word_weight` in a long text.
        weights = [(6 if len(document) < 15 else word_weight) for document in documents]
        log_odds = [
            -3 + max(6 * ("new york" in text), weight * ("york" in text))
            for text, weight in zip(texts, weights, strict=True)
        ]
        return np.column_stack([expit(-np.array(log_odds)), expit(np.array(log_odds))])

    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    term_index = build_term_index(
        [[*rng.choice(NEUTRAL_WORDS, 30), *["new", "york"] * label] for label in labels]
    )
    metrics = run_shortcut_analysis(
        (build_associations(term_index, labels, 2), labels), 2000, predict=predict
    )
    assert ((1, "new york") in metrics) == (word_weight == 1)


def build_corpus_with_alternatives():
    """Label 1 has "ignored" between w0 and w1, and label 0 has "bad" or "york" there."""
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    texts = [
        [
            *rng.choice(NEUTRAL_WORDS[2:], 25),
            *("w0", "ignored" if label else rng.choice(["bad", "york"]), "w1"),
            *rng.choice(NEUTRAL_WORDS[2:], 25),
        ]
        for label in labels
    ]
    return build_associations(build_term_index(texts), labels, 2), labels


def predict_from_alternatives(documents):
    alternative_ids = [WORDS.index("bad"), WORDS.index("york")]
    return np.array(
        [
            [0.9, 0.1] if np.isin(document.ids, alternative_ids).any() else [0.1, 0.9]
            for document in documents
        ]
    )


def test_find_substitutes_returns_only_terms_with_the_same_contexts():
    term_index = build_corpus_with_alternatives()[0].term_index
    context_index = ContextIndex(term_index)
    group = context_index.build_substitution_group(term_index.find_term_id("ignored"))
    assert (group.terms[0], sorted(group.terms[1:])) == ("ignored", ["bad", "york"])
    assert group.contexts == {("w0", "w1")}
    assert [WORDS[token_id] for (token_id,) in group.token_ids] == group.terms
    assert context_index.build_substitution_group(term_index.find_term_id("w7")) is None


def test_substitution_detects_reliance_on_alternatives_of_ignored_word():
    corpus = build_corpus_with_alternatives()
    row = run_shortcut_analysis(corpus, 2000, predict=predict_from_alternatives)[1, "ignored"]
    assert (row["deletion"], row["insertion"], row["relied_on"]) == (0, 0, True)
    assert (row["substitution"], row["substitution_flips"]) == (approx(0.8), 1)
    assert (sorted(row["substitutes"]), row["substitution_control_flips"]) == (["bad", "york"], 0)


@pytest.mark.parametrize(
    ("document_count", "words_per_document", "expected"),
    [(3000, 200, 500), (3000, 20, 2500), (100, 200, 200), (30_000, 200, 3600)],
)
def test_candidate_budget_is_lower_only_for_small_corpus_of_long_documents(
    document_count, words_per_document, expected
):
    assert compute_candidate_budget(document_count, words_per_document) == expected


def test_candidate_budget_does_not_limit_requested_words(corpus):
    metrics = run_shortcut_analysis(corpus, 2500, ["good"], candidate_budget=100)
    trial_counts = [metrics[1, word]["insertion_trials"] for word in ("good", "rare")]
    assert trial_counts == [100, 10] and metrics[1, "rare"]["relied_on"]


def test_sequential_tests_reach_same_decisions_with_fewer_trials(corpus):
    fixed, sequential = (
        run_shortcut_analysis(corpus, 4000, ["w7"], is_budget_strict=is_strict)
        for is_strict in (True, False)
    )
    assert {key: row.get("relied_on") for key, row in sequential.items()} == {
        key: row.get("relied_on") for key, row in fixed.items()
    }
    for key in [(1, "rare"), (1, "ignored")]:
        assert sequential[key]["insertion_trials"] < fixed[key]["insertion_trials"] / 3
    assert [row for (_, word), row in sequential.items() if word == "w7"] == [
        row for (_, word), row in fixed.items() if word == "w7"
    ]


def test_sequential_intervals_keep_their_confidence_level():
    # Early stopping biases the interval most if the true effect equals the decision threshold.
    rng, true_effect, experiment_count = np.random.default_rng(0), 0.05, 2000

    def predict_interventions(interventions):
        effects = {
            item: rng.normal(true_effect, 0.1) if item.inserted_term_id else 0
            for item in dict.fromkeys(interventions)
        }
        return {item: np.array([0.5 - effect, 0.5 + effect]) for item, effect in effects.items()}

    experiments = [
        ShortcutExperiment(
            ShortcutCandidate(1, term_id),
            deletions=[],
            insertions=[(Intervention(index, term_id), Intervention(index)) for index in range(80)],
            substitutions=[],
            substitutes=[],
        )
        for term_id in range(1, experiment_count + 1)
    ]
    runner = SimpleNamespace(predict_interventions=predict_interventions)
    rows = run_experiments(runner, [], experiments)[0].values()
    assert {row["insertion_trials"] for row in rows} == {10, 20, 40, 80}
    coverage = np.mean([row["insertion_low"] < true_effect < row["insertion_high"] for row in rows])
    assert coverage > 0.94


def test_term_index_bigrams_never_span_documents():
    term_index = build_term_index(
        [["good", "new"], ["york", "new", "york", "new", "york"], ["bad"]]
    )
    assert term_index.get_document_ids(
        bigram_id := term_index.find_term_id("new york")
    ).tolist() == [1]
    assert term_index.find_word_positions(bigram_id, 1).tolist() == [[1, 2], [3, 4]]
    assert [term_index.find_term_id(text) for text in ("york bad", "rare", "good rare")] == [
        None
    ] * 3


def test_confidence_intervals_match_scipy():
    values = np.random.default_rng(0).normal(0.2, 0.1, 12)
    assert compute_mean_difference_interval(values)[1:] == approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert compute_mean_difference_interval(values[:1])[1:] == (-1, 1)
    expected = stats.binomtest(3, 40).proportion_ci(method="wilson")
    assert np.ravel(compute_wilson_interval(np.array([3]), np.array([40]))) == approx(
        list(expected)
    )
