import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import api
from engine.experiments.planning.run import pack_uploads
from tests.support import labelled_site, toy
from tests.support.workspace import make_scores


def can_pack(classes, capacity, upload_count):
    """Return whether the hypotheses fit in `upload_count` uploads, by exhaustive search."""
    for assignment in itertools.product(range(upload_count), repeat=len(classes)):
        if (
            len({*zip(assignment, classes, strict=True)}) == len(classes)
            and max(Counter(assignment).values()) <= capacity
        ):
            return True
    return False


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=6), st.integers(1, 3), st.integers(1, 4))
def test_packing_selects_highest_priority_hypotheses_in_minimum_uploads(classes, capacity, quota):
    uploads = pack_uploads(classes, capacity, quota)
    expected = []
    for index in range(len(classes)):
        if can_pack([classes[selected] for selected in (*expected, index)], capacity, quota):
            expected.append(index)
    assert sorted(itertools.chain(*uploads)) == expected
    assert all(
        len({classes[selected] for selected in upload}) == len(upload) <= capacity for upload in uploads
    )
    assert not can_pack([classes[selected] for selected in expected], capacity, len(uploads) - 1)


def test_packing_puts_largest_gain_first_unless_that_adds_an_upload():
    assert pack_uploads(["a", "b", "c", "a"], 2, 5) == [[0, 1], [2, 3]]
    assert pack_uploads(["a", "b", "c", "c"], 2, 5) == [[0, 2], [1, 3]]
    assert pack_uploads(["a"], 2, 0) == pack_uploads([], 2, 5) == []


def queue_resize(site, name, length, **options):
    text = f'base = "v1"\nclasses.{name}.stages = [{{ op = "resize", length = {length} }}]'
    return api.queue_recipe(site.ws, labelled_site.write_recipe(site, text), **options).hypotheses[0].id


def get_planned_ids(result):
    return [[change.hypothesis.id for change in upload.changes] for upload in result.uploads]


def test_plan_keeps_control_and_frames_and_skips_measured_hypotheses(site):
    labelled_site.upload_baseline(site)
    car, person, van = (
        queue_resize(site, name, 1.2, gain=gain)
        for name, gain in (("Car", 0.01), ("Person", 0.1), ("Van", 0.2))
    )
    result = api.plan(site.ws)
    assert get_planned_ids(result) == [[van, person], [car]]
    assert [upload.controls for upload in result.uploads] == [["Car", "frames"], ["Person", "Van", "frames"]]
    base, frames = toy.read_zip(site.ws.root / "submissions/v1.zip")
    for upload in result.uploads:
        boxes, upload_frames = toy.read_zip(upload.zip)
        assert upload_frames == frames
        unchanged_classes = [
            name
            for name in toy.SCORED_CLASSES
            if toy.filter_by_class(boxes, name) == toy.filter_by_class(base, name)
        ]
        assert unchanged_classes == upload.controls[:-1]
    assert [upload.zip for upload in api.plan(site.ws).uploads] == [upload.zip for upload in result.uploads]

    recorded = site.upload_zip(result.uploads[0].zip)
    assert (recorded.parts["Van"].verdict, recorded.parts["Car"].verdict) == ("better", "held")
    assert get_planned_ids(api.plan(site.ws)) == [[car]]
    assert [row.state for row in api.list_queue(site.ws)] == ["waiting", "measured", "measured"]


def test_plan_excludes_uninformative_hypotheses_with_reason(site):
    labelled_site.upload_baseline(site)
    unchanged, first, frozen, dropped = (
        queue_resize(site, *arguments)
        for arguments in (("Car", 1.0), ("Van", 1.2), ("Person", 1.2), ("Car", 1.1))
    )
    equivalent_recipe = (
        'base = "v1"\nclasses.Van.stages = [{ op = "resize", length = 1.2 }, { op = "rescale" }]'
    )
    duplicate = (
        api.queue_recipe(site.ws, labelled_site.write_recipe(site, equivalent_recipe)).hypotheses[0].id
    )
    retracted = queue_resize(site, "Car", 1.3, finding=api.add_finding(site.ws, "Cars are short").number)
    superseded = (
        api.queue_recipe(site.ws, labelled_site.write_recipe(site, '[classes.Car]\nsource = "model"'))
        .hypotheses[0]
        .id
    )
    api.retract_finding(site.ws, 1, "they are not")
    api.supersede(site.ws, "source", "model", "a mistake")
    api.freeze(site.ws, "Person")
    api.drop_hypothesis(site.ws, dropped, "no")
    result = api.plan(site.ws, dry_run=True)
    assert get_planned_ids(result) == [[first]]
    causes = {
        unchanged: "measured in 'v1'",
        frozen: "frozen",
        duplicate: f"hypothesis {first}",
        retracted: "retracted",
    }
    causes[superseded] = "superseded"
    assert result.left_out.keys() == causes.keys()
    assert all(cause in result.left_out[hypothesis_id] for hypothesis_id, cause in causes.items())
    assert site.count_rows("submissions") == 1


def test_plan_respects_daily_quota(site):
    built = labelled_site.upload_baseline(site)
    ids = [queue_resize(site, "Van", 1 + n / 10, gain=n / 100) for n in range(1, 7)]
    assert get_planned_ids(api.plan(site.ws, uploads=2, dry_run=True)) == [[ids[5]], [ids[4]]]
    result = api.plan(site.ws, uploads=9, dry_run=True)
    assert (len(result.uploads), [change.hypothesis.id for change in result.waiting]) == (4, [ids[1], ids[0]])
    for _ in range(4):
        api.record(site.ws, built.submission, rejected="busy", again=True)
    assert api.plan(site.ws).uploads == []


def test_measured_gain_overrides_queued_gain_and_yields_transfer_rate(site):
    labelled_site.upload_baseline(site)
    worse, better = (
        queue_resize(site, "Van", length, gain=gain, split="check") for length, gain in ((0.9, 0.9), (1.3, 0))
    )
    result = api.plan(site.ws)
    assert get_planned_ids(result) == [[better], [worse]]
    server_gain = site.upload_zip(result.uploads[0].zip).parts["Van"].gain
    (change,) = api.transfer(site.ws).changes
    assert (change.kind, change.local_gain) == ("geometry", result.uploads[0].changes[0].expected_gain)
    assert change.server_gain == server_gain


def test_queue_rejects_frame_changes_and_plan_requires_measured_base(site):
    probe = '[frames]\nsource = "twin"\nstages = [{ op = "affine", reference = "real", alpha = 0.5 }]\n'
    result = api.queue_recipe(
        site.ws, labelled_site.write_recipe(site, probe + '[classes.Van]\nsource = "model"')
    )
    assert [hypothesis.part for hypothesis in result.hypotheses] == ["Van"]
    assert "rules forbid" in result.notes[0]
    with pytest.raises(api.GuardError, match="rules forbid probing realism"):
        api.queue_recipe(site.ws, labelled_site.write_recipe(site, probe))
    site.build_recipe(name="never uploaded")
    with pytest.raises(api.GuardError, match="needs a measured submission"):
        api.plan(site.ws)


def test_base_with_out_of_range_scores_provides_controls(site):
    boxes = toy.make_predictions()
    for entry in (prediction for entries in boxes.values() for prediction in entries):
        entry["score"] *= 2
    site.upload_zip(site.import_submission("v1", boxes))
    queue_resize(site, "Van", 1.2)
    recorded = site.upload_zip(api.plan(site.ws).uploads[0].zip)
    assert [recorded.parts[name].verdict for name in ("Person", "Car")] == ["held", "held"]


def test_control_is_class_with_recorded_ap(site):
    site.build_recipe('[other_classes]\nsource = "small"\n[frames]\nsource = "twin"\n', name="v1")
    api.record(
        site.ws, "v1", {key: value for key, value in make_scores().items() if key.endswith(("Person", "Car"))}
    )
    for name in ("Person", "Car"):
        queue_resize(site, name, 1.2)
    assert [upload.controls[0] for upload in api.plan(site.ws, dry_run=True).uploads] == ["Car", "Person"]


def test_cli_queues_plans_and_freezes(site, cli):
    labelled_site.upload_baseline(site)
    recipe = labelled_site.write_recipe(
        site, 'base = "v1"\nclasses.Van.stages = [{ op = "resize", length = 1.3 }]'
    )
    workspace_args = ("-C", site.ws.root)
    assert (
        "resize length=1.3"
        in cli(*workspace_args, "queue", "add", recipe, "--split", "check", "--note", "[b]").stdout
    )
    assert "[b]" in cli(*workspace_args, "queue", "list").stdout
    assert "Controls, from 'v1': Person, Car, frames" in cli(*workspace_args, "plan").stdout
    site.upload_zip(cli(*workspace_args, "plan", "--json")["uploads"][0]["zip"])
    assert "geometry" in cli(*workspace_args, "transfer").stdout
    assert cli(*workspace_args, "freeze", "van", "--json") == {"frozen": {"Van": "frozen by the user"}}
    assert "no class" in cli(*workspace_args, "unfreeze", "Van").stdout
    assert "not in the queue" in cli(*workspace_args, "queue", "drop", 9, "--reason", "x", status=1).stderr


def test_hypothesis_excluded_when_source_is_rebound_or_superseded(site):
    labelled_site.upload_baseline(site)
    labelled_site.import_model(site, "good")
    site.ws.bind("second", "good")
    text = '[classes.Van]\nsource = "small"\nstages = [{ op = "blend", models = ["second"] }]\n'
    text += '[classes.Car]\nsource = "model"'
    api.queue_recipe(site.ws, recipe := labelled_site.write_recipe(site, text))
    site.ws.bind("second", "model")
    api.supersede(site.ws, "source", "model", "wrong epoch")
    labelled_site.import_model(site, "model", labelled_site.shrink_non_car_box, splits=("fit", None))
    result = api.plan(site.ws, dry_run=True)
    assert (result.uploads, ["Queue it again" in reason for reason in result.left_out.values()]) == (
        [],
        [True, True],
    )
    api.queue_recipe(site.ws, recipe)
    assert get_planned_ids(api.plan(site.ws, dry_run=True)) == [[3, 4]]


def test_uploaded_boxes_without_ap_are_not_replanned(site):
    labelled_site.upload_baseline(site)
    hypothesis_id = queue_resize(site, "Van", 1.3)
    (upload,) = api.plan(site.ws).uploads
    api.record(site.ws, upload.name, rejected="the server was busy")
    assert "the server was busy" in api.plan(site.ws).notes[-1]
    api.record(
        site.ws, upload.name, {"combined": toy.score_submission(upload.zip)["score_combined"]}, again=True
    )
    result = api.plan(site.ws)
    assert result.uploads == []
    assert f"uploaded in '{upload.name}'" in result.left_out[hypothesis_id]


def test_hypothesis_excluded_when_indirect_finding_is_retracted(site):
    labelled_site.upload_baseline(site)
    api.add_finding(site.ws, "one")
    hypothesis_id = queue_resize(
        site, "Van", 1.3, finding=api.add_finding(site.ws, "two", ["finding:1"]).number
    )
    api.retract_finding(site.ws, 1, "no")
    assert api.plan(site.ws).left_out == {hypothesis_id: "it depends on finding 1, which is retracted"}


def test_queue_rejects_source_whose_name_is_rebound(site):
    site.ws.bind("mine", "small")
    site.ws.bind("small", "model", "Van")
    with pytest.raises(api.InputError, match="now binds to 'model'"):
        api.queue_recipe(site.ws, labelled_site.write_recipe(site, '[classes.Van]\nsource = "mine"'))
