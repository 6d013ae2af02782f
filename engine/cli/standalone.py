"""Commands that need no workspace. Inside a workspace, its gate still checks every real frame."""

from pathlib import Path
from typing import Any

import click

from engine.cli.framework import (
    PATH,
    CommandOutput,
    columns_option,
    command,
    device_option,
    main,
    open_optional_workspace,
)
from engine.cli.imports import backend_option
from engine.cli.printers import print_fields, print_local_scores, print_stages

synthetic_flag = click.option(
    "--synthetic", is_flag=True, help="Declare the frames synthetic to the workspace's gate."
)


@command(main)
@click.option("--track", help="lumpi, v2x-real or a kit. Default: the workspace's.")
@click.option("--predictions", type=PATH, metavar="FILE", help="A predictions.json, or a submission zip.")
@click.option("--truth", type=PATH, metavar="FILE", help="Labels in the same layout, without scores.")
@click.option("--synthetic", type=PATH, metavar="DIR", help="Frames to evaluate, or a submission zip.")
@click.option("--reference", type=PATH, metavar="DIR", help="Real frames to compare them with.")
@columns_option
def score(track: str | None, columns: int | None, **files: Any) -> CommandOutput:
    """Compute the server's scores locally.

    \b
    engine score --track lumpi --predictions val.json --truth labels.json
    engine score --track lumpi --synthetic frames --reference held_out
    """
    from engine.operations.score import score

    given_options = {name for name, path in files.items() if path}
    if not given_options or any(
        len(given_options & pair) == 1 for pair in ({"predictions", "truth"}, {"synthetic", "reference"})
    ):
        raise click.UsageError(
            "Give --predictions with --truth, or --synthetic with --reference, or all four."
        )
    workspace = open_optional_workspace()
    if (resolved_track := track or (workspace.track if workspace else None)) is None:
        raise click.UsageError("No workspace was found, so --track is required.")
    return CommandOutput(
        score(resolved_track, columns=columns, workspace=workspace, **files),
        print_local_scores,
        flatten=("scores",),
    )


@command(main)
@click.argument("frames", metavar="FRAMES_DIR", type=PATH)
@click.option("--config", required=True, type=PATH, metavar="YAML", help="The model's OpenPCDet config.")
@click.option("--checkpoint", required=True, type=PATH, metavar="FILE", help="The model's .pth file.")
@click.option(
    "--out", required=True, type=PATH, metavar="JSON", help="Output file, in predictions.json layout."
)
@click.option(
    "--view",
    "views",
    multiple=True,
    metavar="VIEW",
    help="Run on this view of each cloud, such as fx, yaw10 or z0.2. Several views are blended.",
)
@backend_option
@device_option
@columns_option
@synthetic_flag
def detect(views: tuple[Any, ...], **arguments: Any) -> CommandOutput:
    """Run a checkpoint on a directory of point clouds.

    Accepts PointPillars and other OpenPCDet checkpoints.

    \b
    engine detect frames --config pointpillar.yaml --checkpoint epoch_40.pth --out boxes.json
    """
    from engine.operations.detect import detect

    result = detect(views=views, workspace=open_optional_workspace(), **arguments)
    return CommandOutput(
        result,
        lambda result: click.echo(f"Wrote {result.boxes:,} boxes for {result.frames} frames to {result.out}"),
    )


@command(main)
@click.argument("path", metavar="CLOUD_FILE", type=PATH)
@columns_option
@synthetic_flag
def inspect(path: Path, columns: int | None, synthetic: bool) -> CommandOutput:
    """Show a cloud's point count, columns and bounds.

    \b
    engine inspect synthetic/0001.bin
    """
    from engine.operations.inspect_cloud import inspect

    return CommandOutput(
        inspect(path, columns=columns, synthetic=synthetic, workspace=open_optional_workspace()), print_fields
    )


@command(main)
def stages() -> CommandOutput:
    """List the recipe stages and their keys."""
    from engine.stages.catalogue import describe_stages

    return CommandOutput(describe_stages(), print_stages)
