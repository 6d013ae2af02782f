"""`engine report`: a self-contained HTML page."""

from pathlib import Path

import msgspec

from engine.report.contents import collect_contents
from engine.report.disclosure import Disclosure
from engine.report.rendering import render_page
from engine.workspace.outputs import OutputKind, check_output_file, write_output
from engine.workspace.workspace import Workspace


class ReportResult(msgspec.Struct, frozen=True):
    out: str
    disclosure: Disclosure


def report(
    workspace: Workspace,
    out: str | Path,
    *,
    submission: str | Path | None = None,
    split: str | None = None,
    device: str = "auto",
) -> ReportResult:
    """Write the report of `submission`, a name or a zip, to `out`. See docs/report.md for the default.

    If `split` is given, the submission is first diagnosed on that labelled split.
    """
    out = Path(out)
    check_output_file(out, OutputKind.REPORT)
    contents = collect_contents(workspace, submission, split, device)
    write_output(out, render_page(contents).encode(), OutputKind.REPORT)
    return ReportResult(str(out), contents.disclosure)
