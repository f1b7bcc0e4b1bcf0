"""Collation of tokenized documents into the tensors that a classifier takes.

A packed tensor, (tokens, ...), concatenates the sequences without padding. A padded tensor has the
shape (sequences, padded_length, ...).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysuite.data.schema import (
    NO_TAG,
    NO_WORD,
    TokenizedDocument,
    TokenRole,
    build_encoder_sequences,
)

NO_ROLE = len(TokenRole)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. A copy to a GPU uses pinned memory and does not block the host."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Packing(NamedTuple):
    """The mapping between a batch's packed and padded layouts.

    Hidden states stay packed, while masks and token weights are padded.
    """

    attention_mask: Tensor  # (sequences, padded_length) False for padding
    flat_indices: Tensor  # (tokens,) each token's index in the flattened padded layout
    offsets: Tensor  # (sequences + 1,) the start index of each sequence, as int32
    # None unless control flow may depend on the lengths: on a CPU, and outside a captured graph.
    lengths: tuple[int, ...] | None

    @classmethod
    def from_lengths(
        cls, lengths: Sequence[int], device: torch.device, padded_length: int | None
    ) -> "Packing":
        """Build the packing for sequences of `lengths` tokens.

        `padded_length=None` pads to the longest sequence. A given `padded_length` fixes the shape
        for graph capture, so no control flow may depend on the lengths.
        """
        attention_mask = np.arange(padded_length or max(lengths)) < np.array(lengths)[:, None]
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        tensors = [
            to_device(array, device)
            for array in (attention_mask, np.flatnonzero(attention_mask), offsets)
        ]
        should_keep_lengths = device.type == "cpu" and padded_length is None
        return cls(
            tensors[0], tensors[1], tensors[2], tuple(lengths) if should_keep_lengths else None
        )

    @property
    def padded_length(self) -> int:
        return self.attention_mask.shape[1]

    @property
    def positions(self) -> Tensor:
        """The position of each token within its sequence, (tokens,)."""
        return self.flat_indices % self.padded_length

    @property
    def sequence_indices(self) -> Tensor:
        """The index of the sequence that each token belongs to, (tokens,)."""
        return self.flat_indices // self.padded_length

    @property
    def first_token_indices(self) -> Tensor:
        """The packed index of each sequence's first token, (sequences,)."""
        return self.offsets[:-1].long()

    def unpack(self, values: Tensor) -> Tensor:
        """Convert (tokens, ...) to (sequences, padded_length, ...), with zeros for padding."""
        if len(values) < self.attention_mask.numel():
            zeros = values.new_zeros(self.attention_mask.numel(), *values.shape[1:])
            values = zeros.index_copy_(0, self.flat_indices, values)
        return values.unflatten(0, self.attention_mask.shape)

    def pack(self, values: Tensor) -> Tensor:
        """Convert (sequences, padded_length, ...) to (tokens, ...) by dropping the padding."""
        return values.flatten(0, 1).index_select(0, self.flat_indices)


class EncoderInputs(NamedTuple):
    """The encoder's input sequences, for documents that are split into views or windows."""

    packing: Packing
    source_indices: Tensor  # (encoder tokens,) indices into `Batch.ids`
    segment_ids: Tensor  # (encoder tokens,)
    # (tokens, views) indices into the encoder tokens; 0 for a token that is not in the view.
    state_indices: Tensor


class Batch(NamedTuple):
    """The tensors of a list of documents, on one device."""

    ids: Tensor  # (tokens,)
    packing: Packing
    # The next three tensors are padded, (documents, padded_length).
    is_word: Tensor  # True for tokens of words, which alone receive attribution
    roles: Tensor  # NO_ROLE for padding, and for documents without an aspect
    tags: Tensor  # dependency tag ids, or NO_TAG
    encoder_inputs: EncoderInputs | None  # None if each document is one encoder sequence
    states: Tensor | None = None  # the cached hidden states of a frozen encoder

    @property
    def segment_ids(self) -> Tensor:
        """The token type ids, (tokens,): 1 in the second text of a pair, and otherwise 0."""
        roles = self.packing.pack(self.roles)
        return ((roles >= TokenRole.ASPECT_QUERY) & (roles != NO_ROLE)).long()

    def get_view_mask(self, name: str) -> Tensor:
        """Return the padded mask of the tokens in the view `name`, `sentence` or `aspect`."""
        if name == "sentence":
            return self.roles <= TokenRole.SEP
        return self.packing.attention_mask & (
            (self.roles == TokenRole.CLS) | (self.roles >= TokenRole.ASPECT_QUERY)
        )


@dataclass(frozen=True)
class Collator:
    """A callable that converts tokenized documents to a `Batch`."""

    padding_id: int
    views: tuple[str, ...]
    max_length: int
    use_windows: bool = False

    def is_single_sequence(self, documents: Sequence[TokenizedDocument]) -> bool:
        """Return whether each document is one encoder sequence, without views or windows."""
        needs_windows = self.use_windows and max(map(len, documents)) > self.max_length
        return self.views == ("all",) and not needs_windows

    def __call__(
        self,
        documents: Sequence[TokenizedDocument],
        device: torch.device | str,
        padded_length: int | None = None,
    ) -> Batch:
        """Collate `documents` on `device`. `padded_length=None` pads to the longest document."""
        device = torch.device(device)
        # Without special tokens, deleting the top-k words can leave a short document empty.
        placeholder = TokenizedDocument(np.array([self.padding_id]), np.array([NO_WORD]))
        documents = [document if len(document) else placeholder for document in documents]
        lengths = [len(document) for document in documents]

        def pad_attribute(name: str, padding: int) -> np.ndarray:
            """Return the documents' attribute `name` as one array, padded with `padding`."""
            values = np.full((len(lengths), padded_length or max(lengths)), padding, dtype=np.int64)
            # With windows, only `_build_encoder_inputs` uses a document's roles.
            if name == "roles" and self.use_windows:
                return values
            for row, document in zip(values, documents, strict=True):
                if (attribute_values := getattr(document, name)) is not None:
                    row[: len(attribute_values)] = attribute_values
            return values

        is_word = pad_attribute("word_index", NO_WORD) != NO_WORD
        is_word[~is_word.any(axis=1), 0] = True  # a softmax needs one unmasked token
        ids = np.concatenate([document.ids for document in documents], dtype=np.int64)
        is_single_sequence = self.is_single_sequence(documents)
        encoder_inputs = (
            None if is_single_sequence else self._build_encoder_inputs(documents, device)
        )
        return Batch(
            ids=to_device(ids, device),
            packing=Packing.from_lengths(lengths, device, padded_length),
            is_word=to_device(is_word, device),
            roles=to_device(pad_attribute("roles", NO_ROLE), device),
            tags=to_device(pad_attribute("tags", NO_TAG), device),
            encoder_inputs=encoder_inputs,
        )

    def _build_encoder_inputs(
        self, documents: Sequence[TokenizedDocument], device: torch.device
    ) -> EncoderInputs:
        """Split `documents` into one encoder sequence per view and window, with index mappings."""
        starts = np.cumsum([0, *map(len, documents)])
        state_indices = np.zeros((starts[-1], len(self.views)), dtype=np.int64)
        source_indices, segment_ids, offset = [], [], 0
        window_size = self.max_length if self.use_windows else None
        for column, view in enumerate(self.views):
            for start, document in zip(starts, documents, strict=False):
                # In reverse order, so that special tokens take their states from the first window.
                for sequence in reversed(build_encoder_sequences(document, view, window_size)):
                    positions = np.arange(len(sequence.source_indices))
                    state_indices[start + sequence.target_indices, column] = offset + positions
                    source_indices.append(start + sequence.source_indices)
                    is_second_segment = np.zeros(len(positions), dtype=np.int64)
                    if view == "all" and document.roles is not None:
                        is_second_segment += (
                            document.roles[sequence.source_indices] >= TokenRole.ASPECT_QUERY
                        )
                    segment_ids.append(is_second_segment)
                    offset += len(positions)
        packing = Packing.from_lengths([len(indices) for indices in source_indices], device, None)
        arrays = np.concatenate(source_indices), np.concatenate(segment_ids), state_indices
        return EncoderInputs(packing, *(to_device(array, device) for array in arrays))
