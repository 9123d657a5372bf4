"""The controller in process, with a fake pipeline, clock, search, target and storage."""

import dataclasses
import logging
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from slimcore.results import (
    AccuracyMetrics,
    EpochMetrics,
    EvaluationResult,
    LatencyMeasurement,
    ModelSize,
    PruneReport,
)
from sweeps.execution.controller import (
    MAX_CONSECUTIVE_FAILURES,
    MAX_WORKER_RETRIES,
    Decision,
    TrialController,
)
from sweeps.latency.service import LATENCY_WAIT_TIMEOUT_S
from sweeps.pipeline import events
from sweeps.pipeline.cache import BaselineAnalysis
from sweeps.planning.deadline import Deadline
from sweeps.search.early_stopping import EarlyStoppingPolicy
from tracking.limits import Limits
from tracking.records import StopReason
from tracking.storage.path import StorageError
from tracking.storage.trial_repository import TrialRepository

EPOCH_COUNT = 8
RUNG_EPOCHS = (2, 4)
BASELINE_MS = 10.0
ENVIRONMENT = {"device": "fake", "runtime": "fake", "precision": "fp32", "threads": 1}


class FakeClock:
    now = 0.0

    def time(self):
        return self.now

    monotonic = time


class FakeDirectory:
    """Keeps every write, and fails while `is_down`."""

    def __init__(self):
        self.records, self.writes, self.is_down = {}, [], False

    def read_trials(self):
        return list(self.records.values())

    def write_trial(self, record):
        if self.is_down:
            raise StorageError("The storage is down.")
        self.records[record.id] = record
        self.writes.append(record)


class FakeSearch:
    is_exhausted = False

    def __init__(self, baseline, ratios):
        self._baseline, self._ratios, self._get_record = baseline, ratios, None

    def is_ready(self):
        return self._baseline.status == "complete"

    def tell(self, record):
        if record.id == "base":
            self._baseline = record

    def suggest_settings(self, trial_id):
        return {"ratio": self._ratios(trial_id)}

    def needs_new_settings(self, record):
        return False

    def refresh_trials(self, get_record):
        self._get_record = get_record

    def suggest_extension(self, trial_id):
        return self._get_record("t001")


class FakeLatencyService:
    """Measures a requested model only when a test calls `measure_model`."""

    conversion_key = None

    def __init__(self, repository):
        self._repository, self.requested_ids, self.is_reachable = repository, [], True

    def request_measurement(self, trial_id):
        self.requested_ids.append(trial_id)

    def is_measurement_pending(self, record):
        return self.is_reachable and "cpu" not in record.timings

    def measure_model(self, trial_id):
        self.requested_ids.remove(trial_id)
        record = self._repository[trial_id]
        if record.onnx:
            latency_ms = get_latency_ms(record.settings)
            measurement = LatencyMeasurement(
                median_ms=latency_ms, p95_ms=latency_ms, base_median_ms=BASELINE_MS, runs=1, **ENVIRONMENT
            )
            self._repository.set_latency(trial_id, "cpu", measurement)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordingPolicy(EarlyStoppingPolicy):
    """The real rules. It counts the checks of each input."""

    rung_checks: Counter = dataclasses.field(default_factory=Counter)
    model_checks: Counter = dataclasses.field(default_factory=Counter)

    def check_rung(self, trial, trials, epoch):
        self.rung_checks[trial.id, epoch] += 1
        return super().check_rung(trial, trials, epoch)

    def check_pruned_model(self, trial, baseline_latencies):
        self.model_checks[trial.id, trial.started, "cpu" in trial.timings, baseline_latencies["cpu"]] += 1
        return super().check_pruned_model(trial, baseline_latencies)


def get_latency_ms(settings):
    """Below a ratio of 0.1, a pruned model is slower than the baseline."""
    return BASELINE_MS * (1.1 - settings["ratio"]) if "ratio" in settings else BASELINE_MS


def run_fake_pipeline(spec, saved_epoch_counts):
    """Yield a trial's events. Fine-tuning resumes from `saved_epoch_counts`, and saves every third epoch."""
    trial = {"trial_id": spec.id}
    size, score = ModelSize(params=1000, gflops=1), random.Random(spec.id).uniform(0.3, 0.6)
    yield events.BaselineAnalyzed(analysis=BaselineAnalysis(batch=2, gamma=1, unneeded=None), **trial)
    if spec.is_searched:
        yield events.StageStarted(stage="prune", **trial)
        report = PruneReport(
            measure="flops", ratio_reached=spec.settings["ratio"], safe_gamma=0, safe_ratio=0, layers=()
        )
        yield events.ModelPruned(report=report, file="pruned.pt", layer_times=None, **trial)
    yield events.ModelExported(file=f"{spec.id}.onnx", shape=spec.id, imgsz=spec.imgsz, size=size, **trial)
    if spec.is_searched:
        yield events.StageStarted(stage="finetune", **trial)
        epoch_count, unreported = spec.draft_epochs or EPOCH_COUNT, ()
        for epoch in range(1, epoch_count + 1):
            unreported += (EpochMetrics(epoch=epoch, values={"map50_95": score * epoch / EPOCH_COUNT}),)
            if epoch <= saved_epoch_counts[spec.id]:
                continue
            if epoch % 3 == 0:
                saved_epoch_counts[spec.id] = epoch
            yield events.EpochCompleted(
                stage="finetune", progress=epoch / epoch_count, epochs=unreported, **trial
            )
            unreported = ()
    yield events.DurationsMeasured(seconds={"measure": 1.0}, **trial)
    measures = EvaluationResult(val=AccuracyMetrics(map50=score, map50_95=score), **size.model_dump())
    yield events.TrialCompleted(measures=measures, weights=f"{spec.id}.pt", **trial)


class Simulation:
    """A sweep's persistent state, and the driver that `start_driver` last created."""

    def __init__(self, ratios=lambda trial_id: 0.5):
        self.directory, self.clock, self.saved_epoch_counts = FakeDirectory(), FakeClock(), Counter()
        self._ratios = ratios

    @property
    def records(self):
        return self.directory.records

    def start_driver(
        self,
        trial_count,
        *,
        draft_count=0,
        references=None,
        shapes=(),
        extend_pick=False,
        baseline_error=None,
        **limits,
    ):
        repository = TrialRepository(self.directory)
        self.latency = FakeLatencyService(repository)
        self.policy = RecordingPolicy(
            limits=Limits(**limits), targets=("cpu",), requires_speedup=True, rung_epochs=RUNG_EPOCHS
        )
        self.pipelines = {}
        self.controller = TrialController(
            repository,
            SimpleNamespace(trials=trial_count, drafts=draft_count, draft_epochs=2),
            references=references or {},
            resized_shapes=shapes,
            should_extend_pick=extend_pick,
            policy=self.policy,
            deadline=Deadline(None),
            latency_services=[self.latency],
            create_search=lambda _: FakeSearch(repository["base"], self._ratios),
            diagnose_baseline=lambda record: baseline_error if record.measures else None,
            report_progress=lambda _: None,
            clock=self.clock,
        )
        return self.controller

    def start_trial(self):
        self.clock.now += 0.001
        spec = self.controller.create_next_trial()
        if spec:
            assert spec.id not in self.pipelines
            self.pipelines[spec.id] = run_fake_pipeline(spec, self.saved_epoch_counts)
        return spec and spec.id

    def advance_trial(self, trial_id):
        decision = self.controller.handle_event(next(self.pipelines[trial_id]))
        if decision is Decision.STOP:
            del self.pipelines[trial_id]
        return decision

    def run_until_blocked(self, trial_id):
        while (decision := self.advance_trial(trial_id)) is Decision.CONTINUE:
            pass
        return decision

    def run_trial(self):
        """Run the next trial to its end, and measure its latency as soon as it is requested."""
        trial_id = self.start_trial()
        while trial_id in self.pipelines:
            self.advance_trial(trial_id)
            if trial_id in self.latency.requested_ids:
                self.latency.measure_model(trial_id)
                self.controller.release_waiting_trials()
        return self.records[trial_id]


@pytest.fixture
def simulation():
    return Simulation()


def run_random_driver(simulation, rng, slot_count, *, kill_probability):
    """Interleave workers, measurements and faults at random. Return False if the driver was killed."""
    controller, waiting_since = simulation.controller, {}
    for _ in range(20_000):
        if not simulation.pipelines and not controller.has_pending_trials():
            return True
        if rng.random() < kill_probability:
            return False
        simulation.clock.now += rng.choice([0.01, 0.1, 2])
        while len(simulation.pipelines) < slot_count and (trial_id := simulation.start_trial()):
            assert trial_id == "base" or simulation.records["base"].status == "complete"
        if simulation.latency.requested_ids and rng.random() < 0.08:
            simulation.latency.measure_model(rng.choice(simulation.latency.requested_ids))

        for trial_id in controller.release_waiting_trials():
            del waiting_since[trial_id]
        for trial_id, start_time in waiting_since.items():
            assert "cpu" not in simulation.records[trial_id].timings
            assert simulation.clock.now <= start_time + LATENCY_WAIT_TIMEOUT_S

        trial_id = rng.choice(sorted(simulation.pipelines))
        fault = rng.random()
        if trial_id != "base" and fault < 0.025:
            if fault < 0.02 or trial_id in waiting_since:
                controller.handle_worker_failure(trial_id, "its worker died")
            else:
                controller.handle_event(events.TrialFailed(trial_id=trial_id, reason="NaN"))
            del simulation.pipelines[trial_id]
            waiting_since.pop(trial_id, None)
        elif trial_id not in waiting_since:
            record = simulation.records[trial_id]
            decision = simulation.advance_trial(trial_id)
            if decision is Decision.WAIT:
                waiting_since[trial_id] = simulation.clock.now
            elif decision is Decision.STOP:
                assert simulation.records[trial_id].status in ("complete", "stopped")
            elif record.is_searched and record.timings and get_latency_ms(record.settings) >= BASELINE_MS:
                # A model that is known to be too slow goes on only if its fine-tuning is over.
                assert len(controller.get_record(trial_id).curves["finetune"]) == (
                    record.draft or EPOCH_COUNT
                )

        # Duplicate and late messages about an ended trial change nothing.
        ended_records = [record for record in simulation.records.values() if record.ended]
        if ended_ids := sorted({record.id for record in ended_records} - set(simulation.pipelines)):
            ended_id, write_count = rng.choice(ended_ids), len(simulation.directory.writes)
            assert (
                controller.handle_event(events.TrialFailed(trial_id=ended_id, reason="late")) is Decision.STOP
            )
            controller.handle_worker_failure(ended_id, "late")
            assert len(simulation.directory.writes) == write_count
    raise AssertionError("The sweep does not end.")


@pytest.mark.parametrize("seed", range(60))
def test_invariants_hold_under_random_crashes_late_measurements_and_resumes(seed):
    rng = random.Random(seed)
    simulation = Simulation(ratios=lambda _: rng.uniform(0.0, 0.6))
    trial_count, slot_count, draft_count = rng.randint(4, 14), rng.randint(1, 5), rng.randint(0, 2)
    for kill_probability in (0.02, 0.02, 0.02, 0):
        simulation.start_driver(
            trial_count,
            draft_count=draft_count,
            references={"ref-0": "/other.pt"},
            shapes=["32x64"][: seed % 2],
        )
        simulation.policy.model_checks.clear()
        run_random_driver(simulation, rng, slot_count, kill_probability=kill_probability)
        assert simulation.controller.error is None
        assert set(simulation.policy.rung_checks.values()) <= {1}
        assert set(simulation.policy.model_checks.values()) <= {1}

    searched = [record for record in simulation.records.values() if record.is_searched]
    assert [record.id for record in searched] == [f"t{number:03}" for number in range(1, trial_count + 1)]
    assert [record.id for record in searched if record.draft] == [
        record.id for record in searched[:draft_count]
    ]
    for record in simulation.records.values():
        assert record.status != "running"
        assert record.started <= record.ended
        assert (record.measures is not None) == (record.status == "complete")
        assert (record.stop_reason is not None) == (record.status == "stopped")
        epochs = [epoch.epoch for epoch in record.curves.get("finetune", ())]
        assert epochs == list(range(1, len(epochs) + 1))
        if record.is_searched and record.status == "complete":
            assert len(epochs) == (record.draft or EPOCH_COUNT)
        if record.stop_reason is StopReason.NO_SPEEDUP:
            assert record.timings["cpu"].median_ms >= BASELINE_MS
        if record.stop_reason is StopReason.DOMINATED:
            assert epochs[-1] >= RUNG_EPOCHS[0]
            assert not record.draft

    previous_by_id = {}
    for record in simulation.directory.writes:
        if previous := previous_by_id.get(record.id):
            assert (record.settings, record.draft) == (previous.settings, previous.draft)
            if record.started == previous.started:
                assert previous.timings.keys() <= record.timings.keys()
            if previous.status in ("complete", "stopped"):
                assert record == previous.model_copy(update={"timings": record.timings})
        previous_by_id[record.id] = record


def fail_all_trials(simulation, trial_count, is_fatal=False):
    """Run a sweep in which each trial fails, and return their ids and the sweep's error."""
    controller, failed_ids = simulation.start_driver(trial_count), []
    simulation.run_trial()
    while spec := controller.create_next_trial():
        controller.handle_event(events.TrialFailed(trial_id=spec.id, reason="cause", is_fatal=is_fatal))
        failed_ids.append(spec.id)
    return failed_ids, controller.error


def test_consecutive_failures_abort_a_sweep_but_do_not_prevent_resuming(simulation):
    failed_ids, error = fail_all_trials(simulation, MAX_CONSECUTIVE_FAILURES + 2)
    assert (len(failed_ids), error) == (MAX_CONSECUTIVE_FAILURES, "10 consecutive trials failed. t010: cause")
    assert fail_all_trials(simulation, MAX_CONSECUTIVE_FAILURES + 2) == ([*failed_ids, "t011", "t012"], None)


def test_one_fatal_failure_aborts_a_sweep(simulation):
    failed_ids, error = fail_all_trials(simulation, 5, is_fatal=True)
    assert failed_ids == ["t001"]
    assert error.startswith("t001 failed (cause)")


def test_storage_error_aborts_a_sweep_and_the_trial_resumes(simulation):
    controller = simulation.start_driver(1)
    simulation.run_trial()
    simulation.start_trial()
    simulation.directory.is_down = True
    assert simulation.run_until_blocked("t001") is Decision.STOP
    assert controller.should_stop_sweep()
    assert controller.error.startswith("The storage is down.")
    simulation.directory.is_down = False
    simulation.start_driver(1)
    assert [simulation.run_trial().status for _ in range(2)] == ["complete"] * 2


def test_no_trial_starts_before_the_baseline_has_passed_its_check(simulation):
    controller = simulation.start_driver(2, baseline_error="Its score is 0.")
    simulation.advance_trial(simulation.start_trial())
    assert (controller.create_next_trial(), controller.is_waiting_for_baseline()) == (None, True)
    assert "baseline" in controller.describe_idle_reason()
    simulation.run_until_blocked("base")
    assert (controller.create_next_trial(), controller.error) == (None, "Its score is 0.")
    assert not simulation.start_driver(2, baseline_error="Its score is 0.").has_pending_trials()


def test_trial_fails_when_its_worker_dies_more_often_than_it_is_retried(simulation):
    controller = simulation.start_driver(1)
    simulation.run_trial()
    for _ in range(MAX_WORKER_RETRIES + 1):
        assert controller.create_next_trial().id == "t001"
        controller.handle_worker_failure("t001", "its worker died")
    assert (simulation.records["t001"].status, simulation.records["t001"].reason) == (
        "failed",
        "its worker died",
    )
    assert not controller.has_pending_trials()


@pytest.mark.parametrize("cause", ["measurement", "unreachable", "timeout"])
def test_latency_wait_ends_once(simulation, cause, caplog):
    caplog.set_level(logging.INFO)
    controller = simulation.start_driver(1)
    simulation.run_trial()
    assert simulation.run_until_blocked(simulation.start_trial()) is Decision.WAIT
    assert caplog.messages == ["t001 is waiting for its latency on cpu."]
    simulation.clock.now += LATENCY_WAIT_TIMEOUT_S - 1
    assert controller.release_waiting_trials() == []
    if cause == "measurement":
        simulation.latency.measure_model("t001")
    elif cause == "unreachable":
        simulation.latency.is_reachable = False
    else:
        simulation.clock.now += 2
    assert [controller.release_waiting_trials() for _ in range(2)] == [["t001"], []]
    simulation.run_until_blocked("t001")
    assert simulation.records["t001"].status == "complete"


@pytest.mark.parametrize("is_late", [False, True])
def test_latency_over_the_limit_stops_a_trial_until_the_limit_is_relaxed(simulation, is_late):
    controller = simulation.start_driver(1, max_latency_ms=5)
    simulation.run_trial()
    simulation.run_until_blocked(simulation.start_trial())
    if is_late:
        simulation.clock.now += LATENCY_WAIT_TIMEOUT_S + 1
        controller.release_waiting_trials()
        assert [simulation.advance_trial("t001") for _ in range(2)] == [Decision.CONTINUE] * 2
    simulation.latency.measure_model("t001")
    controller.release_waiting_trials()
    assert simulation.advance_trial("t001") is Decision.STOP
    record = simulation.records["t001"]
    assert (record.stop_reason, bool(record.curves)) == (StopReason.LIMIT_EXCEEDED, is_late)

    assert not simulation.start_driver(1, max_latency_ms=5).has_pending_trials()
    simulation.start_driver(1, max_latency_ms=7)
    assert simulation.records["t001"].status == "running"
    assert [simulation.run_trial().status for _ in range(2)] == ["complete"] * 2


def test_size_over_the_limit_stops_a_trial_without_waiting(simulation):
    simulation.start_driver(1, max_params=999)
    assert simulation.run_trial().status == "complete"
    assert simulation.run_until_blocked(simulation.start_trial()) is Decision.STOP
    assert simulation.records["t001"].stop_reason is StopReason.LIMIT_EXCEEDED


def test_new_trials_wait_for_every_shape_and_those_do_not_count_as_trials(simulation):
    controller = simulation.start_driver(1, shapes=["32x64", "32x32"])
    simulation.run_trial()
    assert not controller.is_waiting_for_baseline()
    assert simulation.run_trial().imgsz == (32, 64)
    assert simulation.start_trial() == "base-32x32"
    assert (controller.create_next_trial(), controller.is_waiting_for_baseline()) == (None, True)
    controller.handle_event(events.TrialFailed(trial_id="base-32x32", reason="cause"))
    assert simulation.run_trial().id == "t001"
    assert not controller.has_pending_trials()


def test_interrupted_shape_is_finished_although_it_is_no_longer_searched(simulation):
    simulation.start_driver(1, shapes=["32x32"])
    simulation.run_trial()
    simulation.start_trial()
    simulation.start_driver(1)
    assert [simulation.run_trial().id for _ in range(3)] == ["base", "base-32x32", "t001"]
    assert simulation.records["base-32x32"].status == "complete"


@pytest.mark.parametrize("is_parent_damaged", [False, True])
def test_last_trial_extends_the_pick_also_after_a_resume(simulation, is_parent_damaged):
    controller = simulation.start_driver(3, extend_pick=True)
    assert [simulation.run_trial().extends for _ in range(3)] == [None] * 3
    spec = controller.create_next_trial()
    assert (spec.id, spec.parent_weights, controller.has_pending_trials()) == ("t003", "t001.pt", False)
    assert simulation.records["t003"].prune == simulation.records["t001"].prune

    if is_parent_damaged:
        simulation.records["t001"] = simulation.records["t001"].model_copy(
            update={"status": "running", "weights": None}
        )
    controller = simulation.start_driver(3, extend_pick=True)
    simulation.run_trial()
    specs = {spec.id: spec for spec in iter(controller.create_next_trial, None)}
    assert specs["t003"].parent_weights == (None if is_parent_damaged else "t001.pt")


def test_time_limit_extends_the_pick_once_in_the_last_round(simulation, monkeypatch):
    simulation.start_driver(None, extend_pick=True)
    assert [simulation.run_trial().extends for _ in range(3)] == [None] * 3
    monkeypatch.setattr(Deadline, "is_last_round", lambda _: True)
    assert [simulation.run_trial().extends for _ in range(2)] == ["t001", None]


def test_interrupted_reference_is_stopped_once_it_is_no_longer_listed(simulation):
    simulation.start_driver(1, references={"ref-0": "/other.pt"})
    simulation.run_trial()
    assert simulation.start_trial() == "ref-0"
    simulation.start_driver(1)
    assert simulation.records["ref-0"].stop_reason is StopReason.REFERENCE_REMOVED


def test_curve_is_stored_at_its_start_and_at_rungs_but_not_at_every_epoch(simulation):
    controller = simulation.start_driver(1)
    simulation.run_trial()
    record = simulation.run_trial()
    epoch_counts = [len(write.curves["finetune"]) for write in simulation.directory.writes if write.curves]
    assert epoch_counts == [1, *RUNG_EPOCHS, EPOCH_COUNT]
    expected_metrics = {
        "map50_95": record.measures.val.map50_95,
        "latency_ms": 6,
        "params": 1000,
        "gflops": 1,
    }
    assert controller.get_metrics("t001") == pytest.approx(expected_metrics)


def test_worker_warning_is_logged_once(simulation, caplog):
    controller = simulation.start_driver(2)
    for trial_id in ("t001", "t001", "t002"):
        controller.handle_event(events.WarningLogged(trial_id=trial_id, message="100% eager."))
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("WARNING", "100% eager.")
    ]
