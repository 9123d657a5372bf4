"""The pruning stage: removes detection levels, then blocks and channels in steps, up to the ratio."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch

from slimcore.config.stage_settings import PruneSettings, PruningScopeSettings
from slimcore.plugins import CRITERIA
from slimcore.pruning.context import PruningContext as PruningContext
from slimcore.pruning.context import SelectionInputs, SelectionResult
from slimcore.pruning.cost_models import CostModel, get_cost_model
from slimcore.pruning.graph.dependency_graph import DependencyGraph, PruningPlan
from slimcore.pruning.graph.tracer import trace_model
from slimcore.pruning.importance.criteria import rank_channels
from slimcore.pruning.importance.gamma_histogram import compute_gamma_histogram
from slimcore.pruning.report import PruneReportBuilder, list_original_widths, resolve_exempt_layers
from slimcore.pruning.scope import (
    PrunableSet,
    check_exempt_patterns,
    find_prunable_set,
    require_prunable_channels,
)
from slimcore.pruning.selection.threshold import compute_safe_limit, get_min_channel_count
from slimcore.pruning.transforms.bias_folding import fold_pruned_biases
from slimcore.pruning.transforms.level_removal import remove_deepest_stage, remove_detection_heads
from slimcore.pruning.transforms.linear_approximation import fold_linear_approximation
from slimcore.pruning.transforms.removal import remove_blocks, remove_channels
from slimcore.results import LevelChange, PruneReport
from slimcore.yolo.activation import replace_activations_with_relu
from slimcore.yolo.blocks import get_head_name
from slimcore.yolo.checkpoint import Checkpoint, Network, disable_ultralytics_training
from slimcore.yolo.images import iterate_unaugmented_batches

STEP_FRACTION = 0.15
"""The fraction of the remaining cost that one step of an iterative criterion removes."""
MAX_STEP_FRACTION = 0.25
"""The upper bound on that fraction, which a step may approach to remove a large block."""


class PruningStep(NamedTuple):
    """The ratios that bound one step. Both are cumulative fractions of the original model's cost."""

    target_ratio: float
    max_ratio: float


def analyze_prunable_channels(
    model: Network, settings: PruningScopeSettings
) -> tuple[DependencyGraph, PrunableSet]:
    """Trace `model` and find what `settings` allow to be pruned.

    Raises:
        SlimError: An `exempt` pattern matches no layer, or nothing can be pruned.
    """
    graph = trace_model(model)
    check_exempt_patterns(graph, settings)
    prunable = find_prunable_set(graph, settings, get_head_name(model))
    require_prunable_channels(prunable, settings)
    return graph, prunable


def prune_model(
    checkpoint: Checkpoint,
    settings: PruneSettings,
    context: PruningContext = PruningContext(),  # noqa: B008 (it is frozen)
) -> tuple[Checkpoint, PruneReport]:
    """Prune a copy of `checkpoint`, up to `settings.ratio`.

    Args:
        checkpoint: The model to prune. It is not modified.
        settings: The scope, criterion and ratio.
        context: The dataset, removable levels and latency model, where `settings` require them.

    Returns:
        The pruned model and its report.

    Raises:
        SlimError: An `exempt` pattern matches no layer, or nothing can be pruned.
    """
    pruned, report = remove_unused_levels(checkpoint, settings, context)
    while step := plan_next_step(settings, report):
        report = apply_pruning_step(pruned, report, step, settings, context)
    return pruned, report


def remove_unused_levels(
    checkpoint: Checkpoint, settings: PruneSettings, context: PruningContext
) -> tuple[Checkpoint, PruneReport]:
    """Copy `checkpoint`, and remove its unused detection levels if that stays within `settings.ratio`.

    Returns:
        The copy and the initial report, which `apply_pruning_step` continues from.
    """
    cost_model = _create_cost_model(checkpoint, settings, context)
    graph, prunable = analyze_prunable_channels(checkpoint.model, settings)
    current_cost = cost_model(graph, PruningPlan(graph.create_full_mask()))
    original_cost = prunable.channel_count if settings.measure == "channels" else current_cost
    safe_gamma, safe_plan = compute_safe_limit(graph, prunable, rank_channels(checkpoint.model, graph))
    safe_ratio = (current_cost - cost_model(graph, safe_plan)) / original_cost
    initial_report = PruneReport(
        measure=settings.measure,
        whole=original_cost,
        safe_gamma=safe_gamma,
        safe_ratio=safe_ratio,
        gammas=compute_gamma_histogram(checkpoint.model),
        layers=list_original_widths(checkpoint.model, graph),
        whole_blocks=graph.pinned_modules,
    )
    level_modes = ("stage", "heads", "keep")
    requested_mode = settings.levels if context.removable_levels else "keep"
    # Fall back to a mode that removes less until the result is within the ratio.
    for level_mode in level_modes[level_modes.index(requested_mode) :]:
        pruned = Checkpoint(copy.deepcopy(checkpoint.model), checkpoint.args)
        report_builder = PruneReportBuilder(pruned.model, graph, prunable, initial_report)
        levels = None
        if level_mode != "keep":
            levels = _remove_levels(pruned, context, should_remove_stage=level_mode == "stage")
        ratio_reached = (current_cost - _compute_model_cost(pruned.model, cost_model)) / original_cost
        if ratio_reached <= settings.ratio + 1e-12:
            break
    disable_ultralytics_training(pruned.model)
    report = report_builder.build_report((), ratio_reached, levels=levels)
    _replace_activations_if_complete(pruned.model, settings, report)
    return pruned, report


def plan_next_step(settings: PruneSettings, report: PruneReport) -> PruningStep | None:
    """Return the next step, or None if pruning is complete.

    Only the last step depends on `settings.ratio`, so trials with different ratios share the others.
    """
    if report.ratio >= settings.ratio:
        return None
    remaining_fraction = 1 - report.ratio_reached
    max_ratio = 1 - remaining_fraction * (1 - MAX_STEP_FRACTION)
    has_stalled = len(report.steps) > 1 and report.steps[-1] <= report.steps[-2]
    if not CRITERIA[settings.criterion].is_iterative or has_stalled or max_ratio >= settings.ratio:
        return PruningStep(target_ratio=settings.ratio, max_ratio=settings.ratio)
    return PruningStep(target_ratio=1 - remaining_fraction * (1 - STEP_FRACTION), max_ratio=max_ratio)


def apply_pruning_step(
    pruned: Checkpoint,
    report: PruneReport,
    step: PruningStep,
    settings: PruneSettings,
    context: PruningContext,
) -> PruneReport:
    """Prune the model in place by one step.

    Args:
        pruned: The model after the previous steps.
        report: The report of those steps.
        step: The bounds of this step.
        settings: The scope and criterion. Its `ratio` only determines whether this step is the last.
        context: The dataset and latency model, where `settings` require them.

    Returns:
        The updated report.
    """
    model, cost_model = pruned.model, _create_cost_model(pruned, settings, context)

    def analyze_current_model(current_report: PruneReport) -> tuple[DependencyGraph, PrunableSet]:
        graph = trace_model(model)
        scope_settings = settings.model_copy(
            update={"exempt": resolve_exempt_layers(model, graph, current_report, settings)}
        )
        return graph, find_prunable_set(graph, scope_settings, get_head_name(model))

    graph, prunable = analyze_current_model(report)
    report_builder = PruneReportBuilder(model, graph, prunable, report)
    current_cost = cost_model(graph, PruningPlan(graph.create_full_mask()))
    target_cost, min_cost = (
        current_cost - (ratio - report.ratio_reached) * report.whole
        for ratio in (step.target_ratio, step.max_ratio)
    )

    def select_plan(graph: DependencyGraph, prunable: PrunableSet) -> SelectionResult:
        inputs = SelectionInputs(
            checkpoint=pruned,
            graph=graph,
            prunable=prunable,
            settings=settings,
            context=context,
            cost_model=cost_model,
            target_cost=target_cost,
            min_cost=min_cost,
            get_min_channel_count=lambda group: get_min_channel_count(
                report_builder.get_original_width(graph, group), settings
            ),
            step_index=len(report.steps),
        )
        return CRITERIA[settings.criterion].select(inputs)

    selection = select_plan(graph, prunable)
    plan, removed_blocks = selection.plan, selection.plan.removed_blocks
    if removed_blocks:
        for block, linear_map in selection.linear_approximations.items():
            if block in removed_blocks:
                fold_linear_approximation(model, graph, block, linear_map, pruned.imgsz)
        remove_blocks(model, removed_blocks)
        # Removing a block without a shortcut merges two sets of channels, and removing attention unpins
        # channels, so channels are selected on the new graph.
        graph, prunable = analyze_current_model(
            report_builder.build_report(removed_blocks, report.ratio_reached)
        )
        plan = select_plan(graph, replace(prunable, blocks=(), skippable_blocks=())).plan
    fold_pruned_biases(model, graph, plan.keep_mask, pruned.imgsz)
    remove_channels(model, graph, plan.keep_mask)
    ratio_reached = report.ratio_reached + (current_cost - cost_model(graph, plan)) / report.whole
    report = report_builder.build_report(
        removed_blocks, ratio_reached, ratio=step.max_ratio, whole_blocks=graph.pinned_modules
    )
    _replace_activations_if_complete(model, settings, report)
    return report


def _create_cost_model(checkpoint: Checkpoint, settings: PruneSettings, context: PruningContext) -> CostModel:
    """Return the cost of the network as it will be deployed, with `settings.activation`."""
    latency_model = context.latency_model
    if latency_model and settings.activation == "relu":
        latency_model = latency_model.without_smooth_activations()
    return get_cost_model(settings.measure, checkpoint.imgsz, latency_model)


def _replace_activations_if_complete(model: Network, settings: PruneSettings, report: PruneReport) -> None:
    """Earlier steps keep the trained activations, without which importance would be meaningless."""
    if settings.activation == "relu" and plan_next_step(settings, report) is None:
        replace_activations_with_relu(model)


def _compute_model_cost(model: Network, cost_model: CostModel) -> float:
    graph = trace_model(model)
    return cost_model(graph, PruningPlan(graph.create_full_mask()))


def _remove_levels(pruned: Checkpoint, context: PruningContext, *, should_remove_stage: bool) -> LevelChange:
    dataset, removable_levels = context.dataset, context.removable_levels
    assert dataset
    assert removable_levels
    remove_detection_heads(pruned.model, removable_levels.kept)
    if not should_remove_stage:
        return removable_levels
    train_samples = dataset.splits["train"]
    samples = train_samples[:: max(1, len(train_samples) // 8)]
    batch = next(iterate_unaugmented_batches(pruned.args, dataset, samples, torch.device("cpu")))
    return removable_levels.model_copy(update={"stage": remove_deepest_stage(pruned.model, batch["img"])})
