"""`engine measure`: the AP of components on a local split, for comparison with the server's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.datasets.dataset import open_dataset
from engine.experiments.analysis.evaluation_split import EvaluationSplit, open_evaluation_split
from engine.experiments.analysis.signature import compute_signature
from engine.experiments.analysis.storage import AnalysisResult, assign_analysis_id, insert_analysis
from engine.metrics.detection import match_predictions
from engine.submission.build.pipeline import Pipeline
from engine.workspace.workspace import Workspace
from guards.errors import InputError
from ledger.analyses import LocalScore, SplitUse, add_local_scores
from ledger.components import Component, get_lineages
from ledger.names import check_name
from ledger.sources import FITTED_PREFIX, get_current_sources, get_input_digests
from ledger.submissions import Submission
from ledger.transaction import Transaction


class MeasurementResult(AnalysisResult, frozen=True, kw_only=True):
    ap: dict[str, float]  # by class, or by hypothesis
    typed: bool = False


class ComponentScore(NamedTuple):
    component: Component
    ap: float
    objects_per_frame: float | None = None


class MeasurementSetup(NamedTuple):
    """The metadata stored with a measurement's scores."""

    subject: str
    split: SplitUse
    inputs: Mapping[str, str]
    notes: list[str]
    is_typed: bool = False  # the user supplied the scores


def measure(
    workspace: Workspace,
    submission: str,
    split: str,
    scores: Mapping[str, float | str] | None = None,
    *,
    classes: Sequence[str] = (),
    device: str = "auto",
) -> MeasurementResult:
    """Score a submission's classes on `split`, or store `scores` from an external evaluation."""
    resolved_submission = workspace.load_history().get_submission(submission)
    if scores:
        if classes:
            raise InputError("The given scores name their classes. Omit --class.")
        return _store_supplied_scores(workspace, resolved_submission, split, scores)
    with open_evaluation_split(workspace, split, device) as eval_split:
        component_scores = {}
        for class_name in eval_split.select_classes(classes):
            pipeline = eval_split.get_submission_pipeline(resolved_submission, class_name)
            component_scores[class_name] = score_component(
                eval_split, resolved_submission.parts[class_name], pipeline
            )
    setup = MeasurementSetup(
        resolved_submission.name,
        eval_split.to_split_use(),
        eval_split.log.input_digests,
        eval_split.log.notes,
    )
    return store_scores(workspace, setup, component_scores)


def score_component(eval_split: EvaluationSplit, component: Component, pipeline: Pipeline) -> ComponentScore:
    truth = eval_split.truth[component.part]
    hits = match_predictions(eval_split.run_pipeline(component.part, pipeline), truth)
    return ComponentScore(component, hits.ap, len(truth) / len(eval_split.frame_ids))


def store_scores(
    workspace: Workspace, setup: MeasurementSetup, component_scores: Mapping[str, ComponentScore]
) -> MeasurementResult:
    """Store the measurement and its components' local scores in one transaction."""
    split = setup.split
    aps = {class_name: score.ap for class_name, score in component_scores.items()}
    result = MeasurementResult(
        subject=setup.subject, split=split.split, ap=aps, typed=setup.is_typed, notes=setup.notes
    )
    with workspace.database.write() as ledger:
        result = assign_analysis_id(ledger, result)
        rows = [
            LocalScore(
                component.id,
                component.part,
                split.split,
                split.digest,
                ap,
                objects_per_frame,
                _is_fitted_on_split(ledger, component, split),
                *compute_signature(workspace, ledger, component),
            )
            for component, ap, objects_per_frame in component_scores.values()
            if component.size  # all empty classes share one component, whatever their lineage
        ]
        add_local_scores(ledger, result.analysis, rows)
        insert_analysis(ledger, "measure", result, [split], setup.inputs)
    return result


def _is_fitted_on_split(ledger: Transaction, component: Component, split: SplitUse) -> bool:
    inputs = (pair for lineage in get_lineages(ledger, component.id) for pair in lineage.inputs.items())
    return any(key.startswith(FITTED_PREFIX) and digest == split.digest for key, digest in inputs)


def _store_supplied_scores(
    workspace: Workspace, submission: Submission, split: str, scores: Mapping[str, float | str]
) -> MeasurementResult:
    check_name(split)
    component_scores = {}
    for class_key, value in scores.items():
        if (
            class_name := workspace.track.resolve_class(class_key)
        ) in component_scores or class_name not in submission.parts:
            cause = (
                "is given twice"
                if class_name in component_scores
                else f"of '{submission.name}' could not be read"
            )
            raise InputError(f"{class_name} {cause}. Omit it.")
        component_scores[class_name] = ComponentScore(
            submission.parts[class_name], _parse_ap(class_key, value)
        )
    with workspace.database.read() as ledger:
        is_imported = split in get_current_sources(ledger)
    if not is_imported:
        note = f"'{split}' is not in this workspace, so the gate could not check its frames."
        setup = MeasurementSetup(submission.name, SplitUse(split, None), {}, [note], is_typed=True)
        return store_scores(workspace, setup, component_scores)
    with open_dataset(workspace, split, "validation") as dataset:
        split_use = SplitUse(split, dataset.source.digest)
    setup = MeasurementSetup(submission.name, split_use, get_input_digests(dataset.source), [], is_typed=True)
    return store_scores(workspace, setup, component_scores)


def _parse_ap(class_key: str, value: float | str) -> float:
    try:
        if 0 <= (ap := float(value)) <= 1:
            return ap
    except (ValueError, TypeError):
        pass
    raise InputError(f"{class_key}={value} is not an AP. Give a number from 0 to 1, like {class_key}=0.6430.")
