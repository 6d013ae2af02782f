"""Lazily loaded frame sequences, and the base class of the transforms that apply to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar

import msgspec

from guards.clouds import Cloud

MAX_CACHED_FRAMES = 100  # `with_cache` does not cache a longer sequence


class Transform(msgspec.Struct, frozen=True, tag=True, dict=True):
    """A serialisable function from one (N, 3+) cloud to another, fitted by a frames stage.

    Workspaces store and hash transforms by tag and encoded field name. Subclasses pin these with `tag=` and
    `field(name=)`, and they must never change.
    """

    changes_distribution: ClassVar[bool] = True  # False if the output is an unbiased sample of the frame
    is_fill: ClassVar[bool] = False  # True if it adds returns sampled from the reference

    def __call__(self, points: Cloud) -> Cloud:
        raise NotImplementedError

    def __str__(self) -> str:
        """Return the description that is stored with a fit, such as "turned by 2 degrees"."""
        raise NotImplementedError


@dataclass(frozen=True)
class Frames:
    """A sequence of clouds that are loaded on iteration, so that unselected frames cost nothing.

    Only `select_frames` and `with_transform` change the content, so `source_indices` and `transforms` suffice
    to reproduce it from the source.
    """

    loaders: Sequence[Callable[[], Cloud]]
    source_indices: Sequence[int]  # each frame's index in the source
    transforms: tuple[Transform, ...] = ()
    is_filled: bool = False  # a fill was applied, in `transforms` or before the source was created

    @classmethod
    def from_loaders(cls, loaders: Sequence[Callable[[], Cloud]]) -> "Frames":
        return cls(loaders, range(len(loaders)))

    @classmethod
    def from_clouds(cls, clouds: Sequence[Cloud]) -> "Frames":
        return cls.from_loaders([partial(clouds.__getitem__, index) for index in range(len(clouds))])

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Cloud]:
        return (load() for load in self.loaders)

    def with_cache(self) -> "Frames":
        """Return the same frames with memoised loaders, unless there are more than `MAX_CACHED_FRAMES`."""
        return replace(self, loaders=[*map(cache, self.loaders)]) if len(self) <= MAX_CACHED_FRAMES else self

    def select_frames(self, indices: Sequence[int]) -> "Frames":
        loaders = [self.loaders[i] for i in indices]
        source_indices = [self.source_indices[i] for i in indices]
        return replace(self, loaders=loaders, source_indices=source_indices)

    def with_transform(self, transform: Transform) -> "Frames":
        def load_transformed(load: Callable[[], Cloud]) -> Cloud:
            return transform(load())

        loaders = [partial(load_transformed, load) for load in self.loaders]
        return Frames(
            loaders, self.source_indices, (*self.transforms, transform), self.is_filled or transform.is_fill
        )
