"""Integrity check: every file that the ledger references is unchanged, and every foreign key resolves."""

import shlex
from collections import defaultdict
from typing import NamedTuple

import msgspec

from guards.errors import format_truncated_list
from ledger.components import get_lineages
from ledger.database import Database
from ledger.sources import find_sources_by_digests, get_current_sources
from ledger.store import Store, find_file_fault
from ledger.transaction import Transaction

# Every file that the ledger references. A backup copies these, and a clean-up keeps them.
_FILE_USES_QUERY = """
SELECT object, path, CASE WHEN path IS NULL THEN 'source' WHEN details ->> 'made_by' IS NULL THEN 'indexed'
    ELSE 'generated' END, 'source ' || name, digest
FROM source_files JOIN sources ON id = source_id WHERE path IS NULL OR id IN (SELECT id FROM current_sources)
UNION SELECT details ->> 'labels', NULL, 'source', 'the labels of source ' || name, digest FROM sources
WHERE (details ->> 'labels') IS NOT NULL
UNION SELECT object, NULL, 'component',
    components.part || ' of ' || coalesce('submission ' || name, 'no submission'), components.id
FROM components
LEFT JOIN submission_parts ON component = components.id
LEFT JOIN submissions ON submissions.id = submission_id
UNION SELECT zip_object, NULL, 'zip', 'the zip of submission ' || name, zip_sha256 FROM submissions
WHERE zip_object IS NOT NULL
UNION SELECT trace, NULL, 'trace', 'the trace of frames built from ' || source, component FROM lineage
WHERE trace IS NOT NULL
UNION SELECT object, NULL, 'fit', 'the fit of frames stages on ' || source, digest FROM alignments
UNION SELECT object, NULL, 'fingerprints', 'the fingerprints of ' || coalesce(name, 'forbidden frames'), NULL
FROM fingerprint_sets LEFT JOIN sources ON id = source_id
ORDER BY ALL
"""
_AFFECTED_SUBMISSIONS_QUERY = """
SELECT name FROM current_submissions WHERE zip_sha256 = $1 OR id IN (
    SELECT submission_id FROM submission_parts JOIN lineage USING (component)
    WHERE component = $1 OR contains(inputs::VARCHAR, $1)
) ORDER BY id
"""
_ORIGIN_SUBMISSIONS_QUERY = """
SELECT name, zip_object FROM submissions JOIN submission_parts ON id = submission_id
WHERE component = ? AND how IN ('imported', 'built', 'fallback') ORDER BY id
"""
_REMEDIES = {
    "source": "It can be made again: repeat the command that made the source, with the same files and name.",
    "indexed": "It cannot be rebuilt: put the original back, or import the directory again under a new name.",
    "generated": "It can be made again: repeat the command that generated the dataset.",
    "zip": "It cannot be rebuilt: import the original zip again, under the same name.",
    "trace": "It can be rebuilt: build those frames again.",
    "fit": "It can be rebuilt: the next build with those stages fits it again.",
    "fingerprints": "They can be made again: repeat that import, or `engine guard fingerprint`. If several "
    "sets are damaged, start with the test clouds, and go on even if that ends in an error about another "
    "set.",
}
_FOREIGN_KEYS = (
    ("source_files", "source_id", "sources"),
    ("lineage", "component", "components"),
    ("submissions", "base_id", "submissions"),
    ("submission_parts", "submission_id", "submissions"),
    ("submission_parts", "component", "components"),
    ("uploads", "submission_id", "submissions"),
    ("measurements", "upload_id", "uploads"),
    ("measurements", "component", "components"),
    ("attributions", "upload_id", "uploads"),
    ("drafts", "submission_id", "submissions"),
    ("drafts", "against_id", "submissions"),
    ("superseded_analyses", "analysis_id", "analyses"),
    ("analysis_splits", "analysis_id", "analyses"),
    ("local_measurements", "analysis_id", "analyses"),
    ("local_measurements", "component", "components"),
    ("hypotheses", "analysis_id", "analyses"),
    ("hypothesis_components", "hypothesis_id", "hypotheses"),
    ("hypothesis_components", "component", "components"),
)


class FileUse(NamedTuple):
    kind: str
    description: str
    subject: str | None  # the digest of the file's owner, as submissions and lineage refer to it


class ReferencedFile(NamedTuple):
    object: str
    path: str | None  # set for a file that is indexed in place, outside the store


class DamagedFiles(msgspec.Struct, frozen=True):
    files: list[str]
    fault: str
    holds: list[str]
    affects: list[str]  # the submissions that contain it, or were built from it
    remedy: str

    def __str__(self) -> str:
        verb, contents_prefix = ("is", "It holds") if len(self.files) == 1 else ("are", "They hold")
        affects = (
            f" That affects {format_truncated_list(self.affects)}, but no recorded score."
            if self.affects
            else ""
        )
        return (
            f"{format_truncated_list(self.files, 3)} {verb} {self.fault}. "
            f"{contents_prefix} {format_truncated_list(self.holds)}.{affects} {self.remedy}"
        )


class IntegrityResult(msgspec.Struct, frozen=True):
    ok: bool
    files: int
    problems: list[str]
    damaged: list[DamagedFiles]


def get_referenced_files(ledger: Transaction) -> dict[ReferencedFile, list[FileUse]]:
    uses = defaultdict(list)
    for name, path, *use in ledger.fetch_rows(_FILE_USES_QUERY):
        uses[ReferencedFile(name, path)].append(FileUse(*use))
    return uses


def check_integrity(database: Database, store: Store) -> IntegrityResult:
    problems = []
    with database.read() as ledger:
        uses = get_referenced_files(ledger)
        for table, column, target in _FOREIGN_KEYS:
            query = f"SELECT count(*) FROM {table} WHERE {column} NOT IN (SELECT id FROM {target})"
            if dangling_count := ledger.fetch_rows(f"{query} AND {column} IS NOT NULL")[0][0]:
                problems.append(f"{dangling_count} rows of {table} name a {column} that {target} lacks.")
        ledger.read_every_row()
    damaged_paths = defaultdict(list)  # grouped, since a whole dataset can be missing
    for file, file_uses in uses.items():
        path = database.path.parent / file.path if file.path else store.root / file.object
        if fault := find_file_fault(path, file.object):
            damaged_paths[fault, tuple(file_uses)].append(str(path))
    with database.read() as ledger:
        damaged = [
            DamagedFiles(
                files,
                fault,
                [use.description for use in file_uses],
                *_describe_damage(ledger, store, file_uses),
            )
            for (fault, file_uses), files in damaged_paths.items()
        ]
    problems += map(str, damaged)
    return IntegrityResult(not problems, len(uses), problems, damaged)


def _describe_damage(ledger: Transaction, store: Store, uses: tuple[FileUse, ...]) -> tuple[list[str], str]:
    """Return the submissions that a damaged file affects, and the remedy."""
    subjects = dict.fromkeys(use.subject for use in uses if use.subject)
    affected = [
        *dict.fromkeys(
            name
            for subject in subjects
            for (name,) in ledger.fetch_rows(_AFFECTED_SUBMISSIONS_QUERY, subject)
        )
    ]
    if uses[0].kind != "component":
        return affected, _REMEDIES[uses[0].kind]
    for name, zip_object in ledger.fetch_rows(_ORIGIN_SUBMISSIONS_QUERY, uses[0].subject):
        if zip_object is None:
            return affected, _describe_rebuild(ledger, name, uses[0].subject or "")
        if not store.find_fault(zip_object):
            command = shlex.join(
                ["engine", "import", "submission", str(store.root / zip_object), "--name", name]
            )
            return affected, f"It can be rebuilt from the kept zip: `{command}`."
    return (
        affected,
        "It can be made again by the command that first made it, if you have that command's files.",
    )


def _describe_rebuild(ledger: Transaction, submission: str, component_id: str) -> str:
    lineages = [lineage for lineage in get_lineages(ledger, component_id) if lineage.recipe]
    remedy = f"It can be rebuilt: build the recipe of '{submission}' again, which `submissions` holds"
    remedy += f", from '{lineages[0].source}'." if lineages else "."
    input_sources = find_sources_by_digests(
        ledger, [digest for lineage in lineages[:1] for digest in lineage.inputs.values()]
    )
    current_digests = {source.digest for source in get_current_sources(ledger).values()}
    if superseded_names := [
        f"'{source.name}'" for source in input_sources if source.digest not in current_digests
    ]:
        remedy += (
            f" It read {format_truncated_list(superseded_names)}, since superseded: "
            "import the old files under a new name, and use that."
        )
    if not any(lineage.derived for lineage in lineages):
        remedy += " Importing its zip repairs it too."
    return remedy
