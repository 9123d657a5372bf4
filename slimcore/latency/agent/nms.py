"""Non-maximum suppression in NumPy, since a target need not have torch."""

from __future__ import annotations

from typing import Any

import numpy as np

_EPSILON = 1e-7


def select_detections(
    output: Any, class_count: int, conf: float, iou: float, max_detections: int, *, is_rotated: bool
) -> Any:
    """Return the anchor indices of the detections in `output`, by descending confidence.

    Args:
        output: Shape (channels, anchors): center x, center y, width, height, the class scores, and any
            further channels. The last is the angle if `is_rotated`.
        class_count: The number of class scores.
        conf: The confidence that a detection must exceed.
        iou: A box is suppressed if its IoU with a more confident detection of its class exceeds this.
        max_detections: The maximum number of indices.
        is_rotated: Whether boxes are oriented, and compared by ProbIoU.
    """
    confidences = output[4 : 4 + class_count].max(axis=0)
    anchors = np.flatnonzero(confidences > conf)
    anchors = anchors[np.argsort(-confidences[anchors], kind="stable")]
    candidates = output[:, anchors]
    classes = candidates[4 : 4 + class_count].argmax(axis=0)
    if is_rotated:
        boxes, compute_iou = _convert_to_gaussians(candidates), _compute_probiou
    else:
        boxes, compute_iou = _convert_to_corners(candidates), _compute_box_iou
    selected_indices: list[int] = []
    remaining = np.arange(len(anchors))
    while len(remaining) and len(selected_indices) < max_detections:
        best, remaining = remaining[0], remaining[1:]
        selected_indices.append(best)
        is_overlapping = compute_iou(boxes[:, best], boxes[:, remaining]) > iou
        remaining = remaining[~(is_overlapping & (classes[remaining] == classes[best]))]
    return anchors[selected_indices]


def _convert_to_corners(candidates: Any) -> Any:
    """Return the rows left, top, right, bottom and area."""
    centers, sizes = candidates[:2], candidates[2:4]
    return np.concatenate([centers - sizes / 2, centers + sizes / 2, sizes[:1] * sizes[1:]])


def _compute_box_iou(box: Any, others: Any) -> Any:
    sides = np.minimum(box[2:4, None], others[2:4]) - np.maximum(box[:2, None], others[:2])
    width, height = np.maximum(sides, 0)
    intersection = width * height
    return intersection / (box[4] + others[4] - intersection + _EPSILON)


def _convert_to_gaussians(candidates: Any) -> Any:
    """Return the rows x, y, the covariances xx, yy and xy, and the root of their determinant."""
    x, y, width, height = candidates[:4]
    cos, sin = np.cos(candidates[-1]), np.sin(candidates[-1])
    along, across = width**2 / 12, height**2 / 12
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.stack([x, y, xx, yy, (along - across) * cos * sin, np.sqrt(along * across)])


def _compute_probiou(box: Any, others: Any) -> Any:
    """Return one minus the Hellinger distance between the boxes' Gaussians."""
    dx, dy = box[:2, None] - others[:2]
    xx, yy, xy = (box[2:5, None] + others[2:5]) / 2
    determinant = np.maximum(xx * yy - xy**2, _EPSILON)
    mahalanobis_squared = np.maximum(yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy, 0) / determinant
    bhattacharyya_coefficient = np.exp(-mahalanobis_squared / 8) * np.sqrt(box[5] * others[5] / determinant)
    return 1 - np.sqrt(np.maximum(1 - bhattacharyya_coefficient, 0))
