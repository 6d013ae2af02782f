"""Street geometry, in Frenet coordinates.

`longitudinal` is the distance along the centre line and `lateral` the offset to its left, both in metres.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from engine.utils.arrays import Floats

HALF_LENGTH_M, MAX_DEPTH_M, PAVED_DEPTH_M = 110.0, 60.0, 24.0
Parking = Literal["none", "kerb", "half on the pavement", "bays"]
LandUse = Literal["house", "terrace", "green", "field", "car park", "side street"]
_PARKING_M: dict[Parking, float] = {"none": 0.3, "kerb": 2.1, "half on the pavement": 1.1, "bays": 5.0}


class _StreetType(NamedTuple):
    weight: float
    lanes: tuple[int, int]  # minimum and maximum per direction
    lane_m: tuple[float, float]
    median_probability: float  # probability of a median strip
    parking: tuple[float, float, float, float]  # sampling weights, in the order of `Parking`
    uses: tuple[float, float, float, float, float, float]  # sampling weights, in the order of `LandUse`
    embankment_m: float  # scale of the roadside terrain's rise or fall
    traffic_density: float


_STREET_TYPES = (
    _StreetType(0.33, (1, 1), (1.7, 2.9), 0, (2, 5, 2.5, 1), (9, 2, 2, 0.3, 1, 1.5), 0.35, 1.1),  # suburb
    _StreetType(0.23, (1, 1), (1.9, 3.2), 0, (1, 5, 2, 2), (1, 9, 1, 0, 1, 1.5), 0.1, 1.3),  # town centre
    _StreetType(0.22, (1, 2), (3.0, 3.6), 0.4, (4, 4, 0.5, 1), (2, 4, 3, 1, 2, 2), 0.3, 1.15),  # avenue
    _StreetType(0.12, (1, 1), (2.7, 3.6), 0, (1, 0, 0, 0), (1, 0, 5, 4, 0.3, 0.7), 1.3, 0.4),  # country road
    _StreetType(0.1, (2, 3), (3.4, 3.8), 1, (1, 0, 0, 0), (0, 0, 5, 3, 0, 0), 1.8, 0.6),  # dual carriageway
)


def choose_weighted[Choice](
    rng: Generator, choices: tuple[Choice, ...], weights: tuple[float, ...]
) -> Choice:
    return choices[int(np.searchsorted(np.cumsum(weights), rng.random() * sum(weights), "right"))]


class LandParcel(NamedTuple):
    start: float
    end: float
    use: LandUse

    @property
    def is_paved(self) -> bool:
        return self.use in ("car park", "side street")


class StreetSide(NamedTuple):
    sign: int  # 1 for the left side, -1 for the right
    parking: Parking
    kerb_offset_m: float  # from the centre line
    kerb_height_m: float
    pavement_m: float
    garden_m: float
    embankment_m: float
    ditch_m: float
    parcels: tuple[LandParcel, ...]

    @property
    def boundary_offset_m(self) -> float:
        return self.kerb_offset_m + self.pavement_m


@dataclass(frozen=True)
class Street:
    lanes: int  # per direction
    lane_m: float
    median_m: float  # half-width
    is_rural: bool
    traffic_density: float
    sides: tuple[StreetSide, ...]
    curvature: float  # in 1/m, positive to the left
    elevation_terms: Floats  # (K, 3) terms of the elevation profile: amplitude, radians per metre, phase
    camber: float
    crossfall: float

    @classmethod
    def sample_plan(cls, rng: Generator) -> "Street":
        street_type = choose_weighted(
            rng, _STREET_TYPES, tuple(candidate.weight for candidate in _STREET_TYPES)
        )
        lanes, lane_m = int(rng.integers(*street_type.lanes, endpoint=True)), rng.uniform(*street_type.lane_m)
        median_m = rng.uniform(0.6, 2.5) * (rng.random() < street_type.median_probability)
        is_rural = street_type.embankment_m > 1
        sides = tuple(
            _sample_side(sign, street_type, median_m + lanes * lane_m, is_rural, rng) for sign in (1, -1)
        )
        curvature = rng.uniform(-1, 1) / rng.choice([110, 300, 3000])
        amplitudes = rng.uniform(0, (1.6, 0.25, 0.03)) * rng.uniform(0.15, 1)
        elevation_terms = np.column_stack(
            [amplitudes, 1 / rng.uniform((45, 16, 4), (90, 30, 8)), rng.uniform(0, 7, 3)]
        )
        camber, crossfall = rng.uniform(0, 0.025), rng.normal(0, 0.008)
        return cls(
            lanes,
            lane_m,
            median_m,
            is_rural,
            street_type.traffic_density,
            sides,
            curvature,
            elevation_terms,
            camber,
            crossfall,
        )

    def get_lane_offset(self, lane: int) -> float:
        return self.median_m + (lane + 0.5) * self.lane_m

    def compute_height(self, longitudinal: Floats, lateral: Floats) -> Floats:
        height: Floats = self.crossfall * lateral + 0.12 * (np.abs(lateral) < self.median_m)
        for amplitude, frequency, phase in self.elevation_terms:
            height += amplitude * np.sin(frequency * longitudinal + phase)
        for side in self.sides:
            offset = side.sign * lateral
            boundary_offset = offset - side.boundary_offset_m
            terrain = side.kerb_height_m * (offset > side.kerb_offset_m) + np.interp(
                boundary_offset,
                (0, 1, 2, 7, MAX_DEPTH_M),
                (0, -side.ditch_m, 0, side.embankment_m, 2 * side.embankment_m),
            )
            height += terrain * self.compute_unpaved_weight(side, longitudinal) - self.camber * np.clip(
                offset, 0, side.kerb_offset_m
            )
        return height

    def compute_unpaved_weight(self, side: StreetSide, longitudinal: Floats) -> Floats:
        """Return a weight that is 0 on side streets and car parks (at road level), and 1 elsewhere."""
        weight = np.ones_like(longitudinal)
        for parcel in side.parcels:
            if parcel.is_paved:
                outside = np.maximum(parcel.start - longitudinal, longitudinal - parcel.end)
                weight = np.minimum(weight, np.clip(outside / 4, 0, 1))
        return weight

    def to_cartesian(self, longitudinal: Floats, lateral: Floats) -> tuple[Floats, Floats]:
        """Convert Frenet coordinates to x and y."""
        angle = self.curvature * longitudinal
        x = longitudinal * np.sinc(angle / np.pi) - lateral * np.sin(angle)
        return x, longitudinal * np.sin(angle / 2) * np.sinc(angle / 2 / np.pi) + lateral * np.cos(angle)

    def create_ground_boxes(self, poses: Floats, sizes: Floats) -> Floats:
        """Return `(N, 7)` boxes on the ground.

        `poses` is `(N, 3)`: longitudinal, lateral and relative heading.
        """
        longitudinal, lateral, heading = poses.T
        centre_z = self.compute_height(longitudinal, lateral) + sizes[:, 2] / 2
        return np.column_stack(
            [
                *self.to_cartesian(longitudinal, lateral),
                centre_z,
                sizes,
                heading + self.curvature * longitudinal,
            ]
        )


def _sample_side(
    sign: int, street_type: _StreetType, lanes_m: float, is_rural: bool, rng: Generator
) -> StreetSide:
    parking = choose_weighted(rng, tuple(_PARKING_M), street_type.parking)
    uses: tuple[LandUse, ...] = ("house", "terrace", "green", "field", "car park", "side street")
    parcels, start = [], -HALF_LENGTH_M
    while start < HALF_LENGTH_M:
        use = choose_weighted(rng, uses, street_type.uses)
        length = rng.uniform(8, 12) if use == "side street" else rng.uniform(13, 34)
        parcels.append(LandParcel(start, start + length, use))
        start += length
    return StreetSide(
        sign,
        parking,
        kerb_offset_m=lanes_m + _PARKING_M[parking] + rng.uniform(0, 0.5),
        kerb_height_m=rng.uniform(-0.04, 0.06) if is_rural else rng.uniform(0.03, 0.16),
        pavement_m=rng.uniform(1.2, 4) + (parking == "half on the pavement"),
        garden_m=rng.uniform(2, 8),
        embankment_m=rng.normal(0.3, 0.9) * street_type.embankment_m,
        ditch_m=rng.uniform(0, 0.7) * is_rural,
        parcels=tuple(parcels),
    )
