"""Storage and retrieval of analyses in the ledger."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from engine.utils.code_version import get_code_version
from engine.workspace.workspace import Workspace
from ledger import analyses
from ledger.analyses import SplitUse, StoredAnalysis
from ledger.transaction import Transaction


class AnalysisResult(msgspec.Struct, frozen=True, kw_only=True):
    """The fields common to all analysis results."""

    analysis: int = 0  # id in the ledger
    subject: str
    split: str
    notes: list[str] = []


def store_analysis[Result: AnalysisResult](
    workspace: Workspace, kind: str, result: Result, splits: Iterable[SplitUse], inputs: Mapping[str, str]
) -> Result:
    """Store a result that has no dependent rows, and return it with its id."""
    with workspace.database.write() as ledger:
        result = assign_analysis_id(ledger, result)
        insert_analysis(ledger, kind, result, splits, inputs)
    return result


def assign_analysis_id[Result: AnalysisResult](ledger: Transaction, result: Result) -> Result:
    """Return `result` with the next id. Call `insert_analysis` in the same transaction."""
    return msgspec.structs.replace(result, analysis=ledger.get_next_id("analyses"))


def insert_analysis(
    ledger: Transaction,
    kind: str,
    result: AnalysisResult,
    splits: Iterable[SplitUse],
    inputs: Mapping[str, str],
) -> None:
    analyses.add_analysis(
        ledger, result.analysis, kind, result.subject, result, splits, inputs, get_code_version()
    )


def list_analyses(workspace: Workspace) -> list[StoredAnalysis]:
    with workspace.database.read() as ledger:
        return analyses.list_analyses(ledger)


def show_analysis(workspace: Workspace, number: int) -> dict[str, Any]:
    """Return the analysis's `kind` and the fields of its command's `--json` output."""
    with workspace.database.read() as ledger:
        kind, text = analyses.get_analysis_result(ledger, number)
    return {"kind": kind, **msgspec.json.decode(text)}
