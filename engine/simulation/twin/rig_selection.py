"""Selection of the rig that scanned a twin.

Wrong ray origins would put returns on the wrong side of objects.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment

from engine.datasets.dataset import Dataset
from engine.simulation.raycasting.scanner import Scanner
from engine.simulation.site.simulation_settings import has_lumpi_rig
from engine.simulation.twin.occluded_points import compute_on_beam_fraction
from engine.simulation.twin.rings import find_ring_centres
from engine.structures.rig import Rig, load_rig_presets
from engine.utils.arrays import Floats
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud, split_nulls
from guards.errors import InputError
from ledger.source_details import DatasetDetails

_MIN_ON_BEAM_FRACTION = 0.8
_POOLED_POINTS, _POOLED_FRAMES = 400_000, 100
_POSITION_TOLERANCE_M = 1.5  # a slope or a tilt displaces a ring's centre by up to about this much
_RIG_HINT = "Give --rig: lumpi, hdl64 or a .toml file, as docs/site.md describes."


class RigSelectionResult(NamedTuple):
    rig: Rig
    notes: list[str]


def get_known_rig(twin: Dataset, given_rig: Rig | None) -> Rig | None:
    """Return the rig that the user gave or that the twin's metadata records, if any."""
    recorded_rig = twin.source.get_details(DatasetDetails).rig
    return given_rig or (msgspec.convert(recorded_rig, Rig) if recorded_rig else None)


def select_twin_rig(
    workspace: Workspace, twin: Dataset, known_rig: Rig | None, site_rig: Rig | None
) -> RigSelectionResult:
    """Return `known_rig`, else the site's or track's rig, aligned to the twin's ground rings if necessary."""
    rig = known_rig or site_rig or (load_rig_presets()["lumpi"] if has_lumpi_rig(workspace) else None)
    if rig is None:
        raise InputError(f"The sensors that scanned '{twin.name}' are not known. {_RIG_HINT}")
    rig_description = "the rig" if known_rig else "the site's rig" if site_rig else "LUMPI's rig"
    clouds = _iter_sample_clouds(twin)
    if (first_cloud := next(clouds, None)) is None:
        raise InputError(f"The first frames of '{twin.name}' hold only null returns. Split it without them.")
    on_beam_fraction = compute_on_beam_fraction(Scanner.from_rig(rig), first_cloud)
    if on_beam_fraction >= _MIN_ON_BEAM_FRACTION:
        return RigSelectionResult(
            rig,
            []
            if known_rig
            else [f"The twin's points lie on the beams of {rig_description}, so that was used."],
        )
    mismatch_note = (
        f"Only {on_beam_fraction:.0%} of the points of '{twin.name}' lie on the beams of {rig_description}"
    )
    occlusion_note = "Points are assigned to sensors at random when computing occlusion."
    if known_rig:
        return RigSelectionResult(rig, [f"{mismatch_note}. {occlusion_note}"])
    centres = find_ring_centres([first_cloud, *clouds], workspace.track.point_range, len(rig.sensors))
    ring_note = f"ground rings show {len(centres)} of its {len(rig.sensors)} sensors"
    if len(centres) <= len(rig.sensors) / 2:
        raise InputError(f"{mismatch_note}, and {ring_note}. More frames may show the rest. {_RIG_HINT}")
    rig = _align_rig_to_centres(rig, centres.round(2))
    origins_text = ", ".join("({:.1f}, {:.1f}, {:.1f})".format(*sensor.origin) for sensor in rig.sensors)
    hint = "For exact rays, give the twin's own rig with --rig."
    return RigSelectionResult(
        rig, [f"{mismatch_note}. The {ring_note}, so rays start at {origins_text}. {occlusion_note} {hint}"]
    )


def _iter_sample_clouds(twin: Dataset) -> Iterator[Cloud]:
    """Yield the first frames' clouds, until they contain enough points for complete rings."""
    point_count = 0
    for frame in twin.frames[:_POOLED_FRAMES]:
        if point_count < _POOLED_POINTS and len(points := split_nulls(twin.load_cloud(frame))[1]):
            point_count += len(points)
            yield points[:, :3]


def _align_rig_to_centres(rig: Rig, centres: Floats) -> Rig:
    """Move the matched sensors to the `(K, 3)` ring centres, and the others by the median displacement.

    Each sensor keeps its height above the ground.
    """
    origins = np.array([sensor.origin for sensor in rig.sensors])
    rows, columns = linear_sum_assignment(np.linalg.norm(centres[:, None, :2] - origins[:, :2], axis=2))
    displacements = centres[rows, :2] - origins[columns, :2]
    if (np.linalg.norm(displacements, axis=1) > _POSITION_TOLERANCE_M).any():
        origins[:, :2] += np.median(displacements, axis=0)
        origins[columns, :2] = centres[rows, :2]
    ground_z = float(np.median(centres[:, 2]))
    origins[:, 2] += ground_z - rig.ground_z
    sensors = (
        replace(sensor, origin=tuple(origin))
        for sensor, origin in zip(rig.sensors, origins.tolist(), strict=True)
    )
    return replace(rig, sensors=tuple(sensors), ground_z=ground_z)
