"""Frame probabilities for an OpenPCDet infos file, with or without a workspace."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from engine.sampling.frame_weights import FrameWeights, compute_weights_with_cache
from engine.sampling.infos import InfoFrame, read_infos
from engine.structures.labels import Labels
from engine.structures.sampling import Method, Sampling, to_sampling
from engine.workspace.access_control import FrameReader, open_frame_reader
from engine.workspace.cache import Cache, open_workspace_cache
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.digests import compute_digest
from guards.errors import GuardError, InputError, suggest_closest_match


def weigh_infos(
    infos: str | Path,
    sampling: Sampling | Method | None = None,
    *,
    classes: Collection[str] | None = None,
    root: str | Path | None = None,
    workspace: Workspace | None = None,
    synthetic: bool = False,
) -> FrameWeights:
    """Compute one probability per entry of `infos`, in file order.

    `root` defaults to the file's directory. With a `workspace`, its gate checks the frames, as real frames
    unless `synthetic` is set.
    """
    path = Path(infos)
    data_root, frames = Path(root or path.parent).resolve(), read_infos(path)
    labels, notes = _filter_classes([frame.labels for frame in frames], classes, path)
    with open_frame_reader(workspace, None) as reader:
        if not synthetic:
            _check_frame_ids(reader, frames, path)

        def read_cloud(index: int) -> Cloud:
            file = data_root / frames[index].cloud
            cloud_reader = FrameReader(reader.gate, frames[index].columns)
            return (
                cloud_reader.read_synthetic(file) if synthetic else cloud_reader.read_real(file, "statistics")
            )

        def get_cache_key() -> object:
            pairs = zip(frames, labels, strict=True)
            frame_keys = [
                _get_frame_cache_key(path, data_root, frame, frame_labels)
                for frame, frame_labels in pairs
                if len(frame_labels)
            ]
            # The clouds must be checked again once the gate has new fingerprints.
            return [frame_keys, reader.gate and [reader.gate.version, synthetic]]

        cache = open_workspace_cache(workspace) if workspace else _get_user_cache()
        result = compute_weights_with_cache(labels, read_cloud, to_sampling(sampling), cache, get_cache_key)
    result.table.notes.extend(notes)
    return result


def _check_frame_ids(reader: FrameReader, frames: list[InfoFrame], path: Path) -> None:
    """Check the frame ids at the gate, which also covers samplers that read no clouds."""
    try:
        reader.check_label_access((Path(frame.cloud).name for frame in frames), path, "statistics")
    except GuardError as error:
        raise type(error)(
            f"{error} If these frames are simulated, give --synthetic. If they are not this track's "
            "recording at all, run outside the workspace."
        ) from None


def _filter_classes(
    labels: list[Labels], classes: Collection[str] | None, path: Path
) -> tuple[list[Labels], list[str]]:
    """Return the labels of `classes`, and a note for each of those classes that never occurs."""
    if not classes:
        return labels, []
    requested = [classes] if isinstance(classes, str) else list(dict.fromkeys(classes))
    present = np.unique(Labels.concatenate_labels(labels).name).tolist()
    notes = [
        f"{path} has no '{name}'. {suggest_closest_match(name, present)}"
        for name in requested
        if name not in present
    ]
    if len(notes) == len(requested):
        raise InputError(notes[0])
    return [frame_labels.select_rows(np.isin(frame_labels.name, requested)) for frame_labels in labels], notes


def _get_frame_cache_key(path: Path, data_root: Path, frame: InfoFrame, labels: Labels) -> object:
    """Return a frame's cache key. It uses the cloud's size and mtime, because hashing it would be slow."""
    if not (file := data_root / frame.cloud).is_file():
        raise InputError(
            f"{path} lists the cloud {frame.cloud}, which is not in {data_root}. Give the dataset's "
            "directory with --root, or choose a sampler that reads no clouds."
        )
    status = file.stat()
    content = compute_digest(labels.box.tobytes()), labels.name.tolist()
    return [os.fsencode(file), status.st_size, status.st_mtime_ns, frame.columns, *content]


def _get_user_cache() -> Cache:
    """Return the per-user cache. Dataset directories are often shared and read-only."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Cache(Path(cache_home, "urbantwin-engine"))
