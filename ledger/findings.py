"""Numbered notes tied to evidence. A finding is corrected or retracted, never erased."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

import msgspec

from guards.errors import InputError, LedgerError, format_truncated_list, suggest_closest_match
from ledger.analyses import get_analysis_result
from ledger.names import get_used_names
from ledger.transaction import Transaction

_MIN_PREFIX_LENGTH = 8
_NUMBERED_REFERENCE = re.compile(r"(finding|analysis):([0-9]{1,18})", re.IGNORECASE)


class Finding(msgspec.Struct, frozen=True):
    number: int
    revision: int
    text: str
    evidence: list[str]  # names of sources and submissions, ids of components, `finding:3`, `analysis:7`
    retracted: bool = False
    reason: str | None = None  # the reason for this revision
    drafted: bool = False  # whether the engine wrote this text


class FindingRevision(Finding, frozen=True, kw_only=True):
    created_at: datetime


class FindingDependent(msgspec.Struct, frozen=True):
    """A record that depends on a retracted finding."""

    finding: int
    kind: str  # finding, hypothesis or submission
    name: str  # its number, or a submission's name


def abbreviate_evidence(evidence: str) -> str:
    """Abbreviate a 64-digit component id for display. Return other evidence unchanged."""
    return evidence[:10] if re.fullmatch("[0-9a-f]{64}", evidence) else evidence


def get_current_findings(ledger: Transaction) -> list[Finding]:
    rows = ledger.fetch_rows("SELECT to_json(current_findings) FROM current_findings ORDER BY number")
    return [msgspec.json.decode(row, type=Finding) for (row,) in rows]


def get_revisions(ledger: Transaction, number: int) -> list[FindingRevision]:
    """Return the revisions of finding `number`, earliest first. Raise if it does not exist."""
    query = "SELECT to_json(item) FROM finding_revisions AS item WHERE number::VARCHAR = ? ORDER BY revision"
    if not (rows := ledger.fetch_rows(query, str(number))):
        raise InputError(f"There is no finding {number}. `engine findings list` shows the numbers.")
    return [msgspec.json.decode(row, type=FindingRevision) for (row,) in rows]


def search_findings(ledger: Transaction, words: Sequence[str]) -> list[Finding]:
    """Return the current findings that have every word in some revision's text, reason or evidence."""
    if not (terms := " ".join(words).casefold().split()):
        raise InputError("There is nothing to search for. Give one or more words.")
    text_by_number: dict[int, str] = defaultdict(str)
    for number, text in ledger.fetch_rows(
        "SELECT number, concat_ws(' ', text, reason, array_to_string(evidence::VARCHAR[], ' ')) FROM findings"
    ):
        text_by_number[number] += f" {text.casefold()}"
    return [
        finding
        for finding in get_current_findings(ledger)
        if all(term in text_by_number[finding.number] for term in terms)
    ]


def add_finding(ledger: Transaction, text: str, evidence: Sequence[str] = ()) -> Finding:
    cited = [_resolve_evidence(ledger, item) for item in evidence]
    finding = Finding(ledger.get_next_id("findings", "number"), 1, text, cited)
    append_findings(ledger, [finding])
    return finding


def revise_finding(ledger: Transaction, number: int, reason: str, text: str | None = None) -> Finding:
    """Correct a finding to `text`, or retract it if `text` is None."""
    finding = make_revision(get_revisions(ledger, number)[-1], reason, text)
    append_findings(ledger, [finding])
    return finding


def make_revision(previous: Finding, reason: str, text: str | None = None) -> Finding:
    if previous.retracted:
        raise LedgerError(f"Finding {previous.number} is already retracted. Add a new finding instead.")
    if not reason.strip():
        raise InputError("The reason is empty. Say why the finding is corrected or retracted.")
    new_text = previous.text if text is None else text
    drafted = previous.drafted and new_text == previous.text
    return Finding(
        previous.number, previous.revision + 1, new_text, previous.evidence, text is None, reason, drafted
    )


def append_findings(ledger: Transaction, findings: Sequence[Finding]) -> None:
    if not all(finding.text.strip() for finding in findings):
        raise InputError("The finding is empty. Say what you found.")
    columns = [name for name in Finding.__struct_fields__ if name != "drafted"]  # derived by a view
    ledger.append_rows(
        "findings", [{name: getattr(finding, name) for name in columns} for finding in findings]
    )


def find_dependents(ledger: Transaction, numbers: Sequence[int]) -> list[FindingDependent]:
    """Return the records that depend on the retracted findings in `numbers`."""
    if not numbers:
        return []
    query = "SELECT finding, kind, name FROM resting_on_retracted ORDER BY finding, kind, length(name), name"
    requested = set(numbers)
    return [FindingDependent(*row) for row in ledger.fetch_rows(query) if row[0] in requested]


def describe_dependents(dependents: Sequence[FindingDependent]) -> list[str]:
    names_by_finding = defaultdict(list)
    for dependent in dependents:
        names_by_finding[dependent.finding].append(f"{dependent.kind} {dependent.name}")
    return [
        f"These depend on finding {number}: {format_truncated_list(names, 10)}. `engine ledger query "
        "retracted` says how."
        for number, names in names_by_finding.items()
    ]


def find_component_by_prefix(ledger: Transaction, prefix: str) -> str | None:
    """Return the id of the only component that starts with `prefix`, or None."""
    components = ledger.fetch_rows("SELECT id FROM components WHERE starts_with(id, ?)", prefix.lower())
    return str(components[0][0]) if len(prefix) >= _MIN_PREFIX_LENGTH and len(components) == 1 else None


def _resolve_evidence(ledger: Transaction, evidence: str) -> str:
    if match := _NUMBERED_REFERENCE.fullmatch(evidence):
        kind, number = match[1].lower(), int(match[2])
        if kind == "analysis":
            get_analysis_result(ledger, number)
        elif (cited := get_revisions(ledger, number)[-1]).retracted:
            raise InputError(f"Finding {number} was retracted ({cited.reason}). Cite a current finding.")
        return f"{kind}:{number}"
    if evidence in (names := get_used_names(ledger)):
        return evidence
    if component := find_component_by_prefix(ledger, evidence):
        return component
    raise InputError(
        f"'{evidence}' names no source, submission or component, and is not like finding:3 or analysis:7. "
        f"{suggest_closest_match(evidence, names)}"
    )
