"""The sampling probability of each labelled frame."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.datasets.dataset import open_dataset
from engine.datasets.examples import LabelledExamples, list_labelled_frames
from engine.datasets.export_common import describe_unlabelled_frames
from engine.datasets.track_classes import TrackClassMapping
from engine.geometry.subsampling import TEST_FRAME_POINTS
from engine.sampling import factors
from engine.sampling.class_counts import ClassCounts
from engine.sampling.factors import ClassGeometry
from engine.sampling.table import ClassRow, ClassTable, build_table_notes
from engine.structures.labels import Labels
from engine.structures.sampling import Method, Sampling, to_sampling
from engine.utils.arguments import to_name_list
from engine.workspace.cache import Arrays, Cache, open_workspace_cache
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.errors import InputError, require_in_range


@dataclass(frozen=True, eq=False)
class FrameWeights:
    probabilities: NDArray[np.float64]  # one per frame, in order, summing to 1
    table: ClassTable


def weigh_datasets(
    workspace: Workspace,
    datasets: str | Sequence[str],
    sampling: Sampling | Method | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    points: int = TEST_FRAME_POINTS,
) -> FrameWeights:
    """Compute the probabilities of the datasets' labelled frames.

    Labels are limited to the track's classes and range, and clouds are subsampled to `points`.
    """
    require_in_range("points", points, 1)
    names, track = to_name_list(datasets), workspace.track
    with ExitStack() as stack:
        open_datasets = [stack.enter_context(open_dataset(workspace, name, "statistics")) for name in names]
        frames = list_labelled_frames(open_datasets, "the class table")
        classes = TrackClassMapping(track, open_datasets, rename, drop)
        result = compute_example_weights(
            workspace, LabelledExamples(frames, classes, track.point_range, points), to_sampling(sampling)
        )
    result.table.notes.extend(classes.notes + describe_unlabelled_frames(open_datasets))
    return result


def compute_example_weights(
    workspace: Workspace, examples: LabelledExamples, sampling: Sampling
) -> FrameWeights:
    return compute_weights_with_cache(
        examples.labels,
        examples.load_cloud,
        sampling,
        open_workspace_cache(workspace),
        examples.get_cache_key,
    )


def compute_weights_with_cache(
    labels: Sequence[Labels],
    read_cloud: Callable[[int], Cloud],
    sampling: Sampling,
    cache: Cache,
    get_cache_key: Callable[[], object],
) -> FrameWeights:
    """Compute frame probabilities, caching the class geometry.

    `get_cache_key` must cover everything that determines the labels and clouds. Only GA-EIRFS calls it or
    `read_cloud`.
    """
    if not labels:
        raise InputError("There are no frames to sample. Give a dataset with labels.")
    class_counts = ClassCounts.from_labels(labels)
    if sampling.method != "ga-eirfs":
        return compute_frame_weights(class_counts, None, sampling)

    def measure_geometry() -> Arrays:
        from engine.sampling.geometry import measure_classes  # a cache hit needs no Numba or SciPy

        return vars(measure_classes(class_counts, labels, read_cloud))

    return compute_frame_weights(
        class_counts,
        ClassGeometry(**cache.get_or_compute_arrays(["class geometry", get_cache_key()], measure_geometry)),
        sampling,
    )


def compute_frame_weights(
    class_counts: ClassCounts, geometry: ClassGeometry | None, sampling: Sampling
) -> FrameWeights:
    frequency = factors.compute_frequency_terms(class_counts, sampling.method, sampling.threshold)
    columns = {} if geometry is None else _compute_geometry_columns(geometry, sampling)
    log_factors = factors.compute_log_repeat_factors(sampling, frequency, columns.get("geometry_score", 0.0))
    probabilities = factors.compute_frame_probabilities(class_counts, log_factors)
    with np.errstate(over="ignore"):
        columns |= {"frequency_term": frequency, "repeat_factor": np.exp(log_factors)}
    columns["exposure"] = factors.compute_exposures(class_counts, probabilities)

    def build_row(index: int) -> ClassRow:
        fields = {
            name: float(values[index]) for name, values in columns.items() if not np.isnan(values[index])
        }
        return ClassRow(
            str(class_counts.classes[index]),
            int(class_counts.instance_counts[index]),
            int(class_counts.frame_counts[index]),
            **fields,
        )

    rows = [build_row(index) for index in np.argsort(-class_counts.instance_counts, kind="stable")]
    table = ClassTable(sampling, len(probabilities), float(1 / (probabilities @ probabilities)), rows, [])
    return FrameWeights(probabilities, msgspec.structs.replace(table, notes=build_table_notes(table)))


def _compute_geometry_columns(geometry: ClassGeometry, sampling: Sampling) -> dict[str, NDArray[np.float64]]:
    components = factors.compute_geometry_components(geometry)
    return {
        "mean_points": geometry.points,
        "mean_entropy": geometry.entropy,
        **dict(zip(("point_scarcity", "normal_diversity", "surface_sparsity"), components, strict=True)),
        "geometry_score": np.array(sampling.weights) @ components,
    }
