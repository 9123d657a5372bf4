"""Parsing of one label row, with detection of the likely format of an invalid row."""

import math
import re
from dataclasses import dataclass

from slimcore.results import Task

MAX_NORMALIZED_COORDINATE = 2
"""A coordinate of greater magnitude is interpreted as pixels, not as an object outside the image."""

_DOTA_CONVERSION_HINT = "Convert them with ultralytics.data.converter.convert_dota_to_yolo_obb."


class LabelRowError(Exception):
    """An invalid label row. The message has the cause and the remedy; the caller adds the file and line."""


@dataclass(frozen=True, kw_only=True)
class LabelFormat:
    """The row format that a model and a dataset YAML require of label files."""

    task: Task
    class_count: int | None
    """None accepts any class id, as training with `single_cls` does."""
    kpt_shape: tuple[int, int] | None = None
    is_pretrained: bool = False
    """The checkpoint's head fixes the class count and `kpt_shape`, so the YAML cannot change them."""

    @property
    def pose_column_count(self) -> int | None:
        return 5 + self.kpt_shape[0] * self.kpt_shape[1] if self.kpt_shape else None

    @property
    def row_syntax(self) -> str:
        return {
            "obb": "class x1 y1 x2 y2 x3 y3 x4 y4",
            "segment": "class x1 y1 x2 y2 x3 y3 ...",
            "pose": "class x y width height keypoints...",
        }.get(self.task, "class x y width height")


def parse_label_row(line: str, label_format: LabelFormat) -> tuple[float, ...]:
    """Parse a non-blank label row.

    Returns:
        The class id, followed by a box, a polygon, or a box and its keypoints.

    Raises:
        LabelRowError: The row does not match `label_format`.
    """
    try:
        row = tuple(map(float, line.split()))
    except ValueError:
        raise LabelRowError(_describe_parse_error(line, label_format)) from None
    if not math.isfinite(sum(row)):
        raise LabelRowError("a value is NaN or infinite. Correct or remove the row.")
    if label_format.task == "detect" and len(row) == label_format.pose_column_count:
        row = row[:5]
    message = (
        _describe_column_error(row, label_format)
        or _describe_class_error(row[0], label_format)
        or _describe_coordinate_error(row, label_format)
    )
    if message:
        raise LabelRowError(message)
    return row


def _describe_parse_error(line: str, label_format: LabelFormat) -> str:
    tokens = line.split()
    advice = f"Write `{label_format.row_syntax}`, space-separated, with coordinates from 0 to 1."
    if tokens[0].startswith(("imagesource:", "gsd:")) or (
        len(tokens) in (9, 10) and all(map(_is_number, tokens[:8])) and not _is_number(tokens[8])
    ):
        return f"these look like DOTA labels (eight pixel coordinates, then a name). {_DOTA_CONVERSION_HINT}"
    if line.lstrip().startswith(("<", "{", "[")):
        return f"this looks like XML or JSON. Export the labels in YOLO format. {advice}"
    if len(tokens) > 1 and all(re.fullmatch(r"-?\d+(,\d+)?", token) for token in tokens):
        return f"the numbers have decimal commas. Use decimal points. {advice}"
    if "," in line or ";" in line:
        return f"the row is {'comma' if ';' not in line else 'semicolon'}-separated. {advice}"
    token = next(token for token in tokens if not _is_number(token))
    if token == tokens[0] and len(tokens) > 1 and _is_number(tokens[-1]):
        return f"the class is the name {token[:40]!r}. Use its index in `names`."
    return f"{token[:40]!r} is not a number. {advice}"


def _is_number(token: str) -> bool:
    try:
        float(token)
    except ValueError:
        return False
    return True


def _describe_column_error(row: tuple[float, ...], label_format: LabelFormat) -> str | None:
    column_count = len(row)
    if label_format.task == "pose":
        if column_count == label_format.pose_column_count:
            return None
        advice = "List every keypoint, with zeros for an unlabelled one."
        if column_count > (label_format.pose_column_count or 0):
            advice = "Remove the extra columns."
        return (
            f"{column_count} columns, but a pose model with kpt_shape {list(label_format.kpt_shape or ())} "
            f"needs {label_format.pose_column_count}: `{label_format.row_syntax}`. {advice}"
        )
    # A visibility flag of 2 would otherwise be parsed as a vertex outside the image.
    if column_count == label_format.pose_column_count or (
        column_count % 3 == 2 and 2 in row[7::3] and set(row[7::3]) <= {0, 1, 2}
    ):
        advice = f"Write `{label_format.row_syntax}`"
        if label_format.task == "detect":
            advice = f"Set `kpt_shape: [{(column_count - 5) // 3}, 3]` in the YAML"
        return f"this looks like a box with keypoints, and the model's task is {label_format.task}. {advice}."
    if (column_count == 5 and label_format.task == "detect") or (column_count >= 7 and column_count % 2):
        return None
    diagnosis, advice = f"{column_count} columns", "Correct the row."
    if column_count == 5:
        diagnosis, advice = (
            "5 columns, an axis-aligned detection box",
            "Export polygons, or use a detect model.",
        )
        if label_format.task == "obb":
            advice = "Write each box's four corners, or use a detect model."
    elif column_count == 6 and label_format.task == "obb":
        diagnosis, advice = (
            "6 columns, likely a box and its angle",
            "Convert with ultralytics.utils.ops.xywhr2xyxyxyxy, which takes pixels and radians.",
        )
    elif column_count == 6 and label_format.task == "segment":
        diagnosis, advice = "6 columns, likely a detection box and its confidence", "Export polygons."
    elif column_count == 10 and max(row[1:8]) > MAX_NORMALIZED_COORDINATE:
        diagnosis, advice = "10 columns, likely DOTA labels", _DOTA_CONVERSION_HINT
    elif column_count >= 6:
        diagnosis, advice = (
            f"{column_count} columns, likely with a confidence or track id",
            "Remove the extra column.",
        )
    return f"{diagnosis}, but this {label_format.task} model needs `{label_format.row_syntax}`. {advice}"


def _describe_class_error(cls: float, label_format: LabelFormat) -> str | None:
    if cls < 0 or cls % 1 or cls > 1 << 24:
        return f"the class is {cls:g}, but must be a non-negative integer. Write `{label_format.row_syntax}`."
    if label_format.class_count is not None and cls >= label_format.class_count:
        alternative = "add this one to `names`"
        if label_format.is_pretrained:
            alternative = "remove its rows, as the model has no such class"
        return (
            f"class {cls:.0f} is out of range for `names`, "
            f"which has classes 0 to {label_format.class_count - 1}. "
            f"Number the classes from 0, or {alternative}."
        )
    return None


def _describe_coordinate_error(row: tuple[float, ...], label_format: LabelFormat) -> str | None:
    coordinates = row[1:]
    if label_format.task == "pose" and label_format.kpt_shape and label_format.kpt_shape[1] == 3:
        visible_coordinates = [
            value for index in range(5, len(row), 3) if row[index + 2] > 0 for value in row[index : index + 2]
        ]
        coordinates = (*row[1:5], *visible_coordinates)
    if max(coordinates) > MAX_NORMALIZED_COORDINATE or min(coordinates) < -MAX_NORMALIZED_COORDINATE:
        return (
            f"{max(coordinates, key=abs):g} is far outside 0 to 1, so these look like pixel coordinates. "
            "Divide x by the image's width and y by its height."
        )
    if (len(row) == 5 or label_format.task == "pose") and min(row[3:5]) < 0:
        return f"the box has a negative width or height. Write `{label_format.row_syntax}`."
    return None
