import shutil
import sys

import numpy as np
import onnx
import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn.backends.base import BaseBackend

from slimcore.api import load_model_and_dataset
from slimcore.export.exported_model import ExportedModel
from slimcore.export.formats import ExportFormat
from slimcore.latency import client
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target
from slimcore.yolo.export import export_onnx, fuse_model
from slimcore.yolo.validation import evaluate_accuracy


@pytest.fixture
def export_model(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    monkeypatch.setenv("CI", "true")  # Stock Ultralytics imports OpenVINO with its telemetry.

    def export_model(model, format_text, dataset=None, **target):
        onnx_path, export_format = tmp_path / "export.onnx", ExportFormat.parse(format_text)
        if not onnx_path.exists():
            export_onnx(model.model, onnx_path, model.imgsz)
        exported = ExportedModel(
            model,
            onnx_path,
            export_format,
            TargetClient(Target(runtime=export_format.runtime, **target)),
            dataset,
        )
        exported.write(tmp_path / export_format.file_name)
        return exported, tmp_path / export_format.file_name

    return export_model


@pytest.mark.parametrize("name", ["yolov8n-obb", "yolo11n-seg", "yolo26n-pose", "yolo11n-cls"])
def test_each_format_matches_the_model_and_loads_in_stock_ultralytics(build_stock_model, name, export_model):
    model = build_stock_model(name)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 64, 64), np.uint8)
    expected = fuse_model(model.model)(torch.from_numpy(pixels) / 255)[0]
    for format_text, tolerance in {"onnx:fp16": 0.1, "openvino:fp32": 0.001, "ncnn:fp32": 0.001}.items():
        exported, path = export_model(model, format_text)
        outputs = exported._inference_client.run_inference(exported._model, pixels)
        for actual, reference in zip(
            outputs, expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            assert np.abs(actual - reference.numpy()).mean() < tolerance
        loaded = YOLO(path)
        [result] = loaded.predict(np.zeros((48, 64, 3), np.uint8), device="cpu")
        assert (loaded.task, result.names) == (model.task, model.model.names)


def test_float_file_on_an_int8_target_reports_fp32_compute_precision(trained_model_and_dataset, export_model):
    assert (
        export_model(trained_model_and_dataset[0], "openvino:fp32", precision="int8")[0].compute_precision
        == "fp32"
    )


@pytest.mark.parametrize("format_text", ["onnx:int8", "openvino:int8", "openvino:fp16", "ncnn:fp16"])
def test_exported_accuracy_matches_stock_ultralytics(
    trained_model_and_dataset, cpu, export_model, format_text, tmp_path
):
    model, dataset = trained_model_and_dataset
    exported, path = export_model(model, format_text, dataset)
    actual = exported.evaluate_accuracy(dataset, "val").map50_95
    data = shutil.copytree(dataset.root, tmp_path / "data") / "data.yaml"
    reference = YOLO(path).val(data=str(data), imgsz=64, plots=False, project=tmp_path, device="cpu").box.map
    # By default, OpenVINO computes in bfloat16 on a CPU that has it.
    assert actual == pytest.approx(reference, abs=0.02 if "openvino" in format_text else 1e-3)
    assert actual == pytest.approx(evaluate_accuracy(model, dataset, "val", cpu).map50_95, abs=0.04)
    weight_bytes = max(path.glob("*.bin"), default=path).stat().st_size
    assert (
        weight_bytes < (0.35 if "int8" in format_text else 0.55) * (tmp_path / "export.onnx").stat().st_size
    )


def test_int8_calibration_uses_only_the_train_split(trained_model_and_dataset, export_model):
    model, dataset = trained_model_and_dataset
    expected = export_model(model, "onnx:int8", dataset)[0]._model
    del dataset.splits["val"], dataset.splits["test"]
    assert export_model(model, "onnx:int8", dataset)[0]._model == expected
    del dataset.splits["train"][1:]
    assert export_model(model, "onnx:int8", dataset)[0]._model != expected


def test_masks_are_evaluated_over_ssh_in_several_batches(
    fixtures_directory, cpu, export_model, ssh_target, monkeypatch
):
    monkeypatch.setattr("slimcore.export.exported_model._MAX_BATCH_SIZE", 20)
    paths = fixtures_directory / "models/nuclei-yolov8n-seg.pt", fixtures_directory / "data/nuclei/data.yaml"
    model, dataset = load_model_and_dataset(*paths, imgsz=None, trust_model=False)
    del dataset.splits["val"][24:]
    actual = (
        export_model(model, "onnx:fp32", **ssh_target.target)[0].evaluate_accuracy(dataset, "val").map50_95
    )
    assert actual == pytest.approx(evaluate_accuracy(model, dataset, "val", cpu).map50_95, abs=1e-3)
    assert actual > 0.1


TRTEXEC = """
import json, pathlib, shutil, sys
flags = dict(argument[2:].partition("=")[::2] for argument in sys.argv[1:])
print("[TensorRT v100300]", "[I] Selected Device: Orin", sep="\\n")
if "saveEngine" in flags:
    assert {"allowGPUFallback" if "useDLACore" in flags else "int8", "fp16"} <= set(flags)
    shutil.copy(flags["onnx"], flags["saveEngine"])
if "exportOutput" in flags:
    import numpy, onnxruntime
    name, _, file = flags["loadInputs"].partition(":")
    image = numpy.fromfile(file, numpy.float32).reshape(1, 3, 64, 64)
    [output] = onnxruntime.InferenceSession(flags["loadEngine"]).run(None, {name: image})
    written = [{"name": "output0", "values": output.ravel().tolist()}]
    pathlib.Path(flags["exportOutput"]).write_text(json.dumps(written))
"""


def test_engine_is_built_and_evaluated_by_trtexec_and_has_the_ultralytics_header(
    trained_model_and_dataset, cpu, export_model, tmp_path, monkeypatch
):
    """Uses a fake trtexec whose engines are ONNX files, as the real program needs an NVIDIA GPU."""
    (tmp_path / "trtexec").write_text(f"#!{sys.executable}{TRTEXEC}")
    (tmp_path / "trtexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    model, dataset = trained_model_and_dataset
    del dataset.splits["val"][4:]
    exported, path = export_model(model, "engine:int8", dataset)
    expected = evaluate_accuracy(model, dataset, "val", cpu).map50_95
    assert exported.evaluate_accuracy(dataset, "val").map50_95 == pytest.approx(expected, abs=0.1)
    header_size, metadata = BaseBackend.engine_header(path)
    assert (path.name, metadata["task"], metadata.get("dla")) == ("model_int8.engine", "detect", None)
    _, dla_path = export_model(model, "engine:fp16", dataset, options={"useDLACore": 1})
    assert BaseBackend.engine_header(dla_path)[1]["dla"] == 1
    # TensorRT takes only signed, symmetric ranges.
    graph = onnx.load_from_string(path.read_bytes()[header_size:]).graph
    zero_points = [tensor for tensor in graph.initializer if "zero_point" in tensor.name]
    assert {tensor.data_type for tensor in zero_points} == {onnx.TensorProto.INT8}
    assert not any(onnx.numpy_helper.to_array(tensor).any() for tensor in zero_points)
    # Each weight has a whole Q/DQ pair, and no pair is shared between layers.
    quantized = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    dequantize_nodes = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert {node.input[0] for node in dequantize_nodes} == quantized
    convolution_inputs = [name for node in graph.node if node.op_type == "Conv" for name in node.input]
    assert max(convolution_inputs.count(node.output[0]) for node in dequantize_nodes) == 1
