"""General-purpose helpers that are independent of the challenge."""
