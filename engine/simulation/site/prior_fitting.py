"""Fitting of a smoothed class prior from which no individual box can be recovered."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from engine.simulation.site.model import ClassPrior, Curve, Placement, SizeMode, compute_curve_range
from engine.simulation.site.object_tracking import MIN_OBJECTS, cap_object_weights, count_objects
from engine.simulation.site.observations import ClassObservations, LabelStatistics
from engine.structures.labels import NO_ACTOR
from engine.structures.rig import Rig
from engine.utils.arrays import Floats

_Rows = NDArray[np.intp]
_SIZE_STEP_M, _MIN_STD_M, _MIN_RELATIVE_STD = 0.02, 0.04, 0.03
# In pooled standard deviations. Splitting a single normal distribution gives 2.7, and a uniform one 3.5.
_MIN_MODE_SEPARATION = 4.0
_CELL_M, _MAX_CELLS_PER_AXIS, _PLACEMENT_LEVELS = 4.0, 100, 50
MIN_NEIGHBOURS = 5  # distinct objects in a cell's 3 x 3 neighbourhood
_RANGE_BIN_M = 5.0


def fit_class_prior(
    observations: ClassObservations,
    statistics: LabelStatistics,
    rig: Rig | None,
    point_range: Sequence[float],
) -> ClassPrior:
    """Fit one class's prior. `observations` must contain at least `MIN_OBJECTS` objects."""
    return ClassPrior(
        per_frame=min(_round_to_two_digits(len(observations.box) / statistics.frame_count), 500),
        sizes=_fit_size_modes(observations),
        placement=_fit_placement(observations, point_range),
        curve=_fit_curve(observations, rig, statistics.frame_points),
    )


def _fit_size_modes(observations: ClassObservations) -> tuple[SizeMode, ...]:
    _, actor_indices, box_counts = np.unique(observations.actor, return_inverse=True, return_counts=True)
    actor_weights = np.where(observations.actor == NO_ACTOR, 1.0, 1 / box_counts[actor_indices])
    groups = _split_by_length(observations, actor_weights, np.argsort(observations.box[:, 3], kind="stable"))
    weights, modes = cap_object_weights(observations.object_id, actor_weights), []
    for rows in groups:
        mean, std = _compute_mean_and_std(
            observations.box[rows, 3:6], cap_object_weights(observations.object_id[rows], actor_weights[rows])
        )
        std = np.maximum(std, np.maximum(_MIN_RELATIVE_STD * mean, _MIN_STD_M)).clip(max=10)
        share = max(round(float(weights[rows].sum() / weights.sum()), 2), 0.01)
        modes.append(SizeMode(_quantize_size(mean.clip(0.06)), _quantize_size(std), share))
    return tuple(modes)


def _split_by_length(observations: ClassObservations, actor_weights: Floats, rows: _Rows) -> list[_Rows]:
    """Recursively split length-sorted `rows` at the Otsu threshold, into large, distinct groups."""
    length = observations.box[rows, 3]
    weights = cap_object_weights(observations.object_id[rows], actor_weights[rows])
    cumulative_weights = np.cumsum(weights)[:-1]
    cumulative_deviations = np.cumsum(weights * (length - np.average(length, weights=weights)))[:-1]
    split_index = 1 + int(
        np.argmax(cumulative_deviations**2 / (cumulative_weights * (weights.sum() - cumulative_weights)))
    )
    sides = (slice(None, split_index), slice(split_index, None))
    (short_mean, short_std), (long_mean, long_std) = (
        _compute_mean_and_std(length[side], weights[side]) for side in sides
    )
    pooled_std = max(np.hypot(short_std, long_std) / np.sqrt(2), _MIN_RELATIVE_STD * long_mean)
    min_object_count = min(count_objects(observations.object_id[rows[side]]) for side in sides)
    if min_object_count < MIN_OBJECTS or long_mean - short_mean < _MIN_MODE_SEPARATION * pooled_std:
        return [rows]
    return [group for side in sides for group in _split_by_length(observations, actor_weights, rows[side])]


def _fit_placement(observations: ClassObservations, point_range: Sequence[float]) -> Placement | None:
    """Fit the placement grid, or return None if too few objects have `MIN_NEIGHBOURS` neighbours."""
    corner = np.array(point_range[:2], float)
    extent = np.array(point_range[3:5]) - corner
    cell_m = max(_CELL_M, float(np.ceil(extent.max() / _MAX_CELLS_PER_AXIS)))
    shape = np.ceil(extent / cell_m).astype(int)
    cells = np.minimum((observations.box[:, :2] - corner) // cell_m, shape - 1).astype(int)
    is_dense = np.zeros(len(cells), bool)
    for cell in np.unique(cells, axis=0):
        cell_distance = np.abs(cells - cell).max(axis=1)
        is_dense[cell_distance == 0] = (
            count_objects(observations.object_id[cell_distance <= 1]) >= MIN_NEIGHBOURS
        )
    if count_objects(observations.object_id[is_dense]) < MIN_OBJECTS:
        return None
    density = np.zeros(shape)
    np.add.at(density, tuple(cells[is_dense].T), cap_object_weights(observations.object_id[is_dense]))
    density = gaussian_filter(density, sigma=0.75)
    levels = np.rint(_PLACEMENT_LEVELS * density / density.max())
    return Placement((float(corner[0]), float(corner[1])), cell_m, tuple(map(tuple, levels.tolist())))


def _fit_curve(observations: ClassObservations, rig: Rig | None, frame_points: float) -> Curve:
    range_m = compute_curve_range(observations.box[:, :2], rig)
    knots = {}
    for rows in _bin_by_range(observations.object_id, range_m):
        median = np.quantile(
            np.column_stack([range_m[rows], observations.points[rows]]),
            0.5,
            axis=0,
            weights=cap_object_weights(observations.object_id[rows]),
            method="inverted_cdf",
        )
        # Curves are interpolated in log space, so counts must be positive.
        knots[round(2 * float(median[0])) / 2] = _round_to_two_digits(median[1].clip(1, 1e5))
    return Curve(
        tuple(knots),
        tuple(knots.values()),
        "nearest sensor" if rig else "origin",
        int(_round_to_two_digits(frame_points)) or None,
    )


def _bin_by_range(objects: NDArray[np.int64], range_m: Floats) -> list[NDArray[np.bool_]]:
    """Return masks of range bins, widened until each bin and the remainder have `MIN_OBJECTS` objects."""
    bin_indices, bins, start = range_m // _RANGE_BIN_M, [], 0
    for end in np.unique(bin_indices):
        rows = (bin_indices >= start) & (bin_indices <= end)
        if min(count_objects(objects[rows]), count_objects(objects[bin_indices > end])) >= MIN_OBJECTS:
            bins.append(rows)
            start = end + 1
    return [*bins, bin_indices >= start]


def _compute_mean_and_std(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    mean = np.average(values, axis=0, weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights))


def _quantize_size(size_m: Floats) -> tuple[float, float, float]:
    length, width, height = (np.rint(size_m / _SIZE_STEP_M) * _SIZE_STEP_M).round(2).tolist()
    return length, width, height


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
