import copy
import fcntl
import json
import platform

import onnx
import pytest
import torch

from slimcore.export import converted_accuracy
from slimcore.export.conversion import convert_model
from slimcore.export.converted_accuracy import evaluate_conversion
from slimcore.export.float_layers import FLOAT_LAYERS_KEY, mark_float_layers
from slimcore.export.sensitivity import LayerSensitivity, measure_sensitivities, select_float_layers
from slimcore.latency import exclusive_lock
from slimcore.latency.client import TargetClient, run_python
from slimcore.latency.target import Target
from slimcore.locks import acquire_file_lock
from slimcore.plugins import RUNTIMES
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.validation import evaluate_accuracy

SENSITIVE_LAYER = "model.2.cv2.conv"
IS_ARM = platform.machine() in ("aarch64", "arm64")


@pytest.fixture
def sensitive_model_and_dataset(trained_model_and_dataset):
    """One inactive channel has an extreme bias, so one scale cannot resolve the layer's other channels."""
    checkpoint, dataset = trained_model_and_dataset
    model = copy.deepcopy(checkpoint.model)
    model.get_submodule(SENSITIVE_LAYER.replace(".conv", ".bn")).bias.data[0] = -3000
    del dataset.splits["train"][16:]
    return Checkpoint(model, checkpoint.args), dataset


def evaluate_target(checkpoint, dataset, cpu, float_layers=None, **settings):
    float_score = evaluate_accuracy(checkpoint, dataset, "val", cpu).map50_95
    evaluation = evaluate_conversion(checkpoint, dataset, Target(**settings), cpu, float_score, float_layers)
    return float_score, evaluation


def test_sensitive_layer_is_found_and_stays_in_floating_point(sensitive_model_and_dataset, cpu, monkeypatch):
    # The fixture's val split is too small to resolve the default.
    monkeypatch.setattr(converted_accuracy, "MAX_QUANTIZATION_DROP", 0.06)
    float_score, plain = evaluate_target(*sensitive_model_and_dataset, cpu, (), precision="int8")
    _, searched = evaluate_target(*sensitive_model_and_dataset, cpu, precision="int8")
    assert plain.float_layers == ()
    assert plain.val.map50_95 < float_score - 0.1
    assert SENSITIVE_LAYER in searched.float_layers
    assert searched.val.map50_95 >= float_score - 0.06
    assert searched.runtime == "onnxruntime"
    assert searched.val.folds
    assert searched.test.map50_95 > plain.test.map50_95


@pytest.mark.parametrize(
    ("settings", "expected_runtime"),
    [
        ({"runtime": "openvino", "precision": "int8", "provider": "NPU", "ssh": "unused"}, "openvino"),
        ({"runtime": "tensorrt", "precision": "int8"}, "onnxruntime"),
        ({"runtime": "ncnn", "precision": "fp16"}, "ncnn" if IS_ARM else "onnxruntime"),
    ],
    ids=str,
)
def test_conversion_is_evaluated_locally_by_the_closest_runtime(
    trained_model_and_dataset, cpu, monkeypatch, settings, expected_runtime
):
    monkeypatch.setattr(converted_accuracy, "MAX_QUANTIZATION_DROP", 0.06)
    checkpoint, dataset = trained_model_and_dataset
    del dataset.splits["train"][16:], dataset.splits["test"]
    monkeypatch.setattr(TargetClient, "_run_over_ssh", lambda *_: pytest.fail("The target was contacted."))
    float_score, evaluation = evaluate_target(checkpoint, dataset, cpu, **settings)
    assert (evaluation.runtime, evaluation.float_layers, evaluation.test) == (expected_runtime, (), None)
    assert evaluation.val.map50_95 == pytest.approx(float_score, abs=0.06)


def test_only_the_marked_layers_keep_float_weights(trained_model_and_dataset, tmp_path):
    checkpoint = trained_model_and_dataset[0]
    layer_names = ["model.4.cv1.conv", "model.3.conv"]
    export_onnx(checkpoint.model, tmp_path / "model.onnx", checkpoint.imgsz)
    with mark_float_layers(tmp_path / "model.onnx", layer_names) as path:
        model = onnx.load_from_string(convert_model(path, "onnxruntime", "int8").files[".onnx"])
    float_weights = {
        tensor.name
        for tensor in model.graph.initializer
        if len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.FLOAT
    }
    assert float_weights == {
        "model.0.conv.weight",
        "model.3.conv.weight",
        "model.4.cv1.halves.0.weight",
        "model.4.cv1.halves.1.weight",
    }
    [entry] = (entry for entry in model.metadata_props if entry.key == FLOAT_LAYERS_KEY)
    assert json.loads(entry.value) == layer_names


@pytest.mark.parametrize(
    ("name", "layer_name"),
    [
        ("yolov8n-obb", "model.22.cv4.0.1"),
        ("yolo11n-seg", "model.23.proto.cv2"),
        ("yolo26n-pose", "model.23.cv4.0.1"),
        ("yolo11n-cls", "model.10.conv"),
    ],
)
def test_sensitivity_covers_the_branch_of_each_task(build_stock_model, name, layer_name):
    model = build_stock_model(name).model
    model.get_submodule(layer_name).bn.bias.data[0] = -3000
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    sensitivities = measure_sensitivities(model, RUNTIMES["onnxruntime"].quantization, [images])
    branch_name = ".".join(layer_name.split(".")[:3])
    assert any(layer.name.startswith(branch_name) for layer in sensitivities)
    assert sum(layer.error_fraction for layer in sensitivities) == pytest.approx(1)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_select_float_layers_skips_layers_that_exceed_the_limit_or_have_little_error():
    fractions = {"tiny": (0.01, 0.0001), "head": (0.4, 0.01), "wide": (0.3, 0.2), "neck": (0.06, 0.05)}
    sensitivities = [
        LayerSensitivity(name=name, error_fraction=error, flops_fraction=flops)
        for name, (error, flops) in fractions.items()
    ]
    assert select_float_layers(sensitivities, 0.001) == ()
    assert select_float_layers(sensitivities, 0.1) == ("head", "neck")
    assert select_float_layers(sensitivities, 0.3) == ("head", "neck", "wide")


def test_training_lock_is_released_while_the_agent_runs():
    """The agent takes the lock too, so a benchmark that waited for the caller would deadlock with both."""

    def run_after_benchmark(python, script, stdin):
        with acquire_file_lock(device, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass
        return run_python(python, script, stdin)

    device = "agent-test"
    with exclusive_lock.acquire_training_lock(device):
        assert TargetClient(Target(), run_after_benchmark).conditions.precision == "fp32"
        with pytest.raises(BlockingIOError), acquire_file_lock(device, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass
