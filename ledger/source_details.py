"""The schema of the `sources.details` column, with one struct for each kind of source.

A field that is None is omitted from the stored JSON. An omitted key differs from an empty value: an empty
`inputs` is part of the source's digest, and an omitted one is not. Fields whose types are defined in `engine`
are held as plain JSON values: write them with `msgspec.to_builtins`, and read them with `msgspec.convert`.
"""

from typing import Any, Literal

import msgspec

SourceKind = Literal["detections", "detector", "synthetic", "real", "test", "site", "local detections"]
JsonObject = dict[str, Any]


class SourceDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Provenance fields that a source of any kind may have."""

    inputs: dict[str, str] | None = None  # digests of all ancestor sources, by `kind:name`
    disclosure: list[str] | None = None  # sentences that state how real data was used
    simulated: bool | None = None
    training: JsonObject | None = None  # the `TrainingOrigin` of a model that the engine trained


class DetectionsDetails(SourceDetails, frozen=True, kw_only=True):
    """A model's boxes on the test frames."""

    views: list[str]
    renamed: dict[str, str]  # the track's class name, by the model's
    dropped: list[str]  # the model's class names that were excluded


class LocalDetectionsDetails(DetectionsDetails, frozen=True, kw_only=True):
    """A model's boxes on a split."""

    frames: list[str]  # frame ids, in the order of the boxes' frame indices


class DetectorDetails(SourceDetails, frozen=True, kw_only=True):
    """A checkpoint and its config."""

    classes: list[str]
    backend: Literal["native", "pcdet"] | None = None  # None in older rows, where it means "native"
    epochs: list[JsonObject] | None = None  # per-epoch metrics, if it was trained in this workspace


class SiteDetails(SourceDetails, frozen=True, kw_only=True):
    """Site parameters that were fitted to a dataset."""

    fit: JsonObject
    notes: list[str]


class CloudDetails(SourceDetails, frozen=True, kw_only=True):
    """A set of point clouds. The test clouds use this struct directly."""

    columns: int | None  # float32 values per point in a .bin file; None (stored as null) to infer it


class DatasetDetails(CloudDetails, frozen=True, kw_only=True):
    """Fields common to synthetic and real datasets."""

    layout: str | None = None
    sets: dict[str, list[str]] | None = None  # frame ids, by the name of their list in ImageSets/
    # The `Rig` that scanned the frames: null if their provenance names none, UNSET without provenance.
    rig: JsonObject | msgspec.UnsetType | None = msgspec.UNSET

    # Set if at least one frame is labelled.
    labels: str | None = None  # object name of the Parquet table
    label_digest: str | None = None
    classes: dict[str, int] | None = None  # label count, by the dataset's class name
    unlabelled: list[str] | None = None  # frame ids

    # Set for a split.
    selection: JsonObject | None = None  # the conditions that selected its frames
    points: int | None = None  # maximum points per frame after subsampling
    seed: int | None = None


class SyntheticDetails(DatasetDetails, frozen=True, kw_only=True):
    """A synthetic dataset, imported or generated."""

    made_by: JsonObject | None = None  # the settings of the command that generated it


class RealDetails(DatasetDetails, frozen=True, kw_only=True):
    """A dataset of real frames."""

    left_out: int | None = None  # number of forbidden frames that the import skipped
    aliases: dict[str, list[str]] | None = None  # ids of the frames that a file is linked to, by frame id


_DETAILS_TYPES: dict[SourceKind, type[SourceDetails]] = {
    "detections": DetectionsDetails,
    "local detections": LocalDetectionsDetails,
    "detector": DetectorDetails,
    "site": SiteDetails,
    "test": CloudDetails,
    "synthetic": SyntheticDetails,
    "real": RealDetails,
}


def decode_details(kind: SourceKind, text: str) -> SourceDetails:
    # Not strict, because the Python API may have stored an integer option as a float such as 4.0.
    return msgspec.json.decode(text, type=_DETAILS_TYPES[kind], strict=False)
