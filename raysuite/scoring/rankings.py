"""Evaluates word rankings against opinion words, and by deleting or keeping the top words."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raysuite.data.occurrences import TokenizedTexts
from raysuite.data.schema import TokenizedDocument
from raysuite.explanations.aggregation import TOP_WORD_COUNT
from raysuite.explanations.faithfulness import (
    BASELINE_CHECK_KEY,
    MetricValues,
    compute_baseline_outcomes,
    compute_faithfulness_metrics,
    compute_opinion_rank_metrics,
)
from raysuite.scoring.interface import RANDOM_RANKING, FaithfulnessConfig

if TYPE_CHECKING:  # The driver imports this module, and must not load torch.
    from raysuite.scoring.scorer import Scorer


class WordMask(NamedTuple):
    """The words to delete from a document, or the only words to keep."""

    document_index: int
    should_keep: bool  # True keeps only `word_indices`, and False deletes them.
    word_indices: tuple[int, ...]

    @classmethod
    def from_word_indices(
        cls, document_index: int, should_keep: bool, word_indices: np.ndarray
    ) -> "WordMask":
        """Build a mask with sorted indices, so that equal word sets give equal masks."""
        return cls(document_index, should_keep, tuple(sorted(word_indices)))


def evaluate_rankings(
    scorer: "Scorer",
    texts: TokenizedTexts,
    original_probabilities: np.ndarray,
    gold_label_ids: np.ndarray,
    precomputed_rankings: Mapping[str, list[np.ndarray]],
    faithfulness_config: FaithfulnessConfig,
    baseline_indices: Sequence[int] = (),
) -> dict[str, MetricValues]:
    """Return per-document opinion and faithfulness metrics for each word ranking.

    The rankings are `precomputed_rankings` and `faithfulness_config.compared_methods`.
    `original_probabilities` is (documents, labels). The first precomputed ranking also gets the
    baseline check, on the documents at `baseline_indices`.
    """
    rankings, occurrences = dict(precomputed_rankings), texts.occurrences_by_unit["word"]
    word_counts = np.diff(occurrences.document_starts)
    for name in faithfulness_config.compared_methods:
        if name == RANDOM_RANKING:
            rankings[name] = list(map(_rank_words_randomly, texts.tokens, word_counts))
        else:
            scores = scorer.score_documents(texts.tokens, name)
            rankings[name] = scores.attribute_words(occurrences).rank_words()

    top_k_values = {
        False: faithfulness_config.deleted_word_counts,
        True: faithfulness_config.retained_word_counts,
    }
    masks = {
        (name, should_keep, k): [
            WordMask.from_word_indices(index, should_keep, ranking[:k])
            for index, ranking in enumerate(word_rankings)
        ]
        for name, word_rankings in rankings.items()
        for should_keep in top_k_values
        for k in top_k_values[should_keep]
    }
    primary_rankings = next(iter(precomputed_rankings.values()))
    baseline_key = (BASELINE_CHECK_KEY, False, TOP_WORD_COUNT)
    masks[baseline_key] = [
        WordMask.from_word_indices(index, False, ranking[:TOP_WORD_COUNT])
        for index in baseline_indices
        for ranking in (
            primary_rankings[index],
            _rank_words_randomly(texts.tokens[index], word_counts[index]),
        )
    ]
    masked_probabilities = _predict_masked_documents(scorer, texts.tokens, masks)
    metric_values = {
        name: compute_opinion_rank_metrics(word_rankings, texts.opinions)
        | compute_faithfulness_metrics(
            original_probabilities,
            gold_label_ids,
            *(
                {k: masked_probabilities[name, should_keep, k] for k in top_k_values[should_keep]}
                for should_keep in top_k_values
            ),
        )
        for name, word_rankings in rankings.items()
    }
    if baseline_indices:
        metric_values[BASELINE_CHECK_KEY] = compute_baseline_outcomes(
            original_probabilities[baseline_indices],
            masked_probabilities[baseline_key][::2],
            masked_probabilities[baseline_key][1::2],
        )
    return metric_values


def _rank_words_randomly(document: TokenizedDocument, word_count: int) -> np.ndarray:
    """Return a random permutation of the word positions, seeded by the document's token ids."""
    # This seed makes the result independent of block boundaries and of the worker count.
    return np.random.default_rng(document.ids).permutation(word_count)


def _predict_masked_documents(
    scorer: "Scorer",
    documents: Sequence[TokenizedDocument],
    masks: Mapping[tuple[str, bool, int], list[WordMask]],
) -> dict[tuple[str, bool, int], np.ndarray]:
    """Return the (masks, labels) probabilities for each list in `masks`.

    Equal masks are scored once. Tokens are removed rather than text, so that no word moves in from
    beyond the length limit.
    """
    distinct_masks = list(dict.fromkeys(mask for mask_list in masks.values() for mask in mask_list))
    masked_documents = []
    for document_index, should_keep, word_indices in distinct_masks:
        document = documents[document_index]
        masked_documents.append(
            (document.keep_words if should_keep else document.remove_words)(np.array(word_indices))
        )
    probabilities = dict(
        zip(distinct_masks, scorer.predict_probabilities(masked_documents), strict=True)
    )
    return {
        key: np.array([probabilities[mask] for mask in mask_list])
        for key, mask_list in masks.items()
    }
