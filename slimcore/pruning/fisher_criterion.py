"""The `fisher` criterion: Fisher importance on training batches, followed by greedy selection."""

import gc
import math
from contextlib import closing

import torch

from slimcore.config.stage_settings import TrainSettings
from slimcore.pruning.context import PruningContext, SelectionInputs, SelectionResult
from slimcore.pruning.graph.dependency_graph import DependencyGraph
from slimcore.pruning.importance.fisher import FisherImportance, compute_fisher_importance
from slimcore.pruning.scope import (
    PrunableSet,
)
from slimcore.pruning.selection.greedy import select_greedy_plan
from slimcore.training.batch_source import iterate_training_batches, uses_device_augmentation
from slimcore.training.recipe import Recipe
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.transforms import get_custom_transforms

FISHER_IMAGE_COUNT = 192
FISHER_GPU_BATCH_SIZE = 64


class FisherCriterion:
    """Greedily removes the channels and blocks with the lowest Fisher importance per unit of cost saved."""

    requires_dataset = True
    is_iterative = True

    def select(self, inputs: SelectionInputs) -> SelectionResult:
        """Estimate the importance on training batches, and return the plan for one step."""
        settings, context = inputs.settings, inputs.context
        importance = _compute_fisher_with_retry(
            inputs.checkpoint, inputs.graph, inputs.prunable, context, inputs.step_index
        )
        alignment = settings.align
        if context.latency_model and settings.measure == "latency":
            # A partial channel block costs as much as a full one, and forces a layout change at a concat.
            alignment = math.lcm(alignment, context.latency_model.block)
        plan = select_greedy_plan(
            inputs.graph,
            inputs.prunable,
            importance,
            alignment,
            inputs.cost_model,
            target_cost=inputs.target_cost,
            min_cost=inputs.min_cost,
            min_channel_counts={
                group: inputs.get_min_channel_count(group) for group in inputs.prunable.groups
            },
        )
        return SelectionResult(plan, importance.linear_approximations)


def _compute_fisher_with_retry(
    checkpoint: Checkpoint,
    graph: DependencyGraph,
    prunable: PrunableSet,
    context: PruningContext,
    seed_offset: int,
) -> FisherImportance:
    """Compute the importance, and halve the batch size after each out-of-memory error."""
    hardware, batch_size = context.hardware, context.training.batch
    if hardware.device.type == "cuda":
        # The gates take memory, and `batch` was fitted to the GPU without them.
        batch_size = max(2, batch_size // 2)
        assert context.dataset
        if uses_device_augmentation(context.dataset, checkpoint.args, context.training, has_gpu=True):
            # Only kernel launches then bound these eager passes, so a larger batch is faster.
            batch_size = FISHER_GPU_BATCH_SIZE
    while True:
        update = {"batch": batch_size, "accumulate": 1, "seed": context.training.seed + seed_offset}
        try:
            return _measure_importance(
                checkpoint, graph, prunable, context, context.training.model_copy(update=update)
            )
        except torch.OutOfMemoryError:
            batch_size //= 2
            if batch_size < 2:
                raise
        gc.collect()


def _measure_importance(
    checkpoint: Checkpoint,
    graph: DependencyGraph,
    prunable: PrunableSet,
    context: PruningContext,
    training: TrainSettings,
) -> FisherImportance:
    assert context.dataset
    hardware, image_count = context.hardware, len(context.dataset.splits["train"])
    recipe = Recipe(
        optimizer="sgd",
        lr=0,
        epochs=math.ceil(FISHER_IMAGE_COUNT / image_count),
        images=image_count,
        train=training,
    )
    batches = iterate_training_batches(
        context.dataset,
        checkpoint.args,
        recipe,
        hardware,
        transforms=get_custom_transforms(checkpoint.model),
        max_batches=math.ceil(FISHER_IMAGE_COUNT / recipe.batch),
    )
    with closing(batches):
        blocks = [block for block in graph.blocks if block in prunable.skippable_blocks]
        return compute_fisher_importance(
            checkpoint, graph, blocks, batches, hardware.device, hardware.select_dtype(training.precision)
        )
