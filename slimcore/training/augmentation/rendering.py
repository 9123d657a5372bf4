"""Mosaic, warp, flips, MixUp and colour jitter as one batched lookup in a pool of decoded images."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slimcore.yolo.deferred_augmentation import DeferredImage, Layer

PADDING_VALUE = 114


def pack_images(
    images: Sequence[DeferredImage], pool_slots: Mapping[int, int], layer_count: int
) -> dict[str, NDArray[Any]]:
    """Return the arguments of `render_images`. `pool_slots` maps each source image to its slot."""
    layers = []
    for image in images:
        empty_layer = Layer(image.layers[0].tiles, weight=0.0)
        layers.append([*image.layers, empty_layer][:layer_count])
    tiles = [[[(pool_slots[x.source], *x[1:]) for x in layer.tiles] for layer in row] for row in layers]
    return {
        "tiles": np.array(tiles, np.int32),
        "matrices": np.linalg.inv([[layer.matrix for layer in row] for row in layers]).astype(np.float32),
        "weights": np.array([[layer.weight for layer in row] for row in layers], np.float32),
        "colors": np.array([(*image.hsv_gains, image.is_bgr) for image in images], np.float32),
    }


def render_images(pool: Tensor, tiles: Tensor, matrices: Tensor, weights: Tensor, colors: Tensor) -> Tensor:
    """Render a batch of channels-last float32 images with values from 0 to 1.

    Args:
        pool: Decoded uint8 images of shape (slots, height, width, channels), each in its top left corner.
        tiles: For each image, layer and quadrant, the fields of a `Tile` with a pool slot as its source.
        matrices: For each image and layer, the map from output coordinates to canvas coordinates.
        weights: For each image and layer, its weight in the blend.
        colors: For each image, its three HSV gains and whether its output is in BGR order.
    """
    layers = [
        _sample_layer(pool, tiles[:, index], matrices[:, index]) * weights[:, index, None, None, None]
        for index in range(weights.shape[1])
    ]
    images = functools.reduce(torch.add, layers) / 255
    if pool.shape[3] == 3:
        images = _jitter_colors(images, colors)
    return images.permute(0, 3, 1, 2)


@functools.cache
def compile_renderer() -> Callable[..., Tensor]:
    """Return `render_images` fused into a few GPU kernels. The first call compiles for several seconds."""
    return torch.compile(render_images, dynamic=False, options={"compile_threads": 1})


def _sample_layer(pool: Tensor, tiles: Tensor, matrices: Tensor) -> Tensor:
    y_centres, x_centres = (torch.arange(side, device=pool.device) + 0.5 for side in pool.shape[1:3])
    matrix_rows = matrices[..., None, None]
    x, y, depth = (
        row[:, 0] * x_centres + row[:, 1] * y_centres[:, None] + row[:, 2] for row in matrix_rows.unbind(1)
    )
    x, y = x / depth, y / depth

    # The last quadrant begins at the mosaic's centre.
    fields = tiles[..., None, None]
    is_right, is_below = x >= fields[:, 3, 3], y >= fields[:, 3, 4]
    slot, origin_x, origin_y, left, top, right, bottom = (
        torch.where(
            is_below,
            torch.where(is_right, field[:, 3], field[:, 2]),
            torch.where(is_right, field[:, 1], field[:, 0]),
        )
        for field in fields.unbind(2)
    )
    is_inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
    (left_column, right_column), x_fraction = _locate_neighbors(x, left, right, origin_x)
    source_rows, y_fraction = _locate_neighbors(y, top, bottom, origin_y)
    # An offset into a pool of over 2 GiB needs 64 bits.
    slot = slot.long()
    upper, lower = (
        torch.lerp(pool[slot, row, left_column].float(), pool[slot, row, right_column].float(), x_fraction)
        for row in source_rows
    )
    return torch.where(is_inside[..., None], torch.lerp(upper, lower, y_fraction), PADDING_VALUE)


def _locate_neighbors(
    position: Tensor, start: Tensor, end: Tensor, origin: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the two source pixels around a canvas position on one axis, and the weight of the second."""
    position = (position - 0.5).clamp(start, end - 1)
    first = position.int()
    return (first - origin, torch.minimum(first + 1, end - 1) - origin), (position - first)[..., None]


def _jitter_colors(images: Tensor, colors: Tensor) -> Tensor:
    """Apply the HSV gains in `colors` to BGR images, and convert them to RGB unless `is_bgr` is set."""
    hue_shift, saturation_gain, value_gain, is_bgr = colors[..., None, None, None].unbind(1)
    blue, green, red = images.split(1, 3)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    sextant = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / (chroma + 1e-9)
    saturation = (chroma / (value + 1e-9) * (1 + saturation_gain)).clamp(0, 1)
    # Red, green and blue are the same ramp of the hue, shifted by 5, 3 and 1 sextants.
    channels = torch.arange(3, device=images.device)
    phase = (sextant + 6 * hue_shift + torch.where(is_bgr > 0, 1 + 2 * channels, 5 - 2 * channels)) % 6
    ramp = torch.minimum(phase, 4 - phase).clamp(0, 1)
    return (value * (1 + value_gain)).clamp(0, 1) * (1 - saturation * ramp)
