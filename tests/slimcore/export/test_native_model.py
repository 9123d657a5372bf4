"""`latency` on the NCNN, OpenVINO, LiteRT and converted ONNX files of a release."""

import json
import shutil

import onnx
import pytest
from typer.testing import CliRunner

import slimsweep
from slimcore.errors import SlimError
from slimcore.export.conversion import convert_model
from slimcore.export.exported_model import ExportedModel
from slimcore.export.formats import ExportFormat
from slimcore.latency import client
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.target import Target
from slimcore.yolo.checkpoint import load_checkpoint
from slimcore.yolo.export import export_onnx
from slimsweep.cli import app

FORMATS = ["ncnn:fp32", "openvino:int8", "litert:fp32", "litert:int8"]


@pytest.fixture(autouse=True)
def shorten_benchmarks(monkeypatch):
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.01)


@pytest.fixture(scope="module")
def release_directory(trained_checkpoint_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    model = load_checkpoint(trained_checkpoint_path).with_input_size((64, 96))
    export_onnx(model.model, directory / "model.onnx", model.imgsz)
    for export_format in map(ExportFormat.parse, FORMATS):
        target_client = client.TargetClient(Target(runtime=export_format.runtime))
        exported = ExportedModel(model, directory / "model.onnx", export_format, target_client, None)
        exported.write(directory / export_format.file_name)
    return directory


@pytest.mark.parametrize(
    ("name", "base_name", "runtime", "precision"),
    [
        ("model_ncnn_model", "model.onnx", "ncnn", "fp32"),
        ("model_int8_openvino_model", None, "openvino", "int8"),
        ("model_int8.tflite", "model.tflite", "litert", "int8"),
        ("model.onnx", "model_int8.tflite", "litert", "fp32"),
    ],
)
def test_runtime_and_precision_come_from_the_files(release_directory, name, base_name, runtime, precision):
    base = release_directory / base_name if base_name else None
    measurement = slimsweep.latency(release_directory / name, base=base)
    assert (measurement.runtime.split()[0], measurement.precision) == (runtime, precision)
    assert (measurement.median_ms == measurement.base_median_ms) == (base is None)


def test_cli_measures_a_renamed_directory_as_a_model(release_directory, tmp_path):
    directory = shutil.copytree(release_directory / "model_ncnn_model", tmp_path / "renamed")
    result = json.loads(
        CliRunner().invoke(app, ["latency", str(directory), "--sustained=1s", "--json"]).stdout
    )
    assert result["runtime"].startswith("ncnn")
    assert result["sustained"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("model_ncnn_model", {"runtime": "openvino"}, "requires runtime=ncnn, not openvino"),
        ("model.tflite", {"precision": "int8"}, "is a floating-point model"),
        ("model_int8_openvino_model", {"precision": "fp32"}, "is an INT8 model"),
    ],
)
def test_settings_that_contradict_the_file_are_rejected(release_directory, name, settings, message):
    with pytest.raises(SlimError, match=message):
        slimsweep.latency(release_directory / name, **settings)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model_ncnn_model/model.ncnn.bin", None, "one .param file, and its .bin"),
        ("model_ncnn_model/metadata.yaml", None, "metadata.yaml"),
        ("model_ncnn_model/metadata.yaml", b"imgsz: [64, -1]", "imgsz"),
        ("model_ncnn_model/metadata.yaml", b"[", "metadata.yaml"),
        ("model.tflite", b"", "not a LiteRT model"),
        ("model.tflite", b"<html>Not found</html>", "not a LiteRT model"),
    ],
)
def test_damaged_model_is_rejected(release_directory, tmp_path, name, content, message):
    directory = shutil.copytree(release_directory, tmp_path / "release")
    (directory / name).unlink()
    if content is not None:
        (directory / name).write_bytes(content)
    with pytest.raises(SlimError, match=message):
        slimsweep.latency(directory / name.partition("/")[0])


@pytest.mark.parametrize(("precision", "runtime"), [("int8", "openvino"), ("fp16", "onnxruntime")])
def test_converted_onnx_file_is_measured_unmodified(tmp_path, monkeypatch, precision, runtime):
    probe_model = ProbeModel(input_size=8, kernel=3, widths=(8, 8), depthwise=False, silu=True)
    converted = convert_model(probe_model.write_onnx(tmp_path / "float.onnx"), "onnxruntime", precision)
    path = tmp_path / "converted.onnx"
    path.write_bytes(converted.files[".onnx"])
    requests = []
    collect_samples = client.TargetClient.collect_samples

    def record_request(target_client, models):
        requests.append((target_client.target.precision, onnx.load_from_string(models[-1].files[".onnx"])))
        return collect_samples(target_client, models)

    monkeypatch.setattr(client.TargetClient, "collect_samples", record_request)
    for settings in ({}, {"precision": precision, "runtime": runtime}):
        assert precision in slimsweep.latency(path, **settings).precision
        assert requests[-1] == (precision, onnx.load(path))
    with pytest.raises(SlimError, match=f"is an {precision.upper()} model"):
        slimsweep.latency(path, precision="fp32")
    with pytest.raises(SlimError, match="requires runtime=onnxruntime or openvino or tensorrt, not ncnn"):
        slimsweep.latency(path, runtime="ncnn", precision="fp32")
