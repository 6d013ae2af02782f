"""`engine audit split`: checks that a labelled split is suitable for evaluating changes."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np

from engine.experiments.analysis.evaluation_split import EvaluationSplit, open_evaluation_split
from engine.experiments.analysis.frame_overlap import find_shared_frames
from engine.experiments.analysis.label_plausibility import is_plausible
from engine.experiments.analysis.storage import AnalysisResult, store_analysis
from engine.utils.arguments import to_name_list
from engine.workspace.workspace import Workspace
from guards.track import FRAMES
from ledger.analyses import list_analyses
from ledger.inheritance import list_fitted_real_sources
from ledger.sources import REAL_PREFIX, TRAINING_PREFIX, find_sources_by_digests

_MAX_IMPLAUSIBLE_FRACTION = 0.05
_MAX_EMPTY_FRACTION = 0.1
_MAX_FREQUENCY_RATIO = 3.0


class ClassLabels(msgspec.Struct, frozen=True, kw_only=True):
    labels: int
    per_frame: float
    hidden_per_frame: float | None  # where the organisers published the counts
    median_size: list[float] | None  # length, width and height in metres
    implausible: int | None  # None for a class that can have any size
    empty: int
    faults: list[str]


class SplitOverlap(msgspec.Struct, frozen=True):
    dataset: str
    used_for: list[str]
    same_frames: int
    near_frames: int  # within a second of one of its frames


class SplitAuditResult(AnalysisResult, frozen=True, kw_only=True):
    frames: int
    classes: dict[str, ClassLabels]
    overlaps: list[SplitOverlap]
    sound: bool


def audit_split(workspace: Workspace, split: str, *, classes: Sequence[str] = ()) -> SplitAuditResult:
    with open_evaluation_split(workspace, split, "cpu") as eval_split:
        track = eval_split.track
        class_names = [*map(track.resolve_class, to_name_list(classes))] or track.classes
        results = {class_name: _audit_class_labels(eval_split, class_name) for class_name in class_names}
        # Inside the block, because the split's frame accesses are logged on exit.
        overlaps = _find_overlaps(eval_split)
    if not track.truth_counts:
        eval_split.log.add_note(
            f"{track.name} does not publish its hidden set's class counts, so none was compared."
        )
    result = SplitAuditResult(
        subject=split,
        split=split,
        frames=len(eval_split.frame_ids),
        classes=results,
        overlaps=overlaps,
        sound=not overlaps and not any(class_labels.faults for class_labels in results.values()),
        notes=eval_split.log.notes,
    )
    return store_analysis(
        workspace, "audit split", result, [eval_split.to_split_use()], eval_split.log.input_digests
    )


def _audit_class_labels(eval_split: EvaluationSplit, class_name: str) -> ClassLabels:
    track, labels, faults = eval_split.track, eval_split.labels[class_name], []
    sizes, label_count = labels.box[:, 3:6], len(labels)
    plausible = is_plausible(sizes, class_name, track)
    if plausible is not None and (~plausible).sum() > _MAX_IMPLAUSIBLE_FRACTION * label_count:
        median_size = np.median(sizes[~plausible], axis=0)
        matching_classes = (
            other for other in track.classes if np.any(is_plausible(median_size[None], other, track) or 0)
        )
        faults.append(
            f"{(~plausible).sum()} of {label_count} labels have an implausible size, typically "
            f"{' x '.join(f'{side:.2f}' for side in median_size)} m"
            + "".join(f", as a {other} has" for other in list(matching_classes)[:1] if other != class_name)
        )
    if (
        empty_count := int((eval_split.context.clouds.count_points(labels) == 0).sum())
    ) > _MAX_EMPTY_FRACTION * label_count:
        consequence = "no detector can find them" if eval_split.dataset.is_real else "analyses exclude them"
        faults.append(f"{empty_count} of {label_count} labels contain no point, so {consequence}")

    per_frame = len(eval_split.truth[class_name]) / len(eval_split.frame_ids)
    hidden_per_frame = (
        track.truth_counts[class_name] / len(track.test_ids) if class_name in track.truth_counts else None
    )
    if (
        hidden_per_frame
        and not hidden_per_frame / _MAX_FREQUENCY_RATIO
        <= per_frame
        <= hidden_per_frame * _MAX_FREQUENCY_RATIO
    ):
        faults.append(f"{per_frame:.2f} per frame, against the hidden set's {hidden_per_frame:.2f}")
    return ClassLabels(
        labels=label_count,
        per_frame=per_frame,
        hidden_per_frame=hidden_per_frame,
        median_size=np.median(sizes, axis=0).tolist() if label_count else None,
        implausible=None if plausible is None else int((~plausible).sum()),
        empty=empty_count,
        faults=faults,
    )


def _find_overlaps(eval_split: EvaluationSplit) -> list[SplitOverlap]:
    """Return the overlaps with datasets that any source, component or analysis was fitted on."""
    uses: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for source in eval_split.resolver.sources.values():
        for name, digest in source.inputs.items():
            if name.startswith((REAL_PREFIX, TRAINING_PREFIX)):
                uses[digest][f"the {source.kind} source '{source.name}'"] = None
    with eval_split.context.workspace.database.read() as ledger:
        for part, digest in list_fitted_real_sources(ledger):
            uses[digest][f"a component of {part}" if part != FRAMES else "a set of frames"] = None
        for analysis in list_analyses(ledger):
            for use in analysis.splits:
                if use.fitted and use.digest:
                    uses[use.digest][f"analysis {analysis.id} ({analysis.kind})"] = None
        fitted_datasets = find_sources_by_digests(ledger, uses)
    shared = (
        (
            dataset,
            find_shared_frames(
                eval_split.context.workspace, eval_split.context.gate, eval_split.dataset.source, dataset
            ),
        )
        for dataset in fitted_datasets
    )
    return [
        SplitOverlap(dataset.name, [*uses[dataset.digest]], len(same), len(near))
        for dataset, (same, near) in shared
        if same or near
    ]
