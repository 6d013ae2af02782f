"""The submission engine. `engine.api` is its Python interface."""
