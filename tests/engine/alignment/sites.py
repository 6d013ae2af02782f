"""Frames of the practice junction, and helpers that run frames stages on clouds."""

from functools import cache

import msgspec
import numpy as np

from engine.alignment.fit import load_final_clouds
from engine.alignment.reference_statistics import Reference
from engine.alignment.voxels import VoxelGrid
from engine.practice.domains import PracticeDomains
from engine.practice.organiser_files import create_practice_track
from engine.stages import STAGES
from engine.structures.frames import Frames

TRACK = create_practice_track(3, 5)


@cache
def _get_domains():
    return PracticeDomains(TRACK, 3)


@cache
def make_twin_scenes(count=8):
    return [_get_domains().simulate_twin_frame(index) for index in range(count)]


def make_twin_clouds(count=8):
    return [scene.points for scene in make_twin_scenes(count)]


@cache
def make_real_clouds(count=8, start_index=0):
    return [_get_domains().simulate_real_frame(start_index + index).points for index in range(count)]


def fit_stages(clouds, reference, *stages, frame_count=None):
    """Return the `Frames` after `stages`, each of which is a name or a (name, keys) pair."""
    track = msgspec.structs.replace(TRACK, frame_count=frame_count or len(clouds))
    frames = Frames.from_clouds(clouds)
    stage_reference = Reference(Frames.from_clouds(reference), VoxelGrid(track.point_range))
    for op, keys in ((spec, {}) if isinstance(spec, str) else spec for spec in stages):
        stage = STAGES[op]
        frames = stage.run(
            frames,
            **dict.fromkeys(stage.injected_arguments, track),
            **dict.fromkeys(stage.named_inputs, stage_reference),
            **keys,
        )
    return frames


def run_stages(clouds, reference, *stages, **options):
    return load_final_clouds(fit_stages(clouds, reference, *stages, **options))


def to_point_set(points):
    """Return (N, 3) float32 `points` as a set of byte strings."""
    return set(np.ascontiguousarray(points).view("V12").ravel().tolist())


def with_nulls(clouds, percent):
    return [
        np.where((np.arange(len(cloud)) % 100 < percent)[:, None], np.float32(0), cloud) for cloud in clouds
    ]


def pool_scored_returns(clouds):
    """Return the pooled (N, 3) returns in range."""
    points = np.concatenate(clouds).astype(float)
    return points[(np.abs(points) <= (40, 40, 5)).all(axis=1) & points.any(axis=1)]


def crop_to_box(points, box, pad=0.0):
    """Return the points inside the padded `box`, in box coordinates."""
    xy = ((points[:, 0] - box[0]) + 1j * (points[:, 1] - box[1])) * np.exp(-1j * box[6])
    local = np.column_stack([xy.real, xy.imag, points[:, 2] - box[2]])
    return local[(np.abs(local) <= box[3:6] / 2 + pad).all(axis=1)]
