"""Splits a model's speedup and accuracy drop among precision, input shape and pruning.

The parts depend on the order in which the optimizations are applied. The order here is the only one in
which every intermediate model is measured: the baseline in float32, the baseline in the target's precision,
the unpruned model at the model's input shape, and the model itself.
"""

from enum import StrEnum
from typing import NamedTuple

from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable


class Optimization(StrEnum):
    """A source of speedup. Each value is its name in reports."""

    PRECISION = "precision"
    SHAPE = "input shape"
    PRUNING = "pruning"
    SHAPE_AND_PRUNING = "input shape and pruning"
    """Both together, if the unpruned model has no measurement at the model's input shape."""


class GainPart(NamedTuple):
    """The effect of one optimization, given those before it."""

    optimization: Optimization
    speedup: float | None
    """None for `PRECISION` if the baseline's float32 latency was not measured on the target."""
    map_drop: float
    """Negative for a gain in accuracy."""


def split_gains(table: ResultsTable) -> dict[str, tuple[GainPart, ...]]:
    """Split the gain of each eligible model over the baseline in float32.

    A model's speedups multiply to its total speedup, and its drops add up to its `map_drop`.

    Returns:
        By trial ID, one part for each optimization that the model uses. The result is empty until the
        baseline is measured.
    """
    baseline = table.base
    if baseline is None or not baseline.is_measured:
        return {}
    unpruned_by_shape = {row.imgsz: row for row in table.eligible_rows if row.is_resized}
    gains = {}
    for row in table.eligible_rows:
        parts = _list_precision_parts(baseline, table.float_base_latency_ms)
        if row.is_resized:
            parts.append(_compare_rows(Optimization.SHAPE, baseline, row))
        elif not row.is_base:
            parts += _list_pruned_model_parts(row, baseline, unpruned_by_shape.get(row.imgsz))
        gains[row.trial] = tuple(parts)
    return gains


def _list_precision_parts(baseline: ResultRow, float_latency_ms: float | None) -> list[GainPart]:
    assert baseline.latency_ms
    map_drop = baseline.map_drop or 0
    if float_latency_ms is not None:
        return [GainPart(Optimization.PRECISION, float_latency_ms / baseline.latency_ms, map_drop)]
    if map_drop:
        return [GainPart(Optimization.PRECISION, None, map_drop)]
    return []


def _list_pruned_model_parts(
    row: ResultRow, baseline: ResultRow, unpruned: ResultRow | None
) -> list[GainPart]:
    if row.imgsz == baseline.imgsz:
        return [_compare_rows(Optimization.PRUNING, baseline, row)]
    if unpruned is None:
        return [_compare_rows(Optimization.SHAPE_AND_PRUNING, baseline, row)]
    return [
        _compare_rows(Optimization.SHAPE, baseline, unpruned),
        _compare_rows(Optimization.PRUNING, unpruned, row),
    ]


def _compare_rows(optimization: Optimization, before: ResultRow, after: ResultRow) -> GainPart:
    assert before.latency_ms
    assert after.latency_ms
    map_drop = round((after.map_drop or 0) - (before.map_drop or 0), 9)
    return GainPart(optimization, before.latency_ms / after.latency_ms, map_drop)
