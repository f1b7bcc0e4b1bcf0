"""Compare the faithfulness of signed and unsigned attention on a document test split.

    python benchmarks/faithfulness.py DIRECTORY --out runs/faithful [--rows 1600 200 500]

DIRECTORY holds train.parquet, dev.parquet and test.parquet, and --rows samples each with a fixed
seed. The method does not affect training, so each seed's model serves both methods, with training
keywords computed per method. Finished models are reused; after a change, use a new --out.

Two independent classifiers predict each test text without its five highest-attribution words:
TF-IDF with logistic regression and, given several seeds, the next seed's model.
"""

import argparse
import time
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import raysuite
from raysuite.api.model_inputs import open_corpus_for_model, open_model
from raysuite.data.occurrences import TokenizedTexts
from raysuite.explanations.aggregation import TOP_WORD_COUNT
from raysuite.explanations.attribution import WordAttributions
from raysuite.explanations.keyword_metrics import count_distinct_concept_words
from raysuite.explanations.keywords import KeywordScorer, rank_within_groups
from raysuite.inference.evaluation import ReduceOptions, reduce_blocks
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest
from raysuite.scoring.scorer import Scorer
from raysuite.storage.atomic import read_json, write_json

METHODS = ("attention", "signed_attention")
SPLITS = ("train", "dev", "test")
KEYWORD_COUNT = 20
QUIET_PROGRESS = Progress(quiet=True)


def sample_splits(data_directory: Path, row_counts: list[int], output_directory: Path) -> Path:
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, row_count in zip(SPLITS, row_counts, strict=True):
        table = pq.read_table(data_directory / f"{split}.parquet")
        row_indices = np.random.default_rng(0).permutation(len(table))[:row_count]
        pq.write_table(table.take(row_indices), output_directory / f"{split}.parquet")
    return output_directory


def train_if_missing(data_directory: Path, seed: int, output_directory: Path) -> Path:
    run_directory = output_directory / f"seed-{seed}"
    if not run_directory.exists():
        data = {f"data.{split}": data_directory / f"{split}.parquet" for split in ("train", "dev")}
        start_time = time.perf_counter()
        raysuite.train(None, data | {"train.seed": seed}, out=run_directory, quiet=True)
        write_json(
            run_directory.with_suffix(".json"), {"seconds": time.perf_counter() - start_time}
        )
    return run_directory


def measure_method(
    run_directory: Path, method: str, data_directory: Path
) -> tuple[dict[str, float], pa.Table]:
    """Return the test split's report metrics for `method`, and the ranked training keywords."""
    model, settings = open_model(run_directory, {"audit.method": method}, QUIET_PROGRESS)
    scorer, metrics = Scorer(model, settings, use_gpu=None), {}
    request = ScoringRequest(
        settings.audit, ("word", "piece"), baseline_check_fractions={"test": 1.0}
    )
    train, dev, test = (
        open_corpus_for_model(
            model, split, data_directory / f"{split}.parquet", settings, "required", QUIET_PROGRESS
        )
        for split in SPLITS
    )
    is_model_method = method == model.audit.method
    if is_model_method:
        # An upper bound on the time that the method adds to `train`: scoring each token in
        # isolation, and the baseline check on the dev split.
        start_time = time.perf_counter()
        for block in train.iter_examples():
            scorer._token_logit_cache.cache_new_tokens(
                [document.tokens for document in scorer.tokenizer(block)]
            )
        for block in dev.iter_examples():
            score_block(scorer, block, request.with_baseline_check(dev))
        metrics["max_added_seconds"] = time.perf_counter() - start_time
        metrics["train_command_seconds"] = read_json(run_directory.with_suffix(".json"))["seconds"]
    corpora = [test] if is_model_method else [train, test]
    blocks = (
        score_block(scorer, block, request)
        for corpus in corpora
        for block in corpus.iter_examples()
    )
    options = ReduceOptions(includes_training=not is_model_method)
    with reduce_blocks(blocks, model, corpora, settings, options) as scored:
        keyword_scorer = KeywordScorer(scored.training_statistics, settings.audit)
        if not is_model_method:  # Concept weights are unsigned, so both methods share them.
            word_sums = scored.word_sums.select_rows(pc.field("corpus") == "train")
            document_sums = scored.aggregator.document_sums.compute_total()
            concepts = keyword_scorer.compute_concepts(word_sums, document_sums)
            metrics["min_concept_words"] = min(count_distinct_concept_words(concepts).values())
    summary = scored.summaries["test"]
    baseline_check = summary["trust"]
    training_scores = keyword_scorer.compute_training_scores()
    return metrics | {
        "accuracy": summary["accuracy"],
        "consistency": summary["consistency"],
        "flip_rate": baseline_check["flip_rate"],
        "net_flip_rate": baseline_check["flip_rate"] - baseline_check["random_flip_rate"],
    }, rank_within_groups(training_scores, ["label"], "score")


def measure_independent_flip_rates(
    run_directory: Path, other_seed_run: Path, data_directory: Path
) -> dict[str, dict[str, float]]:
    """Return, by method, how often deleting the top words flips each independent classifier."""
    scorer, other_scorer = (
        Scorer(*open_model(directory, None, QUIET_PROGRESS), None)
        for directory in (run_directory, other_seed_run)
    )
    train, test = (
        pq.read_table(data_directory / f"{split}.parquet") for split in ("train", "test")
    )
    linear_model = make_pipeline(
        TfidfVectorizer(analyzer=list), LogisticRegression(C=10, max_iter=1000)
    )
    linear_model.fit(
        [document.words for document in scorer.tokenizer(train)], train["label"].to_pylist()
    )
    texts = TokenizedTexts.from_examples(test, scorer.tokenizer)
    words = [np.array(document.words) for document in scorer.tokenizer(test)]

    def predict_after_deletion(deleted_indices: list[np.ndarray]) -> dict[str, np.ndarray]:
        predictions = {
            "tf_idf_flips": linear_model.predict(list(map(np.delete, words, deleted_indices)))
        }
        if other_seed_run != run_directory:
            pairs = zip(texts.tokens, deleted_indices, strict=True)
            documents = [document.remove_words(word_indices) for document, word_indices in pairs]
            probabilities = other_scorer.predict_probabilities(documents)
            predictions["other_seed_flips"] = probabilities.argmax(axis=1)
        return predictions

    original_predictions = predict_after_deletion([np.empty(0, dtype=int)] * len(words))
    flip_rates = {}
    for method in METHODS:
        token_weights = scorer.score_documents(texts.tokens, method).token_weights
        rankings = WordAttributions(texts.occurrences_by_unit["word"], token_weights).rank_words()
        perturbed_predictions = predict_after_deletion(
            [ranking[:TOP_WORD_COUNT] for ranking in rankings]
        )
        flip_rates[method] = {
            name: np.mean(perturbed_predictions[name] != original_predictions[name])
            for name in original_predictions
        }
    return flip_rates


def print_keywords(keywords_by_seed: list[pa.Table]) -> None:
    """Print each label's top 10 keywords, and the top-`KEYWORD_COUNT` overlap between seeds."""
    for label in pc.unique(keywords_by_seed[0]["label"]).to_pylist():
        is_top_keyword = (pc.field("label") == label) & (pc.field("rank") <= KEYWORD_COUNT)
        word_lists = [
            keywords.filter(is_top_keyword)["word"].to_pylist() for keywords in keywords_by_seed
        ]
        overlaps = [
            len({*words} & {*other_words}) / KEYWORD_COUNT
            for words, other_words in combinations(word_lists, 2)
        ]
        print(
            f"  {label}:",
            *word_lists[0][:10],
            f"(overlap: {format_mean_and_range(overlaps)})" if overlaps else "",
        )


def format_mean_and_range(values: list[float]) -> str:
    return f"{fmean(values):.3f}, from {min(values):.3f} to {max(values):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", type=int, nargs=3)
    args = parser.parse_args()
    data_directory = (
        sample_splits(args.directory, args.rows, args.out / "data") if args.rows else args.directory
    )
    runs = [train_if_missing(data_directory, seed, args.out) for seed in args.seeds]
    flip_rates = [
        measure_independent_flip_rates(run, runs[(index + 1) % len(runs)], data_directory)
        for index, run in enumerate(runs)
    ]
    for method in METHODS:
        base_metrics, keywords = zip(
            *(measure_method(run, method, data_directory) for run in runs), strict=True
        )
        metrics_by_seed = [
            metrics | flip_rates_by_method[method]
            for metrics, flip_rates_by_method in zip(base_metrics, flip_rates, strict=True)
        ]
        print(method)
        for name in metrics_by_seed[0]:
            values = [metrics[name] for metrics in metrics_by_seed]
            print(f"  {name}: {format_mean_and_range(values)}", flush=True)
        print_keywords(list(keywords))


if __name__ == "__main__":
    main()
