"""Predefined queries. Each one filters a view by an argument, and sorts it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from guards.errors import InputError, suggest_closest_match
from guards.track import FRAMES, Track
from ledger.database import Database
from ledger.findings import find_component_by_prefix, get_revisions
from ledger.history import History
from ledger.transaction import Transaction


def _resolve_part(ledger: Transaction, track: Track, argument: str) -> str:
    if part := FRAMES if argument.lower() == FRAMES else track.find_class(argument):
        return part
    raise InputError(
        f"'{argument}' is not a class of {track.name}. {suggest_closest_match(argument, track.parts)}"
    )


def _resolve_component(ledger: Transaction, track: Track, argument: str) -> str:
    name, separator, class_name = argument.rpartition("/")
    if separator:
        submission = History.from_ledger(ledger, track).get_submission(name)
        part = _resolve_part(ledger, track, class_name)
        if part not in submission.parts:
            raise InputError(f"'{name}' has no readable {part}. `engine validate` lists its problems.")
        return submission.parts[part].id
    if component := find_component_by_prefix(ledger, argument):
        return component
    raise InputError(
        f"'{argument}' names no single component. Give 8 or more characters of its id, or SUBMISSION/Class."
    )


def _resolve_retracted_finding(ledger: Transaction, track: Track, argument: str) -> str:
    if not argument.isdecimal() or len(argument) > 18:
        raise InputError(f"'{argument}' is not a finding's number. `engine findings list` shows the numbers.")
    if not (finding := get_revisions(ledger, int(argument))[-1]).retracted:
        raise InputError(f"Finding {finding.number} is not retracted. Give one that is, or no number.")
    return str(finding.number)


class _PredefinedQuery(NamedTuple):
    argument: str  # in brackets if it is optional
    view: str
    description: str
    resolve: Callable[[Transaction, Track, str], str]
    # A template: `{argument}` is the resolved argument or NULL, `{parts}` the track's parts in order, and
    # `{skipped}` the component ids to omit.
    sql: str


_PREDEFINED_QUERIES = {
    "best": _PredefinedQuery(
        "[CLASS]",
        "best_parts",
        "The best measured component of each class, and of the frames",
        _resolve_part,
        "SELECT part, score, component, submission FROM known_scores "
        "WHERE until IS NULL AND score IS NOT NULL AND ({argument} IS NULL OR part = {argument}) "
        "AND NOT list_contains({skipped}::VARCHAR[], component) "
        "QUALIFY row_number() OVER (PARTITION BY part ORDER BY score DESC, first_position) = 1 "
        "ORDER BY list_position({parts}, part)",
    ),
    "history": _PredefinedQuery(
        "CLASS",
        "part_history",
        "Every server measurement of a class in order, then its local ones",
        _resolve_part,
        "SELECT * EXCLUDE (position) FROM part_history WHERE part = {argument} "
        "ORDER BY position NULLS LAST, analysis, split, component",
    ),
    "lineage": _PredefinedQuery(
        "COMPONENT",
        "component_lineage",
        "The derivations of a component and of all its ancestors",
        _resolve_component,
        "FROM lineage_of({argument}) ORDER BY ancestor <> component, created_at DESC, ancestor",
    ),
    "failed": _PredefinedQuery(
        "[CLASS]",
        "failed_attempts",
        "Changes that scored no better, rejected uploads and dropped hypotheses",
        _resolve_part,
        "FROM failed_attempts WHERE {argument} IS NULL OR part = {argument} "
        "ORDER BY day, upload NULLS LAST, hypothesis, list_position({parts}, part)",
    ),
    "retracted": _PredefinedQuery(
        "[NUMBER]",
        "resting_on_retracted",
        "The findings, hypotheses and submissions that depend on a retracted finding",
        _resolve_retracted_finding,
        "FROM resting_on_retracted WHERE {argument} IS NULL OR finding::VARCHAR = {argument} "
        "ORDER BY finding, kind, length(name), name",
    ),
}


def build_predefined_query(
    database: Database,
    track: Track,
    name: str | None,
    argument: str | None = None,
    skipped_components: Sequence[str] = (),
) -> str:
    """Return the SQL of the query `name`, or SQL that lists the queries if `name` is None.

    The query `best` omits `skipped_components`.
    """
    if name is None:
        rows = (
            f"({_format_literals(key, query.argument, query.view, query.description)})"
            for key, query in _PREDEFINED_QUERIES.items()
        )
        return f"FROM (VALUES {', '.join(rows)}) AS ready(name, argument, view, gives)"
    if (query := _PREDEFINED_QUERIES.get(name.lower())) is None:
        raise InputError(
            f"There is no predefined query '{name}'. {suggest_closest_match(name, _PREDEFINED_QUERIES)}"
        )
    literal = "NULL"
    if argument is not None:
        with database.read() as ledger:
            literal = _format_literals(query.resolve(ledger, track, str(argument)))
    elif not query.argument.startswith("["):
        raise InputError(f"'{name}' needs an argument. Run `engine ledger query {name} {query.argument}`.")
    return query.sql.format(
        argument=literal,
        parts=f"[{_format_literals(*track.parts)}]",
        skipped=f"[{_format_literals(*skipped_components)}]",
    )


def _format_literals(*texts: str) -> str:
    return ", ".join("'" + text.replace("'", "''") + "'" for text in texts)
