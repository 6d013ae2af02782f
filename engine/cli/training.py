"""The `engine train` command."""

import os
from typing import TYPE_CHECKING, Any

import click

from engine.cli.framework import CommandOutput, command, device_option, main, open_workspace
from engine.cli.imports import drop_option, name_option, rename_option
from engine.cli.sampling import add_sampling_options, print_class_table
from engine.cli.tables import print_table
from guards.errors import Refusal

if TYPE_CHECKING:
    from engine.training.run import TrainResult


@command(main)
@click.argument("datasets", nargs=-1, required=True)
@name_option
@click.option("--config", help="cpu, full, or an OpenPCDet YAML.  [default: full on CUDA, else cpu]")
@click.option("--val", metavar="DATASET", help="Validation dataset. Default: the last 5% of the frames.")
@click.option("--epochs", type=int, help="Number of epochs. Default: the config's NUM_EPOCHS.")
@click.option("--batch-size", type=int, help="Frames per step and process. Default: from the config.")
@click.option("--points", default=50_000, show_default=True, help="Maximum points per frame.")
@click.option(
    "--fit-anchors", is_flag=True, help="Fit anchors to the labels even if the config defines them."
)
@add_sampling_options
@rename_option
@drop_option
@click.option("--seed", default=0, show_default=True, help="Random seed.")
@click.option(
    "--precision",
    type=click.Choice(["auto", "mixed", "float32"]),
    default="auto",
    show_default=True,
    help="auto is mixed on CUDA, and float32 on a CPU.",
)
@device_option
def train(datasets: tuple[str, ...], name: str, **options: Any) -> CommandOutput:
    """Train PointPillars on synthetic datasets.

    Repeat an interrupted command to resume it.

    \b
    engine train twin --name detector --val val
    torchrun --standalone --nproc-per-node 4 -m engine train twin --name detector
    """
    from engine.training.run import train

    if os.environ.get("RANK", "0") == "0":
        return CommandOutput(train(open_workspace(), datasets, name, **options), _print_training_result)
    try:  # under torchrun, only rank 0 writes to standard output
        train(open_workspace(), datasets, name, **options)
    except (Refusal, OSError) as error:
        raise click.ClickException(str(error)) from error
    raise click.exceptions.Exit(0)


def _print_training_result(result: "TrainResult") -> None:
    print_class_table(result.classes)
    scores = result.epochs[-1].validation
    click.echo(f"\nValidation after epoch {len(result.epochs)}:")
    print_table(
        ("metric", "value"),
        ((key, None if value is None else f"{value:.3f}") for key, value in scores.items()),
    )
    click.echo(f"\nTrained '{result.name}': {result.checkpoint}")
    if result.curves:
        click.echo(f"Loss curves: {result.curves}")
