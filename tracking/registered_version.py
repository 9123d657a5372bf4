"""The tags of a version in the MLflow model registry. Importing this module does not import MLflow."""

import math
from collections.abc import Mapping
from contextlib import suppress

from slimcore.results import Result

_TEXT_TAGS = {"sweep", "trial", "target", "evaluator", "model_digest", "data_digest", "val_digest"}
"""These are never metrics, although a name such as `4090` parses as a number."""
_COMPARABILITY_TAGS = {
    "val_digest": "val split",
    "evaluator": "evaluator",
    "target": "target",
    "score_precision": "precision",
}


class RegisteredVersion(Result):
    """A version of a registered model. One that slimsweep did not create may have no metrics."""

    version: int
    metrics: dict[str, float]
    """The numeric tags: the fields of the released `ResultRow`, and its mean precision and recall."""
    tags: dict[str, str]
    """The other tags, such as `sweep`, `trial`, `target` and `data_digest`."""

    @classmethod
    def from_tags(cls, version: int | str, tags: Mapping[str, str]) -> "RegisteredVersion":
        """Parse the metrics among the `tags` of a version."""
        metrics = {}
        for name, value in tags.items():
            if name not in _TEXT_TAGS:
                with suppress(ValueError):
                    metrics[name] = float(value)
        return cls(
            version=int(version),
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
            tags={name: value for name, value in tags.items() if name not in metrics},
        )

    def list_measurement_differences(self, other: "RegisteredVersion") -> list[str]:
        """Name the conditions in which the metrics of both versions are not known to be comparable."""
        return [
            label
            for name, label in _COMPARABILITY_TAGS.items()
            if name not in self.tags or self.tags[name] != other.tags.get(name)
        ]


class Registration(Result):
    """The registry entry of a release."""

    name: str
    registered: RegisteredVersion
    alias: str | None
    replaced: RegisteredVersion | None
    """The version that `alias` referred to before. None if it is a new alias."""
    tracking_uri: str
    """The registry's URI, without credentials."""
