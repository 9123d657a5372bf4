"""NCNN, on the CPU or through Vulkan."""

from __future__ import annotations

import functools
import platform
import sys
from pathlib import Path
from typing import Any

import ncnn

from slimcore.latency.agent.backend import AgentRequest, RuntimeBackend


class NcnnBackend(RuntimeBackend):
    def __init__(self, request: AgentRequest, model_paths: list[Path]) -> None:
        self.request, self.networks, self.version = request, [], f"ncnn {ncnn.__version__}"
        use_vulkan, use_fp16 = request.device == "gpu", request.precision == "fp16"
        # NCNN would silently fall back to the CPU or to fp32. A build without Vulkan has no `get_gpu_count`.
        if use_vulkan and not (hasattr(ncnn, "get_gpu_count") and ncnn.get_gpu_count()):
            sys.exit("No Vulkan device was found. Install the GPU's driver, or remove `provider`.")
        has_cpu_fp16 = bool(ncnn.cpu_support_arm_asimdhp())
        if use_fp16 and not use_vulkan and not has_cpu_fp16:
            sys.exit(
                f"precision=fp16 is not supported on this {platform.machine()} CPU, which lacks Arm's "
                "asimdhp instructions. Use fp32."
            )
        if has_cpu_fp16 and not use_vulkan:
            self.stock_precision = "fp16"
        self.accelerator = ncnn.get_gpu_info().device_name() if use_vulkan else ""
        for model_path in model_paths:
            net = ncnn.Net()
            net.opt.num_threads, net.opt.use_vulkan_compute = request.threads, use_vulkan
            net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = use_fp16
            if net.load_param(str(model_path)) or net.load_model(str(model_path.with_suffix(".bin"))):
                sys.exit(
                    "Cannot load the converted model. Upgrade ncnn on the target to match pnnx's release."
                )
            self.networks.append(functools.partial(_run_inference, net))


def _run_inference(net: Any, images: Any) -> list[Any]:
    with net.create_extractor() as extractor:
        extractor.input(net.input_names()[0], ncnn.Mat(images[0]))
        results = [extractor.extract(name) for name in sorted(net.output_names())]
    if any(status for status, _ in results):
        sys.exit("Inference with the converted model failed.")
    return [output for _, output in results]
