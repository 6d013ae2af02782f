"""`engine simulate insert` and `repair`, which derive a new dataset from a twin and record its lineage."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.random import Generator

from engine.datasets.dataset import Dataset, open_dataset
from engine.datasets.track_classes import TrackClassMapping
from engine.simulation.output import GeneratedFrame, GenerationJob, GenerationResult, generate_dataset
from engine.simulation.site.class_priors import resolve_priors
from engine.simulation.site.loading import LoadedSite, load_site_and_rig
from engine.simulation.site.simulation_settings import build_settings
from engine.simulation.twin.insertion import DEFAULT_INSERTED_KINDS, ObjectInserter
from engine.simulation.twin.overlay import Overlay
from engine.simulation.twin.repair import FrameRepairer
from engine.simulation.twin.repair_rules import Scale, build_repair_rules
from engine.simulation.twin.rig_selection import get_known_rig, select_twin_rig
from engine.structures.labels import Labels
from engine.workspace.workspace import Workspace
from guards.errors import InputError, require_in_range
from ledger.alignments import get_alignment_digests
from ledger.sources import get_input_digests, merge_inputs

_INSERT_STREAM, _REPAIR_STREAM = range(2)


def insert_objects(
    workspace: Workspace,
    twin: str,
    name: str,
    *,
    rig: str | Path | None = None,
    site: str | Path | None = None,
    counts: Mapping[str, float] | None = None,
    assume_empty: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    jobs: int | None = None,
) -> GenerationResult:
    """Add people and riders to a twin's frames. `assume_empty` treats unlabelled frames as empty."""
    require_in_range("seed", seed, 0)
    track, loaded = workspace.track, load_site_and_rig(workspace, site, rig)
    priors = resolve_priors(track.classes, loaded.site, DEFAULT_INSERTED_KINDS, counts)
    with open_dataset(workspace, twin, "synthesis") as dataset:
        _require_unaligned_twin(dataset, "insertion")
        if not assume_empty:
            dataset.require_all_labelled("If they contain no road user, give --assume-empty.")
        known_rig = get_known_rig(dataset, loaded.site.rig if rig else None)
        selected_rig, notes = select_twin_rig(workspace, dataset, known_rig, loaded.site.rig)
        inserter = ObjectInserter(selected_rig, priors, track.classes, track.point_range)

        def generate_frame(frame: str) -> GeneratedFrame:
            labels = dataset.load_labels(frame) or Labels.from_arrays()
            points, inserted = inserter.insert_objects(
                dataset.load_cloud(frame), labels, _create_frame_rng(seed, _INSERT_STREAM, frame)
            )
            return GeneratedFrame(
                points, Labels.concatenate_labels([labels, inserted]), {"inserted": len(inserted)}
            )

        def check_counts(totals: Counter[str]) -> list[str]:
            expected_count = len(dataset.frames) * sum(prior.per_frame or 0 for prior in priors.values())
            if totals["inserted"] >= expected_count / 2 - np.sqrt(expected_count):
                return notes
            shortfall = (
                f"Only {totals['inserted']:,} of about {expected_count:,.0f} objects could be placed on "
                "free, visible ground. Check the rig, the placement and the frames' origin."
            )
            if not totals["inserted"]:
                raise InputError(f"'{twin}': {shortfall}")
            return [shortfall, *notes]

        settings = build_settings("insert", seed, twin=twin, rig=rig, site=site, counts=counts)
        job = GenerationJob(
            dataset.frames, generate_frame, settings, known_rig, priors, *_merge_lineage(dataset, loaded)
        )
        return generate_dataset(workspace, name, job, out=out, jobs=jobs, check=check_counts)


def repair_twin(
    workspace: Workspace,
    twin: str,
    name: str,
    *,
    scale: Scale = None,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    riders: bool = True,
    rig: str | Path | None = None,
    site: str | Path | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    jobs: int | None = None,
) -> GenerationResult:
    """Rescale actors, map class names, add riders, and drop the labels that contain no point.

    `scale` is one factor, or a factor per class with "*" as the default. If omitted, it is estimated.
    """
    require_in_range("seed", seed, 0)
    track, loaded = workspace.track, load_site_and_rig(workspace, site, rig)
    with open_dataset(workspace, twin, "synthesis") as dataset:
        _require_unaligned_twin(dataset, "repair")
        dataset.require_all_labelled("Import the directory that contains both the clouds and their labels.")
        classes = TrackClassMapping(track, [dataset], rename, drop)
        rules = build_repair_rules(dataset, classes.mapping, loaded.site, scale)
        known_rig = get_known_rig(dataset, loaded.site.rig if rig else None)
        overlay = None
        notes = list[str]()
        if riders and any(rule.is_two_wheeler for rule in rules.values()):
            selected_rig, notes = select_twin_rig(workspace, dataset, known_rig, loaded.site.rig)
            overlay = Overlay(selected_rig, track.point_range)
        repairer = FrameRepairer(rules, track.point_range, overlay)

        def generate_frame(frame: str) -> GeneratedFrame:
            labels = dataset.load_labels(frame) or Labels.from_arrays()
            return GeneratedFrame(
                *repairer.repair_frame(
                    dataset.load_cloud(frame), labels, _create_frame_rng(seed, _REPAIR_STREAM, frame)
                )
            )

        def check_counts(totals: Counter[str]) -> list[str]:
            if not totals["labels_kept"]:
                raise InputError(
                    f"No label of '{twin}' contains a point. Check that its labels and clouds share their "
                    "origin and units, and that z is each box's centre."
                )
            return classes.notes + notes

        settings = build_settings("repair", seed, twin=twin, rig=rig, site=site, riders=riders)
        settings["classes"] = {
            twin_class: {"name": rule.name, "scale": rule.scale} for twin_class, rule in rules.items()
        }
        job = GenerationJob(
            dataset.frames, generate_frame, settings, known_rig, {}, *_merge_lineage(dataset, loaded)
        )
        return generate_dataset(workspace, name, job, out=out, jobs=jobs, check=check_counts)


def _require_unaligned_twin(twin: Dataset, operation: str) -> None:
    twin.require_synthetic(operation)
    if get_alignment_digests(twin.source.inputs):
        raise InputError(
            f"'{twin.name}' is aligned, so its points no longer lie on its sensors' rays. Give "
            f"{operation} the dataset that it was made from, and align the result."
        )


def _create_frame_rng(seed: int, stream: int, frame: str) -> Generator:
    return np.random.default_rng([seed, stream, zlib.crc32(frame.encode())])


def _merge_lineage(twin: Dataset, site: LoadedSite) -> tuple[dict[str, str], list[str]]:
    disclosure = dict.fromkeys([*twin.source.disclosure, *site.disclosure])
    return merge_inputs(get_input_digests(twin.source), site.inputs), list(disclosure)
