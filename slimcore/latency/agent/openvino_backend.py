"""OpenVINO, on any of its devices."""

from __future__ import annotations

import functools
import platform
import sys
from pathlib import Path
from typing import Any

from slimcore.latency.agent.backend import GRAPH_REVISION, AgentRequest, RuntimeBackend

# Importing OpenVINO's converter sends telemetry, and the runtime does not require it.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

_PRECISION_HINT = "INFERENCE_PRECISION_HINT"


class OpenVinoBackend(RuntimeBackend):
    def __init__(self, request: AgentRequest, model_paths: list[Path]) -> None:
        core, device = openvino.Core(), (request.provider or "CPU").upper()
        if not any(name.startswith(device) for name in core.available_devices):
            sys.exit(f"This target has no device {device}. Available: {', '.join(core.available_devices)}.")
        self.request, self.networks, self._model_paths = request, [], model_paths
        self.version = f"openvino {openvino.__version__.partition('-')[0]}"
        # OpenVINO converts to float16 itself.
        if request.precision == "int8":
            self.version += f" {GRAPH_REVISION}"
        self.accelerator = "" if device == "CPU" else core.get_property(device, "FULL_DEVICE_NAME")
        if device == "CPU" and platform.machine() == "aarch64":
            self.stock_precision = "fp32"
        # By default, OpenVINO computes in bfloat16 on a CPU that supports it.
        use_fp16 = request.precision == "fp16" or (request.precision == "int8" and device != "CPU")
        precision = openvino.Type.f16 if use_fp16 else openvino.Type.f32
        thread_config = {"INFERENCE_NUM_THREADS": request.threads} if device == "CPU" else {}
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            _PRECISION_HINT: precision,
            **thread_config,
            **request.options,
        }
        for model_path in model_paths:
            compiled = core.compile_model(str(model_path), device, config)
            if compiled.get_property(_PRECISION_HINT) != precision:
                sys.exit(f"precision={request.precision} is not supported on the device {device}.")
            self.networks.append(functools.partial(_run_inference, compiled.create_infer_request()))

    def build_model(self, output_stem: Path) -> None:
        model = openvino.Core().read_model(str(self._model_paths[0]))
        openvino.save_model(model, f"{output_stem}.xml", compress_to_fp16=self.request.half_weights)


def _run_inference(infer_request: Any, image: Any) -> tuple[Any, ...]:
    return infer_request.infer([image], share_inputs=True, share_outputs=True).to_tuple()
