"""Fisher importance: estimates the loss increase from removing a channel or block, from gradients.

A removal changes an activation by Δ, and the loss by approximately gradient · Δ. The square of that, summed
over images, is the Fisher importance (Theis et al., 2018). Δ is the channel's or block's output, minus the
part that a shortcut preserves.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from slimcore.latency import exclusive_lock
from slimcore.pruning.graph.dependency_graph import Block, DependencyGraph
from slimcore.pruning.importance.criteria import ScoreArray
from slimcore.ridge import fit_ridge_regression
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.images import Batch
from slimcore.yolo.loss import TaskLoss
from slimcore.yolo.memory_format import select_memory_format

DEPTH_FACTOR = 4
"""Scales block importance: fine-tuning recovers lost width better than depth, which gradients do not show."""


@dataclass(frozen=True, eq=False)
class FisherImportance:
    """The importance of a model's channels and blocks."""

    channels: ScoreArray
    """By channel id."""
    blocks: dict[Block, float]
    linear_approximations: dict[Block, Tensor]
    """For each block without a shortcut, its least-squares linear map, of shape (outputs, inputs + 1)."""


def compute_fisher_importance(
    checkpoint: Checkpoint,
    graph: DependencyGraph,
    blocks: Iterable[Block],
    batches: Iterable[Batch],
    device: torch.device,
    dtype: torch.dtype,
) -> FisherImportance:
    """Accumulate the importance over `batches`, on a copy of the model.

    Args:
        checkpoint: The model and its loss settings.
        graph: The model's dependency graph.
        blocks: The blocks to score. Any that receives no gradient is omitted from the result.
        batches: Labeled training batches on `device`.
        device: The device to compute on.
        dtype: The autocast precision.
    """
    # BatchNorm uses each batch's statistics, which cancel any shift that fine-tuning would remove.
    memory_format = select_memory_format(checkpoint.model)
    model = copy.deepcopy(checkpoint.model).to(device, memory_format=memory_format)
    model.train().requires_grad_(False)
    loss, gates = TaskLoss(model, checkpoint.args), torch.empty(0)
    for norm in graph.norms:
        ids = torch.from_numpy(norm.channels).to(device)
        model.get_submodule(norm.name).register_forward_hook(
            lambda _, __, output, ids=ids: output * gates[:, ids, None, None].to(output.dtype)
        )
    hooks = {block: _BlockStatisticsHook(model.get_submodule(block.name), block.shortcut) for block in blocks}
    channel_importance = torch.zeros(graph.id_count, dtype=torch.float64, device=device)
    for batch in batches:
        exclusive_lock.yield_to_benchmark()
        # One gate for each image and id, so tied channels add their effects before the square.
        gates = torch.ones(len(batch["img"]), graph.id_count, device=device, requires_grad=True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            outputs = model(batch["img"].contiguous(memory_format=memory_format))
        [gradient] = torch.autograd.grad(loss(outputs, batch)[0], gates)
        channel_importance += _replace_non_finite(gradient).double().square().sum(0)
    active_hooks = {block: hook for block, hook in hooks.items() if hook.importance}
    return FisherImportance(
        channels=channel_importance.cpu().numpy(),
        blocks={block: DEPTH_FACTOR * float(hook.importance) for block, hook in active_hooks.items()},
        linear_approximations={
            block: hook.fit_linear_approximation()
            for block, hook in active_hooks.items()
            if not block.shortcut
        },
    )


class _BlockStatisticsHook:
    """Accumulates a block's importance and regression sums from its inputs x, outputs y and gradients g."""

    def __init__(self, block: nn.Module, has_shortcut: bool) -> None:
        self._has_shortcut = has_shortcut
        self.importance = self._xx = self._xy = torch.tensor(0.0)
        block.register_forward_hook(self._on_forward)

    def _on_forward(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if output.requires_grad:
            x, y = inputs[0].detach(), output.detach()
            output.register_hook(lambda gradient: self._on_backward(x, y, gradient))

    def _on_backward(self, *tensors: Tensor) -> None:
        x, y, g = (
            _replace_non_finite(tensor.float()).permute(0, 2, 3, 1).flatten(1, 2) for tensor in tensors
        )
        effects = (g * (y - x if self._has_shortcut else y)).sum(1)
        self.importance = self.importance + effects.double().square().sum()
        if not self._has_shortcut:
            x = torch.cat([x, torch.ones_like(x[..., :1])], 2)
            # Most positions are background. Weighting by gradient norm fits those that affect the loss.
            weighted = (x * g.norm(dim=2, keepdim=True)).flatten(0, 1).T
            self._xx = self._xx + weighted @ x.flatten(0, 1)
            self._xy = self._xy + weighted @ y.flatten(0, 1)

    def fit_linear_approximation(self) -> Tensor:
        return fit_ridge_regression(self._xx.cpu(), self._xy.cpu()).T


def _replace_non_finite(tensor: Tensor) -> Tensor:
    """Replace NaN and infinity with zero, since a float16 gradient can overflow."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)
