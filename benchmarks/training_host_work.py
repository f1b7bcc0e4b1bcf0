"""Measure one training worker's host work by world size, without starting the other workers.

    python benchmarks/training_host_work.py

This process acts as rank 0. It reads a shuffled Ray dataset of synthetic tokens for one epoch, and
collates its micro-batches, but runs no model. The global batch is the same for all world sizes.
"""

import argparse
import time
from functools import partial

import numpy as np
import pyarrow as pa
import ray.data
import torch

import raysuite
from raysuite.cluster.ray_data import read_streams
from raysuite.config.schema import TrainSettings
from raysuite.data.batching import assign_micro_batches
from raysuite.data.schema import TokenizedDocument
from raysuite.models.batch import Collator
from raysuite.training.data_loader import append_size_column, iter_epoch_batches, shuffle_dataset
from raysuite.training.objective import LossSpec, build_micro_batch
from raysuite.training.rows import build_token_table

_BLOCK_ROW_COUNT = 8192
_MAX_LENGTH = 512
_TOKEN_BUDGET = 16_384  # the default of a GPU worker
_REPETITION_COUNT = 3


def generate_block(start: int) -> list[pa.Table]:
    """Return a block of rows from index `start`, with 256 tokens per row on average."""
    lengths = np.random.default_rng(start).integers(1, _MAX_LENGTH, _BLOCK_ROW_COUNT)
    documents = [TokenizedDocument(np.arange(length), np.arange(length)) for length in lengths]
    examples = pa.table({"row": start + np.arange(len(lengths)), "label": ["a"] * len(lengths)})
    table = build_token_table(examples, documents, [None] * len(lengths), ["a"])
    return [append_size_column(table, examples, corpus_character_count=0)]


def measure_epoch_seconds(
    dataset: ray.data.Dataset, settings: TrainSettings, world_size: int
) -> float:
    """Return the CPU seconds, of all threads, that rank 0 needs to prepare one epoch."""
    collate, start_time = Collator(0, ("all",), _MAX_LENGTH, False), time.process_time()
    for batch in iter_epoch_batches(dataset, settings, epoch=0):
        for indices in assign_micro_batches(batch.lengths, 0, world_size, _TOKEN_BUDGET, True):
            if len(indices):
                rows = batch.take(indices)
                build_micro_batch(rows, collate, torch.device("cpu"), LossSpec(1), is_fixed=False)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16 * _BLOCK_ROW_COUNT)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--world-sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    args = parser.parse_args()
    settings = TrainSettings(batch_size=args.batch_size)
    with raysuite.session({"cluster.cpus": 1}):
        starts = range(0, args.rows, _BLOCK_ROW_COUNT)
        blocks = read_streams([partial(generate_block, start) for start in starts], 2**20, 1)
        dataset = shuffle_dataset(blocks, args.rows, settings).materialize()
        step_count = dataset.count() / args.batch_size
        for world_size in args.world_sizes:
            seconds = min(
                measure_epoch_seconds(dataset, settings, world_size)
                for _ in range(_REPETITION_COUNT)
            )
            print(f"{world_size} workers: {1000 * seconds / step_count:.2f} CPU ms per step")


if __name__ == "__main__":
    main()
