"""Components, which are the units of measurement, and their lineage."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from guards.digests import compute_digest
from guards.track import FRAMES
from ledger.store import Store
from ledger.transaction import Transaction, as_json


class Component(NamedTuple):
    id: str
    part: str  # a class, or "frames"
    measured_as: str  # equal for all components to which the server must give the same score
    object: str
    size: int  # the number of boxes, or of points


class Lineage(msgspec.Struct, frozen=True, kw_only=True):
    component: str
    source: str
    code_version: str
    recipe: str | None = None  # None for an import
    stages: list[dict[str, Any]] = []  # with every parameter, including defaults
    inputs: dict[str, str] = {}  # the digest of each input
    derived: dict[str, int] = {}  # the number of boxes copied from each donor class
    trace: str | None = None  # for frames: the object with a sample of their source points' hashes


class StoredLineage(Lineage, frozen=True, kw_only=True):
    created_at: datetime


def add_components(ledger: Transaction, components: Iterable[Component], lineages: Iterable[Lineage]) -> None:
    ledger.append_rows("components", [component._asdict() for component in components], if_new=True)
    rows = [
        {"id": compute_digest(as_json(lineage).encode()), **msgspec.structs.asdict(lineage)}
        for lineage in lineages
    ]
    ledger.append_rows("lineage", rows, if_new=True)


def repair_components(ledger: Transaction, store: Store, components: Iterable[Component]) -> None:
    """Point each component with a damaged file at the new object, whose bytes vary by PyArrow version."""
    for component in components:
        query = "SELECT object FROM components WHERE id = ? AND object <> ?"
        if any(
            store.find_fault(old_object)
            for (old_object,) in ledger.fetch_rows(query, component.id, component.object)
        ):
            ledger.fetch_rows("UPDATE components SET object = ? WHERE id = ?", component.object, component.id)


def get_lineages(ledger: Transaction, component_id: str) -> list[StoredLineage]:
    rows = ledger.fetch_rows(
        "SELECT to_json(lineage) FROM lineage WHERE component = ? ORDER BY created_at", component_id
    )
    return [msgspec.json.decode(row, type=StoredLineage) for (row,) in rows]


def find_divergent_rebuilds(ledger: Transaction) -> list[list[str]]:
    """Return groups of the `measured_as` of class components that differ despite equal inputs and stages."""
    rows = ledger.fetch_rows(
        "SELECT list(DISTINCT measured_as) AS digests "
        "FROM lineage JOIN components ON components.id = component "
        "WHERE recipe IS NOT NULL AND part <> ? "
        "GROUP BY part, source, stages, inputs HAVING len(digests) > 1",
        FRAMES,
    )
    return [group for (group,) in rows]


def get_component(ledger: Transaction, component_id: str) -> Component:
    return Component(
        *ledger.fetch_rows(
            f"SELECT {', '.join(Component._fields)} FROM components WHERE id = ?", component_id
        )[0]
    )
