"""Commands that set up a workspace and its guards."""

from pathlib import Path

import click

from engine.cli.framework import PATH, CommandOutput, columns_option, command, main, open_workspace
from engine.cli.printers import print_guard_audit, print_init_result, print_status


@command(main)
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--kit", required=True, type=PATH, help="The starting kit, as a directory or a zip.")
@click.option("--team", required=True, help="Your team's name, for the declaration.")
@columns_option
def init(directory: Path, kit: Path, team: str, columns: int | None) -> CommandOutput:
    """Create a workspace for one track.

    \b
    engine init lumpi --kit starting_kit.zip --team "My team"
    """
    from engine.operations.init_workspace import init
    from engine.workspace.access_control import get_fingerprint_coverage

    workspace = init(directory, kit, team, columns=columns)
    result = {
        "workspace": str(workspace.root),
        "track": workspace.track.name,
        "fingerprints": get_fingerprint_coverage(workspace),
    }
    return CommandOutput(result, print_init_result)


@command(main)
def status() -> CommandOutput:
    """Show best scores, remaining quota and pending uploads."""
    from engine.submission.results.status import status

    return CommandOutput(status(open_workspace()), print_status)


@command(main)
@click.argument("role")
@click.argument("source")
@click.option("--class", "class_name", help="Bind it for this class only.")
def bind(role: str, source: str, class_name: str | None) -> CommandOutput:
    """Assign a source to a role that recipes refer to.

    ROLE is detector, twin or real.

    \b
    engine bind detector run7
    engine bind detector dens1 --class Bicycle
    """
    config = open_workspace().bind(role, source, class_name)
    scope = f" for {class_name}" if class_name else ""
    return CommandOutput(
        {"roles": config.roles}, lambda _: click.echo(f"'{source}' is now the {role}{scope}.")
    )


@main.group()
def guard() -> None:
    """Fingerprint forbidden frames, and audit real sources."""


@command(guard)
@click.argument("sequence", type=PATH)
@columns_option
def fingerprint(sequence: Path, columns: int | None) -> CommandOutput:
    """Fingerprint the forbidden frames of a raw recording.

    No points are stored.

    \b
    engine guard fingerprint LUMPI/Measurement4/lidar
    """
    from engine.workspace.audit import fingerprint_forbidden

    return CommandOutput(
        fingerprint_forbidden(open_workspace(), sequence, columns=columns), print_guard_audit
    )


@command(guard)
def audit() -> CommandOutput:
    """Self-test the fingerprints, and recheck every real source."""
    from engine.workspace.audit import audit

    return CommandOutput(audit(open_workspace()), print_guard_audit)
