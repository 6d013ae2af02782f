"""Commands that evaluate and tune classes on a labelled split."""

from typing import Any

import click

from engine.cli.analysis_printers import (
    print_analyses,
    print_calibration,
    print_diagnosis,
    print_measurement,
    print_recipe_audit,
    print_split_audit,
    print_stored_analysis,
    print_tuning,
)
from engine.cli.framework import (
    PATH,
    CommandOutput,
    command,
    device_option,
    main,
    open_workspace,
    parse_key_values,
)

subject_argument = click.argument("subject", metavar="SOURCE_SUBMISSION_OR_RECIPE")
split_option = click.option("--split", required=True, help="Labelled dataset to evaluate on.")
class_option = click.option(
    "--class", "classes", multiple=True, help="Class to include. Repeatable. Default: all."
)
block_option = click.option(
    "--block",
    "block_s",
    type=float,
    metavar="SECONDS",
    help="Block length for bootstrap intervals. Default: 2.",
)


@command(main)
@subject_argument
@split_option
@class_option
@device_option
def diagnose(**arguments: Any) -> CommandOutput:
    """Break down each class's AP loss by error type.

    The error types are size, z, yaw, centre and class confusion.

    \b
    engine diagnose detector --split val
    """
    from engine.experiments.analysis.diagnosis import diagnose

    return CommandOutput(diagnose(open_workspace(), **arguments), print_diagnosis)


@command(main)
@subject_argument
@split_option
@class_option
@click.option("--out", type=PATH, metavar="TOML", help="Write a recipe with the stages that raised AP.")
@block_option
@device_option
def calibrate(**arguments: Any) -> CommandOutput:
    """Measure each class's size and z bias.

    Also prints the `resize` stage that corrects the bias.

    \b
    engine calibrate paper --split real --out calibrated.toml
    """
    from engine.experiments.analysis.calibration import calibrate

    return CommandOutput(calibrate(open_workspace(), **arguments), print_calibration)


@main.group()
def audit() -> None:
    """Find harmful stages and unreliable splits."""


@command(audit, "recipe")
@click.argument("recipe", metavar="RECIPE_OR_SUBMISSION")
@split_option
@class_option
@block_option
@device_option
def audit_recipe(**arguments: Any) -> CommandOutput:
    """Measure each stage's effect on AP.

    Each stage is scored alone, omitted and cumulatively. Stages that lower AP are flagged.

    \b
    engine audit recipe paper --split val
    """
    from engine.experiments.analysis.recipe_audit import audit_recipe

    return CommandOutput(audit_recipe(open_workspace(), **arguments), print_recipe_audit)


@command(audit, "split")
@click.argument("split")
@class_option
def audit_split(**arguments: Any) -> CommandOutput:
    """Check a split's labels for faults.

    Checks label sizes, empty boxes, class counts and overlap with data that was used for fitting.

    \b
    engine audit split val
    """
    from engine.experiments.analysis.split_audit import audit_split

    return CommandOutput(audit_split(open_workspace(), **arguments), print_split_audit)


@command(main)
@subject_argument
@click.option("--split", required=True, help="Labelled dataset to search on.")
@click.option("--confirm", required=True, help="Labelled dataset to confirm on, from another time interval.")
@class_option
@click.option(
    "--vary",
    multiple=True,
    callback=parse_key_values,
    metavar="STAGE.KEY=VALUES",
    help="Grid-search these values instead of running the default search.",
)
@click.option("--view", "views", multiple=True, help="View to blend. Repeatable. Default: the four flips.")
@click.option("--model", "models", multiple=True, help="Additional source to blend. Repeatable.")
@click.option("--out", type=PATH, metavar="TOML", help="Default: recipes/tuned-N.toml in the workspace.")
@click.option("--queue/--no-queue", default=True, help="Queue the changes for `engine plan`. Default: on.")
@block_option
@device_option
def tune(**arguments: Any) -> CommandOutput:
    """Search for better stages for each class.

    Searches on --split, confirms the result on --confirm, and writes a recipe.

    \b
    engine tune paper --split real --confirm val
    engine tune v22 --split real --confirm val --class Person \\
        --vary resize.length+width=1:1.2:0.02 --vary rerank.beta=0.2,0.7,1
    """
    from engine.experiments.tuning.run import tune

    return CommandOutput(tune(open_workspace(), **arguments), print_tuning)


@command(main)
@click.argument("submission")
@click.argument("scores", nargs=-1, callback=parse_key_values, metavar="[CLASS=AP]...")
@click.option("--split", required=True, help="Labelled dataset, or any name if CLASS=AP values are given.")
@class_option
@device_option
def measure(**arguments: Any) -> CommandOutput:
    """Record a submission's per-class AP on a split.

    Transfer rates and forecasts use these values. Give CLASS=AP to record values that were computed
    elsewhere.

    \b
    engine measure v23 --split val
    engine measure v23 --split my-harness Person=0.41 Van=0.17
    """
    from engine.experiments.analysis.measurement import measure

    return CommandOutput(measure(open_workspace(), **arguments), print_measurement)


@command(main)
@click.argument("number", type=int, required=False)
def analyses(number: int | None) -> CommandOutput:
    """List stored analyses, or show analysis NUMBER."""
    from engine.experiments.analysis.storage import list_analyses, show_analysis

    if number is None:
        return CommandOutput(list_analyses(open_workspace()), print_analyses)
    return CommandOutput(show_analysis(open_workspace(), number), print_stored_analysis)
