"""Rigs of spinning LiDAR sensors: their poses and beam directions."""

from importlib.resources import files
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

Coordinate = Annotated[float, Meta(ge=-1e4, le=1e4)]
Vector = tuple[Coordinate, Coordinate, Coordinate]
_Elevation = Annotated[float, Meta(gt=-90, lt=90)]
_MAX_RAYS = 5_000_000


class Sensor(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    origin: Vector  # in metres
    elevations_deg: Annotated[tuple[_Elevation, ...], Meta(min_length=1, max_length=512)]
    azimuth_steps: Annotated[int, Meta(ge=8, le=20_000)]
    up: Vector = (0.0, 0.0, 1.0)  # the spin axis
    max_range_m: Annotated[float, Meta(gt=0, le=1000)] = 120.0
    noise_m: Annotated[float, Meta(ge=0, le=1)] = 0.015  # standard deviation at short range

    def __post_init__(self) -> None:
        if not any(self.up):
            raise ValueError("`up` must be a direction, such as [0, 0, 1]")

    def compute_axes(self) -> NDArray[np.float64]:
        """Return the sensor's x, y and z unit vectors as the rows of a (3, 3) matrix."""
        up = np.array(self.up) / np.linalg.norm(self.up)
        left = np.cross(up, (1.0, 0.0, 0.0) if abs(up[0]) < 0.9 else (0.0, 0.0, -1.0))
        left /= np.linalg.norm(left)
        return np.array([np.cross(left, up), left, up])


class Rig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    sensors: Annotated[tuple[Sensor, ...], Meta(min_length=1, max_length=32)]
    ground_z: Coordinate  # in metres
    on_vehicle: bool = False

    def __post_init__(self) -> None:
        if sum(len(sensor.elevations_deg) * sensor.azimuth_steps for sensor in self.sensors) > _MAX_RAYS:
            raise ValueError(f"a rig casts at most {_MAX_RAYS:,} rays a frame")
        if below_ground := [sensor.name for sensor in self.sensors if sensor.origin[2] <= self.ground_z]:
            raise ValueError(f"the sensor '{below_ground[0]}' is not above `ground_z`")


def load_rig_presets() -> dict[str, Rig]:
    presets = sorted(files("engine.structures").joinpath("rigs").iterdir(), key=lambda preset: preset.name)
    return {
        preset.name.removesuffix(".toml"): msgspec.toml.decode(preset.read_bytes(), type=Rig)
        for preset in presets
    }
