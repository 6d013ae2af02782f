"""The `engine demo` command."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine.cli.framework import PATH, CommandOutput, command, device_option, main
from engine.cli.tables import print_table

if TYPE_CHECKING:
    from engine.practice.demo import DemoResult

_SUGGESTED_COMMANDS = {
    "engine status": "the best score of each part",
    "engine diff baseline final-1": "what changed",
    "engine tune final --split real --confirm val": "better stages, for `engine plan`",
    "engine report --out report.html --split val": "the HTML report",
    "engine view val": "a plot of one frame",
    "engine sampling twin --plot sampling.png": "the GA-EIRFS repeat factors",
    "engine build --recipe recipes/surgical.toml": "edit it first to test another change",
    "engine train twin --name longer --val val": "a better detector",
}


@command(main)
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--seed", default=0, show_default=True, help="Seed for the track and for training.")
@click.option("--epochs", default=3, show_default=True, help="Number of training epochs.")
@click.option("--twin-frames", default=400, show_default=True, help="Number of training frames, at least 50.")
@device_option
def demo(directory: Path, **options: Any) -> CommandOutput:
    """Run the whole workflow on a simulated track.

    Trains a detector, uploads and records four experiments, and builds `final`. Takes a few minutes.

    \b
    engine demo demo && cd demo
    """
    from engine.practice.demo import run_demo

    return CommandOutput(run_demo(directory, **options), _print_demo)


def _print_demo(result: "DemoResult") -> None:
    from guards.score_formula import REALISM, get_ap_key
    from guards.track import FRAMES

    click.echo("\nUpload results (all simulated):")
    print_table(
        ("upload", "score", "gain in AP against the baseline"),
        (
            (
                probe.name,
                f"{probe.score_combined:.4f}",
                ", ".join(f"{part} {verdict.gain:+.3f}" for part, verdict in probe.changes.items()),
            )
            for probe in result.probes
        ),
    )
    click.echo("\n`engine build --recipe final` took the best of each part:")
    taken_from = {
        REALISM if part == FRAMES else get_ap_key(part): name for part, name in result.taken_from.items()
    }
    columns = (result.baseline, result.forecast, result.server)
    print_table(
        ("metric", "baseline", "forecast", "server", "taken from"),
        (
            (key, *(f"{column[key]:.6f}" for column in columns), taken_from.get(key, ""))
            for key, value in result.forecast.items()
            if value is not None
        ),
    )
    click.echo(f"\nThe forecast is within {result.largest_difference:.0e} of the server.\n\nTry next:\n")
    activate_script = Path(sys.prefix, "bin", "activate")
    if not shutil.which("engine") and activate_script.exists():
        click.echo(f"  source {shlex.quote(str(activate_script))}")
    click.echo(f"  cd {shlex.quote(result.workspace)}")
    for line, purpose in _SUGGESTED_COMMANDS.items():
        click.echo(f"  {line:<45} # {purpose}")
