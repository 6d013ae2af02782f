"""The experiment ledger: a DuckDB file beside a content-addressed store."""
