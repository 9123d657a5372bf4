"""Incrementally updates an MLflow run to match its trial record."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence

from mlflow.entities import Metric, Param, Run, RunTag

from slimcore.results import METRIC_NAMES
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.mlflow_backend.client import TRIAL_TAG, MlflowExperimentClient, to_milliseconds
from tracking.mlflow_backend.metric_names import (
    DEPLOYMENT_METRIC_PREFIXES,
    get_class_metrics,
    get_deployment_metrics,
    sanitize_metric_name,
)
from tracking.records import SweepRecord, TrialRecord
from tracking.status import find_default_release
from tracking.storage.integrity import DamagedFileError, open_stored_file
from tracking.storage.path import StoragePath

PARENT_RUN_ID = "all"
"""The value of `TRIAL_TAG` on the sweep's parent run."""

_CURVES_TAG = "slimsweep.curves"
_WEIGHTS_ERROR_TAG = "weights_error"
_RUN_STATUSES = {"running": "RUNNING", "complete": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


def find_runs(store: MlflowExperimentClient, trial_id: str) -> list[Run]:
    """Return the sweep's runs for `trial_id`, newest first."""
    return store.search_runs(f"tags.`{TRIAL_TAG}` = '{trial_id}'")


def ensure_parent_run(store: MlflowExperimentClient, sweep: SweepRecord) -> Run:
    """Get or create the sweep's parent run, and update its parameters and tags."""
    existing_runs = find_runs(store, PARENT_RUN_ID)
    run = existing_runs[0] if existing_runs else store.create_run(sweep.name, PARENT_RUN_ID, sweep.created)
    # MLflow parameters are immutable, so values that can change on resume are logged as tags.
    params = sweep.model_dump(include={"task", "imgsz", "model_digest", "data_digest"})
    tags = {"model": sweep.model, "data": sweep.data, "trials": str(sweep.trials or "")}
    _log_changes(
        store, run, params, [], tags | {"metric": METRIC_NAMES[sweep.task], "target": sweep.targets[0]}
    )
    return run


def log_sweep_summary(store: MlflowExperimentClient, parent: Run, table: ResultsTable) -> None:
    """Log the trial counts and the metrics of the baseline and the pick to the parent run."""
    pick, _ = find_default_release(table)
    statuses = [row.status for row in table.rows if row.is_pruned]
    values: dict[str, float] = {
        f"trials/{status}": statuses.count(status) for status in ("complete", "stopped", "failed")
    }
    for prefix, row in (("base", table.base), ("pick", pick)):
        if row:
            values |= {f"{prefix}/{name}": value for name, value in get_numeric_fields(row).items()}
    metrics = _list_changed_metrics(parent, values, lambda name: name.startswith(("base/", "pick/")))
    _log_changes(store, parent, {}, metrics, {"pick": pick.trial if pick else "none"})


def get_numeric_fields(row: ResultRow) -> dict[str, float]:
    """Return the metrics of `row` that were measured, by field name. Those by class are omitted."""
    values = {name: value for name, value in row if type(value) in (int, float)}
    return values | get_deployment_metrics(row.deployment)


def ensure_child_run(store: MlflowExperimentClient, trial: TrialRecord, candidates: Sequence[Run]) -> Run:
    """Return the run in `candidates` that `trial` continues, or create one, and delete the others.

    The run of an abandoned attempt cannot be reused, because MLflow cannot delete logged metrics.
    """
    candidates = [run for run in candidates if run.info.lifecycle_stage == "active"]
    resumable_run = next((run for run in candidates if _can_continue_run(run, trial)), None)
    for run in candidates:
        if run is not resumable_run:
            store.client.delete_run(run.info.run_id)
    return resumable_run or store.create_run(trial.id, trial.id, trial.started)


def update_child_run(
    store: MlflowExperimentClient,
    run: Run,
    parent: Run,
    trial: TrialRecord,
    row: ResultRow | None,
    root: StoragePath,
) -> None:
    """Log the parameters, metrics, tags, checkpoint and status that `run` does not have yet.

    Args:
        store: An open client.
        run: The trial's run.
        parent: The sweep's parent run.
        trial: The trial's record.
        row: The trial's results. None while the trial is running.
        root: The sweep directory, to which `trial.weights` is relative.
    """
    epoch_counts = {stage: len(epochs) for stage, epochs in trial.curves.items()}
    tags = {
        "mlflow.parentRunId": parent.info.run_id,
        "status": trial.status,
        "pareto": "true" if row and row.pareto else "false",
        _CURVES_TAG: json.dumps(
            {"epochs": epoch_counts, "digest": _compute_curve_digest(trial, epoch_counts)}
        ),
    }
    if row and row.latency_ms is not None:
        tags["target"] = row.target
    if row and trial.measures:
        tags["score_precision"] = row.score_precision
    if trial.measures and trial.measures.evaluator:
        tags["evaluator"] = trial.measures.evaluator
    if trial.reference:
        tags["reference"] = trial.reference
    if trial.reason:
        tags["reason"] = trial.reason[:5000]
    elif "reason" in run.data.tags:
        store.client.delete_tag(run.info.run_id, "reason")
    if trial.weights and run.data.tags.get("weights") != trial.weights:
        tags |= _upload_weights(store, run, root, trial.weights)
    _log_changes(
        store,
        run,
        trial.settings,
        _list_new_epoch_metrics(run, trial) + _list_new_summary_metrics(run, row),
        tags,
    )
    set_status(store, run, _RUN_STATUSES[trial.status], trial.ended)


def _upload_weights(
    store: MlflowExperimentClient, run: Run, root: StoragePath, weights: str
) -> dict[str, str]:
    """Upload a checkpoint that matches its digest, and return the tags that record the outcome."""
    try:
        with open_stored_file(root, weights) as path:
            store.upload_artifact(run, path, "weights")
    except DamagedFileError as error:
        return {_WEIGHTS_ERROR_TAG: str(error)}
    if _WEIGHTS_ERROR_TAG in run.data.tags:
        store.client.delete_tag(run.info.run_id, _WEIGHTS_ERROR_TAG)
    return {"weights": weights}


def set_status(store: MlflowExperimentClient, run: Run, status: str, end_time: float | None = None) -> None:
    """Set the run's status. A terminal status records `end_time` (Unix seconds), or the current time."""
    if run.info.status == status:
        return
    if status == "RUNNING":
        store.client.update_run(run.info.run_id, status)
    else:
        store.client.set_terminated(run.info.run_id, status, to_milliseconds(end_time or time.time()))


def _log_changes(
    store: MlflowExperimentClient,
    run: Run,
    params: Mapping[str, object],
    metrics: list[Metric],
    tags: Mapping[str, str],
) -> None:
    new_params = [Param(key, str(value)) for key, value in params.items() if key not in run.data.params]
    new_tags = [RunTag(key, value) for key, value in tags.items() if run.data.tags.get(key) != value]
    # Log the tags last, because they record which data has been logged.
    store.client.log_batch(run.info.run_id, metrics, new_params, synchronous=True)
    store.client.log_batch(run.info.run_id, tags=new_tags, synchronous=True)


def _read_logged_curves(run: Run) -> tuple[dict[str, int], str | None]:
    logged = json.loads(run.data.tags.get(_CURVES_TAG, "{}"))
    return logged.get("epochs", {}), logged.get("digest")


def _compute_curve_digest(trial: TrialRecord, epoch_counts: Mapping[str, int]) -> str:
    """Hash the metrics of the first `epoch_counts[stage]` epochs of each stage."""
    curves = {
        stage: [epoch.values for epoch in trial.curves.get(stage, ())[:count]]
        for stage, count in epoch_counts.items()
    }
    return hashlib.sha256(json.dumps(curves, sort_keys=True).encode()).hexdigest()[:12]


def _can_continue_run(run: Run, trial: TrialRecord) -> bool:
    """Return whether `run` has the trial's start time, and its curves are a prefix of the trial's."""
    epoch_counts, digest = _read_logged_curves(run)
    if run.info.start_time != to_milliseconds(trial.started):
        return False
    return digest is None or digest == _compute_curve_digest(trial, epoch_counts)


def _list_new_epoch_metrics(run: Run, trial: TrialRecord) -> list[Metric]:
    epoch_counts, _ = _read_logged_curves(run)
    # MLflow ignores exact duplicates, so a deterministic timestamp makes logging idempotent.
    return [
        Metric(f"{stage}/{sanitize_metric_name(name)}", value, run.info.start_time + epoch.epoch, epoch.epoch)
        for stage, epochs in trial.curves.items()
        for epoch in epochs[epoch_counts.get(stage, 0) :]
        for name, value in epoch.values.items()
    ]


def _list_new_summary_metrics(run: Run, row: ResultRow | None) -> list[Metric]:
    values = {}
    if row:
        values = get_numeric_fields(row) | get_class_metrics(row.deployment)
        for target, result in row.elsewhere.items():
            if result.latency_ms is not None:
                values[f"latency_ms_{sanitize_metric_name(target).replace('/', '_')}"] = result.latency_ms
    return _list_changed_metrics(
        run,
        values,
        lambda name: (
            name in ResultRow.model_fields or name.startswith(("latency_ms_", *DEPLOYMENT_METRIC_PREFIXES))
        ),
    )


def _list_changed_metrics(
    run: Run, current_values: Mapping[str, float], is_summary_metric: Callable[[str], bool]
) -> list[Metric]:
    """Return the changed metrics, with NaN for removed ones. MLflow displays a step's latest value."""
    values = dict(current_values)
    for name, logged in run.data.metrics.items():
        if is_summary_metric(name) and name not in values and not math.isnan(logged):
            values[name] = math.nan
    now = to_milliseconds(time.time())
    return [
        Metric(name, value, now, 0) for name, value in values.items() if run.data.metrics.get(name) != value
    ]
