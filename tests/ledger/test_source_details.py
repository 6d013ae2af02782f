"""The structs of `Source.details` encode the same JSON that released versions stored."""

import json

import msgspec
import pytest

from ledger.source_details import decode_details
from tests.ledger import released


@pytest.mark.parametrize("name", sorted(path.stem for path in released.FIXTURES.glob("*.zip")))
def test_details_of_released_workspaces_round_trip(tmp_path, name):
    _, expected = released.extract_fixture(name, tmp_path)
    for row in expected["tables"]["sources"]:
        assert msgspec.to_builtins(decode_details(row["kind"], json.dumps(row["details"]))) == row["details"]


@pytest.mark.parametrize("fields", [{}, {"rig": None}, {"inputs": {}, "disclosure": [], "simulated": False}])
def test_omitted_keys_stay_distinct_from_empty_values(fields):
    stored = {"columns": None, **fields}
    assert msgspec.to_builtins(decode_details("synthetic", json.dumps(stored))) == stored
