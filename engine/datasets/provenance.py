"""provenance.json, which records a directory's real inputs and disclosures outside its workspace."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TypedDict

import msgspec

from engine.structures.rig import Rig
from engine.workspace.outputs import OutputKind, write_output
from guards.bundle import decode_text, encode_pretty_json
from guards.errors import InputError
from guards.limits import MAX_FILE_BYTES, read_limited_bytes
from ledger.source_details import JsonObject
from ledger.sources import merge_inputs

_FILE_NAME = "provenance.json"
_CLOUD_DIRECTORY_NAMES = ("pcd", "points", "frames", "lidar")


class Provenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The provenance of one part of a directory, such as its training frames."""

    name: str
    kind: str
    simulated: bool
    made_from: dict[str, str]
    disclosure: list[str]
    digest: str | None = None
    rig: Rig | None = None  # the rig that scanned the frames, if known
    aliases: dict[str, list[str]] = {}  # ids of the frames that a real frame was linked to, by frame id


class ProvenanceFields(TypedDict, total=False):
    """The fields of `DatasetDetails` that come from provenance."""

    simulated: bool
    inputs: dict[str, str]
    disclosure: list[str]
    rig: JsonObject | None


def write_provenance(directory: Path, parts: Mapping[str, Provenance]) -> None:
    write_output(directory / _FILE_NAME, encode_pretty_json(parts), OutputKind.DATASET_METADATA)


def find_provenance(clouds: Iterable[Path]) -> dict[Path, list[Provenance]]:
    """Return the provenance of each directory of `clouds`. It is empty unless the engine wrote it."""
    return {
        directory: _read_provenance(directory.resolve())
        for directory in sorted({cloud.parent for cloud in clouds})
    }


def find_exported_aliases(clouds: Iterable[Path]) -> dict[Path, list[str]]:
    """Return the link targets that an export recorded for each cloud, or for the file that it links to."""
    targets = {cloud: Path(os.path.realpath(cloud)) for cloud in clouds}
    provenance = find_provenance(targets.values())
    return {
        cloud: [alias for part in provenance[target.parent] for alias in part.aliases.get(target.stem, ())]
        for cloud, target in targets.items()
    }


def _read_provenance(cloud_directory: Path) -> list[Provenance]:
    path = cloud_directory.parent / _FILE_NAME
    # Ignore a file of the same name that another program wrote.
    if (
        cloud_directory.name not in _CLOUD_DIRECTORY_NAMES
        or not path.is_file()
        or b'"made_from"' not in (data := read_limited_bytes(path, MAX_FILE_BYTES))
    ):
        return []
    try:
        return [*msgspec.json.decode(decode_text(data, path), type=dict[str, Provenance]).values()]
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: {error}. Restore the file, which records what must be disclosed."
        ) from error


def merge_provenance(directories: Collection[list[Provenance]]) -> ProvenanceFields:
    """Merge the directories' provenance. `simulated` and `rig` apply only if they hold for every part."""
    if not (parts := [part for directory_parts in directories for part in directory_parts]):
        return {}
    inputs: dict[str, str] = {}
    for part in parts:
        inputs = merge_inputs(inputs, part.made_from)
    has_common_rig = all(directories) and all(part.rig == parts[0].rig for part in parts)
    return {
        "simulated": all(directories) and all(part.simulated for part in parts),
        "inputs": inputs,
        "disclosure": list(dict.fromkeys(line for part in parts for line in part.disclosure)),
        "rig": msgspec.to_builtins(parts[0].rig) if has_common_rig else None,
    }
