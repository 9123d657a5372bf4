"""Latency of release artifacts, and its reconciliation with the sweep's results in the model card."""

from collections.abc import Iterable, Sequence
from typing import Any

from slimcore.latency.disturbance import MAX_SLOWDOWN, is_disturbed
from slimcore.results import LatencyMeasurement
from tracking.analysis.latency_drift import normalize_latency
from tracking.analysis.result_row import ResultRow
from tracking.release_manifest import Artifact


def get_artifact_latency(
    measurement: LatencyMeasurement, baseline_ms: float | None, precision: str
) -> dict[str, Any]:
    """Return an artifact's `latency_ms`, `speedup`, `conditions` and, unless it is noisy, `latency_p95_ms`.

    A measurement that was disturbed in every repetition is labeled as an upper bound, and has no speedup.

    Args:
        measurement: The artifact's latency measurement.
        baseline_ms: The baseline's latency in the sweep, if it was measured under the same conditions.
        precision: The artifact's compute precision.
    """
    conditions = str(measurement.model_copy(update={"precision": precision}))
    if is_disturbed(measurement, baseline_ms):
        conditions += ", upper bound: the machine was slower than usual"
        return {"latency_ms": measurement.median_ms, "speedup": None, "conditions": conditions}
    # If the baseline is much faster now, the sweep's measurement was the disturbed one.
    if baseline_ms and baseline_ms > MAX_SLOWDOWN * measurement.base_median_ms:
        baseline_ms = None
    return {**normalize_latency(measurement, baseline_ms), "conditions": conditions}


def format_precision_warning(target_name: str, model_name: str, stock_precision: str) -> str:
    """Return the warning that stock Ultralytics runs a model in another precision than its target's."""
    return (
        f"On {target_name}, stock Ultralytics runs {model_name} in {stock_precision}, which is not the "
        "precision of its measurements. For the accuracy and latency of YOLO(path), use a target with "
        f"`precision: {stock_precision}`."
    )


def list_precision_warnings(artifacts: Iterable[Artifact]) -> list[str]:
    """Return a warning for each artifact that stock Ultralytics runs in another precision than measured."""
    return [
        format_precision_warning(str(artifact.target), artifact.name, artifact.stock_precision)
        for artifact in artifacts
        if artifact.stock_precision
    ]


def apply_artifact_latency(
    rows: Sequence[ResultRow], artifacts: Iterable[Artifact], measurement: LatencyMeasurement | None
) -> list[ResultRow]:
    """Replace the sweep's latency in `rows` with an artifact's, if their target and conditions match.

    Args:
        rows: The baseline's row, followed by the released model's rows.
        artifacts: The release's artifacts. The first comparable one is used.
        measurement: The sweep's measurement of the released model on the rows' target.
    """
    if measurement is None:
        return list(rows)
    for artifact in artifacts:
        is_comparable = artifact.target == rows[0].target and artifact.conditions == str(measurement)
        if is_comparable and artifact.latency_ms and artifact.speedup:
            updated_rows = [_replace_latency(row, artifact.latency_ms, artifact.speedup) for row in rows]
            if len(rows) > 1:
                updated_rows[0] = _replace_latency(rows[0], artifact.latency_ms * artifact.speedup, 1.0)
            return updated_rows
    return list(rows)


def _replace_latency(row: ResultRow, latency_ms: float, speedup: float) -> ResultRow:
    """Scale p95 with the median, or drop it if the median changes by a factor above `MAX_SLOWDOWN`."""
    p95_ms = None
    if row.latency_ms and row.latency_p95_ms:
        scale = latency_ms / row.latency_ms
        if 1 / MAX_SLOWDOWN <= scale <= MAX_SLOWDOWN:
            p95_ms = row.latency_p95_ms * scale
    return row.model_copy(update={"latency_ms": latency_ms, "latency_p95_ms": p95_ms, "speedup": speedup})
