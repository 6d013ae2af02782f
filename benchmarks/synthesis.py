"""Time the synthesis and dataset commands as subprocesses: `python -m benchmarks.synthesis`.

The baselines only cast the same rays, with Open3D's ray caster on every core. They do no I/O or validation.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from engine.io.open3d_extra import load_open3d
from engine.simulation.junction.plan import Junction
from engine.simulation.junction.scenery import build_scenery
from engine.simulation.junction.traffic import sample_junction_traffic
from engine.simulation.raycasting.bodies import Body
from engine.simulation.raycasting.mesh_cache import sample_body
from engine.simulation.raycasting.scanner import Scanner, generate_all_rays
from engine.simulation.site.class_priors import Priors, resolve_priors
from engine.simulation.site.model import Site
from engine.structures.rig import load_rig_presets
from guards.track import load_preset_tracks
from tests.oracles.rays import get_world_triangles

FRAME_COUNTS = (100, 1000)
TWIN_POINTS = 258_000
CURVE = "range_m = [5, 15, 25, 35, 45]\npoints = [600, 250, 110, 55, 30]\n"
# The child reports VmHWM, because its ru_maxrss would include this process's memory.
ENGINE_SCRIPT = (
    "from engine.cli import main; main(standalone_mode=False); print(open('/proc/self/status').read())"
)
VEHICLES_ONLY_OPTIONS = [
    argument for name in ("Person", "Bicycle", "Motorcycle") for argument in ("--count", f"{name}=0")
]


def run_engine(*arguments: object) -> tuple[float, float]:
    """Run `engine`, and return its seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", ENGINE_SCRIPT, *map(str, arguments)], capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start, int(process.stdout.rpartition("VmHWM:")[2].split()[0]) / 1024


def print_row(title: str, frame_count: int, cost: tuple[float, float], baseline: float | None = None) -> None:
    """Print a table row. `cost` is seconds and peak megabytes, and `baseline` is in frames per second."""
    rate = frame_count / cost[0]
    comparison = f"{baseline:.1f} | {rate / baseline:.1f}x" if baseline else "|"
    print(f"| {title} | {frame_count:,} | {rate:.1f} | {cost[1]:.0f} MB | {comparison} |", flush=True)


def measure_open3d_rate(priors: Priors, extra_rays: int | None) -> float:
    """Return Open3D's frames per second on whole scenes or, with `extra_rays`, on the objects alone."""
    open3d, rig, rng = load_open3d("The baseline"), load_rig_presets()["lumpi"], np.random.default_rng(0)
    junction, rays = Junction.sample_plan(rng), generate_all_rays(Scanner.from_rig(rig))
    pose, scenery = (
        junction.sample_roadside_pose(rig, rng),
        build_scenery(junction, np.empty((0, 7)), [0], 10),
    )
    table = np.hstack([rays.origins, rays.directions])
    table = np.concatenate([table, table[: extra_rays or 0]])
    static_bodies = (
        [] if extra_rays else [Body(scenery.body.shape, pose.transform_boxes(scenery.body.box[None])[0])]
    )

    def cast_frame() -> object:
        kinds, boxes = sample_junction_traffic(junction, priors, scenery.obstacles, 45, rng)
        bodies = [
            sample_body(kind, box, rng) for kind, box in zip(kinds, pose.transform_boxes(boxes), strict=True)
        ]
        vertices = np.concatenate(
            [np.zeros((1, 3, 3)), *map(get_world_triangles, static_bodies + bodies)]
        ).reshape(-1, 3)
        scene = open3d.t.geometry.RaycastingScene()
        scene.add_triangles(
            vertices.astype(np.float32), np.arange(len(vertices), dtype=np.uint32).reshape(-1, 3)
        )
        distances = scene.cast_rays(table)["t_hit"].numpy()
        hit = np.isfinite(distances)
        return table[hit, :3] + table[hit, 3:] * distances[hit, None]

    return measure_frame_rate(cast_frame)


def measure_frame_rate(cast_frame: Callable[[], object], frame_count: int = 30) -> float:
    for _ in range(frame_count):  # warm-up: fills the mesh cache
        cast_frame()
    start = time.perf_counter()
    for _ in range(frame_count):
        cast_frame()
    return frame_count / (time.perf_counter() - start)


def create_full_size_twin(root: Path, frame_count: int) -> None:
    """Simulate a twin that has only vehicles, with 258,000 points in every frame."""
    run_engine(
        "-C", root, "simulate", "scenes", "--name", "raw", "--frames", frame_count, *VEHICLES_ONLY_OPTIONS
    )
    for path in (root / "datasets/raw/pcd").iterdir():
        points = np.load(path)
        np.save(path, points[np.linspace(0, len(points) - 1, TWIN_POINTS).astype(int)])


def measure_commands(root: Path, frame_count: int, scene_rate: float, object_rate: float) -> None:
    def measure_command(
        title: str, *arguments: object, baseline: float | None = None, keep: bool = False
    ) -> None:
        print_row(title, frame_count, run_engine("-C", root, *arguments), baseline)
        if not keep:
            shutil.rmtree(root / "datasets" / str(arguments[-1]), ignore_errors=True)

    cost = run_engine("practice", "create", root, "--twin-frames", frame_count)
    print_row("`practice create`", frame_count + 200, cost, scene_rate)
    scenes = ("simulate", "scenes", "--frames", frame_count)
    measure_command(
        "`simulate scenes`, 50,000 points", *scenes, "--points", 50_000, "--name", "a", baseline=scene_rate
    )
    measure_command("`simulate scenes`, every return", *scenes, "--name", "b", baseline=scene_rate)
    measure_command("`simulate scenes --rig hdl64`", *scenes, "--rig", "hdl64", "--name", "c")
    create_full_size_twin(root, frame_count)
    measure_command(
        "`import synthetic`", "import", "synthetic", root / "datasets/raw", "--name", "full", keep=True
    )
    site = root / "curve.toml"
    site.write_text(
        "".join(f"[classes.{name}.curve]\n{CURVE}" for name in ("Person", "Bicycle", "Motorcycle"))
    )
    measure_command(
        "`simulate insert`", "simulate", "insert", "full", "--site", site, "--name", "d", baseline=object_rate
    )
    measure_command("`simulate repair`", "simulate", "repair", "full", "--scale", 1.1, "--name", "e")
    measure_command("`dataset split`", "dataset", "split", "full", "--name", "thin", keep=True)
    measure_command(
        "`dataset export` of that split", "dataset", "export", root / "export", "--train", "thin", keep=True
    )


def main() -> None:
    classes = load_preset_tracks()["lumpi"].classes
    scene_rate = measure_open3d_rate(resolve_priors(classes, Site()), None)
    object_rate = measure_open3d_rate(
        resolve_priors(classes, Site(), ("person", "bicycle", "motorcycle")), TWIN_POINTS
    )
    print("| Work | Frames | Frames per second | Peak memory | Baseline | Ratio |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        run_engine("practice", "create", Path(scratch, "warm"), "--twin-frames", 50, "--real-frames", 1)
        run_engine("-C", Path(scratch, "warm"), "simulate", "insert", "twin", "--name", "compiled")
        for frame_count in FRAME_COUNTS:
            measure_commands(root := Path(scratch, str(frame_count)), frame_count, scene_rate, object_rate)
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
