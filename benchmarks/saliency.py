"""Time a saliency audit's scoring against Captum, on the same classifier and documents.

    python benchmarks/saliency.py MODEL CORPUS.parquet [--rows 400] [key=value...]

MODEL is a Hugging Face classifier. For raysuite, the script times an audit's scoring stage:
tokenization, gradient × input, word sums and samples. Captum gets frozen weights, and selects the
predicted label within its single forward pass. Integrated gradients use Captum's default 50 steps,
on every twentieth document. A GPU is used if available.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from captum.attr import LayerGradientXActivation, LayerIntegratedGradients
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from raysuite.api.model_inputs import open_corpus_for_model, open_model
from raysuite.config.loader import split_paths_and_overrides
from raysuite.inference.part_tasks import compute_block_characters
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest
from raysuite.scoring.scorer import Scorer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_INTEGRATED_GRADIENTS_STRIDE = 20


def build_raysuite_step(
    model_name: str, corpus_path: str, settings: dict
) -> tuple[Callable[[np.ndarray], None], int]:
    """Return a function that scores rows by index, and the model's maximum length in tokens."""
    progress = Progress(quiet=True)
    model, resolved_settings = open_model(
        model_name, {"audit.method": "gradient_x_input"} | settings, progress
    )
    corpus = open_corpus_for_model(
        model, "data", corpus_path, resolved_settings, "optional", progress
    )
    examples = pa.concat_tables(corpus.iter_examples())
    scorer = Scorer(model, resolved_settings, use_gpu=None)
    request = ScoringRequest(resolved_settings.audit, ("word",), is_audit=True)
    block_character_count = compute_block_characters(corpus.stats.character_count, DEVICE == "cuda")
    block_row_count = block_character_count * corpus.stats.row_count // corpus.stats.character_count

    def score_rows(row_indices: np.ndarray) -> None:
        for start in range(0, len(row_indices), block_row_count):
            score_block(
                scorer, examples.take(row_indices[start : start + block_row_count]), request
            )

    return score_rows, model.settings.max_length


def build_captum_steps(model_name: str, texts: list[str], max_length: int) -> dict[str, Callable]:
    """Return, by variant name, functions that compute Captum attributions for rows by index."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSequenceClassification.from_pretrained(model_name, dtype=torch.float32)
    embedding_layer = (
        model.to(DEVICE).eval().requires_grad_(False).get_input_embeddings().requires_grad_()
    )

    def forward(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask).logits

    def iter_batches(row_indices: np.ndarray, batch_size: int, is_sorted: bool = False):
        selected_texts = sorted(
            (texts[row_index] for row_index in row_indices), key=len if is_sorted else bool
        )
        for start in range(0, len(selected_texts), batch_size):
            options = {"padding": True, "truncation": True, "max_length": max_length}
            batch = tokenizer(
                selected_texts[start : start + batch_size], return_tensors="pt", **options
            )
            yield batch["input_ids"].to(DEVICE), batch["attention_mask"].to(DEVICE)

    def run_gradient_x_input(
        row_indices: np.ndarray, batch_size: int, is_sorted: bool = False
    ) -> None:
        method = LayerGradientXActivation(
            lambda *inputs: forward(*inputs).amax(dim=1), embedding_layer
        )
        for ids, mask in iter_batches(row_indices, batch_size, is_sorted):
            method.attribute(ids, additional_forward_args=(mask,)).sum(dim=-1).cpu()

    def run_integrated_gradients(row_indices: np.ndarray) -> None:
        method = LayerIntegratedGradients(forward, embedding_layer)
        internal_batch_size = 50 if DEVICE == "cuda" else 5
        for ids, mask in iter_batches(row_indices, 1):
            with torch.no_grad():
                options = {
                    "target": forward(ids, mask).argmax(),
                    "internal_batch_size": internal_batch_size,
                }
            method.attribute(ids, additional_forward_args=(mask,), **options).sum(dim=-1).cpu()

    batch_sizes = (32, 128) if DEVICE == "cuda" else (8,)
    return {
        "gradient × input, one by one": partial(run_gradient_x_input, batch_size=1),
        **{
            f"in padded batches of {batch_size}": partial(
                run_gradient_x_input, batch_size=batch_size
            )
            for batch_size in batch_sizes
        },
        f"in sorted batches of {batch_sizes[0]}": partial(
            run_gradient_x_input, batch_size=batch_sizes[0], is_sorted=True
        ),
        "integrated gradients": run_integrated_gradients,
    }


def measure_seconds(step: Callable[[np.ndarray], None], row_indices: np.ndarray) -> float:
    """Warm up on 5% of the rows, then return the seconds that `step` takes on all rows."""
    step(row_indices[: max(len(row_indices) // 20, 1)])
    start_time = time.perf_counter()
    step(row_indices)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arguments", nargs="+")
    parser.add_argument("--rows", type=int, default=400)
    args = parser.parse_args()
    (model_name, corpus_path), settings = split_paths_and_overrides(args.arguments)
    texts = pq.read_table(corpus_path)["text"].to_pylist()
    row_indices = np.random.default_rng(0).permutation(len(texts))[: args.rows]
    raysuite_step, max_length = build_raysuite_step(model_name, corpus_path, settings)
    raysuite_seconds = measure_seconds(raysuite_step, row_indices)
    print("| implementation | documents/s | raysuite's ratio |\n|---|---|---|")
    print(f"| raysuite | {len(row_indices) / raysuite_seconds:,.1f} | |", flush=True)
    for variant, captum_step in build_captum_steps(model_name, texts, max_length).items():
        if variant == "integrated gradients":
            row_indices = row_indices[::_INTEGRATED_GRADIENTS_STRIDE]
            raysuite_seconds = measure_seconds(raysuite_step, row_indices)
        seconds = measure_seconds(captum_step, row_indices)
        throughput, ratio = len(row_indices) / seconds, seconds / raysuite_seconds
        print(f"| {variant} | {throughput:,.1f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
