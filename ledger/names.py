"""Names of sources and submissions. They share one namespace, so that a recipe can refer to either."""

import re
from itertools import count

from guards.digests import compute_digest
from guards.errors import InputError, LedgerError
from ledger.transaction import Transaction

_MAX_NAME_LENGTH = 120


def check_name(name: str) -> None:
    if not name or name != name.strip() or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(
            f"{name[:_MAX_NAME_LENGTH]!r} cannot be a name. "
            f"Use 1 to {_MAX_NAME_LENGTH} printable characters, with no space at either end."
        )


def to_directory_name(name: str) -> str:
    sanitised = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return sanitised if sanitised == name else f"{sanitised}-{compute_digest(name.encode())[:8]}"


def get_used_names(ledger: Transaction) -> dict[str, str]:
    """Map each current name to its kind: `source` or `submission`."""
    return dict(
        ledger.fetch_rows(
            "SELECT name, 'source' FROM current_sources UNION ALL "
            "SELECT name, 'submission' FROM current_submissions"
        )
    )


def require_unused(ledger: Transaction, name: str) -> None:
    check_name(name)
    if kind := get_used_names(ledger).get(name):
        raise LedgerError(
            f"A different {kind} is already called '{name}'. Choose another name or, if that one was a "
            f"mistake, run `engine ledger supersede {kind} NAME --reason TEXT` first."
        )


def generate_unused_name(ledger: Transaction, stem: str, *, numbered: bool = False) -> str:
    """Return the first unused name among `stem` (`stem-1` if `numbered`), `stem-2`, `stem-3` and so on."""
    stem = "".join(filter(str.isprintable, stem))[: _MAX_NAME_LENGTH - 10].strip() or "submission"
    used = get_used_names(ledger)
    candidates = (f"{stem}-{number}" if number > 1 or numbered else stem for number in count(1))
    return next(name for name in candidates if name not in used)
