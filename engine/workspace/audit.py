"""Fingerprinting of the forbidden frames, and checks of imported sources against the fingerprints."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine.workspace.access_control import (
    FingerprintCoverage,
    load_fingerprints,
    log_coverage,
    open_gate,
    store_fingerprints,
)
from engine.workspace.workspace import Workspace
from guards.errors import GuardError, InputError, LedgerError, Refusal
from guards.gate import ForbiddenFrameError, Gate
from ledger.guard_log import (
    FAILURE_PREFIX,
    GuardCheck,
    add_checks,
    add_fingerprints,
    get_check_result,
    get_current_fingerprints,
    get_failed_subjects,
    get_failure_causes,
    has_check,
    make_self_test_check,
)
from ledger.sources import Source, get_current_sources, get_source_by_name, get_source_files

if TYPE_CHECKING:
    from guards.clouds import Cloud


NO_REAL_POINTS = "no real points"
_log = logging.getLogger(__name__)


class GuardAuditResult(msgspec.Struct, frozen=True):
    coverage: FingerprintCoverage
    self_tested: int  # frames that were perturbed and still matched their fingerprints
    sources: list[str]  # real sources that hold no forbidden frame


def fingerprint_forbidden(
    workspace: Workspace, sequence: str | Path, *, columns: int | None = None
) -> GuardAuditResult:
    """Fingerprint the forbidden frames of a raw recording. Only hashes of their points are stored."""
    from engine.io.clouds import read_cloud, require_cloud_files
    from guards.fingerprints import FingerprintSet

    sequence = Path(sequence)
    with open_gate(workspace) as gate:
        forbidden = gate.ids.forbidden
        files = {
            forbidden[frame]: path
            for path in require_cloud_files(sequence)
            if (frame := gate.ids.try_parse(path.name)) is not None and frame in forbidden
        }
        if not files:
            raise InputError(
                f"{sequence} holds no forbidden frame. Give the raw recording, with files named like "
                f"{next(iter(forbidden.values()))}.ply."
            )
        clouds = (
            (name, gate.read_frame(name, str(sequence), "fingerprinting", partial(read_cloud, path, columns)))
            for name, path in files.items()
        )
        stored = store_fingerprints(workspace, FingerprintSet.from_clouds(clouds), forbidden=True)
    with workspace.database.write() as ledger:
        add_fingerprints(ledger, stored)
        add_checks(ledger, [make_self_test_check(stored.object)])
    return audit(workspace)


def audit(workspace: Workspace) -> GuardAuditResult:
    """Self-test the stored fingerprints, then raise if a real source holds a forbidden frame."""
    from engine.workspace.frames import make_frame_loaders

    current_coverage = log_coverage(workspace)
    with workspace.database.read() as ledger:
        sources = {source.id: source for source in get_current_sources(ledger).values()}
        stored = [entry for entry in get_current_fingerprints(ledger) if entry.source_id in sources]
    real_sources = [source for source in sources.values() if source.kind == "real"]
    with open_gate(workspace) as gate:
        for entry in stored:
            frame = entry.frames[entry.sizes.index(max(entry.sizes))]
            load = make_frame_loaders(workspace, gate, sources[entry.source_id or 0], "fingerprinting")[frame]
            load_fingerprints(workspace, entry).run_self_test(frame, load())
        with workspace.database.write() as ledger:
            add_checks(ledger, [make_self_test_check(entry.object) for entry in stored])
        for source in real_sources:
            require_allowed(workspace, gate, source)
    return GuardAuditResult(current_coverage, len(stored), [source.name for source in real_sources])


def _make_passed_check(gate: Gate, source: Source) -> GuardCheck:
    if source.kind == "synthetic":
        return GuardCheck(NO_REAL_POINTS, source.digest, gate.version, "passed")
    return GuardCheck("source passes the gate", source.digest, gate.forbidden_version, "passed")


def record_gate_pass(workspace: Workspace, gate: Gate, name: str) -> None:
    """Record that every frame of a source has just passed `gate`, so that no audit reads them again."""
    with workspace.database.write() as ledger:
        add_checks(ledger, [_make_passed_check(gate, get_source_by_name(ledger, name, "real", "synthetic"))])


def require_allowed(workspace: Workspace, gate: Gate, source: Source) -> None:
    """Raise if a real source is refused. It is read again only if the margin or fingerprints changed."""
    check = _make_passed_check(gate, source)
    with workspace.database.read() as ledger:
        result = get_check_result(ledger, check)
        has_failed = check.subject in get_failed_subjects(ledger, check.guard)
    # SQL views use a source's latest row, so a cached result that differs from that row is appended again.
    if result is None or result.startswith(FAILURE_PREFIX) != has_failed:
        result = result or _check_real_frames(workspace, gate, source)
        with workspace.database.write() as ledger:
            add_checks(ledger, [check._replace(result=result)])
    if result.startswith(FAILURE_PREFIX):
        raise ForbiddenFrameError(
            f"{result.removeprefix(FAILURE_PREFIX)}\nSupersede '{source.name}', import it again with "
            "--skip-forbidden, and rebuild what was fitted on it."
        )


def _check_real_frames(workspace: Workspace, gate: Gate, source: Source) -> str:
    """Return the result for `guard_checks`. Ids are checked first, since that reads no file."""
    from engine.utils.parallel import map_parallel
    from engine.workspace.frames import get_aliases, load_frame

    _log.info("Checking '%s' against the current fingerprints and margin", source.name)
    with workspace.database.read() as ledger:
        files = get_source_files(ledger, source)
    refused_files = [
        file for file in files if gate.is_id_rejected(file.key, "audit", get_aliases(source, file))
    ]
    loaders = [
        partial(load_frame, workspace, gate, source, file, "audit") for file in refused_files[:1] or files
    ]
    try:
        for _ in map_parallel(call, loaders, "Checking"):
            pass
    except ForbiddenFrameError as error:
        return f"{FAILURE_PREFIX}{error}"
    return "passed"


def _find_load_error(load: Callable[[], Cloud]) -> Refusal | None:
    try:
        load()
    except (InputError, LedgerError) as error:
        return error
    return None


def require_no_real_points(workspace: Workspace, gate: Gate, source: Source) -> None:
    """Raise if a synthetic source holds real points. The result is cached for each gate version.

    Raise the read error of an unreadable frame, unless real points were found, now or earlier.
    """
    check = _make_passed_check(gate, source)
    with workspace.database.read() as ledger:
        if has_check(ledger, check):
            return
        failures = get_failure_causes(ledger, check.guard, check.subject)
    if gate.version in failures:
        raise GuardError(failures[gate.version])

    from engine.utils.parallel import map_parallel
    from engine.workspace.frames import open_source_frames

    loaders = open_source_frames(workspace, gate, source, "audit").loaders
    try:
        load_errors = [
            *filter(
                None, map_parallel(_find_load_error, loaders, f"Checking '{source.name}' for real points")
            )
        ]
    except GuardError as error:
        with workspace.database.write() as ledger:
            add_checks(ledger, [check._replace(result=f"{FAILURE_PREFIX}{error}")])
        raise
    if load_errors:
        raise GuardError(next(iter(failures.values()))) if failures else load_errors[0]
    with workspace.database.write() as ledger:
        add_checks(ledger, [check])
