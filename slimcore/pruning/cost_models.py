"""The cost models that `ratio` refers to. Each is a sum over layers, so it also applies to a subgraph."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from slimcore.image_size import ImageSize, count_pixels
from slimcore.pruning.graph.dependency_graph import DependencyGraph, Layer, PruningPlan
from slimcore.results import LayerLatencyModel

CostModel = Callable[[DependencyGraph, PruningPlan], float]
"""Returns the cost that remains after a plan is applied."""


def get_cost_model(name: str, imgsz: ImageSize, latency_model: LayerLatencyModel | None) -> CostModel:
    """Return the cost model for a value of the `measure` setting. `latency` requires `latency_model`."""
    if name == "latency":
        assert latency_model
        return functools.partial(estimate_latency_ms, latency_model=latency_model, imgsz=imgsz)
    return {"flops": count_flops, "channels": count_channels}[name]


def count_flops(graph: DependencyGraph, plan: PruningPlan) -> float:
    """Count FLOPs at the traced input size, so only ratios of the result are meaningful."""
    return 2.0 * sum(
        layer.macs_per_pair * (1 if layer.depthwise else input_count) * output_count
        for layer, input_count, output_count in _iterate_layer_widths(graph, plan)
    )


def count_channels(graph: DependencyGraph, plan: PruningPlan) -> float:
    """Count the BatchNorm channels that `plan` keeps."""
    return sum(
        int(np.count_nonzero(plan.keep_mask[norm.channels]))
        for norm in graph.norms
        if not plan.is_removed(norm.name)
    )


def estimate_latency_ms(
    graph: DependencyGraph, plan: PruningPlan, *, latency_model: LayerLatencyModel, imgsz: ImageSize
) -> float:
    """Estimate the time in convolutions and activations. It guides selection, and is never reported."""
    area_ratio = count_pixels(imgsz) / graph.input_size**2
    return sum(
        latency_model.estimate_ms(
            area_ratio * layer.macs_per_pair,
            area_ratio * layer.smooth_positions,
            input_count,
            output_count,
            depthwise=layer.depthwise,
        )
        for layer, input_count, output_count in _iterate_layer_widths(graph, plan)
        if layer.macs_per_pair
    )


def _iterate_layer_widths(graph: DependencyGraph, plan: PruningPlan) -> Iterator[tuple[Layer, int, int]]:
    """Yield each remaining layer with its input and output channel counts."""
    for layer in graph.layers:
        if not plan.is_removed(layer.name):
            input_count = np.count_nonzero(plan.keep_mask[layer.inputs])
            input_count -= sum(
                np.count_nonzero(plan.keep_mask[block.outputs])
                for block in plan.removed_blocks
                if block.concat_consumer == layer.name
            )
            yield layer, int(input_count), int(np.count_nonzero(plan.keep_mask[layer.outputs]))
