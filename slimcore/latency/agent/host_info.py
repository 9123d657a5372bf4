"""Identifies the target's processor, GPU and power mode."""

from __future__ import annotations

import ctypes
import platform
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_CUDA_SUCCESS = 0
_DEVFREQ_DIRECTORY = Path("/sys/class/devfreq")
_JETSON_GPU_PATTERN = re.compile(r"\w+\.(gpu|g[a-z]\d\db)")
"""The GPU's name in devfreq, such as `17000000.gpu` or `17000000.ga10b`."""


class CudaDevice(NamedTuple):
    """A GPU, or a MIG instance of one."""

    name: str
    memory_bytes: int


def get_processor_name() -> str:
    """Return the device tree's model name if there is one, and otherwise the CPU's name."""
    cpu_info = _read_system_file("/proc/cpuinfo")
    # Most Arm CPUs report only these ids, and a server or a container has no device tree.
    cpu_ids = dict.fromkeys(re.findall(r"^CPU (?:implementer|part)\s*: (.+)", cpu_info, re.M))
    name_match = re.search(r"^model name\s*: (.+)", cpu_info, re.M)
    cpu_name = name_match[1] if name_match else platform.machine()
    return _read_system_file("/proc/device-tree/model") or " ".join([cpu_name, *cpu_ids])


def list_cuda_devices() -> list[CudaDevice]:
    """Return the devices that CUDA exposes to this process, by index. No context is created.

    The driver is queried, as nvidia-smi ignores CUDA_VISIBLE_DEVICES, CUDA's device order and MIG instances.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0) != _CUDA_SUCCESS:
        return []
    devices: list[CudaDevice] = []
    handle = ctypes.c_int()
    while driver.cuDeviceGet(ctypes.byref(handle), len(devices)) == _CUDA_SUCCESS:
        name, memory_bytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGetName(name, len(name), handle)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), handle)
        devices.append(CudaDevice(name.value.decode(), memory_bytes.value))
    return devices


def get_nvidia_gpu_name(index: int) -> str:
    """Return the name of the CUDA device `index`, or an empty string if there is none."""
    devices = list_cuda_devices()
    return devices[index].name if 0 <= index < len(devices) else ""


def get_power_mode() -> str:
    """Return the Jetson power mode, whether `jetson_clocks` is on, and the CPU frequency governor, if any."""
    jetson_modes = re.findall(r"NV Power Mode: *(\S+)", _run_query_command("nvpmodel", "-q"))
    if jetson_modes and _has_fixed_gpu_clock():
        jetson_modes.append("jetson_clocks")
    governor = _read_system_file("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
    return ", ".join(filter(None, [*jetson_modes, governor]))


def _has_fixed_gpu_clock() -> bool:
    """Return whether the GPU's minimum frequency is its maximum. `jetson_clocks --show` requires root."""
    for directory in _DEVFREQ_DIRECTORY.glob("*"):
        if _JETSON_GPU_PATTERN.fullmatch(directory.name):
            min_frequency = _read_system_file(f"{directory}/min_freq")
            return bool(min_frequency) and min_frequency == _read_system_file(f"{directory}/max_freq")
    return False


def _read_system_file(path: str) -> str:
    try:
        return Path(path).read_text().strip("\0\n")
    except OSError:
        return ""


def _run_query_command(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""
