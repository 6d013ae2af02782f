"""Lookup of the boxes that were imported for a model or a submission on a split."""

from functools import cache, partial

import numpy as np

from engine.datasets.dataset import Dataset
from engine.datasets.imports.detections import LOCAL_DETECTIONS_KIND, format_local_name, with_test_ids
from engine.geometry.views import View
from engine.submission.build.box_provider import get_source_objects, load_view_boxes
from engine.submission.build.context import BuildContext
from guards.boxes import Boxes
from guards.errors import InputError
from ledger.source_details import LocalDetectionsDetails
from ledger.sources import Source, find_sources_by_digests, get_source_files, is_name_superseded_since
from ledger.tables import decode_boxes


class SplitDetections:
    """The detections that were imported for one split, by the name of their model or submission."""

    def __init__(self, context: BuildContext, dataset: Dataset) -> None:
        self._workspace, self._sources, self._dataset = context.workspace, context.resolver.sources, dataset
        self._lineage, self._cache, self._log = context.lineage, context.cache, context.log
        self._get_current_source = cache(self._load_current_source)

    def has_source(self, owner: str) -> bool:
        return self._find_source(owner) is not None

    def find_model(self, name: str) -> Source | None:
        """Return the detections of a model that has not run on the test frames, under the model's name."""
        return self.require_source(name)._replace(name=name) if self.has_source(name) else None

    def require_source(self, owner: str) -> Source:
        """Return the owner's detections and log them as an input. Raise if missing, stale or refused."""
        source = self._get_current_source(owner)
        self._lineage.require_source(source)
        if self._dataset.source.digest not in source.inputs.values():
            self._log.add_note(
                f"The boxes of '{source.name}' were used, though '{self._dataset.name}' may be subsampled "
                "differently."
            )
        self._log.add_input_digests({f"{LOCAL_DETECTIONS_KIND}:{source.name}": source.digest})
        return source

    def load_boxes(self, owner: str, class_name: str, view: View | None = None) -> Boxes:
        """Return one class's boxes, with frame indices into the split's labelled frames."""
        key = "split boxes", owner, class_name, view
        return self._cache.get_object(key, partial(self._read_boxes, owner, class_name, view))

    def _read_boxes(self, owner: str, class_name: str, view: View | None) -> Boxes:
        source = self.require_source(owner)
        frame_ids = source.get_details(LocalDetectionsDetails).frames
        objects = get_source_objects(self._workspace, self._cache, source)
        store, track = self._workspace.store, with_test_ids(self._workspace.track, frame_ids)
        boxes = load_view_boxes(
            source, class_name, view, lambda key: decode_boxes(store.read_object(objects[key]), track)
        )
        split_indices = {frame_id: index for index, frame_id in enumerate(self._dataset.labelled_frames)}
        frame = np.array([split_indices.get(frame_id, -1) for frame_id in frame_ids])[boxes.frame]
        return Boxes.concatenate_by_frame([boxes.replace_columns(frame=frame).select_rows(frame >= 0)])

    def _find_source(self, owner: str) -> Source | None:
        """Return the owner's detections on this split, or else on its nearest parent dataset."""
        parents = [key.partition(":")[2] for key in self._dataset.source.inputs]
        for name in (self._dataset.name, *parents):
            source = self._sources.get(format_local_name(owner, name))
            if source and source.kind == LOCAL_DETECTIONS_KIND:
                return source
        return None

    def _load_current_source(self, owner: str) -> Source:
        split = self._dataset.name
        command = f"`engine import detections FILE --name {owner} --split {split}`"
        if (source := self._find_source(owner)) is None:
            raise InputError(f"'{owner}' has no boxes on '{split}'. Run {command}.")
        with self._workspace.database.read() as ledger:
            is_stale = is_name_superseded_since(ledger, owner, source)
        if is_stale or not self._is_split_covered(source):
            cause = f"for an earlier '{owner}'" if is_stale else f"on other frames than those of '{split}'"
            raise InputError(f"'{source.name}' was imported {cause}. Supersede it, then run {command}.")
        return source

    def _is_split_covered(self, source: Source) -> bool:
        """Return whether `source` covers the split. Compare files: a repaired twin keeps its frame ids."""
        with self._workspace.database.read() as ledger:
            datasets = find_sources_by_digests(ledger, source.inputs.values())
            files = {
                file.key: file.object for dataset in datasets for file in get_source_files(ledger, dataset)
            }
        covered = {(frame, files[frame]) for frame in source.get_details(LocalDetectionsDetails).frames}
        return all(
            (frame_id, self._dataset.files[frame_id].object) in covered
            for frame_id in self._dataset.labelled_frames
        )
