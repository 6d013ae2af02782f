"""The `engine history`, `engine ledger` and `engine findings` commands."""

from pathlib import Path
from typing import Any

import click

from engine.cli.framework import CommandOutput, command, main, open_workspace
from engine.cli.ledger_printers import print_abbreviated_rows, print_revisions, print_search_results
from engine.cli.printers import print_finding, print_findings, print_integrity, print_rows
from engine.cli.row_output import add_output_options, export_rows_if_requested

reason_option = click.option("--reason", required=True, help="Reason to store in the ledger.")


@command(main)
def history() -> CommandOutput:
    """List uploads, then submissions that await a score."""
    from engine.operations.ledger_records import history

    return CommandOutput(history(open_workspace()), print_rows)


@main.group()
def ledger() -> None:
    """Query, check, correct and back up the ledger."""


@command(ledger)
@click.argument("query")
@add_output_options
def sql(query: str, format_name: str | None, out: Path | None) -> CommandOutput:
    """Run one read-only SELECT statement.

    \b
    engine ledger sql "SELECT name, kind FROM sources"
    engine ledger sql "SELECT class, count(*) FROM boxes GROUP BY class"
    engine ledger sql "FROM part_verdicts" --out verdicts.parquet
    """
    from engine.operations.ledger_records import sql

    workspace = open_workspace()
    return export_rows_if_requested(workspace, lambda: query, format_name, out) or CommandOutput(
        sql(workspace, query), print_rows
    )


@command(ledger)
@click.argument("name", required=False)
@click.argument("argument", required=False)
@add_output_options
def query(name: str | None, argument: str | None, format_name: str | None, out: Path | None) -> CommandOutput:
    """Run a predefined query.

    Without NAME, lists the available queries.

    \b
    engine ledger query best
    engine ledger query history Person --out person.csv
    engine ledger query lineage v23/Van
    engine ledger query failed
    engine ledger query retracted
    """
    from engine.operations.ledger_records import get_query_sql, query

    workspace = open_workspace()
    return export_rows_if_requested(
        workspace, lambda: get_query_sql(workspace, name, argument), format_name, out
    ) or CommandOutput(query(workspace, name, argument), print_abbreviated_rows)


@command(ledger)
def check() -> CommandOutput:
    """Verify that every stored file is present and unchanged.

    Prints how to rebuild a missing or damaged file.
    """
    from engine.operations.ledger_records import check

    result = check(open_workspace())
    return CommandOutput(result, print_integrity, ok=result.ok)


@command(ledger)
@click.argument("kind", type=click.Choice(["source", "submission", "upload", "fingerprints", "analysis"]))
@click.argument("name", metavar="NAME_OR_NUMBER")
@reason_option
def supersede(kind: Any, name: str, reason: str) -> CommandOutput:
    """Mark an incorrect record as superseded.

    The record stays in the ledger, but is no longer used.

    The frames of a superseded real source are still recognised as real. If they were imported as real by
    mistake, supersede its fingerprints too.

    \b
    engine ledger supersede upload 7 --reason "these were v21's scores"
    """
    from engine.operations.ledger_records import supersede

    return CommandOutput(
        supersede(open_workspace(), kind, name, reason), lambda _: click.echo(f"Superseded {kind} {name}.")
    )


@main.group()
def findings() -> None:
    """Manage findings: numbered notes linked to evidence."""


@command(findings)
@click.argument("text")
@click.option(
    "--evidence", multiple=True, help="A submission, source, component id, finding:N or analysis:N."
)
def add(text: str, evidence: tuple[str, ...]) -> CommandOutput:
    """Add a finding.

    \b
    engine findings add "Re-centring hurts Car" --evidence v23
    """
    from engine.operations.ledger_records import add_finding

    return CommandOutput(add_finding(open_workspace(), text, evidence), print_finding)


@command(findings, "list")
@add_output_options
def list_command(format_name: str | None, out: Path | None) -> CommandOutput:
    """List the latest revision of each finding."""
    from engine.operations.ledger_records import list_findings
    from engine.operations.query_exports import get_findings_sql

    workspace = open_workspace()
    return export_rows_if_requested(
        workspace, lambda: get_findings_sql(workspace), format_name, out
    ) or CommandOutput(list_findings(workspace), print_findings)


@command(findings)
@click.argument("words", nargs=-1, required=True)
@add_output_options
def search(words: tuple[str, ...], format_name: str | None, out: Path | None) -> CommandOutput:
    """List the findings that contain all of WORDS.

    Searches the text, reason and evidence of every revision.

    \b
    engine findings search van keep_both
    """
    from engine.operations.ledger_records import search_findings
    from engine.operations.query_exports import get_findings_sql

    workspace = open_workspace()
    return export_rows_if_requested(
        workspace, lambda: get_findings_sql(workspace, words), format_name, out
    ) or CommandOutput(search_findings(workspace, words), print_search_results)


@command(findings)
@click.argument("number", type=int)
def show(number: int) -> CommandOutput:
    """Show a finding with every revision."""
    from engine.operations.ledger_records import show_finding

    return CommandOutput(show_finding(open_workspace(), number), print_revisions)


@command(findings)
@click.argument("number", type=int)
@click.argument("text")
@reason_option
def correct(number: int, text: str, reason: str) -> CommandOutput:
    """Replace a finding's text. The earlier revision is kept."""
    from engine.operations.ledger_records import correct_finding

    return CommandOutput(correct_finding(open_workspace(), number, text, reason), print_finding)


@command(findings)
@click.argument("number", type=int)
@reason_option
def retract(number: int, reason: str) -> CommandOutput:
    """Retract a finding.

    It keeps its number. Everything that depends on it is listed.
    """
    from engine.operations.ledger_records import retract_finding

    return CommandOutput(retract_finding(open_workspace(), number, reason), print_finding)
