"""Reference implementation of the server's realism distances: dense matrices and POT."""

import numpy as np
import ot
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist, pdist


def crop_points(frames, point_range):
    points = np.concatenate([frame[:, :3] for frame in frames]).astype(np.float32)
    return points[np.all((points >= point_range[:3]) & (points <= point_range[3:]), axis=1)]


def sample_points(points, size, rng):
    return points[rng.choice(len(points), size, replace=len(points) < size)]


def compute_chamfer_distance(x, y):
    squared = cdist(x, y, "sqeuclidean")
    return squared.min(axis=1).mean() + squared.min(axis=0).mean()


def compute_mmd(x, y, gamma):
    xx, yy, xy = (np.exp(-gamma * cdist(a, b, "sqeuclidean")) for a, b in ((x, x), (y, y), (x, y)))
    n, m = len(x), len(y)
    return (xx.sum() - xx.trace()) / (n * (n - 1)) + (yy.sum() - yy.trace()) / (m * (m - 1)) - 2 * xy.mean()


def compute_emd(x, y):
    return np.sqrt(ot.emd2(ot.unif(len(x)), ot.unif(len(y)), cdist(x, y), numItermax=10**9))


def compute_fpd(x, y):
    shift = x.mean(axis=0) - y.mean(axis=0)
    cov_x, cov_y = np.cov(x, rowvar=False), np.cov(y, rowvar=False)
    return shift @ shift + np.trace(cov_x + cov_y - 2 * sqrtm(cov_x @ cov_y).real)


def compute_realism_distances(synthetic, real, point_range, seed=1234, sample_size=10_000):
    rng = np.random.default_rng(seed)
    x = sample_points(crop_points(synthetic, point_range), sample_size, rng)
    y = sample_points(crop_points(real, point_range), sample_size, rng)
    pooled = np.concatenate([sample_points(side, min(1000, sample_size), rng) for side in (x, y)])
    squared = pdist(pooled, "sqeuclidean")
    gamma = 1 / (2 * np.median(squared[squared > 0]))
    values = {
        "CD": compute_chamfer_distance(x, y),
        "MMD": compute_mmd(x, y, gamma),
        "EMD": compute_emd(x, y),
        "FPD": compute_fpd(x, y),
    }
    return {name: float(value) for name, value in (values | {"MMD_gamma": gamma}).items()}
