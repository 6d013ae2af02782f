"""`engine init`: creation of a workspace from the organisers' starting kit."""

import logging
import os
import tempfile
from pathlib import Path

from engine.datasets.imports.kit_clouds import import_test_clouds
from engine.workspace.access_control import log_coverage
from engine.workspace.config import format_default_config
from engine.workspace.outputs import check_output_location
from engine.workspace.workspace import CONFIG_FILE, LEDGER_FILE, OBJECTS_DIRECTORY, TRACK_FILE, Workspace
from guards.bundle import encode_pretty_json, open_bundle
from guards.errors import InputError
from guards.kit import list_test_clouds, read_kit_with_notes
from ledger.database import Database, require_supported_path
from ledger.store import write_durably

_logger = logging.getLogger(__name__)
# The config marks a workspace, so it is moved in last.
_WORKSPACE_ENTRIES = (OBJECTS_DIRECTORY, LEDGER_FILE, TRACK_FILE, CONFIG_FILE)


def init(directory: str | Path, kit: str | Path, team: str, *, columns: int | None = None) -> Workspace:
    """Create a workspace in `directory`, which may already contain other files.

    A failure leaves no partial workspace.
    """
    directory, kit = Path(directory), Path(kit)
    if not team.strip() or not team.isprintable():
        raise InputError(f"team must be one non-empty line, got {team!r}. It goes into every declaration.")
    require_supported_path(directory)
    track, notes = read_kit_with_notes(kit)
    _check_new_workspace(directory)
    with open_bundle(kit) as bundle:
        has_clouds = bool(list_test_clouds(bundle))

    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".init-", dir=directory) as temporary_directory:
        staging_directory = Path(temporary_directory)
        (staging_directory / OBJECTS_DIRECTORY).mkdir()
        files = {
            CONFIG_FILE: format_default_config(team.strip()).encode(),
            TRACK_FILE: encode_pretty_json(track),
        }
        for name, data in files.items():
            write_durably(staging_directory / name, data)
        Database(staging_directory / LEDGER_FILE).create_file()
        if has_clouds:
            import_test_clouds(Workspace(staging_directory), kit, columns=columns)
        else:
            log_coverage(Workspace(staging_directory))
        _check_new_workspace(directory)
        for name in _WORKSPACE_ENTRIES:
            (staging_directory / name).rename(directory / name)
    for note in notes:
        _logger.warning("Note: %s", note)
    return Workspace(directory)


def _check_new_workspace(directory: Path) -> None:
    check_output_location(directory)
    for name in reversed(_WORKSPACE_ENTRIES):
        if os.path.lexists(directory / name):
            raise InputError(
                f"{directory} already contains {name}. Choose another directory for a new workspace."
            )
