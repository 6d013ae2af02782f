"""A recipe's frames origin and stages. The stages are fitted once, then loaded from the object store."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import msgspec

from engine.alignment.fit import AlignmentFit
from engine.alignment.reference_statistics import Reference
from engine.alignment.voxels import VoxelGrid
from engine.stages import STAGES
from engine.structures.frames import MAX_CACHED_FRAMES, Frames
from engine.submission.build.context import BuildContext
from engine.submission.build.parts import StageCall, add_error_context
from engine.submission.build.stage_inputs import get_origin_digests
from engine.utils.code_version import get_code_version
from engine.workspace.components import load_frames
from engine.workspace.frames import open_source_frames
from engine.workspace.name_resolution import Origin
from guards.digests import compute_digest
from guards.track import FRAMES
from ledger.alignments import (
    Alignment,
    add_alignment,
    find_alignments,
    get_alignment_digests,
    get_lineage_alignments,
    load_input_alignments,
    select_traceable_lineages,
    to_alignment_inputs,
)
from ledger.components import Lineage
from ledger.sources import (
    Source,
    get_input_digests,
    merge_inputs,
    select_real_inputs,
    select_synthetic_inputs,
)
from ledger.submissions import Submission
from recipes.schema import PartRecipe, Step


def run_frames_stages(
    context: BuildContext, steps: Iterable[Step], frames: Frames, get_reference: Callable[[str], Reference]
) -> Frames:
    for step in steps:
        stage = STAGES[step.op]
        arguments = StageCall.from_step(stage, step, context).arguments
        with add_error_context(f"{step.location} ({step.op})"):
            frames = stage.run(
                frames, **arguments | {key: get_reference(arguments[key]) for key in stage.named_inputs}
            )
    return frames


class FramesPlan:
    """A lazily evaluated frames pipeline. Construction is fast, so recipe errors are raised early."""

    def __init__(self, context: BuildContext, recipe: PartRecipe, origin: Origin) -> None:
        self._context, self.recipe, self.origin = context, recipe, origin
        self.stages = [step.to_dict() for step in recipe.steps]
        self.references: dict[str, Source] = {}  # by the role name in the stage's parameters
        for step in recipe.steps:
            for key in STAGES[step.op].named_inputs:
                with add_error_context(f"{step.location}.{key}"):
                    self.references[step.parameters[key]] = context.resolver.resolve_real_source(
                        step.parameters[key], FRAMES
                    )
        self._fitted_frames: Frames | None = None

    @cached_property
    def origin_lineages(self) -> list[Lineage]:
        """The allowed lineages of a submission's frames. Empty for a source."""
        if isinstance(self.origin, Source):
            return []
        return [*self._context.lineage.get_allowed_lineages(self.origin, FRAMES)]

    @cached_property
    def inherited_digests(self) -> dict[str, str]:
        """The lineage inputs of the frames before any stage."""
        input_digests = get_origin_digests(self._context.lineage, self._context.frames, self.origin, FRAMES)
        # Keys include the digest, since a superseded source's name can be reused.
        for lineage in self.origin_lineages:
            input_digests |= {
                f"{name}@{source_digest[:8]}": source_digest
                for name, source_digest in select_real_inputs(lineage.inputs).items()
            }
        for traceable_lineage in select_traceable_lineages(self.origin_lineages)[:1]:
            input_digests |= select_synthetic_inputs(traceable_lineage.inputs)
            input_digests |= to_alignment_inputs(get_lineage_alignments(traceable_lineage))
        return input_digests

    @cached_property
    def input_digests(self) -> dict[str, str]:
        """The lineage inputs of the frames after the stages. Accessing it runs or loads the fit."""
        fit_digests = [self.fit.digest] if self.fit.digest else []
        return self._fit_input_digests | to_alignment_inputs(
            get_alignment_digests(self.inherited_digests) + fit_digests
        )

    @cached_property
    def inherited_alignments(self) -> list[Alignment]:
        """The alignments that were applied to the origin's frames before any stage."""
        inherited = self.inherited_digests  # before the transaction, since the lineage check can write
        with self._context.workspace.database.read() as ledger:
            return load_input_alignments(ledger, inherited)

    @cached_property
    def source_frames(self) -> Frames:
        # Accessing `inherited_alignments` runs the lineage check on the origin before it is loaded.
        is_filled = any(alignment.fills for alignment in self.inherited_alignments)
        return replace(self._load_origin_frames(), is_filled=is_filled)

    def _load_origin_frames(self) -> Frames:
        context, origin = self._context, self.origin
        if isinstance(origin, Submission):
            return Frames.from_clouds(load_frames(context.workspace, origin.parts[FRAMES]))
        loaders = open_source_frames(context.workspace, context.gate, origin, "alignment").loaders
        load = lru_cache(MAX_CACHED_FRAMES)(lambda index: loaders[index]())
        return Frames.from_loaders([partial(load, index) for index in range(len(loaders))])

    @cached_property
    def key(self) -> str:
        """The fit's key. It omits the code version, so frames still match aligned data after an upgrade."""
        origin, track = self.origin, self._context.track
        origin_digest = origin.digest if isinstance(origin, Source) else origin.parts[FRAMES].id
        references = {name: source.digest for name, source in self.references.items()}
        track_limits = [track.point_range, track.frame_count, track.max_frame_points]
        return compute_digest(msgspec.json.encode([origin_digest, self.stages, references, track_limits]))

    @cached_property
    def fit(self) -> AlignmentFit:
        workspace, input_digests = self._context.workspace, self._fit_input_digests
        with workspace.database.read() as ledger:
            stored = find_alignments(ledger, "key", self.key)
        for candidate in stored:
            if not workspace.store.find_fault(candidate.object):
                return AlignmentFit.decode(workspace.store.read_object(candidate.object))

        voxels, gate = VoxelGrid(workspace.track.point_range), self._context.gate
        references = {
            name: Reference(open_source_frames(workspace, gate, source, "alignment"), voxels)
            for name, source in self.references.items()
        }
        self._fitted_frames = run_frames_stages(
            self._context, self.recipe.steps, self.source_frames, references.__getitem__
        )
        fit = AlignmentFit.from_frames(self._fitted_frames)
        if references:
            alignment = Alignment(
                key=self.key,
                object=workspace.store.put_object(fit.encode(), ".msgpack"),
                digest=fit.digest,
                source=self.origin.name,
                stages=msgspec.json.decode(msgspec.json.encode(self.stages)),
                inputs=input_digests,
                fills=any(transform.is_fill for transform in fit.transforms),
                summary=[*map(str, fit.distribution_transforms)],
                code_version=get_code_version(),
            )
            with workspace.database.write() as ledger:
                add_alignment(ledger, alignment)
        return fit

    def get_transformed_frames(self) -> Frames:
        fit = self.fit
        return fit.apply_to(self.source_frames) if self._fitted_frames is None else self._fitted_frames

    @cached_property
    def _fit_input_digests(self) -> dict[str, str]:
        """The inherited inputs and those of the references, which must pass the lineage check."""
        input_digests = self.inherited_digests
        for source in self.references.values():
            self._context.lineage.require_source(source, self.recipe.location, "is fitted on")
            input_digests = merge_inputs(input_digests, get_input_digests(source))
        return input_digests
