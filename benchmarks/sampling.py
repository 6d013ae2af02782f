"""Timing of the GA-EIRFS geometry pass against a loop over instances with Open3D's normals."""

import numpy as np

from benchmarks.inputs import Document
from benchmarks.timing import measure_median_seconds
from engine.sampling.class_counts import ClassCounts
from engine.sampling.geometry import measure_classes
from engine.structures.labels import Labels
from tests.oracles.sampling import compute_class_geometry, estimate_open3d_normals

ENTROPY_TOLERANCE = 0.01  # nats: they differ on equidistant neighbours and collinear points


def time_geometry_pass(frames: dict[str, np.ndarray], truth: Document) -> list[float]:
    """Return the baseline's and the engine's seconds. Both get frames in memory and may use every core."""
    clouds = [frames[frame] for frame in truth]
    labels = [
        Labels.from_arrays([entry["box"] for entry in entries], [entry["class"] for entry in entries])
        for entries in truth.values()
    ]
    class_counts = ClassCounts.from_labels(labels)

    def run_baseline() -> np.ndarray:
        geometry = compute_class_geometry(zip(clouds, labels, strict=True), estimate_open3d_normals)
        return np.array([geometry[name] for name in class_counts.classes.tolist()])

    def run_engine_pass() -> np.ndarray:
        geometry = measure_classes(class_counts, labels, clouds.__getitem__)
        return np.column_stack([geometry.points, geometry.points_per_m2, geometry.entropy])

    expected, actual = run_baseline(), run_engine_pass()  # these runs are also the warm-up
    if not np.allclose(actual, expected, rtol=0, atol=[1e-9, 1e-9, ENTROPY_TOLERANCE], equal_nan=True):
        raise SystemExit(f"The engine's class means differ from the baseline's:\n{actual}\n{expected}")
    return measure_median_seconds([run_baseline, run_engine_pass], 3)
