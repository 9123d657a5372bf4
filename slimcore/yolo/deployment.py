"""Counts the detections that stock `predict` would return, from the network outputs of a validation pass.

A validator keeps every class of a box, and suppresses overlaps at an IoU of 0.7. `predict` keeps only the
top class and suppresses at `PREDICT_IOU`, so a class can have a high AP and never be predicted.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ultralytics.utils import PREDICT_IOU, PREDICT_MAX_DET
from ultralytics.utils.metrics import batch_probiou, box_iou, kpt_iou, mask_iou
from ultralytics.utils.ops import scale_boxes

from slimcore.deployment_counts import BIN_COUNT, MIN_CONFIDENCE, OBJECT_SIZES, CountTables, pack_counts
from slimcore.results import DeploymentCounts, Task
from slimcore.yolo.images import Batch

MATCH_THRESHOLD = 0.5
"""The lowest IoU, or keypoint similarity, at which a detection matches an object."""
_KEYPOINT_AREA_FACTOR = 0.53
"""The ratio of an object's area to its box's, which Ultralytics' keypoint similarity assumes."""
# `predict` compares a float32 confidence with its threshold.
_THRESHOLDS = (np.arange(1, BIN_COUNT) / BIN_COUNT).astype(np.float32)

Tensors = dict[str, Any]


def select_top_class(decoded: Any, class_count: int) -> Any:
    """Return a copy of the network's outputs in which each box has only its top class score."""
    if isinstance(decoded, tuple):
        return (select_top_class(decoded[0], class_count), *decoded[1:])
    scores = decoded[:, 4 : 4 + class_count]
    top_scores, top_classes = scores.max(1, keepdim=True)
    result = decoded.clone()
    result[:, 4 : 4 + class_count] = torch.zeros_like(scores).scatter_(1, top_classes, top_scores)
    return result


class DeploymentCounter:
    """Accumulates true and false positives by class, object size and confidence.

    Args:
        validator: The pass's initialized validator. It is not modified.
        task: The model's task.
        class_names: The dataset's class names, by id.
    """

    def __init__(self, validator: Any, task: Task, class_names: Mapping[int, str]) -> None:
        self._task = task
        self._class_names = [class_names[index] for index in range(len(class_names))]
        self._validator = copy.copy(validator)
        self._validator.args = arguments = copy.copy(validator.args)
        arguments.conf, arguments.iou, arguments.max_det = MIN_CONFIDENCE, PREDICT_IOU, PREDICT_MAX_DET
        class_count = len(class_names)
        self._class_objects = np.zeros(class_count, np.int64)
        self._size_objects = np.zeros(len(OBJECT_SIZES), np.int64)
        self._bins = CountTables(
            *(
                np.zeros((BIN_COUNT, count), np.int64)
                for count in (class_count, class_count, len(OBJECT_SIZES))
            )
        )

    @torch.no_grad()
    def add_batch(self, decoded: Any, batch: Batch) -> None:
        """Count one preprocessed batch, given the network's outputs on it."""
        if self._task == "classify":
            self._add_classifications(decoded.argmax(1).cpu().numpy(), batch["cls"].cpu().numpy())
            return
        top_class_outputs = select_top_class(decoded, len(self._class_names))
        predictions = self._validator.postprocess((top_class_outputs, None))
        for detections, labels in zip(predictions, self._validator._prepare_batch(batch), strict=True):
            self._add_image(detections, labels)

    def get_counts(self) -> DeploymentCounts:
        """Return the counts of every batch so far."""
        return pack_counts(
            self._class_names, self._class_objects.tolist(), self._size_objects.tolist(), self._bins
        )

    def _add_classifications(self, predicted: NDArray[Any], expected: NDArray[Any]) -> None:
        """A classifier's `predict` has no threshold, so its top class counts at every one."""
        is_correct = predicted == expected
        np.add.at(self._class_objects, expected, 1)
        np.add.at(self._bins.true_positives[-1], predicted[is_correct], 1)
        np.add.at(self._bins.false_positives[-1], predicted[~is_correct], 1)

    def _add_image(self, detections: Tensors, labels: Tensors) -> None:
        object_classes = labels["cls"].long().cpu().numpy()
        object_sizes = _classify_object_sizes(labels, is_rotated=self._task == "obb")
        # As in pose AP, an object with no visible keypoint is neither found nor missed.
        is_ignored = np.zeros(len(object_classes), bool)
        if self._task == "pose":
            is_ignored = ~labels["keypoints"][..., 2].cpu().numpy().any(1)
        np.add.at(self._class_objects, object_classes[~is_ignored], 1)
        np.add.at(self._size_objects, object_sizes[~is_ignored], 1)

        if self._task == "segment":
            # `predict` drops a detection whose mask is empty.
            has_mask = detections["masks"].flatten(1).bool().any(1)
            detections = {name: tensor[has_mask] for name, tensor in detections.items()}
        classes = detections["cls"].long().cpu().numpy()
        confidences = detections["conf"].float().cpu().numpy()
        matches = np.full(len(classes), -1)
        if len(classes) and len(object_classes):
            similarity = self._compute_similarity(detections, labels, is_ignored).cpu().numpy()
            matches = match_detections(similarity * (object_classes[:, None] == classes), confidences)

        bins = np.searchsorted(_THRESHOLDS, confidences)
        is_false = matches < 0
        is_true = ~is_false
        is_true[is_true] = ~is_ignored[matches[is_true]]
        np.add.at(self._bins.false_positives, (bins[is_false], classes[is_false]), 1)
        np.add.at(self._bins.true_positives, (bins[is_true], classes[is_true]), 1)
        np.add.at(self._bins.size_true_positives, (bins[is_true], object_sizes[matches[is_true]]), 1)

    def _compute_similarity(self, detections: Tensors, labels: Tensors, is_ignored: NDArray[Any]) -> Any:
        """Return the task's similarity, with one row per object and one column per detection."""
        if self._task == "obb":
            return batch_probiou(labels["bboxes"], detections["bboxes"])
        if self._task == "segment":
            return mask_iou(labels["masks"].flatten(1).float(), detections["masks"].flatten(1).float())
        # `predict` clips each box to the image.
        object_boxes, boxes = (
            scale_boxes(labels["imgsz"], item["bboxes"].clone(), labels["ori_shape"], labels["ratio_pad"])
            for item in (labels, detections)
        )
        iou = box_iou(object_boxes, boxes)
        if self._task != "pose":
            return iou
        areas = (labels["bboxes"][:, 2:] - labels["bboxes"][:, :2]).prod(1) * _KEYPOINT_AREA_FACTOR
        similarity = kpt_iou(labels["keypoints"], detections["keypoints"], areas, self._validator.sigma)
        return torch.where(torch.from_numpy(is_ignored).to(iou.device)[:, None], iou, similarity)


def match_detections(similarity: NDArray[Any], confidences: NDArray[Any]) -> NDArray[Any]:
    """Match each detection, by descending confidence, to the most similar object that is still unmatched.

    In that order, a higher threshold changes no match among the detections that it keeps.

    Returns:
        The index of each detection's object, or -1.
    """
    matches = np.full(len(confidences), -1)
    similarity = np.where(similarity >= MATCH_THRESHOLD, similarity, 0)
    candidates = np.flatnonzero(similarity.any(0))
    for index in candidates[np.argsort(-confidences[candidates], kind="stable")]:
        best_object = similarity[:, index].argmax()
        if similarity[best_object, index]:
            matches[index] = best_object
            similarity[best_object] = 0
    return matches


def _classify_object_sizes(labels: Tensors, *, is_rotated: bool) -> NDArray[Any]:
    """Return each object's index in `OBJECT_SIZES`, which does not depend on the model's input shape."""
    boxes = labels["bboxes"].cpu().numpy().astype(np.float64)
    sides = boxes[:, 2:4] if is_rotated else boxes[:, 2:4] - boxes[:, :2]
    (gain_height, gain_width), _ = labels["ratio_pad"]
    sizes = np.sqrt(sides.prod(1) / (gain_height * gain_width)) / max(labels["ori_shape"])
    # Rounded so that float32 error does not move an object on a boundary between sizes.
    return np.searchsorted(list(OBJECT_SIZES.values()), sizes.round(4), side="right") - 1
