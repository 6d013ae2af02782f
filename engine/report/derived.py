"""Boxes copied from another class, and their contribution to the score as measured by the server."""

from collections.abc import Iterator

import msgspec

from engine.stages import STAGES
from engine.submission.results.forecast import compute_forecast
from engine.workspace.components import load_boxes
from engine.workspace.workspace import Workspace
from guards import score_formula as formula
from guards.boxes import NATIVE
from guards.identity import compute_class_identity
from ledger.components import Component, Lineage, get_component, get_lineages
from ledger.history import HasIdentity, History
from ledger.sources import COMPONENT_PREFIX
from ledger.submissions import Submission
from ledger.transaction import Transaction


class DerivedBoxContribution(msgspec.Struct, frozen=True):
    ap_without: float
    ap_with: float
    against: str | None  # the submission that measured `ap_without`; None if no box is native
    ap: float
    mean_ap: float
    combined: float


class DerivedBoxSummary(msgspec.Struct, frozen=True):
    boxes: int  # total count, including native boxes
    donors: dict[str, int]  # box count, by donor class
    scored: bool  # whether the class has ground truth
    measured: bool  # whether the server scored the component, including its derived boxes
    contribution: DerivedBoxContribution | None


def summarise_derived_boxes(
    workspace: Workspace, ledger: Transaction, history: History, submission: Submission
) -> dict[str, DerivedBoxSummary]:
    track, summaries = workspace.track, {}
    for class_name in track.classes:
        component = submission.parts[class_name]
        boxes = load_boxes(workspace, component.object)
        # If the same content was first imported from a zip, only the lineage has the donor counts.
        box_donors, lineage_donors = (
            boxes.count_derived(track.classes),
            (lineage.derived for lineage in get_lineages(ledger, component.id)),
        )
        if not (donors := box_donors or next(filter(None, lineage_donors), {})):
            continue
        native_count = len(boxes) - sum(donors.values())
        ancestors = _iter_copy_ancestors(ledger, class_name, component.id, set())
        baselines: list[HasIdentity] = [ancestor for ancestor in ancestors if ancestor.size == native_count]
        if box_donors:
            baselines.insert(
                0,
                compute_class_identity(class_name, track.test_ids, boxes.select_rows(boxes.donor == NATIVE)),
            )
        is_scored = class_name in history.get_classes_with_truth()
        contribution = (
            _compute_contribution(history, submission, class_name, baselines) if is_scored else None
        )
        summaries[class_name] = DerivedBoxSummary(
            len(boxes), donors, is_scored, bool(history.get_score(component)), contribution
        )
    return summaries


def _iter_copy_ancestors(
    ledger: Transaction, class_name: str, component_id: str, visited: set[str]
) -> Iterator[Component]:
    """Yield the ancestors that differ from a component only by copied boxes, nearest first."""
    visited.add(component_id)
    for lineage in filter(_has_only_copy_stages, get_lineages(ledger, component_id)):
        parent_id = lineage.inputs.get(f"{COMPONENT_PREFIX}{lineage.source}/{class_name}")
        if parent_id and parent_id not in visited:
            yield get_component(ledger, parent_id)
            yield from _iter_copy_ancestors(ledger, class_name, parent_id, visited)


def _has_only_copy_stages(lineage: Lineage) -> bool:
    copy_stages = {op for op, stage in STAGES.items() if stage.copies_boxes}
    return all(stage["op"] in (*copy_stages, "rescale") for stage in lineage.stages)


def _compute_contribution(
    history: History, submission: Submission, class_name: str, baselines: list[HasIdentity]
) -> DerivedBoxContribution | None:
    """Return the gain over the first of `baselines` that is measured, or None if it cannot be computed."""
    track, after = history.track, history.get_score(submission.parts[class_name])
    for identity in baselines:
        if after and (before := history.get_score(identity)):
            gain = after.value - before.value
            mean_gain = gain / len(history.get_classes_with_truth())
            # The detection score is clipped. If the mAP is unknown, assume the middle of its range.
            mean_ap = compute_forecast(history, submission.parts).scores[formula.MEAN_AP]
            mean_ap = sum(track.normalisation.AP) / 2 if mean_ap is None else mean_ap
            detection_gain = formula.compute_detection_score(
                track, mean_ap
            ) - formula.compute_detection_score(track, mean_ap - mean_gain)
            measurement = history.measured.get(identity.measured_as)
            return DerivedBoxContribution(
                before.value,
                after.value,
                measurement.submission.name if measurement else None,
                gain,
                mean_gain,
                formula.compute_combined_score(track, detection_gain, 0.0),
            )
    return None
