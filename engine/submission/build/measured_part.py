"""Reuse of a part from a stored submission: the base, a named one, or the best measured."""

from engine.geometry.canonical import normalise_scores
from engine.submission.build.context import BuildContext
from engine.submission.build.parts import Part
from engine.submission.build.stage_inputs import get_origin_digests
from engine.submission.results.best_parts import find_reusable, require_reusable
from engine.submission.results.status import rank_uploads
from engine.workspace.components import find_part_problems, load_content, store_component
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.errors import GuardError
from guards.problems import format_problems
from guards.track import FRAMES
from ledger.submissions import PartOrigin, Submission


def reuse_part(
    context: BuildContext, part: str, submission: Submission, how: PartOrigin, recipe_name: str
) -> Part:
    """Return `part` of `submission`. Raise GuardError if it is invalid in a zip, or breaks a rule."""
    require_reusable(context.lineage, submission, part)
    for note in context.lineage.describe_superseded(submission, part):
        context.log.add_note(note)
    component = submission.parts[part]
    content = load_content(context.workspace, component)
    # Scores outside [0, 1] are the one problem that `require_reusable` accepts.
    is_imported = submission.recipe is None
    if (
        is_imported
        and isinstance(content, Boxes)
        and (problems := find_part_problems(part, content, context.track))
    ):
        if how != "carried":
            return _rescale_part(context, part, content, submission, how, recipe_name)
        raise GuardError(
            f"{part} of '{submission.name}' cannot go into a valid zip as it is:{format_problems(problems)}\n"
            f'Add [classes.{part}] with source = "{submission.name}": that rescales it and keeps its AP.'
        )
    return Part(component, content, how, submission.name)


def find_best_part(context: BuildContext, part: str, recipe_name: str) -> Part | None:
    """Return the best measured part that is reusable, or None.

    A class without ground truth comes from the best upload, or is empty if no upload's is reusable.
    """
    history = context.resolver.history
    is_scored = part == FRAMES or part in history.get_classes_with_truth()
    ranked = (
        (measured for _, measured in history.rank_components(part)) if is_scored else rank_uploads(history)
    )
    candidates = [candidate.submission for candidate in ranked]
    index, notes = find_reusable(context.lineage, candidates, part)
    for note in notes:
        context.log.add_note(note)
    if index is not None:
        return reuse_part(context, part, candidates[index], "best", recipe_name)
    return (
        None
        if is_scored or not history.valid_uploads
        else create_empty_part(context.workspace, part, recipe_name, "fallback")
    )


def find_best_submission(context: BuildContext, part: str) -> Submission | None:
    """Return the submission that `final` would take `part` from."""
    best = find_best_part(context, part, "final")
    return context.resolver.history.submissions.get(best.source) if best else None


def create_empty_part(workspace: Workspace, part: str, recipe_name: str, how: PartOrigin) -> Part:
    component = store_component(workspace, part, Boxes.create_empty())
    return Part.from_build(component, Boxes.create_empty(), how, "(empty)", recipe_name)


def _rescale_part(
    context: BuildContext,
    part: str,
    content: Boxes,
    submission: Submission,
    how: PartOrigin,
    recipe_name: str,
) -> Part:
    """Return a copy with scores in [0, 1]. The server has accepted others, but that is not guaranteed."""
    boxes = normalise_scores(content)
    component = store_component(context.workspace, part, boxes)
    context.log.add_note(
        f"{part} of '{submission.name}' has scores outside [0, 1]. They were rescaled, preserving rank."
    )
    stages, input_digests = (
        [{"op": "rescale", "automatic": True, "ties": "kept"}],
        get_origin_digests(context.lineage, context.frames, submission, part),
    )
    return Part.from_build(
        component, boxes, how, submission.name, recipe_name, stages=stages, inputs=input_digests
    )
