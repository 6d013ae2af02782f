"""The exception hierarchy, and helpers that format error messages.

Every message names the rejected input, the cause and the fix.
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class Refusal(Exception):
    """Base class of the errors that are shown to the user without a traceback."""


class InputError(Refusal):
    """A file or value is invalid."""


class GuardError(Refusal):
    """The operation would violate a rule of the challenge or an invariant of the engine."""


class LedgerError(Refusal):
    """The ledger or its object store is unusable, or rejects a record."""


def require_in_range(option: str, value: int, minimum: int, maximum: int = 2**63 - 1) -> None:
    """Raise `InputError` unless the `value` of the command-line `option` is in [minimum, maximum]."""
    if not minimum <= value <= maximum:
        raise InputError(f"--{option} cannot be {value}. Give a whole number from {minimum} to {maximum:,}.")


def suggest_closest_match(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or else lists the choices."""
    choice_by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := get_close_matches(word.lower(), choice_by_lowercase, n=1):
        return f"Did you mean '{choice_by_lowercase[matches[0]]}'?"
    return (
        f"Choose from: {format_truncated_list(list(choice_by_lowercase.values()), 20)}."
        if choice_by_lowercase
        else "There are none."
    )


def format_truncated_list(items: Sequence[str], max_items: int = 5) -> str:
    """Join the first `max_items` items, and append the number omitted, as in "a, b and 3 more"."""
    shown = ", ".join(items[:max_items])
    return shown if len(items) <= max_items else f"{shown} and {len(items) - max_items:,} more"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format a count with the singular or plural noun, as in "1 frame" or "1,200 frames"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
