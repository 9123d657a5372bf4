"""A model's total loss on a padded batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import loss as stock

from slimcore.yolo.checkpoint import Network
from slimcore.yolo.images import Batch
from slimcore.yolo.loss import TaskLoss
from slimcore.yolo.static_loss.boxes import DetectionTerms, LossTerms, OrientedTerms
from slimcore.yolo.static_loss.keypoints import PoseTerms, SimilarityPoseTerms
from slimcore.yolo.static_loss.masks import MaskOverlapSegmentTerms, SegmentTerms

MIN_OBJECT_CAPACITY = 64

_TERMS: dict[type, type[DetectionTerms]] = {
    stock.v8DetectionLoss: DetectionTerms,
    stock.v8OBBLoss: OrientedTerms,
    stock.v8PoseLoss: PoseTerms,
    stock.PoseLoss26: SimilarityPoseTerms,
    stock.v8SegmentationLoss: SegmentTerms,
    stock.SegmentLoss26: MaskOverlapSegmentTerms,
}


class UnsupportedLossError(Exception):
    """The model's criterion is not a stock one."""


class StaticLoss(TaskLoss):
    """A `TaskLoss` with static shapes, for the batches that `pad_batches` returns.

    Raises:
        UnsupportedLossError: The criterion has no static equivalent.
    """

    def __init__(self, model: Network, args: dict[str, Any]) -> None:
        super().__init__(model, args)
        criterion = self._criterion
        self._has_two_heads = type(criterion) is stock.E2ELoss
        head_type = type(criterion.one2many if self._has_two_heads else criterion)
        if head_type not in _TERMS and head_type is not stock.v8ClassificationLoss:
            raise UnsupportedLossError(f"the loss {head_type.__name__} has data-dependent shapes")
        self._terms_class = _TERMS.get(head_type)
        self._object_keys = {"batch_idx", "cls", "bboxes", "keypoints"}
        if not args["overlap_mask"]:
            self._object_keys.add("masks")
        self._one2many_weight = next(model.parameters()).new_zeros(())
        self._update_head_weights()

    def __call__(self, outputs: Any, batch: Batch) -> tuple[Tensor, LossTerms]:
        if not self._terms_class:
            return super().__call__(outputs, batch)
        if self._has_two_heads:
            one2many_terms = self._terms_class(self._criterion.one2many, outputs["one2many"], batch).compute()
            terms = self._terms_class(self._criterion.one2one, outputs["one2one"], batch).compute()
            loss = torch.lerp(_sum_terms(terms), _sum_terms(one2many_terms), self._one2many_weight)
        else:
            terms = self._terms_class(self._criterion, outputs, batch).compute()
            loss = _sum_terms(terms)
        return loss * len(batch["img"]), {name: term.detach() for name, term in terms.items()}

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self._update_head_weights()

    def pad_batches(self, batches: Sequence[Batch]) -> list[Batch]:
        """Drop each batch's non-tensor entries, and pad the objects to a common power-of-two capacity."""
        tensors = [{key: x for key, x in batch.items() if isinstance(x, Tensor)} for batch in batches]
        if not self._terms_class:
            return tensors
        object_count = max(len(batch["batch_idx"]) for batch in batches)
        capacity = max(MIN_OBJECT_CAPACITY, 1 << (object_count - 1).bit_length())
        return [self._pad_objects(batch, capacity) for batch in tensors]

    def _pad_objects(self, batch: Batch, capacity: int) -> Batch:
        object_count = len(batch["batch_idx"])
        padded = {"is_object": torch.arange(capacity, device=batch["img"].device) < object_count}
        for key, tensor in batch.items():
            if key in self._object_keys:
                padded[key] = tensor.new_zeros(capacity, *tensor.shape[1:], dtype=torch.float32)
                padded[key][:object_count] = tensor
            else:
                padded[key] = tensor.float()
        return padded

    def _update_head_weights(self) -> None:
        if self._has_two_heads:
            self._one2many_weight.fill_(self._criterion.o2m)


def _sum_terms(terms: LossTerms) -> Tensor:
    return torch.stack(list(terms.values())).sum()
