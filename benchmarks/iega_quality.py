"""Compare default IEGA with no IEGA and a shuffled control, on pooled test rows.

    python benchmarks/iega_quality.py DIRECTORY... --out runs/iega

Each DIRECTORY holds train.jsonl and test.jsonl. Finished runs are kept and reused, so several
copies of this command, with other directories or seeds, can split the work. After a change, use a
new --out.

The intervals are 95% percentile intervals of the difference from no IEGA, from a bootstrap over
both seeds and test sentences.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raysuite
from raysuite.api.model_inputs import open_corpus_for_model, open_model
from raysuite.data.labels import get_label_indices
from raysuite.data.occurrences import TokenizedTexts
from raysuite.explanations.attribution import WordAttributions
from raysuite.explanations.faithfulness import NO_TOP_K
from raysuite.progress import Progress
from raysuite.scoring.interface import RANDOM_RANKING, FaithfulnessConfig
from raysuite.scoring.metrics import compute_classification_metrics
from raysuite.scoring.rankings import evaluate_rankings
from raysuite.scoring.scorer import Scorer

ARMS = {
    "none": {"iega.fraction": 0},
    "tenth": {"iega.fraction": 0.1},
    "all": {"iega.fraction": 1},
    "shuffled": {"iega.fraction": 1, "iega.shuffled": True},
}
METHOD = "gradient_x_input"
AVERAGED_METRICS = ["mrr", "aopc", "random_mrr", "random_aopc"]
RESAMPLE_COUNT = 2000


def compute_row_metrics(run_directory: Path, test_path: Path) -> pa.Table:
    """Return the per-row metrics that `evaluate` averages. Every row must have opinion words."""
    progress = Progress(quiet=True)
    model, settings = open_model(run_directory, None, progress)
    corpus = open_corpus_for_model(model, "test", test_path, settings, "required", progress)
    rows = pa.concat_tables(corpus.iter_examples())
    rows = rows.filter(rows["reason"].is_null())
    scorer = Scorer(model, settings, use_gpu=None)
    texts = TokenizedTexts.from_examples(rows, scorer.tokenizer)
    scores = scorer.score_documents(texts.tokens, METHOD)
    attributions = WordAttributions(texts.occurrences_by_unit["word"], scores.token_weights)
    rankings = {METHOD: attributions.rank_words()}
    gold_label_ids = np.array(get_label_indices(rows["label"].to_pylist(), model.labels))
    faithfulness_config = FaithfulnessConfig(
        "test", compared_methods=(RANDOM_RANKING,), deleted_word_counts=(1, 2, 3, 4, 5)
    )
    row_metrics = evaluate_rankings(
        scorer, texts, scores.probabilities, gold_label_ids, rankings, faithfulness_config
    )
    columns = {
        "text": rows["text"],
        "gold": gold_label_ids,
        "predicted": scores.probabilities.argmax(axis=1),
    }
    for prefix, ranking in [("", METHOD), ("random_", RANDOM_RANKING)]:
        columns[f"{prefix}mrr"] = row_metrics[ranking]["mrr", NO_TOP_K]
        columns[f"{prefix}aopc"] = row_metrics[ranking]["aopc", 5]
    return pa.table(columns)


def train_and_score(
    data_directory: Path, arm: str, seed: int, output_directory: Path, cpu_count: int | None
) -> pa.Table:
    name, test_path = f"{data_directory.name}-{arm}-{seed}", data_directory / "test.jsonl"
    if not (output_directory / name).exists():
        data = {"data.train": data_directory / "train.jsonl", "data.test": test_path}
        raysuite.train(
            ARMS[arm],
            data | {"train.seed": seed, "cluster.cpus": cpu_count},
            out=output_directory / name,
        )
    if not (output_directory / f"{name}.parquet").exists():
        pq.write_table(
            compute_row_metrics(output_directory / name, test_path),
            output_directory / f"{name}.parquet",
        )
    return pq.read_table(output_directory / f"{name}.parquet")


def compute_weighted_metrics(columns: dict[str, np.ndarray], weights: np.ndarray) -> list[float]:
    """Return accuracy, macro F1 and `AVERAGED_METRICS`, with integer row `weights`."""
    labels = [str(label) for label in range(columns["gold"].max() + 1)]
    confusion = np.zeros((len(labels), len(labels)), dtype=np.int64)
    np.add.at(confusion, (columns["gold"], columns["predicted"]), weights)
    scores = compute_classification_metrics(confusion, labels)
    means = [np.average(columns[name], weights=weights) for name in AVERAGED_METRICS]
    return [scores["accuracy"], scores["macro_f1"], *means]


def print_table(runs: dict[str, list[pa.Table]]) -> None:
    """Print each arm's mean metrics, and bootstrap intervals of its difference from the first.

    `runs` has one table for each arm and seed. All tables have the same rows.
    """
    reference = next(iter(runs.values()))
    texts, sentence_ids = np.unique(reference[0]["text"].to_numpy(), return_inverse=True)
    arms = [
        [{column: table[column].to_numpy() for column in table.column_names} for table in tables]
        for tables in runs.values()
    ]

    def compute_arm_means(seeds: np.ndarray, weights: np.ndarray) -> np.ndarray:
        metrics = [[compute_weighted_metrics(arm[seed], weights) for seed in seeds] for arm in arms]
        return 100 * np.mean(metrics, axis=1)

    rng, seeds = np.random.default_rng(0), np.arange(len(reference))
    means = compute_arm_means(seeds, np.ones(len(sentence_ids), dtype=np.int64))
    resampled_counts = rng.multinomial(
        len(texts), np.full(len(texts), 1 / len(texts)), size=RESAMPLE_COUNT
    )
    samples = np.array(
        [
            compute_arm_means(rng.choice(seeds, len(seeds)), counts[sentence_ids])
            for counts in resampled_counts
        ]
    )
    lower_bounds, upper_bounds = np.percentile(samples - samples[:, :1], [2.5, 97.5], axis=0)

    print(f"{len(sentence_ids)} rows, {len(seeds)} seeds")
    print("| arm |", " | ".join(["accuracy", "macro_f1", *AVERAGED_METRICS]), "|")
    for arm_index, name in enumerate(runs):
        cells = [
            f"{mean:.1f}" + (f" ({lower:+.1f} to {upper:+.1f})" if arm_index else "")
            for mean, lower, upper in zip(
                means[arm_index], lower_bounds[arm_index], upper_bounds[arm_index], strict=True
            )
        ]
        print(f"| {name} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", choices=ARMS, nargs="+", default=list(ARMS))
    parser.add_argument("--cpus", type=int)
    args = parser.parse_args()

    def pool_datasets(arm: str, seed: int) -> pa.Table:
        runs = [
            train_and_score(directory, arm, seed, args.out, args.cpus)
            for directory in args.directories
        ]
        return pa.concat_tables(runs)

    with raysuite.session({"cluster.cpus": args.cpus}):
        runs = {arm: [pool_datasets(arm, seed) for seed in args.seeds] for arm in args.arms}
    print_table(runs)


if __name__ == "__main__":
    main()
