"""The searchable settings, their default search space, and validation of the `search` section."""

from collections.abc import Mapping
from typing import Any

from slimcore.config.base import EntryError, SettingError, Settings, UnknownKeyError
from slimcore.config.stage_settings import PruneSettings, SparseSettings
from slimcore.image_size import parse_image_size
from tracking.records import format_imgsz_setting

AUTO = "auto"
_SECTIONS: dict[str, type[Settings]] = {"sparse": SparseSettings, "prune": PruneSettings}
# A list for `exempt` would be ambiguous with a list of choices. The others would make trials incomparable.
_UNSEARCHABLE_NAMES = {"exempt", "measure", "epochs", "lr"}

SEARCHABLE_SECTIONS = {
    name: section
    for section, settings_type in _SECTIONS.items()
    for name in settings_type.model_fields
    if name not in _UNSEARCHABLE_NAMES
}
DEFAULT_SEARCH: dict[str, Any] = {
    "sparsity": AUTO,
    "schedule": ["constant", "linear", "cosine", "step"],
    "ratio": {"low": 0.3, "high": 0.95},
    "align": [8, 16, 32],
    "criterion": "fisher",
    "mode": "combined",
    "levels": "stage",
}
ACCURACY_RATIO_RANGE = DEFAULT_SEARCH["ratio"] | {"low": 0.1}
"""The default `ratio` if the limits prefer accuracy, since a loose limit requires little pruning."""


def check_dimension(name: str, dimension: Any) -> Any:
    """Validate one entry of `search`. Each value is converted as the setting itself would convert it.

    Args:
        name: `imgsz`, or the name of a setting of `sparse` or `prune`.
        dimension: A fixed value, a list of choices, or a mapping with `low` and `high`.

    Returns:
        The converted entry, in the same form. Duplicate choices are removed.

    Raises:
        EntryError: The setting is unknown or not searchable, or the range is invalid.
        SettingError: A value is empty, or invalid for the setting.
    """
    if name == "imgsz":
        return _check_imgsz_dimension(dimension)
    if name in _UNSEARCHABLE_NAMES:
        sections = "`sparse` or `finetune`" if name in SparseSettings.model_fields else "`prune`"
        raise EntryError(f"`{name}` cannot be searched. Set it under {sections}.", name)
    if name not in SEARCHABLE_SECTIONS:
        raise UnknownKeyError(name, [*SEARCHABLE_SECTIONS, "imgsz"])

    def validate_value(value: Any, *keys: str) -> Any:
        try:
            if value is None:
                raise SettingError(f"`search.{name}` is empty. Expected a value, a list, or low and high.")
            return getattr(_SECTIONS[SEARCHABLE_SECTIONS[name]].parse({name: value}, "search"), name)
        except SettingError as error:
            raise SettingError(str(error), ("search", name, *keys)) from None

    if name == "sparsity" and isinstance(dimension, str) and dimension.lower() == AUTO:
        return AUTO
    if isinstance(dimension, list | tuple):
        # An empty list is reported as an empty value.
        choices = [validate_value(value, str(index)) for index, value in enumerate(dimension or [None])]
        return list(dict.fromkeys(choices))
    if not isinstance(dimension, Mapping):
        return validate_value(dimension)
    if set(dimension) != {"low", "high"}:
        unexpected_keys = [str(key) for key in dimension if key not in ("low", "high")]
        raise EntryError(
            f"A range for `{name}` must have exactly the keys `low` and `high`.", name, *unexpected_keys[:1]
        )
    low, high = validate_value(dimension["low"], "low"), validate_value(dimension["high"], "high")
    if isinstance(low, str | bool):
        raise EntryError(f"`{name}` is not a number, so it has no range. Give a list of choices.", name)
    if low > high:
        raise EntryError(f"`{name}` has low {low} above high {high}. Swap them.", name)
    return {"low": low, "high": high}


def _check_imgsz_dimension(dimension: Any) -> str | list[str]:
    """Return `auto`, or the choices as `HEIGHTxWIDTH`. A list of two numbers is two squares."""
    if isinstance(dimension, str) and dimension.lower() == AUTO:
        return AUTO
    values = dimension if isinstance(dimension, list | tuple) else [dimension]
    if isinstance(dimension, Mapping | None) or not values:
        raise EntryError(
            "`imgsz` under `search` takes `auto` or a list of input sizes, such as [416, [192, 320]].",
            "imgsz",
        )
    choices = []
    for index, value in enumerate(values):
        try:
            choices.append(format_imgsz_setting(parse_image_size(value)))
        except ValueError as error:
            raise SettingError(
                f"`search.imgsz` is invalid. {error}", ("search", "imgsz", str(index))
            ) from None
    return list(dict.fromkeys(choices))


def get_bounds_or_choices(dimension: Any) -> list[Any]:
    """Return the bounds of a range, the choices of a list, or a fixed value as a list of one."""
    if isinstance(dimension, dict):
        return list(dimension.values())
    return dimension if isinstance(dimension, list) else [dimension]
