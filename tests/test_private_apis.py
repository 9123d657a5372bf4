"""Contract tests for the private names that we use in Ray, MLflow, Optuna, torch and ONNX Runtime.

Ultralytics' are in `tests/slimcore/yolo`, and those of our overrides of Ray in
`tests/sweeps/execution/test_ray_compat.py`. No test here starts a cluster or a server.
"""

import ast
import inspect
import pkgutil
import re
import sys
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = ("slimsweep", "slimcore", "sweeps", "tracking")
CAPPED_LIBRARIES = {"mlflow", "onnxruntime", "optuna", "ray", "torch", "ultralytics"}
SOURCES = [path.read_text() for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def find_private_names(source):
    """Return the dotted names with a private component that `source` takes from third-party libraries."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                imports[alias.asname or alias.name] = alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    names = set(imports.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            if root in imports and re.fullmatch(r"[\w.]+", attributes):
                names.add(f"{imports[root]}.{attributes}")
    excluded_roots = {*PACKAGES, *sys.stdlib_module_names}
    return {
        name for name in names if re.search(r"\._[^_]", name) and name.split(".")[0] not in excluded_roots
    }


@pytest.mark.slow
def test_private_names_exist_and_belong_to_capped_libraries():
    names = set().union(*map(find_private_names, SOURCES))
    assert {"ray._private.node.Node", "torch.utils._pytree.tree_leaves"} <= names
    assert {name.split(".")[0] for name in names} <= CAPPED_LIBRARIES
    for name in sorted(names):
        pkgutil.resolve_name(name)

    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(line).name for line in dependencies if "<=" in line} == CAPPED_LIBRARIES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "prefixes", "module_names"),
    [
        (
            "ray",
            "TUNE_|RAY_(?:AIR|USAGE|ENABLE)_",
            [
                "_common.usage.usage_constants",
                "_private.ray_constants",
                "tune.execution.tune_controller",
                "tune.experimental.output",
                "tune.tune",
                "tune.utils.callback",
            ],
        ),
        ("mlflow", "MLFLOW_", ["environment_variables"]),
    ],
    ids=["ray", "mlflow"],
)
def test_library_reads_the_environment_variables_that_we_set(library, prefixes, module_names):
    variables = set(re.findall(rf'"((?:{prefixes})\w+)":', "".join(SOURCES)))
    modules = [pkgutil.resolve_name(f"{library}.{name}:") for name in module_names]
    library_source = "".join(inspect.getsource(module) for module in modules)
    assert variables
    assert {name for name in variables if f'"{name}"' not in library_source} == set()


@pytest.mark.slow
def test_ray_selects_loopback_when_clusters_are_disabled(monkeypatch):
    from ray._private import ray_constants, services, worker

    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "external")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    assert inspect.unwrap(services.get_node_ip_address)() == "127.0.0.1"
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    assert inspect.unwrap(services.get_node_ip_address)() == "external"


@pytest.mark.slow
def test_tune_propagates_only_the_listed_environment_variables(monkeypatch):
    from ray.tune.execution import class_cache

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("LISTED", "value")
    monkeypatch.setattr(class_cache, "ENV_VARS_TO_PROPAGATE", {"LISTED"})
    with mock.patch("ray.remote") as remote:
        class_cache._ActorClassCache().get(object)
    variables = remote.call_args.kwargs["runtime_env"]["env_vars"]
    assert variables["LISTED"] == "value"
    assert "AWS_SECRET_ACCESS_KEY" not in variables


@pytest.mark.slow
def test_tune_survives_an_actor_error_but_not_an_unknown_error():
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.exceptions import RayActorError

    task, error = mock.Mock(), RayActorError(error_msg="out of memory")
    RayActorManager._actor_task_failed(mock.Mock(), tracked_actor_task=task, exception=error)
    task._on_error.assert_called_once_with(task._tracked_actor, error)
    with pytest.raises(RuntimeError):
        RayActorManager._actor_task_failed(mock.Mock(), tracked_actor_task=task, exception=MemoryError())
    assert "self._actor_task_failed(" in inspect.getsource(RayActorManager)


def test_optuna_storage_updates_a_finished_trial_once_its_check_is_overridden():
    import optuna

    from sweeps.search.storage import MutableStorage

    storage = MutableStorage()
    study = optuna.create_study(storage=storage)
    study.add_trial(optuna.trial.create_trial(value=1, constraints={"limit": 1}))
    storage.update_trial(study.study_name, 0, optuna.trial.create_trial(value=2, constraints={"limit": -1}))
    assert (study.trials[0].value, study.trials[0].constraints) == (2, {"limit": -1})


@pytest.mark.slow
def test_mlflow_client_reads_what_its_store_and_artifact_repository_wrote(tmp_path):
    from mlflow import MlflowClient
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    artifact_root = (tmp_path / "artifacts").as_uri()
    SqlAlchemyStore(f"sqlite:///{tmp_path}/partial.db", artifact_root).engine.dispose()
    uri = f"sqlite:///{(tmp_path / 'partial.db').rename(tmp_path / 'mlflow.db')}"
    client = MlflowClient(uri, registry_uri=uri)
    run = client.create_run("0")
    assert run.info.artifact_uri.startswith(artifact_root)

    get_artifact_repository(run.info.artifact_uri, tracking_uri=uri).log_artifact(__file__, "source")
    assert [item.path for item in client.list_artifacts(run.info.run_id, "source")] == [
        f"source/{Path(__file__).name}"
    ]


def test_torch_pytree_traverses_nested_head_outputs():
    import torch
    from torch.utils import _pytree as pytree

    tensor = torch.ones(1, dtype=torch.half)
    outputs = ({"feats": [tensor]}, None)
    assert pytree.tree_leaves(outputs) == [tensor, None]
    assert "feats" in pytree.keystr(pytree.tree_leaves_with_path(outputs)[0][0])
    converted = pytree.tree_map_only(torch.Tensor, torch.Tensor.float, outputs)
    torch.testing.assert_close(converted, ({"feats": [tensor.float()]}, None))


def test_torch_foreach_operations_match_their_single_tensor_forms():
    import torch

    start, end = torch.tensor([-2.0, 0.0, 4.0]), torch.tensor([1.0, 3.0, -5.0])
    torch.testing.assert_close(torch._foreach_sign([start])[0], start.sign())
    torch.testing.assert_close(torch._foreach_lerp([start], [end], 0.25)[0], start.lerp(end, 0.25))
    updated = start.clone()
    torch._foreach_lerp_([updated], [end], 0.25)
    torch._foreach_add_([updated], [end], alpha=-2)
    torch.testing.assert_close(updated, start.lerp(end, 0.25) - 2 * end)
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)


@pytest.fixture
def onnx_model():
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        graph (float[1, 1, 2, 2] images) => (float[1, 1, 2, 2] output) <float[1, 1, 1, 1] weight = {0.5}> {
            [conv] features = Conv(images, weight)
            [decoder] output = Sigmoid(features)
        }
    """)


def test_onnxruntime_converts_to_fp16_and_sorts_the_graph(onnx_model):
    from onnxruntime import InferenceSession
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(onnx_model, keep_io_types=True, node_block_list=["decoder"])
    OnnxModel.graph_topological_sort(model.graph)
    onnx.checker.check_model(model)
    assert model.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    session = InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    [output] = session.run(None, {"images": np.ones((1, 1, 2, 2), np.float32)})
    assert output.dtype == np.float32
    np.testing.assert_allclose(output, 1 / (1 + np.exp(-0.5)), atol=1e-3)


def test_onnxruntime_quantizer_recognizes_the_preprocessing_metadata(onnx_model):
    from onnxruntime.quantization import quant_utils

    assert not quant_utils.model_has_pre_process_metadata(onnx_model)
    quant_utils.add_pre_process_metadata(onnx_model)
    assert quant_utils.model_has_pre_process_metadata(onnx_model)
