"""Accuracy, latency and size constraints on the selected model."""

import difflib
import shlex
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, ValidationInfo, field_validator

from slimcore.config.base import SettingError, Settings
from slimcore.latency.frame_time import DEFAULT_CONF

DEFAULT_MAP_DROP = 0.01
DEFAULT_RELATIVE_DROP = 0.05
LIMIT_MARGIN_FACTOR = 1.03
"""The search targets a limit divided by this factor, so that measurement noise does not exceed the limit."""
LATENCY_FIELDS = ("latency_ms", "latency_p95_ms")
_SIZE_FIELDS = (*LATENCY_FIELDS, "params", "gflops")
_MAX_LISTED_NAMES = 10

Preference = Literal["speed", "accuracy"]
_Milliseconds = Annotated[float, Field(gt=0)]
# The discriminator limits validation errors to those of the form that the user gave.
_LatencyLimit = Annotated[
    Annotated[_Milliseconds, Tag("<number>")] | Annotated[dict[str, _Milliseconds], Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, Mapping) else "<number>"),
]


def get_default_map_drop(baseline_score: float | None) -> float:
    """Return the default `max_map_drop`: the smaller of 0.01 and 5% of `baseline_score`."""
    if baseline_score is None:
        return DEFAULT_MAP_DROP
    # Round to two significant digits, because the limit is printed in commands.
    return min(DEFAULT_MAP_DROP, float(f"{DEFAULT_RELATIVE_DROP * baseline_score:.2g}"))


def format_flag(name: str) -> str:
    """Return the command-line flag of the field `name` of `Limits`."""
    return f"--{name.replace('_', '-')}"


class Limits(Settings):
    """Constraints on the released model. The search targets them, and they are the defaults of `pick`."""

    max_map_drop: float | None = Field(default=None, ge=0, le=1)
    """Maximum drop in val mAP from the baseline, from 0 to 1. Without a latency, parameter or GFLOPs limit, \
it defaults to 0.01, or 5% of the baseline's mAP if that is less."""
    max_latency_ms: _LatencyLimit | None = Field(default=None, json_schema_extra={"metavar": "[TARGET=]MS"})
    """Maximum median latency of the network in milliseconds, without preprocessing and NMS: one number for \
the first target, or one per target name."""
    max_latency_p95_ms: _LatencyLimit | None = Field(
        default=None, json_schema_extra={"metavar": "[TARGET=]MS"}
    )
    """Maximum 95th percentile of the latency, in the same form as the median's limit."""
    max_params: float | None = Field(default=None, gt=0)
    """Maximum parameter count."""
    max_gflops: float | None = Field(default=None, gt=0)
    """Maximum GFLOPs at the model's own input size."""
    max_class_drop: float | None = Field(default=None, ge=0, le=1)
    """Maximum drop in any class's AP or recall, from 0 to 1. By default no class or object size may lose a \
third of either, beyond noise."""
    min_recall: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(
        default={}, json_schema_extra={"metavar": "CLASS=X"}
    )
    """Minimum recall on val by class name, from 0 to 1."""
    conf: float = Field(default=DEFAULT_CONF, ge=0.01, le=0.99)
    """The deployment's confidence threshold, at which precision and recall are computed. In steps of 0.01."""
    prefer: Preference | None = None
    """Select the fastest or the most accurate model within the limits. Defaults to accuracy if there is a \
latency, parameter or GFLOPs limit and no limit on the mAP drop, and otherwise to speed."""

    @field_validator("max_latency_ms", "max_latency_p95_ms", "min_recall", mode="before")
    @classmethod
    def _parse_named_values(cls, value: Any, info: ValidationInfo) -> Any:
        """Convert the values of a repeated `NAME=X` flag to a mapping."""
        is_recall = info.field_name == "min_recall"
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
            if all("=" in item for item in value):
                value = dict(item.rsplit("=", 1) for item in value)
            elif any("=" in item for item in value):
                raise ValueError(f"Every value must have the form NAME=NUMBER if one does. Got {value}.")
            else:
                value = value[-1]
        if isinstance(value, Mapping):
            if any(isinstance(number, bool) for number in value.values()):
                raise ValueError("Each value must be a number, not a boolean.")
            return {str(name): number for name, number in value.items()}
        if is_recall and value is not None:
            raise ValueError(
                f"Expected a recall for each class name, got {value!r}. "
                "Pass --min-recall CLASS=X, or `min_recall: {CLASS: X}` in a sweep file."
            )
        return {} if is_recall else value

    @field_validator("conf")
    @classmethod
    def _validate_conf(cls, conf: float) -> float:
        if abs(conf - round(conf, 2)) > 1e-6:
            raise ValueError(f"Expected a multiple of 0.01, such as {round(conf, 2)}, got {conf}.")
        return round(conf, 2)

    @property
    def has_size_limit(self) -> bool:
        """Whether latency, parameters or GFLOPs are limited."""
        return any(getattr(self, f"max_{field}") for field in _SIZE_FIELDS)

    def get_preference(self) -> Preference:
        """Return `prefer`, or its default for these limits."""
        if self.prefer:
            return self.prefer
        if self.has_size_limit and self.max_map_drop is None:
            return "accuracy"
        return "speed"

    def get_latency_limits(self, default_target: str, field: str = "latency_ms") -> dict[str, float]:
        """Return the limits on `field` by target name. A single number applies to `default_target`."""
        limit = getattr(self, f"max_{field}")
        if isinstance(limit, dict):
            return limit
        return {} if limit is None else {default_target: limit}

    def get_active_limits(self) -> dict[str, float]:
        """Return the limits that are a single number, keyed by the `ResultRow` field that each constrains."""
        limits = {field: getattr(self, f"max_{field}") for field in ("map_drop", *_SIZE_FIELDS)}
        return {field: limit for field, limit in limits.items() if isinstance(limit, int | float)}

    def merge_defaults(self, defaults: "Limits") -> "Limits":
        """Return a copy in which each unset limit, target and class has its value from `defaults`."""
        values = defaults.model_dump(exclude_unset=True)
        for name, value in self.model_dump(exclude_unset=True).items():
            if isinstance(value, dict) and isinstance(values.get(name), dict):
                values[name] = values[name] | value
            else:
                values[name] = value
        return Limits(**values)

    def name_latency_targets(self, default_target: str, fields: Collection[str]) -> "Limits":
        """Return a copy whose limits on `fields` are mappings. A number applies to `default_target`."""
        return self.model_copy(
            update={f"max_{field}": self.get_latency_limits(default_target, field) for field in fields}
        )

    def resolve_defaults(self, baseline_score: float | None) -> "Limits":
        """Return a copy with the default `max_map_drop`, unless it or a size limit is set."""
        if self.max_map_drop is not None or self.has_size_limit:
            return self
        return self.model_copy(update={"max_map_drop": get_default_map_drop(baseline_score)})

    def validate_names(self, class_names: Collection[str], target_names: Collection[str]) -> None:
        """Check the names in the limits.

        Args:
            class_names: The classes that have objects in val.
            target_names: The sweep's targets.

        Raises:
            SettingError: A limit names another class or target.
        """
        for name in self.min_recall:
            if name not in class_names:
                raise SettingError(
                    f"min_recall names the class `{name}`, which has no objects in val. "
                    f"{_suggest_names(name, class_names)}",
                    ("limits", "min_recall", name),
                )
        for field in LATENCY_FIELDS:
            limit = getattr(self, f"max_{field}")
            if not isinstance(limit, dict):
                continue
            for name in limit:
                if name not in target_names:
                    raise SettingError(
                        f"max_{field} names the target `{name}`, which this sweep does not have. "
                        f"{_suggest_names(name, target_names)}",
                        ("limits", f"max_{field}", name),
                    )

    def to_cli_arguments(self, *names: str) -> list[str]:
        """Return the command-line arguments for the fields `names`, or by default for all that are set."""
        arguments = []
        for name, value in self:
            if value is None or name not in (names or self.model_fields_set):
                continue
            if isinstance(value, dict):
                for key, number in value.items():
                    arguments += [format_flag(name), f"{key}={number:.12g}"]
            else:
                arguments += [format_flag(name), value if isinstance(value, str) else f"{value:.12g}"]
        return arguments

    def format_cli_flags(self, *fields: str) -> str:
        """Format the maximums of the `ResultRow` fields `fields`, or by default all limits, for a shell."""
        return shlex.join(self.to_cli_arguments(*(f"max_{field}" for field in fields)))


def _suggest_names(name: str, known_names: Collection[str]) -> str:
    if matches := difflib.get_close_matches(name, list(known_names), n=1):
        return f"Did you mean `{matches[0]}`?"
    listed_names = ", ".join(list(known_names)[:_MAX_LISTED_NAMES])
    return f"Use one of: {listed_names}{', ...' if len(known_names) > _MAX_LISTED_NAMES else '.'}"
