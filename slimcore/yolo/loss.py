"""The model's task loss, and its assignment of anchors to objects."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from ultralytics.utils import IterableSimpleNamespace

from slimcore.yolo.checkpoint import Network, get_unpruned_strides
from slimcore.yolo.images import Batch


class TaskLoss:
    """Wraps the criterion that Ultralytics defines for `model`.

    Args:
        model: The network, already on its training device. Its `args` attribute is replaced.
        args: Ultralytics' settings. `epochs` must be the length of this run.
    """

    def __init__(self, model: Network, args: dict[str, Any]) -> None:
        model.args = IterableSimpleNamespace(**args)
        self._criterion = model.init_criterion()
        # The assigner enlarges small objects to the second level's stride, so that they cover several
        # anchors. Preserve that when the head has only the first level.
        strides = get_unpruned_strides(model)
        for criterion in (
            getattr(self._criterion, name, self._criterion) for name in ("one2many", "one2one")
        ):
            if hasattr(criterion, "assigner") and len(strides) > 1:
                criterion.assigner.stride_val = max(criterion.assigner.stride_val, strides[1])

    def __call__(self, outputs: Any, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Return the total loss and its named terms in float32. Box coordinates need more than float16."""
        loss, terms = self._criterion(tree_map_only(torch.Tensor, torch.Tensor.float, outputs), batch)
        return loss.sum(), terms

    def get_batch_scale(self, batch: Batch) -> int:
        """Return the factor by which the loss exceeds a per-image mean: the batch size, or 1 for a
        classifier.
        """
        return len(batch["img"]) if "bboxes" in batch else 1

    def on_epoch_end(self) -> None:
        """Advance the schedule that shifts loss weight between the heads of a dual-head model."""
        if hasattr(self._criterion, "update"):
            self._criterion.update()

    def compute_assignments(self, outputs: Any, batch: Batch) -> list[tuple[int, torch.Tensor]]:
        """Return the class id and the per-anchor assignment weights of each object in `batch`."""
        assignments: list[tuple[int, torch.Tensor]] = []

        def record_assignments(
            _: Any, inputs: tuple[torch.Tensor, ...], result: tuple[torch.Tensor, ...]
        ) -> None:
            classes, is_valid = inputs[3], inputs[5]
            _, _, scores, is_foreground, object_indices = result
            weights = scores.sum(-1) * is_foreground
            for image_index, index in is_valid[..., 0].nonzero().tolist():
                assignments.append(
                    (
                        int(classes[image_index, index]),
                        (weights[image_index] * (object_indices[image_index] == index)).cpu(),
                    )
                )

        with getattr(self._criterion, "one2many", self._criterion).assigner.register_forward_hook(
            record_assignments
        ):
            self(outputs, batch)
        return assignments
