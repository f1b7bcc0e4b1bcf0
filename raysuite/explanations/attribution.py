"""Token attribution methods, and their aggregation into word attributions on the model's device.

The methods are gradient saliency, integrated gradients and signed attention.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raysuite.data.occurrences import WordOccurrences
from raysuite.data.schema import TokenizedDocument
from raysuite.data.text import StrippedText
from raysuite.explanations.aggregation import DOCUMENT_KEYS, TOP_WORD_COUNT, build_concept_columns
from raysuite.models.batch import Batch, to_device
from raysuite.models.classifier import Classifier
from raysuite.models.heads.layers import HeadOutput, cast_to_at_least_float32, normalize_weights

# Each function maps embeddings and their gradient, both (tokens, hidden_size), to (tokens,).
SALIENCY_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gradient_x_input": lambda embeddings, gradient: (gradient * embeddings).sum(dim=-1).abs(),
    "signed_gradient": lambda embeddings, gradient: (
        (gradient * embeddings).sum(dim=-1).clamp(min=0)
    ),
    "gradient_norm": lambda embeddings, gradient: torch.linalg.vector_norm(gradient, dim=-1),
}

# With this floor, attention still ranks the tokens that do not support the prediction.
_MIN_TOKEN_SUPPORT = 1e-4
# A fixed batch shape gives the same rounding, whichever block first contains a token.
_TOKEN_BATCH_SIZES = {"cpu": 64, "cuda": 1024}
_INTERACTIVE_TOKEN_BATCH_SIZE = 8  # A single text has few uncached tokens.


@dataclass(frozen=True)
class DocumentAttribution:
    """One document's weight per word occurrence. With `audit.unit=piece`, the words are tokens."""

    words: list[str]
    spans: np.ndarray  # (words, 2) in the text without markup
    weights: np.ndarray  # (words,)
    weights_by_concept: np.ndarray  # (words, concepts)


def build_heat_map(
    stripped_text: StrippedText, attribution: DocumentAttribution, concept_ids: list[int]
) -> list[dict[str, Any]]:
    """Return each word with its weight and its [start, end) span in the text with markup.

    For each N in `concept_ids`, which start at 1, `concept_N` is the word's weight under concept N.
    """
    entries = []
    columns = attribution.words, attribution.spans.tolist(), attribution.weights.tolist()
    for word_index, (word, span, weight) in enumerate(zip(*columns, strict=True)):
        start, end = stripped_text.map_span_to_original(*span)
        concept_weights = {
            f"concept_{concept_id}": float(
                attribution.weights_by_concept[word_index, concept_id - 1]
            )
            for concept_id in concept_ids
        }
        entries.append(
            {"word": word, "start": start, "end": end, "weight": weight, **concept_weights}
        )
    return entries


def build_concept_table(
    attribution: DocumentAttribution, concept_weights: np.ndarray
) -> list[dict[str, Any]]:
    """Return a document's concepts by descending weight, each with its id and top words.

    Concept ids start at 1. `concept_weights` is (concepts,).
    """
    return [
        {
            "concept": int(concept_index) + 1,
            "weight": float(concept_weights[concept_index]),
            "words": [
                {
                    "word": attribution.words[word_index],
                    "weight": float(attribution.weights_by_concept[word_index, concept_index]),
                }
                for word_index in _find_top_indices(
                    attribution.weights_by_concept[:, concept_index], TOP_WORD_COUNT
                )
            ],
        }
        for concept_index in _find_top_indices(concept_weights, len(concept_weights))
    ]


def _find_top_indices(weights: np.ndarray, top_k: int) -> np.ndarray:
    """Return the indices of the `top_k` largest `weights`, in descending order of weight."""
    return np.argsort(-weights, kind="stable")[:top_k]


class WordAttributions:
    """The token weights of a block of documents, summed per word occurrence."""

    def __init__(self, occurrences: WordOccurrences, token_weights: Tensor) -> None:
        """`token_weights` is (tokens, 1 + concepts): the overall weight, then each concept's."""
        self._occurrences, self._device = occurrences, token_weights.device
        # Row 0 collects the tokens that belong to no word.
        sums = token_weights.new_zeros(
            1 + len(occurrences.word_ids), token_weights.shape[1], dtype=torch.float64
        )
        sums.index_add_(
            0, self._copy_to_device(occurrences.token_to_word + 1), token_weights.double()
        )
        self._weights = sums[1:]
        self._document_ids = self._copy_to_device(occurrences.document_indices)

    def get_document_attribution(self, document_index: int) -> DocumentAttribution:
        """Return one document's words, spans and weights, copied to host memory."""
        word_slice = slice(*self._occurrences.document_starts[document_index : document_index + 2])
        weights = self._weights[word_slice].cpu().numpy()
        words = self._occurrences.vocabulary.take(
            self._occurrences.word_ids[word_slice]
        ).to_pylist()
        return DocumentAttribution(
            words, self._occurrences.spans[word_slice], weights[:, 0], weights[:, 1:]
        )

    def rank_words(self) -> list[np.ndarray]:
        """Return each document's word positions in descending order of weight."""
        starts = self._occurrences.document_starts
        return np.split(
            self._sorted_indices.cpu().numpy() - starts[self._occurrences.document_indices],
            starts[1:-1],
        )

    def list_top_words(self) -> tuple[pa.Array, pa.Array]:
        """Return two list arrays: each document's top `TOP_WORD_COUNT` words and their weights."""
        occurrences = self._occurrences
        offsets = pa.array(
            np.cumsum([0, *np.diff(occurrences.document_starts).clip(max=TOP_WORD_COUNT)]),
            pa.int32(),
        )
        words = occurrences.vocabulary.take(occurrences.word_ids[self._top_indices.cpu().numpy()])
        weights = pa.array(self._weights[self._top_indices, 0].cpu().numpy())
        return pa.ListArray.from_arrays(offsets, words), pa.ListArray.from_arrays(offsets, weights)

    def sum_by_word(self, document_keys: pa.Table, unit: str) -> pa.Table:
        """Sum counts and weights by document key and word: the numerators of Eq. 5 and 7.

        `document_keys` has the `DOCUMENT_KEYS` columns and one row per document.
        """
        occurrences, first_row_by_key = self._occurrences, dict[tuple[str, ...], int]()
        rows = zip(*(document_keys[key].to_pylist() for key in DOCUMENT_KEYS), strict=True)
        group_ids = np.array(
            [first_row_by_key.setdefault(row, row_index) for row_index, row in enumerate(rows)]
        )
        vocabulary_size = max(len(occurrences.vocabulary), 1)
        word_group_ids = self._copy_to_device(group_ids)[self._document_ids]
        keys = word_group_ids * vocabulary_size + self._copy_to_device(occurrences.word_ids)
        distinct_keys, key_indices = keys.unique(return_inverse=True)

        statistics = self._weights.new_zeros(len(keys), 3)
        statistics[:, 0], statistics[:, 1] = 1, self._copy_to_device(occurrences.is_first)
        statistics[self._top_indices, 2] = self._weights[self._top_indices, 0]
        values = torch.cat([statistics, self._weights], dim=1)
        totals = values.new_zeros(len(distinct_keys), values.shape[1]).index_add_(
            0, key_indices, values
        )
        word_counts, document_counts, top_weights, weights, *_ = columns = (
            totals.T.contiguous().cpu().numpy()
        )
        row_indices, word_ids = np.divmod(distinct_keys.cpu().numpy(), vocabulary_size)
        return pa.table(
            {
                **{key: document_keys[key].take(row_indices) for key in DOCUMENT_KEYS},
                "unit": pa.repeat(unit, len(word_ids)),
                "word": occurrences.vocabulary.take(word_ids),
                "count": word_counts.astype(np.int64),
                "documents": document_counts.astype(np.int64),
                "weight": weights,
                "heaviest_weight": top_weights,
                **build_concept_columns(columns[4:].T),
            }
        )

    @cached_property
    def _sorted_indices(self) -> Tensor:
        """Return the word indices sorted by document, then descending weight, then position."""
        by_weight = self._weights[:, 0].argsort(descending=True, stable=True)
        return by_weight[self._document_ids[by_weight].argsort(stable=True)]

    @cached_property
    def _top_indices(self) -> Tensor:
        """Return the block-wide indices of each document's top `TOP_WORD_COUNT` words."""
        document_ids = self._occurrences.document_indices
        ranks = np.arange(len(document_ids)) - self._occurrences.document_starts[document_ids]
        return self._sorted_indices[self._copy_to_device(np.flatnonzero(ranks < TOP_WORD_COUNT))]

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._device)


class EmbeddingGradients(NamedTuple):
    """A forward pass, its (tokens, hidden_size) embeddings and the log-odds gradient at them."""

    output: HeadOutput
    embeddings: Tensor
    gradient: Tensor

    def compute_saliency(self, method: str, batch: Batch) -> Tensor:
        """Return (documents, tokens) saliency by `method`. Each row sums to 1 over its words."""
        values = SALIENCY_FUNCTIONS[method](
            *map(cast_to_at_least_float32, (self.embeddings, self.gradient))
        )
        return normalize_weights(batch.packing.unpack(values), batch.is_word)


def compute_log_odds(logits: Tensor, label_ids: Tensor) -> Tensor:
    """Return log(p / (1 − p)) for the probability p of each row's label in `label_ids`.

    Its gradient is the cross-entropy's divided by p − 1. It therefore gives the same normalized
    saliency, but does not vanish when the model is confident.
    """
    logits = cast_to_at_least_float32(logits)
    is_label = label_ids[:, None] == torch.arange(logits.shape[1], device=label_ids.device)
    other_logsumexp = logits.masked_fill(is_label, float("-inf")).logsumexp(dim=1)
    return logits.gather(1, label_ids[:, None])[:, 0] - other_logsumexp


def compute_embedding_gradients(
    classifier: Classifier,
    batch: Batch,
    label_ids: Tensor | None = None,
    embeddings: Tensor | None = None,
    create_graph: bool = False,
) -> EmbeddingGradients:
    """Run the classifier and differentiate the log-odds with respect to the input embeddings.

    `label_ids` defaults to the predictions, and `embeddings` to those of `batch`. Documents do not
    interact, so one backward pass of the summed log-odds gives every document's gradient.
    """
    with torch.enable_grad():
        inputs = classifier.embed(batch) if embeddings is None else embeddings
        inputs = inputs if inputs.requires_grad else inputs.detach().requires_grad_()
        output = classifier(batch, inputs)
        log_odds = compute_log_odds(
            output.logits, output.logits.argmax(dim=1) if label_ids is None else label_ids
        )
        (gradient,) = torch.autograd.grad(log_odds.sum(), inputs, create_graph=create_graph)
    return EmbeddingGradients(output, inputs, gradient)


def compute_integrated_gradients(
    classifier: Classifier, batch: Batch, label_ids: Tensor, step_count: int
) -> Tensor:
    """Return each token's signed contribution to the log-odds, as (documents, tokens).

    The integral uses `step_count` Gauss–Legendre nodes. The baseline has zero embeddings for the
    words, and keeps the special tokens and the query.
    """
    embeddings = classifier.embed(batch).detach()
    word_embeddings = embeddings * batch.packing.pack(batch.is_word)[:, None]
    gradient_integral = cast_to_at_least_float32(torch.zeros_like(embeddings))
    for node, weight in zip(*np.polynomial.legendre.leggauss(step_count), strict=True):
        interpolated = embeddings - (1 - node) / 2 * word_embeddings
        gradients = compute_embedding_gradients(classifier, batch, label_ids, interpolated)
        gradient_integral += weight / 2 * gradients.gradient
    return batch.packing.unpack((gradient_integral * word_embeddings).sum(dim=-1))


class TokenLogitCache:
    """Caches the logits of each token, scored as a document of its own, for signed attention.

    Signed attention scales a token's attention by the token's support for the prediction. Hidden
    states cannot measure that support, because a fine-tuned encoder writes the document's
    prediction into every token's state. docs/methods.md has the formula.
    """

    def __init__(
        self,
        compute_logits: Callable[[np.ndarray], Tensor],
        vocabulary_size: int,
        label_count: int,
        device: torch.device,
        is_interactive: bool = False,
    ) -> None:
        """`compute_logits` maps (tokens,) ids below `vocabulary_size` to (tokens, labels)."""
        self._compute_logits, self._device = compute_logits, device
        self._batch_size = (
            _INTERACTIVE_TOKEN_BATCH_SIZE if is_interactive else _TOKEN_BATCH_SIZES[device.type]
        )
        self._is_cached = np.zeros(vocabulary_size, dtype=bool)
        # Only cached tokens have a row of logits, because word-vector vocabularies have millions of
        # entries. Padding tokens map to row 0.
        self._row_by_token_id = torch.zeros(vocabulary_size, dtype=torch.long, device=device)
        self._logits = torch.zeros(1, label_count, device=device)

    def cache_new_tokens(self, documents: Sequence[TokenizedDocument]) -> None:
        """Compute and store the logits of the token ids in `documents` that are not cached yet."""
        token_ids = np.concatenate([document.ids for document in documents])
        new_ids = np.unique(token_ids[~self._is_cached[token_ids]]).astype(np.int64)
        if not len(new_ids):
            return
        batch_size, cached_count = self._batch_size, len(self._logits)
        batches = np.resize(new_ids, (math.ceil(len(new_ids) / batch_size), batch_size))
        logits = torch.cat(list(map(self._compute_logits, batches)))[: len(new_ids)]
        self._logits = torch.cat([self._logits, cast_to_at_least_float32(logits)])
        row_indices = torch.arange(cached_count, cached_count + len(new_ids), device=self._device)
        self._row_by_token_id[to_device(new_ids, self._device)] = row_indices
        self._is_cached[new_ids] = True

    def compute_signed_attention(self, output: HeadOutput, batch: Batch) -> Tensor:
        """Return (documents, tokens) attention, scaled by token support for the prediction.

        Each row sums to 1. The documents must have been passed to `cache_new_tokens`.
        """
        logits = self._logits[self._row_by_token_id[batch.ids]]
        predicted_ids = output.logits.argmax(dim=1)[batch.packing.sequence_indices, None]
        best_other_logits = logits.scatter(1, predicted_ids, float("-inf")).amax(dim=1)
        support = (logits.gather(1, predicted_ids)[:, 0] - best_other_logits).clamp(min=0)
        # Which predictive word gets the attention depends on the seed, so add a uniform term.
        attention = output.token_weights + 1 / batch.is_word.sum(dim=1, keepdim=True)
        return normalize_weights(
            attention * batch.packing.unpack(support**2 + _MIN_TOKEN_SUPPORT), batch.is_word
        )
