"""Queries and remote calls to a cluster's nodes."""

import functools
import json
import math
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slimcore.errors import SlimError, format_error
from slimcore.latency.client import ProcessResult, TargetUnreachableError
from sweeps.config.schema import ResourceSettings
from sweeps.planning.resources import NodeResources, diagnose_gpus, query_gpu_memory_bytes
from tracking.storage.path import StoragePath

_NO_TRIAL_FLAGS = "--num-cpus 0 --num-gpus 0"


def list_node_resources(requested: ResourceSettings) -> list[NodeResources]:
    """List the live nodes, or those that `requested` implies: Ray does not report its autoscaling limits."""
    if requested.parallel and requested.cpus and isinstance(requested.gpus, float):
        return [NodeResources(cpus=requested.cpus, gpus=math.ceil(requested.gpus))] * requested.parallel
    return [
        NodeResources(
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            query_gpu_memory_bytes=functools.partial(_query_gpus, node["NodeID"], query_gpu_memory_bytes),
            diagnose_gpus=functools.partial(_query_gpus, node["NodeID"], diagnose_gpus),
        )
        for node in _list_alive_nodes()
    ]


def _list_alive_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def create_node_affinity(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def _call_on_node(node_id: str, function: Callable[..., Any], **options: Any) -> Any:
    decorator = ray.remote(num_cpus=0, scheduling_strategy=create_node_affinity(node_id), **options)
    return ray.get(decorator(function).remote())


def _query_gpus(node_id: str, query: Callable[[], Any]) -> Any:
    """Call `query` in a worker process that then exits.

    CUDA reads CUDA_VISIBLE_DEVICES once per process, so a trial that reused the worker would ignore its own.
    """
    return _call_on_node(node_id, query, max_calls=1)


def run_python_on_node(
    resource: str, timeout_s: float | None, python: str | None, script: str, stdin: bytes
) -> ProcessResult:
    """Run `script` on the first node that has `resource`. That node need not have slimsweep installed."""

    # It is pickled by value, so it must call none of our functions.
    def run_script() -> ProcessResult:
        program = Path(python or sys.executable).expanduser()
        return subprocess.run([program, "-c", script], input=stdin, capture_output=True, timeout=timeout_s)

    nodes = [node for node in _list_alive_nodes() if resource in node["Resources"]]
    if not nodes:
        address = ray.get_runtime_context().gcs_address
        command = shlex.join(["ray", "start", "--address", address, "--resources", json.dumps({resource: 1})])
        raise TargetUnreachableError(
            f"No node has the resource {resource!r}. Start one with `{command} {_NO_TRIAL_FLAGS}`."
        )
    try:
        return _call_on_node(
            min((node["NodeManagerAddress"], node["NodeID"]) for node in nodes)[1], run_script
        )
    except RayError as error:
        raise TargetUnreachableError(format_error(error)) from error


def read_files_from_node(node_id: str, paths: list[Path]) -> list[bytes]:
    return _call_on_node(node_id, lambda: [path.read_bytes() for path in paths])


def require_shared_storage(file: StoragePath) -> None:
    """Raise `SlimError` unless `file` exists on every node that can run a trial."""
    for node in _list_alive_nodes():
        if not node["Resources"].get("CPU"):
            continue
        try:
            is_visible = _call_on_node(node["NodeID"], lambda: file.exists())
        except RayError as error:
            raise SlimError(
                f"On the node {node['NodeManagerAddress']}: {format_error(getattr(error, 'cause', error))} "
                f"A node that should run no trials is started with {_NO_TRIAL_FLAGS}."
            ) from error
        if not is_visible:
            if file.is_remote:
                advice = "Give it the same AWS_ENDPOINT_URL and bucket access as the driver."
            else:
                advice = "Put --out on S3, or on a path that every node shares."
            raise SlimError(f"The node {node['NodeManagerAddress']} cannot see {file.path}. {advice}")
