import contextlib
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel
from slimcore.latency.agent.command_backend import parse_latencies
from slimcore.latency.command_client import create_target_client
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.target import Target

PRINT_LATENCY = """echo '{"latency_ms": [1]}'"""


@pytest.fixture
def onnx_path(tmp_path):
    probe_model = ProbeModel(input_size=8, kernel=3, widths=(8, 8), depthwise=False, silu=True)
    return probe_model.write_onnx(tmp_path / "model.onnx")


@pytest.fixture
def create_client(tmp_path):
    """A factory for clients whose command is a shell script with the given text."""

    def create_client(script, command="./measure {onnx}", **settings):
        (tmp_path / "measure").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "measure").chmod(0o755)
        return create_target_client(
            Target(runtime="command", command=command, working_directory=str(tmp_path), **settings)
        )

    return create_client


def test_command_receives_each_path_as_one_argument_without_a_shell(
    create_client, onnx_path, tmp_path, monkeypatch
):
    temporary_directory = tmp_path / "a b; $(touch injected) {threads}"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    client = create_client(
        'printf "%s\\n" "$@" > arguments; cp "$1" received.onnx; cp "$2" calibration.npy; echo compiling; '
        """echo '{"latency_ms": [4, 1, 2.5, 3, 100], "other": 1}'; echo""",
        "./measure {onnx} {calibration} --mode={precision}x{threads} '$HOME *'",
        precision="int8",
        threads=3,
    )
    measurement = client.measure_latency(onnx_path, onnx_path)
    assert (measurement.median_ms, measurement.runs, measurement.slowdown) == (3, 5, 1)
    assert measurement.p95_ms == pytest.approx(80.8)
    model_argument, _, *other_arguments = (tmp_path / "arguments").read_text().splitlines()
    assert Path(model_argument).is_relative_to(temporary_directory)
    assert other_arguments == ["--mode=int8x3", "$HOME *"]
    assert onnx.load(tmp_path / "received.onnx") == onnx.load(onnx_path)
    calibration = np.load(tmp_path / "calibration.npy")
    assert (calibration.shape, calibration.dtype) == ((1, 8, 8, 8), np.uint8)
    assert not (tmp_path / "injected").exists()
    assert list(temporary_directory.iterdir()) == []


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("exit 3", "exited with status 3"),
        ("kill -s KILL $$", "killed by signal 9"),
        (f"{PRINT_LATENCY}; echo done", "printed is 'done', which is not JSON"),
    ],
)
def test_failure_is_reported_with_stderr(create_client, onnx_path, script, cause):
    client = create_client(f"seq 2000 >&2; printf 'no NPU\\377\\n\\033[31mfound\\n' >&2; {script}")
    with pytest.raises(SlimError, match=f"{cause}.* Its stderr: .*2000 \\| no NPU. \\| found.$") as raised:
        client.measure_latency(onnx_path, onnx_path)
    assert len(str(raised.value)) < 1300


def test_timeout_is_reported(create_client, onnx_path):
    with pytest.raises(SlimError, match=r"killed after command_timeout=0\.1 seconds\. Its stderr"):
        create_client("sleep 600", command_timeout=0.1).measure_latency(onnx_path, onnx_path)


@pytest.mark.parametrize("last_statement", [PRINT_LATENCY, "kill -s KILL $PPID; wait"])
def test_child_processes_end_with_the_command_or_the_agent(
    create_client, onnx_path, tmp_path, last_statement
):
    # The read end reaches its end only when the child, which has the write end, has exited.
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["timeout", "60", "cat", tmp_path / "pipe"]) as reader:
        client = create_client(f"exec 3> pipe; sleep 600 & {last_statement}")
        with contextlib.suppress(SlimError):
            client.measure_latency(onnx_path, onnx_path)
        assert reader.wait() == 0


def test_missing_program_is_reported_before_any_measurement(create_client, tmp_path):
    (tmp_path / "plain").touch()
    for program, cause in {
        "./absent": f"no program at {tmp_path}/absent",
        "./plain": "chmod",
        "measure": "not on the PATH.* write ./measure",
    }.items():
        with pytest.raises(SlimError, match=cause):
            _ = create_client("", f"{program} {{onnx}}").conditions


@pytest.mark.parametrize(
    "samples", ["[]", "3", "null", '["3"]', "[true]", "[0]", "[1, -1]", "[NaN]", "[Infinity]", "[[1]]"]
)
def test_parse_latencies_rejects_invalid_samples(samples):
    with pytest.raises(ValueError, match="sample"):
        parse_latencies(f'{{"latency_ms": {samples}}}')


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "requires `command`"),
        ({"command": " "}, "must contain the placeholder {onnx}"),
        ({"command": "./measure {model}"}, "unknown placeholder {model}. Use {onnx}"),
        ({"command": "./measure '{onnx}"}, "No closing quotation"),
        ({"command": "./measure {onnx} | tail"}, "without a shell"),
        ({"command": "a {onnx}", "inference_command": "b {onnx} {inputs}"}, "placeholder {outputs}"),
        ({"command": "a {onnx}", "runtime": "ncnn"}, "requires runtime=command"),
        ({"command": "a {onnx}", "options": {"b": 1}}, "no `options`"),
        ({"command": "true {onnx}", "sustained": 10}, "cannot run a model in a loop"),
    ],
)
def test_invalid_settings_are_rejected(onnx_path, settings, cause):
    with pytest.raises(SlimError, match=cause):
        slimsweep.latency(onnx_path, **{"runtime": "command"} | settings)


def test_command_without_precision_placeholder_has_no_other_precision(create_client):
    with pytest.raises(SlimError, match="cannot measure in fp32"):
        create_client("", precision="int8").with_precision("fp32")
    client = create_client("", "./measure {onnx} {precision}", precision="int8")
    assert client.with_precision("fp32").conditions.precision == "fp32"


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (None, "wrote no output0.npy"),
        (np.array([{}]), "invalid output0.npy"),
        (np.zeros((2, 5, 3), np.float32), r"shape \(2, 5, 3\). Expected \(2, 3, 5\)"),
        (np.zeros((2, 3, 5), np.int8), "Dequantize"),
        (np.full((2, 3, 5), np.nan), "NaN"),
    ],
)
def test_invalid_inference_output_is_rejected(create_client, tmp_path, output, cause):
    if output is not None:
        np.save(tmp_path / "output0.npy", output)
    client = create_client(
        'cp output0.npy "$3"; true', inference_command="./measure {onnx} {inputs} {outputs}"
    )
    model = ConvertedModel({".onnx": b""}, [1, 3, 8, 8], [[1, 3, 5]])
    with pytest.raises(SlimError, match=cause):
        client.run_inference(model, np.zeros((2, 3, 8, 8), np.uint8))


def test_command_runs_over_ssh(create_client, onnx_path, ssh_target):
    client = create_client(f'test -n "$SSH_CONNECTION" -a -s "$1" && {PRINT_LATENCY}', **ssh_target.target)
    assert client.measure_latency(onnx_path, onnx_path).median_ms == 1


def test_latency_function_runs_the_command_in_the_current_directory(create_client, onnx_path, monkeypatch):
    monkeypatch.chdir(create_client(PRINT_LATENCY).target.working_directory)
    assert slimsweep.latency(onnx_path, runtime="command", command="./measure {onnx}").median_ms == 1


def test_request_timeout_does_not_apply_to_a_command(create_client, onnx_path, monkeypatch):
    """A request includes the wait for other targets' commands, which only `command_timeout` excludes."""
    monkeypatch.setattr("slimcore.latency.client.REQUEST_TIMEOUT_S", 0)
    assert create_client(PRINT_LATENCY).measure_latency(onnx_path, onnx_path).median_ms == 1
    with pytest.raises(SlimError, match="timed out"):
        create_target_client(Target()).measure_latency(onnx_path, onnx_path)
