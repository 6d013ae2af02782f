"""Reference implementation of the ECCV 2026 entry's box stages: Python lists, one cloud scan per box."""

import math

import numpy as np


def is_inside_box(points, box, pad=0.0):
    x, y, z, length, width, height, yaw = box
    local = points[:, :3].astype(float) - (x, y, z)
    along = local[:, 0] * math.cos(yaw) + local[:, 1] * math.sin(yaw)
    across = local[:, 1] * math.cos(yaw) - local[:, 0] * math.sin(yaw)
    return (
        (abs(along) <= length / 2 + pad)
        & (abs(across) <= width / 2 + pad)
        & (abs(local[:, 2]) <= height / 2 + pad)
    )


def compute_iou_without_heading(a, b):
    sides = [
        min(a[i] + a[i + 3] / 2, b[i] + b[i + 3] / 2) - max(a[i] - a[i + 3] / 2, b[i] - b[i + 3] / 2)
        for i in (0, 1)
    ]
    intersection = max(sides[0], 0) * max(sides[1], 0)
    return intersection / (a[3] * a[4] + b[3] * b[4] - intersection)


def unflip_box(box, view):
    x, y, z, length, width, height, yaw = box
    x, yaw = (-x, math.pi - yaw) if view in ("fx", "fxy") else (x, yaw)
    y, yaw = (-y, -yaw) if view in ("fy", "fxy") else (y, yaw)
    return [x, y, z, length, width, height, yaw]


def fuse_views(by_view, overlap=compute_iou_without_heading):
    pool = [
        (unflip_box(box, view), score, view) for view, entries in by_view.items() for box, score in entries
    ]
    pool.sort(key=lambda item: -item[1])
    fused = []
    while pool:
        in_cluster = [item is pool[0] or overlap(pool[0][0], item[0]) > 0.55 for item in pool]
        boxes, scores, views = zip(
            *(item for item, is_member in zip(pool, in_cluster, strict=True) if is_member), strict=True
        )
        pool = [item for item, is_member in zip(pool, in_cluster, strict=True) if not is_member]
        boxes, scores = np.array(boxes), np.array(scores)
        yaw = math.atan2(scores @ np.sin(boxes[:, 6]), scores @ np.cos(boxes[:, 6]))
        fused.append(
            ([*(scores @ boxes[:, :6] / scores.sum()), yaw], scores.mean() * len(set(views)) / len(by_view))
        )
    return fused


def recentre_boxes(entries, points):
    recentred = []
    for box, score in entries:
        box_points = points[is_inside_box(points, box, 0.02)].astype(float)
        recentred.append(
            ([*box_points[:, :2].mean(axis=0), *box[2:]] if len(box_points) >= 3 else box, score)
        )
    return recentred


def resize_boxes(entries, length, width):
    return [([*box[:3], box[3] * length, box[4] * width, *box[5:]], score) for box, score in entries]


def rerank_boxes(entries, points, beta):
    counts = [is_inside_box(points, box).sum() for box, _ in entries]
    factors = [max(1 - beta + beta * math.log1p(n) / math.log1p(40), 1e-6) for n in counts]
    return [(box, score * factor) for (box, score), factor in zip(entries, factors, strict=True)]


def add_non_overlapping_vans(cars, vans):
    return cars + [
        van for van in vans if all(compute_iou_without_heading(van[0], car[0]) <= 0.3 for car in cars)
    ]


def apply_paper_recipe(detections, views, second_model, points):
    """Return one frame's (box, score) pairs by class. Appended boxes get negative scores, to rank last."""

    def select_class(entries, name):
        return [
            (entry["box"], entry["score"])
            for entry in entries
            if entry["class"] == name and entry["score"] >= 0.1
        ]

    def demote_entries(entries):
        return [(box, score - 2) for box, score in entries]

    persons = fuse_views({view: select_class(entries, "Person") for view, entries in views.items()})
    return {
        "Person": rerank_boxes(resize_boxes(recentre_boxes(persons, points), 1.12, 1.12), points, 0.7),
        "Car": rerank_boxes(
            add_non_overlapping_vans(select_class(detections, "Car"), select_class(detections, "Van")),
            points,
            1.0,
        ),
        "Van": rerank_boxes(select_class(detections, "Van"), points, 1.5),
        "Truck": rerank_boxes(resize_boxes(select_class(detections, "Truck"), 1.154, 1), points, 0.2)
        + demote_entries(select_class(detections, "Bus")),
        "Bicycle": rerank_boxes(select_class(second_model, "Bicycle"), points, 0.2),
        "Motorcycle": select_class(second_model, "Motorcycle")
        + demote_entries(select_class(second_model, "Bicycle")),
        "Bus": select_class(detections, "Bus"),
        "Unknown": select_class(detections, "Unknown"),
    }
