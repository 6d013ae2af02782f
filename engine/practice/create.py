"""`engine practice create`: generation of the practice track and its workspace."""

from pathlib import Path

import msgspec

from engine.datasets.imports.frames import import_real
from engine.datasets.splits import split_dataset
from engine.operations.init_workspace import init
from engine.practice.domains import PracticeDomains
from engine.practice.organiser_files import (
    KIT_DIRECTORY,
    RECORDING,
    create_practice_track,
    write_organiser_files,
)
from engine.practice.server import SERVER_DIRECTORY
from engine.simulation.output import GeneratedFrame, GenerationJob, generate_dataset
from engine.simulation.site.simulation_settings import MAX_FRAMES
from engine.workspace.outputs import check_output_location, write_output
from engine.workspace.workspace import CONFIG_FILE, Workspace
from guards.bundle import contains_files
from guards.errors import InputError, require_in_range
from ledger.database import require_supported_path

_SETTINGS_FILE = "settings.json"
_MAX_REAL_FRAMES = 10_000


class PracticeResult(msgspec.Struct, frozen=True):
    workspace: str
    track: str
    kit: str
    datasets: dict[str, int]  # frame count by dataset name
    simulated: bool = True


def create_practice(
    directory: str | Path,
    *,
    twin_frames: int = 400,
    real_frames: int = 50,
    uploads_per_day: int = 5,
    seed: int = 0,
    jobs: int | None = None,
) -> PracticeResult:
    """Generate the practice track and a workspace in `directory`. Call it again to resume.

    `real_frames` is the size of each of the splits `real` and `val`.
    """
    require_in_range("seed", seed, 0)
    require_in_range("real-frames", real_frames, 1, _MAX_REAL_FRAMES)
    track = create_practice_track(seed, uploads_per_day)
    require_in_range("uploads-per-day", uploads_per_day, 1, track.uploads_in_all)
    require_in_range("twin-frames", twin_frames, track.frame_count, MAX_FRAMES)
    root, domains = Path(directory), PracticeDomains(track, seed)
    require_supported_path(root)
    settings = {"seed": seed, "twin_frames": twin_frames, "real_frames": real_frames}
    _ensure_settings(root, settings | {"uploads_per_day": uploads_per_day})
    if not (root / CONFIG_FILE).exists():
        write_organiser_files(root, root / SERVER_DIRECTORY, track, domains, 2 * real_frames, jobs)
        init(root, root / KIT_DIRECTORY, "Practice team")
    workspace = Workspace(root)

    def generate_frame(frame: str) -> GeneratedFrame:
        scene = domains.simulate_twin_frame(int(frame))
        return GeneratedFrame(scene.points, scene.labels, {})

    frames = [f"{number:06d}" for number in range(twin_frames)]
    twin = generate_dataset(
        workspace,
        "twin",
        GenerationJob(frames, generate_frame, {"command": "practice", "seed": seed}, domains.rig),
        jobs=jobs,
    )
    recording = import_real(workspace, root / RECORDING, RECORDING, skip_forbidden=True, in_place=True)
    datasets = {twin.name: twin.frames, recording.name: recording.counts["frames"]}
    for name, first_frame in (("real", 0), ("val", real_frames)):
        datasets[name] = split_dataset(
            workspace, RECORDING, name, frames=(first_frame, first_frame + real_frames - 1)
        ).frames
    return PracticeResult(str(workspace.root), track.name, str(workspace.root / KIT_DIRECTORY), datasets)


def _ensure_settings(root: Path, settings: dict[str, int]) -> None:
    """Store `settings` in an empty `root`, or require them to equal the stored settings."""
    check_output_location(root)
    path, requested = root / SERVER_DIRECTORY / _SETTINGS_FILE, msgspec.json.encode(settings)
    if path.exists():
        if (stored := path.read_bytes()) != requested:
            raise InputError(
                f"{root} is a practice track with other settings: {stored.decode(errors='replace')}. "
                "Use those settings to resume, or choose another directory."
            )
    elif contains_files(root):
        raise InputError(f"{root} already contains other files. Choose an empty or new directory.")
    else:
        write_output(path, requested, None)
