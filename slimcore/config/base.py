"""Base class of all settings, with lenient value conversion and one-line validation errors."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from slimcore.errors import SlimError

_CREDENTIALS_PATTERN = re.compile("@|://|=")
_SENSITIVE_KEYS = {"tracking", "ssh", "options"}


class SettingError(SlimError):
    """An invalid setting. `keys` is its key path, which lets the caller add the file and line."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = tuple(keys)


class EntryError(ValueError):
    """Raised by a validator to identify the invalid entry of its value, by the relative key path `keys`."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class UnknownKeyError(EntryError):
    """Raised by a validator for a `key` that is not among `known_keys`."""

    def __init__(self, key: str, known_keys: Iterable[str]) -> None:
        super().__init__("unknown key", key)
        self.known_keys = list(known_keys)


class Settings(BaseModel):
    """Base class of immutable settings. Unknown keys are rejected, and field docstrings are the help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], *parent_keys: str) -> Self:
        """Validate `values`.

        Args:
            values: The settings by name.
            *parent_keys: The key path of these settings in their file, for error messages.

        Raises:
            SettingError: A value is invalid. Only the first error is reported.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _convert_validation_error(error.errors()[0], cls, values, parent_keys) from None

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return {} if values is None else values
        for key, value in values.items():
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), cls.model_fields)
            # YAML parses `yes` and `on` as true, which pydantic would accept as the number 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation not in (bool, bool | None):
                raise EntryError(f"`{key}` is {value}, but it is not a switch. Specify a value.", key)
        return {key: _convert_value(value, cls.model_fields[key].annotation) for key, value in values.items()}


def _convert_value(value: Any, annotation: Any) -> Any:
    """Lowercase a `Literal` choice such as `AdamW`, and wrap a single string for a tuple field."""
    members = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    for member in members:
        if isinstance(value, str) and get_origin(member) is Literal and value.lower() in get_args(member):
            return value.lower()
    if isinstance(value, str) and get_origin(annotation) is tuple and "," not in value:
        return (value,)
    return value


def _convert_validation_error(
    error: ErrorDetails, root_class: type[Settings], values: Any, parent_keys: Sequence[str]
) -> SettingError:
    keys = [*parent_keys, *_resolve_error_keys(values, error["loc"])]
    name, value = ".".join(map(_redact_key, keys)), error["input"]
    if error["type"] == "missing":
        keys.append(str(error["loc"][-1]))
        return SettingError(f"The setting `{'.'.join(keys)}` is required.", keys)
    is_secret = not _SENSITIVE_KEYS.isdisjoint(keys) or (
        isinstance(value, str) and _CREDENTIALS_PATTERN.search(value)
    )
    if error["type"] == "value_error":
        cause = error["ctx"]["error"]
        text = str(cause).replace(repr(value), "This") if is_secret else str(cause)
        if isinstance(cause, UnknownKeyError):
            text = describe_unknown_key(cause.keys[0], cause.known_keys, _map_keys_to_sections(root_class))
        return SettingError(f"{name}: {text}".removeprefix(": "), [*keys, *getattr(cause, "keys", ())])
    if value is None or value == "":
        return SettingError(f"`{name}` is empty. Specify a value, or remove it.", keys)
    advice = {
        "tuple_type": "Give a list, as in [a, b]",
        "dict_type": "Expected `key: value` lines, indented under it",
        "model_type": "Expected `key: value` lines, indented under it",
    }.get(error["type"], error["msg"])
    displayed = f" is {value!r:.60}" if isinstance(value, str | int | float) and not is_secret else ""
    return SettingError(f"`{name}`{displayed}: {advice}.", keys)


def _resolve_error_keys(values: Any, location: Iterable[str | int]) -> list[str]:
    """Return the keys of `location` that exist in `values`. Pydantic inserts the union member it tried."""
    keys = []
    for key in map(str, location):
        if isinstance(values, list | tuple):
            values = dict(enumerate(values))
        entries = {str(k): v for k, v in values.items()} if isinstance(values, Mapping) else {}
        if key in entries:
            keys.append(key)
            values = entries[key]
    return keys


def _redact_key(key: str) -> str:
    """Truncate `key` for display. With no space after its colon it includes the value, maybe a password."""
    prefix = re.sub(r"(?s)([:=\n]).*", "…", key)
    return "…" if "@" in prefix else prefix[:60]


def _map_keys_to_sections(root_class: type[Settings]) -> dict[str, list[str]]:
    """Map each setting name to the sections that define it. The top level is the empty string."""
    sections_by_key = {name: [""] for name in root_class.model_fields}
    for section, field in root_class.model_fields.items():
        is_named_section = get_origin(field.annotation) is dict
        settings_class = get_args(field.annotation)[1] if is_named_section else field.annotation
        for name in getattr(settings_class, "model_fields", ()):
            sections_by_key.setdefault(name, []).append(f"{section}.NAME" if is_named_section else section)
    return sections_by_key


def parse_settings_groups(values: Mapping[str, Any], *settings_classes: type[Settings]) -> list[Any]:
    """Distribute flat `values` over `settings_classes`, and return one parsed instance of each.

    Raises:
        SlimError: A key belongs to none of the classes, or a value is invalid.
    """
    known_keys = [name for settings_class in settings_classes for name in settings_class.model_fields]
    if unknown_keys := values.keys() - known_keys:
        raise SlimError(describe_unknown_key(unknown_keys.pop(), known_keys))
    return [
        settings_class.parse({k: v for k, v in values.items() if k in settings_class.model_fields})
        for settings_class in settings_classes
    ]


def describe_unknown_key(
    key: str, known_keys: Sequence[str], sections_by_key: Mapping[str, list[str]] | None = None
) -> str:
    """Format the error message for an unknown key, with the closest valid key as a suggestion.

    Args:
        key: The unknown key.
        known_keys: The valid keys of the section that contains `key`.
        sections_by_key: The sections that define each key of the schema.
    """
    displayed, sections_by_key = _redact_key(key), sections_by_key or {}
    leaf_key = displayed.lower().rpartition(".")[2]
    # Prefer this section's keys: `modle` is more similar to another section's `mode` than to `model`.
    matches = (
        [leaf_key]
        if leaf_key in sections_by_key
        else difflib.get_close_matches(leaf_key, known_keys, n=1, cutoff=0.75)
    )
    matches = matches or difflib.get_close_matches(leaf_key, [*known_keys, *sections_by_key], n=1)
    if not matches:
        return f"`{displayed}` is not a setting. Use one of: {', '.join(known_keys)}."
    if matches[0] in known_keys:
        spacing = " Put a space after its colon." if ":" in key else ""
        return f"`{displayed}` is not a setting. Did you mean `{matches[0]}`?{spacing}"
    location = " or ".join(
        f"under `{section}`" if section else "at the top level" for section in sections_by_key[matches[0]]
    )
    if matches[0] == key:
        return f"`{key}` is not a setting here. It belongs {location}."
    return f"`{displayed}` is not a setting. Did you mean `{matches[0]}`, which belongs {location}?"
