"""`engine record`: stores the server's response, and computes a verdict for each part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from engine.submission.results.drafts import DraftUpdater, DraftUpdateResult
from engine.submission.results.lookup import read_complete_archive
from engine.submission.results.verdicts import Verdict, compute_verdicts
from engine.workspace.name_resolution import find_submission
from engine.workspace.reused_paths import require_unambiguous_path
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from ledger.history import History
from ledger.names import generate_unused_name
from ledger.recording import find_duplicate_response, record_upload, validate_response
from ledger.reported_scores import ServerResponse, parse_score_assignments, read_scores
from ledger.submissions import Submission
from ledger.transaction import get_utc_now
from ledger.uploads import Upload

if TYPE_CHECKING:
    from guards.archive import Archive

Scores = Path | str | Mapping[str, float | str | None] | Sequence[str]


class RecordResult(msgspec.Struct, frozen=True):
    upload: int
    submission: str
    new: bool  # False if these scores were already recorded
    accepted: bool
    error_message: str | None
    attribution_valid: bool | None  # None for a rejected upload
    moved: list[str]  # a description of each control whose score changed
    scores: dict[str, float | None]
    parts: dict[str, Verdict]
    notes: list[str]
    findings: list[int]  # the numbers of the newly drafted findings


@dataclass(frozen=True)
class RecordOptions:
    uploaded_on: date | None
    supersede_reason: str | None
    is_repeat_upload: bool


class _StoredUpload(NamedTuple):
    history: History  # including this upload
    upload: Upload
    is_new: bool
    draft_update: DraftUpdateResult


def record(
    workspace: Workspace,
    zip_or_name: str | Path,
    scores: Scores | None = None,
    *,
    rejected: str | None = None,
    uploaded_on: date | str | None = None,
    decimals: int | None = None,
    supersede: str | None = None,
    again: bool = False,
) -> RecordResult:
    """Record the server's response to an upload.

    `scores` is scores.json, the scoring-output zip, a mapping of values, or strings like `Car=0.6430`.
    `rejected` is the server's message for a rejected upload. `supersede` is the reason to replace this zip's
    last record, and `again` records a repeated upload of the same zip.
    """
    if (scores is None) == (rejected is None):
        raise InputError("Give either the scores, or --rejected with the server's message.")
    if supersede is not None and again:
        raise InputError("--supersede replaces a record and --again adds one. Give one of them.")
    options = RecordOptions(_parse_upload_date(uploaded_on), supersede, again)
    response = _parse_response(workspace, scores, rejected, decimals)
    notes = []
    if response.ignored:
        notes.append(
            f"These keys are not server metrics, and were ignored: {format_truncated_list(response.ignored)}."
        )
    history = workspace.load_history()
    submission = _resolve_target(workspace, history, zip_or_name)
    if isinstance(submission, Path):
        archive = _read_new_zip(workspace, history, submission, response, options)
        submission = _store_new_zip(workspace, submission, archive)
        notes.append(f"This zip was not in the ledger, so it was imported as '{submission.name}'.")
    stored = _store_scores(workspace, submission, response, options)
    return _create_result(stored, notes + _get_upload_notes(history, stored, response))


def _resolve_target(workspace: Workspace, history: History, zip_or_name: str | Path) -> Submission | Path:
    """Return the submission to record, or the path of a zip that the ledger does not contain."""
    target = find_submission(history, zip_or_name, to_record=True)
    if not history.has_submission(str(zip_or_name)) and (path := Path(zip_or_name)).is_file():
        require_unambiguous_path(workspace, history, path, target if isinstance(target, Submission) else None)
    return target


def _read_new_zip(
    workspace: Workspace, history: History, path: Path, response: ServerResponse, options: RecordOptions
) -> "Archive":
    """Validate the scores and read the zip. Nothing is stored, so a refused record has no effect."""
    from guards.archive import read_archive  # a known submission needs no NumPy

    if options.supersede_reason is not None:
        raise InputError(f"{path} has no record to supersede. Leave out --supersede.")
    if not path.is_file() or path.suffix.lower() != ".zip":
        raise InputError(f"{path} is not a zip. Give the uploaded zip or its name first, then the scores.")
    validate_response(history, response)
    return (
        read_archive(path, workspace.track) if response.rejection else read_complete_archive(workspace, path)
    )


def _store_new_zip(workspace: Workspace, path: Path, archive: "Archive") -> Submission:
    from engine.datasets.imports.submission import store_submission  # a known submission needs no NumPy

    with workspace.database.read() as ledger:
        name = generate_unused_name(ledger, path.stem)
    return store_submission(workspace, path, archive, name, str(path))[0]


def _store_scores(
    workspace: Workspace, submission: Submission, response: ServerResponse, options: RecordOptions
) -> _StoredUpload:
    """Record the upload and update the drafted findings in one transaction."""
    reason = options.supersede_reason
    with workspace.database.write() as ledger:
        draft_updater = DraftUpdater(ledger)
        history, upload, is_new = record_upload(
            ledger,
            workspace.track,
            submission,
            response,
            uploaded_on=options.uploaded_on,
            supersede=reason,
            again=options.is_repeat_upload,
        )
        cause = f"'{submission.name}' was recorded" + (f" again: {reason}" if reason else "")
        draft_update = draft_updater.update_drafts(history, cause) if is_new else DraftUpdateResult([], [])
    return _StoredUpload(history, upload, is_new, draft_update)


def _get_upload_notes(
    previous_history: History, stored: _StoredUpload, response: ServerResponse
) -> list[str]:
    history, upload, is_new, _ = stored
    valid_ids_before = {previous.id for previous in previous_history.valid_uploads}
    notes = []
    if not is_new:
        notes.append(
            "This was already on record, so nothing changed. For a second upload of it, add --again."
        )
    if is_new and upload.rejection is None:
        notes += _get_mismatch_warnings(history, upload, response)
    if invalidated := [
        f"{other.id} ('{other.submission.name}')"
        for other in history.uploads
        if other.id in valid_ids_before and history.control_mismatches.get(other.id)
    ]:
        notes.append(
            "These later uploads no longer count, because their controls now differ: "
            f"{format_truncated_list(invalidated)}. If this record is the mistaken one, record it again "
            "with --supersede REASON."
        )
    return notes


def _create_result(stored: _StoredUpload, notes: list[str]) -> RecordResult:
    history, upload, is_new, draft_update = stored
    accepted, mismatches = upload.rejection is None, history.control_mismatches.get(upload.id, [])
    return RecordResult(
        upload.id,
        upload.submission.name,
        is_new,
        accepted,
        upload.rejection,
        not mismatches if accepted else None,
        [*map(str, mismatches)],
        {key: score.value for key, score in upload.scores.items()} | dict.fromkeys(sorted(upload.nulls)),
        compute_verdicts(history, upload) if accepted else {},
        notes + draft_update.notes,
        draft_update.numbers,
    )


def _get_mismatch_warnings(history: History, upload: Upload, response: ServerResponse) -> list[str]:
    """Return warnings if the scores appear to belong to another submission."""
    undo_command = f"`engine ledger supersede upload {upload.id} --reason TEXT`"
    if duplicate := find_duplicate_response(history, upload.submission, response):
        return [
            f"Every score equals that of '{duplicate.submission.name}'. "
            f"If this was its file, run {undo_command}."
        ]
    if not history.control_mismatches[upload.id]:
        return []
    candidates = (
        candidate
        for candidate in history.list_unrecorded_submissions()
        if len(candidate.parts) == len(history.track.parts)
    )
    matching_names = [
        f"'{candidate.name}'"
        for candidate in candidates
        if any(part.measured_as in history.measured for part in candidate.parts.values())
        and not history.find_control_mismatches(replace(upload, submission=candidate))
    ]
    return [
        f"These scores match the controls of {format_truncated_list(matching_names)}. "
        f"If they belong to it, run {undo_command}."
    ] * bool(matching_names)


def _parse_upload_date(value: date | str | None) -> date | None:
    try:
        upload_date = date.fromisoformat(str(value)[:10]) if value else None
    except ValueError as error:
        raise InputError(f"'{value}' is not a date. Write it as YYYY-MM-DD.") from error
    if upload_date and (upload_date - get_utc_now().date()).days > 1:
        raise InputError(f"{upload_date} is in the future. Give the date of the upload.")
    return upload_date


def _parse_response(
    workspace: Workspace, scores: Scores | None, rejected: str | None, decimals: int | None
) -> ServerResponse:
    if scores is None:
        return ServerResponse("the typed values", rejected or "", rejection=rejected or "no reason was given")
    if isinstance(scores, Path | str):
        if not Path(scores).exists():
            raise InputError(
                f"'{scores}' is not a file. Give scores.json, its zip, or values like Car=0.6430."
            )
        return read_scores(Path(scores), workspace.track, decimals)
    assignments = (
        [f"{key}={value}" for key, value in scores.items()] if isinstance(scores, Mapping) else scores
    )
    return parse_score_assignments(assignments, workspace.track, decimals)
