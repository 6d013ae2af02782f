"""Count and size priors for each kind of road user."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from engine.datasets.classes import ROAD_USER_KINDS, RoadUserKind, find_class_for_kind, find_road_user_kind
from engine.simulation.site.model import ClassPrior, Site, SizeMode
from engine.utils.arrays import Floats
from guards.errors import InputError, suggest_closest_match

Priors = dict[RoadUserKind, ClassPrior]
MAX_OBJECTS_PER_FRAME = 500
_MAX_DEVIATION_STDS = 2.5

# Approximate values for a busy European junction. A two-wheeler's box includes its rider.
DEFAULT_PRIORS: Priors = {
    "person": ClassPrior(10, (SizeMode((0.76, 0.74, 1.76), (0.08, 0.06, 0.1)),)),
    "car": ClassPrior(20, (SizeMode((4.5, 1.97, 1.62), (0.33, 0.09, 0.13)),)),
    "bicycle": ClassPrior(2, (SizeMode((1.8, 0.72, 1.78), (0.1, 0.06, 0.08)),)),
    "motorcycle": ClassPrior(0.6, (SizeMode((2.15, 0.9, 1.68), (0.15, 0.07, 0.07)),)),
    "bus": ClassPrior(0.4, (SizeMode((12.0, 2.75, 3.25), (0.6, 0.08, 0.1)),)),
    "truck": ClassPrior(
        1.6,
        (SizeMode((6.8, 2.45, 3.0), (0.5, 0.1, 0.2), 0.6), SizeMode((11.5, 2.7, 3.6), (0.8, 0.1, 0.2), 0.4)),
    ),
    "van": ClassPrior(1.6, (SizeMode((5.5, 2.15, 2.35), (0.45, 0.08, 0.2)),)),
}


def resolve_priors(
    classes: Sequence[str],
    site: Site,
    kinds: Sequence[RoadUserKind] = ROAD_USER_KINDS,
    counts: Mapping[str, float] | None = None,
    defaults: Priors = DEFAULT_PRIORS,
) -> Priors:
    """Return priors for the kinds that the track labels.

    `counts` overrides `site`, which overrides `defaults`.
    """
    requested: dict[RoadUserKind, float] = {}
    for class_name, count in (counts or {}).items():
        if not 0 <= count <= MAX_OBJECTS_PER_FRAME:
            raise InputError(
                f"The count of {class_name} must be from 0 to {MAX_OBJECTS_PER_FRAME}, got {count}."
            )
        requested |= _split_count_by_kind(count, class_name, classes, defaults) or {
            _resolve_kind(class_name, classes): count
        }
    priors: Priors = {}
    for kind in ROAD_USER_KINDS:
        if (name := find_class_for_kind(kind, classes)) is None or not (kind in kinds or kind in requested):
            continue
        site_prior = site.classes.get(name, ClassPrior())
        base_count = (
            defaults[kind].per_frame
            if site_prior.per_frame is None
            else _split_count_by_kind(site_prior.per_frame, name, classes, defaults)[kind]
        )
        # The sizes and curve of a merged class, such as pedestrians with riders, apply only to its main kind.
        site_prior = site_prior if find_road_user_kind(name) == kind else ClassPrior()
        priors[kind] = replace(
            site_prior,
            per_frame=requested.get(kind, base_count),
            sizes=site_prior.sizes or defaults[kind].sizes,
        )
    if not priors:
        raise InputError(f"None of the track's classes ({', '.join(classes)}) is one that can be simulated.")
    return priors


def map_kinds_to_classes(priors: Priors, classes: Sequence[str]) -> dict[RoadUserKind, str]:
    return {kind: name for kind in priors if (name := find_class_for_kind(kind, classes))}


def _split_count_by_kind(
    count: float, name: str, classes: Sequence[str], defaults: Priors
) -> dict[RoadUserKind, float]:
    """Distribute a class's count over the kinds that it includes, in the proportions of `defaults`."""
    default_counts = {
        kind: defaults[kind].per_frame or 0
        for kind in ROAD_USER_KINDS
        if (class_name := find_class_for_kind(kind, classes)) and class_name.lower() == name.lower()
    }
    return {kind: count * (weight / sum(default_counts.values())) for kind, weight in default_counts.items()}


def _resolve_kind(name: str, classes: Sequence[str]) -> RoadUserKind:
    kind = find_road_user_kind(name)
    if kind is None or find_class_for_kind(kind, classes) is None:
        supported = [candidate for candidate in ROAD_USER_KINDS if find_class_for_kind(candidate, classes)]
        raise InputError(
            f"'{name}' cannot be simulated on this track. {suggest_closest_match(name, supported)}"
        )
    return kind


def sample_sizes(modes: Sequence[SizeMode], count: int, rng: Generator) -> Floats:
    """Sample `(N, 3)` lengths, widths and heights in metres, with positively correlated deviations."""
    weights = np.array([mode.share for mode in modes])
    mode_indices = rng.choice(len(modes), count, p=weights / weights.sum())
    size, std = (
        np.array([(mode.size_m, mode.spread_m) for mode in modes])[mode_indices, column] for column in (0, 1)
    )
    deviation = 0.6 * rng.standard_normal((count, 1)) + 0.8 * rng.standard_normal((count, 3))
    sizes: Floats = np.maximum(
        size + std * deviation.clip(-_MAX_DEVIATION_STDS, _MAX_DEVIATION_STDS), size / 2
    )
    return sizes


def compute_mean_size(modes: Sequence[SizeMode]) -> Floats:
    mean: Floats = np.average([mode.size_m for mode in modes], 0, [mode.share for mode in modes])
    return mean
