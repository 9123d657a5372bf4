"""Shared fixtures, and the assignment of tests to tiers and to processes.

`--fast` runs every test that is not `slow`, with Ray made unimportable. A test is `slow` if it is marked
`slow` or `starts_ray`, uses one of `SLOW_FIXTURES`, or is in one of `SLOW_DIRECTORIES`. A module that
imports Ray must set one of the two marks in its `pytestmark`, so that `--fast` does not import it.
"""

import ast
import copy
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import slimcore  # noqa: F401 (it sets environment variables that libraries read on import)
from slimcore.data.dataset import Dataset
from slimcore.data.synthetic import generate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# In a shell's background job SIGINT is ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

TESTS_DIRECTORY = Path(__file__).parent
SLOW_FIXTURES = {
    "browser",
    "build_stock_model",
    "cpu",
    "empty_database",
    "fixtures_directory",
    "get_dataset_path",
    "run_cli",
    "s3_server",
    "ssh_target",
    "start_process",
}
"""These build or run a network, or start a process. Fixtures that depend on them are slow too."""
SLOW_DIRECTORIES = [
    "slimcore/export",
    "slimcore/latency",
    "slimcore/training",
    "slimcore/yolo",
    "stored",
    "tracking/mlflow_backend",
]
"""Most tests in these run a network, an inference runtime or MLflow."""
MAX_CORES_VARIABLE = "LOKY_MAX_CPU_COUNT"
SSHD = shutil.which("sshd", path="/usr/sbin")
SMALL_MODEL = TESTS_DIRECTORY.parent / "sweeps" / "demo-model.yaml"
SHORT_BENCHMARK_CLI = (str(TESTS_DIRECTORY / "short_benchmark_cli.py"),)
"""A `program` for `run_cli` and `start_process`."""


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Deselect slow tests, and make `import ray` fail.")


def pytest_configure(config):
    # The tests' sweeps must not log to the developer's own server.
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    config.addinivalue_line("markers", "slow: is deselected by --fast")
    config.addinivalue_line("markers", "starts_ray: is slow, uses all cores and runs in the one Ray group")
    if config.getoption("fast"):
        stub_directory, patch = str(TESTS_DIRECTORY / "ray_stub"), pytest.MonkeyPatch()
        patch.syspath_prepend(stub_directory)
        patch.setenv("PYTHONPATH", stub_directory, prepend=os.pathsep)
        config.add_cleanup(patch.undo)


def is_slow_module(path):
    """Return whether every test in the module at `path` is slow, without importing the module."""
    if any(path.is_relative_to(TESTS_DIRECTORY / directory) for directory in SLOW_DIRECTORIES):
        return True
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "pytestmark":
            return bool(re.search(r"mark\.(slow|starts_ray)\b", ast.unparse(statement.value)))
    return False


def pytest_ignore_collect(collection_path, config):
    if config.getoption("fast") and collection_path.match("test_*.py") and is_slow_module(collection_path):
        return True
    return None


def starts_ray(item):
    return item.get_closest_marker("starts_ray") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Apply the `slow` mark, and group the tests for xdist.

    The Ray tests take longest, so they are one group that starts first. Every other module is its own
    group, so that its module-scoped fixtures are set up once.
    """
    slow_paths = {path for path in {item.path for item in items} if is_slow_module(path)}
    items.sort(key=starts_ray, reverse=True)
    for item in items:
        group = "ray" if starts_ray(item) else item.path.relative_to(TESTS_DIRECTORY).as_posix()
        item.add_marker(pytest.mark.xdist_group(group))
        if starts_ray(item) or item.path in slow_paths or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Limit each test to one core, except for sweeps, which divide all the cores among their trials.

    If two xdist processes both train on two cores, each is eight times slower than on one.
    """
    import torch

    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        if not starts_ray(item):
            patch.setenv(MAX_CORES_VARIABLE, "1")
        return (yield)


@pytest.fixture(scope="session")
def fixtures_directory():
    """The directory of real datasets and trained models, which is outside the repository."""
    if not os.environ.get("SLIMSWEEP_FIXTURES"):
        pytest.skip("SLIMSWEEP_FIXTURES is not set")
    return Path(os.environ["SLIMSWEEP_FIXTURES"])


@pytest.fixture(scope="session")
def cpu():
    from slimcore.hardware import Hardware

    return Hardware.acquire("cpu", 1)


@pytest.fixture(scope="session")
def get_dataset_path(tmp_path_factory):
    """Return a function from a task to the path of a small synthetic dataset, which is cached."""
    paths = {}

    def get_dataset_path(task):
        if task not in paths:
            paths[task] = generate(tmp_path_factory.mktemp(task), task=task, train=96, val=32, test=16)
        return paths[task]

    return get_dataset_path


@pytest.fixture(scope="session")
def trained_checkpoint_path(get_dataset_path, tmp_path_factory, worker_id):
    """A small detector trained on the synthetic dataset. The xdist processes share one training run."""
    import slimsweep

    process_directory = tmp_path_factory.getbasetemp()
    shared_path = (process_directory if worker_id == "master" else process_directory.parent) / "trained.pt"
    with FileLock(f"{shared_path}.lock"), pytest.MonkeyPatch.context() as patch:
        if not shared_path.exists():
            patch.setenv(MAX_CORES_VARIABLE, "1")
            temporary_path = process_directory / "first.pt"
            result = slimsweep.finetune(
                SMALL_MODEL,
                get_dataset_path("detect"),
                temporary_path,
                imgsz=64,
                epochs=50,
                lr=0.005,
                device="cpu",
            )
            assert result.val.map50 > 0.7
            temporary_path.rename(shared_path)
    return shutil.copy(shared_path, tmp_path_factory.mktemp("trained") / "best.pt")


@pytest.fixture
def trained_model_and_dataset(trained_checkpoint_path, get_dataset_path):
    """The loaded checkpoint of `trained_checkpoint_path`, and its dataset."""
    from slimcore.api import load_model_and_dataset

    return load_model_and_dataset(
        trained_checkpoint_path, get_dataset_path("detect"), imgsz=None, trust_model=False
    )


@pytest.fixture(scope="session")
def build_stock_model():
    """Return a function that builds a stock model with random weights, where every channel matters."""
    import torch

    from slimcore.yolo import blocks
    from slimcore.yolo.architecture import Architecture

    cache = {}

    def build_checkpoint(name):
        architecture = Architecture.from_file(Path(f"{name}.yaml"))
        task = architecture.dataset_requirements.task
        dataset = Dataset(
            source=Path("data.yaml"),
            root=Path(),
            task=task,
            names={0: "0-block", 1: "1-disc"},
            splits={},
            digest="",
            kpt_shape=(3, 3) if task == "pose" else None,
        )
        checkpoint = architecture.build_model(dataset, imgsz=64)
        for norm in checkpoint.model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.weight.data.uniform_(0.2, 0.6)
                norm.bias.data.normal_(0, 0.3)
                norm.momentum = 1.0
        # Without calibrated BatchNorm statistics the activations vanish, and wrong pruning would pass.
        with torch.no_grad():
            checkpoint.model.train()(torch.rand(8, *blocks.create_probe_image(checkpoint.model).shape[1:]))
        for norm in checkpoint.model.eval().modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 0.03
        return checkpoint

    def build_stock_model(name):
        if name not in cache:
            if len(cache) > 3:
                cache.pop(next(iter(cache)))
            cache[name] = build_checkpoint(name)
        return copy.deepcopy(cache[name])

    return build_stock_model


@pytest.fixture(scope="session")
def compute_outputs():
    """Return a function that lists a model's outputs for a fixed batch, including training-only ones."""
    import torch

    from slimcore.yolo import blocks

    def compute_outputs(model):
        images = torch.rand(
            2, *blocks.create_probe_image(model).shape[1:], generator=torch.Generator().manual_seed(0)
        )
        # In float32, a deep random network amplifies rounding errors enough to hide a small bug.
        float64_model = copy.deepcopy(model).double()
        with blocks.enable_all_branches(float64_model):
            return blocks.list_prediction_tensors(float64_model(images.double()))

    return compute_outputs


@pytest.fixture(scope="session")
def run_cli():
    """Return a function that runs the CLI in a subprocess, and asserts its exit `status`."""

    def run_cli(*arguments, status=0, program=("-m", "slimsweep"), **options):
        process = subprocess.run(
            [sys.executable, "-P", *program, *map(str, arguments)],
            capture_output=True,
            text=True,
            **options,
        )
        assert process.returncode == status, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_cli


class SshTarget:
    """A real sshd on loopback, with the host alias `board` in a temporary SSH configuration."""

    def __init__(self, directory):
        self.directory = directory
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (directory / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {directory}/host\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {directory}/user.pub\nPasswordAuthentication no\n"
        )
        (directory / "known_hosts").write_text(
            f"[127.0.0.1]:{self.port} {(directory / 'host.pub').read_text()}"
        )
        (directory / "config").write_text(
            f"Host board\nHostName 127.0.0.1\nPort {self.port}\nIdentityFile {directory}/user\n"
            f"UserKnownHostsFile {directory}/known_hosts\n"
        )
        # ssh reads the real user's configuration, regardless of HOME.
        self.write_script("ssh", f'exec {shutil.which("ssh")} -F {directory}/config "$@"')
        # The target's Python has ONNX Runtime but not slimsweep, and its login prints a banner.
        (directory / "site").mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if package.name in {"numpy", "numpy.libs", "onnxruntime"}:
                (directory / "site" / package.name).symlink_to(package)
        variables = f"PATH={directory}:$PATH PYTHONPATH={directory}/site"
        script = f'printf Welcome; {variables} exec {sys.executable} -S "$@"'
        self.target = {"ssh": "board", "python": str(self.write_script("its own; python", script))}

    def write_script(self, name, text):
        (self.directory / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.directory / name).chmod(0o755)
        return self.directory / name

    def start(self):
        self._sshd = subprocess.Popen(
            [SSHD, "-De", "-f", self.directory / "sshd_config"], stderr=subprocess.PIPE
        )
        assert b"listening" in self._sshd.stderr.readline()

    def stop(self):
        self._sshd.kill()
        self._sshd.wait()
        self._sshd.stderr.close()


@pytest.fixture
def ssh_target(tmp_path_factory, monkeypatch):
    if not SSHD or (os.getuid() == 0 and not Path("/run/sshd").is_dir()):
        pytest.skip("needs OpenSSH's server, and as root the directory /run/sshd")
    target = SshTarget(tmp_path_factory.mktemp("board"))
    monkeypatch.setenv("PATH", f"{target.directory}:{os.environ['PATH']}")
    target.start()
    yield target
    target.stop()
