"""Tests that results depend on the uploads' dates, and not on the order of recording."""

import itertools
from datetime import timedelta

import duckdb
import pytest

from engine import api
from engine.report.uploads import build_upload_rows
from ledger.transaction import get_utc_now
from tests.ledger import released
from tests.support import toy
from tests.support.workspace import make_scores

# By name: the date, the seeds of the Person and Van boxes, and their APs. Car and the frames are controls.
UPLOADS = {
    "v1": ("2026-07-01", (0, 0), (0.2, 0.1)),
    "v2": ("2026-07-02", (1, 1), (0.3, 0.2)),
    "v3": ("2026-07-03", (2, 1), (0.35, 0.2)),
    "v10": ("2026-07-10", (3, 3), (0.5, 0.4)),
}


@pytest.fixture(scope="module")
def unrecorded_workspace(template_workspace, tmp_path_factory):
    workspace_fixture = template_workspace.copy_to(tmp_path_factory.mktemp("dated"))
    for name, (_, (person_seed, van_seed), _) in UPLOADS.items():
        seeds = {"Person": person_seed, "Van": van_seed, "Car": 0}
        by_class = [
            toy.filter_by_class(toy.make_predictions(seed), class_name) for class_name, seed in seeds.items()
        ]
        boxes = {frame: [box for part in by_class for box in part[frame]] for frame in toy.TEST_IDS}
        workspace_fixture.import_submission(name, boxes)
    return workspace_fixture


@pytest.fixture
def workspace_fixture(unrecorded_workspace, tmp_path):
    return unrecorded_workspace.copy_to(tmp_path)


def record_upload(workspace_fixture, name, car=0.6, **options):
    day, _, (person, van) = UPLOADS[name]
    return workspace_fixture.record_scores(
        name, make_scores(person, car, van), **{"uploaded_on": day} | options
    )


def get_current_finding_texts(workspace_fixture):
    texts = (finding.text for finding in api.list_findings(workspace_fixture.ws) if not finding.retracted)
    return sorted(text.removesuffix(".").removesuffix(", which is within the noise") for text in texts)


def assert_results_follow_dates(workspace_fixture):
    expected = [
        ("v1", "first", None),
        ("v2", "better", "v1"),
        ("v3", "better", "v2"),
        ("v10", "better", "v3"),
    ]
    rows = api.query(workspace_fixture.ws, "history", "Person")
    assert [(row["submission"], row["verdict"], row["against"]) for row in rows] == expected
    assert [
        (row.upload.submission.name, row.parts["Person"].verdict, row.parts["Person"].against)
        for row in build_upload_rows(workspace_fixture.ws.load_history())
    ] == expected
    assert [row.submission for row in api.history(workspace_fixture.ws)] == list(UPLOADS)
    assert api.query(workspace_fixture.ws, "failed") == []
    assert api.query(workspace_fixture.ws, "best", "Car")[0]["submission"] == "v1"
    change = "the imported change raised AP from"
    assert get_current_finding_texts(workspace_fixture) == [
        f"Person: {change} 0.2000 to 0.3000 (+0.1000) in 'v2', against 'v1'",
        f"Person: {change} 0.3500 to 0.5000 (+0.1500) in 'v10', against 'v3'",
        f"Van: {change} 0.1000 to 0.2000 (+0.1000) in 'v2', against 'v1'",
        f"Van: {change} 0.2000 to 0.4000 (+0.2000) in 'v10', against 'v2'",
    ]


@pytest.mark.parametrize("names", list(itertools.permutations(UPLOADS))[::3], ids="-".join)
def test_results_are_independent_of_recording_order(workspace_fixture, names):
    for name in names:
        record_upload(workspace_fixture, name)
    assert_results_follow_dates(workspace_fixture)


def test_backdated_upload_is_compared_with_earlier_uploads_only(workspace_fixture):
    verdict = [record_upload(workspace_fixture, name) for name in ("v1", "v10", "v2")][-1].parts["Person"]
    assert (verdict.verdict, verdict.against, verdict.kept) == ("better", "v1", False)


@pytest.mark.parametrize("wrong_date", ["2026-06-01", "2026-08-01"])
def test_corrected_date_reorders_uploads(workspace_fixture, wrong_date):
    for name in UPLOADS:
        record_upload(workspace_fixture, name, **({"uploaded_on": wrong_date} if name == "v2" else {}))
    with pytest.raises(api.Refusal, match="To correct its date, add --supersede"):
        record_upload(workspace_fixture, "v2")
    record_upload(workspace_fixture, "v2", supersede="wrong date")
    assert_results_follow_dates(workspace_fixture)


def test_transfer_rates_follow_dates(workspace_fixture):
    for name in ("v1", "v10", "v2"):
        record_upload(workspace_fixture, name)
        api.measure(workspace_fixture.ws, name, "harness", {"Person": UPLOADS[name][2][0]})
    changes = api.transfer(workspace_fixture.ws).changes
    assert [(change.submission, change.against) for change in changes] == [("v2", "v1"), ("v10", "v2")]


def test_control_mismatch_invalidates_later_dated_upload(workspace_fixture):
    record_upload(workspace_fixture, "v10", car=0.7)
    result = record_upload(workspace_fixture, "v1")
    assert result.attribution_valid
    assert "later uploads no longer count, because their controls now differ: 1 ('v10')" in result.notes[0]
    assert api.status(workspace_fixture.ws).invalid_attributions == ["v10"]
    assert api.query(workspace_fixture.ws, "best", "Car")[0]["score"] == 0.6


def test_correction_keeps_its_order_within_a_date(workspace_fixture):
    for name, day in (("v10", "2026-07-10"), ("v2", "2026-07-01"), ("v1", "2026-07-01")):
        record_upload(workspace_fixture, name, uploaded_on=day)
    for name in ("v1", "v2"):
        record_upload(workspace_fixture, name, uploaded_on=None, supersede="mistyped")
    assert [row.submission for row in api.history(workspace_fixture.ws) if row.upload] == ["v2", "v1", "v10"]


def test_supersede_replaces_the_upload_of_the_given_date(workspace_fixture):
    record_upload(workspace_fixture, "v1")
    record_upload(workspace_fixture, "v1", uploaded_on="2026-07-05", again=True)
    record_upload(workspace_fixture, "v1", supersede="mistyped")
    assert [(row.upload, row.uploaded_on.day) for row in api.history(workspace_fixture.ws) if row.upload] == [
        (3, 1),
        (2, 5),
    ]


def test_undated_upload_follows_one_dated_tomorrow(workspace_fixture):
    record_upload(workspace_fixture, "v1", uploaded_on=get_utc_now().date() + timedelta(days=1))
    assert record_upload(workspace_fixture, "v2", uploaded_on=None).parts["Person"].against == "v1"


@pytest.mark.parametrize("through_backup", [False, True])
def test_migration_reevaluates_backdated_uploads(tmp_path, through_backup):
    root, _ = released.extract_fixture("schema-4", tmp_path)
    # As schema 4 stored it: 'v2' was recorded after 'v1', is dated before it, and disagrees on Van.
    with duckdb.connect(root / "ledger.duckdb") as connection:
        connection.execute(
            "UPDATE uploads SET uploaded_on = '2026-06-01' WHERE id = 3;"
            "UPDATE measurements SET value = 0.9 WHERE upload_id = 3 AND part = 'Van';"
            "UPDATE attributions SET valid = false, reason = 'Van moved' WHERE upload_id = 3"
        )
    workspace = api.Workspace(root)
    if through_backup:
        api.backup(workspace, tmp_path / "backup")
        workspace = api.Workspace(tmp_path / "backup")
    assert api.sql(workspace, "SELECT id FROM current_uploads WHERE valid") == [{"id": 3}]
    assert api.status(workspace).invalid_attributions == ["v1"]
