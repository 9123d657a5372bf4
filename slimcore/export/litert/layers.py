"""Translations of the ONNX operators that have weights or a spatial window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from slimcore.export.litert.flatbuffer import Quantization, Tensor
from slimcore.export.litert.graph import (
    TranslatedGraph,
    UnsupportedNodeError,
    get_attribute,
    require_attributes,
)

_MAX_WEIGHT = 127
_MAX_BIAS = 2**30
"""Half of the int32 accumulator's range. The products have the other half."""
_MIN_WEIGHT_SCALE = 1e-7
"""The scale of a channel whose weights and bias are all zero."""
_NO_PADS = [0, 0, 0, 0]


def translate_conv(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate a dense, grouped or depthwise 2D convolution."""
    weight = graph.get_constant_input(node, 1)
    if weight.ndim != 4:
        raise UnsupportedNodeError(node, f"with {weight.ndim - 2} spatial axes")
    quantization = _find_layer_quantization(graph, node)
    features = graph.get_tensor(node.input[0], channels_last=True, keep_int8=bool(quantization))
    strides, dilations = get_attribute(node, "strides", [1, 1]), get_attribute(node, "dilations", [1, 1])
    window = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
    padding = _find_padding_mode(node, features, window, strides)
    if padding is None:
        features, padding = _pad_features(graph, features, get_attribute(node, "pads")), schema.Padding.VALID
    geometry = {
        "padding": padding,
        "strideH": strides[0],
        "strideW": strides[1],
        "dilationHFactor": dilations[0],
        "dilationWFactor": dilations[1],
    }
    group_count = get_attribute(node, "group", 1)
    if group_count > 1 and weight.shape[1] == 1:
        operator = "DEPTHWISE_CONV_2D"
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=len(weight) // group_count, **geometry)
        parameters = _add_parameters(graph, node, features, weight.transpose(1, 2, 3, 0), channel_axis=3)
    else:
        operator, options = "CONV_2D", schema.Conv2DOptionsT(**geometry)
        parameters = _add_parameters(graph, node, features, weight.transpose(0, 2, 3, 1))
    inputs = [features, *parameters]
    graph.add_result(node, operator, inputs, options=options, quantization=quantization, channels_last=True)


def translate_conv_transpose(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate an unpadded transposed convolution."""
    require_attributes(
        node, group=1, dilations=[1, 1], pads=_NO_PADS, output_padding=[0, 0], auto_pad=b"NOTSET"
    )
    quantization = _find_layer_quantization(graph, node)
    features = graph.get_tensor(node.input[0], channels_last=True, keep_int8=bool(quantization))
    weight, bias = _add_parameters(
        graph, node, features, graph.get_constant_input(node, 1).transpose(1, 2, 3, 0)
    )
    output_shape = graph.builder.add_indices(graph.get_shape(node.output[0], channels_last=True))
    strides = get_attribute(node, "strides", [1, 1])
    graph.add_result(
        node,
        "TRANSPOSE_CONV",
        [output_shape, weight, features, bias],
        options=schema.TransposeConvOptionsT(
            padding=schema.Padding.VALID, strideH=strides[0], strideW=strides[1]
        ),
        quantization=quantization,
        channels_last=True,
    )


def translate_gemm(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate a linear layer."""
    require_attributes(node, alpha=1.0, beta=1.0, transA=0)
    quantization = _find_layer_quantization(graph, node)
    features = graph.get_tensor(node.input[0], keep_int8=bool(quantization))
    weight = graph.get_constant_input(node, 1)
    if not get_attribute(node, "transB", 0):
        weight = weight.T
    graph.add_result(
        node,
        "FULLY_CONNECTED",
        [features, *_add_parameters(graph, node, features, weight)],
        options=schema.FullyConnectedOptionsT(),
        quantization=quantization,
    )


def translate_pool(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate MaxPool or AveragePool."""
    require_attributes(node, ceil_mode=0, dilations=[1, 1])
    is_maximum = node.op_type == "MaxPool"
    if not is_maximum:
        require_attributes(node, pads=_NO_PADS)
    features = graph.get_tensor(node.input[0], channels_last=True, keep_int8=is_maximum)
    window, strides = get_attribute(node, "kernel_shape"), get_attribute(node, "strides", [1, 1])
    padding = _find_padding_mode(node, features, window, strides)
    if padding is None:
        # Explicit padding inserts zeros, which would exceed negative activations.
        raise UnsupportedNodeError(node, f"with pads={get_attribute(node, 'pads')}")
    options = schema.Pool2DOptionsT(
        padding=padding, strideH=strides[0], strideW=strides[1], filterHeight=window[0], filterWidth=window[1]
    )
    graph.add_result(
        node,
        "MAX_POOL_2D" if is_maximum else "AVERAGE_POOL_2D",
        [features],
        options=options,
        quantization=features.quantization,
        channels_last=True,
    )


def translate_global_average_pool(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate GlobalAveragePool into a mean over height and width."""
    inputs = [graph.get_tensor(node.input[0], channels_last=True), graph.builder.add_indices([1, 2])]
    graph.add_result(node, "MEAN", inputs, options=schema.ReducerOptionsT(keepDims=True), channels_last=True)


def translate_resize(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate nearest-neighbour upsampling, as torch exports it."""
    for name, expected, default in (
        ("mode", b"nearest", b"nearest"),
        ("coordinate_transformation_mode", b"asymmetric", b"half_pixel"),
        ("nearest_mode", b"floor", b"round_prefer_floor"),
    ):
        if (actual := get_attribute(node, name, default)) != expected:
            raise UnsupportedNodeError(node, f"with {name}={actual.decode()}")
    features = graph.get_tensor(node.input[0], channels_last=True, keep_int8=True)
    graph.add_result(
        node,
        "RESIZE_NEAREST_NEIGHBOR",
        [features, graph.builder.add_indices(graph.get_shape(node.output[0])[2:])],
        options=schema.ResizeNearestNeighborOptionsT(),
        quantization=features.quantization,
        channels_last=True,
    )


def _find_layer_quantization(graph: TranslatedGraph, node: onnx.NodeProto) -> Quantization | None:
    if node.input[1] not in graph.quantized_constants:
        return None
    return graph.find_output_quantization(node, node.input[:1])


def _add_parameters(
    graph: TranslatedGraph,
    node: onnx.NodeProto,
    features: Tensor,
    weight: NDArray[Any],
    channel_axis: int = 0,
) -> tuple[Tensor, Tensor]:
    """Add the weight and the bias of `node`, which are quantized per output channel if `features` is int8."""
    bias = graph.get_constant_input(node, 2, np.zeros(weight.shape[channel_axis], np.float32))
    if features.quantization is None:
        return graph.builder.add_constant(weight), graph.builder.add_constant(bias)
    [input_scale] = features.quantization.scales
    other_axes = tuple(axis for axis in range(weight.ndim) if axis != channel_axis)
    # The bias has the product of the two scales, so small weights could make it overflow int32.
    min_scales = np.maximum(np.abs(bias) / (input_scale * _MAX_BIAS), _MIN_WEIGHT_SCALE)
    scales = np.maximum(np.abs(weight).max(other_axes) / _MAX_WEIGHT, min_scales)
    int8_weight = np.rint(weight / np.expand_dims(scales, other_axes)).astype(np.int8)
    int32_bias = np.rint(bias / (scales * input_scale)).astype(np.int32)
    return (
        graph.builder.add_constant(int8_weight, Quantization(tuple(scales), axis=channel_axis)),
        graph.builder.add_constant(int32_bias, Quantization(tuple(scales * input_scale))),
    )


def _find_padding_mode(
    node: onnx.NodeProto, features: Tensor, window: Sequence[int], strides: Sequence[int]
) -> int | None:
    """Return the implicit padding mode that equals the `pads` of `node`, or None if neither does."""
    require_attributes(node, auto_pad=b"NOTSET")
    pads = get_attribute(node, "pads", _NO_PADS)
    if pads == _NO_PADS:
        return schema.Padding.VALID
    totals = [
        max(extent - 1 - (size - 1) % stride, 0)
        for size, extent, stride in zip(features.shape[1:3], window, strides, strict=True)
    ]
    # SAME puts the odd pixel at the end, so it differs from symmetric padding at stride 2 on an even size.
    same_pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return schema.Padding.SAME if pads == same_pads else None


def _pad_features(graph: TranslatedGraph, features: Tensor, pads: Sequence[int]) -> Tensor:
    top, left, bottom, right = pads
    batch_size, height, width, channel_count = features.shape
    return graph.builder.add_operator(
        "PAD",
        [features, graph.builder.add_indices([[0, 0], [top, bottom], [left, right], [0, 0]])],
        (batch_size, top + height + bottom, left + width + right, channel_count),
        features.quantization,
    )
