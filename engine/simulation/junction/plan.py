"""Junction geometry. In junction coordinates the roads run along x and y, and the ground is near z = 0."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from engine.simulation.raycasting.scene_layout import Pose
from engine.structures.rig import Rig
from engine.utils.arrays import Floats

LANE_M, CYCLE_LANE_M, PAVEMENT_M, KERB_M = 3.3, 1.5, 5.0, 0.12
_POSE_CANDIDATE_COUNT = 64


@dataclass(frozen=True)
class Junction:
    lanes: tuple[int, int]  # per direction, for the road along x and the road along y
    slope: tuple[float, float]
    undulation_phases: tuple[float, float]  # phases of the low-frequency terrain undulation

    @classmethod
    def sample_plan(cls, rng: Generator) -> "Junction":
        slope, phases = rng.uniform(-0.004, 0.004, 2), rng.uniform(0, 2 * np.pi, 2)
        return cls((2, int(rng.integers(1, 3))), (slope[0], slope[1]), (phases[0], phases[1]))

    @property
    def half_widths(self) -> Floats:
        """The distance from each road's centre line to its kerb, in metres."""
        return np.array([lanes * LANE_M + CYCLE_LANE_M for lanes in self.lanes])

    def compute_kerb_distance(self, x: Floats, y: Floats) -> Floats:
        """Return the signed distance to the nearest kerb, which is negative on a road."""
        distance_m: Floats = np.minimum(np.abs(y) - self.half_widths[0], np.abs(x) - self.half_widths[1])
        return distance_m

    def compute_height(self, x: Floats, y: Floats) -> Floats:
        undulation = 0.04 * (
            np.sin(x / 9 + self.undulation_phases[0]) + np.sin(y / 11 + self.undulation_phases[1])
        )
        height: Floats = (
            self.slope[0] * x
            + self.slope[1] * y
            + undulation
            - KERB_M * (self.compute_kerb_distance(x, y) <= 0)
        )
        return height

    def sample_roadside_pose(self, rig: Rig, rng: Generator) -> Pose:
        """Sample the junction's pose in a fixed rig's coordinates, keeping the sensors off the road."""
        origins = np.array([sensor.origin for sensor in rig.sensors])

        def compute_road_penalty(pose: Pose) -> float:
            x, y, _ = pose.compute_inverse().transform_points(origins).T
            return float(np.maximum(1 - self.compute_kerb_distance(x, y), 0).sum())

        def sample_pose(max_offset_m: float) -> Pose:
            x, y = rng.uniform(-max_offset_m, max_offset_m, 2)
            return Pose(x, y, rig.ground_z, rng.uniform(-np.pi, np.pi))

        return min(map(sample_pose, np.linspace(3, 14, _POSE_CANDIDATE_COUNT)), key=compute_road_penalty)

    def sample_driving_pose(self, rig: Rig, rng: Generator) -> Pose:
        """Sample the junction's pose in the coordinates of a vehicle on its main road."""
        x, y = rng.uniform(-35, 25, 1), -(rng.integers(self.lanes[0], size=1) + 0.5) * LANE_M
        return Pose(
            x[0], y[0], self.compute_height(x, y)[0] - rig.ground_z, rng.normal(0, 0.03)
        ).compute_inverse()
