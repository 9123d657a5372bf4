"""Finds the detection levels that a dataset does not require, from its labels and anchor assignments."""

import copy
import functools

import numpy as np
import torch

from slimcore.data.dataset import Dataset, Sample
from slimcore.hardware import Hardware
from slimcore.image_size import ImageSize, compute_letterbox_scale, count_pixels
from slimcore.latency import exclusive_lock
from slimcore.pruning.transforms.level_removal import get_level_name
from slimcore.results import LevelChange
from slimcore.yolo import topology
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.images import iterate_unaugmented_batches
from slimcore.yolo.loss import TaskLoss

MAX_OBJECT_CELLS = 16
"""The range of a level's box decoder in grid cells. Any anchor can span an object of this size."""
MIN_OBJECT_CELLS = 2
MAX_OUT_OF_RANGE_FRACTION = 0.01
"""The largest fraction of a class's objects that may lie outside the remaining levels' size range."""
MAX_UNASSIGNED_FRACTION = 0.05
"""The largest fraction of a class's objects that the baseline may assign only to removed levels."""
IMAGES_PER_CLASS = 128


def find_removable_levels(
    baseline: Checkpoint, dataset: Dataset, hardware: Hardware, batch_size: int = 8
) -> LevelChange | None:
    """Find the levels at either end of the head that no class requires.

    Returns:
        The removable and the remaining levels, or None if every level is required.
    """
    strides = topology.get_level_strides(baseline.model)
    if len(strides) < 2:
        return None
    samples = [
        sample for split in ("train", "val") for sample in dataset.splits[split] if len(sample.classes)
    ]
    classes = np.concatenate([sample.classes for sample in samples])
    sizes = np.concatenate([_compute_object_sizes(sample, baseline.imgsz) for sample in samples])
    # Computed lazily: in most cases the object sizes decide, and no forward pass is required.
    get_assignments = functools.cache(
        lambda: _compute_level_assignments(
            baseline, dataset, _select_stratified_samples(samples, classes, sizes), hardware, batch_size
        )
    )

    def is_level_range_sufficient(first_index: int, last_index: int) -> bool:
        is_too_small = (first_index > 0) & (sizes < MIN_OBJECT_CELLS * strides[first_index])
        is_too_large = (last_index < len(strides) - 1) & (sizes > MAX_OBJECT_CELLS * strides[last_index])
        if _compute_max_class_fraction(classes, is_too_small | is_too_large) > MAX_OUT_OF_RANGE_FRACTION:
            return False
        sampled_classes, level_assignments = get_assignments()
        is_unassigned = (level_assignments.sum(1) > 0) & (
            level_assignments[:, first_index : last_index + 1].sum(1) == 0
        )
        return _compute_max_class_fraction(sampled_classes, is_unassigned) <= MAX_UNASSIGNED_FRACTION

    # The finest levels cost the most, so they are tried first.
    first_index, last_index = 0, len(strides) - 1
    while (
        first_index < last_index
        and not topology.needs_first_level(baseline.model)
        and is_level_range_sufficient(first_index + 1, last_index)
    ):
        first_index += 1
    while first_index < last_index and is_level_range_sufficient(first_index, last_index - 1):
        last_index -= 1
    remaining_strides = strides[first_index : last_index + 1]
    if remaining_strides == strides:
        return None
    return LevelChange(
        removed=tuple(get_level_name(stride) for stride in strides if stride not in remaining_strides),
        kept=tuple(map(get_level_name, remaining_strides)),
        object_sizes=(round(float(sizes.min()), 1), round(float(sizes.max()), 1)),
    )


def _compute_max_class_fraction(classes: np.ndarray, is_affected: np.ndarray) -> float:
    """Return the largest fraction of affected objects in any class, or 1 if there are no objects."""
    return max(
        (float(is_affected[classes == class_id].mean()) for class_id in np.unique(classes)), default=1.0
    )


def _compute_object_sizes(sample: Sample, imgsz: ImageSize) -> np.ndarray:
    height, width = sample.shape
    return (sample.boxes[:, 2:] * (width, height)).max(1) * compute_letterbox_scale(sample.shape, imgsz)


def _select_stratified_samples(samples: list[Sample], classes: np.ndarray, sizes: np.ndarray) -> list[Sample]:
    """Select images for every class, evenly spaced over the sizes of its objects."""
    sample_indices = np.repeat(np.arange(len(samples)), [len(sample.classes) for sample in samples])
    size_order = np.argsort(sizes, kind="stable")
    selected_indices: set[int] = set()
    for class_id in np.unique(classes):
        class_sample_indices = sample_indices[size_order][classes[size_order] == class_id]
        selected_indices.update(
            class_sample_indices[
                np.linspace(0, len(class_sample_indices) - 1, IMAGES_PER_CLASS).round().astype(int)
            ].tolist()
        )
    return [samples[index] for index in sorted(selected_indices)]


@torch.no_grad()
def _compute_level_assignments(
    baseline: Checkpoint, dataset: Dataset, samples: list[Sample], hardware: Hardware, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class of each object in `samples`, and whether each level assigns it an anchor."""
    model = copy.deepcopy(baseline.model).to(hardware.device).eval()
    loss, strides = TaskLoss(model, baseline.args), topology.get_level_strides(model)
    anchor_counts = [count_pixels(baseline.imgsz) // stride**2 for stride in strides]
    classes, level_assignments = [], []
    for batch in iterate_unaugmented_batches(baseline.args, dataset, samples, hardware.device, batch_size):
        exclusive_lock.yield_to_benchmark()
        for class_id, weights in loss.compute_assignments(model(batch["img"]), batch):
            classes.append(class_id)
            level_assignments.append([bool(level.any()) for level in weights.split(anchor_counts)])
    return np.array(classes), np.array(level_assignments, dtype=bool).reshape(-1, len(strides))
