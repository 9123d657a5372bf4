"""Decides which limits a model violates. `pick`, `release`, the search and the report share these rules."""

import functools
from collections.abc import Iterator
from enum import StrEnum
from statistics import NormalDist
from typing import Any, NamedTuple

from tracking.analysis.deployment import DeploymentMetrics
from tracking.analysis.result_row import ResultRow
from tracking.limits import Limits

GUARD_RELATIVE_DROP = 1 / 3
"""The guard applies to a drop of at least this fraction of the baseline's value."""
GUARD_MIN_DROP = 0.02
"""The guard ignores a smaller absolute drop, which another training seed can cause."""
GUARD_FALSE_ALARM_RATE = 0.05
"""The probability that sampling noise alone exceeds the noise threshold in any of a model's comparisons."""
MAX_TEST_STANDARD_ERRORS = 2
"""A test drop is within noise if it exceeds `max_map_drop` by at most this many standard errors."""


class ViolationType(StrEnum):
    """The rule that a model violates. Except for `GUARD`, each value is a field of `Limits`."""

    MAP_DROP = "max_map_drop"
    LATENCY = "max_latency_ms"
    LATENCY_P95 = "max_latency_p95_ms"
    PARAMS = "max_params"
    GFLOPS = "max_gflops"
    CLASS_DROP = "max_class_drop"
    MIN_RECALL = "min_recall"
    GUARD = "guard"


class Comparison(NamedTuple):
    """One metric of a class or an object size, for a model and for the baseline."""

    name: str
    is_size: bool
    metric: str
    """`AP` or `recall`."""
    value: float
    baseline_value: float
    objects: int

    @property
    def drop(self) -> float:
        # Rounded so that a drop from 0.8 to 0.7 is within a limit of 0.1.
        return round(self.baseline_value - self.value, 9)


class Violation(NamedTuple):
    """A limit that a model does not satisfy."""

    type: ViolationType
    value: float | None
    """None if the limit requires a measurement that the model lacks."""
    limit: float
    subject: str | None = None
    """The target of a latency limit, or the class of `min_recall`."""
    comparison: Comparison | None = None
    """For `CLASS_DROP` and `GUARD`, the metric whose drop is `value`."""


def is_eligible(row: ResultRow) -> bool:
    """Return whether `row` is measured and meets the target's profile, which no option of `pick` relaxes."""
    return row.is_measured and not row.profile_violation


def find_violations(row: ResultRow, baseline: DeploymentMetrics | None, limits: Limits) -> list[Violation]:
    """Return every limit that `row` violates.

    Args:
        row: The model's results, at the threshold `limits.conf`.
        baseline: The `base_deployment` of the same table.
        limits: The result of `ResultsTable.resolve_limits`.
    """
    return list(iterate_violations(row, baseline, limits))


def satisfies_limits(row: ResultRow, baseline: DeploymentMetrics | None, limits: Limits) -> bool:
    """Return whether `find_violations` is empty. It stops at the first violation."""
    return next(iterate_violations(row, baseline, limits), None) is None


def iterate_violations(
    row: ResultRow, baseline: DeploymentMetrics | None, limits: Limits
) -> Iterator[Violation]:
    """Yield the result of `find_violations`. The classes are compared last, since that takes the longest."""
    for violation_type, value, limit in (
        (ViolationType.MAP_DROP, row.map_drop, limits.max_map_drop),
        (ViolationType.PARAMS, row.params, limits.max_params),
        (ViolationType.GFLOPS, row.gflops, limits.max_gflops),
    ):
        if value is not None and limit is not None and value > limit:
            yield Violation(violation_type, value, limit)
    for violation_type, field in (
        (ViolationType.LATENCY, "latency_ms"),
        (ViolationType.LATENCY_P95, "latency_p95_ms"),
    ):
        for target, limit in limits.get_latency_limits(row.target, field).items():
            result = row if target == row.target else row.elsewhere.get(target)
            latency_ms = getattr(result, field) if result else None
            if latency_ms is None or latency_ms > limit:
                yield Violation(violation_type, latency_ms, limit, target)
    if row.deployment:
        yield from find_class_violations(row.deployment, baseline, limits)


def find_class_violations(
    metrics: DeploymentMetrics, baseline: DeploymentMetrics | None, limits: Limits
) -> list[Violation]:
    """Return the violations of `min_recall`, `max_class_drop` and the default guard.

    `max_class_drop` replaces the guard for classes. The guard never rejects a drop that is within
    `max_map_drop` or `max_class_drop`, so a value of 1 for either disables it.

    Raises:
        ValueError: `metrics` was computed at a threshold other than `limits.conf`.
    """
    if metrics.conf != limits.conf:
        raise ValueError(f"metrics.conf is {metrics.conf}, but limits.conf is {limits.conf}.")
    violations = []
    for name, min_recall in limits.min_recall.items():
        recall = metrics.classes[name].recall if name in metrics.classes else None
        if min_recall > 0 and (recall is None or recall < min_recall):
            violations.append(Violation(ViolationType.MIN_RECALL, recall, min_recall, name))

    comparisons = list(compare_groups(metrics, baseline)) if baseline else []
    accepted_drop = max(limits.max_map_drop or 0, limits.max_class_drop or 0)
    for comparison in comparisons:
        drop = comparison.drop
        if limits.max_class_drop is not None and not comparison.is_size:
            if drop > limits.max_class_drop:
                violations.append(
                    Violation(ViolationType.CLASS_DROP, drop, limits.max_class_drop, comparison=comparison)
                )
        elif drop > accepted_drop and is_guarded_drop(
            comparison.value, comparison.baseline_value, comparison.objects, len(comparisons)
        ):
            limit = GUARD_RELATIVE_DROP * comparison.baseline_value
            violations.append(Violation(ViolationType.GUARD, drop, limit, comparison=comparison))
    return violations


def compare_groups(metrics: DeploymentMetrics, baseline: DeploymentMetrics) -> Iterator[Comparison]:
    """Yield each class's AP and recall, and each object size's recall, where both models have the value."""
    for is_size, groups, baseline_groups in (
        (False, metrics.classes, baseline.classes),
        (True, metrics.sizes, baseline.sizes),
    ):
        for name, baseline_group in baseline_groups.items():
            group = groups.get(name)
            if group is None:
                continue
            for metric, value, baseline_value in (
                ("AP", group.ap, baseline_group.ap),
                ("recall", group.recall, baseline_group.recall),
            ):
                if value is not None and baseline_value is not None:
                    yield Comparison(name, is_size, metric, value, baseline_value, baseline_group.objects)


def is_guarded_drop(value: Any, baseline_value: Any, object_count: Any, comparison_count: int) -> Any:
    """Return whether `value` is a third or more below `baseline_value`, by more than sampling noise.

    The noise test is a one-sided z-test of two proportions on `object_count` objects, with a Bonferroni
    correction for `comparison_count`. The first three arguments are numbers or NumPy arrays.
    """
    drop = baseline_value - value
    pooled = (baseline_value + value) / 2
    z_score = _compute_critical_z_score(comparison_count)
    is_significant = drop**2 * object_count > z_score**2 * 2 * pooled * (1 - pooled)
    return (drop >= GUARD_RELATIVE_DROP * baseline_value - 1e-9) & (drop > GUARD_MIN_DROP) & is_significant


@functools.cache
def _compute_critical_z_score(comparison_count: int) -> float:
    return NormalDist().inv_cdf(1 - GUARD_FALSE_ALARM_RATE / comparison_count)


def exceeds_test_drop(row: ResultRow, limits: Limits) -> bool:
    """Return whether the drop on the test split exceeds `max_map_drop` by more than noise."""
    if limits.max_map_drop is None or row.test_map_drop is None or row.test_map_drop_noise is None:
        return False
    return row.test_map_drop - MAX_TEST_STANDARD_ERRORS * row.test_map_drop_noise > limits.max_map_drop
