"""Import and fingerprinting of the kit's test clouds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath

from engine.datasets.imports.source_storage import ImportResult, save_source
from engine.io.clouds import decode_cloud, require_cloud_files
from engine.workspace.access_control import open_gate, store_fingerprints
from engine.workspace.audit import audit
from engine.workspace.workspace import Workspace
from guards.bundle import Bundle, open_bundle
from guards.clouds import Cloud
from guards.errors import InputError, format_truncated_list
from guards.fingerprints import FingerprintSet
from guards.gate import Gate
from guards.kit import list_test_clouds
from guards.limits import MAX_FILE_BYTES, read_limited_bytes
from ledger.source_details import CloudDetails
from ledger.sources import SourceFile
from ledger.store import Store

TEST_CLOUDS = "test-clouds"

type _FileReaders = Mapping[str, Callable[[], bytes]]  # by file name


def import_test_clouds(workspace: Workspace, path: str | Path, *, columns: int | None = None) -> ImportResult:
    """Import the test clouds from a kit, its zip, or a directory of clouds named by their test ids."""
    path = Path(path)
    with open_bundle(path) as bundle, open_gate(workspace) as gate:
        importer = _TestCloudImporter(workspace.store, gate, path, columns)
        fingerprints = FingerprintSet.from_clouds(importer.import_clouds(_make_file_readers(bundle, path)))
        stored_fingerprints = store_fingerprints(workspace, fingerprints, forbidden=True)
    files, details = list(importer.files.values()), CloudDetails(columns=columns)
    is_new = save_source(workspace, TEST_CLOUDS, "test", path, files, details, stored_fingerprints)
    notes = [str(audit(workspace).coverage)]
    if missing_ids := [frame for frame in workspace.track.test_ids if frame not in importer.files]:
        notes.append(
            f"There is no cloud for {format_truncated_list(missing_ids)}. A stage that needs one will fail."
        )
    return ImportResult(TEST_CLOUDS, "test", is_new, {"frames": len(files)}, notes)


def _make_file_readers(bundle: Bundle, path: Path) -> _FileReaders:
    if members := list_test_clouds(bundle):
        return {f"{path}/{member}": partial(bundle.read, member) for member in members}
    if not path.is_dir():
        raise InputError(f"{path} holds no detection_test_frames/*.bin. Give the whole starting kit.")
    return {
        str(file): partial(read_limited_bytes, file, MAX_FILE_BYTES) for file in require_cloud_files(path)
    }


@dataclass(frozen=True)
class _TestCloudImporter:
    store: Store
    gate: Gate
    path: Path
    columns: int | None
    files: dict[str, SourceFile] = field(default_factory=dict)  # by test id

    def import_clouds(self, readers: _FileReaders) -> Iterator[tuple[str, Cloud]]:
        """Yield the test id and points of each file, after storing it and adding it to `files`."""
        for name, read_file in readers.items():
            frame, data = self._get_test_id(name), read_file()
            decode_points = partial(decode_cloud, data, name, self.columns, strict=True)
            points = self.gate.read_frame(frame, str(self.path), "fingerprinting", decode_points)
            stored_name = self.store.put_object(data, PurePath(name).suffix.lower())
            self.files[frame] = SourceFile(frame, stored_name, len(points))
            yield frame, points

    def _get_test_id(self, name: str) -> str:
        frame = self.gate.ids.find_test_id(name)
        if frame is None or frame in self.files:
            cause = "is not named after a test frame" if frame is None else f"is a second cloud for {frame}"
            raise InputError(f"{name} {cause}. Keep one cloud for each test id of this track.")
        return frame
