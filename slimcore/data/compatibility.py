"""Validation of a dataset's classes, channels and keypoints against the model's head."""

import contextlib
import math
import reprlib
import unicodedata
from collections.abc import Iterable

import yaml

from slimcore.config.yaml_loader import YamlDocument
from slimcore.data.dataset import DatasetRequirements
from slimcore.data.dataset_config import DatasetConfig
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.errors import SlimError


def format_class_names(names: Iterable[str]) -> str:
    """Format `names` as a one-line list, truncated to 8 names of 40 characters."""
    formatter = reprlib.Repr()
    formatter.maxlist, formatter.maxstring = 8, 40
    return formatter.repr(list(names))


def normalize_class_name(name: str) -> str:
    """Apply NFKC normalization and strip whitespace. macOS stores accents in decomposed form."""
    return unicodedata.normalize("NFKC", name).strip()


def get_single_class_names(requirements: DatasetRequirements) -> dict[int, str]:
    """Return the class names for `single_cls` training.

    Ultralytics names the single class `item`. A head with more classes keeps them, and only id 0 is used.
    """
    return requirements.names or {0: "item"}


def resolve_class_names(
    config: DatasetConfig,
    document: YamlDocument,
    requirements: DatasetRequirements,
    warnings: DatasetWarnings,
) -> dict[int, str]:
    """Return the class names by id, and warn about names that differ from the model's.

    Raises:
        SlimError: The number or the order of the classes differs from the model's.
    """
    names = config.get_class_names()
    if requirements.single_cls:
        return get_single_class_names(requirements)
    if requirements.names is None:
        return names
    location = document.format_location("names" if config.names else "nc")
    head_names = [name for _, name in sorted(requirements.names.items())]
    if len(names) != len(head_names):
        raise SlimError(
            f"{location}: the dataset has {len(names)} classes {format_class_names(names.values())}, "
            f"but the model has {len(head_names)} {format_class_names(head_names)}. "
            "Use the model's own dataset, or train it on this one first."
        )
    if not config.names:
        return requirements.names
    renamed_ids = [cls for cls, name in names.items() if not _is_same_name(name, head_names[cls])]
    head_ids = {normalize_class_name(head_names[cls]).casefold(): cls for cls in renamed_ids}
    for cls in renamed_ids:
        head_id = head_ids.get(normalize_class_name(names[cls]).casefold())
        if head_id is not None:
            raise SlimError(
                f"{location}: {names[cls]!r} is class {cls} in the dataset "
                f"{format_class_names(names.values())}, but class "
                f"{head_id} in the model {format_class_names(head_names)}. "
                "Renumber `names` and the labels in the model's order."
            )
    if renamed_ids:
        warnings.add_warning(
            f"{location}: the dataset's classes {format_class_names(names[cls] for cls in renamed_ids)} "
            f"are mapped to the model's {format_class_names(head_names[cls] for cls in renamed_ids)}"
        )
    return names


def _is_same_name(dataset_name: str, model_name: str) -> bool:
    """Compare class names, allowing for YAML coercion: Ultralytics stores `no` as "False", `007` as "7"."""
    if normalize_class_name(dataset_name).casefold() == normalize_class_name(model_name).casefold():
        return True
    with contextlib.suppress(yaml.YAMLError, ValueError):
        return dataset_name.replace(".", "").isalnum() and str(yaml.safe_load(dataset_name)) == model_name
    return False


def check_channels(channels: int, location: str, requirements: DatasetRequirements) -> None:
    """Raise a SlimError, prefixed with `location`, if the model requires another channel count."""
    if requirements.channels not in (None, channels):
        raise SlimError(
            f"{location}: the dataset is read with {channels} channels, "
            f"but the model takes {requirements.channels}. "
            f"Set `channels: {requirements.channels}`, or use another model."
        )


def resolve_kpt_shape(
    config: DatasetConfig, document: YamlDocument, requirements: DatasetRequirements
) -> tuple[int, int]:
    """Return a pose dataset's `kpt_shape`, which defaults to the model's.

    Raises:
        SlimError: `kpt_shape` is missing or differs from the model's, or `flip_idx` or `kpt_oks_sigmas` does
            not match it.
    """
    shape = config.kpt_shape or requirements.kpt_shape
    if shape is None:
        raise SlimError(
            f"{document.path}: a pose model needs `kpt_shape`. "
            "Add it as [keypoints, 2 or 3], as in `kpt_shape: [17, 3]`."
        )
    if requirements.kpt_shape and tuple(requirements.kpt_shape) != shape:
        raise SlimError(
            f"{document.format_location('kpt_shape')}: the dataset's `kpt_shape` is {list(shape)}, "
            f"but the model's is {list(requirements.kpt_shape)}. "
            f"If the label rows have {5 + math.prod(requirements.kpt_shape)} columns, "
            f"set `kpt_shape: {list(requirements.kpt_shape)}`. "
            "Otherwise use the model's own dataset, or train it on this one first."
        )
    keypoint_count, flip_idx = shape[0], config.flip_idx
    if flip_idx and (
        len(flip_idx) != keypoint_count or not all(0 <= keypoint < keypoint_count for keypoint in flip_idx)
    ):
        raise SlimError(
            f"{document.format_location('flip_idx')}: `flip_idx` does not match {keypoint_count} keypoints. "
            f"List the index of each mirrored keypoint, from 0 to {keypoint_count - 1}."
        )
    if len(config.kpt_oks_sigmas) not in (0, keypoint_count):
        raise SlimError(
            f"{document.format_location('kpt_oks_sigmas')}: "
            f"`kpt_oks_sigmas` has {len(config.kpt_oks_sigmas)} "
            f"values for {keypoint_count} keypoints. Specify one per keypoint."
        )
    return shape
