"""Measure the group sizes and CPU time of the near-duplicate search.

Usage: python benchmarks/near_duplicates.py FILE.parquet...
Each file has the columns `text` and `label`.
"""

import sys
import time

import numpy as np
import pyarrow.parquet as pq

from raysuite.data.duplicates import compute_signatures, group_near_duplicates
from raysuite.data.hashing import hash_texts


def measure_corpus(path: str) -> None:
    table = pq.read_table(path, columns=["text", "label"])
    texts = table["text"].to_pylist()
    labels = np.unique(table["label"].to_pylist(), return_inverse=True)[1]
    hashes = hash_texts(texts)
    start_time = time.process_time()
    signatures = compute_signatures(texts)
    signature_seconds = time.process_time() - start_time
    group_sizes = np.bincount(group_near_duplicates(hashes, signatures, labels))
    grouping_seconds = time.process_time() - start_time - signature_seconds
    exact_copy_counts = np.unique(hashes, return_counts=True)[1]
    print(
        f"{path}: {len(texts):,} rows, {group_sizes[group_sizes > 1].sum():,} in groups "
        f"({exact_copy_counts[exact_copy_counts > 1].sum():,} exact), "
        f"largest group {group_sizes.max():,}; "
        f"CPU seconds: signatures {signature_seconds:.2f}, grouping {grouping_seconds:.2f}"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure_corpus(argument)
