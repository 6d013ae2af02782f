"""Loading of a site or a rig, by name or from a user's file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from engine.datasets.classes import find_track_class
from engine.simulation.site.model import ClassPrior, Site
from engine.structures.rig import Rig, load_rig_presets
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.workspace import Workspace
from guards.bundle import decode_text
from guards.digests import compute_digest
from guards.errors import InputError, suggest_closest_match
from guards.limits import MAX_TEXT_BYTES, read_limited_bytes
from guards.track import Track
from ledger.sources import (
    Source,
    find_sources_by_digests,
    get_current_sources,
    get_input_digests,
    get_source_files,
    merge_inputs,
)

FITTED_TABLE = "fitted"
_SUFFIXES = (".toml", ".json")


class FittedSiteReference(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `[fitted]` table, which identifies the stored site that a file was exported from."""

    site: str = ""  # source digest
    disclosure: list[str] = []


class LoadedSite(NamedTuple):
    site: Site
    inputs: dict[str, str]  # lineage, for the `inputs` of derived sources
    disclosure: list[str]  # statistics that were measured on real frames


def load_site(workspace: Workspace, name_or_file: str | Path) -> LoadedSite:
    """Load a stored site or a .toml or .json file. Raise if the gate rejects a stored site's frames."""
    text = str(name_or_file)
    with workspace.database.read() as ledger:
        sites = {
            name: source for name, source in get_current_sources(ledger).items() if source.kind == "site"
        }
    if text in sites:
        if _is_file(text):
            raise InputError(f"'{text}' names a site and also a file. Write ./{text} for the file.")
        return load_stored_site(workspace, sites[text])
    if not _is_file(text):
        raise InputError(
            f"'{text}' is neither a site nor a .toml or .json file. {suggest_closest_match(text, sites)}"
        )
    site, inputs, disclosure = _read_file(workspace, Path(text), Site)
    if site == Site():
        raise InputError(
            f"{text} defines no rig and no class. Complete it as docs/site.md shows, or omit it."
        )
    return LoadedSite(_normalise_class_names(site, workspace.track, Path(text)), inputs, disclosure)


def load_rig(workspace: Workspace, name_or_file: str | Path) -> LoadedSite:
    """Load a rig preset, or a .toml file in the presets' format, as a site with only a rig."""
    text, presets = str(name_or_file), load_rig_presets()
    if text.lower() in presets:
        return LoadedSite(Site(presets[text.lower()]), {}, [])
    if not _is_file(text):
        raise InputError(
            f"'{text}' is neither a known rig nor a .toml file. {suggest_closest_match(text, presets)}"
        )
    rig, inputs, disclosure = _read_file(workspace, Path(text), Rig)
    return LoadedSite(Site(rig), inputs, disclosure)


def load_site_and_rig(workspace: Workspace, site: str | Path | None, rig: str | Path | None) -> LoadedSite:
    """Load the optional `site` and `rig`. `rig` overrides the site's rig."""
    loaded_site = load_site(workspace, site) if site else LoadedSite(Site(), {}, [])
    if not rig:
        return loaded_site
    loaded_rig = load_rig(workspace, rig)
    disclosure = list(dict.fromkeys(loaded_site.disclosure + loaded_rig.disclosure))
    return LoadedSite(
        Site(loaded_rig.site.rig, loaded_site.site.classes),
        merge_inputs(loaded_site.inputs, loaded_rig.inputs),
        disclosure,
    )


def _is_file(text: str) -> bool:
    # Unlike Path.is_file, os.path.isfile returns False for a name that is too long.
    return text.lower().endswith(_SUFFIXES) and os.path.isfile(text)  # noqa: PTH113


def load_stored_site(workspace: Workspace, source: Source) -> LoadedSite:
    with open_lineage_check(workspace) as check:
        check.require_source(source)
    with workspace.database.read() as ledger:
        [file] = get_source_files(ledger, source)
    site = msgspec.json.decode(workspace.store.read_object(file.object), type=Site)
    return LoadedSite(site, get_input_digests(source), source.disclosure)


def _read_file[T](workspace: Workspace, path: Path, schema: type[T]) -> tuple[T, dict[str, str], list[str]]:
    """Return the file's content, inputs and disclosure. An edited export keeps its stored site's lineage."""
    data = read_limited_bytes(path, MAX_TEXT_BYTES)
    decode = msgspec.json.decode if path.suffix.lower() == ".json" else msgspec.toml.decode
    try:
        document = decode(decode_text(data, path), type=dict[str, Any])
        reference = msgspec.convert(document.pop(FITTED_TABLE, {}), FittedSiteReference)
        content = msgspec.convert(document, schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a {schema.__name__.lower()}: {str(error).replace('$.', '')}. Correct the file; "
            "docs/site.md gives its keys."
        ) from error
    inputs = {f"file:{path.name}": compute_digest(data)}
    with workspace.database.read() as ledger:
        originals = find_sources_by_digests(ledger, [reference.site])
    disclosure = reference.disclosure
    for original in (load_stored_site(workspace, source) for source in originals):
        inputs, disclosure = merge_inputs(inputs, original.inputs), original.disclosure
    return content, inputs, disclosure


def _normalise_class_names(site: Site, track: Track, path: Path) -> Site:
    classes: dict[str, ClassPrior] = {}
    for name, prior in site.classes.items():
        if (class_name := find_track_class(name, track.classes)) is None:
            raise InputError(
                f"{path}: classes.{name}: not a class of {track.name}. "
                f"{suggest_closest_match(name, track.classes)}"
            )
        if class_name in classes:
            raise InputError(f"{path}: classes.{name}: a second table for {class_name}. Keep one.")
        classes[class_name] = prior
    return Site(site.rig, classes)
