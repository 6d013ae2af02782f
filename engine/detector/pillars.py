"""Voxelisation of a cloud into pillars, keeping the same points as spconv's CPU voxeliser."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.detector.schema import CropStep, DataConfig, ShuffleStep
from guards.clouds import is_in_range
from guards.errors import InputError, format_truncated_list

_SHUFFLE_SEED = 0
_ROW_BITS = 32


class Pillars(NamedTuple):
    """One frame's kept points, with no padding."""

    points: NDArray[np.float32]  # (N, C), grouped by pillar, in input order within a pillar
    point_counts: NDArray[np.int64]  # (P,): the number of points in each pillar
    cell: NDArray[np.int64]  # (P, 2): the column (x) and row (y) of each pillar
    dropped_by_pillar_cap: int
    dropped_by_point_cap: int


def find_missing_columns(
    column_count: int, source_features: Sequence[str], used_features: Sequence[str]
) -> list[str]:
    return [name for name in source_features[column_count:] if name in used_features]


def require_columns(column_count: int, source_features: Sequence[str], used_features: Sequence[str]) -> None:
    if missing := find_missing_columns(column_count, source_features, used_features):
        raise InputError(
            f"The cloud has {column_count} columns, so it lacks {format_truncated_list(missing)}, which the "
            f"detector uses. Give clouds with the columns {format_truncated_list(source_features, 20)}, or "
            "use another detector."
        )


def prepare_points(
    cloud: NDArray[np.float32], data: DataConfig, training_rng: np.random.Generator | None = None
) -> NDArray[np.float32]:
    """Return the used columns of an (N, C) cloud, after the steps that precede voxelisation.

    The training-time steps apply if `training_rng` is given, and otherwise the test-time steps.
    """
    encoding = data.point_feature_encoding
    if cloud.ndim != 2:
        raise InputError(f"The cloud has shape {cloud.shape}. Give one row for each point.")
    require_columns(cloud.shape[1], encoding.src_feature_list, encoding.used_feature_list)
    points = cloud.take(encoding.columns, axis=1).astype(np.float32, copy=False)
    if not np.isfinite(points).all():
        raise InputError("The cloud has values that are not finite. Remove those points.")

    for step in data.data_processor[: data.data_processor.index(data.voxels)]:
        if isinstance(step, CropStep):
            x0, y0, _, x1, y1, _ = data.point_cloud_range
            points = points.compress(is_in_range(points, (x0, y0, -np.inf, x1, y1, np.inf)), axis=0)
        elif isinstance(step, ShuffleStep) and (
            step.shuffle_enabled.train if training_rng else step.shuffle_enabled.test
        ):
            # Reseeded for each frame at test time, so its boxes do not depend on earlier frames.
            rng = training_rng or np.random.default_rng(_SHUFFLE_SEED)
            points = points.take(rng.permutation(len(points)), axis=0)
    return points


def make_pillars(points: NDArray[np.float32], data: DataConfig, max_pillars: int) -> Pillars:
    """Return the first `max_pillars` pillars to occur in (N, C) `points`, with their first points."""
    low, size = np.array([data.point_cloud_range[:3], data.voxels.voxel_size], np.float32)
    key, is_inside = np.zeros(len(points), np.int64), np.ones(len(points), bool)
    with np.errstate(over="ignore", invalid="ignore"):
        for axis, stride in enumerate((1, data.grid[0], 0)):
            index = np.floor((points[:, axis] - low[axis]) / size[axis])  # float32, to round as spconv does
            is_inside &= (index >= 0) & (index < data.grid[axis])
            key += index.astype(np.int64) * stride
    inside = np.flatnonzero(is_inside)
    # With the row index in the low bits, a fast unstable sort keeps each pillar's points in order.
    sorted_keys = np.sort(key[inside] << _ROW_BITS | inside)
    key, rows = sorted_keys >> _ROW_BITS, sorted_keys & (1 << _ROW_BITS) - 1
    start = np.flatnonzero(np.diff(key, prepend=-1))
    uncapped_counts = np.diff(start, append=len(key))

    if len(start) > max_pillars:
        kept_pillars = np.sort(np.argsort(rows[start])[:max_pillars])
        start, uncapped_counts = start[kept_pillars], uncapped_counts[kept_pillars]
    point_counts = np.minimum(uncapped_counts, data.voxels.max_points_per_voxel)
    kept = np.arange(point_counts.sum()) + np.repeat(
        start - (np.cumsum(point_counts) - point_counts), point_counts
    )
    return Pillars(
        points=points.take(rows[kept], axis=0),
        point_counts=point_counts,
        cell=np.column_stack(np.divmod(key[start], data.grid[0])[::-1]),
        dropped_by_pillar_cap=int(len(key) - uncapped_counts.sum()),
        dropped_by_point_cap=int(uncapped_counts.sum() - point_counts.sum()),
    )
