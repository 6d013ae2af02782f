"""Colours for the plot and the 3D viewer. Points are desaturated so that boxes contrast with them."""

import zlib

import numpy as np
from numpy.typing import NDArray

from engine.datasets.classes import RoadUserKind, find_road_user_kind

BACKGROUND = (0.04, 0.045, 0.06)
HEIGHT_RAMP = ((0.36, 0.48, 0.74), (0.6, 0.78, 0.82), (0.9, 0.9, 0.82), (0.8, 0.68, 0.48))  # low to high
_MAX_HEIGHT_SPAN_M = 5.0  # a wider range would give objects the same colour as the ground
_COLOUR_BY_KIND: dict[RoadUserKind, str] = {
    "person": "ff4d4d", "car": "35e06b", "bicycle": "ffe433", "motorcycle": "ff5ce1",
    "bus": "a884ff", "truck": "ff9526", "van": "21d4fd",
}  # fmt: skip
_FALLBACK_COLOURS = ("ffffff", "ffc2cf", "c8ffa8", "bcd0ff")


def get_class_colours(names: NDArray[np.str_]) -> NDArray[np.float64]:
    """Return `(N, 3)` RGB values in [0, 1]. Synonyms of a class share one colour in every plot."""
    unique_names, inverse = np.unique(names, return_inverse=True)
    colours = (
        np.array([list(bytes.fromhex(_get_hex_colour(name))) for name in unique_names.tolist()], np.float64)
        / 255
    )
    return colours.reshape(-1, 3)[inverse]


def compute_height_range(z: NDArray[np.float32]) -> tuple[float, float]:
    """Return the heights, in metres, at the two ends of the colour ramp."""
    low, high = np.quantile(z, (0.02, 0.99)).tolist()
    return low, low + min(max(high - low, 1.0), _MAX_HEIGHT_SPAN_M)


def get_height_colours(z: NDArray[np.floating], height_range: tuple[float, float]) -> NDArray[np.float64]:
    """Return `(N, 3)` RGB values in [0, 1] for `(N,)` heights."""
    stops = np.linspace(*height_range, len(HEIGHT_RAMP))
    return np.column_stack([np.interp(z, stops, channel) for channel in zip(*HEIGHT_RAMP, strict=True)])


def _get_hex_colour(name: str) -> str:
    kind = find_road_user_kind(name)
    return (
        _COLOUR_BY_KIND[kind]
        if kind
        else _FALLBACK_COLOURS[zlib.crc32(name.lower().encode()) % len(_FALLBACK_COLOURS)]
    )
