"""The pillar feature network, which encodes pillars as a bird's-eye feature map."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from engine.detector.layers import NORM_EPS, NORM_MOMENTUM
from engine.detector.pillars import Pillars
from engine.detector.schema import DataConfig, VfeConfig


class PointLayer(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, use_norm: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=not use_norm)
        self.norm = nn.BatchNorm1d(out_channels, NORM_EPS, NORM_MOMENTUM) if use_norm else None

    def forward(self, points: Tensor, padding: Tensor, padding_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs before the ReLU, for the (N, C) `points` and for the `padding`.

        `padding` is (1, C) or (pillars, C). One row represents all `padding_counts` empty slots of a pillar.
        """
        weight: Tensor = self.linear.weight
        bias: Tensor = self.linear.bias
        if (norm := self.norm) is not None:
            mean, variance = self._compute_statistics(norm, points, padding, padding_counts)
            scale = norm.weight * torch.rsqrt(variance + norm.eps)
            weight, bias = weight * scale[:, None], norm.bias - mean * scale
        return nn.functional.linear(points, weight, bias), nn.functional.linear(padding, weight, bias)

    def _compute_statistics(
        self, norm: nn.BatchNorm1d, points: Tensor, padding: Tensor, padding_counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs' mean and variance. In training they are derived from the inputs' moments."""
        running_mean, running_variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        if not self.training or not len(points):
            return running_mean, running_variance
        weight, points, padding = self.linear.weight.double(), points.double(), padding.double()
        slot_count = len(points) + padding_counts.sum().double()
        weighted_padding = padding * padding_counts.sum_to_size(len(padding))[:, None]
        mean = weight @ (points.sum(dim=0) + weighted_padding.sum(dim=0)) / slot_count
        second_moments = (points.T @ points + weighted_padding.T @ padding) / slot_count
        variance = ((weight @ second_moments * weight).sum(dim=1) - mean**2).clamp(min=0)
        with torch.no_grad():
            momentum = norm.momentum or NORM_MOMENTUM
            running_mean.lerp_(mean.float(), momentum)
            running_variance.lerp_((variance * slot_count / (slot_count - 1).clamp(min=1)).float(), momentum)
            norm.get_buffer("num_batches_tracked").add_(1)
        return mean.float(), variance.float()


class PillarEncoder(nn.Module):
    """OpenPCDet's PillarVFE and PointPillarScatter, on a flat list of points with no padding."""

    def __init__(self, config: VfeConfig, data: DataConfig) -> None:
        super().__init__()
        self._config, self._data = config, data
        column_count = len(data.point_feature_encoding.columns)
        in_channels = column_count + (6 if config.use_absolute_xyz else 3) + config.with_distance
        *inner_widths, last_width = config.num_filters
        # An inner layer outputs half of its width; the pillar's maximum is the other half.
        widths = zip(
            [in_channels, *inner_widths], [*(width // 2 for width in inner_widths), last_width], strict=True
        )
        self.pfn_layers = nn.ModuleList(PointLayer(*pair, config.use_norm) for pair in widths)

    def forward(self, frames: Sequence[Pillars]) -> Tensor:
        """Return the (B, channels, rows, columns) feature map, channels-last. Rows are y, columns x."""
        device = next(self.parameters()).device
        point_counts = np.concatenate([frame.point_counts for frame in frames])
        padding_counts = torch.as_tensor(self._data.voxels.max_points_per_voxel - point_counts, device=device)
        pillar_indices = torch.as_tensor(np.repeat(np.arange(len(point_counts)), point_counts), device=device)
        points = torch.cat([self._compute_point_features(frame) for frame in frames]).to(device)
        padding = points.new_zeros(1, points.shape[1])  # initially shared by all pillars

        # Half precision would round a coordinate at 40 m to a quarter of a metre.
        with torch.autocast(device.type, enabled=False):
            for layer in self.pfn_layers:
                points, padding = layer(points, padding, padding_counts)
                padding = padding.relu_()
                # A non-negative initial value also applies the ReLU to the points.
                initial = padding * (padding_counts > 0)[:, None]
                maxima = initial.scatter_reduce(0, pillar_indices[:, None].expand_as(points), points, "amax")
                if layer is not self.pfn_layers[-1]:
                    points = torch.cat([points.relu(), maxima[pillar_indices]], dim=1)
                    padding = torch.cat([padding.expand_as(maxima), maxima], dim=1)
        return self._scatter_to_grid(maxima, frames)

    def _compute_point_features(self, frame: Pillars) -> Tensor:
        """Return each point's input features. Sums run on the CPU, where their order is deterministic."""
        xyz, point_counts = frame.points[:, :3], frame.point_counts
        mean = np.add.reduceat(xyz, np.cumsum(point_counts) - point_counts) / point_counts[:, None].astype(
            np.float32
        )
        low, size = np.array([self._data.point_cloud_range[:3], self._data.voxels.voxel_size], np.float32)
        centre = np.pad(frame.cell, ((0, 0), (0, 1))).astype(np.float32) * size + (size / 2 + low)
        features = [
            frame.points if self._config.use_absolute_xyz else frame.points[:, 3:],
            xyz - np.repeat(mean, point_counts, axis=0),
            xyz - np.repeat(centre, point_counts, axis=0),
        ]
        if self._config.with_distance:
            features.append(np.linalg.norm(xyz, axis=1, keepdims=True))
        return torch.from_numpy(np.concatenate(features, axis=1))

    def _scatter_to_grid(self, vectors: Tensor, frames: Sequence[Pillars]) -> Tensor:
        columns, rows, _ = self._data.grid
        cell_indices = np.concatenate(
            [
                (index * rows + frame.cell[:, 1]) * columns + frame.cell[:, 0]
                for index, frame in enumerate(frames)
            ]
        )
        feature_map = vectors.new_zeros(len(frames) * rows * columns, vectors.shape[1])
        feature_map[torch.as_tensor(cell_indices, device=vectors.device)] = vectors
        return feature_map.view(len(frames), rows, columns, -1).permute(0, 3, 1, 2)
