"""Recording of the server's response for a submission."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date

from guards.errors import InputError, LedgerError
from guards.score_formula import DISTANCES, MEAN_AP
from guards.track import FRAMES, Track
from ledger.consistency import find_contradictions
from ledger.history import ControlMismatch, History, infer_truth_presence, update_attributions
from ledger.reported_scores import ServerResponse, get_decimals
from ledger.submissions import Submission
from ledger.supersession import mark_superseded
from ledger.transaction import Transaction, get_utc_now
from ledger.uploads import Upload, add_upload, find_orphaned_upload


def record_upload(
    ledger: Transaction,
    track: Track,
    submission: Submission,
    response: ServerResponse,
    *,
    uploaded_on: date | None = None,
    supersede: str | None = None,
    again: bool = False,
) -> tuple[History, Upload, bool]:
    """Record a response. Return the updated history, the upload, and whether anything was written."""
    if response.rejection is None and len(submission.parts) < len(track.parts):
        raise LedgerError(
            f"The server cannot have scored '{submission.name}': parts of it are unreadable. Check that it "
            "is the zip you uploaded; `engine validate` lists its problems."
        )
    history = History.from_ledger(ledger, track)
    # A correction replaces the last of these: the one dated `uploaded_on`, or else the one recorded last.
    earlier_uploads = sorted(
        history.get_uploads(submission), key=lambda upload: (upload.uploaded_on == uploaded_on, upload.id)
    )
    replaced = None
    if supersede is not None:
        if not earlier_uploads:
            raise LedgerError(f"'{submission.name}' has no record to supersede. Leave out --supersede.")
        replaced = earlier_uploads[-1]
    elif not again and (existing := _find_same_outcome(earlier_uploads, response)):
        if (merged := _merge_responses(existing, response, submission)) is None:
            _require_same_date(existing, uploaded_on)
            return history, existing, False
        response = merged
        replaced, supersede = existing, "more or more precise figures were recorded"

    if replaced:
        mark_superseded(ledger, "upload", str(replaced.id), supersede or "")
        history = History.from_ledger(ledger, track)
    validate_response(history, response)
    if not again:
        _reject_duplicate_response(history, submission, response)
    previous = (replaced.id, replaced.uploaded_on) if replaced else None
    if previous is None and not again:
        previous = find_orphaned_upload(
            ledger, submission.zip_sha256, accepted=response.rejection is None, uploaded_on=uploaded_on
        )
    replaced_id, default_day = previous or (None, _get_current_day(history))
    upload_id = add_upload(ledger, track, submission, response, uploaded_on or default_day, replaced_id)
    history = update_attributions(ledger, track)
    return history, next(upload for upload in history.uploads if upload.id == upload_id), True


def _get_current_day(history: History) -> date:
    """Return the UTC date, or a later recorded date, since the user's time zone can be a day ahead."""
    return max([get_utc_now().date(), *(upload.uploaded_on for upload in history.uploads)])


def _require_same_date(upload: Upload, uploaded_on: date | None) -> None:
    if uploaded_on not in (None, upload.uploaded_on):
        raise LedgerError(
            f"Upload {upload.id} already recorded '{upload.submission.name}' on {upload.uploaded_on}, not "
            f"{uploaded_on}. To correct its date, add --supersede REASON. "
            "If you uploaded the zip twice, add --again."
        )


def validate_response(history: History, response: ServerResponse) -> None:
    if response.rejection is not None:
        return
    classes = _resolve_classes_with_truth(history, response)
    for key, value, (low, high), basis in find_contradictions(response.scores, history.track, classes):
        raise InputError(
            f"{response.origin}: {key} is {value}, but on {history.track.name} {basis} give {low:.6f} to "
            f"{high:.6f}. Look for a typing mistake, or scores of another track. If the values were rounded "
            "to fewer than 4 decimals, say so with --decimals. If the server scales its scores by other "
            "bounds, set `normalisation` in track.json."
        )


def find_duplicate_response(
    history: History, submission: Submission, response: ServerResponse
) -> Upload | None:
    """Return an upload of different parts with identical scores, which suggests a reused scores file."""
    scores = response.scores
    if len(scores) <= len(history.get_classes_with_truth()):
        return None  # a few manually entered values can be equal by chance
    scored_parts = (*history.get_classes_with_truth(), FRAMES)
    matches = (upload for upload in reversed(history.valid_uploads) if upload.scores == scores)
    return next(
        (upload for upload in matches if list_differing_parts(upload.submission, submission, scored_parts)),
        None,
    )


def list_differing_parts(first: Submission, second: Submission, parts: Iterable[str]) -> list[str]:
    return [part for part in parts if first.parts[part].measured_as != second.parts[part].measured_as]


def _reject_duplicate_response(history: History, submission: Submission, response: ServerResponse) -> None:
    """Raise if `response` repeats another upload's scores, and they cannot be those of `submission`.

    Different boxes can give identical scores. Different frames cannot, nor can a mismatched control.
    """
    if (duplicate := find_duplicate_response(history, submission, response)) is None:
        return
    causes = history.find_control_mismatches(
        Upload(0, 0, submission, duplicate.uploaded_on, None, duplicate.scores, duplicate.nulls)
    )
    has_all_distances = duplicate.scores.keys() >= {*DISTANCES}
    if list_differing_parts(duplicate.submission, submission, [FRAMES]) and has_all_distances:
        causes = [ControlMismatch(FRAMES, "its frames differ, and every distance is the same")]
    for cause in causes[:1]:
        raise LedgerError(
            f"{response.origin} holds the scores that upload {duplicate.id} recorded for "
            f"'{duplicate.submission.name}', and they cannot be those of '{submission.name}': "
            f"{cause}. Give that upload's own file. "
            "If the other record was the mistake, supersede it first; if both are right, add --again."
        )


def _find_same_outcome(earlier_uploads: list[Upload], response: ServerResponse) -> Upload | None:
    matches = (
        upload
        for upload in reversed(earlier_uploads)
        if (upload.rejection is None) == (response.rejection is None)
    )
    return next(matches, None)


def _merge_responses(
    upload: Upload, response: ServerResponse, submission: Submission
) -> ServerResponse | None:
    """Keep the more precise value of each score. Return None if nothing is new; raise on a conflict."""
    old, new = upload.scores, response.scores
    for key in (*new, *response.nulls):
        if (key in old and (key not in new or old[key].is_different_from(new[key]))) or (
            key in upload.nulls and key in new
        ):
            old_value, new_value = (scores[key].value if key in scores else "null" for scores in (old, new))
            raise LedgerError(
                f"Upload {upload.id} already recorded '{submission.name}' with {key} = {old_value}, "
                f"not {new_value}. If that record was a mistake, add --supersede REASON. "
                "If you uploaded the zip twice, add --again."
            )
    more_precise = {
        key: response.values[key] for key in new if key not in old or new[key].tolerance < old[key].tolerance
    }
    if not more_precise and response.nulls <= upload.nulls:
        return None
    old_values = {key: (score.value, get_decimals(score)) for key, score in old.items()}
    return replace(response, values=old_values | more_precise, nulls=response.nulls | upload.nulls)


def _resolve_classes_with_truth(history: History, response: ServerResponse) -> list[str]:
    track = history.track
    truth_by_class = infer_truth_presence(track, response.values, response.nulls)
    # Given every AP and their mean, the formula check verifies which classes were averaged.
    is_verifiable = len(truth_by_class) == len(track.classes) and MEAN_AP in response.values
    for name, has_truth in truth_by_class.items():
        if history.truth_by_class.get(name, has_truth) != has_truth:
            raise InputError(
                f"{response.origin}: {name} has {'an' if has_truth else 'no'} AP here, unlike in the earlier "
                "uploads. Write null for a class without truth, and record another hidden set's scores in "
                "their own workspace."
            )
        expected = bool(track.truth_counts.get(name, has_truth))
        if expected != has_truth and name not in history.truth_by_class and not is_verifiable:
            fix = "Give its AP, or leave it out" if expected else f"Write {name}=null, or leave it out"
            raise InputError(
                f"{response.origin}: {name} has {'' if expected else 'no '}truth on {track.name}. {fix}."
            )
    return history.get_classes_with_truth(truth_by_class)
