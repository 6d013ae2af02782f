"""The `engine realism` and `engine align` commands."""

from typing import TYPE_CHECKING, Any

import click

from engine.cli.analysis_printers import print_realism
from engine.cli.framework import PATH, CommandOutput, command, main, open_workspace, parse_key_values
from engine.cli.imports import name_option
from engine.cli.simulation import jobs_option, print_generation_summary
from guards.errors import format_count

if TYPE_CHECKING:
    from engine.simulation.output import GenerationResult


@command(main)
@click.argument("subject", metavar="[RECIPE_OR_SUBMISSION]", default="recommended")
@click.option("--reference", help="Real dataset to fit on. Default: the one that the stages name.")
@click.option("--held-out", help="Real dataset to evaluate on. Default: the last third of the reference.")
@click.option(
    "--vary",
    multiple=True,
    callback=parse_key_values,
    metavar="STAGE.KEY=VALUES",
    help="Also score each of these values.",
)
@click.option("--seeds", type=int, default=5, show_default=True, help="Number of sampling seeds.")
@click.option("--out", type=PATH, metavar="PNG", help="Default: pictures/realism-N.png in the workspace.")
def realism(**arguments: Any) -> CommandOutput:
    """Score frame realism on held-out real frames.

    Compares the score with the floor (the score of the reference frames themselves), and plots where the
    frames differ from the real ones. The default recipe is `recommended`.

    \b
    engine realism
    engine realism paper --vary affine.alpha=0:1.2:0.15 --held-out val
    """
    from engine.experiments.realism.analysis import analyse_realism

    return CommandOutput(analyse_realism(open_workspace(), **arguments), print_realism)


@command(main)
@click.argument("dataset")
@name_option
@click.option(
    "--like",
    default="recommended",
    show_default=True,
    metavar="RECIPE_OR_SUBMISSION",
    help="Recipe or submission whose frame transforms to apply.",
)
@click.option("--out", type=PATH, metavar="DIR", help="Default: datasets/NAME in the workspace.")
@jobs_option
def align(**arguments: Any) -> CommandOutput:
    """Apply a recipe's frame transforms to a dataset.

    Use it so that the training data matches the submitted frames. Labelled objects keep their points.

    \b
    engine align twin --name aligned
    engine align train --name train-v22 --like v22
    """
    from engine.experiments.realism.dataset_alignment import align_dataset

    return CommandOutput(align_dataset(open_workspace(), **arguments), _print_alignment_result)


def _print_alignment_result(result: "GenerationResult") -> None:
    print_generation_summary(result)
    click.echo(f"Each frame was {'; '.join(result.settings['transforms'])}.")
    click.echo(f"Its {format_count(sum(result.classes.values()), 'labelled object')} kept their points.")
