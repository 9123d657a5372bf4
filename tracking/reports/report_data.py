"""Serializes a sweep for the report's scripts, which read it as the global `sweep`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from slimcore.deployment_counts import OBJECT_SIZES
from slimcore.results import AccuracyMetrics, EpochMetrics
from tracking.analysis.deployment import DeploymentMetrics
from tracking.analysis.diagnostics import describe_class_regressions, is_sparsity_effective
from tracking.analysis.gain import GainPart, split_gains
from tracking.analysis.precision import get_target_evaluation
from tracking.analysis.result_row import ResultRow, list_setting_names
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.violations import MAX_TEST_STANDARD_ERRORS
from tracking.limits import LATENCY_FIELDS, LIMIT_MARGIN_FACTOR, get_default_map_drop
from tracking.records import SweepRecord, TrialRecord
from tracking.reports.class_data import ClassDataSerializer, list_thresholds

_SHARED_FIELDS = {
    "trial",
    "status",
    "settings",
    "input_height",
    "input_width",
    "epochs",
    "extends",
    "ratio_reached",
    "float_map50_95",
    "params",
    "gflops",
    "weights",
    "reason",
    "reference",
}
_PER_TARGET_FIELDS = (
    "score_precision",
    "map50_95",
    "map_drop",
    "map_drop_noise",
    "test_map50_95",
    "test_map_drop",
    "test_map_drop_noise",
    *LATENCY_FIELDS,
    "latency_disturbed",
    "speedup",
    "pareto",
    "profile_violation",
)

Layout = tuple[tuple[str, int], ...]
"""The name and unpruned channel count of each layer."""


def serialize_sweep(
    sweep: SweepRecord,
    trials: Sequence[TrialRecord],
    baseline: TrialRecord | None,
    tables: Mapping[str, ResultsTable],
) -> dict[str, Any]:
    """Serialize the results that the page selects from, without the details of each trial.

    Args:
        sweep: The sweep's record.
        trials: All trial records of the sweep.
        baseline: The baseline's record, if it exists.
        tables: The results on each target, with the sweep's first target first.
    """
    table = tables[sweep.targets[0]]
    rows = (*table.rows, *table.references)
    trials_by_id = {trial.id: trial for trial in trials}
    records = [trials_by_id[row.trial] for row in rows]
    baseline_accuracy = baseline.measures.val if baseline and baseline.measures else None
    evaluations = _EvaluationPool()
    baseline_index = evaluations.add(baseline_accuracy)
    targets = []
    for name, target_table in tables.items():
        target = _serialize_target(target_table)
        results = [get_target_evaluation(sweep, trial, name) for trial in records]
        target["columns"] |= {
            "evaluationIndex": [evaluations.add(result.val if result else None) for result in results],
            "classRegressions": [
                describe_class_regressions(sweep, baseline, trial, name) for trial in records
            ],
        }
        targets.append(target)
    groups = _find_groups(table)
    thresholds = list_thresholds(len(rows), table.limits.conf)
    serializer = ClassDataSerializer(groups, baseline_accuracy, thresholds)
    return {
        "task": sweep.task,
        "metric": table.metric,
        "needsTrust": bool(sweep.settings.get("trust_model")),
        "hasInvalidBaseline": table.baseline_error is not None,
        "defaultMapDrop": get_default_map_drop(table.base.float_map50_95 if table.base else None),
        "latencyMarginFactor": LIMIT_MARGIN_FACTOR,
        "maxTestStandardErrors": MAX_TEST_STANDARD_ERRORS,
        "targets": targets,
        # The input shape has a column of its own.
        "settings": [name for name in list_setting_names(table.rows) if name != "imgsz"],
        "rows": [_serialize_row(row) for row in rows],
        "classNames": sweep.class_names,
        "examples": [example.model_dump() for example in sweep.examples],
        "thresholds": thresholds,
        "hasCounts": groups.recall is not None,
        "classes": [(name, group.objects) for name, group in groups.classes.items()],
        "sizes": [(name, group.objects) for name, group in groups.sizes.items()],
        "sizeBounds": list(OBJECT_SIZES.items()),
        "evaluations": [serializer.serialize(accuracy) for accuracy in evaluations.items],
        "baselineEvaluationIndex": baseline_index,
    }


class _EvaluationPool:
    """Lists each evaluation once, although all targets with the same precision refer to it."""

    def __init__(self) -> None:
        self.items: list[AccuracyMetrics] = []
        self._index_by_identity: dict[int, int] = {}

    def add(self, accuracy: AccuracyMetrics | None) -> int | None:
        """Return the index of `accuracy` in `items`, or None if it is None."""
        if accuracy is None:
            return None
        if id(accuracy) not in self._index_by_identity:
            self._index_by_identity[id(accuracy)] = len(self.items)
            self.items.append(accuracy)
        return self._index_by_identity[id(accuracy)]


def _find_groups(table: ResultsTable) -> DeploymentMetrics:
    """Return metrics that list the val split's classes and object sizes, preferably with detection counts."""
    rows = (*table.rows, *table.references)
    candidates = [
        metrics for metrics in (table.base_deployment, *(row.deployment for row in rows)) if metrics
    ]
    empty_metrics = DeploymentMetrics(conf=table.limits.conf)
    return max(candidates, key=lambda metrics: metrics.recall is not None, default=empty_metrics)


def _serialize_row(row: ResultRow) -> dict[str, Any]:
    fields = row.model_dump(include=_SHARED_FIELDS, exclude_none=True) | {"label": row.label}
    if row.is_resized:
        fields["is_resized"] = True
    return fields


def _serialize_target(table: ResultsTable) -> dict[str, Any]:
    """Serialize one target. Each of its `columns` has one value per row of the page."""
    rows = (*table.rows, *table.references)
    columns = {field: [getattr(row, field) for row in rows] for field in _PER_TARGET_FIELDS}
    gains = split_gains(table)
    columns["gain"] = [[_serialize_gain_part(part) for part in gains.get(row.trial, ())] for row in rows]
    limits = table.sweep_limits.model_dump()
    # Names are the user's text, so they are list items and not the keys of JavaScript objects.
    limits["min_recall"] = list(table.sweep_limits.min_recall.items())
    for field in LATENCY_FIELDS:
        limits[f"max_{field}"] = list(table.sweep_limits.get_latency_limits(table.target, field).items())
    return {"name": table.target, "limits": limits, "notice": table.precision_notice, "columns": columns}


def _serialize_gain_part(part: GainPart) -> tuple[str, float | None, float]:
    speedup = None if part.speedup is None else round(part.speedup, 4)
    return part.optimization, speedup, round(part.map_drop, 5)


def serialize_trial(
    baseline: TrialRecord | None, trial: TrialRecord, layouts: dict[Layout, int]
) -> dict[str, Any]:
    """Serialize the detail view of `trial`. Its layout is deduplicated in `layouts` and stored by index."""
    detail: dict[str, Any] = {
        "curves": {stage: _serialize_curves(epochs) for stage, epochs in trial.curves.items()},
        "isDraft": bool(trial.draft),
        "isSparsityEffective": is_sparsity_effective(trial, baseline),
    }
    if trial.measures:
        detail["detections"] = trial.measures.marks
        detail |= trial.measures.model_dump(include={"gammas"})
    if prune := trial.prune:
        layout = tuple((layer.name, layer.before) for layer in prune.layers)
        detail["layoutIndex"] = layouts.setdefault(layout, len(layouts))
        detail["gammasBeforePruning"] = prune.gammas.model_dump() if prune.gammas else None
        detail["channelCounts"] = [layer.after for layer in prune.layers]
        detail |= prune.model_dump(
            include={"measure", "safe_gamma", "safe_ratio", "removed_blocks", "whole_blocks", "levels"}
        )
    return detail


def _serialize_curves(epochs: Sequence[EpochMetrics]) -> dict[str, list[float | None]]:
    """Return one series per metric, with None for missing or non-finite values."""
    names = dict.fromkeys(name for epoch in epochs for name in epoch.values)
    series = {name: [_round_value(epoch.values.get(name, math.nan)) for epoch in epochs] for name in names}
    return series | {"epoch": [epoch.epoch for epoch in epochs]}


def _round_value(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
