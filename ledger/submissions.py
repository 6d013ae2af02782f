"""Submissions: one component for each part, and the zip that contains them."""

from dataclasses import dataclass, field
from typing import Literal

from ledger.components import Component
from ledger.names import require_unused
from ledger.transaction import Transaction

# `carried` from the base, `copied` from another submission, or the `best` measured;
# a `fallback` is built because there was no measured component to select.
PartOrigin = Literal["imported", "built", "carried", "copied", "best", "fallback"]


@dataclass(frozen=True)
class Submission:
    id: int
    name: str
    zip_sha256: str
    zip_object: str | None  # set when the zip itself is in the store
    base_id: int | None
    recipe: str | None  # None for an import
    declaration: str | None
    parts: dict[str, Component] = field(default_factory=dict)  # incomplete only for an unreadable zip


def add_submission(
    ledger: Transaction,
    submission: Submission,
    origins: dict[str, PartOrigin],
    recipe_text: str | None = None,
) -> None:
    require_unused(ledger, submission.name)
    row = {name: value for name, value in vars(submission).items() if name != "parts"}
    ledger.append_rows("submissions", [{**row, "recipe_text": recipe_text}])
    rows = [
        {"submission_id": submission.id, "part": part, "component": component.id, "how": origins[part]}
        for part, component in submission.parts.items()
    ]
    ledger.insert_rows("submission_parts", rows)


def get_current_submissions(ledger: Transaction) -> dict[int, Submission]:
    rows = ledger.fetch_rows(
        "SELECT id, name, zip_sha256, zip_object, base_id, recipe, declaration "
        "FROM current_submissions ORDER BY id"
    )
    submissions = {row[0]: Submission(*row) for row in rows}
    components = {
        row[0]: Component(*row)
        for row in ledger.fetch_rows("SELECT id, part, measured_as, object, size FROM components")
    }
    for submission_id, part, component in ledger.fetch_rows(
        "SELECT submission_id, part, component FROM submission_parts"
    ):
        if submission_id in submissions:
            submissions[submission_id].parts[part] = components[component]
    return submissions
