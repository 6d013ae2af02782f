"""Workspace fixtures stored by released engines. `fixture_writer.py` writes one for a new format."""

import json
import shutil
from pathlib import Path

import duckdb

FIXTURES = Path(__file__).with_name("fixtures")


def extract_fixture(name, directory):
    """Extract a fixture. Return the workspace's root, and the expected contents stored with it."""
    shutil.unpack_archive(FIXTURES / f"{name}.zip", directory)
    return directory / "ws", json.loads((directory / "expected.json").read_text())


def extract_first_schema(directory):
    """Extract the fixture that needs every migration. Return its root, and the rows of its tables."""
    root, expected = extract_fixture("schema-1", directory)
    with duckdb.connect(root / "ledger.duckdb", read_only=True) as connection:
        tables = expected["tables"].keys() - {"schema_migrations"}
        return root, {table: connection.sql(f"FROM {table} ORDER BY ALL").fetchall() for table in tables}
