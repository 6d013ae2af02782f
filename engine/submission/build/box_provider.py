"""Access to the boxes of imported detections and of submissions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from engine.datasets.imports.detections import PLAIN_VIEW, find_imported_view
from engine.geometry.views import View, invert_view, parse_view
from engine.submission.build.stage_cache import StageCache
from engine.workspace.components import load_boxes
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.errors import InputError
from ledger.sources import Source, get_source_files
from ledger.submissions import Submission


class BoxProvider(Protocol):
    """One class's boxes on the frames of a `FrameProvider`, in the clouds' coordinates."""

    def load_imported_boxes(self, source: Source, class_name: str, view: View | None) -> Boxes: ...

    def load_submitted_boxes(self, submission: Submission, class_name: str) -> Boxes: ...


@dataclass(frozen=True)
class StoredBoxProvider:
    """Boxes on the test frames, read from the object store."""

    workspace: Workspace
    cache: StageCache

    def load_imported_boxes(self, source: Source, class_name: str, view: View | None) -> Boxes:
        objects = get_source_objects(self.workspace, self.cache, source)
        return load_view_boxes(source, class_name, view, lambda key: load_boxes(self.workspace, objects[key]))

    def load_submitted_boxes(self, submission: Submission, class_name: str) -> Boxes:
        return load_boxes(self.workspace, submission.parts[class_name].object)


def get_source_objects(workspace: Workspace, cache: StageCache, source: Source) -> dict[str, str]:
    """Return the object name of each of the source's files, by file key."""

    def query_objects() -> dict[str, str]:
        with workspace.database.read() as ledger:
            return {file.key: file.object for file in get_source_files(ledger, source)}

    return cache.get_object(("source objects", source.id), query_objects)


def load_view_boxes(
    source: Source, class_name: str, view: View | None, load_file: Callable[[str], Boxes]
) -> Boxes:
    """Load one view of imported detections and invert its transform. `load_file` takes a file key."""
    if view and (view_name := find_imported_view(source, view)):
        boxes = load_file(f"{view_name}/{class_name}")
        return boxes.replace_columns(box=invert_view(boxes.box, view))
    if not is_identity_view(view):
        raise InputError(
            f"'{source.name}' has no '{view}' view. Import it with each one: `engine import detections "
            f"FILE --name NAME --view {view}=FILE`."
        )
    return load_file(f"{PLAIN_VIEW}/{class_name}")


def is_identity_view(view: View | None) -> bool:
    return view is None or parse_view(view) == parse_view("id")
