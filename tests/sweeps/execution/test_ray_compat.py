"""Names each private part of Ray that `ray_compat` replaces, and checks that Ray still uses it."""

import inspect
import signal
from pathlib import Path

import pytest
import ray
from ray._private import ray_constants, utils, worker
from ray._private.node import Node
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.tune import tune
from ray.tune.execution import class_cache, tune_controller

from sweeps.execution import ray_compat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("user", "expression"),
    [
        (worker, "ray._private.utils.get_entrypoint_name()"),
        (worker, "ray._private.utils.set_sigterm_handler("),
        (worker, 'kwargs.pop("_temp_dir"'),
        (Node.start_head_processes, "self.start_api_server("),
        (RayActorManager, "self._actor_task_failed("),
        (tune, "= _setup_signal_catching()"),
        (tune_controller.TrialRunnerWrapper, "self._tune_controller = tune_controller"),
        (tune_controller.TuneController._execute_action, "self._schedule_trial_train(trial)"),
        (class_cache, "in ENV_VARS_TO_PROPAGATE"),
        (ray._private.services, "ray_constants.ENABLE_RAY_CLUSTER"),
        (ray._private.services.start_ray_process, "process = ConsolePopen("),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__name__,
)
def test_ray_uses_replaced_name(user, expression):
    assert expression in inspect.getsource(user)


def test_restrict_to_loopback_disables_clusters_and_api_server():
    start_api_server = Node.start_api_server
    with ray_compat.restrict_to_loopback():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert not ray_constants.env_bool(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True)
        assert Node.start_api_server is not start_api_server
    assert Node.start_api_server is start_api_server


def test_adjust_init_hides_command_line_and_installs_no_handler():
    handler = signal.getsignal(signal.SIGTERM)
    with ray_compat.adjust_init():
        assert utils.get_entrypoint_name() == "slimsweep"
        assert ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER
        utils.set_sigterm_handler(print)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in Path(ray._raylet.__file__).read_bytes()


def test_adjust_tune_reports_any_failure_as_actor_error(monkeypatch):
    parameters = list(inspect.signature(RayActorManager._actor_task_failed).parameters)
    assert parameters == ["self", "tracked_actor_task", "exception"]
    failures = []
    monkeypatch.setattr(RayActorManager, "_actor_task_failed", lambda _, __, error: failures.append(error))
    with ray_compat.adjust_tune():
        RayActorManager._actor_task_failed(None, tracked_actor_task=None, exception=OutOfMemoryError("full"))
    assert [type(failure) for failure in failures] == [RayActorError]


def test_adjust_tune_propagates_no_aws_key_and_installs_no_handler():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)]
    with ray_compat.adjust_tune():
        assert not [name for name in class_cache.ENV_VARS_TO_PROPAGATE if name.startswith("AWS_")]
        assert not tune._setup_signal_catching().is_set()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)] == handlers


def test_agents_have_process_title_prefix():
    assert ray_constants.AGENT_PROCESS_TYPE_DASHBOARD_AGENT.startswith(ray_compat.PROCESS_TITLE_PREFIX)
    assert ray_constants.AGENT_PROCESS_TYPE_RUNTIME_ENV_AGENT.startswith(ray_compat.PROCESS_TITLE_PREFIX)
