"""Uploads, and the measurements that each one attributes to its submission's components."""

from dataclasses import dataclass, field
from datetime import date
from itertools import takewhile

from guards import score_formula as formula
from guards.score_formula import ReportedScore
from guards.track import FRAMES, Track
from ledger.reported_scores import ServerResponse, make_reported_score
from ledger.submissions import Submission
from ledger.transaction import Transaction


@dataclass(frozen=True)
class Upload:
    id: int
    position: int  # ascending by date, then by order of recording
    submission: Submission
    uploaded_on: date
    rejection: str | None
    scores: dict[str, ReportedScore] = field(default_factory=dict)
    nulls: set[str] = field(default_factory=set)


def get_part_metrics(part: str) -> tuple[str, ...]:
    """Return the server's score keys that depend only on `part`."""
    return (formula.REALISM, *formula.DISTANCES) if part == FRAMES else (formula.get_ap_key(part),)


def add_upload(
    ledger: Transaction,
    track: Track,
    submission: Submission,
    response: ServerResponse,
    uploaded_on: date,
    replaced_id: int | None = None,
) -> int:
    """Insert an upload and return its id. It keeps the recording order of `replaced_id`, if given."""
    position = upload_id = ledger.get_next_id("uploads")
    if replaced_id is not None:
        ((position,),) = ledger.fetch_rows("SELECT position FROM uploads WHERE id = ?", replaced_id)
    upload = {
        "id": upload_id,
        "position": position,
        "submission_id": submission.id,
        "uploaded_on": uploaded_on,
        "accepted": response.rejection is None,
        "error_message": response.rejection,
        "reported": response.text,
    }
    ledger.append_rows("uploads", [upload])
    part_by_metric = {metric: part for part in track.parts for metric in get_part_metrics(part)}
    values = {**response.values, **dict.fromkeys(sorted(response.nulls), (None, None))}
    rows = [
        {
            "upload_id": upload_id,
            "metric": metric,
            "part": (part := part_by_metric.get(metric)),
            "component": submission.parts[part].id if part else None,
            "value": value,
            "decimals": decimals,
        }
        for metric, (value, decimals) in values.items()
    ]
    ledger.insert_rows("measurements", rows)
    return upload_id


def get_current_uploads(ledger: Transaction, submissions: dict[int, Submission]) -> list[Upload]:
    """Return the current uploads by date, and within one date in order of first recording."""
    rows = ledger.fetch_rows(
        "SELECT id, position, submission_id, uploaded_on, error_message "
        "FROM current_uploads ORDER BY position"
    )
    uploads = {
        upload_id: Upload(upload_id, position, submissions[submission_id], day, rejection)
        for upload_id, position, submission_id, day, rejection in rows
    }
    for upload_id, metric, value, decimals in ledger.fetch_rows(
        "SELECT upload_id, metric, value, decimals FROM measurements"
    ):
        if upload := uploads.get(upload_id):
            if value is None:
                upload.nulls.add(metric)
            else:
                upload.scores[metric] = make_reported_score(value, decimals)
    return list(uploads.values())


def get_settled_upload_ids(ledger: Transaction) -> list[int]:
    """Return the ids of the current uploads by date, up to the first that was recorded out of order."""
    rows = ledger.fetch_rows(
        "SELECT id, by_date.position = recorded.position FROM current_uploads AS by_date "
        "JOIN uploads AS recorded USING (id) ORDER BY by_date.position"
    )
    return [upload_id for upload_id, _ in takewhile(lambda row: row[1], rows)]


def get_quota_days(ledger: Transaction) -> list[date]:
    """Return the UTC day of each upload that used the server's quota."""
    return [day for (day,) in ledger.fetch_rows("SELECT quota_day FROM quota_uploads")]


def find_orphaned_upload(
    ledger: Transaction, zip_sha256: str, *, accepted: bool, uploaded_on: date | None
) -> tuple[int, date] | None:
    """Return the id and date of this zip's last matching upload under a superseded submission."""
    rows = ledger.fetch_rows(
        "SELECT id, uploads.uploaded_on FROM uploads SEMI JOIN quota_uploads USING (id) "
        "WHERE accepted = ? AND uploads.uploaded_on = coalesce(?, uploads.uploaded_on) AND submission_id IN "
        "(SELECT id FROM submissions ANTI JOIN current_submissions USING (id) WHERE zip_sha256 = ?)",
        accepted,
        uploaded_on,
        zip_sha256,
    )
    return max(rows, default=None)
