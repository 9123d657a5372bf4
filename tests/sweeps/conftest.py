"""Real servers on loopback, for the tests of a cluster. Each is skipped if its program is missing."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def require_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH")


class DriverProcess(psutil.Popen):
    """A process whose output is kept, and whose progress a test waits for."""

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not (value := condition()):
            assert self.poll() is None, self.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return value


@pytest.fixture(scope="session")
def start_process():
    """Start Python, by default with the CLI. Processes that outlive the session are killed."""
    started = []

    def start_process(*arguments, program=("-m", "slimsweep"), **options):
        command = [sys.executable, "-P", *program, *map(str, arguments)]
        started.append(
            DriverProcess(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        )
        return started[-1]

    yield start_process
    for process in started:
        if process.poll() is None:
            process.kill()


class Server:
    def __init__(self, command, is_ready, log, **options):
        self._command, self._is_ready, self.log, self._options = (
            list(map(str, command)),
            is_ready,
            log,
            options,
        )

    def start(self):
        with self.log.open("w") as log:
            self._process = psutil.Popen(self._command, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                if self._is_ready(self):
                    return self
            assert self._process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.2)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()


def create_port_check(port):
    return lambda _: socket.create_connection(("127.0.0.1", port)).close() is None


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from pyarrow import fs

    weed, directory, port = require_program("weed"), tmp_path_factory.mktemp("s3"), find_free_port()
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    command = [weed, "server", f"-dir={directory}", "-ip=127.0.0.1", "-master.telemetry=false", "-s3"]
    command += [
        f"-s3.port={port}",
        "-s3.port.iceberg=0",
        "-master.raftHashicorp",
    ]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", f"-s3.port.grpc={find_free_port()}"]
    command += [
        f"-{part}.port{port_suffix}={find_free_port()}"
        for part in ("master", "volume", "filer")
        for port_suffix in ("", ".grpc")
    ]
    endpoint = f"http://127.0.0.1:{port}"

    def is_writable(server):
        create_port_check(port)(server)
        keys = {"access_key": key, "secret_key": secret, "region": "us-east-1"}
        filesystem = fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True, **keys)
        filesystem.create_dir("bucket")
        with filesystem.open_output_stream("bucket/ready") as stream:
            return stream.write(b"1" * 4096)

    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server = Server(command, is_writable, directory / "log", cwd=directory, env=os.environ | environment)
    server.environment = environment
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            yield server.start()
        finally:
            server.kill()


@pytest.fixture
def s3_uri(s3_server, monkeypatch):
    """A new directory on S3."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{secrets.token_hex(4)}/my sweep"


@pytest.fixture
def mlflow_on_postgres(tmp_path):
    initdb, postgres, database, port = (
        require_program("initdb"),
        require_program("postgres"),
        find_free_port(),
        find_free_port(),
    )
    user = {"user": "nobody"} if os.getuid() == 0 else {}
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, contextlib.ExitStack() as stack:
        if user:
            shutil.chown(directory, **user)
        subprocess.run([initdb, "-NA", "trust", "-U", "test", directory], check=True, cwd=directory, **user)
        command = [postgres, "-FD", directory, "-h", "127.0.0.1", "-p", database, "-k", directory]
        store = Server(
            command,
            lambda server: "ready to accept" in server.log.read_text(),
            tmp_path / "pg",
            cwd=directory,
            **user,
        )
        stack.callback(store.start().kill)
        command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
        command += ["--backend-store-uri", f"postgresql+psycopg2://test@127.0.0.1:{database}/postgres"]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        server = Server(
            command, create_port_check(port), tmp_path / "mlflow.log", cwd=tmp_path, env=environment
        )
        server.uri = f"http://127.0.0.1:{port}"
        stack.callback(server.start().kill)
        yield server


# `ray start` lets a node join only a cluster that listens on every interface.
NODE_SCRIPT = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, cpus, gpus = sys.argv[1:]
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
sizes = {"num_cpus": int(cpus), "num_gpus": int(gpus), "object_store_memory": 200_000_000}
node = Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", **ports, **sizes), head=False)
print("joined")
signal.pause()
"""


FAKE_HEAD_NODE_ID = "f" * 51 + "00000"
AUTOSCALER_COMMAND_KEYS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)


class RayCluster:
    """Ray nodes with their own homes and caches."""

    def __init__(self, directory, stack):
        self.directory, self._stack = directory, stack
        self.address, self.dashboard = f"127.0.0.1:{find_free_port()}", find_free_port()

    def start_autoscaling(self, **resources):
        """Start Ray's autoscaler, which launches up to two local processes as nodes with `resources`."""
        worker = {"resources": resources | {"object_store_memory": 200_000_000}, "max_workers": 2}
        node_types = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, "worker": worker}
        # As an external provider, because Ray's wheel lacks the defaults that go with its own name.
        provider = {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": self.address,
            "disable_node_updaters": True,
            "launch_multiple": True,
        }
        config = {
            "cluster_name": "test",
            "provider": provider,
            "available_node_types": {
                name: node_type | {"node_config": {}} for name, node_type in node_types.items()
            },
            "head_node_type": "ray.head.default",
            "max_workers": 2,
            "cluster_synced_files": [],
            **{name: {} for name in ("auth", "file_mounts")},
            **{f"{name}_commands": [] for name in AUTOSCALER_COMMAND_KEYS},
        }
        (self.directory / "autoscaler.yaml").write_text(json.dumps(config))
        environment = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        environment |= {
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        }
        with mock.patch.dict(os.environ, environment):
            return self.start_head(
                "--include-dashboard=false", f"--autoscaling-config={self.directory}/autoscaler.yaml"
            )

    def start_head(self, *flags):
        system_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            "--head",
            "--block",
            "--num-cpus=0",
            *flags,
        ]
        command += [f"--port={self.address.partition(':')[2]}", f"--dashboard-port={self.dashboard}"]
        command += [
            f"--temp-dir={self.directory}/ray",
            f"--system-config={json.dumps(system_config)}",
            "--disable-usage-stats",
        ]
        command += ["--node-ip-address=127.0.0.1", "--object-store-memory=200000000", "--min-worker-port=0"]
        command += ["--max-worker-port=0", f"--dashboard-agent-listen-port={find_free_port()}"]
        return self._start_node("head", [*command, f"--ray-client-server-port={find_free_port()}"], "--block")

    def add_node(self, name, cpus, gpus=0, hidden=None):
        """As root, the node cannot see what is in the directory `hidden`."""
        unshare_prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        command = [sys.executable, "-c", NODE_SCRIPT, self.address, cpus, gpus]
        return self._start_node(
            name, [*unshare_prefix, *command] if hidden and not os.getuid() else command, "joined"
        )

    def _start_node(self, name, command, ready_message):
        home = self.directory / name
        home.mkdir()
        # With this file, the head does not ask the cloud's metadata addresses where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "PYTHONUNBUFFERED": "1"}
        node = Server(
            command,
            lambda server: ready_message in server.log.read_text(),
            home / "log",
            cwd=home,
            env=environment,
        )
        self._stack.callback(node.kill)
        return node.start()


@pytest.fixture
def ray_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory,
        contextlib.ExitStack() as stack,
    ):
        yield RayCluster(Path(directory), stack)
