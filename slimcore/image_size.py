"""The type of `imgsz`, a network's input size. This module does not import torch."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator

MIN_SIDE = 32
MAX_SIDE = 8192

ImageSize = int | tuple[int, int]
"""The side of a square, or (height, width). A square is always an int, so equal sizes compare equal."""
ImageSizeArgument = int | Sequence[int] | str
"""A value that `parse_image_size` accepts."""


def create_image_size(height: int, width: int) -> ImageSize:
    """Return the `ImageSize` of an input with `height` rows and `width` columns."""
    if height == width:
        return height
    return height, width


def get_height_width(imgsz: ImageSize) -> tuple[int, int]:
    """Return the height and the width of `imgsz`."""
    if isinstance(imgsz, int):
        return imgsz, imgsz
    height, width = imgsz
    return height, width


def count_pixels(imgsz: ImageSize) -> int:
    """Return the height of `imgsz` times its width."""
    height, width = get_height_width(imgsz)
    return height * width


def compute_mean_side(imgsz: ImageSize) -> int:
    """Return the side of the square that has about as many pixels as `imgsz`."""
    return math.isqrt(count_pixels(imgsz))


def round_up_image_size(imgsz: ImageSize, stride: int) -> ImageSize:
    """Round each side of `imgsz` up to a multiple of `stride`."""
    height, width = (-(-side // stride) * stride for side in get_height_width(imgsz))
    return create_image_size(height, width)


def compute_letterbox_scale(image_shape: tuple[int, int], imgsz: ImageSize) -> float:
    """Return the largest factor by which an image of `image_shape` (height, width) still fits in `imgsz`."""
    height, width = get_height_width(imgsz)
    return min(height / image_shape[0], width / image_shape[1])


def format_image_size(imgsz: ImageSize) -> str:
    """Format `imgsz` as it is written in a settings file: `320` or `[192, 320]`."""
    if isinstance(imgsz, int):
        return str(imgsz)
    return str(list(imgsz))


def format_height_width(imgsz: ImageSize) -> str:
    """Format `imgsz` for display, height first: `320×320` or `192×320`."""
    height, width = get_height_width(imgsz)
    return f"{height}×{width}"


def parse_image_size(value: Any) -> ImageSize:
    """Convert a user's value to an `ImageSize`.

    Args:
        value: One number, a sequence of height and width, or either as text: `320`, `192,320`, `192x320`
            or `[192, 320]`.

    Raises:
        ValueError: `value` has another form, or a side is outside `MIN_SIDE` to `MAX_SIDE`.
    """
    if isinstance(value, str):
        items = re.split(r"\s*[,x×]\s*|\s+", value.lower().strip("[]() "))
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        items = [value]
    if len(items) not in (1, 2) or not all(map(_is_integer, items)):
        raise ValueError(f"{value!r:.60} is not an input size. Expected one integer, or [height, width].")
    sides = [int(item) for item in items]
    for side in sides:
        if not MIN_SIDE <= side <= MAX_SIDE:
            raise ValueError(f"Each side must be from {MIN_SIDE} to {MAX_SIDE} pixels, got {side}.")
    return create_image_size(sides[0], sides[-1])


def _is_integer(item: Any) -> bool:
    if isinstance(item, str):
        return re.fullmatch(r"-?[0-9]{1,9}", item) is not None
    return isinstance(item, Real) and not isinstance(item, bool) and item % 1 == 0


ImageSizeSetting = Annotated[ImageSize, BeforeValidator(parse_image_size)]
"""The annotation of a setting that holds an `ImageSize`. A record's field uses `ImageSize` itself."""
