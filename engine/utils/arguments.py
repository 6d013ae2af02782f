"""Normalisation of Python API arguments."""

from collections.abc import Iterable


def to_name_list(names: str | Iterable[str]) -> list[str]:
    """Normalise a string or an iterable of strings to a list."""
    return [names] if isinstance(names, str) else list(names)
