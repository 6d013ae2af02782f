"""Rejection sampling of non-overlapping objects, shared by the layouts and by insertion."""

from collections.abc import Sequence

from numpy.random import Generator

from engine.datasets.classes import RoadUserKind
from engine.geometry.spacing import select_collision_free
from engine.simulation.site.model import ClassPrior
from engine.utils.arrays import Floats, Indices


def sample_density_factor(gamma_shape: float, rng: Generator) -> float:
    """Sample a traffic density multiplier from a gamma distribution with mean 1."""
    return rng.gamma(gamma_shape, 1 / gamma_shape)


def sample_object_count(prior: ClassPrior, rng: Generator, density: float = 1.0) -> int:
    return rng.poisson((prior.per_frame or 0) * density)


def select_proposals(
    kinds: Sequence[RoadUserKind], proposals: Floats, object_indices: Indices, obstacles: Floats
) -> tuple[list[RoadUserKind], Floats]:
    """Accept at most one proposal per object, such that no box overlaps another or an obstacle.

    Args:
        kinds: The kind of each object.
        proposals: `(N, 7)` candidate boxes, in order of priority.
        object_indices: `(N,)` index into `kinds` of each proposal.
        obstacles: `(M, 7)` boxes to avoid.

    Returns:
        The kinds and boxes of the accepted proposals.
    """
    rows = select_collision_free(proposals, object_indices, obstacles)
    return [kinds[index] for index in object_indices[rows]], proposals[rows]
