"""Running a classifier on micro-batches, with out-of-memory retries and float32 re-scoring."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysuite.config.resolved import InferenceSettings
from raysuite.data.batching import group_by_length
from raysuite.data.schema import TokenizedDocument
from raysuite.errors import UserError
from raysuite.models.batch import Batch, to_device
from raysuite.models.classifier import Classifier
from raysuite.models.hidden_state_cache import HiddenStateCache
from raysuite.models.int8 import Int8Layers
from raysuite.models.kernels import is_out_of_memory
from raysuite.scoring.precision import Int8ErrorMonitor, find_rows_near_boundary

# Its first result is the (documents, labels) logits.
BatchFunction = Callable[[Batch], list[Tensor]]


class MicroBatchResults(NamedTuple):
    """The concatenated results of a `BatchFunction`, in processing order."""

    document_indices: np.ndarray  # (rows,) a re-scored document occurs twice
    tensors: list[Tensor]  # each (rows, ...), or packed (tokens, ...)

    def find_row_indices(self) -> np.ndarray:
        """Return the index of each document's last row, (documents,)."""
        _, reversed_indices = np.unique(self.document_indices[::-1], return_index=True)
        return len(self.document_indices) - 1 - reversed_indices

    def find_token_indices(self, lengths: np.ndarray) -> np.ndarray:
        """Return the packed indices of the documents' tokens, given their `lengths`."""
        row_lengths = lengths.clip(min=1)[self.document_indices]  # An empty document has one token.
        row_starts = (np.cumsum(row_lengths) - row_lengths)[self.find_row_indices()]
        offsets = row_starts - (np.cumsum(lengths) - lengths)
        return np.arange(lengths.sum()) + np.repeat(offsets, lengths)

    def gather_logits(self) -> Tensor:
        """Return the (documents, labels) logits in input order, on their device."""
        logits = self.tensors[0]
        return logits.index_select(0, to_device(self.find_row_indices(), logits.device))


class MicroBatchRunner:
    """Groups documents into micro-batches, and applies a function to each.

    Attributes:
        hidden_state_cache: If set, it replaces the encoder's forward pass.
        int8_layers: If set, the encoder uses them outside of `disable_int8`.
        processed_token_count: The number of tokens that the model has read.
    """

    def __init__(
        self, classifier: Classifier, settings: InferenceSettings, device: torch.device
    ) -> None:
        self.hidden_state_cache: HiddenStateCache | None = None
        self.int8_layers: Int8Layers | None = None
        self.processed_token_count = 0
        self._classifier, self._settings, self._device = classifier, settings, device
        # The micro-batch token limit, which becomes finite after an out-of-memory error.
        self._max_batch_tokens = float("inf")
        self._error_monitor = Int8ErrorMonitor()

    @contextmanager
    def disable_int8(self, is_disabled: bool = True) -> Iterator[None]:
        """Use the encoder's floating-point layers within the context, if `is_disabled`."""
        int8_layers = self.int8_layers
        try:
            self.int8_layers = None if is_disabled else int8_layers
            yield
        finally:
            self.int8_layers = int8_layers

    def process_documents(
        self,
        documents: Sequence[TokenizedDocument],
        default_token_budget: int,
        process_batch: BatchFunction,
    ) -> MicroBatchResults:
        """Apply `process_batch` to all `documents`. `score.batch_tokens` overrides the budget.

        With int8 layers, the documents near a decision boundary are processed again in float32.
        """
        token_budget = self._settings.score.batch_tokens or default_token_budget
        all_indices = np.arange(len(documents))
        if self.int8_layers is None:
            return self._process_subset(documents, all_indices, token_budget, process_batch)
        int8_budget = token_budget if self.int8_layers.is_batch_invariant else 1
        with self.int8_layers.substitute_layers():
            results = self._process_subset(documents, all_indices, int8_budget, process_batch)
        logits = results.gather_logits().numpy()
        if not len(near_indices := find_rows_near_boundary(logits)):
            return results
        rescored = self._process_subset(documents, near_indices, token_budget, process_batch)
        self._error_monitor.record_errors(
            logits[rescored.document_indices], rescored.tensors[0].numpy()
        )
        return MicroBatchResults(
            np.concatenate([results.document_indices, rescored.document_indices]),
            [torch.cat(pair) for pair in zip(results.tensors, rescored.tensors, strict=True)],
        )

    def _process_subset(
        self,
        documents: Sequence[TokenizedDocument],
        pending_indices: np.ndarray,
        token_budget: int,
        process_batch: BatchFunction,
    ) -> MicroBatchResults:
        """Process `pending_indices` in micro-batches, which shrink after an out-of-memory error.

        Nothing is copied to the host in between, so the host prepares a micro-batch while the GPU
        runs the previous one.
        """
        lengths = np.array([len(document) for document in documents])
        self.processed_token_count += int(lengths[pending_indices].sum())
        completed_indices, results = [], []
        while len(pending_indices):
            token_budget = int(min(token_budget, self._max_batch_tokens))
            for group in group_by_length(
                lengths[pending_indices], token_budget, self._classifier.is_packed
            ):
                batch_indices = pending_indices[group]
                try:
                    results.append(
                        process_batch(
                            self._collate_batch([documents[index] for index in batch_indices])
                        )
                    )
                except RuntimeError as error:
                    self._reduce_batch_token_limit(error, lengths[batch_indices])
                    break
                completed_indices += batch_indices.tolist()
            pending_indices = np.setdiff1d(pending_indices, completed_indices)
        return MicroBatchResults(
            np.array(completed_indices),
            [torch.cat(tensors) for tensors in zip(*results, strict=True)],
        )

    def _collate_batch(self, documents: Sequence[TokenizedDocument]) -> Batch:
        """Build a batch on the model's device, with cached hidden states if there is a cache."""
        states = (
            self.hidden_state_cache.concatenate_states(documents, self._device)
            if self.hidden_state_cache
            else None
        )
        return self._classifier.collate(documents, self._device)._replace(states=states)

    def _reduce_batch_token_limit(self, error: RuntimeError, lengths: np.ndarray) -> None:
        """Halve the micro-batch token limit after an out-of-memory `error`.

        Re-raises any other error, and raises `UserError` if the micro-batch had one document.
        """
        if not is_out_of_memory(error):
            raise error
        if len(lengths) == 1:
            has_windows = self._settings.model.window_count > 1
            suggestion = "Lower model.windows, or free" if has_windows else "Free"
            raise UserError(
                f"One document of {lengths[0]:,} tokens does not fit into the memory of the "
                f"{self._device.type} device. {suggestion} some device memory."
            ) from error
        self._max_batch_tokens = min(self._max_batch_tokens, lengths.sum() // 2)
