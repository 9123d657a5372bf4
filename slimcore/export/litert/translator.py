"""Translates an ONNX graph into LiteRT operators, node by node."""

from collections.abc import Callable

import onnx

from slimcore.errors import SlimError
from slimcore.export.litert import arithmetic, data_movement, layers
from slimcore.export.litert.graph import TranslatedGraph, UnsupportedNodeError

MIN_OPSET = 13
"""Softmax, Split and Slice have other semantics or operands in earlier opsets."""
_TRANSLATIONS: dict[str, Callable[[TranslatedGraph, onnx.NodeProto], None]] = {
    **dict.fromkeys(arithmetic.UNARY_OPERATORS, arithmetic.translate_unary),
    **dict.fromkeys(arithmetic.BINARY_OPERATORS, arithmetic.translate_binary),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), data_movement.translate_reshape),
    "AveragePool": layers.translate_pool,
    "Clip": arithmetic.translate_relu6,
    "Concat": data_movement.translate_concat,
    "Conv": layers.translate_conv,
    "ConvTranspose": layers.translate_conv_transpose,
    "DequantizeLinear": arithmetic.translate_dequantize,
    "Gemm": layers.translate_gemm,
    "GlobalAveragePool": layers.translate_global_average_pool,
    "LeakyRelu": arithmetic.translate_leaky_relu,
    "MatMul": arithmetic.translate_matmul,
    "MaxPool": layers.translate_pool,
    "Pad": data_movement.translate_pad,
    "PRelu": arithmetic.translate_prelu,
    "QuantizeLinear": arithmetic.translate_quantize,
    "ReduceMax": arithmetic.translate_reduce_max,
    "Resize": layers.translate_resize,
    "Sigmoid": arithmetic.translate_sigmoid,
    "Slice": data_movement.translate_slice,
    "Softmax": arithmetic.translate_softmax,
    "Split": data_movement.translate_split,
    "Transpose": data_movement.translate_transpose,
}


def translate_model(model: onnx.ModelProto) -> bytes:
    """Return a `.tflite` flatbuffer with the same float32 input and outputs as `model`.

    Args:
        model: A float32 model with static shapes. An operator between DequantizeLinear and QuantizeLinear
            nodes becomes an int8 operator, if LiteRT has one.

    Raises:
        SlimError: The opset is older than `MIN_OPSET`, or a node has no translation.
    """
    opset = max(entry.version for entry in model.opset_import if entry.domain in {"", "ai.onnx"})
    if opset < MIN_OPSET:
        raise SlimError(f"LiteRT requires ONNX opset {MIN_OPSET} or newer, got {opset}. Pass the .pt file.")
    graph, input_name = TranslatedGraph(model), model.graph.input[0].name
    input_tensor = graph.builder.add_tensor(graph.get_shape(input_name))
    graph.set_tensor(input_name, input_tensor)
    for node in model.graph.node:
        if node.op_type not in _TRANSLATIONS:
            raise UnsupportedNodeError(node)
        _TRANSLATIONS[node.op_type](graph, node)
    outputs = {output.name: graph.get_tensor(output.name) for output in model.graph.output}
    return graph.builder.serialize_model({input_name: input_tensor}, outputs)
