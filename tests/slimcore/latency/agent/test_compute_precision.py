"""Each backend reports or rejects a precision that its device would replace. Arm and CUDA are simulated."""

import platform
import sys
from types import SimpleNamespace

import ncnn
import onnx
import onnxruntime
import pytest

from slimcore.export.conversion import convert_model
from slimcore.latency.agent import onnxruntime_backend
from slimcore.latency.agent.ncnn_backend import NcnnBackend
from slimcore.latency.agent.onnxruntime_backend import OnnxRuntimeBackend
from slimcore.latency.probe_models import ProbeModel


def create_request(precision, provider=None, **fields):
    defaults = {"device": "cpu", "threads": 1, "options": {}, "shapes": [[1, 8, 8, 8]]}
    return SimpleNamespace(precision=precision, provider=provider, **defaults | fields)


@pytest.fixture
def fp16_path(tmp_path):
    probe_model = ProbeModel(input_size=8, kernel=3, widths=(8, 8), depthwise=False, silu=True)
    model = convert_model(probe_model.write_onnx(tmp_path / "probe.onnx"), "onnxruntime", "fp16")
    (tmp_path / "fp16.onnx").write_bytes(model.files[".onnx"])
    return tmp_path / "fp16.onnx"


def test_onnxruntime_reports_the_precision_of_its_optimized_graph(fp16_path, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(fp16_path, options, ["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "optimized.onnx").graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    weight_types = {types.get(node.input[1]) for node in graph.node if "Conv" in node.op_type}
    expected = None if onnx.TensorProto.FLOAT16 in weight_types else "fp32 with fp16 weights"
    assert OnnxRuntimeBackend(create_request("fp16"), [fp16_path]).compute_precision == expected


@pytest.fixture
def nvidia_calls(monkeypatch):
    """Simulate a GPU build of ONNX Runtime, and return the calls that it receives."""
    calls = []

    def create_session(path, options, providers, provider_options):
        calls.append(provider_options[0])
        inputs = [SimpleNamespace(name="images")]
        return SimpleNamespace(
            get_providers=lambda: providers, disable_fallback=lambda: None, get_inputs=lambda: inputs
        )

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: onnxruntime_backend.NVIDIA_PROVIDERS)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload_dlls"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    monkeypatch.setattr(onnxruntime_backend.host_info, "get_nvidia_gpu_name", lambda index: f"GPU {index}")
    return calls


@pytest.mark.parametrize(("provider", "expected"), [("cuda", {}), ("tensorrt", {"trt_fp16_enable": "True"})])
def test_nvidia_provider_preloads_its_libraries_and_rejects_int8(nvidia_calls, provider, expected):
    backend = OnnxRuntimeBackend(create_request("fp16", provider, options={"device_id": 1}), ["model.onnx"])
    assert nvidia_calls == ["preload_dlls", {"device_id": "1", **expected}]
    assert (backend.accelerator, backend.compute_precision) == ("GPU 1", None)
    with pytest.raises(SystemExit, match=r"int8 is not supported.*runtime: tensorrt"):
        OnnxRuntimeBackend(create_request("int8", provider), ["model.onnx"])


@pytest.mark.parametrize(
    "provider", ["CUDAExecutionProvider", "TensorrtExecutionProvider", "CoreMLExecutionProvider"]
)
@pytest.mark.parametrize(("precision", "expected_suffix"), [("fp32", ""), ("fp16", " graph=2")])
def test_accelerator_version_has_the_graph_revision_only_in_fp16(
    nvidia_calls, monkeypatch, provider, precision, expected_suffix
):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider])
    backend = OnnxRuntimeBackend(create_request(precision, provider), ["model.onnx"])
    assert backend.version == f"onnxruntime {onnxruntime.__version__} {provider}{expected_suffix}"


def test_ncnn_requires_fp16_instructions_and_not_only_an_arm_cpu(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(ncnn, "cpu_support_arm_asimdhp", lambda: 0)
    with pytest.raises(SystemExit, match="asimdhp"):
        NcnnBackend(create_request("fp16"), [])
    assert NcnnBackend(create_request("fp32"), []).stock_precision is None
    monkeypatch.setattr(ncnn, "cpu_support_arm_asimdhp", lambda: 1)
    assert NcnnBackend(create_request("fp16"), []).stock_precision == "fp16"


@pytest.mark.parametrize(("machine", "expected"), [("aarch64", "fp32"), ("x86_64", None)])
def test_openvino_reports_the_stock_precision_on_arm(monkeypatch, machine, expected):
    # The backend's module blocks this import, which other tests in the process may need.
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)
    from slimcore.latency.agent.openvino_backend import OpenVinoBackend

    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert OpenVinoBackend(create_request("fp16"), []).stock_precision == expected
