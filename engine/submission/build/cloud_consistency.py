"""The guard against post-processing detections with clouds other than the detector's input."""

import numpy as np
from numpy.typing import NDArray

from engine.geometry.subsampling import sample_evenly
from engine.stages.clouds import CloudQueries
from engine.submission.build.box_provider import BoxProvider
from engine.submission.build.context import BuildContext
from engine.workspace.cache import Arrays, open_workspace_cache
from engine.workspace.name_resolution import Origin
from guards.boxes import Boxes
from guards.errors import GuardError
from ledger.sources import Source
from ledger.submissions import Submission

_MIN_CONFIDENT_SCORE = 0.5
_GROUND_FRACTION = 0.4  # of box height, excluded: 80% of boxes contain ground points in any cloud
_MAX_EMPTY_FRACTION, _INCONCLUSIVE_EMPTY_FRACTION = 0.5, 0.25
_MAX_EMPTY_RATIO = 0.8  # empty fraction, relative to that in other frames' clouds
_MIN_CHECKED_BOXES, _MAX_CHECKED_BOXES = 10, 2000
_MAX_COMPARED_CLOUDS = 16
_MIN_OBJECT_POINTS = 5  # smaller counts are within sensor noise
_MIN_DYNAMIC_FRACTION = 0.1  # of all boxes: occupied in their frame's cloud, at a dynamic location
_MIN_ODDS_RATIO = 1.5  # other frames of LUMPI give at most 1.1
_MAX_STATIC_EMPTY = 0.4  # other frames of LUMPI leave at least 46% empty


def require_matching_clouds(context: BuildContext, origin: Origin) -> None:
    """Raise GuardError if the confident boxes of `origin` do not match the context's clouds.

    All classes are pooled, since one weak class can have many confident false positives.
    """
    if isinstance(origin, Source) and origin.kind == "detector":
        return  # the detector runs on these clouds

    def count_points() -> Arrays:
        all_boxes = Boxes.concatenate_by_frame(
            [
                _load_class_boxes(context.boxes, origin, name)
                for name in context.track.classes
                if _has_class(origin, name)
            ]
        )
        confident_indices = np.flatnonzero(all_boxes.score > _MIN_CONFIDENT_SCORE)
        sample = all_boxes.select_rows(
            confident_indices[sample_evenly(range(len(confident_indices)), _MAX_CHECKED_BOXES)]
        )
        upper_boxes = sample.box + np.outer(sample.box[:, 5] * _GROUND_FRACTION, (0, 0, 0.5, 0, 0, -1, 0))
        return {"counts": _count_points_by_cloud(context.clouds, sample.replace_columns(box=upper_boxes))}

    content_digest = origin.digest if isinstance(origin, Source) else origin.zip_sha256
    key = ["points by cloud", content_digest, context.frames.get_input_digests()]
    counts = open_workspace_cache(context.workspace).get_or_compute_arrays(key, count_points)["counts"]
    if _is_cloud_mismatch(counts):
        empty_fraction, is_empty_elsewhere = np.mean(counts[0] == 0), counts[1:] == 0
        comparison = (
            f", and {is_empty_elsewhere.mean():.0%} contain none in other frames' clouds"
            if len(counts) > 1
            else ""
        )
        raise GuardError(
            f"{empty_fraction:.0%} of the boxes of '{origin.name}' that score over {_MIN_CONFIDENT_SCORE} "
            f"contain no point above the ground{comparison}, so the test clouds are "
            "not the detector's input clouds. Check the kit, "
            "the frame ids, and that z is each box's centre. If these clouds are substitutes for the real "
            "ones, as in a benchmark, put `stand_in_clouds = true` at the top of the recipe."
        )


def _count_points_by_cloud(clouds: CloudQueries, boxes: Boxes) -> NDArray[np.float64]:
    """Return point counts, (clouds, boxes).

    Row 0 uses each box's frame. Rows for other frames follow only if row 0 is inconclusive.
    """
    if len(boxes) < _MIN_CHECKED_BOXES:
        return np.empty((1, 0))
    rows = [clouds.count_points(boxes)]
    if _INCONCLUSIVE_EMPTY_FRACTION < np.mean(rows[0] == 0) <= _MAX_EMPTY_FRACTION:
        frames, frame_index = np.unique(boxes.frame, return_inverse=True)
        for shift in sample_evenly(range(1, len(frames)), _MAX_COMPARED_CLOUDS):
            shifted_frame = np.roll(frames, shift)[frame_index]
            row = np.empty(len(boxes))
            order = np.argsort(shifted_frame, kind="stable")  # `Boxes` are sorted by frame
            row[order] = clouds.count_points(Boxes.from_arrays(shifted_frame, boxes.box, boxes.score))
            rows.append(row)
    return np.array(rows)


def _is_cloud_mismatch(counts: NDArray[np.float64]) -> bool:
    """Return whether `counts`, from `_count_points_by_cloud`, shows that clouds and boxes do not match.

    A parked vehicle is occupied in every cloud of the site, and a false positive is empty in most, so neither
    identifies a frame. Boxes at dynamic locations do: only the matching cloud occupies them more often than
    other clouds.
    """
    if not counts.size:
        return False
    is_occupied = counts > 0
    empty_fraction = np.mean(~is_occupied[0])
    if len(counts) == 1:
        return bool(empty_fraction > _MAX_EMPTY_FRACTION)
    if empty_fraction <= _MAX_EMPTY_RATIO * np.mean(~is_occupied[1:]):
        return False
    is_dynamic = (counts.min(axis=0) == 0) & (counts.max(axis=0) >= _MIN_OBJECT_POINTS)
    if np.mean(is_dynamic & is_occupied[0]) < _MIN_DYNAMIC_FRACTION:
        return bool(empty_fraction > _MAX_STATIC_EMPTY)
    same_frame_rate, other_rate = is_occupied[0, is_dynamic].mean(), is_occupied[1:, is_dynamic].mean()
    return bool(same_frame_rate * (1 - other_rate) < _MIN_ODDS_RATIO * other_rate * (1 - same_frame_rate))


def _load_class_boxes(provider: BoxProvider, origin: Origin, class_name: str) -> Boxes:
    if isinstance(origin, Submission):
        return provider.load_submitted_boxes(origin, class_name)
    return provider.load_imported_boxes(origin, class_name, None)


def _has_class(origin: Origin, class_name: str) -> bool:
    return isinstance(origin, Source) or class_name in origin.parts
