"""Import of a checkpoint with its config. The source's digest covers both."""

from pathlib import Path
from typing import Any

import msgspec

from engine.datasets.imports.source_storage import ImportResult, save_source
from engine.detector.openpcdet.backends import Backend, open_detector
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from ledger.names import check_name
from ledger.source_details import DetectorDetails
from ledger.sources import Source, SourceFile, get_source_by_name, get_source_files


def import_detector(
    workspace: Workspace,
    checkpoint: str | Path,
    config: str | Path,
    name: str,
    *,
    backend: Backend = "native",
) -> ImportResult:
    """Import a detector. With `backend="pcdet"`, an installed OpenPCDet runs it, here and in every build."""
    return store_detector(workspace, Path(checkpoint), Path(config), name, backend, {})


def store_detector(
    workspace: Workspace, checkpoint: Path, config: Path, name: str, backend: Backend, details: dict[str, Any]
) -> ImportResult:
    """Record a detector, with the `TrainingOrigin` in its checkpoint if the engine trained it.

    `details` holds further fields of `DetectorDetails`.
    """
    from engine.detector.config import resolve_config

    check_name(name)
    track = workspace.track
    model = open_detector(config, checkpoint, backend)  # a mismatch fails now, not in a build
    class_names = model.class_names
    unknown_classes = [class_name for class_name in class_names if track.find_class(class_name) is None]
    if len(unknown_classes) == len(class_names):
        raise InputError(
            f"{config} has no class of {track.name}. Rename its classes to "
            f"{format_truncated_list(track.classes, 10)}."
        )
    contents = {
        "config": (resolve_config(config).encode(), ".yaml"),
        "checkpoint": (checkpoint.read_bytes(), ".pth"),
    }
    if backend != "native":  # backends can give different boxes, so the digest includes the backend
        contents["backend"] = (backend.encode(), ".txt")
    files = [
        SourceFile(key, workspace.store.put_object(data, suffix), len(data))
        for key, (data, suffix) in contents.items()
    ]
    detector_details = DetectorDetails(
        classes=list(class_names), backend=backend, **msgspec.to_builtins(details)
    )
    if origin := model.origin:
        detector_details = msgspec.structs.replace(
            detector_details, training=msgspec.to_builtins(origin), inputs=origin.made_from
        )
    is_new = save_source(workspace, name, "detector", checkpoint, files, detector_details)
    notes = (
        [
            f"{track.name} has no class {format_truncated_list(unknown_classes)}, so no recipe will use "
            "those boxes."
        ]
        if unknown_classes
        else []
    )
    return ImportResult(name, "detector", is_new, {"classes": len(class_names)}, notes)


def get_stored_detector(workspace: Workspace, name: str) -> tuple[Source, dict[str, Path]]:
    """Return a detector's source, and the paths of its verified files in the store, by key."""
    with workspace.database.read() as ledger:
        source = get_source_by_name(ledger, name, "detector")
        return source, {
            file.key: workspace.store.get_verified_path(file.object)
            for file in get_source_files(ledger, source)
        }
