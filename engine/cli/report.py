"""The `engine report` and `engine disclosure` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine.cli.framework import PATH, CommandOutput, command, device_option, main, open_workspace

if TYPE_CHECKING:
    from engine.report.run import ReportResult


@command(main)
@click.option(
    "--out", type=PATH, required=True, metavar="HTML", help="Output file. Replaces only an earlier report."
)
@click.option("--submission", metavar="NAME", help="Default: the same as for `engine disclosure`.")
@click.option("--split", metavar="NAME", help="First diagnose the submission on this labelled split.")
@device_option
def report(out: Path, **options: Any) -> CommandOutput:
    """Write a self-contained HTML report.

    It contains scores, changes and controls, curves, plots, findings and the disclosure.

    \b
    engine report --out report.html
    engine report --out v22.html --submission v22 --split val
    """
    from engine.report.run import report

    return CommandOutput(report(open_workspace(), out, **options), _print_report_result)


@command(main)
@click.argument("submission", required=False)
def disclosure(submission: str | None) -> CommandOutput:
    """Print the disclosure that the rules require.

    SUBMISSION defaults to the latest build of `final` if its parts are still the best, otherwise to the best
    upload, otherwise to the latest submission.

    \b
    engine disclosure > disclosure.txt
    """
    from engine.report.disclosure import disclosure
    from engine.report.disclosure_text import format_disclosure

    return CommandOutput(
        disclosure(open_workspace(), submission),
        lambda disclosure_data: click.echo(format_disclosure(disclosure_data)),
    )


def _print_report_result(result: "ReportResult") -> None:
    disclosure_data = result.disclosure
    subject = (
        f"about '{disclosure_data.submission}', {disclosure_data.chosen_as}"
        if disclosure_data.submission
        else "with no submission yet"
    )
    click.echo(f"Wrote {result.out}, {subject}.")
