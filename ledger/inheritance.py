"""Which of a component's derivations apply to a submission, and which inputs they pass on."""

from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec

from ledger.components import Lineage, StoredLineage
from ledger.sources import (
    CONFIRMED_PREFIX,
    FITTED_PREFIX,
    MAP_PREFIX,
    REAL_PREFIX,
    TRAINING_PREFIX,
    merge_inputs,
    select_real_inputs,
)
from ledger.transaction import Transaction, as_json

_TUNING_PREFIXES = (FITTED_PREFIX, CONFIRMED_PREFIX, MAP_PREFIX)
_INHERITED_PREFIXES = (TRAINING_PREFIX, FITTED_PREFIX, CONFIRMED_PREFIX, REAL_PREFIX)


def get_submission_times(ledger: Transaction) -> dict[int, datetime]:
    """Return the creation time of each submission, by id."""
    return dict(ledger.fetch_rows("SELECT id, created_at FROM submissions"))


def get_tuning_digests(
    lineage: Lineage, prefixes: tuple[str, ...] = (FITTED_PREFIX, CONFIRMED_PREFIX)
) -> set[str]:
    return {digest for key, digest in lineage.inputs.items() if key.startswith(prefixes)}


def select_informative_lineages(lineages: Sequence[StoredLineage]) -> list[StoredLineage]:
    """Drop the derivations that hide an origin: a component from itself, or a zip import of a built one."""
    acyclic = [lineage for lineage in lineages if lineage.component not in lineage.inputs.values()]
    return [lineage for lineage in acyclic if lineage.recipe] or acyclic


def select_derivations(lineages: Sequence[StoredLineage], time: datetime | None) -> list[StoredLineage]:
    """Return the derivations, oldest first, that account for a component in a submission made at `time`.

    Parameters can be copied by hand, so a derivation that declares less tuning than another is dropped.
    But tuning that gave the same bytes by other stages, after `time`, did not affect that submission.
    `time` defaults to that of the first derivation.
    """
    informative = select_informative_lineages(lineages)
    # A component can have a row for every upload, so each row is compared only with the distinct ones.
    distinct = {as_json([lineage.stages, lineage.inputs]): lineage for lineage in informative}.values()
    minimal = [
        lineage
        for lineage in informative
        if not (lineage.stages and any(_has_no_op_stage(lineage, other) for other in distinct))
    ]
    known_stages = [
        lineage.stages for lineage in minimal if lineage.created_at <= (time or minimal[0].created_at)
    ]
    relevant = [
        lineage if lineage.stages in known_stages else _remove_tuning_inputs(lineage) for lineage in minimal
    ]
    tunings = [frozenset(get_tuning_digests(lineage, _TUNING_PREFIXES)) for lineage in relevant]
    distinct_tunings = set(tunings)
    return [
        lineage
        for lineage, tuning in zip(relevant, tunings, strict=True)
        if not any(tuning < other for other in distinct_tunings)
    ]


def _has_no_op_stage(lineage: Lineage, other: Lineage) -> bool:
    """Return whether `other` gives the same bytes with a subset of the stages and inputs of `lineage`."""
    stages = [stage for stage in other.stages if "automatic" not in stage]
    return (
        len(other.stages) < len(lineage.stages)
        and other.inputs.items() <= lineage.inputs.items()
        and all(stage in lineage.stages for stage in stages)
        and not (stages and get_tuning_digests(lineage) - get_tuning_digests(other))  # they may be tuned
    )


def _remove_tuning_inputs(lineage: StoredLineage) -> StoredLineage:
    tuned_on = get_tuning_digests(lineage, _TUNING_PREFIXES)
    inputs = {
        key: digest
        for key, digest in lineage.inputs.items()
        if digest not in tuned_on or key.startswith(TRAINING_PREFIX)
    }
    return msgspec.structs.replace(lineage, inputs=inputs)


def get_inherited_inputs(lineages: Iterable[Lineage]) -> dict[str, str]:
    """Return the `inputs` that pass from a class component to anything derived from it."""
    inherited: dict[str, str] = {}
    for lineage in lineages:
        inputs = {
            key: digest for key, digest in lineage.inputs.items() if key.startswith(_INHERITED_PREFIXES)
        }
        inherited = merge_inputs(inherited, inputs)
    return inherited


def list_fitted_real_sources(ledger: Transaction) -> list[tuple[str, str]]:
    """Return a (part, source digest) pair for each real source that a component of the part was fitted to."""
    rows = ledger.fetch_rows(
        "SELECT DISTINCT part, inputs FROM lineage JOIN components ON components.id = component"
    )
    pairs = set()
    for part, inputs in ((part, msgspec.json.decode(text)) for part, text in rows):
        fitted = {digest for key, digest in inputs.items() if key.startswith((FITTED_PREFIX, MAP_PREFIX))}
        only_confirmed = {
            digest for key, digest in inputs.items() if key.startswith(CONFIRMED_PREFIX)
        } - fitted
        pairs |= {
            (part, digest) for digest in select_real_inputs(inputs).values() if digest not in only_confirmed
        }
    return sorted(pairs)
