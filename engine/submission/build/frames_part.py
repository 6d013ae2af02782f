"""Construction of a submission's frames part."""

import msgspec
import numpy as np

from engine.alignment.fit import load_final_clouds
from engine.structures.frames import Frames
from engine.submission.build.context import BuildContext
from engine.submission.build.frames_plan import FramesPlan
from engine.submission.build.parts import Part, add_error_context
from engine.utils.parallel import map_parallel
from engine.workspace.access_control import store_hashes
from engine.workspace.cache import Arrays
from engine.workspace.components import load_frames, store_component
from engine.workspace.lineage_check import load_trace
from guards.clouds import Cloud
from guards.errors import InputError
from guards.fingerprints import compute_fingerprint
from guards.track import FRAMES, Track
from ledger.components import Component
from ledger.submissions import PartOrigin


def build_frames(context: BuildContext, plan: FramesPlan, recipe_name: str, how: PartOrigin) -> Part:
    workspace, origin_name = context.workspace, plan.origin.name
    computed_clouds: list[Cloud] = []

    def compute_frames() -> Arrays:
        frames, trace = (
            plan.get_transformed_frames(),
            load_trace(workspace, (lineage.trace for lineage in plan.origin_lineages)),
        )
        with add_error_context(plan.recipe.location):
            computed_clouds.extend(finalize_clouds(frames, context.track, plan.source_frames))
        for hashes in map_parallel(
            lambda load: compute_fingerprint(load()),
            plan.source_frames.select_frames(frames.source_indices).loaders,
            None,
        ):
            trace.add_hashes(hashes)
        component = store_component(workspace, FRAMES, computed_clouds)
        trace_object = store_hashes(workspace, trace.hashes)
        return {"result": np.array(msgspec.json.encode((component, trace_object)))}

    def decode_result(entry: Arrays) -> tuple[Component, str]:
        return msgspec.json.decode(entry["result"].item(), type=tuple[Component, str])

    def is_stored(entry: Arrays) -> bool:
        component, trace_object = decode_result(entry)
        return workspace.store.claim_object(component.object) and workspace.store.claim_object(trace_object)

    # Frames are large, so the cache stores only the object names of the final result.
    key = [plan.key, plan.input_digests, plan.fit.source_indices, context.gate.version]
    component, trace = decode_result(context.cache.get_arrays(key, compute_frames, is_stored))
    clouds = computed_clouds or load_frames(workspace, component)
    context.lineage.require_synthetic_frames(component, clouds, [trace], origin_name)
    part = Part.from_build(
        component,
        clouds,
        how,
        origin_name,
        recipe_name,
        stages=plan.stages,
        inputs=plan.input_digests,
        trace=trace,
    )
    context.lineage.require_new_component(component, part.lineage)
    return part


def finalize_clouds(frames: Frames, track: Track, source: Frames) -> list[Cloud]:
    """Return the final (N, 3) clouds. Raise InputError if their count or sizes are invalid for `track`.

    The server accepts empty frames, so an empty cloud is an error only if it has points in `source`, the
    frames before the stages.
    """
    if len(frames) != track.frame_count:
        fix = 'Add the stage { op = "pick" }' if len(frames) > track.frame_count else "Import more"
        raise InputError(
            f"there are {len(frames)} frames, and the server requires {track.frame_count}. {fix}."
        )
    clouds = load_final_clouds(frames)
    for source_index, cloud in zip(frames.source_indices, clouds, strict=True):
        if not len(cloud) and len(source.loaders[source_index]()):
            raise InputError(
                f"the stages leave no point of the source's frame number {source_index + 1}. "
                "Check that it has returns in the track's range, or split the source without it."
            )
    if (max_point_count := max(map(len, clouds))) > track.max_frame_points:
        raise InputError(
            f"a frame has {max_point_count:,} points, and the size cap allows {track.max_frame_points:,}. "
            'Add the stage { op = "cap" } or { op = "thin" }.'
        )
    return clouds
