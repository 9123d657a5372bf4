"""Converts trial records to Optuna trials, for the search and for `ResultsTable.study`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tracking.analysis.deployment import DeploymentMetrics
from tracking.analysis.result_row import ResultRow
from tracking.analysis.violations import find_class_violations
from tracking.limits import LATENCY_FIELDS, Limits
from tracking.records import SettingValue, TrialRecord

_ROW_METRICS = (
    "ratio_reached",
    "map50",
    "map50_95",
    "map_drop",
    "params",
    "gflops",
    "speedup",
    *LATENCY_FIELDS,
)
_STATES_BY_STATUS = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


def create_study(
    objectives: Sequence[str],
    *,
    study_name: str | None = None,
    sampler: BaseSampler | None = None,
    storage: BaseStorage | None = None,
) -> optuna.Study:
    """Create an empty study that maximizes `map50_95` and minimizes every other objective."""
    directions = [
        StudyDirection.MAXIMIZE if objective == "map50_95" else StudyDirection.MINIMIZE
        for objective in objectives
    ]
    # Optuna logs each new study to stderr.
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(
            study_name=study_name, directions=directions, sampler=sampler, storage=storage
        )
    finally:
        optuna.logging.set_verbosity(verbosity)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.set_metric_names(list(objectives))
    return study


def convert_record(
    record: TrialRecord,
    *,
    params: Mapping[str, Any],
    distributions: Mapping[str, BaseDistribution],
    metrics: Mapping[str, float | None],
    objectives: Sequence[str],
    limits: Limits,
) -> FrozenTrial:
    """Convert a trial record to an Optuna trial.

    Args:
        record: The trial. If it is complete but lacks a finite objective, its state is `FAIL`.
        params: The record's settings, as values of `distributions`.
        distributions: At least one for each of `params`.
        metrics: Values by the field names of `ResultRow`, or None where unknown. They become user attributes.
        objectives: The keys of `metrics` that the study optimizes.
        limits: Each limit that is set explicitly becomes a constraint: the metric minus the limit. The
            metric of a named target's limit is `FIELD[TARGET]`. `min_recall` and `max_class_drop` share one
            constraint, the metric `class_violation_count`.
    """
    finite_metrics = {
        name: value for name, value in metrics.items() if value is not None and math.isfinite(value)
    }
    state = _STATES_BY_STATUS[record.status]
    values = None
    if state == TrialState.COMPLETE:
        if finite_metrics.keys() >= set(objectives):
            values = [finite_metrics[objective] for objective in objectives]
        else:
            state = TrialState.FAIL

    user_attrs = {
        "trial": record.id,
        "status": record.status,
        "reason": record.reason,
        "draft_epochs": record.draft,
    }
    trial = optuna.trial.create_trial(
        state=state,
        values=values,
        params=dict(params),
        distributions={name: distributions[name] for name in params},
        user_attrs=user_attrs | {name: finite_metrics.get(name) for name in metrics},
        constraints=_compute_constraints(finite_metrics, limits),
    )
    trial.datetime_start = datetime.fromtimestamp(record.started)
    if state.is_finished():
        trial.datetime_complete = datetime.fromtimestamp(record.ended or record.started)
    return trial


def collect_row_metrics(
    row: ResultRow | None, baseline: DeploymentMetrics | None, limits: Limits
) -> dict[str, float | None]:
    """Return the `metrics` of `convert_record` for a table's row. A running trial has no row."""
    if row is None:
        return dict.fromkeys(_ROW_METRICS)
    metrics = {name: getattr(row, name) for name in _ROW_METRICS}
    for field in LATENCY_FIELDS:
        for target in limits.get_latency_limits(row.target, field):
            result = row if target == row.target else row.elsewhere.get(target)
            metrics[f"{field}[{target}]"] = getattr(result, field) if result else None
    if row.deployment and row.deployment.conf == limits.conf:
        metrics["class_violation_count"] = len(find_class_violations(row.deployment, baseline, limits))
    return metrics


def infer_distributions(trial_settings: Sequence[Mapping[str, SettingValue]]) -> dict[str, BaseDistribution]:
    """Return the narrowest distribution of each setting that contains its values in `trial_settings`."""
    values_by_name: dict[str, list[Any]] = {}
    for settings in trial_settings:
        for name, value in settings.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: _infer_distribution(values) for name, values in values_by_name.items()}


def _infer_distribution(values: Sequence[Any]) -> BaseDistribution:
    value_types = {type(value) for value in values}
    if value_types == {int}:
        return IntDistribution(min(values), max(values))
    if value_types <= {int, float}:
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(list(dict.fromkeys(values)))


def _compute_constraints(metrics: Mapping[str, float], limits: Limits) -> dict[str, float]:
    constraints = {}
    for metric_name, limit in limits.get_active_limits().items():
        limit_name = f"max_{metric_name}"
        if limit_name in limits.model_fields_set:
            # An unknown metric gives 0, since GPSampler requires the same constraint names in every trial.
            constraints[limit_name] = metrics.get(metric_name, limit) - limit
    for field in LATENCY_FIELDS:
        limits_by_target = getattr(limits, f"max_{field}")
        if isinstance(limits_by_target, dict):
            for target, limit in limits_by_target.items():
                constraints[f"max_{field}[{target}]"] = metrics.get(f"{field}[{target}]", limit) - limit
    if limits.min_recall or limits.max_class_drop is not None:
        constraints["class_limits"] = metrics.get("class_violation_count", 0)
    return constraints
