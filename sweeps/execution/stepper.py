"""Advances a trial's pipeline in short steps, each of which returns a batch of events."""

import contextlib
import errno
import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Generator

from slimcore.errors import SlimError, format_error
from slimcore.latency import exclusive_lock
from sweeps.logs import redirect_logs
from sweeps.pipeline.events import (
    DurationsMeasured,
    EpochCompleted,
    ModelExported,
    StageBlocked,
    StageProgressed,
    StageStarted,
    TrialCompleted,
    TrialEvent,
    TrialFailed,
    WarningLogged,
)
from sweeps.pipeline.runner import EvaluatorMismatchError
from sweeps.pipeline.stages import FinetuneStage, PruningStepStage
from tracking.storage.path import StorageError, StoragePath

MIN_STEP_DURATION_S = 2.0
MAX_STEPS_PER_SECOND = 8
"""For all workers together. One thread of the driver handles them, so steps get longer with many slots."""
LOCK_POLL_INTERVAL_S = 0.5
PRUNING_LOCK_POLL_INTERVAL_S = 0.1
"""A pruning step is short, and a trial may wait for several in succession."""
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class TrialStepper:
    """Runs one attempt of a trial in a worker's process. It does not import Ray.

    Args:
        trial_id: The trial's id.
        events: The result of `TrialPipeline.run`.
        root: The sweep's directory, where a failure's traceback is written.
        device: `cpu` or `gpu`. The pipeline pauses while a model is benchmarked on that device.
        slot_count: The number of trials that run concurrently.

    Attributes:
        is_process_corrupted: An unexpected exception, such as a CUDA fault, may affect later trials.
    """

    def __init__(
        self,
        trial_id: str,
        events: Generator[TrialEvent],
        root: StoragePath,
        *,
        device: str = "cpu",
        slot_count: int = 1,
    ) -> None:
        self.is_process_corrupted = False
        self._trial_id = trial_id
        self._events = events
        self._root = root
        self._device = device
        self._step_duration_s = max(MIN_STEP_DURATION_S, slot_count / MAX_STEPS_PER_SECOND)
        self._stage = "starting"
        self._last_event: TrialEvent | None = None
        self._seconds_by_stage: defaultdict[str, float] = defaultdict(float)

    def run_step(self) -> list[TrialEvent]:
        """Run until the step's duration has elapsed, or until an event that needs a decision.

        An exception in the pipeline is returned as a `TrialFailed` event.
        """
        deadline = time.monotonic() + self._step_duration_s
        events: list[TrialEvent] = []
        collector = _WarningCollector()
        with redirect_logs([collector], logging.WARNING):
            while True:
                event = self._get_next_event()
                if events and _is_superseded(events[-1], event):
                    events.pop()
                events.append(event)
                is_step_finished = self._is_urgent(event) or time.monotonic() > deadline
                self._last_event = event
                if isinstance(event, StageStarted | StageBlocked | StageProgressed):
                    self._stage = event.stage
                if is_step_finished:
                    break
        warnings = [WarningLogged(trial_id=self._trial_id, message=text) for text in collector.messages]
        durations = DurationsMeasured(trial_id=self._trial_id, seconds=dict(self._seconds_by_stage))
        return [*warnings, durations, *events]

    def close(self) -> None:
        """Abandon the pipeline, and release its data loaders and temporary files."""
        self._events.close()

    def _get_next_event(self) -> TrialEvent:
        is_blocked = isinstance(self._last_event, StageBlocked)
        if is_blocked:
            is_pruning = self._stage == PruningStepStage.name
            time.sleep(PRUNING_LOCK_POLL_INTERVAL_S if is_pruning else LOCK_POLL_INTERVAL_S)
        try:
            with exclusive_lock.acquire_training_lock(self._device):
                start_time = time.monotonic()
                event = next(self._events)
                if not is_blocked:
                    self._seconds_by_stage[self._stage] += time.monotonic() - start_time
                return event
        except Exception as error:
            return self._create_failure_event(error)

    def _is_urgent(self, event: TrialEvent) -> bool:
        """Return whether the controller must see `event` before the pipeline continues."""
        # The controller may have stopped the trial while it waited for its latency.
        if isinstance(self._last_event, ModelExported):
            return True
        match event:
            case ModelExported() | TrialCompleted() | TrialFailed():
                return True
            case EpochCompleted():
                has_score = any("map50_95" in epoch.values for epoch in event.epochs)
                return has_score and event.stage == FinetuneStage.name and event.progress < 1
            case StageStarted() | StageBlocked():
                # This only updates the progress display, which is not worth a step if there are many slots.
                return event != self._last_event and self._step_duration_s == MIN_STEP_DURATION_S
            case _:
                return False

    def _create_failure_event(self, error: Exception) -> TrialFailed:
        formatted_traceback = "".join(traceback.format_exception(error))
        with contextlib.suppress(StorageError):
            log_file = self._root / f"trials/{self._trial_id}.log"
            log_file.write(formatted_traceback.encode(errors="backslashreplace"))
        self.is_process_corrupted = not isinstance(error, SlimError | OSError)
        is_disk_full = isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS
        return TrialFailed(
            trial_id=self._trial_id,
            reason=f"{self._stage}: {format_error(error)}",
            traceback=formatted_traceback,
            is_fatal=is_disk_full or isinstance(error, StorageError | EvaluatorMismatchError),
        )


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _is_superseded(previous: TrialEvent, event: TrialEvent) -> bool:
    """Return whether `event` makes the one before it redundant."""
    if type(previous) is StageProgressed:
        return isinstance(event, StageProgressed) and event.stage == previous.stage
    return isinstance(previous, StageBlocked) and event == previous
