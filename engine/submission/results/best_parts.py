"""Selection of the best measured parts that are reusable, shared by `final`, `status` and queries."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from engine.workspace.lineage_check import LineageCheck
from guards.digests import compute_digest
from guards.errors import GuardError, Refusal
from guards.problems import format_problems
from guards.score_formula import ReportedScore
from guards.track import FRAMES
from ledger.guard_log import GuardCheck, get_check_result
from ledger.history import History, MeasuredComponent
from ledger.submissions import Submission

_VALID_VALUES = "valid values"


class BestParts(NamedTuple):
    measured: dict[str, tuple[ReportedScore, MeasuredComponent]]  # by part
    skipped_components: list[str]  # ids of higher-scoring components that are not reusable
    notes: list[str]


def require_reusable(check: LineageCheck, submission: Submission, part: str) -> None:
    """Raise GuardError unless the part, with its scores rescaled if necessary, can go into a new zip."""
    if part not in submission.parts:
        raise GuardError(f"The {part} of '{submission.name}' could not be read. Use another submission.")
    if submission.recipe is None:  # a build validates its own parts
        _require_valid_values(check, submission, part)
    check.require_part(submission, part)
    check.require_current(submission, part)


def _require_valid_values(check: LineageCheck, submission: Submission, part: str) -> None:
    workspace, component = check.workspace, submission.parts[part]
    row = GuardCheck(
        _VALID_VALUES, component.id, compute_digest(msgspec.json.encode(workspace.track)), "passed"
    )
    with workspace.database.read() as ledger:
        result = get_check_result(ledger, row)
    if result is None:
        # Imported lazily because it is slow. Later commands use the recorded result.
        from engine.workspace.components import find_part_problems, load_content

        problems = find_part_problems(part, load_content(workspace, component), workspace.track)
        result = (
            format_problems(problems)
            if any(problem.code != "score-range" for problem in problems)
            else "passed"
        )
        check.record_verdict(row._replace(result=result))
    if result != "passed":
        key = FRAMES if part == FRAMES else f"classes.{part}"
        raise GuardError(
            f"{part} of '{submission.name}' cannot go into a valid zip as it is:{result}\n"
            f"Build [{key}] from another source."
        )


def find_reusable(
    check: LineageCheck, candidates: Iterable[Submission], part: str
) -> tuple[int | None, list[str]]:
    """Return the index of the first candidate whose `part` is reusable, and a note per skipped candidate."""
    notes = []
    for index, submission in enumerate(candidates):
        try:
            require_reusable(check, submission, part)
        except GuardError as error:
            notes.append(f"{part} of '{submission.name}' was skipped. {error}")
            continue
        except Refusal as error:  # a missing file breaks no rule, but builds fail until it is restored
            notes.append(f"{part} of '{submission.name}' could not be checked. {error}")
        return index, notes
    return None, notes


def find_best_parts(check: LineageCheck, history: History, parts: Iterable[str]) -> BestParts:
    best = BestParts({}, [], [])
    for part in parts:
        ranked = history.rank_components(part)
        index, notes = find_reusable(check, (measured.submission for _, measured in ranked), part)
        if index is not None:
            best.measured[part] = ranked[index]
        best.skipped_components.extend(measured.component.id for _, measured in ranked[:index])
        best.notes.extend(notes[:1])
    return best
