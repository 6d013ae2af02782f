"""Decoding of a feature map to boxes. Every anchor is scored, but only NMS candidates are decoded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from engine.detector.anchors import Anchors, apply_direction_bins, decode_boxes
from engine.detector.heads import Predictor, stack_conv_weights
from engine.detector.schema import DetectorConfig
from engine.geometry.device import Device
from engine.geometry.suppression import apply_nms


class _NmsGroup(NamedTuple):
    """The anchors that take part in one NMS run."""

    first_anchor: int
    score: Tensor  # (anchors, cells)
    label: Tensor  # (anchors, cells)


class _MergedConvs:
    """Several 1 x 1 convolutions, applied as one matrix product."""

    def __init__(self, convs: Sequence[nn.Conv2d]) -> None:
        self._weight, self._bias = (tensor.detach() for tensor in stack_conv_weights(convs))

    def __call__(self, cell_features: Tensor) -> Tensor:
        """Return the (out channels, cells) outputs for (cells, in channels) feature vectors."""
        outputs = torch.addmm(self._bias[:, None], self._weight, cell_features.T)
        # NaN fails every threshold, so it would look like a frame without objects.
        if outputs.numel() and not torch.stack(outputs.aminmax()).isfinite().all():
            raise FloatingPointError("predictions that are not finite")
        return outputs


class BoxDecoder:
    def __init__(self, config: DetectorConfig, heads: Sequence[Predictor], device: Device) -> None:
        self._head, self._post_processing = config.model.dense_head, config.model.post_processing
        self._heads, self._device = heads, device
        self._anchors, self._anchors_per_cell = Anchors(config), sum(head.anchors_per_cell for head in heads)
        self._class_layer = _MergedConvs([head.conv_cls for head in heads])
        self._box_layer = _MergedConvs([head.conv_box for head in heads])
        directions = [head.conv_dir_cls for head in heads if head.conv_dir_cls is not None]
        self._direction_layer = _MergedConvs(directions) if self._head.uses_direction else None

    def __call__(
        self, features: Tensor
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]:
        """Return boxes, scores and 0-based labels for a (channels, rows, columns) feature map.

        Raise FloatingPointError if a prediction or a box is not finite.
        """
        cell_features = features.flatten(1).T
        candidates = [
            self._select_candidates(nms_group)
            for nms_group in self._iter_nms_groups(self._class_layer(cell_features).sigmoid_())
        ]
        anchor, cell, score, label = (np.concatenate(column) for column in zip(*candidates, strict=True))
        group = np.repeat(np.arange(len(candidates)), [len(columns[0]) for columns in candidates])
        box = self._decode_candidates(cell_features, anchor, cell)

        settings = self._post_processing.nms_config
        kept = apply_nms(box, score, group, settings.nms_thresh, self._device)
        rank = np.arange(len(kept)) - np.searchsorted(group[kept], group[kept])
        kept = kept[rank < settings.nms_post_maxsize]
        return box[kept], score[kept], label[kept]

    def _iter_nms_groups(self, scores: Tensor) -> Iterator[_NmsGroup]:
        if not self._head.is_separate:
            yield _NmsGroup(0, *torch.unflatten(scores, 0, (self._anchors_per_cell, -1)).max(dim=1))
            return
        first_anchor = 0
        channels = [head.conv_cls.out_channels for head in self._heads]
        for head, head_scores in zip(self._heads, torch.split(scores, channels), strict=True):
            by_class = torch.unflatten(head_scores, 0, (head.anchors_per_cell, -1)).unbind(dim=1)
            for score, label in zip(by_class, head.get_buffer("head_label_indices") - 1, strict=True):
                yield _NmsGroup(first_anchor, score, label.expand_as(score))
            first_anchor += head.anchors_per_cell

    def _select_candidates(
        self, group: _NmsGroup
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64], NDArray[np.int64]]:
        """Return the anchor, cell, score and label of the top anchors. Ties go to the lower index."""
        score = group.score.cpu().numpy().ravel()
        max_candidates = self._post_processing.nms_config.nms_pre_maxsize
        selected = np.flatnonzero(score >= self._post_processing.score_thresh)
        if len(selected) > max_candidates:
            selected = selected[
                score[selected] >= np.partition(score[selected], -max_candidates)[-max_candidates]
            ]
        selected = selected[np.argsort(-score[selected], kind="stable")[:max_candidates]]
        anchor, cell = np.divmod(selected, group.score.shape[1])
        label = group.label[torch.from_numpy(anchor), torch.from_numpy(cell)].cpu().numpy()
        return anchor + group.first_anchor, cell, score[selected].astype(np.float64), label

    def _decode_candidates(
        self, cell_features: Tensor, anchor: NDArray[np.int64], cell: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        unique_cells, inverse = np.unique(cell, return_inverse=True)
        vectors = cell_features[torch.from_numpy(unique_cells)]

        def predict_candidates(layer: _MergedConvs) -> NDArray[np.float32]:
            outputs = torch.unflatten(layer(vectors), 0, (self._anchors_per_cell, -1)).cpu().numpy()
            return np.asarray(outputs[anchor, :, inverse])

        box = decode_boxes(self._anchors.get_boxes(anchor, cell), predict_candidates(self._box_layer))
        if self._direction_layer is not None:
            box[:, 6] = apply_direction_bins(box[:, 6], predict_candidates(self._direction_layer), self._head)
        if not np.isfinite(box).all():
            raise FloatingPointError("boxes that are not finite")
        return box
