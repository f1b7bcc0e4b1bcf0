"""Measure the latency of a loaded model on one short text, in milliseconds. Use an idle machine.

    python benchmarks/latency.py RUN CORPUS

The texts are the first 200 of the Parquet file CORPUS that have from 5 to 25 words. All differ.
"""

import argparse
import time

import numpy as np
import pyarrow.parquet as pq

import raysuite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("corpus")
    args = parser.parse_args()
    texts = dict.fromkeys(pq.read_table(args.corpus)["text"].to_pylist())
    texts = [text for text in texts if 5 <= len(text.split()) <= 25][:200]
    model = raysuite.load(args.model)
    for method in (model.predict, model.explain):
        latencies_ms = []
        for text in texts:
            start_time = time.perf_counter()
            method(text)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
        median, p95 = np.percentile(latencies_ms, [50, 95])
        first = latencies_ms[0]
        print(f"{method.__name__}: first {first:.0f}, median {median:.0f}, p95 {p95:.0f}")


if __name__ == "__main__":
    main()
