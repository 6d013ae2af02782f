"""The loss of realism score that is attributable to each distance."""

from collections.abc import Mapping
from typing import NamedTuple

from guards import score_formula as formula
from guards.track import Track


class Headroom(NamedTuple):
    distance: float
    realism: float  # the loss of realism score due to this distance
    share: float  # fraction of the total loss
    combined: float  # the gain in combined score if this loss were zero


def compute_realism_headroom(track: Track, distances: Mapping[str, float]) -> dict[str, Headroom]:
    """Return the headroom of each of CD, MMD, EMD and FPD."""
    metrics = formula.DISTANCES
    losses = {
        metric: formula.normalise_metric(track, metric, distances[metric]) / len(metrics)
        for metric in metrics
    }
    total_loss = sum(losses.values())
    return {
        metric: Headroom(
            distances[metric],
            loss,
            loss / total_loss if total_loss else 0.0,
            formula.compute_combined_score(track, 0.0, loss),
        )
        for metric, loss in losses.items()
    }
