"""What stock `YOLO(path)` expects of a `.tflite` file: normalized coordinates, and zipped metadata."""

import ast
import io
import json
import zipfile
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from slimcore.export.conversion import get_tensor_shape
from slimcore.latency.agent.litert_metadata import METADATA_FILE_NAME, X_ROWS_KEY

_LITERAL_KEYS = {"args", "batch", "channels", "end2end", "imgsz", "kpt_names", "kpt_shape", "names", "stride"}
"""ONNX stores these values as Python literals, and a `.tflite` file as JSON."""
_BOX_ROW_COUNT = 4


def build_litert_metadata(model: onnx.ModelProto) -> dict[str, Any]:
    """Return the metadata of an ONNX export for its `.tflite` file, with the output's coordinate rows."""
    metadata: dict[str, Any] = {
        entry.key: ast.literal_eval(entry.value) if entry.key in _LITERAL_KEYS else entry.value
        for entry in model.metadata_props
    }
    x_rows: list[int] = []
    if metadata.get("task") in {"detect", "obb", "pose", "segment"}:
        x_rows += range(0, _BOX_ROW_COUNT, 2)
    if metadata.get("task") == "pose":
        keypoint_count, row_step = metadata["kpt_shape"]
        first_row = _BOX_ROW_COUNT + len(metadata["names"])
        x_rows += range(first_row, first_row + keypoint_count * row_step, row_step)
    return metadata | {X_ROWS_KEY: x_rows}


def normalize_coordinates(model: onnx.ModelProto, metadata: dict[str, Any]) -> onnx.ModelProto:
    """Return a copy of `model` whose boxes and keypoints are fractions of the input's width and height."""
    normalized_model = onnx.ModelProto()
    normalized_model.CopyFrom(model)
    if not (x_rows := metadata[X_ROWS_KEY]):
        return normalized_model
    graph, output = normalized_model.graph, normalized_model.graph.output[0]
    height, width = get_tensor_shape(graph.input[0])[2:]
    factors = np.ones((1, get_tensor_shape(output)[1], 1), np.float32)
    factors[0, x_rows] = 1 / width
    factors[0, np.add(x_rows, 1)] = 1 / height
    pixels_name, factors_name = f"{output.name}_pixels", f"{output.name}_factors"
    for node in graph.node:
        node.output[:] = [pixels_name if name == output.name else name for name in node.output]
    graph.initializer.append(numpy_helper.from_array(factors, factors_name))
    graph.node.append(helper.make_node("Mul", [pixels_name, factors_name], [output.name]))
    return normalized_model


def append_metadata(flatbuffer: bytes, metadata: dict[str, Any]) -> bytes:
    """Return `flatbuffer` followed by a zip archive of `metadata`, which LiteRT itself ignores."""
    buffer = io.BytesIO(flatbuffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        # Unlike a name, a ZipInfo does not get the current time.
        archive.writestr(zipfile.ZipInfo(METADATA_FILE_NAME), json.dumps(metadata))
    return buffer.getvalue()
