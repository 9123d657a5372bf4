"""Torch datasets over validated samples, with Ultralytics' augmentation but without its file writes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cv2
import torch
from PIL import Image
from torch.utils import data as torch_data
from ultralytics.data import YOLODataset
from ultralytics.data.augment import (
    LetterBox,
    Mosaic,
    RandomPerspective,
    classify_augmentations,
    classify_transforms,
)
from ultralytics.utils import IterableSimpleNamespace
from ultralytics.utils.ops import mirror_classes
from ultralytics.utils.patches import imread

from slimcore.data.dataset import Dataset, Sample
from slimcore.data.image_cache import Pixels, compute_resized_shape, get_image_cache
from slimcore.errors import SlimError
from slimcore.image_size import ImageSize, count_pixels, get_height_width

if TYPE_CHECKING:
    from slimcore.yolo.custom_transforms import CustomTransforms

CACHE_BYTES = 256 << 20
"""Per-process budget for decoded images if the shared cache is unavailable. At least 64 images are kept."""

Batch = dict[str, Any]
NO_MIXING = {"mosaic": 0.0, "mixup": 0.0, "cutmix": 0.0, "copy_paste": 0.0}
"""Settings that turn off the augmentations which combine several images."""


def scale_augmentation(args: dict[str, Any], strength: float) -> dict[str, Any]:
    """Return `args` with zoom, color jitter and erasing scaled by `strength`.

    Flips and rotations express invariances of the data, and are unchanged.
    """
    zoom = args["scale"]
    zoom = (
        tuple(1 + (end - 1) * strength for end in zoom) if isinstance(zoom, list | tuple) else zoom * strength
    )
    return (
        args
        | {"scale": zoom}
        | {name: args[name] * strength for name in ("hsv_h", "hsv_s", "hsv_v", "erasing")}
    )


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the `data` dictionary that Ultralytics' datasets and validators expect."""
    config: dict[str, Any] = {
        "names": dataset.names,
        "nc": len(dataset.names),
        "channels": dataset.channels,
    }
    if dataset.kpt_shape:
        config |= {
            "kpt_shape": list(dataset.kpt_shape),
            "flip_idx": list(dataset.flip_idx),
            "kpt_oks_sigmas": list(dataset.oks_sigmas),
        }
    return config


def build_dataset(
    dataset: Dataset,
    samples: Sequence[Sample],
    args: dict[str, Any],
    *,
    augment: bool,
    transforms: "CustomTransforms | None" = None,
) -> Any:
    """Build a torch dataset with a `collate_fn`.

    Args:
        args: Ultralytics' settings, including `imgsz`.
        transforms: The result of `get_custom_transforms`. They are resized to `imgsz`.
    """
    settings = IterableSimpleNamespace(**args)
    if dataset.task == "classify":
        return _ClassificationDataset(dataset, samples, settings, augment, transforms)
    return _AnnotatedDataset(dataset, samples, settings, augment)


def build_dataloader(images: Any, workers: int = 0, **options: Any) -> torch_data.DataLoader[Batch]:
    """Build a DataLoader with forked workers. Other start methods re-import torch and the user's script."""
    return torch_data.DataLoader(
        images,
        num_workers=workers,
        collate_fn=images.collate_fn,
        multiprocessing_context="fork" if workers else None,
        **options,
    )


def to_device(
    batch: Batch, device: torch.device, memory_format: torch.memory_format = torch.contiguous_format
) -> Batch:
    """Move a batch to `device`, with float images. Every model accepts the default `memory_format`."""
    device_batch = {
        key: value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
        for key, value in batch.items()
    }
    images = device_batch["img"].contiguous(memory_format=memory_format)
    return device_batch | {"img": images if images.is_floating_point() else images / 255}


def iterate_unaugmented_batches(
    args: dict[str, Any],
    dataset: Dataset,
    samples: Sequence[Sample],
    device: torch.device,
    size: int = 8,
    *,
    transforms: "CustomTransforms | None" = None,
) -> Iterator[Batch]:
    """Iterate over contiguous batches of `size` images, without augmentation."""
    images = build_dataset(dataset, samples, args, augment=False, transforms=transforms)
    return (to_device(batch, device) for batch in build_dataloader(images, batch_size=size))


class _AnnotatedDataset(YOLODataset):
    """Scales each image as the letterbox at inference does, so that training sees objects at that size."""

    def __init__(self, dataset: Dataset, samples: Sequence[Sample], hyp: Any, augment: bool) -> None:
        self._samples, self._image_cache = samples, get_image_cache(dataset, hyp.imgsz)
        self._input_size: ImageSize = hyp.imgsz
        super().__init__(
            img_path="",
            imgsz=max(get_height_width(hyp.imgsz)),
            augment=augment,
            hyp=hyp,
            data=describe_dataset(dataset),
            task=dataset.task,
        )
        image_bytes = dataset.channels * count_pixels(hyp.imgsz)
        self.max_buffer_length = min(max(CACHE_BYTES // image_bytes, 64), 4096)

    def build_transforms(self, hyp: Any = None) -> Any:
        # Mosaic samples from the entire dataset if it is cached, and otherwise from recently decoded images.
        self.cache = "ram" if self._image_cache else None
        transforms = super().build_transforms(hyp)
        _set_output_shape(transforms, *get_height_width(self._input_size))
        return transforms

    def load_image(self, i: int) -> tuple[Pixels, tuple[int, ...], tuple[int, ...]]:
        # Stock's method scales by the longer side alone, and reads or deletes a .npy file beside the image.
        sample = self._samples[i]
        if self._image_cache:
            pixels = self._image_cache.get_image(sample, lambda: self._decode_resized_image(sample))
        elif self.augment:
            pixels = self._load_buffered_image(i)
        else:
            pixels = self._decode_resized_image(sample)
        return pixels, sample.shape, pixels.shape[:2]

    def _load_buffered_image(self, index: int) -> Pixels:
        if self.ims[index] is None:
            self.ims[index] = self._decode_resized_image(self._samples[index])
            self.buffer.append(index)
            if len(self.buffer) >= self.max_buffer_length:
                self.ims[self.buffer.pop(0)] = None
        return self.ims[index]

    def _decode_resized_image(self, sample: Sample) -> Pixels:
        pixels = decode_image(sample, self.cv2_flag)
        height, width = compute_resized_shape(pixels.shape[:2], self._input_size)
        if pixels.shape[:2] != (height, width):
            pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
        return pixels.reshape(height, width, -1)

    def get_img_files(self, img_path: str) -> list[str]:
        return [str(sample.image) for sample in self._samples]

    def get_labels(self) -> list[dict[str, Any]]:
        return [
            {
                "im_file": str(sample.image),
                "shape": sample.shape,
                "cls": sample.classes.reshape(-1, 1),
                "bboxes": sample.boxes,
                "segments": sample.polygons,
                "keypoints": sample.keypoints,
                "normalized": True,
                "bbox_format": "xywh",
            }
            for sample in self._samples
        ]


def _set_output_shape(transform: Any, height: int, width: int) -> None:
    """Make stock transforms, which were built for a square of the longer side, produce `height` x `width`."""
    if isinstance(transform, LetterBox):
        transform.new_shape = (height, width)
    elif isinstance(transform, RandomPerspective):
        transform.size = (width, height)
    elif isinstance(transform, Mosaic):
        # The tiles meet inside the output window. The canvas remains a square of twice the longer side.
        transform.border = (height // 2 - transform.imgsz, width // 2 - transform.imgsz)
    for child in getattr(transform, "transforms", ()):
        _set_output_shape(child, height, width)
    if pre_transform := getattr(transform, "pre_transform", None):
        _set_output_shape(pre_transform, height, width)


class _ClassificationDataset(torch_data.Dataset[Batch]):
    collate_fn = staticmethod(torch_data.default_collate)

    def __init__(
        self,
        dataset: Dataset,
        samples: Sequence[Sample],
        hyp: Any,
        augment: bool,
        transforms: "CustomTransforms | None",
    ) -> None:
        self._samples, self.imgsz = samples, hyp.imgsz
        self._image_cache = get_image_cache(dataset, hyp.imgsz)
        self._transform = classify_transforms(hyp.imgsz)
        # A horizontal flip turns a class such as "left" into "right", so it must change the label too.
        self._mirrored_classes = mirror_classes(dataset.names, hyp.classes) if augment else None
        self._flip_probability = hyp.fliplr
        if augment:
            shared_options = {
                name: hyp.get(name) for name in ("erasing", "auto_augment", "hsv_h", "hsv_s", "hsv_v")
            }
            hflip = 0.0 if self._mirrored_classes else hyp.fliplr
            crop_scale = (1 - hyp.scale, 1.0)
            self._transform = classify_augmentations(
                max(get_height_width(hyp.imgsz)),
                scale=crop_scale,
                hflip=hflip,
                vflip=hyp.flipud,
                **shared_options,
            )
            if not isinstance(hyp.imgsz, int):
                from slimcore.yolo.stretched_crop import RandomStretchedCrop  # It imports torchvision.

                self._transform.transforms[0] = RandomStretchedCrop(hyp.imgsz, crop_scale)
        if transforms is not None:
            resized = transforms.with_input_size(hyp.imgsz)
            self._transform = resized.with_augmentations(self._transform) if augment else resized

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Batch:
        sample = self._samples[index]
        if self._image_cache:
            bgr = self._image_cache.get_image(sample, lambda: decode_image(sample))
        else:
            bgr = decode_image(sample)
        image, label = self._transform(Image.fromarray(bgr[..., ::-1])), int(sample.classes[0])
        if self._mirrored_classes and torch.rand(()) < self._flip_probability:
            image, label = image.flip(-1), self._mirrored_classes[label]
        return {"img": image, "cls": label}


def decode_image(sample: Sample, flags: int = cv2.IMREAD_COLOR) -> Pixels:
    """Read the image of `sample` at its full size. A color image is in BGR order."""
    if (pixels := imread(str(sample.image), flags)) is None:
        raise SlimError(
            f"{sample.image} is missing or cannot be decoded. Restore it, or remove it from the dataset."
        )
    return pixels
