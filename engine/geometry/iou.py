"""Exact IoU of rotated boxes. A box is x, y, z, length, width, height, yaw, with z at its centre."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.geometry.device import CPU, Array, Device
from engine.geometry.grid import SpatialGrid


class Overlaps(NamedTuple):
    """The box pairs whose footprints overlap, sorted by `first`, then `second`. All arrays are (P,)."""

    first: NDArray[np.int64]  # index into the first box array
    second: NDArray[np.int64]  # index into the second
    bev: NDArray[np.float64]  # bird's-eye IoU
    volume: NDArray[np.float64]  # 3D IoU


class Cuboids(NamedTuple):
    """Boxes in columnar form: centres and half sizes in metres, and unit headings. All arrays are (N,)."""

    x: Array
    y: Array
    z: Array
    half_length: Array
    half_width: Array
    half_height: Array
    cos: Array
    sin: Array

    @classmethod
    def from_boxes(cls, boxes: NDArray[np.float64], pad_m: float = 0.0) -> "Cuboids":
        x, y, z, length, width, height, yaw = np.ascontiguousarray(boxes.T)
        return cls(
            x, y, z, length / 2 + pad_m, width / 2 + pad_m, height / 2 + pad_m, np.cos(yaw), np.sin(yaw)
        )

    def compute_half_extents(self) -> NDArray[np.float64]:
        """Return the (N, 2) half sizes of the footprints' axis-aligned bounding boxes."""
        cos, sin = np.abs(self.cos), np.abs(self.sin)
        return np.column_stack(
            [cos * self.half_length + sin * self.half_width, sin * self.half_length + cos * self.half_width]
        )

    def to_device(self, device: Device) -> "Cuboids":
        return Cuboids(*map(device.to_device, self))

    def select_rows(self, index: Array) -> "Cuboids":
        return Cuboids(*(column[index] for column in self))


def find_overlaps(
    first: NDArray[np.float64],
    second: NDArray[np.float64],
    first_group: NDArray[np.int64],
    second_group: NDArray[np.int64],
    *,
    iou_threshold: float = 0.0,
    device: Device = CPU,
) -> Overlaps:
    """Return the pairs of boxes in the same group whose bird's-eye IoU exceeds `iou_threshold`.

    `first` is (N, 7) and `second` is (M, 7); their group ids are (N,) and (M,). The comparison is strict. A
    footprint with a non-positive side overlaps nothing.
    """
    xp = device.xp
    a, b = Cuboids.from_boxes(first), Cuboids.from_boxes(second)
    half_extents_a, half_extents_b = a.compute_half_extents(), b.compute_half_extents()
    max_half_extent = half_extents_b.max(axis=0, initial=0.0)
    grid = SpatialGrid(second[:, :2], second_group, float(np.clip(2 * max_half_extent[1], 1.0, 20.0)), device)
    bounds_a = _compute_bounds(a, half_extents_a, device)
    bounds_b = _compute_bounds(b, half_extents_b, device)
    a, b, sorted_indices = a.to_device(device), b.to_device(device), grid.order

    batches = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))]
    for i, sorted_index in grid.iter_candidates(first[:, :2], half_extents_a + max_half_extent, first_group):
        j = sorted_indices[sorted_index]
        is_candidate = _can_exceed_iou(
            xp, [bound[i] for bound in bounds_a], [bound[j] for bound in bounds_b], iou_threshold
        )
        i, j = i[is_candidate], j[is_candidate]
        bev, volume = _compute_pair_iou(xp, a.select_rows(i), b.select_rows(j))
        is_overlap = bev > iou_threshold
        batches.append(
            (
                device.to_host(i[is_overlap]),
                device.to_host(j[is_overlap]),
                device.to_host(bev[is_overlap]),
                device.to_host(volume[is_overlap]),
            )
        )
    i, j, bev, volume = (np.concatenate(column) for column in zip(*batches, strict=True))
    order = np.argsort(i * len(second) + j, kind="stable")
    return Overlaps(i[order], j[order], bev[order], volume[order])


def _compute_bounds(boxes: Cuboids, half_extents: NDArray[np.float64], device: Device) -> list[Array]:
    """Return the footprints' min x, max x, min y, max y and area, each (N,)."""
    has_area = (boxes.half_length > 0) & (boxes.half_width > 0)
    area = np.where(has_area, 4 * boxes.half_length * boxes.half_width, 0.0)
    x, y = half_extents.T
    return [device.to_device(bound) for bound in (boxes.x - x, boxes.x + x, boxes.y - y, boxes.y + y, area)]


def _can_exceed_iou(xp: Any, a: list[Array], b: list[Array], iou_threshold: float) -> Array:
    """Return the (P,) mask of pairs that can exceed `iou_threshold`, given rows of `_compute_bounds`.

    An intersection is at most that of the bounding boxes, and at most either area.
    """
    overlap_x = xp.minimum(a[1], b[1]) - xp.maximum(a[0], b[0])
    overlap_y = xp.minimum(a[3], b[3]) - xp.maximum(a[2], b[2])
    max_intersection = xp.minimum(overlap_x * overlap_y, xp.minimum(a[4], b[4]))
    return (
        (overlap_x > 0)
        & (max_intersection > 0)
        & (max_intersection * (1 + 1e-9) >= iou_threshold * (a[4] + b[4] - max_intersection))
    )


def _compute_pair_iou(xp: Any, a: Cuboids, b: Cuboids) -> tuple[Array, Array]:
    """Return the bird's-eye and 3D IoU of corresponding rows of `a` and `b`."""
    area_a, area_b = 4 * a.half_length * a.half_width, 4 * b.half_length * b.half_width
    intersection_area = xp.minimum(_compute_intersection_area(xp, a, b), xp.minimum(area_a, area_b))
    top = xp.minimum(a.z + a.half_height, b.z + b.half_height)
    bottom = xp.maximum(a.z - a.half_height, b.z - b.half_height)
    intersection_volume = intersection_area * (top - bottom)
    union = 2 * (area_a * a.half_height + area_b * b.half_height) - intersection_volume
    iou_3d = xp.where(intersection_volume > 0, intersection_volume, 0.0) / xp.where(
        intersection_volume > 0, union, 1.0
    )
    return intersection_area / (area_a + area_b - intersection_area), iou_3d


def _compute_intersection_area(xp: Any, a: Cuboids, b: Cuboids) -> Array:
    """Integrate the outline of `a`, clamped into `b`, by Green's theorem.

    Clamping is continuous, so shared edges and corners need no special case, unlike in polygon clipping.
    """
    dx, dy = a.x - b.x, a.y - b.y
    x, y = dx * b.cos + dy * b.sin, dy * b.cos - dx * b.sin
    cos, sin = a.cos * b.cos + a.sin * b.sin, a.sin * b.cos - a.cos * b.sin
    corners = []
    for length_sign, width_sign in ((1, 1), (-1, 1), (-1, -1), (1, -1)):
        longitudinal, lateral = length_sign * a.half_length, width_sign * a.half_width
        corners.append((x + longitudinal * cos - lateral * sin, y + longitudinal * sin + lateral * cos))

    area = 0.0
    for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
        y_enter, y_leave = _clamp_symmetric(xp, y0, b.half_width), _clamp_symmetric(xp, y1, b.half_width)
        edge_dy = xp.where(y_enter == y_leave, 1.0, y1 - y0)
        x_enter = x0 + (y_enter - y0) / edge_dy * (x1 - x0)
        x_leave = x0 + (y_leave - y0) / edge_dy * (x1 - x0)
        area = area + (y_leave - y_enter) * _compute_clamped_mean(xp, x_enter, x_leave, b.half_length)
    return xp.where(area > 0, area, 0.0)


def _clamp_symmetric(xp: Any, value: Array, limit: Array) -> Array:
    return xp.minimum(xp.maximum(value, -limit), limit)


def _compute_clamped_mean(xp: Any, start: Array, end: Array, limit: Array) -> Array:
    """Return the mean of clamp(x, -limit, limit) for x uniform between `start` and `end`."""
    low, high = xp.minimum(start, end), xp.maximum(start, end)
    low_inside, high_inside = _clamp_symmetric(xp, low, limit), _clamp_symmetric(xp, high, limit)
    length_inside, midpoint = high_inside - low_inside, (low_inside + high_inside) / 2
    length_above = xp.maximum(high, limit) - xp.maximum(low, limit)
    length_below = xp.minimum(high, -limit) - xp.minimum(low, -limit)
    length = length_inside + length_above + length_below
    integral = length_inside * midpoint + (length_above - length_below) * limit
    return xp.where(length > 0, integral / xp.where(length > 0, length, 1.0), midpoint)
