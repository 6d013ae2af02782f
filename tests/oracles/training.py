"""Reference implementation of OpenPCDet's PointPillars training step: all anchors matched and predicted."""

import math

import torch
from torch.nn import functional

from tests.oracles.pointpillars import ReferencePointPillars


def compute_aligned_corners(boxes):
    yaw = (boxes[:, 6] - torch.floor(boxes[:, 6] / math.pi + 0.5) * math.pi).abs()
    sides = torch.where(yaw[:, None] < math.pi / 4, boxes[:, [3, 4]], boxes[:, [4, 3]])
    return boxes[:, :2] - sides / 2, boxes[:, :2] + sides / 2


def compute_aligned_iou(first, second):
    (low, high), (other_low, other_high) = compute_aligned_corners(first), compute_aligned_corners(second)
    intersection = (torch.minimum(high[:, None], other_high) - torch.maximum(low[:, None], other_low)).clamp(
        min=0
    )
    intersection = intersection.prod(2)
    return intersection / (
        (high - low).prod(1)[:, None] + (other_high - other_low).prod(1) - intersection
    ).clamp(min=1e-6)


class ReferenceTrainer(ReferencePointPillars):
    def __init__(self, settings, state):
        super().__init__(settings, {key: value.clone() for key, value in state.items()})
        self.training, self.anchor_configs = True, self.head["ANCHOR_GENERATOR_CONFIG"]
        self.weights = {
            key: value.requires_grad_()
            for key, value in self.state.items()
            if key.endswith(("weight", "bias"))
        }
        keys = ("anchor_sizes", "anchor_rotations", "anchor_bottom_heights")
        anchors_per_cell = [math.prod(len(config[key]) for key in keys) for config in self.anchor_configs]
        cell_classes = torch.arange(len(anchors_per_cell)).repeat_interleave(torch.tensor(anchors_per_cell))
        cell_count = len(self.anchors) // len(cell_classes)
        self.anchor_class = (
            cell_classes.repeat_interleave(cell_count) if self.is_multi else cell_classes.repeat(cell_count)
        )

    def assign_targets(self, boxes, classes):
        """Return each anchor's state (1 positive, 0 background, -1 ignored) and its best-matching box."""
        state, target = torch.zeros(len(self.anchors), dtype=torch.int64), self.anchors.clone()
        for label, config in enumerate(self.anchor_configs):
            rows, class_boxes = torch.nonzero(self.anchor_class == label)[:, 0], boxes[classes == label]
            if not len(class_boxes):
                continue
            iou = compute_aligned_iou(self.anchors[rows], class_boxes)
            best_iou, best_index = iou.max(1)
            forced = ((iou == iou.max(0).values) & (iou > 0)).any(1)
            state[rows[best_iou >= config["unmatched_threshold"]]] = -1
            state[rows[forced | (best_iou >= config["matched_threshold"])]] = 1
            target[rows] = class_boxes[best_index]
        return state, target

    def compute_losses(self, frames):
        """Return the classification, box and direction losses. A frame is (cloud, boxes, 0-based classes)."""
        frame_pillars = [self.voxelise_cloud(cloud) for cloud, _, _ in frames]
        padded, counts, cells = (torch.cat(column) for column in zip(*frame_pillars, strict=True))
        frame_indices = torch.arange(len(frames)).repeat_interleave(
            torch.tensor([len(pillars[1]) for pillars in frame_pillars])
        )
        feature_maps, total = (
            self.apply_shared_conv(
                self.run_backbone(
                    self.compute_bev_features(padded, counts, cells, frame_indices, len(frames))
                )
            ),
            0,
        )
        for feature_map, (_, boxes, classes) in zip(feature_maps, frames, strict=True):
            assigned = self.assign_targets(torch.tensor(boxes, dtype=torch.float32), torch.tensor(classes))
            total = total + self.compute_frame_losses(*self.run_heads(feature_map[None]), *assigned)
        return total / len(frames)

    def compute_frame_losses(self, logits, residuals, directions, state, target):
        weights, positive = self.head["LOSS_CONFIG"]["LOSS_WEIGHTS"], (state == 1).float()
        one_hot = functional.one_hot(self.anchor_class, len(self.anchor_configs)) * positive[:, None]
        classification, row, column = 0, 0, 0
        for head_logits in logits:
            expected = one_hot[row : row + len(head_logits), column : column + head_logits.shape[1]]
            error_probability = (
                expected * (1 - head_logits.sigmoid()) + (1 - expected) * head_logits.sigmoid()
            )
            entropy = functional.binary_cross_entropy_with_logits(head_logits, expected, reduction="none")
            focal = (0.25 * expected + 0.75 * (1 - expected)) * error_probability**2 * entropy
            classification = (
                classification + focal.sum(1) @ (state[row : row + len(head_logits)] >= 0).float()
            )
            row, column = (
                row + len(head_logits),
                column + head_logits.shape[1] * bool(self.head.get("SEPARATE_MULTIHEAD")),
            )

        anchors = self.anchors
        diagonal = anchors[:, 3:5].norm(dim=1, keepdim=True)
        shift = (target[:, :3] - anchors[:, :3]) / torch.cat([diagonal, diagonal, anchors[:, 5:6]], 1)
        yaw_error = residuals[:, 6:] - (target[:, 6:] - anchors[:, 6:])
        if directions is not None or not self.is_multi:
            yaw_error = yaw_error.sin()
        error = torch.cat(
            [residuals[:, :3] - shift, residuals[:, 3:6] - (target / anchors)[:, 3:6].log(), yaw_error], 1
        )
        error = (error * torch.tensor(weights["code_weights"])).abs()
        box = torch.where(error < 1 / 9, 4.5 * error**2, error - 1 / 18).sum(1) @ positive

        direction = torch.zeros(())
        if directions is not None:
            period = 2 * math.pi / self.head["NUM_DIR_BINS"]
            bins = ((target[:, 6] - self.head["DIR_OFFSET"]) % (2 * math.pi) // period).long()
            direction = functional.cross_entropy(directions, bins, reduction="none") @ positive
        scales = torch.tensor([weights[key] for key in ("cls_weight", "loc_weight", "dir_weight")])
        return torch.stack([classification, box, direction]) * scales / positive.sum().clamp(min=1)
