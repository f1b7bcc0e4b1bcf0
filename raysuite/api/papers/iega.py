"""The tables and figures of the IEGA paper, in the format of `summary.json`."""

from typing import Any

from raysuite.api.papers.reproduction import (
    PaperReproduction,
    Row,
    build_score_table,
    compute_mean_test_metric,
)
from raysuite.api.robustness import robustness
from raysuite.config.command_settings import RobustnessSettings, TextFlintSettings
from raysuite.config.loader import flatten_overrides, load_section, split_section
from raysuite.data.readers.discovery import find_split_files
from raysuite.errors import UserError
from raysuite.perturbation.planning import resolve_polarities
from raysuite.perturbation.textflint_environment import TextFlintEnvironment
from raysuite.report.rendering import format_head_name
from raysuite.report.sweep_charts import METRIC_NAMES, group_rows
from raysuite.storage.atomic import read_json

_IEGA_HEADS, _IEGA_BASELINE_HEADS = ["spc", "rgat"], ["aen", "lcf"]
_IEGA_ROBUSTNESS_TESTS = ["AddDiff", "RevNon"]
_CLASSIFICATION_METRIC_TITLES = {"accuracy": "accuracy", "macro_f1": "F1"}


def build_iega_tables(reproduction: PaperReproduction) -> list[Row]:
    """Run the IEGA paper's experiments, and return its Tables 1 to 3 and its line charts.

    The charts show MRR and hit rate against the annotated fraction.
    """
    _validate_iega_inputs(reproduction)
    sweep_section, other_config = split_section(reproduction.config, "sweep")
    base_config = flatten_overrides(other_config)
    fractions = sweep_section["space"]["iega.fraction"]
    seeds = 1 if reproduction.is_small_scale else sweep_section["seeds"]
    if reproduction.is_small_scale:
        reproduction.notes.append(
            "A tiny encoder learns for four epochs, with raysuite's own IEGA loss."
        )

    def sweep_heads(name: str, heads: list[str], iega_fractions: list[float]) -> list[Row]:
        """Sweep the grid of `heads` and `iega_fractions`, and return the finished trials."""
        space = {"model.head": heads, "iega.fraction": iega_fractions}
        return reproduction.run_sweep(name, base_config | {"sweep.space": space}, seeds=seeds)

    iega_trials = sweep_heads("fractions", _IEGA_HEADS, fractions)
    baseline_trials = sweep_heads("baselines", _IEGA_BASELINE_HEADS, [0])
    endpoint_trials = [
        trial for trial in (*baseline_trials, *iega_trials) if trial["iega.fraction"] in (0, 1)
    ]
    faithfulness_titles = {"aopc": "AOPC", "post_hoc_accuracy": "post-hoc"}
    return [
        build_score_table(
            "Table 1: faithfulness",
            group_rows(iega_trials, _format_iega_model_name),
            reproduction.dataset_directories,
            faithfulness_titles,
        ),
        build_score_table(
            "Table 2: classification",
            group_rows(endpoint_trials, _format_iega_model_name),
            reproduction.dataset_directories,
            _CLASSIFICATION_METRIC_TITLES,
        ),
        _build_robustness_table(reproduction, base_config | {"model.head": "spc"}),
        *(
            _build_fraction_chart(iega_trials, dataset, metric, fractions)
            for metric in ("mrr", "hit_rate")
            for dataset in reproduction.dataset_directories
        ),
    ]


def _validate_iega_inputs(reproduction: PaperReproduction) -> None:
    """Raise `UserError` before any training if an input that Table 3 needs is missing."""
    textflint_settings = load_section(
        TextFlintSettings, "textflint", reproduction.sections["textflint"]
    )
    environment = TextFlintEnvironment.from_settings(textflint_settings)
    if missing_component := environment.find_missing_component():
        raise UserError(f"Table 3 needs {missing_component}. Run `raysuite setup` first.")
    robustness_settings = load_section(
        RobustnessSettings, "robustness", reproduction.sections["robustness"]
    )
    for name, directory in reproduction.dataset_directories.items():
        splits = reproduction.splits[name]
        if "data.test" not in find_split_files(directory):
            raise UserError(f"{name} needs a test file of its own, such as test.jsonl.")
        if not all(splits[split].stats.annotated_row_count for split in ("train", "test")):
            raise UserError(f"{name} needs opinion words in its training and its test file.")
        if not resolve_polarities(list(splits["train"].stats.label_counts), robustness_settings):
            raise UserError(f"For {name}, name robustness.positive and robustness.negative.")


def _format_iega_model_name(trial: Row) -> str:
    """Return a trial's display name: its head, and its `iega.fraction` unless that is 0."""
    fraction = trial["iega.fraction"]
    return format_head_name(trial["head"]) + (f" ({fraction:.0%})" if fraction else "")


def _build_fraction_chart(
    trials: list[Row], dataset: str, metric: str, fractions: list[float]
) -> Row:
    """Return a line chart of the mean test `metric` against `iega.fraction`, a line per head."""

    def compute_curve(head_trials: list[Row]) -> list[tuple[float, float]]:
        """Return the (fraction, mean test metric) pairs of the fractions that have a result."""
        means = (
            (
                fraction,
                compute_mean_test_metric(
                    head_trials, metric, dataset=dataset, **{"iega.fraction": fraction}
                ),
            )
            for fraction in fractions
        )
        return [(fraction, mean) for fraction, mean in means if mean is not None]

    trials_by_head = group_rows(trials, lambda trial: format_head_name(trial["head"]))
    title = f"{METRIC_NAMES[metric]} on {dataset}"
    return {
        "title": title,
        "lines": {head: compute_curve(head_trials) for head, head_trials in trials_by_head.items()},
    }


def _build_robustness_table(reproduction: PaperReproduction, base_config: dict[str, Any]) -> Row:
    """Return IEGA Table 3: robustness of BERT-SPC trained with and without IEGA.

    A sweep keeps only its best model, so both models are trained again here.
    """
    reproduction.notes.append("Table 3 has one seed: of several, the best on dev.")
    best_runs_by_model = {
        _format_iega_model_name(
            {"head": "spc", "iega.fraction": fraction}
        ): reproduction.train_best_models(
            f"spc-{fraction}", base_config | {"iega.fraction": fraction}
        )
        for fraction in (0, 1)
    }
    settings = reproduction.get_inference_settings()
    settings |= {
        "robustness": reproduction.sections["robustness"] | {"tests": _IEGA_ROBUSTNESS_TESTS}
    }
    settings |= {"textflint": reproduction.sections["textflint"]}
    rows = []
    for dataset, directory in reproduction.dataset_directories.items():
        arguments = (
            [best_runs[dataset] for best_runs in best_runs_by_model.values()],
            find_split_files(directory)["data.test"],
            settings,
        )
        output_directory = reproduction.run_if_missing(
            f"robustness-{dataset.replace('/', '-')}", robustness, *arguments
        )
        all_model_metrics = read_json(output_directory / "summary.json")["models"]
        for model, model_metrics in zip(best_runs_by_model, all_model_metrics, strict=True):
            scores = [
                model_metrics["tests"][test][metric]
                for test in _IEGA_ROBUSTNESS_TESTS
                for metric in _CLASSIFICATION_METRIC_TITLES
            ]
            rows.append([dataset, model, *scores])
    score_columns = [
        f"{test} {metric}"
        for test in _IEGA_ROBUSTNESS_TESTS
        for metric in _CLASSIFICATION_METRIC_TITLES.values()
    ]
    return {
        "title": "Table 3: robustness",
        "columns": ["Dataset", "Model", *score_columns],
        "rows": rows,
    }
