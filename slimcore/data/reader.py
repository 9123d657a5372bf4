"""Dataset loading. The YAML is validated first, then the labels, and last the images, which are slowest."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from slimcore.data import compatibility, leakage
from slimcore.data.class_directories import find_dataset_directory, read_class_directories
from slimcore.data.dataset import Dataset, DatasetRequirements, Sample
from slimcore.data.dataset_config import SPLITS, find_dataset_yaml, read_dataset_config
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.digest import compute_dataset_digest
from slimcore.data.discovery import DatasetLayout
from slimcore.data.image_scan import scan_images
from slimcore.data.image_validation import ImageHeader
from slimcore.data.keypoints import mask_origin_keypoints
from slimcore.data.label_parser import LabelFormat
from slimcore.data.label_reader import ImageAnnotations
from slimcore.data.paths import parse_path
from slimcore.data.splits import AnnotatedImages, read_split
from slimcore.errors import SlimError


def read_dataset(
    source: str | Path, requirements: DatasetRequirements, *, accepted_digest: str | None = None
) -> Dataset:
    """Read and check a dataset.

    Args:
        source: A YAML file, a directory that contains one, or a classification directory.
        requirements: What the model requires of the dataset.
        accepted_digest: A stored sweep's dataset digest. If it matches, a mostly leaked val split is
            a warning, so that the sweep can still be resumed and released.

    Raises:
        SlimError: The dataset is invalid, does not match the model, or most of val is also in train.
    """
    warnings = DatasetWarnings()
    read = _read_classification_dataset if requirements.task == "classify" else _read_annotated_dataset
    try:
        dataset, annotated_splits = read(
            source if isinstance(source, Path) else parse_path(source), requirements, warnings
        )
    except OSError as error:
        raise SlimError(
            f"{error.filename or source}: {error.strerror}. Check the path and its permissions."
        ) from None
    headers = scan_images(dataset.root, (image for split in annotated_splits.values() for image, _ in split))
    _check_image_channels(dataset, headers, requirements)
    splits = {
        split: [_create_sample(image, headers[image], annotations) for image, annotations in images]
        for split, images in annotated_splits.items()
    }
    # Stored sweeps are matched by the digest, so it is computed before the adjustments below.
    digest = compute_dataset_digest(replace(dataset, splits=splits))
    if digest != accepted_digest:
        leakage.require_independent_val(dataset.source, splits)
    leakage.warn_about_leaked_val(splits, warnings)
    splits = leakage.exclude_leaked_test_images(splits, warnings)
    if dataset.kpt_shape and dataset.kpt_shape[1] == 2:
        splits = {split: list(map(mask_origin_keypoints, samples)) for split, samples in splits.items()}
    _warn_about_absent_classes(dataset.names, splits, requirements, warnings)
    return replace(dataset, splits=splits, warnings=warnings.format_warnings(), digest=digest)


def _create_sample(image: Path, header: ImageHeader, annotations: ImageAnnotations) -> Sample:
    return Sample(image=image, sha256=header.sha256, shape=header[:2], **vars(annotations))


def _read_annotated_dataset(
    source: Path, requirements: DatasetRequirements, warnings: DatasetWarnings
) -> tuple[Dataset, dict[str, AnnotatedImages]]:
    """Return the dataset without samples, and the annotated images of each split."""
    file = find_dataset_yaml(source)
    file = file.parent.resolve() / file.name
    config, document = read_dataset_config(file)
    names = compatibility.resolve_class_names(config, document, requirements, warnings)
    compatibility.check_channels(config.channels, document.format_location("channels"), requirements)
    is_pose = requirements.task == "pose"
    kpt_shape = (
        compatibility.resolve_kpt_shape(config, document, requirements) if is_pose else config.kpt_shape
    )
    label_format = LabelFormat(
        task=requirements.task,
        class_count=None if requirements.single_cls else len(names),
        kpt_shape=kpt_shape,
        is_pretrained=requirements.names is not None,
    )
    layout = DatasetLayout(config, document, warnings)
    annotated_splits = {}
    for split in SPLITS:
        if not config.list_split_entries(split):
            continue
        if images := read_split(
            layout, split, document.format_location(split), label_format, requirements, warnings
        ):
            annotated_splits[split] = images
    dataset = Dataset(
        source=file,
        root=layout.root,
        task=requirements.task,
        names=names,
        splits={},
        digest="",
        channels=config.channels,
        kpt_shape=kpt_shape if is_pose else None,
        flip_idx=config.flip_idx if is_pose else (),
        oks_sigmas=config.kpt_oks_sigmas if is_pose else (),
    )
    return dataset, annotated_splits


def _read_classification_dataset(
    source: Path, requirements: DatasetRequirements, warnings: DatasetWarnings
) -> tuple[Dataset, dict[str, AnnotatedImages]]:
    root = find_dataset_directory(source)
    if requirements.channels not in (None, 3):
        raise SlimError(
            f"{root}: classification datasets have 3 channels, "
            f"but the model takes {requirements.channels}. "
            "Use another model."
        )
    names, splits = read_class_directories(root, requirements, warnings)
    no_boxes = np.zeros((0, 4), dtype=np.float32)
    annotated_splits = {
        split: [
            (image, ImageAnnotations(np.array([cls], dtype=np.float32), no_boxes)) for image, cls in images
        ]
        for split, images in splits.items()
    }
    return Dataset(
        source=root, root=root, task="classify", names=names, splits={}, digest=""
    ), annotated_splits


def _check_image_channels(
    dataset: Dataset, headers: Mapping[Path, ImageHeader], requirements: DatasetRequirements
) -> None:
    """Check the images' channel count, unless it is 1 or 3: any image converts to grayscale or color."""
    if dataset.channels in (1, 3):
        return
    mismatched = [image for image, header in headers.items() if header.channels != dataset.channels]
    if not mismatched:
        return
    image_channels = headers[mismatched[0]].channels
    if any(header.channels != image_channels for header in headers.values()):
        advice = "Replace or remove the image."
    elif requirements.channels is None:
        advice = f"All the images have that many: set `channels: {image_channels}`."
    else:
        advice = "All the images have that many: use the model's own dataset."
    raise SlimError(
        f"{mismatched[0]} has {image_channels} channels, but {dataset.source} specifies {dataset.channels}. "
        f"{advice}"
    )


def _warn_about_absent_classes(
    names: dict[int, str],
    splits: Mapping[str, list[Sample]],
    requirements: DatasetRequirements,
    warnings: DatasetWarnings,
) -> None:
    trained_classes = (
        [0] if requirements.single_cls else [cls for cls in names if cls in (requirements.classes or names)]
    )
    for split, effect in (("train", "fine-tuning forgets them"), ("val", "the score excludes them")):
        present_classes = {cls for sample in splits[split] for cls in sample.classes.tolist()}
        if absent_names := [names[cls] for cls in trained_classes if cls not in present_classes]:
            warnings.add_warning(
                f"Classes without objects in {split}, so {effect}: {len(absent_names):,}, "
                f"{compatibility.format_class_names(absent_names)}"
            )
