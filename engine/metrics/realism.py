"""The server's four distances between synthetic and real frames."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from engine.metrics.mmd import compute_median_gamma, compute_squared_mmd
from engine.metrics.transport import compute_emd
from engine.utils.parallel import run_in_background
from guards.clouds import is_in_range
from guards.errors import InputError

SAMPLE_SIZE = 10_000
_GAMMA_SAMPLE_SIZE = 1_000


def compute_realism_distances(
    synthetic: Iterable[NDArray[np.float32]],
    real: Iterable[NDArray[np.float32]],
    point_range: Sequence[float],
    seed: int = 1234,
) -> dict[str, float]:
    """Return CD, MMD, EMD, FPD and MMD_gamma for two sets of (N, 3+) frames, each in file-name order."""
    # The draws share one generator, so their order is part of the protocol.
    rng = np.random.default_rng(seed)
    synthetic_sample = _draw_sample(_crop_and_pool(synthetic, point_range, "synthetic"), SAMPLE_SIZE, rng)
    real_sample = _draw_sample(_crop_and_pool(real, point_range, "real"), SAMPLE_SIZE, rng)
    pooled = [_draw_sample(sample, _GAMMA_SAMPLE_SIZE, rng) for sample in (synthetic_sample, real_sample)]

    first, second = synthetic_sample.astype(np.float64), real_sample.astype(np.float64)
    with run_in_background(partial(compute_emd, first, second)) as wait_for_emd:
        gamma = compute_median_gamma(np.concatenate(pooled, dtype=np.float64))
        return {
            "CD": _compute_directed_chamfer(first, second) + _compute_directed_chamfer(second, first),
            "MMD": compute_squared_mmd(first, second, gamma),
            "EMD": wait_for_emd(),
            "FPD": _compute_squared_frechet(synthetic_sample, real_sample),
            "MMD_gamma": gamma,
        }


def _crop_and_pool(
    frames: Iterable[NDArray[np.float32]], point_range: Sequence[float], side: str
) -> NDArray[np.float32]:
    cropped = [np.compress(is_in_range(frame, point_range), frame[:, :3], axis=0) for frame in frames]
    if not cropped:
        raise InputError(f"There are no {side} frames to score. Give at least one.")
    if not any(len(frame) for frame in cropped):
        low, high = (", ".join(f"{bound:g}" for bound in end) for end in (point_range[:3], point_range[3:]))
        raise InputError(
            f"No {side} point lies in the scored range, ({low}) to ({high}). "
            "Give frames of x, y, z in metres, in the track's coordinates."
        )
    return np.concatenate(cropped, dtype=np.float32)


def _draw_sample(points: NDArray[np.float32], size: int, rng: np.random.Generator) -> NDArray[np.float32]:
    return points[rng.choice(len(points), size, replace=len(points) < size)]


def _compute_directed_chamfer(points: NDArray[np.float64], others: NDArray[np.float64]) -> float:
    # A tree cannot split coincident points, and would search them one by one.
    distances, _ = KDTree(np.unique(others, axis=0)).query(points)
    return float(np.mean(np.square(distances)))


def _compute_squared_frechet(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    shift = first.mean(axis=0) - second.mean(axis=0)  # in float32, as on the server
    a, b = _compute_covariance_factor(first), _compute_covariance_factor(second)
    # The nuclear norm is trace(sqrt(A B)), and stays accurate where a flat cloud makes A or B singular.
    return float(shift @ shift) + float(np.sum(a * a) + np.sum(b * b) - 2 * np.linalg.norm(a @ b.T, "nuc"))


def _compute_covariance_factor(points: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return R such that R.T @ R is the sample covariance of the (N, 3) `points`."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    return np.asarray(np.linalg.qr(centred / np.sqrt(len(points) - 1), mode="r"), np.float64)
