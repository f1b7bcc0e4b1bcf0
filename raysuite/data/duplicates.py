"""Detection and grouping of near-duplicate texts with MinHash and locality-sensitive hashing.

Similarity is the Jaccard index of two texts' word bigrams, estimated from their signatures without
comparing all pairs.

A group is a set of rows that are not independent: near-duplicates, or rows with one `data.group`
value. Group ids are integers from 0, and no grouping depends on the order of the rows.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import batched, pairwise

import numpy as np
import pyarrow as pa
from rensa import RMinHash
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# Models store signatures, and saved configs reproduce splits from them. A change to the shingles,
# the size, the seed or rensa's algorithm needs a new column name and `data.duplicates` value.
SIGNATURE_COLUMN = "signature"
SIGNATURE_BYTES = 64
SIGNATURE_TYPE = pa.binary(SIGNATURE_BYTES)
MIN_SIMILARITY = 0.5
_MAX_CHARACTERS = 50_000
_BATCH_SIZE = 64
_MIN_WORDS_FOR_START_BIGRAM = 4
_BAND_COUNT = 32
_KEY_BYTES = 8
_BUCKET_BYTES = 3

# In Chinese and Japanese, which have no spaces, each character counts as a word. So does an emoji.
_UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(
    rf"[^\W{_UNSPACED_SCRIPTS}]+|[{_UNSPACED_SCRIPTS}\u2600-\u27bf\U0001f300-\U0001faff]"
)

NO_GROUP = -1
# A group that is rejected at one threshold is clustered again at the next, and last by hash alone.
_GROUPING_THRESHOLDS = (MIN_SIMILARITY, 0.7, 0.9)
_MAX_UNCHECKED_TEXTS = 10  # a group with at most this many distinct texts is never rejected
_MIN_COHESION = 0.8  # the mean similarity within a group, as a fraction of the threshold
_LARGE_GROUP_FRACTION = 0.2  # of a label's rows
_MAX_FRACTION_IN_LARGE_GROUPS = 0.5


def compute_signatures(texts: Iterable[str]) -> np.ndarray:
    """Return (texts, SIGNATURE_BYTES) uint8: the low byte of each MinHash value."""
    signatures = [np.empty((0, SIGNATURE_BYTES), np.uint8)]
    for shingles in batched(map(_extract_shingles, texts), _BATCH_SIZE):
        digests = RMinHash.digests_from_token_sets(list(shingles), SIGNATURE_BYTES, 0)
        signatures.append(np.array(digests, np.uint32).astype(np.uint8))
    return np.concatenate(signatures)


def encode_signatures(signatures: np.ndarray) -> pa.Array:
    """Convert (texts, SIGNATURE_BYTES) uint8 signatures to a fixed-size binary Arrow array."""
    buffer = pa.py_buffer(np.ascontiguousarray(signatures).ravel())
    return pa.Array.from_buffers(SIGNATURE_TYPE, len(signatures), [None, buffer])


def decode_signatures(column: pa.ChunkedArray) -> np.ndarray:
    """Return the non-null values of `column` as (values, SIGNATURE_BYTES) uint8."""
    values = column.drop_null().combine_chunks()
    content = values.buffers()[1] if len(values) else b""
    signatures = np.frombuffer(content, np.uint8, (values.offset + len(values)) * SIGNATURE_BYTES)
    return signatures.reshape(-1, SIGNATURE_BYTES)[values.offset :]


def estimate_similarity(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the similarity of each row of `left` to the same row of `right`."""
    return np.count_nonzero(left == right, axis=1) / SIGNATURE_BYTES


def find_candidate_pairs(signatures: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each LSH band, the row indices of pairs that share a bucket.

    A row is paired only with its neighbours in key order, so the cost of a bucket is linear.
    """
    for keys in _compute_band_keys(signatures):
        order = np.argsort(keys, kind="stable")
        is_pair = _is_same_bucket(keys[order[:-1]], keys[order[1:]])
        yield order[:-1][is_pair], order[1:][is_pair]


def mark_near_duplicates(column: pa.ChunkedArray, reference: pa.ChunkedArray) -> np.ndarray:
    """Return True for each non-null signature in `column` that resembles one in `reference`."""
    mask = column.is_valid().to_numpy().copy()
    mask[mask.nonzero()] = detect_near_duplicates(
        decode_signatures(column), decode_signatures(reference)
    )
    return mask


def detect_near_duplicates(queries: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return True for each signature in `queries` that is similar to one in `reference`."""
    is_duplicate = np.zeros(len(queries), bool)
    if not len(reference):
        return is_duplicate
    for keys, reference_keys in zip(*map(_compute_band_keys, (queries, reference)), strict=True):
        order, pending = np.argsort(reference_keys, kind="stable"), np.flatnonzero(~is_duplicate)
        insertion_points = reference_keys[order].searchsorted(keys[pending])
        for offset in (-1, 0):
            neighbors = order.take(insertion_points + offset, mode="clip")
            is_pair = _is_same_bucket(keys[pending], reference_keys[neighbors])
            rows = pending[is_pair]
            similarity = estimate_similarity(queries[rows], reference[neighbors[is_pair]])
            is_duplicate[rows[similarity >= MIN_SIMILARITY]] = True
    return is_duplicate


def _extract_shingles(text: str) -> list[str]:
    """Return the case-folded word bigrams of a prefix of `text`, or else its word or itself."""
    text = text[:_MAX_CHARACTERS].casefold()
    words = _WORD.findall(text)
    # A start marker adds weight to a shared prefix, but would match "I love it" and "I love you".
    if len(words) >= _MIN_WORDS_FOR_START_BIGRAM:
        words.insert(0, "")
    return list(map(" ".join, pairwise(words))) or words or [text]


def _compute_band_keys(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a uint64 key per row for each LSH band.

    A key's leading bytes are the bucket. Its other bytes sort the similar rows of a large bucket
    next to each other.
    """
    for band in range(_BAND_COUNT):
        # Odd strides give each band a different set of distinct signature positions.
        byte_indices = (2 * band + (2 * (band % 7) + 1) * np.arange(_KEY_BYTES)) % SIGNATURE_BYTES
        yield signatures.take(byte_indices, axis=1).view(">u8").ravel().astype(np.uint64)


def _is_same_bucket(left_keys: np.ndarray, right_keys: np.ndarray) -> np.ndarray:
    """Return whether each pair of band keys has the same leading `_BUCKET_BYTES` bytes."""
    return (left_keys ^ right_keys) >> np.uint64(8 * (_KEY_BYTES - _BUCKET_BYTES)) == 0


def group_near_duplicates(
    hashes: np.ndarray, signatures: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return a near-duplicate group id per row. `labels` holds non-negative class indices.

    Groups are the connected components of similar texts. Templates connect unrelated rows, so a
    component is divided if it is a chain of dissimilar texts, or if it takes up most of a label.
    """
    # Texts with one hash can differ in their spaces, and so in their signatures.
    pending = np.lexsort((*signatures.view(np.uint64).T, hashes))
    groups = np.unique(hashes, return_inverse=True)[1]
    for threshold in _GROUPING_THRESHOLDS:
        if not len(pending):
            break
        pending_hashes, pending_signatures = hashes[pending], signatures[pending]
        components = _connect_similar_rows(pending_hashes, pending_signatures, threshold)
        text_counts, cohesion = _measure_components(components, pending_hashes, pending_signatures)
        is_rejected = cohesion < _MIN_COHESION * threshold
        is_rejected |= _detect_dominant_groups(components, labels[pending], np.bincount(labels))
        is_accepted = ~(is_rejected & (text_counts > _MAX_UNCHECKED_TEXTS))[components]
        groups[pending[is_accepted]] = groups.max() + 1 + components[is_accepted]
        pending = pending[~is_accepted]
    return np.unique(groups, return_inverse=True)[1]


def merge_column_groups(
    text_groups: np.ndarray, column_groups: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return group ids that join the rows with an equal text group or an equal column group.

    `column_groups` is NO_GROUP for a missing value. Where shared texts would connect most of a
    label, as "Thanks!" connects many authors, only the column groups are kept.
    """
    has_value = column_groups != NO_GROUP
    column_nodes = text_groups.max() + 1 + column_groups
    nodes = np.where(has_value, column_nodes, text_groups)
    components = _find_components(nodes.max() + text_groups.max() + 1, text_groups, nodes)
    merged = components[text_groups]
    is_dominant = _detect_dominant_groups(merged, labels, np.bincount(labels))[merged]
    return np.unique(np.where(is_dominant, len(components) + nodes, merged), return_inverse=True)[1]


def _connect_similar_rows(
    sorted_hashes: np.ndarray, signatures: np.ndarray, threshold: float
) -> np.ndarray:
    """Return a component id per row, linking equal hashes and similarities >= `threshold`."""
    components = np.unique(sorted_hashes, return_inverse=True)[1]
    for left_rows, right_rows in find_candidate_pairs(signatures):
        is_new = components[left_rows] != components[right_rows]
        left_rows, right_rows = left_rows[is_new], right_rows[is_new]
        is_similar = estimate_similarity(signatures[left_rows], signatures[right_rows]) >= threshold
        if is_similar.any():
            edges = components[left_rows[is_similar]], components[right_rows[is_similar]]
            components = _find_components(int(components.max()) + 1, *edges)[components]
    return components


def _find_components(
    node_count: int, source_nodes: np.ndarray, target_nodes: np.ndarray
) -> np.ndarray:
    """Return the connected component id of each node of an undirected graph, given its edges."""
    graph = coo_array(
        (np.ones(len(source_nodes), bool), (source_nodes, target_nodes)), (node_count, node_count)
    )
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _measure_components(
    components: np.ndarray, sorted_hashes: np.ndarray, signatures: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's number of distinct texts, and their mean pairwise similarity.

    Neighbours in hash order are a random sample of the pairs.
    """
    rows = np.unique(sorted_hashes, return_index=True)[1]
    rows = rows[np.argsort(components[rows], kind="stable")]
    is_pair = components[rows[:-1]] == components[rows[1:]]
    left_rows, right_rows = rows[:-1][is_pair], rows[1:][is_pair]
    text_counts = np.bincount(components[rows])
    similarity = estimate_similarity(signatures[left_rows], signatures[right_rows])
    similarity_sums = np.bincount(components[left_rows], similarity, len(text_counts))
    return text_counts, similarity_sums / (text_counts - 1).clip(min=1)


def _detect_dominant_groups(
    groups: np.ndarray, labels: np.ndarray, label_sizes: np.ndarray
) -> np.ndarray:
    """Return True for each large group of a label whose rows are mostly in large groups."""
    cells, sizes = np.unique(groups * len(label_sizes) + labels, return_counts=True)
    cell_groups, cell_labels = np.divmod(cells, len(label_sizes))
    fractions = sizes / label_sizes[cell_labels]
    # Any group is a large fraction of a rare label, which must not dissolve it.
    is_large = (fractions > _LARGE_GROUP_FRACTION) & (sizes > _MAX_UNCHECKED_TEXTS)
    is_dominated = np.bincount(cell_labels, fractions * is_large) > _MAX_FRACTION_IN_LARGE_GROUPS
    return np.isin(np.arange(groups.max() + 1), cell_groups[is_large & is_dominated[cell_labels]])
