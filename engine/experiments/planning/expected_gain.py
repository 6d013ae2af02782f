"""Expected AP gain of each candidate, from its local score on its split."""

from collections import defaultdict
from typing import NamedTuple

from engine.experiments.analysis.evaluation_split import open_evaluation_split
from engine.experiments.analysis.measurement import MeasurementSetup, score_component, store_scores
from engine.experiments.planning.candidates import Candidate
from engine.submission.results.transfer import Transfer, compute_local_gain, estimate_server_ap
from engine.workspace.workspace import Workspace
from guards.errors import Refusal
from ledger.history import History
from ledger.submissions import Submission


class Baselines(NamedTuple):
    base: Submission  # the submission that the server's scores will be compared with
    best: dict[str, Submission]  # by class, the submission that a candidate must outperform


def measure_local_scores(
    workspace: Workspace, history: History, candidates: list[Candidate], baselines: Baselines, device: str
) -> list[str]:
    """Score the candidates and baselines locally, so that uploads yield transfer rates. Return notes."""
    by_split, notes = defaultdict(list), []
    for candidate in candidates:
        by_split[candidate.hypothesis.split].append(candidate)
    for split, group in by_split.items():
        try:
            notes += _measure_on_split(workspace, history, split, group, baselines, device) if split else []
        except Refusal as error:
            notes.append(f"Nothing was scored on '{split}'. {error}")
    return notes


def _measure_on_split(
    workspace: Workspace,
    history: History,
    split: str,
    group: list[Candidate],
    baselines: Baselines,
    device: str,
) -> list[str]:
    targets: dict[str, tuple[str, Candidate | Submission]] = {}
    for candidate in group:
        class_name = candidate.hypothesis.part
        targets[f"hypothesis {candidate.hypothesis.id}"] = class_name, candidate
        for baseline in (baselines.base, baselines.best.get(class_name, baselines.base)):
            targets[f"{class_name} of '{baseline.name}'"] = class_name, baseline
    scores, notes = {}, []
    with open_evaluation_split(workspace, split, device) as eval_split:
        for key, (class_name, target) in targets.items():
            component = target.parts[class_name] if isinstance(target, Submission) else target.part.component
            if eval_split.to_split_use().digest in history.local_scores.get(component.measured_as, {}):
                continue
            try:
                eval_split.select_classes(class_name)  # raises if the split has no label of this class
                pipeline = (
                    eval_split.get_submission_pipeline(target, class_name)
                    if isinstance(target, Submission)
                    else target.pipeline
                )
                scores[key] = score_component(eval_split, component, pipeline)
            except Refusal as error:
                notes.append(f"{key} was not scored on '{split}'. {error}")
    if scores:
        store_scores(
            workspace,
            MeasurementSetup("the queue", eval_split.to_split_use(), eval_split.log.input_digests, notes),
            scores,
        )
    return notes


def estimate_gains(
    history: History, transfer_history: list[Transfer], candidates: list[Candidate], baselines: Baselines
) -> dict[int, float | None]:
    """Return each candidate's expected AP gain over its class's best score, by hypothesis id.

    Use the first available of: the transfer-rate estimate, the local gain, the queued gain.
    """
    gains = {}
    for candidate in candidates:
        class_name, measured_as = candidate.hypothesis.part, candidate.part.component.measured_as
        best, gain = (
            baselines.best.get(class_name, baselines.base).parts[class_name],
            candidate.hypothesis.gain,
        )
        estimated = estimate_server_ap(history, transfer_history, class_name, measured_as, baselines.base)
        if estimated and (score := history.get_score(best)):
            gain = sum(estimated.range) / 2 - score.value
        elif (local_gain := compute_local_gain(history, best.measured_as, measured_as)) is not None:
            gain = local_gain
        gains[candidate.hypothesis.id] = gain
    return gains
