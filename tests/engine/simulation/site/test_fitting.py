import json
import re

import numpy as np
import pytest

from engine import api
from engine.datasets.lumpi_labels import format_label_csv
from engine.simulation.site.fitting import fit_site
from engine.simulation.site.loading import load_rig, load_site
from engine.simulation.site.site_export import show_site
from engine.structures.labels import Labels
from guards.errors import InputError
from guards.gate import ForbiddenFrameError
from tests.engine.simulation.site import analytic_lidar, traffic
from tests.engine.simulation.site.traffic import make_label_row

LIDARS = [
    analytic_lidar.Lidar(2, steps=400),
    analytic_lidar.Lidar(6, (-13.47, -21.54, -0.94), steps=400, tilt_deg=(2, 0, 0)),
]


def import_recording(workspace_fixture, frames, labels=None):
    directory = workspace_fixture.make_path("")
    (directory / "lidar").mkdir(parents=True)
    for number, vertices in enumerate(frames, 3000):
        (directory / "lidar" / f"{number:06d}.ply").write_bytes(analytic_lidar.encode_ply(vertices))
    if labels:
        rows = [Labels.from_arrays(*zip(*frame_rows, strict=True)) for frame_rows in labels]
        (directory / "Label.csv").write_text(format_label_csv(enumerate(rows, 3000)))
    api.import_real(workspace_fixture.ws, directory, "recording")


@pytest.fixture(scope="module")
def fitted_workspace(template_workspace, tmp_path_factory):
    """A workspace with the site `crossing`, fitted on a labelled LUMPI recording, and the fit's result."""
    workspace_fixture = template_workspace.copy_to(tmp_path_factory.mktemp("recorded"))
    import_recording(workspace_fixture, analytic_lidar.scan_frames(LIDARS, 6), traffic.make_car_frames(6))
    return workspace_fixture, fit_site(workspace_fixture.ws, "recording", "crossing")


def test_labelled_lumpi_recording_yields_rig_and_priors(fitted_workspace):
    workspace_fixture, result = fitted_workspace
    for sensor, lidar in zip(result.site.rig.sensors, LIDARS, strict=True):
        assert sensor.origin == pytest.approx(lidar.origin, abs=0.005)
    assert result.site.classes["Car"].curve.measured_from == "nearest sensor"
    assert (result.site.classes["Car"].per_frame, result.fit.label_frames) == (4, 6)
    # a new car at a previous car's position is merged with it
    assert 18 <= result.fit.objects["Car"] <= 24
    frames_description = "6 real frames of 'recording' (ids 003000 to 003005)"
    assert f"{frames_description}, without labels" in result.disclosure[0]
    assert f"for Car were measured on {frames_description}, using their labels" in result.disclosure[1]

    loaded = load_site(workspace_fixture.ws, "crossing")
    assert (loaded.site, loaded.disclosure) == (result.site, result.disclosure)
    assert loaded.inputs.keys() == {"site:crossing", "real:recording"}
    accesses = workspace_fixture.run_sql(
        "SELECT DISTINCT frame FROM frame_accesses WHERE purpose = 'statistics'"
    )
    assert len(accesses) == 6


def test_cli_fits_shows_and_exports_loadable_files(fitted_workspace, cli, tmp_path):
    workspace_fixture, result = fitted_workspace
    command, site_file, rig_file = (
        ("-C", workspace_fixture.ws.root, "site"),
        tmp_path / "site.toml",
        tmp_path / "rig.toml",
    )
    assert "Already had 'crossing'" in cli(*command, "fit", "recording", "--name", "crossing").stdout
    stdout = cli(*command, "show", "crossing", "--out", site_file, "--rig-out", rig_file).stdout
    assert re.search(r"sensor 6 +-13.47\d -21.54\d -0.94\d +2.00 deg +16 +400", stdout)
    assert cli(*command, "show", "crossing", "--json")["fit"]["sensors"][0]["range_residual_m"] < 0.002
    assert load_site(workspace_fixture.ws, site_file).site == result.site
    assert load_rig(workspace_fixture.ws, rig_file).site.rig == result.site.rig
    assert load_site(workspace_fixture.ws, site_file).disclosure == result.disclosure

    site_file.write_text("# my edits")
    assert "may hold your edits" in cli(*command, "show", "crossing", "--out", site_file, status=1).output
    assert site_file.read_text() == "# my edits"


def test_stored_site_rejected_after_margin_is_widened(fitted_workspace, tmp_path):
    ws = fitted_workspace[0].copy_to(tmp_path).ws
    config = ws.root / "engine.toml"
    config.write_text(config.read_text().replace("margin = 20", "margin = 1402"))
    for operation in (load_site, show_site):
        with pytest.raises(ForbiddenFrameError, match="'crossing' derives from"):
            operation(ws, "crossing")
    with pytest.raises(ForbiddenFrameError, match="within the margin"):
        fit_site(ws, "recording", "again")


def test_unlabelled_frames_yield_only_rig(workspace_fixture):
    import_recording(workspace_fixture, analytic_lidar.scan_frames(LIDARS[:1], 1))
    result = fit_site(workspace_fixture.ws, "recording", "rig")
    assert (len(result.site.rig.sensors), result.site.classes, len(result.disclosure)) == (1, {}, 1)
    assert "The frames have no labels, so they give no class statistics." in result.notes


def test_failed_or_empty_fit_stores_no_source(workspace_fixture):
    [frame] = analytic_lidar.scan_frames(LIDARS[:1], 1)
    frame["distance"] //= 2
    import_recording(workspace_fixture, [frame])
    before = workspace_fixture.count_rows("sources")
    with pytest.raises(InputError, match=r"No rig fits 'recording': sensor 2 .* --rig"):
        fit_site(workspace_fixture.ws, "recording", "site")
    for rig in (None, "lumpi"):
        with pytest.raises(InputError, match=r"'real' gives no statistic.*no labels"):
            fit_site(workspace_fixture.ws, "real", "site", rig=rig)
    assert workspace_fixture.count_rows("sources") == before


@pytest.mark.parametrize("origin", [None, (20, 0)])
def test_curve_counts_non_ground_points_by_range(workspace_fixture, origin):
    def count_points(box):
        return round(2000 / np.hypot(*np.subtract(box[:2], origin or (0, 0))))

    rig = workspace_fixture.make_path(".toml")
    rig.write_text(
        "ground_z = -2\n[[sensors]]\nname = 'a'\norigin = [20, 0, 0]\nazimuth_steps = 90\n"
        "elevations_deg = [0]"
    )
    traffic.import_frames(workspace_fixture, traffic.make_car_frames(20), count=count_points)
    result = fit_site(workspace_fixture.ws, "street", "site", rig=origin and rig)
    curve = result.site.classes["Car"].curve
    assert (curve.measured_from, curve.frame_points) == ("nearest sensor" if origin else "origin", 2000)
    assert len(curve.points) >= 3
    assert curve.points == pytest.approx(2000 / np.array(curve.range_m), rel=0.07)
    assert ("no per-point ranges" in " ".join(result.notes)) == (origin is None)


def test_fit_maps_names_omits_rare_classes_and_stores_no_raw_value(workspace_fixture):
    frames = traffic.make_car_frames()
    for number, rows in enumerate(frames):
        rows[0] = (rows[0][0], "vehicle", rows[0][2])
        rows += [
            make_label_row(3.217, -8.431, (5.313, 2.171, 2.337), "Van"),
            make_label_row(9, -20, name="Tram"),
            make_label_row(55, 0),
        ]
        rows += [make_label_row(-20 + 4 * number, -30, (0.6, 0.6, 1.7), "pedestrian", 500 + number)] * (
            number < 9
        )
    traffic.import_frames(workspace_fixture, frames)
    result = fit_site(workspace_fixture.ws, "street", "site")
    assert (list(result.site.classes), result.site.classes["Car"].per_frame) == (["Car"], 4)
    assert result.fit.unmapped == {"Tram": 12}
    assert "Person (9), Van (1), Unknown (0)" in " ".join(result.notes)

    [stored] = workspace_fixture.run_sql(
        "SELECT details, object FROM sources JOIN source_files ON id = source_id WHERE name = 'site'"
    )
    text = json.dumps(stored["details"]) + workspace_fixture.ws.store.read_object(stored["object"]).decode()
    assert not re.search(r"\d\.\d{3}", text)  # every real value here has three decimals or more


def test_frames_are_sampled_evenly_and_synthetic_data_has_no_disclosure(workspace_fixture):
    traffic.import_frames(workspace_fixture, traffic.make_car_frames(13))
    result = fit_site(workspace_fixture.ws, "street", "site", frames=4)
    accesses = workspace_fixture.run_sql(
        "SELECT DISTINCT frame FROM frame_accesses WHERE purpose = 'statistics' ORDER BY 1"
    )
    assert [access["frame"] for access in accesses] == ["002000", "002004", "002008", "002012"]
    assert "Sampled 4 of the 13 labelled frames" in " ".join(result.notes)

    traffic.import_frames(
        workspace_fixture, traffic.make_car_frames(4), "made", count=lambda box: 7, synthetic=True
    )
    assert fit_site(workspace_fixture.ws, "made", "of twin").disclosure == []


def test_empty_frames_are_counted_and_simulated_track_is_disclosed(workspace_fixture):
    traffic.import_frames(
        workspace_fixture,
        [
            *traffic.make_car_frames(4),
            [],
            [make_label_row(0, 0, (60, 2, 2)), make_label_row(0, 9, (1, 0.01, 1), "Van")],
        ],
    )
    track = workspace_fixture.ws.root / "track.json"
    track.write_text(json.dumps(json.loads(track.read_text()) | {"simulated": True}))
    result = fit_site(api.Workspace(workspace_fixture.ws.root), "street", "site")
    assert result.site.classes["Car"].per_frame == 2.7
    assert "Left out 2 boxes with a side" in " ".join(result.notes)
    assert (result.simulated, "are simulated" in result.disclosure[-1]) == (True, True)


def test_site_file_class_names_are_normalised_to_track(workspace_fixture):
    path = workspace_fixture.make_path(".toml")
    path.write_text("\ufeff[classes.pedestrian.curve]\nrange_m = [5, 30]\npoints = [200, 10]\n")
    loaded = load_site(workspace_fixture.ws, path)
    assert loaded.site.classes["Person"].curve.points == (200, 10)
    assert (list(loaded.inputs), loaded.disclosure) == ([f"file:{path.name}"], [])


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".toml", "[classes.Cra]", "not a class of Toy. Did you mean 'Car'"),
        (".toml", "[classes.car]\n[classes.vehicle]", "a second table for Car"),
        (".toml", "[classes.Car]\nper_frame = nan", "per_frame"),
        (".toml", "[classes.Car.curve]\nrange_m = [9, 3]\npoints = [1, 2]", "must be strictly increasing"),
        (".toml", "[classes", "is not a site"),
        (".json", '{"rigs": 1}', "unknown field `rigs`"),
        (".yaml", "", "neither a site nor"),
    ],
)
def test_invalid_site_file_error_names_file_and_cause(template_workspace, tmp_path, suffix, text, cause):
    (path := tmp_path / f"mine{suffix}").write_text(text)
    with pytest.raises(InputError, match=f"(?i)mine.*{cause}"):
        load_site(template_workspace.ws, path)


def test_rig_preset_is_loaded_by_name(workspace_fixture):
    assert len(load_rig(workspace_fixture.ws, "LUMPI").site.rig.sensors) == 5
    with pytest.raises(InputError, match="Did you mean 'hdl64'"):
        load_rig(workspace_fixture.ws, "hdl-64")
