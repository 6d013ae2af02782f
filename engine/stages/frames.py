"""Stages that select the synthetic frames and limit their size."""

from typing import Annotated

from msgspec import Meta

from engine.alignment.point_count_transforms import CapTransform, CropTransform, SubsampleTransform
from engine.geometry.subsampling import sample_evenly
from engine.stages.registry import stage
from engine.structures.frames import Frames
from guards.errors import InputError
from guards.track import Track

MaxPoints = Annotated[int, Meta(ge=0, description="maximum points per frame; 0 uses the track's limit")]


def require_frame_count(frames: Frames, track: Track) -> None:
    if len(frames) < track.frame_count:
        raise InputError(f"there are {len(frames)} frames to pick {track.frame_count} from. Import more.")


@stage(compounds=False)
def pick(frames: Frames, track: Track) -> Frames:
    """Select the number of frames that the track requires, evenly spaced through the source."""
    require_frame_count(frames, track)
    return frames.select_frames(sample_evenly(range(len(frames)), track.frame_count))


@stage(compounds=False)
def crop(frames: Frames, track: Track) -> Frames:
    """Remove the points outside the track's range, which the server ignores."""
    return frames.with_transform(CropTransform(track.point_range))


@stage(compounds=False)
def thin(
    frames: Frames,
    track: Track,
    *,
    max_points: MaxPoints = 0,
    seed: Annotated[int, Meta(ge=0, lt=2**32, description="seed of the random subset")] = 0,
) -> Frames:
    """Crop each frame that exceeds `max_points`, then keep a random subset of its points, in order.

    Other frames are unchanged.
    """
    return frames.with_transform(
        SubsampleTransform(track.point_range, max_points or track.max_frame_points, seed)
    )


@stage(compounds=False)
def cap(frames: Frames, track: Track, *, max_points: MaxPoints = 0) -> Frames:
    """Crop each frame, remove duplicate points, and subsample it at random to at most `max_points`.

    The fraction of null returns is preserved. Unlike `thin`, the output does not depend on point order.
    """
    return frames.with_transform(CapTransform(track.point_range, max_points or track.max_frame_points))
