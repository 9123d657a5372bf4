"""TensorRT, through `trtexec`. Written against that program's output, and not yet run on a GPU."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slimcore.latency.agent import host_info
from slimcore.latency.agent.backend import (
    GRAPH_REVISION,
    MIN_RUN_COUNT,
    TIMED_ACTIONS,
    AgentRequest,
    RuntimeBackend,
)
from slimcore.latency.agent.samples import LatencySamples

if TYPE_CHECKING:
    from slimcore.latency.agent.frames import FrameBenchmark, FrameSample

_JETPACK_BIN_DIRECTORY = "/usr/src/tensorrt/bin"
_ROUND_COUNT = 2
_FIRST_RELEASE_10 = 100000
_FIRST_RELEASE_11 = 110000
_PRECISION_FLAGS: dict[str, tuple[str, ...]] = {"fp32": (), "fp16": ("fp16",), "int8": ("fp16", "int8")}


class TensorRtBackend(RuntimeBackend):
    def __init__(self, request: AgentRequest, model_paths: list[Path]) -> None:
        self.request = request
        self._program = shutil.which("trtexec") or shutil.which("trtexec", path=_JETPACK_BIN_DIRECTORY) or ""
        if not self._program:
            sys.exit(f"trtexec is neither on the PATH nor in {_JETPACK_BIN_DIRECTORY}. Install TensorRT.")
        help_text = self._run_trtexec({"help": True}, check=False)
        release = int(_extract_from_log(r"\[TensorRT v(\d+)\]", help_text))
        self._is_release_11 = release >= _FIRST_RELEASE_11
        self._flags: dict[str, object] = {}
        # From version 11 on, the precision is that of the ONNX file, and there are no such flags.
        if not self._is_release_11:
            self._flags.update(dict.fromkeys(_PRECISION_FLAGS[request.precision], True))
        if _uses_dla(request):
            _check_dla_precision(request.precision)
            # A DLA cannot run the decoder.
            self._flags["allowGPUFallback"] = True
        timing_flags = _select_timing_flags(release, request)
        self._flags.update({**dict.fromkeys(timing_flags, True), **request.options})
        self.version = " ".join([f"tensorrt v{release}", *timing_flags])
        if request.precision != "fp32":
            self.version += f" {GRAPH_REVISION}"
        self._engines = [model_path.with_suffix(".engine") for model_path in model_paths]
        self.networks = [functools.partial(self._infer_image, engine) for engine in self._engines]
        for model_path in model_paths:
            if model_path.suffix != ".onnx":
                continue
            if model_path is model_paths[0] and request.action in TIMED_ACTIONS:
                self._build_cached_engine(model_path)
            else:
                self._build_engine(model_path)

    def measure_latency(self) -> list[LatencySamples]:
        """Each run includes the copying of its input to the GPU and of its outputs back."""
        runs = [LatencySamples() for _ in self._engines]
        for _ in range(_ROUND_COUNT):
            for engine, samples in zip(self._engines, runs):
                samples.wall_ms += self._measure_engine(engine, duration_s=1)
        return runs

    def measure_sustained_latency(self) -> LatencySamples:
        return LatencySamples(self._measure_engine(self._engines[0], math.ceil(self.request.sustained_s)))

    def measure_frame_times(self, benchmark: FrameBenchmark) -> list[list[FrameSample]]:
        """Add each engine's latency to the times of the other stages, since trtexec is another process."""
        request = self.request
        frame_samples = benchmark.measure_networks(
            [_cache_first_output(network) for network in self.networks],
            request.shapes,
            request.first_output_shapes,
            request.round_duration_s / 2,
        )
        return [
            [sample._replace(inference_ms=latency.compute_median()) for sample in samples]
            for samples, latency in zip(frame_samples, self.measure_latency())
        ]

    def build_model(self, output_stem: Path) -> None:
        shutil.copyfile(self._engines[0], f"{output_stem}.engine")

    def _measure_engine(self, engine: Path, duration_s: int) -> list[float]:
        """Return the time of each run in milliseconds."""
        trace_path = engine.with_suffix(".json")
        flags = {"loadEngine": engine, "exportTimes": trace_path, "duration": duration_s}
        self._run_trtexec({"iterations": MIN_RUN_COUNT, **self._flags, **flags})
        wall_ms = [run["latencyMs"] for run in _read_json(trace_path) if math.isfinite(run["latencyMs"])]
        if len(wall_ms) < 2:
            sys.exit(f"trtexec reported {len(wall_ms)} finite values of latencyMs. Expected at least 2.")
        return wall_ms

    def _infer_image(self, engine: Path, image: Any) -> list[Any]:
        input_path, output_path = (engine.with_name(name) for name in ("image.raw", "outputs.json"))
        input_path.write_bytes(image.tobytes())
        flags = {"loadEngine": engine, "loadInputs": f"images:{input_path}", "exportOutput": output_path}
        # Without transfers, the engine would not receive the image.
        transfer_flags = {"noDataTransfers": False, "includeDataTransfers": self._is_release_11}
        self._run_trtexec(
            {**self._flags, **flags, **transfer_flags, "warmUp": 0, "duration": 0, "iterations": 1}
        )
        outputs = sorted(_read_json(output_path), key=lambda output: output["name"])
        return [output["values"] for output in outputs]

    def _build_engine(self, model_path: Path) -> None:
        engine = model_path.with_suffix(".engine")
        self._run_trtexec({**self._flags, "onnx": model_path, "saveEngine": engine, "duration": 0})

    def _build_cached_engine(self, model_path: Path) -> None:
        """Build the engine once per target. Each request has the baseline, and a build takes minutes."""
        # A build selects kernels by timing them, so it depends on the GPU and on its clocks.
        gpu_name = host_info.get_nvidia_gpu_name(int(str(self._flags.get("device", 0))))
        build_config = (self.version, platform.node(), gpu_name, host_info.get_power_mode(), self._flags)
        digest = hashlib.sha256(model_path.read_bytes() + repr(build_config).encode()).hexdigest()
        cached_path = Path.home() / ".cache/slimsweep" / f"{digest}.engine"
        engine = model_path.with_suffix(".engine")
        if cached_path.exists():
            shutil.copyfile(cached_path, engine)
            return
        self._build_engine(model_path)
        cached_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(engine, cached_path.with_suffix(f".{os.getpid()}")).replace(cached_path)

    def _run_trtexec(self, flags: Mapping[str, object], *, check: bool = True) -> str:
        """Return the log. `flags` is a mapping, since trtexec rejects a repeated flag. False omits one."""
        arguments = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in flags.items()
            if value is not False
        ]
        process = subprocess.run(
            [self._program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        log = process.stdout.decode(errors="replace")
        if check and process.returncode:
            errors = re.findall(r"\[E\] (.+)", log)
            sys.exit(errors[0] if errors else f"trtexec exited with status {process.returncode}")
        if check:
            self.accelerator = _extract_from_log(r"Selected Device: (.+)", log).strip()
        return log


def _uses_dla(request: AgentRequest) -> bool:
    return request.options.get("useDLACore", False) is not False


def _check_dla_precision(precision: str) -> None:
    if precision == "fp32":
        sys.exit("A DLA does not support precision=fp32, and would compute in fp16. Use fp16.")
    if precision == "int8":
        sys.exit(
            "A DLA does not support precision=int8, as it cannot run Q/DQ nodes. "
            "Use fp16, or remove useDLACore from `options`."
        )


def _select_timing_flags(release: int, request: AgentRequest) -> list[str]:
    """Return the flags with which trtexec runs an engine as stock Ultralytics does.

    That includes the transfers, and from version 10 on replays a CUDA graph unless a DLA is used.
    A flag is omitted if the target's `options` set it or its opposite.
    """
    opposite_flags = {}
    if release >= _FIRST_RELEASE_11:
        opposite_flags["includeDataTransfers"] = "noDataTransfers"
        if _uses_dla(request):
            opposite_flags["noCudaGraph"] = "useCudaGraph"
    elif release >= _FIRST_RELEASE_10 and not _uses_dla(request):
        opposite_flags["useCudaGraph"] = "noCudaGraph"
    return [
        flag
        for flag, opposite_flag in opposite_flags.items()
        if flag not in request.options and not request.options.get(opposite_flag)
    ]


def _cache_first_output(network: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    """Return a callable that runs `network` once for each distinct image, and returns its first output."""
    import numpy as np

    outputs: dict[bytes, Any] = {}

    def get_output(image: Any) -> list[Any]:
        key = hashlib.sha256(image).digest()
        if key not in outputs:
            outputs[key] = np.array(network(image)[0], np.float32)
        return [outputs[key]]

    return get_output


def _read_json(path: Path) -> Any:
    """Parse a file from trtexec, which writes non-finite numbers as C++ does: `nan`, `-nan` and `inf`."""
    text = re.sub(r"-?\bnan\b", "NaN", path.read_text())
    return json.loads(re.sub(r"\binf\b", "Infinity", text))


def _extract_from_log(pattern: str, log: str) -> str:
    match = re.search(pattern, log)
    if match is None:
        sys.exit("Cannot parse the output of trtexec. Use TensorRT 8 or newer.")
    return match[1]
