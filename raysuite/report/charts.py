"""Compute the pixel coordinates of charts, which the templates draw as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

CHART_WIDTH, CHART_HEIGHT = 340, 190
_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 44, 14, 10, 34
_PLOT_WIDTH = CHART_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN
_PLOT_HEIGHT = CHART_HEIGHT - _TOP_MARGIN - _BOTTOM_MARGIN
_MIN_AXIS_RANGE = 0.01  # keeps noise in nearly constant scores from filling a chart

ChartPoint = tuple[float, float]


class ScatterPoint(NamedTuple):
    """A dot with the tooltip `title`, which is drawn as a ring if `is_marked`."""

    x: float
    y: float
    title: str
    is_marked: bool


@dataclass(frozen=True)
class Axis:
    """A chart axis from `low` to `high`. `ticks` maps values to their labels."""

    name: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    @classmethod
    def from_values(
        cls, name: str, values: Sequence[float], min_range: float = _MIN_AXIS_RANGE
    ) -> "Axis":
        """Build a linear axis with round ticks that covers `values` and at least `min_range`."""
        ticks = _compute_tick_values(min(values), max(values), min_range)
        return cls(name, ticks[0], ticks[-1], {tick: f"{tick:.4g}" for tick in ticks})

    @classmethod
    def from_fractions(cls, name: str, values: Sequence[float]) -> "Axis":
        """Build a linear axis that covers `values` and labels its ticks in percent."""
        axis = cls.from_values(name, values)
        return replace(axis, ticks={tick: f"{100 * tick:.4g}" for tick in axis.ticks})

    @classmethod
    def from_step_count(cls, step_count: int) -> "Axis":
        """Build an axis of training steps from 0 to `step_count`, with integer ticks."""
        steps = [
            step
            for step in _compute_tick_values(0, step_count, 1)
            if step <= step_count and step % 1 == 0
        ]
        return cls("step", 0, step_count, {step: f"{step:,.0f}" for step in steps})

    @classmethod
    def from_log_range(cls, name: str, low: float, high: float) -> "Axis":
        """Build a logarithmic axis with ticks at both ends and at their geometric mean."""
        ticks = (low, math.sqrt(low * high), high)
        return cls(name, low, high, {tick: f"{tick:.3g}" for tick in ticks}, is_log=True)

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` on the axis, from 0 at `low` to 1 at `high`."""
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Chart:
    """The lines, bands, dots and ticks of a chart, in SVG pixel coordinates."""

    lines: dict[str, list[ChartPoint]]
    bands: dict[str, list[ChartPoint]]  # polygon outlines, keyed by the name of their line
    dots: list[ScatterPoint]
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marker: float | None  # the x coordinate of a dashed vertical line
    width: int = CHART_WIDTH
    height: int = CHART_HEIGHT
    left: int = _LEFT_MARGIN
    right: int = CHART_WIDTH - _RIGHT_MARGIN
    top: int = _TOP_MARGIN
    bottom: int = CHART_HEIGHT - _BOTTOM_MARGIN


def build_chart(
    x_axis: Axis,
    lines: Mapping[str, Sequence[ChartPoint]],
    bands: Mapping[str, Sequence[ChartPoint]] | None = None,
    dots: Sequence[ScatterPoint] = (),
    marker_x: float | None = None,
    build_y_axis: Callable[[str, list[float]], Axis] = Axis.from_values,
) -> Chart:
    """Convert lines, bands and dots from data coordinates to a chart in pixel coordinates.

    `build_y_axis` receives all y values. `marker_x` positions a dashed vertical line.
    """
    outlines = [*lines.values(), *(bands or {}).values()]
    y_axis = build_y_axis(
        "", [y_value for outline in outlines for _, y_value in outline] + [dot.y for dot in dots]
    )

    def to_pixel_x(value: float) -> float:
        """Convert a data value to a horizontal pixel coordinate."""
        return round(_LEFT_MARGIN + _PLOT_WIDTH * x_axis.normalize_value(value), 1)

    def to_pixel_y(value: float) -> float:
        """Convert a data value to a vertical pixel coordinate, which grows downwards."""
        offset = _PLOT_HEIGHT * y_axis.normalize_value(value)
        return round(CHART_HEIGHT - _BOTTOM_MARGIN - offset, 1)

    def to_pixels(series: Mapping[str, Sequence[ChartPoint]]) -> dict[str, list[ChartPoint]]:
        """Convert the points of each named series to pixel coordinates."""
        return {
            name: [(to_pixel_x(x), to_pixel_y(y)) for x, y in points]
            for name, points in series.items()
        }

    return Chart(
        lines=to_pixels(lines),
        bands=to_pixels(bands or {}),
        dots=[dot._replace(x=to_pixel_x(dot.x), y=to_pixel_y(dot.y)) for dot in dots],
        x_name=x_axis.name,
        x_ticks=[(to_pixel_x(value), text) for value, text in x_axis.ticks.items()],
        y_ticks=[(to_pixel_y(value), text) for value, text in y_axis.ticks.items()],
        marker=None if marker_x is None else to_pixel_x(marker_x),
    )


def _compute_tick_values(low: float, high: float, min_range: float) -> list[float]:
    """Return evenly spaced round values that cover `low` to `high` and at least `min_range`."""
    if high - low < min_range:
        low = max(high - min_range, 0 if low >= 0 else -math.inf)
        high = low + min_range
    magnitude = 10 ** math.floor(math.log10((high - low) / 5))
    tick_spacing = next(
        magnitude * multiplier
        for multiplier in (1, 2, 5, 10)
        if (high - low) / (magnitude * multiplier) <= 5.001
    )
    first_index = math.floor(low / tick_spacing + 1e-9)
    last_index = math.ceil(high / tick_spacing - 1e-9)
    return [index * tick_spacing for index in range(first_index, last_index + 1)]
