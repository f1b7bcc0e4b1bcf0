"""Time every command that reads data, by row count and text length. Use an idle machine.

    python benchmarks/command_durations.py CORPUS --work DIRECTORY [--rows 100 50000]
        [--lengths short long]

The texts are drawn from the sentences of the labelled Parquet file CORPUS: one for a short text,
and twelve of one label for a long one. Each output line gives the seconds of the whole command and
of its API function. With --warm, this process calls the API functions instead, after its imports
and inside `raysuite.session()`.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from importlib import import_module
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import raysuite
from raysuite.config.schema import TINY_ENCODER

SENTENCE_COUNTS = {"short": 1, "long": 12}
TRAINING_SETTINGS = {"model.encoder": TINY_ENCODER, "model.max_length": 128, "train.epochs": 1}
INSTRUMENTED_PROGRAM = """
import sys, time, raysuite
from raysuite.cli.main import main

def call_with_timing(*arguments, **options):
    started = time.perf_counter()
    result = raysuite.__getattr__(sys.argv[1])(*arguments, **options)
    print("function", time.perf_counter() - started, file=sys.__stdout__)
    return result
setattr(raysuite, sys.argv[1], call_with_timing)
main()
"""


def write_texts(corpus_path: Path, row_count: int, sentence_count: int, path: Path) -> str:
    """Write `row_count` texts of `sentence_count` sampled sentences, and return the first text."""
    sentences_by_label, rng = defaultdict(list), random.Random(0)
    for row in pq.read_table(corpus_path, columns=["text", "label"]).to_pylist():
        sentences_by_label[row["label"]] += re.split(r"(?<=[.!?]) ", row["text"])
    labels = rng.choices(sorted(sentences_by_label), k=row_count)
    texts = [" ".join(rng.choices(sentences_by_label[label], k=sentence_count)) for label in labels]
    pq.write_table(pa.table({"text": texts, "label": labels}), path)
    return texts[0]


def build_command_calls(work_directory: Path, text: str) -> dict[str, tuple[list, dict, dict]]:
    """Return the positional paths, settings and options of each command, by command name."""
    data, model = work_directory / "data.parquet", work_directory / "run"
    training_settings = TRAINING_SETTINGS | {"data.train": data}
    sweep_settings = {"model.freeze_encoder": True, "sweep.space": {"model.concepts": [5, 10]}}
    return {
        "inspect": ([data], {}, {}),
        "run": ([data], TRAINING_SETTINGS, {"out": model}),
        "train": ([], training_settings, {"out": work_directory / "train"}),
        "predict": ([model, data], {}, {"out": work_directory / "predictions.csv"}),
        "evaluate": ([model, data], {}, {}),
        "explain": ([model], {}, {"text": text}),
        "audit": ([model, data], {}, {"out": work_directory / "audit"}),
        "compare": (
            [model / "audit", work_directory / "audit"],
            {},
            {"out": work_directory / "compared.html"},
        ),
        "sweep": ([], training_settings | sweep_settings, {"out": work_directory / "sweep"}),
        "robustness": (
            [model, data],
            {"robustness.cache": work_directory / "cache"},
            {"out": work_directory / "robustness"},
        ),
    }


def measure_cli_call(
    name: str, paths: list, settings: dict, options: dict, work_directory: Path
) -> dict:
    """Run a command in a subprocess, and return its total seconds and those of its API function."""
    arguments = [f"--{key}={value}" for key, value in options.items()]
    if name == "sweep":
        (work_directory / "grid.yaml").write_text(json.dumps(settings, default=str))
        paths, settings = [work_directory / "grid.yaml"], {}
    arguments += [f"{key}={value}" for key, value in settings.items()]
    start_time = time.perf_counter()
    stdout = subprocess.check_output(
        [sys.executable, "-c", INSTRUMENTED_PROGRAM, name, *paths, *arguments]
    )
    function_seconds = float(re.search(rb"^function (\S+)", stdout, re.MULTILINE)[1])
    return {"command": time.perf_counter() - start_time, "function": function_seconds}


def measure_api_call(
    name: str, paths: list, settings: dict, options: dict, work_directory: Path
) -> dict:
    function, start_time = getattr(raysuite, name), time.perf_counter()
    function(*paths, settings=settings, **options)
    return {"warm": time.perf_counter() - start_time}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 50_000])
    parser.add_argument("--lengths", nargs="+", default=[*SENTENCE_COUNTS])
    parser.add_argument("--skip", nargs="+", default=[])
    parser.add_argument("--warm", action="store_true")
    args = parser.parse_args()
    if args.warm:
        import_module("raysuite.training.preparation")
    measure_call = measure_api_call if args.warm else measure_cli_call

    with raysuite.session() if args.warm else nullcontext():
        for row_count, length in product(args.rows, args.lengths):
            work_directory = args.work.resolve() / f"{row_count}-{length}"
            shutil.rmtree(work_directory, ignore_errors=True)
            work_directory.mkdir(parents=True)
            text = write_texts(
                args.corpus, row_count, SENTENCE_COUNTS[length], work_directory / "data.parquet"
            )
            for name, call in build_command_calls(work_directory, text).items():
                if name not in args.skip:
                    durations = measure_call(name, *call, work_directory)
                    cells = (f"{key} {duration:.2f}" for key, duration in durations.items())
                    print(row_count, length, name, *cells, flush=True)


if __name__ == "__main__":
    main()
