"""The loss terms of one instance segmentation head."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.ops import crop_mask

from slimcore.yolo.static_loss.assignment import select_class_scores
from slimcore.yolo.static_loss.boxes import DetectionTerms, LossTerms

_MASK_CANDIDATE_FACTOR = 3
"""YOLO26 compares the masks of this many times `topk` anchors for each object."""


class SegmentTerms(DetectionTerms):
    """The detection terms plus the instance mask and semantic losses."""

    def compute(self) -> LossTerms:
        terms, slots = super().compute(), self.assignment
        prototypes, mask_shape = self.prototypes, self.object_masks.shape[1:]
        if prototypes.shape[2:] != mask_shape:
            prototypes = functional.interpolate(prototypes, mask_shape, mode="bilinear")
        # An object's slots are adjacent, and all in that object's image.
        coefficients = self.select_slots(self.rows["mask_coefficient"])
        coefficients = coefficients.view(len(self.object_masks), -1, coefficients.shape[1])
        logits = coefficients @ prototypes.flatten(2).index_select(0, self.objects.image_indices)
        losses = functional.binary_cross_entropy_with_logits(
            logits.view(-1, *mask_shape), self.object_masks[slots.object_indices].float(), reduction="none"
        )
        boxes = self.objects.boxes[slots.object_indices] / self.image_size.repeat(2)
        sides = boxes[:, 2:] - boxes[:, :2]
        areas = torch.where(slots.is_foreground, sides[:, 0] * sides[:, 1], 1)
        mask_size = self.image_size * mask_shape[0] / self.batch["img"].shape[2]
        losses = crop_mask(losses, boxes * mask_size.repeat(2)).mean((1, 2)) / areas
        gain = self.criterion.hyp.box
        return terms | {
            "seg_loss": gain * self.average_over_foreground(losses),
            "sem_loss": gain * self._compute_semantic_loss() * slots.is_foreground.any(),
        }

    @property
    def prototypes(self) -> Tensor:
        output = self.predictions["proto"]
        return (output[0] if isinstance(output, tuple) else output).float()

    @cached_property
    def object_masks(self) -> Tensor:
        masks, images = self.batch["masks"], self.objects.image_indices
        if not self.criterion.overlap:
            return masks > 0.5
        # In an overlap mask, a pixel's value is its object's position in the image, counted from 1.
        counts = images.new_zeros(len(masks)).index_add_(0, images, self.batch["is_object"].long())
        positions = (
            torch.arange(1, len(images) + 1, device=images.device) - (counts.cumsum(0) - counts)[images]
        )
        return masks[images] == positions[:, None, None]

    def _compute_semantic_loss(self) -> Tensor:
        if not isinstance(self.predictions["proto"], tuple):
            return self.strides.new_zeros(())
        logits, classes = self.predictions["proto"][1].float(), self.batch["sem_masks"]
        coverage = self.batch["masks"]
        if not self.criterion.overlap:
            coverage = torch.zeros_like(classes).index_add_(0, self.objects.image_indices, coverage)
        classes, coverage = (
            functional.interpolate(x[:, None], logits.shape[2:]) for x in (classes, coverage)
        )
        targets = torch.zeros_like(logits).scatter_(1, classes.long(), (coverage != 0).float())
        return self.criterion.bcedice_loss(logits, targets)


class MaskOverlapSegmentTerms(SegmentTerms):
    """For YOLO26, which assigns anchors by the mean of box IoU and mask IoU."""

    def compute_overlaps(self, rows: slice, is_candidate: Tensor) -> Tensor:
        assigner, images = self.criterion.assigner, self.objects.image_indices[rows]
        box_overlaps = super().compute_overlaps(rows, is_candidate)
        scores = select_class_scores(self.predictions["scores"], images, self.objects.classes[rows])
        metrics = scores.pow(assigner.alpha) * box_overlaps.pow(assigner.beta) + assigner.eps
        candidate_count = min(_MASK_CANDIDATE_FACTOR * assigner.topk, len(self.points))
        top = torch.where(is_candidate, metrics, 0).topk(candidate_count).indices

        prototypes = self.prototypes
        mask_shape = prototypes.shape[2:]
        logits = self.rows["mask_coefficient"][images[:, None], top] @ prototypes.flatten(2)[images]
        boxes = self.predicted_boxes[images[:, None], top] * mask_shape[0] / self.batch["img"].shape[2]
        predicted = crop_mask((logits > 0).float().view(-1, *mask_shape), boxes.flatten(0, 1)).view_as(logits)
        expected = functional.interpolate(self.object_masks[rows, None].float(), mask_shape).flatten(2)
        intersections = (predicted @ expected.mT)[..., 0]
        unions = predicted.sum(2) + expected.sum(2) - intersections
        return box_overlaps.scatter_add(1, top, intersections / unions.clamp(min=1)) / 2

    def count_elements_per_object(self) -> int:
        return _MASK_CANDIDATE_FACTOR * self.criterion.assigner.topk * self.prototypes.shape[2:].numel() // 4
