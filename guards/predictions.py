"""Parser and encoder for predictions.json. The parser reads it as the server does, and lists its problems."""

import json
import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, repeat, starmap
from math import nan
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from guards.boxes import Boxes
from guards.bundle import decode_text
from guards.errors import InputError, format_truncated_list
from guards.limits import MAX_BOXES
from guards.problems import Effect, Problem, format_problems
from guards.track import Track

_EXPECTED_FORMAT = '{frame id: [{"box": [x, y, z, length, width, height, yaw], "score": s, "class": c}]}'
_MAX_ABSOLUTE_VALUE = 1e9  # above this, products of box dimensions lose all precision


class PredictionEntry(msgspec.Struct, gc=False):
    box: tuple[float, float, float, float, float, float, float]
    score: float | msgspec.UnsetType = UNSET
    name: str | msgspec.UnsetType = msgspec.field(name="class", default=UNSET)


_BOX_STRUCT = struct.Struct("7d")
_FRAME_DECODER = msgspec.json.Decoder(list[PredictionEntry])


@dataclass(frozen=True)
class Predictions:
    """The boxes of a predictions file, with the file's order, frame keys and class names."""

    file: str
    keys: tuple[str, ...]
    boxes: Boxes
    names: tuple[str | None, ...]  # the distinct class names; None stands for a missing one
    name_index: NDArray[np.int64]  # (N,): indices into `names`
    problems: list[Problem]  # only those that are independent of the track

    def split_by_class(self, track: Track, frame_index_by_key: Sequence[int]) -> dict[str, Boxes]:
        """Return each class's boxes as the server reads them, with the frames renumbered."""
        resolved_names = [
            track.find_class(track.default_class if name is None else name) for name in self.names
        ]
        frame = np.array(frame_index_by_key, np.int64)[self.boxes.frame]
        classes = {}
        for class_name in track.classes:
            rows = np.flatnonzero(
                np.array([resolved == class_name for resolved in resolved_names], bool)[self.name_index]
            )
            classes[class_name] = Boxes.from_arrays(
                frame[rows], self.boxes.box.take(rows, 0), self.boxes.score[rows]
            )
        return classes

    def exclude_classes(self, lowercase_names: Collection[str]) -> "Predictions":
        keep_mask = np.array([(name or "").lower() not in lowercase_names for name in self.names], bool)[
            self.name_index
        ]
        return replace(self, boxes=self.boxes.select_rows(keep_mask), name_index=self.name_index[keep_mask])

    def require_usable(self, action: str) -> None:
        """Raise if a box is malformed or not finite. `action` completes the message "cannot be ..."."""
        if fatal := [problem for problem in self.problems if problem.code in ("malformed", "not-finite")]:
            raise InputError(f"{self.file} cannot be {action}:{format_problems(fatal)}")

    def find_class_problems(self, track: Track) -> list[Problem]:
        problems = []
        for index, name in enumerate(self.names):
            if not (rows := self.name_index == index).any():
                continue
            if name is None:
                server_action = (
                    f"reads as {track.default_class}" if track.find_class(track.default_class) else "drops"
                )
                code = "missing-class"
                cause = f"no class, which the server {server_action}. Give every box a class"
            elif track.find_class(name) is None:
                code = "unknown-class"
                cause = f"the class {name!r}, which the server drops. Use {', '.join(track.classes)}"
            else:
                continue
            description = _describe_rows(self.boxes, rows, self.keys)
            problems.append(Problem("misread", code, self.file, f"{description} {cause}."))
        return problems


def parse_predictions(data: bytes, file: str, *, has_scores: bool = True) -> Predictions:
    """Parse a predictions file, or with `has_scores=False` a ground truth file.

    Raise `InputError` only if the whole file is unreadable; other faults are listed in `problems`.
    """
    _require_box_limit(data, file)
    problems: list[Problem] = []
    names: dict[Any, int] = defaultdict(count().__next__)
    if not (frames := _try_decode_frames(data, has_scores, names)):
        names = defaultdict(count().__next__)
        entries_by_key = _decode_with_diagnostics(data, file, has_scores, problems)
        frames = {key: _Columns.from_entries(entries, names) for key, entries in entries_by_key.items()}
    box, score, name_index = map(
        np.concatenate, zip(_Columns.from_entries([], names), *frames.values(), strict=True)
    )
    frame = np.repeat(
        np.arange(len(frames)), np.array([len(columns.score) for columns in frames.values()], np.int64)
    )
    boxes, keys = Boxes.from_arrays(frame, box, score if has_scores else np.ones(len(score))), tuple(frames)
    spellings = tuple(None if name is UNSET else name for name in names)
    return Predictions(
        file, keys, boxes, spellings, name_index, problems + find_value_problems(boxes, keys, file)
    )


def _require_box_limit(data: bytes, file: str) -> None:
    """Bound the box count without parsing: a box has one `{`, one `[` and a few commas."""
    for delimiter, max_count in ((b"{", MAX_BOXES + 1), (b"[", 2 * MAX_BOXES), (b",", 16 * MAX_BOXES)):
        if len(data) > max_count and data.count(delimiter) > max_count:
            raise InputError(
                f"{file} exceeds the limit of {MAX_BOXES:,} boxes. Remove those with the lowest scores."
            )


class _Columns(NamedTuple):
    box: NDArray[np.float64]  # (N, 7)
    score: NDArray[np.float64]  # (N,): NaN where the score is missing
    name_index: NDArray[np.int64]  # (N,)

    @classmethod
    def from_entries(cls, entries: list[PredictionEntry], names: dict[Any, int]) -> "_Columns":
        """Convert entries to arrays. `names` is a defaultdict that indexes each new class name."""
        return cls(
            np.frombuffer(b"".join(starmap(_BOX_STRUCT.pack, [entry.box for entry in entries]))).reshape(
                -1, 7
            ),
            np.array([nan if entry.score is UNSET else entry.score for entry in entries], float),
            np.array([names[entry.name] for entry in entries], np.int64),
        )


def is_usable(boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return the (N,) mask of the (N, 7) `boxes` with every magnitude at most `_MAX_ABSOLUTE_VALUE`."""
    usable: NDArray[np.bool_] = reduce(
        np.logical_and, (np.abs(column) <= _MAX_ABSOLUTE_VALUE for column in boxes.T)
    )
    return usable


def find_value_problems(boxes: Boxes, frame_ids: Sequence[str], file: str) -> list[Problem]:
    unusable = ~(is_usable(boxes.box) & np.isfinite(boxes.score))
    non_positive = reduce(np.minimum, boxes.box[:, 3:6].T) <= 0
    out_of_range = np.isfinite(boxes.score) & ((boxes.score < 0) | (boxes.score > 1))
    checks = (
        ("not-finite", unusable, "a NaN, infinite or excessively large value. Remove such boxes"),
        ("non-positive-size", non_positive, "a length, width or height of zero or less. Remove such boxes"),
        ("score-range", out_of_range, "a score outside [0, 1]. Rescale the class, keeping its order"),
    )
    return [
        Problem("misread", code, file, f"{_describe_rows(boxes, rows, frame_ids)} {cause}.")
        for code, rows, cause in checks
        if rows.any()
    ]


def _describe_rows(boxes: Boxes, rows: NDArray[np.bool_], frame_ids: Sequence[str]) -> str:
    frames = format_truncated_list([frame_ids[frame] for frame in np.unique(boxes.frame[rows])], 3)
    return f"1 box in {frames} has" if rows.sum() == 1 else f"{rows.sum():,} boxes in {frames} have"


def _try_decode_frames(data: bytes, has_scores: bool, names: dict[Any, int]) -> dict[str, _Columns] | None:
    """Decode with the fast typed decoder. Return None if the file needs `_decode_with_diagnostics`.

    Frames are decoded one at a time, since a box takes six times the memory as objects than in an array.
    """
    try:
        raw_frames = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        frames = {
            key: _Columns.from_entries(_FRAME_DECODER.decode(text), names) for key, text in raw_frames.items()
        }
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    box_count = sum(len(columns.score) for columns in frames.values())
    score_count = box_count - sum(np.count_nonzero(np.isnan(columns.score)) for columns in frames.values())
    named_count = box_count - sum(
        np.count_nonzero(columns.name_index == names.get(UNSET, -1)) for columns in frames.values()
    )
    # The decoder drops duplicate keys silently, so detect them by counting the quotes.
    string_count = len(frames) + box_count + score_count + 2 * named_count
    return (
        frames
        if (score_count == box_count or not has_scores) and data.count(b'"') == 2 * string_count
        else None
    )


def _decode_with_diagnostics(
    data: bytes, file: str, has_scores: bool, problems: list[Problem]
) -> dict[str, list[PredictionEntry]]:
    def add_problem(effect: Effect, code: str, message: str) -> None:
        problems.append(Problem(effect, code, file, message))

    duplicate_keys: Counter[str] = Counter()

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            duplicate_keys.update(
                key for key, key_count in Counter(key for key, _ in pairs).items() if key_count > 1
            )
        return result

    try:
        document = json.loads(decode_text(data, file), object_pairs_hook=build_object)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). It should be {_EXPECTED_FORMAT}.") from error
    if not isinstance(document, dict):
        raise InputError(f"{file} is not a JSON object. It should be {_EXPECTED_FORMAT}.")
    if data.startswith(b"\xef\xbb\xbf"):
        add_problem("rejected", "byte-order-mark", "starts with a byte-order mark. Save it as plain UTF-8.")
    if duplicate_keys:
        keys = format_truncated_list([repr(key) for key in duplicate_keys])
        add_problem("misread", "duplicate-key", f"repeats the key {keys}; only the last counts. Merge them.")

    frames: dict[str, list[PredictionEntry]] = {key: [] for key in document}
    malformed: defaultdict[str, list[str]] = defaultdict(list)
    for key, items in document.items():
        if not isinstance(items, list):
            malformed["not a list of boxes"].append(key)
            continue
        for index, item in enumerate(items):
            try:
                entry = msgspec.convert(item, PredictionEntry)
                if has_scores and entry.score is UNSET:
                    raise msgspec.ValidationError("no `score`")
                frames[key].append(entry)
            except (msgspec.ValidationError, OverflowError) as error:
                malformed[str(error).replace("$.", "")].append(f"{key}[{index}]")
    for cause, locations in malformed.items():
        add_problem(
            "rejected",
            "malformed",
            f"{format_truncated_list(locations, 3)}: {cause}. The file should be {_EXPECTED_FORMAT}.",
        )
    return frames


def encode_predictions(frame_ids: Sequence[str], classes: dict[str, Boxes]) -> bytes:
    """Encode predictions.json. Each float has the shortest representation that round-trips exactly."""
    starts = {
        name: np.searchsorted(boxes.frame, np.arange(len(frame_ids) + 1)) for name, boxes in classes.items()
    }

    def encode_frame(frame: int) -> msgspec.Raw:
        entries: list[PredictionEntry] = []
        for name, boxes in classes.items():
            rows = slice(*starts[name][frame : frame + 2])
            entries += map(
                PredictionEntry, boxes.box[rows].tolist(), boxes.score[rows].tolist(), repeat(name)
            )
        return msgspec.Raw(msgspec.json.encode(entries))

    return msgspec.json.encode({key: encode_frame(frame) for frame, key in enumerate(frame_ids)})
