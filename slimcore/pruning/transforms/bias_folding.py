"""A channel with γ = 0 still outputs act(β). Bias folding moves that constant into its consumers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from slimcore.image_size import ImageSize, get_height_width
from slimcore.pruning.graph.dependency_graph import DependencyGraph, KeepMask
from slimcore.yolo import blocks
from slimcore.yolo.checkpoint import Network


def fold_pruned_biases(model: Network, graph: DependencyGraph, keep_mask: KeepMask, imgsz: ImageSize) -> None:
    """Zero γ outside `keep_mask`, and fold those channels' outputs into their consumers' biases.

    Call it before `remove_channels`. It is exact except at the border of padded convolutions, where it
    preserves the mean.
    """
    for norm in graph.norms:
        model.get_submodule(norm.name).weight.data[torch.from_numpy(~keep_mask[norm.channels])] = 0
    consumers = [layer for layer in graph.layers if not layer.depthwise and not keep_mask[layer.inputs].all()]
    means = compute_input_means(model, [layer.name for layer in consumers], blocks.create_probe_image(model))
    for layer in consumers:
        constants = means[layer.name] * torch.from_numpy(~keep_mask[layer.inputs])
        add_bias_correction(model, graph, layer.name, constants, imgsz)


def compute_input_means(model: Network, layer_names: list[str], images: Tensor) -> dict[str, Tensor]:
    """Return the mean of each input channel on `images`, for each of the named layers."""
    means = {}

    def create_hook(name: str) -> Callable[[nn.Module, tuple[Tensor]], None]:
        return lambda _, inputs: means.update({name: inputs[0].transpose(0, 1).flatten(1).mean(1)})

    with ExitStack() as stack, blocks.enable_all_branches(model):
        for name in layer_names:
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(create_hook(name)))
        model(images)
    return means


def add_bias_correction(
    model: Network, graph: DependencyGraph, layer_name: str, constants: Tensor, imgsz: ImageSize
) -> None:
    """Shift a layer's output by its mean response to inputs that have the per-channel values `constants`."""
    module: Any = model.get_submodule(layer_name)
    weight = module.weight.detach()
    if isinstance(module, nn.Linear):
        shift = weight @ constants
    elif isinstance(module, nn.ConvTranspose2d):
        shift = constants @ weight.sum((2, 3)) / (module.stride[0] * module.stride[1])
    else:
        layer = next(layer for layer in graph.layers if layer.name == layer_name)
        input_shape = [
            max(1, layer.input_size * side // graph.input_size) for side in get_height_width(imgsz)
        ]
        shift = (
            weight.flatten(1)
            @ torch.outer(constants, _compute_kernel_coverage(module, input_shape)).flatten()
        )
    norm_name = next((norm.name for norm in graph.norms if norm.source_layer == layer_name), None)
    if norm_name:
        model.get_submodule(norm_name).running_mean -= shift
    else:
        module.bias = nn.Parameter(shift if module.bias is None else module.bias + shift, requires_grad=False)


def _compute_kernel_coverage(conv: nn.Conv2d, input_shape: list[int]) -> Tensor:
    """Return, for each kernel element, the fraction of output positions at which it is not on padding."""
    unit_kernels = torch.eye(conv.weight.shape[2:].numel()).view(-1, 1, *conv.kernel_size)
    coverage = functional.conv2d(
        torch.ones(1, 1, *input_shape), unit_kernels, None, conv.stride, conv.padding, conv.dilation
    )
    return coverage.mean((0, 2, 3))
