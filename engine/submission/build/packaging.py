"""Deterministic serialisation of a submission's zip, and checks of its output path."""

import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from engine.io.zip_writer import write_zip
from engine.workspace.components import Content
from engine.workspace.outputs import check_output_location
from engine.workspace.workspace import Workspace
from guards.archive import DECLARATION, PREDICTIONS, list_frame_names
from guards.boxes import Boxes
from guards.errors import GuardError, InputError
from guards.identity import serialize_frame
from guards.predictions import encode_predictions
from guards.track import Track
from ledger.history import History
from ledger.store import hash_file
from ledger.submissions import Submission

_NOT_A_BUILD = "already exists, and is not a current build of this workspace"


def write_submission(path: Path, contents: Mapping[str, Content], declaration: str, track: Track) -> None:
    ordered = {part: contents[part] for part in track.parts}
    classes = {part: content for part, content in ordered.items() if isinstance(content, Boxes)}
    (frames,) = (content for content in ordered.values() if isinstance(content, list))
    members: dict[str, bytes | memoryview] = {
        DECLARATION: declaration.encode(),
        PREDICTIONS: encode_predictions(track.test_ids, classes),
        **dict(zip(list_frame_names(track), map(serialize_frame, frames), strict=True)),
    }
    write_zip(path, members, track)


def require_file_path(path: Path) -> None:
    """Run the checks of a zip's output path that depend on neither the new zip nor the ledger."""
    check_output_location(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give --out a zip's path, such as {path / 'entry.zip'}.")
    if path.is_symlink():
        raise InputError(f"{path} is a symlink, which the zip would replace. Give --out its target.")
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or zipfile.is_zipfile(path))):
        raise _create_overwrite_error(path, _NOT_A_BUILD)


def check_build_path(path: Path) -> None:
    """Reject, before a build starts, a zip that `write_zip` cannot have written."""
    require_file_path(path)
    if not path.exists() or path.stat().st_size == 0:
        return
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if {member.date_time for member in archive.infolist()} == {zipfile.ZipInfo().date_time}:
            return
    raise _create_overwrite_error(path, _NOT_A_BUILD)


def get_submissions_directory(workspace: Workspace) -> Path:
    return workspace.root / "submissions"


def get_default_zip_path(workspace: Workspace, submission: Submission) -> Path:
    """Return `NAME.zip`, or `NAME+ID.zip` if that path is in use: names are arbitrary and reusable."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", submission.name).lstrip(".")
    path = get_submissions_directory(workspace) / f"{stem}.zip"
    is_available = not path.is_symlink() and (
        not path.exists() or (path.is_file() and hash_file(path) == submission.zip_sha256)
    )
    return path if stem and is_available else path.with_name(f"{stem}+{submission.id}.zip")


def check_overwrite(path: Path, new_sha256: str, history: History) -> list[str]:
    """Raise unless `path` is unused or contains an unrecorded build, which is reproducible. Return notes."""
    require_file_path(path)
    if not path.exists() or path.stat().st_size == 0 or (old_sha256 := hash_file(path)) == new_sha256:
        return []
    matches = history.find_submissions_by_zip(old_sha256)
    if matches and history.get_uploads(matches[0]):
        cause = f"is the recorded submission '{matches[0].name}', which is never overwritten"
    elif not any(submission.recipe for submission in matches):
        cause = _NOT_A_BUILD
    else:
        return [
            f"This replaces the zip of '{matches[0].name}'. If you uploaded that one, record it by its name."
        ]
    raise _create_overwrite_error(path, cause)


def _create_overwrite_error(path: Path, cause: str) -> GuardError:
    return GuardError(f"{path} {cause}. Choose another path with --out.")
