"""The check that a submission's frames represent its training data, as the rules require."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from guards.errors import format_truncated_list
from guards.track import FRAMES
from ledger.alignments import (
    find_alignments,
    get_alignment_digests,
    get_lineage_alignments,
    select_traceable_lineages,
)
from ledger.components import Lineage, get_lineages
from ledger.sources import (
    Source,
    find_sources_by_digests,
    get_input_digests,
    select_synthetic_inputs,
    select_training_inputs,
)
from ledger.submissions import Submission
from ledger.transaction import Transaction

ALIGN_COMMAND = "align"


class Representation(msgspec.Struct, frozen=True):
    represents: bool | None  # None if the ledger has too little information
    statement: str
    transforms: list[str] = []  # the transforms applied to each frame
    to_align: list[str] = []  # training datasets that lack only those transforms


class _DatasetSignature(NamedTuple):
    """A dataset's scene sources and alignments. Splitting, selection and subsampling change neither."""

    scene_sources: set[str]  # digests of the datasets that generated or modified the scenes
    reimported: set[str]  # the subset that was exported and imported again, possibly modified
    alignments: list[str]

    def is_possible_match(self, other: "_DatasetSignature") -> bool:
        """Return whether the two are equal, apart from re-imported datasets."""
        return (self.scene_sources - self.reimported, self.alignments) == (
            other.scene_sources - other.reimported,
            other.alignments,
        )


def check_representation(ledger: Transaction, submission: Submission) -> Representation:
    if not (lineages := select_traceable_lineages(get_lineages(ledger, submission.parts[FRAMES].id))):
        return _create_unknown_result("the frames come from a zip with no recorded lineage", [])
    trained_on = {
        part: {
            digest
            for lineage in get_lineages(ledger, component.id)
            for digest in select_training_inputs(lineage.inputs).values()
        }
        for part, component in submission.parts.items()
        if part != FRAMES and component.size
    }
    datasets = find_sources_by_digests(ledger, sorted(set().union(*trained_on.values())))
    # A component can have several lineages, all valid, so one that represents the data suffices.
    results = [_evaluate_lineage(ledger, lineage, trained_on, datasets) for lineage in lineages]
    return max(results, key=lambda result: bool(result.represents))


def _create_unknown_result(cause: str, transforms: list[str]) -> Representation:
    statement = f"The ledger cannot tell whether the frames represent the training data: {cause}."
    if transforms:
        statement += " They do only if the training data was changed as they were."
    return Representation(None, statement, transforms)


def _evaluate_lineage(
    ledger: Transaction, lineage: Lineage, trained_on: dict[str, set[str]], datasets: list[Source]
) -> Representation:
    """Evaluate one lineage: every class must be trained on a dataset with the frames' signature."""
    frames_signature, transforms = (
        _compute_signature(ledger, lineage.inputs, get_lineage_alignments(lineage)),
        [],
    )
    for digest in frames_signature.alignments:
        stored = find_alignments(ledger, "digest", digest)
        transforms += stored[0].summary if stored else ["aligned by a fit that this ledger does not contain"]
    signatures = {
        dataset.digest: _compute_signature(
            ledger, get_input_digests(dataset), get_alignment_digests(dataset.inputs)
        )
        for dataset in datasets
    }

    def format_names(digests: set[str]) -> str:
        return format_truncated_list(
            [f"'{dataset.name}'" for dataset in datasets if dataset.digest in digests], 10
        )

    matching = {digest for digest, signature in signatures.items() if signature == frames_signature}
    possibly_matching = {
        digest for digest, signature in signatures.items() if signature.is_possible_match(frames_signature)
    }
    unmatched = {part: digests for part, digests in trained_on.items() if not digests & matching}
    if mismatched_parts := [
        part
        for part, digests in unmatched.items()
        if digests and digests <= signatures.keys() - possibly_matching
    ]:
        training_digests = set().union(*(trained_on[part] for part in mismatched_parts))
        same_scenes = {
            digest
            for digest in training_digests
            if signatures[digest].scene_sources == frames_signature.scene_sources
        }
        if not same_scenes:
            names = format_names(training_digests)
            cause = f"they come from '{lineage.source}', and the detector was trained on {names}"
        elif frames_signature.alignments:
            cause = f"they were aligned in a way that {format_names(same_scenes)} was not"
        else:
            cause = f"{format_names(same_scenes)} was aligned, and they were not"
        scope = (
            f" of {format_truncated_list(mismatched_parts, 10)}"
            if len(mismatched_parts) < len(trained_on)
            else ""
        )
        unaligned_names = [
            dataset.name
            for dataset in datasets
            if dataset.digest in same_scenes and not signatures[dataset.digest].alignments
        ]
        return Representation(
            False,
            f"The frames do not represent the training data{scope}: {cause}.",
            transforms,
            unaligned_names,
        )
    if unmatched or not trained_on:
        training_digests = set().union(*unmatched.values())
        if training_digests & possibly_matching:
            names = format_names(training_digests & possibly_matching)
            cause = f"they and {names} have one origin, but one was imported again since"
        elif training_digests:
            cause = "the training data is in another workspace"
        else:
            subject = (
                f"the boxes of {format_truncated_list([*unmatched], 10)}" if datasets else "the detections"
            )
            cause = f"{subject} carry no record of any training data"
        return _create_unknown_result(cause, transforms)
    alignment_text = "aligned by the same fit" if frames_signature.alignments else "and neither was aligned"
    names = format_names(matching)
    statement = f"The frames represent the training data: they have the scenes of {names}, {alignment_text}."
    if other_digests := signatures.keys() - matching:
        statement += f" Training also used {format_names(other_digests)}, from which they differ."
    return Representation(True, statement, transforms)


def _compute_signature(
    ledger: Transaction, inputs: Mapping[str, str], alignments: list[str]
) -> _DatasetSignature:
    scene_sources = set(select_synthetic_inputs(inputs).values())
    reimported = set()
    for source in find_sources_by_digests(ledger, sorted(scene_sources)):
        command = (source.made_by or {}).get("command")
        if source.is_split or command == ALIGN_COMMAND:
            scene_sources.remove(source.digest)
        elif command is None and select_synthetic_inputs(source.inputs):
            reimported.add(source.digest)
    return _DatasetSignature(scene_sources, reimported, alignments)
