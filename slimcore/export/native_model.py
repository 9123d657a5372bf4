"""Reads a model that is already in a runtime's own format, such as a release's, to measure its latency."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel, convert_model
from slimcore.export.litert import require_litert
from slimcore.latency.target import Target
from slimcore.yolo.export_files import read_input_shape

_GRAPH_SUFFIXES = {"ncnn": ".param", "openvino": ".xml"}
"""A directory of these runtimes has one graph file, and its weights in a `.bin` file of the same stem."""
_ONNX_RUNTIMES = ("onnxruntime", "openvino", "tensorrt")
"""The runtimes whose backends load an INT8 or float16 ONNX file without a conversion."""
_QUANTIZED_OP_TYPES = {"DequantizeLinear", "QLinearConv", "ConvInteger"}


@dataclass(frozen=True, kw_only=True)
class NativeModel:
    """An NCNN or OpenVINO directory, a `.tflite` file, or an INT8 or float16 ONNX file."""

    path: Path
    runtimes: tuple[str, ...]
    """The runtimes that load it. The first is the default."""
    precision: str | None
    """The precision that the file fixes. None if it is floating-point and the target selects one."""
    converted: ConvertedModel
    """Its output shapes may be unknown, so it is valid only for measuring latency."""


def find_native_runtime(path: Path) -> str | None:
    """Return the runtime in whose own format `path` is, or None for any other file or directory."""
    if path.suffix.lower() == ".tflite" and path.is_file():
        return "litert"
    for runtime, suffix in _GRAPH_SUFFIXES.items():
        has_graph = any(graph.with_suffix(".bin").is_file() for graph in path.glob(f"*{suffix}"))
        if has_graph or (path.is_dir() and path.name.endswith(f"_{runtime}_model")):
            return runtime
    return None


def read_native_model(path: Path) -> NativeModel | None:
    """Read the model at `path`, or return None if it requires a conversion, as a float32 ONNX file does.

    Raises:
        SlimError: A file is missing or invalid.
    """
    if path.suffix.lower() == ".onnx" and path.is_file():
        return _read_onnx_file(path)
    runtime = find_native_runtime(path)
    if runtime is None:
        return None
    if runtime == "litert":
        return _read_litert_file(path)
    suffix = _GRAPH_SUFFIXES[runtime]
    graph_paths = list(path.glob(f"*{suffix}"))
    if len(graph_paths) != 1 or not graph_paths[0].with_suffix(".bin").is_file():
        raise SlimError(f"{path} must contain exactly one {suffix} file, and its .bin file. Export it again.")
    files = {name: graph_paths[0].with_suffix(name).read_bytes() for name in (suffix, ".bin")}
    return NativeModel(
        path=path,
        runtimes=(runtime,),
        precision="int8" if b'type="FakeQuantize"' in files[suffix] else None,
        converted=ConvertedModel(files, read_input_shape(path), [[]]),
    )


def resolve_target(
    settings: Mapping[str, Any], model: NativeModel | None, baseline: NativeModel | None
) -> Target:
    """Parse `settings`. The runtime defaults to that of a native model, and the precision to `model`'s.

    Raises:
        SlimError: A setting is invalid, or contradicts the files.
    """
    native_models = [native_model for native_model in (model, baseline) if native_model]
    defaults = {}
    if native_models:
        defaults["runtime"] = min((native_model.runtimes for native_model in native_models), key=len)[0]
    if model and model.precision:
        defaults["precision"] = model.precision
    target = Target.parse({**defaults, **settings})
    for native_model in native_models:
        if target.runtime not in native_model.runtimes:
            raise SlimError(
                f"{native_model.path} requires runtime={' or '.join(native_model.runtimes)}, not "
                f"{target.runtime}. For another runtime, pass the .pt or the float32 .onnx file."
            )
    if model:
        _check_precision(model, target.precision)
    return target


def _check_precision(model: NativeModel, precision: str) -> None:
    supported_precisions = (model.precision,) if model.precision else ("fp32", "fp16")
    if precision not in supported_precisions:
        description = f"an {model.precision.upper()}" if model.precision else "a floating-point"
        raise SlimError(
            f"{model.path} is {description} model, and cannot run with precision={precision}. "
            "Remove --precision, or pass the .pt or the float32 .onnx file."
        )


def _read_onnx_file(path: Path) -> NativeModel | None:
    # A conversion to fp32 validates the input and leaves the graph unmodified.
    converted = convert_model(path, "onnxruntime", "fp32")
    graph = onnx.load_from_string(converted.files[".onnx"]).graph
    if any(node.op_type in _QUANTIZED_OP_TYPES for node in graph.node):
        precision = "int8"
    elif any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer):
        precision = "fp16"
    else:
        return None
    return NativeModel(path=path, runtimes=_ONNX_RUNTIMES, precision=precision, converted=converted)


def _read_litert_file(path: Path) -> NativeModel:
    require_litert()
    from ai_edge_litert.interpreter import Interpreter

    content = path.read_bytes()
    try:
        interpreter = Interpreter(model_content=content)
    except ValueError:
        raise SlimError(f"{path} is not a LiteRT model. Export it again.") from None
    inputs = interpreter.get_input_details()
    if [details["dtype"] for details in inputs] != [np.float32]:
        raise SlimError(f"{path} must have exactly one input, of type float32. Pass the .pt file.")
    is_int8 = any(details["dtype"] == np.int8 for details in interpreter.get_tensor_details())
    return NativeModel(
        path=path,
        runtimes=("litert",),
        precision="int8" if is_int8 else None,
        converted=ConvertedModel({".tflite": content}, inputs[0]["shape"].tolist(), [[]]),
    )
