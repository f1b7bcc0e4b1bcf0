"""Time `raysuite robustness` against a serial TextFlint script and a padded transformers loop.

    python benchmarks/robustness_speed.py RUN OTHER_RUN res14/train.jsonl

Both runs are BERT-SPC models of one size, trained on the same annotated data. The baseline uses
raysuite's fast import of TextFlint, validates no variants and computes no explanations.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from raysuite.perturbation.types import ASPECT_TESTS

BATCH_SIZE = 32
SMALL_ROW_COUNT = 120  # This is enough to start two workers.


def generate_serially(work_directory: Path) -> None:
    """Generate variants in one process and write them with timings. Run in TextFlint's venv."""
    start_time = time.perf_counter()
    from raysuite.perturbation import textflint_adapter

    textflint_adapter.apply_speedups = lambda _: None  # Keep TextFlint's implementations.
    processor = textflint_adapter._load_processor()
    import_module = textflint_adapter._import_textflint_module
    generator_class = import_module("generation.generator.absa_generator").ABSAGenerator
    sample_class = import_module("input.component.sample").ABSASample
    transformations = [textflint_adapter.load_transformation(test) for test in ASPECT_TESTS]
    processor.get_antonyms(processor.get_pos("good"))
    ready_time = time.perf_counter()

    sources, training_rows = pickle.loads((work_directory / "rows.pickle").read_bytes())
    generator = generator_class.__new__(generator_class)
    generator.nlp, generator.dataset_config = processor.nlp, "own"
    generator.examples = {
        row.text: textflint_adapter._build_absa_record(row) for row in training_rows
    }
    phrases = generator.get_extra_text()
    pairs = [(row.text, row.text[row.aspect["start"] : row.aspect["end"]]) for row in sources]
    for record in {row.text: textflint_adapter._build_absa_record(row) for row in sources}.values():
        for transformation in transformations:
            try:
                variants = transformation.transform(
                    sample_class(record), field="sentence", extra_text=phrases
                )
            except Exception:
                continue
            pairs += [
                (variant.sentence.text, variant.term_list[variant.trans_id]["term"])
                for variant in variants
            ]
    timings = {"start": ready_time - start_time, "work": time.perf_counter() - ready_time}
    (work_directory / "variants.json").write_text(json.dumps({"pairs": pairs, **timings}))


def score_padded(run_directory: Path, pairs: list) -> tuple[float, float]:
    """Score (text, aspect) pairs in padded batches. Return the loading and scoring seconds."""
    start_time = time.perf_counter()
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(run_directory / "model")
    model = AutoModelForSequenceClassification.from_pretrained(
        run_directory / "model", num_labels=3
    ).eval()
    ready_time = time.perf_counter()
    with torch.inference_mode():
        for start in range(0, len(pairs), BATCH_SIZE):
            texts, terms = map(list, zip(*pairs[start : start + BATCH_SIZE], strict=True))
            model(**tokenizer(texts, terms, padding=True, return_tensors="pt")).logits.argmax(dim=1)
    return ready_time - start_time, time.perf_counter() - ready_time


def measure_raysuite(
    run_directory: Path, data_path: Path, work_directory: Path, *settings: str
) -> float:
    """Return the wall seconds of a `raysuite robustness` command with the aspect tests."""
    command = [
        sys.executable,
        "-m",
        "raysuite",
        "robustness",
        run_directory,
        data_path,
        *settings,
        "--quiet",
    ]
    command += [
        f"robustness.tests={','.join(ASPECT_TESTS)}",
        f"robustness.cache={work_directory / 'cache'}",
    ]
    start_time = time.perf_counter()
    subprocess.run(
        [*command, "--out", work_directory / "out", "--overwrite"],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return time.perf_counter() - start_time


def main() -> None:
    from raysuite.api.model_inputs import open_corpus_for_model, open_model
    from raysuite.config.command_settings import RobustnessSettings, TextFlintSettings
    from raysuite.perturbation.planning import build_robustness_plan
    from raysuite.perturbation.textflint_environment import TextFlintEnvironment
    from raysuite.progress import Progress

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("run", "other_run", "data"):
        parser.add_argument(name, type=Path)
    args, progress = parser.parse_args(), Progress(quiet=True)
    model, settings = open_model(args.run, None, progress)
    corpus = open_corpus_for_model(model, "data", args.data, settings, "required", progress)
    environment = TextFlintEnvironment.from_settings(TextFlintSettings())
    plan = build_robustness_plan(corpus, model, RobustnessSettings(), {}, environment, print)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        small_data_path = work_directory / f"small{args.data.suffix}"
        small_data_path.write_text(
            "".join(args.data.read_text().splitlines(keepends=True)[:SMALL_ROW_COUNT])
        )
        startup_seconds = measure_raysuite(
            args.run,
            small_data_path,
            work_directory,
            f"robustness.phrases={small_data_path}",
            "robustness.explained=0",
        )
        cold_seconds, cached_seconds, other_model_seconds = (
            measure_raysuite(run, args.data, work_directory)
            for run in (args.run, args.run, args.other_run)
        )
        summary = json.loads((work_directory / "out/summary.json").read_text())

        (work_directory / "rows.pickle").write_bytes(
            pickle.dumps((plan.suite.sources, plan.context.phrase_sources))
        )
        variables = os.environ | environment.get_environment_variables()
        subprocess.run(
            [environment.python_executable, __file__, "--serial", work_directory],
            check=True,
            env=variables,
            stderr=subprocess.DEVNULL,
        )
        baseline = json.loads((work_directory / "variants.json").read_text())
    load_seconds, scoring_seconds = score_padded(args.run, baseline["pairs"])
    baseline_seconds = baseline["start"] + baseline["work"] + load_seconds + scoring_seconds
    baseline_compute_seconds = baseline["work"] + scoring_seconds
    # Estimate the start-up time by linear extrapolation from the two corpus sizes to zero rows.
    startup_seconds -= (
        (cold_seconds - startup_seconds) * SMALL_ROW_COUNT / (summary["rows"] - SMALL_ROW_COUNT)
    )
    scored_count = summary["rows"] + sum(test["rows"] for test in summary["tests"].values())
    baseline_startup_seconds = baseline_seconds - baseline_compute_seconds
    compute_seconds = cold_seconds - startup_seconds

    def format_total(seconds: float) -> str:
        return f"{seconds:.1f} s ({baseline_seconds / seconds:.2f}x)"

    print(
        f"baseline, {len(baseline['pairs']):,} texts: start-up {baseline_startup_seconds:.1f} s, "
        f"generation {baseline['work']:.1f} s, scoring {scoring_seconds:.1f} s, "
        f"total {baseline_seconds:.1f} s"
    )
    print(
        f"raysuite, {scored_count:,} texts: start-up {startup_seconds:.1f} s, "
        f"compute {compute_seconds:.1f} s ({baseline_compute_seconds / compute_seconds:.2f}x), "
        f"total {format_total(cold_seconds)}"
    )
    print(f"cached: {format_total(cached_seconds)}")
    print(f"cached, another model: {format_total(other_model_seconds)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serial"]:
        generate_serially(Path(sys.argv[2]))
    else:
        main()
