"""Training batches that are rendered on the device."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset

from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.image_size import count_pixels, get_height_width
from slimcore.training.augmentation import image_pool
from slimcore.training.augmentation.rendering import compile_renderer, pack_images, render_images
from slimcore.training.kernel_support import supports_triton
from slimcore.yolo.deferred_augmentation import DeferredAugmentation
from slimcore.yolo.images import Batch, build_dataloader

MAX_LABEL_WORKERS = 6
"""With a resident pool, loader processes transform only labels, and this many saturate a GPU."""
MIN_COMPILED_PIXELS = 2e9
"""Minimum number of pixels rendered in a run for which the renderer is worth its compilation time."""
_PARTNERS_PER_IMAGE = 7


@dataclass(frozen=True, kw_only=True)
class _BatchRequest:
    indices: list[int]
    partners: list[int]
    pool_slots: dict[int, int]
    """Maps each sample index in `indices` and `partners` to its slot in the pool."""
    seed: int


class _BatchPlanner(TorchDataset[dict[str, Any]]):
    """Computes a batch's labels and rendering parameters in a loader process.

    Small results are NumPy arrays, which are cheaper to send between processes than tensors.
    """

    def __init__(self, dataset: Dataset, args: dict[str, Any], *, is_streaming: bool) -> None:
        self._augmentation = DeferredAugmentation(dataset, args)
        self._decoder = image_pool.ImageDecoder(dataset, args) if is_streaming else None
        self._layer_count = 2 if args["mixup"] else 1

    def __getitem__(self, request: _BatchRequest) -> dict[str, Any]:
        random.seed(request.seed)
        np.random.seed(request.seed)
        images, labels = self._augmentation.augment_batch(request.indices, request.partners)
        plan: dict[str, Any] = {
            "labels": {key: tensor.numpy() for key, tensor in labels.items()},
            "rendering": pack_images(images, request.pool_slots, self._layer_count),
        }
        if self._decoder:
            plan["new_images"] = self._decoder.decode_images(request.indices)
        return plan

    @staticmethod
    def collate_fn(plan: dict[str, Any]) -> dict[str, Any]:
        return plan


def iterate_device_batches(
    dataset: Dataset,
    args: dict[str, Any],
    index_batches: Iterable[list[int]],
    hardware: Hardware,
    *,
    batch_size: int,
    image_count: int,
    seed: int,
) -> Iterator[Batch]:
    """Yield one augmented batch for each list of train sample indices.

    If the pool cannot hold the train split, or the run is shorter than an epoch, the pool is a ring
    buffer: each batch's images replace the oldest, and mosaics sample their partners from the buffer.

    Args:
        dataset: Supplies the train split.
        args: Ultralytics' augmentation settings and `imgsz`.
        index_batches: The sample order.
        hardware: The device, and the cores for loader processes.
        batch_size: The length of each list in `index_batches`.
        image_count: The total number of images that the run consumes.
        seed: Seeds the augmentation.
    """
    device, imgsz, train_count = hardware.device, args["imgsz"], len(dataset.splits["train"])
    slot_count = image_pool.count_pool_slots(dataset, imgsz, device)
    is_streaming = slot_count < train_count or image_count < train_count // 2
    if is_streaming:
        slot_count = max(1, min(slot_count, image_count) // batch_size) * batch_size
        pool = torch.zeros(
            slot_count, *get_height_width(imgsz), dataset.channels, dtype=torch.uint8, device=device
        )
        requests = _request_streamed_batches(index_batches, slot_count, seed)
    else:
        pool = image_pool.get_resident_pool(dataset, args, hardware)
        requests = _request_resident_batches(index_batches, train_count, seed)
    render = render_images
    if image_count * count_pixels(imgsz) >= MIN_COMPILED_PIXELS and supports_triton(device):
        render = compile_renderer()
    worker_count = hardware.loader_worker_count
    if not is_streaming:
        worker_count = min(worker_count, MAX_LABEL_WORKERS)
    loader = build_dataloader(
        _BatchPlanner(dataset, args, is_streaming=is_streaming),
        worker_count,
        sampler=requests,
        batch_size=None,
        pin_memory=is_streaming and device.type == "cuda",
    )
    for batch_index, plan in enumerate(loader):
        if is_streaming:
            start = batch_index * batch_size % slot_count
            pool[start : start + batch_size].copy_(plan["new_images"], non_blocking=True)
        images = render(pool, **_upload_arrays(plan["rendering"], device))
        yield _upload_arrays(plan["labels"], device) | {"img": images}


def _request_resident_batches(
    index_batches: Iterable[list[int]], train_count: int, seed: int
) -> Iterator[_BatchRequest]:
    generator = np.random.default_rng(seed)
    for indices in index_batches:
        partners = generator.integers(train_count, size=_PARTNERS_PER_IMAGE * len(indices)).tolist()
        yield _BatchRequest(
            indices=indices,
            partners=partners,
            pool_slots={index: index for index in (*indices, *partners)},
            seed=int(generator.integers(2**32)),
        )


def _request_streamed_batches(
    index_batches: Iterable[list[int]], slot_count: int, seed: int
) -> Iterator[_BatchRequest]:
    generator, slot_samples = np.random.default_rng(seed), np.zeros(slot_count, np.int64)
    for batch_index, indices in enumerate(index_batches):
        start = batch_index * len(indices) % slot_count
        slot_samples[start : start + len(indices)] = indices
        filled_count = min(slot_count, (batch_index + 1) * len(indices))
        partner_slots = generator.integers(filled_count, size=_PARTNERS_PER_IMAGE * len(indices)).tolist()
        slots = [*partner_slots, *range(start, start + len(indices))]
        yield _BatchRequest(
            indices=indices,
            partners=slot_samples[partner_slots].tolist(),
            pool_slots=dict(zip(slot_samples[slots].tolist(), slots, strict=True)),
            seed=int(generator.integers(2**32)),
        )


def _upload_arrays(arrays: dict[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cpu":
        return tensors
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
