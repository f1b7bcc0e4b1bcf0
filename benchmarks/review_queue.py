"""Compare the review queue with cleanlab, with 5% of the labels flipped.

    pip install cleanlab
    python benchmarks/review_queue.py DIRECTORY... --out OUTPUT [--split dev] [--minority LABEL]

A model is trained on flipped labels, or reused from OUTPUT. It then audits the held-out split, with
five sets of flips, and its own training rows. cleanlab gets the same probabilities, and the one
of its three scores with the highest average precision counts.

With --minority, that label is subsampled to 5% of every split before the flips. The table then
also counts the correctly labelled minority rows among the first 100 of each ranking.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cleanlab.rank import get_label_quality_scores
from planted_shortcuts import (
    EPOCHS_BY_DATASET,
    TINY_ENCODER,
    read_texts_and_labels,
    train_if_missing,
)
from sklearn.metrics import average_precision_score

import raysuite

FLIPPED_FRACTION = 0.05
MINORITY_FRACTION = 0.05
INSPECTED_ROW_COUNT = 100
# With 2 epochs, the tiny encoder almost never predicts the minority, and gets no queue.
MINORITY_EPOCHS = 4
CLEANLAB_SCORES = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
# The queue omits truncated rows, so the audit reads every text to its end.
AUDIT_SETTINGS = {"audit.edits": 0, "audit.method": "attention", "model.windows": 32}


def sample_minority_label(source: Path, label: str, output_directory: Path) -> Path:
    output_directory.mkdir(exist_ok=True)
    for split in ("train", "dev", "test"):
        table = pq.read_table(source / f"{split}.parquet", columns=["text", "label"])
        row_mask = np.array(table["label"].to_pylist()) != label
        row_count = round(row_mask.sum() * MINORITY_FRACTION / (1 - MINORITY_FRACTION))
        rng = np.random.default_rng(0)
        row_mask[rng.choice(np.flatnonzero(~row_mask), row_count, replace=False)] = True
        pq.write_table(table.filter(row_mask), output_directory / f"{split}.parquet")
    return output_directory


def write_flipped_labels(source: Path, target: Path, seed: int) -> np.ndarray:
    """Write `source` to `target` with flipped labels, and return the mask of the flipped rows."""
    (texts, labels), rng = read_texts_and_labels(source), np.random.default_rng(seed)
    label_names, label_ids = np.unique(labels, return_inverse=True)
    is_flipped = rng.permutation(len(texts)) < round(FLIPPED_FRACTION * len(texts))
    offsets = rng.integers(1, len(label_names), len(texts))
    label_ids = (label_ids + is_flipped * offsets) % len(label_names)
    pq.write_table(pa.table({"text": texts, "label": label_names[label_ids]}), target)
    return is_flipped


def score_rankings(
    run_directory: Path, data_path: Path, is_flipped: np.ndarray, minority: str | None
) -> list[tuple[float, int]]:
    """Return (average precision, correct minority rows) for the queue and each cleanlab score."""
    audit_directory = data_path.with_suffix(".audit")
    summary = raysuite.audit(
        run_directory, data_path, AUDIT_SETTINGS, out=audit_directory, overwrite=True, quiet=True
    )
    rows, queue = (
        pq.read_table(audit_directory / f"{name}.parquet") for name in ("predictions", "review")
    )
    label_error_scores = np.zeros(len(rows))
    label_error_scores[queue["id"].to_numpy()] = queue["doubt"].to_numpy()
    label_names, labels = summary["labels"], rows["label"].to_pylist()
    label_ids = np.array([label_names.index(label) for label in labels])
    probabilities = np.column_stack([rows[f"probability_{name}"] for name in label_names])
    cleanlab_scores = [
        -get_label_quality_scores(label_ids, probabilities, method=method)
        for method in CLEANLAB_SCORES
    ]
    is_correct_minority = np.array([label == minority for label in labels]) & ~is_flipped
    return [
        (
            average_precision_score(is_flipped, scores),
            is_correct_minority[np.argsort(-scores, kind="stable")[:INSPECTED_ROW_COUNT]].sum(),
        )
        for scores in (label_error_scores, *cleanlab_scores)
    ]


def print_row(corpus: str, split: str, results: list[list[tuple[float, int]]]) -> None:
    # The shape is (rankings, metrics, sets of flips).
    queue, *cleanlab_results = np.transpose(results, (1, 2, 0))
    cleanlab = max(cleanlab_results, key=lambda metrics: metrics[0].mean())
    print(
        f"| {corpus} | {split} | {queue[0].mean():.3f} | {cleanlab[0].mean():.3f} "
        f"| {np.sum(queue[0] >= cleanlab[0])} of {len(results)} "
        f"| {queue[1].mean():.1f} | {cleanlab[1].mean():.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--minority", help="the label to subsample to 5%% of the rows")
    parser.add_argument("--encoder", default=TINY_ENCODER)
    parser.add_argument("--model", type=Path, help="a finished run, for the held-out rows alone")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print("| corpus | rows | AP | cleanlab | sets of flips won | correct minority | cleanlab |")
    print("|---|---|---|---|---|---|---|")
    for directory in args.directories:
        if args.minority:
            subsampled = args.out / f"{directory.name}-{args.minority}"
            directory = sample_minority_label(directory, args.minority, subsampled)
            EPOCHS_BY_DATASET[directory.name] = MINORITY_EPOCHS
        train = args.out / f"{directory.name}-flipped.parquet"
        is_flipped_in_train = write_flipped_labels(directory / "train.parquet", train, 0)
        run = args.model or train_if_missing(train, directory, train.with_suffix(""), args.encoder)
        results = []
        for seed in range(5):
            data = args.out / f"{directory.name}-{args.split}-{seed}.parquet"
            is_flipped = write_flipped_labels(directory / f"{args.split}.parquet", data, seed)
            results.append(score_rankings(run, data, is_flipped, args.minority))
        print_row(directory.name, args.split, results)
        if not args.model:
            result = score_rankings(run, train, is_flipped_in_train, args.minority)
            print_row(directory.name, "train", [result])


if __name__ == "__main__":
    main()
