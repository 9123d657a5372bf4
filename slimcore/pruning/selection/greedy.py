"""Greedy selection: repeatedly removes the unit with the lowest Fisher importance per unit of cost saved."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from slimcore.pruning.cost_models import CostModel
from slimcore.pruning.graph.dependency_graph import (
    Block,
    ChannelGroup,
    DependencyGraph,
    PruningPlan,
    is_inside_module,
)
from slimcore.pruning.importance.fisher import FisherImportance
from slimcore.pruning.scope import PrunableSet, build_group_mask
from slimcore.pruning.selection.threshold import list_allowed_counts

LOOKAHEAD_CHANNELS = 32
"""The largest channel block of any runtime, so removing this many channels always reduces latency."""
MAX_FALLBACK_COST_RATIO = 4
"""If the best candidate removes too much, a smaller one may have up to this multiple of its cost per unit."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _PruningCandidate:
    cost_per_unit: float
    """The importance lost per unit of cost saved."""
    saving: float
    plan: PruningPlan


def select_greedy_plan(
    graph: DependencyGraph,
    prunable: PrunableSet,
    importance: FisherImportance,
    alignment: int,
    cost_model: CostModel,
    *,
    target_cost: float,
    min_cost: float,
    min_channel_counts: dict[ChannelGroup, int],
) -> PruningPlan:
    """Select channels and blocks until the remaining cost reaches `target_cost`.

    Args:
        graph: The model's dependency graph.
        prunable: The channel groups that may be pruned.
        importance: The importance of each channel id, and of each removable block.
        alignment: Each pruned group keeps a multiple of this many channels.
        cost_model: Returns the cost that remains after a plan.
        target_cost: The remaining cost at which selection stops.
        min_cost: The lower bound on the remaining cost.
        min_channel_counts: The lower bound on each group's channel count.
    """
    plan = PruningPlan(graph.create_full_mask())
    current_cost, max_cost_per_unit = cost_model(graph, plan), math.inf
    units: list[ChannelGroup | Block] = [*prunable.groups, *importance.blocks]
    subgraphs = [_extract_affected_subgraph(graph, unit) for unit in units]

    def iterate_candidates(index: int) -> Iterator[_PruningCandidate]:
        unit, subgraph_cost = units[index], cost_model(subgraphs[index], plan)
        if isinstance(unit, Block):
            removals = _iterate_block_removals(unit, plan, importance)
        else:
            allowed_counts = list_allowed_counts(unit, alignment, min_channel_counts[unit])
            removals = _iterate_channel_removals(unit, plan, importance, allowed_counts)
        for lost_importance, candidate_plan in removals:
            if (saving := subgraph_cost - cost_model(subgraphs[index], candidate_plan)) > 1e-9 * current_cost:
                yield _PruningCandidate(
                    cost_per_unit=lost_importance / saving, saving=saving, plan=candidate_plan
                )

    # A unit's cost per unit only rises as adjacent layers shrink, so it is recomputed lazily when popped.
    queue = [(0.0, index) for index in range(len(units))]
    while queue and current_cost > target_cost:
        queued_cost_per_unit, index = heapq.heappop(queue)
        for candidate in sorted(iterate_candidates(index), key=lambda candidate: candidate.cost_per_unit):
            if candidate.cost_per_unit > max_cost_per_unit:
                break
            if candidate.cost_per_unit <= queued_cost_per_unit:
                if current_cost - candidate.saving < min_cost * (1 - 1e-12):
                    if candidate.cost_per_unit > 0:
                        max_cost_per_unit = min(
                            max_cost_per_unit, MAX_FALLBACK_COST_RATIO * candidate.cost_per_unit
                        )
                    continue
                plan, current_cost = candidate.plan, current_cost - candidate.saving
            heapq.heappush(queue, (candidate.cost_per_unit, index))
            break
    return replace(
        plan, removed_blocks=tuple(block for block in importance.blocks if block in plan.removed_blocks)
    )


def _extract_affected_subgraph(graph: DependencyGraph, unit: ChannelGroup | Block) -> DependencyGraph:
    """Return the layers whose cost depends on `unit`."""
    if isinstance(unit, Block):
        layers = [
            layer
            for layer in graph.layers
            if is_inside_module(layer.name, unit.name) or layer.name == unit.concat_consumer
        ]
        norms = [norm for norm in graph.norms if is_inside_module(norm.name, unit.name)]
    else:
        group_mask = build_group_mask(graph, (unit,))
        layers = [
            layer
            for layer in graph.layers
            if group_mask[layer.inputs].any() or group_mask[layer.outputs].any()
        ]
        norms = [norm for norm in graph.norms if group_mask[norm.channels].any()]
    return replace(graph, layers=tuple(layers), norms=tuple(norms))


def _iterate_block_removals(
    block: Block, plan: PruningPlan, importance: FisherImportance
) -> Iterator[tuple[float, PruningPlan]]:
    # A block's importance assumes that adjacent blocks remain, so one step removes at most one of them.
    if not any(block.is_adjacent_to(removed_block) for removed_block in plan.removed_blocks):
        yield importance.blocks[block], replace(plan, removed_blocks=(*plan.removed_blocks, block))


def _iterate_channel_removals(
    group: ChannelGroup, plan: PruningPlan, importance: FisherImportance, allowed_counts: np.ndarray
) -> Iterator[tuple[float, PruningPlan]]:
    ranked_ids = np.array(
        [part[np.argsort(-importance.channels[part], kind="stable")] for part in group.parts]
    )
    current_count = np.count_nonzero(plan.keep_mask[ranked_ids[0]])
    smaller_counts = allowed_counts[allowed_counts < current_count][::-1]
    for count in smaller_counts[
        : max(1, np.count_nonzero(smaller_counts >= current_count - LOOKAHEAD_CHANNELS))
    ]:
        removed_ids, keep_mask = ranked_ids[:, count:current_count], plan.keep_mask.copy()
        keep_mask[removed_ids] = False
        yield float(importance.channels[removed_ids].sum()), replace(plan, keep_mask=keep_mask)
