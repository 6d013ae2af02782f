"""Detection of duplicate and near-duplicate frames between two datasets."""

from bisect import bisect_left
from contextlib import suppress
from typing import NamedTuple

from engine.datasets.lumpi_labels import FRAMES_PER_SECOND
from engine.workspace.frames import make_frame_loaders
from engine.workspace.workspace import Workspace
from guards.errors import Refusal
from guards.fingerprints import FingerprintSet, compute_fingerprint
from guards.frame_ids import parse_frame_id
from guards.gate import Gate
from ledger.sources import Source, find_sources_by_digests, get_source_files

_NEAR_FRAMES = FRAMES_PER_SECOND


class SharedFrames(NamedTuple):
    same: list[str]
    near: list[str]  # within 1 s of a frame of the other dataset, excluding `same`


def find_shared_frames(workspace: Workspace, gate: Gate, source: Source, other: Source) -> SharedFrames:
    """Return the frames of `source` that are in `other` or within 1 s of one of its frames."""
    with workspace.database.read() as ledger:
        source_files, other_files = get_source_files(ledger, source), get_source_files(ledger, other)
    objects, is_same_recording = (
        {file.object for file in other_files},
        _is_same_recording(workspace, gate, source, other),
    )
    timestamps = (
        sorted(filter(None, (parse_frame_id(file.key) for file in other_files))) if is_same_recording else []
    )
    near_distance = 0 if workspace.track.simulated else _NEAR_FRAMES  # practice frames are independent

    def has_frame_within(frame: str, max_distance: int) -> bool:
        if (timestamp := parse_frame_id(frame)) is None:
            return False
        index = bisect_left(timestamps, (timestamp.sequence, timestamp.number - max_distance))
        return index < len(timestamps) and timestamps[index] <= (
            timestamp.sequence,
            timestamp.number + max_distance,
        )

    same = {
        file.key: None for file in source_files if file.object in objects or has_frame_within(file.key, 0)
    }
    return SharedFrames(
        [*same],
        [
            file.key
            for file in source_files
            if file.key not in same and has_frame_within(file.key, near_distance)
        ],
    )


def _is_same_recording(workspace: Workspace, gate: Gate, source: Source, other: Source) -> bool:
    """Return whether the frame ids of both sources refer to the same recording."""
    sources, kind = (source, other), other.kind
    source_digests, other_digests = (
        [dataset.digest, *(digest for key, digest in dataset.inputs.items() if f"{kind}:" in key)]
        for dataset in sources
    )
    if source.kind != kind:
        return False
    if (are_related := bool({*source_digests} & {*other_digests})) or kind != "real":
        return are_related
    # Like the gate, assume that real ids refer to one recording, unless a shared id has different clouds.
    with workspace.database.read() as ledger:
        recordings = [
            find_sources_by_digests(ledger, digests)[-1] for digests in (source_digests, other_digests)
        ]
    source_loaders, other_loaders = (
        {
            parse_frame_id(frame): load
            for frame, load in make_frame_loaders(workspace, gate, recording, "audit").items()
            if not gate.is_id_rejected(frame, "audit")
        }
        for recording in recordings
    )
    for frame in sorted(filter(None, source_loaders.keys() & other_loaders.keys())):
        with suppress(Refusal):  # another frame may still be readable
            return bool(
                FingerprintSet.from_clouds([("", source_loaders[frame]())]).find_matching_frames(
                    compute_fingerprint(other_loaders[frame]())
                )
            )
    return True
