"""Views for test-time augmentation: flips, rotations and z shifts of a cloud, and their inverses on boxes."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from guards.errors import InputError

View = str
FLIPS: tuple[View, ...] = ("id", "fx", "fy", "fxy")
_NUMBER_PATTERN = r"[+-]?[0-9]{1,3}(?:\.[0-9]{1,6})?"
_VIEW_PATTERN = re.compile(
    rf"(?:id|f(x|y|xy))?(?:(?:^|_)yaw({_NUMBER_PATTERN}))?(?:(?:^|_)z({_NUMBER_PATTERN}))?"
)


class ViewTransform(NamedTuple):
    """The operations of a view, in order of application."""

    flip_axes: str
    yaw_deg: float
    z_shift_m: float


def parse_view(view: View) -> ViewTransform:
    if not view or view.startswith("_") or not (match := _VIEW_PATTERN.fullmatch(view)):
        raise InputError(
            f"'{view}' is not a view. Write one of {', '.join(FLIPS)}; a rotation in degrees, like yaw-10; "
            "a z shift in metres, like z0.2; or several in that order, like fx_yaw10."
        )
    return ViewTransform(match[1] or "", float(match[2] or 0) % 360, float(match[3] or 0))


def check_views(views: Iterable[View]) -> None:
    seen: set[ViewTransform] = set()
    for view in views:
        if (transform := parse_view(view)) in seen:
            raise InputError(f"the view {view} is listed twice. Keep one.")
        seen.add(transform)


def apply_view(points: NDArray[np.float32], view: View) -> NDArray[np.float32]:
    """Return a copy of the (N, 3+) `points`, transformed into `view`."""
    transform, transformed = parse_view(view), points.copy()
    for axis in transform.flip_axes:
        transformed[:, "xy".index(axis)] *= -1
    if transform.yaw_deg:
        transformed[:, :2] = _rotate_xy(transformed, math.radians(transform.yaw_deg))
    if transform.z_shift_m:
        transformed[:, 2] += transform.z_shift_m
    return transformed


def invert_view(boxes: NDArray[np.float64], view: View) -> NDArray[np.float64]:
    """Transform (N, 7) boxes detected in `view` back to the original cloud's coordinates."""
    transform, restored = parse_view(view), boxes.copy()
    restored[:, 2] -= transform.z_shift_m
    if transform.yaw_deg:
        restored[:, :2] = _rotate_xy(restored, -math.radians(transform.yaw_deg))
        restored[:, 6] -= math.radians(transform.yaw_deg)
    if "x" in transform.flip_axes:
        restored[:, 0] *= -1
        restored[:, 6] = np.pi - restored[:, 6]
    if "y" in transform.flip_axes:
        restored[:, [1, 6]] *= -1
    return restored


def _rotate_xy(rows: NDArray[np.floating], angle_rad: float) -> NDArray[np.float64]:
    x, y = rows[:, :2].astype(np.float64).T
    cos, sin = math.cos(angle_rad), math.sin(angle_rad)
    return np.column_stack([x * cos - y * sin, x * sin + y * cos])
