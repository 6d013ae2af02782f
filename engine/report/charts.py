"""Chart geometry for the templates, in percent of the plot area from its top-left corner."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from engine.report.uploads import UploadRow

_MIN_SCORE_SPAN = 0.004  # keeps the y axis of a constant history from magnifying rounding error
_MAX_LABELLED_UPLOADS = 8


class AxisTick(NamedTuple):
    position: float
    label: str


class HistoryPoint(NamedTuple):
    x: float
    y: float  # 100 for an upload without this score
    value: float | None
    row: UploadRow

    @property
    def marker(self) -> str:
        return "unrecorded" if self.value is None and self.row.state != "rejected" else self.row.state


class HistoryChart(NamedTuple):
    x_ticks: list[AxisTick]
    y_ticks: list[AxisTick]
    points: list[HistoryPoint]
    best_polyline: str  # SVG points of the running maximum, as a step line


def build_history_chart(
    rows: Sequence[UploadRow], score_key: str, interval_count: int
) -> HistoryChart | None:
    """Lay out the score `score_key` of all uploads, or return None if no upload has that score."""
    values = [value for row in rows if (value := row.scores[score_key]) is not None]
    if not values:
        return None
    margin = max(0.08 * (max(values) - min(values)), _MIN_SCORE_SPAN / 2)
    levels = _compute_tick_values(max(min(values) - margin, 0), min(max(values) + margin, 1), interval_count)
    decimals = next(n for n in range(1, 9) if all(abs(round(level, n) - level) < 1e-9 for level in levels))

    def to_x(number: float) -> float:
        return round(100 * (number - 0.5) / len(rows), 2)

    def to_y(value: float | None) -> float:
        return 100.0 if value is None else round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    points = [
        HistoryPoint(to_x(row.number), to_y(row.scores[score_key]), row.scores[score_key], row)
        for row in rows
    ]
    valid_points = [point for point in points if point.value is not None and point.row.state == "scored"]
    running_best_y = accumulate((point.y for point in valid_points), min)
    step_ends = [point.x for point in valid_points[1:]] + [100.0]
    numbers = (
        range(1, len(rows) + 1)
        if len(rows) <= _MAX_LABELLED_UPLOADS
        else [1, *_compute_tick_values(0, len(rows), 5)]
    )
    return HistoryChart(
        [AxisTick(to_x(number), f"{number:.0f}") for number in numbers if 1 <= number <= len(rows)],
        [AxisTick(to_y(level), f"{level:.{decimals}f}") for level in levels],
        points,
        " ".join(
            f"{point.x},{y} {end},{y}"
            for point, y, end in zip(valid_points, running_best_y, step_ends, strict=False)
        ),
    )


def format_precision_outline(precision: Sequence[float]) -> str:
    """Return the SVG points of a step curve whose area equals the AP.

    Each value of `precision` extends over the recall interval that ends at its sample.
    """
    width = 100 / len(precision)
    return " ".join(
        f"{(step + side) * width:g},{100 * (1 - value):.2f}"
        for step, value in enumerate(precision)
        for side in (0, 1)
    )


def _compute_tick_values(low: float, high: float, interval_count: int) -> list[float]:
    return [
        float(value)
        for value in MaxNLocator(interval_count, steps=[1, 2, 5, 10], min_n_ticks=1).tick_values(low, high)
    ]
