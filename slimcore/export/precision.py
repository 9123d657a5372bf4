"""Converts an ONNX model to float16 or INT8.

The decoder stays in float32: it concatenates pixel coordinates and scores, and no single scale suits both.
"""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcore.export.float_layers import has_only_inner_layers, list_float_layer_nodes
from slimcore.plugins import WEIGHTED_OP_TYPES, QuantizationScheme

CalibrationImages = Iterable[NDArray[np.float32]]
"""Preprocessed images, each as a batch of one."""


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert everything but the inputs, the outputs and the decoder to float16."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(model, keep_io_types=True, node_block_list=_list_decoder_nodes(model))
    _remove_round_trips(model.graph)
    # The casts are appended at the end, and TensorRT reads the nodes in order.
    OnnxModel.graph_topological_sort(model.graph)
    return model


def quantize_to_int8(
    model: onnx.ModelProto, scheme: QuantizationScheme, images: CalibrationImages
) -> onnx.ModelProto:
    """Quantize with per-channel weight scales, and the activation ranges observed on `images`.

    An x86 CPU without VNNI sums pairs of uint8 × int8 products in 16 bits, with saturation. Weights within
    [-64, 64] cannot overflow that sum, so any file that may run on a CPU gets 7-bit weights. The first layer
    is the most sensitive to the reduced range, and stays in float32. So do the layers that
    `mark_float_layers` listed in the model's metadata.
    """
    from onnxruntime.quantization import QuantType, quantize_static
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

    shape = [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim]
    images = iter(images)
    first_image = next(images, np.random.default_rng(0).random(shape, np.float32))
    feeds = ({model.graph.input[0].name: image} for image in itertools.chain([first_image], images))
    # The export is already simplified. Without this metadata, the quantizer logs advice to do that.
    add_pre_process_metadata(model)
    float_nodes = _list_decoder_nodes(model) + list_float_layer_nodes(model)
    if scheme.may_run_on_cpu and not has_only_inner_layers(model):
        float_nodes += _list_first_layer_nodes(model)
    with tempfile.TemporaryDirectory() as directory:
        quantize_static(
            model,
            Path(directory, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=list(scheme.op_types),
            per_channel=True,
            activation_type=QuantType.QInt8 if scheme.has_symmetric_activations else QuantType.QUInt8,
            reduce_range=scheme.may_run_on_cpu,
            nodes_to_exclude=float_nodes,
            extra_options={**scheme.extra_options, "ActivationSymmetric": scheme.has_symmetric_activations},
        )
        return onnx.load(Path(directory, "model.onnx"))


def _remove_round_trips(graph: onnx.GraphProto) -> None:
    """Connect float32 nodes directly. The converter casts the output of each to float16 and back."""
    casts = [node for node in graph.node if node.op_type == "Cast"]
    float32_sources = {
        cast.output[0]: cast.input[0] for cast in casts if _get_cast_type(cast) == onnx.TensorProto.FLOAT16
    }
    output_names = {output.name for output in graph.output}
    new_names = {}
    for cast in casts:
        if _get_cast_type(cast) == onnx.TensorProto.FLOAT and cast.input[0] in float32_sources:
            source, result = float32_sources[cast.input[0]], cast.output[0]
            if result in output_names:
                new_names[source] = result
            else:
                new_names[result] = source
            graph.node.remove(cast)
    for node in graph.node:
        for names in (node.input, node.output):
            # A source of an inner cast can itself be renamed to an output of the graph.
            for _ in range(2):
                names[:] = [new_names.get(name, name) for name in names]
    used_names = output_names.union(*(node.input for node in graph.node))
    for node in list(graph.node):
        if node.op_type == "Cast" and node.output[0] not in used_names:
            graph.node.remove(node)
    for value_info in list(graph.value_info):
        if value_info.name not in used_names:
            graph.value_info.remove(value_info)


def _get_cast_type(cast: onnx.NodeProto) -> int:
    return onnx.helper.get_node_attr_value(cast, "to")


def _list_first_layer_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names of the nodes that precede the second layer with weights, such as the activation."""
    depths: dict[str, int] = {}
    names = []
    for node in model.graph.node:
        depth = max((depths.get(name, 0) for name in node.input), default=0)
        if node.op_type in WEIGHTED_OP_TYPES:
            depth += 1
        depths.update(dict.fromkeys(node.output, depth))
        if depth <= 1:
            names.append(node.name)
    return names


def _list_decoder_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names of the nodes that no layer with weights depends on. Unnamed nodes are named."""
    backbone_tensors: set[str] = set()
    decoder_names = []
    for index, node in reversed(list(enumerate(model.graph.node))):
        node.name = node.name or f"node {index}"
        if node.op_type in WEIGHTED_OP_TYPES or backbone_tensors.intersection(node.output):
            backbone_tensors.update(node.input)
        else:
            decoder_names.append(node.name)
    return [] if has_only_inner_layers(model) else decoder_names
