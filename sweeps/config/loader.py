"""Merges a sweep file with its overrides, and tracks the source of each value for error messages."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slimcore.config.base import SettingError
from slimcore.config.yaml_loader import KeyPath, YamlDocument, read_document
from slimcore.errors import SlimError
from sweeps.config.search_space import SEARCHABLE_SECTIONS
from tracking.mlflow_backend.uri import resolve_uri
from tracking.storage.path import StoragePath

_PATH_KEYS = ("model", "data", "references", "warm_start")


class ConfigLoader:
    """Merges a sweep file with overrides.

    Args:
        file: The sweep file, or None.
        overrides: Values that take precedence over the file's. Keys may be dotted, as in `finetune.epochs`.

    Raises:
        SlimError: `file` cannot be read, or is a dataset YAML.
    """

    def __init__(self, file: str | Path | None, overrides: Mapping[str, Any]) -> None:
        self._document = _read_sweep_file(Path(file).expanduser()) if file else None
        self._overrides: dict[str, Any] = {}
        for key, value in overrides.items():
            _assign_dotted_key(self._overrides, key, value)

    def load_values(self) -> dict[str, Any]:
        """Return the merged values, with relative paths resolved against their source's directory."""
        file_values = _merge_mappings({}, self._document.values if self._document else {})
        for name, section in SEARCHABLE_SECTIONS.items():
            # An override under `search` or `section` removes the file's entry under the other.
            for override_section, file_section in (("search", section), (section, "search")):
                if name in _get_mapping(self._overrides, override_section):
                    _get_mapping(file_values, file_section).pop(name, None)
        values = _merge_mappings(file_values, self._overrides)
        for key in _PATH_KEYS:
            if values.get(key):
                with attach_setting_key(key):
                    values[key] = _resolve_paths(
                        values[key], self._get_base_directory(key), is_list=key == "references"
                    )
        if isinstance(uri := _get_mapping(values, "tracking").get("uri"), str):
            values["tracking"]["uri"] = resolve_uri(uri, self._get_base_directory("tracking", "uri"))
        for name, target in _get_mapping(values, "targets").items():
            if isinstance(target, dict):
                key = "working_directory" if target.get("working_directory") else "command"
                resolve_working_directory(target, self._get_base_directory("targets", name, key))
        return values

    def add_source_location(self, error: SettingError) -> SlimError:
        """Return `error` prefixed with its file and line, unless an override contributed to the value."""
        document = self._find_source_document(error.keys)
        return SlimError(f"{document.format_location(*error.keys)}: {error}" if document else str(error))

    def _get_base_directory(self, *keys: str) -> Path:
        document = self._find_source_document(keys)
        return document.path.parent if document else Path()

    def _find_source_document(self, keys: KeyPath) -> YamlDocument | None:
        override: Any = self._overrides
        for key in keys:
            if not isinstance(override, dict):
                break
            if key not in override:
                return self._document
            override = override[key]
        return None


@contextlib.contextmanager
def attach_source_location(file: str | Path | None, overrides: Mapping[str, Any]) -> Iterator[None]:
    """Add the file and line to a `SettingError` from the block, such as one for a missing model file."""
    try:
        yield
    except SettingError as error:
        raise ConfigLoader(file, overrides).add_source_location(error) from None


@contextlib.contextmanager
def attach_setting_key(*keys: str) -> Iterator[None]:
    """Convert a `SlimError` from the block to a `SettingError` for the setting at `keys`."""
    try:
        yield
    except SlimError as error:
        raise SettingError(str(error), keys) from None


def resolve_path(value: Any, base_directory: Path = Path()) -> Any:
    """Resolve `value` to an absolute path or a normalized S3 URI.

    A bare name that matches no file is returned unchanged, because it may name a stock architecture or
    dataset. So is a value that is empty or is not a path, which the schema rejects later.
    """
    if not isinstance(value, str | Path) or value == "":
        return value
    if "://" in str(value):
        return StoragePath.from_uri(value).path
    path = Path(os.path.expanduser(str(value).replace("\\", "/")))  # noqa: PTH111
    # An unresolved name would also match a file in the working directory.
    is_file = any(map(os.path.exists, (base_directory / path, path)))
    is_stock = path.suffix in ("", ".yaml") and len(path.parts) == 1 and not is_file
    return str(path) if is_stock else os.path.abspath(base_directory / path)  # noqa: PTH100


def resolve_working_directory(target_settings: dict[str, Any], base_directory: Path = Path()) -> None:
    """Make a local command's `working_directory` absolute, so that a stored sweep works from anywhere."""
    directory = target_settings.get("working_directory") or "."
    is_local = not (target_settings.get("ssh") or target_settings.get("resource"))
    if target_settings.get("command") and is_local and isinstance(directory, str):
        path = Path(directory.replace("\\", "/")).expanduser()
        target_settings["working_directory"] = str((base_directory / path).resolve())


def _resolve_paths(value: Any, base_directory: Path, *, is_list: bool) -> Any:
    if not is_list:
        return resolve_path(value, base_directory)
    paths = value if isinstance(value, list | tuple) else [value]
    return [resolve_path(path, base_directory) for path in paths]


def _read_sweep_file(file: Path) -> YamlDocument:
    document = read_document(
        file,
        as_text=("tracking.experiment", "tracking.registered_model"),
        paths=_PATH_KEYS,
        text_keys=("limits.min_recall",),
    )
    if {"train", "names"} <= document.values.keys():
        location = document.format_location("names")
        raise SlimError(f"{location}: this is a dataset YAML, not a sweep file. Pass it as --data.")
    return document


def _get_mapping(values: dict[str, Any], key: str) -> dict[str, Any]:
    return values[key] if isinstance(values.get(key), dict) else {}


def _assign_dotted_key(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    key, _, remaining_keys = dotted_key.partition(".")
    if remaining_keys:
        values[key] = dict(_get_mapping(values, key))
        _assign_dotted_key(values[key], remaining_keys, value)
    else:
        values[key] = _merge_mappings({}, value)


def _merge_mappings(base: Any, override: Any) -> Any:
    """Merge recursively into a new dict. Keys become strings, as YAML parses the name `4090` as an int."""
    if not isinstance(override, Mapping):
        return override
    merged = base if isinstance(base, dict) else {}
    return merged | {
        str(key): _merge_mappings(merged.get(str(key)), value) for key, value in override.items()
    }
