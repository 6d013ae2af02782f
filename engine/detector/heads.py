"""The anchor heads: 1 x 1 convolutions that predict classes, box residuals and directions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.detector.layers import make_conv3x3_block
from engine.detector.schema import AnchorSet, HeadConfig


class HeadOutput(NamedTuple):
    """Maps of shape (B, anchors * n, rows, columns). Channel a * n + j is value j of anchor a."""

    classes: Tensor
    residuals: Tensor
    directions: Tensor | None


class Predictor(nn.Module):
    """The class, box and direction convolutions for the anchors of one or more classes."""

    def __init__(
        self, config: HeadConfig, in_channels: int, anchor_sets: Sequence[AnchorSet], class_count: int
    ) -> None:
        super().__init__()
        self.anchors_per_cell = sum(anchor_set.anchors_per_cell for anchor_set in anchor_sets)
        self.conv_cls = nn.Conv2d(in_channels, self.anchors_per_cell * class_count, 1)
        self.conv_box = nn.Conv2d(in_channels, self.anchors_per_cell * 7, 1)
        bin_count = config.num_dir_bins if config.has_direction else None
        self.conv_dir_cls = (
            nn.Conv2d(in_channels, self.anchors_per_cell * bin_count, 1) if bin_count else None
        )

    def forward(self, features: Tensor) -> HeadOutput:
        directions = None if self.conv_dir_cls is None else self.conv_dir_cls(features)
        return HeadOutput(self.conv_cls(features), self.conv_box(features), directions)


def stack_conv_weights(convs: Sequence[nn.Conv2d]) -> tuple[Tensor, Tensor]:
    """Return the stacked weight matrix and bias of several 1 x 1 convolutions."""
    biases = [conv.bias for conv in convs if conv.bias is not None]
    return torch.cat([conv.weight.flatten(1) for conv in convs]), torch.cat(biases)


class SingleHead(Predictor):
    """OpenPCDet's AnchorHeadSingle."""

    def __init__(self, config: HeadConfig, in_channels: int) -> None:
        anchor_sets = config.anchor_generator_config
        super().__init__(config, in_channels, anchor_sets, len(anchor_sets))
        self.shared_conv = nn.Identity()

    @property
    def predictors(self) -> list[Predictor]:
        return [self]


class MultiHead(nn.Module):
    """The layers of OpenPCDet's AnchorHeadMulti."""

    def __init__(self, config: HeadConfig, in_channels: int) -> None:
        super().__init__()
        shared_channels = config.shared_conv_num_filter
        self.shared_conv = nn.Sequential(
            *(make_conv3x3_block(in_channels, shared_channels) if shared_channels else [])
        )
        self.rpn_heads = nn.ModuleList()
        anchor_sets, first_class = config.anchor_generator_config, 0
        for head in config.rpn_head_cfgs:
            head_sets = anchor_sets[first_class : first_class + len(head.head_cls_name)]
            predictor = Predictor(
                config,
                shared_channels or in_channels,
                head_sets,
                len(head_sets if config.is_separate else anchor_sets),
            )
            predictor.register_buffer("head_label_indices", torch.arange(len(head_sets)) + first_class + 1)
            self.rpn_heads.append(predictor)
            first_class += len(head_sets)

    @property
    def predictors(self) -> list[Predictor]:
        return [head for head in self.rpn_heads if isinstance(head, Predictor)]
