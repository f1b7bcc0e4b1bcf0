import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raysuite.data.batching import (
    assign_micro_batches,
    build_padding_sequences,
    build_shuffled_batches,
    group_by_length,
)

LENGTHS = st.lists(st.integers(1, 600), min_size=1, max_size=200).map(np.array)


def is_partition(groups, count):
    return sorted(np.concatenate(groups).tolist()) == list(range(count))


@given(LENGTHS, st.integers(1, 4096), st.booleans())
def test_group_by_length_partitions_documents_within_budget(lengths, budget, is_packed):
    groups = group_by_length(lengths, budget, is_packed)
    assert is_partition(groups, len(lengths))
    for group in (lengths[indices] for indices in groups if len(indices) > 1):
        assert group.sum() <= budget
        assert len(group) * group.max() <= budget * (2 if is_packed else 1)


@given(LENGTHS)
def test_padding_sequences_fit_padded_length(lengths):
    padding, padded_length = build_padding_sequences([range(length) for length in lengths], 600)
    assert all(1 <= length <= padded_length <= 600 for length in [*lengths, *map(len, padding)])


def test_padding_sequences_bound_shape_count_and_overhead():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.4, 0.6, 40_000).clip(8, 512).astype(int)
    shapes = []
    for rows in build_shuffled_batches(lengths, 32, rng):
        padding, padded_length = build_padding_sequences(
            [range(length) for length in lengths[rows]], 512
        )
        shapes.append(
            (len(rows) + len(padding), padded_length, lengths[rows].sum() + sum(map(len, padding)))
        )
    assert len(set(shapes)) <= 24
    assert sum(token_count for *_, token_count in shapes) < 1.12 * lengths.sum()


@given(LENGTHS, st.integers(1, 5), st.integers(1, 4096), st.booleans(), st.integers(1, 4))
def test_assign_micro_batches_gives_workers_equal_counts(
    lengths, world_size, budget, is_packed, min_count
):
    assignments = [
        assign_micro_batches(lengths, rank, world_size, budget, is_packed, min_count)
        for rank in range(world_size)
    ]
    assert any(all(map(len, micro_batches)) for micro_batches in assignments)
    assert is_partition(
        [indices for micro_batches in assignments for indices in micro_batches], len(lengths)
    )
    assert len({len(micro_batches) for micro_batches in assignments}) == 1
    assert len(assignments[0]) >= min(min_count, len(lengths) // world_size)


def test_shuffled_batches_have_low_padding_overhead():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.6, 0.9, 5003).clip(3, 512).astype(int)
    batches = build_shuffled_batches(lengths, 32, rng)
    assert is_partition(batches, 5003)
    assert sorted(map(len, batches)) == [11] + [32] * 156
    micro_batches = [
        lengths[batch][group]
        for batch in batches
        for group in assign_micro_batches(lengths[batch], 0, 1, 2048, False)
    ]
    assert (
        sum(len(micro_batch) * micro_batch.max() for micro_batch in micro_batches)
        < 1.06 * lengths.sum()
    )
