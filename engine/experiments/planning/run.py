"""`engine plan`: builds the minimum number of uploads that test the queued hypotheses."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from engine.experiments.planning.candidates import Candidate, build_candidates
from engine.experiments.planning.expected_gain import Baselines, estimate_gains, measure_local_scores
from engine.geometry.device import choose_device
from engine.stages import STAGES
from engine.submission.build.context import BuildContext
from engine.submission.build.measured_part import find_best_submission, reuse_part
from engine.submission.build.recipe_files import write_numbered_recipe
from engine.submission.build.run import build
from engine.submission.results.forecast import Forecast
from engine.submission.results.status import rank_uploads, status
from engine.submission.results.transfer import find_flipped_classes, list_transfers
from engine.workspace.access_control import open_gate
from engine.workspace.workspace import Workspace
from guards.errors import GuardError, require_in_range
from guards.track import FRAMES
from ledger.history import History
from ledger.hypotheses import Hypothesis
from ledger.submissions import Submission
from recipes.schema import PartRecipe
from recipes.writer import format_recipe


class PlannedChange(msgspec.Struct, frozen=True):
    hypothesis: Hypothesis
    expected_gain: float | None  # in AP, over the class's best so far


class PlannedUpload(msgspec.Struct, frozen=True):
    changes: list[PlannedChange]
    controls: list[str]
    name: str | None = None  # this and the following fields are null in a dry run
    recipe: str | None = None
    zip: str | None = None
    forecast: Forecast | None = None


class PlanResult(msgspec.Struct, frozen=True):
    base: str
    uploads: list[PlannedUpload]
    waiting: list[PlannedChange]  # did not fit in today's quota
    left_out: dict[int, str]  # exclusion reason by hypothesis id
    notes: list[str]


def plan(
    workspace: Workspace, *, uploads: int | None = None, dry_run: bool = False, device: str = "auto"
) -> PlanResult:
    """Plan at most `uploads` uploads, within today's remaining quota. A dry run builds no zip."""
    if uploads is not None:
        require_in_range("uploads", uploads, 1)
    with open_gate(workspace) as gate:
        context = BuildContext.from_workspace(workspace, gate, choose_device(device))
        base, controls = _select_base(context)
        candidates, exclusions = build_candidates(context)
        best = {
            name: find_best_submission(context, name)
            for name in {candidate.hypothesis.part for candidate in candidates}
        }
    baselines = Baselines(base, {name: submission for name, submission in best.items() if submission})
    notes = context.log.notes + measure_local_scores(
        workspace, context.resolver.history, candidates, baselines, device
    )
    history = workspace.load_history()  # reloaded to include the new local scores
    transfer_history, remaining_uploads = list_transfers(history), status(workspace).uploads_left_today
    gains = estimate_gains(history, transfer_history, candidates, baselines)
    candidates.sort(key=lambda candidate: ((gain := gains[candidate.hypothesis.id]) is None, -(gain or 0)))

    classes = [candidate.hypothesis.part for candidate in candidates]
    # One measured class stays unchanged as the control. On a one-class track, the frames are the control.
    capacity = max(len(history.get_classes_with_truth() if {*controls} - {*classes} else controls) - 1, 1)
    packed = pack_uploads(classes, capacity, min(uploads or remaining_uploads, remaining_uploads))
    planned = []
    for indices in packed:
        group = [candidates[index] for index in indices]
        changed = [candidate.hypothesis.part for candidate in group]
        upload = PlannedUpload(
            [PlannedChange(candidate.hypothesis, gains[candidate.hypothesis.id]) for candidate in group],
            [*(name for name in controls if name not in changed), FRAMES],
        )
        planned.append(upload if dry_run else _build_upload(workspace, upload, group, base, device))

    notes += _describe_previous_rejections(history, planned)
    planned_indices = {index for indices in packed for index in indices}
    waiting = [
        PlannedChange(candidate.hypothesis, gains[candidate.hypothesis.id])
        for index, candidate in enumerate(candidates)
        if index not in planned_indices
    ]
    if waiting and not remaining_uploads:
        notes.append("No upload is left today (UTC). Plan again when there is one.")
    notes += [
        f"A local gain for {name} has flipped sign on the server. "
        f"`engine freeze {name}` excludes it from plans."
        for name in find_flipped_classes(transfer_history)
        if name in classes
    ]
    return PlanResult(base.name, planned, waiting, exclusions, notes)


def _select_base(context: BuildContext) -> tuple[Submission, list[str]]:
    """Return the best uploaded submission whose parts are all reusable, and its measured classes.

    Its frames were already uploaded, so no planned upload can probe the realism score.
    """
    history = context.resolver.history
    for submission in (upload.submission for upload in rank_uploads(history)):
        measured_classes = [
            name
            for name in history.get_classes_with_truth()
            if submission.parts[name].measured_as in history.measured
        ]
        try:
            for part in context.track.parts:
                reuse_part(context, part, submission, "copied", "plan")
        except GuardError as error:
            context.log.add_note(f"'{submission.name}' was skipped as the base. {error}")
        else:
            if len(measured_classes) >= min(2, len(history.get_classes_with_truth())):
                return submission, measured_classes
    raise GuardError(
        "A plan needs a measured submission for its controls. Upload a baseline, such as `engine build "
        "--recipe recommended`, and `engine record` its APs."
        + "".join(f"\n{note}" for note in context.log.notes)
    )


def pack_uploads(classes: Sequence[str], capacity: int, max_uploads: int) -> list[list[int]]:
    """Assign hypotheses to the minimum number of uploads, and return each upload's indices.

    `classes` gives the class of each hypothesis, by descending priority. An upload contains at most one
    hypothesis per class and `capacity` in total. Those of lowest priority are dropped if not all fit.
    """
    selected, class_counts = list[int](), Counter[str]()
    for index, name in enumerate(classes):
        if class_counts[name] < max_uploads and len(selected) < capacity * max_uploads:
            selected.append(index)
            class_counts[name] += 1
    uploads = []
    for remaining_uploads in range(max(-(-len(selected) // capacity), *class_counts.values(), 0), 0, -1):
        best_by_class = {classes[index]: index for index in reversed(selected)}
        # A class with a hypothesis for every remaining upload goes first; deferring it would add an upload.
        chosen = sorted(
            best_by_class.values(),
            key=lambda index: (class_counts[classes[index]] < remaining_uploads, index),
        )
        uploads.append(sorted(chosen[:capacity]))
        selected = [index for index in selected if index not in uploads[-1]]
        class_counts.subtract(classes[index] for index in uploads[-1])
    return uploads


def _build_upload(
    workspace: Workspace, upload: PlannedUpload, group: list[Candidate], base: Submission, device: str
) -> PlannedUpload:
    # An explicit base source allows a control whose scores must be rescaled into range.
    parts = dict.fromkeys(workspace.track.parts, PartRecipe("", base.name))
    parts |= {candidate.hypothesis.part: candidate.pipeline.recipe for candidate in group}
    heading = [f"{candidate.hypothesis.part}: hypothesis {candidate.hypothesis.id}" for candidate in group]
    recipe = write_numbered_recipe(
        workspace.root / "recipes", "plan", format_recipe(heading, parts, STAGES, base=base.name)
    )
    build_result = build(workspace, recipe, device=device)
    return msgspec.structs.replace(
        upload,
        name=build_result.name,
        recipe=str(recipe),
        zip=build_result.zip,
        forecast=build_result.forecast,
    )


def _describe_previous_rejections(history: History, planned: list[PlannedUpload]) -> list[str]:
    return [
        f"The server rejected the zip of '{upload.name}' before: {previous.rejection}"
        for upload in planned
        if upload.name in history.submissions
        for previous in history.get_uploads(history.submissions[upload.name])[-1:]
    ]
