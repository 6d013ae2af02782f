"""The 2D backbone: sequential blocks, whose outputs are resampled to one size and concatenated."""

import torch
from torch import Tensor, nn

from engine.detector.layers import add_norm_and_relu, make_conv3x3_block
from engine.detector.schema import BackboneConfig


class Backbone(nn.Module):
    """OpenPCDet's BaseBEVBackbone."""

    def __init__(self, config: BackboneConfig, in_channels: int) -> None:
        super().__init__()
        self.blocks, self.deblocks = nn.ModuleList(), nn.ModuleList()
        for block_index, out_channels in enumerate(config.num_filters):
            # Identity replaces OpenPCDet's padding layer: same state-dict keys, but no copy.
            layers = [
                nn.Identity(),
                *make_conv3x3_block(in_channels, out_channels, config.layer_strides[block_index]),
            ]
            for _ in range(config.layer_nums[block_index]):
                layers += make_conv3x3_block(out_channels, out_channels)
            self.blocks.append(nn.Sequential(*layers))
            self.deblocks.append(
                nn.Sequential(*add_norm_and_relu(_make_resampling_conv(config, block_index)))
            )
            in_channels = out_channels

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = []
        for block, deblock in zip(self.blocks, self.deblocks, strict=True):
            features = block(features)
            feature_maps.append(deblock(features))
        return torch.cat(feature_maps, dim=1)


def _make_resampling_conv(config: BackboneConfig, block_index: int) -> nn.Conv2d | nn.ConvTranspose2d:
    in_channels, out_channels = config.num_filters[block_index], config.num_upsample_filters[block_index]
    stride = config.upsample_strides[block_index]
    if stride < 1 or (stride == 1 and config.use_conv_for_no_stride):
        return nn.Conv2d(in_channels, out_channels, round(1 / stride), round(1 / stride), bias=False)
    return nn.ConvTranspose2d(in_channels, out_channels, int(stride), int(stride), bias=False)
