"""Grouping of documents into batches and micro-batches, for both training and scoring."""

from collections.abc import Sequence

import numpy as np

from raysuite.data.schema import TokenizedDocument

# A document joins a padded micro-batch only while padding is below this fraction of the budget.
_MAX_PADDING_FRACTION = 1 / 12
# Packed tokens have no padding, but their weights are padded, to at most this many token budgets.
_MAX_PADDED_BUDGET_FACTOR = 2
# Training batches are cut from pools of this many batches, each pool sorted by length.
_BATCHES_PER_POOL = 50

_MIN_PADDED_LENGTH = 32
_MIN_ROW_COUNT = 4
_MIN_TOKEN_STEP = 128
_STEPS_PER_DOUBLING = 4


def group_by_length(
    lengths: Sequence[int] | np.ndarray, token_budget: int, is_packed: bool
) -> list[np.ndarray]:
    """Group documents, longest first, into micro-batches of at most `token_budget` tokens.

    Each group holds indices into `lengths`. Padding counts toward the budget unless `is_packed`. A
    document longer than the budget forms a group of its own.
    """
    lengths = np.asarray(lengths)
    order = np.argsort(-lengths, kind="stable")
    groups = []
    while len(order):
        candidate_count = _MAX_PADDED_BUDGET_FACTOR * token_budget // max(lengths[order[0]], 1) + 1
        group_size = _compute_group_size(lengths[order[:candidate_count]], token_budget, is_packed)
        groups.append(order[:group_size])
        order = order[group_size:]
    return groups


def _compute_group_size(lengths: np.ndarray, token_budget: int, is_packed: bool) -> np.ndarray:
    """Return how many leading documents fit in a micro-batch, along the last axis of `lengths`.

    `lengths` must descend along that axis. The result is at least 1.
    """
    padded_length = np.maximum(lengths[..., :1], 1)
    padded_token_counts = padded_length * np.arange(1, lengths.shape[-1] + 1)
    if is_packed:
        is_within_budget = (lengths.cumsum(axis=-1) <= token_budget) & (
            padded_token_counts <= _MAX_PADDED_BUDGET_FACTOR * token_budget
        )
    else:
        is_within_budget = (padded_token_counts <= token_budget) & (
            padded_token_counts - lengths.cumsum(axis=-1) <= token_budget * _MAX_PADDING_FRACTION
        )
    return np.maximum(is_within_budget.sum(axis=-1), 1)


def build_shuffled_batches(
    lengths: np.ndarray, batch_size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Partition the indices of `lengths` into batches of similar length, in random order."""
    order = rng.permutation(len(lengths))
    batches = []
    for start in range(0, len(order), batch_size * _BATCHES_PER_POOL):
        pool = order[start : start + batch_size * _BATCHES_PER_POOL]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches += np.split(pool, range(batch_size, len(pool), batch_size))
    return [batches[index] for index in rng.permutation(len(batches))]


def assign_micro_batches(
    lengths: np.ndarray,
    rank: int,
    world_size: int,
    token_budget: int,
    is_packed: bool,
    min_micro_batch_count: int = 1,
) -> list[np.ndarray]:
    """Return the micro-batches of `rank` in a global batch, as arrays of indices into `lengths`.

    The rows are distributed round-robin, longest first. Every rank gets the same number of
    micro-batches, because ZeRO communicates in each one. Some may therefore be empty.
    """
    order = np.argsort(-lengths, kind="stable")
    micro_batches = [
        chunk[group]
        for chunk in np.array_split(order[rank::world_size], min_micro_batch_count)
        for group in group_by_length(lengths[chunk], token_budget, is_packed)
    ]
    if world_size == 1:
        return micro_batches
    counts = _count_micro_batches_by_rank(
        lengths[order], world_size, token_budget, is_packed, min_micro_batch_count
    )
    return micro_batches + [order[:0]] * (counts.max() - len(micro_batches))


def _count_micro_batches_by_rank(
    sorted_lengths: np.ndarray,
    world_size: int,
    token_budget: int,
    is_packed: bool,
    chunk_count: int,
) -> np.ndarray:
    """Return each rank's number of nonempty micro-batches in `assign_micro_batches`.

    All ranks are grouped in one array operation per micro-batch. A loop over the ranks would cost
    milliseconds per step in a large group, and a collective would synchronize the GPU.
    """
    ranks, chunk_indices = np.arange(world_size)[:, None], np.arange(chunk_count + 1)
    shard_sizes = (len(sorted_lengths) - ranks + world_size - 1) // world_size
    chunk_sizes, remainders = np.divmod(shard_sizes, chunk_count)
    bounds = chunk_indices * chunk_sizes + np.minimum(chunk_indices, remainders)  # as `array_split`
    starts, ends = bounds[:, :-1], bounds[:, 1:]  # (ranks, chunks), as indices into each shard
    counts = np.zeros(world_size, dtype=np.int64)
    while (max_remaining_count := (ends - starts).max()) > 0:
        counts += (starts < ends).sum(axis=1)
        # Candidates beyond a chunk's end can only extend its last group, which is already counted.
        shard_indices = starts[..., None] + np.arange(max_remaining_count)
        lengths = sorted_lengths.take(ranks[..., None] + shard_indices * world_size, mode="clip")
        starts = starts + _compute_group_size(lengths, token_budget, is_packed)
    return counts


def build_padding_sequences(
    documents: Sequence[TokenizedDocument], max_length: int
) -> tuple[list[TokenizedDocument], int]:
    """Return dummy sequences to append to a micro-batch, and its padded sequence length.

    The dummy sequences round the sequence count and the token count up to one of a few shapes, so
    that a captured CUDA graph can be reused.
    """
    lengths = [len(document) for document in documents]
    padded_length = min(
        _get_next_power_of_two(max(*lengths, _MIN_PADDED_LENGTH)), max(*lengths, max_length)
    )
    row_count = _get_next_power_of_two(max(len(lengths), _MIN_ROW_COUNT)) * 3 // 2
    sequence_count = row_count - len(lengths)
    min_token_count = sum(lengths) + sequence_count
    step = max(
        _get_next_power_of_two(min_token_count) // (2 * _STEPS_PER_DOUBLING), _MIN_TOKEN_STEP
    )
    padding_token_count = min(
        sequence_count + -min_token_count % step, sequence_count * padded_length
    )
    zeros = np.array_split(np.zeros(padding_token_count, dtype=np.int32), sequence_count)
    return [TokenizedDocument(ids=ids, word_index=ids) for ids in zeros], padded_length


def _get_next_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
