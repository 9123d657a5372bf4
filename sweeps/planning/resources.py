"""Allocates CPUs and GPUs to trials, and determines how many trials run concurrently."""

import math
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import joblib
import torch

from slimcore.config.base import SettingError
from slimcore.hardware import MAX_LOADER_WORKERS
from slimcore.latency.agent.host_info import list_cuda_devices
from sweeps.config.schema import ResourceSettings, SweepSettings

MAX_TRIALS_PER_GPU = 4
MIN_CORES_PER_GPU_TRIAL = 4
"""With fewer cores, a trial's loader processes cannot keep even a fraction of a GPU busy."""


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    cpus: int
    gpus: int
    query_gpu_memory_bytes: Callable[[], int] = lambda: 0
    """Returns the memory of the node's smallest GPU, or 0 if it is unknown."""
    diagnose_gpus: Callable[[], str | None] | None = None
    """Returns why torch cannot use its GPUs, if it cannot."""


@dataclass(frozen=True, kw_only=True)
class TrialResources:
    cpus: int
    gpus: float
    slots: int
    gpu_memory_bytes: int = 0
    """The trial's fraction of the smallest GPU's memory, or 0 if that is unknown."""


def detect_local_resources() -> NodeResources:
    return NodeResources(
        cpus=joblib.cpu_count(),
        gpus=torch.cuda.device_count(),
        query_gpu_memory_bytes=query_gpu_memory_bytes,
        diagnose_gpus=diagnose_gpus,
    )


def diagnose_gpus() -> str | None:
    """Run a kernel on each of this host's GPUs, in a process that then returns their memory."""
    if not torch.cuda.device_count():
        return None
    script = (
        "import sys; from slimcore.hardware import diagnose_gpu; "
        f"sys.exit(next(filter(None, map(diagnose_gpu, range({torch.cuda.device_count()}))), None))"
    )
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    if not process.returncode:
        return None
    return (
        process.stderr.strip().rpartition("\n")[2] or f"A GPU test exited with status {process.returncode}."
    )


def query_gpu_memory_bytes() -> int:
    """Return the memory of the smallest GPU or MIG instance that this process can use, or 0 without any."""
    return min((device.memory_bytes for device in list_cuda_devices()), default=0)


def allocate_resources(
    settings: SweepSettings, nodes: Sequence[NodeResources], estimate_gpu_bytes: Callable[[], int]
) -> TrialResources:
    """Resolve `settings.resources` for a cluster.

    Args:
        settings: Supplies the requested resources and the local latency targets.
        nodes: The cluster's nodes.
        estimate_gpu_bytes: Returns the GPU memory that one trial needs.

    Raises:
        SettingError: No node has the requested resources, or torch cannot use a GPU.
    """
    requested = settings.resources
    benchmark_threads = max(
        (target.threads for target in settings.targets.values() if target.is_local), default=0
    )
    gpu_nodes = [node for node in nodes if node.cpus and node.gpus] if requested.gpus != 0 else []
    gpu_memory_bytes = _inspect_gpus(gpu_nodes)
    gpus = requested.gpus
    if gpus == "auto" and gpu_nodes:
        trials_per_gpu = _count_trials_per_gpu(requested, gpu_nodes, gpu_memory_bytes // estimate_gpu_bytes())
        # Ray counts in ten-thousandths.
        gpus = math.floor(1e4 / trials_per_gpu) / 1e4
    elif gpus is None or gpus == "auto":
        gpus = 1.0 if gpu_nodes else 0.0
    usable_nodes = gpu_nodes if gpus else [node for node in nodes if node.cpus]
    cpus = requested.cpus or min(
        (_compute_cores_per_trial(node, gpus, benchmark_threads) for node in usable_nodes), default=1
    )
    slots = sum(min(node.cpus // cpus, _count_gpu_slots(node, gpus) or node.cpus) for node in usable_nodes)
    if not slots:
        largest = max(nodes, key=lambda node: (node.gpus, node.cpus))
        raise SettingError(
            f"A trial asks for {cpus} CPUs and {gpus:g} GPUs, but the largest node has {largest.cpus} CPUs "
            f"and {largest.gpus} GPUs. Lower resources.cpus or resources.gpus. "
            "For a cluster that scales up, give both and resources.parallel.",
            ["resources"],
        )
    return TrialResources(
        cpus=cpus,
        gpus=gpus,
        slots=min(slots, requested.parallel or slots),
        gpu_memory_bytes=int(gpus * gpu_memory_bytes),
    )


def _inspect_gpus(nodes: Sequence[NodeResources]) -> int:
    """Check that torch can use every GPU, and return the memory of the smallest."""
    with ThreadPoolExecutor() as executor:
        problems = [executor.submit(node.diagnose_gpus) for node in nodes if node.diagnose_gpus]
        memory_sizes = [executor.submit(node.query_gpu_memory_bytes) for node in nodes]
    for future in problems:
        if problem := future.result():
            raise SettingError(f"{problem} To train on CPUs, set resources.gpus to 0.", ["resources", "gpus"])
    return min((future.result() for future in memory_sizes), default=0)


def _count_trials_per_gpu(
    requested: ResourceSettings, nodes: Sequence[NodeResources], max_by_memory: int
) -> int:
    cores_per_gpu = min(node.cpus // node.gpus for node in nodes)
    limits = [MAX_TRIALS_PER_GPU, max_by_memory, cores_per_gpu // (requested.cpus or MIN_CORES_PER_GPU_TRIAL)]
    if requested.parallel:
        # Ray fills one GPU before it uses the next, so more slots than trials would leave GPUs idle.
        limits.append(math.ceil(requested.parallel / sum(node.gpus for node in nodes)))
    return max(1, min(limits))


def _count_gpu_slots(node: NodeResources, gpus: float) -> int:
    return node.gpus * count_slots_per_gpu(gpus)


def count_slots_per_gpu(gpus: float) -> int:
    """Return how many trials fit on one GPU if each takes the fraction `gpus`, or 0 for CPU trials."""
    return int(1 / gpus) if gpus else 0


def _compute_cores_per_trial(node: NodeResources, gpus: float, benchmark_threads: int) -> int:
    if not gpus:
        return math.ceil(node.cpus / 4)
    # GPU trials do not pause for a latency benchmark, so its threads get their own cores.
    return min(
        MAX_LOADER_WORKERS + 1, max(1, (node.cpus - benchmark_threads) // _count_gpu_slots(node, gpus))
    )
