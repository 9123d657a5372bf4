"""Decoded training images in the memory of the training device."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch
from torch import Tensor

from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.image_size import ImageSize, count_pixels, get_height_width
from slimcore.yolo.images import build_dataset

POOL_MEMORY_FRACTION = 0.2
"""Maximum size of the pool, as a fraction of the device memory that this process may use."""
MIN_POOL_SLOTS = 64
_UPLOAD_CHUNK_SIZE = 64

_resident_pools: weakref.WeakKeyDictionary[Dataset, dict[tuple[ImageSize, torch.device], Tensor]]
_resident_pools = weakref.WeakKeyDictionary()


class ImageDecoder:
    """Decodes train images, each scaled to fit in `args["imgsz"]`."""

    def __init__(self, dataset: Dataset, args: dict[str, Any]) -> None:
        self._images = build_dataset(dataset, dataset.splits["train"], args, augment=False)
        self.slot_shape = (*get_height_width(args["imgsz"]), dataset.channels)

    def decode_images(self, indices: Sequence[int]) -> Tensor:
        """Return one zero-padded uint8 slot for each index, with the image in its top left corner."""
        slots = torch.zeros(len(indices), *self.slot_shape, dtype=torch.uint8)
        for slot, index in zip(slots.numpy(), indices, strict=True):
            pixels = self._images.load_image(index)[0]
            slot[: pixels.shape[0], : pixels.shape[1]] = pixels
        return slots


def count_pool_slots(dataset: Dataset, imgsz: ImageSize, device: torch.device) -> int:
    """Return the pool's capacity in images. A larger train split is streamed through the pool."""
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        available_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction(device.index)
    else:
        available_bytes = psutil.virtual_memory().total
    slot_count = int(POOL_MEMORY_FRACTION * available_bytes) // (count_pixels(imgsz) * dataset.channels)
    return min(len(dataset.splits["train"]), max(MIN_POOL_SLOTS, slot_count))


def get_resident_pool(dataset: Dataset, args: dict[str, Any], hardware: Hardware) -> Tensor:
    """Return a pool with train image `i` in slot `i`. It is cached for the lifetime of `dataset`."""
    pools = _resident_pools.setdefault(dataset, {})
    key = (args["imgsz"], hardware.device)
    if key not in pools:
        pools.clear()
        decoder, image_count = ImageDecoder(dataset, args), len(dataset.splits["train"])
        pool = torch.empty(image_count, *decoder.slot_shape, dtype=torch.uint8, device=hardware.device)

        def upload_chunk(start: int) -> None:
            end = min(start + _UPLOAD_CHUNK_SIZE, image_count)
            pool[start:end].copy_(decoder.decode_images(range(start, end)))

        with ThreadPoolExecutor(hardware.cores) as executor:
            list(executor.map(upload_chunk, range(0, image_count, _UPLOAD_CHUNK_SIZE)))
        pools[key] = pool
    return pools[key]


def release_resident_pool(dataset: Dataset) -> None:
    """Drop the cached pool of `dataset`, if it has one."""
    _resident_pools.pop(dataset, None)
