"""Stored analyses, the splits that they read, and the local scores that they gave components."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from guards.errors import InputError
from ledger.transaction import Transaction, as_json


class SplitUse(NamedTuple):
    split: str
    digest: str | None  # None for a split outside the workspace
    fitted: bool = False  # whether parameters were tuned on it


class StoredAnalysis(msgspec.Struct, frozen=True):
    id: int
    kind: str
    subject: str
    splits: list[SplitUse]
    created_at: datetime
    counts: bool  # false if it or one of its splits is superseded, or the gate has rejected a split


class LocalScore(NamedTuple):
    """A class component's AP on a labelled split."""

    component: str
    part: str
    split: str
    digest: str | None
    value: float
    objects_per_frame: float | None
    fitted: bool  # whether it was tuned on this split, which biases `value` upwards
    geometry: str  # a hash of the inputs and stages that determine the box geometry
    ranking: str  # the same, for the order of the scores


LocalScores = dict[str, dict[str, LocalScore]]  # by `measured_as`, then by the split's digest or name


def add_analysis(
    ledger: Transaction,
    analysis_id: int,
    kind: str,
    subject: str,
    result: Any,
    splits: Iterable[SplitUse],
    inputs: Mapping[str, str],
    code_version: str,
) -> None:
    row = {"id": analysis_id, "kind": kind, "subject": subject, "result": as_json(result), "inputs": inputs}
    ledger.append_rows("analyses", [{**row, "code_version": code_version}])
    ledger.insert_rows(
        "analysis_splits", [{"analysis_id": analysis_id, **split._asdict()} for split in splits]
    )


def list_analyses(ledger: Transaction) -> list[StoredAnalysis]:
    splits = defaultdict(list)
    for analysis_id, *use in ledger.fetch_rows(
        "SELECT analysis_id, split, digest, fitted FROM analysis_splits"
    ):
        splits[analysis_id].append(SplitUse(*use))
    rows = ledger.fetch_rows(
        "SELECT id, kind, subject, created_at, id IN (SELECT id FROM current_analyses) "
        "FROM analyses ORDER BY id"
    )
    return [
        StoredAnalysis(analysis_id, kind, subject, splits[analysis_id], *rest)
        for analysis_id, kind, subject, *rest in rows
    ]


def get_superseded_analysis_ids(ledger: Transaction) -> set[int]:
    return {
        analysis_id for (analysis_id,) in ledger.fetch_rows("SELECT analysis_id FROM superseded_analyses")
    }


def get_analysis_result(ledger: Transaction, analysis_id: int) -> tuple[str, str]:
    """Return an analysis's kind, and its result as JSON."""
    for kind, result in ledger.fetch_rows(
        "SELECT kind, result FROM analyses WHERE id::VARCHAR = ?", str(analysis_id)
    ):
        return kind, result
    raise InputError(f"There is no analysis {analysis_id}. `engine analyses` shows the numbers.")


def add_local_scores(ledger: Transaction, analysis_id: int, scores: Iterable[LocalScore]) -> None:
    rows = [{"analysis_id": analysis_id, **score._asdict()} for score in scores]
    ledger.insert_rows(
        "local_measurements", [{key: row[key] for key in row if key != "part"} for row in rows]
    )


def get_local_scores(ledger: Transaction) -> LocalScores:
    """Return each component's latest score on each split, from current analyses only."""
    rows = ledger.fetch_rows(
        f"SELECT measured_as, {', '.join(LocalScore._fields)} "
        "FROM local_measurements JOIN components ON id = component "
        "WHERE analysis_id IN (SELECT id FROM current_analyses) ORDER BY analysis_id"
    )
    scores_by_component: LocalScores = {}
    for measured_as, *fields in rows:
        score = LocalScore(*fields)
        scores_by_component.setdefault(measured_as, {})[score.digest or score.split] = score
    return scores_by_component
