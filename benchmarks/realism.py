"""Time the realism distances against the dense reference implementation, which needs about 6 GB.

    ENGINE_TEST_DATA=DIR python -m benchmarks.realism [--no-baseline] [CASE ...]

Each measurement runs in a separate process, to isolate its peak memory.
"""

import argparse
import importlib
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.reference_data import get_reference_data_directory

Frames = list[NDArray[np.float32]]

ENGINE_MODULE, BASELINE_MODULE = "engine.metrics.realism", "tests.oracles.realism"
RANGE = (-40, -40, -5, 40, 40, 5)
TOLERANCE = 1e-6
POINT_COUNT = 500_000


class RealismBenchmarkResult(NamedTuple):
    values: dict[str, float]
    import_s: float
    call_s: float
    peak_mb: float


def load_lumpi_frames() -> tuple[Frames, Frames]:
    directory = get_reference_data_directory() / "data/lumpi"
    synthetic, real = (
        [np.fromfile(path, "<f4").reshape(-1, 3) for path in sorted((directory / side).glob("*.bin"))]
        for side in ("synthetic", "real")
    )
    return synthetic, real


def simulate_scan(seed: int, height_m: float, null_fraction: float = 0.0) -> Frames:
    """Simulate a spinning LiDAR's rings on flat ground, bounded by a surrounding wall."""
    rng = np.random.default_rng(seed)
    azimuth = rng.uniform(0, 2 * np.pi, POINT_COUNT)
    slope = np.tan(np.radians(rng.choice(np.linspace(0.5, 25, 64), POINT_COUNT)))
    range_m = np.minimum(height_m / slope, 35 + 4 * np.sin(5 * azimuth + seed))
    points = np.stack([range_m * np.cos(azimuth), range_m * np.sin(azimuth), -range_m * slope], axis=1)
    points += rng.normal(0, 0.02, points.shape)
    points[rng.random(POINT_COUNT) < null_fraction] = 0
    return [points.astype(np.float32)]


def sample_gaussian_mixture(seed: int, centres: NDArray[np.float64], spread_m: NDArray[np.float64]) -> Frames:
    rng = np.random.default_rng(seed)
    component_indices = rng.integers(0, len(centres), POINT_COUNT)
    return [
        (
            centres[component_indices] + rng.normal(0, 1, (POINT_COUNT, 3)) * spread_m[component_indices]
        ).astype(np.float32)
    ]


def sample_random_clusters(seed: int) -> Frames:
    rng = np.random.default_rng(seed)
    return sample_gaussian_mixture(
        seed, rng.uniform(-1, 1, (30, 3)) * [35, 35, 2], rng.uniform(0.2, 4, (30, 3))
    )


def sample_single_cluster(seed: int, x_m: float) -> Frames:
    return sample_gaussian_mixture(seed, np.array([[x_m, 0, 0]]), np.array([[2, 3, 1.0]]))


def sample_dense_core(seed: int) -> Frames:
    return sample_gaussian_mixture(seed, np.zeros((5, 3)), np.array([[0.3, 0.3, 0.3]] * 4 + [[20, 20, 2]]))


CASES: dict[str, Callable[[], tuple[Frames, Frames]]] = {
    "lumpi": load_lumpi_frames,
    "rings": lambda: (simulate_scan(1, 2.0), simulate_scan(2, 2.4)),
    "nulls": lambda: (simulate_scan(3, 2.0), simulate_scan(4, 2.4, null_fraction=0.31)),
    "blobs": lambda: (sample_random_clusters(5), sample_random_clusters(6)),
    "far-apart": lambda: (sample_single_cluster(7, -30), sample_single_cluster(8, 30)),
    "narrow-kernel": lambda: (sample_dense_core(9), sample_dense_core(10)),
}


def measure_case(module: str, case: str) -> RealismBenchmarkResult:
    synthetic, real = CASES[case]()
    started = time.perf_counter()
    compute_distances = importlib.import_module(module).compute_realism_distances
    imported = time.perf_counter()
    values = compute_distances(synthetic, real, RANGE)
    call_s = time.perf_counter() - imported
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return RealismBenchmarkResult(values, imported - started, call_s, peak_mb)


def measure_in_subprocess(module: str, case: str) -> RealismBenchmarkResult:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_case, module, case).result()


def compare_case(case: str, with_baseline: bool) -> bool:
    """Print one case's row and return whether the values agree. The time includes loading cached JIT code."""
    engine_result = measure_in_subprocess(ENGINE_MODULE, case)
    row = f"{case:14} engine {engine_result.call_s:5.2f} s {engine_result.peak_mb:4.0f} MB"
    if not with_baseline:
        print(row, flush=True)
        return True
    baseline = measure_in_subprocess(BASELINE_MODULE, case)
    error = np.max([abs(engine_result.values[name] - value) for name, value in baseline.values.items()])
    print(
        f"{row}   baseline {baseline.call_s:5.1f} s {baseline.peak_mb:5.0f} MB   "
        f"{baseline.call_s / engine_result.call_s:5.1f}x faster   largest difference {error:.0e}",
        flush=True,
    )
    return bool(error <= TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--no-baseline", action="store_true", help="time only the engine")
    arguments = parser.parse_args()
    cases = arguments.cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if "lumpi" in cases:
        get_reference_data_directory()  # to fail before any slow work

    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["NUMBA_CACHE_DIR"] = empty_cache
        first = measure_in_subprocess(ENGINE_MODULE, cases[0])
        print(
            f"First run, which compiles: {first.call_s:.2f} s, {first.peak_mb:.0f} MB. "
            f"Imports: {first.import_s:.2f} s."
        )
        mismatched_cases = [case for case in cases if not compare_case(case, not arguments.no_baseline)]
    if mismatched_cases:
        raise SystemExit(
            f"The engine and the baseline differ by more than {TOLERANCE} on: {mismatched_cases}"
        )


if __name__ == "__main__":
    main()
