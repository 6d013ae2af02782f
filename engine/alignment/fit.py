"""The stored result of a sequence of frames stages: the selected frames and the fitted transforms."""

from functools import cached_property
from operator import call

import msgspec

from engine.alignment.point_count_transforms import (
    CapTransform,
    CropTransform,
    NullReturnTransform,
    SubsampleTransform,
)
from engine.alignment.point_hashing import deduplicate_points
from engine.alignment.point_transforms import (
    AxisScalingTransform,
    LinearTransform,
    QuantileTransform,
    RigidTransform,
)
from engine.alignment.resampling import DensityTransform, FillTransform
from engine.structures.frames import Frames, Transform
from engine.utils.parallel import map_parallel
from guards.clouds import Cloud
from guards.digests import compute_digest

_StoredTransform = (
    CropTransform
    | SubsampleTransform
    | CapTransform
    | NullReturnTransform
    | AxisScalingTransform
    | LinearTransform
    | RigidTransform
    | QuantileTransform
    | DensityTransform
    | FillTransform
)


class AlignmentFit(msgspec.Struct, frozen=True, dict=True):
    source_indices: tuple[int, ...]
    transforms: tuple[Transform, ...]

    @classmethod
    def from_frames(cls, frames: Frames) -> "AlignmentFit":
        return cls(tuple(map(int, frames.source_indices)), frames.transforms)

    @classmethod
    def decode(cls, data: bytes) -> "AlignmentFit":
        return cls(*msgspec.msgpack.decode(data, type=tuple[tuple[int, ...], tuple[_StoredTransform, ...]]))

    def encode(self) -> bytes:
        return msgspec.msgpack.encode((self.source_indices, self.transforms))

    @property
    def distribution_transforms(self) -> tuple[Transform, ...]:
        """The transforms to apply to a training dataset too. Training crops and subsamples by itself."""
        return tuple(transform for transform in self.transforms if transform.changes_distribution)

    @cached_property
    def digest(self) -> str | None:
        return (
            compute_digest(msgspec.msgpack.encode(self.distribution_transforms))
            if self.distribution_transforms
            else None
        )

    def apply_to(self, source: Frames) -> Frames:
        frames = source.select_frames(self.source_indices)
        for transform in self.transforms:
            frames = frames.with_transform(transform)
        return frames


def load_final_clouds(frames: Frames) -> list[Cloud]:
    """Load the frames as (N, 3) clouds, deduplicating returns if a transform changed the distribution."""
    is_distribution_changed = any(transform.changes_distribution for transform in frames.transforms)
    clouds = (points[:, :3] for points in map_parallel(call, frames.loaders, None))
    return [deduplicate_points(points) if is_distribution_changed else points for points in clouds]
