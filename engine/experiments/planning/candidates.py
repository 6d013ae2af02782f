"""Construction of each queued hypothesis's component, and exclusion of redundant candidates."""

from dataclasses import dataclass

from engine.experiments.planning.queue import resolve_role_sources
from engine.stages import STAGES
from engine.submission.build.class_part import build_class, check_stage_order
from engine.submission.build.context import BuildContext
from engine.submission.build.measured_part import reuse_part
from engine.submission.build.parts import Part
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.repeated_stages import require_no_repeats
from engine.workspace.name_resolution import SourceResolver
from guards.errors import InputError, Refusal
from ledger import hypotheses
from ledger.analyses import get_superseded_analysis_ids
from ledger.components import add_components
from ledger.hypotheses import Hypothesis
from ledger.submissions import Submission
from recipes.loader import load_step
from recipes.schema import PartRecipe, RecipeError

_RECIPE_NAME = "queue"


@dataclass(frozen=True)
class Candidate:
    hypothesis: Hypothesis
    pipeline: Pipeline
    part: Part


def build_candidates(context: BuildContext) -> tuple[list[Candidate], dict[int, str]]:
    """Return the candidates to upload, and the exclusion reasons by hypothesis id."""
    history = context.resolver.history
    with context.workspace.database.read() as ledger:
        queued, component_ids = (
            hypotheses.list_queued_hypotheses(ledger),
            hypotheses.get_hypothesis_components(ledger),
        )
        retracted = hypotheses.find_retracted_dependencies(ledger)
        superseded_ids = get_superseded_analysis_ids(ledger)
    built, exclusions = [], {}
    for hypothesis in (
        hypothesis for hypothesis in queued if component_ids.get(hypothesis.id) not in history.measured
    ):
        if hypothesis.part in context.frozen_classes:
            exclusions[hypothesis.id] = f"{hypothesis.part} is frozen"
        elif hypothesis.part not in history.get_classes_with_truth():
            exclusions[hypothesis.id] = f"{hypothesis.part} has no truth, so the server gives it no AP"
        elif hypothesis.analysis_id in superseded_ids:
            exclusions[hypothesis.id] = (
                f"it comes from analysis {hypothesis.analysis_id}, which is superseded"
            )
        elif hypothesis.id in retracted:
            exclusions[hypothesis.id] = (
                f"it depends on finding {retracted[hypothesis.id]}, which is retracted"
            )
        else:
            try:
                built.append(_build_candidate(context, hypothesis))
            except Refusal as error:
                exclusions[hypothesis.id] = f"it cannot be built. {error}"
    with context.workspace.database.write() as ledger:
        parts = [candidate.part for candidate in built]
        add_components(
            ledger, (part.component for part in parts), filter(None, (part.lineage for part in parts))
        )
        hypotheses.add_hypothesis_components(
            ledger, {candidate.hypothesis.id: candidate.part.component.id for candidate in built}
        )

    accepted = (upload.submission for upload in history.uploads if upload.rejection is None)
    uploaded = {
        part.measured_as: submission.name for submission in accepted for part in submission.parts.values()
    }
    unique_candidates: dict[str, Candidate] = {}
    for candidate in built:
        component = candidate.part.component
        if measured := history.measured.get(component.measured_as):
            exclusions[candidate.hypothesis.id] = f"its boxes were measured in '{measured.submission.name}'"
        elif submission_name := uploaded.get(component.measured_as):
            exclusions[candidate.hypothesis.id] = (
                f"its boxes were uploaded in '{submission_name}', but have no valid AP. Record that upload's "
                f"{component.part}; if a control's AP changed, supersede the mistaken record"
            )
        elif not component.size:
            exclusions[candidate.hypothesis.id] = "it produces no boxes, so its AP is 0"
        elif cause := _find_repeated_stage_error(context.resolver, candidate):
            exclusions[candidate.hypothesis.id] = f"it cannot be built. {cause}"
        elif (first := unique_candidates.setdefault(component.measured_as, candidate)) is not candidate:
            exclusions[candidate.hypothesis.id] = (
                f"it has the same boxes and ranking as hypothesis {first.hypothesis.id}"
            )
    return [*unique_candidates.values()], exclusions


def _find_repeated_stage_error(resolver: SourceResolver, candidate: Candidate) -> RecipeError | None:
    """Return the error for a repeated stage, if any.

    Call after all candidates are built: one candidate's lineage can show how another's source was built.
    """
    pipeline = candidate.pipeline
    assert pipeline.origin is not None
    try:
        require_no_repeats(resolver, pipeline.recipe, pipeline.origin, candidate.hypothesis.part)
    except RecipeError as error:
        return error
    return None


def _build_candidate(context: BuildContext, hypothesis: Hypothesis) -> Candidate:
    location, class_name = f"hypothesis {hypothesis.id}", hypothesis.part
    steps = tuple(load_step(stage, location, context.track, STAGES) for stage in hypothesis.stages)
    recipe = PartRecipe(
        location,
        hypothesis.source,
        steps,
        fitted_on=hypothesis.fitted_on,
        confirmed_on=hypothesis.confirmed_on,
    )
    check_stage_order(recipe)
    for role, (source, digest) in resolve_role_sources(context.resolver, class_name, recipe).items():
        queued_source, queued_digest = hypothesis.sources[role]
        if source != queued_source or queued_digest not in (None, digest):
            raise InputError(f"Its '{queued_source}' has since been superseded or rebound. Queue it again.")
    origin = context.resolver.resolve_model(hypothesis.source, class_name)
    # The gain on this split decides whether the candidate is uploaded, so it must pass the gate.
    if split := context.resolver.sources.get(hypothesis.split or ""):
        context.lineage.require_source(split, "It", "is evaluated on")
    if isinstance(origin, Submission) and not steps:
        part = reuse_part(context, class_name, origin, "copied", _RECIPE_NAME)
    else:
        part = build_class(context, class_name, recipe, origin, _RECIPE_NAME, "built")
    return Candidate(hypothesis, Pipeline(origin, recipe), part)
