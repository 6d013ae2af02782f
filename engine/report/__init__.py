"""The HTML report and the data-use disclosure, both generated from the ledger."""
