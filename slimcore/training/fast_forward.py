"""A network's training pass with fewer GPU kernels, for use inside a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slimcore.yolo.checkpoint import Network
from slimcore.yolo.fused_blocks import clone_with_fused_norms


def create_fast_forward(model: Network, dtype: torch.dtype, *, uses_triton: bool) -> Callable[[Tensor], Any]:
    """Return a function that equals `model` under autocast to `dtype`, and shares its parameters."""
    if uses_triton:
        from slimcore.training.kernels import apply_batch_norm_silu

        model = clone_with_fused_norms(model, apply_batch_norm_silu)
    if dtype == torch.float32:
        return model
    weights = {
        f"{name}.weight": module.weight
        for name, module in model.named_modules()
        if type(module) is nn.Conv2d and module.weight.requires_grad
    }

    def run_forward(images: Tensor) -> Any:
        converted = _ConvertWeights.apply(dtype, *weights.values())
        return torch.func.functional_call(model, dict(zip(weights, converted, strict=True)), images.to(dtype))

    return run_forward


class _ConvertWeights(torch.autograd.Function):
    """Converts all the weights, and later their gradients, in one kernel. Autocast takes one for each."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.weights = weights
        converted = [torch.empty_like(weight, dtype=dtype) for weight in weights]
        torch._foreach_copy_(converted, weights)
        return tuple(converted)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        converted = [torch.empty_like(weight) for weight in ctx.weights]
        torch._foreach_copy_(converted, gradients)
        return None, *converted
