"""Insertion of road users into a twin's frames."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from engine.datasets.classes import RoadUserKind
from engine.geometry.spacing import SENSOR_EXCLUSION_BOX
from engine.simulation.raycasting.mesh_cache import sample_body
from engine.simulation.raycasting.placement import (
    sample_object_count,
    select_proposals,
)
from engine.simulation.site.class_priors import Priors, map_kinds_to_classes, sample_sizes
from engine.simulation.site.model import Placement
from engine.simulation.twin.ground import GroundModel
from engine.simulation.twin.overlay import Overlay
from engine.structures.labels import Labels
from engine.structures.rig import Rig
from engine.utils.arrays import Floats
from guards.clouds import Cloud, is_in_range, split_nulls

DEFAULT_INSERTED_KINDS: tuple[RoadUserKind, ...] = ("person", "bicycle", "motorcycle")
_PROPOSALS_PER_OBJECT = 16
_GROUND_OFFSET_M = 0.005  # excludes ground points from the box


class ObjectInserter:
    """A thread-safe inserter of road users."""

    def __init__(
        self, rig: Rig, priors: Priors, classes: Sequence[str], point_range: Sequence[float]
    ) -> None:
        self._overlay = Overlay(rig, point_range)
        self._priors, self._point_range = priors, point_range
        self._class_names = map_kinds_to_classes(priors, classes)
        self._sensor_boxes = np.array([(*sensor.origin, *SENSOR_EXCLUSION_BOX) for sensor in rig.sensors])
        self._samplers = {
            kind: _PositionSampler(prior.placement, point_range) for kind, prior in priors.items()
        }

    def insert_objects(self, points: Cloud, labels: Labels, rng: Generator) -> tuple[Cloud, Labels]:
        """Return the cloud with inserted objects, and their labels. Objects without a return are omitted."""
        nulls, valid_points = split_nulls(points)
        ground = GroundModel(valid_points, self._point_range)
        kinds, boxes = self._sample_boxes(ground, np.concatenate([labels.box, self._sensor_boxes]), rng)
        bodies = [sample_body(kind, box, rng) for kind, box in zip(kinds, boxes, strict=True)]
        curves = [self._priors[kind].curve for kind in kinds]
        valid_points, _, return_counts = self._overlay.add_bodies(
            valid_points, ground.point_heights, bodies, curves, rng
        )
        inserted = Labels.from_arrays(boxes, [self._class_names[kind] for kind in kinds]).select_rows(
            return_counts > 0
        )
        return np.concatenate([nulls, valid_points]) if len(nulls) else valid_points, inserted

    def _sample_boxes(
        self, ground: GroundModel, obstacles: Floats, rng: Generator
    ) -> tuple[list[RoadUserKind], Floats]:
        kinds: list[RoadUserKind] = []
        proposals = []
        for kind, prior in self._priors.items():
            object_count = sample_object_count(prior, rng)
            sizes = sample_sizes(prior.sizes, object_count, rng).repeat(_PROPOSALS_PER_OBJECT, axis=0)
            xy = self._samplers[kind].sample_positions(len(sizes), rng)
            yaw = rng.uniform(-np.pi, np.pi, len(sizes))
            boxes = np.column_stack([xy, sizes[:, 2] / 2 + _GROUND_OFFSET_M, sizes, yaw])
            boxes[:, 2] += ground.estimate_support_heights(boxes)
            proposals.append(boxes)
            kinds += [kind] * object_count
        boxes = np.concatenate(proposals)
        rows = np.flatnonzero(is_in_range(boxes, self._point_range))  # also drops boxes with a NaN height
        return select_proposals(kinds, boxes[rows], rows // _PROPOSALS_PER_OBJECT, obstacles)


class _PositionSampler:
    """A sampler of xy positions from a placement grid, or uniformly over the range if there is none."""

    def __init__(self, placement: Placement | None, point_range: Sequence[float]) -> None:
        weights = np.array(placement.weights if placement else [[1.0]])
        self._shape, self._cumulative = weights.shape, np.cumsum(weights) / weights.sum()
        self._corner = np.array(placement.corner if placement else point_range[:2])
        self._cell = placement.cell_m if placement else np.subtract(point_range[3:5], point_range[:2])

    def sample_positions(self, count: int, rng: Generator) -> Floats:
        cells = np.searchsorted(self._cumulative[:-1], rng.random(count), "right")
        grid_positions = np.column_stack(np.unravel_index(cells, self._shape)) + rng.random((count, 2))
        positions: Floats = self._corner + grid_positions * self._cell
        return positions
