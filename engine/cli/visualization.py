"""The `engine view` command."""

from typing import TYPE_CHECKING, Any

import click

from engine.cli.framework import PATH, CommandOutput, columns_option, command, main, open_optional_workspace
from engine.cli.standalone import synthetic_flag

if TYPE_CHECKING:
    from engine.visualization.view import ViewResult


@command(main)
@click.argument("target", metavar="CLOUD_FILE_OR_NAME")
@click.argument("frame", required=False)
@click.option("--truth", type=PATH, metavar="FILE", help="Labels: predictions.json layout, or a label .txt.")
@click.option("--predictions", metavar="FILE_OR_NAME", help="A file, a detections source or a submission.")
@click.option("--min-score", type=float, help="Hide predictions below this score.")
@click.option("--class", "classes", multiple=True, metavar="CLASS", help="Draw only this class. Repeatable.")
@click.option("--centre", type=(float, float), metavar="X Y", help="Centre of the plot, in metres.")
@click.option(
    "--radius", type=float, metavar="METRES", help="Half the plot's width. Default: the track's range."
)
@click.option(
    "--out", type=PATH, metavar="PNG", help="Default: named after the frame, in the current directory."
)
@click.option("--3d", "window", is_flag=True, help="Open a 3D window. Needs the Open3D extra.")
@columns_option
@synthetic_flag
def view(target: str, frame: str | None, **options: Any) -> CommandOutput:
    """Plot a frame and its boxes from above.

    Labels are filled and predictions are outlined. Give a cloud file, or the name of a source or submission
    and a frame id (default: its first frame).

    \b
    engine view frames/0001.bin --predictions boxes.json --min-score 0.3
    engine view twin 42 --centre 10 -5 --radius 12
    engine view v22 6498 --class Person
    """
    from engine.visualization.view import view

    return CommandOutput(
        view(target, frame, workspace=open_optional_workspace(), **options), _print_view_result
    )


def _print_view_result(result: "ViewResult") -> None:
    click.echo(result.title)
    for heading, counts in (("Truth", result.truth), ("Predictions", result.predictions)):
        if counts is not None:
            click.echo(
                f"{heading}: {', '.join(f'{count:,} {name}' for name, count in counts.items()) or 'none'}"
            )
    if result.out:
        click.echo(f"Wrote {result.out}")
