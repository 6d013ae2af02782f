"""The training and validation frames of a run."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from engine.datasets.dataset import Dataset, open_dataset
from engine.datasets.examples import LabelledExamples, list_labelled_frames
from engine.datasets.export_common import describe_unlabelled_frames
from engine.datasets.track_classes import TrackClassMapping
from engine.geometry.subsampling import TEST_FRAME_POINTS, sample_evenly
from engine.training.config import ConfigTemplate
from engine.training.distributed import DistributedContext
from engine.training.validation import CheckpointValidator
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from ledger.sources import Source

_HELD_OUT_FRACTION, _MAX_HELD_OUT_FRAMES = 0.05, 100
_MAX_VALIDATION_FRAMES = 1000


class RunData(NamedTuple):
    sources: list[Source]
    validation_source: Source | None
    classes: dict[str, str]
    examples: LabelledExamples
    validator: CheckpointValidator | None  # None except on rank 0
    notes: list[str]


class DataOptions(NamedTuple):
    """The frames and labels that the user selected."""

    datasets: Sequence[str]
    validation_dataset: str | None = None
    max_points: int = TEST_FRAME_POINTS
    rename: Mapping[str, str] | None = None
    drop: Collection[str] = ()


@contextmanager
def open_run_data(
    workspace: Workspace, options: DataOptions, template: ConfigTemplate, context: DistributedContext
) -> Iterator[RunData]:
    """Open the training and validation frames. Only the validation dataset may be real."""
    validation_name, track = options.validation_dataset, workspace.track
    if validation_name in options.datasets:
        raise InputError(
            f"'{validation_name}' cannot be both trained and validated on. Name another for --val, or none."
        )
    with ExitStack() as stack:
        datasets = [
            stack.enter_context(open_dataset(workspace, name, "training")) for name in options.datasets
        ]
        for dataset in datasets:
            dataset.require_synthetic("training")
        frames = list_labelled_frames(datasets, "training")

        # Closed before training, so that the access to real frames is logged even if the process is killed.
        with (
            nullcontext()
            if validation_name is None
            else open_dataset(workspace, validation_name, "validation")
        ) as validation_set:
            validation_frames = (
                list_labelled_frames([validation_set], "validation")
                if validation_set
                else _select_held_out_frames(datasets)
            )
            all_datasets = [*datasets, validation_set] if validation_set else datasets
            classes = TrackClassMapping(track, all_datasets, options.rename, options.drop)
            notes = classes.notes + describe_unlabelled_frames(all_datasets)
            if unused := sorted(set(classes.mapping.values()) - set(template.class_names)):
                notes.append(
                    f"The config has no class {format_truncated_list(unused, 20)}, so those objects are "
                    "background."
                )
            validation_examples = LabelledExamples(
                sample_evenly(validation_frames, _MAX_VALIDATION_FRAMES),
                classes,
                track.point_range,
                options.max_points,
            )
            validator = context.run_on_main_rank(lambda: CheckpointValidator(validation_examples))

        classes, validation_digests = (
            classes.select_classes(template.class_names),
            set(map(_get_frame_digest, validation_frames)),
        )
        training_frames = [frame for frame in frames if _get_frame_digest(frame) not in validation_digests]
        notes += _describe_split(
            len(validation_frames), len(frames) - len(training_frames), validation_set is None
        )
        examples = LabelledExamples(
            training_frames, classes, track.point_range, options.max_points, template.label_range
        )
        examples.enable_cloud_cache()
        if not any(map(len, examples.labels)):
            raise InputError(
                f"No training frame of {format_truncated_list(options.datasets)} has a label of "
                f"{format_truncated_list(template.class_names, 20)} within the range "
                f"{list(template.label_range or track.point_range)}. "
                "Check the labels, --val, --rename and --drop."
            )
        for dataset in datasets:
            context.run_on_main_rank(dataset.require_no_real_points)
        sources = [dataset.source for dataset in datasets]
        validation_source = validation_set.source if validation_set else None
        yield RunData(sources, validation_source, classes.mapping, examples, validator, notes)


def _describe_split(validation_count: int, excluded_count: int, is_held_out: bool) -> list[str]:
    """Return notes on the validation frames, and on the frames that were excluded from training."""
    notes = []
    if is_held_out:
        notes.append(f"Validation used the last {validation_count} frames, held out. --val names others.")
    elif validation_count > _MAX_VALIDATION_FRAMES:
        notes.append(
            f"Validation used {_MAX_VALIDATION_FRAMES:,} evenly spaced frames of {validation_count:,}."
        )
    if duplicate_count := excluded_count - (validation_count if is_held_out else 0):
        notes.append(
            f"{duplicate_count:,} frames were left out of training, as they are validation frames too."
        )
    return notes


def _select_held_out_frames(datasets: Sequence[Dataset]) -> list[tuple[Dataset, str]]:
    """Return the last frames of each dataset. Frames in mid-sequence have near-duplicates in training."""
    held_out = []
    for dataset in datasets:
        if len(frames := dataset.labelled_frames) < 2:
            raise InputError(f"'{dataset.name}' has too few labelled frames to hold one out. Give --val.")
        frame_count = min(math.ceil(len(frames) * _HELD_OUT_FRACTION), _MAX_HELD_OUT_FRAMES)
        held_out += [(dataset, frame) for frame in frames[-frame_count:]]
    return held_out


def _get_frame_digest(frame: tuple[Dataset, str]) -> str:
    return frame[0].files[frame[1]].object
