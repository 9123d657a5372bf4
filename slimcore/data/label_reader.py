"""Conversion of one label file to the annotations that Ultralytics would train on."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from slimcore.data.clipping import (
    FloatArray,
    clip_box,
    clip_polygon,
    convert_corners_to_box,
    convert_to_corners,
    is_outside_image,
)
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.label_parser import LabelFormat, LabelRowError, parse_label_row
from slimcore.data.text import read_lines
from slimcore.errors import SlimError

MAX_LABEL_MIB = 16
MAX_ROWS = 200_000
MAX_ROW_LENGTH = 1_000_000

LabelRow = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class ImageAnnotations:
    """The fields of a `Sample` that come from its label file."""

    classes: FloatArray
    boxes: FloatArray
    polygons: list[FloatArray] = field(default_factory=list)
    keypoints: FloatArray | None = None

    def select_objects(self, indices: list[int]) -> "ImageAnnotations":
        """Return the annotations of the objects at `indices`."""
        polygons = [self.polygons[index] for index in indices] if self.polygons else []
        keypoints = None if self.keypoints is None else self.keypoints[indices]
        return ImageAnnotations(self.classes[indices], self.boxes[indices], polygons, keypoints)


def read_annotations(
    file: Path | None, label_format: LabelFormat, warnings: DatasetWarnings
) -> ImageAnnotations:
    """Read a label file, remove duplicate rows and clip the objects to the image.

    Args:
        file: The label file. None gives empty annotations.
        label_format: The required row format.
        warnings: Receives a count of each adjustment.

    Raises:
        SlimError: The file is unreadable, exceeds a size limit or has an invalid row.
    """
    lines = _read_rows(file, label_format, warnings) if file else {}
    locations = [f"{file}:{line}" for line in lines.values()]
    if label_format.task == "pose" and label_format.kpt_shape:
        annotations = _parse_pose_rows(list(lines), label_format.kpt_shape, locations, warnings)
    else:
        annotations = _parse_boxes_or_polygons(list(lines))
    return _clip_annotations(annotations, locations, warnings)


def read_label_lines(file: Path) -> list[str]:
    """Read a label file's lines, within the size limits."""
    return read_lines(file, max_mib=MAX_LABEL_MIB, max_lines=MAX_ROWS, max_length=MAX_ROW_LENGTH)


def _read_rows(file: Path, label_format: LabelFormat, warnings: DatasetWarnings) -> dict[LabelRow, int]:
    """Map each distinct row to the number of its first line."""
    lines: dict[LabelRow, int] = {}
    for line_number, line in enumerate(read_label_lines(file), 1):
        if not line.strip():
            continue
        try:
            row = parse_label_row(line, label_format)
        except LabelRowError as error:
            raise SlimError(f"{file}:{line_number}: {error}") from None
        if lines.setdefault(row, line_number) != line_number:
            warnings.count_occurrence("Duplicate rows removed", f"{file}:{line_number}")
    return lines


def _parse_boxes_or_polygons(rows: list[LabelRow]) -> ImageAnnotations:
    classes = np.array([row[0] for row in rows], dtype=np.float32)
    boxes = np.array([row[1:5] for row in rows], dtype=np.float32).reshape(-1, 4)
    polygon_indices = [index for index, row in enumerate(rows) if len(row) > 5]
    if not polygon_indices:
        return ImageAnnotations(classes, boxes)
    # Vectorized over the file, because aerial images have hundreds of objects each.
    points = np.fromiter(
        chain.from_iterable(rows[index][1:] for index in polygon_indices), np.float32
    ).reshape(-1, 2)
    ends = np.cumsum([len(rows[index]) // 2 for index in polygon_indices]).tolist()
    starts = [0, *ends[:-1]]
    boxes[polygon_indices] = convert_corners_to_box(
        np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    )
    polygons = [points[start:end] for start, end in zip(starts, ends, strict=True)]
    return ImageAnnotations(classes, boxes, polygons if len(polygon_indices) == len(rows) else [])


def _parse_pose_rows(
    rows: list[LabelRow], shape: tuple[int, int], locations: list[str], warnings: DatasetWarnings
) -> ImageAnnotations:
    keypoint_count, dimensions = shape
    with np.errstate(over="ignore"):
        table = np.array(rows, dtype=np.float32).reshape(-1, 5 + keypoint_count * dimensions)
    keypoints = np.ones((len(rows), keypoint_count, 3), dtype=np.float32)
    keypoints[..., :dimensions] = table[:, 5:].reshape(-1, keypoint_count, dimensions)
    if dimensions == 2:
        keypoints[..., 2] = (keypoints[..., :2] >= 0).all(axis=-1)
    is_outside = is_outside_image(keypoints[..., :2])
    # Clamping such a keypoint to the border would train on a wrong position.
    for index in np.nonzero(is_outside & (keypoints[..., 2] > 0))[0]:
        warnings.count_occurrence("Keypoints outside the image, treated as unlabelled", locations[index])
    keypoints[is_outside | (keypoints[..., 2] < 0)] = 0
    return ImageAnnotations(table[:, 0].copy(), table[:, 1:5].copy(), keypoints=keypoints)


def _clip_annotations(
    annotations: ImageAnnotations, locations: list[str], warnings: DatasetWarnings
) -> ImageAnnotations:
    removed_indices = set()
    for index in np.flatnonzero(is_outside_image(convert_to_corners(annotations.boxes))).tolist():
        clipped = (
            clip_polygon(annotations.polygons[index])
            if annotations.polygons
            else clip_box(annotations.boxes[index])
        )
        if clipped is None:
            removed_indices.add(index)
            warnings.count_occurrence("Objects entirely outside their image, removed", locations[index])
            continue
        warnings.count_occurrence("Objects clipped to their image", locations[index])
        if annotations.polygons:
            annotations.polygons[index] = clipped
            clipped = convert_corners_to_box(clipped.min(axis=0), clipped.max(axis=0))
        annotations.boxes[index] = clipped
    if not removed_indices:
        return annotations
    return annotations.select_objects(
        [index for index in range(len(locations)) if index not in removed_indices]
    )
