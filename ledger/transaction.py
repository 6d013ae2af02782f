"""One transaction's reads and inserts."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from duckdb import DuckDBPyConnection as Connection


def get_utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


class Transaction:
    """Queries and inserts. The ledger is append-only, except for `repair_components`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fetch_rows(self, query: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self._connection.execute(query, parameters).fetchall()

    def read_every_row(self) -> None:
        """Raise if the file is damaged: DuckDB verifies the checksum of each block that it reads."""
        for table in self.list_tables():
            self.fetch_rows(f"SELECT max(hash(COLUMNS(*))) FROM {table}")

    def list_tables(self) -> list[str]:
        query = "SELECT table_name FROM duckdb_tables() WHERE database_name = current_database() ORDER BY 1"
        return [name for (name,) in self.fetch_rows(query)]

    def get_next_id(self, table: str, column: str = "id") -> int:
        return int(self.fetch_rows(f"SELECT coalesce(max({column}), 0) + 1 FROM {table}")[0][0])

    def insert_rows(self, table: str, rows: Sequence[Mapping[str, Any]], *, if_new: bool = False) -> None:
        if not rows:
            return
        # One JSON parameter is much faster to bind than a parameter for each value.
        json_schema = as_json([dict.fromkeys(rows[0], "VARCHAR")])
        self._connection.execute(
            f"INSERT {'OR IGNORE' if if_new else ''} INTO {table} BY NAME "
            f"SELECT unnest(from_json(?, '{json_schema}'), recursive := true)",
            [as_json(rows)],
        )

    def append_rows(self, table: str, rows: Sequence[Mapping[str, Any]], *, if_new: bool = False) -> None:
        """Insert rows, with the current time as `created_at`."""
        timestamp = get_utc_now()
        self.insert_rows(table, [{**row, "created_at": timestamp} for row in rows], if_new=if_new)
