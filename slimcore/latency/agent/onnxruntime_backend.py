"""ONNX Runtime, with any execution provider."""

from __future__ import annotations

import functools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from slimcore.latency.agent import host_info
from slimcore.latency.agent.backend import GRAPH_REVISION, AgentRequest, RuntimeBackend

CPU_PROVIDER = "CPUExecutionProvider"
CPU_PROVIDERS = (CPU_PROVIDER, "XnnpackExecutionProvider")
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
NVIDIA_PROVIDERS = ("CUDAExecutionProvider", TENSORRT_PROVIDER)


class OnnxRuntimeBackend(RuntimeBackend):
    def __init__(self, request: AgentRequest, model_paths: list[Path]) -> None:
        self.request, self.networks = request, []
        provider = _resolve_provider(request.provider or CPU_PROVIDER)
        self.version = f"onnxruntime {onnxruntime.__version__}"
        if provider != CPU_PROVIDER:
            self.version += f" {provider}"
        if request.precision != "fp32":
            self.version += f" {GRAPH_REVISION}"
        if provider in NVIDIA_PROVIDERS:
            _prepare_nvidia_provider(provider, request.precision)
            self.accelerator = host_info.get_nvidia_gpu_name(int(str(request.options.get("device_id", 0))))
        if request.precision == "fp16" and provider in CPU_PROVIDERS:
            profile_prefix = str(model_paths[0].with_name("profile"))
            session = _create_session(request, provider, model_paths[0], profile_prefix)
            if not _has_fp16_convolutions(session, request.shapes[0]):
                self.compute_precision = "fp32 with fp16 weights"
        for model_path in model_paths:
            session = _create_session(request, provider, model_path)
            self.networks.append(functools.partial(_run_inference, session, session.get_inputs()[0].name))


def _prepare_nvidia_provider(provider: str, precision: str) -> None:
    # TensorRT rejects the uint8 Q/DQ nodes of this runtime's files, and CUDA simulates them in float32.
    if precision == "int8":
        sys.exit(f"precision=int8 is not supported by {provider}. Use fp16, or `runtime: tensorrt`.")
    # It loads the CUDA and cuDNN libraries that pip installed. Releases before 1.21 lack it.
    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


def _create_session(
    request: AgentRequest, provider: str, model_path: Path, profile_prefix: str | None = None
) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = request.threads
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    # A session's idle threads would otherwise spin, and take cores from the session being measured.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider_options = {}
    if provider == TENSORRT_PROVIDER and request.precision == "fp16":
        provider_options["trt_fp16_enable"] = "True"
    for key, value in request.options.items():
        if key.startswith("session."):
            options.add_session_config_entry(key, str(value))
        else:
            provider_options[key] = str(value)
    session = onnxruntime.InferenceSession(str(model_path), options, [provider], [provider_options])
    # ONNX Runtime falls back to the CPU with only a warning.
    if provider not in session.get_providers():
        sys.exit(f"{provider} failed to initialize. Check its libraries and the target's `options`.")
    session.disable_fallback()
    return session


def _has_fp16_convolutions(profiled_session: Any, input_shape: list[int]) -> bool:
    """Run the session once, and return whether any convolution received float16.

    On a CPU without float16 kernels, ONNX Runtime silently casts each layer's inputs to float32.
    """
    _run_inference(profiled_session, profiled_session.get_inputs()[0].name, np.zeros(input_shape, np.float32))
    events = json.loads(Path(profiled_session.end_profiling()).read_text())
    for event in events:
        details = event.get("args", {})
        input_types = details.get("input_type_shape")
        if "Conv" in details.get("op_name", "") and input_types and "float16" in input_types[0]:
            return True
    return False


def _run_inference(session: Any, input_name: str, image: Any) -> list[Any]:
    return session.run(None, {input_name: image})


def _resolve_provider(requested: str) -> str:
    """Return the available provider that `requested` names. `cuda` matches CUDAExecutionProvider."""
    available: list[str] = onnxruntime.get_available_providers()
    for name in available:
        if name.lower() in (requested.lower(), f"{requested.lower()}executionprovider"):
            return name
    sys.exit(f"This build has no provider {requested}. Available: {', '.join(available)}.")
