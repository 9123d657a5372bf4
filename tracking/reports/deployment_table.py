"""The model card's comparison of a released model with the baseline, by class and by object size."""

from typing import NamedTuple

from slimcore.results import AccuracyMetrics
from tracking.analysis.deployment import (
    DeploymentMetrics,
    GroupMetrics,
    compute_deployment_metrics,
    find_restoring_threshold,
)


class GroupComparison(NamedTuple):
    """One row of the card's table of classes or of object sizes."""

    name: str
    baseline: GroupMetrics
    model: GroupMetrics
    restoring_conf: float | None = None


class DeploymentComparison(NamedTuple):
    """A checkpoint and the baseline at one confidence threshold."""

    baseline: DeploymentMetrics
    model: DeploymentMetrics
    restored: DeploymentMetrics | None
    """The checkpoint at the threshold that restores the baseline's mean recall, if there is one."""
    classes: list[GroupComparison]
    """The class with the largest drop in recall is first."""
    sizes: list[GroupComparison]


def compare_deployment(accuracy: AccuracyMetrics, baseline: DeploymentMetrics) -> DeploymentComparison | None:
    """Compare a checkpoint's evaluation on val with `baseline`. Return None if either has no recall."""
    model = compute_deployment_metrics(accuracy, baseline.conf)
    if model.recall is None or baseline.recall is None:
        return None
    classes = [
        GroupComparison(name, group, model.classes[name], find_restoring_threshold(accuracy, baseline, name))
        for name, group in baseline.classes.items()
    ]
    classes.sort(key=lambda row: (row.model.recall or 0) - (row.baseline.recall or 0))
    restoring_conf = find_restoring_threshold(accuracy, baseline)
    return DeploymentComparison(
        baseline=baseline,
        model=model,
        restored=compute_deployment_metrics(accuracy, restoring_conf) if restoring_conf else None,
        classes=classes,
        sizes=[
            GroupComparison(name, group, model.sizes[name])
            for name, group in baseline.sizes.items()
            if name in model.sizes
        ],
    )
