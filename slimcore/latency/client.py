"""Runs models on a target. Each request carries the models and the source of the agent that runs them."""

import functools
import importlib.util
import io
import itertools
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel, convert_model
from slimcore.export.precision import CalibrationImages
from slimcore.latency import exclusive_lock
from slimcore.latency.agent.backend import AgentRequest
from slimcore.latency.agent.frames import FrameSample, FrameSettings
from slimcore.latency.agent.main import BACKEND_MODULE, RESPONSE_MARKER
from slimcore.latency.agent.samples import LatencySamples
from slimcore.latency.disturbance import MAX_ATTEMPTS, get_slowdown, retry_until_undisturbed
from slimcore.latency.frame_time import FrameStages, FrameTime, compute_frame_speedup
from slimcore.latency.probe_models import ProbeModel
from slimcore.latency.sustained import SustainedMeasurement, summarize_sustained_runs
from slimcore.latency.target import Target
from slimcore.plugins import RUNTIMES
from slimcore.results import BenchmarkEnvironment, LatencyMeasurement

BENCHMARK_DURATION_S = 1.5
MAX_BENCHMARK_ROUNDS = 3
REQUEST_TIMEOUT_S = 3600
"""TensorRT on a small device can take half of this to build an engine."""
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_AGENT_SOURCE_PATTERNS = ("locks.py", "latency/exclusive_lock.py", "latency/agent/*.py")
# The working directory is removed from sys.path, where a user's file could shadow a module.
_BOOTSTRAP_SCRIPT = (
    "import sys; sys.path[:] = filter(None, sys.path); import io, tempfile, zipfile; "
    "directory = tempfile.TemporaryDirectory(); "
    "zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read())).extractall(directory.name); "
    "sys.path.insert(0, directory.name); from slimcore.latency.agent.main import main; main(directory.name)"
)
_SSH_OPTIONS = (
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=10",
    "-oServerAliveInterval=10",
    "-oRemoteCommand=none",
)
_SSH_FAILURE_STATUS = 255

ProcessResult = subprocess.CompletedProcess[bytes]
PythonLauncher = Callable[[str | None, str, bytes], ProcessResult]
"""Runs a script on the target. Takes the interpreter or None for the default, the script, and its stdin."""


class TargetUnreachableError(SlimError):
    """The target cannot be reached, or its benchmark environment changed. The model is not the cause."""


class _AgentResponse(NamedTuple):
    conditions: BenchmarkEnvironment
    runs: list[LatencySamples]
    files: dict[str, bytes]


class TargetClient:
    """Converts models for one target, and measures, builds and runs them there.

    A request raises `TargetUnreachableError` if the connection fails, and `SlimError` if the runtime does.
    """

    def __init__(self, target: Target, launcher: PythonLauncher | None = None) -> None:
        """Create a client without connecting.

        Args:
            target: The runtime and its machine.
            launcher: Starts the agent. By default SSH if `target.ssh` is set, and otherwise a subprocess.

        Raises:
            SlimError: `target.resource` is set, but there is no `launcher`.
        """
        if target.resource and not launcher:
            raise SlimError(
                f"resource='{target.resource}' requires a Ray cluster. Pass a sweep directory and --address."
            )
        if launcher is None:
            run_locally = functools.partial(run_python, timeout_s=get_request_timeout(target))
            launcher = self._run_over_ssh if target.ssh else run_locally
        self.target, self._launch = target, launcher
        self._conditions: BenchmarkEnvironment | None = None
        self.stock_precision: str | None = None
        """`RuntimeBackend.stock_precision`, from the latest response."""

    @property
    def conditions(self) -> BenchmarkEnvironment:
        """The target's benchmark environment. The first access loads a probe model on the target."""
        if self._conditions is None:
            with tempfile.TemporaryDirectory() as directory:
                probe_model = ProbeModel(input_size=8, kernel=3, widths=(8, 8), depthwise=False, silu=True)
                model = self.convert_model(probe_model.write_onnx(Path(directory, "probe.onnx")))
            self._conditions = self._send_request("load", [model]).conditions
        return self._conditions

    def find_other_stock_precision(self, precision: str) -> str | None:
        """Return the precision in which stock Ultralytics runs a model, unless that is `precision`."""
        if precision in ("int8", self.stock_precision):
            return None
        return self.stock_precision

    def with_precision(self, precision: str) -> "TargetClient":
        """Return a client for the same target with another precision."""
        return TargetClient(Target.parse(self.target.model_dump() | {"precision": precision}), self._launch)

    def convert_model(self, path: Path, images: CalibrationImages = ()) -> ConvertedModel:
        """Convert an ONNX file. Without calibration `images`, INT8 has a valid latency but wrong outputs."""
        return convert_model(path, self.target.runtime, self.target.precision, images)

    def measure_latency(
        self,
        model_path: Path,
        baseline_path: Path,
        *,
        baseline_ms: float | None = None,
        max_attempts: int = MAX_ATTEMPTS,
    ) -> LatencyMeasurement:
        """Convert two ONNX files and measure them with `measure_converted_models`."""
        models = [
            self.convert_model(path)
            for path in dict.fromkeys((baseline_path.absolute(), model_path.absolute()))
        ]
        return self.measure_converted_models(models, baseline_ms=baseline_ms, max_attempts=max_attempts)

    def measure_converted_models(
        self,
        models: list[ConvertedModel],
        *,
        baseline_ms: float | None = None,
        max_attempts: int = MAX_ATTEMPTS,
    ) -> LatencyMeasurement:
        """Measure the last model interleaved with the first, and repeat a disturbed measurement.

        Args:
            models: The baseline, then the model unless that is the baseline itself.
            baseline_ms: The baseline's undisturbed latency on this device, if it is known.
            max_attempts: The maximum number of measurements.

        Returns:
            The first undisturbed measurement, or else the least disturbed. Check with `is_disturbed`.
        """
        return retry_until_undisturbed(
            lambda: self._measure_once(models),
            lambda measurement: get_slowdown(measurement, baseline_ms),
            max_attempts,
        )

    def _measure_once(self, models: list[ConvertedModel]) -> LatencyMeasurement:
        model_samples = self.collect_samples(models)
        return LatencyMeasurement(
            median_ms=model_samples[-1].compute_median(),
            p95_ms=model_samples[-1].compute_p95(),
            base_median_ms=model_samples[0].compute_median(),
            runs=len(model_samples[-1].wall_ms),
            slowdown=max(samples.compute_slowdown() for samples in model_samples),
            **self.conditions.model_dump(),
        )

    def collect_samples(self, models: list[ConvertedModel]) -> list[LatencySamples]:
        """Return the run times of each model in one interleaved measurement.

        Raises:
            TargetUnreachableError: The benchmark environment differs from that of the first request.
        """
        current_conditions, model_samples, _ = self._send_request("time", models)
        self._conditions = self._conditions or current_conditions
        if current_conditions != self._conditions:
            raise TargetUnreachableError(
                f"The benchmark environment was {self.conditions}, but is now {current_conditions}. "
                "Measurements from the two are not comparable."
            )
        return model_samples

    def measure_precision_speedup(self, path: Path) -> float:
        """Return the speedup of an ONNX file in the target's precision over the same file in fp32.

        The two alternate in short rounds, so that a change in the machine's speed affects both.
        """
        models = [self.convert_model(path), self.with_precision("fp32").convert_model(path)]
        medians_ms = [samples.compute_median() for samples in self._send_request("compare", models).runs]
        rounds = itertools.batched(medians_ms, 2)
        return statistics.median(float32_ms / median_ms for median_ms, float32_ms in rounds)

    def require_continuous_runs(self) -> None:
        """Raise a `SlimError` unless the runtime supports frame time and sustained latency."""
        if not self.target.runtime_spec.supports_continuous_runs:
            raise SlimError(
                f"runtime={self.target.runtime} cannot run a model in a loop on the device, which frame "
                "time and --sustained require."
            )

    def measure_sustained_latency(
        self, model: ConvertedModel, initial: LatencyMeasurement, duration_s: float
    ) -> SustainedMeasurement:
        """Run `model` without a pause for `duration_s`, and compare it with its `initial` measurement."""
        [samples] = self._send_request("sustain", [model], sustained_s=duration_s).runs
        sustained = summarize_sustained_runs(samples.wall_ms, initial.median_ms)
        return SustainedMeasurement(**dict(initial), sustained=sustained)

    def measure_frame_time(
        self,
        model: ConvertedModel,
        baseline: ConvertedModel,
        frames: Sequence[NDArray[np.uint8]],
        settings: FrameSettings,
    ) -> FrameTime:
        """Time preprocessing, inference and NMS of both models on the target.

        Args:
            model: The model.
            baseline: The baseline. The time of NMS depends on its outputs, so INT8 must be calibrated.
            frames: Decoded BGR images, each of shape (height, width, channels).
            settings: The task, and the thresholds of NMS.
        """
        response = self._send_request("frames", [baseline, model], frames=frames, frame_settings=settings)
        result = json.loads(response.files[".json"])
        base_samples, samples = ([FrameSample(*row) for row in rows] for rows in result["samples"])
        height, width, _ = max(frames, key=np.size).shape
        return FrameTime(
            model=FrameStages.from_samples(samples),
            base=FrameStages.from_samples(base_samples),
            speedup=compute_frame_speedup(samples, base_samples),
            frame_count=len(frames),
            frame_shape=(height, width),
            conf=settings.conf,
            resize_method=result["resize_method"],
        )

    def build_model(self, model: ConvertedModel, *, half_weights: bool) -> ConvertedModel:
        """Build the runtime's native files, such as a TensorRT engine, with the version on the target."""
        output_files = self._send_request("build", [model], half_weights=half_weights).files
        return replace(model, files=dict(sorted(output_files.items(), reverse=True)))

    def run_inference(self, model: ConvertedModel, images: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        """Return each output of `model`, stacked over the batch `images`."""
        stacks = self._send_request("infer", [model], images=images).files.values()
        return [
            np.load(io.BytesIO(stack)).reshape(-1, *shape[1:])
            for stack, shape in zip(stacks, model.output_shapes, strict=True)
        ]

    def _send_request(
        self, action: str, models: list[ConvertedModel], **request_options: Any
    ) -> _AgentResponse:
        archive = self._build_request_archive(action, models, **request_options)
        try:
            with exclusive_lock.suspend_training_lock():
                process = self._launch(self.target.python, _BOOTSTRAP_SCRIPT, archive)
        except subprocess.TimeoutExpired:
            raise SlimError(
                f"{self.target.runtime} timed out after {REQUEST_TIMEOUT_S // 60} minutes."
            ) from None
        response_stream = io.BytesIO(process.stdout.partition(RESPONSE_MARKER.encode())[2])
        if not (line := response_stream.readline()):
            raise SlimError(f"{self.target.runtime} failed: {_get_last_stderr_line(process)}")
        header = json.loads(line)
        self.stock_precision = header["stock_precision"]
        options = "".join(f" {key}={value}" for key, value in self.target.options.items())
        header["conditions"]["runtime"] += options
        # Measurements by different versions of a plugin's backend are not comparable.
        if distribution := RUNTIMES.get_distribution(self.target.runtime):
            header["conditions"]["runtime"] += f" ({distribution})"
        files = {suffix: response_stream.read(size) for suffix, size in header["sizes"].items()}
        if sum(map(len, files.values())) < sum(header["sizes"].values()):
            raise SlimError(
                f"{self.target.runtime} sent a truncated response: {_get_last_stderr_line(process)}"
            )
        runs = [LatencySamples(**samples) for samples in header["runs"]]
        return _AgentResponse(BenchmarkEnvironment(**header["conditions"]), runs, files)

    def _build_request_archive(
        self,
        action: str,
        models: list[ConvertedModel],
        *,
        half_weights: bool = False,
        images: NDArray[np.uint8] | None = None,
        sustained_s: float = 0,
        frames: Sequence[NDArray[np.uint8]] = (),
        frame_settings: FrameSettings | None = None,
    ) -> bytes:
        """Return a zip archive of the agent's source, the models, the images and the request."""
        target = self.target
        backend_module, _, backend_class = target.runtime_spec.backend.partition(":")
        request = AgentRequest(
            action=action,
            backend_class=backend_class,
            models=[f"{index}{next(iter(model.files))}" for index, model in enumerate(models)],
            shapes=[model.input_shape for model in models],
            first_output_shapes=[model.output_shapes[0] for model in models],
            provider=target.provider,
            options=target.options,
            precision=target.precision,
            threads=target.threads,
            device=target.device,
            is_single_threaded=target.has_additive_latency and target.threads == 1,
            round_duration_s=BENCHMARK_DURATION_S,
            # Among many probe models some are always unstable, and the latency model's fit tolerates that.
            max_rounds=MAX_BENCHMARK_ROUNDS if len(models) <= 2 else 1,
            half_weights=half_weights,
            sustained_s=sustained_s,
            frame_settings=asdict(frame_settings) if frame_settings else {},
        )
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for package in ("slimcore", "slimcore/latency"):
                archive.writestr(f"{package}/__init__.py", "")
            for pattern in _AGENT_SOURCE_PATTERNS:
                for source in _PACKAGE_DIRECTORY.glob(pattern):
                    archive.writestr(str(source.relative_to(_PACKAGE_DIRECTORY.parent)), source.read_bytes())
            archive.writestr(f"{BACKEND_MODULE}.py", _read_module_source(backend_module))
            for index, model in enumerate(models):
                for suffix, content in model.files.items():
                    archive.writestr(f"{index}{suffix}", content)
            if images is not None:
                with archive.open("images.npy", "w") as file:
                    np.save(file, images)
            if frames:
                with archive.open("frames.npz", "w") as file:
                    np.savez(file, *frames)
            archive.writestr("request.json", json.dumps(asdict(request)))
        return buffer.getvalue()

    def _run_over_ssh(self, python: str | None, script: str, stdin: bytes) -> ProcessResult:
        """Run `script` in the remote home directory, with the user's SSH configuration and keys."""
        remote_command = shlex.join([(python or "python3").replace("~/", "./", 1), "-c", script])
        # If the shell's last command dies of a signal, ssh exits with 255, as for a lost connection.
        remote_command += "; exit $?"
        process = subprocess.run(
            ["ssh", *_SSH_OPTIONS, "--", self.target.ssh or "", remote_command],
            input=stdin,
            capture_output=True,
            timeout=get_request_timeout(self.target),
        )
        if process.returncode == _SSH_FAILURE_STATUS:
            raise TargetUnreachableError(
                f"{_get_last_stderr_line(process)} Check that `ssh {self.target.ssh}` logs in with no prompt."
            )
        return process


def get_request_timeout(target: Target) -> float | None:
    """Return the timeout of one request in seconds, or None for a `command` target.

    Its agent may wait for several other commands, and enforces `command_timeout` once it holds the lock.
    """
    return None if target.command else REQUEST_TIMEOUT_S


def run_python(
    python: str | None, script: str, stdin: bytes, timeout_s: float | None = REQUEST_TIMEOUT_S
) -> ProcessResult:
    """Run `script` in a local subprocess. `python` defaults to the current interpreter."""
    program = Path(python).expanduser() if python else sys.executable
    return subprocess.run([program, "-c", script], input=stdin, capture_output=True, timeout=timeout_s)


def _read_module_source(name: str) -> bytes:
    """Read a backend's module without importing it, as its runtime may be installed only on the target."""
    spec = importlib.util.find_spec(name)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise SlimError(f"The runtime's `backend` names the module '{name}', which has no .py file.")
    return Path(str(spec.origin)).read_bytes()


def _get_last_stderr_line(process: ProcessResult) -> str:
    line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    message = line.rstrip(".") or f"exit status {process.returncode}"
    return f"{message}."
