"""`engine site show`: a stored site, and its export to editable TOML files."""

from pathlib import Path
from typing import Any

import msgspec

from engine.simulation.site.loading import FITTED_TABLE, FittedSiteReference, load_stored_site
from engine.simulation.site.model import Site
from engine.simulation.site.results import SiteFitSummary, SiteResult
from engine.structures.rig import Rig
from engine.workspace.outputs import check_output_file, write_output
from engine.workspace.workspace import Workspace
from guards.errors import InputError
from ledger.source_details import SiteDetails
from ledger.sources import get_source_by_name


def show_site(
    workspace: Workspace, name: str, *, out: str | Path | None = None, rig_out: str | Path | None = None
) -> SiteResult:
    """Return a stored site.

    Write it to `out` and its rig to `rig_out` as TOML, without overwriting a file that differs.
    """
    with workspace.database.read() as ledger:
        source = get_source_by_name(ledger, name, "site")
    site, _, disclosure = load_stored_site(workspace, source)
    details, files = source.get_details(SiteDetails), {}
    header = f"From the site '{name}'{', which is simulated' if details.simulated else ''}."
    reference = FittedSiteReference(source.digest, disclosure)
    if out is not None:
        files[Path(out)] = _as_toml(site, header, reference)
    if rig_out is not None:
        if site.rig is None:
            raise InputError(f"'{name}' has no rig to write. Fit one on frames with per-point ranges.")
        if Path(rig_out).resolve() in map(Path.resolve, files):
            raise InputError(f"{rig_out} cannot hold both the site and its rig. Give two files.")
        files[Path(rig_out)] = _as_toml(site.rig, header, reference)
    for path, data in files.items():
        if path.suffix.lower() != ".toml":
            raise InputError(f"{path} would hold TOML. Give a name that ends in .toml.")
        check_output_file(path, None, data)
    for path, data in files.items():
        write_output(path, data, None)
    fit = msgspec.convert(details.fit, SiteFitSummary)
    return SiteResult(
        name, site, fit, disclosure, bool(details.simulated), details.notes, written=list(map(str, files))
    )


def _as_toml(content: Site | Rig, header: str, reference: FittedSiteReference) -> bytes:
    import tomlkit

    document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(content))
    for prior in document.get("classes", {}).values():
        if placement := prior.get("placement"):
            rows = tomlkit.array().multiline(True)
            rows.extend([round(weight) for weight in row] for row in placement["weights"])
            placement["weights"] = rows
    document[FITTED_TABLE] = msgspec.to_builtins(reference)
    return f"# {header} Keep the table [{FITTED_TABLE}].\n\n{tomlkit.dumps(document)}".encode()
