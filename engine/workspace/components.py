"""Storing and loading of components in a workspace's object store."""

from engine.workspace.workspace import Workspace
from guards.archive import find_frame_problems, list_frame_names
from guards.boxes import Boxes
from guards.clouds import Cloud
from guards.identity import compute_class_identity, compute_frames_identity, serialize_frame
from guards.predictions import find_value_problems
from guards.problems import Problem
from guards.track import FRAMES, Track
from ledger import tables
from ledger.components import Component

type Content = Boxes | list[Cloud]


def store_component(workspace: Workspace, part: str, content: Content) -> Component:
    """Store the object durably, and return its component. The caller commits the row."""
    if isinstance(content, Boxes):
        identity = compute_class_identity(part, workspace.track.test_ids, content)
        data = tables.encode_boxes(content, part, workspace.track)
    else:
        identity = compute_frames_identity(content)
        data = tables.encode_frames(content)
    return Component(
        identity.id, part, identity.measured_as, workspace.store.put_object(data, ".parquet"), identity.size
    )


def load_boxes(workspace: Workspace, object_name: str) -> Boxes:
    return tables.decode_boxes(workspace.store.read_object(object_name), workspace.track)


def load_frames(workspace: Workspace, component: Component) -> list[Cloud]:
    return tables.decode_frames(workspace.store.read_object(component.object), workspace.track)


def load_content(workspace: Workspace, component: Component) -> Content:
    return (
        load_frames(workspace, component)
        if component.part == FRAMES
        else load_boxes(workspace, component.object)
    )


def find_part_problems(part: str, content: Content, track: Track) -> list[Problem]:
    """Return the problems that `validate` would report for this part."""
    if isinstance(content, Boxes):
        return find_value_problems(content, track.test_ids, part)
    named_frames = zip(list_frame_names(track), content, strict=True)
    return [
        problem
        for name, points in named_frames
        for problem in find_frame_problems(bytes(serialize_frame(points)), name, track)
    ]
