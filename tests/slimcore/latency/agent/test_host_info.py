import ctypes
import os
import shutil
import subprocess

import pytest

from slimcore.latency.agent import host_info
from sweeps.planning.resources import query_gpu_memory_bytes

CUDA_DRIVER = """
#include <stdio.h>
static const char *names[] = {"NVIDIA H100", "NVIDIA H100 MIG 2g.20gb"};
static const size_t mebibytes[] = {81559, 20096};
int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int index) { *device = index; return index < 2 ? 0 : 101; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "%s", names[device]); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = mebibytes[device] << 20; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="requires a C compiler")
def test_gpus_are_those_that_the_cuda_driver_exposes(tmp_path, monkeypatch):
    """Uses a fake driver library."""
    library_path, load_library = tmp_path / "libcuda.so.1", ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load_library(str(tmp_path / name)))
    assert (host_info.get_nvidia_gpu_name(0), query_gpu_memory_bytes()) == ("", 0)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library_path]
    subprocess.run(command, input=CUDA_DRIVER, text=True, check=True)
    names = [host_info.get_nvidia_gpu_name(index) for index in range(3)]
    assert names == ["NVIDIA H100", "NVIDIA H100 MIG 2g.20gb", ""]
    assert query_gpu_memory_bytes() == 20096 << 20


@pytest.mark.parametrize("gpu_name", ["17000000.gpu", "17000000.ga10b", "17000000.gv11b"])
def test_power_mode_records_jetson_clocks(tmp_path, monkeypatch, gpu_name):
    def write_frequencies(name, min_frequency):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "min_freq").write_text(f"{min_frequency}\n")
        (tmp_path / name / "max_freq").write_text("918000000\n")

    monkeypatch.setattr(host_info, "_DEVFREQ_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'")
    (tmp_path / "nvpmodel").chmod(0o755)
    write_frequencies("15340000.vic", 918000000)
    write_frequencies(gpu_name, 306000000)
    assert "jetson_clocks" not in host_info.get_power_mode()
    write_frequencies(gpu_name, 918000000)
    assert host_info.get_power_mode().startswith("15W, jetson_clocks")
