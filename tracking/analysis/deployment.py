"""Precision and recall at a confidence threshold, derived from an evaluation's stored counts."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from slimcore.deployment_counts import BIN_COUNT, OBJECT_SIZES, get_threshold_index, unpack_counts
from slimcore.results import AccuracyMetrics, Result


# A table holds one per class and trial, and a pydantic model takes several times the memory.
@dataclass(frozen=True, slots=True)
class GroupMetrics:
    """The metrics of one class or one object size. A value is None if it is undefined or was not measured."""

    objects: int
    """The number of labelled objects in val."""
    recall: float | None = None
    precision: float | None = None
    """None for an object size, and for a class with no detection."""
    ap: float | None = None
    """AP50-95, which does not depend on the threshold. None for an object size and for a classifier."""


class DeploymentMetrics(Result):
    """A model's results on val as `predict(conf=conf)` runs. Groups without objects are omitted."""

    conf: float
    precision: float | None = None
    """The mean over the classes. A class with no detection counts as 0."""
    recall: float | None = None
    """The mean over the classes. None if the stored evaluation has no detection counts."""
    classes: dict[str, GroupMetrics] = {}  # noqa: RUF012 (pydantic copies defaults)
    sizes: dict[str, GroupMetrics] = {}  # noqa: RUF012
    """By the names in `OBJECT_SIZES`. Empty for a classifier."""

    def to_flat_dict(self) -> dict[str, float | None]:
        """Return the values by the column names of `trials.csv`."""
        if self.recall is None:
            return {}
        cells = {"conf": self.conf, "mean_precision": self.precision, "mean_recall": self.recall}
        for name, group in self.sizes.items():
            cells[f"size_recall[{name}]"] = group.recall
        for name, group in self.classes.items():
            cells[f"class_precision[{name}]"] = group.precision
            cells[f"class_recall[{name}]"] = group.recall
        return cells


def compute_deployment_metrics(
    accuracy: AccuracyMetrics, conf: float, object_counts: Mapping[str, int] | None = None
) -> DeploymentMetrics:
    """Apply the threshold `conf` to an evaluation on val.

    Args:
        accuracy: The evaluation. If it has no detection counts, the result has only each class's AP.
        conf: The confidence threshold, a multiple of 0.01.
        object_counts: The val objects by class, for an evaluation without detection counts.
    """
    ap_by_class = average_ap_by_name(accuracy.per_class)
    counts = accuracy.deployment_counts
    if counts is None:
        object_counts = object_counts or {}
        classes = {name: GroupMetrics(object_counts.get(name, 0), ap=ap) for name, ap in ap_by_class.items()}
        return DeploymentMetrics(conf=conf, classes=classes)

    true_positives, false_positives, size_true_positives = (
        table[get_threshold_index(conf)].tolist() for table in unpack_counts(counts)
    )
    classes = {}
    for name, object_count, true_count, false_count in zip(
        counts.class_names, counts.class_objects, true_positives, false_positives, strict=True
    ):
        if object_count:
            detection_count = true_count + false_count
            precision = true_count / detection_count if detection_count else None
            classes[name] = GroupMetrics(
                object_count, true_count / object_count, precision, ap_by_class.get(name)
            )
    sizes = {}
    for name, object_count, true_count in zip(
        OBJECT_SIZES, counts.size_objects, size_true_positives, strict=True
    ):
        if object_count:
            sizes[name] = GroupMetrics(object_count, true_count / object_count)
    return DeploymentMetrics(
        conf=conf,
        precision=_compute_mean(group.precision for group in classes.values()),
        recall=_compute_mean(group.recall for group in classes.values()),
        classes=classes,
        sizes=sizes,
    )


def find_restoring_threshold(
    accuracy: AccuracyMetrics, baseline: DeploymentMetrics | None, class_name: str | None = None
) -> float | None:
    """Return the highest threshold, up to `baseline.conf`, at which a model has the baseline's recall.

    Args:
        accuracy: The model's evaluation on val.
        baseline: The baseline's metrics at the deployment threshold.
        class_name: The class whose recall is restored. By default, the mean recall is.

    Returns:
        None if no threshold restores the recall, or if either model has no detection counts.
    """
    counts = accuracy.deployment_counts
    if counts is None or baseline is None:
        return None
    expected_recall = baseline.recall if class_name is None else baseline.classes[class_name].recall
    if expected_recall is None:
        return None
    columns = [
        index
        for index, name in enumerate(counts.class_names)
        if counts.class_objects[index] and class_name in (None, name)
    ]
    object_counts = [counts.class_objects[index] for index in columns]
    recalls = (unpack_counts(counts).true_positives[:, columns] / object_counts).mean(axis=1)
    for index in range(get_threshold_index(baseline.conf), 0, -1):
        if round(recalls[index] - expected_recall, 8) >= 0:
            return index / BIN_COUNT
    return None


def average_ap_by_name(per_class: Sequence[tuple[str, float]]) -> dict[str, float]:
    """Return the AP by class name. Classes that share a name have their mean."""
    ap_by_name = dict(per_class)
    if len(ap_by_name) == len(per_class):
        return ap_by_name
    return {name: statistics.fmean(ap for other, ap in per_class if other == name) for name in ap_by_name}


def _compute_mean(values: Iterable[float | None]) -> float:
    return round(statistics.fmean([value or 0 for value in values] or [0]), 9)
