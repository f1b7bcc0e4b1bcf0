"""A file cache of a frozen encoder's hidden states. A node's processes share its memory map."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from raysuite.data.schema import TokenizedDocument
from raysuite.models.classifier import Classifier


def count_state_rows(classifier: Classifier, documents: Sequence[TokenizedDocument]) -> list[int]:
    """Return each document's row count in the result of `Classifier.compute_hidden_states`."""
    return [
        1 if classifier.head.use_first_token_only else len(document) or 1 for document in documents
    ]


def compute_state_key(document: TokenizedDocument) -> int:
    """Return a 64-bit hash of the token ids and roles, which determine the hidden states."""
    arrays = [document.ids] if document.roles is None else [document.ids, document.roles]
    digest = hashlib.blake2b(np.concatenate(arrays, dtype=np.int32).data, digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def write_hidden_states(
    path: Path, documents: Sequence[TokenizedDocument], states: Tensor, row_counts: list[int]
) -> None:
    """Write a cache file with `states`, in which document i has the next `row_counts[i]` rows."""
    keys = torch.tensor(list(map(compute_state_key, documents)))
    save_file({"states": states, "keys": keys, "rows": torch.tensor(row_counts)}, path)


class HiddenStateCache:
    """A read-only lookup of hidden states by document, in files from `write_hidden_states`."""

    def __init__(self, paths: Iterable[Path], precision: str) -> None:
        """Index the files at `paths`. `precision` is the precision that the encoder ran in."""
        self.precision = precision
        self._entries: dict[int, tuple[Tensor, int, int]] = {}
        for path in paths:
            tensors = load_file(path)
            columns = tensors["keys"], tensors["rows"].cumsum(0), tensors["rows"]
            for key, end, row_count in zip(*(column.tolist() for column in columns), strict=True):
                self._entries.setdefault(key, (tensors["states"], end - row_count, end))

    def get(self, document: TokenizedDocument) -> Tensor | None:
        """Return the hidden states of `document`, or None if they are not cached."""
        entry = self._entries.get(compute_state_key(document))
        return entry[0][entry[1] : entry[2]] if entry else None

    def concatenate_states(
        self, documents: Sequence[TokenizedDocument], device: torch.device
    ) -> Tensor | None:
        """Return the states of `documents` in the layout of `Classifier.compute_hidden_states`.

        Return None unless every document is cached.
        """
        cached_states = [
            states for document in documents if (states := self.get(document)) is not None
        ]
        return torch.cat(cached_states).to(device) if len(cached_states) == len(documents) else None
