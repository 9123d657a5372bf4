"""Diagnostics for a sweep: narrow search ranges, ineffective sparse training and per-class regressions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from slimcore.data.compatibility import format_class_names
from slimcore.data.dataset_warnings import list_val_size_warnings
from slimcore.results import Histogram
from tracking.analysis.precision import get_target_evaluation
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord

RANGE_BOUNDARY_FACTOR = 1.15
"""A trial is at a bound of the ratio range if its `1 - ratio` is within this factor of the bound's."""
CLASS_DROP_MARGIN = 0.03
"""A class has regressed if its AP drop is twice the mean drop, and exceeds the mean by this margin."""
MAX_GAMMA_MEAN_RATIO = 0.75
"""Sparse training is effective if it reduces the mean |γ| to at most this fraction of the baseline's."""
MIN_NEAR_ZERO_GAIN = 0.1
"""Sparse training is also effective if it moves more than this fraction of the channels to |γ| near zero."""
MAX_UNDETECTED_AP_FRACTION = 0.05
"""The baseline fails on a class whose AP is under this fraction of the best class's AP."""
MIN_CLASS_OBJECT_COUNT = 10
"""With fewer val objects, an AP near zero may be chance."""
_MIN_TRIALS_FOR_RANGE_CHECK = 6
_MAX_LISTED_CLASSES = 3


def list_dataset_warnings(sweep: SweepRecord, baseline: TrialRecord | None) -> list[str]:
    """Return warnings about the val split's size and the class ids, and those stored in `sweep`."""
    warnings = [*list_val_size_warnings(sweep.images["val"]), *sweep.dataset_warnings]
    if warning := describe_undetected_classes(sweep, baseline):
        warnings.append(warning)
    return warnings


def describe_undetected_classes(sweep: SweepRecord, baseline: TrialRecord | None) -> str | None:
    """Name the classes on which the baseline scores near zero, if there are two or more.

    That is the effect of swapping some class ids, which may leave the mean score above the baseline check.
    """
    if not (baseline and baseline.measures and baseline.measures.val.per_class):
        return None
    per_class = baseline.measures.val.per_class
    threshold = MAX_UNDETECTED_AP_FRACTION * max(ap for _, ap in per_class)
    names = [
        name
        for name, ap in per_class
        if ap < threshold and sweep.objects.get(name, 0) >= MIN_CLASS_OBJECT_COUNT
    ]
    if len(names) < 2:
        return None
    return (
        f"The base model scores near zero on the classes {format_class_names(names)}. If their ids differ "
        "from those that it was trained with, the mAP drops are not valid"
    )


def list_sweep_diagnostics(
    sweep: SweepRecord, trials: Sequence[TrialRecord], table: ResultsTable
) -> list[str]:
    """Return messages about search ranges, sparsity and disturbed latencies, or none for a bad baseline."""
    if table.baseline_error:
        return []
    search = sweep.settings.get("search", {})
    draft_ids = {trial.id for trial in trials if trial.draft}
    rows = [row for row in table.eligible_rows if row.is_pruned and row.map_drop is not None]
    max_map_drop = table.limits.max_map_drop
    feasible_rows = []
    # The range checks look for the fastest model within a drop, which a sweep without that limit does not.
    if max_map_drop is not None:
        feasible_rows = [row for row in rows if (row.map_drop or 0) <= max_map_drop]
    fully_trained_rows = [row for row in rows if row.trial not in draft_ids]
    messages = list(_check_ratio_range(search.get("ratio"), fully_trained_rows, feasible_rows, table))
    if feasible_rows and len(fully_trained_rows) >= _MIN_TRIALS_FOR_RANGE_CHECK:
        messages.extend(_check_other_ranges(search, best_row=feasible_rows[0]))
    messages.extend(_check_sparsity(trials))
    if warning := table.describe_disturbed_trials():
        messages.append(warning)
    return messages


def describe_class_regressions(
    sweep: SweepRecord, baseline: TrialRecord | None, trial: TrialRecord, target: str | None = None
) -> str | None:
    """Describe the classes whose AP drop far exceeds the mean drop, as defined by `CLASS_DROP_MARGIN`.

    The trial's scores are in the precision of `target`, by default the sweep's first.

    Returns:
        One sentence, or None if no class has regressed or either model has no scores.
    """
    evaluation = get_target_evaluation(sweep, trial, target or sweep.targets[0])
    if not (baseline and baseline.measures and evaluation):
        return None
    baseline_metrics, trial_metrics = baseline.measures.val, evaluation.val
    mean_drop = baseline_metrics.map50_95 - trial_metrics.map50_95
    threshold = max(mean_drop, 0) + max(mean_drop, CLASS_DROP_MARGIN)
    pairs = zip(baseline_metrics.per_class, trial_metrics.per_class, strict=False)
    drops = [(baseline_ap - trial_ap, name) for (name, baseline_ap), (_, trial_ap) in pairs]
    regressions = sorted(((drop, name) for drop, name in drops if drop > threshold), reverse=True)
    if not regressions:
        return None
    descriptions = []
    for drop, name in regressions[:_MAX_LISTED_CLASSES]:
        description = f"{name} loses {drop:.3f}"
        if name in sweep.objects:
            description += f" on its {sweep.objects[name]:,} objects"
        descriptions.append(description)
    summary = "; ".join(descriptions)
    if len(regressions) > _MAX_LISTED_CLASSES:
        summary += f", and {len(regressions) - _MAX_LISTED_CLASSES} more classes regress"
    direction = "loses" if mean_drop >= 0 else "gains"
    return f"{trial.id} {direction} {abs(mean_drop):.3f} on average, but {summary}."


def is_sparsity_effective(trial: TrialRecord, baseline: TrialRecord | None) -> bool | None:
    """Return whether sparse training reduced the trial's BatchNorm scales relative to the baseline's.

    Returns:
        None if the trial had no sparse training, or a required histogram is missing.
    """
    if not trial.prune or not trial.settings.get("sparsity"):
        return None
    if trial.settings.get("criterion", "gamma") in {"gamma", "gamma_weights"}:
        # With uniform scales, the removed channels hold a proportional fraction of the total |γ|.
        channel_count = sum(layer.before for layer in trial.prune.layers)
        removed_count = channel_count - sum(layer.after for layer in trial.prune.layers)
        if removed_count and trial.prune.removed_gamma_share > 0.5 * removed_count / channel_count:
            return False
    if not (baseline and baseline.measures and baseline.measures.gammas and trial.prune.gammas):
        return None
    return _has_gamma_decreased(baseline.measures.gammas, trial.prune.gammas)


def _has_gamma_decreased(baseline: Histogram, sparse: Histogram) -> bool:
    if sparse.mean <= MAX_GAMMA_MEAN_RATIO * baseline.mean:
        return True
    # Bin widths are powers of two, so the wider first bin ends on a bin edge of both histograms.
    threshold = max(baseline.width, sparse.width)
    gain = _get_fraction_below(sparse, threshold) - _get_fraction_below(baseline, threshold)
    return gain > MIN_NEAR_ZERO_GAIN


def _get_fraction_below(histogram: Histogram, threshold: float) -> float:
    return sum(histogram.counts[: round(threshold / histogram.width)]) / sum(histogram.counts)


def _check_ratio_range(
    ratio_range: Any,
    fully_trained_rows: Sequence[ResultRow],
    feasible_rows: Sequence[ResultRow],
    table: ResultsTable,
) -> Iterator[str]:
    if not isinstance(ratio_range, dict | list) or table.limits.max_map_drop is None:
        return
    ratios = ratio_range.values() if isinstance(ratio_range, dict) else ratio_range
    low, high = min(ratios), max(ratios)
    limit_flag = table.limits.format_cli_flags("map_drop")
    # Use `ratio_reached`: a wider range does not help a trial that exhausted its prunable channels.
    rows_near_high = [
        row for row in feasible_rows if 1 - (row.ratio_reached or 0) <= RANGE_BOUNDARY_FACTOR * (1 - high)
    ]
    rows_near_low = [
        row
        for row in fully_trained_rows
        if (1 - float(row.settings.get("ratio", 1))) * RANGE_BOUNDARY_FACTOR >= 1 - low
    ]
    if rows_near_high:
        yield (
            f"The range of ratio is too narrow: {rows_near_high[0].trial} is near the upper bound, {high:g}, "
            f"and still satisfies {limit_flag}. Raise search.ratio, and run again with more --trials."
        )
    elif rows_near_low and not feasible_rows and low > 0.05:
        yield (
            f"The range of ratio is too narrow: {rows_near_low[0].trial} is near the lower bound, {low:g}, "
            f"and still violates {limit_flag}. Lower search.ratio, and run again with more --trials."
        )


def _check_other_ranges(search: dict[str, Any], best_row: ResultRow) -> Iterator[str]:
    for name, bounds in search.items():
        if name == "ratio" or not isinstance(bounds, dict) or name not in best_row.settings:
            continue
        low, high = bounds["low"], bounds["high"]
        value = float(best_row.settings[name])
        if low == high or not low <= value <= high:
            continue
        if name == "sparsity" and low > 0:
            position = (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
        else:
            position = (value - low) / (high - low)
        if position > 0.9 or (position < 0.1 and low > 0):
            yield (
                f"The range of {name} may be too narrow: the best model, {best_row.trial}, has "
                f"{name}={value:g}, near a bound of [{low:g}, {high:g}]. Widen search.{name} at that bound."
            )


def _check_sparsity(trials: Sequence[TrialRecord]) -> Iterator[str]:
    """Report only if no trial was effective, because a search samples weak coefficients by design."""
    baseline = next((trial for trial in trials if trial.id == BASELINE_TRIAL_ID), None)
    sparse_trials = [trial for trial in trials if trial.settings.get("sparsity") and trial.prune]
    if sparse_trials and all(is_sparsity_effective(trial, baseline) is False for trial in sparse_trials):
        max_sparsity = max(float(trial.settings["sparsity"]) for trial in sparse_trials)
        yield (
            f"Sparse training was ineffective in every trial so far, with sparsity up to {max_sparsity:g}: "
            "the BatchNorm scales remained too large. If those trials lost accuracy, raise search.sparsity."
        )
