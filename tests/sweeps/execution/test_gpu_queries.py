"""GPU queries do not leave CUDA initialized in a Ray worker that a trial can reuse."""

import pytest
import ray
from ray.remote_function import RemoteFunction

from sweeps.config.schema import ResourceSettings
from sweeps.execution.nodes import list_node_resources

pytestmark = pytest.mark.slow


def test_each_gpu_query_exits_its_worker(monkeypatch):
    tasks = []
    node = {"Alive": True, "NodeID": ray.NodeID.from_random().hex(), "Resources": {"CPU": 4, "GPU": 1}}
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    monkeypatch.setattr(ray, "get", lambda result: result)
    monkeypatch.setattr(RemoteFunction, "_remote", lambda task, **_: tasks.append(task))
    [resources] = list_node_resources(ResourceSettings())
    resources.query_gpu_memory_bytes()
    resources.diagnose_gpus()
    assert [task._max_calls for task in tasks] == [1, 1]
