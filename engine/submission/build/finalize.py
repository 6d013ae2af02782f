"""The last step of a build: writing, verifying and recording the zip."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from engine.submission.build.packaging import (
    check_overwrite,
    get_default_zip_path,
    get_submissions_directory,
    write_submission,
)
from engine.submission.build.parts import Part
from engine.submission.results.representation import Representation, check_representation
from engine.utils.parallel import run_in_background
from engine.workspace.reused_paths import record_zip_path
from engine.workspace.workspace import Workspace
from guards.archive import read_archive
from guards.declaration import format_declaration
from guards.errors import GuardError
from guards.identity import require_identical
from guards.problems import format_problems
from guards.track import Track
from ledger.components import add_components, repair_components
from ledger.guard_log import GuardCheck, add_checks
from ledger.history import History
from ledger.names import generate_unused_name
from ledger.store import hash_file, publish_file, reserve_temporary_path, sync_file
from ledger.submissions import Submission, add_submission
from recipes.schema import Recipe


class FinalizedSubmission(NamedTuple):
    submission: Submission
    path: Path
    representation: Representation
    notes: list[str]


def finalize_submission(
    workspace: Workspace,
    recipe: Recipe,
    parts: dict[str, Part],
    base: Submission | None,
    *,
    out: Path | None,
    name: str | None,
) -> FinalizedSubmission:
    """Write a temporary zip, verify it, record the submission, then rename the zip to its output path."""
    track, base_id = workspace.track, base.id if base else None
    declaration = format_declaration(workspace.config.team, track)
    # Shipped recipes are rebuilt often, so an unnumbered `final` would soon refer to a stale build.
    stem, is_numbered = (out.stem, False) if out else (recipe.name, recipe.shipped)
    components = {part: built_part.component for part, built_part in parts.items()}
    with reserve_temporary_path(
        out.parent if out else get_submissions_directory(workspace)
    ) as temporary_path:
        write_submission(
            temporary_path,
            {part: built_part.content for part, built_part in parts.items()},
            declaration,
            track,
        )
        with run_in_background(partial(_sync_and_hash, temporary_path)) as wait_for_sha256:
            notes, sha256 = _verify_archive(temporary_path, parts, base, track), wait_for_sha256()
        passed_checks = [
            GuardCheck("valid archive", sha256, None, "passed"),
            GuardCheck("byte identity", sha256, base.name if base else None, "passed"),
        ]
        with workspace.database.write() as ledger:
            history = History.from_ledger(ledger, track)
            # The view `part_origins` expects a build's lineage to be inserted before its submission.
            add_components(
                ledger,
                components.values(),
                (built_part.lineage for built_part in parts.values() if built_part.lineage),
            )
            repair_components(ledger, workspace.store, components.values())
            if (submission := _find_identical_build(history, sha256, base_id, name, stem)) is None:
                name = name or generate_unused_name(ledger, stem, numbered=is_numbered)
                submission_id = ledger.get_next_id("submissions")
                submission = Submission(
                    submission_id, name, sha256, None, base_id, recipe.name, declaration, components
                )
                add_submission(
                    ledger,
                    submission,
                    {part: built_part.how for part, built_part in parts.items()},
                    recipe.text,
                )
            add_checks(ledger, passed_checks)
            path = out or get_default_zip_path(workspace, submission)
            notes += check_overwrite(path, sha256, history)
            record_zip_path(workspace, ledger, path, sha256)
            representation = check_representation(ledger, submission)
        publish_file(temporary_path, path)
    if previous_uploads := history.get_uploads(submission):
        notes.append(f"An identical zip was uploaded on {previous_uploads[-1].uploaded_on}.")
    return FinalizedSubmission(submission, path, representation, notes)


def _sync_and_hash(path: Path) -> str:
    sync_file(path)
    return hash_file(path)


def _verify_archive(path: Path, parts: dict[str, Part], base: Submission | None, track: Track) -> list[str]:
    """Validate the written zip, verify each part's identity, and return the validator's notes."""
    archive = read_archive(path, track)
    if archive.problems:
        raise GuardError(
            f"The zip would not be valid, so it was discarded:{format_problems(archive.problems)}"
        )
    written_ids = {part: identity.id for part, identity in archive.compute_identities(track).items()}
    if base:
        carried_ids = {
            part: base.parts[part].id for part, built_part in parts.items() if built_part.how == "carried"
        }
        require_identical(written_ids, carried_ids, f"those of the base, '{base.name}'")
    require_identical(
        written_ids, {part: built_part.component.id for part, built_part in parts.items()}, "their components"
    )
    return archive.notes


def _find_identical_build(
    history: History, sha256: str, base_id: int | None, name: str | None, stem: str
) -> Submission | None:
    """Return an existing submission with this zip and base, named `name` or else `stem[-N]`."""
    pattern = re.escape(name) if name else rf"{re.escape(stem)}(-[0-9]+)?"
    candidates = (
        submission for submission in history.find_submissions_by_zip(sha256) if submission.base_id == base_id
    )
    return next((submission for submission in candidates if re.fullmatch(pattern, submission.name)), None)
