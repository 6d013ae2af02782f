"""The measurements on which each automatically drafted finding is based."""

from collections.abc import Sequence

import msgspec

from guards.score_formula import ReportedScore
from ledger.transaction import Transaction


class FindingDraft(msgspec.Struct, frozen=True):
    number: int
    revision: int  # the last revision that the engine wrote
    submission_id: int
    part: str
    score: float
    tolerance: float
    against_id: int
    comparison: str  # the comparison of the two scores when the finding was drafted

    @property
    def reported_score(self) -> ReportedScore:
        return ReportedScore(self.score, self.tolerance)


def get_current_drafts(ledger: Transaction) -> list[FindingDraft]:
    rows = ledger.fetch_rows(
        f"SELECT {', '.join(FindingDraft.__struct_fields__)} FROM drafts "
        "QUALIFY id = max(id) OVER (PARTITION BY number) ORDER BY number"
    )
    return [FindingDraft(*row) for row in rows]


def add_drafts(ledger: Transaction, drafts: Sequence[FindingDraft]) -> None:
    numbered = enumerate(drafts, ledger.get_next_id("drafts"))
    ledger.append_rows(
        "drafts", [{"id": row_id, **msgspec.structs.asdict(draft)} for row_id, draft in numbered]
    )
