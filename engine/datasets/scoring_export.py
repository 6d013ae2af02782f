"""Export of a labelled dataset as input for `engine detect` and `engine score --truth`."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from engine.datasets.dataset import open_dataset
from engine.datasets.export_common import (
    DatasetExportResult,
    describe_unlabelled_frames,
    load_labelled_frame,
    write_export_provenance,
)
from engine.datasets.track_classes import TrackClassMapping
from engine.utils.parallel import map_parallel
from engine.workspace.output_directories import create_output_directory
from engine.workspace.workspace import Workspace
from guards.bundle import encode_pretty_json
from guards.predictions import PredictionEntry


def export_frames(
    workspace: Workspace,
    out: str | Path,
    dataset: str,
    *,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
) -> DatasetExportResult:
    """Write `frames/<id>.bin`, and `truth.json` with the boxes in the track's range."""
    out, track = Path(out), workspace.track
    with open_dataset(workspace, dataset, "export") as source, create_output_directory(out) as directory:
        source.require_labels("a truth file")
        classes = TrackClassMapping(track, [source], rename, drop)
        (directory / "frames").mkdir()

        def write_frame(frame: str) -> list[PredictionEntry]:
            points, labels = load_labelled_frame(source, classes, frame)
            points.tofile(directory / "frames" / f"{frame}.bin")
            return labels.crop_to_range(track.point_range).as_entries()

        frames = source.labelled_frames
        truth = dict(zip(frames, map_parallel(write_frame, frames, "Exporting"), strict=True))
        (directory / "truth.json").write_bytes(encode_pretty_json(truth))
        write_export_provenance(directory, track, {"frames": source})
    counts = Counter(str(entry.name) for entries in truth.values() for entry in entries)
    notes = classes.notes + describe_unlabelled_frames([source])
    if not source.is_real:
        notes.append(
            "These frames are synthetic, and a workspace's gate would treat their ids as real ones. Give "
            "`engine detect` --synthetic, and run `engine score` outside the workspace."
        )
    return DatasetExportResult(
        str(out), {"frames": len(truth)}, {"frames": dict(counts.most_common())}, notes
    )
