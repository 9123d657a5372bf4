"""Translations of the ONNX operators that rearrange a tensor's elements."""

from collections.abc import Mapping

import onnx
from ai_edge_litert import schema_py_generated as schema

from slimcore.export.litert.graph import (
    TranslatedGraph,
    UnsupportedNodeError,
    get_attribute,
    permute_axes,
    require_attributes,
)


def translate_concat(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate Concat. LiteRT requires int8 operands to have the output's quantization."""
    channels_last = graph.is_channels_last(*node.input)
    quantization = graph.find_output_quantization(node, node.input)
    operands = [
        graph.convert_tensor(
            graph.get_tensor(name, channels_last=channels_last, keep_int8=True), quantization
        )
        for name in node.input
    ]
    axes = range(len(operands[0].shape))
    axis = permute_axes(axes, channels_last=channels_last).index(axes[get_attribute(node, "axis")])
    graph.add_result(
        node,
        "CONCATENATION",
        operands,
        options=schema.ConcatenationOptionsT(axis=axis),
        quantization=quantization,
        channels_last=channels_last,
    )


def translate_reshape(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate an operator that changes only the shape, such as Reshape or Flatten."""
    shape = graph.builder.add_indices(graph.get_shape(node.output[0]))
    graph.add_result(node, "RESHAPE", [graph.get_tensor(node.input[0]), shape])


def translate_transpose(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate Transpose, combined with the conversion from the operand's layout."""
    channels_last = graph.is_channels_last(node.input[0])
    operand = graph.get_tensor(node.input[0], channels_last=channels_last)
    axes = range(len(operand.shape))
    stored_axes = permute_axes(axes, channels_last=channels_last)
    permutation = tuple(stored_axes.index(axis) for axis in get_attribute(node, "perm", axes[::-1]))
    if permutation != tuple(axes):
        operand = graph.transpose_tensor(operand, permutation)
    graph.set_tensor(node.output[0], operand)


def translate_split(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate Split into one slice for each output."""
    axis, start = get_attribute(node, "axis", 0), 0
    for name in node.output:
        stop = start + graph.get_shape(name)[axis]
        _add_slice(graph, node.input[0], name, {axis: slice(start, stop)})
        start = stop


def translate_slice(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate Slice with constant bounds and positive steps."""
    starts, stops = graph.get_constant_input(node, 1), graph.get_constant_input(node, 2)
    axes = graph.get_constant_input(node, 3, range(len(starts)))
    steps = graph.get_constant_input(node, 4, [1] * len(starts))
    if min(steps) < 1:
        raise UnsupportedNodeError(node, f"with a step of {min(steps)}")
    slices = {axis: slice(*bounds) for axis, *bounds in zip(axes, starts, stops, steps, strict=True)}
    _add_slice(graph, node.input[0], node.output[0], slices)


def translate_pad(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate padding with zeros."""
    require_attributes(node, mode=b"constant")
    pads = graph.get_constant_input(node, 1)
    has_axes = graph.get_constant_input(node, 3) is not None
    if has_axes or graph.get_constant_input(node, 2, 0) != 0 or pads.min() < 0:
        raise UnsupportedNodeError(node, "with `axes`, a non-zero value or a negative width")
    channels_last = graph.is_channels_last(node.input[0])
    operand = graph.get_tensor(node.input[0], channels_last=channels_last, keep_int8=True)
    widths = permute_axes(pads.reshape(2, -1).T.tolist(), channels_last=channels_last)
    inputs = [operand, graph.builder.add_indices(widths)]
    graph.add_result(node, "PAD", inputs, quantization=operand.quantization, channels_last=channels_last)


def _add_slice(graph: TranslatedGraph, name: str, output_name: str, slices: Mapping[int, slice]) -> None:
    """Compute the value `output_name` from `name`. The keys of `slices` are ONNX axes."""
    ranges = [range(size) for size in graph.get_shape(name)]
    for axis, axis_slice in slices.items():
        ranges[axis] = ranges[axis][axis_slice]
    channels_last = graph.is_channels_last(name)
    stored_ranges = permute_axes(ranges, channels_last=channels_last)
    inputs = [
        graph.get_tensor(name, channels_last=channels_last),
        graph.builder.add_indices([indices.start for indices in stored_ranges]),
        graph.builder.add_indices([indices.stop for indices in stored_ranges]),
        graph.builder.add_indices([indices.step for indices in stored_ranges]),
    ]
    shape = [len(indices) for indices in stored_ranges]
    output = graph.builder.add_operator("STRIDED_SLICE", inputs, shape, options=schema.StridedSliceOptionsT())
    graph.set_tensor(output_name, output, channels_last=channels_last)
