"""Meshes of people and two-wheelers in random poses, facing +x with their base at z = 0."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from engine.simulation.meshes.primitives import (
    Triangles,
    build_cuboid,
    build_ellipsoid,
    build_tube,
    build_wheel,
    build_wheel_rim,
)

_THIGH_M, _SHIN_M, _UPPER_ARM_M, _FOREARM_M = 0.45, 0.45, 0.30, 0.33
_SIDES = (1, -1)
Joint = NDArray[np.float64]


def build_pedestrian(rng: Generator) -> Triangles:
    """Build a standing or walking person at a random gait phase, sometimes with a rucksack or bag."""
    stride = rng.uniform(0.15, 0.36) * np.sin(rng.uniform(0, 2 * np.pi)) * (rng.random() > 0.2)
    hip, width_scale = np.array([0, 0, 0.96 - 0.3 * stride**2]), rng.uniform(0.9, 1.3)
    feet = [(side * stride, side * 0.1, 0.06 + 0.25 * max(-side * stride, 0)) for side in _SIDES]
    hands = [(0.05 - 0.7 * side * stride, side * 0.24 * width_scale, 0.87) for side in _SIDES]
    if rng.random() < 0.25:  # holding a phone
        hands[0] = (0.27, 0.08, 1.25)
    parts = [_build_human(hip, rng.uniform(0, 0.12), width_scale, feet, hands)]
    if (luggage_draw := rng.random()) < 0.25:
        parts.append(build_cuboid((-0.3, -0.15, 1.02), (-0.08, 0.15, 1.45)))
    elif luggage_draw < 0.4:
        parts.append(
            build_cuboid(np.add(hands[1], (-0.16, -0.06, -0.4)), np.add(hands[1], (0.16, 0.05, -0.05)))
        )
    return np.concatenate(parts)


def build_bicycle_rider(rng: Generator) -> Triangles:
    """Build a rider with a random lean and crank angle, without the bicycle."""
    crank_angle, lean = rng.uniform(0, 2 * np.pi), rng.uniform(0.15, 0.8)
    feet = [
        (-0.1 + side * 0.17 * np.cos(crank_angle), side * 0.14, 0.36 + side * 0.17 * np.sin(crank_angle))
        for side in _SIDES
    ]
    hands = [(0.36, side * 0.26, 1.05) for side in _SIDES]
    return _build_human(np.array([-0.28, 0, 1.02]), lean, rng.uniform(0.9, 1.2), feet, hands)


def build_cyclist(rng: Generator) -> Triangles:
    rear, crank, saddle = (-0.54, 0, 0.34), (-0.1, 0, 0.3), (-0.28, 0, 0.94)
    head, front = (0.36, 0, 0.95), (0.54, 0, 0.34)
    frame_tubes = (
        (rear, crank),
        (rear, saddle),
        (crank, saddle),
        (crank, head),
        (saddle, head),
        (head, front),
    )
    parts = [
        build_wheel_rim(-0.54, 0.34, 0.03),
        build_wheel_rim(0.54, 0.34, 0.03),
        build_tube((0.36, -0.3, 1.03), (0.36, 0.3, 1.03), 0.02),
    ]
    parts += [build_tube(start, end, 0.025, sides=4) for start, end in frame_tubes]
    if rng.random() < 0.35:  # panniers
        parts.append(build_cuboid((-0.78, -0.2, 0.42), (-0.42, 0.2, 0.76)))
    return np.concatenate([*parts, build_bicycle_rider(rng)])


def build_motorcycle_rider(rng: Generator) -> Triangles:
    feet = [(rng.uniform(-0.15, 0.2), side * 0.27, 0.33) for side in _SIDES]
    hands = [(0.42, side * 0.33, 1.06) for side in _SIDES]
    return _build_human(
        np.array([-0.22, 0, 0.9]), rng.uniform(0.1, 0.65), rng.uniform(1.1, 1.35), feet, hands, 0.13
    )


def build_motorcyclist(rng: Generator) -> Triangles:
    parts = [
        build_wheel(-0.72, 0, 0.31, 0.17),
        build_wheel(0.74, 0, 0.31, 0.12),
        build_cuboid((-0.45, -0.19, 0.2), (0.38, 0.19, 0.6)),
        build_tube((-0.95, 0, 0.78), (0.45, 0, 0.78), (0.08, 0.14, 0.13, 0.21, 0.15)),
        build_tube((0.74, 0, 0.31), (0.45, 0, rng.uniform(1.0, 1.3)), (0.08, 0.09, rng.uniform(0.1, 0.24))),
        build_tube((0.42, -0.38, 1.04), (0.42, 0.38, 1.04), 0.025),
    ]
    if rng.random() < 0.3:  # a top box
        parts.append(build_cuboid((-1.02, -0.2, 0.86), (-0.65, 0.2, 1.15)))
    return np.concatenate([*parts, build_motorcycle_rider(rng)])


def _build_human(
    hip: Joint, lean: float, width_scale: float, feet: ArrayLike, hands: ArrayLike, head_radius: float = 0.1
) -> Triangles:
    spine = np.array([np.sin(lean), 0, np.cos(lean)])
    neck = hip + 0.54 * spine
    parts = [
        build_tube(
            hip - 0.06 * spine, neck, width_scale * np.array([0.16, 0.17, 0.16, 0.19, 0.15]), depth=0.68
        ),
        build_ellipsoid(neck + 0.04 * spine + (0.02, 0, 0.1), head_radius, 0.28),
    ]
    for side, foot, hand in zip(_SIDES, np.asarray(feet), np.asarray(hands), strict=True):
        shoulder = neck - 0.07 * spine + (0, side * 0.19 * width_scale, 0)
        parts += _build_limb(
            hip + np.array([0, side * 0.09, 0]), foot, _THIGH_M + _SHIN_M, 1, 0.085 * width_scale
        )
        parts += _build_limb(shoulder, hand, _UPPER_ARM_M + _FOREARM_M, -1, 0.052 * width_scale)
        parts.append(build_cuboid(np.add(foot, (-0.07, -0.05, -0.06)), np.add(foot, (0.17, 0.05, 0.02))))
    return np.concatenate(parts)


def _build_limb(root: Joint, tip: Joint, length: float, bend: int, radius: float) -> list[Triangles]:
    """Build two segments of equal length. `bend` is 1 for a knee (forward) and -1 for an elbow (backward)."""
    span = tip - root
    outward = bend * np.cross(span, (0, 1, 0))
    joint_offset = np.sqrt(max(length**2 - float(span @ span), 0)) / 2
    joint = root + span / 2 + joint_offset * outward / np.linalg.norm(outward)
    return [
        build_tube(root, joint, (radius, 0.8 * radius), sides=6),
        build_tube(joint, tip, (0.8 * radius, 0.6 * radius), sides=6),
    ]
