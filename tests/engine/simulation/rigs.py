"""Rigs with few rays, so that a brute-force ray caster can check all of them."""

import msgspec
import numpy as np
import tomlkit

from engine.structures.rig import Rig, Sensor, load_rig_presets
from guards.track import load_preset_tracks

TRACK = load_preset_tracks()["lumpi"]
LUMPI = load_rig_presets()["lumpi"]
GROUND_Z = -2.0


def make_sensor(origin, low=-24, high=3, beams=28, steps=500, **options):
    elevations = tuple(np.linspace(low, high, beams).tolist())
    return Sensor(name="unit", origin=origin, elevations_deg=elevations, azimuth_steps=steps, **options)


SINGLE_SENSOR_RIG = Rig(sensors=(make_sensor((0.0, 0.0, 0.0), beams=40, steps=720),), ground_z=GROUND_Z)
TWO_SENSOR_RIG = Rig(
    sensors=(
        make_sensor((-9.0, 4.0, 0.3), up=(0.03, -0.02, 1.0)),
        make_sensor((8.0, -5.0, -0.4), -20, 8, 23, 640),
    ),
    ground_z=GROUND_Z,
)


def write_rig_file(directory, rig=TWO_SENSOR_RIG):
    (directory / "rig.toml").write_text(tomlkit.dumps(msgspec.to_builtins(rig)))
    return directory / "rig.toml"


def make_ground_box(x, y, length, width, height, yaw=0.0):
    return np.array([x, y, GROUND_Z + height / 2, length, width, height, yaw])
