"""`engine align`: applies a submission's frame transforms to a training dataset."""

from pathlib import Path

from engine.alignment.fit import AlignmentFit
from engine.alignment.labelled_transforms import transform_labelled_frame
from engine.datasets.dataset import Dataset, open_dataset
from engine.experiments.realism.subject import resolve_frames_plan
from engine.geometry.device import CPU
from engine.simulation.output import GeneratedFrame, GenerationJob, GenerationResult, generate_dataset
from engine.structures.frames import Transform
from engine.structures.labels import Labels
from engine.submission.build.context import BuildContext
from engine.submission.results.representation import ALIGN_COMMAND
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from ledger.alignments import Alignment, find_alignments, get_alignment_digests, to_alignment_inputs
from ledger.names import check_name
from ledger.sources import (
    REAL_PREFIX,
    get_input_digests,
    merge_inputs,
    select_real_inputs,
    select_synthetic_inputs,
)


def align_dataset(
    workspace: Workspace,
    dataset: str,
    name: str,
    *,
    like: str | Path = "recommended",
    out: str | Path | None = None,
    jobs: int | None = None,
) -> GenerationResult:
    """Align `dataset` with the fits of `like`, a recipe or a submission. Stored fits are reused."""
    check_name(name)
    with open_dataset(workspace, dataset, "alignment") as source_dataset:
        source_dataset.require_synthetic("alignment")
        source_dataset.require_all_labelled(
            "Import the directory that contains both the clouds and their labels."
        )
        frame_inputs = resolve_frames_plan(
            BuildContext.from_workspace(workspace, source_dataset.gate, CPU), like
        ).input_digests
        missing_alignments = _find_missing_alignments(workspace, source_dataset, frame_inputs, str(like))
        inputs = merge_inputs(get_input_digests(source_dataset.source), select_real_inputs(frame_inputs))
        fits = (
            AlignmentFit.decode(workspace.store.read_object(alignment.object))
            for alignment in missing_alignments
        )
        transforms = [transform for fit in fits for transform in fit.distribution_transforms]

        def align_frame(frame: str) -> GeneratedFrame:
            return GeneratedFrame(
                *transform_labelled_frame(
                    transforms,
                    source_dataset.load_cloud(frame),
                    source_dataset.load_labels(frame) or Labels.from_arrays(),
                ),
                {},
            )

        notes = []
        if {*inputs.values()}.isdisjoint(select_synthetic_inputs(frame_inputs).values()):
            notes.append(
                f"The ledger has no link between the frames of '{like}' and "
                f"'{dataset}'. The fit applies only to frames of the same twin, in the same coordinates."
            )
        settings = {"command": ALIGN_COMMAND, "dataset": dataset, "transforms": [*map(str, transforms)]}
        disclosure = [*source_dataset.source.disclosure, _format_disclosure(transforms, frame_inputs)]
        inputs |= to_alignment_inputs(get_alignment_digests(frame_inputs))
        job = GenerationJob(
            source_dataset.frames,
            align_frame,
            settings,
            None,
            inputs=inputs,
            disclosure=disclosure,
            description="Aligning",
        )
        return generate_dataset(workspace, name, job, out=out, jobs=jobs, check=lambda _: notes)


def _find_missing_alignments(
    workspace: Workspace, source_dataset: Dataset, frame_inputs: dict[str, str], like: str
) -> list[Alignment]:
    """Return the alignments of `like` that have not been applied to the dataset yet, in order."""
    required_digests, applied_digests = (
        get_alignment_digests(frame_inputs),
        get_alignment_digests(source_dataset.source.inputs),
    )
    if not select_synthetic_inputs(frame_inputs):
        raise InputError(
            f"The frames of '{like}' come from a zip with no recorded lineage. Give --like a recipe "
            "whose frames come from the twin."
        )
    if not required_digests:
        raise InputError(
            f"The frames of '{like}' are not aligned. Train on '{source_dataset.name}' as it is."
        )
    if applied_digests == required_digests:
        raise InputError(f"'{source_dataset.name}' is already aligned like '{like}'. Train on it as it is.")
    if applied_digests != required_digests[: len(applied_digests)]:
        raise InputError(
            f"'{source_dataset.name}' is already aligned with other fits. "
            "Give the dataset that it derives from."
        )
    with workspace.database.read() as ledger:
        stored = [
            find_alignments(ledger, "digest", digest) for digest in required_digests[len(applied_digests) :]
        ]
    if not all(stored):
        raise InputError(
            f"The fit of '{like}' is not in this ledger. Give --like its recipe, to fit it again."
        )
    return [
        next(
            (alignment for alignment in matches if not workspace.store.find_fault(alignment.object)),
            matches[0],
        )
        for matches in stored
    ]


def _format_disclosure(transforms: list[Transform], frame_inputs: dict[str, str]) -> str:
    real_names = format_truncated_list(
        [f"'{key.removeprefix(REAL_PREFIX).partition('@')[0]}'" for key in select_real_inputs(frame_inputs)],
        10,
    )
    return (
        f"Training frames were aligned by a fit that rests on real frames of {real_names}. Each was "
        f"{'; '.join(map(str, transforms))}. Labelled objects moved as rigid bodies, and kept their points."
    )
