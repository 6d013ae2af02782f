"""A labelled split substituted for the test frames, so that stages run on it as in a build."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from engine.datasets.dataset import Dataset, open_dataset
from engine.datasets.imports.detections import find_imported_view
from engine.experiments.analysis.replay import SplitBoxProvider
from engine.experiments.analysis.split_detections import SplitDetections
from engine.experiments.analysis.split_frames import SplitFrameProvider
from engine.geometry.device import Device, choose_device
from engine.geometry.views import View
from engine.submission.build.class_part import check_stage_order, run_class_stages
from engine.submission.build.context import BuildContext
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.stage_cache import InMemoryStageCache
from engine.utils.arguments import to_name_list
from engine.workspace.name_resolution import Origin, format_pinned_name
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.errors import InputError, format_truncated_list
from ledger.analyses import SplitUse
from ledger.sources import get_input_digests, select_training_inputs
from ledger.submissions import Submission

MAX_FRAMES = 2000  # the clouds are held in memory, about 2 MB each


class EvaluationSplit:
    """A split with its ground truth, and a build context whose frames and boxes are the split's."""

    def __init__(self, workspace: Workspace, dataset: Dataset, device: Device) -> None:
        self.dataset, self.name, self.track = dataset, dataset.name, workspace.track
        self.pinned_name = format_pinned_name(dataset.name, dataset.source.digest)
        context = BuildContext.from_workspace(workspace, dataset.gate, device)
        self.log = context.log
        self.log.add_input_digests(get_input_digests(dataset.source))
        self.frames = SplitFrameProvider(dataset, self.track, self.log)
        self.frame_ids = self.frames.frame_ids
        context = replace(context, frames=self.frames, cache=InMemoryStageCache(workspace))
        self.detections = SplitDetections(context, dataset)
        self.resolver = replace(context.resolver, find_split_detections=self.detections.find_model)
        self._boxes = SplitBoxProvider(replace(context, resolver=self.resolver), self.detections)
        self.context = self._boxes.context
        self.labels = self.frames.load_labels()
        # A twin also labels fully occluded actors, so drop those. The server counts every real label.
        self.truth = {
            class_name: boxes
            if dataset.is_real
            else boxes.select_rows(self.context.clouds.count_points(boxes) > 0)
            for class_name, boxes in self.labels.items()
        }

    def to_split_use(self, *, fitted: bool = False) -> SplitUse:
        return SplitUse(self.name, self.dataset.source.digest, fitted)

    def select_classes(self, requested: Sequence[str] | str = ()) -> list[str]:
        """Return the requested classes, or by default all scored classes that have labels in the split."""
        requested_classes = [*dict.fromkeys(map(self.track.resolve_class, to_name_list(requested)))]
        classes = requested_classes or self.resolver.history.get_classes_with_truth()
        labelled_classes = [class_name for class_name in classes if len(self.truth[class_name])]
        if missing := [class_name for class_name in classes if class_name not in labelled_classes]:
            if requested_classes or not labelled_classes:
                raise InputError(
                    f"'{self.name}' has no {format_truncated_list(missing, 10)} label. Use another split."
                )
            self.log.add_note(
                f"'{self.name}' has no {format_truncated_list(missing, 10)} label, so it was skipped."
            )
        return labelled_classes

    def run_pipeline(self, class_name: str, pipeline: Pipeline) -> Boxes:
        if pipeline.origin is None:
            return Boxes.create_empty()
        check_stage_order(pipeline.recipe)
        result = run_class_stages(self.context, class_name, pipeline.recipe, pipeline.origin)
        self.log.add_input_digests(result.input_digests)
        if self.dataset.source.digest in select_training_inputs(result.input_digests).values():
            self.log.add_note(
                f"'{pipeline.origin.name}' was trained on '{self.name}', which inflates its AP."
            )
        return result.boxes

    def get_submission_pipeline(self, submission: Submission, class_name: str) -> Pipeline:
        """Return the pipeline of a submission's class, reconstructed from its lineage."""
        if class_name in submission.parts:
            self.context.lineage.require_part(submission, class_name)
        return self._boxes.replay_class(submission, class_name).pipeline

    def has_view(self, origin: Origin, view: View) -> bool:
        """Return whether `origin` has `view` both on this split and on the test frames."""
        if view == "id" or isinstance(origin, Submission):
            return view == "id"
        return origin.kind == "detector" or all(
            find_imported_view(source, view)
            for source in (origin, self.detections.require_source(origin.name))
        )


@contextmanager
def open_evaluation_split(
    workspace: Workspace, split: str, device: str = "auto"
) -> Iterator[EvaluationSplit]:
    """Open a split and check every frame against the current gate, including cached frames."""
    resolved_device = choose_device(device)
    with open_dataset(workspace, split, "validation") as dataset:
        dataset.require_labels("an analysis")
        if (frame_count := len(dataset.labelled_frames)) > MAX_FRAMES:
            raise InputError(
                f"'{split}' has {frame_count:,} labelled frames, but the limit is {MAX_FRAMES:,}. "
                f"Run `engine dataset split {split} --name NAME --every {-(-frame_count // MAX_FRAMES)}`."
            )
        if not dataset.is_real:
            dataset.require_no_real_points()
        yield EvaluationSplit(workspace, dataset, resolved_device)
