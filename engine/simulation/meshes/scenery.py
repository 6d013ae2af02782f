"""Parts of the static scenery that the junction and street layouts share."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from engine.simulation.meshes.primitives import Triangles, build_foliage
from engine.utils.arrays import Floats

_KERB_HALF_WIDTH_M = 0.01


class Prop(NamedTuple):
    """A static object, with its origin at the centre of its base."""

    footprint_m: tuple[float, float]  # length and width that road users must not overlap
    triangles: Triangles


def build_tree_crown(rng: Generator, radius: float, trunk_height: float, leaf_m: float) -> Triangles:
    half_height = 0.8 * radius
    centre = np.array([0, 0, trunk_height + half_height])
    crown: Triangles = build_foliage(rng, (radius, radius, half_height), leaf_m) + centre
    return crown


def compute_kerb_lines(offsets_m: ArrayLike) -> Floats:
    """Return two closely spaced grid lines per kerb offset, which make a step in the ground mesh."""
    lines: Floats = np.add.outer(offsets_m, (-_KERB_HALF_WIDTH_M, _KERB_HALF_WIDTH_M)).ravel()
    return lines
