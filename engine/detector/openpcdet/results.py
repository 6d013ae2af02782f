"""Reading the result.pkl that OpenPCDet's evaluation writes."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from engine.io.pickles import read_pickle
from guards.errors import InputError, format_truncated_list
from guards.predictions import Predictions, parse_predictions

PICKLE_SUFFIXES = (".pkl", ".pickle")
_FILE_HINT = "Give the result.pkl that OpenPCDet's tools/test.py wrote."
# OpenPCDet takes a frame's id from the list and its points from the infos, pairing them by position.
_FRAME_ORDER_HINT = (
    "Check that the ImageSets list and the infos file name the same frames once, in the same order."
)


def read_results(path: Path) -> tuple[Predictions, list[str]]:
    """Return the predictions, parsed exactly as JSON predictions are, and notes on them."""
    records = read_pickle(path)
    if not isinstance(records, list | tuple):
        raise InputError(f"{path} holds no list of frames. {_FILE_HINT}")
    frames: dict[str, list[dict[str, Any]]] = {}
    for index, record in enumerate(records):
        frame, entries = _parse_record(record, f"{path}: entry {index}")
        # Multi-GPU evaluation repeats frames, so that every rank gets the same number.
        first_entries = frames.setdefault(frame, entries)
        if first_entries is not entries and json.dumps(first_entries) != json.dumps(entries):
            raise InputError(
                f"{path} gives the frame {frame} twice, with different boxes. {_FRAME_ORDER_HINT}"
            )
    return parse_predictions(json.dumps(frames).encode(), str(path)), _describe_duplicate_frames(frames, path)


def _parse_record(record: object, location: str) -> tuple[str, list[dict[str, Any]]]:
    if not isinstance(record, dict):
        raise InputError(f"{location} is not a mapping. {_FILE_HINT}")
    box_key = "boxes_3d" if "boxes_3d" in record else "boxes_lidar"  # the ONCE dataset's key
    if missing_keys := [key for key in ("frame_id", "name", "score", box_key) if key not in record]:
        raise InputError(f"{location} lacks {format_truncated_list(missing_keys)}. {_FILE_HINT}")
    if not isinstance(frame := record["frame_id"], str | int | np.integer):
        raise InputError(f"{location} has a frame_id that is neither a string nor an integer. {_FILE_HINT}")
    try:
        box, score = np.asarray(record[box_key], np.float64), np.asarray(record["score"], np.float64)
        name = np.asarray(record["name"])
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"{location} has boxes or scores that are not arrays of numbers. {_FILE_HINT}"
        ) from error
    if not (box.size or score.size or name.size):  # an empty frame's names are floats
        return str(frame), []
    if box.ndim != 2 or box.shape[1] < 7 or not name.shape == score.shape == box.shape[:1]:
        raise InputError(
            f"{location} has boxes of shape {box.shape}, scores of {score.shape} and names of {name.shape}, "
            f"instead of N x 7 or wider, N and N. {_FILE_HINT}"
        )
    if not all(isinstance(class_name, str) for class_name in name.tolist()):
        raise InputError(f"{location} has class names that are not strings. {_FILE_HINT}")
    rows = zip(box[:, :7].tolist(), score.tolist(), name.tolist(), strict=True)  # the rest are velocities
    return str(frame), [dict(zip(("box", "score", "class"), row, strict=True)) for row in rows]


def _describe_duplicate_frames(frames: dict[str, list[dict[str, Any]]], path: Path) -> list[str]:
    frames_by_boxes = defaultdict(list)
    for frame, entries in frames.items():
        if entries:
            frames_by_boxes[tuple(tuple(entry["box"]) for entry in entries)].append(frame)
    duplicates = [" and ".join(frame_ids) for frame_ids in frames_by_boxes.values() if len(frame_ids) > 1]
    return (
        [f"{path} gives the same boxes to {format_truncated_list(duplicates, 3)}. {_FRAME_ORDER_HINT}"]
        if duplicates
        else []
    )
