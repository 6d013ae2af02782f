"""The PointPillars network, whose state dict has OpenPCDet's keys and shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from engine.detector.backbone import Backbone
from engine.detector.encoder import PillarEncoder
from engine.detector.heads import HeadOutput, MultiHead, SingleHead
from engine.detector.pillars import Pillars
from engine.detector.schema import DetectorConfig


class PointPillars(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        model = config.model
        self.register_buffer("global_step", torch.zeros(1, dtype=torch.int64))
        self.vfe = PillarEncoder(model.vfe, config.data_config)
        self.backbone_2d = Backbone(model.backbone_2d, model.map_to_bev.num_bev_features)
        head_type = MultiHead if model.dense_head.is_multi else SingleHead
        self.dense_head = head_type(model.dense_head, sum(model.backbone_2d.num_upsample_filters))

    def move_to_device(self, device: torch.device | str) -> None:
        """Move to `device`, channels-last except for the 1 x 1 heads, which are used as matrices."""
        self.to(device)
        for module in (self.backbone_2d, self.dense_head.shared_conv):
            module.to(memory_format=torch.channels_last)

    def extract_features(self, frames: Sequence[Pillars]) -> Tensor:
        """Return the (B, channels, rows, columns) input of the predictors."""
        features: Tensor = self.dense_head.shared_conv(self.backbone_2d(self.vfe(frames)))
        return features

    def forward(self, frames: Sequence[Pillars]) -> list[HeadOutput]:
        """Return each head's predictions for every anchor."""
        features = self.extract_features(frames)
        return [predictor(features) for predictor in self.dense_head.predictors]
