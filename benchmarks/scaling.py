"""Time the commands on typical and tenfold simulated inputs, to show how time and memory scale.

    ENGINE_TEST_DATA=DIR python -m benchmarks.scaling [GROUP ...]

Each command runs once as a subprocess and once in this process, with an empty cache. It needs about 8 GB of
disk space.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import inputs
from benchmarks.inputs import BenchmarkCase
from benchmarks.reference_data import get_reference_data_directory
from benchmarks.timing import run_engine, time_call
from engine import api
from engine.cli import main
from engine.datasets.label_text import format_labels
from engine.geometry.subsampling import subsample_points
from engine.structures.labels import Labels
from tests.support import toy

# A command's label and arguments. `{}` in an argument is replaced by "process" or "call", for its two runs.
Jobs = Iterator[tuple[str, list[object]]]
_FRAME_POINTS = 5000  # so that 10,000 frames fit on disk
_VIEWS = ["id", "fx", "fy", "fxy", *(f"z{step / 100}" for step in range(1, 9))]


def _write_recipe(directory: Path, text: str) -> Path:
    (path := directory / "probe.toml").write_text(text)
    return path


def generate_box_jobs(case: BenchmarkCase, workspace: api.Workspace, directory: Path, scale: int) -> Jobs:
    """400,000 and 4 million boxes"""
    (predictions_path := directory / "many.json").write_bytes(
        msgspec.json.encode(inputs.replicate_boxes(case.entry, 400_000 * scale))
    )
    truth = toy.write_json(directory / "truth.json", case.truth)
    yield "score", ["score", "--track", "lumpi", "--predictions", predictions_path, "--truth", truth]
    yield "import detections", ["import", "detections", predictions_path, "--name", "many-{}"]
    text = (
        'base = "paper-1"\n[other_classes]\nsource = "many-process"\nstages = [{ op = "rerank", beta = 1 }]'
    )
    yield (
        "build, re-ranking all",
        ["build", "--recipe", _write_recipe(directory, text), "--out", directory / "{}.zip"],
    )
    yield "validate", ["validate", directory / "process.zip"]
    yield "export", ["export", "process", "--out", directory / "again-{}.zip"]
    yield "import submission", ["import", "submission", directory / "process.zip", "--name", "zip-{}"]
    yield "diff", ["diff", "paper-1", "process"]


def generate_frame_jobs(case: BenchmarkCase, workspace: api.Workspace, directory: Path, scale: int) -> Jobs:
    """1,000 and 10,000 frames"""
    scenes = [
        (subsample_points(case.clouds[frame], _FRAME_POINTS), labels) for frame, labels in case.truth.items()
    ]
    for part in ("pcd", "lbl", "../recording"):
        (directory / "town" / part).mkdir(parents=True)
    for number in range(1000 * scale):
        points, labels = scenes[number % len(scenes)]
        np.save(
            directory / f"town/pcd/{number:06d}.npy", points + np.float32(1e-3 * (number + 1) / scale / 10)
        )
        (points - np.float32(1e-3 * (number + 1) / scale / 10)).tofile(
            directory / f"recording/{number + 100_000}.bin"
        )
        text = format_labels(
            Labels.from_arrays([label["box"] for label in labels], [label["class"] for label in labels]),
            actors=True,
        )
        (directory / f"town/lbl/{number:06d}.txt").write_text(text)
    yield "import synthetic", ["import", "synthetic", directory / "town", "--name", "town-{}"]
    yield "dataset split", ["dataset", "split", "town-process", "--name", "half-{}", "--every", 2]
    yield "dataset export", ["dataset", "export", directory / "out-{}", "--train", "town-process"]
    yield "sampling", ["sampling", "town-process"]
    yield "site fit", ["site", "fit", "town-process", "--name", "site-{}", "--rig", "lumpi"]
    workspace.bind("twin", "town-process")
    yield "align", ["align", "town-process", "--name", "aligned-{}"]
    yield "build --recipe recommended", ["build", "--recipe", "recommended"]
    yield "import real", ["import", "real", directory / "recording", "--name", "recording-{}"]
    yield "realism", ["realism", "--reference", "recording-process", "--seeds", 2]
    yield "view", ["view", "town-process", 7, "--out", directory / "{}.png"]
    yield "guard audit", ["guard", "audit"]
    yield "ledger check", ["ledger", "check"]
    yield "ledger backup", ["ledger", "backup", directory / "backup-{}"]
    yield "ledger restore", ["ledger", "restore", directory / "backup-process", directory / "restored-{}"]
    yield "ledger clean", ["ledger", "clean"]


def generate_model_jobs(case: BenchmarkCase, workspace: api.Workspace, directory: Path, scale: int) -> Jobs:
    """100 and 1,000 frames to train on; 30 and 300 in a split"""
    api.train(workspace, "twin", "detector", config="cpu", epochs=10 // scale)  # equal step counts
    api.build(workspace, "paper")
    run = workspace.root / "runs/detector"
    network = ["--config", run / "config.yaml", "--checkpoint", run / f"epoch_{10 // scale}.pth"]
    api.export_frames(workspace, directory / "val", "val")
    yield "train, one epoch", ["train", "twin", "--name", "net-{}", "--config", "cpu", "--epochs", 1]
    yield "detect", ["detect", directory / "val/frames", *network, "--out", directory / "{}.json"]
    yield "audit split", ["audit", "split", "val"]
    for argv in (
        ["diagnose", "paper"],
        ["calibrate", "paper"],
        ["audit", "recipe", "paper"],
        ["measure", "paper-1"],
    ):
        yield " ".join(argv[:-1]), [*argv, "--split", "val"]
    yield "tune, one class", ["tune", "paper", "--split", "real", "--confirm", "val", "--class", "Car"]


def generate_ensemble_jobs(
    case: BenchmarkCase, workspace: api.Workspace, directory: Path, scale: int
) -> Jobs:
    """5 models with 4 views, and 18 with 12"""
    model_count, views = (5, _VIEWS[:4]) if scale == 1 else (18, _VIEWS)
    for model_index in range(model_count):
        files = {}
        for number, view in enumerate(views):
            detections = inputs.replicate_boxes(
                case.views.get(view, case.detector), 1, seed=model_index * 100 + number
            )
            (file := directory / f"{view}.json").write_bytes(msgspec.json.encode(detections))
            files[view] = file
        api.import_detections(workspace, files["id"], f"m{model_index}", views=files)
    stage = f'{{ op = "blend", models = {[f"m{n}" for n in range(1, model_count)]}, views = {views} }}'
    text = f'base = "paper-1"\n[other_classes]\nsource = "m0"\nstages = [{stage}]'
    yield (
        "build, blending all",
        ["build", "--recipe", _write_recipe(directory, text), "--out", directory / "{}.zip"],
    )


def generate_upload_jobs(case: BenchmarkCase, workspace: api.Workspace, directory: Path, scale: int) -> Jobs:
    """100 and 1,000 uploads"""
    inputs.add_uploads(workspace, 100 * scale, best_ap=0.00009)
    scores = get_reference_data_directory() / "data/lumpi/entry/scores.json"
    yield "record", ["record", "paper-1", scores, "--again"]
    yield "build --recipe final", ["build", "--recipe", "final"]
    for argv in (
        ["history"],
        ["transfer"],
        ["disclosure"],
        ["findings", "list"],
        ["ledger", "query", "failed"],
    ):
        yield " ".join(argv), [*argv]
    yield "report", ["report", "--out", directory / "report-{}.html"]
    yield "ledger export", ["ledger", "export", directory / "tables-{}"]


def _create_workspace(
    case: BenchmarkCase, directory: Path, scale: int, *, is_practice: bool
) -> api.Workspace:
    if is_practice:
        api.create_practice(directory / "ws", twin_frames=100 * scale, real_frames=30 * scale, seed=2027)
        return api.Workspace(directory / "ws")
    api.build(workspace := inputs.create_workspace(case, directory), "paper")
    return workspace


def _measure_command(workspace: api.Workspace, argv: list[object]) -> tuple[float, float, float]:
    """Return the subprocess's seconds and peak megabytes, and the in-process call's seconds."""

    def prepare_arguments(run_name: str) -> list[str]:
        shutil.rmtree(workspace.root / "cache", ignore_errors=True)
        # `score` runs outside the workspace, because the gate rejects test labels.
        workspace_option = [] if argv[0] == "score" else ["-C", str(workspace.root)]
        return [*workspace_option, *(str(argument).format(run_name) for argument in argv)]

    process = run_engine(*prepare_arguments("process"))
    with (
        Path(os.devnull).open("w") as sink,
        contextlib.redirect_stdout(sink),
        contextlib.redirect_stderr(sink),
    ):
        call_s, _ = time_call(partial(main, [*prepare_arguments("call"), "--json"], standalone_mode=False))
    return process.seconds, process.peak_mb, call_s


def _format_cells(process_s: float, peak_mb: float, call_s: float) -> str:
    process, call = (f"{float(f'{seconds:.2g}'):g}" for seconds in (process_s, call_s))
    return f" {process} s, {peak_mb:.0f} MB | {call} s |"


if __name__ == "__main__":
    groups = {
        "boxes": generate_box_jobs,
        "frames": generate_frame_jobs,
        "model": generate_model_jobs,
        "ensemble": generate_ensemble_jobs,
        "uploads": generate_upload_jobs,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(groups)}; default all")
    parser.add_argument("--usual-only", action="store_true", help="skip the tenfold inputs")
    arguments, case = parser.parse_args(), inputs.generate_case(2027)
    for group in (groups[name] for name in arguments.groups or groups):
        rows: dict[str, str] = {}
        for scale in (1,) if arguments.usual_only else (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                workspace = _create_workspace(
                    case, Path(scratch), scale, is_practice=group is generate_model_jobs
                )
                for label, argv in group(case, workspace, Path(scratch), scale):
                    cells = _format_cells(*_measure_command(workspace, argv))
                    print(label, cells, file=sys.stderr)
                    rows[label] = rows.get(label, f"| `{label}` |") + cells
        print(f"\n| {group.__doc__} | Command | Call | Tenfold: command | Call |\n" + "| --- " * 5 + "|")
        print(*rows.values(), sep="\n", flush=True)
