"""Compare the repair methods by shortcut flip rate and by accuracy on clean data.

    python benchmarks/repair.py DIRECTORY... --out OUTPUT [--split dev] [key=value...]

Given the same OUTPUT, the script shares its scenarios and models with shortcuts.py, and reuses
finished models. The key=value settings apply to each repair.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import numpy as np
from planted_shortcuts import (
    TINY_ENCODER,
    PlantedShortcut,
    ShortcutScenario,
    compute_flip_rate,
    load_run_scorer,
    predict_labels,
    read_texts_and_labels,
    train_if_missing,
)

import raysuite
from raysuite.config.loader import split_paths_and_overrides

METHODS = ("substitution", "insertion", "removal", "penalty")
SCENARIOS = [(0.05, True), (0.2, False)]
MIN_LEARNED_FLIP_RATE = 0.5


def measure_accuracy_and_flips(
    run_directory: Path, shortcuts: list[PlantedShortcut], data_path: Path
) -> tuple[float, list[float]]:
    scorer, (texts, labels) = load_run_scorer(run_directory), read_texts_and_labels(data_path)
    accuracy = float(np.mean(predict_labels(scorer, texts) == labels))
    return accuracy, [compute_flip_rate(scorer, shortcut, texts) for shortcut in shortcuts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arguments", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--encoder", default=TINY_ENCODER)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (directories, settings), output_directory = split_paths_and_overrides(args.arguments), args.out
    results: dict[str, list] = {}
    with raysuite.session():
        for scenario in (
            ShortcutScenario(Path(directory), *parameters, args.seed)
            for directory in directories
            for parameters in SCENARIOS
        ):
            train_path, shortcuts = scenario.write_training_data(output_directory)
            model = train_if_missing(
                train_path, scenario.data_directory, output_directory / scenario.name, args.encoder
            )
            words_path = output_directory / f"{scenario.name}.txt"
            words_path.write_text("\n".join(shortcut.words for shortcut in shortcuts))
            name_suffix = "".join(f"-{key}={value}" for key, value in settings.items())
            runs = {"none": model} | {
                method: output_directory / f"{scenario.name}-{method}{name_suffix}"
                for method in args.methods
            }
            for method, run in runs.items():
                if not run.exists():
                    repair = {"repair": {"model": model, "words": words_path, "method": method}}
                    raysuite.train(repair, settings, out=run, quiet=True)
                result = measure_accuracy_and_flips(
                    run, shortcuts, scenario.data_directory / f"{args.split}.parquet"
                )
                results.setdefault(method, []).append(result)
                print(json.dumps([scenario.name, method, *result]), flush=True)

    original_flip_rates = np.array([flip_rates for _, flip_rates in results["none"]])
    is_learned = original_flip_rates >= MIN_LEARNED_FLIP_RATE
    print(f"{is_learned.sum()} shortcuts were learned.")
    print("| repair | accuracy | mean flip rate | max flip rate |")
    for method, method_results in results.items():
        flip_rates = np.array([flip_rates for _, flip_rates in method_results])[is_learned]
        accuracy = fmean(accuracy for accuracy, _ in method_results)
        print(f"| {method} | {accuracy:.2%} | {flip_rates.mean():.1%} | {flip_rates.max():.1%} |")


if __name__ == "__main__":
    main()
