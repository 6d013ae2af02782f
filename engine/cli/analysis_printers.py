"""Terminal output for analyses."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from click import echo

from engine.cli.tables import format_fixed, format_signed, print_table
from guards.errors import format_count, format_truncated_list

if TYPE_CHECKING:
    from engine.experiments.analysis.calibration import CalibrationResult
    from engine.experiments.analysis.diagnosis import DiagnosisResult
    from engine.experiments.analysis.measurement import MeasurementResult
    from engine.experiments.analysis.recipe_audit import RecipeAuditResult
    from engine.experiments.analysis.split_audit import SplitAuditResult
    from engine.experiments.analysis.storage import AnalysisResult
    from engine.experiments.realism.analysis import RealismResult, RealismScore
    from engine.experiments.tuning.run import TuningResult
    from ledger.analyses import StoredAnalysis

_MAX_SETTINGS_PRINTED = 5


def format_stages(stages: Iterable[Mapping[str, Any]]) -> str:
    def format_stage(stage: Mapping[str, Any]) -> str:
        values = {
            key: ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            for key, value in stage.items()
        }
        return " ".join([values.pop("op"), *(f"{key}={value}" for key, value in values.items())])

    return "; ".join(map(format_stage, stages)) or "no stage"


def print_heading(result: "AnalysisResult") -> None:
    echo(f"Analysis {result.analysis}: '{result.subject}' on '{result.split}'")


def print_diagnosis(result: "DiagnosisResult") -> None:
    print_heading(result)
    recall_columns = ("recall", "at 0.25", "median IoU")
    print_table(
        ("class", "labels", "AP", *recall_columns, "size", "z", "yaw", "centre", "main loss"),
        (
            (name, diagnosis.labels, format_fixed(diagnosis.ap),
             *(format_fixed(value, 2)
               for value in (diagnosis.recall, diagnosis.loose_recall, diagnosis.median_iou)),
             *(format_signed(gain, 3) for gain in diagnosis.corrected.values()),
             diagnosis.main_loss)
            for name, diagnosis in result.classes.items()
        ),
    )  # fmt: skip
    echo("size, z, yaw, centre: the AP gained by correcting only that error.\n")
    print_table(
        ("label", "class of best-scoring box"),
        (
            (
                name,
                ", ".join(
                    f"{predicted_class} {count / diagnosis.labels:.0%}"
                    for predicted_class, count in diagnosis.confusion.items()
                ),
            )
            for name, diagnosis in result.classes.items()
        ),
    )


def print_calibration(result: "CalibrationResult") -> None:
    from recipes.writer import format_stage

    print_heading(result)
    print_table(
        ("class", "pairs", "length", "width", "height", "dz", "AP gain on this split"),
        (
            (name, calibration.pairs,
             *(format_fixed(getattr(calibration.bias, dimension, None), 3)
               for dimension in ("length", "width", "height")),
             format_signed(calibration.bias.dz if calibration.bias else None, 3), calibration.gain)
            for name, calibration in result.classes.items()
        ),
    )  # fmt: skip
    for name, calibration in result.classes.items():
        if calibration.stage:
            echo(f"{name}: {format_stage(calibration.stage)}")
    if result.recipe:
        echo(f"Wrote {result.recipe}")


def print_recipe_audit(result: "RecipeAuditResult") -> None:
    print_heading(result)
    rows: list[tuple[Any, ...]] = []
    for name, audit in result.classes.items():
        source = f"from {audit.source or 'nothing'}"
        rows.append(
            (name, source, "", "", format_fixed(audit.source_ap), audit.source_boxes, audit.source_found, "")
        )
        rows += [
            ("", format_stages([stage.stage]), format_signed(stage.alone), stage.left_out,
             format_fixed(stage.cumulative), stage.boxes, stage.found, "HURTS" * stage.hurts)
            for stage in audit.stages
        ]  # fmt: skip
    print_table(("class", "stage", "alone", "left out (95%)", "cumulative AP", "boxes", "hits", ""), rows)


def print_split_audit(result: "SplitAuditResult") -> None:
    echo(f"Analysis {result.analysis}: '{result.split}', {result.frames} labelled frames")
    print_table(
        ("class", "labels", "per frame", "hidden set", "median size", "implausible", "empty"),
        (
            (name, audit.labels, format_fixed(audit.per_frame, 2), format_fixed(audit.hidden_per_frame, 2),
             audit.median_size and " x ".join(f"{size_m:.2f}" for size_m in audit.median_size),
             audit.implausible, audit.empty)
            for name, audit in result.classes.items()
        ),
    )  # fmt: skip
    for name, audit in result.classes.items():
        for fault in audit.faults:
            echo(f"{name}: {fault}.")
    for overlap in result.overlaps:
        echo(
            f"{overlap.same_frames} frames are in '{overlap.dataset}', and {overlap.near_frames} more within "
            f"a second of it. That dataset was used to fit {format_truncated_list(overlap.used_for, 10)}."
        )
    if result.sound:
        echo("No fault was found.")


def print_tuning(result: "TuningResult") -> None:
    print_heading(result)
    print_table(
        ("class", "settings", "search gain", f"AP on {result.confirm}", "gain (95%)", "outcome"),
        (
            (
                name,
                tuning.settings,
                format_signed(tuning.search_gain.value),
                format_fixed(tuning.ap_before),
                tuning.gain,
                tuning.outcome,
            )
            for name, tuning in result.classes.items()
        ),
    )
    for name, tuning in result.classes.items():
        if tuning.outcome != "nothing better":
            echo(f"{name}: {format_stages(tuning.stages)}")
        if best_settings := tuning.best_settings[:_MAX_SETTINGS_PRINTED]:
            header = (*best_settings[0].values, f"{name} AP on {result.split}")
            print_table(
                header, ((*setting.values.values(), format_fixed(setting.ap)) for setting in best_settings)
            )
    if result.recipe:
        echo(f"Wrote {result.recipe}")
    if result.queued:
        echo(f"Queued {format_count(len(result.queued), 'hypothesis', 'hypotheses')}. Next: engine plan")


def print_measurement(result: "MeasurementResult") -> None:
    print_heading(result)
    print_table(("class", "AP"), ((name, format_fixed(ap)) for name, ap in result.ap.items()))


def print_realism(result: "RealismResult") -> None:
    print_heading(result)
    echo(
        f"{format_count(result.fitted_frames, 'frame')} of '{result.reference}' to fit on, "
        f"{result.held_out_frames} held out, {len(result.frames.by_seed)} seeds."
    )
    if result.transforms:
        echo(f"Each frame was {'; '.join(result.transforms)}.")
    rows = [("before any stage", result.raw)] if result.transforms and result.raw else []
    rows += [(result.subject, result.frames), ("real frames (the floor)", result.floor)]
    rows += [
        (" ".join(f"{key}={value}" for key, value in entry.values.items()), entry.scored)
        for entry in result.sweep
    ]
    echo()
    print_table(
        ("frames", "realism", "seed sd", "difference", "std error", *result.frames.distances, "unreachable"),
        ((name, *_format_realism_cells(entry, entry is result.frames)) for name, entry in rows),
    )
    if result.transforms and result.gap_closed is not None:
        echo(f"The stages close {result.gap_closed:.0%} of the gap to the floor.")
    echo()
    print_table(
        ("metric", "score lost", "share", "lost by real frames"),
        (
            (name, format_fixed(entry.lost), f"{entry.share:.0%}", format_fixed(entry.lost_by_real))
            for name, entry in result.headroom.items()
        ),
    )
    echo(f"\nA difference under two standard errors is not significant.\nFrames and maps: {result.picture}")


def _format_realism_cells(scored: "RealismScore", is_subject: bool) -> list[str | None]:
    difference_cells = (
        [None, None] if is_subject else [format_signed(scored.difference), format_fixed(scored.error)]
    )
    distances = (
        format_fixed(distance, 5 if key == "MMD" else 3) for key, distance in scored.distances.items()
    )
    return [
        format_fixed(scored.realism),
        format_fixed(scored.spread),
        *difference_cells,
        *distances,
        f"{scored.unreachable:.1%}",
    ]


def print_analyses(result: list["StoredAnalysis"]) -> None:
    if not result:
        echo("No analyses yet.")
        return
    print_table(
        ("analysis", "kind", "subject", "splits", "when (UTC)", ""),
        (
            (analysis.id, analysis.kind, analysis.subject, ", ".join(use.split for use in analysis.splits),
             f"{analysis.created_at:%Y-%m-%d %H:%M}", "" if analysis.counts else "excluded")
            for analysis in result
        ),
    )  # fmt: skip


def print_stored_analysis(result: dict[str, Any]) -> None:
    import msgspec

    from engine.experiments.analysis.calibration import CalibrationResult
    from engine.experiments.analysis.diagnosis import DiagnosisResult
    from engine.experiments.analysis.measurement import MeasurementResult
    from engine.experiments.analysis.recipe_audit import RecipeAuditResult
    from engine.experiments.analysis.split_audit import SplitAuditResult
    from engine.experiments.realism.analysis import RealismResult
    from engine.experiments.tuning.run import TuningResult

    printers: dict[str, tuple[Any, Any]] = {
        "diagnose": (DiagnosisResult, print_diagnosis),
        "calibrate": (CalibrationResult, print_calibration),
        "audit recipe": (RecipeAuditResult, print_recipe_audit),
        "audit split": (SplitAuditResult, print_split_audit),
        "tune": (TuningResult, print_tuning),
        "measure": (MeasurementResult, print_measurement),
        "realism": (RealismResult, print_realism),
    }
    result_type, printer = printers[result["kind"]]
    printer(msgspec.convert(result, result_type))
    for note in result["notes"]:
        echo(f"Note: {note}", err=True)
