"""Uses a fake trtexec, as the real program needs an NVIDIA GPU."""

import json
import sys

import numpy as np
import pytest

from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel
from slimcore.latency import client
from slimcore.latency.agent.frames import FrameSettings
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target

TRTEXEC = """
import json, os, pathlib, sys
flags = dict(argument[2:].partition("=")[::2] for argument in sys.argv[1:])
release = int(os.environ["RELEASE"])
print("[TensorRT v%d]" % release, "[I] Selected Device: Orin", sep="\\n")
unknown = {"fp16", "int8"} if release >= 110000 else {"includeDataTransfers", "noCudaGraph"}
if len(flags) < len(sys.argv[1:]) or unknown & set(flags):
    sys.exit("[E] Unknown option")
if "useDLACore" in flags and "allowGPUFallback" not in flags:
    sys.exit("[E] A layer is not supported on DLA, and GPU fallback is not enabled")
with open(os.environ["HOME"] + "/calls", "a") as calls:
    print(json.dumps(flags), file=calls)
if "saveEngine" in flags:
    pathlib.Path(flags["saveEngine"]).write_text(pathlib.Path(flags["onnx"]).read_text())
if "exportTimes" in flags:
    run = '{ "h2dMs" : -nan, "latencyMs" : %s }'
    runs = [run % "nan"] + [run % pathlib.Path(flags["loadEngine"]).read_text()] * 20
    pathlib.Path(flags["exportTimes"]).write_text("[%s]" % ", ".join(runs))
if "exportOutput" in flags:
    values = "[4, nan, 4, -nan, 2, inf, 2, -inf, 0.9, 0]"
    pathlib.Path(flags["exportOutput"]).write_text('[{ "name" : "output0", "values" : %s }]' % values)
"""


def create_model(latency_ms):
    """The fake's engine is the text of its latency. It outputs two anchors of one class."""
    return ConvertedModel({".onnx": str(latency_ms).encode()}, [1, 3, 8, 8], [[1, 5, 2]])


@pytest.fixture
def list_calls(tmp_path, monkeypatch):
    """Install the fake, and return a function that lists its calls with a given flag."""
    (tmp_path / "trtexec").write_text(f"#!{sys.executable} -IS{TRTEXEC}")
    (tmp_path / "trtexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RELEASE", "100300")
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    return lambda flag: [
        call for call in map(json.loads, (tmp_path / "calls").read_text().splitlines()) if flag in call
    ]


def create_client(precision="fp16", **options):
    return TargetClient(Target(runtime="tensorrt", precision=precision, options=options))


@pytest.mark.parametrize(
    ("release", "options", "expected_flags"),
    [
        ("8602", {}, {"fp16"}),
        ("100300", {}, {"fp16", "useCudaGraph"}),
        ("100300", {"useCudaGraph": False, "fp16": True}, {"fp16"}),
        ("100300", {"useDLACore": 0}, {"fp16", "useDLACore", "allowGPUFallback"}),
        ("110300", {}, {"includeDataTransfers"}),
        ("110300", {"noDataTransfers": True}, {"noDataTransfers"}),
    ],
)
def test_timing_flags_follow_the_version_and_the_options(
    list_calls, monkeypatch, release, options, expected_flags
):
    monkeypatch.setenv("RELEASE", release)
    [samples] = create_client(**options).collect_samples([create_model(3)])
    assert samples.wall_ms == [3] * 40
    common_flags = {"loadEngine", "exportTimes", "duration", "iterations"}
    assert [set(call) - common_flags for call in list_calls("exportTimes")] == [expected_flags] * 2


@pytest.mark.parametrize(("precision", "cause"), [("fp32", "would compute in fp16"), ("int8", "Q/DQ")])
def test_dla_rejects_a_precision_that_it_would_not_run(list_calls, precision, cause):
    with pytest.raises(SlimError, match=cause):
        create_client(precision, useDLACore=0).collect_samples([create_model(3)])


def test_trace_without_a_finite_latency_is_an_error(list_calls):
    with pytest.raises(SlimError, match="0 finite values of latencyMs"):
        create_client().collect_samples([create_model("nan")])


def test_inference_transfers_the_image_and_parses_non_finite_outputs(list_calls, monkeypatch):
    monkeypatch.setenv("RELEASE", "110300")
    images = np.zeros((1, 3, 8, 8), np.uint8)
    [output] = create_client(noDataTransfers=True).run_inference(create_model(3), images)
    np.testing.assert_array_equal(output[0, :4, 1], [np.nan, np.nan, np.inf, -np.inf])
    [call] = list_calls("loadInputs")
    assert ("includeDataTransfers" in call, "noDataTransfers" in call) == (True, False)


def test_baseline_engine_is_rebuilt_in_another_power_mode(list_calls, tmp_path):
    build_counts = []
    for mode in ("15W", "15W", "MAXN"):
        (tmp_path / "nvpmodel").write_text(f"#!/bin/sh\necho 'NV Power Mode: {mode}'")
        (tmp_path / "nvpmodel").chmod(0o755)
        create_client().collect_samples([create_model(3)])
        build_counts.append(len(list_calls("saveEngine")))
    assert build_counts == [1, 1, 2]


def test_frame_time_uses_the_engine_latency_and_one_inference_per_frame(list_calls):
    frames = [np.full((9, 16, 3), value, np.uint8) for value in (0, 255)]
    settings = FrameSettings(task="detect", class_count=1, conf=0.25, iou=0.5, max_detections=10)
    frame_time = create_client().measure_frame_time(create_model(1), create_model(4), frames, settings)
    assert (frame_time.model.inference_ms, frame_time.base.inference_ms) == (1, 4)
    assert frame_time.model.total_ms > 1
    assert (frame_time.model.detection_count, frame_time.frame_shape) == (1, (9, 16))
    assert len(list_calls("loadInputs")) == 4


def test_sustained_latency_is_one_long_run(list_calls):
    tensorrt_client = create_client()
    initial = tensorrt_client.measure_converted_models([create_model(2)])
    measurement = tensorrt_client.measure_sustained_latency(create_model(3), initial, 60)
    assert measurement.sustained.slowdown == 1.5
    assert [call["duration"] for call in list_calls("exportTimes")] == ["1", "1", "60"]
