"""The controller's runtime state of one trial."""

import enum
from dataclasses import dataclass

from slimcore.results import EpochMetrics, LatencyMeasurement
from tracking.records import TrialRecord


class Phase(enum.Enum):
    """Where a trial is in the current run of the driver."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    WAITING_FOR_LATENCY = enum.auto()
    ENDED = enum.auto()


@dataclass(kw_only=True)
class TrialState:
    """Only `TrialController` changes it. It outlives a worker's failure, but not the driver."""

    record: TrialRecord
    """The current attempt's record. Its curves may be ahead of the stored ones, and its `timings` behind."""
    phase: Phase = Phase.QUEUED
    stage: str = "starting"
    progress: float = 0.0
    """The completed fraction of `stage`."""
    is_blocked: bool = False
    """Whether another trial is computing `stage`."""
    saved_at: float = 0.0
    """The monotonic time at which the record was last stored."""
    latency_deadline: float = 0.0
    """The monotonic time at which the trial stops waiting for its latency."""
    checked_latencies: tuple[dict[str, LatencyMeasurement], dict[str, float | None]] | None = None
    """The measurements and the baseline's latencies with which the pruned model was last checked."""
    checked_epoch_count: int = 0
    """Rungs up to this fine-tuning epoch have been checked, by this attempt or an earlier one."""
    worker_failure_count: int = 0
    has_failed_in_previous_run: bool = False

    @property
    def is_active(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.WAITING_FOR_LATENCY)

    def update_record(self, **fields: object) -> None:
        """Change the record in memory."""
        self.record = self.record.model_copy(update=fields)

    def set_progress(self, stage: str, progress: float = 0.0, *, is_blocked: bool = False) -> None:
        self.stage = stage
        self.progress = progress
        self.is_blocked = is_blocked

    def add_epochs(self, stage: str, epochs: tuple[EpochMetrics, ...]) -> None:
        """Append to a curve. Points are replaced if Ray restarted the stage from an earlier epoch."""
        previous_epochs = self.record.curves.get(stage, ())[: epochs[0].epoch - 1]
        self.update_record(curves=self.record.curves | {stage: previous_epochs + epochs})
