"""Fitting of transforms that match the frames' moments or quantiles to the reference.

`alpha` interpolates between the identity (0) and the full match (1).
"""

import numpy as np

from engine.alignment.moments import compute_axis_moments, compute_mean_and_covariance, compute_moment_sums
from engine.alignment.point_transforms import AxisScalingTransform, LinearTransform, QuantileTransform
from engine.alignment.reference_statistics import Reference, ReferenceStatistics, load_returns
from engine.geometry.occupancy import VOXEL_M
from engine.structures.frames import Frames
from engine.utils.arrays import Floats
from guards.errors import InputError

_CROP_ITERATIONS = 3  # a transform changes which points are in range, and so their moments
_MIN_STD_M = 0.005
_BINS_PER_VOXEL = 100


def fit_axis_scaling(frames: Frames, reference: Reference, alpha: float) -> AxisScalingTransform:
    synthetic_mean, synthetic_std = compute_axis_moments(frames)
    real_mean, real_std = reference.axis_moments
    if not (synthetic_std > 0).all():
        raise InputError(
            f"the frames have no spread along {'xyz'[int(synthetic_std.argmin())]}. Check the source."
        )
    scale = 1 + alpha * (real_std / synthetic_std - 1)
    centre = synthetic_mean + alpha * (real_mean - synthetic_mean)
    return AxisScalingTransform(*(tuple(vector.tolist()) for vector in (synthetic_mean, scale, centre)))


def fit_covariance(frames: Frames, statistics: ReferenceStatistics, alpha: float) -> LinearTransform:
    """Fit the optimal transport map between two Gaussians, which minimises the points' displacement."""
    matrix, shift = np.eye(3), np.zeros(3)
    for _ in range(_CROP_ITERATIONS):
        transformed = frames.with_transform(LinearTransform(*LinearTransform.round_parameters(matrix, shift)))
        sums = np.sum([*map(compute_moment_sums, load_returns(transformed, statistics.voxels))], axis=0)
        mean, covariance = compute_mean_and_covariance(sums)
        for description, side_covariance in (("frames", covariance), ("real frames", statistics.covariance)):
            if np.linalg.eigvalsh(side_covariance)[0] < _MIN_STD_M**2:
                raise InputError(f"the {description} lie in one plane. Check the source.")
        root = _compute_matrix_sqrt(covariance)
        step = np.linalg.solve(
            root, np.linalg.solve(root, _compute_matrix_sqrt(root @ statistics.covariance @ root)).T
        )
        matrix, shift = step @ matrix, step @ (shift - mean) + statistics.mean
    return LinearTransform(
        *LinearTransform.round_parameters(np.eye(3) + alpha * (matrix - np.eye(3)), alpha * shift)
    )


def _compute_matrix_sqrt(matrix: Floats) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    root: Floats = eigenvectors * np.sqrt(eigenvalues) @ eigenvectors.T
    return root


def fit_quantiles(frames: Frames, statistics: ReferenceStatistics, alpha: float) -> QuantileTransform:
    """Fit a per-axis warp that maps each voxel boundary's quantile in `frames` to that boundary."""
    voxels, points = statistics.voxels, np.concatenate(load_returns(frames, statistics.voxels))
    knots, shifts = [], []
    for axis, voxel_count in enumerate(voxels.shape):
        low, bin_m = voxels.point_range[axis], VOXEL_M / _BINS_PER_VOXEL
        bins = ((points[:, axis].astype(np.float64) - low) / bin_m).astype(np.intp)
        occupied_bins, counts = np.unique(bins, return_counts=True)
        real_cdf = np.cumsum(
            np.moveaxis(statistics.mass, axis, 0).reshape(voxel_count, -1).sum(axis=1, dtype=np.float64)
        )
        # Skip the empty ends, and keep only the first boundary of an empty interval.
        boundary_indices = np.flatnonzero((np.diff(real_cdf, prepend=0) > 0) & (real_cdf < real_cdf[-1]))
        # Use each bin's mid-rank, so that a flat ground maps to the median of the real ground.
        axis_knots = np.interp(
            real_cdf[boundary_indices],
            (counts.cumsum() - counts / 2) / len(points),
            low + bin_m * (occupied_bins + 0.5),
        )
        axis_knots, first_indices = np.unique(axis_knots.round(3), return_index=True)
        shift = alpha * (low + VOXEL_M * (boundary_indices[first_indices] + 1) - axis_knots)
        knots.append(tuple(axis_knots.tolist()) or (0.0,))
        shifts.append(tuple(shift.round(4).tolist()) or (0.0,))
    return QuantileTransform(tuple(knots), tuple(shifts))
