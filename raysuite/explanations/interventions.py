"""Plans and applies the edits that test a term: deletions, insertions and substitutions.

A deletion or insertion is paired with the same edit of a control term, which has a similar
frequency and is correlated with no label. A substitution is paired with the unedited text.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from raysuite.data.schema import TokenizedDocument
from raysuite.explanations.associations import TermIndex
from raysuite.explanations.substitutes import ContextIndex

SCREENING_DOCUMENT_COUNT = 4
PREFIX_WORD_COUNT = 12
_FREQUENCY_BAND_RATIO = 3  # Terms within this frequency ratio use the same control terms.
_MIN_CONTROL_TERMS = 8

ProbabilityFunction = Callable[[Sequence[TokenizedDocument]], np.ndarray]


class ShortcutCandidate(NamedTuple):
    """A term that the model may use as a shortcut for a label."""

    label_id: int
    term_id: int


class Intervention(NamedTuple):
    """A modification of one document: word deletions, or a term's insertion or replacement."""

    document_id: int
    inserted_term_id: int | None = None
    deleted_positions: tuple[int, ...] = ()
    replaced_term_id: int | None = None  # the term whose occurrences the inserted term replaces
    is_prefix_only: bool = False  # Keep only the first `PREFIX_WORD_COUNT` words and the aspect.


InterventionPair = tuple[Intervention, Intervention]  # (treatment, control)


class ShortcutExperiment(NamedTuple):
    """The pairs of interventions that test one candidate."""

    candidate: ShortcutCandidate
    deletions: list[InterventionPair]
    insertions: list[InterventionPair]
    substitutions: list[InterventionPair]
    substitutes: list[str]  # the terms that `substitutions` use in turn

    def get_pairs_by_test(self) -> dict[str, list[InterventionPair]]:
        """Return the pairs of each test that has any, by the test's column name."""
        pairs_by_test = {
            "deletion": self.deletions,
            "insertion": self.insertions,
            "substitution": self.substitutions,
        }
        return {test: pairs for test, pairs in pairs_by_test.items() if pairs}

    def list_interventions(self) -> list[Intervention]:
        """Return all treatments and controls as a flat list."""
        pairs = (*self.deletions, *self.insertions, *self.substitutions)
        return [intervention for pair in pairs for intervention in pair]


class InterventionRunner:
    """Plans interventions on a sample of documents, and scores the modified documents.

    The documents must be in random order, because the first eligible ones are used. `is_distinct`
    marks one document of each set of equal texts, because copies are not independent trials.
    """

    def __init__(
        self,
        term_index: TermIndex,
        predicted_label_ids: np.ndarray,
        is_distinct: np.ndarray,
        is_correlated: np.ndarray,
        max_tokens: int,
        predict_probabilities: ProbabilityFunction,
    ) -> None:
        self._term_index = term_index
        self._predicted_label_ids = predicted_label_ids
        self._is_correlated = is_correlated
        self._is_distinct = is_distinct
        self._max_tokens, self._predict_probabilities = max_tokens, predict_probabilities
        self._insertion_fractions = np.random.default_rng(0).random(len(predicted_label_ids))
        self._get_token_ids = cache(term_index.find_common_tokenization)
        self._get_control_terms = cache(self._select_control_terms)

    def estimate_screening_gains(self, candidates: Sequence[ShortcutCandidate]) -> list[float]:
        """Return each candidate's mean log-odds gain when inserted into a few document prefixes.

        The gains only select the candidates to test. Screening uses the last documents that are
        predicted as another label, so that the experiments use different documents.
        """
        target_documents = {
            label_id: self._find_other_label_documents(label_id)[-SCREENING_DOCUMENT_COUNT:]
            for label_id in {candidate.label_id for candidate in candidates}
        }
        pairs_by_candidate = [
            [
                (
                    Intervention(document_id, term_id, is_prefix_only=True),
                    Intervention(document_id, is_prefix_only=True),
                )
                for document_id in target_documents[label_id].tolist()
            ]
            for label_id, term_id in candidates
        ]
        probabilities = self.predict_interventions(
            intervention for pairs in pairs_by_candidate for pair in pairs for intervention in pair
        )
        return [
            sum(
                _compute_label_log_odds(probabilities[treatment], label_id)
                - _compute_label_log_odds(probabilities[control], label_id)
                for treatment, control in pairs
            )
            / max(len(pairs), 1)
            for (label_id, _), pairs in zip(candidates, pairs_by_candidate, strict=True)
        ]

    def plan_experiment(
        self, candidate: ShortcutCandidate, max_deletions: int, max_insertions: int
    ) -> ShortcutExperiment:
        """Choose the interventions that test `candidate`.

        Deletions, and equally many substitutions, use documents that contain the term and are
        predicted as its label. Insertions use documents that lack the term and are predicted as
        another label.
        """
        term_index, (label_id, term_id) = self._term_index, candidate
        document_ids = term_index.get_document_ids(term_id)
        is_eligible = self._predicted_label_ids[document_ids] == label_id
        deletion_pairs = (
            self._build_deletion_pair(term_id, document_id)
            for document_id in document_ids[is_eligible & self._is_distinct[document_ids]].tolist()
        )
        deletions = list(
            islice((pair for pair in deletion_pairs if pair[0].deleted_positions), max_deletions)
        )
        substitute_ids = self._context_index.find_substitutes(term_id)[: len(deletions)]
        substitutions = [
            (
                Intervention(deletion.document_id, substitute_id, replaced_term_id=term_id),
                Intervention(deletion.document_id),
            )
            for (deletion, _), substitute_id in zip(deletions, cycle(substitute_ids))
        ]

        frequency_band = int(
            math.log(term_index.document_frequencies[term_id], _FREQUENCY_BAND_RATIO)
        )
        band_term_ids = self._get_control_terms(term_id >= term_index.word_count, frequency_band)
        control_term_ids = band_term_ids[band_term_ids != term_id].tolist() or [None]
        insertion_ids = np.setdiff1d(self._find_other_label_documents(label_id), document_ids)
        insertions = [
            (
                Intervention(document_id, term_id),
                Intervention(document_id, control_term_ids[document_id % len(control_term_ids)]),
            )
            for document_id in insertion_ids[:max_insertions].tolist()
        ]
        substitutes = list(map(term_index.get_term_text, substitute_ids))
        return ShortcutExperiment(candidate, deletions, insertions, substitutions, substitutes)

    def predict_interventions(
        self, interventions: Iterable[Intervention]
    ) -> dict[Intervention, np.ndarray]:
        """Return the model's (labels,) probabilities after each distinct intervention."""
        if not (distinct := list(dict.fromkeys(interventions))):
            return {}
        probabilities = self._predict_probabilities(list(map(self._apply_intervention, distinct)))
        return dict(zip(distinct, probabilities, strict=True))

    @cached_property
    def _context_index(self) -> ContextIndex:
        return ContextIndex(self._term_index)

    def _find_other_label_documents(self, label_id: int) -> np.ndarray:
        """Return the ids of the distinct documents that are not predicted as `label_id`."""
        return np.flatnonzero((self._predicted_label_ids != label_id) & self._is_distinct)

    def _build_deletion_pair(self, term_id: int, document_id: int) -> InterventionPair:
        """Return a deletion of every occurrence of the term, and its control.

        The control deletes equally many other words, preferably uncorrelated and of similar
        frequency. Neither deletes the aspect.
        """
        term_index = self._term_index
        word_ids = term_index.get_document_word_ids(document_id)
        occurrence_positions = term_index.find_word_positions(term_id, document_id)
        positions = np.setdiff1d(
            np.arange(len(word_ids)),
            term_index.get_document(document_id).get_aspect_word_indices(),
        )
        is_term = np.isin(positions, occurrence_positions)
        other_positions = positions[~is_term]
        other_ids = word_ids[other_positions]
        frequencies = term_index.document_frequencies
        frequency_distances = np.abs(np.log(frequencies[other_ids] / frequencies[term_id]))
        order = np.lexsort((frequency_distances, self._is_correlated[other_ids]))
        treatment, control = (
            Intervention(document_id, deleted_positions=tuple(sorted(deleted.tolist())))
            for deleted in (positions[is_term], other_positions[order[: is_term.sum()]])
        )
        return treatment, control

    def _select_control_terms(self, use_bigrams: bool, frequency_band: int) -> np.ndarray:
        """Return the shuffled ids of the uncorrelated terms in or nearest to `frequency_band`."""
        term_index = self._term_index
        is_bigram = np.arange(len(term_index.document_frequencies)) >= term_index.word_count
        uncorrelated_ids = np.flatnonzero(~self._is_correlated & (is_bigram == use_bigrams))
        distances = np.abs(
            np.log(term_index.document_frequencies[uncorrelated_ids])
            / math.log(_FREQUENCY_BAND_RATIO)
            - frequency_band
            - 0.5
        )
        control_count = max(int(np.sum(distances <= 0.5)), _MIN_CONTROL_TERMS)
        return np.random.default_rng(0).permutation(
            uncorrelated_ids[distances.argsort(kind="stable")[:control_count]]
        )

    def _apply_intervention(self, intervention: Intervention) -> TokenizedDocument:
        """Return the tokenized document that results from `intervention`."""
        document_id, inserted_term_id, deleted_positions, replaced_term_id, is_prefix_only = (
            intervention
        )
        document = self._term_index.get_document(document_id)
        if deleted_positions:
            document = document.remove_words(np.array(deleted_positions))
        if is_prefix_only:
            document = document.keep_words(
                np.append(np.arange(PREFIX_WORD_COUNT), document.get_aspect_word_indices())
            )
        if inserted_term_id is None:
            return document
        token_ids = self._get_token_ids(inserted_term_id)
        if replaced_term_id is None:
            insertion_fraction = self._insertion_fractions[document_id]
            return document.insert_word(token_ids, insertion_fraction, self._max_tokens)
        for positions in self._term_index.find_word_positions(replaced_term_id, document_id):
            document = document.replace_words(positions, token_ids, self._max_tokens)
        return document


def _compute_label_log_odds(probabilities: np.ndarray, label_id: int) -> float:
    label_probability = probabilities[label_id]
    other_probability = np.delete(probabilities, label_id).sum()
    return math.log(max(label_probability, 1e-300)) - math.log(max(other_probability, 1e-300))
