"""Selection by a global threshold on channel scores. It never modifies the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slimcore.config.stage_settings import PruneSettings
from slimcore.pruning.context import SelectionInputs, SelectionResult
from slimcore.pruning.cost_models import CostModel
from slimcore.pruning.graph.dependency_graph import (
    ChannelGroup,
    DependencyGraph,
    KeepMask,
    PruningPlan,
    is_inside_module,
)
from slimcore.pruning.importance.criteria import (
    ChannelImportance,
    ChannelRanking,
    MarginFunction,
    ScoreArray,
    ScoreFunction,
    create_gamma_margins,
    create_gamma_weight_margins,
    get_absolute_gamma,
    rank_channels,
)
from slimcore.pruning.scope import PrunableSet, build_group_mask

_BISECTION_STEP_COUNT = 30


@dataclass(frozen=True)
class ThresholdCriterion:
    """A criterion that removes the channels whose score is below one threshold for the whole model."""

    score_channels: ScoreFunction = get_absolute_gamma
    create_margins: Callable[[ChannelImportance, float], MarginFunction] = create_gamma_margins
    """Derives the threshold from the prunable channels' scores and a quantile."""

    requires_dataset = False
    is_iterative = False

    def select(self, inputs: SelectionInputs) -> SelectionResult:
        """Return the plan of the highest threshold that leaves at least `inputs.min_cost`."""
        ranking = rank_channels(inputs.checkpoint.model, inputs.graph, self.score_channels)
        plan = select_threshold_plan(
            inputs.graph,
            inputs.prunable,
            ranking,
            inputs.settings,
            inputs.cost_model,
            inputs.min_cost,
            self.create_margins,
        )
        return SelectionResult(plan)


GAMMA_CRITERION = ThresholdCriterion()
GAMMA_WEIGHTS_CRITERION = ThresholdCriterion(create_margins=create_gamma_weight_margins)


def select_threshold_plan(
    graph: DependencyGraph,
    prunable: PrunableSet,
    ranking: ChannelRanking,
    settings: PruneSettings,
    cost_model: CostModel,
    min_cost: float,
    create_margins: Callable[[ChannelImportance, float], MarginFunction],
) -> PruningPlan:
    """Bisect for the highest threshold whose plan leaves a cost of at least `min_cost`.

    Args:
        graph: The model's dependency graph.
        prunable: The channel groups and blocks that may be removed.
        ranking: The channel scores.
        settings: Provides `align`, `rounding`, `layer_cap` and `layer_threshold`.
        cost_model: Returns the cost that remains after a plan.
        min_cost: The lower bound on the remaining cost.
        create_margins: Derives the threshold from the prunable channels' scores and a quantile.
    """
    if not (prunable.groups or prunable.blocks):
        return PruningPlan(graph.create_full_mask())
    layers_by_block = {
        block: [ranking.by_norm[norm.name] for norm in graph.norms if is_inside_module(norm.name, block.name)]
        for block in prunable.blocks
    }
    if prunable.groups:
        population = ranking.by_id[build_group_mask(graph, prunable.groups)]
    else:
        population = ChannelImportance.concatenate(
            [layer for layers in layers_by_block.values() for layer in layers]
        )

    def create_plan(quantile: float) -> PruningPlan:
        margins = create_margins(population, quantile)
        removed_blocks = [
            block
            for block, layers in layers_by_block.items()
            if _should_remove_block(layers, margins, settings.layer_threshold)
        ]
        return PruningPlan(
            _compute_keep_mask(graph, prunable.groups, margins(ranking.by_id), settings),
            tuple(removed_blocks),
        )

    best_plan, low, high = PruningPlan(graph.create_full_mask()), 0.0, 1.0
    for _ in range(_BISECTION_STEP_COUNT):
        quantile = (low + high) / 2
        plan = create_plan(quantile)
        if cost_model(graph, plan) >= min_cost * (1 - 1e-12):
            best_plan, low = plan, quantile
        else:
            high = quantile
    return best_plan


def _should_remove_block(layers: list[ChannelImportance], margins: MarginFunction, threshold: float) -> bool:
    return any(np.mean(margins(layer) < 0) > threshold for layer in layers)


def _compute_keep_mask(
    graph: DependencyGraph, groups: tuple[ChannelGroup, ...], margins: ScoreArray, settings: PruneSettings
) -> KeepMask:
    keep_mask = graph.create_full_mask()
    for group in groups:
        ranked_parts = [part[np.argsort(-margins[part], kind="stable")] for part in group.parts]
        count = max(_select_channel_count(margins[part], group, settings) for part in ranked_parts)
        for part in ranked_parts:
            keep_mask[part[count:]] = False
    return keep_mask


def get_min_channel_count(original_count: int, settings: PruneSettings) -> int:
    """Return the channel count that `settings.layer_cap` requires a layer to keep."""
    return max(1, math.ceil(original_count * (1 - settings.layer_cap) - 1e-9))


def list_allowed_counts(group: ChannelGroup, alignment: int, min_count: int) -> np.ndarray:
    """Return the aligned channel counts of at least `min_count`, followed by the current count."""
    channel_count = len(group.parts[0])
    counts = np.arange(alignment, channel_count, alignment)
    return np.append(counts[counts >= min_count], channel_count)


def _select_channel_count(sorted_margins: ScoreArray, group: ChannelGroup, settings: PruneSettings) -> int:
    channel_count = len(sorted_margins)
    counts = list_allowed_counts(group, settings.align, get_min_channel_count(channel_count, settings))
    if settings.rounding == "up":
        return int(counts[counts >= np.count_nonzero(sorted_margins >= 0)][0])
    # A count's margin is that of the best channel that it removes, or of the worst if it removes none.
    return int(counts[np.argmin(np.abs(sorted_margins[np.minimum(counts, channel_count - 1)]))])


def compute_safe_limit(
    graph: DependencyGraph, prunable: PrunableSet, ranking: ChannelRanking
) -> tuple[float, PruningPlan]:
    """Return the highest threshold on |γ| that empties no layer, and the plan for that threshold."""
    safe_gamma = min(ranking.by_norm[name].gamma[mask].max() for name, mask in prunable.channels.items())
    keep_mask = ~build_group_mask(graph, prunable.groups) | (ranking.by_id.gamma >= safe_gamma)
    return float(safe_gamma), PruningPlan(keep_mask)
