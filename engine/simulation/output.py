"""Resumable writing of generated frames in the twin's layout, and their registration as a dataset."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from engine.datasets.imports.source_storage import save_source
from engine.datasets.label_store import LabelWriter
from engine.datasets.label_text import format_labels, parse_labels
from engine.datasets.provenance import Provenance, merge_provenance, write_provenance
from engine.simulation.site.class_priors import Priors
from engine.structures.labels import Labels
from engine.structures.rig import Rig
from engine.utils.code_version import get_code_version
from engine.utils.parallel import map_parallel
from engine.workspace.outputs import OutputKind, check_output_file, check_output_location, write_output
from engine.workspace.workspace import Workspace
from guards.bundle import contains_files, encode_pretty_json
from guards.clouds import Cloud
from guards.digests import compute_digest
from guards.errors import InputError
from ledger.names import check_name, require_unused, to_directory_name
from ledger.source_details import SyntheticDetails
from ledger.sources import SourceFile, get_current_sources, get_source_files
from ledger.store import compute_object_name, find_file_fault, write_durably

SETTINGS_FILE, _JOURNAL_FILE = "simulated.json", "journal.jsonl"


class GeneratedFrame(NamedTuple):
    points: Cloud
    labels: Labels
    counts: dict[str, int]  # statistics, summed over all frames


@dataclass(frozen=True)
class GenerationJob:
    """A dataset to generate. `generate_frame` must depend only on the frame id and the other fields."""

    frames: Sequence[str]
    generate_frame: Callable[[str], GeneratedFrame]
    settings: dict[str, Any]
    rig: Rig | None  # the rig that scanned the frames, if known
    priors: Priors = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    disclosure: Sequence[str] = ()
    description: str = "Simulating"


class GenerationResult(msgspec.Struct):
    name: str
    folder: str
    new: bool  # False if an identical dataset already had this name
    frames: int
    resumed: int  # frames reused from an earlier run
    classes: dict[str, int]
    counts: dict[str, int]
    settings: dict[str, Any]
    notes: list[str] = []


class _JournalEntry(msgspec.Struct):
    """A journal line, appended after a frame's files are written."""

    frame: str
    cloud: str
    labels: str
    points: int
    tally: dict[str, int]


def generate_dataset(
    workspace: Workspace,
    name: str,
    job: GenerationJob,
    *,
    out: str | Path | None = None,
    jobs: int | None = None,
    check: Callable[[Counter[str]], list[str]] = lambda _: [],
) -> GenerationResult:
    """Generate the job's frames and register them as the dataset `name`.

    `check` receives the summed statistics before registration. It raises InputError or returns notes.
    """
    track = workspace.track
    identity = msgspec.json.encode(
        [job.settings, job.rig, job.priors, job.inputs, track.classes, track.point_range, get_code_version()]
    )
    made_by = job.settings | {"job": compute_digest(identity)[:16]}
    directory = Path(out) if out else workspace.root / "datasets" / to_directory_name(name)
    recorded_paths = [
        workspace.to_recorded_path(_get_frame_paths(directory, frame)[0]) for frame in job.frames
    ]
    _require_available_name(workspace, name, made_by, recorded_paths)
    completed = _prepare_directory(directory, made_by)
    provenance = Provenance(
        name=name,
        kind="synthetic",
        simulated=True,
        made_from=job.inputs,
        disclosure=list(job.disclosure),
        rig=job.rig,
    )
    write_provenance(directory, {"frames": provenance})

    def process_frame(frame: str) -> tuple[_JournalEntry, Labels, bool]:
        cloud, text = _get_frame_paths(directory, frame)
        entry = completed.pop(frame, None)
        if entry and not (find_file_fault(cloud, entry.cloud) or find_file_fault(text, entry.labels)):
            return entry, parse_labels(text.read_bytes(), str(text)), True
        generated = job.generate_frame(frame)
        return _write_frame(directory, frame, generated, entry), generated.labels, False

    files, labels, counts, resumed_count = [], LabelWriter(), Counter[str](), 0
    results = map_parallel(process_frame, job.frames, job.description, jobs)
    with (directory / _JOURNAL_FILE).open("ab", buffering=0) as journal, closing(results):
        for recorded_path, (entry, frame_labels, is_resumed) in zip(recorded_paths, results, strict=True):
            if not is_resumed:
                # The leading newline terminates a line that a crash truncated.
                journal.write(b"\n" + msgspec.json.encode(entry))
            files.append(SourceFile(entry.frame, entry.cloud, entry.points, recorded_path))
            labels.add_frame(entry.frame, frame_labels)
            counts.update(entry.tally)
            resumed_count += is_resumed
    try:
        notes = check(counts)
    except InputError:
        # Otherwise they would block a rerun with corrected settings.
        _delete_frames(directory, job.frames)
        raise
    details = SyntheticDetails(
        columns=None,
        layout="twin",
        made_by=made_by,
        **merge_provenance([[provenance]]),
        **labels.store_table(workspace.store),
    )
    is_new = save_source(workspace, name, "synthetic", directory, files, details)
    classes = dict(labels.counts.most_common())
    return GenerationResult(
        name, str(directory), is_new, len(files), resumed_count, classes, dict(counts), job.settings, notes
    )


def _require_available_name(
    workspace: Workspace, name: str, made_by: dict[str, Any], recorded_paths: list[str]
) -> None:
    """Raise before generating if `name` is in use. The same job may rerun, to repair its files."""
    check_name(name)
    with workspace.database.read() as ledger:
        source = get_current_sources(ledger).get(name)
        is_same_job = source and (source.made_by or {}).get("job") == made_by["job"]
        if not (
            source
            and is_same_job
            and [file.path for file in get_source_files(ledger, source)] == recorded_paths
        ):
            require_unused(ledger, name)


def _prepare_directory(directory: Path, made_by: dict[str, Any]) -> dict[str, _JournalEntry]:
    """Write the job's settings to `directory`, and return the journal entries of its completed frames."""
    settings, journal, completed = directory / SETTINGS_FILE, directory / _JOURNAL_FILE, {}
    expected_settings = encode_pretty_json(made_by)
    check_output_location(directory)
    if not settings.exists() and contains_files(directory):
        raise InputError(f"{directory} already holds other files. Give an empty or new directory with --out.")
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(msgspec.DecodeError):  # a truncated line; its frame is regenerated
            entry = msgspec.json.decode(line, type=_JournalEntry)
            completed[entry.frame] = entry
    if any(directory.glob("pcd/*")) and settings.read_bytes() != expected_settings:
        raise InputError(
            f"{directory} holds frames made with other settings or by another version; {SETTINGS_FILE} there "
            "lists them. Repeat those to resume, delete the directory, or give another with --out."
        )
    write_output(settings, expected_settings, OutputKind.DATASET_METADATA)
    for path in _get_frame_paths(directory, ""):
        path.parent.mkdir(exist_ok=True)
    return completed


def _delete_frames(directory: Path, frames: Sequence[str]) -> None:
    for path in (
        directory / _JOURNAL_FILE,
        *(path for frame in frames for path in _get_frame_paths(directory, frame)),
    ):
        path.unlink()


def _get_frame_paths(directory: Path, frame: str) -> tuple[Path, Path]:
    return directory / "pcd" / f"{frame}.npy", directory / "lbl" / f"{frame}.txt"


def _write_frame(
    directory: Path, frame: str, generated: GeneratedFrame, journal_entry: _JournalEntry | None
) -> _JournalEntry:
    """Write a frame's files.

    An existing file is replaced only if it matches `journal_entry` or is corrupt, since any other may contain
    the user's edits.
    """
    if not len(generated.points):
        raise InputError(f"Frame {frame} would have no points. Check the rig against the track's range.")
    cloud, text = io.BytesIO(), format_labels(generated.labels, actors=True).encode()
    np.save(cloud, generated.points)
    cloud_path, text_path = _get_frame_paths(directory, frame)
    if not _is_unreadable_cloud(cloud_path) and (
        not journal_entry or find_file_fault(cloud_path, journal_entry.cloud)
    ):
        check_output_file(cloud_path, None, cloud.getvalue())
    if not journal_entry or find_file_fault(text_path, journal_entry.labels):
        check_output_file(text_path, None, text)
    # A truncated cloud is unreadable, so it needs no sync. Truncated labels would look like an edit.
    cloud_path.write_bytes(cloud.getbuffer())
    write_durably(text_path, text)
    object_names = compute_object_name(cloud.getbuffer(), ".npy"), compute_object_name(text, ".txt")
    return _JournalEntry(frame, *object_names, len(generated.points), generated.counts)


def _is_unreadable_cloud(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (FileNotFoundError, EOFError, ValueError):
        return True
    return False
