"""The `engine dataset` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from engine.cli.dataset_printers import print_dataset, print_datasets, print_export_result, print_split_result
from engine.cli.framework import PATH, CommandOutput, command, main, open_workspace
from engine.cli.imports import drop_option, name_option, rename_option

out_argument = click.argument("out", metavar="DIR", type=PATH)


def _create_interval_option(name: str, number_type: type[float], help_text: str) -> Callable[[Any], Any]:
    def parse_interval(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        try:
            start, end = (number_type(bound) if bound.strip() else None for bound in text.split(":"))
        except ValueError:
            raise click.BadParameter("expected A:B, such as 100:250. Either bound may be omitted.") from None
        return start, end

    return click.option(name, callback=parse_interval, metavar="A:B", help=help_text)


@main.group()
def dataset() -> None:
    """List, split and export datasets."""


@command(dataset, "list")
def list_command() -> CommandOutput:
    """List the synthetic and real datasets."""
    from engine.datasets.catalogue import list_datasets

    return CommandOutput(list_datasets(open_workspace()), print_datasets)


@command(dataset)
@click.argument("name")
def show(name: str) -> CommandOutput:
    """Show a dataset's frames, classes and lineage.

    \b
    engine dataset show twin
    """
    from engine.datasets.catalogue import show_dataset

    return CommandOutput(show_dataset(open_workspace(), name), print_dataset)


@command(dataset)
@click.argument("source")
@name_option
@_create_interval_option("--frames", int, "Range of frame numbers, inclusive.")
@_create_interval_option("--seconds", float, "Time range at 10 frames per second, inclusive.")
@click.option("--scenario", "scenarios", multiple=True, help="Scenario to keep, such as 10 for 10_000043.")
@click.option("--set", "image_set", metavar="NAME", help="Keep the frames listed in ImageSets/NAME.txt.")
@click.option(
    "--every", type=click.IntRange(1), default=1, metavar="K", help="Keep every K-th selected frame."
)
@click.option(
    "--points", type=click.IntRange(1), default=50_000, show_default=True, help="Maximum points per frame."
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed for point subsampling."
)
def split(source: str, name: str, **selection: Any) -> CommandOutput:
    """Create a named subset of a dataset.

    Its frames are cropped and subsampled like the test frames.

    \b
    engine dataset split lumpi --name val --seconds 0:120 --every 10
    engine dataset split v2x --name val --scenario 3 --scenario 7
    """
    from engine.datasets.splits import split_dataset

    return CommandOutput(split_dataset(open_workspace(), source, name, **selection), print_split_result)


@command(dataset)
@out_argument
@click.option("--train", required=True, metavar="NAME", help="Labelled synthetic dataset for training.")
@click.option("--val", metavar="NAME", help="Labelled dataset for validation, real or synthetic.")
@rename_option
@drop_option
@click.option("--gt-database", is_flag=True, help="Also write the object database for gt_sampling.")
def export(out: Path, **options: Any) -> CommandOutput:
    """Export datasets in OpenPCDet's custom layout.

    \b
    engine dataset export OpenPCDet/data/custom --train train --val val
    """
    from engine.datasets.openpcdet_export import export_dataset

    return CommandOutput(export_dataset(open_workspace(), out, **options), print_export_result)


@command(dataset, "export-frames")
@out_argument
@click.option("--dataset", required=True, metavar="NAME", help="Labelled dataset, usually a split.")
@rename_option
@drop_option
def export_frames(out: Path, **options: Any) -> CommandOutput:
    """Export frames and labels for local scoring.

    Writes frames/*.bin for `engine detect` and truth.json for `engine score`.

    \b
    engine dataset export-frames local --dataset val
    """
    from engine.datasets import scoring_export

    return CommandOutput(scoring_export.export_frames(open_workspace(), out, **options), print_export_result)
