"""Search for the largest batch size that fits in GPU memory."""

import copy
import dataclasses
import gc
import itertools
from contextlib import closing

import torch

from slimcore.config.stage_settings import FinetuneSettings, TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.errors import SlimError
from slimcore.hardware import Hardware
from slimcore.image_size import count_pixels, format_image_size
from slimcore.training.augmentation.image_pool import count_pool_slots, release_resident_pool
from slimcore.training.batch_source import iterate_training_batches, uses_device_augmentation
from slimcore.training.recipe import Recipe
from slimcore.training.state import TrainingState
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.validation import evaluate_accuracy

_PROBE_STEP_COUNT = 4
"""Enough to capture and replay a CUDA graph."""


def scale_learning_rate(lr: float, batch_size: int, new_batch_size: int) -> float:
    """Return the learning rate that is equivalent at `new_batch_size`, by the square root rule."""
    return lr * (new_batch_size / batch_size) ** 0.5


def compute_default_learning_rate(batch_size: int) -> float:
    """Return a sweep's default `finetune.lr`. It is scaled only above the default batch size."""
    default_batch_size = TrainSettings().batch
    return scale_learning_rate(FinetuneSettings().lr, default_batch_size, max(batch_size, default_batch_size))


def find_max_batch_size(
    start: Checkpoint, dataset: Dataset, training: TrainSettings, hardware: Hardware
) -> int:
    """Halve `training.batch` until the unpruned model trains with a teacher in this process's GPU memory.

    Returns:
        The first batch size that fits. On a CPU, `training.batch`.

    Raises:
        SlimError: A batch of 2 images does not fit.
    """
    batch_size = training.batch
    if hardware.device.type != "cuda":
        return batch_size
    while True:
        try:
            _run_memory_probe(start, dataset, training.model_copy(update={"batch": batch_size}), hardware)
            return batch_size
        except torch.OutOfMemoryError:
            batch_size //= 2
        finally:
            gc.collect()
            torch.cuda.empty_cache()
        if batch_size < 2:
            raise SlimError(
                f"batch=2 at imgsz={format_image_size(start.imgsz)} exceeds a trial's GPU memory. "
                "Raise resources.gpus or lower imgsz."
            )


def _run_memory_probe(
    start: Checkpoint, dataset: Dataset, training: TrainSettings, hardware: Hardware
) -> None:
    """Reproduce a run's peak memory: the image pool, the step's CUDA graph and a validation pass."""
    pool_bytes = 0
    if uses_device_augmentation(dataset, start.args, training, has_gpu=True):
        pool_bytes = (
            count_pool_slots(dataset, start.imgsz, hardware.device)
            * dataset.channels
            * count_pixels(start.imgsz)
        )
        release_resident_pool(dataset)
    pool_placeholder = torch.empty(pool_bytes, dtype=torch.uint8, device=hardware.device)
    # The loss's memory grows with the object count, so the probe uses the images with the most objects.
    samples = sorted(dataset.splits["train"], key=lambda sample: -len(sample.classes))
    densest_samples = samples[: training.batch]
    probe_dataset = dataclasses.replace(dataset, splits={"train": densest_samples * training.accumulate})
    recipe = Recipe(
        optimizer="muon",
        lr=0.0,
        epochs=2 * _PROBE_STEP_COUNT,
        images=len(probe_dataset.splits["train"]),
        train=training,
        distill=1.0,
    )
    state = TrainingState(
        Checkpoint(copy.deepcopy(start.model), start.args), recipe, hardware, teacher=start.model
    )
    batches = iterate_training_batches(
        probe_dataset, start.args, recipe, hardware, max_batches=_PROBE_STEP_COUNT * recipe.accumulate
    )
    with closing(batches), closing(state):
        for _ in range(_PROBE_STEP_COUNT):
            state.run_step(itertools.islice(batches, recipe.accumulate))
        evaluate_accuracy(
            Checkpoint(state.output_model, start.args), probe_dataset, "train", hardware, recipe.batch
        )
    del pool_placeholder
