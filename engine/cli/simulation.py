"""The `engine simulate` and `engine practice` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine.cli.framework import PATH, CommandOutput, command, main, open_workspace
from engine.cli.imports import drop_option, name_option, rename_option
from engine.cli.tables import print_table
from guards.errors import format_count

if TYPE_CHECKING:
    from engine.practice.create import PracticeResult
    from engine.practice.server import PracticeUploadResult
    from engine.simulation.output import GenerationResult

seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Random seed."
)
jobs_option = click.option("--jobs", type=click.IntRange(1), help="Number of threads. Default: one per core.")


def _parse_class_numbers(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, float]:
    """Parse a repeated CLASS=NUMBER option. A number without a class gets the key "*"."""
    try:
        parsed = {
            key.strip() or "*": float(text) for key, _, text in (value.rpartition("=") for value in values)
        }
    except ValueError:
        parsed = {}
    if len(parsed) < len(values):
        raise click.BadParameter(f"expected {option.metavar}, with a decimal point, once for each class.")
    return parsed


count_option = click.option(
    "--count",
    "counts",
    multiple=True,
    callback=_parse_class_numbers,
    metavar="CLASS=N",
    help="Mean number of objects of a class per frame.",
)


def _add_simulation_options(function: Callable[..., CommandOutput]) -> Callable[..., CommandOutput]:
    options = (
        name_option,
        click.option("--site", metavar="NAME_OR_FILE", help="Site statistics, from `engine site fit`."),
        click.option("--rig", metavar="NAME_OR_FILE", help="Sensor rig: lumpi, hdl64 or a .toml file."),
        seed_option,
        click.option("--out", type=PATH, metavar="DIR", help="Default: datasets/NAME in the workspace."),
        jobs_option,
    )
    for option in reversed(options):
        function = option(function)
    return function


@main.group()
def simulate() -> None:
    """Generate training data by ray casting.

    Repeat an interrupted command to resume it.
    """


@command(simulate)
@click.option("--frames", required=True, type=click.IntRange(1), help="Number of frames.")
@click.option(
    "--layout",
    type=click.Choice(["junction", "street"]),
    default="junction",
    show_default=True,
    help="Scene type. street requires a vehicle-mounted rig.",
)
@click.option(
    "--points", type=click.IntRange(1), help="Crop each frame and subsample it to this many points."
)
@count_option
@_add_simulation_options
def scenes(**options: Any) -> CommandOutput:
    """Generate junction or street scenes without a twin.

    The scenes contain all seven classes.

    \b
    engine simulate scenes --name town --frames 2000 --points 50000
    engine simulate scenes --name drive --frames 500 --rig hdl64 --layout street
    """
    from engine.simulation.scenes_command import simulate_scenes

    return CommandOutput(simulate_scenes(open_workspace(), **options), _print_simulation_result)


@command(simulate)
@click.argument("twin")
@count_option
@click.option(
    "--assume-empty", is_flag=True, help="Assume that the twin's unlabelled frames contain no objects."
)
@_add_simulation_options
def insert(**options: Any) -> CommandOutput:
    """Insert people, cyclists and motorcyclists into a twin.

    \b
    engine simulate insert repaired --name train --site site --count Person=12
    """
    from engine.simulation.twin_commands import insert_objects

    return CommandOutput(insert_objects(open_workspace(), **options), _print_simulation_result)


@command(simulate)
@click.argument("twin")
@click.option(
    "--scale",
    multiple=True,
    callback=_parse_class_numbers,
    metavar="[CLASS=]FACTOR",
    help="Object scale factor. Default: estimated from the labels.",
)
@rename_option
@drop_option
@click.option(
    "--riders/--no-riders",
    default=True,
    show_default=True,
    help="Add a rider to each empty bicycle or motorcycle.",
)
@_add_simulation_options
def repair(**options: Any) -> CommandOutput:
    """Correct a twin's object sizes and labels.

    Rescales objects, maps class names, adds riders and drops the labels of objects that are not visible.

    \b
    engine simulate repair twin --name repaired --site site
    engine simulate repair twin --name repaired --scale 1.28 --scale Bus=1.1
    """
    from engine.simulation.twin_commands import repair_twin

    return CommandOutput(repair_twin(open_workspace(), **options), _print_simulation_result)


@main.group()
def practice() -> None:
    """Create and use a simulated challenge and server."""


@command(practice)
@click.argument("directory", metavar="DIR", type=PATH)
@click.option(
    "--twin-frames", type=int, default=400, show_default=True, help="Number of training frames, at least 50."
)
@click.option(
    "--real-frames",
    type=int,
    default=50,
    show_default=True,
    help="Number of frames in each of the splits `real` and `val`.",
)
@click.option("--uploads-per-day", type=int, default=5, show_default=True, help="Daily upload quota.")
@seed_option
@jobs_option
def create(directory: Path, **options: Any) -> CommandOutput:
    """Generate the practice track and its workspace.

    \b
    engine practice create practice && cd practice
    """
    from engine.practice.create import create_practice

    return CommandOutput(create_practice(directory, **options), _print_practice_result)


@command(practice)
@click.argument("zip_path", metavar="ZIP", type=PATH)
def submit(zip_path: Path) -> CommandOutput:
    """Upload a zip to the practice server.

    The server writes a scores.json for `engine record`.

    \b
    engine practice submit submissions/v1.zip
    """
    from engine.practice.server import submit_practice

    response = submit_practice(open_workspace().root, zip_path)
    return CommandOutput(
        response, _print_server_response, flatten=("scores",), ok=bool(response.scores["valid_submission"])
    )


def print_generation_summary(result: "GenerationResult", label: str = "") -> None:
    resumed = f", {result.resumed:,} of them from an earlier run" if result.resumed else ""
    verb = "Made" if result.new else "Already had"
    click.echo(
        f"{verb} '{result.name}'{label}: {format_count(result.frames, 'frame')}{resumed}, in {result.folder}"
    )


def _print_simulation_result(result: "GenerationResult") -> None:
    print_generation_summary(result, " (simulated)")
    print_table(("class", "labels"), ((name, f"{count:,}") for name, count in result.classes.items()))
    for original_class, rule in result.settings.get("classes", {}).items():
        scale = " x ".join(f"{factor:.2f}" for factor in rule["scale"])
        click.echo(f"{original_class} as {rule['name']}, scaled by {scale}")
    for counter_name, count in result.counts.items():
        click.echo(f"{counter_name.replace('_', ' ').capitalize()}: {count:,}")


def _print_practice_result(result: "PracticeResult") -> None:
    click.echo(f"Made the simulated practice track, and its workspace, in {result.workspace}.")
    print_table(("dataset", "frames"), result.datasets.items())
    click.echo("Next: change into it, and try `engine view val` or `engine dataset list`.")


def _print_server_response(result: "PracticeUploadResult") -> None:
    scores = result.scores
    if scores["valid_submission"]:
        click.echo(f"Simulated score: {scores['score_combined']}")
    else:
        click.echo(f"The simulated server rejected it: {scores['error_message']}")
    click.echo(f"Uploads left today: {result.uploads_left_today}\nFor `engine record`: {result.file}")
