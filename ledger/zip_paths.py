"""The history of zips at each path. A file's current bytes do not prove which zip was uploaded from it."""

from collections.abc import Sequence

from ledger.transaction import Transaction

_REPLACED_ZIPS_QUERY = """
WITH recorded AS (SELECT id, path FROM zip_paths WHERE zip_sha256 = $2)
SELECT zip_sha256 FROM zip_paths WHERE path = $1
UNION
SELECT earlier.zip_sha256 FROM zip_paths AS earlier
JOIN recorded ON recorded.path = earlier.path AND recorded.id > earlier.id
WHERE $1 NOT IN (SELECT path FROM recorded)
"""


def add_zip_path(ledger: Transaction, path: str, zip_sha256s: Sequence[str]) -> None:
    """Record that `path` has held these zips, in this order."""
    numbered = enumerate(zip_sha256s, ledger.get_next_id("zip_paths"))
    rows = [{"id": row_id, "path": path, "zip_sha256": sha256} for row_id, sha256 in numbered]
    ledger.append_rows("zip_paths", rows)


def get_replaced_zips(ledger: Transaction, path: str, zip_sha256: str) -> set[str]:
    """Return the SHA-256 of each other zip that the file at `path`, now `zip_sha256`, may have held.

    If the zip was never recorded at `path`, the file was copied or moved there. The result then includes
    the zips that preceded it at each path where it was recorded.
    """
    return {sha256 for (sha256,) in ledger.fetch_rows(_REPLACED_ZIPS_QUERY, path, zip_sha256)} - {zip_sha256}


def get_zips_with_paths(ledger: Transaction) -> set[str]:
    return {sha256 for (sha256,) in ledger.fetch_rows("SELECT DISTINCT zip_sha256 FROM zip_paths")}
