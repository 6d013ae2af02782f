"""`engine validate`: lists the problems of any submission zip."""

from pathlib import Path

import msgspec

from engine.io.clouds import decode_cloud
from engine.workspace.lineage_check import LineageCheck, open_lineage_check
from engine.workspace.workspace import Workspace
from guards.archive import Archive, read_archive
from guards.bundle import open_bundle
from guards.errors import GuardError, InputError
from guards.fingerprints import FingerprintSet
from guards.gate import Gate, KnownFrames
from guards.kit import list_test_clouds, read_kit
from guards.problems import Problem
from guards.track import FRAMES, Track
from ledger.store import hash_file


class ZipValidationResult(msgspec.Struct, frozen=True):
    valid: bool
    problems: list[Problem]
    notes: list[str]


def validate(
    zip_path: str | Path, *, workspace: Workspace | None = None, kit: str | Path | None = None
) -> ZipValidationResult:
    """Validate a zip against `kit` if it is given, or else against the workspace's track."""
    zip_path = Path(zip_path)
    if zip_path.is_dir():
        raise InputError(
            f"{zip_path} is a directory. Zip its contents, and validate the zip that you will upload."
        )
    if kit is not None:
        track = read_kit(Path(kit))
        archive = read_archive(zip_path, track)
        _add_real_point_problems(archive, _create_kit_gate(Path(kit), track))
    elif workspace is not None:
        archive = read_archive(zip_path, workspace.track)
        with open_lineage_check(workspace) as check:
            _add_real_point_problems(archive, check.gate)
            _add_refused_part_problems(archive, check, hash_file(zip_path))
    else:
        raise InputError(
            "There is no workspace here to take the track from. Add --kit with the starting kit."
        )
    return ZipValidationResult(not archive.problems, archive.problems, archive.notes)


def _create_kit_gate(kit: Path, track: Track) -> Gate:
    with open_bundle(kit) as bundle:
        fingerprints = FingerprintSet.from_clouds(
            (Path(name).stem, decode_cloud(bundle.read(name), f"{kit}/{name}"))
            for name in list_test_clouds(bundle)
        )
    return Gate(track, 0, KnownFrames(forbidden=lambda: [fingerprints] if fingerprints.frames else []))


def _add_refused_part_problems(archive: Archive, check: LineageCheck, sha256: str) -> None:
    contents = archive.get_contents()
    has_real_points = any(problem.code == "real-points" for problem in archive.problems)
    for part, identity in archive.compute_identities(check.workspace.track).items():
        if part == FRAMES and has_real_points:
            continue
        try:
            check.require_archive_part(part, identity.id, sha256, contents[part])
        except GuardError as error:
            archive.add_problem("breaks a rule", "refused-lineage", part, str(error))
    archive.notes.extend(check.notes)


def _add_real_point_problems(archive: Archive, gate: Gate) -> None:
    for name, points in archive.readable_frames.items():
        try:
            gate.require_synthetic(name, points)
        except GuardError as error:
            archive.add_problem("breaks a rule", "real-points", name, str(error).removeprefix(f"{name} "))
