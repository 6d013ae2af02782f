"""The `engine import` commands."""

from pathlib import Path
from typing import Any

import click

from engine.cli.framework import (
    PATH,
    CommandOutput,
    columns_option,
    command,
    main,
    open_workspace,
    parse_key_values,
)
from engine.cli.printers import print_import_result

path_argument = click.argument("path", type=PATH)
name_option = click.option("--name", required=True, help="Name to use in recipes and commands.")
rename_option = click.option(
    "--rename",
    multiple=True,
    callback=parse_key_values,
    metavar="OLD=NEW",
    help="Rename class OLD to the track's class NEW.",
)
drop_option = click.option("--drop", multiple=True, metavar="CLASS", help="Class to exclude. Repeatable.")
backend_option = click.option(
    "--backend",
    type=click.Choice(["native", "pcdet"]),
    default="native",
    show_default=True,
    help="Inference back end: the built-in PointPillars, or an installed OpenPCDet on CUDA.",
)
no_labels_option = click.option("--no-labels", is_flag=True, help="Import only the point clouds.")


@main.group("import")
def import_group() -> None:
    """Import files into the ledger under a name."""


@command(import_group)
@path_argument
@name_option
@click.option(
    "--view",
    multiple=True,
    callback=parse_key_values,
    metavar="VIEW=FILE",
    help="Detections on a view (a transformed cloud, such as fx or yaw10), in that view's coordinates.",
)
@click.option("--split", help="Import as NAME's detections on this labelled dataset, for analyses.")
@rename_option
@drop_option
def detections(path: Path, name: str, view: dict[str, str], **options: Any) -> CommandOutput:
    """Import a model's boxes on the test frames.

    PATH has the layout of predictions.json, or is OpenPCDet's result.pkl.

    \b
    engine import detections run7.json --name run7 --view fx=tta_fx.json
    engine import detections result.pkl --name centerpoint
    engine import detections run7_val.json --name run7 --split val
    """
    from engine.datasets.imports.detections import import_detections

    files = {key: Path(file) for key, file in view.items()}
    return CommandOutput(
        import_detections(open_workspace(), path, name, views=files, **options), print_import_result
    )


@command(import_group)
@click.argument("checkpoint", type=PATH)
@click.option("--config", required=True, type=PATH, help="The model's OpenPCDet YAML config.")
@name_option
@backend_option
def detector(checkpoint: Path, config: Path, name: str, backend: Any) -> CommandOutput:
    """Import a PointPillars or other OpenPCDet checkpoint.

    `engine build` runs it on the test clouds.

    \b
    engine import detector epoch_40.pth --config pointpillar.yaml --name detector
    engine import detector epoch_30.pth --config centerpoint.yaml --name centerpoint --backend pcdet
    """
    from engine.datasets.imports.detector import import_detector

    return CommandOutput(
        import_detector(open_workspace(), checkpoint, config, name, backend=backend), print_import_result
    )


@command(import_group)
@path_argument
@name_option
@no_labels_option
@columns_option
def synthetic(path: Path, name: str, no_labels: bool, columns: int | None) -> CommandOutput:
    """Import synthetic frames and their labels.

    PATH is a digital twin dataset, a KITTI or OpenPCDet directory, or a directory of point clouds.

    \b
    engine import synthetic UCF-DT-LUMPI-Seq-1 --name twin
    """
    from engine.datasets.imports.frames import import_synthetic

    result = import_synthetic(open_workspace(), path, name, columns=columns, labels=not no_labels)
    return CommandOutput(result, print_import_result)


@command(import_group)
@path_argument
@name_option
@click.option("--skip-forbidden", is_flag=True, help="Skip and count frames that the gate rejects.")
@no_labels_option
@columns_option
def real(path: Path, name: str, skip_forbidden: bool, no_labels: bool, columns: int | None) -> CommandOutput:
    """Import real frames and their labels.

    PATH is a LUMPI, KITTI or OpenPCDet directory, or a directory of point clouds. Each file must be named by
    its frame id.

    \b
    engine import real LUMPI/Measurement4 --name real --skip-forbidden
    """
    from engine.datasets.imports.frames import import_real

    result = import_real(
        open_workspace(), path, name, skip_forbidden=skip_forbidden, columns=columns, labels=not no_labels
    )
    return CommandOutput(result, print_import_result)


@command(import_group)
@path_argument
@name_option
@click.option(
    "--frames", help="Frames for a predictions file: a directory, a submission or a synthetic source."
)
@click.option("--base", help="Submission that this one was derived from.")
def submission(path: Path, name: str, frames: str | None, base: str | None) -> CommandOutput:
    """Import a submission that was built elsewhere.

    PATH is a zip, an extracted zip, or a predictions file together with --frames.

    \b
    engine import submission v22.zip --name v22
    engine import submission predictions.json --frames aligned --name v23
    """
    from engine.datasets.imports.submission import import_submission

    return CommandOutput(
        import_submission(open_workspace(), path, name, frames=frames, base=base), print_import_result
    )


@command(import_group, "test-clouds")
@path_argument
@columns_option
def test_clouds(path: Path, columns: int | None) -> CommandOutput:
    """Import the test clouds.

    Needed only if the kit given to `engine init` had none.

    \b
    engine import test-clouds starting_kit.zip
    """
    from engine.datasets.imports.kit_clouds import import_test_clouds

    return CommandOutput(import_test_clouds(open_workspace(), path, columns=columns), print_import_result)
