"""Normalizes latency for machine drift, estimated from the baseline runs interleaved with each model."""

import statistics
from collections.abc import Iterable, Sequence

from slimcore.image_size import ImageSize
from slimcore.latency.disturbance import MAX_SLOWDOWN, is_disturbed
from slimcore.results import LatencyMeasurement
from tracking.records import TrialRecord

BASELINE_SAMPLE_COUNT = 15
"""Maximum samples in the baseline's median, so that later measurements do not change logged latencies."""
MAX_CORRECTION = 1.1
"""Maximum factor between a reported latency and the measured one."""
MAX_TAIL_RATIO = 2.0
"""Maximum ratio of p95 to the median. A higher p95 is treated as noise and omitted."""


def get_baseline_latency(trials: Iterable[TrialRecord], target: str) -> float | None:
    """Return the baseline's undisturbed latency on `target` in ms, or None if there is no measurement.

    The result is the median of the first `BASELINE_SAMPLE_COUNT` samples within `MAX_SLOWDOWN` of the
    minimum. It is valid even if most samples, or the baseline trial's own, were disturbed.
    """
    # Models with the same layers and input shape share one measurement, which must count only once.
    baseline_ms_by_shape: dict[tuple[str, ImageSize | None], float] = {}
    for trial in trials:
        if target in trial.timings and not trial.reference:
            key = trial.shape or trial.id, trial.imgsz
            baseline_ms_by_shape.setdefault(key, trial.timings[target].base_median_ms)
    if not baseline_ms_by_shape:
        return None
    max_ms = MAX_SLOWDOWN * min(baseline_ms_by_shape.values())
    undisturbed_ms = [latency_ms for latency_ms in baseline_ms_by_shape.values() if latency_ms <= max_ms]
    return statistics.median_low(undisturbed_ms[:BASELINE_SAMPLE_COUNT])


def normalize_latency(measurement: LatencyMeasurement, baseline_ms: float | None) -> dict[str, float]:
    """Return the drift-corrected `latency_ms`, `speedup` and, unless it is noisy, `latency_p95_ms`.

    `speedup` always equals `baseline_ms / latency_ms`. A disturbed measurement is not scaled, because the
    model and the baseline may have been slowed by different factors. Its latency is an upper bound.

    Args:
        measurement: The raw measurement.
        baseline_ms: The result of `get_baseline_latency` under the same conditions, if available.
            A measurement that is not interleaved uses its own `base_median_ms`, and so is never scaled.
    """
    if not baseline_ms or not measurement.is_interleaved:
        baseline_ms = measurement.base_median_ms
    drift_scale = baseline_ms / measurement.base_median_ms
    # The baseline's own correction is not clamped, because `baseline_ms` is one of its measurements.
    if measurement.median_ms == measurement.base_median_ms:
        scale = drift_scale
    elif is_disturbed(measurement, baseline_ms) or drift_scale > MAX_SLOWDOWN:
        scale = 1.0
    else:
        scale = min(max(drift_scale, 1 / MAX_CORRECTION), MAX_CORRECTION)
    metrics = {
        "latency_ms": measurement.median_ms * scale,
        "speedup": measurement.base_median_ms / measurement.median_ms * (drift_scale / scale),
    }
    if (
        not is_disturbed(measurement, baseline_ms)
        and measurement.p95_ms <= MAX_TAIL_RATIO * measurement.median_ms
    ):
        metrics["latency_p95_ms"] = measurement.p95_ms * scale
    return metrics


def list_disturbed_trials(
    trials: Iterable[TrialRecord], target: str, baseline_ms: float | None
) -> list[TrialRecord]:
    """Return the complete trials whose latency on `target` is an upper bound, because load disturbed it."""
    return [
        trial
        for trial in trials
        if trial.status == "complete"
        and target in trial.timings
        and is_disturbed(trial.timings[target], baseline_ms)
    ]


def format_disturbance_warning(trial_ids: Sequence[str], target: str) -> str | None:
    """Return a warning that names the disturbed `trial_ids`, or None if there are none."""
    if not trial_ids:
        return None
    return (
        f"The sweep's latency of {', '.join(trial_ids)} is an upper bound, because other load on {target} "
        "disturbed it. Run `slimsweep latency` when that machine is idle."
    )
