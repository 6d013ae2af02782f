"""`engine site fit`: estimation of a site model from a dataset, stored as a source."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from engine.datasets.catalogue import is_simulated
from engine.datasets.dataset import Dataset, open_dataset
from engine.geometry.subsampling import sample_evenly
from engine.io.lumpi_ply import decode_lumpi_ply
from engine.simulation.site.disclosure import build_disclosure
from engine.simulation.site.loading import load_site_and_rig
from engine.simulation.site.model import ClassPrior, Site
from engine.simulation.site.object_tracking import MIN_OBJECTS, count_objects
from engine.simulation.site.observations import LabelStatistics, collect_label_statistics
from engine.simulation.site.prior_fitting import MIN_NEIGHBOURS, fit_class_prior
from engine.simulation.site.ranged_sample import sample_returns
from engine.simulation.site.results import SensorFit, SiteFitSummary, SiteResult
from engine.simulation.site.rig_fitting import fit_rig
from engine.simulation.site.trilateration import RigFitError
from engine.structures.rig import Rig
from engine.utils.parallel import map_parallel
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from guards.track import Track
from ledger.names import check_name
from ledger.source_details import SiteDetails
from ledger.sources import SourceFile, add_source, get_input_digests, merge_inputs

DEFAULT_FRAMES = 500
_MAX_RIG_FRAMES = 16


def fit_site(
    workspace: Workspace,
    dataset: str,
    name: str,
    *,
    rig: str | Path | None = None,
    frames: int = DEFAULT_FRAMES,
) -> SiteResult:
    """Fit a site on at most `frames` evenly spaced frames.

    `rig`, a preset or a file, replaces the rig fit.
    """
    check_name(name)
    if frames < 1:
        raise InputError(f"--frames must be at least 1, got {frames}.")
    loaded = load_site_and_rig(workspace, None, rig)
    given_rig, track, notes = loaded.site.rig, workspace.track, list[str]()
    with open_dataset(workspace, dataset, "statistics") as data:
        rig_frames = sample_evenly(data.frames, min(frames, _MAX_RIG_FRAMES))
        fitted_rig, sensors = (None, []) if given_rig else _fit_dataset_rig(data, rig_frames, track, notes)
        rig_frames = rig_frames if fitted_rig else []
        label_frames = sample_evenly(data.labelled_frames, frames)
        statistics = collect_label_statistics(data, label_frames, track) if label_frames else None
    notes += _describe_coverage(data, statistics)
    site = Site(
        given_rig or fitted_rig,
        _fit_class_priors(statistics, given_rig or fitted_rig, track, notes) if statistics else {},
    )
    if not fitted_rig and not site.classes:
        raise InputError(
            f"'{dataset}' gives no statistic. {' '.join(notes)} Give LUMPI's PLY files for a rig, or "
            f"labelled frames with {MIN_OBJECTS} or more objects of a class."
        )
    if given_rig:
        notes.append(f"The rig is '{Path(rig or '').name}' as given, and was not fitted.")
    objects = (
        {class_name: count_objects(statistics.classes[class_name].object_id) for class_name in site.classes}
        if statistics
        else {}
    )
    unmapped = statistics.unmapped if statistics else {}
    fit = SiteFitSummary(
        dataset, len(data.frames), len(rig_frames), len(label_frames), sensors, objects, unmapped
    )
    simulated = is_simulated(track, data.source)
    disclosure = build_disclosure(data, rig_frames, label_frames, list(site.classes)) + loaded.disclosure
    if simulated and data.is_real:
        disclosure.append(f"The frames of '{dataset}' are simulated, and only stand in for real ones.")
    inputs = merge_inputs(get_input_digests(data.source), loaded.inputs)
    return _save_site(workspace, SiteResult(name, site, fit, disclosure, simulated, notes), inputs)


def _fit_dataset_rig(
    data: Dataset, frames: Sequence[str], track: Track, notes: list[str]
) -> tuple[Rig | None, list[SensorFit]]:
    clouds = map_parallel(partial(data.load_cloud, decode=decode_lumpi_ply), frames, "Sampling ranges")
    sample = sample_returns(clouds, len(frames))
    if not sample.returns:
        notes.append("The frames have no per-point ranges, so they give no rig.")
        return None, []
    if unranged_count := len(frames) - sample.frame_count:
        notes.append(
            f"{unranged_count} of the {len(frames)} frames read for the rig have no per-point ranges."
        )
    try:
        rig, sensors = fit_rig(sample, track.point_range, notes)
        return msgspec.convert(msgspec.to_builtins(rig), Rig), sensors  # validates the schema's limits
    except (RigFitError, ValueError) as error:
        raise InputError(
            f"No rig fits '{data.name}': {error}. Give unaltered frames of stationary sensors, or a "
            "known rig with --rig."
        ) from error


def _describe_coverage(data: Dataset, statistics: LabelStatistics | None) -> list[str]:
    if statistics is None:
        return ["The frames have no labels, so they give no class statistics."]
    notes = []
    if unlabelled_count := len(data.frames) - len(data.labelled_frames):
        notes.append(f"{unlabelled_count:,} frames have no labels, and count for no class statistic.")
    if statistics.frame_count < len(data.labelled_frames):
        notes.append(
            f"Sampled {statistics.frame_count:,} of the {len(data.labelled_frames):,} labelled frames, "
            "evenly. --frames sets how many."
        )
    if statistics.unmapped:
        names = [f"{name} ({count:,})" for name, count in statistics.unmapped.items()]
        notes.append(
            "Left out the boxes whose names map to no class of the track: "
            f"{format_truncated_list(names, 10)}."
        )
    if statistics.invalid_size_count:
        notes.append(f"Left out {statistics.invalid_size_count:,} boxes with a side under 5 cm or over 50 m.")
    return notes


def _fit_class_priors(
    statistics: LabelStatistics, rig: Rig | None, track: Track, notes: list[str]
) -> dict[str, ClassPrior]:
    priors, rare_classes = {}, []
    for name in track.classes:
        observations = statistics.classes.get(name)
        objects = count_objects(observations.object_id) if observations else 0
        if observations and objects >= MIN_OBJECTS:
            priors[name] = fit_class_prior(observations, statistics, rig, track.point_range)
        else:
            rare_classes.append(f"{name} ({objects})")
    if rare_classes:
        notes.append(
            f"Left out, with fewer than {MIN_OBJECTS} distinct objects in range: {', '.join(rare_classes)}."
        )
    if sparse_classes := [name for name, prior in priors.items() if prior.placement is None]:
        notes.append(
            f"No placement for {', '.join(sparse_classes)}: too few objects lie in groups of "
            f"{MIN_NEIGHBOURS}, so it would show where single ones stood."
        )
    return priors


def _save_site(workspace: Workspace, result: SiteResult, inputs: dict[str, str]) -> SiteResult:
    data = msgspec.json.encode(result.site)
    file = SourceFile("site", workspace.store.put_object(data, ".json"), len(data))
    details = SiteDetails(
        inputs=inputs,
        disclosure=result.disclosure,
        simulated=result.simulated,
        fit=msgspec.to_builtins(result.fit),
        notes=result.notes,
    )
    with workspace.database.write() as ledger:
        _, is_new = add_source(ledger, result.name, "site", f"source '{result.fit.dataset}'", [file], details)
    return msgspec.structs.replace(result, new=is_new)
