"""Import of directories of synthetic or real frames, with their labels."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from engine.datasets.directory_scan import DirectoryScan, ScannedFrame, make_real_data_error, scan_directory
from engine.datasets.imports.source_storage import ImportResult, save_source
from engine.datasets.label_store import LabelWriter
from engine.datasets.provenance import (
    ProvenanceFields,
    find_exported_aliases,
    find_provenance,
    merge_provenance,
)
from engine.io.clouds import decode_cloud
from engine.io.ply import parse_ply_property_names
from engine.structures.labels import Labels
from engine.utils.parallel import map_parallel
from engine.workspace.access_control import get_fingerprint_coverage, open_gate, store_fingerprints
from engine.workspace.audit import record_gate_pass
from engine.workspace.frame_origins import hash_frames
from engine.workspace.lineage_check import LineageCheck
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.errors import GuardError, InputError, format_truncated_list
from guards.fingerprints import FingerprintSet
from guards.frame_ids import parse_frame_id
from guards.gate import ForbiddenFrameError, Gate
from guards.limits import MAX_FILE_BYTES, MAX_REAL_FRAMES, read_limited_bytes, require_file_size
from ledger.guard_log import StoredFingerprints
from ledger.names import check_name
from ledger.source_details import DatasetDetails, RealDetails, SourceKind, SyntheticDetails
from ledger.sources import (
    SourceFile,
    find_sources_by_digests,
    get_current_sources,
    get_source_files,
    select_real_inputs,
)
from ledger.store import compute_object_name

COPY_LIMIT_BYTES = 1_000_000_000
_LUMPI_FIELDS = {"id", "ray", "azimuth", "distance"}


def import_synthetic(
    workspace: Workspace,
    path: str | Path,
    name: str,
    *,
    columns: int | None = None,
    labels: bool = True,
    in_place: bool | None = None,
) -> ImportResult:
    """Import synthetic frames. Reject LUMPI recordings, known real points and copies of refused frames.

    `in_place` references the files instead of copying them. By default, only a large directory is referenced.
    """
    path = Path(path)
    check_name(name)
    scan = scan_directory(path, labels=labels, real_ids=None)
    importer = _FrameImporter(workspace, scan, _ImportOptions(path, name, "synthetic", columns, in_place))
    provenance = _read_synthetic_provenance(scan)
    with open_gate(workspace) as gate:
        hashes = hash_frames(points for _, points in importer.import_clouds(_SyntheticFilter(gate)))
        LineageCheck(workspace, gate).require_frames(hashes, f"A frame of {path}")
    result = importer.record_source(SyntheticDetails(columns=columns, **provenance))
    if result.new:
        record_gate_pass(workspace, gate, name)
    result.notes.extend(_describe_unchecked_inputs(workspace, provenance.get("inputs", {})))
    return result


def import_real(
    workspace: Workspace,
    path: str | Path,
    name: str,
    *,
    skip_forbidden: bool = False,
    columns: int | None = None,
    labels: bool = True,
    in_place: bool | None = None,
) -> ImportResult:
    """Import real frames. Reject forbidden frames, their neighbours and their copies.

    `skip_forbidden` omits those frames instead of raising. `in_place` is as in `import_synthetic`.
    """
    path = Path(path)
    check_name(name)
    with open_gate(workspace) as gate:
        scan = scan_directory(path, labels=labels, real_ids=gate.ids)
        exported_aliases = find_exported_aliases([frame.path for frame in scan.frames])
        aliases = {
            frame.key: [*gate.links.find_frame_ids(frame.path), *exported_aliases[frame.path]]
            for frame in scan.frames
        }
        frame_filter = _RealFilter(gate, aliases, skip_forbidden)
        refused_frames = [frame for frame in scan.frames if frame_filter.is_id_refused(frame)]
        _require_frame_limit(path, len(scan.frames) - len(refused_frames))
        importer = _FrameImporter(workspace, scan, _ImportOptions(path, name, "real", columns, in_place))
        provenance = merge_provenance(find_provenance(frame.path for frame in scan.frames).values())
        if not skip_forbidden:  # fail now, instead of after minutes of reading a recording
            for frame in refused_frames:
                frame_filter.check_frame(_CloudFile(frame, columns))
        with closing(importer.import_clouds(frame_filter)) as clouds:
            fingerprints = FingerprintSet.from_clouds(clouds)
    skipped_count = len(scan.frames) - len(importer.files)
    if not importer.files:
        raise GuardError(
            f"All {skipped_count} frames in {path} are forbidden, or are neighbours or copies of forbidden "
            "frames. Give frames from another interval of the recording."
        )
    details = RealDetails(
        columns=columns,
        left_out=skipped_count,
        simulated=provenance.get("simulated", False),
        aliases=_select_link_aliases(aliases) or None,
    )
    result = importer.record_source(details, store_fingerprints(workspace, fingerprints, forbidden=False))
    if result.new:
        record_gate_pass(workspace, gate, name)
    counts = {**result.counts, "left_out": skipped_count}
    notes = [*result.notes, str(get_fingerprint_coverage(workspace))]
    return ImportResult(name, "real", result.new, counts, notes)


class _ImportOptions(NamedTuple):
    path: Path
    name: str
    kind: SourceKind
    columns: int | None
    in_place: bool | None  # None to decide by the total file size


@dataclass
class _CloudFile:
    """A frame's file, read lazily and only once, so that the stored bytes are those that were checked."""

    frame: ScannedFrame
    columns: int | None

    @cached_property
    def data(self) -> bytes:
        return read_limited_bytes(self.frame.path, MAX_FILE_BYTES)

    def decode_points(self) -> Cloud:
        return decode_cloud(self.data, str(self.frame.path), self.columns, strict=True)


class _FrameFilter(Protocol):
    def check_frame(self, file: _CloudFile) -> Cloud | None:
        """Return the points if the gate allows the frame. Otherwise raise, or return None to skip it."""


@dataclass(frozen=True)
class _SyntheticFilter:
    gate: Gate

    def check_frame(self, file: _CloudFile) -> Cloud:
        if parse_ply_property_names(file.data) >= _LUMPI_FIELDS:
            raise make_real_data_error(file.frame.path, "has the per-point fields of a LUMPI recording")
        points = file.decode_points()
        self.gate.require_synthetic(str(file.frame.path), points)
        return points


@dataclass(frozen=True)
class _RealFilter:
    gate: Gate
    aliases: Mapping[str, Sequence[str]]  # ids of the frames that a file is linked to, by frame id
    skip_forbidden: bool

    def is_id_refused(self, frame: ScannedFrame) -> bool:
        return self.gate.is_id_rejected(frame.key + frame.path.suffix, "import", self.aliases[frame.key])

    def check_frame(self, file: _CloudFile) -> Cloud | None:
        frame = file.frame
        frame_name, origin = frame.key + frame.path.suffix, str(frame.path.parent)
        try:
            return self.gate.read_frame(
                frame_name, origin, "import", file.decode_points, self.aliases[frame.key]
            )
        except ForbiddenFrameError as error:
            if self.skip_forbidden:
                return None
            raise ForbiddenFrameError(f"{error} --skip-forbidden omits every such frame.") from error


class _ImportedFrame(NamedTuple):
    file: SourceFile
    points: Cloud
    labels: Labels | None


class _FrameImporter:
    """Importer that copies a small directory's frames into the store, and indexes a large one's in place."""

    def __init__(self, workspace: Workspace, scan: DirectoryScan, options: _ImportOptions) -> None:
        for frame in scan.frames:
            require_file_size(frame.path, MAX_FILE_BYTES)
        self.files: list[SourceFile] = []
        self._workspace, self._scan, self._options = workspace, scan, options
        self._label_writer = LabelWriter()
        self._notes = list(scan.notes)
        self._in_place = options.in_place
        if (
            self._in_place is None
            and sum(frame.path.stat().st_size for frame in scan.frames) > COPY_LIMIT_BYTES
        ):
            self._in_place = True
            self._notes.append("The directory is too large to copy, so its files are read in place.")

    def import_clouds(self, frame_filter: _FrameFilter) -> Generator[tuple[str, Cloud], None, None]:
        """Yield the id and points of each admitted frame, after adding it to `files`."""
        results = map_parallel(partial(self._import_frame, frame_filter), self._scan.frames, "Importing")
        with closing(results):
            for file, points, labels in filter(None, results):
                self.files.append(file)
                self._label_writer.add_frame(file.key, labels)
                yield file.key, points

    def record_source(
        self, details: DatasetDetails, fingerprints: StoredFingerprints | None = None
    ) -> ImportResult:
        """Store the labels, and record the source with `details` plus its layout, labels and image sets."""
        name, kind = self._options.name, self._options.kind
        label_fields = self._label_writer.store_table(self._workspace.store)
        counts = {"frames": len(self.files), "points": sum(file.size for file in self.files)}
        if self._is_imported_without_labels():
            note = (
                f"'{name}' was imported without labels, and is unchanged. To import the labels, use another "
                f"name, or first run `engine ledger supersede source {name} --reason TEXT`."
            )
            return ImportResult(
                name, kind, False, counts, [*self._notes, note] if label_fields else self._notes
            )
        details = msgspec.structs.replace(
            details, layout=self._scan.layout, sets=self._filter_image_sets() or None, **label_fields
        )
        is_new = save_source(
            self._workspace, name, kind, self._options.path, self.files, details, fingerprints
        )
        if label_fields:
            counts["labels"] = self._label_writer.counts.total()
        unlabelled = label_fields.get("unlabelled", [file.key for file in self.files])
        if self._scan.is_labelled and unlabelled:
            self._notes.append(
                f"These frames are outside the labelled time range: {format_truncated_list(unlabelled)}."
            )
        if self._scan.expects_labels and not counts.get("labels"):
            self._notes.append(
                f"No labels were found for {self._options.path}, so '{name}' has none. If it needs labels, "
                "convert them to a supported layout, such as points/ with labels/<id>.txt."
            )
        return ImportResult(name, kind, is_new, counts, self._notes)

    def _import_frame(self, frame_filter: _FrameFilter, frame: ScannedFrame) -> _ImportedFrame | None:
        cloud_file = _CloudFile(frame, self._options.columns)
        if (points := frame_filter.check_frame(cloud_file)) is None:
            return None
        labels = frame.read_labels()  # only after the gate has allowed the frame
        data, suffix = cloud_file.data, frame.path.suffix.lower()
        if self._in_place:
            recorded_path = self._workspace.to_recorded_path(frame.path)
            file = SourceFile(frame.key, compute_object_name(data, suffix), len(points), recorded_path)
        else:
            file = SourceFile(frame.key, self._workspace.store.put_object(data, suffix), len(points))
        return _ImportedFrame(file, points, labels)

    def _filter_image_sets(self) -> dict[str, list[str]]:
        """Return the image sets without the frames that were skipped."""
        imported_ids = {file.key for file in self.files}
        return {
            set_name: [frame_id for frame_id in frame_ids if frame_id in imported_ids]
            for set_name, frame_ids in self._scan.sets.items()
        }

    def _is_imported_without_labels(self) -> bool:
        """Return whether a source of this name already has the same clouds, and no labels."""
        with self._workspace.database.read() as ledger:
            source = get_current_sources(ledger).get(self._options.name)
            if source is None or source.kind != self._options.kind:
                return False
            details, files = source.get_details(DatasetDetails), get_source_files(ledger, source)
        if details.labels is not None or source.is_split or source.made_by is not None:
            return False
        return details.columns == self._options.columns and (
            self._resolve_files(files) == self._resolve_files(self.files)
        )

    def _resolve_files(self, files: list[SourceFile]) -> list[tuple[str, str, Path | None]]:
        root = self._workspace.root
        return [
            (file.key, file.object, (root / file.path).resolve() if file.path else None) for file in files
        ]


def _read_synthetic_provenance(scan: DirectoryScan) -> ProvenanceFields:
    """Return the provenance of a directory that the engine wrote. Raise if it lists real frames."""
    provenance = find_provenance(frame.path for frame in scan.frames)
    for directory, parts in provenance.items():
        if real_names := [part.name for part in parts if part.kind == "real"]:
            evidence = f"holds an export of '{real_names[0]}', according to its provenance.json"
            raise make_real_data_error(directory.parent, evidence)
    return merge_provenance(provenance.values())


def _describe_unchecked_inputs(workspace: Workspace, inputs: dict[str, str]) -> list[str]:
    if not (real_digests := select_real_inputs(inputs)):
        return []
    with workspace.database.read() as ledger:
        known_digests = {source.digest for source in find_sources_by_digests(ledger, real_digests.values())}
    missing_names = [name for name, digest in real_digests.items() if digest not in known_digests]
    note = (
        f"The dataset derives from {format_truncated_list(missing_names)}, which this workspace lacks, so "
        "its gate cannot check those frames."
    )
    return [note] if missing_names else []


def _require_frame_limit(path: Path, frame_count: int) -> None:
    if frame_count > MAX_REAL_FRAMES:
        raise InputError(
            f"{path} holds {frame_count:,} allowed frames, past the limit of {MAX_REAL_FRAMES:,} for a real "
            "source. Split the directory, and import each part under its own name."
        )


def _select_link_aliases(aliases: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the aliases that name another frame, so that a wider margin applies to link targets too."""
    return {
        key: names for key, names in aliases.items() if {*map(parse_frame_id, names)} - {parse_frame_id(key)}
    }
