"""Ray casting of new bodies into an existing frame, which adds their returns and removes occluded points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from engine.simulation.raycasting.bodies import Body, find_first_hits
from engine.simulation.raycasting.scanner import Rays, Scanner, count_ground_returns, scan_body
from engine.simulation.site.model import Curve, compute_curve_range
from engine.simulation.twin.occluded_points import find_occluded_points
from engine.simulation.twin.occlusion import compute_visibility
from engine.structures.rig import Rig
from engine.utils.arrays import Floats, Indices, Lengths, Vectors
from guards.clouds import Cloud, is_in_range

_OCCLUSION_TOLERANCE_M = 0.05  # a point this close in front of a body does not occlude it
_COUNT_LOG_STD = 0.2  # log-normal sigma of an object's point count about its curve
_MAX_OVERSAMPLING = 32  # beams fire up to this many times per azimuth step to reach a `curve`'s count
_MIN_VISIBLE_FRACTION = 1 / 3  # a more occluded object may get fewer points than its curve
_MAX_NOISE_FACTOR, _MAX_NOISE_STDS = 3.0, 2.5


class OverlayResult(NamedTuple):
    points: Cloud  # the retained points in their original order, then each body's returns
    kept: NDArray[np.bool_]  # mask of the retained input points
    return_counts: Indices  # per body; a body with no return leaves the frame unchanged


class _VisibleHits(NamedTuple):
    rays: Rays
    distances: Lengths
    unoccluded_count: int  # hit count without occlusion


class Overlay:
    def __init__(self, rig: Rig, point_range: Sequence[float]) -> None:
        self.scanner, self._rig, self._point_range = Scanner.from_rig(rig), rig, point_range
        self._ground_return_count = count_ground_returns(self.scanner, rig.ground_z, point_range)

    def add_bodies(
        self,
        points: Cloud,
        point_heights: Lengths,
        bodies: Sequence[Body],
        curves: Sequence[Curve | None],
        rng: Generator,
    ) -> OverlayResult:
        """Add `bodies` to `points`, whose heights above the ground are `point_heights`.

        A body whose curve is None is sampled at the frame's point density.
        """
        if not bodies or not len(points):
            return OverlayResult(points, np.ones(len(points), bool), np.zeros(len(bodies), np.int64))
        xyz = np.ascontiguousarray(points[:, :3])
        frame_points = int(is_in_range(points, self._point_range).sum())
        density = min(max(frame_points, 1) / self._ground_return_count, 1.0)
        max_depth_m, candidates = compute_visibility(self.scanner, xyz, point_heights, bodies, density)

        ranges = self._compute_curve_ranges(bodies, curves)
        hits = self._cast_visible_rays(bodies, dict.fromkeys(range(len(bodies)), 1), max_depth_m)
        target_counts = [
            _sample_target_count(curve, ranges[index], frame_points, rng)
            if curve
            else rng.binomial(len(hits[index].distances), density)
            for index, curve in enumerate(curves)
        ]
        oversampling = {
            index: factor
            for index in hits
            if (factor := _compute_oversampling(target_counts[index], hits[index])) > 1
        }
        hits |= self._cast_visible_rays(bodies, oversampling, max_depth_m)
        returns = [
            self._sample_returns(hits[index], target_counts[index], curves[index], ranges[index], rng)
            for index in range(len(bodies))
        ]

        counts = np.array([len(body_returns) for body_returns in returns])
        visible_bodies = [(bodies[index], candidates[index]) for index in np.flatnonzero(counts).tolist()]
        kept = np.ones(len(points), bool)
        kept[find_occluded_points(self.scanner, xyz, visible_bodies, rng)] = False
        # Additional columns, such as intensity, are sampled from the frame's points.
        added = points.take(rng.integers(len(points), size=counts.sum()), axis=0)
        added[:, :3] = np.concatenate(returns)
        return OverlayResult(np.concatenate([points.compress(kept, axis=0), added]), kept, counts)

    def _compute_curve_ranges(self, bodies: Sequence[Body], curves: Sequence[Curve | None]) -> Floats:
        xy = np.array([body.box[:2] for body in bodies])
        from_origin = [curve is None or curve.measured_from == "origin" for curve in curves]
        return np.where(from_origin, compute_curve_range(xy, None), compute_curve_range(xy, self._rig))

    def _cast_visible_rays(
        self, bodies: Sequence[Body], oversampling: dict[int, int], max_depth_m: Lengths
    ) -> dict[int, _VisibleHits]:
        """Return the unoccluded hits of each body whose index is a key of `oversampling`."""
        scans = {
            index: scan_body(self.scanner, bodies[index], factor) for index, factor in oversampling.items()
        }
        if not scans:
            return {}
        origins = np.concatenate([rays.origins for rays, _ in scans.values()])
        first_bodies = find_first_hits(
            bodies, origins, np.concatenate([rays.directions for rays, _ in scans.values()])
        )
        ends = np.cumsum([len(distances) for _, distances in scans.values()])
        hits = {}
        for (index, (rays, distances)), body_indices in zip(
            scans.items(), np.split(first_bodies, ends[:-1]), strict=True
        ):
            rows = np.flatnonzero(
                (body_indices == index) & (distances < max_depth_m[rays.ray_index] + _OCCLUSION_TOLERANCE_M)
            )
            hits[index] = _VisibleHits(rays.select_rows(rows), distances[rows], len(distances))
        return hits

    def _sample_returns(
        self, hits: _VisibleHits, target_count: int, curve: Curve | None, range_m: float, rng: Generator
    ) -> Vectors:
        """Subsample the hits to `target_count` (at least 1), and add range noise."""
        rows = np.sort(rng.permutation(len(hits.distances))[: max(target_count, 1)])
        rays, distances = hits.rays.select_rows(rows), hits.distances[rows]
        noise_std = self.scanner.compute_range_noise(rays.sensor, distances)
        # Sparse returns have low intensity, and therefore more noise.
        if curve:
            sparsity = max(curve.points) / float(curve.interpolate_count(np.array(range_m)))
            noise_std = self.scanner.noise_m[rays.sensor] * min(sparsity**0.25, _MAX_NOISE_FACTOR)
        noise = noise_std * rng.standard_normal(len(rows)).clip(-_MAX_NOISE_STDS, _MAX_NOISE_STDS)
        return rays.compute_points(distances + noise.astype(np.float32))


def _sample_target_count(curve: Curve, range_m: float, frame_points: int, rng: Generator) -> int:
    median = curve.interpolate_count(np.array(range_m)) * (
        frame_points / curve.frame_points if curve.frame_points else 1
    )
    return round(float(median) * rng.lognormal(0, _COUNT_LOG_STD))


def _compute_oversampling(target_count: int, hits: _VisibleHits) -> int:
    """Return the azimuth oversampling factor needed to reach `target_count` hits."""
    if target_count <= len(hits.distances):
        return 1
    available = max(len(hits.distances), _MIN_VISIBLE_FRACTION * hits.unoccluded_count, 0.5)
    return min(int(np.ceil(1.1 * target_count / available)), _MAX_OVERSAMPLING)
