"""Computes the metrics that the search reads, relative to the baseline and to the user's limits."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from slimcore.image_size import ImageSize, get_height_width, parse_image_size
from slimcore.latency.disturbance import is_disturbed
from slimcore.results import AccuracyMetrics
from sweeps.search.history import ShapeObservation
from sweeps.search.screening import BaselineLatencies, MinRatioEstimator, list_size_limits
from tracking.analysis.deployment import compute_deployment_metrics
from tracking.analysis.latency_drift import get_baseline_latency
from tracking.analysis.violations import find_class_violations
from tracking.limits import Limits
from tracking.records import BASELINE_TRIAL_ID, RESIZED_TRIAL_PREFIX, TrialRecord

_METRIC_NAMES = (
    "ratio_reached",
    "params",
    "gflops",
    "map50_95",
    "map_drop",
    "latency_ms",
    "log_latency_ratio",
    "class_violation_count",
)


class TrialMetrics:
    """Holds the records of the unpruned model at each input shape, and relates the trials to them.

    Args:
        records: The sweep's records so far. They must include the baseline's.
        target: The name of the target whose latency is optimized.
        limits: The user's limits.
        imgsz: The baseline's input shape.
        conversion_key: The key in `EvaluationResult.converted` of that target's precision, if not fp32.
        object_counts: The val objects by class.
    """

    def __init__(
        self,
        records: Iterable[TrialRecord],
        target: str,
        limits: Limits,
        *,
        imgsz: ImageSize,
        conversion_key: str | None = None,
        object_counts: Mapping[str, int] | None = None,
    ) -> None:
        self.limits = limits
        self._target = target
        self._imgsz = imgsz
        self._conversion_key = conversion_key
        self._size_limits = list_size_limits(limits, target)
        self._compute_deployment_metrics = functools.partial(
            compute_deployment_metrics, conf=limits.conf, object_counts=object_counts
        )
        self._unpruned_records: dict[str, TrialRecord] = {}
        for record in records:
            self.update_unpruned_model(record)

    @property
    def baseline(self) -> TrialRecord:
        return self._unpruned_records[BASELINE_TRIAL_ID]

    @property
    def unpruned_ids(self) -> list[str]:
        return list(self._unpruned_records)

    def update_unpruned_model(self, record: TrialRecord) -> None:
        """Keep `record` if it is the baseline's, at any input shape."""
        if record.id == BASELINE_TRIAL_ID or record.is_resized:
            self._unpruned_records[record.id] = record

    def compute_metrics(self, record: TrialRecord) -> dict[str, float | None]:
        """Return every metric, so that none of an earlier attempt at the trial remains in the study."""
        metrics: dict[str, float | None] = dict.fromkeys(_METRIC_NAMES)
        if record.prune:
            metrics["ratio_reached"] = record.prune.ratio_reached
        if size := record.measures or record.size:
            metrics["params"] = size.params
            metrics["gflops"] = size.gflops
        if record.measures and self.baseline.measures:
            val = record.measures.select_conversion(self._conversion_key).val
            metrics["map_drop"] = self.baseline.measures.val.map50_95 - val.map50_95
            metrics["class_violation_count"] = self._count_class_violations(val, self.baseline.measures.val)
            # A draft's mAP is not comparable. Without it the draft's state is FAIL, which samplers ignore.
            if not record.draft:
                metrics["map50_95"] = val.map50_95

        latencies = self._get_baseline_latencies([self.baseline])
        metrics["size_violation_count"] = sum(
            limit.is_exceeded(record, latencies) for limit in self._size_limits
        )
        for limit in self._size_limits:
            if limit.target:
                metrics[f"{limit.field}[{limit.target}]"] = limit.get_value(record, latencies)
        metrics["latency_p95_ms"] = metrics.get(f"latency_p95_ms[{self._target}]")
        if latency_ratio := self._get_latency_ratio(record, latencies[self._target]):
            metrics["log_latency_ratio"] = math.log2(latency_ratio)
            if baseline_ms := latencies[self._target]:
                metrics["latency_ms"] = latency_ratio * baseline_ms
        return metrics

    def observe_shapes(
        self, shapes: Sequence[str], trials: Collection[TrialRecord]
    ) -> list[ShapeObservation]:
        """Describe the unpruned model at each of `shapes` that has a finite score.

        Args:
            shapes: The choices of `imgsz`. If there are none, only the baseline is described.
            trials: The searched trials, from which each shape's minimum ratio is estimated.
        """
        models: dict[str | None, TrialRecord] = {} if shapes else {None: self.baseline}
        for shape in shapes:
            if parse_image_size(shape) == self._imgsz:
                models[shape] = self.baseline
            elif record := self._unpruned_records.get(f"{RESIZED_TRIAL_PREFIX}{shape}"):
                models[shape] = record
        latencies = self._get_baseline_latencies([*self._unpruned_records.values(), *trials])
        estimator = MinRatioEstimator(trials, self.baseline, models, latencies)
        observations = []
        for imgsz, record in models.items():
            metrics = self.compute_metrics(record)
            map_drop, log_latency_ratio = metrics["map_drop"], metrics["log_latency_ratio"]
            if map_drop is None or log_latency_ratio is None or not math.isfinite(map_drop):
                continue
            longer_side = max(get_height_width(parse_image_size(imgsz) if imgsz else self._imgsz))
            observations.append(
                ShapeObservation(
                    imgsz=imgsz,
                    map_drop=map_drop,
                    log_speedup=-math.log(2) * log_latency_ratio,
                    log_downscale=math.log(max(get_height_width(self._imgsz)) / longer_side),
                    meets_limits=not (metrics["size_violation_count"] or metrics["class_violation_count"]),
                    min_ratio=estimator.estimate_min_ratio(self._size_limits, imgsz),
                    relu_min_ratio=estimator.estimate_min_ratio(self._size_limits, imgsz, has_relu=True),
                )
            )
        return observations

    def _count_class_violations(self, val: AccuracyMetrics, baseline_val: AccuracyMetrics) -> int:
        metrics, baseline_metrics = map(self._compute_deployment_metrics, (val, baseline_val))
        return len(find_class_violations(metrics, baseline_metrics, self.limits))

    def _get_baseline_latencies(self, records: Collection[TrialRecord]) -> BaselineLatencies:
        targets = {self._target, *(limit.target for limit in self._size_limits if limit.target)}
        return {target: get_baseline_latency(records, target) for target in targets}

    def _get_latency_ratio(self, record: TrialRecord, baseline_ms: float | None) -> float | None:
        measurement = record.timings.get(self._target)
        if measurement and baseline_ms and not measurement.is_interleaved:
            return measurement.median_ms / baseline_ms
        if measurement and not is_disturbed(measurement, baseline_ms):
            return measurement.latency_ratio
        size = record.measures or record.size
        if size and self.baseline.measures:
            # The FLOPs ratio is the proxy until there is an undisturbed measurement.
            return size.gflops / self.baseline.measures.gflops
        return None
