"""The practice server. Only this module reads the hidden set, and its only output is scores.json."""

import json
from pathlib import Path

import msgspec
import numpy as np

from engine.metrics.detection import score_detections
from engine.practice.hidden_set import read_hidden_set
from engine.workspace.outputs import write_output
from guards import score_formula as formula
from guards.archive import read_archive
from guards.boxes import Boxes
from guards.errors import InputError, Refusal
from guards.predictions import is_usable
from guards.track import Track
from ledger.transaction import get_utc_now

SERVER_DIRECTORY, SERVER_TRACK_FILE = "server", "track.json"
_SLOT_DIRECTORY, _RESULTS_DIRECTORY = "uploads", "results"
Scores = dict[str, float | str | None]


class PracticeUploadResult(msgspec.Struct, frozen=True):
    scores: Scores
    file: str  # the same scores, for `engine record`
    uploads_left_today: int


def submit_practice(directory: str | Path, zip_path: str | Path) -> PracticeUploadResult:
    """Score a zip on the practice track in `directory`. A rejected zip also counts against the quota."""
    root, zip_path = Path(directory), Path(zip_path)
    if not (track_path := root / SERVER_DIRECTORY / SERVER_TRACK_FILE).is_file():
        raise InputError(f"{root} is not a practice track. Create one: engine practice create DIR")
    if not zip_path.is_file():
        raise InputError(f"{zip_path} is not a file. Give the path of a zip, as `engine build` prints it.")
    try:
        track = msgspec.json.decode(track_path.read_bytes(), type=Track)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{track_path}: {error}. Create the practice track again in a new directory."
        ) from error
    _list_free_slots(root / SERVER_DIRECTORY, track)  # raises before the slow evaluation if none is free
    scores = _evaluate_submission(root / SERVER_DIRECTORY, track, zip_path) | {formula.SIMULATED: True}
    slot, uploads_left = _acquire_slot(root / SERVER_DIRECTORY, track)
    write_output(
        file := root / _RESULTS_DIRECTORY / slot / "scores.json",
        json.dumps(scores, indent=2).encode() + b"\n",
        None,
    )
    return PracticeUploadResult(scores, str(file), uploads_left)


def _list_free_slots(server_directory: Path, track: Track) -> list[str]:
    """Return today's unused upload slots, or raise if none. A used slot is an empty file DATE_NUMBER."""
    (server_directory / _SLOT_DIRECTORY).mkdir(exist_ok=True)
    used_slots, today = (
        {path.name for path in (server_directory / _SLOT_DIRECTORY).glob("*_*")},
        get_utc_now().date(),
    )
    if len(used_slots) >= track.uploads_in_all:
        raise Refusal(
            f"All {track.uploads_in_all} uploads are used. Create a new practice track to continue."
        )
    free_slots = [
        slot for index in range(track.uploads_per_day) if (slot := f"{today}_{index + 1}") not in used_slots
    ]
    if not free_slots:
        raise Refusal(f"Today's {track.uploads_per_day} uploads are used. The day ends at midnight UTC.")
    return free_slots[: track.uploads_in_all - len(used_slots)]


def _acquire_slot(server_directory: Path, track: Track) -> tuple[str, int]:
    """Atomically mark a free slot as used. Return it and the number of slots left today."""
    while True:
        slot, *remaining = _list_free_slots(server_directory, track)
        try:
            (server_directory / _SLOT_DIRECTORY / slot).touch(exist_ok=False)
        except FileExistsError:  # a concurrent upload acquired it first
            continue
        return slot, len(remaining)


def _evaluate_submission(server_directory: Path, track: Track, zip_path: Path) -> Scores:
    from engine.metrics.realism import compute_realism_distances  # loads Numba

    archive = read_archive(zip_path, track)
    errors = [
        f"{problem.file}: {problem.message}" for problem in archive.problems if problem.effect == "rejected"
    ]
    if errors or archive.classes is None or archive.frames is None:
        zeros = dict.fromkeys(formula.SUMMARY_KEYS, 0.0) | dict.fromkeys(formula.DISTANCES, float("inf"))
        return {**zeros, formula.VALID: 0, formula.ERROR: " ".join(errors)}

    truth, reference = read_hidden_set(server_directory)
    detections = {name: _zero_unusable_boxes(boxes) for name, boxes in archive.classes.items()}
    scores = score_detections(detections, truth.split_by_class(track, range(len(truth.keys)))).scores
    distances = compute_realism_distances(archive.frames, [reference], track.point_range)
    detection = formula.compute_detection_score(track, scores[formula.MEAN_AP] or 0.0)
    realism = formula.compute_realism_score(track, distances)
    combined = formula.compute_combined_score(track, detection, realism)
    scores |= {
        formula.COMBINED: combined,
        formula.DETECTION: detection,
        formula.REALISM: realism,
        **distances,
    }
    rounded = {
        key: None if (value := scores[key]) is None else round(value, formula.get_server_decimals(key))
        for key in formula.list_server_keys(track)
    }
    return {**rounded, formula.VALID: 1}


def _zero_unusable_boxes(boxes: Boxes) -> Boxes:
    """Replace non-finite boxes with zeros, so that they keep their rank and match no label."""
    return boxes.replace_columns(box=np.where(is_usable(boxes.box)[:, None], boxes.box, 0.0))
