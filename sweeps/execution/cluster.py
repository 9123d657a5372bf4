"""Ray: an embedded cluster that stays on loopback, or the user's own."""

import contextlib
import logging
import os
import secrets
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from slimcore.errors import SlimError, format_error
from sweeps.execution import ray_compat
from sweeps.execution.overrides import override_environment
from sweeps.execution.scratch_directory import create_scratch_directory
from sweeps.planning.resources import detect_local_resources

OBJECT_STORE_BYTES = 1 << 30
_AUTH_TOKEN = secrets.token_hex()
"""Keeps the machine's other users out of an embedded cluster. Without it, Ray writes one to ~/.ray."""


def is_connected() -> bool:
    return ray.is_initialized()


@contextlib.contextmanager
def connect_cluster(address: str | None) -> Iterator[Path]:
    """Connect to Ray, and yield a scratch directory. A connection that the caller opened is kept."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(create_scratch_directory())
        if not ray.is_initialized():
            options = _get_existing_options(address) if address else _prepare_embedded_cluster(stack, scratch)
            # Ray sets this variable, and does not restore it.
            stack.enter_context(override_environment({"PYTHONBREAKPOINT": os.getenv("PYTHONBREAKPOINT")}))
            stack.callback(ray.shutdown)
            # Ray puts the working directory first on its workers' import path, where a user's tracking.py
            # would hide our package.
            with ray_compat.adjust_init(), contextlib.chdir(scratch):
                try:
                    ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **options)
                except (AuthenticationError, ConnectionError) as error:
                    raise SlimError(_describe_init_failure(error, address)) from error
        yield scratch


def _describe_init_failure(error: Exception, address: str | None) -> str:
    if not address:
        return f"Cannot start Ray on this machine: {format_error(error)}"
    if isinstance(error, AuthenticationError):
        return (
            f"Authentication with the Ray cluster at {address} failed. Set RAY_AUTH_TOKEN to its token, or "
            "RAY_AUTH_MODE=disabled if it was started without one."
        )
    if address == "auto":
        return "--address auto found no Ray cluster on this machine. Run slimsweep on a node of the cluster."
    command = shlex.join(["ray", "status", "--address", address])
    return f"Cannot join the Ray cluster at {address}. Check it with `{command}`."


def _prepare_embedded_cluster(stack: contextlib.ExitStack, scratch: Path) -> dict[str, object]:
    environment = {"RAY_AUTH_TOKEN": _AUTH_TOKEN}
    if import_path := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(
            str(Path(entry).absolute()) for entry in import_path.split(os.pathsep)
        )
    stack.enter_context(override_environment(environment))
    stack.enter_context(ray_compat.restrict_to_loopback())
    stack.enter_context(ray_compat.isolate_process_groups())
    resources = detect_local_resources()
    return {
        "address": "local",
        "num_cpus": resources.cpus,
        "num_gpus": resources.gpus,
        "include_dashboard": False,
        "object_store_memory": OBJECT_STORE_BYTES,
        **ray_compat.get_temp_directory_option(str(scratch)),
    }


def _get_existing_options(address: str) -> dict[str, object]:
    if "://" in address:
        raise SlimError(
            "--address takes the head's HOST:PORT, or auto. Run slimsweep on a node of the cluster."
        )
    if address != "auto":
        # Ray itself would retry for minutes.
        try:
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), timeout=5).close()
        except (OSError, ValueError) as error:
            raise SlimError(f"No Ray cluster answers at {address}. Give the head's HOST:PORT.") from error
    return {"address": address}
