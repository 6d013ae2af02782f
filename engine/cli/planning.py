"""Commands that queue hypotheses and plan uploads."""

from typing import TYPE_CHECKING, Any

import click

from engine.cli.analysis import class_option
from engine.cli.analysis_printers import format_stages
from engine.cli.framework import CommandOutput, command, device_option, main, open_workspace
from engine.cli.tables import format_fixed, format_signed, print_table

if TYPE_CHECKING:
    from engine.experiments.planning.queue import QueueResult, QueueRow
    from engine.experiments.planning.run import PlanResult
    from engine.submission.results.class_status import TransferResult


@command(main)
def transfer() -> CommandOutput:
    """Show how local AP gains transferred to the server.

    Also shows the noise in each class's AP.
    """
    from engine.submission.results.class_status import transfer

    return CommandOutput(transfer(open_workspace()), _print_transfer)


@command(main)
@click.argument("class_name", metavar="CLASS")
@click.option("--reason", default="frozen by the user", help="Reason to store in the ledger.")
def freeze(class_name: str, reason: str) -> CommandOutput:
    """Exclude a class from tuning and planning.

    Builds then accept only components of that class that the server has measured.

    \b
    engine freeze Bicycle --reason "val predicts it backwards"
    """
    from engine.submission.results.class_status import freeze

    return CommandOutput({"frozen": freeze(open_workspace(), class_name, reason)}, _print_frozen_classes)


@command(main)
@click.argument("class_name", metavar="CLASS")
def unfreeze(class_name: str) -> CommandOutput:
    """Allow a frozen class to change again."""
    from engine.submission.results.class_status import unfreeze

    return CommandOutput({"frozen": unfreeze(open_workspace(), class_name)}, _print_frozen_classes)


@main.group()
def queue() -> None:
    """Manage the hypotheses for `engine plan`.

    A hypothesis is one class's source and stages. `engine tune` also adds hypotheses.
    """


@command(queue)
@click.argument("recipe")
@class_option
@click.option("--gain", type=float, help="Expected gain in AP.")
@click.option("--split", help="Labelled dataset on which the planner measures the gain.")
@click.option("--note", help="Description of the hypothesis.")
@click.option("--finding", type=int, help="Number of a finding that the hypothesis depends on.")
def add(**arguments: Any) -> CommandOutput:
    """Queue one hypothesis for each class that a recipe builds.

    \b
    engine queue add bigger-people.toml --split val
    """
    from engine.experiments.planning.queue import queue_recipe

    return CommandOutput(queue_recipe(open_workspace(), **arguments), _print_queued_hypotheses)


@command(queue, "list")
def list_command() -> CommandOutput:
    """List the hypotheses, with their server AP if measured."""
    from engine.experiments.planning.queue import list_queue

    return CommandOutput(list_queue(open_workspace()), _print_queue)


@command(queue)
@click.argument("number", type=int)
@click.option("--reason", required=True, help="Reason to store in the ledger.")
def drop(number: int, reason: str) -> CommandOutput:
    """Remove a hypothesis from the queue."""
    from engine.experiments.planning.queue import drop_hypothesis

    drop_hypothesis(open_workspace(), number, reason)
    return CommandOutput(
        {"number": number, "reason": reason}, lambda _: click.echo(f"Dropped hypothesis {number}.")
    )


@command(main)
@click.option("--uploads", type=int, help="Maximum number of uploads. Default: today's remaining quota.")
@click.option("--dry-run", is_flag=True, help="Show the plan without building zips.")
@device_option
def plan(**arguments: Any) -> CommandOutput:
    """Pack queued hypotheses into uploads, and build them.

    Uses as few uploads as possible.

    \b
    engine plan --uploads 3
    """
    from engine.experiments.planning.run import plan

    return CommandOutput(plan(open_workspace(), **arguments), _print_plan)


def _print_transfer(result: "TransferResult") -> None:
    if result.changes:
        print_table(
            ("class", "kind", "upload", "against", "split", "local", "server", "rate", ""),
            (
                (entry.part, entry.kind, entry.submission, entry.against, entry.split,
                 format_signed(entry.local_gain), format_signed(entry.server_gain),
                 None if entry.rate is None else f"{entry.rate:.0%}",
                 ", ".join(["FLIPPED"] * entry.flipped + ["within the noise"] * entry.within_noise))
                for entry in result.changes
            ),
        )  # fmt: skip
        click.echo()
    for rates in result.rates:
        if rates.range or rates.part is None:
            click.echo(f"Transfer rate: {rates}")
    basis = (
        f"from {result.rebuilds} rebuilds"
        if result.rebuilds
        else "from the ECCV 2026 entry; no rebuild is measured here"
    )
    click.echo(f"Rebuild noise floor: {result.noise_floor:.1%} of an AP ({basis})\n")
    print_table(
        ("class", "hidden objects", "noise in AP", "changes", "flips", "frozen"),
        (
            (
                name,
                entry.hidden_objects,
                format_fixed(entry.noise),
                entry.changes,
                entry.flips,
                entry.frozen or "",
            )
            for name, entry in result.classes.items()
        ),
    )


def _print_frozen_classes(result: dict[str, dict[str, str]]) -> None:
    click.echo(f"Frozen: {', '.join(result['frozen']) or 'no class'}")


def _print_queued_hypotheses(result: "QueueResult") -> None:
    for hypothesis in result.hypotheses:
        stages = format_stages(hypothesis.stages)
        click.echo(f"Hypothesis {hypothesis.id}: {hypothesis.part} from '{hypothesis.source}', {stages}")


def _print_queue(result: list["QueueRow"]) -> None:
    if not result:
        click.echo("The queue is empty. `engine tune` and `engine queue add` fill it.")
        return
    print_table(
        ("hypothesis", "class", "expected", "state", "AP", "source", "stages", "note"),
        (
            (row.hypothesis.id, row.hypothesis.part, format_signed(row.hypothesis.gain), row.state,
             format_fixed(row.ap), row.hypothesis.source, format_stages(row.hypothesis.stages),
             row.hypothesis.note or "")
            for row in result
        ),
    )  # fmt: skip


def _print_plan(result: "PlanResult") -> None:
    for number, upload in enumerate(result.uploads, 1):
        click.echo(f"Upload {number}" + (f": '{upload.name}', {upload.zip}" if upload.zip else ""))
        print_table(
            ("class", "hypothesis", "expected", "stages"),
            (
                (
                    change.hypothesis.part,
                    change.hypothesis.id,
                    format_signed(change.expected_gain),
                    format_stages(change.hypothesis.stages),
                )
                for change in upload.changes
            ),
        )
        click.echo(f"Controls, from '{result.base}': {', '.join(upload.controls)}\n")
    if result.waiting:
        click.echo(
            f"Waiting for the quota: {', '.join(str(change.hypothesis.id) for change in result.waiting)}"
        )
    for number, cause in result.left_out.items():
        click.echo(f"Hypothesis {number} was left out: {cause.rstrip('.')}.")
    if not result.uploads and not result.waiting:
        click.echo(
            "Nothing new is queued. Add hypotheses with `engine tune`, or finish with "
            "`engine build --recipe final`."
        )
