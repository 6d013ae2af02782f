"""LUMPI's Label.csv, which has one row for each object and timestamp of a recording."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.datasets.classes import find_track_class
from engine.datasets.label_rows import TextRow
from engine.structures.labels import Labels
from guards.boxes import BOX_COLUMNS
from guards.bundle import decode_text
from guards.errors import InputError
from guards.limits import MAX_ARCHIVE_BYTES, require_file_size

FRAMES_PER_SECOND = 10
CLASSES = ("Person", "Car", "Bicycle", "Motorcycle", "Bus", "Truck", "Van", "Unknown")

_TIME_COLUMN, _ACTOR_COLUMN, _CLASS_COLUMN, _BOX_COLUMN, _COLUMN_COUNT = 0, 1, 7, 9, 16
_USED_COLUMNS = (_TIME_COLUMN, _ACTOR_COLUMN, _CLASS_COLUMN, *range(_BOX_COLUMN, _COLUMN_COUNT))
_HEADER = "time,object id,left,top,2d width,2d height,score,class id,visibility," + ",".join(BOX_COLUMNS)
_ROW_FORMAT = "LUMPI does: time, object id, five values, class, one value, then the seven of the box"
_TIME_TOLERANCE = 1e-6  # in frames, for timestamps just below a multiple of 0.1 s
_BLOCK_BYTES = 1 << 20
_PADDING = ' \t,;"'


@dataclass(frozen=True)
class LumpiLabels:
    """All rows of a Label.csv."""

    rows: NDArray[np.float64]  # (N, 10): time in seconds, object id, class id, box
    order: NDArray[np.int64]  # (N,) indices that sort `rows` by frame; sorting `rows` would copy it
    frame: NDArray[np.int64]  # (N,) sorted frame numbers

    def get_labels(self, frame_number: int) -> Labels | None:
        """Return a frame's labels, or None if it is before the first labelled frame or after the last."""
        if not self.frame[0] <= frame_number <= self.frame[-1]:
            return None
        rows = self.rows[self.order[slice(*np.searchsorted(self.frame, (frame_number, frame_number + 1)))]]
        return Labels.from_arrays(rows[:, 3:], np.array(CLASSES)[rows[:, 2].astype(int)], rows[:, 1])


def read_label_csv(path: Path) -> LumpiLabels:
    require_file_size(path, MAX_ARCHIVE_BYTES)
    blocks = [_parse_block(lines, str(path)) for lines in _iter_line_blocks(path) if lines]
    if not blocks:
        raise InputError(f"{path} holds no labels. Copy it again, or import with --no-labels.")
    rows = np.concatenate(blocks)
    frames = np.floor(FRAMES_PER_SECOND * rows[:, 0] + _TIME_TOLERANCE).astype(np.int64)
    order = np.argsort(frames, kind="stable")
    return LumpiLabels(rows, order, frames[order])


def format_label_csv(frames: Iterable[tuple[int, Labels]]) -> str:
    """Format pairs of frame number and labels. A class that LUMPI lacks is written as Unknown."""
    lines = [_HEADER]
    for frame_number, labels in frames:
        for box, name, actor in zip(labels.box.tolist(), labels.name.tolist(), labels.actor, strict=True):
            class_id = CLASSES.index(find_track_class(name, CLASSES) or "Unknown")
            prefix = f"{frame_number / FRAMES_PER_SECOND},{actor},0,0,0,0,1,{class_id},1"
            lines.append(",".join([prefix, *map(repr, box)]))
    return "\n".join(lines) + "\n"


def _iter_line_blocks(path: Path) -> Iterator[dict[int, str]]:
    """Yield blocks of lines, keyed by line number, without blank lines and the header."""
    line_count, in_header = 0, True
    with path.open("rb") as file:
        while block := file.readlines(_BLOCK_BYTES):
            lines = decode_text(b"".join(block), path).splitlines()
            data_lines = {}
            for line_number, line in enumerate(lines, line_count + 1):
                if stripped_line := line.lstrip(_PADDING):
                    in_header = in_header and _is_header(stripped_line)
                    if not in_header:
                        data_lines[line_number] = line
            line_count += len(lines)
            yield data_lines


def _is_header(line: str) -> bool:
    """Return whether a line has few digits. A first data row with an invalid time is thus not a header."""
    return not line[0].isdigit() and sum(map(str.isdigit, line)) < len(_USED_COLUMNS)


def _parse_block(lines: dict[int, str], file_name: str) -> NDArray[np.float64]:
    first_line = next(iter(lines.values()))
    separator = next(
        (candidate for candidate in ";\t" if first_line.count(candidate) >= _COLUMN_COUNT - 1), ","
    )
    if separator == ";":  # locales that separate with semicolons use decimal commas
        lines = {line_number: line.replace(",", ".") for line_number, line in lines.items()}
    try:
        rows = np.loadtxt(
            list(lines.values()),
            delimiter=separator,
            usecols=_USED_COLUMNS,
            quotechar='"',
            comments=None,
            ndmin=2,
        )
    except ValueError:
        return _parse_rows(lines, separator, file_name)
    is_valid = (
        len(rows) == len(lines)
        and np.isfinite(rows).all()
        and (rows[:, 6:9] > 0).all()
        and (rows[:, 1] % 1 == 0).all()
        and np.isin(rows[:, 2], range(len(CLASSES))).all()
    )
    return rows if is_valid else _parse_rows(lines, separator, file_name)


def _parse_rows(lines: dict[int, str], separator: str, file_name: str) -> NDArray[np.float64]:
    """Parse row by row, so that an error names the invalid line."""
    rows = []
    for line_number, line in lines.items():
        row = TextRow(file_name, line_number, next(csv.reader([line], delimiter=separator)))
        row.require_fields(_COLUMN_COUNT, _ROW_FORMAT)
        if (class_id := row.parse_integer(_CLASS_COLUMN, "the class")) not in range(len(CLASSES)):
            raise row.make_error(f"the class is {class_id}. Write 0 to 7, for {', '.join(CLASSES)}.")
        time = row.parse_float(_TIME_COLUMN, "the time")
        actor = row.parse_integer(_ACTOR_COLUMN, "the object id")
        rows.append([time, actor, class_id, *row.parse_floats(_BOX_COLUMN, BOX_COLUMNS)])
    return np.array(rows)
