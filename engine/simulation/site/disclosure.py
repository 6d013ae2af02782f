"""Disclosure text for a competitor's write-up: which statistics were measured on which real frames."""

from collections.abc import Sequence

from engine.datasets.dataset import Dataset
from engine.simulation.site.object_tracking import MIN_OBJECTS


def build_disclosure(
    dataset: Dataset, rig_frames: Sequence[str], label_frames: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Return the disclosure sentences of a fit.

    A synthetic dataset contributes only its stored disclosure.
    """
    sentences = dataset.source.disclosure
    if not dataset.is_real:
        return sentences
    if rig_frames:
        sentences.append(
            "The sensors' positions, axes, beam elevations and scan settings, and the ground height, were "
            f"calibrated on {_describe_frames(dataset, rig_frames)}, without labels."
        )
    if label_frames and not classes:
        sentences.append(
            f"The labels of {_describe_frames(dataset, label_frames)} were read, and gave no statistic."
        )
    if classes:
        sentences += [
            f"Counts per frame, box-size distributions, placement densities and points-versus-range curves "
            f"for {', '.join(classes)} were measured on "
            f"{_describe_frames(dataset, label_frames)}, using their labels.",
            f"Each is a rounded aggregate of at least {MIN_OBJECTS} distinct objects. They hold no real "
            "box and no real point.",
        ]
    return sentences


def _describe_frames(dataset: Dataset, frames: Sequence[str]) -> str:
    if len(frames) == 1:
        return f"1 real frame of '{dataset.name}' (id {frames[0]})"
    return f"{len(frames):,} real frames of '{dataset.name}' (ids {frames[0]} to {frames[-1]})"
