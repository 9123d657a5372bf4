import pytest
import torch

from slimcore.errors import SlimError
from slimcore.hardware import Hardware
from slimcore.latency.agent.host_info import CudaDevice
from sweeps.config.schema import SweepSettings
from sweeps.planning.resources import (
    NodeResources,
    TrialResources,
    allocate_resources,
    detect_local_resources,
    query_gpu_memory_bytes,
)

HEAD, WORKER = NodeResources(cpus=4, gpus=0), NodeResources(cpus=33, gpus=4)


def estimate_gpu_bytes():
    return 5 << 30


def create_settings(resources, **more):
    return SweepSettings(model="m", data="d", resources=resources, **more)


@pytest.mark.parametrize(
    ("requested", "nodes", "expected"),
    [
        ({}, [NodeResources(cpus=2, gpus=0)], (1, 0, 2)),
        ({}, [NodeResources(cpus=64, gpus=0)], (16, 0, 4)),
        ({}, [HEAD, WORKER, WORKER], (8, 1, 8)),
        ({"gpus": 0.5}, [WORKER], (4, 0.5, 8)),
        ({"gpus": 0.25, "cpus": 8}, [WORKER], (8, 0.25, 4)),
        ({"gpus": 0}, [NodeResources(cpus=0, gpus=0), WORKER], (9, 0, 3)),
    ],
)
def test_allocation_fills_the_cluster(requested, nodes, expected):
    cpus, gpus, slots = expected
    assert allocate_resources(create_settings(requested), nodes, estimate_gpu_bytes) == TrialResources(
        cpus=cpus, gpus=gpus, slots=slots
    )


@pytest.mark.parametrize(
    ("requested", "message"), [({"cpus": 5}, "5 CPUs and 0 GPUs"), ({"gpus": 0.5}, "0.5 GPUs")]
)
def test_oversized_request_error_names_requested_and_available(requested, message):
    with pytest.raises(SlimError, match=f"{message}.*has 4 CPUs and 0 GPUs"):
        allocate_resources(create_settings(requested), [HEAD, HEAD], estimate_gpu_bytes)


def test_gpu_allocation_reserves_benchmark_cores():
    assert (
        allocate_resources(
            create_settings({}, targets={"cpu": {"threads": 5}}), [WORKER], estimate_gpu_bytes
        ).cpus
        == 7
    )


@pytest.mark.parametrize(
    ("cores", "gpu_gib", "gpus", "slots"),
    [(33, 80, 0.25, 8), (33, 16, 0.3333, 6), (33, 8, 1, 2), (17, 80, 0.5, 4), (6, 80, 1, 2), (33, 0, 1, 2)],
)
def test_auto_gpu_fraction_follows_memory_and_cores(cores, gpu_gib, gpus, slots):
    node = NodeResources(cpus=cores, gpus=2, query_gpu_memory_bytes=lambda: gpu_gib << 30)
    allocation = allocate_resources(create_settings({"gpus": "auto"}), [HEAD, node], estimate_gpu_bytes)
    assert (allocation.gpus, allocation.slots) == (gpus, slots)
    assert allocate_resources(create_settings({"gpus": "auto"}), [HEAD], estimate_gpu_bytes).gpus == 0


@pytest.mark.parametrize(
    ("requested", "expected_fraction"),
    [
        ({}, 1),
        ({"gpus": "auto"}, 0.25),
        ({"gpus": "auto", "cpus": 8}, 0.5),
        ({"gpus": "auto", "parallel": 2}, 1),
    ],
)
def test_a_gpu_is_shared_only_if_enough_trials_can_run(requested, expected_fraction):
    node = NodeResources(cpus=32, gpus=2, query_gpu_memory_bytes=lambda: 80 << 30)
    allocation = allocate_resources(create_settings(requested), [node], estimate_gpu_bytes)
    assert allocation.gpus == expected_fraction
    assert allocation.gpu_memory_bytes == expected_fraction * (80 << 30)


def test_gpu_memory_query_returns_the_minimum(monkeypatch):
    devices = []
    monkeypatch.setattr("sweeps.planning.resources.list_cuda_devices", lambda: devices)
    assert query_gpu_memory_bytes() == 0
    devices += [CudaDevice("H100", 81559 << 20), CudaDevice("RTX 4090", 24564 << 20)]
    assert query_gpu_memory_bytes() == 24564 << 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a node without a usable GPU")
def test_unusable_gpu_error_names_the_required_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    settings = create_settings({})
    with pytest.raises(
        SlimError, match=r"cannot run a kernel on GPU 0 .* NVIDIA driver .* resources.gpus to 0"
    ):
        allocate_resources(settings, [detect_local_resources()], lambda: 1 << 30)
    with pytest.raises(SlimError, match="cannot run a kernel on GPU 0"):
        Hardware.acquire("cuda")
