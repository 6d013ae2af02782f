"""The classification, box and direction losses. The last two are computed only at positive anchors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from engine.detector.anchors import Anchors
from engine.detector.heads import stack_conv_weights
from engine.detector.network import PointPillars
from engine.detector.pillars import Pillars
from engine.detector.schema import DetectorConfig
from engine.training.schema import LossWeights
from engine.training.targets import AnchorTargets

LOSS_NAMES = ("classification", "box", "direction")
_FOCAL_ALPHA, _SMOOTH_L1_BETA = 0.25, 1 / 9
_MASKED_LOGIT = -30.0  # a logit whose focal loss is negligible


class TrainingSample(NamedTuple):
    pillars: Pillars
    targets: AnchorTargets


class DetectionLoss(nn.Module):
    """A network with its loss, which returns the weighted terms in the order of `LOSS_NAMES`."""

    def __init__(self, network: PointPillars, config: DetectorConfig, weights: LossWeights) -> None:
        super().__init__()
        self.network, self._head, self._weights = network, config.model.dense_head, weights
        heads, label = network.dense_head.predictors, Anchors(config).label
        # Each anchor has consecutive class channels, one of which is the anchor's class.
        anchor_counts = [head.anchors_per_cell for head in heads]
        self._channel_counts = np.repeat(
            [head.conv_cls.out_channels // head.anchors_per_cell for head in heads], anchor_counts
        )
        self._first_channel = np.cumsum(self._channel_counts) - self._channel_counts
        first_label = (
            np.repeat(label[np.cumsum(anchor_counts) - anchor_counts], anchor_counts)
            if self._head.is_separate
            else 0
        )
        self._target_channel = self._first_channel + label - first_label
        self._direction_convs = [head.conv_dir_cls for head in heads if head.conv_dir_cls is not None]
        if not self._head.uses_direction:
            for conv in self._direction_convs:
                conv.requires_grad_(False)

    def forward(self, batch: Sequence[TrainingSample], autocast_dtype: torch.dtype | None = None) -> Tensor:
        """Return the three losses. `autocast_dtype` is the convolutions' dtype under mixed precision."""
        device = next(self.parameters()).device
        with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None):
            features = self.network.extract_features([sample.pillars for sample in batch])
        cell_features = features.permute(0, 2, 3, 1).flatten(0, 2).float()

        targets = [sample.targets for sample in batch]
        anchors_per_frame = len(cell_features) // len(batch) * len(self._channel_counts)
        positive = np.concatenate(
            [target.positive + index * anchors_per_frame for index, target in enumerate(targets)]
        )
        ignored = np.concatenate(
            [target.ignored + index * anchors_per_frame for index, target in enumerate(targets)]
        )
        positive_counts = np.array([len(target.positive) for target in targets])
        frame_weight = (1 / (np.maximum(positive_counts, 1) * len(batch))).astype(np.float32)
        weight = _to_device(device, frame_weight.repeat(positive_counts))

        negative_loss, positive_loss = self._compute_class_losses(cell_features, positive, ignored)
        class_loss = (
            negative_loss.view(len(batch), -1).sum(dim=1) @ _to_device(device, frame_weight)
            + positive_loss @ weight
        )
        box_loss, direction_loss = self._compute_regression_losses(cell_features, positive, targets)
        loss_weights = self._weights
        return torch.stack(
            [
                loss_weights.cls_weight * class_loss,
                loss_weights.loc_weight * box_loss @ weight,
                loss_weights.dir_weight * direction_loss @ weight,
            ]
        )

    def _compute_class_losses(
        self, cell_features: Tensor, positive: NDArray[np.int64], ignored: NDArray[np.int64]
    ) -> tuple[Tensor, Tensor]:
        """Return the focal loss of every channel with target 0, and of each positive's target channel.

        `cell_features` is (batch size * cells, channels). `positive` and `ignored` are flat anchor indices.
        """
        logits = functional.linear(
            cell_features, *stack_conv_weights([head.conv_cls for head in self.network.dense_head.predictors])
        )
        cell, anchor = np.divmod(positive, len(self._channel_counts))
        positive_channels = cell * logits.shape[1] + self._target_channel[anchor]
        cell, anchor = np.divmod(ignored, len(self._channel_counts))
        row, offset = np.nonzero(np.arange(self._channel_counts.max()) < self._channel_counts[anchor, None])
        masked_channels = np.r_[
            positive_channels, (cell * logits.shape[1] + self._first_channel[anchor])[row] + offset
        ]

        logits = logits.flatten()
        negative_logits = logits.index_fill(
            0, _to_device(cell_features.device, masked_channels), _MASKED_LOGIT
        )
        return (1 - _FOCAL_ALPHA) * _compute_focal_loss(negative_logits), _FOCAL_ALPHA * _compute_focal_loss(
            -logits[_to_device(cell_features.device, positive_channels)]
        )

    def _compute_regression_losses(
        self, cell_features: Tensor, positive: NDArray[np.int64], targets: Sequence[AnchorTargets]
    ) -> tuple[Tensor, Tensor]:
        """Return the box loss and the direction loss of each positive anchor."""
        device, anchors_per_cell = cell_features.device, len(self._channel_counts)
        # Without duplicate indices, CUDA accumulates the gradients in a deterministic order.
        unique_cells, inverse = np.unique(positive // anchors_per_cell, return_inverse=True)
        vectors = cell_features.index_select(0, _to_device(device, unique_cells))
        rows = _to_device(device, inverse * anchors_per_cell + positive % anchors_per_cell)

        def predict_positives(convs: Sequence[nn.Conv2d]) -> Tensor:
            outputs = functional.linear(vectors, *stack_conv_weights(convs))
            return outputs.view(-1, outputs.shape[1] // anchors_per_cell).index_select(0, rows)

        target_residuals = _to_device(device, np.concatenate([target.residuals for target in targets]))
        error = (
            predict_positives([head.conv_box for head in self.network.dense_head.predictors])
            - target_residuals
        )
        if self._head.uses_direction or not self._head.is_multi:
            error = torch.cat([error[:, :6], error[:, 6:].sin()], dim=1)
        error = error * error.new_tensor(self._weights.code_weights)
        box_loss = functional.smooth_l1_loss(
            error, torch.zeros_like(error), reduction="none", beta=_SMOOTH_L1_BETA
        )
        if not self._head.uses_direction:
            return box_loss.sum(dim=1), box_loss.new_zeros(len(box_loss))
        bins = _to_device(device, np.concatenate([target.directions for target in targets]))
        return box_loss.sum(dim=1), functional.cross_entropy(
            predict_positives(self._direction_convs), bins, reduction="none"
        )


def _compute_focal_loss(logits: Tensor) -> Tensor:
    """Return the focal loss, with gamma 2, of logits whose target is 0."""
    return logits.sigmoid().square() * functional.softplus(logits)


def _to_device(device: torch.device, array: NDArray[np.generic]) -> Tensor:
    return torch.as_tensor(array, device=device)
