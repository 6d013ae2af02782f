"""The junction layout, for a roadside or vehicle-mounted rig."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from engine.simulation.junction.plan import Junction
from engine.simulation.junction.scenery import build_scenery
from engine.simulation.junction.traffic import sample_junction_traffic
from engine.simulation.raycasting.bodies import Body
from engine.simulation.raycasting.caching import cache_with_lock
from engine.simulation.raycasting.mesh_cache import sample_body
from engine.simulation.raycasting.scanner import scan_body
from engine.simulation.raycasting.scene_layout import (
    SCENERY_STREAM,
    FrameSetup,
    ObjectIndices,
    Pose,
    Scenery,
    SimulationContext,
    cast_bodies,
)
from engine.utils.arrays import Floats, Lengths, Mask


class _JunctionLocation(NamedTuple):
    junction: Junction
    scenery: Scenery
    pose: Pose | None  # None for a vehicle-mounted rig
    background: Lengths | None  # per-ray distance to the scenery


class JunctionLayout:
    frames_per_location = 100

    def __init__(self, context: SimulationContext) -> None:
        self._context, self._recorded_rays = context, context.compute_recorded_rays(context.scanner)
        self._max_distance_m = min(
            max(map(abs, (*context.point_range[:2], *context.point_range[3:5]))) + 5, 70
        )
        self._get_location = cache_with_lock(self._build_location, max_size=2)

    def prepare_frame(self, location_index: int, rng: Generator) -> FrameSetup:
        junction, scenery, fixed_pose, background = self._get_location(location_index)
        context = self._context
        pose = fixed_pose or junction.sample_driving_pose(context.rig, rng)
        obstacles = np.concatenate([scenery.obstacles, self._get_keep_out_boxes(pose)])
        kinds, boxes = sample_junction_traffic(junction, context.priors, obstacles, self._max_distance_m, rng)
        boxes = pose.transform_boxes(boxes)
        bodies = [sample_body(kind, box, rng) for kind, box in zip(kinds, boxes, strict=True)]

        def cast_rays(active_rays: Mask) -> tuple[Lengths, ObjectIndices]:
            background_depth = (
                self._cast_background(scenery, pose, active_rays) if background is None else background
            )
            depth = np.where(active_rays, background_depth, np.float32(0))
            return depth, cast_bodies(context.scanner, bodies, depth)

        return FrameSetup(kinds, boxes, self._recorded_rays, context.conditions, cast_rays)

    def _build_location(self, location_index: int) -> _JunctionLocation:
        context = self._context
        rng = context.create_plan_rng(location_index)
        junction = Junction.sample_plan(rng)
        pose = None if context.rig.on_vehicle else junction.sample_roadside_pose(context.rig, rng)
        keep_out_boxes = self._get_keep_out_boxes(pose) if pose else np.empty((0, 7))
        seed = [context.seed, SCENERY_STREAM, location_index]
        scenery = build_scenery(junction, keep_out_boxes, seed, context.conditions.clutter_count)
        all_active = np.ones(context.scanner.first_ray[-1], bool)
        return _JunctionLocation(
            junction, scenery, pose, self._cast_background(scenery, pose, all_active) if pose else None
        )

    def _cast_background(self, scenery: Scenery, pose: Pose, active_rays: Mask) -> Lengths:
        body = Body(scenery.body.shape, pose.transform_boxes(scenery.body.box[None])[0])
        max_depth_m = np.where(active_rays, np.float32(np.inf), np.float32(0))
        rays, distances = scan_body(self._context.scanner, body, max_depth_m=max_depth_m)
        depth = np.full(len(active_rays), np.inf, np.float32)
        depth[rays.ray_index] = distances
        return depth

    def _get_keep_out_boxes(self, pose: Pose) -> Floats:
        """Return the `(S, 7)` sensor keep-out boxes in junction coordinates."""
        return pose.compute_inverse().transform_boxes(self._context.get_keep_out_boxes())
