"""Measure the speed of `score.precision=int8`, and its agreement with float32.

    python benchmarks/int8.py audit RUN CORPUS [key=value...]
    python benchmarks/int8.py margins RUN CORPUS

`audit` runs the whole `raysuite audit` command in each precision, and compares the CPU time, the
predictions, each label's top keywords and the shortcut tests. The CPU time omits Ray workers, so
use a corpus of under a million characters. `margins` scores without re-scoring, and shows for each
margin how many rows float32 would score again and how many predictions would still differ.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from precision import select_top_keywords

from raysuite.api.model_inputs import open_corpus_for_model, open_model
from raysuite.data.corpus import filter_usable_rows
from raysuite.progress import Progress
from raysuite.scoring import precision as precision_module
from raysuite.scoring.scorer import Scorer

PRECISIONS = ("float32", "int8")
MARGINS = (0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.5)


def compare_margins(run_directory: str, location: str) -> dict[str, Any]:
    """Return the scoring times, the logit errors, and the outcome of each of `MARGINS`."""
    progress, probabilities, seconds = Progress(quiet=True), [], {}
    precision_module.RESCORING_MARGIN = 0
    for precision in PRECISIONS:
        model, settings = open_model(run_directory, {"score.precision": precision}, progress)
        corpus = open_corpus_for_model(model, "data", location, settings, "ignored", progress)
        scorer = Scorer(model, settings, use_gpu=False)
        examples = filter_usable_rows(pa.concat_tables(corpus.iter_examples()))
        documents = [document.tokens for document in scorer.tokenizer(examples)]
        start_time = time.process_time()
        probabilities.append(scorer.predict_probabilities(documents))
        seconds[precision] = round(time.process_time() - start_time, 1)
    expected, actual = np.log(probabilities)
    margins = precision_module.compute_logit_margins(actual)
    is_different = expected.argmax(axis=1) != actual.argmax(axis=1)
    errors = precision_module.compute_margin_errors(actual, expected)
    return {
        "rows": len(documents),
        "cpu_seconds": seconds,
        "error_quantiles": {q: round(np.quantile(errors, q), 3) for q in (0.5, 0.9, 0.99, 1)},
        "margins": {
            margin: {
                "rescored_fraction": round(np.mean(margins < margin), 3),
                "rescored_large_errors": int(np.sum(errors[margins < margin] > margin)),
                "different_predictions": int(np.sum(is_different & (margins >= margin))),
            }
            for margin in MARGINS
        },
    }


def measure_audit_seconds(arguments: list[str]) -> float:
    """Run `raysuite audit` with `arguments`, and return its CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "raysuite", "audit", *arguments, "--quiet"], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_audits(directories: list[Path]) -> dict[str, Any]:
    """Return the agreement of the second audit in `directories` with the first."""
    predictions, keywords, shortcuts = (
        [pq.read_table(directory / f"{name}.parquet") for directory in directories]
        for name in ("predictions", "keywords", "shortcuts")
    )
    labels = [table["prediction"].drop_null().to_numpy() for table in predictions]
    confidence_errors = np.abs(
        np.subtract(*(table["confidence"].drop_null().to_numpy() for table in predictions))
    )
    result = {
        "rows": len(labels[0]),
        "different_predictions": int(np.sum(labels[0] != labels[1])),
        "mean_confidence_error": confidence_errors.mean(),
        "max_confidence_error": confidence_errors.max(),
    }
    for top_k in (20, 100):
        expected, actual = (select_top_keywords(table, top_k) for table in keywords)
        result[f"top_{top_k}"] = len(expected & actual) / len(expected)
    expected_tests, actual_tests = (
        {(row["label"], row["word"]): row for row in table.to_pylist() if row["reliance"]}
        for table in shortcuts
    )
    pairs = [(row, actual_tests[key]) for key, row in expected_tests.items() if key in actual_tests]
    reliance_errors = [abs(first["reliance"] - second["reliance"]) for first, second in pairs]
    return result | {
        "shortcut_tests": len(expected_tests),
        "common_shortcut_tests": len(pairs),
        "different_outcomes": sum(
            first["relied_on"] != second["relied_on"] for first, second in pairs
        ),
        "mean_reliance_error": np.mean(reliance_errors) if pairs else None,
        "max_reliance_error": max(reliance_errors, default=None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=["audit", "margins"])
    parser.add_argument("run")
    parser.add_argument("corpus")
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    if args.mode == "margins":
        print(json.dumps(compare_margins(args.run, args.corpus)))
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories, seconds = [Path(temporary_directory, name) for name in PRECISIONS], {}
        for precision, directory in zip(PRECISIONS, directories, strict=True):
            overrides = [f"score.precision={precision}", "cluster.device=cpu", *args.settings]
            arguments = [args.run, args.corpus, *overrides, "--out", str(directory)]
            seconds[precision] = round(measure_audit_seconds(arguments), 1)
        speedup = round(seconds["float32"] / seconds["int8"], 2)
        print(
            json.dumps({"cpu_seconds": seconds, "speedup": speedup} | compare_audits(directories))
        )


if __name__ == "__main__":
    main()
