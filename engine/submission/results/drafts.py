"""Automatic findings for multiplexed uploads, updated when the records that they depend on change."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from engine.submission.results import finding_text
from engine.submission.results.verdicts import Verdict, compute_all_verdicts, compute_verdicts
from guards.errors import format_truncated_list
from guards.score_formula import ReportedScore
from ledger.drafts import FindingDraft, add_drafts, get_current_drafts
from ledger.findings import (
    Finding,
    append_findings,
    describe_dependents,
    find_dependents,
    get_current_findings,
    make_revision,
)
from ledger.history import History, derive_part_score
from ledger.submissions import Submission
from ledger.transaction import Transaction
from ledger.uploads import Upload, get_settled_upload_ids

_MIN_MULTIPLEXED_CHANGES = 2


class DraftUpdateResult(NamedTuple):
    numbers: list[int]  # of the new findings
    notes: list[str]


class _MeasuredChange(NamedTuple):
    """The measured effect of one changed part in an upload."""

    submission: Submission
    part: str
    score: ReportedScore
    against: Submission
    verdict: Verdict


class _UploadIndex:
    """An index of the valid uploads. A verdict costs a pass over the history, so it is computed lazily."""

    def __init__(self, history: History, start_index: int) -> None:
        """The verdicts of the uploads from `start_index` onward may have changed."""
        self.history = history
        self.affected_ids = {upload.id for upload in history.uploads[start_index:]}
        self.submissions = {submission.id: submission for submission in history.submissions.values()}
        self._uploads: dict[int, list[Upload]] = defaultdict(list)
        for upload in history.valid_uploads:
            self._uploads[upload.submission.id].append(upload)
        self._verdicts = compute_all_verdicts(history, start_index)

    def get_verdicts(self, upload: Upload) -> dict[str, Verdict]:
        if upload.id not in self._verdicts:
            self._verdicts[upload.id] = compute_verdicts(self.history, upload)
        return self._verdicts[upload.id]

    def find_first_score(self, submission_id: int, part: str) -> tuple[Upload, ReportedScore] | None:
        """Return the submission's first valid upload that scored `part`, and that score."""
        for upload in self._uploads.get(submission_id, ()):
            if score := derive_part_score(self.history.track, part, upload.scores):
                return upload, score
        return None

    def format_comparison(self, submission_id: int, part: str, against_id: int) -> str | None:
        measurement, against = self.find_first_score(submission_id, part), self.submissions.get(against_id)
        before = self.history.get_score(against.parts[part]) if against else None
        return (
            finding_text.format_comparison(part, before, measurement[1]) if measurement and before else None
        )

    def find_change(self, submission_id: int, part: str) -> _MeasuredChange | None:
        if (measurement := self.find_first_score(submission_id, part)) is None:
            return None
        upload, score = measurement
        verdict = self.get_verdicts(upload).get(part)
        if verdict is None or verdict.role != "change" or verdict.against is None:
            return None
        return _MeasuredChange(
            upload.submission, part, score, self.history.submissions[verdict.against], verdict
        )

    def create_draft(self, change: _MeasuredChange, number: int, revision: int) -> FindingDraft:
        submission, part, against = change.submission.id, change.part, change.against.id
        comparison = self.format_comparison(submission, part, against) or ""
        return FindingDraft(number, revision, submission, part, *change.score, against, comparison)

    def get_multiplexed_parts(self, upload: Upload) -> list[str]:
        """Return the changed parts that have a comparison, or none if `upload` is not multiplexed."""
        part_verdicts = self.get_verdicts(upload)
        changed_parts = [
            part
            for part, verdict in part_verdicts.items()
            if verdict.role == "change" and verdict.gain is not None
        ]
        has_control = any(verdict.role == "control" for verdict in part_verdicts.values())
        return changed_parts if has_control and len(changed_parts) >= _MIN_MULTIPLEXED_CHANGES else []

    def get_multiplexed_changes(self, upload: Upload) -> list[_MeasuredChange]:
        parts = self.get_multiplexed_parts(upload)
        return [change for part in parts if (change := self.find_change(upload.submission.id, part))]

    def is_multiplexed(self, submission_id: int) -> bool:
        return any(map(self.get_multiplexed_parts, self._uploads[submission_id]))


class DraftUpdater:
    """The updater of drafted findings.

    Create it before uploads are recorded or superseded, then call `update_drafts` in the same transaction.
    """

    def __init__(self, ledger: Transaction) -> None:
        self._ledger = ledger
        self._first_attribution_id = ledger.get_next_id("attributions")
        self._settled_ids = get_settled_upload_ids(ledger)

    def update_drafts(self, history: History, cause: str) -> DraftUpdateResult:
        """Add, correct and retract drafted findings. `cause` is quoted in the reason of each revision."""
        upload_index = _UploadIndex(history, self._find_first_affected_index(history))
        corrected, retracted = self._revise_drafts(upload_index, cause)
        added = self._add_drafts(upload_index)
        numbers_by_action = {"Drafted": added, "Corrected drafted": corrected, "Retracted drafted": retracted}
        notes = [
            f"{action} findings: {format_truncated_list([*map(str, numbers)], 10)}. `engine findings show "
            "N` shows each."
            for action, numbers in numbers_by_action.items()
            if numbers
        ]
        return DraftUpdateResult(added, notes + describe_dependents(find_dependents(self._ledger, retracted)))

    def _find_first_affected_index(self, history: History) -> int:
        """Return the index of the first upload whose verdicts may have changed.

        A verdict depends on the uploads dated before it, and on the scores of its base.
        """
        query = "SELECT upload_id FROM attributions WHERE id >= ?"
        reattributed_ids = {
            upload_id for (upload_id,) in self._ledger.fetch_rows(query, self._first_attribution_id)
        }
        reattributed_submission_ids = {
            upload.submission.id for upload in history.uploads if upload.id in reattributed_ids
        }
        for index, (upload, settled_id) in enumerate(zip(history.uploads, self._settled_ids, strict=False)):
            if upload.id != settled_id or not reattributed_submission_ids.isdisjoint(
                (upload.submission.id, upload.submission.base_id)
            ):
                return index
        return min(len(history.uploads), len(self._settled_ids))

    def _revise_drafts(self, upload_index: _UploadIndex, cause: str) -> tuple[list[int], list[int]]:
        """Return the numbers of the corrected findings, and those of the retracted ones."""
        revisions, drafts, outdated = [], [], []
        for draft, finding in self._load_drafts():
            if isinstance(outcome := _review_draft(upload_index, draft, finding), str):
                revisions.append(make_revision(finding, f"{outcome} since {cause}"))
                drafts.append(replace(draft, revision=finding.revision + 1))
            elif outcome:
                outdated.append((finding, outcome))
        for (finding, change), text in zip(
            outdated, self._format_findings([change for _, change in outdated]), strict=True
        ):
            if text != finding.text:
                revisions.append(make_revision(finding, f"its figures changed when {cause}", text))
            drafts.append(
                upload_index.create_draft(change, finding.number, finding.revision + (text != finding.text))
            )
        append_findings(self._ledger, revisions)
        add_drafts(self._ledger, drafts)
        retracted = [revision.number for revision in revisions if revision.retracted]
        return [revision.number for revision in revisions if not revision.retracted], retracted

    def _add_drafts(self, upload_index: _UploadIndex) -> list[int]:
        changes = list(self._iter_new_changes(upload_index))
        numbered = dict(enumerate(changes, self._ledger.get_next_id("findings", "number")))
        findings = [
            Finding(number, 1, text, [change.submission.name, change.submission.parts[change.part].id])
            for (number, change), text in zip(numbered.items(), self._format_findings(changes), strict=True)
        ]
        append_findings(self._ledger, findings)
        add_drafts(
            self._ledger,
            [upload_index.create_draft(change, number, 1) for number, change in numbered.items()],
        )
        return list(numbered)

    def _iter_new_changes(self, upload_index: _UploadIndex) -> Iterator[_MeasuredChange]:
        """Yield the changes of the affected uploads, except those that a finding already states."""
        # The scores in findings that are active or that the user retracted, by zip hash and part.
        stated_scores: dict[tuple[str, str], list[ReportedScore]] = defaultdict(list)
        for draft, finding in self._load_drafts():
            retracted_by_engine = finding.retracted and finding.revision == draft.revision
            if not retracted_by_engine and (submission := upload_index.submissions.get(draft.submission_id)):
                stated_scores[submission.zip_sha256, draft.part].append(draft.reported_score)

        for upload in upload_index.history.valid_uploads:
            submission = upload.submission
            if upload.id in upload_index.affected_ids:
                for change in upload_index.get_multiplexed_changes(upload):
                    previous_scores = stated_scores[submission.zip_sha256, change.part]
                    if all(change.score.is_different_from(score) for score in previous_scores):
                        previous_scores.append(change.score)
                        yield change

    def _load_drafts(self) -> list[tuple[FindingDraft, Finding]]:
        findings = {finding.number: finding for finding in get_current_findings(self._ledger)}
        return [(draft, findings[draft.number]) for draft in get_current_drafts(self._ledger)]

    def _format_findings(self, changes: list[_MeasuredChange]) -> Iterator[str]:
        submission_ids = {
            compared.id for change in changes for compared in (change.submission, change.against)
        }
        provenance = finding_text.load_provenance(self._ledger, submission_ids)
        for submission, part, _, against, verdict in changes:
            description = finding_text.describe_change(
                provenance.get((submission.id, part)), provenance.get((against.id, part))
            )
            yield finding_text.format_finding(part, description, verdict, submission.name)


def _review_draft(
    upload_index: _UploadIndex, draft: FindingDraft, finding: Finding
) -> _MeasuredChange | str | None:
    """Return the draft's updated change, or the reason to retract it, or None if it is unchanged."""
    if finding.retracted:
        return None
    measurement = upload_index.find_first_score(draft.submission_id, draft.part)
    if measurement is None or (
        not finding.drafted and measurement[1].is_different_from(draft.reported_score)
    ):
        return "its upload no longer counts"
    is_current = (
        upload_index.format_comparison(draft.submission_id, draft.part, draft.against_id) == draft.comparison
    )
    if not finding.drafted or (is_current and measurement[0].id not in upload_index.affected_ids):
        return None
    if (change := upload_index.find_change(draft.submission_id, draft.part)) is None:
        return "it has nothing to be compared with"
    if not upload_index.is_multiplexed(draft.submission_id):
        return "its upload is no longer multiplexed"
    return None if is_current and change.against.id == draft.against_id else change
