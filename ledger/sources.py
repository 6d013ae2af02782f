"""Sources: named, imported inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from guards.digests import compute_digest
from guards.errors import InputError, suggest_closest_match
from ledger.names import require_unused
from ledger.source_details import DatasetDetails, JsonObject, SourceDetails, SyntheticDetails, decode_details
from ledger.source_details import SourceKind as SourceKind
from ledger.transaction import Transaction, as_json

# Key prefixes in `inputs`. Any other prefix is a source's kind.
TRAINING_PREFIX = "training:"
FITTED_PREFIX = "fitted:"
CONFIRMED_PREFIX = "confirmed:"
MAP_PREFIX = "map:"
REAL_PREFIX = "real:"
SYNTHETIC_PREFIX = "synthetic:"
COMPONENT_PREFIX = "component:"
# The details that are hashed into the digest, as they change a source's content or its permitted use.
_DIGEST_FIELDS = ("label_digest", "unlabelled", "points", "seed", "inputs", "aliases")


class SourceFile(NamedTuple):
    key: str  # a frame id, or "view/class" for detections
    object: str
    size: int  # number of points, boxes or bytes
    path: str | None = None  # set if the file is read in place; relative if inside the workspace


class Source(NamedTuple):
    id: int
    name: str
    kind: SourceKind
    digest: str
    details: SourceDetails

    def get_details[T: SourceDetails](self, details_type: type[T]) -> T:
        """Return the details narrowed to `details_type`, which must match the source's kind."""
        if not isinstance(self.details, details_type):
            raise TypeError(f"Source '{self.name}' of kind '{self.kind}' has no {details_type.__name__}.")
        return self.details

    @property
    def inputs(self) -> dict[str, str]:
        """The digest of every direct or indirect ancestor source, by `kind:name`."""
        return dict(self.details.inputs or {})

    @property
    def disclosure(self) -> list[str]:
        return list(self.details.disclosure or [])

    @property
    def made_by(self) -> JsonObject | None:
        """The settings of the command that generated this source, or None if it was not generated."""
        return self.details.made_by if isinstance(self.details, SyntheticDetails) else None

    @property
    def is_split(self) -> bool:
        return isinstance(self.details, DatasetDetails) and self.details.selection is not None


def get_input_digests(source: Source) -> dict[str, str]:
    """Return the `inputs` of anything derived from `source`: the source itself and its ancestors."""
    return merge_inputs({f"{source.kind}:{source.name}": source.digest}, source.inputs)


def select_real_inputs(inputs: Mapping[str, str]) -> dict[str, str]:
    """Return the real sources in `inputs`, which the gate must still allow."""
    return {name: digest for name, digest in inputs.items() if name.startswith(REAL_PREFIX)}


def select_synthetic_inputs(inputs: Mapping[str, str]) -> dict[str, str]:
    """Return the synthetic datasets in `inputs`."""
    return {name: digest for name, digest in inputs.items() if name.startswith(SYNTHETIC_PREFIX)}


def select_training_inputs(inputs: Mapping[str, str]) -> dict[str, str]:
    """Return a detector's training datasets in `inputs`, which must still pass the gate as synthetic."""
    return {name: digest for name, digest in inputs.items() if name.startswith(TRAINING_PREFIX)}


def merge_inputs(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """Return the union of two `inputs`. A name with two different digests gets a suffix for the second."""
    inputs = dict(first)
    for name, digest in second.items():
        inputs[name if inputs.get(name, digest) == digest else f"{name}@{digest[:8]}"] = digest
    return inputs


def add_source(
    ledger: Transaction,
    name: str,
    kind: SourceKind,
    origin: str,
    source_files: Sequence[SourceFile],
    details: SourceDetails,
) -> tuple[Source, bool]:
    """Return the source and whether it is new. Adding the same content under the same name is a no-op."""
    fields = msgspec.to_builtins(details)
    content = [kind, fields.get("columns"), [(file.key, file.object) for file in source_files]]
    content += [{key: fields[key]} for key in _DIGEST_FIELDS if key in fields]
    digest = compute_digest(as_json(content).encode())
    existing = get_current_sources(ledger).get(name)
    if existing and get_source_files(ledger, existing) == list(source_files) and existing.digest == digest:
        return existing, False
    require_unused(ledger, name)
    # Decode before inserting, so that a row that cannot be read back is never stored.
    source = _decode_row(ledger.get_next_id("sources"), name, kind, digest, as_json(fields))
    row = {"id": source.id, "name": name, "kind": kind, "digest": digest, "details": fields, "origin": origin}
    ledger.append_rows("sources", [row])
    rows = [
        {"source_id": source.id, "position": index, **file._asdict()}
        for index, file in enumerate(source_files)
    ]
    ledger.insert_rows("source_files", rows)
    return source, True


def get_current_sources(ledger: Transaction) -> dict[str, Source]:
    return {source.name: source for source in _select_sources(ledger, "current_sources ORDER BY id")}


def get_all_sources(ledger: Transaction) -> list[Source]:
    """Return all sources, including superseded ones, oldest first."""
    return _select_sources(ledger, "sources ORDER BY id")


def get_source_by_name(ledger: Transaction, name: str, *kinds: SourceKind) -> Source:
    sources = get_current_sources(ledger)
    if (source := sources.get(name)) is None or source.kind not in kinds:
        candidates = [other.name for other in sources.values() if other.kind in kinds]
        raise InputError(
            f"No {' or '.join(kinds)} source is called '{name}'. {suggest_closest_match(name, candidates)}"
        )
    return source


def find_sources_by_digests(ledger: Transaction, digests: Iterable[str]) -> list[Source]:
    """Return the latest source with each digest, superseded or not. Unknown digests are skipped."""
    matches = (_select_sources(ledger, "sources WHERE digest = ? ORDER BY id", digest) for digest in digests)
    return [sources[-1] for sources in matches if sources]


def find_source_by_digest_prefix(ledger: Transaction, digest_prefix: str) -> Source | None:
    return next(
        reversed(_select_sources(ledger, "sources WHERE starts_with(digest, ?) ORDER BY id", digest_prefix)),
        None,
    )


def _select_sources(ledger: Transaction, from_clause: str, *parameters: str) -> list[Source]:
    rows = ledger.fetch_rows(f"SELECT id, name, kind, digest, details FROM {from_clause}", *parameters)
    return [_decode_row(*row) for row in rows]


def _decode_row(source_id: int, name: str, kind: SourceKind, digest: str, details: str) -> Source:
    return Source(source_id, name, kind, digest, decode_details(kind, details))


def get_source_files(ledger: Transaction, source: Source) -> list[SourceFile]:
    query = "SELECT key, object, size, path FROM source_files WHERE source_id = ? ORDER BY position"
    return [SourceFile(*row) for row in ledger.fetch_rows(query, source.id)]


def is_name_superseded_since(ledger: Transaction, name: str, source: Source) -> bool:
    """Return whether a source or submission called `name` was superseded after `source` was imported."""
    query = """
        SELECT 1 FROM supersessions JOIN (
            SELECT 'source' AS kind, id AS record_id, name FROM sources
            UNION ALL SELECT 'submission', id, name FROM submissions
        ) USING (kind, record_id)
        WHERE name = ? AND created_at > (SELECT created_at FROM sources WHERE id = ?)"""
    return bool(ledger.fetch_rows(query, name, source.id))
