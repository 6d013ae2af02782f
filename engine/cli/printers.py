"""Terminal output for command results. User-supplied text is printed verbatim, never as markup."""

import shlex
from typing import TYPE_CHECKING, Any

from click import echo

from engine.cli.tables import format_fixed, format_signed, print_table
from guards.errors import format_truncated_list

if TYPE_CHECKING:
    from engine.datasets.imports.source_storage import ImportResult
    from engine.operations.score import LocalScores
    from engine.stages.catalogue import StageDescription
    from engine.submission.build.run import BuildResult
    from engine.submission.results.diff import DiffResult
    from engine.submission.results.forecast import Forecast
    from engine.submission.results.record import RecordResult
    from engine.submission.results.status import Status
    from engine.submission.results.validate import ZipValidationResult
    from engine.workspace.audit import GuardAuditResult
    from ledger.findings import Finding
    from ledger.integrity import IntegrityResult

_ID_DIGITS = 10
_MAX_AWAITING_PRINTED = 8


def print_init_result(result: dict[str, Any]) -> None:
    echo(f"Made a workspace for {result['track']} in {result['workspace']}.\n{result['fingerprints']}")
    echo("Next: change into it, and see `engine import --help`.")


def print_import_result(result: "ImportResult") -> None:
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in result.counts.items())
    echo(f"{'Imported' if result.new else 'Already had'} '{result.name}' ({result.kind}): {counts}.")


def print_status(result: "Status") -> None:
    echo(f"{result.team}, {result.track}")
    best = result.best
    if best:
        echo(f"Best score: {best.score_combined:.4f} ({best.name})")
    elif result.scored_uploads:
        echo(f"Scored uploads: {result.scored_uploads}. No usable one has a combined score.")
        echo("`engine history` shows each upload's mAP and realism, where known.")
    else:
        echo("No score has been recorded yet.")
    if result.best_mix is not None:
        echo(f"The best parts together: {result.best_mix:.4f} (engine build --recipe final)")
    print_table(
        ("part", "best", "component", "measured in"),
        (
            (part, format_fixed(best_part.score), best_part.component[:_ID_DIGITS], best_part.submission)
            if best_part
            else (part, None, None, None)
            for part, best_part in result.best_parts.items()
        ),
    )
    echo(f"Uploads left: {result.uploads_left_today} today (UTC), {result.uploads_left_in_all} in all")
    echo(
        "Awaiting a score: "
        f"{format_truncated_list(result.awaiting_score, _MAX_AWAITING_PRINTED) or 'nothing'}"
    )
    if result.invalid_attributions:
        echo(f"Not counted, because a control moved: {format_truncated_list(result.invalid_attributions)}")


def print_build_result(result: "BuildResult") -> None:
    echo(f"Built '{result.name}': {result.zip} (valid)")
    print_table(
        ("part", "how", "from", "size", "component", "derived"),
        (
            (part, summary.how, summary.source, f"{summary.size:,}", summary.component[:_ID_DIGITS],
             ", ".join(f"{count:,} from {donor}" for donor, count in summary.derived.items()))
            for part, summary in result.parts.items()
        ),
    )  # fmt: skip
    if result.base:
        echo(
            f"Changed against '{result.base}': {', '.join(result.changed) or 'nothing'}. "
            "Carried parts are byte-identical."
        )
    if transforms := result.representation.transforms:
        echo(f"Each frame was {'; '.join(transforms)}.")
    echo(result.representation.statement)
    for dataset in result.representation.to_align:
        align_command = shlex.join(["engine", "align", dataset, "--like", result.name, "--name", "NAME"])
        echo(f"To fix that, train on the dataset that `{align_command}` makes,")
        echo("and build after `engine bind detector NEW_DETECTOR`.")
    echo()
    print_forecast(result.forecast)


def print_forecast(result: "Forecast") -> None:
    from guards.score_formula import get_ap_key

    if result.exact:
        echo("Forecast: exact, to the recorded precision")
    else:
        echo(
            "Forecast: a range, because the server has not measured these parts: "
            f"{', '.join(result.unmeasured)}"
        )
    measured_in = {get_ap_key(part): name for part, name in result.measured_in.items()}
    measured_in["score_realism"] = result.measured_in.get("frames", "")
    rows = []
    for key, value in result.scores.items():
        if key in result.range:
            text = format_fixed(value, 8 if key == "MMD" else 4) or "{:.4f} to {:.4f}".format(
                *result.range[key]
            )
            rows.append((key, text, measured_in.get(key, "")))
    print_table(("metric", "forecast", "measured in"), rows)
    for name, estimate in result.estimated.items():
        echo(
            f"{name} is estimated, not bounded: {estimate.local_gain:+.4f} on '{estimate.split}' against "
            f"'{estimate.against}', at transfer rates of {estimate.rates}."
        )
    if result.unknown:
        echo(f"No forecast is available for: {', '.join(result.unknown)}.")
    if set(result.unknown) - {"frames"}:
        echo("A class gets a narrower range from `engine measure`, once `engine transfer` has its rates.")


def print_record_result(result: "RecordResult") -> None:
    if not result.accepted:
        echo(f"Upload {result.upload}: '{result.submission}' was rejected: {result.error_message}")
        return
    combined = format_fixed(result.scores.get("score_combined"))
    echo(f"Upload {result.upload}: '{result.submission}'" + (f" scored {combined}" if combined else ""))
    print_table(
        ("part", "role", "score", "gain", "against", "verdict"),
        (
            (
                part,
                outcome.role,
                format_fixed(outcome.score),
                format_signed(outcome.gain),
                outcome.against,
                outcome.verdict + ", within the noise" * outcome.within_noise,
            )
            for part, outcome in result.parts.items()
        ),
    )
    for label, is_kept in (("Kept for `final`", True), ("Dropped", False)):
        if parts := [part for part, outcome in result.parts.items() if outcome.kept is is_kept]:
            echo(f"{label}: {', '.join(parts)}")
    if result.moved:
        echo(
            f"The attribution is invalid, and these values will not feed `final`: {'; '.join(result.moved)}."
        )
        echo("If this record or the earlier one is mistaken, record it again with --supersede REASON.")


def print_validation(result: "ZipValidationResult") -> None:
    echo("Valid." if result.valid else f"Not valid. Problems: {len(result.problems)}")
    for problem in result.problems:
        echo(f"  [{problem.effect}] {problem}")


def print_diff(result: "DiffResult") -> None:
    def format_change(first: Any, second: Any) -> Any:
        return first if first == second else f"{first or '?'} -> {second or '?'}"

    print_table(
        ("part", "status", "size", "measured", "detail"),
        (
            (
                part,
                part_diff.status,
                format_change(*(f"{size:,}" for size in part_diff.sizes)),
                format_change(*map(format_fixed, part_diff.scores)),
                part_diff.detail,
            )
            for part, part_diff in result.parts.items()
        ),
    )


def print_local_scores(result: "LocalScores") -> None:
    from guards.score_formula import get_ap_key

    tie_ranges = {
        get_ap_key(name): f"{low:.6f} to {high:.6f}"
        for name, (low, high) in result.tie_range.items()
        if low < high
    }
    rows = [
        (key, format_fixed(value, 8 if "MMD" in key else 6), tie_ranges.get(key, ""))
        for key, value in result.scores.items()
    ]
    print_table(("metric", "value", "over all orders of ties" if tie_ranges else ""), rows)


def print_guard_audit(result: "GuardAuditResult") -> None:
    echo(f"{result.coverage}\nStored fingerprint sets that passed the self-test: {result.self_tested}")
    echo(f"Real sources found free of forbidden frames: {', '.join(result.sources) or 'there are none'}")


def print_integrity(result: "IntegrityResult") -> None:
    echo(f"All {result.files} files are intact." if result.ok else "\n".join(result.problems))


def print_rows(result: list[Any]) -> None:
    import msgspec

    records = msgspec.to_builtins(result)
    if records:
        print_table(list(records[0]), (list(record.values()) for record in records))
    else:
        echo("No rows.")


def print_fields(result: Any) -> None:
    for name in result.__struct_fields__:
        value = getattr(result, name)
        echo(f"{name}: {' '.join(f'{number:.5f}' for number in value) if isinstance(value, list) else value}")


def print_finding(result: "Finding") -> None:
    from ledger.findings import abbreviate_evidence

    evidence = f" [{', '.join(map(abbreviate_evidence, result.evidence))}]" if result.evidence else ""
    state = f" ({'retracted' if result.retracted else 'corrected'}: {result.reason})" if result.reason else ""
    echo(f"Finding {result.number}: {result.text}{evidence}{state}")


def print_findings(result: list["Finding"]) -> None:
    for finding in result:
        print_finding(finding)
    if not result:
        echo("No findings yet.")


def print_stages(result: list["StageDescription"]) -> None:
    for entry in result:
        echo(f"{entry.op} ({entry.kind}): {entry.description.splitlines()[0]}")
        for key in entry.keys:
            echo(f"    {key.name} = {key.default}: {key.meaning}")
