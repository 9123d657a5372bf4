"""Fixtures for synthetic sweep records, MLflow stores and a headless browser."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from slimcore.deployment_counts import BIN_COUNT, CountTables, pack_counts
from slimcore.results import (
    AccuracyMetrics,
    EpochMetrics,
    EvaluationResult,
    LatencyMeasurement,
    LayerChange,
    PruneReport,
)
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.sweep_directory import SweepDirectory

TARGET = "host CPU"


class RecordFactory:
    """Builds valid records with default field values, which keyword arguments override."""

    @staticmethod
    def create_sweep(**overrides):
        fields = {
            "id": uuid.uuid4().hex,
            "name": "ships",
            "created": 1.7e9,
            "task": "detect",
            "class_names": ("ship", "buoy"),
            "imgsz": 64,
            "model": "/models/best.pt",
            "model_digest": "ab" * 32,
            "data": "/data/ships/data.yaml",
            "data_digest": "cd" * 32,
            "images": {"train": 80, "val": 20, "test": 10},
            "trials": 4,
            "objectives": ("map50_95", "latency_ms"),
            "targets": (TARGET,),
            "experiment": "ships",
            "settings": {"finetune": {"epochs": 3}},
            "versions": {"slimsweep": "0.1.0"},
        }
        return SweepRecord(**fields | overrides)

    @staticmethod
    def create_timings(ms, baseline_ms=10.0):
        measurement = LatencyMeasurement(
            median_ms=ms,
            p95_ms=1.2 * ms,
            base_median_ms=baseline_ms,
            runs=50,
            device="Test CPU",
            runtime="onnxruntime 1.32",
            precision="fp32",
            threads=1,
        )
        return {TARGET: measurement}

    @staticmethod
    def create_curves(*losses):
        epochs = (
            EpochMetrics(epoch=i + 1, values={"box": loss, "lr": 0.01}) for i, loss in enumerate(losses)
        )
        return {"finetune": tuple(epochs)}

    @staticmethod
    def create_prune_report(**overrides):
        fields = {
            "measure": "flops",
            "ratio": 0.5,
            "ratio_reached": 0.52,
            "safe_gamma": 0.4,
            "safe_ratio": 0.9,
            "removed_gamma_share": 0.05,
            "layers": [LayerChange(name=f"model.{i}.conv", before=32, after=16) for i in range(3)],
        }
        return PruneReport(**fields | overrides)

    def create_trial(self, name, score=0.8, ms=10.0, *, classes=("ship", "buoy"), **overrides):
        val = AccuracyMetrics(
            map50=0.9,
            map50_95=score,
            per_class=tuple((class_name, score) for class_name in classes),
            folds=(score + ms / 1000, score - ms / 1000),
        )
        test = AccuracyMetrics(map50=0.9, map50_95=score - 0.02)
        fields = {
            "id": name,
            "status": "complete",
            "started": 1.7e9,
            "ended": 1.7e9 + 60,
            "measures": EvaluationResult(val=val, test=test, params=round(ms * 1e5), gflops=ms / 2),
            "timings": self.create_timings(ms),
        }
        if name != "base":
            settings = {"sparsity": 0.01, "schedule": "cosine", "ratio": round(1 - ms / 10, 2), "align": 8}
            fields |= {
                "settings": settings,
                "curves": self.create_curves(3, 2, 1),
                "prune": self.create_prune_report(),
            }
        return TrialRecord(**fields | overrides)

    def create_detector_trial(self, name, score, ms, classes, sizes=(), **overrides):
        """Create a trial with deployment counts.

        Args:
            classes: By name, the object count, the AP and the number of true positives by confidence.
                Each class also has 10 false positives at a confidence of 0.105.
            sizes: For the first few object sizes, the object count and the true positives at 0.905.
        """
        bins = CountTables(*(np.zeros((BIN_COUNT, count), int) for count in (len(classes), len(classes), 4)))
        for index, (_, _, true_positives) in enumerate(classes.values()):
            bins.false_positives[10, index] = 10
            for confidence, count in true_positives.items():
                bins.true_positives[int(confidence * BIN_COUNT), index] = count
        sizes = [*sizes, *[(0, 0)] * (4 - len(sizes))]
        bins.size_true_positives[90] = [count for _, count in sizes]
        counts = pack_counts(
            list(classes), [values[0] for values in classes.values()], [count for count, _ in sizes], bins
        )
        trial = self.create_trial(name, score, ms, **overrides)
        per_class = tuple((class_name, values[1]) for class_name, values in classes.items())
        val = trial.measures.val.model_copy(update={"per_class": per_class, "deployment_counts": counts})
        return trial.model_copy(update={"measures": trial.measures.model_copy(update={"val": val})})

    def create_unfinished_trial(self, name, status, **overrides):
        return self.create_trial(name, **{"status": status, "measures": None, "timings": {}} | overrides)

    def create_trials(self):
        """t001, t002 and the baseline are on the Pareto front. t001 dominates t003, and t004 failed."""
        return [
            self.create_trial("base", 0.80, 10),
            self.create_trial("t001", 0.79, 5),
            self.create_trial("t002", 0.75, 2),
            self.create_trial("t003", 0.77, 6),
            self.create_unfinished_trial("t004", "failed", reason="The loss became NaN."),
        ]


@pytest.fixture(scope="session")
def record_factory():
    return RecordFactory()


@pytest.fixture
def sweep_directory(tmp_path):
    return SweepDirectory(tmp_path / "sweep")


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory, record_factory):
    """A database created concurrently by three processes. Session-scoped: migrations take seconds."""
    directory = SweepDirectory(tmp_path_factory.mktemp("first") / "odd %41 #1? 船")
    directory.write_sweep(record_factory.create_sweep(experiment="first"))
    directory.write_trial(record_factory.create_trial("base"))
    script = """if True:
        import multiprocessing, sys
        from tracking.storage.sweep_directory import SweepDirectory
        from tracking.mlflow_backend.sync import MlflowSynchronizer
        directory = SweepDirectory(sys.argv[1])
        def sync_sweep():
            synchronizer = MlflowSynchronizer(directory, directory.read_sweep(), None)
            synchronizer.sync(directory.read_trials(), finished=True)
        processes = [multiprocessing.get_context("fork").Process(target=sync_sweep) for _ in range(3)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        sys.exit(any(process.exitcode for process in processes))
    """
    result = subprocess.run(
        [sys.executable, "-c", script, directory.root.path], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    return directory.local_directory / "mlflow.db"


@pytest.fixture
def mlflow_directory(sweep_directory, empty_database):
    """A sweep directory that already contains a migrated `mlflow.db`."""
    sweep_directory.local_directory.mkdir()
    shutil.copy(empty_database, sweep_directory.local_directory)
    return sweep_directory


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def free_port():
    return _find_free_port()


@pytest.fixture(scope="session")
def mlflow_server_uri(tmp_path_factory, empty_database):
    """The URI of a real MLflow server that serves artifacts and allows only the host 127.0.0.1."""
    server_directory = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, server_directory)
    address = f"127.0.0.1:{_find_free_port()}"
    options = f"--host 127.0.0.1 --port {address.split(':')[1]} --workers 1 --allowed-hosts 127.0.0.1:*"
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///mlflow.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with _run_process(
        command + options.split(), cwd=server_directory, env=environment, stdout=subprocess.DEVNULL
    ) as process:
        while not _is_healthy(f"http://{address}"):
            assert process.poll() is None
            time.sleep(0.2)
        yield f"http://{address}"


@contextmanager
def _run_process(command, **options):
    process = psutil.Popen(command, **options)
    try:
        yield process
    finally:
        for member in [*process.children(recursive=True), process]:
            member.kill()
        process.wait()


def _is_healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not on PATH")
    disabled_features = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in disabled_features)]
        yield playwright.chromium.launch(executable_path=executable, args=flags)
