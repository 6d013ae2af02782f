"""Fully simulated frames. Each depends only on the settings, the seed and its frame index."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from engine.simulation.junction.layout import JunctionLayout
from engine.simulation.raycasting.bodies import NO_HIT
from engine.simulation.raycasting.scanner import Scanner, count_ground_returns
from engine.simulation.raycasting.scene_layout import (
    FRAME_STREAM,
    FrameSetup,
    ObjectIndices,
    RecordingConditions,
    SceneLayout,
    SimulationContext,
)
from engine.simulation.site.class_priors import DEFAULT_PRIORS, Priors, map_kinds_to_classes
from engine.simulation.street.layout import StreetLayout
from engine.simulation.street.priors import STREET_PRIORS
from engine.structures.labels import Labels
from engine.structures.rig import Rig
from engine.utils.arrays import Indices, Lengths
from guards.clouds import Cloud, is_in_range
from guards.errors import InputError, suggest_closest_match

_RAY_COUNT_MARGIN = 1.1
_MAX_ACTORS = 10_000  # per frame, so that actor ids are unique across frames
_DEFAULT_CONDITIONS = RecordingConditions()


class LayoutSpec(NamedTuple):
    build: Callable[[SimulationContext], SceneLayout]
    defaults: Priors


_LAYOUTS = {
    "junction": LayoutSpec(JunctionLayout, DEFAULT_PRIORS),
    "street": LayoutSpec(StreetLayout, STREET_PRIORS),
}


def get_layout(name: str) -> LayoutSpec:
    if name not in _LAYOUTS:
        raise InputError(f"Unknown layout '{name}'. {suggest_closest_match(name, list(_LAYOUTS))}")
    return _LAYOUTS[name]


class SimulatedScene(NamedTuple):
    points: Cloud
    labels: Labels  # only objects with at least one return
    rays: Indices  # (N,) ray index of each point
    distances: Lengths  # (N,) measured ranges in metres


class SceneGenerator:
    """A thread-safe frame generator.

    `points` crops each frame to the range and subsamples it to that count.
    """

    def __init__(
        self,
        rig: Rig,
        priors: Priors,
        classes: Sequence[str],
        point_range: Sequence[float],
        *,
        seed: int,
        points: int | None = None,
        conditions: RecordingConditions = _DEFAULT_CONDITIONS,
        layout: str = "junction",
    ) -> None:
        self.scanner = Scanner.from_rig(rig)
        self._point_range, self._seed, self._point_count = point_range, seed, points
        self._class_names = map_kinds_to_classes(priors, classes)
        context = SimulationContext(
            rig, self.scanner, priors, point_range, points is not None, conditions, seed
        )
        self._layout = get_layout(layout).build(context)
        self._ray_fraction = 1.0
        if points:
            ground_returns = count_ground_returns(self.scanner, rig.ground_z, point_range)
            expected_returns = ground_returns * (1 - conditions.dropout)
            self._ray_fraction = min(_RAY_COUNT_MARGIN * points / expected_returns, 1.0)

    def generate_frame(self, frame_index: int, location_index: int | None = None) -> SimulatedScene:
        """Generate one frame. By default, `location_index` advances every `frames_per_location` frames."""
        rng = np.random.default_rng([self._seed, FRAME_STREAM, frame_index])
        location = (
            frame_index // self._layout.frames_per_location if location_index is None else location_index
        )
        setup = self._layout.prepare_frame(location, rng)
        boxes, conditions = setup.boxes, setup.conditions

        # Subsampling the rays is equivalent to subsampling their returns, and casts far fewer.
        for ray_fraction in (self._ray_fraction, 1.0):
            keep_probability = ray_fraction * (1 - conditions.dropout)
            active_rays = rng.random(self.scanner.first_ray[-1], np.float32) < keep_probability
            depth, object_indices = setup.cast_rays(active_rays)
            ray_indices, distances, points = self._simulate_returns(setup, depth, object_indices, rng)
            if ray_fraction == 1 or len(points) == self._point_count:
                break

        is_visible = np.bincount(object_indices[ray_indices] + 1, minlength=len(boxes) + 1)[1:] > 0
        actors = frame_index * _MAX_ACTORS + np.arange(len(boxes))
        names = [self._class_names[kind] for kind in setup.kinds]
        labels = Labels.from_arrays(
            conditions.registration.transform_boxes(boxes), names, actors
        ).select_rows(is_visible)
        return SimulatedScene(
            points,
            labels.crop_to_range(self._point_range) if self._point_count else labels,
            ray_indices,
            distances,
        )

    def _simulate_returns(
        self, setup: FrameSetup, depth: Lengths, object_indices: ObjectIndices, rng: Generator
    ) -> tuple[Indices, Lengths, Cloud]:
        """Apply reflectance and range noise, and return the ray indices, ranges and points of the returns."""
        conditions, object_rays = setup.conditions, np.flatnonzero(object_indices != NO_HIT)
        reflectance = rng.uniform(conditions.min_reflectance, 1, len(setup.boxes))
        depth[object_rays[rng.random(len(object_rays)) >= reflectance[object_indices[object_rays]]]] = 0
        ray_indices = np.flatnonzero((depth > 0) & (depth < np.inf))
        rays, distances = setup.recorded_rays.select_rows(ray_indices), depth[ray_indices]
        noise_factor = np.float32(conditions.noise_factor)
        noise_std = self.scanner.compute_range_noise(rays.sensor, distances) * noise_factor
        distances += noise_std * rng.standard_normal(len(ray_indices), np.float32)
        spurious_count = round(conditions.spurious_fraction * len(ray_indices))
        spurious_rows = rng.integers(max(len(ray_indices), 1), size=spurious_count)
        distances[spurious_rows] *= rng.uniform(0.1, 1, len(spurious_rows))
        object_indices[ray_indices[spurious_rows]] = NO_HIT
        points = rays.compute_points(distances)
        if self._point_count is None:
            return ray_indices, distances, points
        rows = np.flatnonzero(is_in_range(points, self._point_range))
        rows = np.sort(rng.choice(rows, min(self._point_count, len(rows)), replace=False, shuffle=False))
        return ray_indices[rows], distances[rows], points.take(rows, axis=0)
