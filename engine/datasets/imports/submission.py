"""Import of an externally built submission. Parts are parsed as the server does, and never rewritten."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from engine.datasets.imports.source_storage import ImportResult
from engine.io.clouds import read_cloud, require_cloud_files
from engine.io.zip_writer import write_zip
from engine.utils.code_version import get_code_version
from engine.workspace.access_control import open_gate
from engine.workspace.components import load_frames, store_component
from engine.workspace.frame_origins import hash_frames
from engine.workspace.frames import open_source_frames
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.reused_paths import record_zip_path
from engine.workspace.workspace import Workspace
from guards.archive import DECLARATION, PREDICTIONS, Archive, list_frame_names, read_archive
from guards.bundle import is_system_file, open_bundle
from guards.declaration import format_declaration
from guards.errors import InputError, format_truncated_list, suggest_closest_match
from guards.identity import serialize_frame
from guards.limits import MAX_FILE_BYTES, read_limited_bytes
from guards.problems import format_problems
from guards.track import FRAMES
from ledger.components import Lineage, add_components, get_lineages, repair_components
from ledger.names import check_name
from ledger.sources import get_current_sources, get_input_digests
from ledger.submissions import Submission, add_submission, get_current_submissions


def import_submission(
    workspace: Workspace,
    path: str | Path,
    name: str,
    *,
    frames: str | Path | None = None,
    base: str | None = None,
) -> ImportResult:
    """Import a submission from a zip, a directory with a zip's layout, or a predictions file with `frames`.

    `frames` is a directory, or the name of a submission or a synthetic source. `base` names the submission
    that this one modifies, which its verdicts are relative to.
    """
    path = Path(path)
    check_name(name)
    base_id = workspace.load_history().get_submission(base).id if base else None
    frames_inputs = _get_frames_inputs(workspace, frames)
    with _open_as_zip(workspace, path, frames) as zip_path:
        archive = read_archive(zip_path, workspace.track)
        if archive.classes is None or archive.frames is None:
            raise InputError(f"{path} cannot be imported:{format_problems(archive.problems)}")
        if frames is not None and not frames_inputs:
            with open_lineage_check(workspace) as check:
                check.require_frames(hash_frames(archive.frames), f"A frame of '{frames}'")
        submission, is_new = store_submission(
            workspace, zip_path, archive, name, str(path.resolve()), base_id, frames_inputs
        )
    counts = {part: len(boxes) for part, boxes in archive.classes.items()} | {FRAMES: len(archive.frames)}
    notes = [*map(str, archive.problems), *archive.notes]
    stored_parts = workspace.load_history().submissions[name].parts
    if zip_path == path:
        with workspace.database.write() as ledger:
            record_zip_path(workspace, ledger, path, submission.zip_sha256)
    if damaged_parts := [
        part for part in archive.classes if workspace.store.find_fault(stored_parts[part].object)
    ]:
        notes.append(
            f"The stored {format_truncated_list(damaged_parts)} is still damaged, as a zip does not record "
            "which boxes were derived. `engine ledger check` shows how to rebuild it."
        )
    return ImportResult(submission.name, "submission", is_new, counts, notes)


def _get_frames_inputs(workspace: Workspace, frames: str | Path | None) -> dict[str, str]:
    """Return the lineage inputs if `frames` names a synthetic source. Raise if that source is refused."""
    if not isinstance(frames, str) or workspace.load_history().has_submission(frames):
        return {}
    with workspace.database.read() as ledger:
        source = get_current_sources(ledger).get(frames)
    if source is None or source.kind != "synthetic":
        return {}
    with open_lineage_check(workspace) as check:
        check.require_source(source)
    return get_input_digests(source)


def store_submission(
    workspace: Workspace,
    zip_path: Path,
    archive: Archive,
    name: str,
    origin: str,
    base_id: int | None = None,
    frames_inputs: Mapping[str, str] | None = None,
) -> tuple[Submission, bool]:
    """Store the zip and its readable parts, and return the submission and whether it is new."""
    with open_gate(workspace) as gate:
        for member, points in archive.readable_frames.items():
            gate.require_synthetic(f"{origin}: {member}", points)
    parts = {
        part: store_component(workspace, part, content) for part, content in archive.get_contents().items()
    }
    zip_object = workspace.store.put_object(zip_path.read_bytes(), ".zip")
    sha256 = zip_object.removesuffix(".zip")
    inputs = {FRAMES: frames_inputs or {}}
    lineages = [
        Lineage(
            component=component.id,
            source=name,
            inputs={"zip": sha256, **inputs.get(part, {})},
            code_version=get_code_version(),
        )
        for part, component in parts.items()
    ]
    with workspace.database.write() as ledger:
        # A zip does not flag derived boxes, so it cannot repair a component that has them.
        repairable = (
            component
            for component in parts.values()
            if not any(lineage.derived for lineage in get_lineages(ledger, component.id))
        )
        repair_components(ledger, workspace.store, repairable)
        for existing in get_current_submissions(ledger).values():
            if (existing.name, existing.zip_sha256) == (name, sha256) and base_id in (None, existing.base_id):
                return existing, False
        submission = Submission(
            ledger.get_next_id("submissions"), name, sha256, zip_object, base_id, None, None, parts
        )
        add_components(ledger, parts.values(), lineages)
        add_submission(ledger, submission, dict.fromkeys(parts, "imported"))
    return submission, True


@contextmanager
def _open_as_zip(workspace: Workspace, path: Path, frames: str | Path | None) -> Iterator[Path]:
    """Yield `path` if it is a zip, or else a temporary zip of its content and `frames`."""
    is_predictions = path.suffix.lower() == ".json"
    if is_predictions and frames is None:
        raise InputError(f"{path} holds no frames. Add --frames with the frames that were uploaded with it.")
    if not is_predictions and not path.is_dir():
        if frames is not None:
            raise InputError(f"{path} is a zip, which has its own frames. Omit --frames.")
        yield path
        return

    members: dict[str, bytes | memoryview] = {
        DECLARATION: format_declaration(workspace.config.team, workspace.track).encode()
    }
    if is_predictions:
        members[PREDICTIONS] = read_limited_bytes(path, MAX_FILE_BYTES)
    else:
        members |= _read_directory_members(path, with_frames=frames is None)
    if frames is not None:
        members |= _read_frame_members(workspace, frames)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_zip(zip_path := Path(temporary_directory, path.stem + ".zip"), members, workspace.track)
        yield zip_path


def _read_directory_members(path: Path, *, with_frames: bool) -> dict[str, bytes]:
    with open_bundle(path) as bundle:
        matches = bundle.find_members(PREDICTIONS)  # an extracted zip can have a parent directory
        if len(matches) > 1 and matches[0] != PREDICTIONS:
            raise InputError(
                f"{path} holds several submissions: {format_truncated_list(matches)}. Give the directory of "
                "one."
            )
        root = matches[0].removesuffix(PREDICTIONS) if matches else ""
        prefixes = (PREDICTIONS, "declaration.", *(["synthetic/"] if with_frames else []))
        names = (name.removeprefix(root) for name in bundle.sizes if name.startswith(root))
        names = (name for name in names if not is_system_file(name))  # copying a directory can add `._` files
        return {name: bundle.read(root + name) for name in names if name.startswith(prefixes)}


def _require_frame_count(frames: str | Path, actual: int, expected: int) -> None:
    if actual != expected:
        raise InputError(f"'{frames}' has {actual} frames. Give the {expected} that were uploaded.")


def _read_frame_members(workspace: Workspace, frames: str | Path) -> Mapping[str, bytes | memoryview]:
    history, names = workspace.load_history(), list_frame_names(workspace.track)
    with workspace.database.read() as ledger:
        sources = {
            name: source for name, source in get_current_sources(ledger).items() if source.kind == "synthetic"
        }

    if (
        isinstance(frames, str)
        and history.has_submission(frames)
        and (component := history.get_submission(frames).parts.get(FRAMES))
    ):
        clouds = load_frames(workspace, component)
    elif isinstance(frames, str) and frames in sources:
        with open_gate(workspace) as gate:
            lazy_frames = open_source_frames(workspace, gate, sources[frames], "import")
            _require_frame_count(frames, len(lazy_frames), len(names))
            clouds = list(lazy_frames)
    elif Path(frames).exists():
        files = require_cloud_files(Path(frames))
        _require_frame_count(frames, len(files), len(names))
        # A .bin file is copied unchanged, even if it is invalid, because the server measured those bytes.
        uploaded = (
            read_limited_bytes(file, MAX_FILE_BYTES)
            if file.suffix.lower() == ".bin"
            else serialize_frame(read_cloud(file))
            for file in files
        )
        return dict(zip(names, uploaded, strict=True))
    else:
        hint = suggest_closest_match(str(frames), [*history.submissions, *sources])
        raise InputError(f"'{frames}' is not a directory, a submission or a synthetic source. {hint}")
    return dict(zip(names, map(serialize_frame, clouds), strict=True))
