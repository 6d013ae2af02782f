"""Datasets derived from real frames disclose them, and are rejected when those frames become forbidden."""

import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from engine.datasets.lumpi_labels import format_label_csv
from engine.io.lumpi_ply import encode_lumpi_ply
from engine.simulation.scenes import SceneGenerator
from engine.simulation.site.class_priors import resolve_priors
from engine.simulation.site.loading import load_site
from engine.simulation.site.model import Site
from engine.structures.labels import Labels
from tests.engine.simulation.rigs import LUMPI, TRACK

FRAME_NUMBERS = (100, 101, 102, 103, 950)  # the last is 50 frames from a forbidden frame
FRAMES_RECIPE = '[other_classes]\nsource = "model"\n[frames]\nsource = "busy"\n'


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A simulated recording in LUMPI's format, and its boxes."""
    directory = tmp_path_factory.mktemp("recording")
    (directory / "lidar").mkdir()
    priors = resolve_priors(TRACK.classes, Site(), ("person", "car", "van"))
    generator, labels = (
        SceneGenerator(LUMPI, priors, TRACK.classes, TRACK.point_range, seed=9, points=50_000),
        {},
    )
    for number in FRAME_NUMBERS:
        points, labels[number], rays, distances = generator.generate_frame(number, location_index=0)
        sensor = generator.scanner.get_sensor_indices(rays)
        beam, step = np.divmod(rays - generator.scanner.first_ray[sensor], generator.scanner.steps[sensor])
        data = encode_lumpi_ply(points, sensor, beam, step * 360 / generator.scanner.steps[sensor], distances)
        (directory / "lidar" / f"{number:06d}.ply").write_bytes(data)
    (directory / "Label.csv").write_text(format_label_csv(labels.items()))
    return directory, Labels.concatenate_labels(list(labels.values()))


@pytest.fixture
def ws(workspace_fixture, recording):
    api.import_real(workspace_fixture.ws, recording[0], "lumpi")
    api.fit_site(workspace_fixture.ws, "lumpi", "site")
    api.simulate_scenes(workspace_fixture.ws, "town", 3, site="site", points=20_000)
    api.insert_objects(workspace_fixture.ws, "town", "busy")
    return workspace_fixture.ws


def set_wider_margin(ws):
    config = ws.root / "engine.toml"
    config.write_text(config.read_text().replace("margin = 20", "margin = 60"))


def test_fit_recovers_rig_and_no_real_box_reaches_training_frames(ws, recording):
    for fitted, expected in zip(load_site(ws, "site").site.rig.sensors, LUMPI.sensors, strict=True):
        assert np.linalg.norm(np.subtract(fitted.origin, expected.origin)) < 0.02
        assert fitted.azimuth_steps == expected.azimuth_steps
        assert (
            np.abs(np.subtract.outer(fitted.elevations_deg, expected.elevations_deg)).min(axis=1).max() < 0.05
        )
    with open_dataset(ws, "busy", "inspection") as dataset:
        generated_boxes = Labels.concatenate_labels(
            [dataset.load_labels(frame) for frame in dataset.frames]
        ).box
    assert np.abs(generated_boxes[:, None, :6] - recording[1].box[:, :6]).max(axis=2).min() > 0.02
    summary = api.show_dataset(ws, "busy")
    assert list(summary.made_from) == ["synthetic:town", "site:site", "real:lumpi"]
    assert summary.disclosure == api.show_site(ws, "site").disclosure != []


@pytest.mark.parametrize("built_before", [False, True])
def test_derived_dataset_rejected_when_real_ancestor_is_forbidden(workspace_fixture, ws, built_before):
    if built_before:
        workspace_fixture.build_recipe(FRAMES_RECIPE, name="v1")
    set_wider_margin(ws)
    operations = [
        lambda: api.simulate_scenes(ws, "more", 1, site="site"),
        lambda: api.repair_twin(ws, "busy", "more"),
        lambda: api.export_dataset(ws, workspace_fixture.directory / "export", train="busy"),
        lambda: workspace_fixture.build_recipe('base = "v1"' if built_before else FRAMES_RECIPE),
    ]
    for operation in operations:
        with pytest.raises(api.GuardError, match="000950 is 50 from the forbidden frame 001000"):
            operation()


def test_real_split_is_gated_only_by_its_selected_frames(workspace_fixture, recording):
    api.import_real(workspace_fixture.ws, recording[0], "lumpi")
    api.split_dataset(workspace_fixture.ws, "lumpi", "early", frames=(None, 200))
    api.split_dataset(workspace_fixture.ws, "lumpi", "late", frames=(200, None))
    set_wider_margin(workspace_fixture.ws)
    api.fit_site(workspace_fixture.ws, "early", "site")
    assert api.simulate_scenes(workspace_fixture.ws, "town", 1, site="site", points=1000).new
    with pytest.raises(api.GuardError, match="000950 is 50 from"):
        api.fit_site(workspace_fixture.ws, "late", "other")


@pytest.mark.parametrize(("option", "key"), [("out", "site"), ("rig_out", "rig")])
def test_edited_site_export_keeps_disclosure_and_lineage(workspace_fixture, ws, option, key):
    copy = workspace_fixture.directory / "copy.toml"
    disclosure = api.show_site(ws, "site", **{option: copy}).disclosure
    copy.write_text(copy.read_text().partition("disclosure =")[0])
    api.simulate_scenes(ws, "edited", 1, points=1000, **{key: copy})
    summary = api.show_dataset(ws, "edited")
    assert (summary.disclosure, list(summary.made_from)) == (
        disclosure,
        ["file:copy.toml", "site:site", "real:lumpi"],
    )
    set_wider_margin(ws)
    with pytest.raises(api.GuardError, match="000950 is 50 from"):
        api.simulate_scenes(ws, "later", 1, **{key: copy})


def test_reused_source_name_does_not_mask_forbidden_ancestor(workspace_fixture, ws):
    api.supersede(ws, "source", "lumpi", "another stretch")
    api.split_dataset(ws, "real", "lumpi")
    workspace_fixture.build_recipe(
        FRAMES_RECIPE + 'stages = [{ op = "affine", reference = "lumpi" }]', name="v1"
    )
    set_wider_margin(ws)
    with pytest.raises(api.GuardError, match="000950 is 50 from"):
        workspace_fixture.build_recipe('base = "v1"')


def test_disclosure_is_imported_with_dataset_directory(workspace_fixture, ws):
    disclosure = api.show_dataset(ws, "busy").disclosure
    other = api.init(workspace_fixture.directory / "other", workspace_fixture.directory / "kit", "Team")
    api.export_dataset(ws, workspace_fixture.directory / "export", train="busy")
    for number, directory in enumerate(
        (ws.root / "datasets/busy", ws.root / "datasets/busy/pcd", workspace_fixture.directory / "export")
    ):
        assert (
            "real:lumpi, which this workspace lacks"
            in api.import_synthetic(other, directory, f"copy{number}").notes[-1]
        )
        summary = api.show_dataset(other, f"copy{number}")
        assert (summary.disclosure, summary.simulated, "real:lumpi" in summary.made_from) == (
            disclosure,
            True,
            True,
        )
    assert api.insert_objects(other, "copy0", "more").new
    api.export_frames(ws, workspace_fixture.directory / "local", "lumpi", drop=["Unknown"])
    with pytest.raises(api.GuardError, match="holds an export of 'lumpi'"):
        api.import_synthetic(other, workspace_fixture.directory / "local/frames", "leak")


def test_using_site_does_not_reread_its_recording(workspace_fixture, ws):
    assert workspace_fixture.run_sql("SELECT * FROM frame_accesses WHERE purpose = 'audit'") == []
