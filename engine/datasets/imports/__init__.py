"""`engine import`: records input files in the ledger under a name."""
