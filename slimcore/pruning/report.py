"""Accumulates the pruning report across steps, in the original model's layer names and widths."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from slimcore.config.stage_settings import PruningScopeSettings
from slimcore.pruning.graph.dependency_graph import (
    Block,
    ChannelGroup,
    DependencyGraph,
    Layer,
    is_inside_module,
)
from slimcore.pruning.scope import PrunableSet, match_module_pattern
from slimcore.results import LayerChange, PruneReport
from slimcore.yolo.checkpoint import Network


def list_original_widths(model: Network, graph: DependencyGraph) -> tuple[LayerChange, ...]:
    """Return an entry for each convolution, with no channels removed."""
    return tuple(
        LayerChange(name=layer.label, before=len(layer.outputs), after=len(layer.outputs))
        for layer in _list_convolutions(model, graph)
    )


def resolve_exempt_layers(
    model: Network, graph: DependencyGraph, report: PruneReport, settings: PruningScopeSettings
) -> tuple[str, ...]:
    """Return the current names of the layers whose original names match `settings.exempt`."""
    return tuple(
        layer.name
        for layer, change in _match_layers_to_changes(model, graph, report)
        if any(
            match_module_pattern(change.name + layer.name.removeprefix(layer.label), pattern)
            for pattern in settings.exempt
        )
    )


class PruneReportBuilder:
    """Updates a report by one step. Create it before the step modifies the model in place."""

    def __init__(
        self, model: Network, graph: DependencyGraph, prunable: PrunableSet, report: PruneReport
    ) -> None:
        self._model, self._report = model, report
        self._layers = _match_layers_to_changes(model, graph, report)
        self._changes = {model.get_submodule(layer.name): change for layer, change in self._layers}
        self._norms = [model.get_submodule(name) for name in prunable.channels]
        self._initial_gamma_sum = _compute_gamma_sum(self._norms)

    def get_original_width(self, graph: DependencyGraph, group: ChannelGroup) -> int:
        """Return the channel count that each part of `group` had in the original model."""
        producer = next(layer for layer in graph.layers if np.isin(group.parts[0][0], layer.outputs))
        original_width = self._changes[self._model.get_submodule(producer.name)].before
        return round(original_width * len(group.parts[0]) / len(producer.outputs))

    def build_report(
        self, removed_blocks: tuple[Block, ...], ratio_reached: float, **fields: Any
    ) -> PruneReport:
        """Return the report for the model's current state.

        Args:
            removed_blocks: The blocks that this step removed.
            ratio_reached: The cumulative fraction of the original cost that has been removed.
            **fields: Further fields of the report to set.
        """
        remaining_modules, report = set(self._model.modules()), self._report
        widths = {
            change.name: conv.out_channels
            for conv, change in self._changes.items()
            if conv in remaining_modules
        }
        gamma_sum = _compute_gamma_sum([norm for norm in self._norms if norm in remaining_modules])
        remaining_gamma_fraction = 1 - report.removed_gamma_share
        if self._initial_gamma_sum:
            remaining_gamma_fraction *= gamma_sum / self._initial_gamma_sum
        updates = {
            "ratio_reached": ratio_reached,
            "steps": (*report.steps, ratio_reached),
            "removed_gamma_share": 1 - remaining_gamma_fraction,
            "layers": tuple(replace(change, after=widths.get(change.name, 0)) for change in report.layers),
            "removed_blocks": (*report.removed_blocks, *map(self._get_original_name, removed_blocks)),
        }
        return report.model_copy(update=updates | fields)

    def _get_original_name(self, block: Block) -> str:
        label = next(
            change.name for layer, change in self._layers if is_inside_module(layer.name, block.name)
        )
        return ".".join(label.split(".")[: block.name.count(".") + 1])


def _match_layers_to_changes(
    model: Network, graph: DependencyGraph, report: PruneReport
) -> list[tuple[Layer, LayerChange]]:
    """Pair layers with report entries by order, since removing a block renumbers the following ones."""
    remaining_changes = [change for change in report.layers if change.after]
    return list(zip(_list_convolutions(model, graph), remaining_changes, strict=True))


def _list_convolutions(model: Network, graph: DependencyGraph) -> list[Layer]:
    return [layer for layer in graph.layers if not isinstance(model.get_submodule(layer.name), nn.Linear)]


def _compute_gamma_sum(norms: list[nn.Module]) -> float:
    return sum(float(norm.get_parameter("weight").detach().abs().sum()) for norm in norms)
