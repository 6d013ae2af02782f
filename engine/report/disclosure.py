"""`engine disclosure`: the data use that the rules require a team to disclose, read from the ledger."""

from collections import defaultdict
from pathlib import Path

import msgspec

from engine.report.accesses import AccessSummary, list_accesses
from engine.report.dependencies import SubmissionProvenance, collect_provenance
from engine.report.derived import DerivedBoxSummary, summarise_derived_boxes
from engine.report.guard_results import (
    GuardResults,
    LineageVerdict,
    collect_guard_results,
    get_lineage_verdict,
)
from engine.report.submission_selection import SelectedSubmission, select_submission
from engine.submission.results.representation import Representation, check_representation
from engine.workspace.lineage_check import LineageCheck, open_lineage_check
from engine.workspace.workspace import Workspace
from guards.track import FRAMES
from ledger.analyses import list_analyses
from ledger.history import History
from ledger.sources import find_sources_by_digests
from ledger.transaction import Transaction


class AnalysedSplit(msgspec.Struct, frozen=True):
    split: str
    kind: str | None  # real or synthetic; None for an external split with manually entered scores
    analyses: int
    fitted: int  # number of those analyses that fitted parameters on the split


class UploadSelection(msgspec.Struct, frozen=True):
    uploads: int
    scored: int
    invalid: int  # scored uploads in which a control changed
    rejected: int
    set_aside: int  # superseded and not replaced; excluded from the other counts
    variants: dict[str, int]  # distinct scored components, by class with ground truth
    frame_sets: int


class Disclosure(msgspec.Struct, frozen=True, kw_only=True):
    team: str
    track: str
    simulated: bool
    submission: str | None
    chosen_as: str | None
    zip_sha256: str | None
    rests_on: SubmissionProvenance
    accesses: list[AccessSummary]
    splits: list[AnalysedSplit]
    guards: GuardResults
    representation: Representation | None
    derived: dict[str, DerivedBoxSummary]
    selection: UploadSelection


def disclosure(workspace: Workspace, submission: str | Path | None = None) -> Disclosure:
    """Collect the disclosure of `submission`, a name or a zip. See docs/report.md for the default."""
    history = workspace.load_history()
    with open_lineage_check(workspace) as check:
        selected = select_submission(check, history, submission)
        verdict = get_lineage_verdict(check, selected.submission if selected else None)
    with workspace.database.read() as ledger:
        return build_disclosure(check, ledger, history, selected, verdict)


def build_disclosure(
    check: LineageCheck,
    ledger: Transaction,
    history: History,
    selected: SelectedSubmission | None,
    verdict: LineageVerdict,
) -> Disclosure:
    """Build the disclosure in one transaction, so that its sections are consistent."""
    workspace = check.workspace
    config, submission = workspace.config, selected.submission if selected else None
    provenance = collect_provenance(ledger, config, submission) if submission else SubmissionProvenance()
    return Disclosure(
        team=config.team,
        track=workspace.track.name,
        simulated=workspace.track.simulated,
        submission=submission.name if submission else None,
        chosen_as=selected.reason if selected else None,
        zip_sha256=submission.zip_sha256 if submission else None,
        rests_on=provenance,
        accesses=list_accesses(ledger, allowed=True),
        splits=_list_analysed_splits(ledger),
        guards=collect_guard_results(check, ledger, submission, provenance, verdict),
        representation=check_representation(ledger, submission) if submission else None,
        derived=summarise_derived_boxes(workspace, ledger, history, submission) if submission else {},
        selection=_count_uploads(ledger, history),
    )


def _list_analysed_splits(ledger: Transaction) -> list[AnalysedSplit]:
    # For each (split name, digest): whether each analysis, by id, fitted parameters on it.
    usage_by_split: dict[tuple[str, str | None], dict[int, bool]] = defaultdict(dict)
    for analysis in list_analyses(ledger):
        for use in analysis.splits:
            fitted_by_analysis = usage_by_split[use.split, use.digest]
            fitted_by_analysis[analysis.id] = use.fitted or fitted_by_analysis.get(analysis.id, False)
    sources = find_sources_by_digests(ledger, {digest for _, digest in usage_by_split if digest})
    kinds: dict[str | None, str] = {source.digest: source.kind for source in sources}
    return [
        AnalysedSplit(split, kinds.get(digest), len(fitted_by_analysis), sum(fitted_by_analysis.values()))
        for (split, digest), fitted_by_analysis in usage_by_split.items()
    ]


def _count_uploads(ledger: Transaction, history: History) -> UploadSelection:
    """Count uploads and variants.

    Builds ignore an upload whose control changed, but it is counted here because its scores were seen.
    """
    scored = [upload.submission for upload in history.uploads if upload.rejection is None]
    frame_components = [upload.submission.parts.get(FRAMES) for upload in history.uploads]
    ((superseded_count,),) = ledger.fetch_rows(
        "SELECT count(DISTINCT position) FROM uploads "
        "WHERE position NOT IN (SELECT position FROM current_uploads)"
    )
    return UploadSelection(
        len(history.uploads),
        len(scored),
        len(scored) - len(history.valid_uploads),
        len(history.uploads) - len(scored),
        superseded_count,
        {
            name: len({submission.parts[name].measured_as for submission in scored})
            for name in history.get_classes_with_truth()
        },
        len({component.id for component in frame_components if component}),
    )
