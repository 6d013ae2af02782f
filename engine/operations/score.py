"""`engine score`: the server's scores, computed from local files."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.io.clouds import require_cloud_files
from engine.metrics.detection import score_detections
from engine.workspace.access_control import FrameReader, open_frame_reader
from engine.workspace.workspace import Workspace
from guards import score_formula as formula
from guards.archive import read_archive, read_predictions_member
from guards.clouds import Cloud
from guards.errors import InputError, format_truncated_list
from guards.file_types import is_zip_file
from guards.kit import find_track_with_notes
from guards.limits import MAX_FILE_BYTES, read_limited_bytes
from guards.predictions import Predictions, parse_predictions
from guards.problems import format_problems
from guards.track import Track


class LocalScores(msgspec.Struct):
    scores: dict[str, float | None] = {}
    tie_range: dict[str, tuple[float, float]] = msgspec.field(name=f"tie_range_{formula.AP}", default={})
    notes: list[str] = []


class _FilePair(NamedTuple):
    """The input to evaluate, and the truth or reference to evaluate it against."""

    evaluated: Path
    reference: Path


def score(
    track: Track | str | Path,
    *,
    predictions: str | Path | None = None,
    truth: str | Path | None = None,
    synthetic: str | Path | None = None,
    reference: str | Path | None = None,
    columns: int | None = None,
    workspace: Workspace | None = None,
) -> LocalScores:
    """Return detection scores, realism scores, or both with the combined score.

    The gate of `workspace` checks `truth` and `reference` as real data.
    """
    track, notes = (track, []) if isinstance(track, Track) else find_track_with_notes(track)
    if bool(predictions) != bool(truth) or bool(synthetic) != bool(reference) or not (truth or reference):
        raise InputError("Give predictions with truth, or synthetic frames with a reference, or all four.")
    result = LocalScores(notes=notes)
    summary = {}
    with open_frame_reader(workspace, columns) as reader:
        if predictions and truth:
            files = _FilePair(Path(predictions), Path(truth))
            summary[formula.DETECTION] = _score_detection(track, files, reader, result)
        if synthetic and reference:
            files = _FilePair(Path(synthetic), Path(reference))
            summary[formula.REALISM] = _score_realism(track, files, reader, result)
    if len(summary) == 2:
        summary = {formula.COMBINED: formula.compute_combined_score(track, *summary.values()), **summary}
    result.scores = {**summary, **result.scores}
    return result


def _score_realism(track: Track, files: _FilePair, reader: FrameReader, result: LocalScores) -> float:
    """Add the realism distances to `result`, and return the realism score."""
    from engine.metrics.realism import compute_realism_distances  # loads Numba

    distances = compute_realism_distances(
        _read_synthetic_frames(files.evaluated, track, reader, result),
        (reader.read_real(path, "scoring") for path in require_cloud_files(files.reference)),
        track.point_range,
    )
    result.scores |= distances
    return formula.compute_realism_score(track, distances)


def _read_synthetic_frames(
    path: Path, track: Track, reader: FrameReader, result: LocalScores
) -> Iterator[Cloud]:
    """Yield the clouds in a directory, or a submission zip's frames as the server reads them."""
    if not is_zip_file(path):
        yield from map(reader.read_synthetic, require_cloud_files(path))
        return
    archive = read_archive(path, track)
    if archive.frames is None:
        raise InputError(f"The frames of {path} cannot be scored:{format_problems(archive.problems)}")
    result.notes += (str(problem) for problem in archive.problems if "synthetic/" in problem.file)
    for name, points in archive.readable_frames.items():
        if reader.gate:
            reader.gate.require_synthetic(f"{path}: {name}", points)
        yield points


def _score_detection(track: Track, files: _FilePair, reader: FrameReader, result: LocalScores) -> float:
    """Add the APs to `result`, and return the detection score."""
    predictions, truth = files
    labels = _read_predictions(truth, track, result, scored=False)
    reader.check_label_access(labels.keys, truth, "scoring")
    detections = _read_predictions(predictions, track, result, scored=True)
    if unmatched := sorted(set(detections.keys) ^ set(labels.keys)):
        raise InputError(
            f"{predictions} and {truth} name different frames: {format_truncated_list(unmatched)} are in "
            "only one. Give both the same keys, with an empty list for a frame without boxes."
        )
    frame_indices = {key: index for index, key in enumerate(labels.keys)}
    truth_boxes = labels.split_by_class(track, list(frame_indices.values()))
    if not any(map(len, truth_boxes.values())):
        raise InputError(
            f"{truth} contains no box of {format_truncated_list(track.classes, 10)}. Check the file and the "
            "track."
        )
    scores, result.tie_range = score_detections(
        detections.split_by_class(track, [frame_indices[key] for key in detections.keys]), truth_boxes
    )
    result.scores |= scores
    mean_ap, max_ap = result.scores[formula.MEAN_AP] or 0.0, track.normalisation.AP[1]
    if mean_ap > max_ap:
        result.notes.append(
            f"mAP exceeds the track's bound of {max_ap}, so {formula.DETECTION} is capped at 1. "
            f"Compare models by {formula.MEAN_AP}."
        )
    return formula.compute_detection_score(track, mean_ap)


def _read_predictions(path: Path, track: Track, result: LocalScores, *, scored: bool) -> Predictions:
    is_submission = scored and (path.is_dir() or is_zip_file(path))
    data, name = (
        read_predictions_member(path)
        if is_submission
        else (read_limited_bytes(path, MAX_FILE_BYTES), str(path))
    )
    parsed = parse_predictions(data, name, has_scores=scored)
    parsed.require_usable("scored")
    result.notes += map(str, parsed.problems + parsed.find_class_problems(track))
    return parsed
