"""Compare default IEGA with `iega.fraction=0` on HateXplain, where only toxic posts have spans.

    python benchmarks/iega_rationales.py DIRECTORY --out runs/rationales [key=value...]

DIRECTORY holds train.parquet, dev.parquet and test.parquet, with `tokens` and `rationale_mask`.
By default each split is sampled so that 75% of its posts are normal. Finished runs are reused.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import raysuite

SAMPLE_ROW_COUNTS = {"train": 4000, "dev": 1000, "test": 1000}
NORMAL_FRACTION = 0.75
ARMS = {"iega.fraction=0": {"iega.fraction": 0}, "default": {}}
# Each arm is evaluated with its own default method, and both with these.
SALIENCY_METHODS = ["signed_gradient", "gradient_x_input"]


def convert_post(post: dict) -> dict:
    """Return a row with the rationale as character spans."""
    tokens = post["tokens"]
    starts = np.cumsum([0, *(len(token) + 1 for token in tokens)]).tolist()
    indices = np.flatnonzero(post["rationale_mask"] or [])
    spans = [[starts[index], starts[index] + len(tokens[index])] for index in indices]
    return {"text": " ".join(tokens), "label": post["label"], "rationales": spans}


def write_split(source: Path, path: Path, row_count: int | None) -> Path:
    """Convert a split to JSON Lines, sampling `row_count` posts, or all posts if it is None."""
    posts = pq.read_table(source).to_pylist()
    if row_count:
        shuffled = [posts[index] for index in np.random.default_rng(0).permutation(len(posts))]
        normal_count = round(NORMAL_FRACTION * row_count)
        normal = [post for post in shuffled if post["label"] == "normal"][:normal_count]
        toxic = [post for post in shuffled if post["label"] != "normal"]
        posts = normal + toxic[: row_count - normal_count]
    path.write_text("".join(json.dumps(convert_post(post)) + "\n" for post in posts))
    return path


def print_metric(name: str, values: list[float]) -> None:
    by_seed = ", ".join(f"{100 * value:.1f}" for value in values)
    print(f"  {name}: {100 * np.mean(values):.1f} ({by_seed})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--whole", action="store_true", help="Use all posts instead of a sample.")
    args = parser.parse_intermixed_args()
    overrides = dict(setting.split("=", 1) for setting in args.settings)
    args.out.mkdir(parents=True, exist_ok=True)
    paths = {
        split: write_split(
            args.directory / f"{split}.parquet",
            args.out / f"{split}.jsonl",
            None if args.whole else row_count,
        )
        for split, row_count in SAMPLE_ROW_COUNTS.items()
    }

    def evaluate_run(arm: str, seed: int) -> dict:
        run_directory, scores_path = args.out / f"{arm}-{seed}", args.out / f"{arm}-{seed}.json"
        if not run_directory.exists():
            data = {"data.train": paths["train"], "data.dev": paths["dev"], "train.seed": seed}
            raysuite.train(data, ARMS[arm] | overrides, out=run_directory)
        if not scores_path.exists():
            settings = {"audit.compare": SALIENCY_METHODS}
            scores = raysuite.evaluate(run_directory, paths["test"], settings)
            scores_path.write_text(json.dumps(scores))
        return json.loads(scores_path.read_text())

    with raysuite.session({"cluster.cpus": overrides.get("cluster.cpus")}):
        results = {arm: [evaluate_run(arm, seed) for seed in args.seeds] for arm in ARMS}
    for arm, runs in results.items():
        print(f"{arm}, ranked by {runs[0]['method']}")
        for name in ("accuracy", "macro_f1", "mrr"):
            print_metric(name, [run[name] for run in runs])
        for method in SALIENCY_METHODS:
            print_metric(
                f"mrr of {method}", [run["compared"].get(method, run)["mrr"] for run in runs]
            )
        for name in ("wins", "losses", "beats_chance"):
            print(f"  {name}: {[run['trust'][name] for run in runs]}")


if __name__ == "__main__":
    main()
