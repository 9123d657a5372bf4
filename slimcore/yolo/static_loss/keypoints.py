"""The loss terms of one pose head."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from slimcore.yolo.static_loss.boxes import DetectionTerms, LossTerms

_MAX_NORMALIZED_ERROR = 100


class PoseTerms(DetectionTerms):
    """The detection terms plus the keypoint position, visibility and likelihood losses."""

    def compute(self) -> LossTerms:
        terms, criterion, slots = super().compute(), self.criterion, self.assignment
        offsets = self.select_slots(self.rows["kpts"]).unflatten(1, tuple(criterion.kpt_shape))
        predicted = criterion.kpts_decode(self.slot_points, offsets)
        labels = self.keypoints[slots.object_indices]
        positions = labels[..., :2] / self.slot_strides[:, None]
        is_visible = (labels[..., 2] != 0) & slots.is_foreground[:, None]
        sides = self.slot_target_boxes[:, 2:] - self.slot_target_boxes[:, :2]
        # The stock loss is a mean over all the slots, of which the background ones add zero.
        slot_mean = criterion.keypoint_loss(predicted, positions, is_visible, sides[:, :1] * sides[:, 1:])
        foreground_mean = slot_mean * len(predicted) / slots.is_foreground.sum().clamp(min=1)
        terms["pose_loss"] = criterion.hyp.pose * foreground_mean
        terms["kobj_loss"] = torch.zeros_like(slot_mean)
        if predicted.shape[2] == 3:
            losses = functional.binary_cross_entropy_with_logits(
                predicted[..., 2], is_visible.float(), reduction="none"
            )
            terms["kobj_loss"] = criterion.hyp.kobj * self.average_over_foreground(losses.mean(1))
        if criterion.rle_loss is not None:
            likelihood_loss = self._compute_likelihood_loss(predicted[..., :2] - positions, is_visible)
            terms["rle_loss"] = criterion.hyp.rle * likelihood_loss
        return terms

    @cached_property
    def keypoints(self) -> Tensor:
        """Each object's keypoints: x and y in pixels, and visibility."""
        keypoints = self.batch["keypoints"]
        return torch.cat([keypoints[..., :2] * self.image_size, keypoints[..., 2:]], 2)

    def _compute_likelihood_loss(self, errors: Tensor, is_visible: Tensor) -> Tensor:
        """Residual log-likelihood estimation (Li et al., 2021), averaged over the visible keypoints."""
        criterion = self.criterion
        sigmas = self.select_slots(self.rows["kpts_sigma"]).view(-1, 2).sigmoid()
        sigmas = sigmas.clamp(min=torch.finfo(sigmas.dtype).tiny)
        errors = errors.flatten(0, 1) / (sigmas + 1e-9)
        is_counted = is_visible & errors.isfinite().all(1).view_as(is_visible)
        errors = torch.where(is_counted.view(-1, 1), errors, 0)
        errors = errors.clamp(-_MAX_NORMALIZED_ERROR, _MAX_NORMALIZED_ERROR)
        weights = (criterion.target_weights * is_counted).flatten()
        mean = criterion.rle_loss(sigmas, criterion.flow_model.log_prob(errors), errors, weights)
        return mean * len(errors) / is_counted.sum().clamp(min=1)


class SimilarityPoseTerms(PoseTerms):
    """For YOLO26, which assigns anchors by keypoint similarity."""

    @cached_property
    def predicted_keypoints(self) -> Tensor:
        offsets = self.rows["kpts"].detach().unflatten(2, tuple(self.criterion.kpt_shape))
        return self.criterion.kpts_decode(self.points, offsets)[..., :2] * self.strides[:, None]

    def compute_overlaps(self, rows: slice, is_candidate: Tensor) -> Tensor:
        images, image_count = self.objects.image_indices[rows], len(self.predicted_boxes)
        # These indices broadcast to every pair of an object and an anchor of its image.
        pairs = (
            images[:, None],
            torch.arange(len(images), device=images.device)[:, None],
            torch.arange(len(self.points), device=images.device)[None],
        )
        return self.criterion.assigner.pair_overlaps(
            pairs,
            self.objects.boxes[rows].expand(image_count, -1, -1),
            self.predicted_boxes,
            self.predicted_keypoints,
            self.keypoints[rows].expand(image_count, -1, -1, -1),
        )

    def count_elements_per_object(self) -> int:
        return len(self.points) * self.criterion.kpt_shape[0]
