"""The text of drafted findings.

The ledger stores this text and compares it with newly formatted text, so rewording it revises findings.
"""

import tomllib
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import msgspec

from engine.submission.results.verdicts import Verdict
from guards.errors import format_truncated_list
from guards.score_formula import ReportedScore
from guards.track import FRAMES
from ledger.transaction import Transaction, as_json

_MAX_LISTED_ITEMS = 4
Step = dict[str, Any]


class PartProvenance(NamedTuple):
    """The lineage of one part of a submission."""

    component: str
    source: str
    stages: list[Step]
    inputs: dict[str, str]
    recipe_text: str | None  # None for an import


def load_provenance(
    ledger: Transaction, submission_ids: Collection[int]
) -> dict[tuple[int, str], PartProvenance]:
    """Return the provenance of the submissions' parts, by submission id and part."""
    if not submission_ids:
        return {}
    rows = ledger.fetch_rows(
        "SELECT submission_id, part, component, source, stages, inputs, recipe_text "
        "FROM part_origins JOIN submissions ON id = submission_id "
        "WHERE id IN (SELECT unnest(?::JSON::INTEGER[]))",
        as_json(sorted(submission_ids)),
    )
    decode = msgspec.json.decode
    return {
        (submission_id, part): PartProvenance(component, source, decode(stages), decode(inputs), text)
        for submission_id, part, component, source, stages, inputs, text in rows
    }


def format_finding(part: str, change_description: str, verdict: Verdict, submission_name: str) -> str:
    effect = _format_effect(
        part, verdict.before or 0, verdict.score or 0, is_different=verdict.verdict != "same"
    )
    noise = ", which is within the noise" if verdict.within_noise else ""
    return (
        f"{part}: {change_description} {effect} in '{submission_name}', against '{verdict.against}'{noise}."
    )


def format_comparison(part: str, before: ReportedScore, score: ReportedScore) -> str:
    return _format_effect(part, before.value, score.value, is_different=score.is_different_from(before))


def _format_effect(part: str, before: float, score: float, *, is_different: bool) -> str:
    metric, gain = "realism" if part == FRAMES else "AP", score - before
    if not is_different:
        return f"left {metric} at {score:.4f}"
    decimals = next((n for n in (4, 6) if abs(gain) > 0.99 * 10**-n), 8)
    verb = "raised" if gain > 0 else "lowered"
    return f"{verb} {metric} from {before:.{decimals}f} to {score:.{decimals}f} ({gain:+.{decimals}f})"


def describe_change(new: PartProvenance | None, old: PartProvenance | None) -> str:
    """Describe the differences of `new` from `old`."""
    if new is None or old is None:
        return "the change"
    if "zip" in new.inputs:
        return "the imported change"
    is_derived_from_old = old.component in new.inputs.values()
    differences = list(
        _describe_stage_changes([] if is_derived_from_old else old.stages, new.stages, new.recipe_text)
    )
    if new.source != old.source and not is_derived_from_old:
        differences.insert(0, f"source '{new.source}'")
    if differences:
        return format_truncated_list(differences, _MAX_LISTED_ITEMS)
    return "a rebuild" if is_derived_from_old or new.inputs == old.inputs else "a rebuild from other inputs"


def _describe_stage_changes(old: list[Step], new: list[Step], recipe_text: str | None) -> Iterator[str]:
    # Lineage includes default values. For an added stage, list only the keys that the recipe sets.
    explicit_keys = set(_iter_explicit_keys(tomllib.loads(recipe_text or "")))
    matcher = SequenceMatcher(
        None, [step["op"] for step in old], [step["op"] for step in new], autojunk=False
    )
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        old_steps, new_steps = old[old_start:old_end], new[start:end]
        if kind == "equal":
            for before, step in zip(old_steps, new_steps, strict=True):
                if keys := [key for key in step if step[key] != before.get(key)]:
                    yield _format_stage_call(step, keys)
        else:
            yield from (f"dropping {step['op']}" for step in old_steps)
            yield from (
                _format_stage_call(step, [key for key in step if (step["op"], key) in explicit_keys])
                for step in new_steps
            )


def _iter_explicit_keys(node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and isinstance(node.get("op"), str):
        yield from ((node["op"], key) for key in node if key != "op")
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iter_explicit_keys(child)


def _format_stage_call(step: Step, keys: list[str]) -> str:
    arguments = [f"{key}={step[key] if isinstance(step[key], str) else as_json(step[key])}" for key in keys]
    return (
        f"{step['op']}({format_truncated_list(arguments, _MAX_LISTED_ITEMS)})"
        if arguments
        else str(step["op"])
    )
