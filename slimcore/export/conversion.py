"""Converts an ONNX file for a target's runtime. It runs on the driver, so the target needs no converter."""

import importlib.metadata
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from slimcore.errors import SlimError
from slimcore.export.precision import CalibrationImages
from slimcore.plugins import RUNTIMES, RuntimeSpec


@dataclass(frozen=True)
class ConvertedModel:
    """A model in the form that a runtime's backend loads."""

    files: dict[str, bytes]
    """The content of each file by suffix. The backend receives the path of the first."""
    input_shape: list[int]
    output_shapes: list[list[int]]


def convert_model(
    path: Path, runtime: str, precision: str, images: CalibrationImages = (), *, is_generic: bool = False
) -> ConvertedModel:
    """Convert the ONNX file at `path` for `runtime` and `precision`.

    INT8 is calibrated on `images`. Without any, the result is valid only for measuring latency.
    With `is_generic`, the result is ONNX in the runtime's quantization scheme, whatever the runtime's format.

    Raises:
        SlimError: The file is not an ONNX model with a static float32 input, or the conversion fails.
    """
    try:
        model = onnx.load(path)
        model_input = model.graph.input[0]
    except (DecodeError, IndexError):
        raise SlimError(f"{path} is not an ONNX model. Export it again.") from None
    input_shape, *output_shapes = map(get_tensor_shape, (model_input, *model.graph.output))
    if model_input.type.tensor_type.elem_type != onnx.TensorProto.FLOAT or not all(input_shape):
        raise SlimError(
            f"{path} must have a float32 input with a static shape. Export it again, or pass the .pt file."
        )
    spec = RUNTIMES[runtime]
    if is_generic:
        files = RuntimeSpec.convert(spec, model, precision, images)
    else:
        files = spec.convert(model, precision, images)
    return ConvertedModel(files, input_shape, output_shapes)


def get_tensor_shape(value_info: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of a graph's input or output. A dynamic dimension is 0."""
    return [dimension.dim_value for dimension in value_info.type.tensor_type.shape.dim]


def convert_to_ncnn(model: onnx.ModelProto, *, use_fp16: bool) -> dict[str, bytes]:
    """Return the content of the `.param` and `.bin` files that pnnx writes.

    Raises:
        SlimError: pnnx is not installed, or does not support an operation of `model`.
    """
    try:
        program = importlib.metadata.distribution("pnnx").locate_file("pnnx/pnnx")
    except importlib.metadata.PackageNotFoundError:
        raise SlimError("Conversion for NCNN requires pnnx. Run `pip install ncnn pnnx`.") from None
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, Path(directory, "model.onnx"))
        process = subprocess.run(
            [str(program), "model.onnx", f"fp16={use_fp16:d}"], cwd=directory, capture_output=True, text=True
        )
        # pnnx exits with status 0 even if it skips an operation, which NCNN then cannot load.
        unsupported_operations = [
            line.split()[1] for line in process.stderr.splitlines() if line.startswith("ignore ")
        ]
        if process.returncode or unsupported_operations:
            subject = unsupported_operations[0] if unsupported_operations else "this model"
            raise SlimError(f"pnnx cannot convert {subject}. Use another runtime.")
        return {suffix: Path(directory, f"model.ncnn{suffix}").read_bytes() for suffix in (".param", ".bin")}
