"""The files that organisers would provide: a starting kit, a public recording and the hidden set."""

from pathlib import Path

import msgspec
import numpy as np

from engine.datasets.lumpi_labels import FRAMES_PER_SECOND, format_label_csv
from engine.datasets.provenance import Provenance, write_provenance
from engine.io.lumpi_ply import encode_lumpi_ply
from engine.practice.domains import PracticeDomains
from engine.practice.hidden_set import write_hidden_set
from engine.practice.server import SERVER_TRACK_FILE
from engine.simulation.scenes import SimulatedScene
from engine.structures.labels import Labels
from engine.utils.parallel import map_parallel
from engine.workspace.outputs import write_output
from guards.bundle import encode_pretty_json
from guards.track import Track, load_preset_tracks

KIT_DIRECTORY, RECORDING = "kit", "recording"
_TEST_FRAME_COUNT = 50
_FIRST_FORBIDDEN_ID, _FORBIDDEN_SPAN = 100_000, 1_600
_NOTICE = "Everything in this folder is simulated. It says nothing of the real challenge's data or scores.\n"


def create_practice_track(seed: int, uploads_per_day: int) -> Track:
    """Return a track with LUMPI's rules. Its forbidden frames are the test frames and realism reference."""
    lumpi = load_preset_tracks()["lumpi"]
    numbers = np.random.default_rng(seed).choice(
        _FORBIDDEN_SPAN, _TEST_FRAME_COUNT + lumpi.frame_count, False
    )
    ids = [f"{_FIRST_FORBIDDEN_ID + number:06d}" for number in numbers]
    return msgspec.structs.replace(
        lumpi,
        name="simulated-practice",
        simulated=True,
        truth_counts={},
        uploads_per_day=uploads_per_day,
        test_ids=tuple(sorted(ids[:_TEST_FRAME_COUNT])),
        forbidden_ids=tuple(sorted(ids)),
    )


def write_organiser_files(
    root: Path,
    server_directory: Path,
    track: Track,
    domains: PracticeDomains,
    public_frame_count: int,
    jobs: int | None,
) -> None:
    """Write the kit, the recording and the server's files.

    Like a public dataset, the recording includes the test frames, but not their labels.
    """
    kit, recording = root / KIT_DIRECTORY, root / RECORDING
    test_clouds, lidar = kit / "detection_test_frames", recording / "lidar"
    for directory in (test_clouds, lidar):
        directory.mkdir(parents=True, exist_ok=True)

    def write_public_frame(frame: str) -> Labels:
        scene = domains.simulate_real_frame(int(frame))
        if frame in track.test_ids:
            scene.points.astype("<f4").tofile(test_clouds / f"{frame}.bin")
        (lidar / f"{frame}.ply").write_bytes(_encode_scene(domains, scene, int(frame)))
        return scene.labels

    public_ids = [f"{number:06d}" for number in range(public_frame_count)]
    frames, reference_ids = [*public_ids, *track.test_ids], sorted({*track.forbidden_ids} - {*track.test_ids})
    labels = dict(
        zip(frames, map_parallel(write_public_frame, frames, "Simulating the real domain", jobs), strict=True)
    )
    reference = map_parallel(
        lambda frame: domains.simulate_real_frame(int(frame)).points, reference_ids, "Simulating", jobs
    )
    write_hidden_set(server_directory, {frame: labels[frame] for frame in track.test_ids}, list(reference))
    forbidden = ["# Do not train, validate or tune on these.", *track.forbidden_ids]
    files = {
        recording / "Label.csv": format_label_csv(
            (int(frame), labels[frame]) for frame in public_ids
        ).encode(),
        kit / "SIMULATED.txt": _NOTICE.encode(),
        kit / "config.json": encode_pretty_json(_build_kit_config(track)),
        kit / "detection_test_frame_ids.json": encode_pretty_json(track.test_ids),
        kit / "forbidden_frames.txt": "".join(f"{line}\n" for line in forbidden).encode(),
        server_directory / SERVER_TRACK_FILE: encode_pretty_json(track),
    }
    provenance = Provenance(name=RECORDING, kind="real", simulated=True, made_from={}, disclosure=[])
    write_provenance(recording, {"frames": provenance})
    for path, data in files.items():
        write_output(path, data, None)


def _encode_scene(domains: PracticeDomains, scene: SimulatedScene, number: int) -> bytes:
    """Encode the scene as a LUMPI PLY file, timestamped as frame `number`."""
    scanner = domains.scanner
    sensor = scanner.get_sensor_indices(scene.rays)
    beam, step = np.divmod(scene.rays - scanner.first_ray[sensor], scanner.steps[sensor])
    azimuth_deg, time_us = 360 * step / scanner.steps[sensor], number * 1_000_000 // FRAMES_PER_SECOND
    return encode_lumpi_ply(scene.points, sensor, beam, azimuth_deg, scene.distances, time_us)


def _build_kit_config(track: Track) -> dict[str, object]:
    return {
        "track_name": track.name,
        "simulated": True,
        "point_cloud_range": track.point_range,
        "class_names": track.classes,
        "normalization": track.normalisation,
        "n_realism_frames": track.frame_count,
        "uploads_per_day": track.uploads_per_day,
    }
