"""The guard against applying a stage to its own output by accident, such as a second `resize`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from engine.datasets.imports.detections import PLAIN_VIEW
from engine.stages import STAGES
from engine.submission.build.class_part import resolve_donor, resolve_models
from engine.workspace.components import load_boxes
from engine.workspace.name_resolution import Origin, SourceResolver
from guards.boxes import Boxes
from guards.errors import InputError
from guards.identity import compute_class_identity
from guards.track import FRAMES
from ledger.alignments import load_input_alignments
from ledger.components import get_lineages
from ledger.sources import COMPONENT_PREFIX, Source, find_sources_by_digests, get_source_files
from recipes.schema import PartRecipe, RecipeError, Step

_StageKey = tuple[str, str]  # the stage name and its donors


def require_no_repeats(resolver: SourceResolver, recipe: PartRecipe, origin: Origin, part: str) -> None:
    for step, location in _find_repeats(resolver, recipe, origin, part):
        if location and not step.again:
            raise RecipeError(
                f"{step.location}: '{step.op}' was already applied to {location}, so its effect could "
                "compound. Start from the source with one such stage or, if intended, add `again = true` "
                "to this one."
            )


def mark_repeats_allowed(
    resolver: SourceResolver, recipe: PartRecipe, origin: Origin, part: str
) -> PartRecipe:
    """Return `recipe` with `again` set on repeated stages, for a pipeline already measured or accepted."""
    steps = _find_repeats(resolver, recipe, origin, part)
    return replace(
        recipe, steps=tuple(replace(step, again=True) if location else step for step, location in steps)
    )


def _find_repeats(
    resolver: SourceResolver, recipe: PartRecipe, origin: Origin, part: str
) -> Iterator[tuple[Step, str | None]]:
    """Yield each step with a description of where it was already applied, or None if it was not."""
    if not any(_get_stage_key(step.to_dict()) for step in recipe.steps):
        yield from ((step, None) for step in recipe.steps)
        return
    origins = [origin]
    with suppress(InputError):  # a model or donor may be imported after queueing; a build requires it
        origins = origins if part == FRAMES else resolve_models(resolver, part, recipe, origin)
    applied = {
        key: location
        for model in origins
        for key, location in _find_origin_stages(resolver, model, part).items()
    }
    for step in recipe.steps:
        step_key = _get_stage_key(step.to_dict())
        yield step, applied.get(step_key) if step_key else None
        applied[step_key] = f"{part}, earlier in this recipe"
        if STAGES[step.op].copies_boxes:
            with suppress(InputError):
                donor = resolve_donor(resolver, step.parameters["donor"], origin)
                applied = _find_origin_stages(resolver, *donor) | applied


def _get_stage_key(stage: dict[str, Any]) -> _StageKey | None:
    """Return the key that identifies repeats of `stage`, or None if its effect does not compound."""
    if (definition := STAGES.get(stage["op"])) is None or not definition.compounds:
        return None
    return stage["op"], " ".join(
        stage[key].lower() for key, kind in definition.named_inputs.items() if kind is Boxes
    )


def _find_origin_stages(resolver: SourceResolver, origin: Origin, part: str) -> dict[_StageKey | None, str]:
    """Return the keys of the stages already applied to `part`, with location text for messages."""
    if isinstance(origin, Source) and part == FRAMES:
        keys = _find_alignment_stages(resolver, origin.inputs)
    else:
        keys = (
            _find_component_stages(resolver, component, part, ())
            if (component := _find_component_id(resolver, origin, part))
            else set()
        )
    return dict.fromkeys(keys, f"{part}, while building '{origin.name}'")


def _find_alignment_stages(resolver: SourceResolver, input_digests: dict[str, str]) -> set[_StageKey | None]:
    with resolver.workspace.database.read() as ledger:
        return {
            _get_stage_key(stage)
            for alignment in load_input_alignments(ledger, input_digests)
            for stage in alignment.stages
        }


def _find_component_id(resolver: SourceResolver, origin: Origin, part: str) -> str | None:
    """Return the part's component id, if any. Detections have one if they equal a submission's class."""
    if not isinstance(origin, Source):
        return submitted.id if (submitted := origin.parts.get(part)) and submitted.size else None
    components = [
        submission.parts[part]
        for submission in resolver.history.submissions.values()
        if part in submission.parts
    ]
    if origin.kind != "detections" or not components:
        return None
    with resolver.workspace.database.read() as ledger:
        file = next(
            candidate
            for candidate in get_source_files(ledger, origin)
            if candidate.key == f"{PLAIN_VIEW}/{part}"
        )
    if not (same_size_ids := {component.id for component in components if component.size == file.size > 0}):
        return None
    component_id = compute_class_identity(
        part, resolver.track.test_ids, load_boxes(resolver.workspace, file.object)
    ).id
    return component_id if component_id in same_size_ids else None


def _find_component_stages(
    resolver: SourceResolver, component: str, part: str, descendants: tuple[str, ...]
) -> set[_StageKey | None]:
    """Return the keys of the stages that every lineage of `component` applied.

    A stage that one lineage omits had no effect. `descendants` prevents cycles in the recursion.
    """
    key_sets = []
    with resolver.workspace.database.read() as ledger:
        for lineage in (candidate for candidate in get_lineages(ledger, component) if candidate.recipe):
            parent = lineage.inputs.get(f"{COMPONENT_PREFIX}{lineage.source}/{part}")
            if imported := find_sources_by_digests(
                ledger, [lineage.inputs.get(f"detections:{lineage.source}", "")]
            ):
                parent = parent or _find_component_id(resolver, imported[0], part)
            if parent not in (*descendants, component):
                inherited = (
                    _find_component_stages(resolver, parent, part, (*descendants, component))
                    if parent
                    else set()
                )
                inherited |= _find_alignment_stages(resolver, lineage.inputs) if part == FRAMES else set()
                key_sets.append({*map(_get_stage_key, lineage.stages)} | inherited)
    return set.intersection(*key_sets) if key_sets else set()
