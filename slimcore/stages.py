"""The training and evaluation stages, on a checkpoint in memory. The pruning stage is in `pruning`.

Each training function returns a generator that yields progress and returns the trained checkpoint. With
`resume_path`, it saves its state in that file, and continues from it if it exists.
"""

import functools
from pathlib import Path

import numpy as np

from slimcore.config.stage_settings import (
    FinetuneSettings,
    FitSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.plugins import SCHEDULES
from slimcore.pruning.importance.criteria import rank_channels
from slimcore.pruning.importance.gamma_histogram import compute_gamma_histogram
from slimcore.pruning.pruner import analyze_prunable_channels
from slimcore.results import EvaluationResult
from slimcore.training.loop import TrainingRun, train_model
from slimcore.training.recipe import Recipe
from slimcore.training.sparsity import SMALL_GAMMA_THRESHOLD, SparsityPenalty
from slimcore.yolo.checkpoint import Checkpoint, Network
from slimcore.yolo.evaluator import get_evaluator_version
from slimcore.yolo.examples import predict_examples
from slimcore.yolo.export import compute_model_size
from slimcore.yolo.validation import evaluate_accuracy

CPU_ECHO_FACTOR = 3


def sparsify_model(
    checkpoint: Checkpoint,
    dataset: Dataset,
    settings: SparseSettings,
    scope: PruningScopeSettings,
    training: TrainSettings,
    hardware: Hardware,
    resume_path: Path | None = None,
) -> TrainingRun:
    """Train with the L1 penalty on the channels that `scope` allows to be pruned."""
    sparsity = settings.sparsity
    if sparsity is None:
        sparsity = compute_sparsity_coefficient(
            compute_median_gamma(checkpoint.model), dataset, settings, training
        )
    create_penalty = functools.partial(
        SparsityPenalty,
        channels=analyze_prunable_channels(checkpoint.model, scope)[1].channels,
        sparsity=sparsity,
        schedule=settings.schedule,
        beta_factor=settings.beta_factor,
    )
    recipe = _create_sparse_recipe(dataset, settings, training)
    return train_model(checkpoint, dataset, recipe, hardware, penalise=create_penalty, resume=resume_path)


def train_from_scratch(
    checkpoint: Checkpoint,
    dataset: Dataset,
    settings: FitSettings,
    training: TrainSettings,
    hardware: Hardware,
    resume_path: Path | None = None,
) -> TrainingRun:
    """Train a new model from scratch."""
    image_count = len(dataset.splits["train"])
    epochs = settings.resolve_epochs("base", image_count)
    recipe = Recipe(optimizer="adamw", lr=settings.lr, epochs=epochs, images=image_count, train=training)
    return train_model(checkpoint, dataset, recipe, hardware, resume=resume_path)


def finetune_model(
    checkpoint: Checkpoint,
    dataset: Dataset,
    settings: FinetuneSettings,
    training: TrainSettings,
    hardware: Hardware,
    resume_path: Path | None = None,
    *,
    base: Checkpoint | None = None,
) -> TrainingRun:
    """Train a pruned model from its inherited weights, with `base` as its teacher."""
    image_count = len(dataset.splits["train"])
    recipe = Recipe(
        optimizer=settings.optimizer,
        augment=settings.augment,
        lr=settings.lr,
        epochs=settings.resolve_epochs("finetune", image_count),
        images=image_count,
        train=training,
        distill=settings.distill,
        echo=settings.echo or (CPU_ECHO_FACTOR if hardware.device.type == "cpu" else 1),
    )
    teacher = base.model if base and settings.distill else None
    return train_model(checkpoint, dataset, recipe, hardware, teacher=teacher, resume=resume_path)


def evaluate_model(
    checkpoint: Checkpoint, dataset: Dataset, hardware: Hardware, batch_size: int = 16
) -> EvaluationResult:
    """Return the accuracy on val and test, the model size, the γ histogram and example predictions."""
    return EvaluationResult(
        val=evaluate_accuracy(checkpoint, dataset, "val", hardware, batch_size, folds=True),
        test=evaluate_accuracy(checkpoint, dataset, "test", hardware, batch_size, folds=True)
        if "test" in dataset.splits
        else None,
        **compute_model_size(checkpoint).model_dump(),
        gammas=compute_gamma_histogram(checkpoint.model),
        marks=predict_examples(checkpoint, dataset, hardware),
        evaluator=get_evaluator_version(),
    )


def compute_median_gamma(model: Network) -> float:
    """Return the median |γ| of the prunable channels, excluding those that are already near zero."""
    graph, prunable = analyze_prunable_channels(model, PruningScopeSettings())
    ranking = rank_channels(model, graph)
    gammas = np.concatenate([ranking.by_norm[name].gamma[mask] for name, mask in prunable.channels.items()])
    return float(np.median(gammas[gammas >= min(SMALL_GAMMA_THRESHOLD, gammas.max())]))


def compute_sparsity_coefficient(
    gamma: float, dataset: Dataset, settings: SparseSettings, training: TrainSettings
) -> float:
    """Return the L1 coefficient that alone would move a scale of `gamma` to zero by the end of the run.

    The penalty's effect is proportional to the sum of the learning rates, which depends on the dataset.
    """
    recipe = _create_sparse_recipe(dataset, settings, training)
    displacement = recipe.compute_total_displacement(SCHEDULES[settings.schedule])
    return float(f"{gamma / displacement:.3g}")


def _create_sparse_recipe(dataset: Dataset, settings: SparseSettings, training: TrainSettings) -> Recipe:
    image_count = len(dataset.splits["train"])
    epochs = settings.resolve_epochs("sparse", image_count)
    return Recipe(optimizer="sgd", lr=settings.lr, epochs=epochs, images=image_count, train=training)
