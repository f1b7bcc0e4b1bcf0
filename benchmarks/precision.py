"""Measure how closely audits in bfloat16 and float8 agree with float32.

    python benchmarks/precision.py RUN CORPUS

It compares the predictions, and each label's top 20 and top 100 keywords. float8 rounds the inputs
and weights of the encoder's linear layers to E4M3, with a scale for each row, and leaves all else
in float32. That is an upper bound on the accuracy of FP8 matrix products, and needs no GPU.
"""

import argparse
import json

import numpy as np
import pyarrow as pa
import torch

from raysuite.api.model_inputs import open_corpus_for_model, open_model
from raysuite.explanations.keywords import KeywordScorer
from raysuite.inference.evaluation import ReduceOptions, reduce_blocks
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest
from raysuite.scoring.scorer import Scorer


def quantize_to_float8(rows: torch.Tensor) -> torch.Tensor:
    max_value = torch.finfo(torch.float8_e4m3fn).max
    scales = rows.abs().amax(dim=-1, keepdim=True).clamp_min(1e-12) / max_value
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


def score_at_precision(
    run_directory: str, location: str, precision: str
) -> tuple[np.ndarray, pa.Table]:
    """Return the predictions and the keyword table of the corpus at `location`."""
    progress, compute_precision = Progress(quiet=True), precision.replace("float8", "float32")
    model, settings = open_model(run_directory, {"score.precision": compute_precision}, progress)
    corpus = open_corpus_for_model(model, "data", location, settings, "optional", progress)
    scorer = Scorer(model, settings, use_gpu=None)
    for layer in scorer._classifier.encoder.modules():
        if precision == "float8" and isinstance(layer, torch.nn.Linear):
            layer.weight.data = quantize_to_float8(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: quantize_to_float8(inputs[0]))
    request = ScoringRequest(settings.audit, (settings.audit.unit,))
    blocks = [score_block(scorer, block, request) for block in corpus.iter_examples()]
    with reduce_blocks(blocks, model, [corpus], settings, ReduceOptions()) as scored:
        word_sums = pa.concat_tables(scored.word_sums.iter_partitions())
    keywords = KeywordScorer(model.read_statistics(), settings.audit).compute_keywords(
        word_sums, {"data": corpus.stats.row_count}
    )
    predictions = pa.concat_tables(block.predictions for block in blocks)["prediction"]
    return predictions.drop_null().to_numpy(), keywords


def select_top_keywords(keywords: pa.Table, top_k: int) -> set[tuple[str, str]]:
    return {(row["label"], row["word"]) for row in keywords.to_pylist() if row["rank"] <= top_k}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("corpus")
    args = parser.parse_args()
    predictions, keywords = score_at_precision(args.run, args.corpus, "float32")
    for precision in ("float8", "bfloat16"):
        other_predictions, other_keywords = score_at_precision(args.run, args.corpus, precision)
        agreement = {
            "rows": len(predictions),
            "predictions": np.mean(predictions == other_predictions),
        }
        for top_k in (20, 100):
            expected = select_top_keywords(keywords, top_k)
            actual = select_top_keywords(other_keywords, top_k)
            agreement[f"top_{top_k}"] = len(expected & actual) / len(expected)
        print(precision, json.dumps(agreement), flush=True)


if __name__ == "__main__":
    main()
