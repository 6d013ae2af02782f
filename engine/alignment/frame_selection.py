"""Selection of the frames whose pooled bird's-eye density is closest to the reference."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from engine.alignment.reference_statistics import ReferenceStatistics
from engine.alignment.voxels import downsample_counts
from engine.geometry.subsampling import sample_evenly
from engine.structures.frames import Frames
from engine.utils.parallel import map_parallel
from guards.clouds import Cloud

_VOXELS_PER_CELL = 4  # along each axis
_BLUR_SIGMAS = (1, 3, 9)  # in cells; distant mass is penalised at every scale, as in the EMD
_SWAP_ROUNDS = 2


def select_best_frames(
    frames: Frames, statistics: ReferenceStatistics, frame_count: int, candidate_count: int
) -> list[int]:
    """Return the ascending indices of `frame_count` frames, by greedy selection and then swap rounds."""
    voxels = statistics.voxels
    candidate_indices = sample_evenly(range(len(frames)), max(candidate_count, frame_count))

    def compute_descriptor(columns: NDArray[np.number]) -> NDArray[np.float64]:
        columns = downsample_counts(columns, _VOXELS_PER_CELL, (0, 1))
        fractions = columns / max(float(columns.sum()), 1e-9)
        return np.concatenate(
            [sigma * ndimage.gaussian_filter(fractions, sigma).ravel() for sigma in _BLUR_SIGMAS]
        )

    def describe_frame(load: Callable[[], Cloud]) -> NDArray[np.float64]:
        column = voxels.compute_indices(voxels.crop_returns(load())) // voxels.shape[2]
        return compute_descriptor(
            np.bincount(column, minlength=voxels.size // voxels.shape[2]).reshape(voxels.shape[:2])
        )

    loaders = [frames.loaders[index] for index in candidate_indices]
    descriptors = np.array([*map_parallel(describe_frame, loaders, "Comparing frames")])
    errors = descriptors - compute_descriptor(statistics.mass.sum(axis=2, dtype=np.float64))
    products = (errors @ errors.T).round(14)
    # An empty frame has a small error, but must not be selected.
    squared_errors = np.where(descriptors.any(axis=1), products.diagonal(), 1e9)
    selected: list[int] = []
    for _ in range(frame_count * (1 + _SWAP_ROUNDS)):
        if len(selected) == frame_count:
            del selected[0]
        error_increase = squared_errors + 2 * products[selected].sum(axis=0)  # of the squared sum of errors
        error_increase[selected] = np.inf
        selected.append(int(error_increase.argmin()))
    return [candidate_indices[index] for index in sorted(selected)]
