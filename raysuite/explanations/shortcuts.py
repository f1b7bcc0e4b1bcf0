"""Selects and screens shortcut candidates, and tests the best within a budget of edited documents.

docs/shortcuts.md describes the procedure.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raysuite.explanations.associations import LabelAssociations, merge_round_robin
from raysuite.explanations.effects import run_experiments
from raysuite.explanations.interventions import (
    PREFIX_WORD_COUNT,
    SCREENING_DOCUMENT_COUNT,
    Intervention,
    InterventionRunner,
    ShortcutCandidate,
)

# The budget is a fraction of a large corpus. For a small corpus, that fraction would be too little.
_BUDGET_CORPUS_FRACTION = 0.12
_SMALL_CORPUS_BUDGET = 2500
_MAX_BUDGET_PER_DOCUMENT = 2
_MAX_BUDGET = 20_000
_SMALL_CORPUS_BUDGET_WORDS = 100_000
# Screening reads this fraction of the words that the budget covers, in addition to the budget.
_SCREENING_FRACTION = 0.3
_SCREENED_COUNT_RANGE = (40, 500)  # (min, max) candidates per label
_TESTED_COUNT_RANGE = (20, 50)  # (min, max) candidates per label
_INSERTION_COUNT_RANGE = (10, 100)  # (min, max) insertions per candidate
# Each insertion comes with half a deletion and its control. Candidates share insertion controls.
_INTERVENTIONS_PER_INSERTION = 2.4
# Without this margin, "so awful" and "awful smell" would take the ranks after "awful".
_MIN_BIGRAM_GAIN_RATIO = 1.25


class ShortcutEvidence(NamedTuple):
    """The metrics of each candidate, and the number of distinct interventions in the tests."""

    metrics: dict[ShortcutCandidate, dict[str, Any]]  # empty for untested candidates
    intervention_count: int


def compute_intervention_budget(document_count: int) -> int:
    """Return how many modified documents the shortcut tests of a corpus may score."""
    min_budget = min(_MAX_BUDGET_PER_DOCUMENT * document_count, _SMALL_CORPUS_BUDGET)
    return min(max(round(_BUDGET_CORPUS_FRACTION * document_count), min_budget), _MAX_BUDGET)


def compute_candidate_budget(document_count: int, words_per_document: float) -> int:
    """Return the part of the default budget that the tests of screened candidates may use.

    In a small corpus of long documents, the whole budget would take as long as scoring the corpus.
    Testing excerpts instead would overstate the effects and change the ranking.
    """
    affordable_count = max(
        _BUDGET_CORPUS_FRACTION * document_count,
        _SMALL_CORPUS_BUDGET_WORDS / max(words_per_document, 1),
    )
    return min(compute_intervention_budget(document_count), round(affordable_count))


def gather_shortcut_evidence(
    associations: LabelAssociations,
    runner: InterventionRunner,
    keywords: Mapping[int, list[int]],
    requested_term_ids: Sequence[int],
    intervention_budget: int,
    words_per_document: float,
    required_candidates: Sequence[ShortcutCandidate] = (),
    is_budget_strict: bool = True,
    candidate_budget: int | None = None,
) -> ShortcutEvidence:
    """Select and screen shortcut candidates, and test the best within `intervention_budget`.

    `keywords` maps each label id to analyze to the term ids of its keywords. `requested_term_ids`
    are tested outside the budget, unless it is 0. `required_candidates` skip the screening and are
    tested first: within the budget if `is_budget_strict`, and otherwise in addition to it. Without
    a strict budget, tests also stop early once they are decided. `candidate_budget` replaces the
    budget for the candidates' tests, but not for the screening or the requested terms.
    """
    label_budget = intervention_budget / max(len(keywords), 1)
    screening_capacity = (
        _SCREENING_FRACTION
        * label_budget
        * words_per_document
        / (SCREENING_DOCUMENT_COUNT * PREFIX_WORD_COUNT)
    )
    max_screened = int(np.clip(screening_capacity, *_SCREENED_COUNT_RANGE))
    correlated_terms = associations.select_candidate_terms(max_screened)
    candidates = [
        ShortcutCandidate(label_id, term_id)
        for label_id, keyword_ids in keywords.items()
        for term_id in merge_round_robin(correlated_terms.get(label_id, []), keyword_ids)[
            :max_screened
        ]
    ]
    requested = [
        ShortcutCandidate(associations.find_most_correlated_label(term_id), term_id)
        for term_id in requested_term_ids
    ]
    if not intervention_budget:
        return ShortcutEvidence({candidate: {} for candidate in (*candidates, *requested)}, 0)

    requested = list(
        dict.fromkeys(
            [*requested, *_assign_most_affected_labels(runner, list(keywords), requested_term_ids)]
        )
    )
    candidate_budget = candidate_budget or intervention_budget
    min_tested_count = max(len(keywords), 1) * _TESTED_COUNT_RANGE[0]
    sample_sizes = _allocate_sample_sizes(candidate_budget / min_tested_count)
    candidates = _rank_by_screening_gain(associations, runner, candidates)
    candidates_by_label = (
        [candidate for candidate in candidates if candidate.label_id == label_id]
        for label_id in keywords
    )
    shortlist = merge_round_robin(
        *(label_candidates[: _TESTED_COUNT_RANGE[1]] for label_candidates in candidates_by_label)
    )
    exempt = (
        []
        if is_budget_strict
        else [candidate for candidate in required_candidates if candidate not in requested]
    )
    experiments = [runner.plan_experiment(candidate, *sample_sizes) for candidate in exempt]
    planned = set[Intervention]()
    for candidate in dict.fromkeys([*required_candidates, *shortlist]):
        if candidate not in requested and candidate not in exempt:
            experiment = runner.plan_experiment(candidate, *sample_sizes)
            new_interventions = set(experiment.list_interventions()) - planned
            if len(planned) + len(new_interventions) > candidate_budget:
                break
            experiments.append(experiment)
            planned.update(new_interventions)
    # With few trials, the absence of a clear effect would be mistaken for a successful repair.
    sample_sizes = _allocate_sample_sizes(intervention_budget / max(len(requested), 1))
    requested_experiments = [
        runner.plan_experiment(candidate, *sample_sizes) for candidate in requested
    ]
    results, intervention_count = (
        run_experiments(runner, [*experiments, *requested_experiments], [])
        if is_budget_strict
        else run_experiments(runner, requested_experiments, experiments)
    )
    metrics: dict[ShortcutCandidate, dict[str, Any]] = {candidate: {} for candidate in candidates}
    metrics |= results
    for candidate in [
        candidate
        for candidate in metrics
        if candidate not in requested and _is_redundant_bigram(candidate, metrics, associations)
    ]:
        del metrics[candidate]
    return ShortcutEvidence(metrics, intervention_count)


def _is_redundant_bigram(
    candidate: ShortcutCandidate,
    metrics: dict[ShortcutCandidate, dict[str, Any]],
    associations: LabelAssociations,
) -> bool:
    """Return whether `candidate` is a bigram with little more reliance than one of its words."""
    if (
        candidate.term_id < associations.term_index.word_count
        or "reliance" not in metrics[candidate]
    ):
        return False
    term_ids = np.array([candidate.term_id])
    (word_ids,) = associations.term_index.split_into_word_pairs(term_ids).tolist()
    word_metrics = [
        metrics.get(ShortcutCandidate(candidate.label_id, word_id), {}) for word_id in word_ids
    ]
    bigram_reliance = metrics[candidate]["reliance"]
    return any(
        bigram_reliance <= _MIN_BIGRAM_GAIN_RATIO * row["reliance"]
        for row in word_metrics
        if row.get("relied_on")
    )


def _allocate_sample_sizes(intervention_budget: float) -> tuple[int, int]:
    """Return the deletion and insertion counts for one candidate's `intervention_budget`."""
    insertion_count = int(
        np.clip(intervention_budget / _INTERVENTIONS_PER_INSERTION, *_INSERTION_COUNT_RANGE)
    )
    return insertion_count // 2 + 1, insertion_count


def _assign_most_affected_labels(
    runner: InterventionRunner, label_ids: list[int], term_ids: Sequence[int]
) -> list[ShortcutCandidate]:
    """Pair each term with the label whose log-odds its insertion raises most.

    In clean data, that can differ from the label that the term is correlated with.
    """
    gains = runner.estimate_screening_gains(
        [ShortcutCandidate(label_id, term_id) for term_id in term_ids for label_id in label_ids]
    )
    best_indices = np.reshape(gains, (len(term_ids), len(label_ids))).argmax(axis=1)
    return [
        ShortcutCandidate(label_ids[label_index], term_id)
        for label_index, term_id in zip(best_indices, term_ids, strict=True)
    ]


def _rank_by_screening_gain(
    associations: LabelAssociations, runner: InterventionRunner, candidates: list[ShortcutCandidate]
) -> list[ShortcutCandidate]:
    """Sort by descending screening gain, and drop bigrams that gain no more than their words."""
    if not candidates:
        return []
    label_ids, term_ids = np.array(candidates).T
    # Collocations are exempt: in a short prefix, one of their words can have the whole effect.
    word_id_pairs = associations.term_index.split_into_word_pairs(term_ids).tolist()
    collocation_mask = associations.is_collocation(term_ids, label_ids)
    components = {
        candidate: []
        if is_collocation
        else [ShortcutCandidate(candidate.label_id, word_id) for word_id in word_ids]
        for candidate, word_ids, is_collocation in zip(
            candidates, word_id_pairs, collocation_mask, strict=True
        )
    }
    screened = list(
        dict.fromkeys(
            [*candidates, *(unigram for unigrams in components.values() for unigram in unigrams)]
        )
    )
    gains = dict(zip(screened, runner.estimate_screening_gains(screened), strict=True))
    retained = [
        candidate
        for candidate, unigrams in components.items()
        if all(
            gains[candidate] > _MIN_BIGRAM_GAIN_RATIO * max(gains[unigram], 0)
            for unigram in unigrams
        )
    ]
    return sorted(retained, key=lambda candidate: -gains[candidate])
