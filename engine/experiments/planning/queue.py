"""`engine queue`: single-class changes that await an upload."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from engine.stages import STAGES
from engine.submission.build.class_part import check_stage_order
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.recipe_resolution import resolve_part_origin
from engine.submission.build.repeated_stages import require_no_repeats
from engine.utils.arguments import to_name_list
from engine.workspace.name_resolution import SourceResolver, format_pinned_name
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.errors import GuardError, InputError, format_truncated_list
from guards.track import FRAMES
from ledger import hypotheses
from ledger.findings import get_current_findings
from ledger.history import History
from ledger.hypotheses import Hypothesis, get_frozen_classes
from ledger.sources import get_source_by_name
from recipes.loader import load_recipe
from recipes.schema import PartRecipe


class QueueResult(msgspec.Struct, frozen=True):
    hypotheses: list[Hypothesis]
    notes: list[str]


class QueueRow(msgspec.Struct, frozen=True):
    hypothesis: Hypothesis
    state: Literal["waiting", "frozen", "measured"]
    ap: float | None  # measured by the server


@dataclass(frozen=True)
class HypothesisOptions:
    """The fields of a hypothesis that do not derive from its pipeline."""

    gain: float | None = None  # expected, in AP
    split: str | None = None
    note: str | None = None
    finding: int | None = None


def queue_recipe(
    workspace: Workspace,
    recipe: str | Path,
    *,
    classes: Sequence[str] = (),
    gain: float | None = None,
    split: str | None = None,
    note: str | None = None,
    finding: int | None = None,
) -> QueueResult:
    """Queue one hypothesis for each class that the recipe builds.

    `gain` is the expected AP gain of each. With `split`, the planner measures the gain on that split.
    """
    if gain is not None and not -1 <= gain <= 1:
        raise InputError(f"--gain cannot be {gain}. Give a gain in AP from -1 to 1, like 0.02.")
    track = workspace.track
    loaded_recipe = load_recipe(recipe, track, STAGES)
    requested = [*map(track.resolve_class, to_name_list(classes))]
    built_parts = [
        part_name
        for part_name, part_recipe in loaded_recipe.parts.items()
        if not part_recipe.best and not part_recipe.empty
    ]
    if missing := [class_name for class_name in requested if class_name not in built_parts]:
        raise InputError(
            f"{loaded_recipe.origin} does not build {format_truncated_list(missing)}. Name a class that it "
            "gives a source."
        )
    frames_notice = "The planner never changes the frames: the rules forbid probing realism through uploads."
    if built_parts == [FRAMES]:
        raise GuardError(f"{loaded_recipe.origin} changes only the frames. {frames_notice}")
    with workspace.database.read() as ledger:
        resolver, frozen = SourceResolver.from_ledger(workspace, ledger), get_frozen_classes(ledger)
    options, new_hypotheses = HypothesisOptions(gain, split, note, finding), []
    for class_name in requested or [
        scored_class
        for scored_class in resolver.history.get_classes_with_truth()
        if scored_class in built_parts
    ]:
        check_stage_order(part_recipe := loaded_recipe.parts[class_name])
        origin = resolve_part_origin(resolver, loaded_recipe, class_name)
        require_no_repeats(resolver, part_recipe, origin, class_name)
        new_hypotheses.append(create_hypothesis(resolver, class_name, Pipeline(origin, part_recipe), options))
    if not new_hypotheses:
        raise InputError(
            f"{loaded_recipe.origin} builds no class that has truth. Give one a `source` or `stages`."
        )
    with workspace.database.write() as ledger:
        if split is not None:
            get_source_by_name(ledger, split, "real", "synthetic")
        active_findings = [
            revision.number for revision in get_current_findings(ledger) if not revision.retracted
        ]
        if finding is not None and finding not in active_findings:
            raise InputError(f"Finding {finding} is unknown or retracted. See `engine findings list`.")
        added = [hypotheses.add_hypothesis(ledger, hypothesis) for hypothesis in new_hypotheses]
    notes = (
        [f"Its frames were not queued. {frames_notice}"] if FRAMES in built_parts and not requested else []
    )
    notes += [
        f"{hypothesis.part} is frozen, so it will not be planned."
        for hypothesis in added
        if hypothesis.part in frozen
    ]
    return QueueResult(added, notes)


def create_hypothesis(
    resolver: SourceResolver, class_name: str, pipeline: Pipeline, options: HypothesisOptions
) -> Hypothesis:
    if cause := pipeline.describe_name_conflict(resolver.config, class_name):
        raise InputError(f"{class_name} cannot be queued: {cause} Change that binding, or name that source.")
    recipe = pipeline.to_part_recipe(resolver, class_name)
    fitted_on, confirmed_on = (
        tuple(
            format_pinned_name(dataset.name, dataset.digest)
            for dataset in (resolver.resolve_dataset(dataset_name, recipe.location) for dataset_name in names)
        )
        for names in (recipe.fitted_on, recipe.confirmed_on)
    )
    return Hypothesis(
        part=class_name,
        source=recipe.source or "",
        stages=pipeline.with_steps(recipe.steps).stages,
        sources=resolve_role_sources(resolver, class_name, recipe),
        fitted_on=fitted_on,
        confirmed_on=confirmed_on,
        gain=options.gain,
        split=options.split,
        note=options.note,
        finding=options.finding,
    )


def resolve_role_sources(
    resolver: SourceResolver, class_name: str, recipe: PartRecipe
) -> dict[str, tuple[str, str | None]]:
    """Return the source name and digest bound to each role of a class's recipe.

    The digest is None for a source that has not been imported.
    """
    roles = [(recipe.source or "", class_name)]
    for step in recipe.steps:
        roles += [(role, class_name) for role in step.parameters.get("models", ())]
        for key, kind in STAGES[step.op].named_inputs.items():
            role, _, donor = step.parameters[key].rpartition("/")
            roles.append((role, donor) if kind is Boxes else (step.parameters[key], class_name))
    digests = {submission.name: submission.zip_sha256 for submission in resolver.history.submissions.values()}
    digests |= {source.name: source.digest for source in resolver.sources.values()}
    bound = {f"{role} for {part}": resolver.config.resolve_role(role, part) for role, part in roles if role}
    return {role: (source, digests.get(source)) for role, source in bound.items()}


def list_queue(workspace: Workspace) -> list[QueueRow]:
    """List the queue. A hypothesis is "measured" once it is built and the server has scored it."""
    with workspace.database.read() as ledger:
        history, frozen = History.from_ledger(ledger, workspace.track), get_frozen_classes(ledger)
        queued, components = (
            hypotheses.list_queued_hypotheses(ledger),
            hypotheses.get_hypothesis_components(ledger),
        )
    rows = []
    for hypothesis in queued:
        measured = history.measured.get(components.get(hypothesis.id, ""))
        if measured and (score := measured.get_score(history.track)):
            rows.append(QueueRow(hypothesis, "measured", score.value))
        else:
            rows.append(QueueRow(hypothesis, "frozen" if hypothesis.part in frozen else "waiting", None))
    return rows


def drop_hypothesis(workspace: Workspace, number: int, reason: str) -> None:
    with workspace.database.write() as ledger:
        hypotheses.drop_hypothesis(ledger, number, reason)
