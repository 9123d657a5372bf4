"""The training loop. It is a generator, so its caller can report, pause or stop between any two steps."""

import copy
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.swa_utils import update_bn

from slimcore.data.dataset import Dataset
from slimcore.errors import SlimError
from slimcore.files import is_intact_archive
from slimcore.hardware import Hardware
from slimcore.results import EpochMetrics
from slimcore.training.batch_source import explain_augmentation, iterate_training_batches
from slimcore.training.recipe import Recipe
from slimcore.training.sparsity import SparsityPenalty
from slimcore.training.state import TrainingState
from slimcore.yolo.checkpoint import Checkpoint, Network, write_tensors
from slimcore.yolo.evaluator import get_evaluator_version
from slimcore.yolo.transforms import get_custom_transforms
from slimcore.yolo.validation import evaluate_accuracy

VALIDATION_COUNT = 4
"""Number of evaluations on the val split in a run. They are evenly spaced and include the last epoch."""
NORM_STATISTICS_IMAGE_COUNT = 128
"""Number of training images from which a sparse run's BatchNorm statistics are recomputed."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingProgress:
    """The status of a run after a step or an epoch."""

    completed_fraction: float
    """The fraction of the run's optimizer steps that are complete."""
    curve: tuple[EpochMetrics, ...]
    is_state_saved: bool = False
    """Whether the resume state was written immediately before this event."""


TrainingRun = Generator[TrainingProgress, None, Checkpoint]


def list_validation_epochs(epochs: int) -> list[int]:
    """Return the one-based epochs after which a run of `epochs` epochs is validated."""
    return [math.ceil(epochs * index / VALIDATION_COUNT) for index in range(1, VALIDATION_COUNT + 1)]


def train_model(
    start: Checkpoint,
    dataset: Dataset,
    recipe: Recipe,
    hardware: Hardware,
    *,
    penalise: Callable[[Network], SparsityPenalty] | None = None,
    teacher: Network | None = None,
    resume: Path | None = None,
    save_every: float = 60.0,
) -> TrainingRun:
    """Train a copy of `start.model` without changing its architecture.

    Args:
        start: The initial weights and their Ultralytics settings. It is not modified.
        dataset: Supplies the train and val splits.
        recipe: The optimizer and the schedule.
        hardware: The device, and the cores for loader processes.
        penalise: Creates the sparsity penalty for the copy, after it is moved to the device.
        teacher: The network to distill from.
        resume: The path of the resume state. Training continues from it if the file is intact.
        save_every: Minimum interval in seconds between writes to `resume`, which follow an epoch.

    Yields:
        The progress after each step and after each epoch.

    Returns:
        The last epoch's checkpoint, on the CPU.

    Raises:
        SlimError: The weights or the loss became non-finite.
    """
    state = TrainingState(
        Checkpoint(copy.deepcopy(start.model), start.args), recipe, hardware, penalise, teacher
    )
    trained = Checkpoint(state.output_model, start.args)
    curve: tuple[EpochMetrics, ...] = ()
    if resume and (resume_state := _read_resume_state(resume)):
        state.restore_state(resume_state)
        curve = tuple(EpochMetrics(**point) for point in resume_state["curve"])
    validation_epochs = list_validation_epochs(recipe.epochs)
    last_save_time = time.monotonic()
    has_gpu = hardware.device.type == "cuda"
    if reason := explain_augmentation(dataset, start.args, recipe.train, has_gpu=has_gpu):
        logger.warning(reason)
    transforms = get_custom_transforms(start.model)
    iterate_batches = functools.partial(
        iterate_training_batches, dataset, start.args, recipe, hardware, transforms=transforms
    )
    batches = iterate_batches(len(curve))
    with closing(batches), closing(state):
        for epoch in range(len(curve) + 1, recipe.epochs + 1):
            step_losses = []
            for _ in range(recipe.steps_per_epoch):
                step_losses.append(state.run_step(itertools.islice(batches, recipe.accumulate)))
                yield TrainingProgress(state.step_count / recipe.steps, curve)
            state.loss.on_epoch_end()
            metrics = _compute_epoch_metrics(state, step_losses, epoch)
            metrics["lr"] = recipe.get_learning_rate(state.step_count - 1)
            if epoch in validation_epochs:
                if state.penalty:
                    # The penalty shrinks activations faster than the running statistics follow, and the
                    # error compounds over the layers.
                    batch_count = math.ceil(NORM_STATISTICS_IMAGE_COUNT / recipe.batch)
                    epoch_batches = iterate_batches(epoch - 1, max_batches=batch_count)
                    update_bn((batch["img"] for batch in epoch_batches), state.model)
                accuracy = evaluate_accuracy(trained, dataset, "val", hardware, recipe.batch)
                metrics |= accuracy.model_dump(include={"map50", "map50_95"})
            curve += (EpochMetrics(epoch=epoch, values=metrics, evaluator=get_evaluator_version()),)
            is_save_due = epoch < recipe.epochs and time.monotonic() - last_save_time >= save_every
            if resume and is_save_due:
                write_tensors(state.get_state() | {"curve": list(map(asdict, curve))}, resume)
                last_save_time = time.monotonic()
            yield TrainingProgress(
                state.step_count / recipe.steps, curve, is_state_saved=bool(resume and is_save_due)
            )
    trained.model.to("cpu", memory_format=torch.contiguous_format).eval()
    return trained


def _read_resume_state(path: Path) -> dict[str, Any] | None:
    """Return None if the file is missing or damaged, so that the run restarts."""
    if not path.exists():
        return None
    if is_intact_archive(path):
        with suppress(EOFError, RuntimeError, ValueError):
            return torch.load(path, map_location="cpu", weights_only=True)
    logger.warning("%s is damaged. Its stage is trained again from the first epoch.", path)
    return None


def _compute_epoch_metrics(
    state: TrainingState, step_losses: list[dict[str, torch.Tensor]], epoch: int
) -> dict[str, float]:
    # Reading a loss synchronizes with the GPU, so it is done once per epoch. A loss scaler skips a step
    # that overflowed, so one non-finite loss does not imply divergence, but non-finite weights do.
    losses = {name: torch.stack([terms[name] for terms in step_losses]) for name in step_losses[0]}
    metrics = {name: float(loss[loss.isfinite()].mean()) for name, loss in losses.items()}
    weight_norm = torch.nn.utils.get_total_norm([t for t in state.model.state_dict().values() if t.ndim])
    if not all(map(math.isfinite, [float(weight_norm), *metrics.values()])):
        raise SlimError(f"Training reached NaN in epoch {epoch}. Lower the learning rate or the sparsity.")
    if state.penalty:
        metrics["gamma_small"] = state.penalty.compute_small_gamma_fraction()
    return metrics
