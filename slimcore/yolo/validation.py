"""The task's own metric, from Ultralytics' validators.

Their methods are called one by one, because `__call__` selects a device, resets the thread count, starts
other loggers and writes a cache into the dataset.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ultralytics.models import yolo
from ultralytics.utils import DEFAULT_CFG_DICT
from ultralytics.utils.metrics import ap_per_class

from slimcore.data.dataset import Dataset, Sample
from slimcore.hardware import Hardware
from slimcore.latency import exclusive_lock
from slimcore.results import AccuracyMetrics, Task
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.deployment import DeploymentCounter
from slimcore.yolo.export import fuse_model
from slimcore.yolo.images import Batch, build_dataloader, build_dataset, describe_dataset
from slimcore.yolo.memory_format import select_memory_format
from slimcore.yolo.suppression import suppress_candidates
from slimcore.yolo.transforms import get_custom_transforms, get_export_transforms

_VALIDATORS: dict[Task, tuple[type, str, str]] = {
    "detect": (yolo.detect.DetectionValidator, "box", "tp"),
    "obb": (yolo.obb.OBBValidator, "box", "tp"),
    "segment": (yolo.segment.SegmentationValidator, "seg", "tp_m"),
    "pose": (yolo.pose.PoseValidator, "pose", "tp_p"),
    "classify": (yolo.classify.ClassificationValidator, "top1", ""),
}
"""Each task's validator class, metric attribute, and key of the true-positive matrix."""
JACKKNIFE_FOLD_COUNT = 20

ForwardFunction = Callable[[torch.Tensor], Any]
"""Maps a batch of images to decoded predictions, which for segmentation are boxes and prototypes."""


class PredictionIterator:
    """Yields a model's predictions with each batch. It uses float32 and the export's fixed input shape."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dataset: Dataset,
        samples: Sequence[Sample],
        hardware: Hardware,
        batch_size: int,
        forward: ForwardFunction | None = None,
    ) -> None:
        """`forward` replaces the checkpoint's network, for example by an exported file."""
        memory_format = select_memory_format(checkpoint.model)
        model = fuse_model(checkpoint.model).to(hardware.device, memory_format=memory_format)
        self.forward = forward or (lambda x: model(x.contiguous(memory_format=memory_format))[0])
        self._task = checkpoint.task
        settings = {"task": checkpoint.task, "imgsz": checkpoint.imgsz, "plots": False, "val": False}
        get_transforms = get_export_transforms if forward else get_custom_transforms
        transforms = get_transforms(checkpoint.model)
        images = build_dataset(
            dataset, samples, DEFAULT_CFG_DICT | settings, augment=False, transforms=transforms
        )
        workers = min(hardware.loader_worker_count, len(images) // (4 * batch_size))
        self._loader = build_dataloader(images, workers, batch_size=batch_size)
        with tempfile.TemporaryDirectory() as unused_directory:
            self.validator = validator = _VALIDATORS[checkpoint.task][0](
                self._loader, Path(unused_directory), settings
            )
        # Outside training, a validator raises its cap of 300 boxes to the fullest image's count.
        validator.training = False
        validator.device, validator.data = hardware.device, describe_dataset(dataset)
        validator.init_metrics(model)
        self.output_hook: Callable[[Any, Batch], None] | None = None
        """Receives the network's outputs on each batch, before NMS. It must not modify them."""

    @torch.no_grad()
    def __iter__(self) -> Iterator[tuple[Any, Batch]]:
        for batch in map(self.validator.preprocess, self._loader):
            exclusive_lock.yield_to_benchmark()
            detections = self.forward(batch["img"])
            if self.output_hook:
                self.output_hook(detections, batch)
            if self._task != "classify":
                detections = suppress_candidates(self.validator, detections)
            yield detections, batch


def evaluate_accuracy(
    checkpoint: Checkpoint,
    dataset: Dataset,
    split: str,
    hardware: Hardware,
    batch_size: int = 16,
    *,
    folds: bool = False,
    forward: ForwardFunction | None = None,
) -> AccuracyMetrics:
    """Compute the task's metric on `split`.

    With `folds`, which marks a final evaluation, the same pass also gives the jackknife replicates and, on
    val, the deployment counts.
    """
    predictions = PredictionIterator(
        checkpoint, dataset, dataset.splits[split], hardware, batch_size, forward
    )
    validator, (_, metric, matches) = predictions.validator, _VALIDATORS[checkpoint.task]
    counter = None
    if folds and split == "val":
        counter = DeploymentCounter(validator, checkpoint.task, dataset.names)
        predictions.output_hook = counter.add_batch
    for detections, batch in predictions:
        validator.update_metrics(detections, batch)
    fold_scores = _compute_jackknife_scores(validator, matches, len(dataset.splits[split])) if folds else ()
    validator.get_stats()
    return _convert_metrics(getattr(validator.metrics, metric), dataset.names).model_copy(
        update={"folds": fold_scores, "deployment_counts": counter.get_counts() if counter else None}
    )


def _compute_jackknife_scores(validator: Any, matches: str, images: int) -> tuple[float, ...]:
    folds = min(JACKKNIFE_FOLD_COUNT, images)
    if folds < 2:
        return ()
    subsets = [np.flatnonzero(np.arange(images) % folds != fold) for fold in range(folds)]
    if not matches:
        is_correct = (torch.cat(validator.pred)[:, 0] == torch.cat(validator.targets)).numpy()
        return tuple(float(is_correct[subset].mean()) for subset in subsets)
    # Pose AP counts only the objects that have a visible keypoint.
    targets = "target_cls_p" if "target_cls_p" in validator.metrics.stats else "target_cls"
    columns = [validator.metrics.stats[name] for name in (matches, "conf", "pred_cls", targets)]
    results = (
        ap_per_class(*(np.concatenate([column[i] for i in subset]) for column in columns))
        for subset in subsets
    )
    return tuple(float(ap.mean()) if ap.size else 0.0 for ap in (result[5] for result in results))


def _convert_metrics(metric: Any, names: dict[int, str]) -> AccuracyMetrics:
    if isinstance(metric, float):
        return AccuracyMetrics(map50=metric, map50_95=metric)
    per_class = tuple(
        (names[int(c)], float(ap)) for c, ap in zip(metric.ap_class_index, metric.ap, strict=True)
    )
    return AccuracyMetrics(map50=float(metric.map50), map50_95=float(metric.map), per_class=per_class)
