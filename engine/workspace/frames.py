"""The frames of an imported source, loaded lazily and always through the gate."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from engine.geometry.subsampling import subsample_points
from engine.io.clouds import decode_cloud
from engine.structures.frames import Frames
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud, is_in_range
from guards.errors import InputError
from guards.gate import Gate, Purpose
from ledger.source_details import CloudDetails, DatasetDetails, RealDetails
from ledger.sources import Source, SourceFile, get_source_files
from ledger.store import read_verified

Decoder = Callable[[bytes, str, int | None], Cloud]  # takes a file's bytes, name and column count


def make_frame_loaders(
    workspace: Workspace, gate: Gate, source: Source, purpose: Purpose
) -> dict[str, Callable[[], Cloud]]:
    """Return a loader for each frame, by frame id."""
    with workspace.database.read() as ledger:
        files = get_source_files(ledger, source)
    return {file.key: partial(load_frame, workspace, gate, source, file, purpose) for file in files}


def open_source_frames(workspace: Workspace, gate: Gate, source: Source, purpose: Purpose) -> Frames:
    return Frames.from_loaders(list(make_frame_loaders(workspace, gate, source, purpose).values()))


def load_frame(
    workspace: Workspace,
    gate: Gate,
    source: Source,
    file: SourceFile,
    purpose: Purpose,
    decode: Decoder = decode_cloud,
) -> Cloud:
    """Return a frame's (N, 3+) points. A split's frame is cropped and subsampled after the gate's check."""
    details = source.get_details(CloudDetails)

    def load_points() -> Cloud:
        name = file.path or file.key + Path(file.object).suffix
        return decode(_read_frame_bytes(workspace, source, file), name, details.columns)

    if source.kind == "synthetic":
        points = load_points()
        gate.require_synthetic(f"Frame {file.key} of source '{source.name}'", points)
    else:
        points = gate.read_frame(
            file.key, f"source '{source.name}'", purpose, load_points, get_aliases(source, file)
        )
    if not isinstance(details, DatasetDetails) or details.points is None:
        return points
    cropped = points[is_in_range(points, workspace.track.point_range)]
    return subsample_points(cropped, details.points, details.seed or 0)


def get_aliases(source: Source, file: SourceFile) -> list[str]:
    """Return the ids of the frames that a real frame's file was linked to at import."""
    aliases = source.details.aliases if isinstance(source.details, RealDetails) else None
    return (aliases or {}).get(file.key, [])


def _read_frame_bytes(workspace: Workspace, source: Source, file: SourceFile) -> bytes:
    if file.path is None:
        return workspace.store.read_object(file.object)
    if (data := read_verified(path := workspace.root / file.path, file.object)) is None:
        is_generated = source.made_by is not None
        fix = (
            "repeat the command that generated it"
            if is_generated
            else "import the directory again under a new name"
        )
        raise InputError(
            f"{path} has moved or changed since it became part of '{source.name}'. Restore it, or {fix}."
        )
    return data
