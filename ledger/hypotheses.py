"""The experiment queue: hypotheses, each a change to one class, and the classes frozen against changes."""

from typing import Any

import msgspec

from guards.errors import InputError
from ledger.transaction import Transaction

_METADATA_FIELDS = ("sources", "fitted_on", "confirmed_on", "gain", "split", "note", "finding")


class Hypothesis(msgspec.Struct, frozen=True, kw_only=True):
    id: int = 0
    part: str
    source: str
    stages: list[dict[str, Any]]
    sources: dict[str, tuple[str, str | None]] = {}  # the name and digest that each role resolved to
    fitted_on: tuple[str, ...] = ()  # as in a recipe
    confirmed_on: tuple[str, ...] = ()
    gain: float | None = None  # the expected gain in AP
    split: str | None = None  # the split on which `gain` was measured
    note: str | None = None
    analysis_id: int | None = None
    finding: int | None = None  # the finding that it depends on


def list_queued_hypotheses(ledger: Transaction) -> list[Hypothesis]:
    """Return the hypotheses that were not dropped, including measured ones."""
    rows = ledger.fetch_rows(
        "SELECT to_json(hypotheses) FROM hypotheses "
        "WHERE id NOT IN (SELECT hypothesis_id FROM dropped_hypotheses) ORDER BY id"
    )
    return [msgspec.json.decode(row, type=Hypothesis) for (row,) in rows]


def add_hypothesis(ledger: Transaction, hypothesis: Hypothesis) -> Hypothesis:
    """Queue a hypothesis. One with the same change is returned if its metadata is equal, else replaced."""
    hypothesis_id = ledger.get_next_id("hypotheses")
    for existing in list_queued_hypotheses(ledger):
        if _encode_fields(existing, "part", "source", "stages") == _encode_fields(
            hypothesis, "part", "source", "stages"
        ):
            if _encode_fields(existing, *_METADATA_FIELDS) == _encode_fields(hypothesis, *_METADATA_FIELDS):
                return existing
            drop_hypothesis(ledger, existing.id, f"queued again as {hypothesis_id}")
    added = msgspec.structs.replace(hypothesis, id=hypothesis_id)
    ledger.append_rows("hypotheses", [msgspec.structs.asdict(added)])
    return added


def _encode_fields(hypothesis: Hypothesis, *names: str) -> bytes:
    """Encode the named fields as JSON, so that a stored list compares equal to a tuple."""
    return msgspec.json.encode([getattr(hypothesis, name) for name in names])


def drop_hypothesis(ledger: Transaction, hypothesis_id: int, reason: str) -> None:
    if not reason.strip():
        raise InputError("The reason is empty. Say why the hypothesis is not worth an upload.")
    if hypothesis_id not in (hypothesis.id for hypothesis in list_queued_hypotheses(ledger)):
        raise InputError(
            f"Hypothesis {hypothesis_id} is not in the queue. `engine queue list` shows the numbers."
        )
    ledger.append_rows("dropped_hypotheses", [{"hypothesis_id": hypothesis_id, "reason": reason}])


def add_hypothesis_components(ledger: Transaction, components: dict[int, str]) -> None:
    rows = [
        {"hypothesis_id": hypothesis_id, "component": component_id}
        for hypothesis_id, component_id in components.items()
    ]
    ledger.append_rows("hypothesis_components", rows, if_new=True)


def get_hypothesis_components(ledger: Transaction) -> dict[int, str]:
    """Return the `measured_as` of the latest component built for each hypothesis id."""
    return dict(
        ledger.fetch_rows(
            "SELECT hypothesis_id, measured_as FROM hypothesis_components AS given "
            "JOIN components ON id = component ORDER BY given.created_at"
        )
    )


def find_retracted_dependencies(ledger: Transaction) -> dict[int, int]:
    """Map each hypothesis that depends on a retracted finding, directly or not, to that finding."""
    return dict(
        ledger.fetch_rows("SELECT name::INTEGER, finding FROM resting_on_retracted WHERE kind = 'hypothesis'")
    )


def get_frozen_classes(ledger: Transaction) -> dict[str, str]:
    """Return the reason for each frozen class."""
    return dict(ledger.fetch_rows("SELECT part, reason FROM frozen_classes ORDER BY created_at"))


def set_frozen(ledger: Transaction, part: str, frozen: bool, reason: str) -> None:
    row = {"id": ledger.get_next_id("freezes"), "part": part, "frozen": frozen, "reason": reason}
    ledger.append_rows("freezes", [row])
