"""Forecasts for a submission that is given by name or as a zip."""

from pathlib import Path
from typing import TYPE_CHECKING

from engine.submission.results.forecast import Forecast, compute_forecast
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.name_resolution import find_submission
from engine.workspace.workspace import Workspace
from guards.errors import InputError
from guards.problems import format_problems
from ledger.store import hash_file
from ledger.submissions import Submission

if TYPE_CHECKING:
    from guards.archive import Archive


def read_complete_archive(workspace: Workspace, path: Path) -> "Archive":
    """Read a zip. Raise InputError if its predictions or frames are unreadable."""
    from guards.archive import read_archive  # a known submission needs no NumPy

    archive = read_archive(path, workspace.track)
    if archive.classes is None or archive.frames is None:
        raise InputError(f"{path} is not a complete submission:{format_problems(archive.problems)}")
    return archive


def predict(workspace: Workspace, zip_or_name: str | Path) -> Forecast:
    """Forecast the scores of a submission or of any zip, from the current measurements."""
    history = workspace.load_history()
    target = find_submission(history, zip_or_name)
    if isinstance(target, Submission):
        with open_lineage_check(workspace) as check:
            check.require_submission(target)
    # A zip that was built here, or that the server has accepted, needs no validation.
    if isinstance(target, Submission) and (
        target.zip_object is None or any(upload.rejection is None for upload in history.get_uploads(target))
    ):
        return compute_forecast(history, target.parts, history.get_base(target))

    path = target if isinstance(target, Path) else workspace.store.get_verified_path(target.zip_object or "")
    archive = read_complete_archive(workspace, path)
    if rejected := [problem for problem in archive.problems if problem.effect == "rejected"]:
        raise InputError(
            f"The server would reject {zip_or_name}, so it has no forecast:{format_problems(rejected)}"
        )
    identities = archive.compute_identities(workspace.track)
    if isinstance(target, Submission):
        return compute_forecast(history, identities, history.get_base(target))
    with open_lineage_check(workspace) as check:
        sha256 = hash_file(path)
        for part, content in archive.get_contents().items():
            check.require_archive_part(part, identities[part].id, sha256, content)
    return compute_forecast(history, identities)
