"""Single-step operations: init, inspect, score, detect, exports and ledger commands."""
