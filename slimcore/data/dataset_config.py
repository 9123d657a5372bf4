"""Lookup, parsing and validation of a dataset's YAML file."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from slimcore.config.base import SettingError
from slimcore.config.yaml_loader import YamlDocument, read_document
from slimcore.data.paths import MAX_PATH_LENGTH
from slimcore.errors import SlimError
from slimcore.yolo.environment import find_stock_dataset

MAX_CLASSES = 100_000
SPLITS = ("train", "val", "test")
_YAML_SUFFIXES = (".yaml", ".yml")
# CVAT uses its capitalized subset names as keys.
_SPLIT_ALIASES = {
    "validation": "val",
    "valid": "val",
    "Train": "train",
    "Val": "val",
    "Validation": "val",
    "Test": "test",
}

PathString = Annotated[str, Field(max_length=MAX_PATH_LENGTH)]
SplitPaths = PathString | Annotated[list[PathString], Field(min_length=1)]


class DatasetConfig(BaseModel):
    """The supported keys of a dataset YAML. Other keys, such as `download`, are ignored.

    Each field's `description` states its constraint, and is quoted in validation errors.
    """

    path: PathString = Field(".", description="a directory")
    train: SplitPaths = Field(description="an image directory, a .txt image list, or a list of these")
    val: SplitPaths = Field(description="an image directory, a .txt image list, or a list of these")
    test: SplitPaths | None = Field(None, description="an image directory, a .txt list, or a list of these")
    names: list[str] | dict[int, str] | None = Field(None, description="like [cat, dog] or {0: cat, 1: dog}")
    nc: int | None = Field(None, ge=1, le=MAX_CLASSES, description=f"an integer from 1 to {MAX_CLASSES:,}")
    channels: PositiveInt = Field(3, description="an integer, 1 for grayscale and 3 for color")
    kpt_shape: tuple[PositiveInt, Literal[2, 3]] | None = Field(None, description="[keypoints, 2 or 3]")
    flip_idx: tuple[int, ...] = Field((), description="a list of keypoint indices")
    kpt_oks_sigmas: tuple[PositiveFloat, ...] = Field((), description="a list of positive numbers")

    def list_split_entries(self, split: str) -> list[str]:
        """Return the paths configured for `split`, or an empty list if it is absent."""
        paths = getattr(self, split) or []
        return [paths] if isinstance(paths, str) else paths

    def get_class_names(self) -> dict[int, str]:
        """Return the class names by id. With only `nc`, the names are `class_0`, `class_1` and so on."""
        if isinstance(self.names, dict):
            return dict(sorted(self.names.items()))
        return dict(enumerate(self.names or [f"class_{cls}" for cls in range(self.nc or 0)]))


def find_dataset_yaml(source: Path) -> Path:
    """Locate a dataset's YAML file.

    Args:
        source: The file, a directory that contains it, or the name of a YAML that Ultralytics bundles, such
            as `DOTAv1.yaml`.

    Raises:
        SlimError: `source` does not identify exactly one YAML file.
    """
    if source.is_dir():
        return _find_yaml_in_directory(source)
    if source.exists():
        reject_archive(source)
        if source.suffix.lower() not in _YAML_SUFFIXES:
            raise SlimError(f"{source} is not a .yaml file. Specify the dataset's YAML or its directory.")
        return source
    if len(source.parts) == 1 and (stock_path := find_stock_dataset(source.name)):
        return stock_path
    raise SettingError(
        f"The dataset {source.absolute()} does not exist. Specify its YAML file or its directory.", ["data"]
    )


def reject_archive(source: Path) -> None:
    """Raise a SlimError for an archive or NDJSON file, which Ultralytics would extract or download."""
    if source.suffix.lower() == ".ndjson":
        raise SlimError(
            f"{source} contains only image URLs. Download them with "
            "ultralytics.data.converter.convert_ndjson_to_yolo, and specify its output."
        )
    if source.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".rar", ".7z"):
        raise SlimError(f"{source} is an archive. Specify the directory that it unpacks to.")


def _find_yaml_in_directory(directory: Path) -> Path:
    for pattern in ("[!.]*", "[!._]*/[!.]*"):
        files = sorted(file for file in directory.glob(pattern) if file.suffix.lower() in _YAML_SUFFIXES)
        candidates = [
            file for file in files if file.stem in (directory.resolve().name, "data", "dataset")
        ] or files
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            file_names = ", ".join(str(file.relative_to(directory)) for file in candidates[:5])
            raise SlimError(f"{directory} has several YAML files ({file_names}). Specify the one to use.")
    raise SlimError(
        f"{directory} has no YAML file. Write a data.yaml with `train`, `val` and `names`; "
        "class directories are valid only for a classification model."
    )


def read_dataset_config(file: Path) -> tuple[DatasetConfig, YamlDocument]:
    """Parse and validate a dataset YAML.

    Returns:
        The validated configuration, and the document with the line number of each key.

    Raises:
        SlimError: A key is missing or invalid.
    """
    document = read_document(file, as_text=("names",), paths=("path", *SPLITS, *_SPLIT_ALIASES))
    values: dict[str, Any] = {
        key: value for key, value in document.values.items() if value not in (None, "", "None", [])
    }
    for alias, split in _SPLIT_ALIASES.items():
        if alias in values and split not in values:
            values[split] = values[alias]
            document.lines.update(
                {(split, *keys[1:]): line for keys, line in document.lines.items() if keys[0] == alias}
            )
    try:
        config = DatasetConfig.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        constraint = DatasetConfig.model_fields[key].description
        _reject_misspelled_key(key, document)
        problem = "is invalid. It must be" if key in values else "is missing. It must be"
        raise SlimError(f"{document.format_location(key)}: `{key}` {problem} {constraint}.") from None
    _check_class_names(config, document)
    return config, document


def _reject_misspelled_key(expected_key: str, document: YamlDocument) -> None:
    """Raise a SlimError if `expected_key` is absent and a similar unknown key is present.

    Call it only for required keys, because a dataset YAML may contain arbitrary other keys.
    """
    known_keys = {*DatasetConfig.model_fields, *_SPLIT_ALIASES}
    unknown_keys = {key.lower(): key for key in document.values if key not in known_keys}
    if expected_key not in document.values and (
        matches := difflib.get_close_matches(expected_key, unknown_keys, n=1)
    ):
        key = unknown_keys[matches[0]]
        raise SlimError(
            f"{document.format_location(key)}: `{expected_key}` is missing. "
            "Correct the spelling on this line."
        )


def _check_class_names(config: DatasetConfig, document: YamlDocument) -> None:
    names = config.get_class_names()
    if not names:
        _reject_misspelled_key("names", document)
        raise SlimError(
            f"{document.format_location('names')}: no classes. List them, as in `names: [cat, dog]`."
        )
    class_count = len(document.values["names"]) if config.names else 0
    if missing_ids := set(range(class_count)) - set(names):
        raise SlimError(
            f"{document.format_location('names')}: `names` has no class {min(missing_ids)}. "
            "Number the classes from 0, without gaps."
        )
    if config.nc not in (None, len(names)):
        raise SlimError(
            f"{document.format_location('nc')}: `nc` is {config.nc}, "
            f"but `names` has {len(names)} classes. "
            "Correct `names`, or remove `nc`."
        )
