"""Line segments on which vehicles are placed: lanes, kerbs, bays, driveways and car parks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from engine.simulation.street.plan import HALF_LENGTH_M, PAVED_DEPTH_M, LandParcel, Street, StreetSide
from engine.utils.arrays import Floats

_RIGHT_ANGLE = np.pi / 2


class Strip(NamedTuple):
    longitudinal: float  # start position
    lateral: float
    length: float
    outward: int  # 0 if parallel to the street, else the sign of the side that it extends into
    heading: float  # of its vehicles, relative to the street
    weight: float  # sampling weight per metre
    is_parking: bool

    @property
    def skew(self) -> float:
        """The sine of the angle between its vehicles and its axis."""
        return abs(float(np.sin(self.heading - self.outward * _RIGHT_ANGLE)))

    @property
    def is_side_by_side(self) -> bool:
        return self.skew > 0.3


class Strips(NamedTuple):
    on_street: list[Strip]
    off_street: list[Strip]


def sample_strips(street: Street, rng: Generator) -> Strips:
    strips, lane_weight = Strips([], []), rng.uniform(0.15, 0.6)
    for side in street.sides:
        forward = np.pi * (side.sign > 0)  # right-hand traffic
        for lane in range(street.lanes):
            lateral = side.sign * street.get_lane_offset(lane)
            weight = lane_weight * (1 if street.lane_m > 2.4 else 0.3)
            strips.on_street.append(
                Strip(-HALF_LENGTH_M, lateral, 2 * HALF_LENGTH_M, 0, forward, weight, False)
            )
        bay_angle = float(rng.choice([_RIGHT_ANGLE, _RIGHT_ANGLE, 1.05, 0.8]))
        inset, parking_angle = {
            "kerb": (1.05, 0),
            "half on the pavement": (0.1, 0),
            "bays": (2.5, bay_angle),
        }.get(side.parking, (0, 0))
        for parcel in side.parcels:
            if side.parking != "none" and parcel.use != "side street":
                lateral, length = side.sign * (side.kerb_offset_m - inset), parcel.end - parcel.start
                strips.on_street.append(
                    Strip(parcel.start, lateral, length, 0, forward - parking_angle, 1.5, True)
                )
            strips.off_street.extend(_generate_off_street_strips(side, parcel, rng))
    return strips


def get_off_street_boxes(street: Street, strips: Strips) -> Floats:
    """Return the `(N, 7)` boxes that props must not overlap: side streets, car park rows and driveways."""
    regions = []
    for strip in strips.off_street:
        width, half_length = 5 if strip.is_side_by_side else 2.4, strip.length / 2
        if strip.outward:
            regions.append(
                (strip.longitudinal, strip.lateral + strip.outward * half_length, 0, width, strip.length, 1)
            )
        else:
            regions.append((strip.longitudinal + half_length, strip.lateral, 0, strip.length, width, 1))
    columns = np.array(regions, float).reshape(-1, 6)
    return street.create_ground_boxes(columns[:, :3], columns[:, 3:])


def _generate_off_street_strips(side: StreetSide, parcel: LandParcel, rng: Generator) -> Iterator[Strip]:
    sign, edge, (start, end, use) = side.sign, side.boundary_offset_m, parcel
    if use == "side street":
        kerb = sign * side.kerb_offset_m
        yield Strip(start + 1.2, sign * edge, 35, sign, sign * _RIGHT_ANGLE, 0.4, True)
        yield Strip((start + end) / 2, kerb, 35, sign, -sign * _RIGHT_ANGLE, 0.4, False)
        yield Strip(end - 1.2, sign * edge, 35, sign, sign * _RIGHT_ANGLE, 0.4, True)
    elif use == "car park" and rng.random() < 0.6:
        for offset in (3, 14, 19.5):
            yield Strip(
                start + 1, sign * (edge + offset), end - start - 2, 0, _RIGHT_ANGLE, 1.2 - offset / 25, True
            )
    elif use == "car park":
        for longitudinal in np.arange(start + 3, end - 2, 10):
            yield Strip(longitudinal, sign * (edge + 1), PAVED_DEPTH_M - 2, sign, 0, 0.8, True)
    elif use == "house" and abs(side.embankment_m) < 0.4 and rng.random() < 0.6:  # a driveway
        yield Strip(end - 1.5, sign * (edge - 0.3), rng.uniform(5, 8), sign, _RIGHT_ANGLE, 1.5, True)
