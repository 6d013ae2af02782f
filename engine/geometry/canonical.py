"""Canonical rounding of boxes and scores, so that components are bit-identical across machines."""

import numpy as np
from numpy.typing import NDArray

from guards.boxes import Boxes

_GEOMETRY_DECIMALS = 6
_SCORE_STEPS = 10**12
_MAX_SCORE = 1e3  # float64 resolves every step up to this value
_MIN_MULTIPLIER = 1e-6
MIN_RESCALED_SCORE = 0.001


def round_geometry(box: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.round(box, _GEOMETRY_DECIMALS) + 0.0  # adding zero turns -0.0 into 0.0


def replace_geometry(boxes: Boxes, box: NDArray[np.float64]) -> Boxes:
    """Return `boxes` with the (N, 7) geometry `box`. Only values that changed are rounded."""
    return boxes.replace_columns(box=np.where(box == boxes.box, boxes.box, round_geometry(box)))


def argsort_scores(score: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the row indices by descending score, with ties in file order."""
    return np.argsort(-score, kind="stable")


def break_score_ties(
    score: NDArray[np.float64], order: NDArray[np.int64] | None = None
) -> NDArray[np.float64]:
    """Quantise scores to steps of 1e-12, and adjust them minimally to decrease strictly along `order`."""
    ascending = (argsort_scores(score) if order is None else order)[::-1]
    offsets = np.arange(len(score))
    steps = np.rint(np.clip(score[ascending], 0, _MAX_SCORE) * _SCORE_STEPS).astype(np.int64)
    # Raising a score keeps it above any threshold that it met. Scores are lowered only to stay <= 1.
    base_steps = np.maximum.accumulate(steps - offsets)
    if steps.max(initial=0) <= _SCORE_STEPS:
        base_steps = np.minimum(base_steps, _SCORE_STEPS - len(score) + 1)
    result = np.empty(len(score))
    result[ascending] = (base_steps + offsets) / _SCORE_STEPS
    return result


def multiply_scores(boxes: Boxes, multiplier: NDArray[np.float64]) -> Boxes:
    """Multiply the scores by the (N,) `multiplier`, clamped above zero to preserve their order."""
    return boxes.replace_columns(
        score=break_score_ties(boxes.score * np.maximum(multiplier, _MIN_MULTIPLIER))
    )


def rescale_scores(score: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    """Map the scores linearly onto [low, high]."""
    if not len(score) or score.min() == score.max():
        return np.full(len(score), high)
    return np.interp(score, (score.min(), score.max()), (low, high))


def is_in_unit_interval(score: NDArray[np.float64]) -> bool:
    return bool(((score >= 0) & (score <= 1)).all())


def normalise_scores(boxes: Boxes) -> Boxes:
    """Map the scores into [0, 1], preserving order and ties so that the server's AP is unchanged."""
    distinct, inverse = np.unique(boxes.score, return_inverse=True)
    return boxes.replace_columns(
        score=break_score_ties(rescale_scores(distinct, MIN_RESCALED_SCORE, 1.0), argsort_scores(distinct))[
            inverse
        ]
    )
