"""A bounded sample of each sensor's returns, from frames whose points carry their measured range."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.io.lumpi_ply import AZIMUTH_DEG, BEAM, DISTANCE_M, LUMPI_COLUMN_COUNT, MAX_DISTANCE_M, SENSOR
from guards.clouds import Cloud, split_nulls

_SAMPLES_PER_BEAM = 320  # over all frames, so that beams with few returns get equal weight
_TRIPLETS_PER_SAMPLE = 3
_MIN_DISTANCE_M = 0.2  # a shorter distance encodes no return


class SensorReturns(NamedTuple):
    """One sensor's sample."""

    xyz: NDArray[np.float64]  # (N, 3)
    beam: NDArray[np.int64]  # (N,)
    distance_m: NDArray[np.float64]  # (N,)
    # Both (M, 3): triplets of consecutive returns of one beam in one revolution.
    triplet_azimuth_deg: NDArray[np.float64]
    triplet_distance_m: NDArray[np.float64]


class RangedSample(NamedTuple):
    returns: dict[int, SensorReturns]  # by sensor id
    point_counts: Counter[int]  # point count per sensor, including points without a usable range
    frame_count: int  # number of frames with range fields


def sample_returns(clouds: Iterable[Cloud], cloud_count: int) -> RangedSample:
    """Sample each sensor's returns from `cloud_count` clouds decoded by `decode_lumpi_ply`."""
    rng, quota = np.random.default_rng(0), -(-_SAMPLES_PER_BEAM // cloud_count)
    samples: defaultdict[int, list[Cloud]] = defaultdict(list)
    triplets: defaultdict[int, list[Cloud]] = defaultdict(list)
    point_counts, frame_count = Counter[int](), 0
    for cloud in (cloud for cloud in clouds if cloud.shape[1] == LUMPI_COLUMN_COUNT):
        frame_count += 1
        ids, counts = np.unique(cloud[:, SENSOR].astype(np.int64), return_counts=True)
        point_counts.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
        for scan_line in _split_scan_lines(split_nulls(cloud)[1]):
            sensor = int(scan_line[0, SENSOR])
            samples[sensor].append(scan_line[rng.permutation(len(scan_line))[:quota]])
            starts = rng.permutation(max(len(scan_line) - 2, 0))[: _TRIPLETS_PER_SAMPLE * quota]
            triplets[sensor].append(scan_line[starts[:, None] + np.arange(3)])
    return RangedSample(
        {sensor: _concatenate_returns(samples[sensor], triplets[sensor]) for sensor in sorted(samples)},
        point_counts,
        frame_count,
    )


def _split_scan_lines(cloud: Cloud) -> Iterator[Cloud]:
    """Return each beam's usable returns, sorted by azimuth."""
    distance = cloud[:, DISTANCE_M]
    usable = cloud[(distance > _MIN_DISTANCE_M) & (distance < MAX_DISTANCE_M - 0.01)]
    usable = usable[np.lexsort(usable[:, [AZIMUTH_DEG, BEAM, SENSOR]].T)]
    changes = np.diff(usable[:, [SENSOR, BEAM]], axis=0).any(axis=1)
    return filter(len, np.split(usable, np.flatnonzero(changes) + 1))


def _concatenate_returns(samples: list[Cloud], triplets: list[Cloud]) -> SensorReturns:
    sample_array = np.concatenate(samples, dtype=np.float64)
    triplet_array = np.concatenate(triplets, dtype=np.float64)
    return SensorReturns(
        sample_array[:, :3],
        sample_array[:, BEAM].astype(np.int64),
        sample_array[:, DISTANCE_M],
        triplet_array[:, :, AZIMUTH_DEG],
        triplet_array[:, :, DISTANCE_M],
    )
