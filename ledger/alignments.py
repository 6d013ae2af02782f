"""Records of fitted frames stages. A build and a dataset with the same record had the same transforms."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from ledger.components import Lineage
from ledger.sources import select_synthetic_inputs
from ledger.transaction import Transaction

ALIGNMENT_PREFIX = "alignment:"  # prefix of a key of `inputs`; the suffix is the order of application, from 1


class Alignment(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    object: str
    digest: str | None
    source: str
    stages: list[dict[str, Any]]
    inputs: dict[str, str]
    fills: bool  # whether it adds points that no source frame had
    summary: list[str]  # a description of each transform
    code_version: str


def add_alignment(ledger: Transaction, alignment: Alignment) -> None:
    if alignment not in find_alignments(ledger, "key", alignment.key):
        ledger.append_rows("alignments", [msgspec.structs.asdict(alignment)])


def find_alignments(ledger: Transaction, column: Literal["key", "digest"], value: str) -> list[Alignment]:
    """Return the alignments whose `column` equals `value`, oldest first."""
    rows = ledger.fetch_rows(
        f"SELECT to_json(alignments) FROM alignments WHERE {column} = ? ORDER BY created_at", value
    )
    return [msgspec.json.decode(row, type=Alignment) for (row,) in rows]


def get_alignment_digests(inputs: Mapping[str, str]) -> list[str]:
    """Return the digests of the alignments in `inputs`, in order of application."""
    return [
        inputs[key]
        for key in sorted(inputs, key=lambda key: (len(key), key))
        if key.startswith(ALIGNMENT_PREFIX)
    ]


def load_input_alignments(ledger: Transaction, inputs: Mapping[str, str]) -> list[Alignment]:
    """Return the alignments in `inputs` that this ledger has a record of."""
    return [
        alignment
        for digest in get_alignment_digests(inputs)
        for alignment in find_alignments(ledger, "digest", digest)
    ]


def to_alignment_inputs(digests: list[str]) -> dict[str, str]:
    return {f"{ALIGNMENT_PREFIX}{number}": digest for number, digest in enumerate(digests, 1)}


def get_lineage_alignments(lineage: Lineage) -> list[str]:
    """Return the alignment digests. Before schema 4 `affine` recorded none, so the component id is used."""
    digests = get_alignment_digests(lineage.inputs)
    return digests or [lineage.component for stage in lineage.stages if stage["op"] == "affine"][:1]


def select_traceable_lineages(lineages: Iterable[Lineage]) -> list[Lineage]:
    """Return the lineages that start at a synthetic dataset, those with fully recorded alignments first."""
    traceable_lineages = (lineage for lineage in lineages if select_synthetic_inputs(lineage.inputs))
    return sorted(
        traceable_lineages,
        key=lambda lineage: get_lineage_alignments(lineage) != get_alignment_digests(lineage.inputs),
    )
