"""Removes detection levels, and the deepest backbone stage once it has no head."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from slimcore.pruning.graph.dependency_graph import is_inside_module
from slimcore.pruning.graph.tracer import trace_model
from slimcore.pruning.transforms.bias_folding import add_bias_correction, compute_input_means
from slimcore.pruning.transforms.removal import select_input_channels
from slimcore.yolo import blocks, topology
from slimcore.yolo.checkpoint import Network
from slimcore.yolo.layers import get_layer_name, list_layers


def get_level_name(stride: int) -> str:
    """Return the pyramid level of `stride`, such as `P3` for 8."""
    return f"P{stride.bit_length() - 1}"


def remove_detection_heads(model: Network, remaining_levels: tuple[str, ...]) -> None:
    """Remove the head branches that are not in `remaining_levels`, and every layer that feeds only those."""
    strides = topology.get_level_strides(model)
    topology.select_levels(
        model, [index for index, stride in enumerate(strides) if get_level_name(stride) in remaining_levels]
    )
    _update_model_strides(model)


@dataclass(frozen=True)
class _LayerDataFlow:
    """By layer index, the output tensor and the convolutions that read it directly."""

    outputs: dict[int, Tensor]
    consumers: dict[int, list[str]]


def remove_deepest_stage(model: Network, images: Tensor) -> str | None:
    """Remove the deepest stage if it has no head and its output is only concatenated.

    Its mean output on `images` is folded into its consumers' biases.

    Returns:
        The stage's level name, or None if it cannot be removed.
    """
    flow, reachable = _trace_data_flow(model), topology.find_reachable_layers(model)
    strides = _compute_layer_strides(model, flow)
    max_stride = max(strides.values())
    if max_stride in topology.get_level_strides(model):
        return None
    stage_indices: set[int] = set()
    for index in sorted(reachable):
        is_source_in_stage = [source in stage_indices for source in topology.get_source_layers(model, index)]
        if (
            strides.get(index) == max_stride
            or all(is_source_in_stage)
            or (any(is_source_in_stage) and not topology.is_concat(model, index))
        ):
            stage_indices.add(index)
    concat_indices = [
        index
        for index in sorted(reachable - stage_indices)
        if stage_indices.intersection(topology.get_source_layers(model, index))
    ]
    graph = trace_model(model)
    head_index = len(list_layers(model)) - 1
    if head_index in stage_indices or not all(
        _has_only_conv_consumers(model, flow, concat_index) for concat_index in concat_indices
    ):
        return None
    means = compute_input_means(
        model, [name for concat_index in concat_indices for name in flow.consumers[concat_index]], images
    )
    for concat_index in concat_indices:
        sources = topology.get_source_layers(model, concat_index)
        keep_mask = torch.cat(
            [torch.full(flow.outputs[source].shape[1:2], source not in stage_indices) for source in sources]
        )
        for name in flow.consumers[concat_index]:
            add_bias_correction(model, graph, name, means[name] * ~keep_mask, images.shape[-1])
            select_input_channels(model.get_submodule(name), keep_mask)
        topology.set_source_layers(
            model, concat_index, [source for source in sources if source not in stage_indices]
        )
    _update_model_strides(model)
    return get_level_name(max_stride)


def _update_model_strides(model: Network) -> None:
    layer_strides = _compute_layer_strides(model, _trace_data_flow(model))
    topology.set_model_strides(model, max(layer_strides.values()))


def _compute_layer_strides(model: Network, flow: _LayerDataFlow) -> dict[int, int]:
    """Return the stride of each layer that the head depends on, by index."""
    input_size, reachable = blocks.create_probe_image(model).shape[-1], topology.find_reachable_layers(model)
    return {
        index: input_size // output.shape[-1] for index, output in flow.outputs.items() if index in reachable
    }


def _has_only_conv_consumers(model: Network, flow: _LayerDataFlow, concat_index: int) -> bool:
    """Return whether every consumer of a concatenation reads it with dense convolutions and no shortcut."""
    consumer_indices = [
        index
        for index in topology.find_reachable_layers(model)
        if concat_index in topology.get_source_layers(model, index)
    ]
    consumer_names = flow.consumers[concat_index]
    return (
        all(
            any(is_inside_module(name, get_layer_name(consumer_index)) for name in consumer_names)
            for consumer_index in consumer_indices
        )
        and all(model.get_submodule(name).groups == 1 for name in consumer_names)
        and not any(
            blocks.has_shortcut(list_layers(model)[consumer_index]) for consumer_index in consumer_indices
        )
    )


def _trace_data_flow(model: Network) -> _LayerDataFlow:
    outputs: dict[int, Tensor] = {}
    inputs: dict[str, Tensor] = {}

    def create_output_hook(index: int) -> Callable[[nn.Module, object, object], None]:
        def record_output(module: nn.Module, arguments: object, output: object) -> None:
            if isinstance(output, Tensor):
                outputs[index] = output

        return record_output

    def create_input_hook(name: str) -> Callable[[nn.Module, tuple[Tensor]], None]:
        return lambda _, arguments: inputs.update({name: arguments[0]})

    with ExitStack() as stack, blocks.enable_all_branches(model):
        for index, layer in enumerate(list_layers(model)):
            stack.enter_context(layer.register_forward_hook(create_output_hook(index)))
        for name, module in model.named_modules():
            if isinstance(module, nn.Conv2d):
                stack.enter_context(module.register_forward_pre_hook(create_input_hook(name)))
        model(blocks.create_probe_image(model))
    consumer_names = {
        index: [name for name, layer_input in inputs.items() if layer_input is output]
        for index, output in outputs.items()
    }
    return _LayerDataFlow(outputs, consumer_names)
