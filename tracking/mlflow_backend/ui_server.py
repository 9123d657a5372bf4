"""Serves the MLflow UI for a sweep on the loopback interface."""

import errno
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from slimcore.errors import SlimError
from slimcore.signals import interrupt_on_termination
from tracking.mlflow_backend import ui_app
from tracking.mlflow_backend.client import MlflowExperimentClient, get_artifact_root
from tracking.mlflow_backend.sync import MlflowSynchronizer
from tracking.mlflow_backend.uri import get_stored_uri, redact_uri, to_sqlite_uri
from tracking.records import CLASSIC_SETTINGS, SweepRecord
from tracking.storage.sweep_directory import SweepDirectory, SweepLockedError

LOOPBACK_HOST = "127.0.0.1"
_APP_NAME = "slimsweep_ui"
_VIEW_COLUMNS = (
    *(f"metrics.`{name}`" for name in ("latency_ms", "map50_95", "gflops", "params")),
    *(f"params.`{name}`" for name in CLASSIC_SETTINGS),
    "tags.`pareto`",
)


def serve_ui(directory: SweepDirectory, port: int = 5000, report_url: Callable[[str], None] = print) -> None:
    """Serve the sweep's runs until SIGINT or SIGTERM. A sweep on a tracking server is not served.

    Args:
        directory: The sweep directory.
        port: The TCP port on 127.0.0.1.
        report_url: Receives the URL of the sweep's runs, on the local UI or the tracking server.

    Raises:
        SlimError: The port is unavailable, or the server process exited.
    """
    sweep = directory.read_sweep()
    synchronizer = MlflowSynchronizer(directory, sweep, get_stored_uri(sweep))
    store = synchronizer.store
    if store.database is None:
        report_url(redact_uri(store.uri) + _save_run_view(store, sweep))
        return

    _check_port(port)
    try:
        with directory.lock():
            synchronizer.sync(directory.read_trials(), finished=True)
    except SweepLockedError:
        # A running driver synchronizes MLflow itself, but only the database on its own machine.
        if directory.root.is_remote:
            synchronizer.sync(directory.read_trials())
    url = f"http://{LOOPBACK_HOST}:{port}{_save_run_view(store, sweep)}"
    with (
        interrupt_on_termination(),
        suppress(KeyboardInterrupt),
        tempfile.TemporaryFile("w+", errors="replace") as log_file,
        _run_server(store.database, port, log_file) as server,
    ):
        while server.poll() is None and not _is_healthy(port):
            time.sleep(0.2)
        if server.poll() is None:
            report_url(url)
        # Poll instead of wait(): MLflow imports Polars, whose SIGINT handler restarts blocking calls.
        while server.poll() is None:
            time.sleep(0.2)
        log_file.seek(0)
        last_line = log_file.read().strip().rpartition("\n")[2]
        raise SlimError(f"MLflow's UI exited with status {server.returncode}: {last_line}")


def _save_run_view(store: MlflowExperimentClient, sweep: SweepRecord) -> str:
    """Save a run view and return its URL path. The default view is one collapsed row without metrics."""
    view = {
        "searchFilter": store.filter,
        "orderByKey": "metrics.`latency_ms`",
        "orderByAsc": True,
        "selectedColumns": _VIEW_COLUMNS,
    }
    with store.open():
        experiment_id = store.experiment_id
        store.client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{sweep.id}", json.dumps(view))
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={sweep.id}"


def _check_port(port: int) -> None:
    try:
        socket.create_server((LOOPBACK_HOST, port)).close()
    except OverflowError:
        raise SlimError(f"Port {port} is not between 1 and 65535.") from None
    except OSError as error:
        problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened: {error.strerror}"
        raise SlimError(f"Port {port} {problem}. Pass another with --port.") from None


@contextmanager
def _run_server(database: Path, port: int, log_file: IO[str]) -> Iterator[subprocess.Popen[bytes]]:
    uri = to_sqlite_uri(database)
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        LOOPBACK_HOST,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    command += ["--backend-store-uri", uri, "--registry-store-uri", uri]
    command += ["--default-artifact-root", get_artifact_root(database), "--no-serve-artifacts"]
    command += ["--app-name", _APP_NAME]
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        ui_app.COLUMNS_VARIABLE: json.dumps(_VIEW_COLUMNS),
    }
    with tempfile.TemporaryDirectory() as plugin_directory:
        _write_plugin(Path(plugin_directory))
        search_paths = [plugin_directory, environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
        server = subprocess.Popen(
            command, cwd=database.parent, env=environment, stdout=log_file, stderr=log_file
        )
        try:
            yield server
        finally:
            _kill_process_tree(server.pid)


def _write_plugin(directory: Path) -> None:
    """Write `ui_app` as a distribution, so that MLflow finds it even if slimsweep is not installed."""
    shutil.copyfile(ui_app.__file__, directory / f"{_APP_NAME}.py")
    metadata_directory = directory / f"{_APP_NAME}-0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {_APP_NAME}\nVersion: 0\n")
    (metadata_directory / "entry_points.txt").write_text(
        f"[mlflow.app]\n{_APP_NAME} = {_APP_NAME}:create_app\n"
    )


def _kill_process_tree(pid: int) -> None:
    """Kill `pid` and its descendants: `mlflow server` has a worker process that would be orphaned."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()  # Prevent it from spawning a child after the children are listed.
        processes = [*parent.children(recursive=True), parent]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=2)


def _is_healthy(port: int) -> bool:
    # urllib would send the request through the user's HTTP proxy.
    with suppress(OSError), closing(http.client.HTTPConnection(LOOPBACK_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
