"""State derived from the uploads: which attributions are valid, and each component's measured scores."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Protocol

from guards import score_formula as formula
from guards.errors import InputError, suggest_closest_match
from guards.score_formula import ReportedScore
from guards.track import FRAMES, Track
from ledger.analyses import LocalScores, get_local_scores
from ledger.components import Component, find_divergent_rebuilds
from ledger.consistency import find_contradictions
from ledger.submissions import Submission, get_current_submissions
from ledger.transaction import Transaction
from ledger.uploads import Upload, get_current_uploads, get_part_metrics, get_quota_days

_EMPTY_CLASS_AP = ReportedScore(0.0, 0.0)  # the AP of a class with no boxes


class HasIdentity(Protocol):
    @property
    def measured_as(self) -> str: ...
    @property
    def size(self) -> int: ...


class ControlMismatch(NamedTuple):
    """A control whose score differs from its earlier measurement."""

    part: str | None  # None if only a summary score shows the mismatch
    cause: str

    def __str__(self) -> str:
        return self.cause


@dataclass
class MeasuredComponent:
    """The server's scores for all components with one `measured_as`."""

    component: Component
    submission: Submission  # the first submission that measured it
    scores: dict[str, ReportedScore]  # the most precise value of each metric

    def get_score(self, track: Track) -> ReportedScore | None:
        """Return the AP or the realism score, or None if only some of the distances were recorded."""
        return derive_part_score(track, self.component.part, self.scores)


def derive_part_score(track: Track, part: str, scores: dict[str, ReportedScore]) -> ReportedScore | None:
    return (
        formula.derive_realism_score(track, scores)
        if part == FRAMES
        else scores.get(formula.get_ap_key(part))
    )


def infer_truth_presence(track: Track, reported: Collection[str], nulls: Collection[str]) -> dict[str, bool]:
    """Return whether each class that a server response mentions has ground truth."""
    keys = {name: formula.get_ap_key(name) for name in track.classes}
    return {name: key in reported for name, key in keys.items() if key in reported or key in nulls}


class History:
    def __init__(
        self,
        track: Track,
        submissions: Iterable[Submission],
        uploads: Iterable[Upload],
        local: LocalScores,
        rebuilds: Sequence[Sequence[str]],
        quota_days: Sequence[date] = (),
    ) -> None:
        """`rebuilds` is the result of `find_divergent_rebuilds`."""
        self._quota_days = quota_days
        self.track, self.local_scores, self.rebuilds = track, local, rebuilds
        self.submissions = {submission.name: submission for submission in submissions}
        self._by_id = {submission.id: submission for submission in self.submissions.values()}
        self.uploads: list[Upload] = []
        self.measured: dict[str, MeasuredComponent] = {}  # by `measured_as`
        self.control_mismatches: dict[int, list[ControlMismatch]] = {}  # by upload id
        self.valid_uploads: list[Upload] = []
        self.truth_by_class: dict[str, bool] = {}  # for each class that the server has reported on
        self._metrics = {part: get_part_metrics(part) for part in track.parts}
        self._rankings: dict[str, list[tuple[ReportedScore, MeasuredComponent]]] = {}
        for upload in uploads:
            self.add_upload(upload)

    @classmethod
    def from_ledger(cls, ledger: Transaction, track: Track) -> "History":
        submissions = get_current_submissions(ledger)
        uploads = get_current_uploads(ledger, submissions)
        local, rebuilds = get_local_scores(ledger), find_divergent_rebuilds(ledger)
        return cls(track, submissions.values(), uploads, local, rebuilds, get_quota_days(ledger))

    def count_uploads_left(self, today: date) -> tuple[int, int]:
        """Return the server's remaining quota for the UTC day `today`, and in total."""
        remaining_total = max(self.track.uploads_in_all - len(self._quota_days), 0)
        remaining_today = max(self.track.uploads_per_day - self._quota_days.count(today), 0)
        return min(remaining_today, remaining_total), remaining_total

    def truncate_before(self, upload: Upload) -> "History":
        earlier = (other for other in self.uploads if other.position < upload.position)
        return History(self.track, self.submissions.values(), earlier, self.local_scores, self.rebuilds)

    def add_upload(self, upload: Upload) -> None:
        self.uploads.append(upload)
        if upload.rejection is None:
            self._apply_scores(upload)

    def _apply_scores(self, upload: Upload) -> None:
        self.control_mismatches[upload.id] = self.find_control_mismatches(upload)
        if self.control_mismatches[upload.id]:
            return
        self.valid_uploads.append(upload)
        self.truth_by_class = (
            infer_truth_presence(self.track, upload.scores, upload.nulls) | self.truth_by_class
        )
        for part, component in upload.submission.parts.items():
            for metric in filter(upload.scores.__contains__, self._metrics[part]):
                if (measured := self.measured.get(component.measured_as)) is None:
                    measured = self.measured[component.measured_as] = MeasuredComponent(
                        component, upload.submission, {}
                    )
                if (
                    metric not in measured.scores
                    or upload.scores[metric].tolerance < measured.scores[metric].tolerance
                ):
                    measured.scores[metric] = upload.scores[metric]
                    self._rankings.pop(part, None)

    def find_control_mismatches(self, upload: Upload) -> list[ControlMismatch]:
        """Compare each previously measured part with its earlier scores. Every such part is a control."""
        mismatches, unreported = [], {}
        for part, component in upload.submission.parts.items():
            if measured := self.measured.get(component.measured_as):
                expected, basis = measured.scores, f"in {measured.submission.name}"
            elif component.size == 0:
                expected, basis = {formula.get_ap_key(part): _EMPTY_CLASS_AP}, "it has no boxes"
            else:
                continue
            for metric, previous in expected.items():
                if (actual := upload.scores.get(metric)) is None:
                    unreported[metric] = previous
                elif previous != actual and previous.is_different_from(actual):
                    mismatches.append(
                        ControlMismatch(
                            part, f"{metric} moved from {previous.value} ({basis}) to {actual.value}"
                        )
                    )
        if mismatches or not unreported:
            return mismatches
        # A control whose score was omitted still affects the summary scores.
        truth_by_class = infer_truth_presence(self.track, upload.scores, upload.nulls)
        violations = find_contradictions(
            unreported | upload.scores, self.track, self.get_classes_with_truth(truth_by_class)
        )
        return [
            ControlMismatch(
                FRAMES if key == formula.REALISM else None,
                f"{key} is {value}, but with the controls unchanged it would be {low:.6f} to {high:.6f}",
            )
            for key, value, (low, high), _ in violations[:1]
        ]

    def get_score(self, component: HasIdentity) -> ReportedScore | None:
        if measured := self.measured.get(component.measured_as):
            return measured.get_score(self.track)
        return _EMPTY_CLASS_AP if component.size == 0 else None

    def rank_components(self, part: str) -> list[tuple[ReportedScore, MeasuredComponent]]:
        """Return a part's measured components, best first. Ties are in order of measurement."""
        if part not in self._rankings:
            candidates = (measured for measured in self.measured.values() if measured.component.part == part)
            scored = [
                (score, measured) for measured in candidates if (score := measured.get_score(self.track))
            ]
            self._rankings[part] = sorted(scored, key=lambda pair: -pair[0].value)
        return self._rankings[part]

    def get_classes_with_truth(self, additional_truth: dict[str, bool] | None = None) -> list[str]:
        """Return the classes with ground truth. Server responses override `track.truth_counts`."""
        truth_by_class = self.truth_by_class | (additional_truth or {})
        return [
            name
            for name in self.track.classes
            if truth_by_class.get(name, self.track.truth_counts.get(name) != 0)
        ]

    def is_truth_unknown(self, class_name: str) -> bool:
        """Return whether neither the track nor the server says if the class counts in the mean AP."""
        return class_name not in self.truth_by_class and class_name not in self.track.truth_counts

    def get_submission(self, name: str, *, to_record: bool = False) -> Submission:
        """Return the submission called `name`. Raise if it is unknown or ambiguous.

        Rebuilding `v2` creates `v2-2`. While `v2` is ambiguous, the first build is called `v2-1`.
        """
        if name not in self.submissions:
            if (first := self.submissions.get(name.removesuffix("-1"))) and self._find_rebuilds(first):
                return first
            raise InputError(
                f"No submission is called '{name}'. {suggest_closest_match(name, self.submissions)}"
            )
        submission = self.submissions[name]
        rebuilds = self._find_rebuilds(submission)
        if rebuilds and (
            not self.get_uploads(submission) or (to_record and not self.get_uploads(rebuilds[-1]))
        ):
            raise InputError(
                f"'{name}' was built more than once. Say '{rebuilds[-1].name}' for the latest build, or "
                f"'{name}-1' for the first."
            )
        return submission

    def _find_rebuilds(self, first: Submission) -> list[Submission]:
        later = (
            submission
            for submission in self.submissions.values()
            if submission.id > first.id and submission.recipe
        )
        pattern = re.compile(rf"{re.escape(first.name)}-[0-9]+")
        rebuilds = [submission for submission in later if pattern.fullmatch(submission.name)]
        return rebuilds if first.recipe and f"{first.name}-1" not in self.submissions else []

    def get_builds_named(self, name: str) -> list[Submission]:
        """Return the submission called `name` and its rebuilds, earliest first."""
        first = self.submissions.get(name)
        return [first, *self._find_rebuilds(first)] if first else []

    def get_explicit_name(self, submission: Submission) -> str:
        """Return a name that resolves to `submission`, regardless of which of its rebuilds have scores."""
        return f"{submission.name}-1" if self._find_rebuilds(submission) else submission.name

    def has_submission(self, name: str) -> bool:
        return name in self.submissions or name.removesuffix("-1") in self.submissions

    def find_submissions_by_zip(self, sha256: str) -> list[Submission]:
        """Return the submissions whose zip has the digest `sha256`, latest first."""
        return [
            submission
            for submission in reversed(self.submissions.values())
            if submission.zip_sha256 == sha256
        ]

    def get_uploads(self, submission: Submission) -> list[Upload]:
        """Return the uploads of the submission's zip, including those recorded under another name."""
        return [upload for upload in self.uploads if upload.submission.zip_sha256 == submission.zip_sha256]

    def list_unrecorded_submissions(self) -> list[Submission]:
        uploaded = {upload.submission.zip_sha256 for upload in self.uploads}
        return [
            submission for submission in self.submissions.values() if submission.zip_sha256 not in uploaded
        ]

    def get_base(self, submission: Submission) -> Submission | None:
        return self._by_id.get(submission.base_id or 0)


def update_attributions(ledger: Transaction, track: Track) -> History:
    """Re-evaluate the attribution of every upload, append those that changed, and return the history."""
    history = History.from_ledger(ledger, track)
    stored = {
        row[0]: row[1:] for row in ledger.fetch_rows("SELECT id, valid, invalid_because FROM current_uploads")
    }
    attributions = {
        upload_id: (not mismatches, "; ".join(map(str, mismatches)) or None)
        for upload_id, mismatches in history.control_mismatches.items()
    }
    changed = [
        (upload_id, *attribution)
        for upload_id, attribution in attributions.items()
        if stored[upload_id] != attribution
    ]
    rows = [
        {"id": row_id, "upload_id": upload_id, "valid": valid, "reason": reason}
        for row_id, (upload_id, valid, reason) in enumerate(changed, ledger.get_next_id("attributions"))
    ]
    ledger.append_rows("attributions", rows)
    return history
