"""Compare BERT-SPC on the aspect tests: baseline, with IEGA, and with augmented training data.

    python benchmarks/robustness_quality.py DIRECTORY --out runs/robust

DIRECTORY holds absa/NAME/{train,test}.jsonl and robustness/arts. Finished steps are reused.
"""

import argparse
from pathlib import Path

import raysuite
from raysuite.perturbation.types import ASPECT_TESTS
from raysuite.storage.atomic import read_json

ARTS_FILES = {"lap14": "laptop_test_enriched.json", "res14": "rest_test_enriched.json"}


def evaluate_dataset(
    dataset: str,
    data_directory: Path,
    output_directory: Path,
    common_settings: dict,
    use_iega: bool,
) -> None:
    """Train each arm on `dataset`, and print its robustness metrics as table rows."""
    train_path, test_path = (
        data_directory / f"absa/{dataset}/{split}.jsonl" for split in ("train", "test")
    )

    def train_if_missing(arm: str, settings: dict) -> Path:
        if not (output_directory / arm).exists():
            files = {"data.train": train_path, "data.test": test_path}
            raysuite.train(
                files | common_settings | settings, out=output_directory / arm, quiet=True
            )
        return output_directory / arm

    def run_robustness_if_missing(
        models: list[Path], data_path: Path, directory_name: str, settings: dict
    ) -> dict:
        if not (output_directory / directory_name).exists():
            raysuite.robustness(
                models,
                data_path,
                common_settings | settings,
                out=output_directory / directory_name,
                quiet=True,
            )
        return read_json(output_directory / directory_name / "summary.json")

    aspect_tests = {"robustness.tests": list(ASPECT_TESTS)}
    models = [
        train_if_missing("plain", {"iega.fraction": 0}),
        *([train_if_missing("iega", {})] if use_iega else []),
    ]
    if dataset in ARTS_FILES:
        run_robustness_if_missing(
            models[:1], train_path, "perturbed-train", aspect_tests | {"robustness.explained": 0}
        )
        augmentation_settings = {
            "data.extra": output_directory / "perturbed-train/perturbed",
            "iega.fraction": 0,
        }
        models.append(train_if_missing("augmented", augmentation_settings))
    summaries = {
        "TextFlint": run_robustness_if_missing(models, test_path, "textflint", aspect_tests)
    }
    if dataset in ARTS_FILES:
        summaries["ARTS"] = run_robustness_if_missing(
            models, data_directory / "robustness/arts" / ARTS_FILES[dataset], "arts", {}
        )
    for variant_source, summary in summaries.items():
        for model in summary["models"]:
            cells = [
                f"{100 * metrics['accuracy']:.1f}, {100 * metrics['macro_f1']:.1f}"
                for metrics in (model, *model["tests"].values())
            ]
            lower, upper = model["ars_interval"]
            ars = f"{100 * model['ars']:.1f} ({100 * lower:.1f} to {100 * upper:.1f})"
            cells = [dataset, variant_source, model["name"], *cells, ars]
            print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=["lap14", "res14", "res15", "res16"])
    parser.add_argument("--cpus", type=int)
    parser.add_argument("--iega", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    print("| data | variants | model | unchanged |", " | ".join(ASPECT_TESTS), "| ARS |")
    with raysuite.session(common_settings := {"cluster.cpus": args.cpus}):
        for dataset in args.sets:
            evaluate_dataset(dataset, args.data, args.out / dataset, common_settings, args.iega)


if __name__ == "__main__":
    main()
