"""Ultralytics' augmentation with its pixel operations recorded instead of executed.

The stock transforms draw the geometry and transform the labels, so both are exactly stock's for every
task. The result describes how to render each image from its source images.
"""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from ultralytics.data import augment

from slimcore.data.dataset import Dataset
from slimcore.data.image_cache import compute_resized_shape
from slimcore.yolo.images import Batch, build_dataset

Labels = dict[str, Any]

_LABEL_KEYS = ("batch_idx", "cls", "bboxes", "keypoints", "masks", "sem_masks")


class Tile(NamedTuple):
    """A source image on a canvas: the position of its origin, and the rectangle in which it is visible."""

    source: int
    origin_x: int
    origin_y: int
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Layer:
    """A warped canvas. MixUp blends two."""

    tiles: list[Tile]
    """One for each quadrant, in row-major order. Without a mosaic all four are the same."""
    matrix: NDArray[Any] = field(default_factory=lambda: np.eye(3))
    """From canvas coordinates to output coordinates."""
    weight: float = 1.0


@dataclass
class DeferredImage:
    """An augmented image, described by its layers and color operations instead of pixels."""

    shape: tuple[int, ...]
    layers: list[Layer]
    hsv_gains: tuple[float, ...] = (0.0, 0.0, 0.0)
    is_bgr: bool = False


def find_unsupported_setting(dataset: Dataset, args: dict[str, Any]) -> str | None:
    """Return what prevents deferred augmentation with the Ultralytics settings `args`, if anything does."""
    if dataset.task == "classify":
        return "the classify task"
    names = ["cutmix", "augmentations"]
    if any(sample.polygons for sample in dataset.splits["train"]):
        names.append("copy_paste")
    return next((f"the checkpoint's `{name}` setting" for name in names if args.get(name)), None)


class DeferredAugmentation:
    """The augmented train split. `args` are Ultralytics' settings."""

    def __init__(self, dataset: Dataset, args: dict[str, Any]) -> None:
        self._samples, self._imgsz, self._channels = dataset.splits["train"], args["imgsz"], dataset.channels
        self._partners: Iterator[int] = iter(())
        self._stock = build_dataset(dataset, self._samples, args, augment=True)
        self._stock.load_image = self._load_image
        self._defer_transform(self._stock.transforms)

    def augment_batch(self, indices: list[int], partners: Iterable[int]) -> tuple[list[DeferredImage], Batch]:
        """Return the images for the samples at `indices`, and their collated labels.

        Mosaic and MixUp take their other samples from `partners`, up to seven for each image.
        """
        self._partners = iter(partners)
        items = [self._stock[index] for index in indices]
        labels = [{key: item[key] for key in _LABEL_KEYS if key in item} for item in items]
        return [item["img"] for item in items], self._stock.collate_fn(labels)

    def _load_image(self, index: int) -> tuple[DeferredImage, tuple[int, int], tuple[int, int]]:
        sample = self._samples[index]
        height, width = compute_resized_shape(sample.shape, self._imgsz)
        layer = Layer([Tile(index, 0, 0, 0, 0, width, height)] * 4)
        return DeferredImage((height, width, self._channels), [layer]), sample.shape, (height, width)

    def _defer_transform(self, transform: Any) -> None:
        if isinstance(transform, augment.Compose):
            # Albumentations needs pixels. It would apply its defaults if its package were installed.
            transform.transforms = [x for x in transform.transforms if type(x) is not augment.Albumentations]
            for child in transform.transforms:
                self._defer_transform(child)
        elif record := _RECORDERS.get(type(transform)):
            transform.apply_image = functools.partial(_apply_recorder, record, transform)
        if isinstance(transform, augment.Mosaic):
            transform.get_indexes = lambda: [next(self._partners) for _ in range(3)]
        elif isinstance(transform, augment.MixUp):
            transform.get_indexes = lambda: next(self._partners)


Recorder = Callable[[Any, DeferredImage, dict[str, Any]], None]


def _apply_recorder(record: Recorder, transform: Any, labels: Labels, params: dict[str, Any]) -> Labels:
    record(transform, labels["img"], params)
    return labels


def _record_mosaic(transform: Any, image: DeferredImage, params: dict[str, Any]) -> None:
    image.layers[0].tiles = [
        Tile(
            patch["labels_patch"]["img"].layers[0].tiles[0].source,
            *(patch[key] for key in ("padw", "padh", "x1a", "y1a", "x2a", "y2a")),
        )
        for patch in params["layout"]
    ]
    image.shape = (2 * transform.imgsz, 2 * transform.imgsz, image.shape[2])


def _record_warp(transform: Any, image: DeferredImage, params: dict[str, Any]) -> None:
    image.layers[0].matrix = params["M"]
    image.shape = (*params["size"][::-1], image.shape[2])


def _record_mixup(transform: Any, image: DeferredImage, params: dict[str, Any]) -> None:
    image.layers += params["mix_labels"][0]["img"].layers
    image.layers[0].weight, image.layers[1].weight = params["r"], 1 - params["r"]


def _record_color_jitter(transform: Any, image: DeferredImage, params: dict[str, Any]) -> None:
    gains = np.random.uniform(-1, 1, 3) * [transform.hgain, transform.sgain, transform.vgain]
    image.hsv_gains = tuple(gains)


def _record_flip(transform: Any, image: DeferredImage, params: dict[str, Any]) -> None:
    if params["flip"]:
        axis = 0 if params["direction"] == "horizontal" else 1
        flip = np.eye(3)
        flip[axis, axis], flip[axis, 2] = -1, image.shape[1 - axis]
        for layer in image.layers:
            layer.matrix = flip @ layer.matrix


def _record_channel_order(transform: Any, image: DeferredImage, params: dict[str, Any]) -> None:
    image.is_bgr = random.random() < transform.bgr


_RECORDERS: dict[type, Recorder] = {
    augment.Mosaic: _record_mosaic,
    augment.RandomPerspective: _record_warp,
    augment.MixUp: _record_mixup,
    augment.RandomHSV: _record_color_jitter,
    augment.RandomFlip: _record_flip,
    augment.Format: _record_channel_order,
}
