import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from slimcore.export.conversion import convert_model
from slimcore.latency.client import TargetClient
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.target import Target
from slimcore.yolo.export import export_onnx

PIXELS = np.full((1, 16, 8, 8), 255, np.uint8)


@pytest.fixture
def model_path(tmp_path):
    """Every weight and nearly every activation is at the top of its range, which is the worst case."""
    probe_model = ProbeModel(input_size=8, kernel=3, widths=(16, 16), depthwise=False, silu=False)
    model = onnx.load(path := probe_model.write_onnx(tmp_path / "model.onnx"))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, 1 / 144, np.float32), tensor.name))
    del model.metadata_props[:]  # Without it, the model is converted like a whole network.
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_int8_does_not_saturate_on_this_cpu(model_path, runtime):
    outputs = {}
    for precision in ("fp32", "int8"):
        model = convert_model(model_path, runtime, precision, [PIXELS / np.float32(255)])
        [outputs[precision]] = TargetClient(Target(runtime=runtime, precision=precision)).run_inference(
            model, PIXELS
        )
    np.testing.assert_allclose(outputs["int8"], outputs["fp32"], rtol=0.03)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_int8_weights_cannot_saturate_and_the_first_layer_stays_float32(model_path, runtime):
    model = onnx.load_from_string(convert_model(model_path, runtime, "int8").files[".onnx"])
    weights = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer if len(tensor.dims) == 4]
    assert sorted(weight.dtype.name for weight in weights) == ["float32", "int8", "int8", "int8"]
    max_weight = max(np.abs(weight.astype(int)).max() for weight in weights)
    assert 2 * 255 * max_weight <= np.iinfo(np.int16).max


def list_weight_types(converted):
    graph = onnx.load_from_string(converted.files[".onnx"]).graph
    return [tensor.data_type for tensor in graph.initializer if len(tensor.dims) == 4]


@pytest.mark.parametrize(
    ("runtime", "precision", "expected_type"),
    [
        ("onnxruntime", "int8", onnx.TensorProto.INT8),
        ("openvino", "int8", onnx.TensorProto.INT8),
        ("onnxruntime", "fp16", onnx.TensorProto.FLOAT16),
    ],
)
def test_every_layer_of_a_latency_probe_has_the_target_precision(tmp_path, runtime, precision, expected_type):
    probe_model = ProbeModel(input_size=8, kernel=3, widths=(16, 16), depthwise=False, silu=True)
    client = TargetClient(Target(runtime=runtime, precision=precision))
    converted = client.convert_model(probe_model.write_onnx(tmp_path / "probe.onnx"))
    assert list_weight_types(converted) == [expected_type] * 4


def test_fp16_decoder_never_rounds_to_float16(trained_model_and_dataset, tmp_path):
    checkpoint, _ = trained_model_and_dataset
    export_onnx(checkpoint.model, tmp_path / "model.onnx", checkpoint.imgsz)
    content = convert_model(tmp_path / "model.onnx", "onnxruntime", "fp16").files[".onnx"]
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    casts = [node for node in model.graph.node if node.op_type == "Cast"]
    float16_cast_inputs = [cast.input[0] for cast in casts if cast.attribute[0].i == onnx.TensorProto.FLOAT16]
    assert float16_cast_inputs == ["images"]
    image = np.random.default_rng(0).random((1, 3, 64, 64), np.float32)
    [output] = onnxruntime.InferenceSession(content).run(["output0"], {"images": image})
    assert (output != output.astype(np.float16)).mean() > 0.9
