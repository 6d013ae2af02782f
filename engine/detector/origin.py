"""The training metadata that the engine stores in its checkpoints, under the key `engine`."""

from pathlib import Path

import msgspec

from engine.detector.schema import DetectorConfig
from engine.structures.sampling import Sampling
from guards.digests import compute_digest
from guards.errors import InputError

ORIGIN_KEY = "engine"


class TrainingPlan(msgspec.Struct, frozen=True, kw_only=True):
    """The inputs that determine a run's weights and scores."""

    datasets: list[tuple[str, str]]  # names and digests
    classes: dict[str, str]  # dataset class to detector class
    points: int
    sampler: Sampling
    config: str  # SHA-256 of the config
    seed: int
    processes: int
    precision: str
    validation: tuple[str, str] | None  # None if frames were held out

    def list_differences(self, other: "TrainingPlan") -> list[str]:
        differing_fields = (
            key for key in self.__struct_fields__ if getattr(self, key) != getattr(other, key)
        )
        return [
            "config (with its epochs and batch size)" if key == "config" else key for key in differing_fields
        ]


class TrainingOrigin(msgspec.Struct, frozen=True, kw_only=True):
    plan: TrainingPlan
    epoch: int
    device: str
    code_version: str
    geometry: str
    made_from: dict[str, str]
    disclosure: list[str]
    simulated: bool


def compute_geometry_digest(config: DetectorConfig) -> str:
    """Return a digest of the settings that the weights depend on but whose mismatch would still load."""
    data, head = config.data_config, config.model.dense_head
    anchors = [
        (
            anchor_set.anchor_sizes,
            anchor_set.anchor_rotations,
            anchor_set.anchor_bottom_heights,
            anchor_set.align_center,
        )
        for anchor_set in head.anchor_generator_config
    ]
    settings = [config.class_names, data.voxels.voxel_size, data.point_cloud_range, anchors, head.dir_offset]
    return compute_digest(msgspec.json.encode(settings))


def decode_origin(text: object, path: Path) -> TrainingOrigin | None:
    if not isinstance(text, str):
        return None
    try:
        return msgspec.json.decode(text, type=TrainingOrigin)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} has a damaged record of its training: {error}. Copy it again.") from error
