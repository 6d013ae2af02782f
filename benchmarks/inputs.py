"""Benchmark inputs: the reference data, and generated data that no code was tuned on."""

import json
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.reference_data import get_reference_data_directory
from engine import api
from engine.practice.domains import PracticeDomains
from engine.practice.organiser_files import create_practice_track
from guards import score_formula as formula
from guards.digests import compute_digest
from ledger.components import Component, Lineage, add_components
from ledger.history import update_attributions
from ledger.reported_scores import ServerResponse
from ledger.submissions import Submission, add_submission
from ledger.uploads import add_upload
from tests.oracles.stages import unflip_box
from tests.support import toy

Document = dict[str, list[dict[str, Any]]]
VIEWS = ("id", "fx", "fy", "fxy")
_FALSE_POSITIVES_PER_FRAME = {
    "Person": 55,
    "Car": 20,
    "Bicycle": 30,
    "Motorcycle": 8,
    "Bus": 4,
    "Truck": 10,
    "Van": 12,
    "Unknown": 9,
}


class BenchmarkCase(NamedTuple):
    """The inputs of one benchmark run. Documents and clouds are keyed by LUMPI's test frame ids."""

    entry: Document
    truth: Document
    detector: Document
    views: dict[str, Document]
    second_model: Document
    clouds: dict[str, np.ndarray]
    synthetic: list[np.ndarray]
    real: list[np.ndarray]


def get_kit_directory() -> Path:
    return get_reference_data_directory() / "data/lumpi/kit"


def load_json(path: Path) -> Any:
    return json.loads(path.read_text())


def load_entry_case() -> BenchmarkCase:
    """Load the ECCV 2026 entry. Real frames replace the test clouds, which are not available."""
    data = get_reference_data_directory() / "data/lumpi"
    synthetic, real = (
        [np.fromfile(path, "<f4").reshape(-1, 3) for path in sorted((data / side).glob("*.bin"))]
        for side in ("synthetic", "real")
    )
    detector = load_json(data / "detections/run7.json")
    return BenchmarkCase(
        load_json(data / "entry/predictions.json"),
        load_json(get_reference_data_directory() / "expected/detection/stand-in-truth.json"),
        detector,
        {view: load_json(data / f"detections/tta_{view}.json") for view in VIEWS},
        load_json(data / "detections/dens1.json"),
        {frame: real[number % 20] for number, frame in enumerate(detector)},
        synthetic,
        real[20:],
    )


def generate_case(seed: int) -> BenchmarkCase:
    """Simulate a junction, with about as many detections as the entry: noisy labels and false positives."""
    domains, rng = PracticeDomains(create_practice_track(seed, 5), seed), np.random.default_rng(seed)
    scenes = {
        frame: domains.simulate_real_frame(n)
        for n, frame in enumerate(load_json(get_kit_directory() / "detection_test_frame_ids.json"))
    }
    truth = {
        frame: [
            {"box": box, "class": name}
            for box, name in zip(scene.labels.box.tolist(), scene.labels.name.tolist(), strict=True)
        ]
        for frame, scene in scenes.items()
    }
    sizes = {label["class"]: label["box"][3:6] for labels in truth.values() for label in labels}

    def generate_detections(view: str = "id", false_positive_factor: int = 1) -> Document:
        def generate_entries(frame: str) -> list[dict[str, Any]]:
            candidates = [
                (label["box"] + rng.normal(0, 0.06, 7), label["class"], 1.0) for label in truth[frame]
            ]
            for name, count in _FALSE_POSITIVES_PER_FRAME.items():
                for point in rng.choice(scenes[frame].points, count * false_positive_factor):
                    candidates.append(
                        ([*point[:2], -1.2, *sizes.get(name, (2, 1, 1)), rng.uniform(-3, 3)], name, 0.5)
                    )
            return [
                {
                    "box": np.round(unflip_box(np.array(box, float), view), 4).tolist(),
                    "score": rng.uniform(0.1, max_score),
                    "class": name,
                }
                for box, name, max_score in candidates
            ]

        return {frame: generate_entries(frame) for frame in truth}

    return BenchmarkCase(
        generate_detections(false_positive_factor=2),
        truth,
        generate_detections(),
        {view: generate_detections(view) for view in VIEWS},
        generate_detections(),
        {frame: scene.points for frame, scene in scenes.items()},
        [domains.simulate_twin_frame(number).points for number in range(50)],
        [domains.simulate_real_frame(1000 + number).points for number in range(10)],
    )


def replicate_boxes(document: Document, min_box_count: int, seed: int = 0) -> Document:
    """Return jittered copies of every box in `document`, enough to total at least `min_box_count`."""
    rng, copy_count, result = (
        np.random.default_rng(seed),
        -(-min_box_count // sum(map(len, document.values()))),
        {},
    )
    for frame, entries in document.items():
        repeated_boxes = np.reshape([entry["box"] for entry in entries] * copy_count, (-1, 7))
        rows = zip(
            (repeated_boxes * rng.normal(1, 0.01, repeated_boxes.shape)).round(4).tolist(),
            rng.random(len(repeated_boxes)).tolist(),
            entries * copy_count,
            strict=True,
        )
        result[frame] = [{"box": box, "score": score, "class": entry["class"]} for box, score, entry in rows]
    return result


def create_workspace(case: BenchmarkCase, directory: Path) -> api.Workspace:
    """Create a workspace with a source for every role of the `paper` recipe."""
    workspace = api.init(directory / "ws", get_kit_directory(), "Team")
    api.import_test_clouds(workspace, toy.write_clouds(directory / "test", case.clouds))
    api.import_real(workspace, toy.write_clouds(directory / "real", case.real), "real")
    api.import_synthetic(workspace, toy.write_clouds(directory / "twin", case.synthetic), "twin")
    views = {
        view: toy.write_json(directory / f"{view}.json", document) for view, document in case.views.items()
    }
    api.import_detections(
        workspace, toy.write_json(directory / "first.json", case.detector), "detector", views=views
    )
    api.import_detections(workspace, toy.write_json(directory / "second.json", case.second_model), "second")
    for name in ("Bicycle", "Motorcycle"):
        workspace.bind("detector", "second", name)
    return workspace


def add_uploads(workspace: api.Workspace, upload_count: int, best_ap: float = 0.6) -> None:
    """Add scored submissions from `s1` onward, each with three classes changed from an earlier one.

    Only their ledger rows are written, because their zips would take 35 GB.
    """
    track, rng, submissions = workspace.track, np.random.default_rng(0), list[Submission]()
    aps: dict[str, float] = {}

    def make_component(part: str, number: int) -> Component:
        digest = compute_digest(f"{part} {number}".encode())
        aps[digest] = round(rng.uniform(0, best_ap), 6)
        return Component(digest, part, digest, f"{digest}.parquet", 1000)

    with workspace.database.write() as ledger:
        for number in range(1, upload_count + 1):
            base = submissions[rng.integers(len(submissions))] if submissions else None
            changed = rng.choice(track.classes[:7], 3, replace=False).tolist() if base else track.parts
            new_components = {part: make_component(part, number) for part in changed}
            parts = (base.parts if base else {}) | new_components
            submission = Submission(
                ledger.get_next_id("submissions"),
                f"s{number}",
                compute_digest(b"%d" % number),
                None,
                base and base.id,
                "probe",
                "",
                parts,
            )
            stages = [{"op": "rerank", "beta": number / upload_count, "pivot": 40}]
            lineages = [
                Lineage(
                    component=component.id, source="detector", code_version="0", recipe="probe", stages=stages
                )
                for component in new_components.values()
            ]
            add_components(ledger, new_components.values(), lineages)
            add_submission(
                ledger, submission, {part: "built" if part in new_components else "carried" for part in parts}
            )
            scores = toy.round_scores(
                toy.summarise_scores({name: aps[parts[name].id] for name in track.classes[:7]})
            )
            scores |= dict.fromkeys(formula.OTHER_MEANS, 0.1)
            values = {
                key: (value, formula.get_server_decimals(key))
                for key, value in scores.items()
                if key != formula.VALID
            }
            reported = ServerResponse(
                "scores.json", json.dumps(scores), None, values, frozenset([formula.get_ap_key("Unknown")])
            )
            add_upload(ledger, track, submission, reported, date(2026, 1, 1) + timedelta(number // 5))
            submissions.append(submission)
        update_attributions(ledger, track)
