"""Named subsets of a dataset, cropped and subsampled like the test frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from engine.datasets.dataset import Dataset, open_dataset
from engine.datasets.directory_scan import get_scenario
from engine.datasets.label_store import LabelWriter
from engine.datasets.lumpi_labels import FRAMES_PER_SECOND
from engine.geometry.subsampling import TEST_FRAME_POINTS
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list, require_in_range, suggest_closest_match
from guards.frame_ids import parse_frame_id
from ledger.names import check_name
from ledger.source_details import DatasetDetails, JsonObject
from ledger.sources import Source, add_source, get_current_sources, get_input_digests, get_source_files
from ledger.transaction import Transaction

Interval = tuple[float | None, float | None]  # inclusive bounds; None is unbounded
_INHERITED_FIELDS = ("columns", "layout", "simulated", "disclosure", "rig", "aliases")


class DatasetSplitResult(msgspec.Struct, frozen=True):
    name: str
    kind: str
    new: bool  # False if the same split already existed under this name
    frames: int
    first: str
    last: str
    classes: dict[str, int]
    notes: list[str]


@dataclass(frozen=True)
class _FrameSelection:
    """The conditions that a split's frames meet."""

    frames: Interval | None
    seconds: Interval | None
    scenarios: list[str]
    image_set: str | None
    stride: int

    def select_frames(self, parent: Dataset) -> list[str]:
        frames = _select_image_set(parent, self.image_set)
        frames = _select_scenarios(parent, frames, self.scenarios)
        frames = _select_interval(frames, self.frames, 1)
        frames = _select_interval(frames, self.seconds, FRAMES_PER_SECOND)
        if not frames:
            raise InputError(
                f"No frame of '{parent.name}' meets those conditions. Its {len(parent.frames):,} frames run "
                f"from {parent.frames[0]} to {parent.frames[-1]}, at {FRAMES_PER_SECOND} per second from "
                "frame 0."
            )
        return frames[:: self.stride]

    def to_json(self) -> JsonObject:
        conditions = {
            "frames": self.frames,
            "seconds": self.seconds,
            "scenarios": self.scenarios,
            "set": self.image_set,
        }
        return {key: value for key, value in conditions.items() if value} | {"every": self.stride}


def split_dataset(
    workspace: Workspace,
    source: str,
    name: str,
    *,
    frames: Interval | None = None,
    seconds: Interval | None = None,
    scenarios: Sequence[str] = (),
    image_set: str | None = None,
    every: int = 1,
    points: int = TEST_FRAME_POINTS,
    seed: int = 0,
) -> DatasetSplitResult:
    """Create a split from every `every`-th frame of `source` that meets all the conditions.

    The split references the files of `source`, and copies none. `image_set` names a list in the ImageSets
    directory that `source` was imported with.
    """
    check_name(name)
    for option, value, minimum in (("every", every, 1), ("points", points, 1), ("seed", seed, 0)):
        require_in_range(option, value, minimum)
    scenarios = [scenarios] if isinstance(scenarios, str) else list(map(str, scenarios))
    selection = _FrameSelection(frames, seconds, scenarios, image_set, every)
    with open_dataset(workspace, source, "import") as parent:
        frame_ids = selection.select_frames(parent)
        label_writer = _crop_labels(parent, frame_ids, workspace.track.point_range)
    label_fields = label_writer.store_table(workspace.store)
    details = msgspec.structs.replace(
        _copy_inherited_details(parent.details),
        **label_fields,
        points=points,
        seed=seed,
        inputs=_get_split_inputs(parent.source),
        selection=selection.to_json(),
    )
    files = [parent.files[frame] for frame in frame_ids]
    with workspace.database.write() as ledger:
        split, is_new = add_source(ledger, name, parent.source.kind, f"a split of '{source}'", files, details)
        notes = _describe_overlaps(ledger, split)
    if parent.labelled_frames and (unlabelled := label_fields.get("unlabelled", frame_ids)):
        notes.append(f"These frames have no labels: {format_truncated_list(unlabelled)}.")
    class_counts = details.classes or {}
    return DatasetSplitResult(
        name, split.kind, is_new, len(frame_ids), frame_ids[0], frame_ids[-1], class_counts, notes
    )


def _crop_labels(parent: Dataset, frames: Sequence[str], point_range: Sequence[float]) -> LabelWriter:
    writer = LabelWriter()
    for frame in frames:
        labels = parent.load_labels(frame)
        writer.add_frame(frame, None if labels is None else labels.crop_to_range(point_range))
    return writer


def _copy_inherited_details(parent: DatasetDetails) -> DatasetDetails:
    fields = msgspec.structs.asdict(parent)
    return type(parent)(**{key: value for key, value in fields.items() if key in _INHERITED_FIELDS})


def _get_split_inputs(parent: Source) -> dict[str, str]:
    """Return a split's `inputs`.

    The gate evaluates a real split by its own frames, so a real parent does not get the `real:` prefix.
    """
    inputs = get_input_digests(parent)
    if parent.kind == "real":
        return {f"part of {name.removeprefix('part of ')}": digest for name, digest in inputs.items()}
    return inputs


def _select_image_set(parent: Dataset, name: str | None) -> list[str]:
    if name is None:
        return list(parent.frames)
    sets = parent.details.sets or {}
    if name not in sets:
        raise InputError(
            f"'{parent.name}' was imported without ImageSets/{name}.txt. {suggest_closest_match(name, sets)}"
        )
    listed_ids = set(sets[name])
    return [frame for frame in parent.frames if frame in listed_ids]


def _select_scenarios(parent: Dataset, frames: list[str], scenarios: Sequence[str]) -> list[str]:
    available = dict.fromkeys(filter(None, map(get_scenario, parent.frames)))
    for scenario in scenarios:
        if scenario not in available:
            raise InputError(
                f"'{parent.name}' has no scenario '{scenario}'. {suggest_closest_match(scenario, available)}"
            )
    return [frame for frame in frames if not scenarios or get_scenario(frame) in scenarios]


def _select_interval(frames: list[str], interval: Interval | None, frames_per_unit: int) -> list[str]:
    if interval is None:
        return frames
    start = -math.inf if interval[0] is None else interval[0]
    end = math.inf if interval[1] is None else interval[1]
    if not start <= end:
        raise InputError(f"The range {start:g}:{end:g} is empty. Give its start first, then its end.")
    numbers = {frame: parsed_id.number for frame in frames if (parsed_id := parse_frame_id(frame))}
    if unnumbered := [frame for frame in frames if frame not in numbers]:
        raise InputError(
            f"The frames {format_truncated_list(unnumbered)} have no number to select them by. Split with "
            "--every."
        )
    # Division reproduces the float that the user typed: 3 / 10 is 0.3, but 0.3 * 10 need not be 3.
    return [frame for frame in frames if start <= numbers[frame] / frames_per_unit <= end]


def _describe_overlaps(ledger: Transaction, split: Source) -> list[str]:
    """Return a note for each related split that shares frames, since they would inflate validation scores."""
    ancestors = set(split.inputs.values())
    frames = {(file.key, file.object) for file in get_source_files(ledger, split)}
    notes = []
    for other in get_current_sources(ledger).values():
        is_related = other.is_split and ancestors & set(other.inputs.values())
        if is_related and other.id != split.id and other.digest not in ancestors:
            shared = [
                file.key for file in get_source_files(ledger, other) if (file.key, file.object) in frames
            ]
            notes += (
                [f"It shares frames with the split '{other.name}': {format_truncated_list(shared)}."]
                if shared
                else []
            )
    return notes
