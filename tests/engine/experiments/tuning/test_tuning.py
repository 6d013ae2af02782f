import itertools

import numpy as np
import pytest

from engine import api
from tests.oracles import stages
from tests.support import labelled_site, toy


def test_grid_search_ap_matches_oracle_for_every_setting(site):
    truth = labelled_site.make_ground_truth("fit")
    predictions = labelled_site.make_predictions(truth, labelled_site.shrink_non_car_box, seed=1)
    vary = {"rerank.beta": "0,1.5", "resize.length+width": "0.9:1.1:0.1"}
    result = api.tune(site.ws, "small", "fit", "check", classes=["Person"], vary=vary).classes["Person"]
    ap_by_setting = {tuple(setting.values.values()): setting.ap for setting in result.best_settings}
    assert result.settings == len(ap_by_setting) == 6
    for factor, beta in itertools.product((0.9, 1.0, 1.1), (0, 1.5)):
        staged = {}
        for frame, entries in predictions.items():
            scale = (1, 1, 1, factor, factor, 1, 1)
            pairs = [
                (np.multiply(entry["box"], scale), entry["score"])
                for entry in entries
                if entry["class"] == "Person"
            ]
            pairs = stages.rerank_boxes(pairs, labelled_site.make_cloud(int(frame), truth[frame]), beta)
            staged[frame] = [{"box": box, "score": score, "class": "Person"} for box, score in pairs]
        assert ap_by_setting[factor, beta] == pytest.approx(labelled_site.compute_ap(staged, truth, "Person"))
    assert result.stages[0] == {"op": "resize", "length": 1.1, "width": 1.1}


def test_default_search_corrects_bias_and_improves_server_ap(site):
    baseline_scores = labelled_site.upload_baseline(site).scores
    result = api.tune(site.ws, "v1", "fit", "check")
    assert {name: tuning.outcome for name, tuning in result.classes.items()} == {
        "Person": "confirmed",
        "Car": "nothing better",
        "Van": "confirmed",
    }
    van = result.classes["Van"]
    check_predictions = labelled_site.make_predictions(
        labelled_site.make_ground_truth("check"), labelled_site.shrink_non_car_box, seed=2
    )
    assert van.ap_before == pytest.approx(
        labelled_site.compute_ap(check_predictions, labelled_site.make_ground_truth("check"), "Van")
    )
    assert 0 < van.gain.low < van.gain.value < van.gain.high
    built = api.build(site.ws, result.recipe)
    assert built.changed == ["Person", "Van"]
    assert toy.score_submission(built.zip)["AP_3d_0.5_R40_Van"] == 1 > baseline_scores["AP_3d_0.5_R40_Van"]
    assert [
        (hypothesis.part, hypothesis.analysis_id, hypothesis.fitted_on[0][:4]) for hypothesis in result.queued
    ] == [
        ("Person", result.analysis, "fit@"),
        ("Van", result.analysis, "fit@"),
    ]
    assert api.tune(site.ws, "v1", "fit", "check").queued == result.queued


def test_search_adds_background_stage_for_false_positives_on_poles(site):
    for split in ("fit", "check"):
        predictions = labelled_site.make_predictions(labelled_site.make_ground_truth(split))
        for entries in predictions.values():
            entries += [
                {"box": [*pole, 0.8, 0.7, 1.8, 0], "score": 0.95, "class": "Person"}
                for pole in labelled_site.POLE_CENTRES
            ]
        api.import_detections(
            site.ws, toy.write_json(site.make_path(".json"), predictions), "pole-detector", split=split
        )
    person = api.tune(site.ws, "pole-detector", "fit", "check", classes="Person").classes["Person"]
    assert "background" in [stage["op"] for stage in person.stages]
    assert person.ap_before < 0.5
    assert person.ap_before + person.gain.value == pytest.approx(1)


def test_unconfirmed_gain_is_neither_written_nor_queued(site):
    labelled_site.import_model(site, "inconsistent", labelled_site.shrink_non_car_box, splits=("fit",))
    labelled_site.import_model(site, "inconsistent", splits=("check",))
    result = api.tune(
        site.ws, "inconsistent", "fit", "check", classes=["Van"], vary={"resize.length+width": [1.5]}
    )
    van = result.classes["Van"]
    assert van.search_gain.value > 0 > van.gain.value
    assert (van.outcome, result.recipe, result.queued) == ("rejected", None, [])


def test_confirming_split_rejected_when_identical_or_adjacent(site):
    with pytest.raises(api.GuardError, match="shares frames with 'fit'"):
        api.tune(site.ws, "small", "fit", "fit")
    labelled_site.import_split(
        site, "between", {f"{n:06d}": labelled_site.make_labels(n) for n in range(5, 200, 20)}
    )
    with pytest.raises(api.GuardError, match="10 frames within a second"):
        api.tune(site.ws, "small", "fit", "between")


def test_confirming_frames_adjacent_to_search_split_are_excluded(site):
    frames = {f"{number:06d}": labelled_site.make_labels(number) for number in range(465, 700, 20)}
    labelled_site.import_split(site, "after", frames)
    predictions = labelled_site.make_predictions(frames) | {"000465": []}
    api.import_detections(
        site.ws, toy.write_json(site.make_path(".json"), predictions), "small", split="after"
    )
    result = api.tune(site.ws, "small", "fit", "after", classes=["Car"], vary={"nms.iou": [0.5]})
    assert (result.classes["Car"].ap_before, result.blocks) == (1, len(frames) - 1)
    assert any("Left out: 1 frame " in note for note in result.notes)


def test_frozen_class_is_not_tuned(site):
    api.freeze(site.ws, "van", "it flips")
    result = api.tune(site.ws, "small", "fit", "check", vary={"resize.length": [1.3]})
    assert [*result.classes] == ["Person", "Car"]
    assert any("Van was not tuned: it is frozen (it flips)" in note for note in result.notes)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"resise.length": "1"}, "Did you mean 'resize'"),
        ({"resize.lenght": "1"}, "Did you mean 'length'"),
        ({"resize.length": "1,-1"}, "stage.length: -1.0 is invalid"),
        ({"resize.length": "2:1:0.1"}, "not a range"),
        ({"resize.length": "1:2:0"}, "not a range"),
        ({"resize.length": "1:nan:1"}, "not a range"),
        ({"resize.length": "1:2:1e-30"}, "not a range"),
        ({"resize.length": []}, "has no value"),
        ({"resize.length": "1", "resize.width+length": "1"}, "resize.length twice"),
        ({"resize.length": "1:2:0.001", "resize.width": "1:2:0.001"}, "1,002,001 settings"),
        ({"rerank.pivot": "10,20"}, "beta: missing. Add it; 'rerank' has no default"),
    ],
)
def test_invalid_vary_is_rejected(site, vary, message):
    with pytest.raises(api.InputError, match=message):
        api.tune(site.ws, "small", "fit", "check", vary=vary)


def test_confirming_split_with_same_ids_accepted_only_from_another_recording(site, monkeypatch):
    frames, make_original_cloud = labelled_site.make_ground_truth("fit"), labelled_site.make_cloud
    for name, make_cloud in {
        "copy": lambda *scene: make_original_cloud(*scene)[::2],
        "other": lambda number, labels: make_original_cloud(number + 1, labels),
    }.items():
        monkeypatch.setattr(labelled_site, "make_cloud", make_cloud)
        labelled_site.import_split(site, name, frames)
        api.import_detections(
            site.ws,
            toy.write_json(site.make_path(".json"), labelled_site.make_predictions(frames)),
            "small",
            split=name,
        )
    assert api.tune(site.ws, "small", "fit", "other", classes="Car", vary={"nms.iou": 0.5}).blocks == 24
    with pytest.raises(api.GuardError, match="shares frames"):
        api.tune(site.ws, "small", "fit", "copy")


def test_grid_search_parses_lists_keeps_fused_views_and_skips_invalid_settings(site):
    for split in (None, "fit", "check"):
        path = toy.write_json(
            site.make_path(".json"),
            labelled_site.make_predictions(
                labelled_site.make_ground_truth(split), labelled_site.shrink_non_car_box
            ),
        )
        api.import_detections(site.ws, path, "tta", views={"z0.01": path}, split=split)
    labelled_site.import_model(site, "good")
    stages = '[{ op = "threshold", min_score = 0.1 }, { op = "fuse", views = ["id", "z0.01"], iou = 0.3 }]'
    recipe = labelled_site.write_recipe(site, f'[classes.Van]\nsource = "tta"\nstages = {stages}')
    result = api.tune(
        site.ws, recipe, "fit", "check", classes="Van", vary={"blend.iou": ".5", "resize.length": "1.3"}
    )
    assert result.classes["Van"].stages[1] == {"op": "blend", "views": ("id", "z0.01"), "iou": 0.5}
    assert len(result.queued) == 1

    vary = {"blend.models": "good", "blend.weights": "1+9,9+.5,1", "blend.iou": "0.3"}
    result = api.tune(site.ws, "small", "fit", "check", classes="Van", vary=vary)
    assert [setting.values["blend.weights"] for setting in result.classes["Van"].best_settings] == [
        (1, 9),
        [9, 0.5],
    ]
    assert any("1 weights for 2 sources" in note for note in result.notes)


def test_class_is_not_tuned_or_calibrated_when_source_is_rebound(site):
    labelled_site.upload_baseline(site)
    site.ws.bind("small", "model", "Van")
    with pytest.raises(api.InputError, match="now binds to 'model'"):
        api.tune(site.ws, "v1", "fit", "check", classes="Van")
    api.calibrate(site.ws, "v1", "fit", out=site.directory / "out.toml")
    assert "Van" not in (site.directory / "out.toml").read_text()
