"""Measure time per document and the driver's peak memory as a corpus and its vocabulary grow.

    python benchmarks/corpus_scaling.py audit 200000 5000000 --work /big/disk [--words 250]
    python benchmarks/corpus_scaling.py train 50000 500000 --work /big/disk

The encoder is minimal, so that the cost of the surrounding pipeline dominates. The cost of a
further document is the difference from the first size, divided by the number of added documents.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

WORDS_PER_FILE = 5_000_000
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
DEV_ROW_COUNT = 2000
MAX_REPEATED_ROW_COUNT = 100_000
TRAINING_SETTINGS = ["train.epochs=1", "train.batch_size=256", "train.batch_tokens=16384"]


def convert_ids_to_words(word_ids: np.ndarray) -> pa.Array:
    """Spell each id as a pseudo-word, with one syllable for each base-70 digit."""
    unique_ids, inverse_indices = np.unique(word_ids, return_inverse=True)
    words = []
    for word_id in unique_ids.tolist():
        word = ""
        while word_id:
            word_id, digit = divmod(word_id, len(SYLLABLES))
            word += SYLLABLES[digit]
        words.append(word)
    return pa.array(words).take(inverse_indices)


def ensure_corpus(work_directory: Path, row_count: int, word_count: int, seed: int = 0) -> Path:
    """Generate a synthetic corpus unless it exists, and return its directory.

    Each document has `word_count` words. Their ids follow an unbounded Zipf distribution, so the
    vocabulary grows with `row_count`.
    """
    if not (directory := work_directory / f"corpus-{row_count}-{word_count}-{seed}").exists():
        directory.mkdir(parents=True)
        rows_per_file = WORDS_PER_FILE // word_count
        for start in range(0, row_count, rows_per_file):
            rng = np.random.default_rng([seed, start])
            file_row_count = min(rows_per_file, row_count - start)
            labels = rng.integers(2, size=file_row_count)
            word_ids = rng.zipf(1.25, (file_row_count, word_count))
            positions = rng.integers(word_count, size=file_row_count)
            word_ids[np.arange(file_row_count), positions] = 1000 + labels
            words = pa.FixedSizeListArray.from_arrays(
                convert_ids_to_words(word_ids.ravel()), word_count
            )
            texts = pc.binary_join(words.cast(pa.list_(pa.string())), " ")
            table = pa.table({"text": texts, "label": pa.array(["no", "yes"]).take(labels)})
            pq.write_table(table, directory / f"{start:09d}.parquet")
    return directory


def ensure_encoder(work_directory: Path) -> Path:
    """Save a one-layer BERT with random weights unless it exists, and return its directory."""
    if not (directory := work_directory / "encoder").exists():
        from tokenizers import Tokenizer, models, pre_tokenizers, processors
        from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

        special_tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]"}
        pairs = [prefix + suffix for prefix in SYLLABLES for suffix in ["", *SYLLABLES]]
        tokens = [*special_tokens.values(), *pairs, *(f"##{pair}" for pair in pairs)]
        tokenizer = Tokenizer(
            models.WordPiece({token: token_id for token_id, token in enumerate(tokens)})
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
        fast_tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
        fast_tokenizer.save_pretrained(directory)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
        BertModel(config).save_pretrained(directory)
    return directory


def measure_command(*arguments: object) -> dict:
    """Run a raysuite command, and return its wall time and the driver's CPU time and peak memory.

    `private_mb` excludes shared pages, such as those of Ray's object store.
    """
    command = [sys.executable, "-m", "raysuite", *map(str, arguments), "--overwrite", "--json"]
    start_time, peak_private_bytes, peak_resident_bytes = time.perf_counter(), 0, 0
    driver = psutil.Popen([*command, "--quiet"], stdout=subprocess.PIPE)
    while driver.poll() is None:
        with suppress(psutil.Error):
            memory, cpu_times = driver.memory_info(), driver.cpu_times()
            peak_private_bytes = max(peak_private_bytes, memory.rss - memory.shared)
            peak_resident_bytes = max(peak_resident_bytes, memory.rss)
        time.sleep(0.02)
    assert driver.returncode == 0, driver.stdout.read()
    seconds, cpu_seconds = time.perf_counter() - start_time, cpu_times.user + cpu_times.system
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "private_mb": peak_private_bytes / 1e6,
        "resident_mb": peak_resident_bytes / 1e6,
    }


def measure_training(
    work_directory: Path, row_count: int, word_count: int, output_directory: Path
) -> dict:
    data = [
        f"data.train={ensure_corpus(work_directory, row_count, word_count)}",
        f"data.dev={ensure_corpus(work_directory, DEV_ROW_COUNT, word_count, seed=1)}",
    ]
    settings = [*data, f"model.encoder={ensure_encoder(work_directory)}", *TRAINING_SETTINGS]
    metrics = measure_command("train", *settings, "--out", output_directory)
    run_metrics = json.loads((output_directory / "metrics.json").read_text())
    training_seconds = run_metrics["training"]["seconds"]
    return metrics | {
        "keywords_path": output_directory / "model/keywords.parquet",
        "last_column": f"{1e6 * training_seconds / row_count:.0f}",
    }


def ensure_model(work_directory: Path) -> Path:
    """Train a model on a small corpus unless it exists, and return its run directory."""
    if not (model := work_directory / "model").exists():
        measure_training(work_directory, 20_000, 20, model)
    return model


def measure_audit(
    work_directory: Path, row_count: int, word_count: int, output_directory: Path
) -> dict:
    corpus = ensure_corpus(work_directory, row_count, word_count, seed=2)
    metrics = measure_command(
        "audit", ensure_model(work_directory), corpus, "--out", output_directory
    )
    assert len(pq.read_table(output_directory / "predictions.parquet", columns=[])) == row_count
    report_kb = (output_directory / "report.html").stat().st_size / 1e3
    return metrics | {
        "keywords_path": output_directory / "keywords.parquet",
        "last_column": f"{report_kb:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["audit", "train"])
    parser.add_argument("sizes", nargs="+", type=int)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--words", type=int, default=20, help="words per document")
    args = parser.parse_args()

    def measure_median(row_count: int) -> dict:
        """Return the run of median duration. Short runs repeat, since start-up time varies."""
        measure_once = {"audit": measure_audit, "train": measure_training}[args.command]
        repeat_count = args.repeats if row_count < MAX_REPEATED_ROW_COUNT else 1
        runs = [
            measure_once(args.work, row_count, args.words, args.work / "out")
            for _ in range(repeat_count)
        ]
        return sorted(runs, key=lambda run: run["seconds"])[repeat_count // 2]

    last_column_title = "report (kB)" if args.command == "audit" else "steps (µs/document)"
    print("| documents | distinct words | time (s) | driver CPU (s) | private (MB) ", end="")
    print("| resident (MB) | further document (µs) | further document, driver CPU (µs) ", end="")
    print(f"| {last_column_title} |")
    first_metrics = None
    for row_count in args.sizes:
        metrics = measure_median(row_count)
        first_metrics = first_metrics or metrics
        word_count = len(pq.read_table(metrics["keywords_path"], columns=["word"])["word"].unique())
        cells = [f"{row_count:,}", f"{word_count:,}"]
        cells += [f"{metrics[key]:,.1f}" for key in ("seconds", "cpu_seconds")]
        cells += [f"{metrics[key]:,.0f}" for key in ("private_mb", "resident_mb")]
        added_count = row_count - args.sizes[0]
        cells += [
            f"{1e6 * (metrics[key] - first_metrics[key]) / added_count:,.2f}" if added_count else ""
            for key in ("seconds", "cpu_seconds")
        ]
        print("|", " | ".join([*cells, metrics["last_column"]]), "|", flush=True)


if __name__ == "__main__":
    main()
