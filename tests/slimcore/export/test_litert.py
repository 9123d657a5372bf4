"""LiteRT files of whole networks. `test_litert_operators.py` has the single operators."""

import shutil
import sys

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ultralytics import YOLO
from ultralytics.nn.autobackend import AutoBackend

from slimcore.errors import SlimError
from slimcore.export.conversion import convert_model
from slimcore.export.exported_model import ExportedModel
from slimcore.export.float_layers import mark_float_layers
from slimcore.export.formats import ExportFormat
from slimcore.latency.client import TargetClient
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.target import Target
from slimcore.yolo.export import export_onnx, fuse_model
from slimcore.yolo.validation import evaluate_accuracy

PROBE_MODEL = ProbeModel(input_size=8, kernel=3, widths=(16, 16), depthwise=False, silu=True)


def list_convolution_types(content):
    """Return the type of each convolution's weights, in execution order."""
    model = schema.ModelT.InitFromPackedBuf(content)
    [graph] = model.subgraphs
    return [
        graph.tensors[operator.inputs[1]].type
        for operator in graph.operators
        if model.operatorCodes[operator.opcodeIndex].builtinCode == schema.BuiltinOperator.CONV_2D
    ]


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo26n-pose", "yolo11n-cls"])
def test_agent_and_stock_ultralytics_return_the_checkpoints_outputs(build_stock_model, name, tmp_path):
    model = build_stock_model(name).model
    # On a square input, swapping the normalization by width and by height would pass.
    imgsz = (64, 64) if name.endswith("cls") else (64, 96)
    export_onnx(model, tmp_path / "model.onnx", imgsz)
    converted = convert_model(tmp_path / "model.onnx", "litert", "fp32")
    path = tmp_path / "model.tflite"
    path.write_bytes(converted.files[".tflite"])
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, *imgsz), np.uint8)
    images = torch.from_numpy(pixels) / 255
    expected = fuse_model(model)(images)[0]
    expected_outputs = expected if isinstance(expected, tuple) else [expected]

    agent_outputs = TargetClient(Target(runtime="litert")).run_inference(converted, pixels)
    stock_outputs = AutoBackend(str(path), device=torch.device("cpu"))(images)
    for outputs in (agent_outputs, stock_outputs if isinstance(stock_outputs, list) else [stock_outputs]):
        for actual, reference in zip(outputs, expected_outputs, strict=True):
            # Each row has its own scale: pixels, scores or mask coefficients.
            tolerance = 1e-2 * reference.abs().amax(-1, keepdim=True).numpy() + 1e-5
            assert (np.abs(np.asarray(actual) - reference.numpy()) <= tolerance).all()
    loaded = YOLO(path)
    [result] = loaded.predict(np.zeros((48, 64, 3), np.uint8), device="cpu")
    assert (loaded.task, result.names) == (build_stock_model(name).task, model.names)


def test_int8_accuracy_matches_stock_ultralytics(trained_model_and_dataset, cpu, tmp_path):
    model, dataset = trained_model_and_dataset
    onnx_path, export_format = tmp_path / "export.onnx", ExportFormat.parse("litert:int8")
    export_onnx(model.model, onnx_path, model.imgsz)
    exported = ExportedModel(model, onnx_path, export_format, TargetClient(Target(runtime="litert")), dataset)
    exported.write(path := tmp_path / export_format.file_name)
    assert path.name == "model_int8.tflite"
    assert set(list_convolution_types(path.read_bytes())) == {schema.TensorType.INT8}
    actual = exported.evaluate_accuracy(dataset, "val").map50_95
    data = shutil.copytree(dataset.root, tmp_path / "data") / "data.yaml"
    reference = YOLO(path).val(data=str(data), imgsz=64, plots=False, project=tmp_path, device="cpu").box.map
    assert actual == pytest.approx(reference, abs=1e-3)
    assert actual == pytest.approx(evaluate_accuracy(model, dataset, "val", cpu).map50_95, abs=0.04)


def test_int8_keeps_the_marked_layers_in_float32(trained_model_and_dataset, tmp_path):
    model, _ = trained_model_and_dataset
    export_onnx(model.model, tmp_path / "model.onnx", model.imgsz)
    with mark_float_layers(tmp_path / "model.onnx", ["model.1.conv"]) as path:
        first, second, *others = list_convolution_types(
            convert_model(path, "litert", "int8").files[".tflite"]
        )
    assert second == schema.TensorType.FLOAT32
    assert {first, *others} == {schema.TensorType.INT8}


def test_every_layer_of_a_latency_probe_is_int8(tmp_path):
    converted = convert_model(PROBE_MODEL.write_onnx(tmp_path / "probe.onnx"), "litert", "int8")
    assert list_convolution_types(converted.files[".tflite"]) == [schema.TensorType.INT8] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "fp16"}, "Use fp32 or int8"),
        ({"provider": "gpu"}, "runs on the CPU"),
        ({"options": {"use_xnnpack": False}}, "runs on the CPU"),
    ],
)
def test_unsupported_target_settings_are_rejected(settings, message):
    with pytest.raises(SlimError, match=message):
        Target.parse({"runtime": "litert", **settings})


def test_conversion_without_the_extra_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(SlimError, match="pip install ai-edge-litert"):
        convert_model(PROBE_MODEL.write_onnx(tmp_path / "probe.onnx"), "litert", "fp32")
