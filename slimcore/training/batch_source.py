"""The source of training batches, which is independent of the model."""

import itertools
import random
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from slimcore.config.base import SettingError
from slimcore.config.stage_settings import TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.image_size import count_pixels
from slimcore.training.augmentation.device_batches import iterate_device_batches
from slimcore.training.recipe import Recipe
from slimcore.yolo.deferred_augmentation import find_unsupported_setting
from slimcore.yolo.images import (
    NO_MIXING,
    Batch,
    build_dataloader,
    build_dataset,
    scale_augmentation,
    to_device,
)

if TYPE_CHECKING:
    from slimcore.yolo.custom_transforms import CustomTransforms

ECHO_BUFFER_BYTES = 512 << 20
"""Memory limit for the images that data echoing buffers. `_MIN_ECHO_WINDOW` takes precedence."""
_MIN_ECHO_WINDOW = 4
_MAX_ECHO_WINDOW = 32
_BYTES_PER_PIXEL = 12
"""Three float32 channels."""


def uses_device_augmentation(
    dataset: Dataset, args: dict[str, Any], training: TrainSettings, *, has_gpu: bool
) -> bool:
    """Return whether `training.augmentation` resolves to augmentation on the training device.

    `auto` requires a GPU: on a CPU, OpenCV is faster than tensor operations.

    Raises:
        SettingError: `augmentation='device'` does not support the task or a setting in `args`.
    """
    if training.augmentation == "ultralytics" or (training.augmentation == "auto" and not has_gpu):
        return False
    unsupported = find_unsupported_setting(dataset, args)
    if training.augmentation == "device" and unsupported:
        raise SettingError(
            f"augmentation='device' does not support {unsupported}. Use 'auto' or 'ultralytics'.",
            ["train", "augmentation"],
        )
    return not unsupported


def explain_augmentation(
    dataset: Dataset, args: dict[str, Any], training: TrainSettings, *, has_gpu: bool
) -> str | None:
    """Return the reason why `augmentation='auto'` falls back to the CPU despite a GPU, or None."""
    if uses_device_augmentation(dataset, args, training, has_gpu=has_gpu):
        return None
    if training.augmentation != "auto" or not has_gpu:
        return None
    unsupported = find_unsupported_setting(dataset, args)
    return f"Images are augmented on the CPU, because device augmentation does not support {unsupported}."


def iterate_training_batches(
    dataset: Dataset,
    args: dict[str, Any],
    recipe: Recipe,
    hardware: Hardware,
    first_epoch: int = 0,
    *,
    transforms: "CustomTransforms | None" = None,
    max_batches: int | None = None,
) -> Generator[Batch, None, None]:
    """Yield every batch from `first_epoch` to the end. Closing the generator stops its loader processes.

    Args:
        dataset: Supplies the train split.
        args: The checkpoint's Ultralytics settings.
        recipe: The batch size, epoch count, seed, augmentation strength and echo factor.
        hardware: The device that receives the batches, and the cores for loader processes.
        first_epoch: The zero-based index of the epoch to start at.
        transforms: A classifier's custom preprocessing.
        max_batches: Limits the batch count of a short run. Such a run is loaded in this process, because
            starting loader processes would take longer.
    """
    args = scale_augmentation(args, recipe.augment)
    on_device = uses_device_augmentation(dataset, args, recipe.train, has_gpu=hardware.device.type == "cuda")
    if max_batches:
        hardware = replace(hardware, cores=1)
    total_batch_count = max_batches or _count_batches(recipe, range(recipe.epochs))
    mosaic_end_epoch = recipe.mosaic_epoch_count if args["close_mosaic"] else recipe.epochs
    phases = (
        (range(first_epoch, mosaic_end_epoch), args),
        (range(max(first_epoch, mosaic_end_epoch), recipe.epochs), args | NO_MIXING),
    )
    batch_bytes = _BYTES_PER_PIXEL * recipe.batch * count_pixels(args["imgsz"])
    window_size = min(max(ECHO_BUFFER_BYTES // batch_bytes, _MIN_ECHO_WINDOW), _MAX_ECHO_WINDOW)
    remaining_count = total_batch_count
    for epochs, phase_args in phases:
        batch_count = min(remaining_count, _count_batches(recipe, epochs))
        if not batch_count:
            continue
        remaining_count -= batch_count
        # Ultralytics' augmentation draws from all three global generators.
        seed = recipe.train.seed + epochs.start
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        # One loader pass covers the whole phase, so prefetching continues across epoch boundaries.
        indices = _iterate_indices(recipe, epochs)
        if on_device:
            sizes = {"batch_size": recipe.batch, "image_count": total_batch_count * recipe.batch}
            new_batches = iterate_device_batches(dataset, phase_args, indices, hardware, **sizes, seed=seed)
        else:
            new_batches = _iterate_host_batches(dataset, phase_args, indices, hardware, transforms)
        yield from itertools.islice(
            _iterate_echoed_batches(new_batches, recipe.echo, window_size), batch_count
        )


def _iterate_host_batches(
    dataset: Dataset,
    args: dict[str, Any],
    index_batches: Iterator[list[int]],
    hardware: Hardware,
    transforms: "CustomTransforms | None",
) -> Iterator[Batch]:
    images = build_dataset(dataset, dataset.splits["train"], args, augment=True, transforms=transforms)
    is_cuda = hardware.device.type == "cuda"
    for batch in build_dataloader(
        images, hardware.loader_worker_count, batch_sampler=index_batches, pin_memory=is_cuda
    ):
        yield to_device(batch, hardware.device)


def _count_batches(recipe: Recipe, epochs: range) -> int:
    return len(epochs) * recipe.steps_per_epoch * recipe.accumulate


def _iterate_echoed_batches(
    new_batches: Iterator[Batch], echo_factor: int, window_size: int
) -> Iterator[Batch]:
    """Data echoing (Choi et al., 2019): yield each `window_size` batches `echo_factor` times.

    Augmentation and the teacher's forward pass take as long as a small model's optimizer step.
    """
    while True:
        buffer = []
        for batch in itertools.islice(new_batches, window_size):
            if echo_factor > 1:
                buffer.append(batch)
            yield batch
        yield from buffer * (echo_factor - 1)


def _iterate_indices(recipe: Recipe, epochs: range) -> Iterator[list[int]]:
    images_per_epoch = recipe.steps_per_epoch * recipe.accumulate * recipe.batch
    for epoch in epochs:
        order = np.random.default_rng((recipe.train.seed, epoch)).permutation(recipe.images)
        yield from order[:images_per_epoch].reshape(-1, recipe.batch).tolist()
