"""Parser for submission archives. It reads an archive as the server does, and lists every problem."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from guards import declaration
from guards.bin_layout import contains_coordinates, contains_float64, infer_width
from guards.boxes import Boxes
from guards.bundle import Bundle, is_system_file, open_bundle
from guards.clouds import is_in_range
from guards.errors import InputError, format_truncated_list
from guards.extraction import find_path_problems, list_directories
from guards.frame_ids import FrameIds
from guards.identity import Identity, compute_class_identity, compute_frames_identity
from guards.predictions import Predictions, parse_predictions
from guards.problems import Effect, Problem
from guards.track import FRAMES, Track

PREDICTIONS = "predictions.json"
DECLARATION = "declaration.txt"
_DECLARATION_PDF = "declaration.pdf"
_ADVISED_SIZE_TOLERANCE = 1.05
_OVERSIZE_READ_FACTOR = 10  # a frame of up to this multiple of `max_frame_bytes` is still examined


@dataclass
class Archive:
    """A parsed submission. `classes` or `frames` is None if the archive lacks some of that data."""

    classes: dict[str, Boxes] | None = None
    frames: list[NDArray[np.float32]] | None = None  # each (N, 3)
    readable_frames: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # by member name
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_problem(self, effect: Effect, code: str, file: str, message: str) -> None:
        self.problems.append(Problem(effect, code, file, message))

    def get_contents(self) -> dict[str, Boxes | list[NDArray[np.float32]]]:
        return {**(self.classes or {}), **({} if self.frames is None else {FRAMES: self.frames})}

    def compute_identities(self, track: Track) -> dict[str, Identity]:
        classes = (self.classes or {}).items()
        parts = {name: compute_class_identity(name, track.test_ids, boxes) for name, boxes in classes}
        return parts if self.frames is None else parts | {FRAMES: compute_frames_identity(self.frames)}


def list_frame_names(track: Track) -> list[str]:
    return [f"synthetic/{number:04d}.bin" for number in range(1, track.frame_count + 1)]


def read_archive(path: Path, track: Track) -> Archive:
    """Parse a submission zip, or a directory with the same layout."""
    archive = Archive()
    try:
        with open_bundle(path, allow_external_paths=True) as bundle:
            root = _find_root(bundle, archive)
            archive.problems += find_path_problems(bundle)
            _read_predictions(bundle, root, track, archive)
            frame_members = _read_frames(bundle, root, track, archive)
            _read_declaration(bundle, root, archive)
            named_members = [root + name for name in (PREDICTIONS, DECLARATION, _DECLARATION_PDF)]
            _check_unused_members(bundle, {*frame_members, *named_members}, archive)
    except InputError as error:
        if not path.exists():
            raise
        archive.add_problem("rejected", "unreadable", path.name, str(error))
    if (
        path.is_file()
        and (size := path.stat().st_size) > track.advised_archive_bytes * _ADVISED_SIZE_TOLERANCE
    ):
        advised_mb = track.advised_archive_bytes / 1e6
        archive.notes.append(
            f"The zip holds {size / 1e6:.0f} MB; the organisers ask for about {advised_mb:.0f}."
        )
    return archive


def read_predictions_member(path: Path) -> tuple[bytes, str]:
    """Return the content of a submission's predictions.json, and its location for error messages."""
    with open_bundle(path, allow_external_paths=True) as bundle:
        members = bundle.find_members(PREDICTIONS)
        if not members:
            raise InputError(f"{path} holds no {PREDICTIONS}. Give a submission or a predictions file.")
        if len(members) > 1 and members[0] != PREDICTIONS:
            raise InputError(f"{path} holds several submissions: {format_truncated_list(members)}. Give one.")
        return bundle.read(members[0]), f"{path}: {members[0]}"


def _check_unused_members(bundle: Bundle, used_members: set[str], archive: Archive) -> None:
    """Check the members outside `used_members`: the server extracts them too, so they can fail an upload."""
    if bundle.zip_entries:
        for name in bundle.sizes:
            if name not in used_members:
                _read_member(bundle, name, archive)


def _find_root(bundle: Bundle, archive: Archive) -> str:
    """Return the directory prefix of predictions.json. A non-empty prefix is recorded as a problem."""
    root = next(iter(bundle.find_members(PREDICTIONS)), "").removesuffix(PREDICTIONS)
    if root:
        archive.add_problem(
            "rejected",
            "parent-folder",
            root,
            "holds the files, but the server reads the zip's root. Zip the directory's contents instead.",
        )
    return root


def _read_member(bundle: Bundle, name: str, archive: Archive) -> bytes | None:
    """Return a member's bytes, or None if it is missing or unreadable. The latter is a problem."""
    if name not in bundle.sizes:
        return None
    try:
        return bundle.read(name)
    except InputError as error:
        archive.add_problem(
            "rejected", "unreadable", name, str(error).removeprefix(f"{bundle.path}: {name} ")
        )
        return None


def _read_predictions(bundle: Bundle, root: str, track: Track, archive: Archive) -> None:
    if root + PREDICTIONS not in bundle.sizes:
        archive.add_problem("rejected", "missing-file", PREDICTIONS, "is missing. Put it at the zip's root.")
    if (data := _read_member(bundle, root + PREDICTIONS, archive)) is not None:
        add_predictions(archive, data, PREDICTIONS, track)


def add_predictions(archive: Archive, data: bytes, file: str, track: Track) -> None:
    try:
        predictions = parse_predictions(data, file)
    except InputError as error:
        archive.add_problem("rejected", "unreadable", file, str(error).removeprefix(f"{file} "))
        return
    archive.problems += predictions.problems + predictions.find_class_problems(track)
    frame_index_by_key, key_problems = match_test_ids(predictions, track)
    archive.problems += key_problems
    if frame_index_by_key is not None and all(
        problem.code != "malformed" for problem in predictions.problems
    ):
        archive.classes = predictions.split_by_class(track, frame_index_by_key)


def match_test_ids(predictions: Predictions, track: Track) -> tuple[list[int] | None, list[Problem]]:
    """Return each key's index in `track.test_ids` (None unless they map one-to-one), and any problems."""
    ids = FrameIds(track)
    test_id_by_key = {key: ids.find_test_id(key) for key in predictions.keys}
    matched_ids = list(test_id_by_key.values())
    misspelt = [
        f"{key!r} for {test_id!r}" for key, test_id in test_id_by_key.items() if test_id and test_id != key
    ]
    checks = (
        ("missing-frame", [test_id for test_id in track.test_ids if test_id not in matched_ids],
         "lacks the test frame {}. Give every test id a list, even an empty one."),
        ("extra-frame", [repr(key) for key, test_id in test_id_by_key.items() if test_id is None],
         "has the key {}, which is not a test id. Remove it, or check the track."),
        ("repeated-frame", [test_id for test_id in track.test_ids if matched_ids.count(test_id) > 1],
         "names the frame {} in more than one way. Merge them."),
        ("frame-spelling", misspelt,
         "writes {}. Spell the ids as the kit does."),
    )  # fmt: skip
    problems = [
        Problem("rejected", code, predictions.file, message.format(format_truncated_list(keys)))
        for code, keys, message in checks
        if keys
    ]
    if any(problem.code != "frame-spelling" for problem in problems):
        return None, problems
    return [track.test_ids.index(test_id) for test_id in matched_ids], problems


def _is_frame_path(name: str, root: str) -> bool:
    """Return whether `glob("synthetic/*.bin")` matches `name`: case-sensitive, and including dotfiles."""
    return name.rpartition("/")[0] == f"{root}synthetic" and name.endswith(".bin")


def _select_frame_members(bundle: Bundle, root: str, track: Track, archive: Archive) -> list[str]:
    """Return the members that the server reads as frames, in its order, or else the intended frames."""
    members = sorted(name for name in bundle.sizes if _is_frame_path(name, root))
    is_count_correct = len(members) == track.frame_count
    for name in [name for name in bundle.sizes if "\\" in name and name not in members]:
        if _is_frame_path("/".join(name.split("\\")[-2:]), ""):
            message = "has a backslash, which the server reads as part of a name. Zip with another program."
            archive.add_problem("misread" if is_count_correct else "rejected", "backslash", name, message)
            break
    for name in sorted(name for name in list_directories(bundle) if _is_frame_path(name, root)):
        message = "is a directory, which the server counts as a frame. Rename or remove it."
        archive.add_problem("rejected", "frame-directory", name, message)
    if is_count_correct:
        return members

    standard_members = [root + name for name in list_frame_names(track)]
    visible_members = [name for name in members if not is_system_file(name)]
    rule = f"The server needs exactly {track.frame_count} files that match synthetic/*.bin, of any name."
    if len(members) < track.frame_count:
        missing = [name for name in standard_members if name not in members]
        is_standard = set(members) <= set(standard_members)
        detail = f", and lacks {_format_file_names(missing)}" if is_standard else ""
        archive.add_problem(
            "rejected", "missing-file", "synthetic/", f"holds {len(members)} frames{detail}. {rule}"
        )
        return members
    # A rejected zip can still be imported and rebuilt, if the intended frames are unambiguous.
    for intended in (visible_members, standard_members):
        if len(intended) == track.frame_count and set(intended) <= set(members):
            extra = _format_file_names(sorted(set(members) - set(intended)))
            archive.add_problem("rejected", "extra-file", "synthetic/", f"also holds {extra}. {rule}")
            return intended
    archive.add_problem("rejected", "extra-file", "synthetic/", f"holds {len(members)} frames. {rule}")
    return []


def _format_file_names(members: list[str]) -> str:
    return format_truncated_list([PurePosixPath(name).name for name in members])


def _read_frames(bundle: Bundle, root: str, track: Track, archive: Archive) -> list[str]:
    """Read the frames into `archive`, and return the names of their members."""
    members = _select_frame_members(bundle, root, track, archive)
    for name in members:
        if bundle.sizes[name] > track.max_frame_bytes * _OVERSIZE_READ_FACTOR:
            archive.problems.append(_make_oversize_problem(name, bundle.sizes[name], track))
        elif (data := _read_member(bundle, name, archive)) is not None:
            archive.problems += find_frame_problems(data, name, track)
            if (points := _decode_like_server(data)) is not None:
                archive.readable_frames[name] = points
    if empty_members := [name for name in members if not bundle.sizes[name]]:
        archive.notes.append(
            f"The server accepts empty frames; these have no points: {_format_file_names(empty_members)}."
        )
    if four_column_members := [name for name in archive.readable_frames if bundle.sizes[name] % 12]:
        archive.notes.append(
            f"The server reads these frames as N x 4, since their float count does not divide by 3: "
            f"{_format_file_names(four_column_members)}. The rules ask for N x 3."
        )
    frames = list(archive.readable_frames.values())
    if len(frames) == track.frame_count:
        archive.frames = frames
    if frames and not any(is_in_range(points, track.point_range).any() for points in frames):
        message = f"has no point within {list(track.point_range)}. Check the frames' units and origin."
        archive.add_problem("rejected", "out-of-range", "synthetic/", message)
    return members


def _decode_like_server(data: bytes) -> NDArray[np.float32] | None:
    """Decode a frame as 3 columns or else 4, as the server does. Return (N, 3), or None if neither fits."""
    for width in (3, 4):
        if len(data) % (4 * width) == 0:
            return np.frombuffer(data, "<f4").reshape(-1, width)[:, :3]
    return None


def _make_oversize_problem(name: str, size: int, track: Track) -> Problem:
    message = f"holds {size:,} bytes, over the cap of {track.max_frame_bytes:,}."
    return Problem(
        "rejected", "frame-size", name, f"{message} Subsample it to {track.max_frame_points:,} points."
    )


def find_frame_problems(data: bytes, name: str, track: Track) -> list[Problem]:
    problems = [_make_oversize_problem(name, len(data), track)] if len(data) > track.max_frame_bytes else []
    fix = "Write little-endian float32, N x 3."
    points, values = _decode_like_server(data), np.frombuffer(data, "<f4", len(data) // 4)
    diagnosis: tuple[Effect, str, str]
    if not data:
        return problems
    if points is None:
        diagnosis = (
            "rejected",
            "frame-layout",
            f"holds {len(data):,} bytes, not a multiple of the point size. {fix}",
        )
    elif contains_float64(data):
        diagnosis = ("misread", "float64-frame", f"holds float64, which the server misreads. {fix}")
    elif len(values) % 3 and infer_width(values) != 4:
        diagnosis = ("misread", "frame-width", f"is read as N x 4 by its size, and may be truncated. {fix}")
    elif not len(values) % 3 and (width := infer_width(values)) not in (3, None):
        diagnosis = ("misread", "frame-width", f"is N x {width}, which the server misreads as N x 3. {fix}")
    elif not contains_coordinates(values):
        diagnosis = ("misread", "not-coordinates", f"does not hold positions in metres. {fix}")
    elif not np.isfinite(points).all():
        point_count = (~np.isfinite(points).all(axis=1)).sum()
        diagnosis = ("misread", "not-finite", f"has NaN or infinity in {point_count:,} points. Remove them.")
    else:
        return problems
    return [*problems, Problem(diagnosis[0], diagnosis[1], name, diagnosis[2])]


def _read_declaration(bundle: Bundle, root: str, archive: Archive) -> None:
    text, pdf = (_read_member(bundle, root + name, archive) for name in (DECLARATION, _DECLARATION_PDF))
    if pdf is not None and declaration.is_pdf_accepted(pdf):
        return
    if text is not None and declaration.is_text_accepted(text):
        if not declaration.is_text_complete(text):
            archive.notes.append(
                f"The server accepts {DECLARATION}, but the rules ask: {declaration.STATEMENT}"
            )
        return
    if text is not None:
        file, cause = DECLARATION, "lacks the required statement"
    elif pdf is not None:
        file, cause = _DECLARATION_PDF, "is not a PDF of over 100 bytes"
    elif any(root + name in bundle.sizes for name in (DECLARATION, _DECLARATION_PDF)):
        return  # already reported as unreadable
    else:
        file, cause = DECLARATION, "is missing"
    fix = f"Put this on one line of {DECLARATION}, in UTF-8: {declaration.STATEMENT}"
    archive.add_problem("rejected", "declaration", file, f"{cause}. {fix}")
