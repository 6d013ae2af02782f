"""Selection of the scale factors for each of a twin's classes."""

from collections.abc import Mapping

import numpy as np

from engine.datasets.classes import RoadUserKind, find_road_user_kind
from engine.datasets.dataset import Dataset
from engine.simulation.site.class_priors import DEFAULT_PRIORS, compute_mean_size
from engine.simulation.site.model import Site
from engine.simulation.twin.repair import TWO_WHEELERS, RepairRule
from engine.structures.labels import Labels
from engine.utils.arrays import Floats
from guards.errors import InputError, format_truncated_list, suggest_closest_match

Scale = float | Mapping[str, float] | None
CLASS_WILDCARD = "*"
_SAMPLED_FRAMES = 200
_MIN_SCALE, _MAX_SCALE = 0.25, 4.0
# Kinds with low real-world size variance, in order of preference.
_REFERENCE_KINDS: tuple[RoadUserKind, ...] = ("car", "van", "bus", "person")


def build_repair_rules(
    twin: Dataset, names: Mapping[str, str], site: Site, scale: Scale
) -> dict[str, RepairRule]:
    """Return a rule per key of `names`, which maps twin class names to track class names.

    A rule's scale comes from `scale`, else the site's mean size, else a global estimate.
    """
    step = max(len(twin.frames) // _SAMPLED_FRAMES, 1)
    sample = Labels.concatenate_labels(
        [twin.load_labels(frame) or Labels.from_arrays() for frame in twin.frames[::step]]
    )
    sizes = {name: sample.box[sample.name == name, 3:6] for name in names}
    user_factors = _resolve_user_factors(scale, names)
    rules = {}
    for name, new_name in names.items():
        factors: Floats | float | None = user_factors.get(name) or _compute_site_factors(
            name, new_name, sizes[name], site
        )
        factors = np.broadcast_to(
            _estimate_global_scale(twin, names, sizes, site) if factors is None else factors, 3
        )
        if not ((factors >= _MIN_SCALE) & (factors <= _MAX_SCALE)).all():
            raise InputError(
                f"{name} of '{twin.name}' would be scaled by {factors.round(2).tolist()}, outside "
                f"{_MIN_SCALE} to {_MAX_SCALE}. Check that its sizes are in metres, or give --scale."
            )
        length, width, height = factors.round(6).tolist()
        rules[name] = RepairRule(
            new_name, find_road_user_kind(name) or find_road_user_kind(new_name), (length, width, height)
        )
    return rules


def _resolve_user_factors(scale: Scale, names: Mapping[str, str]) -> dict[str, float]:
    """Return the user's factor per twin class. Keys may be twin or track class names."""
    factors = {} if scale is None else dict(scale) if isinstance(scale, Mapping) else {CLASS_WILDCARD: scale}
    user_factors: dict[str, float] = {}
    for key in sorted(factors, key=lambda key: key != CLASS_WILDCARD):
        if not _MIN_SCALE <= factors[key] <= _MAX_SCALE:
            raise InputError(
                f"--scale cannot be {factors[key]}. Give a factor from {_MIN_SCALE} to {_MAX_SCALE}."
            )
        matches = [
            old for old, new in names.items() if key.lower() in (CLASS_WILDCARD, old.lower(), new.lower())
        ]
        if not matches:
            raise InputError(
                f"--scale names '{key}', which the twin lacks. {suggest_closest_match(key, names)}"
            )
        user_factors |= dict.fromkeys(matches, float(factors[key]))
    return user_factors


def _compute_site_factors(name: str, new_name: str, sizes: Floats, site: Site) -> Floats | None:
    prior, kind = site.classes.get(new_name), find_road_user_kind(name) or find_road_user_kind(new_name)
    # The prior of a merged class, such as trucks with vans, describes only its main kind.
    if prior is None or not prior.sizes or not len(sizes) or kind != find_road_user_kind(new_name):
        return None
    # The proportions of the length modes differ between twin and site, so derive length from width and
    # height.
    ratios: Floats = compute_mean_size(prior.sizes) / sizes.mean(axis=0)
    if len(prior.sizes) > 1:
        ratios[0] = np.sqrt(ratios[1] * ratios[2])
    # A real two-wheeler's width and height are determined by its rider.
    return ratios[:1] if kind in TWO_WHEELERS else ratios


def _estimate_global_scale(
    twin: Dataset, names: Mapping[str, str], sizes: Mapping[str, Floats], site: Site
) -> float:
    for kind in _REFERENCE_KINDS:
        for name in (
            name
            for name in names
            if find_road_user_kind(name) == kind or find_road_user_kind(names[name]) == kind
        ):
            if len(sizes[name]):
                prior = site.classes.get(names[name]) if find_road_user_kind(names[name]) == kind else None
                real_size = compute_mean_size(
                    prior.sizes if prior and prior.sizes else DEFAULT_PRIORS[kind].sizes
                )
                return float(np.cbrt((real_size / np.median(sizes[name], axis=0)).prod()))
    raise InputError(
        f"'{twin.name}' has no {format_truncated_list(_REFERENCE_KINDS)} to estimate its scale from. Give "
        "--scale: 1.28 for UT-LUMPI, or 1 to keep the sizes."
    )
