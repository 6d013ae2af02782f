"""A box has four equivalent parameterisations, 90 degrees apart. `blend` must be invariant to them."""

import math

import numpy as np
import pytest

from engine.geometry.device import CPU
from engine.stages.fusion import blend
from guards.boxes import Boxes


def blend_pair(first, second, **options):
    views = [
        Boxes.from_arrays(np.zeros(1, np.int64), np.array([box], float), np.array([0.9]))
        for box in (first, second)
    ]
    (merged,) = blend(Boxes.from_views(views), CPU, views=("id", "fx"), **options).box
    return merged


def make_equivalent_box(box, quarter_turns):
    x, y, z, length, width, height, yaw = box
    sides = (width, length) if quarter_turns % 2 else (length, width)
    return [x, y, z, *sides, height, yaw + quarter_turns * math.pi / 2]


@pytest.mark.parametrize("quarter_turns", [-3, -1, 1, 3])
@pytest.mark.parametrize("sides", [(4.5, 1.8), (1.8, 4.5), (0.8, 0.7), (0.7, 0.7)])
@pytest.mark.parametrize("yaw", [0, 0.7, -2.9])
def test_equivalent_boxes_blend_to_same_box(yaw, sides, quarter_turns):
    box = [5, 5, 0, *sides, 1.5, yaw]
    np.testing.assert_allclose(blend_pair(box, make_equivalent_box(box, quarter_turns)), box, atol=1e-6)


@pytest.mark.parametrize("quarter_turns", [0, 1, 3])
def test_corresponding_sides_and_headings_are_averaged(quarter_turns):
    second = make_equivalent_box([5, 5, 0, 4.1, 2.0, 1.5, 0.2], quarter_turns)
    merged = blend_pair([5, 5, 0, 4.5, 1.8, 1.5, 0.1], second)
    np.testing.assert_allclose(merged, [5, 5, 0, 4.3, 1.9, 1.5, 0.15], atol=1e-6)


@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_crossing_cars_do_not_blend_to_a_square(quarter_turns):
    second = make_equivalent_box([5, 5, 0, 4.5, 1.8, 1.5, 1.2], quarter_turns)
    merged = blend_pair([5, 5, 0, 4.5, 1.8, 1.5, 0], second, iou=0.1)
    np.testing.assert_allclose(merged, [5, 5, 0, 4.5, 1.8, 1.5, 0.6], atol=1e-6)
