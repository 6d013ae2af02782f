"""Evaluation and comparison of a class's pipelines on one split."""

from collections.abc import Collection

import numpy as np

from engine.datasets.lumpi_labels import FRAMES_PER_SECOND
from engine.experiments.analysis.bootstrap import MIN_BLOCKS, Bootstrap, Gain, assign_time_blocks
from engine.experiments.analysis.evaluation_split import EvaluationSplit
from engine.metrics.detection import MatchResult, match_predictions
from engine.submission.build.pipeline import Pipeline
from guards.boxes import Boxes
from guards.errors import InputError, format_count

_DEFAULT_BLOCK_S = 2.0


class SplitEvaluator:
    def __init__(
        self, eval_split: EvaluationSplit, block_s: float | None = None, excluded_frames: Collection[str] = ()
    ) -> None:
        """`block_s` is the bootstrap block duration in seconds. `excluded_frames` are not scored."""
        if block_s is None:
            block_s = 0 if eval_split.track.simulated else _DEFAULT_BLOCK_S  # practice frames are independent
        if not 0 <= block_s <= 3600:
            raise InputError(f"--block cannot be {block_s}. Give seconds, from 0 to 3600.")
        self.eval_split = eval_split
        self._is_included = np.array([frame not in excluded_frames for frame in eval_split.frame_ids])
        self.truth = {class_name: self._filter_boxes(boxes) for class_name, boxes in eval_split.truth.items()}
        blocks = np.zeros(len(self._is_included), np.int64)
        included_frames = [frame for frame in eval_split.frame_ids if frame not in excluded_frames]
        blocks[self._is_included] = assign_time_blocks(included_frames, block_s * FRAMES_PER_SECOND)
        self._bootstrap = Bootstrap(blocks)
        self.block_count = self._bootstrap.block_count
        if self.block_count < MIN_BLOCKS:
            eval_split.log.add_note(
                f"'{eval_split.name}' spans {format_count(self.block_count, 'block')} of {block_s:g} s, "
                f"too few for an interval. Use a split that spans {MIN_BLOCKS} or more."
            )

    def compute_boxes(self, class_name: str, pipeline: Pipeline) -> Boxes:
        return self._filter_boxes(self.eval_split.run_pipeline(class_name, pipeline))

    def compute_hits(self, class_name: str, pipeline: Pipeline) -> MatchResult:
        return match_predictions(self.compute_boxes(class_name, pipeline), self.truth[class_name])

    def estimate_gain(
        self, class_name: str, before: MatchResult, after: MatchResult, confidence: float = 0.95
    ) -> Gain:
        labelled_blocks = self._bootstrap.count_labelled_blocks(self.truth[class_name])
        if labelled_blocks < MIN_BLOCKS <= self.block_count:
            self.eval_split.log.add_note(
                f"{class_name} is in {format_count(labelled_blocks, 'block')} of '{self.eval_split.name}', "
                "too few for an interval."
            )
        return self._bootstrap.estimate_gain(before, after, self.truth[class_name], confidence)

    def _filter_boxes(self, boxes: Boxes) -> Boxes:
        return boxes if self._is_included.all() else boxes.select_rows(self._is_included[boxes.frame])
