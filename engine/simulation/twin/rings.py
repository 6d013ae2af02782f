"""Estimation of sensor positions from the rings that their beams trace on the ground."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from engine.simulation.twin.ground import GroundModel
from engine.utils.arrays import Floats
from guards.clouds import Cloud

_SPACING_M, _NEIGHBOURS, _MAX_ARCS = 0.06, 10, 20_000
_MAX_VARIANCE_RATIO = 0.1  # maximum ratio of the variance across an arc to that along it
_CELL_M, _RADII_M = 0.5, (1.5, 16.0)
_NORMAL_TOLERANCE_M, _NORMAL_TOLERANCE_RAD = 0.3, 0.08  # tolerance for an arc's normal to point at a centre
_VALIDATION_RADIUS_M, _SECTORS, _MIN_INLIER_FRACTION = 10.0, 24, 0.3
_MIN_POINTS = 100


def find_ring_centres(clouds: Iterable[Cloud], point_range: Sequence[float], max_count: int) -> Floats:
    """Return `(K, 3)` ring centres on the ground, by descending vote. The sensors must be stationary."""
    ground = np.concatenate(
        [cloud[GroundModel(cloud, point_range).is_ground(np.arange(len(cloud))), :3] for cloud in clouds]
    )
    ground = ground[np.unique((ground[:, :2] / _SPACING_M).round() @ (1, 2**20), return_index=True)[1]]
    if len(ground) < _MIN_POINTS:
        return np.empty((0, 3))
    arc_points, normals = _extract_arcs(ground.astype(float))
    centres, is_unassigned = [], np.ones(len(arc_points), bool)
    for _ in range(2 * max_count):  # a kerb or a wall can win a vote, and is then rejected
        centre = _find_hough_peak(arc_points[is_unassigned], normals[is_unassigned], point_range)
        for _ in range(3):
            is_inlier = is_unassigned & _mask_inliers(arc_points, normals, centre)
            centre = _intersect_normals(arc_points[is_inlier], normals[is_inlier], centre)
        if _is_ring_centre(arc_points[:, :2] - centre, is_inlier):
            centres.append((*centre, np.median(arc_points[is_inlier, 2])))
        is_unassigned &= ~is_inlier
    return _deduplicate_centres(np.array(centres).reshape(-1, 3))[:max_count]


def _is_ring_centre(offsets: Floats, is_inlier: NDArray[np.bool_]) -> bool:
    """Return whether enough nearby arcs are inliers of the centre in at least half of the sectors."""
    is_near = np.hypot(offsets[:, 0], offsets[:, 1]) < _VALIDATION_RADIUS_M
    angles = np.arctan2(offsets[is_near, 1], offsets[is_near, 0])
    arc_counts, inlier_counts = (
        np.histogram(values, _SECTORS, (-np.pi, np.pi))[0] for values in (angles, angles[is_inlier[is_near]])
    )
    return bool(
        ((inlier_counts > 2) & (inlier_counts >= _MIN_INLIER_FRACTION * arc_counts)).sum() >= _SECTORS / 2
    )


def _extract_arcs(ground: Floats) -> tuple[Floats, Floats]:
    """Return the points with collinear neighbours, and their `(N, 2)` normals."""
    arc_points = ground[:: len(ground) // _MAX_ARCS + 1]
    neighbours = ground[KDTree(ground[:, :2]).query(arc_points[:, :2], _NEIGHBOURS)[1], :2]
    neighbours -= neighbours.mean(axis=1, keepdims=True)
    variances, directions = np.linalg.eigh(neighbours.transpose(0, 2, 1) @ neighbours)
    is_arc = variances[:, 0] < _MAX_VARIANCE_RATIO * variances[:, 1]
    return arc_points[is_arc], directions[is_arc, :, 0]


def _find_hough_peak(arc_points: Floats, normals: Floats, point_range: Sequence[float]) -> Floats:
    """Return the Hough peak. Each arc votes for the cells along its normal, in both directions."""
    radii = np.arange(*_RADII_M, _CELL_M)
    votes = (arc_points[:, None, :2] + np.concatenate([radii, -radii])[:, None] * normals[:, None]).reshape(
        -1, 2
    )
    edges = [np.arange(point_range[axis], point_range[axis + 3] + _CELL_M, _CELL_M) for axis in (0, 1)]
    counts = np.histogram2d(votes[:, 0], votes[:, 1], edges)[0]
    peaks = ndimage.gaussian_filter(counts, 1) - ndimage.gaussian_filter(counts, 4)
    row, column = np.unravel_index(peaks.argmax(), peaks.shape)
    return np.array([edges[0][row], edges[1][column]]) + _CELL_M / 2


def _mask_inliers(arc_points: Floats, normals: Floats, centre: Floats) -> NDArray[np.bool_]:
    offsets = arc_points[:, :2] - centre
    radius = np.hypot(offsets[:, 0], offsets[:, 1])
    normal_distance = np.abs(offsets[:, 0] * normals[:, 1] - offsets[:, 1] * normals[:, 0])
    is_inlier: NDArray[np.bool_] = (radius > _RADII_M[0]) & (radius < _RADII_M[1])
    return is_inlier & (normal_distance < _NORMAL_TOLERANCE_M + _NORMAL_TOLERANCE_RAD * radius)


def _intersect_normals(arc_points: Floats, normals: Floats, initial_centre: Floats) -> Floats:
    """Return the least-squares intersection of the normals.

    Inner rings weigh more: slope distorts them least.
    """
    offsets = arc_points[:, :2] - initial_centre
    tangents = normals[:, ::-1] * (1, -1) / np.linalg.norm(offsets, axis=1, keepdims=True)
    step: Floats = np.linalg.lstsq(tangents, (tangents * offsets).sum(axis=1))[0]
    return initial_centre + step


def _deduplicate_centres(centres: Floats) -> Floats:
    """Remove duplicate nearby centres, which non-circular rings produce."""
    distances = np.linalg.norm(centres[:, None, :2] - centres[:, :2], axis=2)
    return centres.compress(~np.tril(distances < 2 * _RADII_M[0], -1).any(axis=1), axis=0)
