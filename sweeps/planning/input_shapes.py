"""Resolves `search.imgsz`, and derives its default from the dataset's aspect ratios and object sizes."""

import math

import numpy as np

from slimcore.data.dataset import Dataset
from slimcore.image_size import (
    ImageSize,
    compute_letterbox_scale,
    count_pixels,
    create_image_size,
    get_height_width,
    parse_image_size,
)
from slimcore.yolo.checkpoint import Checkpoint, get_input_stride
from sweeps.config.loader import attach_setting_key
from sweeps.config.schema import SweepSettings
from sweeps.config.search_space import AUTO, get_bounds_or_choices
from tracking.records import SweepRecord, format_imgsz_setting

RESOLUTION_COUNT = 6
"""The resolutions that are considered, in geometric steps from the baseline's down to the lowest."""
LOWEST_RESOLUTION_BOUNDS = (0.375, 0.7)
"""The lowest resolution, as a fraction of the baseline's, is clipped to this range."""
MIN_OBJECT_PIXELS = 8
"""At the lowest resolution, the lower quartile of object sizes is this large: one cell of the level P3."""
MAX_AREA_FRACTION = 0.9
"""A shape has at most this fraction of the pixels of the next larger one."""
_EXTENT_QUANTILE = 0.9
"""The fraction of images that a shape holds at its full resolution. Other aspect ratios are scaled down."""
_MAX_ROUNDING_DOWN = 0.25
"""The shorter side is rounded up to a multiple of the stride, unless it exceeds one by this fraction."""


def resolve_input_shapes(
    settings: SweepSettings, model: Checkpoint, dataset: Dataset, previous: SweepRecord | None
) -> SweepSettings:
    """Return `settings` with `search.imgsz` as a list of shapes, or without it if the shape is fixed.

    Args:
        settings: The user's settings, in which `imgsz` is still None if it was omitted.
        model: The base model, at the sweep's input shape.
        dataset: The sweep's dataset.
        previous: The stored sweep, when resuming. It supplies the shapes if `settings` does not list them.

    Raises:
        SettingError: The model cannot run at a shape that the user listed.
    """
    base_shapes = [format_imgsz_setting(model.imgsz)]
    previous_shapes = previous.settings["search"].get("imgsz") if previous else None
    dimension = settings.search.get("imgsz")
    if dimension is None and settings.imgsz is None:
        dimension = previous_shapes if previous else AUTO

    if dimension == AUTO:
        smaller_sizes = list_smaller_sizes(dataset, model.imgsz, get_input_stride(model.model))
        shapes = [*base_shapes, *map(format_imgsz_setting, smaller_sizes)]
    elif dimension is None:
        shapes = base_shapes
    else:
        shapes = get_bounds_or_choices(dimension)
        for index, shape in enumerate(shapes):
            with attach_setting_key("search", "imgsz", str(index)):
                model.with_input_size(parse_image_size(shape))

    search = {name: value for name, value in settings.search.items() if name != "imgsz"}
    # Once the shape has been searched it stays a dimension, so that every trial records its value.
    if shapes != base_shapes or previous_shapes:
        search["imgsz"] = shapes
    return settings.model_copy(update={"search": search})


def list_smaller_sizes(dataset: Dataset, imgsz: ImageSize, stride: int) -> list[ImageSize]:
    """Return input sizes with fewer pixels than `imgsz`, from the largest.

    They have the aspect ratio of the training images, so the first may only omit padding. A classifier
    crops its images, so its sizes are square. Each side is a multiple of `stride`, and spans at least two
    cells of the deepest feature map.
    """
    extent = _compute_image_extent(dataset, imgsz)
    sizes = [imgsz]
    for resolution in np.geomspace(1, _compute_lowest_resolution(dataset, imgsz), RESOLUTION_COUNT):
        longer_cell_count = round(resolution * max(extent) / stride)
        sides = []
        for image_side, max_side in zip(extent, get_height_width(imgsz), strict=True):
            cell_count = math.ceil(longer_cell_count * image_side / max(extent) - _MAX_ROUNDING_DOWN)
            sides.append(min(max_side, stride * max(2, cell_count)))
        size = create_image_size(*sides)
        if count_pixels(size) <= MAX_AREA_FRACTION * count_pixels(sizes[-1]):
            sizes.append(size)
    return sizes[1:]


def _compute_image_extent(dataset: Dataset, imgsz: ImageSize) -> list[float]:
    """Return the height and width that most training images occupy when they are letterboxed to `imgsz`."""
    if dataset.task == "classify":
        return [min(get_height_width(imgsz))] * 2
    extents = [
        np.multiply(sample.shape, compute_letterbox_scale(sample.shape, imgsz))
        for sample in dataset.splits["train"]
    ]
    return np.quantile(extents, _EXTENT_QUANTILE, axis=0, method="higher").tolist()


def _compute_lowest_resolution(dataset: Dataset, imgsz: ImageSize) -> float:
    if dataset.task == "classify":
        return LOWEST_RESOLUTION_BOUNDS[0]
    object_sizes = [
        np.sqrt(sample.boxes[:, 2:].prod(axis=1) * math.prod(sample.shape))
        * compute_letterbox_scale(sample.shape, imgsz)
        for sample in dataset.splits["train"]
    ]
    small_size = max(1, np.quantile(np.concatenate(object_sizes), 0.25))
    return float(np.clip(MIN_OBJECT_PIXELS / small_size, *LOWEST_RESOLUTION_BOUNDS))
