import contextlib
import json
import math
import threading

import pytest

from slimcore.errors import SlimError
from slimcore.files import compute_sha256
from slimcore.latency import client, disturbance, exclusive_lock
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target
from slimcore.results import AccuracyMetrics, EvaluationResult
from slimcore.yolo.export import export_onnx
from slimcore.yolo.validation import evaluate_accuracy
from sweeps.latency.service import LatencyService
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository


@pytest.fixture
def directory(trained_model_and_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    # Other tests load the machine meanwhile. Disturbances are tested in test_service_repeats.py.
    monkeypatch.setattr(disturbance, "MAX_SLOWDOWN", math.inf)
    directory = SweepDirectory(tmp_path)
    for shape, imgsz in {"large": 256, "small": 32, "broken": 32}.items():
        path = tmp_path / get_file(shape)
        path.parent.mkdir(parents=True)
        export_onnx(trained_model_and_dataset[0].model, path, imgsz)
        manifest = {"file": get_file(shape), "sha256": compute_sha256(path)}
        (path.parents[1] / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / get_file("broken")).write_text("")
    for name, shape in {"base": "large", "t001": "broken", "t002": "small", "t003": "small"}.items():
        directory.write_trial(
            TrialRecord(id=name, status="complete", started=0, onnx=get_file(shape), shape=shape)
        )
    return directory


def get_file(shape):
    return f"stages/{shape}/attempt/model.onnx"


def create_service(directory, name="cpu", **target):
    return LatencyService(
        TrialRepository(directory), directory.root, name, TargetClient(Target(**target)), (32, 32)
    )


def test_each_architecture_is_measured_once_for_each_environment(directory):
    [failure] = create_service(directory).measure_remaining_models()
    assert failure.startswith("t001 has no latency on cpu.")
    assert "model.onnx is damaged" in failure
    _, _, first, second = directory.read_trials()
    measurement = first.timings["cpu"]
    assert measurement == second.timings["cpu"]
    assert measurement.median_ms <= measurement.p95_ms
    assert measurement.median_ms < measurement.base_median_ms
    assert create_service(directory).load_cached_measurements() == 0
    assert create_service(directory, threads=2).load_cached_measurements() == 3
    assert not any(trial.timings for trial in directory.read_trials())


def test_unreachable_target_delays_no_trial_and_is_measured_on_reconnect(directory, ssh_target, monkeypatch):
    monkeypatch.setattr("sweeps.latency.service.RECONNECT_INTERVAL_S", 0)
    monkeypatch.setattr("sweeps.latency.service.LATENCY_WAIT_TIMEOUT_S", 3600)
    service, waiting_trial = create_service(directory, "pi", **ssh_target.target), directory.read_trials()[2]
    assert service.measure_next_model()
    assert service.is_measurement_pending(waiting_trial)
    service.measure_next_model()
    ssh_target.stop()
    with pytest.raises(SlimError, match=r"Target 'pi' is unreachable.*Connection refused"):
        service.measure_next_model()
    assert not service.is_measurement_pending(waiting_trial)
    ssh_target.start()
    while service.measure_next_model():
        pass
    assert [trial.id for trial in directory.read_trials() if "pi" in trial.timings] == [
        "base",
        "t002",
        "t003",
    ]


def test_measure_next_model_prioritizes_pareto_candidates_and_skips_stopped_trials(directory):
    def create_scored_fields(name, accuracy, gflops):
        measures = EvaluationResult(val=AccuracyMetrics(map50=0, map50_95=accuracy), params=1, gflops=gflops)
        return {"id": name, "status": "complete", "measures": measures}

    others = [
        create_scored_fields("t001", 0.3, 2),
        {"id": "t002"},
        create_scored_fields("t003", 0.5, 1),
        {"id": "t004", "status": "stopped"},
    ]
    for fields in others:
        directory.write_trial(
            TrialRecord(
                **{"status": "running", **fields}, started=0, onnx=get_file("small"), shape=fields["id"]
            )
        )
    service, order = create_service(directory), []
    while service.measure_next_model():
        order += [trial.id for trial in directory.read_trials() if trial.timings and trial.id not in order]
    assert order == ["base", "t003", "t002", "t001"]


@pytest.fixture
def lock_name():
    """The locks of `cpu` are the whole machine's, and other tests take them meanwhile."""
    return "tested-lock_name"


def test_long_evaluation_yields_to_a_waiting_benchmark(trained_model_and_dataset, cpu, lock_name):
    benchmark_ran = threading.Event()

    def run_benchmark():
        with exclusive_lock.acquire_benchmark_lock(lock_name):
            benchmark_ran.set()

    with exclusive_lock.acquire_training_lock(lock_name):
        threading.Thread(target=run_benchmark).start()
        assert not benchmark_ran.wait(0.3)
        evaluate_accuracy(*trained_model_and_dataset, "val", cpu)
        assert benchmark_ran.is_set()


def test_benchmark_waits_for_running_steps_and_blocks_later_ones(lock_name):
    order = []

    def start_thread(lock, name):
        def acquire_and_record():
            with lock(lock_name):
                order.append(name)

        thread = threading.Thread(target=acquire_and_record)
        thread.start()
        thread.join(0.3)
        return thread

    with contextlib.ExitStack() as first_step:
        first_step.enter_context(exclusive_lock.acquire_training_lock(lock_name))
        start_thread(exclusive_lock.acquire_training_lock, "overlapping step").join()
        threads = [
            start_thread(exclusive_lock.acquire_benchmark_lock, "benchmark"),
            start_thread(exclusive_lock.acquire_training_lock, "later step"),
        ]
        order.append("first step ends")
    for thread in threads:
        thread.join()
    assert order == ["overlapping step", "first step ends", "benchmark", "later step"]
