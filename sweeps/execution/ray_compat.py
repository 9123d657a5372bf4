"""Every use of Ray's private names. Each changes a behaviour that has no public switch."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, services
from ray._private import utils as ray_utils
from ray._private.node import Node
from ray.exceptions import RayActorError, RayTaskError

from sweeps.execution.overrides import override_attribute, override_environment

PROCESS_TITLE_PREFIX = "ray::"
"""Ray's agents and workers replace their command line with a title that begins with this."""


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Keep a local cluster off the network.

    By default it listens on every interface, and its API server queries the cloud's metadata addresses
    even when usage statistics are off.
    """
    with (
        override_environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        override_attribute(Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def isolate_process_groups() -> Iterator[None]:
    """Start each process of a local cluster in its own group, which a signal to the driver's does not reach.

    If the raylet exits first, Ray's native code ends the driver with status 1, in the middle of its cleanup.
    The kernel still kills these processes when the driver dies.
    """
    start_process = functools.partial(services.ConsolePopen, process_group=0)
    with override_attribute(services, "ConsolePopen", start_process):
        yield


@contextmanager
def adjust_init() -> Iterator[None]:
    """Keep `ray.init` from recording the command line, which may hold a password, and from handling signals.

    Its native handler would abort the process on SIGTERM, and neither handler is removed at shutdown.
    """
    with (
        override_attribute(ray_utils, "get_entrypoint_name", lambda: "slimsweep"),
        override_attribute(ray_utils, "set_sigterm_handler", lambda _: None),
        override_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextmanager
def adjust_tune() -> Iterator[None]:
    """Make `tune.run` survive any worker's death, keep AWS keys to itself, and handle no signal."""
    # Tune takes seconds to import, and connecting to a cluster does not need it.
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.tune import tune
    from ray.tune.execution import class_cache

    handle_failure = RayActorManager._actor_task_failed

    def handle_failure_as_actor_error(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        """Tune ends the whole run on any other error, such as that of a worker killed for its memory."""
        if not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=str(exception))
        handle_failure(manager, tracked_actor_task, exception)

    # Tune would put the driver's keys in Ray's state, and in place of each node's own.
    propagated = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    with (
        override_attribute(class_cache, "ENV_VARS_TO_PROPAGATE", propagated),
        override_attribute(RayActorManager, "_actor_task_failed", handle_failure_as_actor_error),
        # It returns the event that a signal would set.
        override_attribute(tune, "_setup_signal_catching", threading.Event),
    ):
        yield


def schedule_next_step(scheduler_controller: Any, trial: Any) -> None:
    """Resume a running Tune trial for which the scheduler returned `NOOP`.

    The public alternative, `PAUSE`, would end the trial's process.

    Args:
        scheduler_controller: The restricted `TuneController` that Tune passes to a scheduler.
        trial: Tune's trial.
    """
    scheduler_controller._tune_controller._schedule_trial_train(trial)


def get_temp_directory_option(directory: str) -> dict[str, object]:
    """Get the argument of `ray.init` that puts a local cluster's files in `directory`."""
    return {"_temp_dir": directory}
