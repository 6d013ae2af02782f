"""Stages that align the synthetic frames to real ones.

Fitting code that needs SciPy is imported inside its stage, because SciPy is slow to import.
"""

import math
from typing import Annotated

from msgspec import Meta

from engine.alignment.distribution_fitting import fit_axis_scaling, fit_covariance, fit_quantiles
from engine.alignment.point_count_transforms import NullReturnTransform
from engine.alignment.reference_statistics import Reference, load_returns
from engine.geometry.subsampling import TEST_FRAME_POINTS, sample_evenly
from engine.stages.frames import cap, pick, require_frame_count
from engine.stages.registry import NamedInput, stage
from engine.structures.frames import MAX_CACHED_FRAMES, Frames
from guards.clouds import find_null_rows
from guards.errors import InputError
from guards.track import Track

ReferenceInput = Annotated[Reference, NamedInput("a source of real frames, or its role")]
_ALPHA_DESCRIPTION = "0 changes nothing; 1 matches the reference"
MaxShare = Annotated[
    float, Meta(ge=0, le=0.5, description="maximum fraction of a frame's returns that are added")
]
_SIZE_DESCRIPTION = "target points per frame, including null returns"
_REACH_DESCRIPTION = "maximum distance per axis, in metres, at which a point is matched to real density"
_DEFAULT_KEEP_FRACTION = 0.4
_MAX_NULL_FRACTION = 0.9


@stage(compounds=False)
def select(
    frames: Frames,
    track: Track,
    *,
    reference: ReferenceInput,
    candidates: Annotated[
        int, Meta(ge=1, le=5000, description="number of frames to compare, evenly spaced through the source")
    ] = 400,
) -> Frames:
    """Select the frames whose pooled bird's-eye point density is closest to the reference.

    Put `register` first, unless the twin is already in the site's coordinates.
    """
    from engine.alignment.frame_selection import select_best_frames

    require_frame_count(frames, track)
    return frames.select_frames(
        select_best_frames(frames, reference.statistics, track.frame_count, candidates)
    )


@stage()
def register(frames: Frames, *, reference: ReferenceInput) -> Frames:
    """Rotate and translate all frames onto the real site with one rigid transform.

    It aligns the ground planes, then finds the yaw and shift that maximise the correlation of the bird's-eye
    density maps. The twin may have any origin and yaw. Used alone it can lower the realism score, which
    rewards equal means.
    """
    from engine.alignment.registration import fit_rigid

    return frames.with_transform(fit_rigid(frames, reference.statistics))


@stage()
def affine(
    frames: Frames,
    *,
    reference: ReferenceInput,
    alpha: Annotated[float, Meta(ge=0, le=2, description=_ALPHA_DESCRIPTION)] = 0.9,
) -> Frames:
    """Move each axis's mean and standard deviation toward those of the reference.

    `x' = (x - mean_s) * (1 + alpha * (std_r / std_s - 1)) + mean_s + alpha * (mean_r - mean_s)`, with the
    population moments of all synthetic (s) and real (r) points, uncropped. Null returns count toward the
    moments, but are not moved.
    """
    frames = frames.with_cache()
    return frames.with_transform(fit_axis_scaling(frames, reference, alpha))


@stage()
def covariance(
    frames: Frames,
    *,
    reference: ReferenceInput,
    alpha: Annotated[float, Meta(ge=0, le=2, description=_ALPHA_DESCRIPTION)] = 1.0,
) -> Frames:
    """Move the mean and the full covariance of the returns in range toward those of the reference."""
    frames = frames.with_cache()
    return frames.with_transform(fit_covariance(frames, reference.statistics, alpha))


@stage()
def quantiles(
    frames: Frames,
    *,
    reference: ReferenceInput,
    alpha: Annotated[float, Meta(ge=0, le=1, description=_ALPHA_DESCRIPTION)] = 1.0,
) -> Frames:
    """Warp each axis so that every 0.5 m slice has the reference's fraction of the returns.

    This deforms objects.
    """
    frames = frames.with_cache()
    return frames.with_transform(fit_quantiles(frames, reference.statistics, alpha))


def _require_unfilled(frames: Frames) -> Frames:
    if frames.is_filled:
        raise InputError(
            "the frames have been filled already, and this stage could leave less than half of their points "
            "original. Put `density` before one `fill`. Frames of an aligned dataset need only `pick` "
            "and `cap`."
        )
    return frames


@stage()
def density(
    frames: Frames,
    *,
    reference: ReferenceInput,
    points: Annotated[
        int, Meta(ge=0, le=10**6, description=f"{_SIZE_DESCRIPTION}; 0 is 40% of the current size")
    ] = 0,
    reach: Annotated[float, Meta(ge=0, le=16, description=_REACH_DESCRIPTION)] = 16.0,
) -> Frames:
    """Crop the frames, and subsample them where they are denser than a real frame of size `points`.

    Where they are too sparse, the nearest surplus points are kept to compensate. Every voxel at road-user
    height keeps a few points. No point is added or moved.
    """
    from engine.alignment.density_fitting import fit_density

    frames, statistics = _require_unfilled(frames).with_cache(), reference.statistics
    clouds = load_returns(frames, statistics.voxels)
    default_size = _DEFAULT_KEEP_FRACTION * sum(map(len, clouds)) / len(clouds)
    target_size = points * (1 - statistics.null_fraction) or default_size
    return frames.with_transform(fit_density(clouds, statistics, target_size, reach))


@stage()
def fill(
    frames: Frames,
    *,
    reference: ReferenceInput,
    points: Annotated[
        int,
        Meta(ge=0, le=10**6, description=f"{_SIZE_DESCRIPTION}; 0 adds the fraction with no point nearby"),
    ] = 0,
    max_share: MaxShare = 0.5,
) -> Frames:
    """Add random points in the 0.5 m voxels where the frames are sparser than the reference.

    Points are added only on the ground and on static structures that are not vehicle-shaped. Frames can be
    filled only once.
    """
    from engine.alignment.density_fitting import fit_fill

    frames, statistics = _require_unfilled(frames).with_cache(), reference.statistics
    clouds = load_returns(frames, statistics.voxels)
    return frames.with_transform(
        fit_fill(clouds, statistics, points * (1 - statistics.null_fraction), max_share)
    )


@stage(compounds=False)
def nulls(frames: Frames, track: Track, *, reference: ReferenceInput) -> Frames:
    """Set each frame's fraction of null returns, at (0, 0, 0), to the reference's (about 31% in V2X-Real)."""
    if (null_fraction := reference.statistics.null_fraction) > _MAX_NULL_FRACTION:
        raise InputError(
            f"{null_fraction:.0%} of the reference's points are null returns. Check that source."
        )
    if not null_fraction and not any(
        len(find_null_rows(cloud))
        for cloud in frames.select_frames(sample_evenly(range(len(frames)), MAX_CACHED_FRAMES))
    ):
        return frames
    return frames.with_transform(NullReturnTransform(track.point_range, null_fraction))


@stage()
def match(
    frames: Frames,
    track: Track,
    *,
    reference: ReferenceInput,
    points: Annotated[
        int, Meta(ge=100, le=10**6, description=f"{_SIZE_DESCRIPTION}; smaller frames keep their size")
    ] = TEST_FRAME_POINTS,
    reach: Annotated[
        float, Meta(ge=0, le=16, description=f"{_REACH_DESCRIPTION}; a larger value adds fewer points")
    ] = 0.5,
    max_share: MaxShare = 0.5,
) -> Frames:
    """Run the full alignment: `pick`, `register`, `nulls`, `cap`, `density`, `fill`, `cap`.

    The result is ready to submit, for any twin. The first `cap` subsamples objects and background uniformly,
    as training does, so that their proportions match in training data.
    """
    statistics = reference.statistics
    frames = nulls(
        register(pick(frames, track).with_cache(), reference=reference).with_cache(),
        track,
        reference=reference,
    )
    frames = cap(frames, track, max_points=min(points, track.max_frame_points)).with_cache()
    mean_return_count = sum(map(len, load_returns(frames, statistics.voxels))) / len(frames)
    target_size = math.ceil(mean_return_count / (1 - statistics.null_fraction))
    frames = density(frames, reference=reference, points=target_size, reach=reach)
    return cap(fill(frames, reference=reference, points=target_size, max_share=max_share), track)
