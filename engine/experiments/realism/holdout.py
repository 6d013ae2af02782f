"""Partition of the real frames into a fitting set and an evaluation set."""

from typing import NamedTuple

from engine.experiments.analysis.frame_overlap import find_shared_frames
from engine.structures.frames import Frames
from engine.submission.build.context import BuildContext
from engine.submission.build.frames_plan import FramesPlan
from engine.workspace.frames import open_source_frames
from guards.errors import InputError, format_count, format_truncated_list
from guards.track import FRAMES
from ledger.sources import Source, find_sources_by_digests, get_source_files, select_real_inputs

_HOLDOUT_DIVISOR = 3


class Holdout(NamedTuple):
    reference: Source
    evaluation_source: Source  # equal to `reference` when its last third is held out
    fitting_frames: Frames
    evaluation_frames: Frames


def create_holdout(
    context: BuildContext, plan: FramesPlan, reference: str | None, held_out: str | None
) -> Holdout:
    workspace, gate = context.workspace, context.gate
    source = context.resolver.resolve_real_source(reference or next(iter(plan.references), "real"), FRAMES)
    if reference is None and len({real_source.digest for real_source in plan.references.values()}) > 1:
        context.log.add_note(f"The stages name several references. Here all were fitted on '{source.name}'.")
    evaluation_source = source if held_out is None else context.resolver.resolve_real_source(held_out, FRAMES)
    fitting_frames, evaluation_frames = (
        open_source_frames(workspace, gate, source, "alignment"),
        open_source_frames(workspace, gate, evaluation_source, "scoring"),
    )
    digests = {
        digest for fit in plan.inherited_alignments for digest in select_real_inputs(fit.inputs).values()
    }
    digests |= {
        digest
        for lineage in plan.origin_lineages
        if lineage.stages
        for digest in select_real_inputs(lineage.inputs).values()
    }
    with workspace.database.read() as ledger:
        frame_ids = [file.key for file in get_source_files(ledger, evaluation_source)]
        earlier_references = find_sources_by_digests(ledger, sorted(digests))

    if held_out is None:
        if len(frame_ids) < 2:
            raise InputError(f"'{source.name}' has one frame, so none can be held out. Give --held-out.")
        first_held_out = len(frame_ids) - max(len(frame_ids) // _HOLDOUT_DIVISOR, 1)
        fitting_frames, evaluation_frames = (
            fitting_frames.select_frames(range(first_held_out)),
            evaluation_frames.select_frames(range(first_held_out, len(frame_ids))),
        )
        frame_ids = frame_ids[first_held_out:]
    else:
        same_frames, near_frames = find_shared_frames(workspace, gate, evaluation_source, source)
        if same_frames:
            raise InputError(
                f"'{evaluation_source.name}' shares frames with the reference, '{source.name}': "
                f"{format_truncated_list(same_frames)}. Give --held-out other frames, or omit it to hold out "
                "the reference's last third."
            )
        if near_frames:
            context.log.add_note(
                f"By their ids, {format_count(len(near_frames), 'held-out frame')} lie within a second of a "
                "fitted one. Near-duplicates inflate the scores of both the floor and the fit."
            )
    for real_source in earlier_references:
        if leaked_frames := [
            frame
            for frame in find_shared_frames(workspace, gate, evaluation_source, real_source).same
            if frame in frame_ids
        ]:
            raise InputError(
                f"The frames of '{plan.origin.name}' were fitted on '{real_source.name}', so "
                f"{format_truncated_list(leaked_frames)} cannot evaluate them. Give --held-out other real "
                "frames, or a recipe that starts from the twin."
            )
    if any(lineage.recipe is None for lineage in plan.origin_lineages) and not earlier_references:
        context.log.add_note(
            f"'{plan.origin.name}' was imported. If it was fitted on the held-out frames, "
            "its score is inflated."
        )
    return Holdout(source, evaluation_source, fitting_frames, evaluation_frames)
