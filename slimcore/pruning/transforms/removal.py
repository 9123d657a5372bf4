"""Channel and block removal. Tensors shrink in place inside stock modules, so the result is a stock model."""

from typing import Any

import torch
from torch import Tensor, nn

from slimcore.pruning.graph.activations import prune_activation
from slimcore.pruning.graph.dependency_graph import Block, DependencyGraph, KeepMask
from slimcore.yolo import blocks
from slimcore.yolo.checkpoint import Network


def remove_channels(model: Network, graph: DependencyGraph, keep_mask: KeepMask) -> None:
    """Remove the channels outside `keep_mask`, which is equivalent to setting their γ and β to zero."""
    for layer in graph.layers:
        module = model.get_submodule(layer.name)
        input_mask, output_mask = (
            torch.from_numpy(keep_mask[layer.inputs]),
            torch.from_numpy(keep_mask[layer.outputs]),
        )
        if not output_mask.all():
            output_axis = 1 if isinstance(module, nn.ConvTranspose2d) else 0
            _select_along_axis(module, "weight", output_mask, dim=output_axis)
            _select_along_axis(module, "bias", output_mask)
            module.out_channels = int(output_mask.sum())
        if layer.depthwise:
            module.in_channels = module.groups = module.out_channels
        elif not input_mask.all():
            select_input_channels(module, input_mask)
    for norm in graph.norms:
        module, channel_mask = model.get_submodule(norm.name), torch.from_numpy(keep_mask[norm.channels])
        for name in ("weight", "bias", "running_mean", "running_var"):
            _select_along_axis(module, name, channel_mask)
        module.num_features = int(channel_mask.sum())
    for name, ids in graph.activations.items():
        prune_activation(model.get_submodule(name), torch.from_numpy(keep_mask[ids]))
    for name, part in graph.splits.items():
        blocks.set_split_width(model.get_submodule(name), int(keep_mask[part].sum()))


def remove_blocks(model: Network, removed_blocks: tuple[Block, ...]) -> None:
    """Replace each block with the identity. `removed_blocks` must be in forward order."""
    # In reverse order, so that the remaining block indices and concatenation offsets stay valid.
    for block in reversed(removed_blocks):
        if block.concat_consumer is None:
            model.set_submodule(block.name, blocks.create_identity_layer(model.get_submodule(block.name)))
            continue
        consumer, width = model.get_submodule(block.concat_consumer), len(block.outputs)
        block_channels = slice(block.concat_offset, block.concat_offset + width)
        consumer.weight.data[:, block.concat_offset - width : block.concat_offset] += consumer.weight.data[
            :, block_channels
        ]
        input_mask = torch.ones(consumer.in_channels, dtype=torch.bool)
        input_mask[block_channels] = False
        select_input_channels(consumer, input_mask)
        container, _, index = block.name.rpartition(".")
        del model.get_submodule(container)[int(index)]


def select_input_channels(module: Any, input_mask: Tensor) -> None:
    """Keep only the input channels of a convolution or linear layer that `input_mask` selects."""
    input_axis = 0 if isinstance(module, nn.ConvTranspose2d) else 1
    _select_along_axis(module, "weight", input_mask, dim=input_axis)
    if isinstance(module, nn.Linear):
        module.in_features = int(input_mask.sum())
    else:
        module.in_channels = int(input_mask.sum())


def _select_along_axis(module: nn.Module, name: str, keep_mask: Tensor, dim: int = 0) -> None:
    tensor = getattr(module, name)
    if tensor is None:
        return
    selected = tensor.detach().index_select(dim, keep_mask.nonzero()[:, 0].to(tensor.device))
    if isinstance(tensor, nn.Parameter):
        selected = nn.Parameter(selected, requires_grad=False)
    setattr(module, name, selected)
