"""Site statistics. All are smoothed aggregates: no field can store a real box or a real point."""

from itertools import pairwise
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from engine.structures.rig import Coordinate, Rig

_Length = Annotated[float, Meta(ge=0.05, le=50)]
_StandardDeviation = Annotated[float, Meta(ge=0, le=10)]
_NonNegative = Annotated[float, Meta(ge=0, le=1e6)]


class _SiteStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class SizeMode(_SiteStruct, frozen=True):
    """A normal distribution of length, width and height."""

    size_m: tuple[_Length, _Length, _Length]
    spread_m: tuple[_StandardDeviation, _StandardDeviation, _StandardDeviation]
    share: Annotated[float, Meta(gt=0, le=1e6)] = 1.0


class Placement(_SiteStruct, frozen=True):
    """A grid of relative box-centre densities. `weights[i][j]` is cell i along x and j along y."""

    corner: tuple[Coordinate, Coordinate]  # minimum x and y
    cell_m: Annotated[float, Meta(ge=0.5, le=100)]
    weights: tuple[tuple[_NonNegative, ...], ...]

    def __post_init__(self) -> None:
        if len(set(map(len, self.weights))) != 1 or not any(map(any, self.weights)):
            raise ValueError("`weights` must be rows of one length, and not all zero")


class Curve(_SiteStruct, frozen=True):
    """An object's median point count as a function of its horizontal range."""

    range_m: Annotated[tuple[_NonNegative, ...], Meta(min_length=1)]
    points: tuple[Annotated[float, Meta(gt=0, le=1e5)], ...]
    measured_from: Literal["origin", "nearest sensor"] = "origin"
    # In-range point count of the frames that the curve was measured on. If set, counts scale with frame
    # density.
    frame_points: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if len(self.range_m) != len(self.points) or any(a >= b for a, b in pairwise(self.range_m)):
            raise ValueError("`range_m` must be strictly increasing, and as long as `points`")

    def interpolate_count(self, range_m: NDArray[np.float64]) -> NDArray[np.float64]:
        """Interpolate the point count in log space, clamped at both ends."""
        return np.exp(np.interp(range_m, self.range_m, np.log(self.points)))


def compute_curve_range(xy: NDArray[np.float64], rig: Rig | None) -> NDArray[np.float64]:
    """Return the horizontal distance of `(N, 2)` points from the rig's nearest sensor, or from the origin."""
    origins = np.array([sensor.origin[:2] for sensor in rig.sensors] if rig else [(0.0, 0.0)])
    distances: NDArray[np.float64] = np.linalg.norm(xy[:, None] - origins, axis=2).min(axis=1)
    return distances


class ClassPrior(_SiteStruct, frozen=True):
    per_frame: Annotated[float, Meta(ge=0, le=500)] | None = None  # the mean count in range
    sizes: tuple[SizeMode, ...] = ()
    placement: Placement | None = None
    curve: Curve | None = None


class Site(_SiteStruct, frozen=True):
    """A rig and class priors. Omitted values fall back to the simulator's defaults."""

    rig: Rig | None = None
    classes: dict[str, ClassPrior] = {}  # keyed by the track's class names
