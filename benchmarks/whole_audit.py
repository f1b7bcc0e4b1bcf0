"""Time a whole default `raysuite audit` against stock and tuned transformers inference.

    python benchmarks/whole_audit.py MODEL CORPUS.parquet [key=value...] [--documents N...]
        [--lengths MIX...]

MODEL is a run or a Hugging Face classifier. The first N texts of CORPUS are audited as they are
(`mixed`), or joined and cut to 200 words each (`even`). The key=value settings, such as
`score.precision=int8`, apply to the audit only. Each implementation is a new process that reads
the same file, and is timed from its start to its end. The baselines only predict, with the
model's encoder and length limit. Use an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import chain, cycle, islice, product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raysuite.api.model_inputs import open_model
from raysuite.progress import Progress

EVEN_WORD_COUNT = 200

# It imports nothing from raysuite. The last line of its output is the inference loop's duration.
BASELINE_PROGRAM = """
import sys, time
import numpy as np, pyarrow.parquet as pq, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

variant, model_directory, corpus_path, max_length = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model_directory)
model = AutoModelForSequenceClassification.from_pretrained(model_directory).eval()
texts = pq.read_table(corpus_path)["text"].to_pylist()
options = {"truncation": True, "max_length": int(max_length)}

def iter_stock_batches(batch_size=32):
    for start in range(0, len(texts), batch_size):
        yield tokenizer(texts[start : start + batch_size], padding=True, **options)

def iter_tuned_batches(batch_tokens=1024):
    rows, start = sorted(tokenizer(texts, **options)["input_ids"], key=len, reverse=True), 0
    while start < len(rows):
        end = start + max(batch_tokens // len(rows[start]), 1)
        yield tokenizer.pad({"input_ids": rows[start:end]})
        start = end

start_time = time.perf_counter()
with torch.inference_mode():
    for batch in iter_stock_batches() if variant == "stock" else iter_tuned_batches():
        inputs = {name: torch.from_numpy(np.array(values)) for name, values in batch.items()}
        model(**inputs).logits.softmax(dim=-1)
print(time.perf_counter() - start_time)
"""


def write_corpus(source_path: Path, document_count: int, length_mix: str, path: Path) -> None:
    """Write `document_count` documents. An `even` one continues with texts of the same label."""
    source = pq.read_table(source_path, columns=["text", "label"])
    if len(source) < document_count:
        raise SystemExit(f"{source_path} has {len(source):,} rows, fewer than {document_count:,}.")
    table = source.slice(0, document_count)
    if length_mix == "even":
        texts_by_label: dict[str, list[str]] = {}
        for row in reversed(source.to_pylist()):
            texts_by_label.setdefault(row["label"], []).append(row["text"])
        continuations = {label: cycle(texts) for label, texts in texts_by_label.items()}
        texts = []
        for row in table.to_pylist():
            parts = chain([row["text"]], continuations[row["label"]])
            words = chain.from_iterable(map(str.split, parts))
            texts.append(" ".join(islice(words, EVEN_WORD_COUNT)))
        table = pa.table({"text": texts, "label": table["label"]})
    pq.write_table(table, path)


def time_process(arguments: list[object], use_huge_pages: bool = False) -> tuple[float, str]:
    """Run Python with `arguments`, and return its wall time in seconds and its standard output."""
    environment = os.environ | ({"THP_MEM_ALLOC_ENABLE": "1"} if use_huge_pages else {})
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start_time, process.stdout


def measure_durations(model_name: str, corpus_path: Path, settings: list[str]) -> dict[str, float]:
    """Return the seconds of the audit, and of each baseline's whole process and inference loop."""
    model, model_settings = open_model(model_name, None, Progress(quiet=True))
    if model_settings.model.window_count > 1:
        print(f"The audit reads {model_settings.model.window_count} windows, and a baseline one.")
    output_directory = corpus_path.with_suffix(".audit")
    audit_arguments = ["audit", model_name, corpus_path, *settings, "--out", output_directory]
    durations = {"audit": time_process(["-m", "raysuite", *audit_arguments])[0]}
    inputs = [model.fetch_local_directory(), corpus_path, model_settings.model.max_length]
    for variant in ("stock", "tuned"):
        durations[variant], output = time_process(
            ["-c", BASELINE_PROGRAM, variant, *inputs], use_huge_pages=variant == "tuned"
        )
        durations[f"{variant}_loop"] = float(output.split()[-1])
    return durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--documents", type=int, nargs="+", default=[3000])
    length_mixes = ["even", "mixed"]
    parser.add_argument("--lengths", nargs="+", choices=length_mixes, default=length_mixes)
    args = parser.parse_intermixed_args()
    rows = []
    for document_count, length_mix in product(args.documents, args.lengths):
        with tempfile.TemporaryDirectory() as directory:
            corpus_path = Path(directory) / "corpus.parquet"
            write_corpus(args.corpus, document_count, length_mix, corpus_path)
            durations = measure_durations(args.model, corpus_path, args.settings)
        print(json.dumps({"documents": document_count, "lengths": length_mix} | durations))
        cells = [f"{durations[name]:.1f}" for name in ("audit", "stock", "tuned")]
        cells += [f"{durations[name] / durations['audit']:.2f}x" for name in ("stock", "tuned")]
        rows.append(f"| {document_count:,} | {length_mix} | {' | '.join(cells)} |")
    print(
        "| Documents | Lengths | Audit (s) | Stock (s) | Tuned (s) | Speedup over stock "
        "| Speedup over tuned |",
        "|---" * 7 + "|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
