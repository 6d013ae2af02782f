"""A workspace: its config, ledger, store and gate."""
