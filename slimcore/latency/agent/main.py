"""The agent's entry point. It writes a JSON header line to stdout, followed by any output files' content."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

from slimcore.latency import exclusive_lock
from slimcore.latency.agent import host_info
from slimcore.latency.agent.backend import (
    LONG_BENCHMARK_DURATION_S,
    TIMED_ACTIONS,
    AgentRequest,
    RuntimeBackend,
)
from slimcore.latency.agent.samples import LatencySamples

BACKEND_MODULE = "slimsweep_backend"
"""The name under which the requested runtime's module is sent, whichever package it is from."""
RESPONSE_MARKER = "slimsweep response: "
"""Precedes the response, since a login script or a runtime may also write to stdout."""
COMPARISON_ROUND_COUNT = 5


def main(directory: str) -> None:
    """Execute the request that was extracted into `directory`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    request = AgentRequest(**json.loads(Path(directory, "request.json").read_text()))
    # A GPU runtime selects its kernels by benchmarking them while it loads a model.
    with _acquire_device_lock(request.device, is_exclusive=request.device == "gpu"):
        try:
            module = importlib.import_module(BACKEND_MODULE)
        except ImportError as error:
            sys.exit(
                f"{sys.executable} cannot import {error.name}. Install it, or set the target's `python`."
            )
        backend_class = getattr(module, request.backend_class)
        backends: list[RuntimeBackend] = [
            backend_class(part, [Path(directory, name) for name in part.models])
            for part in (_split_by_precision(request) if request.action == "compare" else [request])
        ]
    backend = backends[0]
    runs, output_stem = [], Path(directory, "output")
    with _acquire_device_lock(request.device, is_exclusive=request.action in TIMED_ACTIONS):
        if request.action == "time":
            runs = [asdict(samples) for samples in backend.measure_latency()]
        elif request.action == "compare":
            runs = [asdict(samples) for samples in _measure_alternately(backends)]
        elif request.action == "sustain":
            runs = [asdict(backend.measure_sustained_latency())]
        elif request.action == "frames":
            _write_frame_times(backend, Path(directory, "frames.npz"), output_stem.with_suffix(".json"))
        elif request.action == "build":
            backend.build_model(output_stem)
        elif request.action == "infer":
            backend.run_inference(Path(directory, "images.npy"), output_stem)
    output_files = {
        path.name[len(output_stem.name) :]: path.read_bytes()
        for path in sorted(output_stem.parent.glob("output.*"))
    }
    conditions = {
        "device": " with ".join(filter(None, (host_info.get_processor_name(), backend.accelerator))),
        "runtime": backend.version,
        "precision": backend.compute_precision or request.precision,
        "threads": request.threads,
        "power": host_info.get_power_mode(),
    }
    header = {
        "conditions": conditions,
        "stock_precision": backend.stock_precision,
        "runs": runs,
        "sizes": {name: len(output_files[name]) for name in output_files},
    }
    sys.stdout.buffer.writelines(
        [f"\n{RESPONSE_MARKER}{json.dumps(header)}\n".encode(), *output_files.values()]
    )
    sys.stdout.buffer.flush()


def _split_by_precision(request: AgentRequest) -> list[AgentRequest]:
    """Return a short `time` request for each model of `compare`, since a backend has one precision."""
    return [
        replace(
            request,
            action="time",
            precision=precision,
            models=[model],
            shapes=request.shapes[:1],
            first_output_shapes=request.first_output_shapes[:1],
            round_duration_s=request.round_duration_s / (2 * COMPARISON_ROUND_COUNT),
            max_rounds=1,
        )
        for model, precision in zip(request.models, (request.precision, "fp32"))
    ]


def _measure_alternately(backends: list[RuntimeBackend]) -> list[LatencySamples]:
    """Measure each backend once per round. A slow model gets fewer rounds, as a benchmark blocks training."""
    end_time, runs = time.monotonic() + LONG_BENCHMARK_DURATION_S, []
    for _ in range(COMPARISON_ROUND_COUNT):
        runs += [backend.measure_latency()[0] for backend in backends]
        if time.monotonic() > end_time:
            break
    return runs


def _write_frame_times(backend: RuntimeBackend, frames_path: Path, output_path: Path) -> None:
    # It imports NumPy, which a backend that only starts a program does not otherwise require.
    from slimcore.latency.agent.frames import FrameBenchmark, FrameSettings

    request = backend.request
    benchmark = FrameBenchmark(frames_path, FrameSettings(**request.frame_settings), request.threads)
    samples = backend.measure_frame_times(benchmark)
    result = {"samples": samples, "resize_method": benchmark.preprocessor.resize_method}
    output_path.write_text(json.dumps(result))


def _acquire_device_lock(device: str, *, is_exclusive: bool) -> AbstractContextManager[None]:
    if is_exclusive:
        return exclusive_lock.acquire_benchmark_lock(device)
    return exclusive_lock.acquire_training_lock(device)
