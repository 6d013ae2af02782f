"""Terminal output for predefined queries and findings."""

import json
import re
from typing import TYPE_CHECKING, Any

from click import echo

from engine.cli.printers import print_findings, print_rows

if TYPE_CHECKING:
    from ledger.findings import Finding, FindingRevision

_SHA256_PATTERN = re.compile(r"\b([0-9a-f]{10})[0-9a-f]{54}\b")


def print_abbreviated_rows(result: list[dict[str, Any]]) -> None:
    """Print rows with shortened hashes, rounded floats and no empty columns. Exports keep the full data."""
    non_empty_columns = [
        name for row in result[:1] for name in row if any(other_row[name] is not None for other_row in result)
    ]
    print_rows([{name: _format_abbreviated(row[name]) for name in non_empty_columns} for row in result])


def _format_abbreviated(value: Any) -> str | None:
    if isinstance(value, float):
        return f"{value:.6f}"
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return None if value is None else _SHA256_PATTERN.sub(r"\1", text)


def print_search_results(result: list["Finding"]) -> None:
    if result:
        print_findings(result)
    else:
        echo("No finding contains all of these words.")


def print_revisions(result: list["FindingRevision"]) -> None:
    echo(f"Finding {result[0].number}{' (retracted)' if result[-1].retracted else ''}")
    for revision in result:
        action = "retracted" if revision.retracted else "corrected" if revision.reason else "added"
        echo(f"  {revision.revision}. {revision.created_at:%Y-%m-%d %H:%M} UTC, {action}", nl=False)
        echo(f": {revision.reason}" if revision.reason else "")
        if not revision.retracted:
            echo(f"     {revision.text}{' (drafted)' if revision.drafted else ''}")
            if revision.evidence:
                echo(f"     Evidence: {', '.join(revision.evidence)}")
