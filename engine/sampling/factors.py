"""Repeat factors and frame probabilities. Equation numbers refer to the GA-EIRFS paper."""

from dataclasses import dataclass

import numpy as np

from engine.sampling.class_counts import ClassCounts
from engine.structures.sampling import Method, Sampling
from engine.utils.arrays import Floats

_MIN_RANGE = 1e-9  # a smaller range is rounding error, which min-max scaling would amplify


@dataclass(frozen=True, eq=False)
class ClassGeometry:
    """Means over each class's instances, as (classes,) arrays."""

    points: Floats
    points_per_m2: Floats
    entropy: Floats  # in nats; NaN where no instance has enough points


def compute_frequency_terms(class_counts: ClassCounts, method: Method, threshold: float) -> Floats:
    """Return q (equation 1) for each class. RFS uses only the frame frequency."""
    frame_frequency = class_counts.frame_counts / len(class_counts.counts)
    instance_frequency = class_counts.instance_counts / class_counts.instance_counts.sum()
    frequency: Floats = frame_frequency if method == "rfs" else np.sqrt(frame_frequency * instance_frequency)
    return np.sqrt(threshold / frequency)


def compute_geometry_components(geometry: ClassGeometry) -> Floats:
    """Return D, H and S (equations 2 to 4), shaped (3, classes).

    Scaling a negated value gives 1 minus the scaled value.
    """
    difficulty_terms = -np.log1p(geometry.points), geometry.entropy, -geometry.points_per_m2
    return np.array([_scale_min_max(term) for term in difficulty_terms])


def _scale_min_max(values: Floats) -> Floats:
    """Scale to [0, 1], or return zeros if all values are equal. NaN becomes the mean of the others."""
    is_known = ~np.isnan(values)
    if not is_known.any() or np.ptp(values[is_known]) < _MIN_RANGE:
        return np.zeros_like(values)
    scaled: Floats = (values - values[is_known].min()) / np.ptp(values[is_known])
    return np.where(is_known, scaled, float(scaled[is_known].mean()))


def compute_log_repeat_factors(sampling: Sampling, frequency: Floats, score: Floats | float) -> Floats:
    """Return ln r (equation 6), since r itself can overflow. `score` is G, or 0 for E-IRFS."""
    if sampling.method == "uniform":
        return np.zeros_like(frequency)
    if sampling.method in ("rfs", "irfs"):
        return np.log(np.maximum(frequency, 1))
    return sampling.alpha * frequency * (1 + sampling.beta * score)


def compute_frame_probabilities(class_counts: ClassCounts, log_factors: Floats) -> Floats:
    """Return normalised frame weights. A frame's weight is its largest class factor, or 1 if empty."""
    log_weights = np.where(class_counts.counts > 0, log_factors, 0).max(axis=1, initial=0)
    weights: Floats = np.exp(log_weights - log_weights.max())
    return weights / float(weights.sum())


def compute_exposures(class_counts: ClassCounts, probabilities: Floats) -> Floats:
    """Return each class's expected instance count per epoch, relative to uniform sampling."""
    return len(probabilities) * (probabilities @ class_counts.counts) / class_counts.instance_counts
