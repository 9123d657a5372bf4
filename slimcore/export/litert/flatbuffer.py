"""Builds a `.tflite` flatbuffer with the schema that `ai-edge-litert` ships."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

_SCHEMA_VERSION = 3
_FILE_IDENTIFIER = b"TFL3"
_SIGNATURE_KEY = "serving_default"
_NO_DATA_BUFFER = 0
"""The schema reserves this buffer index for the tensors that are computed at run time."""


@dataclass(frozen=True)
class Quantization:
    """A real value is `scale * (integer - zero_point)`. Several scales apply along `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0


@dataclass(frozen=True)
class Tensor:
    """A tensor of the flatbuffer. A computed one is int8 if it has a `quantization`, and else float32."""

    index: int
    shape: tuple[int, ...]
    quantization: Quantization | None


class FlatbufferBuilder:
    """Collects the tensors and operators of one subgraph, in execution order."""

    def __init__(self) -> None:
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._buffers = [schema.BufferT()]
        self._operator_indices: dict[str, int] = {}

    def add_tensor(self, shape: Sequence[int], quantization: Quantization | None = None) -> Tensor:
        """Add a tensor that is an input of the model, or is computed at run time."""
        return self._add_tensor(shape, "int8" if quantization else "float32", quantization, _NO_DATA_BUFFER)

    def add_constant(self, values: NDArray[Any], quantization: Quantization | None = None) -> Tensor:
        """Add a float32, int32 or int8 constant."""
        self._buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return self._add_tensor(values.shape, values.dtype.name, quantization, len(self._buffers) - 1)

    def add_indices(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """Add an int32 constant, such as a shape or a permutation."""
        return self.add_constant(np.array(values, np.int32))

    def add_operator(
        self,
        name: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: Quantization | None = None,
        options: Any = None,
    ) -> Tensor:
        """Append an operator, and return its output.

        Args:
            name: A member of the schema's `BuiltinOperator`, such as `CONV_2D`.
            inputs: The operands, in the operator's order.
            shape: The output's shape.
            quantization: The output's quantization, or None for float32.
            options: The operator's options table, such as a `schema.Conv2DOptionsT`.
        """
        output = self.add_tensor(shape, quantization)
        operator = schema.OperatorT(
            opcodeIndex=self._operator_indices.setdefault(name, len(self._operator_indices)),
            inputs=[tensor.index for tensor in inputs],
            outputs=[output.index],
        )
        if options is not None:
            table_name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table_name)
            operator.builtinOptions = options
        self._operators.append(operator)
        return output

    def serialize_model(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
        """Return the file's content. `inputs` and `outputs` name the tensors of its signature."""
        for name, tensor in {**inputs, **outputs}.items():
            self._tensors[tensor.index].name = name
        subgraph = schema.SubGraphT(
            name="main",
            tensors=self._tensors,
            operators=self._operators,
            inputs=[tensor.index for tensor in inputs.values()],
            outputs=[tensor.index for tensor in outputs.values()],
        )
        signature = schema.SignatureDefT(
            signatureKey=_SIGNATURE_KEY, inputs=_list_tensor_maps(inputs), outputs=_list_tensor_maps(outputs)
        )
        model = schema.ModelT(
            version=_SCHEMA_VERSION,
            description="slimsweep",
            operatorCodes=[_create_operator_code(name) for name in self._operator_indices],
            subgraphs=[subgraph],
            buffers=self._buffers,
            signatureDefs=[signature],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=_FILE_IDENTIFIER)
        return bytes(builder.Output())

    def _add_tensor(
        self, shape: Sequence[int], type_name: str, quantization: Quantization | None, buffer_index: int
    ) -> Tensor:
        index = len(self._tensors)
        tensor = schema.TensorT(
            name=f"tensor{index}",
            shape=list(shape),
            type=getattr(schema.TensorType, type_name.upper()),
            buffer=buffer_index,
            hasRank=True,
        )
        if quantization:
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.array(quantization.scales, np.float32),
                zeroPoint=np.full(len(quantization.scales), quantization.zero_point, np.int64),
                quantizedDimension=quantization.axis,
            )
        self._tensors.append(tensor)
        return Tensor(index, tuple(shape), quantization)


def _list_tensor_maps(tensors: Mapping[str, Tensor]) -> list[Any]:
    return [schema.TensorMapT(name=name, tensorIndex=tensor.index) for name, tensor in tensors.items()]


def _create_operator_code(name: str) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    # Runtimes read the larger of the two fields, and the deprecated one has only 8 bits.
    deprecated_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=deprecated_code)
