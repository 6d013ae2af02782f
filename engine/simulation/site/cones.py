"""Joint estimation of a sensor's origin, rotation axis and beam elevations.

Raising a sensor changes all of one beam's ranges equally, so ranges cannot separate its height from the
per-beam range offsets. However, each beam sweeps a cone about the axis, with its apex at the sensor. Ranges
and cones are therefore fitted together, by iteratively reweighted Gauss-Newton steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from engine.utils.arrays import Floats

# Parameter order: origin (3), axis tilt (2), then one block each of per-beam range offsets, axial offsets and
# elevation sines.
_SHARED_PARAMETER_COUNT = 5
_INITIAL_STD_M, _MIN_STD_M = 0.03, 0.001  # prior std of the range and axial offsets
_MIN_RANGE_SCALE_M, _MIN_SINE_SCALE = 0.002, 2e-4
# Per-iteration multipliers of the minimum scales. They are annealed, so that an inaccurate initial origin
# does not turn inliers into outliers.
_SCALE_SCHEDULE = (*np.geomspace(40, 1, 12)[:-1].tolist(), *[1.0] * 8)
_JITTER_TOLERANCE = 8.0  # 1/m: the assumed change in reciprocal range per unit of beam jitter
_TUKEY_CUTOFF = 4.685  # Tukey biweight cut-off, in robust standard deviations


class ConeFitResult(NamedTuple):
    origin: Floats
    up: Floats
    elevation_deg: Floats  # per beam
    inlier: NDArray[np.bool_]  # per point
    range_residual_m: float  # RMS over the inliers, as is the cone residual
    cone_residual_deg: float
    standard_error_m: float  # of the origin


class _Residuals(NamedTuple):
    range_m: Floats
    sine: Floats
    direction: Floats  # (N, 3) unit vectors from each beam's apex
    length_m: Floats


@dataclass
class _ConeModel:
    origin: Floats
    up: Floats
    offset_m: Floats  # per beam: the correction to add to measured ranges
    axial_offset_m: Floats  # per beam: the apex's offset from the origin along the axis
    sine: Floats  # of each beam's elevation

    def compute_residuals(self, xyz: Floats, beam: NDArray[np.intp], distance_m: Floats) -> _Residuals:
        rays = xyz - self.origin - self.axial_offset_m[beam, None] * self.up
        length = np.linalg.norm(rays, axis=1)
        direction = rays / length[:, None]
        return _Residuals(
            length - distance_m - self.offset_m[beam],
            direction @ self.up - self.sine[beam],
            direction,
            length,
        )

    def compute_tilt_basis(self) -> Floats:
        """Return a `(3, 2)` orthonormal basis perpendicular to the axis."""
        return np.asarray(linalg.null_space(self.up[None]), np.float64)

    def apply_step(self, step: Floats) -> None:
        up = self.up + self.compute_tilt_basis() @ step[3:_SHARED_PARAMETER_COUNT]
        self.origin, self.up = self.origin + step[:3], up / np.linalg.norm(up)
        for values, change in zip(
            (self.offset_m, self.axial_offset_m, self.sine),
            step[_SHARED_PARAMETER_COUNT:].reshape(3, -1),
            strict=True,
        ):
            values += change


def fit_cones(origin: Floats, xyz: Floats, beam: NDArray[np.intp], distance_m: Floats) -> ConeFitResult:
    """Fit the model from an initial `origin`.

    `xyz` is `(N, 3)`, and `beam` holds contiguous indices from 0.
    """
    model = _initialize_model(origin, xyz, beam, distance_m)
    beam_count, prior_std_m = len(model.sine), np.full((2, 1), _INITIAL_STD_M)
    # The range and axial offsets have a zero-mean Gaussian prior.
    regularised = slice(_SHARED_PARAMETER_COUNT, _SHARED_PARAMETER_COUNT + 2 * beam_count)
    ring_range_m = (_compute_beam_medians(distance_m, beam) + model.offset_m)[beam]
    for scale_multiplier in _SCALE_SCHEDULE:
        residuals = model.compute_residuals(xyz, beam, distance_m)
        weights, inlier = _compute_weights(residuals, scale_multiplier)
        jacobian = _compute_jacobian(model, _remove_jitter(residuals, model.up, ring_range_m), beam)
        weighted = jacobian.T @ sparse.diags_array(weights)
        prior, values = np.full(jacobian.shape[1], 1e-6), np.zeros(jacobian.shape[1])
        prior[regularised] = np.repeat(prior_std_m**-2, beam_count)
        values[regularised] = np.r_[model.offset_m, model.axial_offset_m]
        covariance = np.linalg.inv((weighted @ jacobian).toarray() + np.diag(prior))
        model.apply_step(-covariance @ (weighted @ np.r_[residuals.range_m, residuals.sine] + prior * values))
        if scale_multiplier > 1:
            continue
        # MacKay's update: divide by the effective number of parameters that the data determines.
        effective_count = (
            (1 - prior * covariance.diagonal())[regularised].reshape(2, -1).sum(axis=1, keepdims=True)
        )
        squares = np.square([model.offset_m, model.axial_offset_m]).sum(axis=1, keepdims=True)
        prior_std_m = np.sqrt(squares / effective_count.clip(1)).clip(_MIN_STD_M)

    elevation = np.arcsin(model.sine.clip(-0.9999, 0.9999))
    return ConeFitResult(
        model.origin,
        model.up,
        np.degrees(elevation),
        inlier,
        _compute_rms(residuals.range_m[inlier]),
        _compute_rms(np.degrees(residuals.sine / np.cos(elevation[beam]))[inlier]),
        float(np.sqrt(covariance.diagonal()[:3].sum())),
    )


def estimate_robust_scale(residuals: Floats) -> float:
    """Estimate the standard deviation from the median absolute residual."""
    return 1.4826 * float(np.median(np.abs(residuals)))


def _initialize_model(origin: Floats, xyz: Floats, beam: NDArray[np.intp], distance_m: Floats) -> _ConeModel:
    length = np.linalg.norm(xyz - origin, axis=1)
    direction = (xyz - origin) / length[:, None]
    # The axis is the direction of minimum within-beam variance.
    up = np.linalg.eigh(np.cov((direction - _compute_beam_medians(direction, beam)[beam]).T))[1][:, 0]
    up *= np.copysign(1, up[2])
    offset_m = _compute_beam_medians(length - distance_m, beam)
    return _ConeModel(
        origin, up, offset_m, np.zeros_like(offset_m), _compute_beam_medians(direction @ up, beam)
    )


def _compute_beam_medians(values: Floats, beam: NDArray[np.intp]) -> Floats:
    return np.array([np.median(values[beam == index], axis=0) for index in range(beam.max() + 1)])


def _remove_jitter(residuals: _Residuals, up: Floats, ring_range_m: Floats) -> _Residuals:
    """Remove beam jitter, which widens a ground ring and would bias the apex downwards."""
    on_ring = np.abs(1 / residuals.length_m - 1 / ring_range_m) < _JITTER_TOLERANCE * estimate_robust_scale(
        residuals.sine
    )
    return residuals._replace(
        direction=residuals.direction - residuals.sine[:, None] * up,
        length_m=np.where(on_ring, ring_range_m, residuals.length_m),
    )


def _compute_weights(residuals: _Residuals, scale_multiplier: float) -> tuple[Floats, NDArray[np.bool_]]:
    """Return Tukey weights for the range residuals followed by the cone residuals, and the inlier mask."""
    scales = np.array(
        [
            [max(estimate_robust_scale(residuals.range_m), scale_multiplier * _MIN_RANGE_SCALE_M)],
            [max(estimate_robust_scale(residuals.sine), scale_multiplier * _MIN_SINE_SCALE)],
        ]
    )
    normalised = np.array([residuals.range_m, residuals.sine]) / (_TUKEY_CUTOFF * scales)
    inlier: NDArray[np.bool_] = (np.abs(normalised) < 1).all(axis=0)
    return (inlier * (1 - normalised**2) ** 2 / scales**2).ravel(), inlier


def _compute_jacobian(model: _ConeModel, residuals: _Residuals, beam: NDArray[np.intp]) -> sparse.csr_array:
    direction, point_count, beam_count = residuals.direction, len(beam), len(model.sine)
    axial = direction @ model.up
    # The derivative of the sine with respect to the origin.
    sine_gradient = (axial[:, None] * direction - model.up) / residuals.length_m[:, None]
    zero, one = np.zeros(point_count), np.ones(point_count)
    range_rows = np.column_stack([-direction, zero, zero, -one, -axial, zero])
    sine_rows = np.column_stack(
        [sine_gradient, direction @ model.compute_tilt_basis(), zero, sine_gradient @ model.up, -one]
    )
    columns = np.hstack(
        [
            np.tile(np.arange(_SHARED_PARAMETER_COUNT), (point_count, 1)),
            _SHARED_PARAMETER_COUNT + beam[:, None] + beam_count * np.arange(3),
        ]
    )
    values = np.vstack([range_rows, sine_rows])
    starts = np.arange(0, values.size + 1, values.shape[1])
    return sparse.csr_array(
        (values.ravel(), np.tile(columns.ravel(), 2), starts),
        shape=(2 * point_count, _SHARED_PARAMETER_COUNT + 3 * beam_count),
    )


def _compute_rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).sum() / max(len(values), 1)))
