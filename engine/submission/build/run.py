"""`engine build`: builds a recipe into a zip, and forecasts its scores."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from engine.geometry.device import choose_device
from engine.stages import STAGES
from engine.submission.build.context import BuildContext
from engine.submission.build.finalize import finalize_submission
from engine.submission.build.packaging import check_build_path
from engine.submission.build.parts import Part
from engine.submission.build.plan import plan_parts
from engine.submission.results.best_parts import find_best_parts
from engine.submission.results.forecast import Forecast, compute_forecast
from engine.submission.results.representation import Representation
from engine.submission.results.status import rank_uploads
from engine.utils.parallel import run_in_background
from engine.workspace.access_control import open_gate
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.errors import GuardError, format_truncated_list
from guards.score_formula import COMBINED
from guards.track import FRAMES, Track
from ledger.history import History
from ledger.names import check_name
from ledger.submissions import Submission
from recipes.loader import load_recipe
from recipes.schema import Recipe


class BuiltPart(msgspec.Struct, frozen=True):
    component: str
    how: str
    source: str
    size: int  # box count, or point count for the frames
    derived: dict[str, int]  # count of copied boxes, by donor class


class BuildResult(msgspec.Struct, frozen=True):
    name: str
    zip: str
    sha256: str
    base: str | None
    changed: list[str]  # relative to the base; the other parts are controls
    parts: dict[str, BuiltPart]
    forecast: Forecast
    representation: Representation
    stages_computed: int
    stages_reused: int
    notes: list[str]


def build(
    workspace: Workspace,
    recipe: str | Path,
    *,
    out: str | Path | None = None,
    name: str | None = None,
    exact: bool = False,
    device: str = "auto",
) -> BuildResult:
    """Build a submission zip from `recipe`. With `exact`, raise GuardError if any part is unmeasured."""
    out = None if out is None else Path(out)
    track = workspace.track
    loaded_recipe = load_recipe(recipe, track, STAGES)
    if name is not None:
        check_name(name)
    if out is not None:
        check_build_path(out)

    with open_gate(workspace) as gate:
        context = BuildContext.from_workspace(workspace, gate, choose_device(device))
        base, builders = plan_parts(context, loaded_recipe, exact=exact)
        with run_in_background(builders[FRAMES]) as wait_for_frames:
            parts = {part: builders[part]() for part in track.classes} | {FRAMES: wait_for_frames()}

    history = context.resolver.history
    forecast = compute_forecast(
        history, {part: built_part.component for part, built_part in parts.items()}, base
    )
    _require_frozen_unchanged(context.frozen_classes, history, forecast)
    if exact and not forecast.exact:
        raise GuardError(
            f"The server has not measured this build's {format_truncated_list(forecast.unmeasured, 10)}, so "
            "the forecast is not exact. Upload and record it first, or leave out --exact."
        )

    finalized = finalize_submission(workspace, loaded_recipe, parts, base, out=out, name=name)

    changed = [part for part in parts if base and _is_part_changed(base, part, parts[part])]
    return BuildResult(
        finalized.submission.name,
        str(finalized.path),
        finalized.submission.zip_sha256,
        base.name if base else None,
        changed,
        {part: _summarise_part(built_part, track) for part, built_part in parts.items()},
        forecast,
        finalized.representation,
        context.cache.computed_count,
        context.cache.reused_count,
        context.log.notes
        + finalized.notes
        + _get_experiment_notes(loaded_recipe, base, changed, context, forecast),
    )


def _require_frozen_unchanged(
    frozen_classes: Mapping[str, str], history: History, forecast: Forecast
) -> None:
    for name in forecast.unmeasured:
        if name in frozen_classes and history.rank_components(name):
            raise GuardError(
                f"{name} is frozen ({frozen_classes[name]}), and this recipe would change it. Give "
                f"[classes.{name}] `best = true`, or run `engine unfreeze {name}`."
            )


def _is_part_changed(base: Submission, part: str, built_part: Part) -> bool:
    return part not in base.parts or base.parts[part].measured_as != built_part.component.measured_as


def _summarise_part(part: Part, track: Track) -> BuiltPart:
    derived = part.content.count_derived(track.classes) if isinstance(part.content, Boxes) else {}
    return BuiltPart(part.component.id, part.how, part.source, part.component.size, derived)


def _get_experiment_notes(
    recipe: Recipe, base: Submission | None, changed: list[str], context: BuildContext, forecast: Forecast
) -> list[str]:
    notes, history = [], context.resolver.history
    if base and (unchanged := [part for part in recipe.parts if part not in changed]):
        notes.append(
            f"{format_truncated_list(unchanged, 10)} is unchanged from '{base.name}', and will act as a "
            "control."
        )
    if base and set(changed) >= {*history.get_classes_with_truth(), FRAMES}:
        notes.append("Every part differs from the base, so this upload has no control.")
    if forecast.exact and all(table.best for table in recipe.parts.values()) and not base:
        for best in rank_uploads(history)[:1]:
            is_higher = (score := best.scores.get(COMBINED)) and score.low > forecast.range[COMBINED][1]
            if score and is_higher and not find_best_parts(context.lineage, history, recipe.parts).notes:
                notes.append(
                    f"'{best.submission.name}' scored {score.value}, more than this. If only some of its "
                    "scores were recorded, record the rest, so that its parts count as measured."
                )
    return notes
