"""The figures and warnings that `pick` and `release` print about the selected model."""

from collections.abc import Sequence

from tracking.analysis.deployment import DeploymentMetrics
from tracking.analysis.diagnostics import describe_class_regressions, list_dataset_warnings
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.rounding import round_down, round_up
from tracking.analysis.violation_messages import describe_comparison, describe_test_drop, describe_violations
from tracking.analysis.violations import compare_groups, exceeds_test_drop, find_class_violations
from tracking.limits import Limits
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord


def summarize_model(table: ResultsTable, row: ResultRow, limits: Limits) -> list[str]:
    """Return lines with the drops and their standard errors, the recall, and the limited latencies.

    Args:
        table: The sweep's results, at the threshold `limits.conf`.
        row: The selected model.
        limits: The resolved limits.
    """
    drops = []
    for split, drop, noise in (
        ("val", row.map_drop, row.map_drop_noise),
        ("test", row.test_map_drop, row.test_map_drop_noise),
    ):
        if drop is not None:
            noise_text = "" if noise is None else f" (standard error {noise:.4f})"
            drops.append(f"{round_up(drop, 4):.4f} on {split}{noise_text}")
    lines = [f"Drop in {table.metric}: {', '.join(drops)}"] if drops else []
    if row.deployment and table.base_deployment:
        lines += _summarize_deployment(row.deployment, table.base_deployment, limits)
    return lines + _summarize_limited_latencies(row, limits)


def _summarize_deployment(
    metrics: DeploymentMetrics, baseline: DeploymentMetrics, limits: Limits
) -> list[str]:
    lines = []
    if metrics.recall is not None and baseline.recall is not None:
        # Only a classifier has no object sizes, and it has no threshold either.
        condition = f"At conf {metrics.conf:g}" if metrics.sizes else "By top class"
        lines.append(
            f"{condition}: mean precision {metrics.precision:.3f} (base {baseline.precision:.3f}), "
            f"mean recall {metrics.recall:.3f} (base {baseline.recall:.3f})"
        )
        for name in limits.min_recall:
            if name in metrics.classes:
                recall, baseline_recall = metrics.classes[name].recall, baseline.classes[name].recall
                lines.append(
                    f"Recall of {name}: {round_down(recall or 0, 3):.3f} (base {baseline_recall:.3f})"
                )
    worst = max(compare_groups(metrics, baseline), key=lambda comparison: comparison.drop, default=None)
    if worst and worst.drop > 0:
        lines.append(f"Largest drop: {round_up(worst.drop, 3):.3f} in {describe_comparison(worst)}")
    return lines


def _summarize_limited_latencies(row: ResultRow, limits: Limits) -> list[str]:
    """Describe the latencies that the table of models lacks: a limited p95, and other limited targets."""
    p95_targets = limits.get_latency_limits(row.target, "latency_p95_ms")
    other_targets = [target for target in limits.get_latency_limits(row.target) if target != row.target]
    lines = []
    for target in dict.fromkeys([*p95_targets, *other_targets]):
        result = row if target == row.target else row.elsewhere.get(target)
        if result and result.latency_ms is not None:
            line = f"Latency on {target}: median {round_up(result.latency_ms, 3):.3f} ms"
            if result.latency_p95_ms is not None:
                line += f", p95 {round_up(result.latency_p95_ms, 3):.3f} ms"
            lines.append(line)
    return lines


def list_model_warnings(
    sweep: SweepRecord, trials: Sequence[TrialRecord], table: ResultsTable, row: ResultRow, limits: Limits
) -> list[str]:
    """Return what a user should know before deploying the model of `row`.

    Args:
        sweep: The sweep's record.
        trials: The records of the baseline and of the model, among any others.
        table: The sweep's results, at the threshold `limits.conf`.
        row: The selected model.
        limits: The resolved limits.
    """
    trials_by_id = {trial.id: trial for trial in trials}
    baseline = trials_by_id[BASELINE_TRIAL_ID]
    warnings = []
    if exceeds_test_drop(row, limits):
        warnings.append(f"{describe_test_drop(row, limits)} `slimsweep release` refuses it.")
    if row.deployment and table.base_deployment:
        warnings += _list_deployment_warnings(row, row.deployment, table.base_deployment, table.metric)
    if regressions := describe_class_regressions(sweep, baseline, trials_by_id[row.trial], row.target):
        warnings.append(regressions)
    return warnings + list_dataset_warnings(sweep, baseline)


def _list_deployment_warnings(
    row: ResultRow, metrics: DeploymentMetrics, baseline: DeploymentMetrics, metric: str
) -> list[str]:
    warnings = []
    # The limits or --trial may have accepted what the default guard rejects.
    default_limits = Limits(conf=metrics.conf)
    if violations := find_class_violations(metrics, baseline, default_limits):
        warnings.append(f"{row.trial} has {describe_violations(violations, default_limits, metric)}.")
    if metrics.recall is None:
        warnings.append(
            "Recall by class and by object size was not checked, because this sweep's stored scores do not "
            "include it. `slimsweep run`, or a measured `slimsweep release`, evaluates its weights again."
        )
    elif baseline.recall == 0:
        warnings.append(
            f"The base model finds no object at conf {metrics.conf:g}, so no drop in recall can be detected. "
            "Pass a lower --conf."
        )
    return warnings
