import json
import os
import platform
import subprocess
import sys

import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.latency import client
from slimcore.latency.agent import host_info
from slimcore.latency.agent.samples import compute_min_window_median
from slimcore.latency.client import TargetClient, TargetUnreachableError
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.target import Target

ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="requires an x86 CPU")


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A small model, and one with 60 times its FLOPs."""
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    probe_models = (
        ProbeModel(input_size=input_size, kernel=3, widths=(32, 32), depthwise=False, silu=True)
        for input_size in (8, 64)
    )
    return [
        probe_model.write_onnx(tmp_path / f"{probe_model.input_size}.onnx") for probe_model in probe_models
    ]


def test_precision_speedup_is_unaffected_by_a_machine_that_slows_down(models, monkeypatch):
    backend_source = """
import itertools
from slimcore.latency.agent.backend import RuntimeBackend
from slimcore.latency.agent.samples import LatencySamples

call_numbers = itertools.count()

class OnnxRuntimeBackend(RuntimeBackend):
    version = "simulated"

    def __init__(self, request, model_paths):
        self.request = request
        is_quantized = b"QuantizeLinear" in model_paths[0].read_bytes()
        self.latency_ms = {("int8", True): 2, ("fp32", False): 3}[request.precision, is_quantized]

    def measure_latency(self):
        slowdown = 1 if next(call_numbers) < 3 else 4
        return [LatencySamples([self.latency_ms * slowdown] * 20)]
"""
    monkeypatch.setattr(client, "_read_module_source", lambda _: backend_source.encode())
    assert TargetClient(Target(precision="int8")).measure_precision_speedup(models[0]) == 1.5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"provider": "cpu", "precision": "fp16"},
        {"runtime": "openvino", "threads": 2},
        {"runtime": "openvino", "precision": "int8"},
        {"runtime": "ncnn"},
    ],
    ids=str,
)
def test_each_runtime_measures_model_and_baseline_and_reports_its_environment(models, settings):
    target = Target(**settings)
    measurement = TargetClient(target).measure_latency(*models)
    assert 0 < measurement.median_ms <= measurement.p95_ms
    assert measurement.median_ms < measurement.base_median_ms
    assert measurement.runtime.startswith(f"{target.runtime} ")
    is_converted = target.precision == "int8" or (target.runtime, target.precision) == ("onnxruntime", "fp16")
    assert ("graph=2" in measurement.runtime) == is_converted
    expected_precisions = {target.precision}
    if target.precision == "fp16":  # tests/slimcore/latency/agent checks which of them applies.
        expected_precisions.add("fp32 with fp16 weights")
    assert measurement.precision in expected_precisions
    assert measurement.threads == target.threads
    assert TargetClient(target).conditions == measurement.conditions


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"provider": "cuda"}, "no provider cuda. Available: .*CPUExecutionProvider"),
        ({"runtime": "openvino", "provider": "npu"}, "no device NPU"),
        pytest.param({"runtime": "ncnn", "precision": "fp16"}, "fp16 is not supported", marks=ON_X86),
        ({"runtime": "ncnn", "precision": "int8"}, "Use fp32 or fp16"),
        ({"resource": "jetson"}, "--address"),
        ({"ssh": "-oProxyCommand=true"}, "Expected HOST"),
        ({"ssh": "pi; true"}, "Expected HOST"),
        ({"ssh": "pi:s3cret@board"}, r"^ssh: Expected HOST(?!.*s3cret)"),
    ],
)
def test_unsupported_target_settings_raise_instead_of_falling_back(models, settings, cause):
    with pytest.raises(SlimError, match=cause):
        slimsweep.latency(models[0], **settings)


def test_min_window_median_ignores_slow_periods_and_fast_outliers():
    stable_times = [1.0, 1.01, 0.99] * 10
    assert compute_min_window_median([1.3] * 200 + stable_times + [1.2] * 70) == 1
    assert compute_min_window_median([*stable_times, 0.5, *stable_times]) == 1
    assert compute_min_window_median([3, 1, 2]) == 2


def test_unnamed_arm_cpus_are_distinguished_by_part_id(monkeypatch):
    def get_name_for_cpu_parts(*parts):
        cpu_info = "".join(f"CPU implementer\t: 0x41\nCPU part\t: {part}\n\n" for part in parts)
        monkeypatch.setattr(
            host_info, "_read_system_file", lambda path: cpu_info if path == "/proc/cpuinfo" else ""
        )
        return host_info.get_processor_name()

    assert (
        get_name_for_cpu_parts("0xd0c")
        == get_name_for_cpu_parts("0xd0c", "0xd0c")
        == f"{platform.machine()} 0x41 0xd0c"
        != get_name_for_cpu_parts("0xd40")
    )


def test_openvino_is_loaded_without_its_telemetry():
    script = (
        "import sys, slimcore.latency.agent.openvino_backend; "
        "print([m for m in sys.modules if 'telemetry' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_file_in_the_working_directory_shadows_no_module(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random.py").write_text("raise SystemExit('the user has a script of this name')")
    assert TargetClient(Target()).measure_latency(*models).runs >= 20


def test_ssh_target_requires_only_python_and_the_runtime(ssh_target, models):
    ssh_target.write_script("nvpmodel", "echo 'NV Power Mode: 15W'; echo 0")
    ssh_client = TargetClient(Target(**ssh_target.target))
    measurement = ssh_client.measure_latency(*models)
    assert measurement.median_ms < measurement.base_median_ms
    assert measurement.power.startswith("15W")
    ssh_target.write_script("nvpmodel", "echo 'NV Power Mode: MAXN'")
    with pytest.raises(TargetUnreachableError, match=r"was .*15W.* now .*MAXN"):
        ssh_client.measure_latency(*models)
    with pytest.raises(SlimError, match="cannot import openvino"):
        TargetClient(Target(runtime="openvino", **ssh_target.target)).measure_latency(*models)


def test_runtime_crash_is_not_reported_as_unreachable(ssh_target, models):
    with pytest.raises(SlimError, match="onnxruntime failed") as crash:
        TargetClient(
            Target(ssh="board", python=str(ssh_target.write_script("crash", "kill -SEGV $$")))
        ).measure_latency(*models)
    assert not isinstance(crash.value, TargetUnreachableError)


def test_unknown_host_key_is_rejected(ssh_target, models):
    (ssh_target.directory / "known_hosts").write_text("")
    with pytest.raises(TargetUnreachableError, match="Host key verification failed"):
        TargetClient(Target(**ssh_target.target)).measure_latency(*models)
    assert (ssh_target.directory / "known_hosts").read_text() == ""


TRTEXEC = """
import json, os, pathlib, sys
flags = dict(argument[2:].partition("=")[::2] for argument in sys.argv[1:])
with open(os.environ["HOME"] + "/calls", "a") as calls:
    print(json.dumps(flags), file=calls)
print("&&&& RUNNING TensorRT.trtexec [TensorRT v%s] [b10] # trtexec" % os.environ["RELEASE"])
if "unknown" in flags:
    sys.exit("[01/01/2027-10:00:00] [E] Unknown option: --unknown")
print("[01/01/2027-10:00:00] [I] Selected Device: Orin")
if "saveEngine" in flags:
    pathlib.Path(flags["saveEngine"]).write_text("4" if flags["onnx"].endswith("0.onnx") else "1")
if "exportTimes" in flags:
    ms = float(pathlib.Path(flags["loadEngine"]).read_text())
    pathlib.Path(flags["exportTimes"]).write_text(json.dumps([{"computeMs": ms / 2, "latencyMs": ms}] * 20))
"""


@pytest.mark.parametrize(
    ("release", "has_precision_flag", "timing_flags"),
    [("8502", True, ""), ("101602", True, ""), ("110300", False, " includeDataTransfers noCudaGraph")],
)
def test_trtexec_receives_version_specific_flags_and_its_output_is_parsed(
    models, tmp_path, monkeypatch, release, has_precision_flag, timing_flags
):
    """Uses a fake trtexec, as the real program needs an NVIDIA GPU."""
    (tmp_path / "trtexec").write_text(f"#!{sys.executable}{TRTEXEC}")
    (tmp_path / "trtexec").chmod(0o755)
    for name, value in {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": tmp_path,
        "RELEASE": release,
    }.items():
        monkeypatch.setenv(name, str(value))
    tensorrt_client = TargetClient(
        Target(runtime="tensorrt", precision="fp16", options={"useDLACore": 0, "unknown": False})
    )
    first, second = tensorrt_client.measure_latency(*models), tensorrt_client.measure_latency(*models)
    assert first == second
    assert (first.median_ms, first.base_median_ms, first.runtime) == (
        1,
        4,
        f"tensorrt v{release}{timing_flags} graph=2 useDLACore=0 unknown=False",
    )
    assert first.device.endswith(" with Orin")
    builds = [
        call for call in map(json.loads, (tmp_path / "calls").read_text().splitlines()) if "onnx" in call
    ]
    assert [("fp16" in build, build["useDLACore"]) for build in builds] == [(has_precision_flag, "0")] * 3
    for precision, expected in (("fp32", False), ("int8", True)):
        conditions = TargetClient(Target(runtime="tensorrt", precision=precision)).conditions
        assert ("graph=2" in conditions.runtime) == expected
    with pytest.raises(SlimError, match="tensorrt failed: Unknown option: --unknown"):
        TargetClient(Target(runtime="tensorrt", options={"unknown": True})).measure_latency(*models)
