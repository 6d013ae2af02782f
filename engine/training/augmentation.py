"""Global augmentations: random flips, rotations, scalings and translations of a cloud and its boxes."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from engine.geometry.views import View, apply_view, invert_view
from engine.training.schema import FlipStep, RotationStep, ScalingStep, TranslationStep
from guards.clouds import Cloud

_BoxArray = NDArray[np.float64]
_FLIP_VIEWS: dict[str, View] = {"x": "fy", "y": "fx"}  # OpenPCDet's flip "along x" negates y


def apply_global_augmentation(
    cloud: Cloud,
    boxes: _BoxArray,
    step: FlipStep | RotationStep | ScalingStep | TranslationStep,
    rng: Generator,
) -> tuple[Cloud, _BoxArray]:
    """Return the cloud and its (N, 7) boxes after one random `step`. The inputs are not modified."""
    if isinstance(step, FlipStep):
        for axis in step.along_axis_list:
            if rng.random() < 0.5:
                cloud, boxes = apply_view(cloud, _FLIP_VIEWS[axis]), invert_view(boxes, _FLIP_VIEWS[axis])
        return cloud, boxes
    if isinstance(step, RotationStep):
        return _apply_similarity_transform(cloud, boxes, angle=_sample_uniform(step.world_rot_angle, rng))
    if isinstance(step, ScalingStep):
        return _apply_similarity_transform(cloud, boxes, scale=_sample_uniform(step.world_scale_range, rng))
    return _apply_similarity_transform(
        cloud, boxes, shift=tuple(rng.normal(0, step.noise_translate_std).tolist())
    )


def _sample_uniform(limits: tuple[float, float], rng: Generator) -> float:
    return rng.uniform(min(limits), max(limits))


def _apply_similarity_transform(
    cloud: Cloud,
    boxes: _BoxArray,
    angle: float = 0.0,
    scale: float = 1.0,
    shift: tuple[float, ...] = (0, 0, 0),
) -> tuple[Cloud, _BoxArray]:
    """Rotate about z by `angle` in radians, scale, then translate by `shift` in metres."""
    cos, sin = scale * float(np.cos(angle)), scale * float(np.sin(angle))
    cloud, boxes = cloud.copy(), boxes * [1, 1, 1, scale, scale, scale, 1] + [0, 0, 0, 0, 0, 0, angle]
    for array in (cloud, boxes):
        x, y, z = array[:, :3].T
        # One assignment, because x, y and z are views of `array`.
        array[:, 0], array[:, 1], array[:, 2] = (
            cos * x - sin * y + shift[0],
            sin * x + cos * y + shift[1],
            scale * z + shift[2],
        )
    return cloud, boxes
