"""An analytic scan of a plane and upright boxes. It shares no code with the engine's simulator or writer."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

GROUND_Z = -2.1
# Minimum and maximum corners: buildings, then vehicles.
BLOCKS = np.array(
    [
        [(25, 22, -3), (60, 60, 12)], [(-60, 25, -3), (-24, 60, 9)], [(-60, -60, -3), (-27, -26, 14)],
        [(24, -60, -3), (60, -24, 8)], [(0, 2, -3), (4.5, 4, -0.6)], [(-8, -9, -3), (-6, -1, 1.2)],
    ]
)  # fmt: skip
VERTEX = np.dtype(
    {
        "names": ["x", "y", "z", "time", "id", "intensity", "ray", "azimuth", "distance"],
        "formats": ["<f4", "<f4", "<f4", "<u4", "u1", "u1", "u1", "<u2", "<u2"],
    }
)


@dataclass
class Lidar:
    id: int = 0
    origin: tuple = (7.72, -13.67, 0.22)
    elevations: tuple = tuple(np.linspace(-15, 15, 16))
    steps: int = 900
    tilt_deg: tuple = (0, 0, 0)  # a rotation vector
    noise: float = 0.02
    max_range_m: float = 100
    offsets: float = 0.0  # standard deviation of the per-beam range offsets
    axial_offsets: float = 0.0  # standard deviation of the per-beam axial offsets
    jitter_deg: float = 0.0

    @property
    def rotation(self):
        return Rotation.from_rotvec(self.tilt_deg, degrees=True)

    def scan_scene(self, rng, blocks=BLOCKS):
        calibration_rng, beam_count = np.random.default_rng(self.id), len(self.elevations)
        offsets, axial_offsets = (
            calibration_rng.normal(0, self.offsets, beam_count),
            calibration_rng.normal(0, self.axial_offsets, beam_count),
        )
        beam = np.repeat(np.arange(beam_count), self.steps)
        azimuth = (np.tile(np.arange(self.steps), beam_count) + rng.random()) * 360 / self.steps
        elevation, azimuth_rad = np.radians(self.elevations)[beam], np.radians(azimuth)
        elevation += np.radians(rng.normal(0, self.jitter_deg, len(elevation)))
        rays = self.rotation.apply(
            np.c_[
                np.cos(elevation) * np.cos(azimuth_rad),
                np.cos(elevation) * np.sin(azimuth_rad),
                np.sin(elevation),
            ]
        )
        starts = self.origin + (axial_offsets - axial_offsets.mean())[beam, None] * self.rotation.apply(
            (0, 0, 1)
        )
        distance = compute_hit_distances(starts, rays, blocks) + rng.normal(0, self.noise, len(beam))
        hit = distance < self.max_range_m
        vertices = np.zeros(hit.sum(), VERTEX)
        vertices["x"], vertices["y"], vertices["z"] = (starts[hit] + rays[hit] * distance[hit, None]).T
        vertices["id"], vertices["ray"], vertices["azimuth"] = self.id, beam[hit], np.rint(azimuth[hit] * 100)
        vertices["distance"] = np.rint((distance + offsets[beam])[hit] / 0.005)
        return vertices


def compute_hit_distances(starts, rays, blocks):
    with np.errstate(divide="ignore"):
        nearest = np.where(rays[:, 2] < 0, (GROUND_Z - starts[:, 2]) / rays[:, 2], np.inf)
        for corners in blocks:
            first, second = (corners[:, None] - starts) / rays
            t_enter, t_exit = np.minimum(first, second).max(axis=1), np.maximum(first, second).min(axis=1)
            nearest = np.where((t_enter > 0) & (t_enter < t_exit), np.minimum(nearest, t_enter), nearest)
    return nearest


def encode_ply(vertices):
    kinds = ["float"] * 3 + ["uint"] + ["uchar"] * 3 + ["ushort"] * 2
    properties = "".join(f"property {kind} {name}\n" for kind, name in zip(kinds, VERTEX.names, strict=True))
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(vertices)}\n{properties}end_header\n"
    return header.encode() + vertices.tobytes()


def scan_frames(lidars, count=2, blocks=BLOCKS, seed=0):
    rng = np.random.default_rng(seed)
    return [np.concatenate([lidar.scan_scene(rng, blocks) for lidar in lidars]) for _ in range(count)]


def add_faults(vertices, rng, fraction=0.04):
    """Corrupt a `fraction` of returns per fault: zero, saturated or random range, offset, wrong beam."""
    vertices, fault = vertices.copy(), (rng.random(len(vertices)) / fraction).astype(int)
    vertices["distance"][fault == 0], vertices["distance"][fault == 1] = 0, 65535
    vertices["distance"][fault == 2] = rng.integers(100, 20000, (fault == 2).sum())
    for axis in "xyz":
        vertices[axis][fault == 3] += rng.normal(0, 3, (fault == 3).sum())
    vertices["ray"][fault == 4] = rng.permutation(vertices["ray"][fault == 4])
    return vertices


def make_five_sensors(**faults):
    """Return five tilted sensors at LUMPI's positions, with non-contiguous ids."""
    dense = (-24.9, -18.9, *np.linspace(-13.9, -6.9, 8), *np.linspace(-6.06, 2.03, 49), 3, 5, 8, 11, 14.9)
    return [
        Lidar(3, (-9.55, 16.3, -0.64), dense, 1800, (1, -0.5, 20), **faults),
        Lidar(7, (7.72, -13.67, 0.22), tuple(np.linspace(1.9, -24.6, 64)), 2250, **faults),
        Lidar(
            8,
            (-19.38, -1.46, -0.33),
            tuple(np.linspace(-52.1, 52.1, 64)),
            600,
            (0, 3, 0),
            max_range_m=30,
            **faults,
        ),
        Lidar(40, (19.01, 13.54, -0.49), steps=1800, tilt_deg=(8, 4, 0), **faults),
        Lidar(255, (-13.47, -21.54, -0.94), steps=1800, **faults),
    ]
