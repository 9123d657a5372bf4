"""The state machine of a sweep's trials. It does not import Ray."""

import enum
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from slimcore.image_size import parse_image_size
from sweeps.execution.trial_queue import TrialQueue
from sweeps.execution.trial_state import Phase, TrialState
from sweeps.latency.service import LATENCY_WAIT_TIMEOUT_S, LatencyService
from sweeps.pipeline import events
from sweeps.pipeline.cache import BaselineAnalysis
from sweeps.pipeline.context import TrialSpec
from sweeps.pipeline.stages import FinetuneStage
from sweeps.planning.budget import SweepBudget
from sweeps.planning.deadline import Deadline
from sweeps.search.early_stopping import EarlyStoppingPolicy, count_finetune_epochs
from sweeps.search.study import SweepSearch
from sweeps.search.verdict import StopVerdict
from tracking.analysis.latency_drift import normalize_latency
from tracking.records import BASELINE_TRIAL_ID, TrialRecord
from tracking.storage.path import StorageError
from tracking.storage.trial_repository import TrialRepository

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 10
"""Consecutive trial failures after which the sweep is aborted, so that one broken node cannot use up every
trial. Trials that failed in a previous run do not count, as they all run first and may always fail."""
MAX_WORKER_RETRIES = 2
"""Restarts of a trial whose worker or node died. After that, the trial is the likely cause."""
CURVE_SAVE_INTERVAL_S = 1.0
"""For each active trial, so that the driver rewrites about one record a second for any number of slots."""
_BASELINE_OUTPUT_FIELDS = ("weights", "onnx", "shape", "size", "measures", "curves")


class Decision(enum.Enum):
    """What a worker does after an event."""

    CONTINUE = enum.auto()
    WAIT = enum.auto()
    """Do not advance the trial until `release_waiting_trials` returns its id."""
    STOP = enum.auto()
    """The trial has ended, or the sweep has."""


class Clock(Protocol):
    """The `time` module, or a fake."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class TrialController:
    """Starts the trials of its `TrialQueue`, applies their events, and decides which of them stop.

    With that queue, it is the only writer of trial state. All methods are called from one thread.

    Args:
        repository: The stored records.
        budget: The number of trials and of drafts.
        references: The paths of the reference models, by trial id.
        resized_shapes: The other input shapes at which to evaluate the baseline, as `HEIGHTxWIDTH`.
        should_extend_pick: Whether this run's last trial continues the fine-tuning of the likely pick.
        policy: The early-stopping rules.
        deadline: The sweep's time limit.
        latency_services: One for each target. Trials wait only for the first.
        create_search: Called once, when the baseline has been analyzed.
        diagnose_baseline: Returns an error message if the evaluated baseline is unusable.
        report_progress: Called when a trial starts, advances or ends.
        clock: The source of time.

    Attributes:
        error: Why the sweep was aborted, if it was.
    """

    def __init__(
        self,
        repository: TrialRepository,
        budget: SweepBudget,
        *,
        references: Mapping[str, str],
        resized_shapes: Sequence[str] = (),
        should_extend_pick: bool = False,
        policy: EarlyStoppingPolicy,
        deadline: Deadline,
        latency_services: Sequence[LatencyService],
        create_search: Callable[[BaselineAnalysis], SweepSearch],
        diagnose_baseline: Callable[[TrialRecord], str | None],
        report_progress: Callable[[TrialState], None],
        clock: Clock = time,
    ) -> None:
        self.error: str | None = None
        self._repository = repository
        self._policy = policy
        self._deadline = deadline
        self._latency_services = latency_services
        self._create_search = create_search
        self._diagnose_baseline = diagnose_baseline
        self._report_progress = report_progress
        self._clock = clock
        self._search: SweepSearch | None = None
        self._active_states: dict[str, TrialState] = {}
        self._consecutive_failure_count = 0
        self._logged_warnings: set[str] = set()

        baseline_latencies = self._get_baseline_latencies()
        self._queue = TrialQueue(
            repository,
            budget,
            references=references,
            resized_shapes=resized_shapes,
            should_extend_pick=should_extend_pick,
            should_requeue=lambda record: policy.should_requeue(record, baseline_latencies),
            deadline=deadline,
            get_time=clock.time,
        )
        if BASELINE_TRIAL_ID in repository:
            self.error = diagnose_baseline(repository[BASELINE_TRIAL_ID])

    def has_pending_trials(self) -> bool:
        """Return whether another trial should start, now or once the baseline is ready."""
        return self.error is None and self._queue.has_unstarted_trials() and self._deadline.can_start_trial()

    def has_queued_trials(self) -> bool:
        """Return whether a trial that already has a record or a state is waiting for a slot."""
        return self._queue.has_queued_trials()

    def is_waiting_for_baseline(self) -> bool:
        """Return whether pending trials are held back by the running baseline, at any of its shapes."""
        return self.has_pending_trials() and self._queue.is_waiting_for_baseline(self._search)

    def should_stop_sweep(self) -> bool:
        """Return whether the active trials must be interrupted."""
        return self.error is not None or self._deadline.is_expired()

    def describe_idle_reason(self) -> str:
        """Explain why `create_next_trial` returns None."""
        if self.error:
            return "the sweep is being aborted"
        if not self._queue.has_unstarted_trials():
            return "all requested trials have started"
        if not self._deadline.can_start_trial():
            return "a trial takes longer than the time that remains"
        return "the baseline has not been evaluated yet"

    def get_record(self, trial_id: str) -> TrialRecord:
        """Return the record of a trial's latest attempt in this run, with its current latencies."""
        timings = self._repository[trial_id].timings
        return self._queue.get_state(trial_id).record.model_copy(update={"timings": timings})

    def get_metrics(self, trial_id: str) -> dict[str, float]:
        """Return those of a trial's objectives that are known. `map50_95` is the latest val score."""
        record = self.get_record(trial_id)
        metrics: dict[str, float] = record.size.model_dump() if record.size else {}
        for epoch in record.curves.get("finetune", ()):
            if "map50_95" in epoch.values:
                metrics["map50_95"] = epoch.values["map50_95"]
        if record.measures:
            evaluation = record.measures.select_conversion(self._latency_services[0].conversion_key)
            metrics["map50_95"] = evaluation.val.map50_95
        if measurement := record.timings.get(self._policy.target):
            baseline_ms = self._repository.get_baseline_latency(self._policy.target)
            metrics["latency_ms"] = normalize_latency(measurement, baseline_ms)["latency_ms"]
        return metrics

    def create_next_trial(self) -> TrialSpec | None:
        """Start a trial. Call it when a slot is free, so that the search uses every result until then.

        Returns:
            The trial to run, or None if none can start now.
        """
        if not self.has_pending_trials():
            return None
        with self._abort_on_storage_error():
            if state := self._queue.pop_next_trial(self._search):
                return self._start_trial(state)
        return None

    def handle_event(self, event: events.TrialEvent) -> Decision:
        """Apply a worker's event to its trial. Events of a trial that has ended change nothing."""
        if isinstance(event, events.WarningLogged):
            self._log_worker_warning(event.message)
        state = self._active_states.get(event.trial_id)
        if state is None or self.error:
            return Decision.STOP
        with self._abort_on_storage_error():
            self._apply_event(state, event)
        if self.error or state.phase is Phase.ENDED:
            return Decision.STOP
        return Decision.WAIT if state.phase is Phase.WAITING_FOR_LATENCY else Decision.CONTINUE

    def handle_worker_failure(self, trial_id: str, reason: str) -> None:
        """Requeue the trial of a worker that died, or fail it with `reason` after too many retries."""
        state = self._active_states.get(trial_id)
        if state is None:
            return
        state.worker_failure_count += 1
        if state.worker_failure_count > MAX_WORKER_RETRIES:
            with self._abort_on_storage_error():
                self._end_trial(state, status="failed", reason=reason)
            return
        logger.warning("The worker of %s died. The trial resumes from its last saved state.", trial_id)
        del self._active_states[trial_id]
        state.phase = Phase.QUEUED
        self._queue.requeue_trial(state)
        state.set_progress("queued")
        self._report_progress(state)

    def release_waiting_trials(self) -> list[str]:
        """End each wait for a latency that has been measured, is no longer expected, or has timed out.

        Returns:
            The trials to advance again. One that its latency has stopped gets `STOP` at its next event.
        """
        released_states = [
            state
            for state in self._active_states.values()
            if state.phase is Phase.WAITING_FOR_LATENCY and not self._should_wait_for_latency(state)
        ]
        for state in released_states:
            state.phase = Phase.RUNNING
            with self._abort_on_storage_error():
                self._check_pruned_model(state)
        return [state.record.id for state in released_states]

    def _start_trial(self, state: TrialState) -> TrialSpec:
        if shape := state.record.settings.get("imgsz"):
            state.update_record(imgsz=parse_image_size(shape))
        parent = self._repository[state.record.extends] if state.record.extends else None
        if parent:
            state.update_record(prune=parent.prune, layer_times=parent.layer_times)
        record = state.record
        if not self._repository.is_complete(record.id):
            self._repository.save_trial(record)
        logger.debug("%s starts. Settings: %s", record.id, record.settings)
        self._active_states[record.id] = state
        state.phase = Phase.RUNNING
        state.checked_latencies = None
        state.set_progress("starting")
        self._report_progress(state)
        return TrialSpec.from_record(record, parent)

    def _apply_event(self, state: TrialState, event: events.TrialEvent) -> None:
        match event:
            case events.DurationsMeasured():
                state.update_record(seconds=event.seconds)
            case events.SettingsResolved():
                state.update_record(effective_settings=event.effective_settings)
            case events.BaselineAnalyzed() if self._search is None:
                self._search = self._create_search(event.analysis)
            case events.StageStarted() | events.StageBlocked() | events.StageProgressed():
                self._handle_stage_event(state, event)
            case events.ModelPruned():
                state.update_record(prune=event.report, pruned=event.file, layer_times=event.layer_times)
                self._save_record(state)
            case events.ModelExported():
                self._handle_export(state, event)
            case events.TrialCompleted():
                self._end_trial(state, status="complete", measures=event.measures, weights=event.weights)
            case events.TrialFailed():
                self._handle_failure(state, event)

    def _handle_stage_event(
        self, state: TrialState, event: events.StageStarted | events.StageBlocked | events.StageProgressed
    ) -> None:
        is_blocked = isinstance(event, events.StageBlocked)
        if is_blocked and not (state.is_blocked and state.stage == event.stage):
            logger.info(
                "%s is waiting for another trial to finish the %s stage.", event.trial_id, event.stage
            )
        progress = event.progress if isinstance(event, events.StageProgressed) else 0.0
        state.set_progress(event.stage, progress, is_blocked=is_blocked)
        if isinstance(event, events.EpochCompleted):
            self._add_epochs(state, event)
        # Stopping saves nothing once fine-tuning has finished, or if it came from the cache.
        if event.stage == FinetuneStage.name and progress < 1:
            self._check_pruned_model(state)
            if state.is_active:
                self._check_rungs(state)
        if state.is_active:
            self._report_progress(state)

    def _add_epochs(self, state: TrialState, event: events.EpochCompleted) -> None:
        is_new_curve = event.stage not in state.record.curves
        state.add_epochs(event.stage, event.epochs)
        save_interval_s = CURVE_SAVE_INTERVAL_S * len(self._active_states)
        is_due = self._clock.monotonic() - state.saved_at >= save_interval_s
        # Other trials are ranked against the stored scores at each rung.
        has_rung = any(epoch.epoch in self._policy.rung_epochs for epoch in event.epochs)
        if is_new_curve or is_due or (event.stage == FinetuneStage.name and has_rung):
            self._save_record(state)

    def _handle_export(self, state: TrialState, event: events.ModelExported) -> None:
        state.update_record(onnx=event.file, shape=event.shape, imgsz=event.imgsz, size=event.size)
        self._save_record(state)
        for service in self._latency_services:
            service.request_measurement(event.trial_id)
        state.latency_deadline = self._clock.monotonic() + LATENCY_WAIT_TIMEOUT_S
        # Evaluated before the check, so that a measurement that arrives in between is not skipped.
        should_wait = self._should_wait_for_latency(state)
        self._check_pruned_model(state)
        if should_wait and state.is_active:
            logger.info("%s is waiting for its latency on %s.", event.trial_id, self._policy.target)
            state.phase = Phase.WAITING_FOR_LATENCY
            state.set_progress("latency", is_blocked=True)
            self._report_progress(state)

    def _handle_failure(self, state: TrialState, event: events.TrialFailed) -> None:
        logger.error("%s failed: %s\n%s", event.trial_id, event.reason, event.traceback)
        self._end_trial(state, status="failed", reason=event.reason)
        if event.is_fatal:
            self.error = f"{event.trial_id} failed ({event.reason}). Then run the same command to resume."

    def _should_wait_for_latency(self, state: TrialState) -> bool:
        record = self._repository[state.record.id]
        return (
            self._policy.needs_latency(record)
            and self._clock.monotonic() <= state.latency_deadline
            and self._latency_services[0].is_measurement_pending(record)
        )

    def _check_pruned_model(self, state: TrialState) -> None:
        """Apply the size and latency rules, unless they have already seen the current measurements."""
        if not state.record.is_searched:
            return
        record = self.get_record(state.record.id)
        baseline_latencies = self._get_baseline_latencies()
        if state.checked_latencies != (record.timings, baseline_latencies):
            state.checked_latencies = (record.timings, baseline_latencies)
            self._apply_verdict(state, self._policy.check_pruned_model(record, baseline_latencies))

    def _get_baseline_latencies(self) -> dict[str, float | None]:
        return {target: self._repository.get_baseline_latency(target) for target in self._policy.targets}

    def _check_rungs(self, state: TrialState) -> None:
        """Rank the trial at the last rung that it has passed since the previous check, if there is one."""
        epoch_count = count_finetune_epochs(state.record)
        rung_epochs = [
            epoch for epoch in self._policy.rung_epochs if state.checked_epoch_count < epoch <= epoch_count
        ]
        if rung_epochs:
            state.checked_epoch_count = epoch_count
            record = self.get_record(state.record.id)
            verdict = self._policy.check_rung(record, self._repository.list_trials(), rung_epochs[-1])
            self._apply_verdict(state, verdict)

    def _apply_verdict(self, state: TrialState, verdict: StopVerdict | None) -> None:
        if verdict:
            self._end_trial(state, status="stopped", stop_reason=verdict.reason, reason=verdict.message)

    def _save_record(self, state: TrialState) -> None:
        """Store the record, and pass the stored one to the search."""
        record = state.record
        if not self._repository.is_complete(record.id):
            # The latency services write `timings`.
            fields = {name: value for name, value in record if name != "timings"}
        elif record.status == "complete":
            # The baseline of a resumed sweep. Its record changes only if one of its stages was rebuilt.
            fields = {name: getattr(record, name) for name in _BASELINE_OUTPUT_FIELDS}
            if record.weights == self._repository[record.id].weights:
                # The stored scores are up to date, and also cover the precisions of former targets.
                del fields["measures"]
        else:
            return
        stored_record = self._repository.update_trial(record.id, **fields)
        state.saved_at = self._clock.monotonic()
        if self._search:
            self._search.tell(stored_record)

    def _end_trial(self, state: TrialState, **fields: Any) -> None:
        state.update_record(ended=self._clock.time(), **fields)
        state.phase = Phase.ENDED
        record = state.record
        del self._active_states[record.id]
        self._save_record(state)
        logger.debug("%s ends as %s. Reason: %s", record.id, record.status, record.reason)
        self._report_progress(state)

        if record.status != "failed":
            self._consecutive_failure_count = 0
        elif not state.has_failed_in_previous_run:
            self._consecutive_failure_count += 1
        if record.id == BASELINE_TRIAL_ID and record.status == "failed":
            self.error = f"The base model failed ({record.reason})"
        elif record.id == BASELINE_TRIAL_ID:
            self.error = self.error or self._diagnose_baseline(record)
        elif self._consecutive_failure_count == MAX_CONSECUTIVE_FAILURES:
            self.error = f"{MAX_CONSECUTIVE_FAILURES} consecutive trials failed. {record.id}: {record.reason}"
        elif record.is_searched and record.status == "complete" and not record.draft:
            self._deadline.record_trial_duration(self._clock.time() - record.started)

    def _log_worker_warning(self, message: str) -> None:
        """Log each distinct message once, since every trial on every worker may repeat it."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning("%s", message)

    @contextmanager
    def _abort_on_storage_error(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            logger.exception("Cannot store a trial record.")
            self.error = f"{error} Then run the same command to resume."
