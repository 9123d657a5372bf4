"""Loading of one split's labels, with the model's `classes` and `single_cls` settings applied."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from slimcore.data.dataset import DatasetRequirements
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.discovery import DatasetLayout, ImageLabelPair
from slimcore.data.keypoints import diagnose_kpt_shape
from slimcore.data.label_parser import LabelFormat
from slimcore.data.label_reader import ImageAnnotations, read_annotations
from slimcore.data.paths import IMAGE_SUFFIXES
from slimcore.errors import SlimError

AnnotatedImages = list[tuple[Path, ImageAnnotations]]


def read_split(
    layout: DatasetLayout,
    split: str,
    location: str,
    label_format: LabelFormat,
    requirements: DatasetRequirements,
    warnings: DatasetWarnings,
) -> AnnotatedImages:
    """Read the annotations of every image in `split`.

    Args:
        layout: Locates the images and label files.
        split: `train`, `val` or `test`.
        location: The `file:line` of the split in the YAML, for messages.
        label_format: The required row format.
        requirements: Supplies `classes` and `single_cls`.
        warnings: Receives non-fatal findings.

    Returns:
        The annotated images. Empty for a test split that is missing or has no objects.

    Raises:
        SlimError: A label file is invalid, or train or val is missing or has no objects.
    """
    try:
        pairs = layout.list_pairs(split)
    except SlimError as error:
        if split != "test":
            raise
        # Exports and stock YAMLs often reference test images that were never downloaded.
        warnings.add_warning(f"The test split is skipped. {error}")
        return []
    try:
        raw_annotations = _read_labels(pairs, label_format, warnings)
    except SlimError:
        # Train is read first. If it matches `kpt_shape`, a later mismatch is in the rows, not in the YAML.
        if label_format.task == "pose" and split == "train":
            label_files = [pair.label for pair in pairs if pair.label]
            if diagnosis := diagnose_kpt_shape(label_files, label_format):
                raise SlimError(f"{location}: in {label_files[0].parent}, {diagnosis}") from None
        raise
    if any(len(annotations.polygons) != len(annotations.boxes) for annotations in raw_annotations):
        # Mosaic augmentation combines images, and requires polygons for either all objects or none.
        raw_annotations = [replace(annotations, polygons=[]) for annotations in raw_annotations]
    filtered_annotations = [
        _apply_class_settings(annotations, requirements) for annotations in raw_annotations
    ]
    if any(len(annotations.classes) for annotations in filtered_annotations):
        for pair in pairs:
            if pair.label is not None:
                continue
            if unconverted := layout.find_unconverted_label(pair.image):
                warnings.count_occurrence(
                    "Images labelled only in XML or JSON, treated as background", str(unconverted)
                )
            else:
                warnings.count_occurrence(
                    "Images without a label file, treated as background", str(pair.image)
                )
        return [
            (pair.image, annotations) for pair, annotations in zip(pairs, filtered_annotations, strict=True)
        ]

    if not pairs:
        cause = f"no images in {', '.join(map(str, layout.list_split_sources(split)))}"
        advice = f"Point `{split}` at images with these suffixes: {' '.join(sorted(IMAGE_SUFFIXES))}"
    elif any(len(annotations.classes) for annotations in raw_annotations):
        cause = f"no objects of the classes {list(requirements.classes or ())} that the model was trained on"
        advice = "Use the model's own dataset."
    else:
        image = pairs[0].image
        label_directory = layout.get_label_directory(image.parent)
        cause = f"no objects in its {len(pairs):,} images; expected labels in {label_directory}"
        advice = f"Put YOLO labels there, such as {image.stem}.txt for {image.name}."
        for pair in pairs:
            if unconverted := layout.find_unconverted_label(pair.image):
                advice = f"{unconverted} is in another format. Export the labels in YOLO format."
                break
    if split != "test":
        raise SlimError(f"{location}: the {split} split has {cause}. {advice}")
    warnings.add_warning(f"The test split is skipped. {location}: it has {cause}")
    return []


def _read_labels(
    pairs: list[ImageLabelPair], label_format: LabelFormat, warnings: DatasetWarnings
) -> list[ImageAnnotations]:
    raw_annotations, errors = [], {}
    for pair in pairs:
        try:
            raw_annotations.append(read_annotations(pair.label, label_format, warnings))
        except SlimError as error:
            errors[pair.label] = str(error)
    if errors:
        message, *other_messages = errors.values()
        if other_messages:
            locations = ", ".join(other.partition(": ")[0] for other in other_messages[:3])
            message += f" Other invalid label files: {len(other_messages):,}, such as {locations}"
        raise SlimError(message)
    return raw_annotations


def _apply_class_settings(
    annotations: ImageAnnotations, requirements: DatasetRequirements
) -> ImageAnnotations:
    if requirements.classes is not None:
        annotations = annotations.select_objects(
            [index for index, cls in enumerate(annotations.classes.tolist()) if cls in requirements.classes]
        )
    return (
        replace(annotations, classes=np.zeros_like(annotations.classes))
        if requirements.single_cls
        else annotations
    )
