"""Keypoint conventions that apply to a whole split: its `kpt_shape`, and unlabelled keypoints."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from slimcore.data.dataset import Sample
from slimcore.data.label_parser import LabelFormat
from slimcore.data.label_reader import read_label_lines
from slimcore.errors import SlimError

_BOX_COLUMNS = 5
_VISIBILITY_FLAGS = {0, 1, 2}


def diagnose_kpt_shape(label_files: Iterable[Path], label_format: LabelFormat) -> str | None:
    """Diagnose pose rows that are consistent with each other, but not with `label_format.kpt_shape`.

    Returns:
        The cause and the remedy. None if the rows differ in length, match `kpt_shape`, or match no shape.
    """
    column_counts: set[int] = set()
    has_visibility = True
    try:
        for file in label_files:
            for line in filter(str.strip, read_label_lines(file)):
                row = [float(token) for token in line.split()]
                column_counts.add(len(row))
                if not _VISIBILITY_FLAGS.issuperset(row[_BOX_COLUMNS + 2 :: 3]):
                    has_visibility = False
    except (SlimError, ValueError):
        # The caller reports an unreadable file or row, with its line.
        return None
    if len(column_counts) != 1 or label_format.pose_column_count in column_counts:
        return None

    (column_count,) = column_counts
    cause = (
        f"every label row has {column_count} columns, but kpt_shape {list(label_format.kpt_shape or ())} "
        f"needs {label_format.pose_column_count}"
    )
    if column_count == _BOX_COLUMNS:
        return f"{cause}. These are boxes without keypoints. Use a detect model, or label the keypoints."
    shape = _infer_kpt_shape(column_count - _BOX_COLUMNS, has_visibility)
    if shape is None:
        return None
    if label_format.is_pretrained:
        return (
            f"{cause}. The rows match kpt_shape {shape}, which is not the model's. "
            "Use the model's own dataset, or train it on this one first."
        )
    return (
        f"{cause}. Set `kpt_shape: {shape}` in the YAML, and make any `flip_idx` and `kpt_oks_sigmas` match."
    )


def _infer_kpt_shape(value_count: int, has_visibility: bool) -> list[int] | None:
    if value_count <= 0:
        return None
    if has_visibility and value_count % 3 == 0:
        return [value_count // 3, 3]
    if value_count % 2 == 0:
        return [value_count // 2, 2]
    return None


def mask_origin_keypoints(sample: Sample) -> Sample:
    """Mark keypoints at (0, 0) as unlabelled, as Ultralytics does for rows without visibility flags."""
    assert sample.keypoints is not None
    keypoints = sample.keypoints.copy()
    keypoints[~keypoints[..., :2].any(axis=-1)] = 0
    return replace(sample, keypoints=keypoints)
