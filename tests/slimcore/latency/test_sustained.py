import json

import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.latency import client
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.runtimes import OnnxRuntimeSpec
from slimcore.latency.sustained import WINDOW_COUNT, summarize_sustained_runs
from slimsweep.cli import app
from sweeps.console.latency import format_sustained_result


def test_slowdown_late_in_the_measurement_is_reported_as_throttling():
    sustained = summarize_sustained_runs([10] * 4200 + [15] * 1200, initial_ms=10)
    assert [window.median_ms for window in sustained.windows] == [10] * 7 + [15] * 3
    assert [window.end_s for window in sustained.windows] == pytest.approx(range(6, 61, 6), abs=0.02)
    assert (sustained.slowdown, sustained.is_throttled, sustained.runs) == (1.5, True, 5400)
    assert "After 60 s of continuous inference: 15 ms, 1.50×" in format_sustained_result(sustained)
    assert "throttles" in format_sustained_result(sustained)


def test_outliers_and_a_temporary_slowdown_are_not_throttling():
    sustained = summarize_sustained_runs([10] * 500 + [30] * 100 + ([10] * 19 + [40]) * 30, initial_ms=10)
    assert (sustained.slowdown, sustained.is_throttled) == (1, False)
    assert "throttles" not in format_sustained_result(sustained)


def test_run_longer_than_the_duration_is_one_window():
    assert [window.median_ms for window in summarize_sustained_runs([900], 900).windows] == [900]


def test_latency_command_reports_sustained_windows(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    probe_model = ProbeModel(input_size=32, kernel=3, widths=(16, 16), depthwise=False, silu=True)
    arguments = ["latency", str(probe_model.write_onnx(tmp_path / "model.onnx")), "--sustained", "0.2s"]
    app([*arguments, "--json"], standalone_mode=False)
    measurement = json.loads(capsys.readouterr().out)
    windows = measurement["sustained"]["windows"]
    assert 1 <= len(windows) <= WINDOW_COUNT
    assert measurement["sustained"]["slowdown"] == windows[-1]["median_ms"] / measurement["median_ms"]
    app(arguments, standalone_mode=False)
    output = capsys.readouterr().out
    assert "median, ms" in output
    assert "of continuous inference" in output


@pytest.mark.parametrize("duration", ["60", "soon", "", "31m", 0, -1, float("nan")])
def test_invalid_duration_is_rejected_before_the_model_is_read(duration):
    with pytest.raises(SlimError, match="--sustained"):
        slimsweep.latency("missing.onnx", sustained=duration)


def test_sustained_is_rejected_for_a_sweep_or_an_unsupported_runtime(tmp_path, monkeypatch):
    with pytest.raises(SlimError, match="only to a model file"):
        app(["latency", str(tmp_path), "--sustained", "60s"], standalone_mode=False)
    monkeypatch.setattr(OnnxRuntimeSpec, "supports_continuous_runs", False)
    with pytest.raises(SlimError, match="runtime=onnxruntime cannot run a model in a loop"):
        slimsweep.latency("missing.onnx", sustained="60s")
