"""Loaders for what box stages read: an origin's boxes, its lineage digests and background maps."""

import logging
from operator import call

from engine.detector.batch_inference import DetectorBackend, InferenceResult, run_inference
from engine.detector.openpcdet.backends import open_detector
from engine.geometry.occupancy import Occupancy
from engine.geometry.subsampling import sample_evenly
from engine.geometry.views import View
from engine.submission.build.box_provider import get_source_objects, is_identity_view
from engine.submission.build.context import BuildContext
from engine.submission.build.frame_provider import FrameProvider
from engine.utils.parallel import map_parallel, with_progress
from engine.workspace.cache import Arrays
from engine.workspace.frames import open_source_frames
from engine.workspace.lineage_check import LineageCheck
from engine.workspace.name_resolution import Origin
from guards.boxes import Boxes
from guards.errors import InputError
from guards.track import FRAMES
from ledger.inheritance import get_inherited_inputs
from ledger.source_details import DetectorDetails
from ledger.sources import COMPONENT_PREFIX, Source, get_input_digests
from ledger.submissions import Submission

MIN_MAP_FRAMES, _MAX_MAP_FRAMES = 10, 200
_log = logging.getLogger(__name__)


def get_origin_digests(
    lineage: LineageCheck, frames: FrameProvider, origin: Origin, part: str
) -> dict[str, str]:
    """Return the lineage inputs for reading one part of `origin`. Raise if that part is refused."""
    if isinstance(origin, Submission):
        lineage.require_part(origin, part)
        ancestors = [] if part == FRAMES else lineage.get_allowed_lineages(origin, part)
        return {f"{COMPONENT_PREFIX}{origin.name}/{part}": origin.parts[part].id} | get_inherited_inputs(
            ancestors
        )
    lineage.require_source(origin)
    return get_input_digests(origin) | (frames.get_input_digests() if origin.kind == "detector" else {})


def load_origin_boxes(
    context: BuildContext, origin: Origin, class_name: str, view: View | None = None
) -> Boxes:
    """Return one class of `origin` in one view, in the clouds' coordinates. A detector is run if needed."""
    if isinstance(origin, Submission):
        if not is_identity_view(view):
            raise InputError(f"'{origin.name}' is a submission, which has no views. Fuse a source.")
        boxes = context.boxes.load_submitted_boxes(origin, class_name)
    elif origin.kind == "detector":
        boxes = _get_detections(context, origin, view or "id").get_class_boxes(class_name)
    else:
        boxes = context.boxes.load_imported_boxes(origin, class_name, view)
    if not len(boxes):
        context.log.add_note(f"'{origin.name}' has no {class_name} boxes.")
    return boxes


def load_background_map(context: BuildContext, source: Source) -> Occupancy:
    """Return the static occupancy of a real source."""
    context.lineage.require_source(source, "The background map")

    def compute_occupancy() -> Arrays:
        loaders = open_source_frames(context.workspace, context.gate, source, "statistics").loaders
        if len(loaders) < MIN_MAP_FRAMES:
            raise InputError(
                f"'{source.name}' has {len(loaders)} frames, too few to separate static structures from "
                f"traffic. Give {MIN_MAP_FRAMES} or more."
            )
        occupancy = Occupancy.from_clouds(
            map_parallel(call, sample_evenly(loaders, _MAX_MAP_FRAMES), "Mapping the background")
        )
        return {"voxels": occupancy.voxels, "share": occupancy.share}

    def load_occupancy() -> Occupancy:
        arrays = context.cache.get_arrays(["occupancy", source.digest], compute_occupancy)
        return Occupancy(arrays["voxels"], arrays["share"])

    return context.cache.get_object(("occupancy", source.id), load_occupancy)


def _get_detections(context: BuildContext, source: Source, view: View) -> InferenceResult:
    frames = context.frames

    def run_detector() -> Arrays:
        _log.info("Running '%s' on %s, view %s", source.name, frames.description, view)
        clouds = [frames.load_cloud(index, "inference") for index in range(len(frames.frame_ids))]
        model = context.cache.get_object(("detector", source.id), lambda: _load_detector(context, source))
        return run_inference(model, with_progress(clouds, len(clouds), "Detecting"), view)._asdict()

    def load_detections() -> InferenceResult:
        key = ["detect", source.digest, frames.get_input_digests(), frames.frame_ids, view]
        detections = InferenceResult(**context.cache.get_arrays(key, run_detector))
        for note in detections.describe_dropped_points():
            context.log.add_note(f"'{source.name}', view {view}: {note}")
        return detections

    return context.cache.get_object(("detections", source.id, view), load_detections)


def _load_detector(context: BuildContext, source: Source) -> DetectorBackend:
    objects = get_source_objects(context.workspace, context.cache, source)
    config, checkpoint = (
        context.workspace.store.get_verified_path(objects[key]) for key in ("config", "checkpoint")
    )
    backend = source.get_details(DetectorDetails).backend or "native"
    return open_detector(config, checkpoint, backend, context.device)
