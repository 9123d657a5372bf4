"""Stage cache keys. Stored sweeps find their stages by these keys, so a key must never change."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from slimcore.config.stage_settings import (
    FinetuneSettings,
    FitSettings,
    PruneSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.latency.target import LATENCY_INDEPENDENT_FIELDS, Target
from slimcore.plugins import get_plugin_versions
from slimcore.results import Histogram, LayerChange, LayerLatencyModel, LevelChange, PruneReport


class StageType:
    """Identifies a kind of cache entry. A subclass declares both attributes."""

    name: ClassVar[str]
    """The prefix of its entries' directories. It has no hyphen."""
    version: ClassVar[int]
    """Increase it when the stage's code would give another output for the same inputs."""


_REQUIRED_FIELDS: dict[type, str] = {
    TrainSettings: "batch accumulate precision seed",
    FitSettings: "epochs lr",
    SparseSettings: "epochs sparsity schedule beta_factor lr",
    PruningScopeSettings: "mode keep_head exempt",
    PruneSettings: "mode keep_head exempt measure align rounding criterion layer_cap layer_threshold levels",
    FinetuneSettings: "epochs lr optimizer augment distill echo",
    Target: "runtime provider precision threads options",
    LayerLatencyModel: "block rates error",
    PruneReport: (
        "measure whole ratio ratio_reached steps safe_gamma safe_ratio removed_gamma_share gammas layers "
        "removed_blocks whole_blocks levels"
    ),
    Histogram: "width counts",
    LayerChange: "name before after",
    LevelChange: "removed kept stage object_sizes",
}
"""The fields that are always hashed. Never extend these lists.

Any other field is hashed only if it differs from its default, so adding a field changes no key.
Changing such a default therefore requires a new `version` of each stage that reads it.
"""

_EXCLUDED_FIELDS: dict[type, set[str]] = {
    # These select between implementations of one computation, as the choice of a device does.
    TrainSettings: {"cuda_graph", "augmentation"},
    # Pruning steps are shared between ratios. The `levels` stage lists the ratio as a separate input.
    PruneSettings: {"ratio"},
    Target: set(LATENCY_INDEPENDENT_FIELDS),
}


def compute_cache_keys(stage_type: type[StageType], inputs: Sequence[Any]) -> list[str]:
    """Compute a stage's key, and the equivalent keys that slimsweep 0.1.0 may have stored it under.

    That version hashed `train.cuda_graph`, which does not affect a result, and hashed a default
    `finetune.echo` as null instead of its resolved value.

    Args:
        stage_type: The stage's class.
        inputs: Everything that the stage's result depends on.

    Returns:
        Distinct keys. The first is the one for a new stage.
    """
    values = [stage_type.version, *inputs]
    serialized = to_jsonable_python(values)
    keys = []
    for cuda_graph, echo in itertools.product((False, True), ({}, {"echo": None})):
        overrides: dict[type, Any] = {TrainSettings: {"cuda_graph": cuda_graph}, FinetuneSettings: echo}
        content = json.dumps(_select_fields(values, serialized, overrides), sort_keys=True)
        keys.append(f"{stage_type.name}-{hashlib.sha256(content.encode()).hexdigest()[:16]}")
    return list(dict.fromkeys(keys))


def _select_fields(value: Any, serialized: Any, overrides: Mapping[type, Any]) -> Any:
    """Reduce `serialized`, the JSON form of `value`, to the fields that are hashed."""
    if isinstance(value, list | tuple):
        return [_select_fields(*pair, overrides) for pair in zip(value, serialized, strict=True)]
    if isinstance(value, BaseModel):
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in type(value).model_fields.items()
        }
    elif dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
    else:
        return serialized

    value_type = type(value)
    names = set(_REQUIRED_FIELDS.get(value_type, "").split())
    names |= {name for name, default in defaults.items() if getattr(value, name) != default}
    names -= _EXCLUDED_FIELDS.get(value_type, set())
    fields = {name: _select_fields(getattr(value, name), serialized[name], overrides) for name in names}
    if isinstance(value, BaseModel) and (plugin_versions := get_plugin_versions(value)):
        fields["plugins"] = plugin_versions
    return fields | overrides.get(value_type, {})
