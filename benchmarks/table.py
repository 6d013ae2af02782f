"""The speed table of docs/benchmarks.md. Each row also runs its baseline, and the results must agree.

    ENGINE_TEST_DATA=DIR make bench
    ENGINE_TEST_DATA=DIR python -m benchmarks.table [--seed N] [GROUP ...]

Rows that take inputs run twice: on the ECCV 2026 entry, and on a simulated junction generated from the seed.
The realism baseline needs about 6 GB, and the geometry baseline the Open3D extra.
"""

import argparse
import dataclasses
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import spearmanr

from benchmarks import inputs, sampling
from benchmarks.inputs import BenchmarkCase
from benchmarks.timing import measure_median_run, measure_median_seconds, run_engine, run_python, time_call
from engine import api
from engine.datasets.imports.kit_clouds import TEST_CLOUDS
from engine.geometry.device import CPU, Device
from engine.metrics.realism import compute_realism_distances
from engine.stages import STAGES
from engine.submission.build.class_part import run_class_stages
from engine.submission.build.context import BuildContext
from engine.submission.build.frame_provider import TestSetFrameProvider
from engine.submission.build.recipe_resolution import resolve_part_origin
from engine.submission.build.stage_cache import StageCache
from engine.workspace.access_control import open_gate
from guards.boxes import Boxes
from guards.track import load_preset_tracks
from recipes.loader import load_recipe
from tests.oracles import detection, realism, stages
from tests.support import toy
from tests.support.workspace import write_stand_in_paper_recipe

TRACK = load_preset_tracks()["lumpi"]
LARGE_BOX_COUNT, SLICE_FRAME_COUNT = 400_000, 2
UPLOAD_COUNT, MAX_OVERHEAD_S = 1000, 0.3


class BenchmarkRow(NamedTuple):
    title: str
    baseline_s: float
    seconds: float
    target_speedup: float | None  # if None, the target is at most `MAX_OVERHEAD_S` over the baseline
    peak_mb: float | None = None
    max_mb: float | None = None

    def __str__(self) -> str:
        speedup, overhead_s = self.baseline_s / self.seconds, self.seconds - self.baseline_s
        result, target = (
            (f"{speedup:.0f}x", f"{self.target_speedup:g}x")
            if self.target_speedup
            else (f"{overhead_s:+.2f} s", f"+{MAX_OVERHEAD_S} s")
        )
        is_met = speedup >= self.target_speedup if self.target_speedup else overhead_s <= MAX_OVERHEAD_S
        if self.peak_mb and self.max_mb:
            result, target = f"{result}, {self.peak_mb:.0f} MB", f"{target}, {self.max_mb:.0f} MB"
            is_met &= self.peak_mb < self.max_mb
        cells = (
            self.title,
            f"{self.baseline_s:.3g} s",
            f"{self.seconds:.2g} s",
            result,
            target + " (missed)" * (not is_met),
        )
        return f"| {' | '.join(cells)} |"


def require_agreement(
    title: str, actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float
) -> None:
    for key, value in expected.items():
        if (actual[key] is None) != (value is None) or (
            value is not None and abs(actual[key] - value) > tolerance
        ):
            raise SystemExit(f"{title}: {key} is {actual[key]}, and the baseline's is {value}.")


def benchmark_scoring(case: BenchmarkCase, directory: Path) -> Iterator[BenchmarkRow]:
    entry, truth = (
        toy.write_json(directory / "entry.json", case.entry),
        toy.write_json(directory / "truth.json", case.truth),
    )
    boxes_s, expected = time_call(
        lambda: detection.compute_detection_scores(
            inputs.load_json(entry), inputs.load_json(truth), TRACK.classes
        )
    )
    call = partial(api.score, "lumpi", predictions=entry, truth=truth)
    require_agreement("Detection", call().scores, expected, 1e-9)
    yield BenchmarkRow(
        "Detection scores of the entry, in process", boxes_s, *measure_median_seconds([call], 15), 300
    )

    def make_score_command(*arguments: object) -> Callable[[], Any]:
        return partial(run_engine, "score", "--track", "lumpi", "--json", *arguments)

    large_predictions = inputs.replicate_boxes(case.entry, LARGE_BOX_COUNT)
    slices = [
        {frame: document[frame] for frame in [*large_predictions][:SLICE_FRAME_COUNT]}
        for document in (large_predictions, case.truth)
    ]
    slice_s, slice_scores = time_call(lambda: detection.compute_detection_scores(*slices, TRACK.classes))
    files = [toy.write_json(directory / f"slice{n}.json", document) for n, document in enumerate(slices)]
    require_agreement(
        "Many boxes",
        json.loads(make_score_command("--predictions", files[0], "--truth", files[1])().output),
        slice_scores,
        1e-9,
    )
    run = measure_median_run(
        make_score_command(
            "--predictions", toy.write_json(directory / "many.json", large_predictions), "--truth", truth
        ),
        3,
    )
    extrapolated_s = slice_s * _count_box_pairs(large_predictions, case.truth) / _count_box_pairs(*slices)
    yield BenchmarkRow("`engine score` on 400,000 boxes", extrapolated_s, run.seconds, 100, run.peak_mb, 1000)

    sides = case.synthetic, case.real, TRACK.point_range
    frames_s, distances = time_call(partial(realism.compute_realism_distances, *sides))
    require_agreement("Realism", compute_realism_distances(*sides), distances, 1e-6)
    yield BenchmarkRow(
        "Realism, in process",
        frames_s,
        *measure_median_seconds([partial(compute_realism_distances, *sides)], 3),
        12,
    )

    frames = ("--synthetic", toy.write_clouds(directory / "synthetic", case.synthetic))
    frames += ("--reference", toy.write_clouds(directory / "reference", case.real))
    run = measure_median_run(make_score_command("--predictions", entry, "--truth", truth, *frames), 3)
    require_agreement("Both", json.loads(run.output), expected | distances, 1e-6)
    yield BenchmarkRow("`engine score` with both", boxes_s + frames_s, run.seconds, 12, run.peak_mb, 600)


def _count_box_pairs(predictions: inputs.Document, truth: inputs.Document) -> int:
    """Return the number of same-class (prediction, label) pairs, which determines the baseline's time."""
    return sum(
        len(detection.filter_by_class(predictions[frame], label["class"]))
        for frame in truth
        for label in truth[frame]
    )


class _InMemoryFrameProvider(TestSetFrameProvider):
    """Test clouds that are already in memory, as in the baseline."""

    clouds: list[np.ndarray]

    def load_cloud(self, frame_index: int, purpose: str) -> np.ndarray:
        return self.clouds[frame_index]


class _DisabledStageCache(StageCache):
    def get_boxes(self, key: Any, compute: Callable[[], Boxes]) -> Boxes:
        return compute()


def time_box_stages(
    workspace: api.Workspace, case: BenchmarkCase, device: Device = CPU
) -> tuple[float, dict[str, Boxes]]:
    """Run the box stages of `paper`. Return the seconds taken and the boxes by class."""
    track, recipe = workspace.track, load_recipe("paper", workspace.track, STAGES)
    with open_gate(workspace) as gate:
        context = BuildContext.from_workspace(workspace, gate, device)
        frames = _InMemoryFrameProvider(workspace, gate, context.resolver.sources.get(TEST_CLOUDS))
        frames.clouds = [case.clouds[frame] for frame in track.test_ids]
        context = dataclasses.replace(context, frames=frames, cache=_DisabledStageCache(workspace))
        parts = [
            (name, recipe.parts[name], resolve_part_origin(context.resolver, recipe, name))
            for name in track.classes
        ]
        return time_call(lambda: {part[0]: run_class_stages(context, *part).boxes for part in parts})


def benchmark_build(case: BenchmarkCase, directory: Path) -> Iterator[BenchmarkRow]:
    workspace = inputs.create_workspace(case, directory)

    def run_baseline(frame: str) -> dict[str, Any]:
        views = {view: document[frame] for view, document in case.views.items()}
        return stages.apply_paper_recipe(
            case.detector[frame], views, case.second_model[frame], case.clouds[frame]
        )

    baseline_s, expected = time_call(lambda: [*map(run_baseline, workspace.track.test_ids)])
    runs = [time_box_stages(workspace, case) for _ in range(7)]
    for name, boxes in runs[0][1].items():
        expected_entries = [entry for frame in expected for entry in frame[name]]
        _require_same_boxes(
            name,
            boxes,
            np.array([index for index, frame in enumerate(expected) for _ in frame[name]]),
            np.reshape([box for box, _ in expected_entries], (-1, 7)),
            np.array([score for _, score in expected_entries]),
        )
    yield BenchmarkRow(
        "The box stages of `paper`, in process",
        baseline_s,
        statistics.median(seconds for seconds, _ in runs),
        30,
    )

    base, betas = api.build(workspace, write_stand_in_paper_recipe(workspace)), iter(range(1, 10))

    def rebuild_car() -> Any:
        stage = f'{{ op = "rerank", beta = 0.{next(betas)} }}'
        (file := directory / "probe.toml").write_text(
            f'base = "{base.name}"\nstand_in_clouds = true\n'
            f'[classes.Car]\nsource = "detector"\nstages = [{stage}]'
        )
        return run_engine("-C", workspace.root, "build", "--recipe", file, "--json")

    run = measure_median_run(rebuild_car, 7)
    if json.loads(run.output)["changed"] != ["Car"]:
        raise SystemExit("The rebuild changed more than Car.")
    yield BenchmarkRow("`engine build` after one class changes", baseline_s, run.seconds, 10)


def _require_same_boxes(
    name: str, actual: Boxes, frames: np.ndarray, boxes: np.ndarray, scores: np.ndarray
) -> None:
    """Exit unless boxes and rankings agree. A few may differ, as rounding can move a point across a face."""

    def to_feature_vectors(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
        return np.column_stack([frame, box[:, :6], np.cos(box[:, 6]), np.sin(box[:, 6])])

    distance, nearest_indices = KDTree(to_feature_vectors(actual.frame, actual.box)).query(
        to_feature_vectors(frames, boxes)
    )
    is_same = len(actual) == len(boxes) and np.mean(distance < 1e-4) > 0.999
    if not (is_same and spearmanr(actual.score[nearest_indices], scores).statistic > 0.999):
        raise SystemExit(f"The {name} boxes disagree with the baseline's.")


def benchmark_geometry(case: BenchmarkCase, directory: Path) -> Iterator[BenchmarkRow]:
    yield BenchmarkRow(
        "GA-EIRFS geometry pass, in process", *sampling.time_geometry_pass(case.clouds, case.truth), 3
    )


def benchmark_ledger(directory: Path) -> Iterator[BenchmarkRow]:
    inputs.add_uploads(
        workspace := api.init(directory / "ledger", inputs.get_kit_directory(), "Team"), UPLOAD_COUNT
    )
    commands = [
        ["--help"],
        ["status"],
        ["predict", "s900"],
        ["ledger", "query", "history", "Person"],
        ["ledger", "sql", "SELECT count(*) FROM uploads"],
    ]
    runs = [
        partial(run_python, "-c", "import duckdb, click"),
        *(partial(run_engine, "-C", workspace.root, *command) for command in commands),
    ]
    import_only_s, *command_times = np.median([[run().seconds for run in runs] for _ in range(9)], axis=0)
    for command, seconds in zip(commands, command_times, strict=True):
        arguments = [argument for argument in command[:2] if argument != "s900"]
        yield BenchmarkRow(
            f"`engine {' '.join(arguments)}`, {UPLOAD_COUNT:,} uploads", import_only_s, seconds, None
        )


def measure_compile_time(directory: Path) -> str:
    sides = [
        toy.write_clouds(directory / name, [toy.make_cloud(seed)]) for seed, name in enumerate(("a", "b"))
    ]
    os.environ["NUMBA_CACHE_DIR"] = str(directory / "compiled")
    first, second = (
        run_engine("score", "--track", "lumpi", "--synthetic", sides[0], "--reference", sides[1])
        for _ in "12"
    )
    del os.environ["NUMBA_CACHE_DIR"]
    return (
        f"Compiling adds {first.seconds - second.seconds:.1f} s to the first realism score after installing."
    )


def main() -> None:
    groups = {"scoring": benchmark_scoring, "building": benchmark_build, "geometry": benchmark_geometry}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"{', '.join(groups)} or ledger; default all"
    )
    parser.add_argument("--seed", type=int, default=2027)
    arguments = parser.parse_args()
    requested = arguments.groups or [*groups, "ledger"]
    cases = {"shared": inputs.load_entry_case(), "simulated": inputs.generate_case(arguments.seed)}

    print("| Input | Work | Baseline | Time | Result | Target |\n| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for group in (groups[name] for name in requested if name in groups):
            for name, case in cases.items():
                for row in group(case, Path(tempfile.mkdtemp(dir=scratch))):
                    print(f"| {name} {row}", flush=True)
        for row in benchmark_ledger(Path(scratch)) if "ledger" in requested else ():
            print(f"| generated {row}", flush=True)
        if "scoring" in requested:
            print(f"\n{measure_compile_time(Path(scratch))}")


if __name__ == "__main__":
    main()
