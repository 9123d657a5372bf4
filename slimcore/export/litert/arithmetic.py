"""Translations of the ONNX operators for elementwise functions, reductions and quantization."""

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

from slimcore.export.litert.flatbuffer import Quantization
from slimcore.export.litert.graph import TranslatedGraph, UnsupportedNodeError, get_attribute

UNARY_OPERATORS = {
    "Cos": "COS",
    "Exp": "EXP",
    "HardSwish": "HARD_SWISH",
    "Relu": "RELU",
    "Sin": "SIN",
    "Tanh": "TANH",
}
BINARY_OPERATORS = {
    "Add": ("ADD", schema.AddOptionsT),
    "Div": ("DIV", schema.DivOptionsT),
    "Mul": ("MUL", schema.MulOptionsT),
    "Sub": ("SUB", schema.SubOptionsT),
}
_INT8_BINARY_OP_TYPES = ("Add", "Mul")
_SIGMOID_QUANTIZATION = Quantization((1 / 256,), -128)
"""The only output quantization that LiteRT's int8 sigmoid accepts."""


def translate_quantize(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Quantize a value, unless its operator has done that. A sigmoid keeps its fixed quantization."""
    channels_last = graph.is_channels_last(node.input[0])
    tensor = graph.get_tensor(node.input[0], channels_last=channels_last, keep_int8=True)
    if tensor.quantization != _SIGMOID_QUANTIZATION:
        tensor = graph.convert_tensor(tensor, graph.read_quantization(node))
    graph.set_tensor(node.output[0], tensor, channels_last=channels_last)


def translate_dequantize(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Evaluate a constant. A computed value stays int8 until an operator requests float32."""
    if node.input[0] not in graph.constants:
        channels_last = graph.is_channels_last(node.input[0])
        tensor = graph.get_tensor(node.input[0], channels_last=channels_last, keep_int8=True)
        graph.set_tensor(node.output[0], tensor, channels_last=channels_last)
        return
    values, scale = graph.constants[node.input[0]], graph.get_constant_input(node, 1)
    zero_point = graph.get_constant_input(node, 2, np.zeros_like(scale))
    shape = [1] * values.ndim
    if scale.size > 1:
        shape[get_attribute(node, "axis", 1)] = -1
    real_values = (values.astype(np.float32) - zero_point.reshape(shape)) * scale.reshape(shape)
    graph.constants[node.output[0]] = np.asarray(real_values, np.float32)
    graph.quantized_constants.add(node.output[0])


def translate_unary(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate one of `UNARY_OPERATORS`, in float32."""
    channels_last = graph.is_channels_last(node.input[0])
    operand = graph.get_tensor(node.input[0], channels_last=channels_last)
    graph.add_result(node, UNARY_OPERATORS[node.op_type], [operand], channels_last=channels_last)


def translate_sigmoid(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate Sigmoid."""
    channels_last = graph.is_channels_last(node.input[0])
    quantization = _SIGMOID_QUANTIZATION if graph.find_output_quantization(node, node.input) else None
    operand = graph.get_tensor(node.input[0], channels_last=channels_last, keep_int8=bool(quantization))
    graph.add_result(node, "LOGISTIC", [operand], quantization=quantization, channels_last=channels_last)


def translate_leaky_relu(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate LeakyRelu."""
    channels_last = graph.is_channels_last(node.input[0])
    quantization = graph.find_output_quantization(node, node.input)
    graph.add_result(
        node,
        "LEAKY_RELU",
        [graph.get_tensor(node.input[0], channels_last=channels_last, keep_int8=bool(quantization))],
        options=schema.LeakyReluOptionsT(alpha=get_attribute(node, "alpha", 0.01)),
        quantization=quantization,
        channels_last=channels_last,
    )


def translate_prelu(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate PRelu, in float32."""
    channels_last = graph.is_channels_last(*node.input)
    operands = [graph.get_tensor(name, channels_last=channels_last) for name in node.input]
    graph.add_result(node, "PRELU", operands, channels_last=channels_last)


def translate_relu6(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate the Clip that torch exports for ReLU6, in float32."""
    bounds = (graph.get_constant_input(node, 1), graph.get_constant_input(node, 2))
    if bounds != (0, 6):
        raise UnsupportedNodeError(node, f"with min={bounds[0]} and max={bounds[1]}")
    channels_last = graph.is_channels_last(node.input[0])
    operand = graph.get_tensor(node.input[0], channels_last=channels_last)
    graph.add_result(node, "RELU6", [operand], channels_last=channels_last)


def translate_binary(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate one of `BINARY_OPERATORS`, with broadcasting."""
    operator, options_class = BINARY_OPERATORS[node.op_type]
    channels_last = graph.is_channels_last(*node.input)
    quantization = None
    if node.op_type in _INT8_BINARY_OP_TYPES:
        quantization = graph.find_output_quantization(node, node.input)
    operands = [
        graph.get_tensor(name, channels_last=channels_last, keep_int8=bool(quantization))
        for name in node.input
    ]
    graph.add_result(
        node,
        operator,
        operands,
        options=options_class(),
        quantization=quantization,
        channels_last=channels_last,
    )


def translate_matmul(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate MatMul, in float32."""
    if any(len(graph.get_shape(name)) < 2 for name in node.input):
        raise UnsupportedNodeError(node, "of a vector")
    operands = [graph.get_tensor(name) for name in node.input]
    graph.add_result(node, "BATCH_MATMUL", operands, options=schema.BatchMatMulOptionsT())


def translate_softmax(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate Softmax, in float32. LiteRT normalizes only the last axis, so another is swapped with it."""
    operand, options = graph.get_tensor(node.input[0]), schema.SoftmaxOptionsT(beta=1.0)
    axes = list(range(len(operand.shape)))
    axis = axes[get_attribute(node, "axis", -1)]
    if axis == axes[-1]:
        graph.add_result(node, "SOFTMAX", [operand], options=options)
        return
    axes[axis], axes[-1] = axes[-1], axes[axis]
    swapped = graph.transpose_tensor(operand, tuple(axes))
    normalized = graph.builder.add_operator("SOFTMAX", [swapped], swapped.shape, options=options)
    graph.set_tensor(node.output[0], graph.transpose_tensor(normalized, tuple(axes)))


def translate_reduce_max(graph: TranslatedGraph, node: onnx.NodeProto) -> None:
    """Translate ReduceMax, in float32. Its axes are an attribute until opset 17, and then an input."""
    operand = graph.get_tensor(node.input[0])
    all_axes = range(len(operand.shape))
    axes = graph.get_constant_input(node, 1, get_attribute(node, "axes", all_axes))
    options = schema.ReducerOptionsT(keepDims=bool(get_attribute(node, "keepdims", 1)))
    graph.add_result(node, "REDUCE_MAX", [operand, graph.builder.add_indices(axes)], options=options)
