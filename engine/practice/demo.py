"""`engine demo`: the whole workflow on the practice track, from data generation to the final upload."""

import logging
from pathlib import Path

import msgspec

from engine.geometry.device import choose_device
from engine.practice.create import create_practice
from engine.practice.server import submit_practice
from engine.submission.build.run import build
from engine.submission.results.forecast import compute_forecast
from engine.submission.results.record import record
from engine.submission.results.verdicts import Verdict, compute_verdicts
from engine.training.run import train
from engine.workspace.workspace import Workspace
from guards.errors import Refusal, require_in_range
from guards.score_formula import COMBINED, list_server_keys
from ledger.history import History
from ledger.store import write_durably
from ledger.uploads import Upload

Scores = dict[str, float | None]
_PROBE_DIRECTORY = Path(__file__).with_name("probes")
_PROBES = ("baseline", "multiplexed-1", "multiplexed-2", "surgical")
_FINAL_NAME = "final-1"
_UPLOADS_PER_DAY = 10  # the demo uses five, which leaves the user the real track's quota of five
_logger = logging.getLogger(__name__)


class ProbeResult(msgspec.Struct, frozen=True):
    """An experimental upload, with the verdict for each part that it changed."""

    name: str
    score_combined: float
    changes: dict[str, Verdict]


class DemoResult(msgspec.Struct, frozen=True, kw_only=True):
    workspace: str
    probes: list[ProbeResult]
    baseline: Scores
    forecast: Scores  # of the final upload, from the earlier uploads
    server: Scores
    largest_difference: float  # between `forecast` and `server`
    taken_from: dict[str, str]  # the upload that measured each part of the final upload
    simulated: bool = True


def run_demo(
    directory: str | Path, *, seed: int = 0, epochs: int = 3, twin_frames: int = 400, device: str = "auto"
) -> DemoResult:
    """Run the demo in `directory`. Call it again to resume, or to get the result of a finished demo."""
    require_in_range("epochs", epochs, 1)
    choose_device(device)
    _logger.info("1/4 Generating the simulated practice track")
    create_practice(directory, twin_frames=twin_frames, uploads_per_day=_UPLOADS_PER_DAY, seed=seed)
    workspace = Workspace(directory)

    _logger.info("2/4 Training PointPillars on its twin, from scratch, with GA-EIRFS")
    train(workspace, "twin", "detector", config="cpu", val="val", epochs=epochs, seed=seed, device=device)

    _logger.info("3/4 Uploading a baseline, two multi-class probes and a single-class probe")
    recipes = [workspace.root / "recipes" / f"{name}.toml" for name in _PROBES]
    for recipe in recipes:
        if not recipe.exists():
            write_durably(recipe, (_PROBE_DIRECTORY / recipe.name).read_bytes())
    probes = [_ensure_uploaded(workspace, recipe, recipe.stem, device) for recipe in recipes]

    _logger.info("4/4 Building `final` from the best measured parts, and uploading it")
    final = _ensure_uploaded(workspace, "final", _FINAL_NAME, device)

    history, keys = workspace.load_history(), list_server_keys(workspace.track)
    final_forecast = compute_forecast(history.truncate_before(final), final.submission.parts)
    baseline, server = (
        {key: upload.scores[key].value if key in upload.scores else None for key in keys}
        for upload in (probes[0], final)
    )
    return DemoResult(
        workspace=str(workspace.root),
        probes=[_summarise_probe(history, upload) for upload in probes],
        baseline=baseline,
        forecast=final_forecast.scores,
        server=server,
        largest_difference=max(
            abs(value - final.scores[key].value)
            for key, value in final_forecast.scores.items()
            if value is not None
        ),
        taken_from=final_forecast.measured_in,
    )


def _ensure_uploaded(workspace: Workspace, recipe: str | Path, name: str, device: str) -> Upload:
    """Return the upload `name`. Build, submit and record it unless an earlier call did."""

    def find_upload() -> Upload | None:
        uploads = workspace.load_history().valid_uploads
        return next((upload for upload in uploads if upload.submission.name == name), None)

    if find_upload() is None:
        build_result = build(workspace, recipe, name=name, device=device)
        history = workspace.load_history()
        # If no probe improved on the baseline, `final` is identical to it.
        again = bool(history.get_uploads(history.get_submission(name, to_record=True)))
        record(workspace, name, submit_practice(workspace.root, build_result.zip).file, again=again)
    if (upload := find_upload()) is None:
        raise Refusal(f"The upload of '{name}' is invalid; `engine status` shows why. Use a new directory.")
    _logger.info("'%s' scored %.4f", name, upload.scores[COMBINED].value)
    return upload


def _summarise_probe(history: History, upload: Upload) -> ProbeResult:
    changes = {
        part: verdict
        for part, verdict in compute_verdicts(history, upload).items()
        if verdict.gain is not None and verdict.role == "change"
    }
    return ProbeResult(upload.submission.name, upload.scores[COMBINED].value, changes)
