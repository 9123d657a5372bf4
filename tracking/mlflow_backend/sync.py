"""Synchronizes a sweep's records to MLflow: one parent run, with one child run per trial."""

import hashlib
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from mlflow.entities import Run

from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.mlflow_backend import runs
from tracking.mlflow_backend.client import TRIAL_TAG, MlflowExperimentClient, to_milliseconds
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.sweep_directory import SweepDirectory, dump_settings

_UPLOAD_INTERVAL_S = 60


class MlflowSynchronizer:
    """Logs changed records to MLflow. Progress is stored in the runs, so a new instance resumes it.

    Args:
        directory: The sweep directory.
        sweep: The sweep's record.
        uri: The tracking URI, including any password. None selects the sweep's `mlflow.db`.
    """

    def __init__(self, directory: SweepDirectory, sweep: SweepRecord, uri: str | None) -> None:
        self._directory = directory
        self._sweep = sweep
        self._uri = uri
        self._synced_trials: dict[str, tuple[TrialRecord, ResultRow | None]] = {}
        self._run_ids: dict[str, str] = {}
        self._parent_id: str | None = None
        self._uploaded_at = -math.inf
        self._uploaded_digests: dict[str, bytes] = {}

    @cached_property
    def store(self) -> MlflowExperimentClient:
        return MlflowExperimentClient(self._directory, self._sweep, self._uri)

    def sync(self, trials: Sequence[TrialRecord], *, finished: bool = False) -> None:
        """Log the trials that have changed, and upload the reports at most every `_UPLOAD_INTERVAL_S`.

        Args:
            trials: All trial records of the sweep.
            finished: Whether to upload the reports now and terminate all running runs.

        Raises:
            SlimError: The store is unreachable or unusable. A later call logs the missing data.
        """
        table = ResultsTable.from_records(self._sweep, trials)
        rows = _index_rows_by_trial(table)
        is_upload_due = finished or time.monotonic() - self._uploaded_at > _UPLOAD_INTERVAL_S
        if not is_upload_due and not self._list_changed_trials(trials, rows):
            return
        # A driver that has lost the sweep's lease has outdated records.
        self._directory.root.check_write_guards()
        with self.store.open():
            parent = runs.ensure_parent_run(self.store, self._sweep)
            if parent.info.run_id != self._parent_id:  # The first call, or the store was emptied.
                self._parent_id = parent.info.run_id
                self._synced_trials = {}
                self._run_ids = {}
                self._uploaded_digests = {}
            self._update_children(parent, self._list_changed_trials(trials, rows), rows)
            runs.log_sweep_summary(self.store, parent, table)
            if is_upload_due:
                self._upload_files(parent)
            if finished:
                self._finalize_runs(parent, trials)
            else:
                runs.set_status(self.store, parent, "RUNNING")

    def get_trial_run(self, trial: TrialRecord) -> Run:
        """Get or create the run of a trial that has ended, whether or not a driver is running.

        The existing runs of other completed trials are updated too, so that all scores are comparable.
        """
        is_locked = self._directory.is_locked()
        trials = self._directory.read_trials()
        # A release may have scores on another dataset, but a run mirrors the stored record.
        trial = next((record for record in trials if record.id == trial.id), trial)
        table = ResultsTable.from_records(self._sweep, trials)
        rows = _index_rows_by_trial(table)
        with self.store.open():
            # A driver ends its own runs, but it may log to another store.
            has_driver = is_locked and bool(runs.find_runs(self.store, runs.PARENT_RUN_ID))
            parent = runs.ensure_parent_run(self.store, self._sweep)
            logged_ids = {run.data.tags.get(TRIAL_TAG) for run in self.store.search_runs()} - {trial.id}
            others = [other for other in trials if other.id in logged_ids and other.status == "complete"]
            self._update_children(parent, [trial, *others], rows)
            if not has_driver:
                runs.log_sweep_summary(self.store, parent, table)
                self._finalize_runs(parent, trials)
            return runs.find_runs(self.store, trial.id)[0]

    def _list_changed_trials(
        self, trials: Sequence[TrialRecord], rows: dict[str, ResultRow]
    ) -> list[TrialRecord]:
        return [trial for trial in trials if self._synced_trials.get(trial.id) != (trial, rows.get(trial.id))]

    def _update_children(
        self, parent: Run, trials: Sequence[TrialRecord], rows: dict[str, ResultRow]
    ) -> None:
        # The cache is restored only on success, so after a failure the next call searches all runs.
        run_ids, self._run_ids = self._run_ids, {}
        uncached_start_times = [trial.started for trial in trials if trial.id not in run_ids]
        runs_by_trial: dict[str, list[Run]] = defaultdict(list)
        if uncached_start_times:
            conditions = []
            if run_ids:
                conditions.append(f"attributes.start_time >= {to_milliseconds(min(uncached_start_times))}")
            for run in self.store.search_runs(*conditions):
                runs_by_trial[run.data.tags.get(TRIAL_TAG, "")].append(run)
        for trial in trials:
            if trial.id in run_ids:
                candidates = [self.store.client.get_run(run_ids[trial.id])]
            else:
                candidates = runs_by_trial[trial.id]
            row = rows.get(trial.id)
            run = runs.ensure_child_run(self.store, trial, candidates)
            runs.update_child_run(self.store, run, parent, trial, row, self._directory.root)
            self._synced_trials[trial.id] = (trial, row)
            run_ids[trial.id] = run.info.run_id
        self._run_ids = run_ids

    def _upload_files(self, parent: Run) -> None:
        files = (self._directory.report, self._directory.csv)
        contents = {file.name: file.read() for file in files if file.exists()}
        if self._directory.settings.exists():
            # Serialize the record, because the user may have added a password to the file.
            contents[self._directory.settings.name] = dump_settings(self._sweep.settings)
        for name, content in contents.items():
            digest = hashlib.sha256(content).digest()
            if self._uploaded_digests.get(name) != digest:
                with tempfile.TemporaryDirectory() as temporary_directory:
                    Path(temporary_directory, name).write_bytes(content)
                    self.store.upload_artifact(parent, Path(temporary_directory, name))
                self._uploaded_digests[name] = digest
        self._uploaded_at = time.monotonic()

    def _finalize_runs(self, parent: Run, trials: Sequence[TrialRecord]) -> None:
        for run in self.store.search_runs("attributes.status = 'RUNNING'"):
            if run.info.run_id != parent.info.run_id:
                runs.set_status(self.store, run, "KILLED")
                self._synced_trials.pop(run.data.tags.get(TRIAL_TAG, ""), None)
        if any(trial.status == "running" for trial in trials):
            runs.set_status(self.store, parent, "KILLED")
        else:
            end_time = max((trial.ended or 0 for trial in trials), default=None)
            runs.set_status(self.store, parent, "FINISHED", end_time)


def _index_rows_by_trial(table: ResultsTable) -> dict[str, ResultRow]:
    return {row.trial: row for row in (*table.rows, *table.references)}
