"""`engine inspect`: summary statistics of a point cloud file."""

from pathlib import Path

import msgspec
import numpy as np

from engine.workspace.access_control import open_frame_reader
from engine.workspace.workspace import Workspace
from guards.clouds import split_nulls


class InspectResult(msgspec.Struct, frozen=True):
    points: int
    columns: int
    null_returns: int
    mean: list[float]
    min: list[float]
    max: list[float]


def inspect(
    path: str | Path,
    *,
    columns: int | None = None,
    synthetic: bool = False,
    workspace: Workspace | None = None,
) -> InspectResult:
    """Return the cloud's point and column counts, and the mean, minimum and maximum of x, y and z in metres.

    The gate of `workspace` treats the file as a real frame unless `synthetic` is set.
    """
    path = Path(path)
    with open_frame_reader(workspace, columns) as reader:
        points = reader.read_synthetic(path) if synthetic else reader.read_real(path, "inspection")
    xyz = points[:, :3].astype(np.float64)
    null_count = len(split_nulls(points)[0])
    return InspectResult(
        len(points),
        points.shape[1],
        null_count,
        xyz.mean(axis=0).tolist(),
        xyz.min(axis=0).tolist(),
        xyz.max(axis=0).tolist(),
    )
