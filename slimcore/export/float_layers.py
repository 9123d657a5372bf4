"""The ONNX metadata that says which layers an INT8 conversion keeps in floating point.

It is part of the file, so it reaches every runtime's converter, and a released file documents itself.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx

from slimcore.plugins import WEIGHTED_OP_TYPES

FLOAT_LAYERS_KEY = "int8_float_layers"
INNER_LAYERS_KEY = "has_only_inner_layers"
"""Marks a model that represents the middle of a network. It has neither a first layer nor a decoder."""
_WEIGHT_NAME_PATTERN = re.compile(r"\.halves\.\d+\.weight$")
"""The export divides the module `NAME.conv` of a split block into `NAME.halves.0` and `NAME.halves.1`."""


@contextmanager
def mark_float_layers(onnx_path: Path, layer_names: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary copy of an export whose metadata lists `layer_names`, or `onnx_path` if it is empty.

    Args:
        onnx_path: A float32 export.
        layer_names: Names of modules with weights in the fused network, such as `model.2.cv1.conv`.
    """
    if not layer_names:
        yield onnx_path
        return
    model = onnx.load(onnx_path)
    model.metadata_props.add(key=FLOAT_LAYERS_KEY, value=json.dumps(list(layer_names)))
    with tempfile.TemporaryDirectory() as directory:
        marked_path = Path(directory, onnx_path.name)
        onnx.save(model, marked_path)
        yield marked_path


def list_float_layer_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names of the nodes of the layers that `mark_float_layers` listed, with their activations."""
    layer_names = set(json.loads(_get_metadata(model).get(FLOAT_LAYERS_KEY, "[]")))
    constants = {tensor.name for tensor in model.graph.initializer}
    float_tensors: set[str] = set()
    node_names = []
    for node in model.graph.node:
        if node.op_type in WEIGHTED_OP_TYPES:
            is_float = _get_layer_name(node) in layer_names
        else:
            variable_inputs = set(node.input) - constants - {""}
            is_float = bool(variable_inputs) and variable_inputs <= float_tensors
        if is_float:
            float_tensors.update(node.output)
            node_names.append(node.name)
    return node_names


def has_only_inner_layers(model: onnx.ModelProto) -> bool:
    """Return whether the model's metadata has `INNER_LAYERS_KEY`."""
    return INNER_LAYERS_KEY in _get_metadata(model)


def _get_layer_name(node: onnx.NodeProto) -> str:
    return _WEIGHT_NAME_PATTERN.sub(".conv", node.input[1]).removesuffix(".weight")


def _get_metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}
