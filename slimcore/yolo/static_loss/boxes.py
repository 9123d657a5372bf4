"""The loss terms of one detection head, for axis-aligned and for oriented boxes."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.ops import xywh2xyxy

from slimcore.yolo.images import Batch
from slimcore.yolo.static_loss.assignment import Assignment, PaddedObjects, assign_anchors

LossTerms = dict[str, Tensor]

_ROW_PREDICTIONS = ("boxes", "angle", "kpts", "kpts_sigma", "mask_coefficient")
_MIN_ORIENTED_SIDE_PIXELS = 2
_ANGLE_ASPECT_SCALE = 3


class DetectionTerms:
    """One head's predictions for one padded batch. `criterion` is that head's stock loss."""

    def __init__(self, criterion: Any, predictions: dict[str, Any], batch: Batch) -> None:
        self.criterion, self.predictions, self.batch = criterion, predictions, batch
        self.points, self.strides = criterion._cached_anchors(predictions["feats"])
        height, width = batch["img"].shape[2:]
        self.image_size = self.strides.new_full((2,), height)
        self.image_size[:1].fill_(width)
        # Not lazy: the first use is in the assignment, where gradients are disabled.
        self.rows = {name: _to_rows(predictions[name]) for name in _ROW_PREDICTIONS if name in predictions}

    def compute(self) -> LossTerms:
        """Return each term with its gain applied."""
        criterion, slots = self.criterion, self.assignment
        logits = self.predictions["scores"].float()
        _, class_count, anchor_count = logits.shape
        rows = slots.image_indices * class_count + self.objects.classes[slots.object_indices]
        targets = logits.new_zeros(logits.numel())
        targets.index_add_(0, rows * anchor_count + slots.anchor_indices, slots.weights)
        class_weights = None if criterion.class_weights is None else criterion.class_weights.view(-1, 1)
        class_loss = functional.binary_cross_entropy_with_logits(
            logits, targets.view_as(logits), class_weights, reduction="sum"
        )
        overlaps, sides = criterion.bbox_loss._iou_and_dist(
            self.slot_boxes, self.slot_target_boxes, self.slot_points
        )
        if criterion.use_dfl:
            name = "dfl_loss"
            errors = criterion.bbox_loss.dfl_loss(self.slot_distances.view(-1, criterion.reg_max), sides)
        else:
            name = "l1_loss"
            errors = (self.slot_distances - sides) * self.slot_strides / self.image_size.repeat(2)
            errors = errors.abs().mean(1)
        return {
            "box_loss": criterion.hyp.box * self.average_by_weight(1 - overlaps),
            "cls_loss": criterion.hyp.cls * class_loss / self.total_weight,
            name: criterion.hyp.dfl * self.average_by_weight(errors),
        }

    @cached_property
    def objects(self) -> PaddedObjects:
        labels = self.batch["bboxes"]
        boxes, is_valid = self.convert_labels(labels[:, :4] * self.image_size.repeat(2), labels[:, 4:])
        return PaddedObjects(
            image_indices=self.batch["batch_idx"].long(),
            classes=self.batch["cls"].flatten().long(),
            boxes=boxes,
            is_valid=is_valid & self.batch["is_object"],
        )

    @cached_property
    def assignment(self) -> Assignment:
        return assign_anchors(
            self.criterion.assigner,
            self.objects,
            self.predictions["scores"],
            (self.points, self.strides),
            self.compute_overlaps,
            self.count_elements_per_object(),
        )

    @cached_property
    def predicted_boxes(self) -> Tensor:
        """Every anchor's box in pixels, without a gradient."""
        with torch.no_grad():
            return self.scale_boxes(self.decode_boxes(), self.strides)

    @cached_property
    def slot_points(self) -> Tensor:
        return self.points[self.assignment.anchor_indices]

    @cached_property
    def slot_strides(self) -> Tensor:
        return self.strides[self.assignment.anchor_indices]

    @cached_property
    def slot_distances(self) -> Tensor:
        return self.select_slots(self.rows["boxes"])

    @cached_property
    def slot_boxes(self) -> Tensor:
        """The predicted box of each slot, in grid cells, as are `slot_target_boxes`."""
        return self.decode_slot_boxes()

    @cached_property
    def slot_target_boxes(self) -> Tensor:
        return self.scale_boxes(self.objects.boxes[self.assignment.object_indices], 1 / self.slot_strides)

    @cached_property
    def total_weight(self) -> Tensor:
        return self.assignment.weights.sum().clamp(min=1)

    def convert_labels(self, boxes: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Return the boxes in the assigner's format, and a mask of the valid ones."""
        corners = xywh2xyxy(boxes)
        return corners, corners.sum(1) > 0

    def decode_boxes(self) -> Tensor:
        return self.criterion.bbox_decode(self.points, self.rows["boxes"])

    def decode_slot_boxes(self) -> Tensor:
        return self.criterion.bbox_decode(self.slot_points, self.slot_distances[None])[0]

    def scale_boxes(self, boxes: Tensor, factors: Tensor) -> Tensor:
        return boxes * factors

    def compute_overlaps(self, rows: slice, is_candidate: Tensor) -> Tensor:
        predicted = self.predicted_boxes.index_select(0, self.objects.image_indices[rows])
        return self.criterion.assigner.iou_calculation(self.objects.boxes[rows, None], predicted)

    def count_elements_per_object(self) -> int:
        return len(self.points)

    def select_slots(self, rows: Tensor) -> Tensor:
        """Return each slot's row. A background slot passes no gradient, not even a NaN."""
        slots = self.assignment
        positions = slots.image_indices * rows.shape[1] + slots.anchor_indices
        selected = rows.flatten(0, 1).index_select(0, positions)
        return torch.where(slots.is_foreground[:, None], selected, selected.detach())

    def average_by_weight(self, losses: Tensor) -> Tensor:
        slots = self.assignment
        return torch.where(slots.is_foreground, losses.flatten() * slots.weights, 0).sum() / self.total_weight

    def average_over_foreground(self, losses: Tensor) -> Tensor:
        is_foreground = self.assignment.is_foreground
        return torch.where(is_foreground, losses, 0).sum() / is_foreground.sum().clamp(min=1)


class OrientedTerms(DetectionTerms):
    """The loss terms of an OBB head, which add an angle loss."""

    def compute(self) -> LossTerms:
        terms, targets = super().compute(), self.slot_target_boxes
        log_aspects = ((targets[:, 2] + 1e-9) / (targets[:, 3] + 1e-9)).log()
        errors = (2 * (self.slot_boxes[:, 4] - targets[:, 4])).sin().square()
        losses = errors * (-(log_aspects / _ANGLE_ASPECT_SCALE).square()).exp()
        return terms | {"angle_loss": self.criterion.hyp.angle * self.average_by_weight(losses)}

    def convert_labels(self, boxes: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([boxes, angles], 1), boxes[:, 2:].amin(1) >= _MIN_ORIENTED_SIDE_PIXELS

    def decode_boxes(self) -> Tensor:
        return self.criterion.bbox_decode(self.points, self.rows["boxes"], self.rows["angle"])

    def decode_slot_boxes(self) -> Tensor:
        distances, angles = self.slot_distances[None], self.select_slots(self.rows["angle"])[None]
        return self.criterion.bbox_decode(self.slot_points, distances, angles)[0]

    def scale_boxes(self, boxes: Tensor, factors: Tensor) -> Tensor:
        return torch.cat([boxes[..., :4] * factors, boxes[..., 4:]], -1)


def _to_rows(prediction: Tensor) -> Tensor:
    """Return a prediction in float32, with shape (batch, anchors, values)."""
    return prediction.transpose(1, 2).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
