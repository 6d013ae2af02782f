"""Plausibility checks of label sizes by object class."""

import numpy as np
from numpy.typing import NDArray

from engine.datasets.classes import ROAD_USER_KINDS, RoadUserKind, find_class_for_kind
from engine.experiments.analysis.evaluation_split import EvaluationSplit
from guards.track import Track

# Minimum and maximum (length, width, height). The ranges include children and a twin's small actors.
_SIZES_M: dict[RoadUserKind, tuple[tuple[float, float, float], tuple[float, float, float]]] = {
    "person": ((0.15, 0.15, 0.7), (1.6, 1.5, 2.5)),
    "bicycle": ((1.0, 0.25, 0.6), (3.0, 1.4, 2.5)),
    "motorcycle": ((1.1, 0.35, 0.7), (3.0, 1.5, 2.5)),
    "car": ((2.0, 1.1, 0.9), (6.5, 2.7, 2.6)),
    "van": ((3.0, 1.3, 1.3), (8.5, 3.0, 3.5)),
    "truck": ((3.5, 1.4, 1.5), (26.0, 3.8, 5.2)),
    "bus": ((5.0, 1.6, 1.8), (26.0, 3.8, 5.2)),
}


def is_plausible(sizes: NDArray[np.float64], class_name: str, track: Track) -> NDArray[np.bool_] | None:
    """Return a mask over `(N, 3)` sizes in metres, or None for a class without size limits."""
    limits = [
        _SIZES_M[kind] for kind in ROAD_USER_KINDS if find_class_for_kind(kind, track.classes) == class_name
    ]
    if not limits:
        return None
    plausible: NDArray[np.bool_] = np.any(
        [((sizes >= low) & (sizes <= high)).all(axis=1) for low, high in limits], 0
    )
    return plausible


def check_label_plausibility(eval_split: EvaluationSplit, class_name: str) -> str | None:
    """Return the reason why a class's labels on this split are unusable for fitting, or None."""
    plausible = is_plausible(eval_split.truth[class_name].box[:, 3:6], class_name, eval_split.track)
    if plausible is None or 2 * plausible.sum() >= len(plausible):
        return None
    return f"most of its labels in '{eval_split.name}' have an implausible size. See `engine audit split`."
