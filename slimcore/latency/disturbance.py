"""Detects latency measurements that other load on the machine disturbed, and repeats them.

Load only ever slows a model. It shows in the runs themselves, or in the interleaved baseline being slower
than in other measurements.
"""

from collections.abc import Callable

from slimcore.results import LatencyMeasurement

MAX_SLOWDOWN = 1.25
"""A larger factor is a disturbance. An idle virtual machine drifts by up to 1.2."""
MAX_ATTEMPTS = 3


def get_slowdown(measurement: LatencyMeasurement, baseline_ms: float | None = None) -> float:
    """Return the factor by which a measurement was slowed, which is at least 1.

    Args:
        measurement: The measurement to check.
        baseline_ms: The baseline's undisturbed latency under the same conditions, if it is known.
    """
    if baseline_ms is None or not measurement.is_interleaved:
        return measurement.slowdown
    return max(measurement.slowdown, measurement.base_median_ms / baseline_ms)


def is_disturbed(measurement: LatencyMeasurement, baseline_ms: float | None = None) -> bool:
    """Return whether `get_slowdown` exceeds `MAX_SLOWDOWN`."""
    return get_slowdown(measurement, baseline_ms) > MAX_SLOWDOWN


def retry_until_undisturbed[T](
    measure: Callable[[], T], key: Callable[[T], float], max_attempts: int = MAX_ATTEMPTS
) -> T:
    """Return the first undisturbed result of `measure`, or the least disturbed after `max_attempts` calls.

    Args:
        measure: Takes one measurement.
        key: Returns a measurement's slowdown factor.
        max_attempts: The maximum number of measurements.
    """
    best = measure()
    for _ in range(max_attempts - 1):
        if key(best) <= MAX_SLOWDOWN:
            break
        best = min(best, measure(), key=key)
    return best
