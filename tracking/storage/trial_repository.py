"""The driver's copy of the trial records. Every change is stored before any reader sees it."""

import threading
from typing import Any

from slimcore.results import LatencyMeasurement
from tracking.analysis.latency_drift import get_baseline_latency
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory


class TrialRepository:
    """A thread-safe, write-through cache of a sweep's records. The caller must hold the sweep's lock.

    Attributes:
        results_revision: Increases when a trial ends or restarts, and when an ended trial's record changes.
    """

    def __init__(self, directory: SweepDirectory) -> None:
        self.results_revision = 0
        self._directory = directory
        self._lock = threading.RLock()
        self._trials = {trial.id: trial for trial in directory.read_trials()}
        self._baseline_ms_by_target: dict[str, float | None] = {}

    def __getitem__(self, trial_id: str) -> TrialRecord:
        return self._trials[trial_id]

    def __contains__(self, trial_id: str) -> bool:
        return trial_id in self._trials

    def is_complete(self, trial_id: str) -> bool:
        """Return whether `trial_id` has a stored record with the status `complete`."""
        return trial_id in self and self[trial_id].status == "complete"

    def list_trials(self) -> list[TrialRecord]:
        with self._lock:
            return list(self._trials.values())

    def get_baseline_latency(self, target: str) -> float | None:
        """Return the baseline's latency in ms. It is computed again only after a measurement changes."""
        with self._lock:
            if target not in self._baseline_ms_by_target:
                self._baseline_ms_by_target[target] = get_baseline_latency(self._trials.values(), target)
            return self._baseline_ms_by_target[target]

    def save_trial(self, trial: TrialRecord) -> TrialRecord:
        """Store a record, unless it equals the stored one."""
        with self._lock:
            previous = self._trials.get(trial.id)
            if previous == trial:
                return trial
            self._directory.write_trial(trial)
            self._trials[trial.id] = trial
            if trial.timings != (previous.timings if previous else {}):
                self._baseline_ms_by_target.clear()
            if trial.status != "running" or (previous and previous.status != "running"):
                self.results_revision += 1
        return trial

    def update_trial(self, trial_id: str, **fields: Any) -> TrialRecord:
        """Change only `fields`, since the controller and the latency services write to the same record."""
        with self._lock:
            return self.save_trial(self._trials[trial_id].model_copy(update=fields))

    def set_latency(self, trial_id: str, target: str, measurement: LatencyMeasurement | None) -> None:
        """Store a trial's measurement on `target`, or delete it if `measurement` is None."""
        with self._lock:
            timings = dict(self._trials[trial_id].timings)
            if measurement:
                timings[target] = measurement
            else:
                timings.pop(target, None)
            self.update_trial(trial_id, timings=timings)

    def repair_records(self) -> None:
        """Undo late S3 uploads: one that timed out in an outage can still overwrite a later one."""
        stored_trials = {trial.id: trial for trial in self._directory.read_trials()}
        for trial in self.list_trials():
            if stored_trials.get(trial.id) != trial:
                self._directory.write_trial(trial)
