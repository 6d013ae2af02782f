import base64
import io

import msgspec
import numpy as np
import pytest
from PIL import Image

from engine import api
from engine.experiments.analysis.diagnosis import DiagnosisResult, diagnose
from engine.report import run
from engine.report.contents import find_stored_diagnosis
from engine.report.submission_selection import get_unambiguous_name
from guards.track import load_preset_tracks
from ledger.analyses import add_analysis
from ledger.hypotheses import set_frozen
from tests.engine.report.page_helpers import find_section, get_table_rows, get_text, render_and_parse_page
from tests.oracles.detection import compute_detection_scores
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, WorkspaceFixture, make_scores

SECTIONS = ["history", "grid", "curves", "pictures", "realism", "findings", "disclosure"]
MARKUP_TEXT = '<script>alert("x")</script> & {{ 7*7 }} $\\frac$'


def import_variant(workspace_fixture, name, part, seed):
    """Import a copy of `v1` in which the class `part` has the boxes of another model."""
    boxes, frames = toy.read_zip(workspace_fixture.ws.root / "submissions/v1.zip")
    for frame, replacements in toy.filter_by_class(toy.make_predictions(seed), part).items():
        boxes[frame] = [box for box in boxes[frame] if box["class"] != part] + replacements
    workspace_fixture.import_submission(
        name, boxes, [np.frombuffer(data, "<f4") for data in frames], base="v1"
    )


def decode_images(page):
    data = (
        base64.b64decode(image.get("src").removeprefix("data:image/png;base64,"))
        for image in page.iter("img")
    )
    return [np.asarray(Image.open(io.BytesIO(png))) for png in data]


def test_empty_workspace_shows_instructions_in_every_section(workspace_fixture):
    page = render_and_parse_page(workspace_fixture)
    assert [element.get("id") for element in page.iter("section")] == SECTIONS
    assert all(find_section(page, name).find("p[@class='empty']") is not None for name in SECTIONS[:-1])
    assert "engine build" in get_text(find_section(page, "headline"))
    assert find_section(page, "simulated") is None
    with pytest.raises(api.InputError, match="no submission to run"):
        render_and_parse_page(workspace_fixture, split="real")


def test_grid_and_history_show_every_upload_state(recorded_workspace):
    for number, part in enumerate(("Car", "Van", "Car", "Car"), 2):
        import_variant(recorded_workspace, f"v{number}", part, number)
    recorded_workspace.record_scores("v2", make_scores(car=0.65))
    recorded_workspace.record_scores("v3", make_scores(person=0.3))
    api.record(recorded_workspace.ws, "v4", rejected="declaration missing")
    api.record(recorded_workspace.ws, "v5", ["Car=0.5500"])
    with recorded_workspace.ws.database.write() as ledger:
        set_frozen(ledger, "Van", True, "too few objects")
    page = render_and_parse_page(recorded_workspace)

    header, partial, rejected, invalid, reason, better, first, best = (
        row[1:] for row in get_table_rows(find_section(page, "grid"))
    )
    combined = {car: f"{make_scores(car=car)['score_combined']:.4f}" for car in (0.55, 0.6, 0.65)}
    assert header == ["Combined", "Person", "Car", "Van frozen", "Realism"]
    assert [first[0], better[0], best[0], partial[0]] == [combined[car] for car in (0.6, 0.65, 0.65, 0.55)]
    assert first[1].startswith("0.2000 first")
    assert better[1] == "0.2000 held"
    assert better[2].startswith("0.6500 ▲ +0.0500")
    assert partial[1].endswith("not reported")
    assert partial[2].startswith("0.5500 ▼ \N{MINUS SIGN}0.0500")
    assert rejected == ["Rejected: declaration missing"]
    assert invalid[1] == "0.3000 moved"
    assert "Person moved from 0.2" in reason[0]
    assert "too few objects" in get_text(find_section(page, "frozen"))
    assert f"Combined score {combined[0.65]}" in get_text(find_section(page, "headline"))

    chart = find_section(page, "history").find(".//figure")
    points = chart.findall(".//svg[@class='point']")
    assert [point[-1].get("class") for point in points] == [
        "scored",
        "scored",
        "invalid",
        "rejected",
        "scored",
    ]
    ticks = sorted(
        (float(element.text), float(element.get("y")[:-1]))
        for element in chart.iter("text")
        if element.get("x") == "-8"
    )
    heights = [float(point.get("y")[:-1]) for point in points]
    assert heights[1] == pytest.approx(
        np.interp(make_scores(car=0.65)["score_combined"], *zip(*ticks, strict=True)), abs=0.02
    )
    # The invalid upload has a higher score, and must not raise the running maximum.
    assert heights[2] < heights[1] == float(chart.find(".//polyline").get("points").rpartition(",")[2])


def test_grid_labels_noise_and_kept_components(recorded_workspace):
    resized = "".join(
        f'classes.{name}.stages = [{{ op = "resize", length = 1.1 }}]\n' for name in ("Person", "Car")
    )
    recorded_workspace.record_scores(
        recorded_workspace.build_recipe(f'base = "v1"\n{resized}', name="v2").name,
        make_scores(person=0.199, car=0.7),
    )
    cells = get_table_rows(find_section(render_and_parse_page(recorded_workspace), "grid"))[1][2:5]
    assert ["within noise" in cell for cell in cells] == [True, False, False]
    assert [cell.split()[-2:] for cell in cells] == [["not", "kept"], ["+0.1000", "kept"], ["0.1000", "held"]]


def test_headroom_requires_all_four_distances(recorded_workspace):
    emd = 1.6 / 5 / (0.5 / 28 + 0.001 / 0.5 + 1.6 / 5 + 0.9 / 50)
    assert get_table_rows(find_section(render_and_parse_page(recorded_workspace), "realism"))[1] == [
        "EMD",
        "1.600",
        "",
        f"{emd:.1%}",
        "+0.0320",
    ]
    recorded_workspace.import_submission("typed", toy.make_predictions(3), toy.make_synthetic_frames(2))
    api.record(recorded_workspace.ws, "typed", ["EMD=1.2", "CD=2.2"])
    page = render_and_parse_page(recorded_workspace, submission="typed")
    assert "the ledger lacks MMD, FPD." in get_text(find_section(page, "realism"))
    assert "0.00 to 1.00" in get_text(find_section(page, "headline"))


def test_split_adds_labelled_image_and_curves_with_area_equal_to_ap(recorded_workspace):
    page = render_and_parse_page(recorded_workspace, split="val")
    boxes, _ = toy.read_zip(recorded_workspace.ws.root / "submissions/v1.zip")
    expected = compute_detection_scores(boxes, toy.make_ground_truth(), toy.CLASSES, sort=None)
    for name, figure in zip(toy.SCORED_CLASSES, find_section(page, "curves").iter("figure"), strict=True):
        x, y = np.array(
            [pair.split(",") for pair in figure.find(".//polyline").get("points").split()], float
        ).T
        ap = expected[f"AP_3d_0.5_R40_{name}"]
        assert np.trapezoid(1 - y / 100, x / 100) == pytest.approx(ap, abs=1e-4)
        assert get_text(figure.find("figcaption")) == f"{name} AP {ap:.4f}"
    assert "v1 on the labelled split val" in get_text(find_section(page, "curves"))
    assert "on 12 labels" in get_text(find_section(page, "pictures"))
    assert len(decode_images(page)) == 3
    assert "Labels of 'val' (4 frames, ids 000100 to 000103): validation" in get_text(
        find_section(page, "disclosure")
    )


def test_diagnosis_of_other_subject_is_flagged(recorded_workspace):
    diagnose(recorded_workspace.ws, "model", "val", classes=["Car"], device="cpu")
    text = get_text(find_section(render_and_parse_page(recorded_workspace), "curves"))
    assert "This is not the report's submission" in text
    assert "does not cover Person, Van" in text


def test_diagnosis_of_selected_submission_is_preferred_to_later_one(recorded_workspace):
    with recorded_workspace.ws.database.write() as ledger:
        for number, subject in enumerate(("v1", "v1", "model"), 1):
            result = DiagnosisResult(analysis=number, subject=subject, split="val", classes={})
            add_analysis(ledger, number, "diagnose", subject, result, [], {}, "0")
        assert [find_stored_diagnosis(ledger, names).analysis for names in (["v1"], ["v2"])] == [2, 3]


def test_unambiguous_name_resolves_to_first_of_two_builds(workspace_fixture):
    first = workspace_fixture.build_recipe().name
    workspace_fixture.build_recipe(MINIMAL_RECIPE + "[classes.Car]\nempty = true")
    history = workspace_fixture.ws.load_history()
    assert history.get_submission(get_unambiguous_name(history, history.submissions[first])).name == first


def test_boxes_are_drawn_at_their_positions_without_reading_test_cloud(workspace_fixture):
    car = {"box": [20, 30, -1, 8, 4, 2, 0], "score": 0.9, "class": "Car"}
    frames = toy.make_synthetic_frames()
    frames[0][0, 2] = np.nan
    workspace_fixture.import_submission(
        "one", {frame: [car] * (frame == "001200") for frame in toy.TEST_IDS}, frames
    )
    access_count = workspace_fixture.count_rows("frame_accesses")
    page = render_and_parse_page(workspace_fixture)
    box_image, frame = decode_images(page)
    assert "Test frame 001200" in get_text(find_section(page, "pictures"))
    box_pixels_m = np.argwhere(box_image[..., 1] > 100) / len(box_image) * 80
    assert [*box_pixels_m.min(axis=0), *box_pixels_m.max(axis=0)] == pytest.approx(
        [40 - 32, 40 + 16, 40 - 28, 40 + 24], abs=0.3
    )
    assert 1500 < (frame[..., 2] > 100).sum() <= 2000
    assert workspace_fixture.count_rows("frame_accesses") == access_count


def test_frame_matching_real_data_is_not_drawn(workspace_fixture):
    workspace_fixture.import_submission("v1")
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "same", toy.make_synthetic_frames()),
        "same",
    )
    page = render_and_parse_page(workspace_fixture)
    assert len(decode_images(page)) == 1
    assert "The gate refuses this frame" in get_text(find_section(page, "pictures"))


def test_user_text_is_escaped_and_page_is_self_contained(recorded_workspace):
    config = recorded_workspace.ws.root / "engine.toml"
    config.write_text(config.read_text().replace('"Toy team"', f"'{MARKUP_TEXT}'"))
    recorded_workspace.import_submission(MARKUP_TEXT, toy.make_predictions(2))
    api.record(
        recorded_workspace.ws, MARKUP_TEXT, rejected=f"{MARKUP_TEXT} in {recorded_workspace.directory}/x.zip"
    )
    api.add_finding(recorded_workspace.ws, MARKUP_TEXT, "v1")
    api.retract_finding(recorded_workspace.ws, 1, "<i>wrong</i>")
    page = render_and_parse_page(recorded_workspace, submission=MARKUP_TEXT)

    assert get_text(page.find(".//h1")) == MARKUP_TEXT
    assert "Its upload is not valid" in get_text(find_section(page, "headline"))
    assert MARKUP_TEXT in get_text(find_section(page, "history").findall(".//title")[1])
    assert get_text(find_section(page, "findings").find(".//del")) == MARKUP_TEXT
    assert "Retracted: <i>wrong</i>" in get_text(find_section(page, "findings"))
    assert not {"script", "link", "iframe"} & {element.tag for element in page.iter()}
    links = [element.get(key) for element in page.iter() for key in ("src", "href") if element.get(key)]
    assert all(link.startswith(("#", "data:")) for link in links)
    source = (recorded_workspace.directory / "report.html").read_text(encoding="utf-8")
    assert not [
        text for text in ("url(", "@import", recorded_workspace.directory.parent.name) if text in source
    ]


def test_simulated_v2x_real_track_shows_its_classes_and_notice(tmp_path):
    track = load_preset_tracks()["v2x-real"]
    kit = toy.write_kit(tmp_path / "kit", clouds=False)
    api.init(tmp_path / "ws", kit, "Team")
    ids = ("10_000043", "2_000007")
    simulated_track = msgspec.structs.replace(
        track, simulated=True, test_ids=ids, frame_count=toy.FRAME_COUNT
    )
    (tmp_path / "ws/track.json").write_bytes(msgspec.json.encode(simulated_track))
    workspace_fixture = WorkspaceFixture(tmp_path)
    workspace_fixture.import_submission("v1", {frame: [] for frame in ids})
    api.record(workspace_fixture.ws, "v1", ["vehicle=0"])
    page = render_and_parse_page(workspace_fixture)
    assert get_table_rows(find_section(page, "grid"))[0][2:] == ["vehicle", "pedestrian", "truck", "Realism"]
    assert "simulated" in get_text(find_section(page, "simulated"))


def test_only_existing_report_is_overwritten(workspace_fixture, cli):
    out, arguments = (
        workspace_fixture.directory / "new/report.html",
        ("-C", workspace_fixture.ws.root, "report", "--out"),
    )
    assert cli(*arguments, out, "--json")["out"] == str(out)
    workspace_fixture.import_submission("v1")
    assert cli(*arguments, out, "--json")["disclosure"]["submission"] == "v1"
    assert "<b>v1</b>" in out.read_text(encoding="utf-8")

    out.write_text("<!DOCTYPE html>\nmine")
    assert "not a report" in cli(*arguments, out, status=1).output
    assert "is a directory" in cli(*arguments, out.parent, status=1).output
    assert out.read_text() == "<!DOCTYPE html>\nmine"


def test_failed_report_preserves_existing_file(workspace_fixture, monkeypatch):
    out = workspace_fixture.directory / "out/report.html"
    run.report(workspace_fixture.ws, out)
    previous_content = out.read_bytes()
    with pytest.raises(api.InputError, match="neither a submission nor a file"):
        run.report(workspace_fixture.ws, out, submission="missing")
    assert [path.read_bytes() for path in out.parent.iterdir()] == [previous_content]

    monkeypatch.setattr(run, "render_page", lambda _: str(out.write_text("written meanwhile")))
    with pytest.raises(api.InputError, match="not a report"):
        run.report(workspace_fixture.ws, out)
