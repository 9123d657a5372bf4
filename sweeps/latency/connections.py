"""Connections to a sweep's latency targets."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from slimcore.config.base import SettingError
from slimcore.errors import SlimError, format_error
from slimcore.latency.client import TargetClient, get_request_timeout
from slimcore.latency.command_client import create_target_client
from slimcore.latency.target import Target


@contextmanager
def connect_targets(targets: Mapping[str, Target], advice: str = "") -> Iterator[dict[str, TargetClient]]:
    """Create a client for each target, and probe the targets in the background while the block runs.

    Args:
        targets: The targets, by name.
        advice: A remedy to append to the error message.

    Yields:
        The clients by target name. They remain usable after the block.

    Raises:
        SettingError: A probe failed. It is raised when the block exits.
    """
    clients = {name: _create_client(target) for name, target in targets.items()}
    with ThreadPoolExecutor() as pool:
        probes = {name: pool.submit(getattr, client, "conditions") for name, client in clients.items()}
        yield clients
    for name, probe in probes.items():
        with _attribute_errors(name, advice):
            probe.result()


def check_commands(clients: Mapping[str, TargetClient], write_onnx: Callable[[Path], object]) -> None:
    """Run each `command` target on the base model. A vendor's toolchain may reject a probe model.

    Args:
        clients: The clients by target name. Each keeps the result, and does not measure that model again.
        write_onnx: Exports the base model to a path.

    Raises:
        SettingError: A command failed.
    """
    command_clients = {name: client for name, client in clients.items() if client.target.command}
    if not command_clients:
        return
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = Path(directory, "model.onnx")
        write_onnx(onnx_path)
        for name, client in command_clients.items():
            with _attribute_errors(name):
                client.measure_latency(onnx_path, onnx_path)


def connect_cluster_if_configured(address: str | None) -> AbstractContextManager[object]:
    """Connect to the Ray cluster whose nodes are targets. Without `address`, Ray is not imported."""
    if not address:
        return nullcontext()
    from sweeps.execution import cluster

    return cluster.connect_cluster(address)


@contextmanager
def _attribute_errors(name: str, advice: str = "") -> Iterator[None]:
    """Convert a failure in the block to a `SettingError` for the target `name`."""
    try:
        yield
    except (SlimError, OSError) as error:
        raise SettingError(
            f"The target {name} cannot be used. {format_error(error)} {advice}".strip(), ["targets", name]
        ) from error


def _create_client(target: Target) -> TargetClient:
    if not target.resource:
        return create_target_client(target)
    from sweeps.execution import cluster, nodes

    if not cluster.is_connected():
        return create_target_client(target)
    launcher = functools.partial(nodes.run_python_on_node, target.resource, get_request_timeout(target))
    return create_target_client(target, launcher)
