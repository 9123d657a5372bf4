"""The inputs of pruning, and what a criterion receives and returns for one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from slimcore.config.stage_settings import PruneSettings, TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.pruning.cost_models import CostModel
from slimcore.pruning.graph.dependency_graph import Block, ChannelGroup, DependencyGraph, PruningPlan
from slimcore.pruning.scope import PrunableSet
from slimcore.results import LayerLatencyModel, LevelChange
from slimcore.yolo.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class PruningContext:
    """The inputs of pruning other than the weights. A threshold criterion, measured in FLOPs, needs none."""

    dataset: Dataset | None = None
    removable_levels: LevelChange | None = None
    latency_model: LayerLatencyModel | None = None
    training: TrainSettings = TrainSettings()  # noqa: RUF009 (it is frozen)
    hardware: Hardware = Hardware(device=torch.device("cpu"), cores=1)  # noqa: RUF009


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectionInputs:
    """The inputs of a criterion for one pruning step."""

    checkpoint: Checkpoint
    """The model after the previous steps."""
    graph: DependencyGraph
    prunable: PrunableSet
    """The channel groups and blocks that may be removed."""
    settings: PruneSettings
    """Its `ratio` must not be read: sweeps share steps between ratios. Use `target_cost` and `min_cost`."""
    context: PruningContext
    cost_model: CostModel
    """Returns the cost that remains after a plan, in the unit of `settings.measure`."""
    target_cost: float
    """The remaining cost at which the step is complete."""
    min_cost: float
    """The lowest remaining cost that the plan may have."""
    get_min_channel_count: Callable[[ChannelGroup], int]
    """Returns the lower bound that `settings.layer_cap` sets for a group."""
    step_index: int


@dataclass(frozen=True, eq=False)
class SelectionResult:
    """A criterion's decision for one step."""

    plan: PruningPlan
    linear_approximations: Mapping[Block, torch.Tensor] = field(default_factory=dict)
    """Optional linear maps that replace removed blocks without a shortcut: (outputs, inputs + 1)."""
