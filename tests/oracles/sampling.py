"""Reference implementation of GA-EIRFS from the paper's equations, looping over instances and points."""

import math
from collections import Counter, defaultdict

import numpy as np
from scipy.spatial import KDTree

from engine.io.open3d_extra import load_open3d
from tests.oracles.stages import is_inside_box


def estimate_scipy_normals(points):
    normals = []
    for indices in KDTree(points).query(points, 30, distance_upper_bound=0.5)[1]:
        neighbours = points[indices[indices < len(points)]]
        normals.append(np.linalg.eigh(np.cov(neighbours.T))[1][:, 0] if len(neighbours) >= 3 else (0, 0, 1))
    return np.array(normals, float)


def estimate_open3d_normals(points):
    open3d = load_open3d("The reference normal estimation")
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    cloud.estimate_normals(open3d.geometry.KDTreeSearchParamHybrid(radius=0.5, max_nn=30))
    return np.array(cloud.normals)


def compute_normal_entropy(normals):
    normals = np.where(abs(normals) < 1e-3, 0, normals)
    for axis in range(3):  # the last non-zero component determines the sign
        normals = np.where(normals[:, [axis]] < 0, -normals, normals)
    x, y, z = normals.T + 0.0
    azimuth, elevation = np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arcsin(np.clip(z, -1, 1)))
    counts = np.histogram2d(azimuth, elevation, 16, [(0, 360), (-90, 90)])[0]
    frequencies = counts[counts > 0] / len(normals)
    return -(frequencies * np.log(frequencies)).sum()


def compute_class_geometry(frames, estimate_normals=estimate_scipy_normals):
    """Return each class's mean point count, points per m² and entropy. A frame is (cloud, labels)."""
    statistics = defaultdict(lambda: ([], [], []))
    for cloud, labels in frames:
        for box, name in zip(labels.box, labels.name.tolist(), strict=True):
            points = cloud[is_inside_box(cloud, box), :3].astype(float)
            length, width, height = box[3:6]
            counts, densities, entropies = statistics[name]
            counts.append(len(points))
            area = 2 * (length * width + length * height + width * height)
            densities.append(min(len(points), 100 * area) / area)
            if len(points) >= 10:
                entropies.append(compute_normal_entropy(estimate_normals(points)))
    return {
        name: [np.mean(values) if values else math.nan for values in lists]
        for name, lists in statistics.items()
    }


def compute_geometry_scores(geometry):
    def normalise_min_max(values):
        return [(value - min(values)) / (max(values) - min(values)) for value in values]

    points, densities, entropies = zip(*geometry.values(), strict=True)
    terms = zip(
        geometry,
        normalise_min_max(np.log1p(points)),
        normalise_min_max(entropies),
        normalise_min_max(densities),
        strict=True,
    )
    return {name: 0.5 * (1 - d) + 0.3 * h + 0.2 * (1 - s) for name, d, h, s in terms}


def compute_frame_probabilities(frames, method, threshold=0.01, scores=None):
    """Return each frame's sampling probability. A frame is the list of its labels' class names."""
    box_counts = Counter(name for names in frames for name in names)
    factors = {}
    for name, box_count in box_counts.items():
        f_i, f_b = sum(name in names for names in frames) / len(frames), box_count / box_counts.total()
        q = math.sqrt(threshold / math.sqrt(f_i * f_b))
        factors[name] = {
            "uniform": 1,
            "rfs": max(1, math.sqrt(threshold / f_i)),
            "irfs": max(1, q),
            "e-irfs": math.exp(2 * q),
            "ga-eirfs": scores and math.exp(2 * q * (1 + scores[name])),
        }[method]
    weights = [max((factors[name] for name in names), default=1) for names in frames]
    return [weight / sum(weights) for weight in weights]
