"""Score and time the frame stages on held-out real frames.

    ENGINE_TEST_DATA=DIR python -m benchmarks.alignment [CASE ...]

"Unpaired" samples the points in their stored order, as the server does.
"Paired" first sorts both sides along one space-filling curve, which reduces the variance of a difference.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import stdev

import numpy as np
from scipy.spatial import KDTree

from benchmarks.realism import Frames, load_lumpi_frames
from benchmarks.reference_data import get_reference_data_directory
from benchmarks.timing import measure_median_seconds
from engine import api
from engine.experiments.realism.seeded_scores import score_by_seed, sort_along_curve
from engine.metrics.realism import compute_realism_distances
from engine.practice.domains import PracticeDomains
from engine.practice.organiser_files import create_practice_track
from engine.utils.parallel import map_parallel
from guards.score_formula import compute_realism_score
from tests.engine.alignment.sites import TRACK, run_stages, with_nulls
from tests.support import toy

SEED_COUNT, LARGE_SEED_COUNT = 5, 40
POOL_FRAME_COUNT = 400
Case = tuple[Frames, Frames, Frames]  # synthetic, real for fitting, real for evaluation
CHAINS = [["affine"], ["register"], ["covariance"], ["quantiles"], ["density"], ["fill"], ["match"]]


def load_lumpi_case(null_percents: tuple[int, int] = (0, 0)) -> Case:
    synthetic, real = map(with_nulls, load_lumpi_frames(), null_percents)
    return synthetic, real[:20], real[20:]


def generate_practice_case(seed: int) -> Case:
    domains = PracticeDomains(create_practice_track(seed, 5), seed)
    real = [domains.simulate_real_frame(number).points for number in range(100)]
    return (
        [domains.simulate_twin_frame(number).points for number in range(POOL_FRAME_COUNT)],
        real[:50],
        real[50:],
    )


CASES: dict[str, Callable[[], Case]] = {
    "lumpi": load_lumpi_case,
    "nulls": partial(load_lumpi_case, (25, 31)),
    **{f"practice-{seed}": partial(generate_practice_case, seed) for seed in (917, 1018, 1119)},
}


def resample_by_voxel_weights(synthetic: Frames, real: Frames) -> Frames:
    """Apply the baseline: `affine`, then resampling weighted by 1 m voxels, which duplicates most points."""
    frames = [
        frame[(np.abs(frame) <= (40, 40, 5)).all(axis=1)] for frame in run_stages(synthetic, real, "affine")
    ]

    def voxelise_clouds(clouds: Frames) -> tuple[np.ndarray, ...]:
        x, y, z = (np.floor(np.concatenate(clouds)).astype(int) + 64).T
        keys, voxel_indices, counts = np.unique(x << 16 | y << 8 | z, return_inverse=True, return_counts=True)
        return np.column_stack([keys >> 16, keys >> 8 & 255, keys & 255]), voxel_indices, counts

    (synthetic_voxels, voxel_indices, counts), (real_voxels, _, real_counts) = (
        voxelise_clouds(frames),
        voxelise_clouds(real),
    )
    weights = (
        np.bincount(KDTree(synthetic_voxels).query(real_voxels)[1], real_counts, len(synthetic_voxels))
        / counts
    )[voxel_indices]
    rng, frame_weights = np.random.default_rng(0), np.split(weights, np.cumsum([*map(len, frames)])[:-1])
    return [
        rng.choice(frame, 50_000, p=point_weights / point_weights.sum())
        for frame, point_weights in zip(frames, frame_weights, strict=True)
    ]


def compare_stages(name: str) -> None:
    pool, fit_frames, held_out = CASES[name]()
    raw, sorted_held_out = (
        run_stages(pool, fit_frames, "pick", frame_count=50),
        sort_along_curve(held_out, TRACK),
    )
    variants = {"real": fit_frames, "raw": raw, "reweighted": resample_by_voxel_weights(raw, fit_frames)}
    variants |= {", ".join(chain): run_stages(raw, fit_frames, *chain) for chain in CHAINS}
    if len(pool) > len(raw):
        variants |= {
            ", ".join(chain): run_stages(pool, fit_frames, *chain, frame_count=50)
            for chain in (["select"], ["select", "match"])
        }

    def score_unpaired(clouds: Frames) -> np.ndarray:
        runs = map_parallel(
            partial(compute_realism_distances, clouds, held_out, TRACK.point_range),
            range(LARGE_SEED_COUNT),
            None,
        )
        return np.array([compute_realism_score(TRACK, distances) for distances in runs])

    paired = {
        variant: np.array(
            [scores["score_realism"] for scores in score_by_seed(clouds, sorted_held_out, TRACK, SEED_COUNT)]
        )
        for variant, clouds in variants.items()
    }
    print(f"\n{name}\n| Frames | Paired | Difference from real | Standard error | Gap closed |")
    for variant, scores in paired.items():
        gaps = scores - paired["real"]
        error = stdev(gaps) / SEED_COUNT**0.5
        closed = 1 - gaps.mean() / (paired["raw"] - paired["real"]).mean()
        print(f"| {variant} | {scores.mean():.4f} | {gaps.mean():+.4f} | {error:.4f} | {closed:.0%} |")
    unpaired = np.array([score_unpaired(variants[variant]) for variant in ("raw", "match", "real")])
    for seed_count in (SEED_COUNT, LARGE_SEED_COUNT):
        before, after, real_score = unpaired[:, :seed_count].mean(axis=1)
        error = stdev((unpaired[1] - unpaired[2])[:seed_count]) / seed_count**0.5
        print(
            f"Unpaired, {seed_count} seeds: raw {before:.4f}, match {after:.4f}, real {real_score:.4f}; "
            f"error of the difference {error:.4f}; gap closed {(after - before) / (real_score - before):.0%}"
        )
    match_s, baseline_s = measure_median_seconds(
        [partial(run_stages, raw, fit_frames, "match"), partial(resample_by_voxel_weights, raw, fit_frames)],
        3,
    )
    print(f"Fitting and applying: match {match_s:.2f} s, reweighted {baseline_s:.2f} s", flush=True)


def time_build_command(data: Path) -> None:
    """Time an uncached frames-only build, including start-up, the gate, the ledger and the zip."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        workspace = api.init(directory / "ws", data / "kit", "Team")
        api.import_synthetic(workspace, data / "synthetic", "twin")
        api.import_real(workspace, toy.write_clouds(directory / "real", load_lumpi_frames()[1][:20]), "real")
        for stage in ("affine", "match"):
            stages = f'stages = [{{ op = "{stage}", reference = "real" }}]'
            text = f'other_classes.empty = true\n[frames]\nsource = "twin"\n{stages}'
            (recipe := directory / f"{stage}.toml").write_text(text)
            start = time.perf_counter()
            command = [sys.executable, "-m", "engine", "-C", workspace.root, "build", "--recipe", recipe]
            subprocess.run(command, check=True, capture_output=True)
            print(f"engine build with {stage}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    cases = parser.parse_args().cases or CASES
    time_build_command(get_reference_data_directory() / "data/lumpi")
    for case in cases:
        compare_stages(case)
