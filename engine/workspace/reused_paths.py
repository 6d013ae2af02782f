"""Zip path history, so that `record FILE` never attributes scores to a build that replaced the upload."""

import shlex
from pathlib import Path

from engine.workspace.workspace import Workspace
from guards.errors import InputError
from ledger.history import History
from ledger.store import hash_file
from ledger.submissions import Submission
from ledger.transaction import Transaction
from ledger.zip_paths import add_zip_path, get_replaced_zips, get_zips_with_paths


def record_zip_path(workspace: Workspace, ledger: Transaction, path: Path, zip_sha256: str) -> None:
    """Record that `path` is about to hold `zip_sha256`, after the file that it holds now."""
    previous = [hash_file(path)] if path.is_file() else []
    add_zip_path(ledger, _get_path_key(workspace, path), [*dict.fromkeys([*previous, zip_sha256])])


def require_unambiguous_path(
    workspace: Workspace, history: History, path: Path, current: Submission | None
) -> None:
    """Raise if the file at `path` replaced a submission that awaits a score.

    `current` is the submission that the file holds now, or None if the ledger has no such zip.
    """
    sha256 = current.zip_sha256 if current else hash_file(path)
    with workspace.database.read() as ledger:
        replaced = get_replaced_zips(ledger, _get_path_key(workspace, path), sha256)
        zips_with_paths = get_zips_with_paths(ledger)
    # A build is named after its file, which is the only evidence for builds that have no recorded path.
    if current and current in (builds := history.get_builds_named(path.stem)):
        replaced |= {build.zip_sha256 for build in builds if build.id < current.id} - zips_with_paths
    candidates = [
        submission
        for submission in history.list_unrecorded_submissions()
        if submission.zip_sha256 in replaced - {sha256}
    ]
    if not candidates:
        return
    commands = [_format_record_command(history, submission) for submission in candidates]
    last_command = (
        _format_record_command(history, current)
        if current
        else f"engine import submission {shlex.quote(str(path))} --name NAME, then engine record NAME SCORES"
    )
    raise InputError(
        f"{path} replaced a build that has no score yet, so the path does not identify the upload. "
        "Which one did you upload? Record it by name:\n  "
        + "\n  ".join([*commands, f"{last_command}  (the file's current content)"])
    )


def _format_record_command(history: History, submission: Submission) -> str:
    return f"engine record {shlex.quote(history.get_explicit_name(submission))} SCORES"


def _get_path_key(workspace: Workspace, path: Path) -> str:
    """Return the path as valid UTF-8, which the ledger requires and a file name need not be."""
    return workspace.to_recorded_path(path).encode(errors="backslashreplace").decode()
