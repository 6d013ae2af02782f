"""The text of the disclosure, shared by the report and the plain-text output."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.report.accesses import AccessSummary
from engine.report.dependencies import SourceDependency
from engine.report.derived import DerivedBoxSummary
from engine.report.disclosure import AnalysedSplit, Disclosure
from engine.report.guard_results import GuardCheckSummary
from engine.report.path_redaction import strip_directories
from guards.errors import format_count

SIMULATED_NOTICE = (
    "This is the practice track. Its data and scores are simulated, and do not predict real results."
)


class Paragraph(NamedTuple):
    text: str
    items: Sequence[str] = ()


def build_sections(disclosure: Disclosure) -> dict[str, list[Paragraph]]:
    """Return the disclosure's paragraphs by section heading."""
    return {
        "Real data": [
            *_describe_provenance(disclosure),
            *_describe_reads(disclosure),
            *_describe_lineage_gaps(disclosure),
        ],
        "Guards": list(_describe_guards(disclosure)),
        "Synthetic frames": list(_describe_frames(disclosure)),
        "Derived boxes": list(_describe_derived_boxes(disclosure)),
        "Selection by uploads": list(_describe_selection(disclosure)),
    }


def format_disclosure(disclosure: Disclosure) -> str:
    """Format the disclosure with one line per paragraph, so that it can be pasted into any editor."""
    blocks = [
        f"Disclosure of {disclosure.team}, track {disclosure.track}",
        *([SIMULATED_NOTICE] if disclosure.simulated else []),
    ]
    if disclosure.submission:
        blocks.append(
            f"Submission: '{disclosure.submission}', {disclosure.chosen_as}. "
            f"Zip SHA-256: {disclosure.zip_sha256}."
        )
    for number, (heading, paragraphs) in enumerate(build_sections(disclosure).items(), 1):
        blocks.append(f"{number}. {heading}")
        blocks += ["\n- ".join([text, *items]) for text, items in paragraphs]
    return strip_directories("\n\n".join(blocks))


def _describe_provenance(disclosure: Disclosure) -> Iterator[Paragraph]:
    provenance = disclosure.rests_on
    if refused_parts := disclosure.guards.refused_parts:
        yield Paragraph(
            "The lineage check FAILED, so this submission must not be entered:", [*refused_parts.values()]
        )
    if disclosure.submission is None:
        yield Paragraph("There is no submission yet, so this disclosure covers only the workspace.")
    elif provenance.real:
        yield Paragraph(
            "The submission's lineage includes this real data:", [*map(_format_dependency, provenance.real)]
        )
    else:
        yield Paragraph("The submission's lineage includes no real data.")
    if provenance.training:
        yield Paragraph(
            "Its recorded training data, all declared synthetic:",
            [*map(_format_dependency, provenance.training)],
        )
    if provenance.statements:
        yield Paragraph("Its sources disclose:", provenance.statements)


def _format_dependency(dependency: SourceDependency) -> str:
    uses = "; ".join(f"{use} ({', '.join(parts)})" for use, parts in dependency.uses.items())
    return (
        f"'{dependency.source}' ({dependency.frames or 'from another workspace, not checked here'}): {uses}."
    )


def _describe_reads(disclosure: Disclosure) -> Iterator[Paragraph]:
    if disclosure.accesses:
        yield Paragraph(
            "All reads of real frames that the gate allowed, including those unrelated to the submission. An "
            "import also stores any labels supplied with its frames.",
            _format_accesses(disclosure.accesses),
        )
    else:
        yield Paragraph("The gate has allowed no read of a real frame.")
    if disclosure.splits:
        yield Paragraph("Splits used by analyses:", [*map(_format_split, disclosure.splits)])


def _format_accesses(accesses: list[AccessSummary]) -> list[str]:
    purposes_by_read: dict[str, dict[str, None]] = {}
    for access in accesses:
        description = f"{access.read.capitalize()} of {access.origin} ({access.frames})"
        purposes_by_read.setdefault(description, {})[access.purpose] = None
    return [f"{description}: {', '.join(purposes)}." for description, purposes in purposes_by_read.items()]


def _format_split(split: AnalysedSplit) -> str:
    kind = split.kind or "outside the workspace: scores entered manually, frames not checked by the gate"
    fitted = f"{split.fitted:,} of them" if split.fitted else "none"
    return (
        f"'{split.split}' ({kind}): {format_count(split.analyses, 'analysis', 'analyses')}; "
        f"{fitted} fitted parameters."
    )


def _describe_lineage_gaps(disclosure: Disclosure) -> Iterator[Paragraph]:
    gaps = [f"{gap} ({', '.join(parts)})." for gap, parts in disclosure.rests_on.untraced.items()]
    yield Paragraph(
        "Not recorded in the ledger:", [*gaps, "Any use of real data outside this workspace's commands."]
    )


def _describe_guards(disclosure: Disclosure) -> Iterator[Paragraph]:
    guards = disclosure.guards
    text = f"The gate refuses forbidden frames by id, with a current margin of {guards.margin:,}."
    if guards.nearest_allowed is not None:
        text += (
            " Excluding fingerprinting, and inference and post-processing on test frames, the minimum id "
            f"distance between an allowed frame and a forbidden one is {guards.nearest_allowed:,}."
        )
    yield Paragraph(text)
    yield Paragraph(
        f"{guards.coverage} Only fingerprinted frames are detected after renaming. "
        f"{format_count(guards.self_tests, 'set')} of fingerprints passed the self-test."
    )
    if guards.checks:
        yield Paragraph(
            "Checks on the submission and its dependencies:", [*map(_format_check, guards.checks)]
        )
    if guards.refused:
        yield Paragraph("The gate refused these reads:", _format_accesses(guards.refused))
    else:
        yield Paragraph("The gate has refused no read.")
    yield Paragraph("Failed checks:" if guards.failures else "No failed check is recorded.", guards.failures)


def _format_check(check: GuardCheckSummary) -> str:
    result = {True: "passed", False: "FAILED", None: "no check is recorded"}[check.passed]
    stale = ", but the margin or the fingerprints changed after the check" if check.stale else ""
    return f"{check.subject}, {check.guard}: {result}{stale}."


def _describe_frames(disclosure: Disclosure) -> Iterator[Paragraph]:
    if (representation := disclosure.representation) is None:
        yield Paragraph("There are no synthetic frames yet.")
        return
    yield Paragraph(representation.statement)
    if representation.transforms:
        yield Paragraph(
            "Each submitted frame derives from one synthetic frame, which was, in order:",
            representation.transforms,
        )


def _describe_derived_boxes(disclosure: Disclosure) -> Iterator[Paragraph]:
    if disclosure.derived:
        lines = [_format_derived_class(name, derived) for name, derived in disclosure.derived.items()]
        yield Paragraph("These boxes are copies of detections of another class:", lines)
    else:
        yield Paragraph("No box is recorded as a copy from another class.")
    contributions = [derived.contribution for derived in disclosure.derived.values() if derived.contribution]
    if len(contributions) > 1:
        yield Paragraph(
            f"The measured contributions total {sum(gain.mean_ap for gain in contributions):+.4f} mAP and "
            f"{sum(gain.combined for gain in contributions):+.4f} combined score."
        )
    yield Paragraph(
        "Only copies made by the engine are marked. It cannot detect copies in imported detections or zips."
    )


def _format_derived_class(class_name: str, derived: DerivedBoxSummary) -> str:
    donors = " and ".join(f"{count:,} from {donor}" for donor, count in derived.donors.items())
    prefix = f"{class_name}: {donors}, of {format_count(derived.boxes, 'box', 'boxes')}."
    if not derived.scored:
        return f"{prefix} The class has no ground truth, so they do not affect the score."
    if (gain := derived.contribution) is None:
        baseline = f"{class_name} built without the stages that copy boxes"
        required_uploads = (
            baseline if derived.measured else f"this submission and, unless it is measured, {baseline}"
        )
        return (
            f"{prefix} Their contribution is unmeasured. To measure it, upload and record {required_uploads}."
        )
    baseline_origin = f"measured in '{gain.against}'" if gain.against else "no boxes"
    return (
        f"{prefix} The server's AP is {gain.ap_without:.4f} without them ({baseline_origin}) and "
        f"{gain.ap_with:.4f} with them: {gain.ap:+.4f} AP, {gain.mean_ap:+.4f} mAP and "
        f"{gain.combined:+.4f} combined score."
    )


def _describe_selection(disclosure: Disclosure) -> Iterator[Paragraph]:
    counts = disclosure.selection
    if counts.uploads:
        invalid = f" A control changed in {counts.invalid:,} of those scored." if counts.invalid else ""
        yield Paragraph(
            f"{format_count(counts.uploads, 'upload')} informed the selection: {counts.scored:,} scored and "
            f"{counts.rejected:,} rejected.{invalid} They contained "
            f"{format_count(counts.frame_sets, 'distinct set')} of synthetic frames."
        )
    else:
        yield Paragraph("No upload is recorded.")
    if counts.scored:
        variants = ", ".join(f"{name} {count:,}" for name, count in counts.variants.items())
        yield Paragraph(f"Distinct variants that the server measured: {variants}.")
    if max(counts.variants.values(), default=0) > 1:
        yield Paragraph(
            "Selecting variants by their scores overfits the test set, especially in small classes."
        )
    superseded = (
        f" They exclude {format_count(counts.set_aside, 'superseded upload')}." if counts.set_aside else ""
    )
    yield Paragraph(f"These counts cover all recorded uploads, and no unrecorded ones.{superseded}")
