"""Truncation of token ids, and the special tokens that surround a document or an aspect pair."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from tokenizers import Tokenizer

from raysuite.data.schema import (
    TokenRole,
)

NO_SOURCE_INDEX = -1


@dataclass(frozen=True)
class TemplatedTokens:
    """The tokens of a text with special tokens added. Each array has the shape (tokens,)."""

    ids: np.ndarray
    source_indices: np.ndarray  # into the text's tokens; NO_SOURCE_INDEX outside the first segment
    roles: np.ndarray


class SpecialTokenTemplate:
    """Truncates token ids and adds a tokenizer's special tokens around them.

    The special tokens are inferred by encoding one sample text and one sample pair.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int, window_count: int) -> None:
        self._max_length = max_length
        prefix_ids, suffix_ids = _extract_special_tokens(tokenizer, "a")
        _, separator_ids, final_ids = _extract_special_tokens(tokenizer, "a", "a")
        self._special_ids = {
            TokenRole.CLS: prefix_ids,
            TokenRole.SEP: suffix_ids,
            TokenRole.SECOND_SEP: separator_ids[len(suffix_ids) :],
            TokenRole.FINAL_SEP: final_ids if len(final_ids) else suffix_ids,
        }
        self.max_text_tokens = (max_length - len(prefix_ids) - len(suffix_ids)) * window_count
        self.max_tokens = self.max_text_tokens + len(prefix_ids) + len(suffix_ids)

    def wrap_document(self, ids: np.ndarray) -> TemplatedTokens:
        """Truncate `ids` to `max_text_tokens`, and add the leading and trailing special tokens."""
        prefix_ids, suffix_ids = self._special_ids[TokenRole.CLS], self._special_ids[TokenRole.SEP]
        ids = ids[: self.max_text_tokens]
        layout = _get_document_layout(len(prefix_ids), len(ids), len(suffix_ids))
        return TemplatedTokens(
            np.concatenate([prefix_ids, ids, suffix_ids], dtype=np.int32), *layout
        )

    def wrap_aspect_pair(self, ids: np.ndarray, aspect: range) -> TemplatedTokens:
        """Build `[CLS] context [SEP] aspect [SEP]` from a window around the `aspect` tokens."""
        token_budget = self._max_length - sum(map(len, self._special_ids.values()))
        aspect = aspect[: max(token_budget // 3, 1)]  # it is read twice, and needs some context
        context_budget = max(token_budget - 2 * len(aspect), 0)
        right_count = min(
            len(ids) - aspect.stop, max(context_budget - aspect.start, (context_budget + 1) // 2)
        )
        left_count = min(aspect.start, context_budget - right_count)
        aspect_indices = np.arange(aspect.start, aspect.stop)
        indices_by_role = {
            TokenRole.LEFT_CONTEXT: np.arange(aspect.start - left_count, aspect.start),
            TokenRole.ASPECT: aspect_indices,
            TokenRole.RIGHT_CONTEXT: np.arange(aspect.stop, aspect.stop + right_count),
        }
        return _concatenate_segments(
            ids, self._special_ids | {TokenRole.ASPECT_QUERY: ids[aspect_indices]}, indices_by_role
        )


@lru_cache(maxsize=256)
def _get_document_layout(
    prefix_count: int, text_count: int, suffix_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `source_indices` and `roles` for a document with these token counts.

    Documents of one length share the cached arrays, also when pickled.
    """
    roles = np.repeat(
        np.array([TokenRole.CLS, TokenRole.LEFT_CONTEXT, TokenRole.SEP], dtype=np.int32),
        [prefix_count, text_count, suffix_count],
    )
    is_text_token = roles == TokenRole.LEFT_CONTEXT
    return np.where(is_text_token, np.arange(len(roles)) - prefix_count, NO_SOURCE_INDEX), roles


def _concatenate_segments(
    ids: np.ndarray,
    special_ids: dict[TokenRole, np.ndarray],
    indices_by_role: dict[TokenRole, np.ndarray],
) -> TemplatedTokens:
    """Join `special_ids` and the selections `indices_by_role` of `ids`, in `TokenRole` order."""
    segments = special_ids | {role: ids[indices] for role, indices in indices_by_role.items()}
    order = sorted(segments)
    return TemplatedTokens(
        np.concatenate([segments[role] for role in order]).astype(np.int32),
        np.concatenate(
            [
                indices_by_role.get(role, np.full(len(segments[role]), NO_SOURCE_INDEX))
                for role in order
            ]
        ),
        np.repeat(np.array(order, dtype=np.int32), [len(segments[role]) for role in order]),
    )


def _extract_special_tokens(tokenizer: Tokenizer, *texts: str) -> list[np.ndarray]:
    """Return the ids of the special tokens before, between and after the encoded `texts`."""
    encoding = tokenizer.encode(*texts)
    special_runs: list[list[int]] = [[] for _ in range(len(texts) + 1)]
    run_index = 0
    for token_id, sequence_id in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if sequence_id is None:
            special_runs[run_index].append(token_id)
        else:
            run_index = sequence_id + 1
    return [np.array(special_run, dtype=np.int32) for special_run in special_runs]
