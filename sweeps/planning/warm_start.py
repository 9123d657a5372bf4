"""Reads an earlier sweep's trials, as priors for a new sweep's search."""

from slimcore.errors import SlimError
from slimcore.results import Task
from sweeps.config.schema import SweepSettings
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import rank_models
from tracking.analysis.violations import find_violations
from tracking.limits import Limits
from tracking.records import PriorTrial, SweepRecord, WarmStart
from tracking.storage.sweep_directory import SweepDirectory


def load_warm_start(settings: SweepSettings, previous: SweepRecord | None) -> WarmStart | None:
    """Return the priors of `settings.warm_start`. Only that sweep's records are read.

    Args:
        settings: The new sweep's settings.
        previous: Its stored record, when resuming. Its priors are kept unless `warm_start` names another
            sweep that exists, so the earlier sweep may have been moved or deleted.

    Raises:
        SlimError: `warm_start` holds no sweep, holds this one, or has no usable trial.
    """
    stored = previous.warm_start if previous else None
    if settings.warm_start is None or (stored and stored.source == settings.warm_start):
        return stored
    directory = SweepDirectory(settings.warm_start)
    if stored and not directory.has_sweep():
        return stored
    try:
        return _read_warm_start(directory, settings, previous)
    except SlimError as error:
        raise SlimError(f"warm_start cannot be used. {error}") from error


def require_same_task(warm_start: WarmStart | None, task: Task) -> None:
    """Raise a `SlimError` if the earlier sweep's model had another task than `task`."""
    if warm_start and warm_start.task != task:
        raise SlimError(
            f"warm_start cannot be used. The task of {warm_start.source} is {warm_start.task}, but this "
            f"model's is {task}. Name a sweep with the same task, or remove warm_start."
        )


def _read_warm_start(
    directory: SweepDirectory, settings: SweepSettings, previous: SweepRecord | None
) -> WarmStart:
    source, sweep, trials = directory.root.path, directory.read_sweep(), directory.read_trials()
    if previous and previous.id == sweep.id:
        raise SlimError(f"{source} is the sweep that --out would resume. Pass a new directory as --out.")
    first_target = next(iter(settings.targets))
    table = ResultsTable.from_records(sweep, trials, first_target if first_target in sweep.targets else None)
    if table.baseline_error:
        raise SlimError(f"The base model of {source} failed its check, so that sweep's drops are not valid.")
    rows = [row for row in table.eligible_rows if row.is_pruned and row.map_drop is not None]
    if not rows:
        raise SlimError(f"{source} has no complete trial with a latency. Resume it, or remove warm_start.")

    records = {trial.id: trial for trial in trials}
    priors = [
        PriorTrial(
            id=row.trial,
            settings=row.settings,
            imgsz=sweep.get_trial_imgsz(records[row.trial]),
            draft_epochs=records[row.trial].draft,
            **row.model_dump(include={"ratio_reached", "map_drop", "speedup", "params", "gflops"}),
        )
        for row in rows
    ]
    best_row = _select_best_row(table, rows, settings.limits)
    return WarmStart(
        source=source,
        task=sweep.task,
        best_trial=best_row.trial,
        trials=tuple(priors),
        batch=sweep.settings["train"]["batch"],
    )


def _select_best_row(table: ResultsTable, rows: list[ResultRow], new_limits: Limits) -> ResultRow:
    """Return the earlier sweep's pick among `rows`, or its most accurate row if none qualifies.

    Only the new `max_map_drop` replaces that sweep's limits: the others refer to the new model and dataset.
    """
    overrides = Limits.parse(new_limits.model_dump(include={"max_map_drop"}, exclude_none=True))
    limits = table.resolve_limits(overrides)
    for row in rank_models(table, limits):
        if row in rows and not find_violations(row, table.base_deployment, limits):
            return row
    return min(rows, key=lambda row: row.map_drop or 0)
