"""`engine realism`: the realism score against held-out real frames, and the remaining headroom."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import msgspec

from engine.alignment.fit import load_final_clouds
from engine.alignment.reference_statistics import Reference
from engine.alignment.voxels import VoxelGrid
from engine.experiments.analysis.parameter_grid import ParameterGrid, ParameterRanges
from engine.experiments.analysis.storage import AnalysisResult, assign_analysis_id, insert_analysis
from engine.experiments.realism.coverage import compute_uncovered_map, count_points_per_cell
from engine.experiments.realism.holdout import create_holdout
from engine.experiments.realism.plot import Panel, render_panels
from engine.experiments.realism.seeded_scores import score_by_seed, sort_along_curve
from engine.experiments.realism.subject import resolve_frames_plan
from engine.geometry.device import CPU
from engine.geometry.subsampling import sample_evenly
from engine.metrics.headroom import compute_realism_headroom
from engine.stages import STAGES
from engine.structures.frames import Frames
from engine.submission.build.context import BuildContext
from engine.submission.build.frames_part import finalize_clouds
from engine.submission.build.frames_plan import FramesPlan, run_frames_stages
from engine.submission.build.parts import add_error_context
from engine.workspace.access_control import open_gate
from engine.workspace.outputs import OutputKind, check_png_path, write_output
from engine.workspace.workspace import Workspace
from guards import score_formula as formula
from guards.clouds import Cloud, is_in_range
from guards.errors import InputError, require_in_range, suggest_closest_match
from guards.track import Track
from ledger.analyses import SplitUse
from ledger.sources import get_input_digests, merge_inputs
from recipes.loader import load_step
from recipes.schema import Step

_MAX_SEEDS, _MAX_SETTINGS = 100, 200
_log = logging.getLogger(__name__)


class RealismScore(msgspec.Struct, frozen=True):
    realism: float  # mean over the seeds, like `distances`
    spread: float  # standard deviation over the seeds
    by_seed: list[float]
    distances: dict[str, float]
    difference: float  # mean paired difference from the subject's score
    error: float  # standard error of `difference`
    unreachable: float  # fraction of the real points in 1 m voxels that these frames never occupy


class RealismSetting(msgspec.Struct, frozen=True):
    values: dict[str, Any]
    scored: RealismScore


class DistanceLoss(msgspec.Struct, frozen=True):
    lost: float  # realism score lost to this distance
    share: float  # fraction of the total loss
    lost_by_real: float  # the same loss for real frames


class RealismResult(AnalysisResult, frozen=True, kw_only=True):
    reference: str
    fitted_frames: int
    held_out_frames: int
    transforms: list[str]
    raw: RealismScore | None  # the source's frames, before any stage; None if they lie out of range
    frames: RealismScore
    floor: RealismScore  # the real fitting frames, scored as if they were synthetic
    gap_closed: float | None  # None unless the floor is clearly above the raw frames
    headroom: dict[str, DistanceLoss]
    sweep: list[RealismSetting]
    picture: str = ""


@dataclass(frozen=True)
class RealismOptions:
    reference: str | None
    held_out: str | None
    vary: ParameterRanges | None
    seed_count: int


class _RealismRun(NamedTuple):
    """A finished evaluation, before anything is written."""

    result: RealismResult
    png: bytes
    splits: list[SplitUse]
    inputs: dict[str, str]


def analyse_realism(
    workspace: Workspace,
    subject: str | Path = "recommended",
    *,
    reference: str | None = None,
    held_out: str | None = None,
    vary: ParameterRanges | None = None,
    seeds: int = 5,
    out: str | Path | None = None,
) -> RealismResult:
    """Score the subject's frames against held-out real frames.

    Without `held_out`, fit on the first two thirds of the reference and evaluate on the last third.
    """
    require_in_range("seeds", seeds, 2, _MAX_SEEDS)
    options = RealismOptions(reference, held_out, vary, seeds)
    with workspace.database.read() as ledger:
        check_png_path(
            _get_plot_path(workspace, out, ledger.get_next_id("analyses")), OutputKind.REALISM_PLOT
        )
    run = _evaluate_realism(workspace, subject, options)
    # The default file name contains the analysis id, which only the open transaction reserves.
    with workspace.database.write() as ledger:
        result = assign_analysis_id(ledger, run.result)
        plot_path = _get_plot_path(workspace, out, result.analysis)
        write_output(plot_path, run.png, OutputKind.REALISM_PLOT)
        result = msgspec.structs.replace(result, picture=str(plot_path))
        insert_analysis(ledger, "realism", result, run.splits, run.inputs)
    return result


def _get_plot_path(workspace: Workspace, output_path: str | Path | None, analysis_id: int) -> Path:
    if output_path is None:
        return workspace.root / "pictures" / f"realism-{analysis_id}.png"
    return Path(output_path)


def _evaluate_realism(workspace: Workspace, subject: str | Path, options: RealismOptions) -> _RealismRun:
    track = workspace.track
    with open_gate(workspace) as gate:
        context, voxels = BuildContext.from_workspace(workspace, gate, CPU), VoxelGrid(track.point_range)
        plan = resolve_frames_plan(context, subject)
        settings = (
            [
                (values, _apply_overrides(plan, overrides, track))
                for values, overrides in ParameterGrid(options.vary, "frames", _MAX_SETTINGS)
            ]
            if options.vary
            else []
        )
        holdout = create_holdout(context, plan, options.reference, options.held_out)
        fit_reference = Reference(holdout.fitting_frames, voxels)
        evaluator = _RealismEvaluator(
            _sample_clouds(holdout.evaluation_frames, track),
            holdout.evaluation_source.name,
            voxels,
            track,
            options.seed_count,
        )

        def build_frames(steps: tuple[Step, ...]) -> tuple[Frames, list[Cloud]]:
            frames = run_frames_stages(context, steps, plan.source_frames, lambda _: fit_reference)
            with add_error_context(plan.recipe.location):
                return frames, finalize_clouds(frames, track, plan.source_frames)

        frames, clouds = build_frames(plan.recipe.steps)
        source_clouds = load_final_clouds(plan.source_frames.select_frames(frames.source_indices))
        floor_clouds = _sample_clouds(holdout.fitting_frames, track)
        subject_score = evaluator.score_clouds(clouds, f"'{subject}'")
        raw_clouds, raw_score = (
            _sample_clouds(plan.source_frames, track),
            None if plan.stages else subject_score,
        )
        if plan.stages and any(is_in_range(cloud, track.point_range).any() for cloud in raw_clouds):
            raw_score = evaluator.score_clouds(raw_clouds, f"'{plan.origin.name}'", subject_score)
        floor_score = evaluator.score_clouds(floor_clouds, f"'{holdout.reference.name}'", subject_score)
        sweep = [
            RealismSetting(values, evaluator.score_clouds(build_frames(steps)[1], str(values), subject_score))
            for values, steps in settings
        ]

    panels = [
        Panel(
            title,
            panel_clouds[len(panel_clouds) // 2],
            compute_uncovered_map(panel_clouds, evaluator.real_counts, voxels),
            score.realism if score else None,
        )
        for title, panel_clouds, score in (
            ("Before", source_clouds, raw_score),
            ("After", clouds, subject_score),
            ("Real", floor_clouds, floor_score),
        )
    ]
    png = render_panels(panels, track)
    subject_headroom, real_headroom = (
        compute_realism_headroom(track, score.distances) for score in (subject_score, floor_score)
    )
    result = RealismResult(
        subject=str(subject),
        split=holdout.evaluation_source.name,
        notes=context.log.notes,
        reference=holdout.reference.name,
        fitted_frames=len(holdout.fitting_frames),
        held_out_frames=min(len(holdout.evaluation_frames), track.frame_count),
        transforms=[*map(str, frames.transforms)],
        raw=raw_score,
        frames=subject_score,
        floor=floor_score,
        gap_closed=_compute_gap_closed(raw_score, floor_score) if raw_score else None,
        headroom={
            name: DistanceLoss(loss.realism, loss.share, real_headroom[name].realism)
            for name, loss in subject_headroom.items()
        },
        sweep=sweep,
    )

    split_uses = {
        holdout.evaluation_source.digest: SplitUse(
            holdout.evaluation_source.name, holdout.evaluation_source.digest, bool(sweep)
        )
    }
    split_uses[holdout.reference.digest] = SplitUse(
        holdout.reference.name, holdout.reference.digest, bool(plan.references)
    )
    inputs = merge_inputs(
        merge_inputs(plan.inherited_digests, get_input_digests(holdout.reference)),
        get_input_digests(holdout.evaluation_source),
    )
    return _RealismRun(result, png, list(split_uses.values()), inputs)


class _RealismEvaluator:
    def __init__(
        self, real_clouds: list[Cloud], name: str, voxels: VoxelGrid, track: Track, seed_count: int
    ) -> None:
        self._real_points = sort_along_curve(real_clouds, track)
        self._voxels, self._track, self._seed_count = voxels, track, seed_count
        self.real_counts = count_points_per_cell(real_clouds, voxels)
        if not self.real_counts.any():
            raise InputError(
                f"The held-out frames of '{name}' have no point in the track's range. Use other frames."
            )

    def score_clouds(
        self, clouds: list[Cloud], name: str, subject: RealismScore | None = None
    ) -> RealismScore:
        _log.info("Scoring %s under %d seeds", name, self._seed_count)
        with add_error_context(name):
            runs = score_by_seed(clouds, self._real_points, self._track, self._seed_count)
        scores = [run[formula.REALISM] for run in runs]
        differences = [
            score - subject_score
            for score, subject_score in zip(scores, subject.by_seed if subject else scores, strict=True)
        ]
        distances = {key: fmean(run[key] for run in runs) for key in formula.DISTANCES}
        uncovered_fraction = float(compute_uncovered_map(clouds, self.real_counts, self._voxels).sum())
        return RealismScore(
            fmean(scores),
            stdev(scores),
            scores,
            distances,
            fmean(differences),
            _compute_standard_error(differences),
            uncovered_fraction,
        )


def _compute_gap_closed(raw: RealismScore, floor: RealismScore) -> float | None:
    gaps = [
        floor_score - raw_score for floor_score, raw_score in zip(floor.by_seed, raw.by_seed, strict=True)
    ]
    return -raw.difference / fmean(gaps) if fmean(gaps) > 2 * _compute_standard_error(gaps) else None


def _compute_standard_error(values: list[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def _sample_clouds(frames: Frames, track: Track) -> list[Cloud]:
    """Return as many frames as the server scores, evenly spaced."""
    return load_final_clouds(frames.select_frames(sample_evenly(range(len(frames)), track.frame_count)))


def _apply_overrides(
    plan: FramesPlan, overrides: dict[str, dict[str, Any]], track: Track
) -> tuple[Step, ...]:
    ops = [step.op for step in plan.recipe.steps]
    for op in overrides:
        if source_keys := STAGES[op].named_inputs.keys() & overrides[op]:
            raise InputError(
                f"--vary cannot change {op}.{source_keys.pop()}. Run once for each, with --reference."
            )
        if ops.count(op) != 1:
            cause = "more than one" if op in ops else "no"
            fix = "Give a recipe with one." if op in ops or not ops else suggest_closest_match(op, ops)
            raise InputError(f"--vary: {plan.recipe.location} has {cause} '{op}'. {fix}")
    return tuple(
        replace(
            load_step(step.to_dict() | overrides.get(step.op, {}), "--vary", track, STAGES, "frames"),
            location=step.location,
        )
        for step in plan.recipe.steps
    )
