"""Reference implementation of OpenPCDet's PointPillars: padded pillars, unfused layers, all anchors decoded.

It reads a settings dict and a state dict, and shares no code with the engine.
"""

import math

import numpy as np
import shapely
import shapely.affinity
import torch
from torch.nn import functional


def apply_polygon_nms(boxes, scores, threshold):
    """Return the indices kept by greedy NMS. `boxes` is (N, 7), sorted by descending score."""
    shapes = []
    for x, y, _, length, width, _, yaw in boxes:
        shape = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
        shapes.append(shapely.affinity.translate(shapely.affinity.rotate(shape, yaw, use_radians=True), x, y))
    kept = []
    for index, shape in enumerate(shapes):
        kept_shapes = np.array([shapes[other] for other in kept], object)
        intersection = shapely.area(shapely.intersection(kept_shapes, shape))
        if not (intersection / (shapely.area(kept_shapes) + shape.area - intersection) > threshold).any():
            kept.append(index)
    return np.array(kept, np.int64)


class ReferencePointPillars:
    def __init__(self, settings, state, nms=apply_polygon_nms):
        self.data, self.model = settings["DATA_CONFIG"], settings["MODEL"]
        self.state, self.nms = state, nms
        self.head = self.model["DENSE_HEAD"]
        self.is_multi = self.head["NAME"] == "AnchorHeadMulti"
        self.steps = {step["NAME"]: step for step in self.data["DATA_PROCESSOR"]}
        self.voxel_config = self.steps["transform_points_to_voxels"]
        self.range_min, self.range_max = np.array(self.data["POINT_CLOUD_RANGE"], np.float32).reshape(2, 3)
        self.voxel_size = np.array(self.voxel_config["VOXEL_SIZE"], np.float32)
        self.grid = np.round((self.range_max - self.range_min) / self.voxel_size).astype(int).tolist()
        self.anchors = self.make_anchors()
        self.training = False

    @torch.no_grad()
    def detect(self, cloud):
        """Return (N, 7) boxes, (N,) scores and (N,) 0-based labels."""
        logits, residuals, directions = self.predict(
            self.run_backbone(self.compute_bev_features(*self.voxelise_cloud(cloud)))
        )
        return self.suppress_boxes(logits, self.decode_boxes(residuals, directions))

    def voxelise_cloud(self, cloud):
        encoding = self.data["POINT_FEATURE_ENCODING"]
        names = ["x", "y", "z"] + [n for n in encoding["used_feature_list"] if n not in ("x", "y", "z")]
        points = cloud[:, [encoding["src_feature_list"].index(name) for name in names]]
        if "mask_points_and_boxes_outside_range" in self.steps:
            points = points[
                ((points[:, :2] >= self.range_min[:2]) & (points[:, :2] <= self.range_max[:2])).all(axis=1)
            ]
        max_points, max_pillars = (
            self.voxel_config["MAX_POINTS_PER_VOXEL"],
            self.voxel_config["MAX_NUMBER_OF_VOXELS"]["test"],
        )
        pillars = {}
        self.dropped_by_pillar_cap = self.dropped_by_point_cap = 0
        for index, (x, y, z) in enumerate(
            np.floor((points[:, :3] - self.range_min) / self.voxel_size).astype(int).tolist()
        ):
            if not (0 <= x < self.grid[0] and 0 <= y < self.grid[1] and z == 0):
                continue
            if (x, y) not in pillars and len(pillars) == max_pillars:
                self.dropped_by_pillar_cap += 1
            elif len(pillars.setdefault((x, y), [])) == max_points:
                self.dropped_by_point_cap += 1
            else:
                pillars[x, y].append(index)
        padded = np.zeros((len(pillars), max_points, len(names)), np.float32)
        for index, point_indices in enumerate(pillars.values()):
            padded[index, : len(point_indices)] = points[point_indices]
        counts = [len(point_indices) for point_indices in pillars.values()]
        return torch.from_numpy(padded), torch.tensor(counts), torch.tensor(list(pillars))

    def apply_batch_norm(self, x, key):
        weights = [self.state[f"{key}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(x, *weights, training=self.training, momentum=0.01, eps=1e-3)

    def compute_bev_features(self, padded, counts, cells, frame_index=0, frame_count=1):
        vfe, xyz = self.model["VFE"], padded[..., :3]
        centre = (torch.cat([cells, torch.zeros(len(cells), 1)], 1) + 0.5) * torch.from_numpy(self.voxel_size)
        features = [
            padded if vfe["USE_ABSLOTE_XYZ"] else padded[..., 3:],
            xyz - xyz.sum(1, keepdim=True) / counts[:, None, None],
            xyz - (centre + torch.from_numpy(self.range_min))[:, None],
        ]
        if vfe["WITH_DISTANCE"]:
            features.append(xyz.norm(dim=2, keepdim=True))
        x = torch.cat(features, 2) * (torch.arange(padded.shape[1]) < counts[:, None])[..., None]
        for index in range(len(vfe["NUM_FILTERS"])):
            key = f"vfe.pfn_layers.{index}"
            x = functional.linear(x, self.state[f"{key}.linear.weight"], self.state.get(f"{key}.linear.bias"))
            if vfe["USE_NORM"]:
                x = self.apply_batch_norm(x.transpose(1, 2), f"{key}.norm").transpose(1, 2)
            x = x.relu()
            pooled = x.max(1, keepdim=True).values
            if index + 1 < len(vfe["NUM_FILTERS"]):
                x = torch.cat([x, pooled.expand_as(x)], 2)
        canvas = torch.zeros(frame_count, pooled.shape[2], self.grid[1], self.grid[0])
        canvas[torch.as_tensor(frame_index).expand(len(cells)), :, cells[:, 1], cells[:, 0]] = pooled[:, 0]
        return canvas

    def apply_conv_block(self, x, prefix, index, operation=functional.conv2d, **options):
        x = operation(x, self.state[f"{prefix}.{index}.weight"], **options)
        return self.apply_batch_norm(x, f"{prefix}.{index + 1}").relu()

    def run_backbone(self, x):
        config, feature_maps = self.model["BACKBONE_2D"], []
        for index, layer_count in enumerate(config["LAYER_NUMS"]):
            block, deblock = f"backbone_2d.blocks.{index}", f"backbone_2d.deblocks.{index}"
            x = self.apply_conv_block(
                functional.pad(x, (1, 1, 1, 1)), block, 1, stride=config["LAYER_STRIDES"][index]
            )
            for k in range(layer_count):
                x = self.apply_conv_block(x, block, 4 + 3 * k, padding=1)
            stride = config["UPSAMPLE_STRIDES"][index]
            if stride > 1 or (stride == 1 and not config.get("USE_CONV_FOR_NO_STRIDE")):
                feature_maps.append(
                    self.apply_conv_block(x, deblock, 0, functional.conv_transpose2d, stride=stride)
                )
            else:
                feature_maps.append(self.apply_conv_block(x, deblock, 0, stride=round(1 / stride)))
        return torch.cat(feature_maps, 1)

    def make_anchors(self):
        per_class = []
        for config in self.head["ANCHOR_GENERATOR_CONFIG"]:
            axes = []
            for axis in (0, 1):
                low, high = float(self.range_min[axis]), float(self.range_max[axis])
                cell_count = self.grid[axis] // config["feature_map_stride"]
                margin = (high - low) / cell_count / 2 if config.get("align_center") else 0
                axes.append(
                    torch.linspace(low + margin, high - margin, cell_count, dtype=torch.float64).float()
                )
            y, x = torch.meshgrid(axes[1], axes[0], indexing="ij")
            anchor_maps = [
                torch.stack([x, y, *(torch.full_like(x, v) for v in (bottom + size[2] / 2, *size, yaw))], 2)
                for size in config["anchor_sizes"]
                for yaw in config["anchor_rotations"]
                for bottom in config["anchor_bottom_heights"]
            ]
            per_class.append(torch.stack(anchor_maps))
        anchors = torch.cat(per_class)
        return (anchors if self.is_multi else anchors.permute(1, 2, 0, 3)).reshape(-1, 7)

    def predict(self, x):
        return self.run_heads(self.apply_shared_conv(x))

    def apply_shared_conv(self, x):
        if self.is_multi and self.head.get("SHARED_CONV_NUM_FILTER"):
            return self.apply_conv_block(x, "dense_head.shared_conv", 0, padding=1)
        return x

    def run_heads(self, x):
        """Return each head's logits, and all heads' residuals and direction logits, one row per anchor."""
        heads = ["dense_head"]
        if self.is_multi:
            heads = [f"dense_head.rpn_heads.{index}" for index in range(len(self.head["RPN_HEAD_CFGS"]))]

        def predict_rows(head, name):
            anchors_per_cell = len(self.state[f"{head}.conv_box.bias"]) // 7
            output = functional.conv2d(
                x, self.state[f"{head}.{name}.weight"], self.state[f"{head}.{name}.bias"]
            )
            output = output.reshape(anchors_per_cell, -1, *x.shape[2:])
            return (output.permute(0, 2, 3, 1) if self.is_multi else output.permute(2, 3, 0, 1)).flatten(0, 2)

        setting = self.head.get("USE_DIRECTION_CLASSIFIER")
        has_directions = setting if self.is_multi else setting is not None
        return (
            [predict_rows(head, "conv_cls") for head in heads],
            torch.cat([predict_rows(head, "conv_box") for head in heads]),
            torch.cat([predict_rows(head, "conv_dir_cls") for head in heads]) if has_directions else None,
        )

    def decode_boxes(self, residuals, directions):
        x, y, z, length, width, height, yaw = self.anchors.T
        t, diagonal = residuals.T, (length**2 + width**2).sqrt()
        yaw = yaw + t[6]
        if directions is not None:
            period, offset_yaw = 2 * math.pi / self.head["NUM_DIR_BINS"], yaw - self.head["DIR_OFFSET"]
            wrapped = offset_yaw - period * torch.floor(offset_yaw / period + self.head["DIR_LIMIT_OFFSET"])
            yaw = wrapped + self.head["DIR_OFFSET"] + period * directions.argmax(1)
        centre = [x + t[0] * diagonal, y + t[1] * diagonal, z + t[2] * height]
        return torch.stack([*centre, length * t[3].exp(), width * t[4].exp(), height * t[5].exp(), yaw], 1)

    def suppress_boxes(self, logits, boxes):
        if not self.model["POST_PROCESSING"]["NMS_CONFIG"]["MULTI_CLASSES_NMS"]:
            return self.run_nms_pass(boxes, *torch.cat(logits).sigmoid().max(1))
        passes = []
        for index, (head_logits, head_boxes) in enumerate(
            zip(logits, boxes.split([len(h) for h in logits]), strict=True)
        ):
            for k, label in enumerate(self.state[f"dense_head.rpn_heads.{index}.head_label_indices"]):
                passes.append(
                    self.run_nms_pass(
                        head_boxes, head_logits[:, k].sigmoid(), (label - 1).expand(len(head_logits))
                    )
                )
        return tuple(np.concatenate(column) for column in zip(*passes, strict=True))

    def run_nms_pass(self, boxes, scores, labels):
        post_processing = self.model["POST_PROCESSING"]
        config = post_processing["NMS_CONFIG"]
        candidates = torch.nonzero(scores >= post_processing["SCORE_THRESH"])[:, 0]
        candidates = candidates[
            scores[candidates].argsort(descending=True, stable=True)[: config["NMS_PRE_MAXSIZE"]]
        ]
        boxes, scores = boxes[candidates].double().numpy(), scores[candidates].double().numpy()
        kept = self.nms(boxes, scores, config["NMS_THRESH"])[: config["NMS_POST_MAXSIZE"]]
        return boxes[kept], scores[kept], labels[candidates].numpy()[kept]
