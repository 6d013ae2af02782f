"""The street layout, for a vehicle-mounted rig."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from engine.simulation.raycasting.bodies import NO_HIT
from engine.simulation.raycasting.caching import cache_with_lock
from engine.simulation.raycasting.scanner import Rays, Scanner, generate_all_rays
from engine.simulation.raycasting.scene_layout import FrameSetup, ObjectIndices, Pose, SimulationContext
from engine.simulation.street.car_meshes import sample_glazed_body
from engine.simulation.street.plan import Street
from engine.simulation.street.returns import cast_road_users, cast_scenery
from engine.simulation.street.scenery import StreetScenery, build_street_scenery
from engine.simulation.street.sensor_variation import (
    add_calibration_errors,
    mask_rays_in_range,
    perturb_elevations,
)
from engine.simulation.street.strips import Strips, sample_strips
from engine.simulation.street.traffic import sample_street_traffic
from engine.utils.arrays import Floats, Lengths, Mask
from guards.clouds import is_in_range
from guards.errors import InputError

_MAX_EGO_OFFSET_M = 38.0  # in either direction from the street's midpoint
_TILT_STD_RAD, _TURN_PROBABILITY = np.radians(0.55), 0.12


class _StreetLocation(NamedTuple):
    street: Street
    strips: Strips
    scenery: StreetScenery
    scanner: Scanner  # calibration is perturbed per street, as for another unit of the same model
    rays: Rays
    recorded_rays: Rays


class _RigPose(NamedTuple):
    """The rig's pose in street coordinates."""

    pose: Pose
    axes: Floats  # (3, 3), with the rig's axes as columns, including pitch and roll

    def to_rig_coordinates(self, boxes: Floats) -> Floats:
        """Transform `(N, 7)` boxes to rig coordinates, without pitch or roll, as for labels."""
        transformed = self.pose.compute_inverse().transform_boxes(boxes)
        transformed[:, :3] = (boxes[:, :3] - self.pose[:3]) @ self.axes
        return transformed


class StreetLayout:
    frames_per_location = 8

    def __init__(self, context: SimulationContext) -> None:
        if not context.rig.on_vehicle:
            raise InputError(
                "The street layout needs a rig on a vehicle. "
                "Give --rig hdl64, or a file with on_vehicle = true."
            )
        self._context, self._ray_mask = context, np.ones(context.scanner.first_ray[-1], bool)
        if context.is_cropped:
            self._ray_mask = mask_rays_in_range(generate_all_rays(context.scanner), context.point_range)
        self._get_location = cache_with_lock(self._build_location, max_size=6)

    def prepare_frame(self, location_index: int, rng: Generator) -> FrameSetup:
        street, strips, scenery, scanner, rays, recorded_rays = self._get_location(location_index)
        context, rig_pose = self._context, self._sample_rig_pose(street, rng)
        obstacles = np.concatenate(
            [scenery.geometry.obstacles, rig_pose.pose.transform_boxes(context.get_keep_out_boxes())]
        )

        def mask_boxes_in_range(boxes: Floats) -> Mask:
            return is_in_range(rig_pose.to_rig_coordinates(boxes), context.point_range)

        kinds, boxes = sample_street_traffic(
            street, strips, context.priors, obstacles, mask_boxes_in_range, rng
        )
        boxes = rig_pose.to_rig_coordinates(boxes)
        bodies = [sample_glazed_body(kind, box, rng) for kind, box in zip(kinds, boxes, strict=True)]

        def cast_rays(active_rays: Mask) -> tuple[Lengths, ObjectIndices]:
            selected_rays = rays.select_rows(np.flatnonzero(active_rays & self._ray_mask))
            rotation = rig_pose.axes.T.astype(np.float32)
            origins = selected_rays.origins @ rotation + np.array(rig_pose.pose[:3], np.float32)
            depth, is_attenuated = np.zeros(len(active_rays), np.float32), np.zeros(len(active_rays), bool)
            depth[selected_rays.ray_index], is_attenuated[selected_rays.ray_index] = cast_scenery(
                scenery, origins, selected_rays.directions @ rotation, rng
            )
            object_indices, is_dropped = cast_road_users(scanner, rays, bodies, depth, rng)
            is_out_of_range = depth > scanner.max_range_m[rays.sensor]
            depth[is_dropped | is_attenuated & (object_indices == NO_HIT) | is_out_of_range] = 0
            return depth, object_indices

        base_conditions = context.conditions
        conditions = base_conditions._replace(
            noise_factor=base_conditions.noise_factor * rng.uniform(0.4, 1.3),
            dropout=min(base_conditions.dropout * rng.uniform(0, 5), 0.9),
            spurious_fraction=base_conditions.spurious_fraction + rng.uniform(0, 0.0006),
        )
        return FrameSetup(kinds, boxes, recorded_rays, conditions, cast_rays)

    def _build_location(self, location_index: int) -> _StreetLocation:
        rng = self._context.create_plan_rng(location_index)
        street = Street.sample_plan(rng)
        strips, scanner = sample_strips(street, rng), perturb_elevations(self._context.scanner, rng)
        recorded_rays = add_calibration_errors(self._context.compute_recorded_rays(scanner), scanner, rng)
        return _StreetLocation(
            street,
            strips,
            build_street_scenery(street, strips, rng),
            scanner,
            generate_all_rays(scanner),
            recorded_rays,
        )

    def _sample_rig_pose(self, street: Street, rng: Generator) -> _RigPose:
        """Sample a pose in a lane in either direction, tilted with the road surface plus noise."""
        direction, longitudinal = rng.choice([-1, 1]), rng.uniform(-_MAX_EGO_OFFSET_M, _MAX_EGO_OFFSET_M)
        lateral = -direction * street.get_lane_offset(int(rng.integers(street.lanes))) + rng.normal(0, 0.2)
        heading = np.pi * (direction < 0) + rng.normal(0, 0.4 if rng.random() < _TURN_PROBABILITY else 0.025)
        offsets = np.array([(0, 0, 0), (1.4, 0, 0), (-1.4, 0, 0), (0, 0.5, 0), (0, -0.5, 0)])
        ground_points = street.create_ground_boxes(
            offsets + np.array([longitudinal, lateral, heading]), np.zeros_like(offsets)
        )
        (x, y, z, *_, yaw), ahead, behind, left, right = ground_points
        up = np.cross((ahead - behind)[:3], (left - right)[:3])
        tilt_x, tilt_y, _ = up / np.linalg.norm(up) + rng.normal(0, _TILT_STD_RAD, 3)
        axes = (Rotation.from_rotvec((-tilt_y, tilt_x, 0)) * Rotation.from_rotvec((0, 0, yaw))).as_matrix()
        return _RigPose(Pose(x, y, z - self._context.rig.ground_z + rng.normal(0, 0.03), yaw), axes)
