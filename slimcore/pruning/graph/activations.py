"""Recognition of elementwise activations by their behaviour, and pruning of their per-channel parameters."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

_LAYER_TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d)
_MIN_CURVED_FRACTION = 0.2


def is_elementwise_module(module: nn.Module, channel_count: int) -> bool:
    """Return whether each output element depends only on the input element at the same index.

    The module may have per-channel parameters, provided that `prune_activation` handles them correctly.
    """
    if any(isinstance(child, _LAYER_TYPES) for child in module.modules()):
        return False

    def create_pruned(keep_mask: Tensor) -> nn.Module:
        pruned = copy_for_probing(module)
        prune_activation(pruned, keep_mask)
        return pruned

    return is_elementwise(create_pruned, channel_count)


@torch.no_grad()
def is_elementwise(
    create_function: Callable[[Tensor], Callable[[Tensor], Tensor]], channel_count: int
) -> bool:
    """Test on random CPU data that a function commutes with slicing along every axis.

    Args:
        create_function: Returns the function for the channels that a boolean mask keeps.
    """
    generator = torch.Generator().manual_seed(0)
    features = 3 * torch.randn(2, channel_count, 4, 4, generator=generator)
    ranks = torch.randperm(channel_count, generator=generator)
    try:
        expected = create_function(ranks >= 0)(features.clone())
        for keep_mask in (ranks < 1, ranks % 2 == 0, ranks < max(1, channel_count - 1)):
            sliced = features[1:, keep_mask, 1:, 1:3]
            actual = create_function(keep_mask)(sliced.clone())
            is_equal = actual.shape == sliced.shape and torch.allclose(
                actual, expected[1:, keep_mask, 1:, 1:3], rtol=1e-4, atol=1e-5, equal_nan=True
            )
            if not is_equal:
                return False
    except Exception:
        # The function requires its original shape.
        return False
    return True


@torch.no_grad()
def is_smooth(module: nn.Module, channel_count: int) -> bool:
    """Return whether an elementwise module is curved like SiLU, not piecewise linear like ReLU."""
    grid = torch.linspace(-3, 3, 49).repeat(1, channel_count, 1, 1)
    is_curved = copy_for_probing(module)(grid).diff(n=2).abs() > 1e-4
    return float(is_curved.float().mean()) > _MIN_CURVED_FRACTION


def copy_for_probing(module: nn.Module) -> nn.Module:
    """Return a float32 copy on the CPU, in evaluation mode and without forward hooks."""
    hooks = [
        table for child in module.modules() for table in (child._forward_pre_hooks, child._forward_hooks)
    ]
    return (
        copy.deepcopy(module, {id(table): type(table)() for table in hooks}).to("cpu", torch.float32).eval()
    )


def list_channel_tensors(module: nn.Module, channel_count: int) -> list[Tensor]:
    """List the parameters and buffers that have an axis of length `channel_count`."""
    tensors = [*module.parameters(), *module.buffers()]
    return [tensor for tensor in tensors if channel_count > 1 and channel_count in tensor.shape]


def prune_activation(module: nn.Module, keep_mask: Tensor) -> None:
    """Remove the parameters of the channels that `keep_mask` excludes, and update stored channel counts."""
    tensors = list_channel_tensors(module, len(keep_mask))
    if not tensors:
        return
    for tensor in tensors:
        indices = keep_mask.nonzero()[:, 0].to(tensor.device)
        tensor.data, tensor.grad = tensor.data.index_select(tensor.shape.index(len(keep_mask)), indices), None
    for child in module.modules():
        for name, value in vars(child).items():
            if type(value) is int and value == len(keep_mask):
                vars(child)[name] = int(keep_mask.sum())
