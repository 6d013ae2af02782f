"""Tests that the remaining quota matches the server's: 5 uploads a day and 100 in total."""

from datetime import timedelta

import pytest

from engine import api
from ledger.transaction import get_utc_now
from tests.support.workspace import make_scores


def get_uploads_left(workspace_fixture):
    status = api.status(workspace_fixture.ws)
    return status.uploads_left_today, status.uploads_left_in_all


@pytest.fixture
def workspace_fixture(workspace_fixture):
    workspace_fixture.import_submission("v1")
    return workspace_fixture


def test_superseded_submission_uses_quota_until_its_upload_is_superseded(workspace_fixture):
    api.record(workspace_fixture.ws, "v1", rejected="no declaration")
    upload_id = workspace_fixture.record_scores("v1", make_scores()).upload
    api.supersede(workspace_fixture.ws, "submission", "v1", "wrong model")
    assert get_uploads_left(workspace_fixture) == (3, 98)
    api.supersede(workspace_fixture.ws, "upload", upload_id, "never uploaded")
    assert get_uploads_left(workspace_fixture) == (4, 99)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, (5, 99)), ({"again": True}, (4, 98)), ({"uploaded_on": "2026-07-02"}, (5, 98))],
)
def test_upload_recorded_under_a_new_submission_counts_once(workspace_fixture, options, expected):
    workspace_fixture.record_scores("v1", make_scores(), uploaded_on="2026-07-01")
    path = api.export(workspace_fixture.ws, "v1").zip
    api.supersede(workspace_fixture.ws, "submission", "v1", "wrong name")
    api.import_submission(workspace_fixture.ws, path, "renamed")
    workspace_fixture.record_scores("renamed", make_scores(), **options)
    assert get_uploads_left(workspace_fixture) == expected


def test_correction_uses_no_quota(workspace_fixture):
    workspace_fixture.record_scores("v1", make_scores(car=0.9))
    workspace_fixture.record_scores("v1", make_scores(), supersede="mistyped")
    assert get_uploads_left(workspace_fixture) == (4, 99)


def test_upload_dated_tomorrow_counts_today_only(workspace_fixture):
    tomorrow = get_utc_now().date() + timedelta(days=1)
    workspace_fixture.record_scores("v1", make_scores(), uploaded_on=tomorrow)
    assert get_uploads_left(workspace_fixture) == (4, 99)
    assert workspace_fixture.ws.load_history().count_uploads_left(tomorrow) == (5, 99)
