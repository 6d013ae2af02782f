import subprocess
import sys

import pytest
from msgspec.structs import replace

from engine import api
from engine.submission.results import drafts, finding_text, verdicts
from tests.support import toy
from tests.support.workspace import make_scores

MULTIPLEXED_RECIPE = """
base = "v1"
classes.Person.stages = [{ op = "resize", length = 1.12 }]
classes.Van.stages = [{ op = "keep_both", donor = "Car" }]
"""
BASE_SCORES, CHANGED_SCORES = {"person": 0.2, "van": 0.007312}, {"person": 0.15, "van": 0.031712}
PERSON_FINDING = (
    "Person: resize(length=1.12) lowered AP from 0.2000 to 0.1500 (-0.0500) in 'v2', against 'v1'."
)
VAN_FINDING = "Van: keep_both(donor=Car) raised AP from 0.0073 to 0.0317 (+0.0244) in 'v2', against 'v1'."


@pytest.fixture(autouse=True)
def noisy_parts(monkeypatch):
    """The set of parts whose verdicts are patched to be within the noise."""
    parts, evaluate_upload = set(), verdicts._evaluate_upload
    monkeypatch.setattr(
        verdicts,
        "_evaluate_upload",
        lambda *arguments: {
            part: replace(verdict, within_noise=part in parts)
            for part, verdict in evaluate_upload(*arguments).items()
        },
    )
    return parts


@pytest.fixture
def multiplexed_workspace(workspace_fixture):
    workspace_fixture.import_submission("v1")
    assert workspace_fixture.record_scores("v1", make_scores(**BASE_SCORES)).findings == []
    workspace_fixture.build_recipe(MULTIPLEXED_RECIPE, name="v2")
    return workspace_fixture


@pytest.fixture
def drafted_workspace(multiplexed_workspace):
    multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES))
    return multiplexed_workspace


def get_active_findings(workspace_fixture):
    return {
        finding.number: finding.text
        for finding in api.list_findings(workspace_fixture.ws)
        if not finding.retracted
    }


def test_one_finding_is_drafted_per_change(multiplexed_workspace):
    result = multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES, decimals=4))
    assert (result.findings, get_active_findings(multiplexed_workspace)) == (
        [1, 2],
        {1: PERSON_FINDING, 2: VAN_FINDING},
    )
    assert "Drafted findings: 1, 2." in result.notes[0]
    van = api.list_findings(multiplexed_workspace.ws)[1]
    assert (van.evidence, van.drafted) == (
        ["v2", multiplexed_workspace.ws.load_history().get_submission("v2").parts["Van"].id],
        True,
    )
    for options in ({}, {}, {"again": True}):  # more precise scores, then a duplicate, then a second upload
        assert (
            multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES), **options).findings == []
        )
    assert multiplexed_workspace.count_rows("findings") == 2


def test_draft_reports_noise_and_unchanged_score(multiplexed_workspace, noisy_parts):
    noisy_parts.add("Van")
    multiplexed_workspace.record_scores("v2", make_scores(person=0.2, van=0.007342))
    assert get_active_findings(multiplexed_workspace) == {
        1: "Person: resize(length=1.12) left AP at 0.2000 in 'v2', against 'v1'.",
        2: "Van: keep_both(donor=Car) raised AP from 0.007312 to 0.007342 (+0.000030) in 'v2', against 'v1', "
        "which is within the noise.",
    }


def test_only_valid_multiplexed_upload_drafts_findings(multiplexed_workspace):
    assert multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES, car=0.7)).findings == []
    multiplexed_workspace.build_recipe(
        'base = "v1"\nclasses.Van.stages = [{ op = "resize", width = 1.3 }]', name="single"
    )
    assert multiplexed_workspace.record_scores("single", make_scores(person=0.2, van=0.3)).findings == []
    multiplexed_workspace.import_submission(
        "uncontrolled", toy.make_predictions(seed=1), toy.make_synthetic_frames(seed=1)
    )
    assert multiplexed_workspace.record_scores("uncontrolled", make_scores(0.3, 0.3, 0.3)).findings == []
    assert get_active_findings(multiplexed_workspace) == {}


def test_upload_and_drafts_commit_atomically(multiplexed_workspace, monkeypatch):
    monkeypatch.setattr(drafts, "add_drafts", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES))
    assert (multiplexed_workspace.count_rows("uploads"), multiplexed_workspace.count_rows("findings")) == (
        1,
        0,
    )


@pytest.mark.parametrize(
    ("name", "part_scores", "expected_text"),
    [
        ("v2", CHANGED_SCORES | {"van": 0.001}, "from 0.0073 to 0.0010"),
        ("v1", BASE_SCORES | {"van": 0.5}, "from 0.5000 to 0.0317"),
    ],
)
def test_changed_scores_correct_draft(drafted_workspace, name, part_scores, expected_text):
    result = drafted_workspace.record_scores(name, make_scores(**part_scores), supersede="mistyped")
    person, van = api.list_findings(drafted_workspace.ws)
    assert (result.findings, person.revision, van.revision, van.drafted) == ([], 1, 2, True)
    assert f"lowered AP {expected_text}" in van.text
    assert "mistyped" in van.reason
    assert "Corrected drafted findings: 2." in result.notes[0]


def test_more_precise_scores_correct_draft_of_unchanged_score(multiplexed_workspace):
    multiplexed_workspace.record_scores("v2", make_scores(person=0.20002, van=0.031712, decimals=4))
    multiplexed_workspace.record_scores("v2", make_scores(person=0.20002, van=0.031712))
    assert "raised AP from 0.200000 to 0.200020" in get_active_findings(multiplexed_workspace)[1]


@pytest.mark.parametrize(
    ("kind", "name", "is_drafting_upload"),
    [("upload", 2, True), ("submission", "v2", True), ("upload", 1, False), ("submission", "v1", False)],
)
def test_supersede_retracts_drafts_but_keeps_edited_finding_of_valid_upload(
    drafted_workspace, kind, name, is_drafting_upload
):
    api.correct_finding(drafted_workspace.ws, 2, "Vans are detected as cars", "the cause")
    api.add_finding(drafted_workspace.ws, "So leave Person's size", ["finding:1"])
    notes = api.supersede(drafted_workspace.ws, kind, name, "a mistake").notes
    person, van, _ = api.list_findings(drafted_workspace.ws)
    assert (person.retracted, person.drafted, van.retracted, van.drafted) == (
        True,
        True,
        is_drafting_upload,
        False,
    )
    assert f"{kind} {name} was superseded: a mistake" in person.reason
    assert "depend on finding 1: finding 3" in notes[1]


def test_edited_finding_is_retracted_by_different_scores_but_not_more_precise_ones(multiplexed_workspace):
    multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES, decimals=4))
    api.correct_finding(multiplexed_workspace.ws, 2, "Vans are detected as cars", "the cause")
    multiplexed_workspace.record_scores("v2", make_scores(**CHANGED_SCORES))
    assert get_active_findings(multiplexed_workspace)[2] == "Vans are detected as cars"
    assert multiplexed_workspace.record_scores(
        "v2", make_scores(person=0.15, van=0.5), supersede="mistyped"
    ).findings == [3]
    assert list(get_active_findings(multiplexed_workspace)) == [1, 3]


def test_drafts_are_retracted_and_recreated_with_attribution(drafted_workspace):
    drafted_workspace.record_scores(
        "v1", make_scores(**BASE_SCORES, car=0.7), supersede="now the control has moved"
    )
    assert get_active_findings(drafted_workspace) == {}
    assert drafted_workspace.record_scores(
        "v1", make_scores(**BASE_SCORES), supersede="it was right"
    ).findings == [3, 4]
    assert get_active_findings(drafted_workspace) == {3: PERSON_FINDING, 4: VAN_FINDING}


def test_drafts_are_recreated_when_base_is_recorded_again(drafted_workspace):
    api.supersede(drafted_workspace.ws, "upload", 1, "a mistake")
    drafted_workspace.record_scores("v1", make_scores(**BASE_SCORES))
    assert {PERSON_FINDING, VAN_FINDING} <= set(get_active_findings(drafted_workspace).values())


def test_user_retracted_draft_is_not_recreated(drafted_workspace):
    api.retract_finding(drafted_workspace.ws, 1, "I do not believe it")
    assert drafted_workspace.record_scores("v2", make_scores(**CHANGED_SCORES), again=True).findings == []
    assert get_active_findings(drafted_workspace) == {2: VAN_FINDING}


def test_change_description_lists_only_differences():
    def make_provenance(*stages, source="model", component="new", inputs=None):
        return finding_text.PartProvenance(
            component, source, list(stages), inputs or {}, 'a = [{ op = "cap", most = 5 }]'
        )

    resize, rerank = {"op": "resize", "length": 1.1, "width": 1.0}, {"op": "rerank", "beta": 0.7}
    old = make_provenance(resize, rerank, component="old")
    assert (
        finding_text.describe_change(make_provenance(resize | {"width": 1.2}, rerank), old)
        == "resize(width=1.2)"
    )
    assert (
        finding_text.describe_change(make_provenance(rerank, {"op": "cap", "most": 5, "by": 1}), old)
        == "dropping resize, cap(most=5)"
    )
    assert (
        finding_text.describe_change(make_provenance(resize, rerank, source="run8"), old) == "source 'run8'"
    )
    assert (
        finding_text.describe_change(
            make_provenance(rerank, source="v1", inputs={"component:v1/Van": "old"}), old
        )
        == "rerank"
    )
    assert (
        finding_text.describe_change(make_provenance(source="v9", inputs={"zip": "abc"}), old)
        == "the imported change"
    )
    assert finding_text.describe_change(make_provenance(resize, rerank), old) == "a rebuild"


def test_record_of_known_submission_does_not_import_numpy(multiplexed_workspace):
    script = (
        "import sys; from engine.cli import main; main(sys.argv[1:], standalone_mode=False); "
        "sys.exit('numpy' in sys.modules)"
    )
    path = toy.write_json(multiplexed_workspace.make_path(".json"), make_scores(**CHANGED_SCORES))
    subprocess.run(
        [sys.executable, "-c", script, "-C", multiplexed_workspace.ws.root, "record", "v2", path], check=True
    )
    assert list(get_active_findings(multiplexed_workspace)) == [1, 2]
