"""Corpora and encoders for `speed.py`. Weights are random, which does not affect timing."""

import json
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedTokenizerFast

from raysuite.config.loader import load_settings
from raysuite.config.schema import ModelSettings
from raysuite.data.batching import build_shuffled_batches
from raysuite.data.splits import open_splits
from raysuite.training.config_resolution import resolve_data_defaults
from raysuite.training.job import TrainingJob
from raysuite.training.preparation import prepare_training_job
from raysuite.training.request import create_training_request
from raysuite.training.row_view import RowView
from raysuite.training.rows import AnnotationSelection, RowTokenizer, TokenizedRows

# BERT-base on a GPU, MiniLM-L6 on a CPU: (layer count, hidden size).
ENCODER_SIZES = {"cuda": (12, 768), "cpu": (6, 384)}
ENCODER_CONFIGS = {
    "bert": {"vocab_size": 30_522},
    "longformer": {"vocab_size": 50_265, "max_position_embeddings": 4098, "attention_window": 512},
}
# The median length in words, the standard deviation of its logarithm, and the row count.
LENGTH_DISTRIBUTIONS = {
    "reviews": (232, 0.65, 4800),
    "news": (830, 0.75, 1200),
    "aspects": (19, 0.5, 1600),
}
DATASET_FILES = {"reviews": "docs/imdb/dev.parquet", "aspects": "absa/lap14/train.jsonl"}
LABELS = ("negative", "positive")
_VOCABULARY_SIZE = 30_000


@dataclass(frozen=True)
class WorkloadSpec:
    corpus: str
    encoder_type: str
    batch_size: int
    is_training: bool
    annotated_fraction: float = 0.0


@dataclass(frozen=True)
class Workload:
    spec: WorkloadSpec
    device: str
    job: TrainingJob
    examples: pa.Table
    rows: TokenizedRows

    def sample_batches(self, batch_count: int, group_by_length: bool) -> list[TokenizedRows]:
        """Return `batch_count` batches of an epoch, at evenly spaced quantiles of size."""
        batch_size, rng, lengths = self.spec.batch_size, np.random.default_rng(0), self.rows.lengths
        order = rng.permutation(len(lengths))
        epoch_batches = np.split(order, range(batch_size, len(order), batch_size))
        if group_by_length:
            epoch_batches = build_shuffled_batches(lengths, batch_size, rng)
        epoch_batches.sort(
            key=lambda row_indices: (
                lengths[row_indices].sum() if group_by_length else lengths[row_indices].max()
            )
        )
        return [
            self.rows.take(epoch_batches[int((index + 0.5) * len(epoch_batches) / batch_count)])
            for index in range(batch_count)
        ]

    def count_flops(self, rows: TokenizedRows) -> float:
        """Return the matrix multiplication FLOPs of one step on `rows`, excluding padding."""
        layer_count, hidden_size = ENCODER_SIZES[self.device]
        attended_lengths = rows.lengths.clip(
            max=ENCODER_CONFIGS[self.spec.encoder_type].get("attention_window", 512)
        )
        forward_flops = (
            layer_count * rows.lengths * (24 * hidden_size**2 + 4 * hidden_size * attended_lengths)
        )
        if self.spec.corpus == "aspects":  # BERT-SPC needs the last layer's first token alone
            forward_flops -= (rows.lengths - 1) * 18 * hidden_size**2
        return float(
            (forward_flops * (3 + 3 * rows.is_annotated if self.spec.is_training else 1)).sum()
        )


def build_workload(
    spec: WorkloadSpec,
    device: str,
    data_directory: Path | None,
    directory: Path,
    overrides: dict[str, Any],
) -> Workload:
    """Write the corpus and a random encoder to `directory`, and prepare the training job.

    The corpus is generated unless `data_directory` is given and `spec.corpus` is a real dataset.
    """
    if data_directory and spec.corpus in DATASET_FILES:
        path = data_directory / DATASET_FILES[spec.corpus]
        tokenizer = AutoTokenizer.from_pretrained(ModelSettings().encoder)
    else:
        rng = np.random.default_rng(0)
        vocabulary = generate_vocabulary(rng)
        path, tokenizer = directory / "train.jsonl", build_tokenizer(vocabulary)
        _write_training_file(path, spec.corpus, vocabulary, rng)
    save_random_encoder(directory / "encoder", spec.encoder_type, device, tokenizer)
    defaults = {
        "data.train": path,
        "model": {"encoder": directory / "encoder", "encoder_dropout": 0, "windows": 1},
        "train": {"batch_size": spec.batch_size, "head_steps": 0, "epochs": 1},
        "iega.fraction": spec.annotated_fraction,
    }
    settings = load_settings(defaults, overrides)
    splits = open_splits(settings.data, needs_test=False)
    (directory / "run").mkdir()
    resolved_inputs = resolve_data_defaults(settings, splits)
    request = create_training_request(resolved_inputs, {}, splits, directory / "run", False)
    job = prepare_training_job(request)
    examples = pa.concat_tables(splits["train"].iter_examples())
    annotation_selection = AnnotationSelection.from_corpus(splits["train"], job.settings)
    token_table = RowTokenizer(job, annotation_selection).tokenize_examples(examples)
    rows = RowView.from_table(token_table).read_all()
    return Workload(spec, device, job, examples, replace(rows, row_indices=np.arange(len(rows))))


def save_random_encoder(directory: Path, encoder_type: str, device: str, tokenizer: Any) -> None:
    layer_count, hidden_size = ENCODER_SIZES[device]
    config = AutoConfig.for_model(
        encoder_type,
        num_hidden_layers=layer_count,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_attention_heads=12,
        pad_token_id=tokenizer.pad_token_id,
        **ENCODER_CONFIGS[encoder_type],
    )
    AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def generate_vocabulary(rng: np.random.Generator) -> np.ndarray:
    """Return distinct random words, the shortest first."""
    letters = list(string.ascii_lowercase)
    spellings = (
        "".join(rng.choice(letters, 2 + len(str(rank)))) for rank in range(_VOCABULARY_SIZE)
    )
    return np.array(list(dict.fromkeys(spellings)))


def generate_documents(
    corpus: str, row_count: int, vocabulary: np.ndarray, rng: np.random.Generator
) -> pa.ListArray:
    """Return the words of each document. Lengths are log-normal, and frequencies follow Zipf."""
    median, sigma, _ = LENGTH_DISTRIBUTIONS[corpus]
    frequencies = 1 / np.arange(1, len(vocabulary) + 1)
    lengths = rng.lognormal(np.log(median), sigma, row_count).astype(int).clip(4, 4200)
    word_ids = rng.choice(len(vocabulary), lengths.sum(), p=frequencies / frequencies.sum())
    return pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], pa.array(vocabulary).take(word_ids))


def build_tokenizer(vocabulary: np.ndarray) -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each word."""
    special_tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    token_ids = {
        word: index for index, word in enumerate([*special_tokens.values(), *vocabulary.tolist()])
    }
    tokenizer = Tokenizer(models.WordPiece(token_ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)


def _write_training_file(
    path: Path, corpus: str, vocabulary: np.ndarray, rng: np.random.Generator
) -> None:
    documents = generate_documents(corpus, LENGTH_DISTRIBUTIONS[corpus][2], vocabulary, rng)
    with path.open("w") as file:
        for index, words in enumerate(documents.to_pylist()):
            spans = {"tokens": words, "aspect": [0, 2], "opinions": [[3, 4]]}
            record = spans if corpus == "aspects" else {"text": " ".join(words)}
            print(json.dumps(record | {"label": LABELS[index % 2]}), file=file)
