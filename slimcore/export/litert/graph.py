"""The state of a translation: which LiteRT tensor holds each ONNX value, in which layout and type.

LiteRT's convolutions read NHWC, where ONNX has NCHW. A value stays in the layout and the type in which it was
computed, and is transposed or converted once, when an operator first requests another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from slimcore.errors import SlimError
from slimcore.export.conversion import get_tensor_shape
from slimcore.export.litert.flatbuffer import FlatbufferBuilder, Quantization, Tensor

TO_CHANNELS_LAST = (0, 2, 3, 1)
TO_CHANNELS_FIRST = (0, 3, 1, 2)
_UINT8_OFFSET = 128


class UnsupportedNodeError(SlimError):
    """An ONNX node has no translation."""

    def __init__(self, node: onnx.NodeProto, condition: str = "") -> None:
        subject = f"{node.op_type} {condition}".strip()
        super().__init__(f"Cannot convert {subject} for LiteRT (node '{node.name}'). Use another runtime.")


class TranslatedGraph:
    """Maps the values of an ONNX graph to the tensors of a flatbuffer.

    Attributes:
        builder: Receives the tensors and the operators.
        constants: The initializers, and the float32 outputs of the DequantizeLinear nodes that read one.
        quantized_constants: The names of those outputs.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        self.builder = FlatbufferBuilder()
        self.constants: dict[str, NDArray[Any]] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self.quantized_constants: set[str] = set()
        self._shapes = {
            value.name: tuple(get_tensor_shape(value))
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self._consumers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input:
                self._consumers.setdefault(name, []).append(node)
        self._tensors: dict[str, Tensor] = {}
        self._channels_last_names: set[str] = set()
        self._derived_tensors: dict[tuple[Tensor, object], Tensor] = {}

    def get_shape(self, name: str, *, channels_last: bool = False) -> tuple[int, ...]:
        """Return the shape of the value `name` in a layout."""
        shape = self.constants[name].shape if name in self.constants else self._shapes[name]
        return permute_axes(shape, channels_last=channels_last)

    def get_constant_input(self, node: onnx.NodeProto, index: int, default: Any = None) -> Any:
        """Return an input of `node` that must be a constant, or `default` if it is omitted."""
        if index >= len(node.input) or not node.input[index]:
            return default
        if node.input[index] not in self.constants:
            raise UnsupportedNodeError(node, f"with the computed input '{node.input[index]}'")
        return self.constants[node.input[index]]

    def is_channels_last(self, *names: str) -> bool:
        """Return whether an operator that accepts either layout should read `names` as NHWC."""
        computed_names = [name for name in names if name not in self.constants]
        if any(len(self.get_shape(name)) != len(TO_CHANNELS_LAST) for name in computed_names):
            return False
        return not self._channels_last_names.isdisjoint(computed_names)

    def find_output_quantization(self, node: onnx.NodeProto, names: Sequence[str]) -> Quantization | None:
        """Return the quantization of the output of `node` if it can compute in int8, and else None.

        It can if its operands `names` are all int8, and only a QuantizeLinear node reads its output.
        """
        if not all(name in self._tensors and self._tensors[name].quantization for name in names):
            return None
        consumers = self._consumers.get(node.output[0], [])
        if [consumer.op_type for consumer in consumers] != ["QuantizeLinear"]:
            return None
        return self.read_quantization(consumers[0])

    def read_quantization(self, node: onnx.NodeProto) -> Quantization:
        """Return the parameters of a QuantizeLinear node for int8, as LiteRT's kernels require."""
        scale, zero_point = self.get_constant_input(node, 1), self.get_constant_input(node, 2, np.uint8(0))
        offset = _UINT8_OFFSET if zero_point.dtype == np.uint8 else 0
        return Quantization((scale.item(),), zero_point.item() - offset)

    def set_tensor(self, name: str, tensor: Tensor, *, channels_last: bool = False) -> None:
        """Record that `tensor` holds the value `name`."""
        self._tensors[name] = tensor
        if channels_last:
            self._channels_last_names.add(name)

    def get_tensor(self, name: str, *, channels_last: bool = False, keep_int8: bool = False) -> Tensor:
        """Return the value `name` in a layout. It is float32, unless it is int8 and `keep_int8` is set."""
        if name in self.constants:
            values = self.constants[name]
            if channels_last:
                values = np.array(values, ndmin=len(TO_CHANNELS_LAST)).transpose(TO_CHANNELS_LAST)
            return self.builder.add_constant(values)
        tensor = self._tensors[name]
        if channels_last != (name in self._channels_last_names):
            tensor = self.transpose_tensor(tensor, TO_CHANNELS_LAST if channels_last else TO_CHANNELS_FIRST)
        return tensor if keep_int8 else self.convert_tensor(tensor, None)

    def transpose_tensor(self, tensor: Tensor, permutation: tuple[int, ...]) -> Tensor:
        """Return `tensor` with its axes permuted."""
        if (tensor, permutation) not in self._derived_tensors:
            self._derived_tensors[tensor, permutation] = self.builder.add_operator(
                "TRANSPOSE",
                [tensor, self.builder.add_indices(permutation)],
                [tensor.shape[axis] for axis in permutation],
                tensor.quantization,
            )
        return self._derived_tensors[tensor, permutation]

    def convert_tensor(self, tensor: Tensor, quantization: Quantization | None) -> Tensor:
        """Return `tensor` as int8 with `quantization`, or as float32 if that is None."""
        if tensor.quantization == quantization:
            return tensor
        if (tensor, quantization) not in self._derived_tensors:
            self._derived_tensors[tensor, quantization] = self.builder.add_operator(
                "QUANTIZE" if quantization else "DEQUANTIZE", [tensor], tensor.shape, quantization
            )
        return self._derived_tensors[tensor, quantization]

    def add_result(
        self,
        node: onnx.NodeProto,
        operator: str,
        inputs: Sequence[Tensor],
        *,
        options: Any = None,
        quantization: Quantization | None = None,
        channels_last: bool = False,
    ) -> None:
        """Append the operator that computes the output of `node`."""
        shape = self.get_shape(node.output[0], channels_last=channels_last)
        output = self.builder.add_operator(operator, inputs, shape, quantization, options)
        self.set_tensor(node.output[0], output, channels_last=channels_last)


def permute_axes[Item](items: Sequence[Item], *, channels_last: bool) -> tuple[Item, ...]:
    """Reorder `items`, which has one item for each ONNX axis, for a layout."""
    if channels_last:
        return tuple(items[axis] for axis in TO_CHANNELS_LAST)
    return tuple(items)


def get_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of an attribute of `node`, or `default` if it is not set."""
    for attribute in node.attribute:
        if attribute.name == name:
            return onnx.helper.get_attribute_value(attribute)
    return default


def require_attributes(node: onnx.NodeProto, **expected_values: Any) -> None:
    """Raise `UnsupportedNodeError` if an attribute of `node` is set to another than its expected value."""
    for name, expected in expected_values.items():
        if (actual := get_attribute(node, name, expected)) != expected:
            raise UnsupportedNodeError(node, f"with {name}={actual!r}")
