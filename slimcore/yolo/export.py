"""The inference form of a network: fusion, FLOP count and ONNX export.

Ultralytics' exporter starts its integrations, resets the thread count, writes to the settings file and
rejects a model under 0.1 MB. This module therefore exports directly, with the same model interface.
"""

import copy
import io
import warnings
from pathlib import Path
from typing import Any

import torch
import ultralytics
from torch import nn
from ultralytics.nn.modules import SPPF, Detect
from ultralytics.nn.tasks import guess_model_task

from slimcore.files import write_atomically
from slimcore.image_size import ImageSize, get_height_width
from slimcore.results import ModelSize
from slimcore.yolo.checkpoint import Checkpoint, Network, get_input_channels
from slimcore.yolo.export_optimization import optimize_for_export
from slimcore.yolo.transforms import describe_export_preprocessing, get_normalization

ONNX_OPSET = 17
"""The newest opset that pnnx fully converts and that the TensorRT of JetPack 5 reads."""
# Products of smaller weights are subnormal, and CPUs compute those many times more slowly.
_MIN_WEIGHT_MAGNITUDE = 1e-12


def fuse_model(model: Network) -> Network:
    """Return an inference copy with BatchNorm folded in and the training-only branches removed."""
    return copy.deepcopy(model).eval().requires_grad_(False).fuse(verbose=False)


def count_gflops(model: Network, imgsz: ImageSize) -> float:
    """Return the fused model's convolution GFLOPs at `imgsz`, counting a multiply-add as two operations."""
    fused_model = fuse_model(model)
    macs = []

    def count_macs(conv: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        positions = inputs[0] if isinstance(conv, nn.ConvTranspose2d) else output
        macs.append(conv.get_parameter("weight").numel() * positions.shape[2:].numel())

    for module in fused_model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.register_forward_hook(count_macs)
    fused_model(
        torch.zeros(
            1, get_input_channels(model), *get_height_width(imgsz), device=next(model.parameters()).device
        )
    )
    return 2 * sum(macs) / 1e9


def compute_model_size(checkpoint: Checkpoint) -> ModelSize:
    """Return the parameter count, and the GFLOPs at the checkpoint's input size."""
    return ModelSize(params=checkpoint.params, gflops=count_gflops(checkpoint.model, checkpoint.imgsz))


def export_onnx(model: Network, path: Path, imgsz: ImageSize) -> None:
    """Write a float32 ONNX file for one image of size `imgsz`, which stock `YOLO(path)` loads."""
    import onnx
    import onnxslim

    fused_model = fuse_model(model).to("cpu", memory_format=torch.contiguous_format)
    for weight in fused_model.parameters():
        weight.masked_fill_(weight.abs() < _MIN_WEIGHT_MAGNITUDE, 0)
    optimize_for_export(fused_model)
    for module in fused_model.modules():
        if isinstance(module, SPPF):
            module.export = True  # One square pool instead of two separable ones.
    mean, std = get_normalization(model)
    if mean.any() or (std != 1).any():
        # Every runtime, and stock Ultralytics, feeds an export images with values from 0 to 1.
        fused_model.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) / std)
    head = fused_model.model[-1]
    head.export, head.format = True, "onnx"
    if isinstance(head, Detect):
        head.shape = None
    image = torch.zeros(1, get_input_channels(model), *get_height_width(imgsz))
    # This pass also fixes the head's anchors, so that they are constants of the graph.
    outputs = fused_model(image)
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            fused_model,
            (image,),
            buffer,
            opset_version=ONNX_OPSET,
            input_names=["images"],
            output_names=["output0", "output1"] if isinstance(outputs, tuple) else ["output0"],
            dynamo=False,
        )
    graph = onnxslim.slim(onnx.load_from_string(buffer.getvalue()))
    # Runtimes on edge devices are often years old, and reject a newer IR version.
    graph.ir_version = min(graph.ir_version, 10)
    onnx.helper.set_model_props(
        graph, {key: str(value) for key, value in build_export_metadata(model, imgsz).items()}
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())


def build_export_metadata(model: Network, imgsz: ImageSize) -> dict[str, Any]:
    """Build the metadata that stock `YOLO(path)` reads from an export.

    It omits the `date` that stock Ultralytics writes, so that the same model always gives the same bytes.
    """
    head = model.model[-1]
    metadata: dict[str, Any] = {
        "description": f"Ultralytics {Path(model.yaml.get('yaml_file', 'YOLO')).stem} model, from slimsweep",
        "author": "Ultralytics",
        "version": ultralytics.__version__,
        "license": "AGPL-3.0 License (https://ultralytics.com/license)",
        "docs": "https://docs.ultralytics.com",
        "stride": int(model.stride.max()),
        "task": guess_model_task(model),
        "head": type(head).__name__,
        "batch": 1,
        "imgsz": list(get_height_width(imgsz)),
        "names": model.names,
        "args": {"batch": 1, "dynamic": False, "simplify": True, "opset": ONNX_OPSET, "nms": None},
        "channels": get_input_channels(model),
        "end2end": False,
    }
    if hasattr(head, "kpt_shape"):
        metadata["kpt_shape"] = list(head.kpt_shape)
    if hasattr(model, "kpt_names"):
        metadata["kpt_names"] = model.kpt_names
    if getattr(model, "colors", None):
        metadata["colors"] = model.colors
    if preprocessing := describe_export_preprocessing(model, imgsz):
        metadata["preprocessing"] = preprocessing
    return metadata
