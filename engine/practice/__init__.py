"""A simulated challenge for practice, with its own scoring server."""
