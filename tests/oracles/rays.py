"""Brute-force ray casting, and reference frames in which the sensor of every point is known."""

import numpy as np
from shapely import Polygon


def make_rotation_matrix(yaw):
    return np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])


def get_world_triangles(body):
    return (body.shape.triangles.astype(float) * body.box[3:6]) @ make_rotation_matrix(
        body.box[6]
    ).T + body.box[:3]


def intersect_triangles(triangles, origin, directions):
    """Return the distance to the nearest triangle along each ray, or inf (Moeller-Trumbore).

    `triangles` is (T, 3, 3), `origin` is (3,) and `directions` is (N, 3).
    """
    edge1, edge2 = triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]
    offset = origin - triangles[:, 0]
    offset_cross_edge1 = np.cross(offset, edge1)
    with np.errstate(divide="ignore", invalid="ignore"):
        inverse_determinant = 1 / (directions @ np.cross(edge2, edge1).T)
        u, v = (
            directions @ np.cross(edge2, offset).T * inverse_determinant,
            directions @ offset_cross_edge1.T * inverse_determinant,
        )
        distance = (edge2 * offset_cross_edge1).sum(axis=1) * inverse_determinant
        return np.where((u >= 0) & (v >= 0) & (u + v <= 1) & (distance > 0), distance, np.inf).min(axis=1)


def intersect_body(body, origin, directions):
    """Return the distance to the body's mesh along each ray, skipping rays that miss its bounding sphere."""
    to_centre = body.box[:3] - origin
    unit = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    is_candidate = np.linalg.norm(np.cross(unit, to_centre), axis=1) <= np.linalg.norm(body.box[3:6]) / 2
    distances = np.full(len(directions), np.inf)
    distances[is_candidate] = intersect_triangles(get_world_triangles(body), origin, directions[is_candidate])
    return distances


def compute_beam_directions(sensor, phase=0.0):
    """Return (N, 3) unit ray directions, ordered by ascending beam elevation, then by azimuth."""
    azimuths = (np.arange(sensor.azimuth_steps) + phase) * 2 * np.pi / sensor.azimuth_steps
    azimuth, elevation = np.meshgrid(azimuths, np.radians(sorted(sensor.elevations_deg)))
    horizontal = np.cos(elevation)
    local = np.stack([horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)], axis=2)
    return local.reshape(-1, 3) @ sensor.compute_axes()


def intersect_box(box, origin, directions):
    local_origin, local_directions = (
        (origin - box[:3]) @ make_rotation_matrix(box[6]),
        directions @ make_rotation_matrix(box[6]),
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        faces = np.stack(
            [(sign * np.array(box[3:6]) / 2 - local_origin) / local_directions for sign in (-1, 1)]
        )
    entry_distance, exit_distance = faces.min(axis=0).max(axis=1), faces.max(axis=0).min(axis=1)
    return np.where((entry_distance <= exit_distance) & (entry_distance > 0), entry_distance, np.inf)


def simulate_reference_frame(rig, boxes=(), slope=(0.0, 0.0), phase=0.37, max_range_m=60):
    """Ray-cast solid boxes on a ground plane. Return the (N, 3) points and their (N,) sensor indices."""
    normal, clouds = np.array([-slope[0], -slope[1], 1]), []
    for sensor in rig.sensors:
        origin, directions = np.array(sensor.origin), compute_beam_directions(sensor, phase)
        with np.errstate(divide="ignore"):
            distance = (rig.ground_z - origin @ normal) / (directions @ normal)
        distance[distance <= 0] = np.inf
        for box in boxes:
            distance = np.minimum(distance, intersect_box(np.array(box), origin, directions))
        in_range = distance < min(max_range_m, sensor.max_range_m)
        clouds.append(origin + directions[in_range] * distance[in_range, None])
    return np.concatenate(clouds).astype(np.float32), np.repeat(range(len(clouds)), [*map(len, clouds)])


def is_inside_box(points, box, pad=0.0):
    return (
        np.abs((points[:, :3] - box[:3]) @ make_rotation_matrix(box[6])) <= np.array(box[3:6]) / 2 + pad
    ).all(axis=1)


def make_footprint(box):
    corners = np.array([(1, 1, 0), (1, -1, 0), (-1, -1, 0), (-1, 1, 0)]) * box[3:6] / 2
    return Polygon((corners @ make_rotation_matrix(box[6]).T + box[:3])[:, :2])


def has_overlap(first, second=None):
    """Return whether a footprint in `first` intersects one in `second` (default: another in `first`)."""
    shapes = [make_footprint(box) for box in first]
    if second is None:
        return any(a.intersects(b) for i, a in enumerate(shapes) for b in shapes[:i])
    return any(a.intersects(make_footprint(box)) for a in shapes for box in second)
