"""Serializes per-class and per-size results for the report, at each confidence threshold that it offers.

The drops that the limits constrain are computed here, so the page only compares them with the limits.
"""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcore.deployment_counts import BIN_COUNT, OBJECT_SIZES, CountArray, get_threshold_index, unpack_counts
from slimcore.results import AccuracyMetrics
from tracking.analysis.deployment import DeploymentMetrics, average_ap_by_name
from tracking.analysis.violations import is_guarded_drop

MAX_MODELS_FOR_ALL_THRESHOLDS = 100
"""A larger sweep has every `COARSE_THRESHOLD_STEP`th threshold only, which bounds the page's size."""
COARSE_THRESHOLD_STEP = 5

FloatArray = NDArray[np.float64]


def list_thresholds(model_count: int, sweep_conf: float) -> list[float]:
    """Return the confidence thresholds that the report offers, in ascending order."""
    step = 1 if model_count <= MAX_MODELS_FOR_ALL_THRESHOLDS else COARSE_THRESHOLD_STEP
    return sorted({sweep_conf, *(index / BIN_COUNT for index in range(step, BIN_COUNT, step))})


class ClassDataSerializer:
    """Serializes evaluations on one val split.

    A comparison index refers to the sequence of each class's AP, each class's recall and each size's recall.

    Args:
        groups: Any model's metrics, which give the classes, the object sizes and their object counts.
        baseline: The baseline's float32 evaluation, from which drops are measured, or None if it has none.
        thresholds: The confidence thresholds.
    """

    def __init__(
        self, groups: DeploymentMetrics, baseline: AccuracyMetrics | None, thresholds: Sequence[float]
    ) -> None:
        self._class_names = list(groups.classes)
        self._size_indices = [list(OBJECT_SIZES).index(name) for name in groups.sizes]
        class_objects = [group.objects for group in groups.classes.values()]
        size_objects = [group.objects for group in groups.sizes.values()]
        self._object_counts = np.array([*class_objects, *class_objects, *size_objects])
        self._threshold_indices = [get_threshold_index(conf) for conf in thresholds]
        self._baseline_values = None
        if baseline:
            self._baseline_values = self._compute_values(baseline, self._select_counts(baseline))

    def serialize(self, accuracy: AccuracyMetrics) -> dict[str, Any]:
        """Return the `aps`, `counts` and `drops` of one evaluation, as `deployment.js` describes them."""
        counts = self._select_counts(accuracy)
        values = self._compute_values(accuracy, counts)
        aps = values[0, : len(self._class_names)].tolist()
        data: dict[str, Any] = {"aps": [round(ap, 4) if math.isfinite(ap) else None for ap in aps]}
        if counts is not None:
            # Differences between adjacent thresholds are small, so most take one byte.
            differences = -np.diff(counts, axis=0, append=0)
            data["counts"] = base64.b64encode(encode_varints(differences.ravel())).decode()
        if self._baseline_values is not None:
            drops = self._find_largest_drops(values, self._baseline_values)
            data["drops"] = drops if counts is not None else drops[:1]
        return data

    def _select_counts(self, accuracy: AccuracyMetrics) -> CountArray | None:
        """Return, per threshold, the true positives by class and by size, then the false ones by class."""
        counts = accuracy.deployment_counts
        if counts is None:
            return None
        index_by_name = {name: index for index, name in enumerate(counts.class_names)}
        class_indices = [index_by_name[name] for name in self._class_names]
        tables = unpack_counts(counts)
        columns = (
            tables.true_positives[:, class_indices],
            tables.size_true_positives[:, self._size_indices],
            tables.false_positives[:, class_indices],
        )
        return np.hstack(columns)[self._threshold_indices]

    def _compute_values(self, accuracy: AccuracyMetrics, counts: CountArray | None) -> FloatArray:
        """Return one row per threshold and one column per comparison index. An unknown value is NaN."""
        class_count = len(self._class_names)
        ap_by_class = average_ap_by_name(accuracy.per_class)
        values = np.full((len(self._threshold_indices), len(self._object_counts)), np.nan)
        values[:, :class_count] = [ap_by_class.get(name, np.nan) for name in self._class_names]
        if counts is not None:
            object_counts = self._object_counts[class_count:]
            values[:, class_count:] = counts[:, : len(object_counts)] / object_counts
        return values

    def _find_largest_drops(self, values: FloatArray, baseline_values: FloatArray) -> list[Any]:
        """Return, per threshold, the largest drop of a class, of a guarded class and of a guarded size."""
        drops = (baseline_values - values).round(9)
        is_known = ~np.isnan(drops)
        if not is_known.any():
            return []
        is_guarded = is_guarded_drop(values, baseline_values, self._object_counts, int(is_known[0].sum()))
        is_class = np.arange(drops.shape[1]) < 2 * len(self._class_names)
        masks = (is_known & is_class, is_guarded & is_class, is_guarded & ~is_class)
        return list(zip(*(_find_row_maxima(drops, mask) for mask in masks), strict=True))


def _find_row_maxima(values: FloatArray, mask: NDArray[np.bool_]) -> list[tuple[float, int] | None]:
    """Return each row's largest value within `mask` and its index, or None if the row's mask is empty."""
    masked_values = np.where(mask, values, -np.inf)
    maxima = zip(masked_values.max(axis=1).tolist(), masked_values.argmax(axis=1).tolist(), strict=True)
    return [(value, index) if math.isfinite(value) else None for value, index in maxima]


def encode_varints(values: CountArray) -> bytes:
    """Encode integers from 0 to 2**35 - 1 as unsigned LEB128: seven bits per byte, low bits first."""
    shifted_values = values[:, None] >> np.arange(0, 35, 7)
    is_needed = shifted_values > 0
    is_needed[:, 0] = True
    encoded = (shifted_values & 0x7F) | np.where(shifted_values > 0x7F, 0x80, 0)
    return encoded[is_needed].astype(np.uint8).tobytes()
