"""Assemble the HTML pages of audits, explanations, robustness runs, papers and sweeps."""

from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raysuite.config import report_limits as limits
from raysuite.config.schema import ATTENTION_METHODS
from raysuite.report.charts import Axis, Chart, build_chart
from raysuite.report.findings import (
    METHOD_NAMES,
    Rows,
    get_slice_name,
    list_findings,
    rank_labels_by_f1,
)
from raysuite.report.heat_maps import pack_gallery, select_examples_within_budget
from raysuite.report.rendering import format_head_name, render_template
from raysuite.report.sweep_charts import (
    ANNOTATED_FRACTION_AXIS,
    METRIC_NAMES,
    SweepPoints,
    build_fraction_charts,
    build_heat_maps,
    build_paper_tables,
    build_pareto_charts,
    build_range_charts,
    format_value,
    group_rows,
)
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import Location, get_base_name
from raysuite.storage.tables import read_parquet_table

_MAX_COMPARED_WORDS = 15
_MAX_SLICES = 1000
_MAX_MATRIX_LABELS = 12

_MAX_MODELS_WITH_EXAMPLES = 4  # limits the size of the robustness page

# These limits keep the size of a sweep's page independent of its trial count.
_MAX_SWEEP_CHART_GROUPS = 12
_MAX_SWEEP_TABLE_ROWS = 100


def render_audit_page(
    audit_directory: Location, title: str, training: dict[str, Any] | None = None
) -> str:
    """Return the HTML report of the audit in `audit_directory`.

    `training` is the training record of a run. It adds the training curves, and makes the test
    split the headline corpus in place of the first corpus.
    """
    summary = read_json(audit_directory / "summary.json")
    corpora = summary["corpora"]
    first_corpus = next(iter(corpora))
    assessment, predicted_counts = summary.get("assessment"), corpora[first_corpus]["predicted"]
    is_explainable = limits.is_explainable(assessment)
    labels = limits.select_explained_labels(predicted_counts, assessment) if is_explainable else []
    is_explained_label = pc.field("label").isin(pa.array(labels, pa.string()))

    def read_top_rows(table_name: str, max_rank: int, condition: pc.Expression) -> Rows:
        """Read the rows of an audit table that satisfy `condition`, up to `max_rank`."""
        filters = condition & (pc.field("rank") <= max_rank)
        return read_parquet_table(audit_directory / f"{table_name}.parquet", filters).to_pylist()

    is_displayed = is_explained_label & (pc.field("corpus") == first_corpus)
    keywords = read_top_rows("keywords", limits.MAX_KEYWORDS, is_displayed)
    compared_words = [row["word"] for row in keywords if row["rank"] <= _MAX_COMPARED_WORDS]
    is_compared = pc.field("word").isin(pa.array(compared_words, pa.string()))
    # This lookup by word reads the whole table, which only a comparison of corpora needs.
    compared_keywords = read_parquet_table(
        audit_directory / "keywords.parquet",
        is_explained_label & is_compared & pc.scalar(bool(summary["comparisons"])),
    )
    documents = read_json(audit_directory / "documents.json")
    examples = read_json(audit_directory / "examples.json")["examples"]
    headline_corpus = "test" if training else first_corpus
    in_headline = pc.field("corpus") == headline_corpus
    is_requested = pc.field("word").isin(pa.array(summary["shortcuts"]["asked"], pa.string()))
    is_top_ranked = is_explained_label & (pc.field("rank") <= limits.MAX_SHORTCUTS)
    shortcuts = read_parquet_table(
        audit_directory / "shortcuts.parquet", is_top_ranked | is_requested
    ).to_pylist()
    slices = read_parquet_table(audit_directory / "slices.parquet", in_headline).to_pylist()
    slices = [row for row in slices if is_explainable or row["by"] != "concept"]
    masks = read_parquet_table(audit_directory / "concept_masks.parquet", in_headline).to_pylist()
    queue = read_top_rows("review", limits.MAX_REVIEW_ROWS, pc.scalar(True))
    return _render_with_method(
        "report.html",
        title=title,
        summary=summary,
        method=summary["settings"]["method"],
        head=format_head_name(summary["model"]["head"] or ""),
        row_noun=f"{summary['task']}s",
        corpora=corpora,
        first_corpus=first_corpus,
        sources=list(dict.fromkeys(get_base_name(corpus["source"]) for corpus in corpora.values())),
        headline_corpus=headline_corpus,
        labels=labels,
        assessment=assessment,
        is_explainable=is_explainable,
        label_ranking=rank_labels_by_f1(corpora[headline_corpus]),
        confusions=limits.find_largest_confusions(corpora[headline_corpus]),
        confusion_examples=documents.get("confusions", []),
        has_matrix=len(summary["labels"]) <= _MAX_MATRIX_LABELS,
        keywords=keywords,
        max_distinctive_words=limits.MAX_DISTINCTIVE_WORDS,
        max_compared_words=_MAX_COMPARED_WORDS,
        scaled_scores={
            (row["corpus"], row["label"], row["word"]): row["scaled_score"]
            for row in compared_keywords.to_pylist()
        },
        concepts=read_top_rows("concepts", limits.MAX_CONCEPT_WORDS, is_displayed),
        shortcuts=shortcuts,
        findings=list_findings(summary, headline_corpus, shortcuts, slices, masks),
        slices=slices[:_MAX_SLICES],
        get_slice_name=get_slice_name,
        masks=masks,
        queue=queue,
        gallery=pack_gallery(documents["documents"]),
        examples=select_examples_within_budget(
            example for example in examples if not training or example["corpus"] == headline_corpus
        ),
        training=training,
        charts=_build_training_charts(training) if training else {},
    )


def render_explanation_page(explanation: dict[str, Any]) -> str:
    """Return the HTML page with the prediction and heat map of one explained document."""
    return _render_with_method(
        "explanation.html", title="One document", document=explanation, method=explanation["method"]
    )


def _build_training_charts(training: dict[str, Any]) -> dict[str, Chart]:
    """Return the loss, dev score and auxiliary loss curves of a training record, by title."""

    def get_points(history_key: str, metric: str) -> list[tuple[float, float]]:
        """Return the (step, value) pairs of `metric` in `training[history_key]`."""
        return [
            (entry["step"], entry[metric]) for entry in training[history_key] if metric in entry
        ]

    series = {
        "Classification loss": {
            "train": get_points("losses", "loss"),
            "dev": get_points("evaluations", "loss"),
        },
        "Dev scores": {
            "accuracy": get_points("evaluations", "accuracy"),
            "macro-F1": get_points("evaluations", "macro_f1"),
        },
    }
    if any(entry["diversity"] for entry in training["losses"]):
        series["Diversity penalty"] = {"train": get_points("losses", "diversity")}
    if opinion_fractions := get_points("losses", "opinion_share"):
        is_penalty = training["repair"] and training["repair"]["method"] == "penalty"
        series[f"Saliency on the {'listed' if is_penalty else 'opinion'} words"] = {
            "train": opinion_fractions
        }
    return {
        title: build_chart(
            Axis.from_step_count(training["steps"]), lines, marker_x=training["best_step"]
        )
        for title, lines in series.items()
    }


def _render_with_method(template: str, method: str, **context: Any) -> str:
    """Render `template` with the attribution `method` and the display name of its weights."""
    weight_name = METHOD_NAMES[method] if method in ATTENTION_METHODS else "saliency"
    return render_template(template, method=method, weight_name=weight_name, **context)


def render_robustness_page(output_directory: Location, title: str) -> str:
    """Return the HTML report of the robustness run in `output_directory`."""
    summary = read_json(output_directory / "summary.json")
    failures = read_json(output_directory / "examples.json")
    return render_template(
        "robustness.html",
        title=title,
        # Summaries of earlier releases lack these keys, and the recall of each label.
        summary={"thresholds": [], "not_judged": []} | summary,
        find_largest_recall_drop=_find_largest_recall_drop,
        source=get_base_name(summary["source"]),
        failures=dict(list(failures["failures"].items())[:_MAX_MODELS_WITH_EXAMPLES]),
    )


def _find_largest_recall_drop(test_result: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `label` whose recall fell most in `test_result`, with its metrics, if any fell."""
    drops = {
        label: metrics["recall_before"] - metrics["recall"]
        for label, metrics in test_result.get("labels", {}).items()
        if metrics["rows"]
        and metrics["rows_before"]
        and metrics["recall"] < metrics["recall_before"]
    }
    if not drops:
        return None
    label = max(drops, key=drops.__getitem__)
    return {"label": label} | test_result["labels"][label]


def render_paper_page(summary: dict[str, Any]) -> str:
    """Return the HTML page with the tables and figures of a paper reproduction's `summary`."""
    charts = {
        exhibit["title"]: build_chart(
            ANNOTATED_FRACTION_AXIS, exhibit["lines"], build_y_axis=Axis.from_fractions
        )
        for exhibit in summary["exhibits"]
        if any(exhibit.get("lines", {}).values())
    }
    title = (
        f"The {summary['paper'].upper()} paper" + ", reproduced at small scale" * summary["twin"]
    )
    return render_template("paper.html", title=title, charts=charts, **summary)


def render_sweep_page(sweep_directory: Location, title: str) -> str:
    """Return the HTML report of the sweep in `sweep_directory`."""
    sweep = SweepPoints.read(sweep_directory)
    trials = read_parquet_table(sweep_directory / "trials.parquet")
    failed_trials = trials.filter(pc.field("status") == "failed")
    chart_sections: dict[str, dict[str, Any]] = {
        "heat_maps": build_heat_maps(sweep),
        "fractions": build_fraction_charts(sweep),
        "ranges": build_range_charts(sweep),
        "fronts": {
            heading: charts for heading, charts in build_pareto_charts(sweep).items() if charts
        },
    }
    return render_template(
        "sweep.html",
        title=title,
        sweep=sweep,
        summary=sweep.summary,
        splits=[
            _read_splits(sweep_directory / choice["folder"]) for choice in sweep.summary["choices"]
        ],
        metric_names=METRIC_NAMES,
        metrics=sweep.list_available_metrics(),
        format_value=format_value,
        max_rows=_MAX_SWEEP_TABLE_ROWS,
        chart_sections={
            name: dict(islice(chart_groups.items(), _MAX_SWEEP_CHART_GROUPS))
            for name, chart_groups in chart_sections.items()
        },
        omitted_counts={
            name: max(len(chart_groups) - _MAX_SWEEP_CHART_GROUPS, 0)
            for name, chart_groups in chart_sections.items()
        },
        tables=build_paper_tables(sweep),
        points_by_dataset=group_rows(
            sorted(sweep.points, key=lambda point: point["rank"]), lambda point: point["dataset"]
        ),
        methods=pc.unique(trials["method"].drop_null()).to_pylist(),
        failed_trials=failed_trials.slice(0, _MAX_SWEEP_TABLE_ROWS).to_pylist(),
    )


def _read_splits(run_directory: Location) -> dict[str, tuple[str, int]]:
    """Return the file name and row count of each split of a selected trial."""
    splits = read_json(run_directory / "metrics.json")["splits"]
    return {name: (get_base_name(split["source"]), split["rows"]) for name, split in splits.items()}
