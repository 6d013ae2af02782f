"""The plot of the class table: a row per class, and a panel per step from instance count to exposure."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from engine.sampling.table import ClassTable
from engine.workspace.outputs import OutputKind, check_png_path, write_output
from guards.errors import InputError

_COMPONENTS = (
    ("point_scarcity", "D: few points", "#0072b2"),
    ("normal_diversity", "H: varied normals", "#e69f00"),
    ("surface_sparsity", "S: sparse surface", "#009e73"),
)
_GREY, _ACCENT = "#8a93a0", "#8e4a9e"
_MAX_BAR_LENGTH = 1e12  # a factor can be infinite
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # class names are user input
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.xmargin": 0.22,  # space for the bar labels
}


def plot_class_table(table: ClassTable, out: str | Path) -> Path:
    path = check_png_path(out, OutputKind.SAMPLING_PLOT)
    if not table.rows:
        raise InputError(f"No frame has a label, so {path} would be empty. Give frames with labels.")
    buffer = io.BytesIO()
    with rc_context(_STYLE):
        _draw_figure(table).savefig(buffer, format="png")
    write_output(path, buffer.getvalue(), OutputKind.SAMPLING_PLOT)
    return path


def _draw_figure(table: ClassTable) -> Figure:
    rows, has_geometry = table.rows, table.rows[0].geometry_score is not None
    figure = Figure((13 if has_geometry else 10, 1.7 + 0.36 * len(rows)), 110, layout="constrained")
    figure.suptitle(f"{table.sampling.method.upper()} over {table.frames:,} frames", x=0.01, ha="left")
    count_axes, *geometry_axes, factor_axes, exposure_axes = figure.subplots(1, 3 + has_geometry, sharey=True)
    count_axes.set_yticks(range(len(rows)), [row.name for row in rows])
    count_axes.invert_yaxis()
    _draw_bars(count_axes, "Instances", [row.instances for row in rows], ",", _GREY)
    for axes in geometry_axes:
        _draw_score_bars(axes, table)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _draw_bars(factor_axes, "Repeat factor", [row.repeat_factor for row in rows], ".3g", _GREY)
    _draw_bars(
        exposure_axes, "Expected exposure (uniform = 1)", [row.exposure for row in rows], ".2f", _ACCENT
    )
    # A shared scale makes the repeat factors and the resulting exposures comparable.
    if factor_axes.get_xlim()[1] < 10 * exposure_axes.get_xlim()[1]:
        for axes in (factor_axes, exposure_axes):
            axes.set_xlim(0, max(factor_axes.get_xlim()[1], exposure_axes.get_xlim()[1]))
    for axes in (factor_axes, exposure_axes):
        axes.axvline(1, color="0.2", linewidth=0.8, linestyle=":")
    return figure


def _draw_bars(axes: Axes, title: str, values: list[float], format_spec: str, colour: str) -> None:
    bars = axes.barh(range(len(values)), np.minimum(values, _MAX_BAR_LENGTH), color=colour)
    label_box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.bar_label(bars, [format(value, format_spec) for value in values], padding=3, bbox=label_box)
    axes.set_title(title)


def _draw_score_bars(axes: Axes, table: ClassTable) -> None:
    left = np.zeros(len(table.rows))
    for (field, label, colour), weight in zip(_COMPONENTS, table.sampling.weights, strict=True):
        contribution = weight * np.array([getattr(row, field) for row in table.rows])
        bars = axes.barh(
            range(len(contribution)), contribution, left=left, color=colour, label=f"{weight:g} x {label}"
        )
        left = left + contribution
    axes.bar_label(bars, [f"{score:.2f}" for score in left], padding=3)
    axes.set(title="Geometry score G", xlim=(0, 1.15))
