"""One simulated junction in two domains: the ideal twin, and a noisy version that serves as real data."""

import hashlib
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from engine.datasets.classes import RoadUserKind
from engine.geometry.subsampling import TEST_FRAME_POINTS
from engine.simulation.raycasting.scene_layout import Pose, RecordingConditions
from engine.simulation.scenes import SceneGenerator, SimulatedScene
from engine.simulation.site.class_priors import DEFAULT_PRIORS, Priors
from engine.structures.rig import load_rig_presets
from guards.track import Track

_TWIN_FRAME_OFFSET = 10_000_000  # so that no twin frame has the traffic of a real one

# For each kind: the mean count per frame, and length, width and height factors on the simulator's defaults.
_TrafficMix = Mapping[RoadUserKind, tuple[float, tuple[float, float, float]]]
_TWIN_MIX: _TrafficMix = {
    "person": (9, (0.89, 0.89, 0.97)),
    "car": (16, (0.95, 0.95, 0.96)),
    "bicycle": (1.5, (0.95, 0.92, 0.97)),
    "motorcycle": (0.5, (0.95, 0.92, 0.97)),
    "bus": (0.3, (0.92, 0.96, 0.96)),
    "truck": (0.9, (0.87, 0.96, 0.96)),
    "van": (2.4, (0.94, 0.95, 0.94)),
}
_REAL_COUNTS: dict[RoadUserKind, float] = {
    "person": 12, "car": 24, "bicycle": 2, "motorcycle": 0.8, "bus": 0.7, "truck": 3, "van": 1.6,
}  # fmt: skip
_REAL_SIZE_ERROR = 0.03  # maximum relative deviation from the default sizes


class PracticeDomains:
    """The scene generators of the twin domain and the real domain."""

    def __init__(self, track: Track, seed: int) -> None:
        # Hashed, so that no seed given to `engine simulate` draws the hidden frames.
        self.seed = int.from_bytes(hashlib.sha256(f"practice {seed}".encode()).digest())
        self.rig, rng = load_rig_presets()["lumpi"], np.random.default_rng(self.seed)
        size_scales = 1 + rng.uniform(-_REAL_SIZE_ERROR, _REAL_SIZE_ERROR, (len(_REAL_COUNTS), 3))
        real_mix = {
            kind: (count, tuple(size))
            for (kind, count), size in zip(_REAL_COUNTS.items(), size_scales, strict=True)
        }
        pose_error = rng.choice([-1, 1], 4) * rng.uniform((0.3, 0.3, 0.03, 0.005), (0.7, 0.7, 0.07, 0.015))
        ideal = RecordingConditions(noise_factor=0.3, dropout=0, min_reflectance=1, clutter_count=0)
        noisy = RecordingConditions(
            noise_factor=1.3,
            dropout=0.08,
            min_reflectance=0.5,
            spurious_fraction=0.001,
            clutter_count=70,
            registration=Pose(*pose_error),
            misalignment_m=0.015,
        )

        def create_scenes(mix: _TrafficMix, conditions: RecordingConditions) -> SceneGenerator:
            return SceneGenerator(
                self.rig,
                _build_priors(mix),
                track.classes,
                track.point_range,
                seed=self.seed,
                points=TEST_FRAME_POINTS,
                conditions=conditions,
            )

        self._twin, self._real = create_scenes(_TWIN_MIX, ideal), create_scenes(real_mix, noisy)
        self.scanner = self._real.scanner

    def simulate_twin_frame(self, number: int) -> SimulatedScene:
        return self._twin.generate_frame(_TWIN_FRAME_OFFSET + number, location_index=0)

    def simulate_real_frame(self, number: int) -> SimulatedScene:
        return self._real.generate_frame(number, location_index=0)


def _build_priors(mix: _TrafficMix) -> Priors:
    priors: Priors = {}
    for kind, (count, scale) in mix.items():
        modes = (
            replace(mode, size_m=tuple(np.multiply(mode.size_m, scale)))
            for mode in DEFAULT_PRIORS[kind].sizes
        )
        priors[kind] = replace(DEFAULT_PRIORS[kind], per_frame=count, sizes=tuple(modes))
    return priors
