"""Replaces a block without a shortcut by its linear approximation, folded into its consumers' weights."""

import numpy as np
import torch
from torch import Tensor, nn

from slimcore.image_size import ImageSize
from slimcore.pruning.graph.dependency_graph import Block, DependencyGraph, is_inside_module
from slimcore.pruning.transforms.bias_folding import add_bias_correction
from slimcore.yolo.checkpoint import Network


def fold_linear_approximation(
    model: Network, graph: DependencyGraph, block: Block, linear_map: Tensor, imgsz: ImageSize
) -> None:
    """Fold `linear_map`, of shape (outputs, inputs + 1), into the consumers of `block`.

    Call it before `remove_blocks`. It is exact for a linear block, except at the border of padded consumers.
    """
    for layer in graph.layers:
        if is_inside_module(layer.name, block.name):
            continue
        consumer = model.get_submodule(layer.name)
        input_axis = 0 if isinstance(consumer, nn.ConvTranspose2d) else 1
        weight = consumer.weight.data.movedim(input_axis, -1)
        for start in np.flatnonzero(layer.inputs == block.outputs[0]).tolist():
            block_channels = slice(start, start + len(block.outputs))
            constants = torch.zeros(len(layer.inputs))
            constants[block_channels] = linear_map[:, -1]
            add_bias_correction(model, graph, layer.name, constants, imgsz)
            weight[..., block_channels] = weight[..., block_channels] @ linear_map[:, :-1]
