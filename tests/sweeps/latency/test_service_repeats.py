"""Repeats of disturbed measurements, on a target whose load is scripted."""

import hashlib
import itertools
import json
from types import SimpleNamespace

import pytest

from slimcore.latency.agent.samples import LatencySamples
from slimcore.latency.client import TargetClient
from slimcore.latency.disturbance import MAX_ATTEMPTS
from slimcore.latency.target import Target
from slimcore.results import AccuracyMetrics, BenchmarkEnvironment, EvaluationResult
from sweeps.latency.service import MAX_ROUNDS, LatencyService
from sweeps.search.screening import check_constraints, check_speedup
from tracking.analysis.latency_drift import get_baseline_latency, normalize_latency
from tracking.limits import Limits
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

TRUE_MS = {"base": 4.0, "t001": 2.0, "t002": 1.0}
# For the baseline and the model: the factors on wall time and on CPU time.
IDLE = ((1, 1), (1, 1))
DRIFT = ((1.2, 1.2), (1.2, 1.2))
SLOW_BASELINE = ((2.2, 2.2), (1, 1))
SLOW_MACHINE = ((2, 2), (2, 2))
PREEMPTED_BASELINE = ((2.2, 1), (1, 1))
PREEMPTED_MODEL = ((1, 1), (2.2, 1))
PREEMPTED = ((3, 1), (3, 1))
DISTURBANCES = [SLOW_BASELINE, SLOW_MACHINE, PREEMPTED_BASELINE, PREEMPTED_MODEL, PREEMPTED]


class ScriptedClient(TargetClient):
    """A model's file holds its true latency. Each measurement takes the next load, and the last one lasts."""

    conditions = BenchmarkEnvironment(device="fake", runtime="fake", precision="fp32", threads=1)

    def __init__(self, *loads):
        super().__init__(Target())
        self.set_loads(*loads)

    def set_loads(self, *loads):
        self._loads, self.measurement_count = itertools.chain(loads, itertools.repeat(loads[-1])), 0

    def convert_model(self, path):
        return float(path.read_text())

    def collect_samples(self, models):
        self.measurement_count += 1
        return [
            LatencySamples([true_ms * wall] * 20, [true_ms * cpu] * 20)
            for true_ms, (wall, cpu) in zip(models, next(self._loads), strict=False)
        ]


@pytest.fixture
def repository(tmp_path):
    repository = TrialRepository(SweepDirectory(tmp_path))
    for name, true_ms in TRUE_MS.items():
        file, content = f"stages/{name}/attempt/model.onnx", str(true_ms).encode()
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_bytes(content)
        manifest = {"file": file, "sha256": hashlib.sha256(content).hexdigest()}
        (tmp_path / f"stages/{name}/manifest.json").write_text(json.dumps(manifest))
        measures = EvaluationResult(val=AccuracyMetrics(map50=0.5, map50_95=0.5), params=1, gflops=1)
        repository.save_trial(
            TrialRecord(id=name, status="complete", started=0, onnx=file, shape=name, measures=measures)
        )
    return repository


@pytest.fixture
def create_service(repository, tmp_path):
    def create_service(client, remeasure=False):
        service = LatencyService(repository, SweepDirectory(tmp_path).root, "cpu", client, (32, 32))
        service.load_cached_measurements(remeasure=remeasure)
        return service

    return create_service


def measure_pending_models(service):
    while service.measure_next_model():
        pass


def get_metric(repository, name="latency_ms"):
    baseline_ms = get_baseline_latency(repository.list_trials(), "cpu")
    return {
        t.id: normalize_latency(t.timings["cpu"], baseline_ms)[name]
        for t in repository.list_trials()
        if t.timings
    }


@pytest.mark.parametrize("load", DISTURBANCES)
def test_a_disturbed_measurement_is_repeated_before_it_is_stored(repository, create_service, load):
    service = create_service(client := ScriptedClient(IDLE, load, load, IDLE))
    while service.measure_next_model():
        assert get_metric(repository).items() <= TRUE_MS.items()
    assert (get_metric(repository), client.measurement_count) == (TRUE_MS, 5)


@pytest.mark.parametrize(("round_duration_s", "expected"), [(4, True), (6, False)])
def test_trial_waits_only_if_the_backlog_fits_in_the_timeout(
    repository, create_service, monkeypatch, round_duration_s, expected
):
    clock = SimpleNamespace(monotonic=itertools.count(0, round_duration_s).__next__)
    monkeypatch.setattr("sweeps.latency.service.time", clock)
    service = create_service(ScriptedClient(IDLE))
    service.measure_next_model()
    assert service.is_measurement_pending(repository["t002"]) == expected


def test_restarted_trial_gets_the_cached_measurement_of_its_architecture(repository, create_service):
    service = create_service(client := ScriptedClient(IDLE))
    measure_pending_models(service)
    repository.update_trial("t001", timings={})
    service.request_measurement("t001")
    assert not service.is_measurement_pending(repository["t001"])
    assert (get_metric(repository), client.measurement_count) == (TRUE_MS, len(TRUE_MS))


def test_remeasuring_repeats_a_final_disturbed_measurement_while_filling_a_gap(repository, create_service):
    create_service(ScriptedClient(PREEMPTED)).measure_remaining_models()
    repository.set_latency("t002", "cpu", None)
    create_service(ScriptedClient(IDLE), remeasure=True).measure_remaining_models()
    assert get_metric(repository) == TRUE_MS


def test_drift_is_not_repeated(create_service):
    assert create_service(client := ScriptedClient(IDLE, DRIFT, IDLE)).measure_remaining_models() == []
    assert client.measurement_count == len(TRUE_MS)


@pytest.mark.parametrize("load", DISTURBANCES)
def test_the_first_measurements_are_repeated_when_a_later_one_is_faster(repository, create_service, load):
    measure_pending_models(create_service(ScriptedClient(load, load, IDLE)))
    assert get_metric(repository) == TRUE_MS
    assert {trial.timings["cpu"].base_median_ms for trial in repository.list_trials()} == {TRUE_MS["base"]}


@pytest.mark.parametrize("load", DISTURBANCES)
def test_load_from_trials_delays_none_and_is_remeasured_after_them(repository, create_service, load):
    service = create_service(client := ScriptedClient(IDLE, load))
    measure_pending_models(service)
    assert client.measurement_count == 1 + MAX_ATTEMPTS + 1
    for trial in repository.list_trials()[1:]:
        assert not service.is_measurement_pending(trial)
        assert get_metric(repository).get(trial.id, TRUE_MS[trial.id]) >= TRUE_MS[trial.id]
        limits = Limits(max_latency_ms=TRUE_MS[trial.id])
        assert check_constraints(trial, {"cpu": TRUE_MS["base"]}, limits, "cpu") is None
        assert check_speedup(trial, ["cpu"], {}) is None
    client.set_loads(IDLE)
    assert service.measure_remaining_models() == []
    assert (get_metric(repository), service.describe_disturbed_trials()) == (TRUE_MS, None)


def test_a_preempted_measurement_is_withheld_while_it_can_still_be_repeated(
    repository, create_service, caplog
):
    caplog.set_level("INFO", logger="sweeps.latency.service")
    measure_pending_models(create_service(ScriptedClient(IDLE, PREEMPTED_MODEL)))
    assert set(get_metric(repository)) == {"base"}
    assert [message.partition(", because other load")[0] for message in caplog.messages] == [
        "t001 has no latency on cpu yet",
        "t002 has no latency on cpu yet",
    ]


def test_every_model_is_measured_again_on_a_machine_that_stays_slower(repository, create_service):
    service = create_service(ScriptedClient(IDLE, IDLE, SLOW_MACHINE))
    measure_pending_models(service)
    assert (service.measure_remaining_models(), service.describe_disturbed_trials()) == ([], None)
    assert get_metric(repository) == {name: 2 * true_ms for name, true_ms in TRUE_MS.items()}
    assert get_metric(repository, "speedup") == {"base": 1, "t001": 2, "t002": 4}


def test_load_that_ends_during_that_check_replaces_no_measurement(repository, create_service):
    service = create_service(ScriptedClient(IDLE, IDLE, *[SLOW_MACHINE] * (MAX_ATTEMPTS + 1), IDLE))
    assert service.measure_remaining_models() == []
    assert get_metric(repository) == TRUE_MS


def test_endless_load_gives_upper_bounds_and_a_warning_after_bounded_repeats(repository, create_service):
    service = create_service(client := ScriptedClient(PREEMPTED))
    measure_pending_models(service)
    assert service.measure_remaining_models() == []
    assert client.measurement_count <= 2 * MAX_ROUNDS * MAX_ATTEMPTS * len(TRUE_MS)
    assert get_metric(repository) == {name: 3 * true_ms for name, true_ms in TRUE_MS.items()}
    assert "base, t001, t002" in service.describe_disturbed_trials()

    client.set_loads(IDLE)
    create_service(client).measure_remaining_models()
    assert client.measurement_count == 0
    create_service(client, remeasure=True).measure_remaining_models()
    assert get_metric(repository) == TRUE_MS


def test_remeasuring_under_load_keeps_the_undisturbed_measurements(repository, create_service):
    create_service(ScriptedClient(IDLE)).measure_remaining_models()
    create_service(ScriptedClient(PREEMPTED), remeasure=True).measure_remaining_models()
    assert get_metric(repository) == TRUE_MS


def test_resuming_repeats_only_the_stored_measurements_that_were_disturbed(repository, create_service):
    create_service(ScriptedClient(IDLE)).measure_remaining_models()
    repository.set_latency(
        "t001", "cpu", repository["t001"].timings["cpu"].model_copy(update={"base_median_ms": 9})
    )
    create_service(client := ScriptedClient(IDLE)).measure_remaining_models()
    assert (repository["t001"].timings["cpu"].base_median_ms, client.measurement_count) == (
        TRUE_MS["base"],
        1,
    )
