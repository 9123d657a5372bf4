"""The Android example, with a fake adb whose device is a directory."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from slimcore.export.native_model import read_native_model
from slimcore.latency.probe_models import ProbeModel

SCRIPT_PATH = Path(__file__).parents[3] / "examples/android/measure.py"
FAKE_ADB = """#!/bin/sh
cd "$(dirname "$0")"
case "$1 $2" in
  push*) cp "$2" pushed.tflite; touch "${3##*/}" ;;
  "shell rm"*) rm "${2##*/}" ;;
  *) echo "$2" >> commands.txt; cat benchmark.log >&2 ;;
esac
"""


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    (tmp_path / "adb").write_text(FAKE_ADB)
    (tmp_path / "adb").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    probe_model = ProbeModel(input_size=8, kernel=3, widths=(8, 8), depthwise=False, silu=True)
    arguments = [
        str(probe_model.write_onnx(tmp_path / "model.onnx")),
        "int8",
        "--num_threads=4",
        "--repeats=2",
    ]
    monkeypatch.setattr(sys, "argv", ["measure.py", *arguments])

    def run_example(benchmark_log):
        (tmp_path / "benchmark.log").write_text(benchmark_log)
        runpy.run_path(str(SCRIPT_PATH), run_name="__main__")

    return run_example


def test_example_pushes_an_int8_file_and_reports_milliseconds(run_example, tmp_path, capsys):
    run_example("INFO: Inference timings in us: Init: 9, Warmup (avg): 2e+06, Inference (avg): 1.5e+06\n")
    assert json.loads(capsys.readouterr().out) == {"latency_ms": [1500, 1500]}
    assert read_native_model(tmp_path / "pushed.tflite").precision == "int8"
    assert (tmp_path / "commands.txt").read_text().endswith(".tflite --num_threads=4\n")
    assert not list(tmp_path.glob("slimsweep-*"))


def test_example_reports_an_unexpected_log_and_removes_its_file(run_example, tmp_path):
    with pytest.raises(SystemExit, match="Failed to apply the delegate"):
        run_example("ERROR: Failed to apply the delegate\n")
    assert not list(tmp_path.glob("slimsweep-*"))
