"""`engine export`: reproduction of a stored submission's zip."""

from pathlib import Path

import msgspec

from engine.submission.build.packaging import (
    check_overwrite,
    get_default_zip_path,
    require_file_path,
    write_submission,
)
from engine.workspace.components import load_content
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.reused_paths import record_zip_path
from engine.workspace.workspace import Workspace
from guards.archive import read_archive
from guards.identity import require_identical
from ledger.store import hash_file, publish_file, reserve_temporary_path


class SubmissionExportResult(msgspec.Struct, frozen=True):
    name: str
    zip: str
    sha256: str
    notes: list[str]


def export(workspace: Workspace, name: str, *, out: str | Path | None = None) -> SubmissionExportResult:
    history, track = workspace.load_history(), workspace.track
    submission = history.get_submission(name)
    path = Path(out) if out else get_default_zip_path(workspace, submission)
    require_file_path(path)
    with open_lineage_check(workspace) as check:
        check.require_submission(submission)
        superseded = (
            note for part in submission.parts for note in check.describe_superseded(submission, part)
        )
        notes = [*check.notes, *dict.fromkeys(superseded)]
    with reserve_temporary_path(path.parent) as temporary_path:
        if submission.zip_object:
            temporary_path.write_bytes(workspace.store.read_object(submission.zip_object))
        else:
            contents = {
                part: load_content(workspace, component) for part, component in submission.parts.items()
            }
            write_submission(temporary_path, contents, submission.declaration or "", track)
        if (sha256 := hash_file(temporary_path)) != submission.zip_sha256:
            written_ids = {
                part: component.id
                for part, component in read_archive(temporary_path, track).compute_identities(track).items()
            }
            require_identical(
                written_ids, {part: component.id for part, component in submission.parts.items()}, f"'{name}'"
            )
            notes.append("Every part is identical, but this machine compresses the zip differently.")
        notes += check_overwrite(path, sha256, history)
        if not history.get_uploads(submission):
            with workspace.database.write() as ledger:
                record_zip_path(workspace, ledger, path, submission.zip_sha256)
        publish_file(temporary_path, path)
    return SubmissionExportResult(name, str(path), sha256, notes)
