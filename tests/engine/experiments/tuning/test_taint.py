"""Rejecting a split invalidates exactly the results that were tuned on it."""

import pytest

from engine import api
from tests.support import labelled_site, toy

VARY = {"resize.length+width": [1.3]}


@pytest.fixture
def tuned_site(site):
    labelled_site.upload_baseline(site)
    api.tune(site.ws, "v1", "fit", "check", classes="Van", vary=VARY)
    return site


def get_real_source_uses(site, name):
    return {entry.source: [*entry.uses] for entry in api.disclosure(site.ws, name).rests_on.real}


def test_rejected_confirming_split_invalidates_tuned_part_and_local_scores(tuned_site):
    api.tune(tuned_site.ws, "v1", "fit", "check", classes="Person", vary=VARY)
    api.drop_hypothesis(tuned_site.ws, 2, "later")
    tuned_site.upload_zip(api.plan(tuned_site.ws).uploads[0].zip)
    assert get_real_source_uses(tuned_site, "plan-1") == {
        "fit": ["stage parameters were fitted on it"],
        "check": ["tuned stages were confirmed on it"],
    }
    assert api.audit_split(tuned_site.ws, "check").overlaps == []
    manual_recipe = labelled_site.write_recipe(
        tuned_site, 'base = "v1"\nclasses.Car.stages = [{ op = "resize", length = 1.1 }]'
    )
    api.queue_recipe(tuned_site.ws, manual_recipe, split="check")

    labelled_site.set_margin(tuned_site, 450)
    assert "within the margin" in api.plan(tuned_site.ws).left_out[3]
    assert api.transfer(tuned_site.ws).changes == []
    assert api.build(tuned_site.ws, "final").parts["Van"].source == "v1"
    assert api.disclosure(tuned_site.ws).submission == "final-1"
    checks = api.disclosure(tuned_site.ws, "plan-1").guards.checks
    assert [check.subject for check in checks if check.passed is False] == ["'check'"]

    labelled_site.set_margin(tuned_site, 20)
    assert api.build(tuned_site.ws, "final").parts["Van"].source == "plan-1"
    assert len(api.transfer(tuned_site.ws).changes) == 1


def test_reimport_without_forbidden_frames_keeps_tuned_recipe_rejected(site):
    labelled_site.upload_baseline(site)
    frames = {f"{number:06d}": labelled_site.make_labels(number) for number in (*range(500, 900, 20), 950)}
    labelled_site.import_split(site, "near", frames)
    path = site.make_path(".json")
    api.import_detections(
        site.ws,
        toy.write_json(path, labelled_site.make_predictions(frames, labelled_site.shrink_non_car_box)),
        "small",
        split="near",
    )
    recipe = api.tune(site.ws, "v1", "near", "check", classes="Van", vary=VARY).recipe
    api.build(site.ws, recipe, name="v2")
    labelled_site.set_margin(site, 60)
    api.supersede(site.ws, "source", "near", "too near")
    api.import_real(site.ws, site.directory / "near", "near", skip_forbidden=True)
    for operation in (
        lambda: api.build(site.ws, recipe),
        lambda: api.tune(site.ws, "v2", "fit", "check", classes="Van"),
    ):
        with pytest.raises(api.GuardError, match=r"was tuned on .*000950"):
            operation()
    assert "000950" in api.plan(site.ws).left_out[1]


def test_no_op_fitted_stage_does_not_taint_existing_component(site):
    labelled_site.upload_baseline(site)
    no_op_recipe = 'base = "v1"\n[classes.Van]\nsource = "%s"\nfitted_on = ["fit"]\nstages = [{ op = "nms" }]'
    for source in ("small", "v1"):
        assert site.build_recipe(no_op_recipe % source).changed == []
    assert get_real_source_uses(site, "v1") == {}
    labelled_site.set_margin(site, 600)
    assert api.build(site.ws, "final", exact=True).parts["Van"].source == "v1"


def test_fitted_on_declared_later_applies_to_existing_component(site):
    labelled_site.upload_baseline(site)
    text = 'base = "v1"\n[classes.Van]\nstages = [{ op = "resize", length = 1.3 }]\n'
    api.queue_recipe(site.ws, labelled_site.write_recipe(site, text))
    site.build_recipe(text, name="v2")
    api.queue_recipe(site.ws, labelled_site.write_recipe(site, text + 'fitted_on = ["fit"]'))
    assert (
        [*get_real_source_uses(site, api.plan(site.ws).uploads[0].name)]
        == [*get_real_source_uses(site, "v2")]
        == ["fit"]
    )


def test_superseded_local_score_is_excluded_from_transfer(tuned_site):
    tuned_site.upload_zip(api.plan(tuned_site.ws).uploads[0].zip)
    (before,) = api.transfer(tuned_site.ws).changes
    incorrect = api.measure(tuned_site.ws, "plan-1", "check", {"Van": 0.01})
    assert api.transfer(tuned_site.ws).flagged == ["Van"]
    api.supersede(tuned_site.ws, "analysis", incorrect.analysis, "a typing mistake")
    assert api.transfer(tuned_site.ws).changes == [before]
    assert [analysis.counts for analysis in api.list_analyses(tuned_site.ws)] == [True, True, False]


def test_tuned_component_rejected_with_split_when_first_built_manually(site):
    labelled_site.upload_baseline(site)
    threshold_stage = '{ op = "threshold", min_score = 0.36 }'
    site.upload_zip(
        site.build_recipe(
            f'base = "v1"\n[classes.Van]\nsource = "small"\nstages = [{threshold_stage}]', name="v2"
        ).zip
    )
    recipe = api.tune(site.ws, "v2", "fit", "check", classes="Van", vary=VARY).recipe
    manual_build = site.build_recipe(
        'base = "v2"\nclasses.Van.stages = [{ op = "resize", length = 1.3, width = 1.3 }]'
    )
    built = api.build(site.ws, recipe, name="v3")
    assert built.parts["Van"].component == manual_build.parts["Van"].component
    site.record_scores("v3", toy.score_submission(built.zip))
    assert [*get_real_source_uses(site, "v3")] == ["fit", "check"]
    labelled_site.set_margin(site, 600)
    assert api.build(site.ws, "final").parts["Van"].source != "v3"


def test_rejected_best_part_is_skipped_by_build_disclosure_and_plan(tuned_site):
    api.build(tuned_site.ws, "final")
    tuned_site.upload_zip(api.plan(tuned_site.ws).uploads[0].zip)
    assert api.build(tuned_site.ws, "final").name == api.disclosure(tuned_site.ws).submission == "final-2"
    labelled_site.set_margin(tuned_site, 450)
    assert api.build(tuned_site.ws, "final").name == api.disclosure(tuned_site.ws).submission == "final-1"
    assert api.diagnose(tuned_site.ws, "final", "fit").classes["Van"].ap < 1
    manual_recipe = 'base = "v1"\nclasses.Van.stages = [{ op = "resize", length = 1.2 }]'
    api.queue_recipe(tuned_site.ws, labelled_site.write_recipe(tuned_site, manual_recipe), split="fit")
    assert api.plan(tuned_site.ws, dry_run=True).uploads[0].changes[0].expected_gain > 0


def test_superseded_tuning_excludes_its_hypotheses(tuned_site):
    api.supersede(tuned_site.ws, "analysis", 1, "the wrong split")
    assert api.plan(tuned_site.ws).left_out == {1: "it comes from analysis 1, which is superseded"}
