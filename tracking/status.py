"""The state of a sweep, derived from its records and its lock. Nothing is written."""

from collections.abc import Sequence
from enum import StrEnum
from typing import get_args

from slimcore.errors import SlimError
from slimcore.results import Result
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import select_optimized_model
from tracking.analysis.violation_messages import describe_test_drop
from tracking.analysis.violations import exceeds_test_drop
from tracking.limits import Limits
from tracking.mlflow_backend.location import TrackingLocation
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord, TrialStatus
from tracking.storage.sweep_directory import SweepDirectory


class SweepState(StrEnum):
    """The progress of a sweep as a whole."""

    RUNNING = "running"
    """A process holds the sweep's lock."""
    FINISHED = "finished"
    """The last run reached its trial count or its time limit, and has a Pareto front."""
    INCOMPLETE = "incomplete"
    """The last run was interrupted, killed or aborted. `run` resumes it."""
    FAILED = "failed"
    """The baseline is unusable, or every trial has ended without a result."""


class SweepStatus(Result):
    """The result of `slimsweep status`. The field names are the keys of its `--json` output."""

    directory: str
    state: SweepState
    error: str | None
    """The cause of the state `failed`."""
    requested_trials: int | None
    """None if only `time` limits the sweep."""
    trials: dict[TrialStatus, int]
    """The number of searched trials with each status."""
    metric: str
    target: str
    base: ResultRow | None
    pick: ResultRow | None
    """The optimized model that `release` selects under the sweep's limits. None if none qualifies."""
    reason: str
    """Why `pick` was selected, or why it is None."""
    front: tuple[ResultRow, ...]
    tracking: TrackingLocation
    report: str
    """The path of `report.html`."""


def read_status(directory: SweepDirectory, target: str | None = None) -> SweepStatus:
    """Return the status of the sweep in `directory`, with its results on `target` or else its first.

    Raises:
        SlimError: `directory` contains no readable sweep, or `target` is unknown.
    """
    # The lock is read first, so that the records of a driver that has just exited are the final ones.
    is_locked = directory.is_locked()
    sweep, trials = directory.read_sweep(), directory.read_trials()
    table = ResultsTable.from_records(sweep, trials, target)
    statuses = [trial.status for trial in trials if trial.is_searched]
    error = None if is_locked else _describe_failure(sweep, table, trials)
    if is_locked:
        state = SweepState.RUNNING
    elif error:
        state = SweepState.FAILED
    else:
        state = SweepState.FINISHED if _is_finished(sweep, statuses) else SweepState.INCOMPLETE
    pick, reason = find_default_release(table)
    return SweepStatus(
        directory=directory.root.path,
        state=state,
        error=error,
        requested_trials=sweep.trials,
        trials={status: statuses.count(status) for status in get_args(TrialStatus)},
        metric=table.metric,
        target=table.target,
        base=table.base,
        pick=pick,
        reason=reason,
        front=tuple(table.front),
        tracking=TrackingLocation.create(
            directory.local_directory,
            sweep.tracking_uri,
            is_from_environment=sweep.is_tracking_uri_from_environment,
            experiment=sweep.experiment,
            registered_model=sweep.registered_model,
        ),
        report=directory.report.path,
    )


def find_default_release(table: ResultsTable) -> tuple[ResultRow | None, str]:
    """Return the model that `release` selects under the sweep's limits, or None, and the reason."""
    try:
        row, reason = select_optimized_model(table, Limits())
    except SlimError as error:
        return None, str(error)
    limits = table.resolve_limits(Limits())
    if exceeds_test_drop(row, limits):
        return None, f"{reason} {describe_test_drop(row, limits)}"
    return row, reason


def _describe_failure(sweep: SweepRecord, table: ResultsTable, trials: Sequence[TrialRecord]) -> str | None:
    if table.baseline_error or sweep.is_finished:
        return table.baseline_error
    for trial in trials:
        if trial.id == BASELINE_TRIAL_ID and trial.status == "failed":
            return f"The base model failed: {trial.reason}"
    searched_trials = [trial for trial in trials if trial.is_searched]
    if searched_trials and all(trial.status in ("failed", "stopped") for trial in searched_trials):
        return f"No trial is complete. {searched_trials[0].id}: {searched_trials[0].reason}"
    return None


def _is_finished(sweep: SweepRecord, statuses: Sequence[TrialStatus]) -> bool:
    if sweep.is_finished is not None:
        return sweep.is_finished
    return "running" not in statuses and len(statuses) >= (sweep.trials or 1)
