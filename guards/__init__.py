"""Enforcement of the challenge's rules. A violation raises an error, never only a warning."""
