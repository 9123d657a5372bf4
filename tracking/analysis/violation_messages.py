"""Describes violated limits in messages for users."""

import shlex
from collections.abc import Sequence

from tracking.analysis.result_row import ResultRow
from tracking.analysis.rounding import round_down, round_up, round_up_significant
from tracking.analysis.violations import Comparison, Violation, ViolationType
from tracking.limits import Limits, format_flag

_MAX_LISTED_VIOLATIONS = 4
_NUMBER_FORMATS = {
    ViolationType.MAP_DROP: "{:.4f}",
    ViolationType.PARAMS: "{:,.0f}",
    ViolationType.GFLOPS: "{:.4g}",
}
_VALUE_TEMPLATES = {
    ViolationType.MAP_DROP: "a drop of {value} in {metric}",
    ViolationType.LATENCY: "{value} ms on {subject}",
    ViolationType.LATENCY_P95: "a p95 of {value} ms on {subject}",
    ViolationType.PARAMS: "{value} parameters",
    ViolationType.GFLOPS: "{value} GFLOPs",
    ViolationType.MIN_RECALL: "a recall of {value} for {subject}",
}
_MISSING_VALUE_TEMPLATES = {
    ViolationType.LATENCY: "no latency measurement on {subject}",
    ViolationType.LATENCY_P95: "no undisturbed p95 measurement on {subject}",
    ViolationType.MIN_RECALL: "no recall measurement for {subject}",
}


def describe_value(violation: Violation, metric: str) -> str:
    """Describe the measured value, as in `2.000 ms on pi`. `metric` is the name of the task's metric."""
    if comparison := violation.comparison:
        return f"a drop of {round_up(comparison.drop, 3):.3f} in {describe_comparison(comparison)}"
    if violation.value is None:
        return _MISSING_VALUE_TEMPLATES[violation.type].format(subject=violation.subject)
    value = _format_number(violation.type, _round_to_satisfiable_limit(violation.type, violation.value))
    return _VALUE_TEMPLATES[violation.type].format(value=value, metric=metric, subject=violation.subject)


def describe_comparison(comparison: Comparison) -> str:
    """Name the metric and its class or size, with both values and the object count."""
    group = f"{comparison.name} objects" if comparison.is_size else comparison.name
    return (
        f"the {comparison.metric} of {group} ({comparison.baseline_value:.3f} to {comparison.value:.3f}, "
        f"{comparison.objects:,} objects in val)"
    )


def describe_violations(violations: Sequence[Violation], limits: Limits, metric: str) -> str:
    """Describe the first few violations: each measured value, its limit and the distance between them."""
    descriptions = [_describe_violation(item, limits, metric) for item in violations[:_MAX_LISTED_VIOLATIONS]]
    if len(violations) > _MAX_LISTED_VIOLATIONS:
        descriptions.append(f"{len(violations) - _MAX_LISTED_VIOLATIONS} more violations")
    return ", and ".join(descriptions)


def describe_test_drop(row: ResultRow, limits: Limits) -> str:
    """Return a sentence for a row of which `exceeds_test_drop` is true."""
    return (
        f"On the test split, {row.trial} has a drop of {row.test_map_drop:.4f} with a standard error of "
        f"{row.test_map_drop_noise:.4f}, which exceeds {limits.format_cli_flags('map_drop')} "
        "by more than noise."
    )


def _describe_violation(violation: Violation, limits: Limits, metric: str) -> str:
    value = describe_value(violation, metric)
    if violation.type == ViolationType.GUARD:
        return f"{value}, which is a third or more and beyond noise"
    flags = shlex.join(format_violated_flags(violation, limits))
    if violation.value is None:
        return f"{value}, which {flags} requires"
    distance = _format_number(violation.type, abs(violation.value - violation.limit))
    return f"{value}, which is {distance} {'over' if violation.value > violation.limit else 'under'} {flags}"


def format_violated_flags(violation: Violation, limits: Limits) -> list[str]:
    """Return the command-line arguments that set the violated limit. The default guard has none."""
    if violation.type == ViolationType.GUARD:
        return []
    prefix = f"{violation.subject}=" if isinstance(getattr(limits, violation.type), dict) else ""
    return [format_flag(violation.type), f"{prefix}{violation.limit:.12g}"]


def _round_to_satisfiable_limit(violation_type: ViolationType, value: float) -> float:
    """Round to the precision of `_NUMBER_FORMATS`, so that `value` satisfies a limit of the result."""
    if violation_type == ViolationType.MIN_RECALL:
        return round_down(value, 3)
    if violation_type == ViolationType.GFLOPS:
        return round_up_significant(value, 4)
    return round_up(value, 4 if violation_type == ViolationType.MAP_DROP else 3)


def _format_number(violation_type: ViolationType, value: float) -> str:
    return _NUMBER_FORMATS.get(violation_type, "{:.3f}").format(value)
