"""Estimation of the azimuth step and the range noise from a beam's consecutive returns."""

import numpy as np

from engine.io.lumpi_ply import AZIMUTH_STEP_DEG
from engine.simulation.site.cones import estimate_robust_scale
from engine.simulation.site.ranged_sample import SensorReturns

_MIN_SAMPLES = 100
_MAX_GAP_STEPS = 8
_MAX_RANGE_M, _MAX_TRIPLET_SPAN_DEG = 25.0, 2.5


def estimate_azimuth_steps(returns: SensorReturns) -> int | None:
    """Estimate the azimuth steps per revolution, or return None if the data is insufficient.

    Subsampling and dropouts leave gaps, but every gap is an integer multiple of the step.
    """
    gaps = np.diff(returns.triplet_azimuth_deg).ravel()
    gaps = gaps[gaps > 1.5 * AZIMUTH_STEP_DEG]  # exclude second returns of the same pulse
    if len(gaps) < _MIN_SAMPLES:
        return None
    step = gaps[gaps < 1.5 * np.quantile(gaps, 0.03)].mean()
    gaps = gaps[gaps < (_MAX_GAP_STEPS + 0.5) * step] / step
    is_multiple = np.abs(gaps - np.rint(gaps)) < 0.2
    if is_multiple.mean() < 0.8:
        return None
    steps = round(360 / step * np.rint(gaps[is_multiple]).sum() / gaps[is_multiple].sum())
    return steps if steps >= 8 else None


def estimate_range_noise(returns: SensorReturns) -> float | None:
    """Estimate the range noise in metres, or return None if the data is insufficient.

    The error is a near return's deviation from the line between its two neighbours, so it includes surface
    roughness.
    """
    azimuth, distance = returns.triplet_azimuth_deg, returns.triplet_distance_m
    width = azimuth[:, 2] - azimuth[:, 0]
    usable = (
        (np.diff(azimuth).min(axis=1) > 0) & (width < _MAX_TRIPLET_SPAN_DEG) & (distance[:, 1] < _MAX_RANGE_M)
    )
    if usable.sum() < _MIN_SAMPLES:
        return None
    fraction = (azimuth[usable, 1] - azimuth[usable, 0]) / width[usable]
    weights = np.column_stack([fraction - 1, np.ones_like(fraction), -fraction])
    errors = (weights * distance[usable]).sum(axis=1) / np.linalg.norm(weights, axis=1)
    noise = float(np.sqrt(np.mean(errors[np.abs(errors) <= 4 * estimate_robust_scale(errors)] ** 2)))
    return round(noise, 3) if noise < 0.2 else None
