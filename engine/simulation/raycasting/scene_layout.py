"""The interface between a layout and the scene generator, and the ray casting that all layouts share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from engine.datasets.classes import RoadUserKind
from engine.geometry.spacing import SENSOR_EXCLUSION_BOX
from engine.simulation.meshes.primitives import Triangles
from engine.simulation.raycasting.bodies import NO_HIT, Body
from engine.simulation.raycasting.scanner import Rays, Scanner, generate_all_rays, scan_body
from engine.simulation.site.class_priors import Priors
from engine.structures.rig import Rig
from engine.utils.arrays import Floats, Lengths, Mask

_PLAN_STREAM, SCENERY_STREAM, FRAME_STREAM = range(3)
_EGO_KEEP_OUT_SIZE = (6.0, 2.4, 1.0, 0.0)
ObjectIndices = NDArray[np.int16]  # per ray: the index of the object hit, or NO_HIT


class Pose(NamedTuple):
    """A rigid transform: a rotation about z by `yaw` radians, then a translation in metres."""

    x: float = 0.0
    y: float = 0.0
    z: float = 0.0
    yaw: float = 0.0

    def transform_points(self, points: NDArray[np.floating]) -> Floats:
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        x, y, z = points[:, 0], points[:, 1], points[:, 2]
        return np.column_stack([cos * x - sin * y + self.x, sin * x + cos * y + self.y, z + self.z])

    def transform_boxes(self, boxes: Floats) -> Floats:
        yaw = (boxes[:, 6] + self.yaw + np.pi) % (2 * np.pi) - np.pi
        return np.column_stack([self.transform_points(boxes), boxes[:, 3:6], yaw])

    def compute_inverse(self) -> "Pose":
        x, y, z = Pose(yaw=-self.yaw).transform_points(np.array([[-self.x, -self.y, -self.z]]))[0]
        return Pose(x, y, z, -self.yaw)


class RecordingConditions(NamedTuple):
    """Noise and error parameters of a simulated recording."""

    noise_factor: float = 1.0
    dropout: float = 0.03
    min_reflectance: float = 0.85  # return probability of the least reflective object
    spurious_fraction: float = 0.0  # fraction of early returns, from dust and spray
    clutter_count: int = 10  # number of additional props at a junction
    registration: Pose = Pose()  # registration error of the whole frame
    misalignment_m: float = 0.0  # standard deviation of each sensor's position error


class SimulationContext(NamedTuple):
    """The settings shared by all frames."""

    rig: Rig
    scanner: Scanner
    priors: Priors
    point_range: Sequence[float]
    is_cropped: bool
    conditions: RecordingConditions
    seed: int

    def create_plan_rng(self, location_index: int) -> Generator:
        return np.random.default_rng([self.seed, _PLAN_STREAM, location_index])

    def compute_recorded_rays(self, scanner: Scanner) -> Rays:
        """Return the rays with registration and misalignment errors applied, as a recording reports them."""
        rays, registration = generate_all_rays(scanner), self.conditions.registration
        rng = np.random.default_rng(self.seed)
        errors = rng.normal(0, self.conditions.misalignment_m, scanner.origins.shape)
        origins = registration.transform_points(scanner.origins + errors)[rays.sensor]
        directions = Pose(yaw=registration.yaw).transform_points(rays.directions)
        return rays._replace(origins=origins.astype(np.float32), directions=directions.astype(np.float32))

    def get_keep_out_boxes(self) -> Floats:
        """Return the `(S, 7)` boxes around the sensors that objects must not overlap, in rig coordinates."""
        size = _EGO_KEEP_OUT_SIZE if self.rig.on_vehicle else SENSOR_EXCLUSION_BOX
        return np.array([(*origin, *size) for origin in self.scanner.origins])


class Scenery(NamedTuple):
    """A location's ground and props, merged into one body."""

    body: Body
    obstacles: Floats  # (N, 7) boxes that road users must not overlap

    @classmethod
    def from_meshes(cls, ground: Triangles, props: Sequence[Triangles], obstacles: Floats) -> "Scenery":
        return cls(Body.from_triangles(np.concatenate([ground, *props])), obstacles)


class FrameSetup(NamedTuple):
    """One frame's objects and rays, ready for ray casting."""

    kinds: list[RoadUserKind]
    boxes: Floats  # (N, 7), in rig coordinates
    recorded_rays: Rays
    conditions: RecordingConditions
    # Maps a mask of active rays to per-ray depths (zero or infinite for no return) and object indices.
    cast_rays: Callable[[Mask], tuple[Lengths, ObjectIndices]]


class SceneLayout(Protocol):
    """A scene type with indexed locations. `prepare_frame` is thread-safe."""

    frames_per_location: int

    def prepare_frame(self, location_index: int, rng: Generator) -> FrameSetup: ...


def cast_bodies(scanner: Scanner, bodies: Sequence[Body], depth: Lengths) -> ObjectIndices:
    """Reduce `depth` in place where a body is hit first, and return each ray's body index or NO_HIT."""
    object_indices = np.full(len(depth), NO_HIT, np.int16)
    for body_index, body in enumerate(bodies):
        rays, distances = scan_body(scanner, body, max_depth_m=depth)
        closer = distances < depth[rays.ray_index]
        depth[rays.ray_index[closer]], object_indices[rays.ray_index[closer]] = distances[closer], body_index
    return object_indices
