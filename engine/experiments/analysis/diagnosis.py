"""`engine diagnose`: a class's errors by type: recall, position, size, yaw and classification."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from engine.experiments.analysis.evaluation_split import open_evaluation_split
from engine.experiments.analysis.matching import match_boxes_to_labels
from engine.experiments.analysis.storage import AnalysisResult, store_analysis
from engine.experiments.analysis.subject import resolve_subject
from engine.geometry.iou import find_overlaps
from engine.metrics.detection import match_predictions
from engine.workspace.workspace import Workspace
from guards.boxes import NATIVE, Boxes
from guards.errors import InputError

DIAGNOSIS_KIND = "diagnose"
LOOSE_IOU = 0.25
MISSED = "missed"
_SAME_OBJECT_IOU = 0.1  # bird's-eye; a pedestrian box with a 0.5 m offset still reaches this
_COLUMNS_BY_ATTRIBUTE = {"size": [3, 4, 5], "z": [2], "yaw": [6], "centre": [0, 1]}
_MIN_LOSS = 0.001


class ClassDiagnosis(msgspec.Struct, frozen=True, kw_only=True):
    labels: int
    boxes: int
    ap: float
    recall: float  # at 3D IoU 0.5
    loose_recall: float  # at 3D IoU 0.25
    median_iou: float | None  # 3D, over the matched labels
    corrected: dict[str, float]  # the AP gained by correcting only size, z, yaw or centre
    main_loss: str | None
    confusion: dict[str, int]  # label counts by the class of the highest-scoring overlapping box
    precision: list[float]  # interpolated, at recall 1/40, 2/40 and so on


class DiagnosisResult(AnalysisResult, frozen=True, kw_only=True):
    classes: dict[str, ClassDiagnosis]


def diagnose(
    workspace: Workspace,
    subject: str | Path,
    split: str,
    *,
    classes: Sequence[str] = (),
    device: str = "auto",
) -> DiagnosisResult:
    """Diagnose `subject`, which is a source, a submission or a recipe, on `split`."""
    with open_evaluation_split(workspace, split, device) as eval_split:
        class_names, resolved_subject = (
            eval_split.select_classes(classes),
            resolve_subject(eval_split, subject),
        )
        boxes = {}
        for class_name in eval_split.track.classes:
            try:
                boxes[class_name] = eval_split.run_pipeline(
                    class_name, resolved_subject.get_pipeline(eval_split, class_name)
                )
            except InputError as error:
                if class_name in class_names:
                    raise
                eval_split.log.add_note(f"The confusion counts exclude {class_name} boxes. {error}")
    results = {
        class_name: _diagnose_class(class_name, boxes, eval_split.truth[class_name])
        for class_name in class_names
    }
    result = DiagnosisResult(
        subject=resolved_subject.name, split=split, classes=results, notes=eval_split.log.notes
    )
    return store_analysis(
        workspace, DIAGNOSIS_KIND, result, [eval_split.to_split_use()], eval_split.log.input_digests
    )


def _diagnose_class(class_name: str, boxes_by_class: Mapping[str, Boxes], truth: Boxes) -> ClassDiagnosis:
    boxes = boxes_by_class[class_name]
    hits, pairs = match_predictions(boxes, truth), match_boxes_to_labels(boxes, truth, _SAME_OBJECT_IOU)
    corrected = {}
    for attribute, columns in _COLUMNS_BY_ATTRIBUTE.items():
        box = boxes.box.copy()
        box[pairs.box_rows[:, None], columns] = truth.box[pairs.label_rows[:, None], columns]
        corrected[attribute] = match_predictions(boxes.replace_columns(box=box), truth).ap - hits.ap
    main_attribute = max(corrected, key=corrected.__getitem__)
    return ClassDiagnosis(
        labels=len(truth),
        boxes=len(boxes),
        ap=hits.ap,
        recall=hits.recall,
        loose_recall=match_predictions(boxes, truth, LOOSE_IOU).recall,
        median_iou=float(np.median(pairs.iou)) if len(pairs.iou) else None,
        corrected=corrected,
        main_loss=main_attribute if corrected[main_attribute] >= _MIN_LOSS else None,
        confusion=_count_confusions(class_name, boxes_by_class, truth),
        precision=hits.compute_precision().tolist(),
    )


def _count_confusions(true_class: str, boxes_by_class: Mapping[str, Boxes], truth: Boxes) -> dict[str, int]:
    """Count labels by predicted class. Appended boxes are ignored; ties go to the label's class."""
    predicted_class, best_score = np.full(len(truth), MISSED, object), np.full(len(truth), -np.inf)
    for class_name in sorted(boxes_by_class, key=lambda other_class: other_class != true_class):
        boxes = boxes_by_class[class_name].select_rows(boxes_by_class[class_name].donor == NATIVE)
        overlapping = find_overlaps(truth.box, boxes.box, truth.frame, boxes.frame, iou_threshold=LOOSE_IOU)
        score = np.full(len(truth), -np.inf)
        np.maximum.at(score, overlapping.first, boxes.score[overlapping.second])
        predicted_class[score > best_score] = class_name
        best_score = np.maximum(best_score, score)
    return dict(Counter(predicted_class.tolist()).most_common())
