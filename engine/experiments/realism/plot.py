"""Plot of a frame before and after its stages and of a real frame, each with its coverage map."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

from engine.experiments.realism.coverage import CELL_M
from guards.clouds import Cloud, is_in_range
from guards.track import Track

_PERCENT_RANGE = (0.001, 1.0)  # colour scale limits, in % of the real points per column
_BELOW_M, _ABOVE_M = 0.5, 4.5  # colour scale limits around the median z, which approximates the ground


class Panel(NamedTuple):
    title: str
    frame: Cloud
    uncovered_map: NDArray[np.float64]  # (X, Y), from `compute_uncovered_map`
    realism: float | None


def render_panels(panels: Sequence[Panel], track: Track) -> bytes:
    """Return the panels as a PNG. The last panel must be the real frame."""
    x_low, y_low, z_low, x_high, y_high, _ = track.point_range
    figure = Figure((16, 10.2), 100, layout="constrained")
    figure.suptitle("Simulated: the practice track" if track.simulated else "", x=0.01, ha="left")
    frame_axes, map_axes = figure.subplots(2, len(panels), sharex=True, sharey=True)
    ground_z = float(np.median(real_cloud[:, 2])) if len(real_cloud := panels[-1].frame) else z_low
    height_norm = Normalize(ground_z - _BELOW_M, ground_z + _ABOVE_M)
    for panel, frame_axis, map_axis in zip(panels, frame_axes, map_axes, strict=True):
        points = panel.frame[is_in_range(panel.frame, track.point_range)]
        x, y, z = points[np.argsort(points[:, 2])].T
        scatter = frame_axis.scatter(x, y, 0.5, z, marker="s", linewidths=0, cmap="turbo", norm=height_norm)
        frame_axis.set(xlim=(x_low, x_high), ylim=(y_low, y_high), aspect="equal")
        score = "" if panel.realism is None else f"; realism {panel.realism:.4f}"
        frame_axis.set_title(f"{panel.title}: one frame, {len(points):,} points{score}", loc="left")
        columns, rows = panel.uncovered_map.shape
        extent = (x_low, x_low + CELL_M * columns, y_low, y_low + CELL_M * rows)
        image = map_axis.imshow(
            100 * panel.uncovered_map.T, "magma_r", LogNorm(*_PERCENT_RANGE), origin="lower", extent=extent
        )
        map_axis.set_title(f"Held-out real points not covered: {panel.uncovered_map.sum():.1%}", loc="left")
    figure.colorbar(scatter, ax=frame_axes, label="z (m)", shrink=0.8, pad=0.01)
    figure.colorbar(
        image, ax=map_axes, label=f"% of the real points, per column of {CELL_M:g} m", shrink=0.8, pad=0.01
    )
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
