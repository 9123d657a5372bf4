"""Converts names that contain user input to legal MLflow metric keys."""

import hashlib

from tracking.analysis.deployment import DeploymentMetrics

DEPLOYMENT_METRIC_PREFIXES = ("conf", "mean_precision", "mean_recall", "class_", "size_recall/")
"""Every key of `get_deployment_metrics` and `get_class_metrics` starts with one of these."""
_MAX_CLASS_KEY_LENGTH = 100


def sanitize_metric_name(key: str) -> str:
    """Replace each character that MLflow may reject with an underscore."""
    return "".join(
        character if character.isalnum() or character in "_-/" else "_" for character in key
    ).strip("_/")


def get_deployment_metrics(metrics: DeploymentMetrics | None) -> dict[str, float]:
    """Return the threshold, the means over the classes, and the recall by object size."""
    if metrics is None or metrics.recall is None:
        return {}
    values = {"conf": metrics.conf, "mean_precision": metrics.precision, "mean_recall": metrics.recall}
    for name, group in metrics.sizes.items():
        values[f"size_recall/{name}"] = group.recall
    return {key: value for key, value in values.items() if value is not None}


def get_class_metrics(metrics: DeploymentMetrics | None) -> dict[str, float]:
    """Return each class's precision and recall, under keys such as `class_recall/person`."""
    if metrics is None:
        return {}
    values: dict[str, float | None] = {}
    for name, group in metrics.classes.items():
        key = _get_class_key(name)
        values |= {f"class_precision/{key}": group.precision, f"class_recall/{key}": group.recall}
    return {key: value for key, value in values.items() if value is not None}


def _get_class_key(name: str) -> str:
    """Return `name` if it is legal. Otherwise append a digest, so that two classes never share a key."""
    key = " ".join(sanitize_metric_name(word.replace("/", "_")) for word in name.split())
    if key == name and 0 < len(key) <= _MAX_CLASS_KEY_LENGTH:
        return key
    return f"{key[:_MAX_CLASS_KEY_LENGTH]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
