"""Transforms that change the number of points in a frame."""

import msgspec
import numpy as np

from engine.alignment.point_hashing import deduplicate_points, hash_to_uniform
from engine.geometry.subsampling import subsample_points
from engine.structures.frames import Transform
from guards.clouds import Cloud, is_in_range, split_nulls

_CAP_STREAM = 1


class CropTransform(Transform, frozen=True, tag="Crop"):
    changes_distribution = False
    point_range: tuple[float, ...]

    def __call__(self, points: Cloud) -> Cloud:
        return np.compress(is_in_range(points, self.point_range), points, axis=0)

    def __str__(self) -> str:
        return "cropped to the range"


class SubsampleTransform(CropTransform, frozen=True, tag="Thin"):
    """A crop and order-preserving random subsample, applied only to a frame above `max_points`."""

    max_points: int = msgspec.field(name="most")
    seed: int

    def __call__(self, points: Cloud) -> Cloud:
        if len(points) <= self.max_points:
            return points
        return subsample_points(CropTransform.__call__(self, points), self.max_points, self.seed)

    def __str__(self) -> str:
        return f"thinned to {self.max_points:,} points at most"


class CapTransform(CropTransform, frozen=True, tag="Cap"):
    """A crop, deduplication and random subsample whose output is independent of point order."""

    max_points: int = msgspec.field(name="most")

    def __call__(self, points: Cloud) -> Cloud:
        nulls, returns = split_nulls(deduplicate_points(CropTransform.__call__(self, points[:, :3])))
        if (point_count := len(nulls) + len(returns)) > self.max_points:
            nulls = nulls[: round(len(nulls) * self.max_points / point_count)]
        kept = returns.take(
            np.argsort(hash_to_uniform(returns, _CAP_STREAM))[: self.max_points - len(nulls)], axis=0
        )
        return np.concatenate([kept, np.zeros_like(nulls)])

    def __str__(self) -> str:
        return f"capped at {self.max_points:,} points"


class NullReturnTransform(Transform, frozen=True, tag="Nulls"):
    """Replacement of a frame's null returns, so that they are `null_fraction` of its points in range."""

    point_range: tuple[float, ...]
    null_fraction: float = msgspec.field(name="share")

    def __call__(self, points: Cloud) -> Cloud:
        returns = split_nulls(points[:, :3])[1]
        null_count = round(
            int(is_in_range(returns, self.point_range).sum()) * self.null_fraction / (1 - self.null_fraction)
        )
        return np.concatenate([returns, np.zeros((null_count, 3), np.float32)])

    def __str__(self) -> str:
        return (
            f"given {self.null_fraction:.1%} null returns"
            if self.null_fraction
            else "rid of any null returns"
        )
