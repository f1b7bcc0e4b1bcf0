"""Build the heat maps, charts and paper-style tables of a sweep's report from its dev scores.

A point is one hyperparameter configuration: a row of points.parquet. The public chart builders
return charts keyed by section heading and then by chart title.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from raysuite.report.charts import Axis, Chart, ChartPoint, ScatterPoint, build_chart
from raysuite.report.findings import Row
from raysuite.report.rendering import format_head_name
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import Location
from raysuite.storage.tables import read_parquet_table

METRIC_NAMES = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "consistency": "consistency",
    "concept_overlap": "concept overlap",
    "concept_balance": "concept balance",
    "coherence": "coherence",
    "mrr": "MRR",
    "hit_rate": "hit rate at 5",
    "aopc": "AOPC at 5",
    "post_hoc_accuracy": "post-hoc accuracy at 5",
    "flip_rate": "flip rate at 5",
}

_HEAD_KEY = "model.head"
_ENCODER_KEY = "model.encoder"
_CONCEPTS_KEY = "model.concepts"
_DROPOUT_KEY = "model.concept_dropout"
_FRACTION_KEY = "iega.fraction"
_AAN_KEYS = (_CONCEPTS_KEY, _DROPOUT_KEY)

ANNOTATED_FRACTION_AXIS = Axis(
    "annotated rows used", 0, 1, {index / 5: f"{index / 5:.0%}" for index in range(6)}
)
_MAX_LINES_PER_CHART = 6  # the number of line colours in style.css
_MAX_SCATTER_POINTS = 500
_build_percent_chart = partial(build_chart, build_y_axis=Axis.from_fractions)


@dataclass(frozen=True)
class SweepPoints:
    """A sweep's summary and its finished hyperparameter configurations."""

    summary: dict[str, Any]
    points: list[Row]  # the configurations with a finished trial, in execution order

    @classmethod
    def read(cls, sweep_directory: Location) -> "SweepPoints":
        """Load summary.json, and the rows of points.parquet that have a finished trial."""
        table = read_parquet_table(sweep_directory / "points.parquet").sort_by("point")
        finished_points = [row for row in table.to_pylist() if row["seeds"]]
        return cls(read_json(sweep_directory / "summary.json"), finished_points)

    @property
    def swept_keys(self) -> list[str]:
        """The names of the settings in the search space."""
        return list(self.summary["space"])

    @property
    def has_lists_only(self) -> bool:
        """Whether every swept setting is a list of values, and none is a distribution."""
        return all(isinstance(values, list) for values in self.summary["space"].values())

    def list_available_metrics(self, *requested_metrics: str | None) -> list[str]:
        """Return the `requested_metrics`, by default all, that some configuration has.

        The order is preserved, and None and repeated names are dropped.
        """
        names = (
            dict.fromkeys(filter(None, requested_metrics)) if requested_metrics else METRIC_NAMES
        )
        return [name for name in names if any(row[name] is not None for row in self.points)]

    def get_setting(self, row: Row, key: str) -> Any:
        """Return the value of the setting `key` in configuration `row`, whether swept or fixed."""
        return row[key] if key in self.swept_keys else self.summary["fixed"][key]

    def describe_point(self, row: Row, excluded_keys: Collection[str] = ()) -> str:
        """Format a configuration's swept settings as key=value pairs, without `excluded_keys`.

        Null settings are omitted, because they are unset or do not apply to the configuration.
        """
        keys = (key for key in self.swept_keys if key not in excluded_keys and row[key] is not None)
        return ", ".join(f"{key}={format_value(row[key])}" for key in keys)


def format_value(value: Any) -> str:
    """Format a setting's value: floats with four significant digits, and None as a dash."""
    return f"{value:.4g}" if isinstance(value, float) else "–" if value is None else str(value)


def group_rows[Key: Hashable](
    rows: Iterable[Row], key: Callable[[Row], Key]
) -> dict[Key, list[Row]]:
    """Group `rows` by the result of `key`, preserving their order."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def join_nonempty(*parts: str | None) -> str:
    """Join `parts` with commas, skipping None and empty strings."""
    return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class HeatMap:
    """A grid of one metric, with a row per concept count and a column per dropout rate."""

    metric: str
    columns: list[float]
    rows: dict[int, list[tuple[Row, float] | None]]  # (configuration, shade from 0 to 1)


def build_heat_maps(sweep: SweepPoints) -> dict[str, dict[str, HeatMap]]:
    """Return heat maps of each metric by concept count and dropout, if either was swept."""
    if not sweep.has_lists_only or not set(_AAN_KEYS) & set(sweep.swept_keys):
        return {}
    heat_map_keys = (_HEAD_KEY, *_AAN_KEYS)
    aan_points = [row for row in sweep.points if row["head"] == "aan"]
    selection_metrics = sweep.summary["objective"], sweep.summary["constraint"]
    explanation_metrics = "consistency", "coherence", "concept_overlap", "concept_balance"
    metrics = sweep.list_available_metrics(*selection_metrics, "accuracy", *explanation_metrics)
    return {
        heading: {METRIC_NAMES[metric]: _build_heat_map(sweep, rows, metric) for metric in metrics}
        for heading, rows in group_rows(
            aan_points,
            lambda row: join_nonempty(row["dataset"], sweep.describe_point(row, heat_map_keys)),
        ).items()
    }


def build_fraction_charts(sweep: SweepPoints) -> dict[str, dict[str, Chart]]:
    """Return line charts of each metric against `iega.fraction`, if it was swept."""
    if not sweep.has_lists_only or _FRACTION_KEY not in sweep.swept_keys:
        return {}
    rows = sorted(
        (row for row in sweep.points if row[_FRACTION_KEY] is not None),
        key=lambda row: row[_FRACTION_KEY],
    )
    plotted_metrics = "mrr", "hit_rate", "aopc", "post_hoc_accuracy", "accuracy", "macro_f1"
    chart_groups = {}
    for dataset, dataset_rows in group_rows(rows, lambda row: row["dataset"] or "").items():
        lines = list(group_fraction_lines(sweep, dataset_rows).items())
        for start in range(0, len(lines), _MAX_LINES_PER_CHART):
            heading = join_nonempty(dataset, f"from line {start + 1}" if start else None)
            chart_lines = dict(lines[start : start + _MAX_LINES_PER_CHART])
            chart_groups[heading] = {
                METRIC_NAMES[metric]: _build_band_chart(
                    ANNOTATED_FRACTION_AXIS, chart_lines, metric
                )
                for metric in sweep.list_available_metrics(
                    sweep.summary["objective"], *plotted_metrics
                )
                if any(row[metric] is not None for line in chart_lines.values() for row in line)
            }
    return chart_groups


def group_fraction_lines(sweep: SweepPoints, rows: list[Row]) -> dict[str, list[Row]]:
    """Group configurations that differ only in `iega.fraction` into named chart lines.

    `rows` must be sorted by fraction. A configuration with fraction 0 is the first point of every
    line that differs from it only in IEGA settings.
    """
    iega_keys = [key for key in sweep.swept_keys if key.startswith("iega.")]
    baseline_points = {
        sweep.describe_point(row, iega_keys): row for row in rows if row[_FRACTION_KEY] == 0
    }
    lines = group_rows(
        (row for row in rows if row[_FRACTION_KEY] != 0),
        lambda row: sweep.describe_point(row, [_FRACTION_KEY]),
    )
    baseline_names = {
        name: sweep.describe_point(line[0], iega_keys) for name, line in lines.items()
    }
    baseline_only_lines = {
        name: [row] for name, row in baseline_points.items() if name not in baseline_names.values()
    }
    return baseline_only_lines | {
        name: [baseline_points[baseline_name], *lines[name]]
        if baseline_name in baseline_points
        else lines[name]
        for name, baseline_name in baseline_names.items()
    }


def build_pareto_charts(sweep: SweepPoints) -> dict[str, dict[str, Chart]]:
    """Return each dataset's scatter charts of explanation metrics against accuracy."""
    plotted_metrics = "consistency", "coherence", "concept_overlap", "mrr", "aopc"
    metrics = sweep.list_available_metrics(
        sweep.summary["objective"], sweep.summary["constraint"], *plotted_metrics
    )
    return {
        dataset: {
            METRIC_NAMES[metric]: _build_pareto_chart(sweep, scored_rows, metric)
            for metric in metrics
            if metric not in ("accuracy", "macro_f1")
            and (scored_rows := [row for row in rows if row[metric] is not None])
        }
        for dataset, rows in group_rows(sweep.points, lambda row: row["dataset"] or "").items()
    }


def build_range_charts(sweep: SweepPoints) -> dict[str, dict[str, Chart]]:
    """Return scatter charts of the objective against each setting drawn from a distribution."""
    metric = sweep.summary["objective"]
    chart_groups: dict[str, dict[str, Chart]] = {}
    for dataset, rows in group_rows(sweep.points, lambda row: row["dataset"] or "").items():
        for key, domain in sweep.summary["space"].items():
            scored_rows = [row for row in rows if None not in (row[key], row[metric])]
            if isinstance(domain, dict) and scored_rows:
                ((distribution, bounds),) = domain.items()
                is_log = distribution == "loguniform"
                axis = (
                    Axis.from_log_range(key, *bounds)
                    if is_log
                    else Axis.from_values(key, bounds, min_range=0)
                )
                dots = _build_scatter_points(sweep, scored_rows, key, metric)
                chart_groups.setdefault(dataset, {})[key] = _build_percent_chart(
                    axis, {}, dots=dots
                )
    return chart_groups


def _build_heat_map(sweep: SweepPoints, rows: list[Row], metric: str) -> HeatMap:
    """Arrange `rows` by concept count and dropout, shaded from the worst `metric` to the best."""
    coordinates = [
        (sweep.get_setting(row, _CONCEPTS_KEY), sweep.get_setting(row, _DROPOUT_KEY))
        for row in rows
    ]
    concept_counts, dropouts = (
        sorted(set(axis_values)) for axis_values in zip(*coordinates, strict=True)
    )
    sign = _get_metric_sign(sweep, metric)
    signed_scores = {
        coordinate: (row, sign * row[metric])
        for coordinate, row in zip(coordinates, rows, strict=True)
        if row[metric] is not None
    }
    worst, best = (
        extremum((score for _, score in signed_scores.values()), default=0)
        for extremum in (min, max)
    )
    cells = {
        coordinate: (row, (score - worst) / max(best - worst, 0.01))
        for coordinate, (row, score) in signed_scores.items()
    }
    return HeatMap(
        metric,
        dropouts,
        {
            concept_count: [cells.get((concept_count, dropout)) for dropout in dropouts]
            for concept_count in concept_counts
        },
    )


def _build_band_chart(x_axis: Axis, lines: dict[str, list[Row]], metric: str) -> Chart:
    """Plot the mean of `metric` against `iega.fraction`, with a min-to-max band over seeds."""

    def get_points(rows: list[Row], column: str) -> list[ChartPoint]:
        """Return the (fraction, value) pairs of the rows whose `column` is not null."""
        return [(row[_FRACTION_KEY], row[column]) for row in rows if row[column] is not None]

    bands = {
        name or "mean": get_points(rows, f"{metric}_min") + get_points(rows[::-1], f"{metric}_max")
        for name, rows in lines.items()
    }
    return _build_percent_chart(
        x_axis, {name or "mean": get_points(rows, metric) for name, rows in lines.items()}, bands
    )


def _build_pareto_chart(sweep: SweepPoints, rows: list[Row], metric: str) -> Chart:
    """Plot `metric` against accuracy for `rows`, with a line through the Pareto front."""
    sign, pareto_front = _get_metric_sign(sweep, metric), list[ChartPoint]()
    for row in sorted(rows, key=lambda row: (-row["accuracy"], -sign * row[metric])):
        if not pareto_front or sign * row[metric] > sign * pareto_front[-1][1]:
            pareto_front.append((row["accuracy"], row[metric]))
    x_axis = Axis.from_fractions("accuracy", [row["accuracy"] for row in rows])
    return _build_percent_chart(
        x_axis,
        {"Pareto front": pareto_front},
        dots=_build_scatter_points(sweep, rows, "accuracy", metric),
    )


def _build_scatter_points(
    sweep: SweepPoints, rows: list[Row], x_column: str, y_column: str
) -> list[ScatterPoint]:
    """Return dots for the top-ranked configurations, the best last so that it is drawn on top."""
    top_rows = sorted(rows, key=lambda row: row["rank"])[:_MAX_SCATTER_POINTS]
    return [
        ScatterPoint(row[x_column], row[y_column], sweep.describe_point(row), row["chosen"])
        for row in reversed(top_rows)
    ]


def _get_metric_sign(sweep: SweepPoints, metric: str) -> int:
    """Return -1 if lower values of `metric` are better, and otherwise 1."""
    return -1 if metric in sweep.summary["lower_is_better"] else 1


class PaperTableCell(NamedTuple):
    """A table cell that shows `metric` of the configuration `point`."""

    point: Row
    metric: str
    gain: float | None = None  # over the same model without IEGA


@dataclass(frozen=True)
class PaperTable:
    """A results table whose `rows` map each title to its cells, keyed by (group, column)."""

    groups: list[str]  # dataset names; `columns` repeats under each group
    columns: list[str]
    rows: dict[str, dict[tuple[str, str], PaperTableCell]]


def build_paper_tables(sweep: SweepPoints) -> dict[str, PaperTable]:
    """Return tables in the layouts of the AAN and IEGA papers that fit the sweep, by title."""
    tables: dict[str, PaperTable] = {}
    if not sweep.has_lists_only:
        return tables
    if set(_AAN_KEYS) & set(sweep.swept_keys):
        for metric in sweep.list_available_metrics("accuracy", sweep.summary["objective"]):
            tables[f"Concepts and dropout: {METRIC_NAMES[metric]}"] = _build_encoder_table(
                sweep, metric
            )
    if _FRACTION_KEY in sweep.swept_keys:
        for title, table_metrics in {
            "faithfulness": ("aopc", "post_hoc_accuracy"),
            "finding the opinion words": ("mrr", "hit_rate"),
            "classification": ("accuracy", "macro_f1"),
        }.items():
            if metrics := sweep.list_available_metrics(*table_metrics):
                tables[f"Annotated fraction: {title}"] = _build_fraction_table(sweep, metrics)
    return tables


def _build_encoder_table(sweep: SweepPoints, metric: str) -> PaperTable:
    """Tabulate `metric` as in the AAN paper: a row per head, a column per dataset and encoder."""

    def format_row_title(row: Row) -> str:
        """Name a configuration by its head, concept count, dropout and other settings."""
        model_name = format_head_name(row["head"])
        if row["head"] == "aan":
            model_name += " + C({}) + Drop({})".format(
                *(format_value(sweep.get_setting(row, key)) for key in _AAN_KEYS)
            )
        return join_nonempty(
            model_name, sweep.describe_point(row, (_HEAD_KEY, _ENCODER_KEY, *_AAN_KEYS))
        )

    def get_column_key(row: Row) -> tuple[str, str]:
        """Return the (dataset, encoder) pair that identifies a configuration's column."""
        return row["dataset"] or "", row["encoder"]

    sorted_points = sorted(sweep.points, key=lambda row: row["head"] == "aan")
    rows = {
        row_title: {get_column_key(row): PaperTableCell(row, metric) for row in points}
        for row_title, points in group_rows(sorted_points, format_row_title).items()
    }
    column_keys = zip(*map(get_column_key, sweep.points), strict=True)
    datasets, encoders = (list(dict.fromkeys(values)) for values in column_keys)
    return PaperTable(datasets, encoders, rows)


def _build_fraction_table(sweep: SweepPoints, metrics: list[str]) -> PaperTable:
    """Tabulate `metrics` by model and annotated fraction, with the gains over fraction 0."""
    fraction_points = [row for row in sweep.points if row[_FRACTION_KEY] is not None]
    datasets = group_rows(
        sorted(fraction_points, key=lambda row: row[_FRACTION_KEY]),
        lambda row: row["dataset"] or "",
    )
    rows: dict[str, dict[tuple[str, str], PaperTableCell]] = {}
    for dataset, points in datasets.items():
        for line in group_fraction_lines(sweep, points).values():
            baseline_point = line[0] if line[0][_FRACTION_KEY] == 0 else None
            for row in line:
                model_name = format_head_name(row["head"])
                if fraction := row[_FRACTION_KEY]:
                    model_name += f" ({format_value(100.0 * fraction)}%)"
                other_settings = sweep.describe_point(row, (_HEAD_KEY, _FRACTION_KEY))
                cells = rows.setdefault(join_nonempty(model_name, other_settings), {})
                for metric in metrics:
                    gain = None
                    if baseline_point and row is not baseline_point:
                        score, baseline_score = row[metric], baseline_point[metric]
                        gain = None if None in (score, baseline_score) else score - baseline_score
                    cells[dataset, METRIC_NAMES[metric]] = PaperTableCell(row, metric, gain)
    return PaperTable(list(datasets), [METRIC_NAMES[metric] for metric in metrics], rows)
