"""Surface normals and their entropy, vectorised over instances."""

import numpy as np
from numpy.typing import NDArray

from engine.sampling.neighbours import compute_neighbour_covariances
from engine.utils.arrays import Floats

_MIN_EIGENVALUE_GAP_M2 = 1e-10  # minimum gap between the two smallest eigenvalues; above float32 rounding
_BINS_PER_ANGLE = 16  # azimuth and elevation
_BIN_COUNT = _BINS_PER_ANGLE * _BINS_PER_ANGLE
_ZERO_TOLERANCE = 1e-3  # smaller components are rounding error, which must not split a plane across bins


def estimate_instance_normals(points: Floats, instance: NDArray[np.int64]) -> Floats:
    """Return (N, 3) unit normals of arbitrary sign, each from the point's neighbours in its instance.

    If the neighbours define no plane, the normal is vertical, as in Open3D with fewer than three neighbours.
    """
    return (
        _compute_smallest_eigenvectors(compute_neighbour_covariances(points, instance))
        if len(points)
        else np.empty((0, 3))
    )


def _compute_smallest_eigenvectors(covariances: Floats) -> Floats:
    """Return the (N, 3) eigenvectors of the smallest eigenvalues of (6, N) covariances.

    This uses a closed form, because LAPACK's overhead dominates on 3 x 3 matrices.
    """
    xx, yy, zz, xy, xz, yz = covariances
    # The eigenvalues, by the trigonometric solution of the characteristic cubic.
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    spread = np.sqrt((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6)
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    angle = np.arccos(np.clip(determinant / np.maximum(2 * spread * spread * spread, 1e-300), -1, 1)) / 3
    min_eigenvalue = 2 * spread * np.cos(angle + 2 * np.pi / 3)
    gap = 2 * np.sqrt(3) * spread * np.sin(angle)
    # With that eigenvalue subtracted, each adjugate column is parallel to the normal. Use the longest.
    xx, yy, zz = xx - min_eigenvalue, yy - min_eigenvalue, zz - min_eigenvalue
    ax, ay, az = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    axy, axz, ayz = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    normal = np.where(
        ax > np.maximum(ay, az), (ax, axy, axz), np.where(ay > az, (axy, ay, ayz), (axz, ayz, az))
    )
    # The cubic loses half its digits at a double root, so a line's gap is zero only to this precision.
    is_degenerate = gap < _MIN_EIGENVALUE_GAP_M2 + 1e-6 * spread
    normal[:, is_degenerate] = [[0], [0], [1]]
    unit: Floats = normal / np.linalg.norm(normal, axis=0)
    return unit.T


def compute_orientation_bins(normals: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the bin of each (N, 3) unit normal, with its last non-zero component made positive."""
    x, y, z = snapped = np.where(np.abs(normals.T) < _ZERO_TOLERANCE, 0.0, normals.T)
    sign = np.sign(np.where(z != 0, z, np.where(y != 0, y, x)))
    x, y, z = snapped * sign + 0.0  # adding 0.0 turns -0.0, which arctan2 distinguishes, into 0.0
    azimuth = np.floor((np.arctan2(y, x) / np.pi + 1) * (_BINS_PER_ANGLE / 2)) % _BINS_PER_ANGLE
    elevation = np.minimum(
        np.floor((np.arcsin(np.minimum(z, 1)) / np.pi + 0.5) * _BINS_PER_ANGLE), _BINS_PER_ANGLE - 1
    )
    bins: NDArray[np.int64] = (azimuth * _BINS_PER_ANGLE + elevation).astype(np.int64)
    return bins


def compute_normal_entropies(
    normals: NDArray[np.float64], instance: NDArray[np.int64], instance_count: int
) -> NDArray[np.float64]:
    """Return each instance's orientation entropy in nats, or 0 if it has no normals."""
    bins, counts = np.unique(instance * _BIN_COUNT + compute_orientation_bins(normals), return_counts=True)
    bin_instance = bins // _BIN_COUNT
    probability = counts / np.bincount(instance)[bin_instance]
    return np.bincount(bin_instance, -probability * np.log(probability), instance_count).astype(np.float64)
