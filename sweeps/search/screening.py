"""Rules on a pruned model's size and latency. They apply before fine-tuning, which changes neither."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from slimcore.latency.disturbance import get_slowdown, is_disturbed
from sweeps.search.bisection import to_log_compression, to_ratio
from sweeps.search.space import PRIOR_RELU_LOG_SPEEDUP
from sweeps.search.verdict import StopVerdict
from tracking.analysis.latency_drift import normalize_latency
from tracking.limits import LATENCY_FIELDS, LIMIT_MARGIN_FACTOR, Limits
from tracking.records import StopReason, TrialRecord

_VIOLATION_TEMPLATES = {
    "latency_ms": "takes {:.3g} ms",
    "latency_p95_ms": "has a 95th percentile of {:.3g} ms",
    "params": "has {:,} parameters",
    "gflops": "has {:.3g} GFLOPs",
}

BaselineLatencies = Mapping[str, float | None]
"""The baseline's undisturbed latency in ms, by target name. None if it is not known yet."""


class SizeLimit(NamedTuple):
    """A maximum for a metric that is known before fine-tuning."""

    field: str
    """The metric's name in `ResultRow`."""
    maximum: float
    target: str | None = None
    """The target of a latency limit."""

    def get_value(self, trial: TrialRecord, baseline_latencies: BaselineLatencies) -> float | None:
        """Return the trial's metric, a lower bound if load disturbed it, or None if it is not known yet."""
        if self.target is None:
            return getattr(trial.size, self.field) if trial.size else None
        measurement, baseline_ms = trial.timings.get(self.target), baseline_latencies.get(self.target)
        if measurement is None:
            return None
        if is_disturbed(measurement, baseline_ms):
            # A lower bound, so that load never stops a trial. It is compared with the limit, and not stored.
            return measurement.median_ms / get_slowdown(measurement, baseline_ms)
        # A noisy 95th percentile is omitted, and the median is its lower bound.
        metrics = normalize_latency(measurement, baseline_ms)
        return metrics.get(self.field, metrics["latency_ms"])

    def is_exceeded(self, trial: TrialRecord, baseline_latencies: BaselineLatencies) -> bool:
        return (self.get_value(trial, baseline_latencies) or 0) > self.maximum


def list_size_limits(limits: Limits, first_target: str) -> list[SizeLimit]:
    """Return the limits on latency, for each target, and then those on parameters and GFLOPs."""
    size_limits = [
        SizeLimit(field, maximum, target)
        for field in LATENCY_FIELDS
        for target, maximum in limits.get_latency_limits(first_target, field).items()
    ]
    for field, maximum in (("params", limits.max_params), ("gflops", limits.max_gflops)):
        if maximum:
            size_limits.append(SizeLimit(field, maximum))
    return size_limits


def check_constraints(
    trial: TrialRecord, baseline_latencies: BaselineLatencies, limits: Limits, first_target: str
) -> StopVerdict | None:
    """Stop a trial whose parameters, FLOPs or latency on any target exceed `limits`."""
    for limit in list_size_limits(limits, first_target):
        if limit.is_exceeded(trial, baseline_latencies):
            violation = _VIOLATION_TEMPLATES[limit.field].format(limit.get_value(trial, baseline_latencies))
            if limit.target not in (None, first_target):
                violation += f" on {limit.target}"
            message = f"the pruned model {violation}, over {limits.format_cli_flags(limit.field)}"
            return StopVerdict(StopReason.LIMIT_EXCEEDED, message)
    return None


def check_speedup(
    trial: TrialRecord, targets: Sequence[str], baseline_latencies: BaselineLatencies
) -> StopVerdict | None:
    """Stop a trial if an undisturbed measurement on each of `targets` shows no speedup."""
    for target in targets:
        measurement = trial.timings.get(target)
        if measurement is None or measurement.latency_ratio < 1:
            return None
        if is_disturbed(measurement, baseline_latencies.get(target)):
            return None
    message = f"the pruned model is no faster than the base model on {' or '.join(targets)}"
    return StopVerdict(StopReason.NO_SPEEDUP, message)


class MinRatioEstimator:
    """Predicts the lowest pruning ratio that meets the size limits, from the trial closest to each.

    Args:
        trials: The searched trials.
        baseline: The baseline's record.
        unpruned_models: The unpruned model's record by the `imgsz` setting of the trials that start from it.
        baseline_latencies: As in `SizeLimit.get_value`.
    """

    def __init__(
        self,
        trials: Collection[TrialRecord],
        baseline: TrialRecord,
        unpruned_models: Mapping[str | None, TrialRecord],
        baseline_latencies: BaselineLatencies,
    ) -> None:
        self._trials = trials
        self._baseline = baseline
        self._unpruned_models = unpruned_models
        self._baseline_latencies = baseline_latencies

    def estimate_min_ratio(
        self, size_limits: Sequence[SizeLimit], imgsz: str | None, *, has_relu: bool = False
    ) -> float:
        """Return the ratio for trials with the setting `imgsz`, a key of `unpruned_models`.

        Args:
            size_limits: The limits to meet.
            imgsz: The trials' input shape.
            has_relu: Whether the trials have `activation: relu`, which lowers only their latency.
        """
        relu_trials, other_trials = [], []
        for trial in self._trials:
            if trial.settings.get("activation") == "relu":
                relu_trials.append(trial)
            else:
                other_trials.append(trial)
        min_compression = 0.0
        for limit in size_limits:
            unpruned_value = self._get_unpruned_value(limit, imgsz)
            if unpruned_value <= limit.maximum:
                continue
            required_gain = math.log(LIMIT_MARGIN_FACTOR * unpruned_value / limit.maximum)
            if limit.target is None:
                observations = self._list_nearest_gains(limit, imgsz, self._trials)
            else:
                observations = self._list_nearest_gains(
                    limit, imgsz, relu_trials if has_relu else other_trials
                )
                if has_relu and not observations:
                    observations = self._list_nearest_gains(limit, imgsz, other_trials)
                    required_gain -= PRIOR_RELU_LOG_SPEEDUP
            gain, compression = min(
                observations, key=lambda pair: abs(pair[0] - required_gain), default=(1, 1)
            )
            min_compression = max(min_compression, compression * required_gain / gain)
        return to_ratio(min_compression)

    def _list_nearest_gains(
        self, limit: SizeLimit, imgsz: str | None, trials: Collection[TrialRecord]
    ) -> list[tuple[float, float]]:
        """Fixed overheads are a larger part of a smaller shape's latency, so its own trials come first."""
        return self._list_gains(limit, [imgsz], trials) or self._list_gains(
            limit, self._unpruned_models, trials
        )

    def _list_gains(
        self, limit: SizeLimit, shapes: Collection[str | None], trials: Collection[TrialRecord]
    ) -> list[tuple[float, float]]:
        """Return the log reduction of the metric, and the log compression, of each trial at `shapes`."""
        gains = []
        for imgsz in shapes:
            unpruned_value = self._get_unpruned_value(limit, imgsz)
            for trial in trials:
                if trial.settings.get("imgsz") != imgsz or not trial.prune or not trial.prune.ratio_reached:
                    continue
                value = limit.get_value(trial, self._baseline_latencies)
                if value and value < unpruned_value:
                    gains.append(
                        (math.log(unpruned_value / value), to_log_compression(trial.prune.ratio_reached))
                    )
        return gains

    def _get_unpruned_value(self, limit: SizeLimit, imgsz: str | None) -> float:
        """Until a shape's latency is measured, it is the baseline's times their ratio of FLOPs."""
        model, baseline = self._unpruned_models[imgsz], self._baseline
        if value := limit.get_value(model, self._baseline_latencies):
            return value
        if model.size and baseline.size:
            baseline_value = limit.get_value(baseline, self._baseline_latencies) or 0
            return baseline_value * model.size.gflops / baseline.size.gflops
        return 0
