"""Reference implementation of the server's detection scores: Shapely, one pair of boxes at a time."""

import math

import numpy as np
from shapely import Polygon


def make_footprint(box):
    x, y, _, length, width, _, yaw = box
    cos, sin = math.cos(yaw), math.sin(yaw)
    corners = [(a * length / 2, b * width / 2) for a, b in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return Polygon([(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in corners])


def compute_iou(a, b, kind):
    first, second = make_footprint(a), make_footprint(b)
    if first.area <= 0 or second.area <= 0:
        return 0.0
    intersection_area = first.intersection(second).area
    if kind == "bev":
        return intersection_area / (first.area + second.area - intersection_area)
    intersection_volume = intersection_area * max(
        0.0, min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    )
    return intersection_volume / (first.area * a[5] + second.area * b[5] - intersection_volume)


def filter_by_class(entries, name):
    return [entry for entry in entries if entry.get("class", "Car").lower() == name.lower()]


def match_predictions(predictions, truth, class_name, kind, threshold):
    """Return each prediction's score and true-positive flag, concatenated in the frame order of `truth`."""
    scores, hits = [], []
    for frame, labels in truth.items():
        boxes = [label["box"] for label in filter_by_class(labels, class_name)]
        unmatched = list(range(len(boxes)))
        for entry in sorted(
            filter_by_class(predictions[frame], class_name), key=lambda entry: -entry["score"]
        ):
            overlaps = [compute_iou(entry["box"], box, kind) for box in boxes]
            best_index = max(unmatched, key=overlaps.__getitem__, default=None)
            is_hit = best_index is not None and overlaps[best_index] >= threshold
            if is_hit:
                unmatched.remove(best_index)
            scores.append(entry["score"])
            hits.append(is_hit)
    return np.array(scores), np.array(hits, bool)


def compute_average_precision(ranked_hits, truth_count, recall_point_count):
    true_positives = np.cumsum(ranked_hits)
    precision, recall = true_positives / np.arange(1, len(true_positives) + 1), true_positives / truth_count
    recall_levels = np.linspace(1 / 40, 1, 40) if recall_point_count == 40 else np.linspace(0, 1, 11)
    return float(np.mean([precision[recall >= level].max(initial=0) for level in recall_levels]))


def compute_detection_scores(predictions, truth, classes, sort="stable"):
    """Return the AP and mAP scores. `sort=None` reproduces the server's unstable ordering of ties."""
    label_counts = {
        name: sum(len(filter_by_class(labels, name)) for labels in truth.values()) for name in classes
    }
    result = {f"AP_3d_0.5_R40_{name}": None for name in classes}
    for kind in ("3d", "bev"):
        for threshold in (0.5, 0.7):
            aps = {40: {}, 11: {}}
            for name in filter(label_counts.get, classes):
                scores, hits = match_predictions(predictions, truth, name, kind, threshold)
                for recall_point_count, by_class in aps.items():
                    by_class[name] = compute_average_precision(
                        hits[np.argsort(-scores, kind=sort)], label_counts[name], recall_point_count
                    )
            for recall_point_count, by_class in aps.items():
                result[f"mAP_{kind}_{threshold}_R{recall_point_count}"] = float(
                    np.mean(list(by_class.values()))
                )
            if (kind, threshold) == ("3d", 0.5):
                result |= {f"AP_3d_0.5_R40_{name}": ap for name, ap in aps[40].items()}
    return result
