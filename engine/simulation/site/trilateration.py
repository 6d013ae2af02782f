"""Initial estimate of a sensor's origin from its points and their measured distances."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from engine.utils.arrays import Floats
from guards.errors import InputError

INLIER_THRESHOLD_M = 0.25  # covers the per-beam range offsets, which are not yet estimated
_MAX_POINTS = 3000
_MIN_INLIER_MARGIN = 0.01
_MIN_GROUND_NORMAL_Z = 0.7  # minimum |z| of a unit normal that counts as ground


class RigFitError(InputError):
    """The returns do not determine a sensor's geometry. The message is a clause about the sensor."""


def trilaterate_origin(xyz: Floats, distance_m: Floats) -> Floats:
    """Return the origin that is consistent with the most distances to the `(N, 3)` points."""
    stride = -(-len(xyz) // _MAX_POINTS)
    xyz, distance_m = xyz[::stride], distance_m[::stride]
    nearest = xyz[distance_m <= np.quantile(distance_m, 0.2)]
    origin = _refine_origin(np.median(nearest, axis=0) + np.array([0.0, 0.0, 2.0]), xyz, distance_m)
    is_inlier = mask_inliers(origin, xyz, distance_m)
    if is_inlier.sum() < 3:
        return origin

    # Coplanar points are equidistant from the origin and its reflection in their plane.
    centre, normal = fit_plane(xyz[is_inlier])
    mirrored = _refine_origin(origin - 2 * ((origin - centre) @ normal) * normal, xyz, distance_m)
    inlier_margin = is_inlier.mean() - mask_inliers(mirrored, xyz, distance_m).mean()
    if abs(inlier_margin) > _MIN_INLIER_MARGIN or np.linalg.norm(origin - mirrored) < INLIER_THRESHOLD_M:
        return origin if inlier_margin >= 0 else mirrored
    if abs(normal[2]) < _MIN_GROUND_NORMAL_Z and is_inlier.mean() > 0.5:
        raise RigFitError("observes only one wall, so its origin could be on either side of it")
    return origin if origin[2] >= mirrored[2] else mirrored


def fit_plane(xyz: Floats) -> tuple[Floats, Floats]:
    """Return the centroid and unit normal of the least-squares plane."""
    return xyz.mean(axis=0), np.linalg.eigh(np.cov(xyz.T))[1][:, 0]


def mask_inliers(origin: Floats, xyz: Floats, distance_m: Floats) -> NDArray[np.bool_]:
    is_inlier: NDArray[np.bool_] = (
        np.abs(_compute_range_residuals(origin, xyz, distance_m)) < INLIER_THRESHOLD_M
    )
    return is_inlier


def _compute_range_residuals(origin: Floats, xyz: Floats, distance_m: Floats) -> Floats:
    residuals: Floats = np.linalg.norm(xyz - origin, axis=1) - distance_m
    return residuals


def _refine_origin(start: Floats, xyz: Floats, distance_m: Floats) -> Floats:
    """Optimise with soft L1 loss, for a wide convergence basin, then with Cauchy loss, to reject outliers."""
    coarse = least_squares(
        _compute_range_residuals, start, args=(xyz, distance_m), loss="soft_l1", f_scale=INLIER_THRESHOLD_M
    ).x
    return least_squares(
        _compute_range_residuals,
        coarse,
        args=(xyz, distance_m),
        loss="cauchy",
        f_scale=INLIER_THRESHOLD_M / 4,
    ).x
