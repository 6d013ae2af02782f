"""Fitting of a rig to sampled returns, with checks on the fit's quality."""

from collections.abc import Sequence

import numpy as np

from engine.simulation.site.beam_statistics import estimate_azimuth_steps, estimate_range_noise
from engine.simulation.site.cones import ConeFitResult, fit_cones
from engine.simulation.site.ranged_sample import RangedSample, SensorReturns
from engine.simulation.site.results import SensorFit
from engine.simulation.site.trilateration import (
    INLIER_THRESHOLD_M,
    RigFitError,
    fit_plane,
    mask_inliers,
    trilaterate_origin,
)
from engine.structures.rig import Rig, Sensor, Vector
from engine.utils.arrays import Floats
from guards.clouds import is_in_range

_MIN_POINTS, _MIN_BEAM_POINTS = 200, 8
_MIN_INLIER_FRACTION = 0.6
_MAX_RANGE_RESIDUAL_M, _MAX_CONE_RESIDUAL_DEG, _MAX_STANDARD_ERROR_M = 0.06, 0.05, 0.01
_PLANAR_STD_M, _MAX_PLANAR_CONE_RESIDUAL_DEG = 0.05, 0.003
_DEFAULT_AZIMUTH_STEPS = 1800
_GROUND_LAYER_M = 0.2


def fit_rig(
    sample: RangedSample, point_range: Sequence[float], notes: list[str]
) -> tuple[Rig, list[SensorFit]]:
    """Fit a rig or raise RigFitError. Parameters that could not be estimated are reported in `notes`."""
    xyz = np.concatenate([returns.xyz for returns in sample.returns.values()])
    inside = is_in_range(xyz, point_range)
    if is_cropped := bool(inside.all()):
        notes.append("No return lies outside the track's range, so `max_range_m` keeps its default.")
    sensors, fits = [], []
    for sensor_id, point_count in sorted(sample.point_counts.items()):
        name = f"sensor {sensor_id}"
        if point_count < _MIN_POINTS:
            notes.append(f"Left out {name}: it has only {point_count} points.")
            continue
        try:
            sensor, fit = _fit_sensor(name, sample.returns.get(sensor_id), is_cropped, notes)
        except RigFitError as error:
            raise RigFitError(f"{name} {error}") from None
        sensors.append(sensor)
        fits.append(fit)
    if not sensors:
        raise RigFitError(f"no sensor has {_MIN_POINTS} points")
    ground_z = _estimate_ground_z(xyz[inside, 2], min(sensor.origin[2] for sensor in sensors))
    return Rig(sensors=tuple(sensors), ground_z=ground_z), fits


def _fit_sensor(
    name: str, returns: SensorReturns | None, is_cropped: bool, notes: list[str]
) -> tuple[Sensor, SensorFit]:
    if returns is None or len(returns.xyz) < _MIN_POINTS:
        raise RigFitError(f"has fewer than {_MIN_POINTS} points with a usable distance")
    origin = trilaterate_origin(returns.xyz, returns.distance_m)
    kept = mask_inliers(origin, returns.xyz, returns.distance_m)
    if kept.mean() < _MIN_INLIER_FRACTION:
        raise RigFitError(
            f"has no fixed origin: only {kept.mean():.0%} of its distances are consistent with one "
            f"to within {INLIER_THRESHOLD_M} m"
        )
    beam_ids, counts = np.unique(returns.beam[kept], return_counts=True)
    kept &= np.isin(returns.beam, beam_ids[counts >= _MIN_BEAM_POINTS])
    if kept.sum() < _MIN_POINTS / 2:
        raise RigFitError(f"has too few beams with {_MIN_BEAM_POINTS} points")
    beam = np.unique(returns.beam[kept], return_inverse=True)[1]
    cone_fit = fit_cones(origin, returns.xyz[kept], beam, returns.distance_m[kept])
    inlier_fraction = float(cone_fit.inlier.sum() / len(kept))
    _validate_fit(cone_fit, inlier_fraction, returns.xyz[kept][cone_fit.inlier])

    # Points that share a corrupt `ray` value do not lie on a single cone.
    inlier_counts = np.bincount(beam, cone_fit.inlier)
    is_beam = (inlier_counts >= _MIN_BEAM_POINTS) & (inlier_counts > np.bincount(beam) / 2)
    if not is_beam.any():
        raise RigFitError("has no beam whose points lie on one cone")
    if rejected_count := len(beam_ids) - int(is_beam.sum()):
        notes.append(
            f"Left out {rejected_count} of the beams of {name}: too few of their points lie on one cone."
        )
    max_distance_m = returns.distance_m[kept][cone_fit.inlier].max()
    steps, noise_m = estimate_azimuth_steps(returns), estimate_range_noise(returns)
    measured = {
        "noise_m": noise_m,
        "max_range_m": None if is_cropped else float(np.ceil(max_distance_m / 5) * 5),
    }
    if missing_keys := [
        key for key, value in (("azimuth_steps", steps), ("noise_m", noise_m)) if value is None
    ]:
        notes.append(
            f"The returns of {name} do not show `{'` or `'.join(missing_keys)}`, so a default stands in."
        )
    sensor = Sensor(
        name=name,
        origin=_round_vector(cone_fit.origin, 3),
        up=_round_vector(cone_fit.up, 5),
        elevations_deg=tuple(np.sort(cone_fit.elevation_deg[is_beam]).round(3).tolist()),
        azimuth_steps=steps or _DEFAULT_AZIMUTH_STEPS,
        **{key: value for key, value in measured.items() if value is not None},
    )
    errors = (
        inlier_fraction,
        cone_fit.range_residual_m,
        cone_fit.cone_residual_deg,
        cone_fit.standard_error_m,
    )
    return sensor, SensorFit(name, len(kept), *(round(error, 4) for error in errors))


def _validate_fit(cone_fit: ConeFitResult, inlier_fraction: float, inliers: Floats) -> None:
    if cone_fit.cone_residual_deg > _MAX_CONE_RESIDUAL_DEG:
        raise RigFitError(
            f"has points {cone_fit.cone_residual_deg:.2f} degrees off their beams' cones, so `ray` is "
            "probably not the beam index"
        )
    if cone_fit.range_residual_m > _MAX_RANGE_RESIDUAL_M or inlier_fraction < _MIN_INLIER_FRACTION:
        raise RigFitError(
            f"fits poorly: {inlier_fraction:.0%} of its points are inliers, with a range residual of "
            f"{100 * cone_fit.range_residual_m:.1f} cm"
        )
    centre, normal = fit_plane(inliers)
    if (
        cone_fit.cone_residual_deg > _MAX_PLANAR_CONE_RESIDUAL_DEG
        and np.std((inliers - centre) @ normal) < _PLANAR_STD_M
    ):
        # The origin would be biased towards the ground by more than its standard error.
        raise RigFitError(
            "observes only flat ground, and its beam jitter is too large to estimate its height"
        )
    if not cone_fit.standard_error_m <= _MAX_STANDARD_ERROR_M:
        raise RigFitError(
            f"is underconstrained by the scene: its origin's standard error is "
            f"{100 * cone_fit.standard_error_m:.1f} cm"
        )


def _estimate_ground_z(heights: Floats, lowest_sensor_z: float) -> float:
    """Return the median height of the densest `_GROUND_LAYER_M` layer below the sensors."""
    below = np.sort(heights[heights < lowest_sensor_z - _GROUND_LAYER_M])
    if len(below) < _MIN_POINTS / 2:
        raise RigFitError("too few points in the track's range lie below the sensors to estimate ground_z")
    ends = np.searchsorted(below, below + _GROUND_LAYER_M)
    start = int(np.argmax(ends - np.arange(len(below))))
    return round(float(np.median(below[start : ends[start]])), 2)


def _round_vector(values: Floats, decimals: int) -> Vector:
    x, y, z = (values.round(decimals) + 0.0).tolist()  # adding zero turns -0.0 into 0.0
    return x, y, z
