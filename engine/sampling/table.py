"""The class table: each class's sampling statistics, and warnings about them."""

import math

import msgspec

from engine.structures.sampling import Sampling
from guards.errors import format_truncated_list

_MIN_FACTOR_RATIO = 1.1  # below this ratio of repeat factors, flattening is not reported
_MIN_EFFECTIVE_FRACTION = 0.25  # warn if the effective frame count is below this fraction of all frames


class ClassRow(msgspec.Struct, frozen=True):
    name: str
    instances: int
    frames: int
    frequency_term: float  # q
    repeat_factor: float
    exposure: float  # instances drawn in an epoch, relative to uniform sampling
    # Only GA-EIRFS reads clouds, so the fields below are None for other methods.
    mean_points: float | None = None
    mean_entropy: float | None = None  # in nats; also None if no instance has enough points
    point_scarcity: float | None = None  # D
    normal_diversity: float | None = None  # H
    surface_sparsity: float | None = None  # S
    geometry_score: float | None = None  # G


class ClassTable(msgspec.Struct, frozen=True):
    sampling: Sampling
    frames: int
    effective_frames: float  # effective sample size, 1 / sum(p^2)
    rows: list[ClassRow]  # by descending instance count
    notes: list[str]


def build_table_notes(table: ClassTable) -> list[str]:
    if not table.rows:
        return ["No frame has a label, so all are equally likely."]
    if table.sampling.method == "uniform":
        return []
    notes = _describe_flattening(table)
    if all(row.repeat_factor == 1 for row in table.rows):
        notes.append("Every repeat factor is 1, so this is uniform sampling. Try a higher --threshold.")
    if table.effective_frames < _MIN_EFFECTIVE_FRACTION * table.frames:
        notes.append(
            f"Most draws fall on about {table.effective_frames:,.0f} of the {table.frames:,} frames, which "
            "risks overfitting. A lower --threshold spreads them."
        )
    if sparse_classes := [
        row.name for row in table.rows if row.mean_points is not None and row.mean_entropy is None
    ]:
        notes.append(
            f"No instance of {format_truncated_list(sparse_classes, 20)} has enough points for normals, so "
            "its H is the mean of the other classes'."
        )
    return notes


def _describe_flattening(table: ClassTable) -> list[str]:
    """Return a note if co-occurring classes make the exposures much more even than the repeat factors."""
    ranked = sorted(table.rows, key=lambda row: row.repeat_factor)
    lowest, highest = ranked[0], ranked[-1]
    factor_ratio = highest.repeat_factor / lowest.repeat_factor
    if not _MIN_FACTOR_RATIO <= factor_ratio < math.inf or highest.exposure > lowest.exposure * math.sqrt(
        factor_ratio
    ):
        return []
    return [
        f"The weights are flattened: {highest.name}'s repeat factor is {factor_ratio:.3g} times "
        f"{lowest.name}'s, but its exposure only {highest.exposure / lowest.exposure:.2f} times. A frame "
        f"takes the largest factor of its classes, which repeats its other classes too, and {highest.name} "
        f"is in {highest.frames / table.frames:.0%} of the frames. To show a class more often, add or "
        "paste objects of it."
    ]
