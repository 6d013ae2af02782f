"""`engine export-detector`: export of a detector source as an OpenPCDet config and checkpoint."""

import zipfile
from pathlib import Path

import msgspec
import yaml

from engine.datasets.imports.detector import get_stored_detector
from engine.detector.config import read_settings
from engine.detector.openpcdet.config_defaults import fill_model_defaults
from engine.operations.custom_data_config import configure_dataset
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.output_directories import create_output_directory
from engine.workspace.workspace import Workspace
from guards.errors import InputError


class DetectorExportResult(msgspec.Struct, frozen=True):
    name: str
    config: str
    checkpoint: str
    notes: list[str]


def export_detector(
    workspace: Workspace, name: str, out: str | Path, *, data: str | Path | None = None
) -> DetectorExportResult:
    """Write detector.yaml and detector.pth into the new or empty directory `out`.

    `data` is a directory written by `export_dataset`.
    """
    source, stored_files = get_stored_detector(workspace, name)
    with open_lineage_check(workspace) as check:
        check.require_source(source)
    notes = check.notes
    settings = read_settings(stored_files["config"])
    try:
        fill_model_defaults(settings)
        notes += configure_dataset(settings, workspace.track, Path(data) if data else None)
    except (KeyError, TypeError, ValueError, AttributeError) as error:  # import checks only inference keys
        raise InputError(
            f"The config of '{name}' has malformed training settings ({type(error).__name__}: {error}). "
            f"Correct a copy of {stored_files['config']}, and import the detector with that."
        ) from error
    header = f"# The detector '{name}', source {source.digest}, for OpenPCDet 0.6.\n"
    text = header + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None)

    config, checkpoint = Path(out, "detector.yaml"), Path(out, "detector.pth")
    weights = stored_files["checkpoint"].read_bytes()
    # OpenPCDet loads with torch's defaults, which reject NumPy scalars and the legacy format.
    if b"core.multiarray" in weights or not zipfile.is_zipfile(stored_files["checkpoint"]):
        from engine.detector.checkpoint import strip_optimiser_state  # loads torch

        weights = strip_optimiser_state(stored_files["checkpoint"])
        notes.append("The checkpoint is converted for current torch. The optimiser's state is left out.")
    with create_output_directory(Path(out)) as directory:
        (directory / config.name).write_bytes(text.encode())
        (directory / checkpoint.name).write_bytes(weights)
    return DetectorExportResult(name, str(config), str(checkpoint), notes)
